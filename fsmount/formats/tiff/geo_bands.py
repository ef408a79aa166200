"""What GDAL is told of each band: its description, unit, scale and offset."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

from fsmount.store.arrays import Array, Axis, Description, bands, cf, everything
from fsmount.store.arrays.views import values
from fsmount.store.conventions.cf_times import Timeline, counts_time
from fsmount.store.errors import EngineError

MOST_BANDS = 65535
_LONGEST_TEXT, _MOST_LEGEND_BYTES = 200, 16 << 20
_ITEM_BYTES, _LONGEST_NUMBER = 64, 24
_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
_PACKING = {"scale": ("scale_factor", "scales"), "offset": ("add_offset", "offsets")}


class Bands:
    """Every axis but the map's two, in C order."""

    def __init__(self, description: Description) -> None:
        self._description = description
        self.axes = [axis for axis in description.axes if not axis.lattice]
        self.count = math.prod(axis.size for axis in self.axes)
        self._named = self.axes or [axis for axis in description.dropped if not axis.lattice]
        self._unit = description.attributes.get("units")

    @property
    def reads(self) -> list[Array]:
        return [axis.coordinate.array for axis in self._named if axis.coordinate]

    @property
    def most_bytes(self) -> int:
        """Of `document`."""
        numbers = sum(bool(self.packing(role)) for role in _PACKING)
        unit = _ITEM_BYTES + len(_escaped(self._unit)) if isinstance(self._unit, str) else 0
        unit += sum(map(len, self._flags(MOST_BANDS)))
        each = _ITEM_BYTES + _LONGEST_TEXT + unit + numbers * (_ITEM_BYTES + _LONGEST_NUMBER)
        return _ITEM_BYTES + self.count * each

    def packing(self, role: str) -> list[float] | None:
        """Each band's scale or offset."""
        shared, each = _PACKING[role]
        stated = self._description.attributes.get(shared)
        stated = stated[0] if isinstance(stated, list) and len(stated) == 1 else stated
        found = self._listed(each) if stated is None else [stated] * self.count
        is_usable = found and all(isinstance(number, int | float | np.number) for number in found)
        return [*map(float, found or ())] if is_usable else None

    def descriptions(self) -> list[str]:
        """Reads their coordinates."""
        if listed := self._listed("long_name"):
            return [str(name or "") for name in listed]
        labels = [labels_of(axis, is_alone=len(self._named) == 1) for axis in self._named]
        if labels and (self.count > 1 or any(a.coordinate or a.channels for a in self._named)):
            return [" ".join(parts) for parts in itertools.product(*labels)]
        only, name = self._description.only_channel, self._description.attributes.get("long_name")
        return [(only and only.name) or (name if isinstance(name, str) else "")]

    def document(self, descriptions: Sequence[str]) -> bytes:
        def items(role: str, texts: Sequence[object] | None) -> Iterator[bytes]:
            for band, text in enumerate(texts or ()):
                if text != "":
                    start = f'<Item name="{role.upper()}" sample="{band}" role="{role}">'
                    yield start.encode() + _escaped(str(text)) + b"</Item>"

        units = [self._unit] * self.count if isinstance(self._unit, str) else None
        parts = [*items("description", descriptions), *items("unittype", units)]
        parts += [item for role in _PACKING for item in items(role, self.packing(role))]
        parts += [item for band in range(self.count) for item in self._flags(band)]
        return b"".join([b"<GDALMetadata>", *parts, b"</GDALMetadata>\0"])

    def _flags(self, band: int) -> list[bytes]:
        return [
            f'<Item name="{name}" sample="{band}">'.encode() + text for name, text in self._legend
        ]

    @functools.cached_property
    def _legend(self) -> list[tuple[str, bytes]]:
        """What its codes mean, as GDAL spells a NetCDF file's."""
        stated, found = self._description.attributes, []
        for name in ("flag_values", "flag_masks", "flag_meanings"):
            if (value := stated.get(name)) is not None:
                text = (
                    "{" + ",".join(map(str, value)) + "}" if isinstance(value, list) else str(value)
                )
                found.append(
                    (name, escape(escape(_NOT_IN_XML.sub(" ", text))).encode() + b"</Item>")
                )
        return (
            found if self.count * sum(len(text) for _, text in found) <= _MOST_LEGEND_BYTES else []
        )

    def _listed(self, name: str) -> list[Any] | None:
        found = bands.listed(self._description).get(name)
        return found if found and len(found) == self.count else None


def _escaped(text: str) -> bytes:
    """Twice, as GDAL undoes it twice."""
    text = _NOT_IN_XML.sub(" ", text[:_LONGEST_TEXT])
    while len(found := escape(escape(text)).encode()) > _LONGEST_TEXT:
        text = text[:-1]
    return found


def labels_of(axis: Axis, *, is_alone: bool) -> list[str]:
    """A name stands by itself, and a number after its axis's name."""
    names = [channel.name for channel in axis.channels or ()]
    if names and all(names):
        texts, are_names = [str(name) for name in names], True
    elif axis.coordinate:
        texts = _spelled(axis.coordinate.array)
        are_names = axis.coordinate.array.dtype.kind in "SUTO"
    else:
        positions = axis.voxel_coordinates if axis.voxel_width == 1 else range(axis.size)
        texts, are_names = [*map(str, positions)], False
    return texts if are_names and is_alone else [f"{axis.name}={text}" for text in texts]


def _spelled(coordinate: Array) -> list[str]:
    stated = coordinate.description.attributes
    if cf.is_scaled(coordinate.description):
        coordinate = values.unpack(coordinate)
    found = coordinate.read(everything(coordinate.shape))
    if found.dtype.kind == "M":
        return np.datetime_as_string(found, "auto").tolist()
    if found.dtype.kind in "iuf" and counts_time(stated):
        with contextlib.suppress(EngineError, ValueError, OverflowError):
            return [*map(Timeline.of(stated).spell, found.tolist())]
    return [
        each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in found
    ]
