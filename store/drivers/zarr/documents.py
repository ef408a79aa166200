"""The metadata of new Zarr arrays and groups."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.codecs import BloscCodec

from fsmount.store.arrays.blocks import default_chunks
from fsmount.store.arrays.description import Axis, make_axes
from fsmount.store.arrays.stored import StoredArray
from fsmount.store.catalog import Catalog, Document
from fsmount.store.drivers.zarr.array import open_array
from fsmount.store.errors import MetadataError
from fsmount.store.location import join

Documents = dict[str, Any]
"""A node's metadata by file name. The one that makes it a node comes last."""


def open_new_array(catalog: Catalog, path: str, documents: Documents) -> StoredArray:
    name, content = list(documents.items())[-1]
    document = Document(content, join(path, name), time.time_ns(), 0)
    stated = documents.get(".zattrs") or content.get("attributes", {})
    return open_array(catalog, path, document, stated, document.modified_ns)


def array_documents(
    version: int,
    shape: Sequence[int],
    dtype: np.dtype,
    axes: Sequence[Axis] | None,
    attributes: Mapping[str, Any] | None,
    **overrides: Any,
) -> Documents:
    """`overrides` are arguments for `zarr.create_array`."""
    stated = dict(attributes or {})
    names = [axis.name for axis in axes] if axes else None
    if axes and any(axis.unit for axis in axes):
        stated["dimension_units"] = [axis.unit and f"{axis.scale} {axis.unit}" for axis in axes]
    settings: dict[str, Any]
    if version == 3:
        compressor = BloscCodec(cname="zstd", clevel=3, shuffle="shuffle", typesize=dtype.itemsize)
        settings = {"compressors": compressor, "dimension_names": names}
    else:  # to xarray, a v2 fill value would mean "missing"
        settings = {"compressors": numcodecs.Blosc("zstd", 3), "fill_value": None}
        stated |= {"_ARRAY_DIMENSIONS": names} if names else {}
    written: dict[str, Any] = {}
    chunks = default_chunks(axes or make_axes(shape, shape))
    settings |= {"zarr_format": version, "attributes": stated, "chunks": chunks, **overrides}
    try:
        zarr.create_array(written, shape=tuple(shape), dtype=dtype, **settings)
    except (ValueError, TypeError) as error:
        raise MetadataError(f"Zarr cannot hold {dtype} values: {error}") from None
    order = (".zattrs", ".zarray", "zarr.json")
    return {name: json.loads(written[name].to_bytes()) for name in order if name in written}


def group_documents(version: int, attributes: Mapping[str, Any] | None = None) -> Documents:
    if version == 2:
        return ({".zattrs": attributes} if attributes else {}) | {".zgroup": {"zarr_format": 2}}
    return {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}}
