"""An array's metadata document, turned into a description."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata
from zarr.errors import UnstableSpecificationWarning, ZarrUserWarning

from fsmount.store.arrays import cf
from fsmount.store.arrays.description import Axis, Description, check_limits, make_axes
from fsmount.store.errors import MetadataError

Metadata = ArrayV2Metadata | ArrayV3Metadata

# Advice for people who are creating arrays, given whenever one is opened.
warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr", ZarrUserWarning)
warnings.filterwarnings("ignore", category=UnstableSpecificationWarning)

_QUANTITY = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)?\s*(.*?)\s*", re.DOTALL)
_CODEC_FIELDS = ("codecs", "filters", "compressor")


def parse(content: dict[str, Any]) -> Metadata:
    if any("pickle" in name.lower() for name in codec_names(content)):
        raise MetadataError("the pickle codec can run code, so it is never decoded")
    if len(content["shape"]) > 1000:  # before zarr-python spends time on it
        check_limits(content["shape"], [], 1)
    if content.get("zarr_format") == 3:
        return ArrayV3Metadata.from_dict({**content, "attributes": {}})
    dtype, fill_value = content["dtype"], content.get("fill_value")
    if isinstance(dtype, str) and re.fullmatch(r"[<>]([iub]1|[SV]\d+)", dtype):
        dtype = "|" + dtype[1:]  # netCDF and others give single bytes an order
    filters = content.get("filters") or None
    return ArrayV2Metadata.from_dict(
        {**content, "dtype": dtype, "fill_value": fill_value, "filters": filters}
        | {"dimension_separator": content.get("dimension_separator") or "."}
    )


def codec_names(content: dict[str, Any]) -> Iterator[str]:
    """Of every codec in a metadata document, nested ones too."""
    for codec in _objects([content.get(name) for name in _CODEC_FIELDS]):
        yield from (name for name in (codec.get("name"), codec.get("id")) if isinstance(name, str))


def _objects(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for branch in tree:
            yield from _objects(branch)


def describe(
    metadata: Metadata, content: dict[str, Any], attributes: dict[str, Any], chunks: tuple[int, ...]
) -> Description:
    dtype = metadata.dtype.to_native_dtype()
    dtype = dtype if dtype.hasobject else dtype.newbyteorder("<")
    check_limits(metadata.shape, chunks, dtype.itemsize)
    names = content.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS")
    names = names if isinstance(names, list) else None
    axes = make_axes(metadata.shape, chunks, names)
    units = attributes.get("dimension_units")
    if isinstance(units, list) and len(units) == len(axes):
        axes = tuple(map(_calibrated, axes, units))
    storage = {
        "format": f"zarr{metadata.zarr_format}",
        "shape": list(metadata.shape),
        "chunks": list(chunks),
        "shards": list(metadata.shards) if metadata.shards else None,
        "dimension_names": names,
        "codecs": list(codec_names(content)),
        "fill_value": content.get("fill_value"),
    }
    missing = _missing_value(metadata, attributes, dtype)
    return Description(
        *(axes, dtype, attributes),
        missing_value=missing,
        storage=storage,
        names_are_stated=bool(names) and all(isinstance(name, str) for name in names or ()),
        has_ambiguous_fill=metadata.zarr_format == 2 and content.get("fill_value") == 0,
    )


def _calibrated(axis: Axis, unit: object) -> Axis:
    """`dimension_units`, as TensorStore and Neuroglancer spell it: "4 nm" or [4, "nm"]."""
    if isinstance(unit, list):
        unit = " ".join(map(str, unit))
    if not isinstance(unit, str) or not (match := _QUANTITY.fullmatch(unit)):
        return axis
    scale = float(match[1] or 1)
    return replace(axis, scale=scale, unit=match[2] or None) if 0 < abs(scale) < np.inf else axis


def _missing_value(metadata: Metadata, attributes: dict[str, Any], dtype: np.dtype) -> Any:
    """In v2, xarray keeps `_FillValue` as the fill value. But 0 is also every writer's default."""
    stated = attributes.get("_FillValue")
    if stated is None and metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes:
        is_packed = any(name in attributes for name in cf.PACKING)
        if dtype.kind in "iuf" and (is_packed or metadata.fill_value != 0):
            stated = metadata.fill_value
    return cf.missing_value(stated, dtype)
