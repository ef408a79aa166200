"""The metadata of new Zarr arrays and groups."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.codecs import BloscCodec
from zarr.dtype import parse_dtype

from fsmount.store.arrays import Axis, StoredArray
from fsmount.store.arrays.blocks import default_chunks
from fsmount.store.arrays.description import make_axes
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.zarr.array import open_array
from fsmount.store.errors import MetadataError
from fsmount.store.kv.values import Document
from fsmount.store.location import join

_FIXED_WIDTH = {"S": "null_terminated_bytes", "U": "fixed_length_utf32", "V": "raw_bytes"}

Documents = dict[str, Any]
"""A node's metadata by file name. The one that makes it a node comes last."""


def open_new_array(catalog: Catalog, path: str, documents: Documents) -> StoredArray:
    name, content = list(documents.items())[-1]
    document = Document(content, join(path, name), time.time_ns(), 0)
    stated = documents.get(".zattrs") or content.get("attributes", {})
    return open_array(catalog, path, document, stated)


def array_documents(
    version: int,
    shape: Sequence[int],
    dtype: np.dtype,
    axes: Sequence[Axis] | None,
    attributes: Mapping[str, Any] | None,
    codec: tuple[str, int] = ("blosc-zstd", 3),
    fill: Any = None,
    **layout: Any,
) -> Documents:
    """`layout` may give `chunks` and `shards`. In v2, `fill` means "missing" to xarray."""
    stated = dict(attributes or {})
    names = None if axes is None else [axis.name for axis in axes]
    if axes and any(axis.unit for axis in axes):
        sizes = [axis.unit and f"{axis.scale} {axis.unit}" for axis in axes]
        stated.setdefault("dimension_units", sizes)
    if version == 2 and names is not None:
        stated["_ARRAY_DIMENSIONS"], names = names, None
    layout.setdefault("chunks", default_chunks(axes or make_axes(shape, shape)))
    settings = {"dtype": dtype, "fill_value": fill, "dimension_names": names, **layout}
    settings |= {"zarr_format": version, "compressors": _compressor(*codec, version, dtype)}
    written, own = dict[str, Any](), {}
    try:
        # zarr-python warns of these types, and its releases spell records differently. An
        # interrupted copy is known by its metadata, so an integer stands in, and we spell them.
        if version == 3 and dtype.kind in _FIXED_WIDTH:
            kind: Any = parse_dtype(dtype, zarr_format=3)
            usual = 0 if dtype.names else kind.default_scalar()
            spelt = kind.to_json_scalar(usual if fill is None else fill, zarr_format=2)
            own = {"data_type": _spell(dtype), "fill_value": spelt}
            settings |= {"dtype": "u4" if dtype.kind == "U" else "u1", "fill_value": 0}
        zarr.create_array(written, shape=tuple(shape), attributes=stated, **settings)
    except (ValueError, TypeError) as error:
        raise MetadataError(f"Zarr cannot hold {dtype} values: {error}") from None
    order = [name for name in (".zattrs", ".zarray", "zarr.json") if name in written]
    return {name: json.loads(written[name].to_bytes()) | own for name in order}


def _compressor(name: str, level: int, version: int, dtype: np.dtype) -> Any:
    inner: Any = name.removeprefix("blosc-")
    if inner != name and version == 2:
        return numcodecs.Blosc(inner, level)
    if inner != name:
        return BloscCodec(cname=inner, clevel=level, shuffle="shuffle", typesize=dtype.itemsize)
    v2, v3 = {"id": name, "level": level}, {"name": name, "configuration": {"level": level}}
    return None if name == "none" else v2 if version == 2 else [v3]


def _spell(dtype: np.dtype) -> Any:
    if dtype.names:
        fields = [[name, _spell(dtype[name])] for name in dtype.names]
        return {"name": "structured", "configuration": {"fields": fields}}
    if name := _FIXED_WIDTH.get(dtype.kind):
        return {"name": name, "configuration": {"length_bytes": dtype.itemsize}}
    return parse_dtype(dtype, zarr_format=3).to_json(zarr_format=3)


def group_documents(version: int, attributes: Mapping[str, Any] | None = None) -> Documents:
    if version == 2:
        return ({".zattrs": attributes} if attributes else {}) | {".zgroup": {"zarr_format": 2}}
    return {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}}
