"""Blueprints of Zarr arrays and OME-Zarr pyramids."""

import base64
import math
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Axis, Description, Role, cf, picture, units
from fsmount.store.arrays.blocks import chunks_for, extents
from fsmount.store.arrays.description import MAX_CHUNK_BYTES
from fsmount.store.arrays.views import index
from fsmount.store.conventions.ome import stating
from fsmount.store.drivers import blueprint
from fsmount.store.drivers.blueprint import Blueprint, Choices, NewLevel
from fsmount.store.drivers.zarr.documents import Documents, array_documents, group_documents
from fsmount.store.errors import MetadataError, ViewError
from fsmount.store.location import join

_COARSEST_EDGE = 256
_MOST_LEVELS = 32


def plain(array: Array, choices: Choices, version: int = 3) -> Blueprint:
    choices.refuse(f"Zarr v{version}", "levels", *(["shards"] if version == 2 else []))
    description = blueprint.with_calibration_restated(array.description)
    documents = _array(description, choices, version, **blueprint.image_attributes(description))
    return _one_array(documents, version)


def variable(array: Array, choices: Choices, version: int) -> Blueprint:
    """Within a group, so its attributes go on naming its coordinates, bounds and grid mapping."""
    choices.refuse(f"Zarr v{version}", *(["shards"] if version == 2 else []))
    description = array.description
    attributes = cf.stating_valid_range(description)
    gone = ("_ARRAY_DIMENSIONS", "dimension_units", *description.layout_attributes)
    kept = {
        k: v for k, v in attributes.items() if k not in gone and not k.lower().startswith("_nczarr")
    }
    if version == 2 and not description.axes:
        kept["_ARRAY_DIMENSIONS"] = []  # which xarray demands of a scalar too
    if description.is_label or any(axis.unit for axis in description.axes):
        description = blueprint.with_calibration_restated(description)
        kept |= blueprint.portable_attributes(description) | blueprint.image_attributes(description)
    return _one_array(_array_with(description, choices, version, kept), version)


def level(array: Array, choices: Choices, version: int) -> Blueprint:
    """Of an image whose own metadata is copied too, and has the calibration."""
    choices.refuse(f"Zarr v{version}", *(["shards"] if version == 2 else []))
    description = array.description
    axes = tuple(replace(axis, unit=None) for axis in description.axes)
    if description.missing_value is None:
        choices = replace(choices, fill_value=0)
    return _one_array(_array(replace(description, axes=axes), choices, version), version)


def _one_array(documents: Documents, version: int) -> Blueprint:
    # Where there is no fill value, the specification leaves an unwritten chunk undefined.
    has_no_fill = version == 2 and documents[".zarray"]["fill_value"] is None
    return Blueprint(
        blueprint.encode_documents(documents), (NewLevel(""),), stores_blank_chunks=has_no_fill
    )


def as_image(array: Array) -> Array:
    axes = array.description.axes
    space = sum(axis.role is Role.SPACE for axis in axes)
    channels = sum(axis.role is Role.CHANNEL for axis in axes)
    if space not in (2, 3) or channels > 1 or len(axes) - space - channels > 1:
        raise ViewError(
            "OME-Zarr takes two or three space axes, and perhaps one of time and one of channels, "
            f"not {', '.join(array.description.names)}; a view such as axes_t+z+y+x renames them"
        )
    if array.dtype.kind not in "biuf" or 0 in array.shape:
        raise ViewError(f"OME-Zarr cannot hold {array.dtype} values of shape {array.shape}")
    if (coloured := picture.with_colours_stated(array.description)) is not array.description:
        array = index.redescribe(array, coloured)
    return blueprint.in_standard_order(array)


def pyramid(array: Array, choices: Choices) -> Blueprint:
    """OME-Zarr 0.5."""
    if choices.levels is not None and not 1 <= choices.levels <= _MOST_LEVELS:
        raise ViewError(f"levels must be 1 to {_MOST_LEVELS}")
    description = array.description
    axes = tuple(map(blueprint.calibrated, description.axes))
    choices = replace(choices, chunks=chunks_for(description, choices.chunks))
    shrinking = pyramid_levels(axes, choices.levels)
    documents: Documents = {}
    for number, (_, of_level) in enumerate(shrinking):
        own = _array(replace(description, axes=of_level), choices, 3)
        documents |= {join(str(number), name): content for name, content in own.items()}
    method = "mode" if description.is_label else "mean"
    multiscale = stating.multiscale([each for _, each in shrinking], method, states_zero=True)
    ome: dict[str, Any] = {"multiscales": [multiscale]}
    if description.is_label:
        ome["image-label"] = {}
    if channels := picture.channels_of(description):
        ome["omero"] = stating.omero(channels, description)
    levels = [NewLevel(str(number), factors) for number, (factors, _) in enumerate(shrinking)]
    documents |= group_documents(3, stating.as_attributes(3, ome))
    return Blueprint(blueprint.encode_documents(documents), tuple(levels), method)


def pyramid_levels(
    axes: tuple[Axis, ...], count: int | None = None
) -> list[tuple[tuple[int, ...], tuple[Axis, ...]]]:
    """For each level, the factors that make it of the one before, and its axes."""
    levels: list[tuple[tuple[int, ...], tuple[Axis, ...]]] = [((), axes)]
    while len(levels) != count:
        longest = max(axis.size for axis in axes if axis.role is Role.SPACE)
        if longest <= (1 if count else _COARSEST_EDGE):
            break
        factors = _next_factors(axes)
        levels.append((factors, axes := tuple(map(Axis.bin, axes, factors))))
    return levels


def _array(description: Description, choices: Choices, version: int, **own: Any) -> Documents:
    return _array_with(
        description, choices, version, blueprint.portable_attributes(description) | own
    )


def _array_with(
    description: Description, choices: Choices, version: int, attributes: dict[str, Any]
) -> Documents:
    dtype, chunks = description.dtype, chunks_for(description, choices.chunks)
    name, level = choices.codec_among(blueprint.CODECS)
    codec = name, blueprint.USUAL_LEVEL if level is None else level
    fill, layout = choices.fill_for(description), {"chunks": chunks}
    if (missing := description.missing_value) is not None:  # as xarray spells it in each version
        attributes.pop("_FillValue", None)
        if version == 3 and dtype.kind == "f":
            attributes["_FillValue"] = base64.b64encode(np.float64(missing).tobytes()).decode()
        elif version == 3 or missing == 0:
            attributes["_FillValue"] = missing.item()
    if choices.shards is not None:
        shards = layout["shards"] = extents(choices.shards, description.axes, chunks, "shards")
        if any(shard % chunk for shard, chunk in zip(shards, chunks, strict=True)):
            raise ViewError(f"shards {list(shards)} are not whole chunks of {list(chunks)}")
        if math.prod(shards) * dtype.itemsize > MAX_CHUNK_BYTES:
            raise ViewError(f"a decoded shard of {list(shards)} is over the limit of 2 GiB")
    shape, axes = description.shape, tuple(map(blueprint.calibrated, description.axes))
    try:
        return array_documents(
            version, shape, dtype, axes or None, attributes, codec, fill, **layout
        )
    except MetadataError as error:
        raise ViewError(str(error)) from None


def _next_factors(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    """Thick slices are left alone until the other axes have caught up."""
    sizes = {
        at: (axis.scale or 1.0) * (units.microns_per(axis.unit) or 1.0)
        for at, axis in enumerate(axes)
        if axis.role is Role.SPACE and axis.size > 1
    }
    finest = min(sizes.values())
    return tuple(2 if sizes.get(at, math.inf) < 2 * finest else 1 for at in range(len(axes)))
