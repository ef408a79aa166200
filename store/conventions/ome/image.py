"""An image's `multiscales` and `omero` attributes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fsmount.store.arrays import Axis, Channel, Description, Role
from fsmount.store.arrays.description import make_axes
from fsmount.store.conventions import fields
from fsmount.store.conventions.ome import systems
from fsmount.store.conventions.ome.transformations import Line, NotAlongAxesError, lines
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group

_ROLES = {"space": Role.SPACE, "time": Role.TIME}
_ROLES |= dict.fromkeys(("channel", "coordinate", "displacement"), Role.CHANNEL)
_FIXED_AXES = "tczyx"  # of versions 0.1 and 0.2


def ome_attributes(group: Group) -> Mapping[str, Any]:
    """Since 0.5 they are all under one key."""
    nested = group.attributes.get("ome")
    return nested if isinstance(nested, dict) else group.attributes


@dataclass(frozen=True)
class Image:
    attributes: Mapping[str, Any]
    multiscale: Mapping[str, Any]
    levels: Mapping[str, Mapping[str, Any]]
    """By path, finest first."""

    @classmethod
    def of(cls, group: Group) -> "Image | None":
        """Where there are several pyramids, the first."""
        attributes = ome_attributes(group)
        if "multiscales" not in attributes:
            return None
        with fields.reading("multiscales"):
            multiscale = fields.objects(attributes["multiscales"], "it")[0]
            datasets = fields.objects(multiscale["datasets"], "datasets")
            levels = {fields.path_below(level["path"], "path"): level for level in datasets}
        return cls(attributes, multiscale, levels)

    def describe(self, path: str, plain: Description, finest: Sequence[int]) -> Description:
        """The level at `path`, given its array's own description and the finest level's shape."""
        with fields.reading(f"multiscales, level {path}"):
            axes, notes = self._axes(path, plain.axes, finest)
        notes = plain.notes + notes
        is_label = plain.is_label or "image-label" in self.attributes
        described = replace(plain, axes=axes, is_label=is_label, notes=notes)
        try:
            with fields.reading("omero's channel names, colours and ranges are ignored"):
                return self._with_channels(described)
        except MetadataError as error:
            return replace(described, notes=(*notes, str(error)))

    def _axes(
        self, path: str, plain: tuple[Axis, ...], finest: Sequence[int]
    ) -> tuple[tuple[Axis, ...], tuple[str, ...]]:
        stated = (systems.intrinsic_system(self.multiscale) or self.multiscale).get("axes")
        own = self.levels[path].get(systems.STEPS)
        notes: tuple[str, ...] = ()
        if stated is None:
            if own is None and any(axis.unit or axis.scale != 1 for axis in plain):
                return plain, ()  # COSEM's `multiscales` leaves calibration to the arrays
            stated = [*_FIXED_AXES]
            if len(plain) != len(stated):
                stated = [axis.name for axis in plain]
                notes = ("multiscales lists no axes, so their names are guessed",)
        if not isinstance(stated, list) or len(stated) != len(plain):
            raise MetadataError(f"axes must list the array's {len(plain)} dimensions")
        entries = fields.objects([{"name": a} if isinstance(a, str) else a for a in stated], "axes")
        pairs = zip(finest if len(finest) == len(plain) else [0] * len(plain), plain, strict=True)
        by_shape = [{"type": "scale", "scale": [round(n / max(a.size, 1)) or 1 for n, a in pairs]}]
        steps = [*(by_shape if own is None else own), *systems.chained_steps(self.multiscale)]
        try:
            axes = _along(plain, entries, lines(steps, len(plain)))
        except NotAlongAxesError as error:
            axes = _along(plain, entries, lines(by_shape, len(plain)))
            notes += (f"positions count pixels, as {error}",)
            return tuple(replace(axis, unit=None) for axis in axes), notes
        axes, more = systems.in_chosen_system(self.multiscale, axes)
        return axes, notes + more

    def _with_channels(self, description: Description) -> Description:
        # The first releases of SpatialData have the other name.
        omero = self.attributes.get("omero") or self.attributes.get("channels_metadata") or {}
        stated = omero.get("channels")
        return with_channels(description, stated) if stated else description


def with_channels(description: Description, stated: Any) -> Description:
    """`stated` is omero's list of them."""
    entries = fields.objects(stated, "channels")
    # SpatialData's names may be numbers, and are the positions where none were given.
    is_named = [entry.get("label") for entry in entries] != [*range(len(entries))]
    channels = tuple(_channel(entry, is_named=is_named) for entry in entries)
    along = next((axis for axis in description.axes if axis.role is Role.CHANNEL), None)
    if len(channels) != (count := along.size if along else 1):
        raise MetadataError(f"it has {len(channels)} channels, and the image {count}")
    if along is None:
        return replace(description, only_channel=channels[0])
    axes = (replace(a, channels=channels) if a is along else a for a in description.axes)
    return replace(description, axes=tuple(axes))


def _along(
    plain: tuple[Axis, ...], entries: Sequence[Mapping[str, Any]], found: Sequence[Line]
) -> tuple[Axis, ...]:
    """Each axis as the entry that its line leads to describes it."""
    outputs = [at if line.output is None else line.output for at, line in enumerate(found)]
    if sorted(outputs) != [*range(len(entries))]:
        raise NotAlongAxesError("its transformation adds or drops axes")
    names = [entries[output]["name"] for output in outputs]
    named = make_axes([axis.size for axis in plain], [axis.chunk for axis in plain], names)
    axes = []
    for axis, own, output, line in zip(plain, named, outputs, found, strict=True):
        role = _ROLES.get(entries[output].get("type") or "", own.role)
        unit = None if line.output is None else systems.unit_of(entries[output])
        axes.append(
            replace(axis, name=own.name, role=role, unit=unit, scale=line.scale, origin=line.origin)
        )
    return tuple(axes)


def _channel(stated: Mapping[str, Any], *, is_named: bool) -> Channel:
    colour = display_range = None
    if match := re.fullmatch(r"#?([0-9a-fA-F]{6})(?:[0-9a-fA-F]{2})?", str(stated.get("color"))):
        red, green, blue = bytes.fromhex(match[1])
        colour = red, green, blue
    window = stated.get("window") or {}
    if window.get("start") is not None and window.get("end") is not None:
        start, end = fields.numbers([window["start"], window["end"]], "window")
        display_range = float(start), float(end)
    label = stated.get("label") if is_named else None
    name = str(label).removesuffix(".0") if type(label) in (int, float) else fields.text(label)
    return Channel(name, colour, display_range)
