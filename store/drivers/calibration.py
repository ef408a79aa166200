"""Gathers what the conventions for calibration need to know of an array's neighbours."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Axis, Description, Role, StoredArray
from fsmount.store.arrays.description import make_axes
from fsmount.store.arrays.units import microns_per
from fsmount.store.catalog import Catalog
from fsmount.store.conventions import fields, volumes, webknossos
from fsmount.store.conventions.ome.image import Image
from fsmount.store.errors import MetadataError
from fsmount.store.location import join

_OF_A_MAP = ("grid_mapping", "crs", "_CRS", "proj:code")


def n5_axes(
    catalog: Catalog, path: str, own: dict[str, Any], shape: Sequence[int], chunks: Sequence[int]
) -> tuple[tuple[Axis, ...], tuple[str, ...]]:
    """The axes, and a note if the attributes could not be used."""
    stored, stated = make_axes(shape, chunks), None
    try:
        with fields.reading("axis names and pixel sizes are ignored"):
            volume = _volume(catalog, path, shape, own, is_n5=True)
            if not volumes.has_transform(volume.own) and not volumes.is_by_imagej(own):
                stated = _from_ome_in_n5(catalog, path, shape)
        stated = stated or volumes.stated_axes(volume)
    except MetadataError as error:
        return volumes.described(stored, volumes.plain_axes(shape)), (str(error),)
    return volumes.described(stored, stated or stored), ()


def with_volume_attributes(catalog: Catalog, path: str, description: Description) -> Description:
    """For Zarr and HDF5. An array's `dimension_units` count for more, as do a map's coordinates."""
    own, axes = description.attributes, description.axes
    if not axes or not description.storage.get("format", "").startswith(("zarr", "hdf5")):
        return description
    is_named = description.names_are_stated
    if not is_named and axes[-1].role is Role.CHANNEL and microns_per(axes[-1].unit):
        pairs = zip(axes, volumes.plain_axes(description.shape), strict=True)
        axes = tuple(replace(axis, name=other.name, role=other.role) for axis, other in pairs)
        description = replace(description, axes=axes)
    volume = _volume(catalog, path, description.shape, own, is_n5=False)
    is_map = any(axis.coordinate for axis in axes) or any(name in own for name in _OF_A_MAP)
    if is_map and not volumes.has_transform(volume.own):
        return description
    try:
        stated = volumes.stated_axes(replace(volume, names=description.names if is_named else None))
    except MetadataError as error:
        notes = (str(error),) * volumes.has_own_size(description)
        return replace(description, notes=description.notes + notes)
    if stated is None:
        return description
    axes = tuple(map(_unless_calibrated, axes, volumes.described(axes, stated)))
    return replace(description, axes=axes, layout_attributes=volumes.layout_among(own))


def layer_at(catalog: Catalog, path: str, folders: Collection[str]) -> webknossos.Layer | None:
    """`folders` are some of those in it. Most groups are ruled out by them, without a request."""
    dataset, _, name = path.rpartition("/")
    if not path or "0" in folders or not any(map(webknossos.MAG_NAME.fullmatch, folders)):
        return None
    with contextlib.suppress(MetadataError):
        if document := catalog.optional_document(dataset, webknossos.PROPERTIES):
            return webknossos.Layer.named(name, document.content)
    return None


def _unless_calibrated(own: Axis, stated: Axis) -> Axis:
    if (own.unit is None and own.scale == 1) or own.scale == stated.scale:
        return replace(stated, unit=own.unit or stated.unit)
    origin = stated.origin or 0.0
    if own.unit != stated.unit:  # it has no meaning but in pixels
        origin *= (own.scale or 1) / (stated.scale or 1)
    return replace(stated, scale=own.scale, unit=own.unit, origin=origin)


def _volume(
    catalog: Catalog, path: str, shape: Sequence[int], own: Mapping[str, Any], *, is_n5: bool
) -> volumes.Volume:
    above = []
    for _, group, below in catalog.groups_above(path):
        if group.format == "n5" if is_n5 else group.has_zarr_conventions:
            above.append(group.attributes)
            with contextlib.suppress(MetadataError):  # others have a `multiscales` too
                image = Image.of(group)
                if image and volumes.has_transform(entry := image.levels.get(below, {})):
                    own = {"transform": entry["transform"], **own}
    volume = volumes.Volume(shape, own, is_n5, above)
    parent, _, name = path.rpartition("/")
    if not (match := volumes.LEVEL_NAME.fullmatch(name)) or not (is_n5 or volume.size_name):
        return volume
    finest, finest_shape = own, shape
    if is_n5:  # its node cannot be opened, as that may be what is being done
        first = catalog.optional_document(join(parent, "s0"), "attributes.json")
        if first and len(first.content.get("dimensions", ())) == len(shape):
            finest = first.content
            finest_shape = fields.integers(finest["dimensions"], "the dimensions of s0")[::-1]
    elif isinstance(node := catalog.neighbour(join(parent, "s0")), StoredArray):
        finest, finest_shape = node.description.attributes, node.shape
    return replace(volume, level=volumes.Level(int(match[1]), finest, finest_shape))


def _from_ome_in_n5(catalog: Catalog, path: str, shape: Sequence[int]) -> tuple[Axis, ...] | None:
    """OME's `multiscales`. Fiji lists them fastest axis first in N5, and so begins with x."""
    for _, group, level in catalog.groups_above(path):
        try:
            image = Image.of(group)
        except MetadataError:  # others use the name too
            continue
        if image and "coordinateTransformations" in image.levels.get(level, ()):
            order = slice(None, None, -1 if image.multiscale["axes"][0]["name"] == "x" else 1)
            plain = Description(volumes.plain_axes(shape[order]), np.dtype(np.uint8))
            return image.describe(level, plain, ()).axes[order]
    return None
