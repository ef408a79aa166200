"""Axis names and pixel sizes in N5, which has several conventions and no standard.

An attribute that a dataset lacks is taken from the nearest group above it that has it.
"""

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Axis, Description, Role
from fsmount.store.arrays.description import make_axes
from fsmount.store.catalog import Catalog
from fsmount.store.conventions import fields
from fsmount.store.conventions.ome.image import Image
from fsmount.store.errors import MetadataError
from fsmount.store.location import join

LEVEL_NAME = re.compile(r"s(0|[1-9][0-9]{0,2})")
_SIZES = ("pixelResolution", "resolution")


def calibrated_axes(
    catalog: Catalog, path: str, own: dict[str, Any], shape: Sequence[int], chunks: Sequence[int]
) -> tuple[tuple[Axis, ...], tuple[str, ...]]:
    """The axes, and a note if the attributes could not be used."""
    above = [dict(g.attributes) for _, g, _ in catalog.groups_above(path) if g.format == "n5"]
    try:
        with fields.reading("axis names and pixel sizes are ignored"):
            if isinstance(own.get("transform"), dict) and "scale" in own["transform"]:
                return _from_transform(own["transform"], shape, chunks), ()
            if "pixelWidth" in own and "numChannels" in own:
                return _from_imagej(own, shape, chunks), ()
            if stated := _from_ome(catalog, path, shape, chunks):
                return stated, ()
            attributes = ChainMap(own, *above)
            first = _first_level(catalog, path, own)
            finest = fields.integers(first["dimensions"], "the dimensions of s0")[::-1]
            # A level that has shrunk to a width of 3 is not thereby in colour.
            names = make_axes(finest, chunks, (attributes.get("axes") or [])[::-1])
            axes = make_axes(shape, chunks, [axis.name for axis in names])
            factors = _factors(path.rpartition("/")[2], attributes, first)
            return _scaled(axes, attributes, factors), ()
    except MetadataError as error:
        return make_axes(shape, chunks), (str(error),)


def _from_transform(
    transform: dict[str, Any], shape: Sequence[int], chunks: Sequence[int]
) -> tuple[Axis, ...]:
    """COSEM's convention: the level's own figures, slowest axis first unless it says otherwise."""
    rank = len(shape)
    order = slice(None, None, -1 if transform.get("order") == "F" else 1)
    axes = make_axes(shape, chunks, transform.get("axes", [])[order])
    scales = fields.positive_numbers(transform["scale"], "scale", rank)[order]
    origins = fields.numbers(transform.get("translate", [0] * rank), "translate", rank)[order]
    units = _units(transform.get("units"), rank)[order]
    return tuple(
        replace(axis, scale=scale, origin=float(origin), unit=unit)
        for axis, scale, origin, unit in zip(axes, scales, origins, units, strict=True)
    )


def _from_imagej(
    own: dict[str, Any], shape: Sequence[int], chunks: Sequence[int]
) -> tuple[Axis, ...]:
    """Fiji's export of a hyperstack: t, z, c, y, x, without those of the first three that are 1."""
    counts = {"t": "numFrames", "z": "numSlices", "c": "numChannels"}
    names = [*(name for name, count in counts.items() if own.get(count, 1) > 1), "y", "x"]
    if len(names) != len(shape):
        raise MetadataError(f"{', '.join(counts.values())} do not suit {len(shape)} dimensions")
    steps = {"t": "frameInterval", "z": "pixelDepth", "y": "pixelHeight", "x": "pixelWidth"}
    (length,) = _units([own.get("pixelUnit")], 1)

    def calibrated(axis: Axis) -> Axis:
        if not (step := own.get(steps.get(axis.name, ""))):
            return axis
        (scale,) = fields.positive_numbers([step], steps[axis.name], 1)
        (pixels,) = fields.numbers([own.get(f"{axis.name}Origin", 0)], "an origin")
        # The export drops ImageJ's unit of time.
        unit = length if axis.role is Role.SPACE else None
        return replace(axis, scale=scale, origin=0.0 - pixels * scale, unit=unit)

    return tuple(map(calibrated, make_axes(shape, chunks, names)))


def _from_ome(
    catalog: Catalog, path: str, shape: Sequence[int], chunks: Sequence[int]
) -> tuple[Axis, ...] | None:
    """OME's `multiscales`. Fiji lists them fastest axis first in N5, and so begins with x."""
    for _, group, level in catalog.groups_above(path):
        try:
            image = Image.of(group)
        except MetadataError:  # others use the name too
            continue
        if image and "coordinateTransformations" in image.levels.get(level, ()):
            order = slice(None, None, -1 if image.multiscale["axes"][0]["name"] == "x" else 1)
            plain = Description(make_axes(shape[order], chunks[order]), np.dtype(np.uint8))
            return image.describe(level, plain, ()).axes[order]
    return None


def _scaled(
    axes: tuple[Axis, ...], attributes: ChainMap[str, Any], factors: list[float]
) -> tuple[Axis, ...]:
    """The stated size is that of a pixel before downsampling."""
    rank = len(axes)
    sizes, offsets, units = [1.0] * rank, [0.0] * rank, _units(attributes.get("units"), rank)
    stated = [(n, layer[n]) for layer in attributes.maps for n in _SIZES if layer.get(n)]
    if stated:
        name, value = stated[0]
        sizes = fields.positive_numbers(_for_each_axis(_size_in(value), rank, 1), name, rank)
        named = [other.get("unit") for _, other in stated if isinstance(other, dict)]
        if name == "pixelResolution" and named and not any(units):
            units = _units([named[0] if a.role is Role.SPACE else None for a in axes[::-1]], rank)
        if name == "resolution" and isinstance(offset := attributes.get("offset"), list):
            offsets = fields.numbers(_for_each_axis(offset, rank, 0), "offset", rank)
    sides = zip(axes[::-1], sizes, offsets, factors, units, strict=True)
    return tuple(
        replace(axis, scale=size * factor, origin=offset + size * (factor - 1) / 2, unit=unit)
        for axis, size, offset, factor, unit in sides
    )[::-1]


def _for_each_axis(stated: Any, rank: int, neutral: Any) -> Any:
    """A volume with channels or time points often gives figures for x, y and z alone."""
    is_spatial = isinstance(stated, list) and len(stated) == 3
    return stated + [neutral] * (rank - 3) if is_spatial else stated


def _size_in(stated: Any) -> Any:
    return stated["dimensions"] if isinstance(stated, dict) else stated


def _own_size(attributes: Mapping[str, Any]) -> Any:
    return next((_size_in(attributes[name]) for name in _SIZES if attributes.get(name)), None)


def _first_level(catalog: Catalog, path: str, own: dict[str, Any]) -> dict[str, Any]:
    """The attributes of `s0` if this is a level, and else its own."""
    parent, _, name = path.rpartition("/")
    if LEVEL_NAME.fullmatch(name):
        first = catalog.optional_document(join(parent, "s0"), "attributes.json")
        if first and len(first.content.get("dimensions", ())) == len(own["dimensions"]):
            return first.content
    return own


def _factors(name: str, attributes: ChainMap[str, Any], first: dict[str, Any]) -> list[float]:
    """What to multiply the stated pixel size by, fastest axis first."""
    own = attributes.maps[0]
    rank, level = len(own["dimensions"]), LEVEL_NAME.fullmatch(name)
    # Some writers repeat the finest size in every level, and others give each level its own.
    size, finest = _own_size(own), _own_size(first) or _own_size(attributes.parents)
    if level and size and finest and size != finest:
        return [1.0] * rank
    stated = own.get("downsamplingFactors")
    if stated is None and level and name != "s0" and (finest or not size):
        lists = (attributes.get(field) for field in ("scales", "downsamplingFactors"))
        number = int(level[1])
        stated = next((x[number] for x in lists if isinstance(x, list) and number < len(x)), None)
        if stated is None:
            pairs = zip(first["dimensions"], own["dimensions"], strict=True)
            stated = [max(1, round(a / max(b, 1))) for a, b in pairs]
    stated = _for_each_axis(stated or [1] * rank, rank, 1)
    return fields.positive_numbers(stated, "downsamplingFactors", rank)


def _units(stated: Any, rank: int) -> list[str | None]:
    if stated is None:
        return [None] * rank
    stated = _for_each_axis(stated, rank, None)
    if not isinstance(stated, list) or len(stated) != rank:
        raise MetadataError(f"units must be a list of {rank}")
    return [unit if isinstance(unit, str) and unit else None for unit in stated]
