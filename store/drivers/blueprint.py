"""What a new dataset will be, before anything is stored."""

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Axis, Description, Role, picture
from fsmount.store.arrays.blocks import Extents
from fsmount.store.arrays.casts import converted
from fsmount.store.arrays.views import index
from fsmount.store.conventions import image_marks, orientation, volumes, volumes_restated
from fsmount.store.conventions.geo.stating import standing_alone
from fsmount.store.errors import NotWritableError, ViewError

CODECS: dict[str, range | None] = {
    "blosc-zstd": range(10),
    "blosc-lz4": range(10),
    "zstd": range(1, 23),
    "gzip": range(10),
    "none": None,
}
USUAL_LEVEL = 3


_ABOUT_THE_OLD_LAYOUT = ("_ARRAY_DIMENSIONS", "dimension_units", "coordinates")


@dataclass(frozen=True)
class Choices:
    """None leaves a choice to the format."""

    chunks: Extents | None = None
    shards: Extents | None = None
    codec: str | None = None
    levels: int | None = None
    fill_value: Any = None

    def refuse(self, format: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise ViewError(f"{name} cannot be chosen for {format}")

    def codec_among(self, levels: Mapping[str, range | None]) -> tuple[str, int | None]:
        """`levels` has each codec's, the default codec first. Gives the name and any level."""
        name, has_level, level = (self.codec or next(iter(levels))).strip().lower().partition(":")
        if name not in levels:
            raise ViewError(f"codec {name!r} is not one of {', '.join(levels)}")
        if not has_level:
            return name, None
        if (allowed := levels[name]) is None:
            raise ViewError(f"codec {name} has no levels")
        if not re.fullmatch(r"[0-9]{1,2}", level) or int(level) not in allowed:
            raise ViewError(f"the levels of {name} are {allowed[0]} to {allowed[-1]}")
        return name, int(level)

    def fill_for(self, description: Description) -> Any:
        if self.fill_value is None:
            return description.missing_value
        if description.dtype.names:
            return self.fill_value
        return converted(np.asarray(self.fill_value), description.dtype)[()]


@dataclass(frozen=True)
class NewLevel:
    path: str
    factors: tuple[int, ...] = ()
    """By which the level before it is downsampled."""


@dataclass(frozen=True)
class Blueprint:
    documents: Mapping[str, bytes]
    """By key. The one that makes it a dataset comes last."""
    levels: tuple[NewLevel, ...]
    method: str = ""
    """How each level is made from the one before."""
    stores_blank_chunks: bool = False


def encode_documents(documents: Mapping[str, Any]) -> dict[str, bytes]:
    return {key: json.dumps(content, indent=2).encode() for key, content in documents.items()}


def portable_attributes(description: Description) -> dict[str, Any]:
    """Without those that describe where the values used to be."""
    dropped = _ABOUT_THE_OLD_LAYOUT + description.layout_attributes
    kept = {name: v for name, v in standing_alone(description).items() if name not in dropped}
    return volumes_restated.with_axis_tags(kept, description.names) | orientation.marks(description)


def pixel_size(axis: Axis) -> tuple[float, str | None]:
    """Formats know only positive sizes, and an uneven axis has none."""
    return (abs(axis.scale or 1), axis.unit) if _has_steps(axis) else (1.0, None)


def _has_steps(axis: Axis) -> bool:
    """Channels 0 and 2 are not twice as far apart as 0 and 1."""
    return bool(axis.scale and (axis.unit or axis.role is not Role.CHANNEL))


def with_calibration_restated(description: Description) -> Description:
    """For a copy to plain Zarr, which keeps the convention of a Zarr array's pixel size."""
    is_from_zarr = description.storage.get("format", "").startswith("zarr")
    if not (is_from_zarr and description.layout_attributes and volumes.has_own_size(description)):
        return description
    kept, axes = portable_attributes(description), [*map(calibrated, description.axes)]
    with contextlib.suppress(NotWritableError):
        kept |= volumes_restated.for_array(description.attributes, axes) if axes else {}
    return replace(description, attributes=kept, layout_attributes=())


def image_attributes(description: Description) -> dict[str, Any]:
    """For plain Zarr, once its calibration is restated: what it would otherwise lose."""
    axes = [calibrated(axis) for axis in description.axes]
    pairs = zip(axes, description.axes, strict=True)
    measured = [new for new, old in pairs if new.unit or new.direction or not _counts_voxels(old)]
    stated: dict[str, Any] = image_marks.of_values(description)
    if not volumes.has_own_origin(description):
        stated |= image_marks.of_origin(measured)
    has_bare_scale = any(axis.scale != 1 and not axis.unit for axis in measured)
    if has_bare_scale and not volumes.has_own_size(description):
        stated["dimension_units"] = dimension_units([a if a in measured else None for a in axes])
    return stated


def dimension_units(axes: Sequence[Axis | None]) -> list[str | None]:
    return [
        f"{a.scale} {a.unit or ''}".strip() if a and (a.unit or a.scale != 1) else None
        for a in axes
    ]


def _counts_voxels(axis: Axis) -> bool:
    """Whether its scale and origin only say where it lies in an uncalibrated array."""
    voxels = axis.voxel_coordinates
    if not (_has_steps(axis) and axis.voxel_width and axis.size and isinstance(voxels, range)):
        return True
    centre = voxels.start + (axis.voxel_width - 1) / 2
    is_placed = math.isclose(axis.origin or 0, centre)
    if axis.size == 1:  # a bin may be wider than the array
        return is_placed or axis.voxel_width > 1
    return is_placed and axis.scale == voxels.step


def calibrated(axis: Axis) -> Axis:
    """A flipped axis keeps its extent, and an uneven one starts again from 0."""
    axis = orientation.forwards(axis)
    scale, unit = pixel_size(axis)
    origin = (picture.lowest_position(axis) or 0.0) if _has_steps(axis) else 0.0
    return replace(axis, scale=scale, unit=unit, origin=origin, coordinate=None)


def in_standard_order(array: Array) -> Array:
    """Time, channels, then space, with z, y and x where their names put them."""
    axes = array.description.axes
    others = [at for at, axis in enumerate(axes) if axis.role is not Role.SPACE]
    others.sort(key=lambda at: axes[at].role is Role.CHANNEL)
    return index.transpose(array, others + picture.space_order_by_name(array.description))


def require_plain_numbers(
    array: Array, choices: Choices, format: str, dtypes: tuple[str, ...]
) -> None:
    if array.dtype.name not in dtypes:
        raise ViewError(
            f"{format} holds {', '.join(dtypes)}, not {array.dtype}; "
            f"a view such as as_{dtypes[-1]} converts it"
        )
    if choices.fill_value not in (None, 0):
        raise ViewError(f"the fill value of {format} is always 0")
    if not array.shape:
        raise ViewError(f"{format} needs at least one axis")
