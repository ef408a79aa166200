"""Axis names and pixel sizes in the plain attributes of N5 and Zarr arrays.

There is no standard: COSEM, Fiji, N5 Viewer, Neuroglancer and funlib each have their own. What an
array lacks is taken from the nearest group above it that has it.
"""

import contextlib
import json
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fsmount.store.arrays import Axis, Description, Role
from fsmount.store.arrays.description import make_axes
from fsmount.store.arrays.units import microns_per
from fsmount.store.conventions import fields
from fsmount.store.errors import MetadataError

Attributes = Mapping[str, Any]

LEVEL_NAME = re.compile(r"s(0|[1-9][0-9]{0,2})")
IMAGEJ_STEPS = {"t": "frameInterval", "z": "pixelDepth", "y": "pixelHeight", "x": "pixelWidth"}

_LAYOUT = ("axes", "scales", "downsamplingFactors", "axis_names", "types")
_OF_IMAGEJ = ("numChannels", "numSlices", "numFrames", "pixelUnit", "xOrigin", "yOrigin", "zOrigin")
_SIZES_IN_N5 = ("pixelResolution", "resolution", "voxel_size", "element_size_um")
_SIZES_IN_ZARR = ("voxel_size", "resolution", "pixelResolution", "element_size_um")
_OF_POSITIONS = ("offset", "units")
_MOST_LEADING_CHANNELS = 4


@dataclass(frozen=True)
class Level:
    """Of a pyramid whose levels are named `s0`, `s1`, ..."""

    number: int
    finest: Attributes
    finest_shape: Sequence[int]


@dataclass(frozen=True)
class Volume:
    """An array's metadata."""

    shape: Sequence[int]
    own: Attributes
    is_n5: bool
    above: Sequence[Attributes] = ()
    """Nearest first."""
    names: Sequence[str] | None = None
    """Those that the format itself states."""
    level: Level | None = None

    @property
    def attributes(self) -> ChainMap[str, Any]:
        return ChainMap(*map(dict, (self.own, *self.above)))

    @property
    def size_name(self) -> str | None:
        """The attribute that has the size of a pixel."""
        names = _SIZES_IN_N5 if self.is_n5 else _SIZES_IN_ZARR
        layers = (self.own, *self.above)
        return next((n for layer in layers for n in names if self._size(layer.get(n))), None)

    @property
    def order(self) -> slice:
        """From its lists to its axes. N5's tools begin with the fastest axis, in Zarr too."""
        name = self.size_name
        is_by_n5 = self.is_n5 or name == "pixelResolution" or "downsamplingFactors" in self.own
        is_by_funlib = name == "voxel_size" or (name is None and "axis_names" in self.own)
        is_reversed = is_by_n5 and not is_by_funlib and name != "element_size_um"
        return slice(None, None, -1 if is_reversed else 1)

    def size_in(self, attributes: Attributes) -> Any:
        return next(filter(None, (self._size(attributes.get(n)) for n in _SIZES_IN_N5)), None)

    def _size(self, stated: Any) -> Any:
        """In Zarr, maps have a `resolution` too: a text, a number, or with a negative step."""
        if isinstance(stated, dict):
            stated = stated.get("dimensions")
        if self.is_n5 or not isinstance(stated, list):
            return stated if self.is_n5 else None
        return None if any(type(size) in (int, float) and size < 0 for size in stated) else stated


def has_transform(attributes: Attributes) -> bool:
    """COSEM's. A map's is a list."""
    return isinstance(attributes.get("transform"), dict) and "scale" in attributes["transform"]


def is_by_imagej(attributes: Attributes) -> bool:
    return "pixelWidth" in attributes and "numChannels" in attributes


def has_own_size(description: Description) -> bool:
    """Whether a Zarr array's attributes give the size of its pixels."""
    own = description.attributes
    return has_transform(own) or is_by_imagej(own) or bool(Volume((), own, False).size_name)


def has_own_origin(description: Description) -> bool:
    """Whether the convention of its pixel size has a place for an origin too."""
    own = description.attributes
    name = Volume((), own, False).size_name
    return has_transform(own) or is_by_imagej(own) or name in ("resolution", "voxel_size")


def axis_tags(attributes: Attributes) -> dict[str, Any]:
    """ilastik's, by the axes' names, slowest first. Empty if there are none that can be read."""
    stated: Any = attributes.get("axistags")
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        tags = (json.loads(stated) if isinstance(stated, str) else stated)["axes"]
        return {str(tag["key"]): tag for tag in tags}
    return {}


def sized_by_name(attributes: Attributes, size: Any) -> str:
    """The axes of `element_size_um`, which is z, y, x in whichever order ilastik stores them."""
    is_usable = axis_tags(attributes) and isinstance(size, list) and len(size) in (2, 3)
    return "zyx"[-len(size) :] if is_usable else ""


def layout_among(attributes: Attributes) -> tuple[str, ...]:
    """Those that say where the elements lie, and so are untrue of a view."""
    lists = (name for name in _OF_POSITIONS if isinstance(attributes.get(name), list))
    fijis = (*_OF_IMAGEJ, *IMAGEJ_STEPS.values()) * is_by_imagej(attributes)
    return ("transform", *_SIZES_IN_N5, *_LAYOUT, *lists, *fijis)


def transform_order(transform: Attributes) -> slice:
    """Java's tools call it `ordering`, and Python's `order`."""
    is_reversed = transform.get("ordering", transform.get("order")) == "F"
    return slice(None, None, -1 if is_reversed else 1)


def plain_axes(shape: Sequence[int], names: Sequence[object] | None = None) -> tuple[Axis, ...]:
    """With the customary names where none are given. A width of 3 is not taken for colour."""
    if not (names and len(names) == len(shape) and any(names)):
        names = [*[None] * len(shape), *"tczyx"][-len(shape) :]
    return make_axes(shape, shape, names)


def described(stored: Sequence[Axis], stated: Sequence[Axis]) -> tuple[Axis, ...]:
    """Axes with the names and calibration of `stated`, and all else of `stored`."""
    return tuple(
        replace(axis, name=a.name, role=a.role, unit=a.unit, scale=a.scale, origin=a.origin)
        for axis, a in zip(stored, stated, strict=True)
    )


def stated_axes(volume: Volume) -> tuple[Axis, ...] | None:
    """None if the attributes say nothing of them. Raises `MetadataError` if they are unusable."""
    own = volume.own
    with fields.reading("axis names and pixel sizes are ignored"):
        if has_transform(own):
            return _from_transform(volume, own["transform"])
        if is_by_imagej(own):
            return _from_imagej(own, volume.shape)
        is_named = any(_names_in(own, name, len(volume.shape)) for name in ("axes", "axis_names"))
        is_named |= len(axis_tags(own)) == len(volume.shape)
        if volume.is_n5 or volume.size_name or is_named or "downsamplingFactors" in own:
            return _from_lists(volume)
    return None


def _measured(axes: Sequence[Axis], count: int) -> list[int]:
    """The axes that a list of `count` figures is for. It may leave out channels, or time too."""
    for roles in (set(Role) - {Role.CHANNEL}, {Role.SPACE}):
        if len(found := [at for at, axis in enumerate(axes) if axis.role in roles]) == count:
            return found
    return list(range(len(axes)))[len(axes) - count :]


def _from_transform(volume: Volume, transform: Attributes) -> tuple[Axis, ...]:
    """COSEM's convention: the level's own figures, slowest axis first unless it says otherwise."""
    rank, order = len(volume.shape), transform_order(transform)
    names = transform.get("axes", [])[order]
    scales = fields.positive_numbers(transform["scale"], "scale", rank)[order]
    origins = fields.numbers(transform.get("translate", [0] * rank), "translate", rank)[order]
    units = (transform.get("units") or [None] * rank)[order]
    if not isinstance(units, list) or len(units) != rank:
        raise MetadataError(f"units must be a list of {rank}")
    figures = list(zip(scales, origins, units, strict=True))
    if volume.names and sorted(volume.names) == sorted(names):
        figures = [figures[names.index(name)] for name in volume.names]
    axes = plain_axes(volume.shape, volume.names or names)
    return tuple(
        replace(axis, scale=scale, origin=float(origin), unit=fields.text(unit))
        for axis, (scale, origin, unit) in zip(axes, figures, strict=True)
    )


def _from_imagej(own: Attributes, shape: Sequence[int]) -> tuple[Axis, ...]:
    """Fiji's export of a hyperstack: t, z, c, y, x, without those of the first three that are 1."""
    counts = {"t": "numFrames", "z": "numSlices", "c": "numChannels"}
    names = [*(name for name, count in counts.items() if own.get(count, 1) > 1), "y", "x"]
    if len(names) != len(shape):
        raise MetadataError(f"{', '.join(counts.values())} do not suit {len(shape)} dimensions")

    def calibrated(axis: Axis) -> Axis:
        if not (step := own.get(IMAGEJ_STEPS.get(axis.name, ""))):
            return axis
        (scale,) = fields.positive_numbers([step], IMAGEJ_STEPS[axis.name], 1)
        (pixels,) = fields.numbers([own.get(f"{axis.name}Origin", 0)], "an origin")
        # The export drops ImageJ's unit of time.
        unit = fields.text(own.get("pixelUnit")) if axis.role is Role.SPACE else None
        return replace(axis, scale=scale, origin=0.0 - pixels * scale, unit=unit)

    return tuple(map(calibrated, plain_axes(shape, names)))


def _from_lists(volume: Volume) -> tuple[Axis, ...]:
    """The stated size is that of a pixel before downsampling."""
    attributes, name, rank = volume.attributes, volume.size_name, len(volume.shape)
    size = attributes[name] if name else None
    size = size["dimensions"] if isinstance(size, dict) else size
    axes = _named(volume, len(size) if isinstance(size, list) else rank)
    if name == "element_size_um" and (letters := sized_by_name(volume.own, size)):
        by_name = dict(zip(letters, size or (), strict=True))
        size = [by_name.get(axis.name, 1) for axis in axes]

    def for_each_axis(stated: Any, what: str, neutral: Any) -> list[Any]:
        if stated is None:
            return [neutral] * rank
        if not isinstance(stated, list):
            raise MetadataError(f"{what} must be a list")
        if not min(2, rank) <= len(stated) <= rank:
            raise MetadataError(f"{what} has {len(stated)} entries, not {rank}")
        places = _measured(axes, len(stated))
        figures = dict(zip(places, stated[volume.order], strict=True))
        return [figures.get(at, neutral) for at in range(rank)]

    # Alone, and as single values, these two speak of what the array holds.
    offset, unit = (v if isinstance(v := attributes.get(n), list) else None for n in _OF_POSITIONS)
    offset = offset if name in ("resolution", "voxel_size") or "axis_names" in attributes else None
    sizes = fields.positive_numbers(for_each_axis(size, name or "", 1), name or "", rank)
    offsets = fields.numbers(for_each_axis(offset, "offset", 0), "offset")
    factors = for_each_axis(_factors(volume), "downsamplingFactors", 1)
    factors = fields.positive_numbers(factors, "downsamplingFactors", rank)
    units = [*map(fields.text, for_each_axis(unit, "units", None))]
    if not any(units):
        length = _unit_of_lengths(volume)
        units = [length if axis.role is Role.SPACE else None for axis in axes]
    sides = zip(axes, sizes, offsets, factors, units, strict=True)
    return tuple(
        replace(axis, scale=size * factor, origin=offset + size * (factor - 1) / 2, unit=unit)
        for axis, size, offset, factor, unit in sides
    )


def _named(volume: Volume, sized: int) -> tuple[Axis, ...]:
    """`sized` axes have a pixel size."""
    attributes, shape, rank = volume.attributes, volume.shape, len(volume.shape)
    marked = _names_in(attributes, "axis_names", rank)
    names = [name.removesuffix("^") for name in marked]
    names = [*(volume.names or names or _names_in(attributes, "axes", rank)[volume.order])]
    if not names and len(tags := axis_tags(volume.own)) == rank:
        names = [*tags]
    types = _names_in(attributes, "types", rank)
    if not names and not types and volume.order.step == 1 and sized == rank - 1:
        # funlib takes leading axes for channels, but a picture has its three colours last.
        is_picture = rank == 3 and shape[-1] == 3 and shape[0] > _MOST_LEADING_CHANNELS
        names = [*"yxc"] if is_picture else ["c", *"tzyx"[-sized:]]
    roles = [Role.CHANNEL if name.endswith("^") else None for name in marked] or [None] * rank
    if types:
        roles = [Role(kind) if kind in ("space", "time") else Role.CHANNEL for kind in types]
        lengths = iter("zyx"[-roles.count(Role.SPACE) :])
        names = names or [next(lengths, "") if r is Role.SPACE else str(r)[0] for r in roles]
    pairs = zip(plain_axes(shape, names), roles, strict=True)
    # funlib calls every axis without a caret "space", whatever its name.
    return tuple(a if role in (None, Role.SPACE) else replace(a, role=role) for a, role in pairs)


def _names_in(attributes: Attributes, name: str, rank: int) -> list[str]:
    stated = attributes.get(name)
    is_usable = isinstance(stated, list) and all(isinstance(each, str) for each in stated)
    return stated if stated and is_usable and len(stated) == rank else []


def _unit_of_lengths(volume: Volume) -> str | None:
    name = volume.size_name
    if name == "pixelResolution":
        sizes = (layer.get(name) for layer in volume.attributes.maps)
        if (named := next((size for size in sizes if isinstance(size, dict)), None)) is not None:
            return fields.text(named.get("unit"))
    if name == "element_size_um":
        return "um"
    stated = (fields.text(volume.attributes.get(field)) for field in ("unit", "units"))
    return next(filter(microns_per, stated), None) if name else None


def _factors(volume: Volume) -> Any:
    """What to multiply the stated pixel size by, in the order of the other lists."""
    level, stated = volume.level, volume.own.get("downsamplingFactors")
    if level is None:
        return stated or None
    size, inherited = volume.size_in(volume.own), volume.size_in(volume.attributes.parents)
    finest = volume.size_in(level.finest) or inherited
    # Some writers repeat the finest size in every level, and others give each level its own.
    if size and finest and size != finest:
        return None
    if stated is None and level.number and (finest or not size):
        lists = (volume.attributes.get(field) for field in ("scales", "downsamplingFactors"))
        number = level.number
        stated = next((x[number] for x in lists if isinstance(x, list) and number < len(x)), None)
        if stated is None:
            pairs = zip(level.finest_shape, volume.shape, strict=True)
            stated = [max(1, round(a / max(b, 1))) for a, b in pairs][volume.order]
    return stated or None
