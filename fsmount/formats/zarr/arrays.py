"""`data.zarr`: an image as OME-Zarr with its pyramid, and any other array as a plain one."""

import contextlib
import functools
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.formats.attributes import as_json
from fsmount.formats.layout import NotOfferedError
from fsmount.formats.zarr.chunks import Chunks
from fsmount.formats.zarr.nodes import VERSION, ZarrNode
from fsmount.store.arrays import Array, Description, Role, cf, picture, units
from fsmount.store.arrays.description import without_marks
from fsmount.store.arrays.views import index, reduce, reducers
from fsmount.store.arrays.views.values import ValueView
from fsmount.store.conventions.geo import crs
from fsmount.store.conventions.ome import stating
from fsmount.store.drivers import blueprint
from fsmount.store.drivers.zarr import blueprints
from fsmount.store.drivers.zarr.documents import Documents, array_documents, group_documents
from fsmount.store.errors import InexactValueError, MetadataError, ViewError

_FEW_TEXTS, _LENGTH_OF_FEW, _LENGTH_OF_MANY = 4096, 1024, 256
_ROOM_FOR_A_PLACE = 2048


def store_of(array: Array) -> ZarrNode:
    """Raises `NotOfferedError`. May read the metadata of stored levels."""
    return _pyramid(array) if is_image(array) else _plain(with_fixed_width(array))


def is_image(array: Array) -> bool:
    """OME-Zarr would call any axis a length, and has no place for a CRS or for coordinates."""
    description = array.description
    if description.georeference or any(axis.compass for axis in description.axes):
        return False
    named = picture.named_space(description).values()
    for at, axis in enumerate(description.axes):
        is_length = units.microns_per(axis.unit) or (at in named and not axis.coordinate)
        if axis.role is Role.SPACE and not is_length:
            return False
    try:
        blueprints.as_image(array)
    except ViewError:
        return False
    return True


def check(array: Array) -> None:
    if array.dtype.hasobject and array.dtype.kind != "T":
        raise NotOfferedError("its values differ in length, so a chunk's size would take a read")
    if not array.dtype.itemsize:
        raise NotOfferedError(f"Zarr cannot hold {array.dtype} values")


def with_fixed_width(array: Array) -> Array:
    """A chunk's size is needed before any of its texts is read."""
    check(array)
    if array.dtype.kind != "T":
        return array
    length = _LENGTH_OF_FEW if math.prod(array.shape) <= _FEW_TEXTS else _LENGTH_OF_MANY
    dtype = np.dtype(f"<U{length}")

    def pad(texts: np.ndarray) -> np.ndarray:
        if not np.array_equal(padded := texts.astype(dtype), texts):
            raise InexactValueError(
                f"a text is over the limit of {length:,} characters in this Zarr store, or ends "
                "in NUL; read it from Python"
            )
        return padded

    description = replace(array.description, dtype=dtype, missing_value=None)
    return ValueView(array, description, ("utf-32", length), pad)


def documents_of(chunks: Chunks, attributes: Mapping[str, Any]) -> Documents:
    """Of an array. No chunk is absent, so a fill value only ever says which values are missing."""
    description = chunks.array.description
    stated = json.loads(as_json(without_marks(attributes)))
    stated.pop("_FillValue", None)
    bare = [replace(axis, unit=None) for axis in description.axes]
    documents = array_documents(
        VERSION,
        description.shape,
        description.dtype,
        bare,
        stated,
        ("none", 0),
        description.missing_value,
        chunks=chunks.shape,
    )
    # OME-Zarr requires it, and it keeps folders small.
    documents[".zarray"]["dimension_separator"] = "/"
    return documents


def _plain(array: Array) -> ZarrNode:
    chunks, described = Chunks(array), array.description

    def documents(description: Description, **more: Any) -> Documents:
        description = blueprint.with_calibration_restated(description)
        description = replace(description, attributes=cf.stating_valid_range(description))
        stated = blueprint.portable_attributes(description)
        axes = [blueprint.calibrated(axis) for axis in description.axes]
        if any(axis.unit for axis in axes):
            stated["dimension_units"] = blueprint.dimension_units(
                [a if a.unit else None for a in axes]
            )
        stated |= blueprint.image_attributes(description) | _crs_for_gdal(described) | more
        return documents_of(chunks, stated)

    def sketch() -> Documents:
        room = _ROOM_FOR_A_PLACE + len(as_json([_crs_for_gdal(described), described.names]))
        return documents(replace(described, georeference=None), room=" " * room)

    whole = functools.partial(documents, described)
    return ZarrNode([array], whole, chunks, sketch=sketch if described.georeference else None)


def _crs_for_gdal(description: Description) -> dict[str, Any]:
    with contextlib.suppress(MetadataError):
        if description.georeference and (stated := description.georeference.crs):
            return {"_CRS": {"wkt": crs.parse(stated).to_wkt()}}
    return {}


def _pyramid(array: Array) -> ZarrNode:
    levels = _levels(array)
    description = levels[0].description

    def documents() -> Documents:
        axes = [level.description.axes for level in levels]
        multiscale = stating.multiscale(axes, reduce.usual_method(description), states_zero=True)
        ome: dict[str, Any] = {"multiscales": [multiscale]}
        if description.is_label:
            ome["image-label"] = {}
        if channels := picture.channels_of(description):
            ome["omero"] = stating.omero(channels, description)
        return group_documents(VERSION, stating.as_attributes(VERSION, ome))

    attributes = blueprint.portable_attributes(description)
    members = {}
    for number, level in enumerate(levels):
        chunks = Chunks(level, is_image=True)
        own = functools.partial(documents_of, chunks, attributes)
        members[str(number)] = ZarrNode([level], own, chunks, stated=("level", attributes))
    return ZarrNode(levels, documents, members=members, stated=picture.channels_of(description))


def _levels(array: Array) -> list[Array]:
    """Full size, the stored levels, then ever smaller bins of the last, as `copy` would choose."""
    levels = [full := _calibrated(array)]
    for level in map(_calibrated, array.coarser_levels()):
        pairs = zip(level.description.axes, full.description.axes, strict=True)
        if all(own.size == axis.size for own, axis in pairs if axis.role is Role.CHANNEL):
            levels.append(level)
    base, factors = levels[-1], [1] * len(array.shape)
    is_sorted = reduce.usual_method(base.description) == "mode"
    most = reducers.MOST_SORTED if is_sorted else reducers.MOST_SUMMED
    for step, _ in blueprints.pyramid_levels(base.description.axes)[1:]:
        factors = [factor * more for factor, more in zip(factors, step, strict=True)]
        block = math.prod(map(min, factors, base.shape))
        levels.append(reduce.downsample(base, factors, None if block <= most else "stride"))
    return levels


def _calibrated(array: Array) -> Array:
    image = blueprints.as_image(array)
    axes = tuple(map(blueprint.calibrated, image.description.axes))
    return index.redescribe(image, replace(image.description, axes=axes))
