"""An array's metadata document, turned into a description."""

import re
from collections.abc import Iterator
from dataclasses import replace
from operator import index
from typing import Any

import numpy as np

from fsmount.store.arrays import Axis, Description, cf
from fsmount.store.arrays.description import check_limits, make_axes, marks_among, without_marks
from fsmount.store.conventions import nczarr
from fsmount.store.drivers.zarr import old_writers
from fsmount.store.drivers.zarr.data_types import NarrowType, named, scalar, v2_type, v3_type
from fsmount.store.errors import MetadataError

_QUANTITY = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)?\s*(.*?)\s*", re.DOTALL)
_CODEC_FIELDS = ("codecs", "filters", "compressor")
_V3_FIELDS = {
    *("zarr_format", "node_type", "shape", "data_type", "fill_value", "codecs", "attributes"),
    *("chunk_grid", "chunk_key_encoding", "dimension_names"),
}
_KEY_ENCODINGS = {"default": (["c"], "/"), "v2": ([], ".")}


class Metadata:
    """By the specification, as the classes that zarr-python parses it with are private."""

    def __init__(self, content: dict[str, Any], attributes: dict[str, Any]) -> None:
        self.stated, self.version = content, int(content["zarr_format"])
        self.is_nczarr = nczarr.find(nczarr.ARRAY, attributes, content) is not None
        if self.version == 2:
            content, attributes = nczarr.as_plain_zarr(old_writers.respell_v2(content), attributes)
            chunks, data_type = content["chunks"], content["dtype"]
            encoding, keys = "v2", {"separator": content.get("dimension_separator")}
        else:
            _refuse_extensions(content)
            chunks, data_type = named(content["chunk_grid"])[1]["chunk_shape"], content["data_type"]
            encoding, keys = named(content["chunk_key_encoding"])
        self.content, self.attributes = content, attributes
        """As the specification would have them."""
        self.codec_names = list(codec_names([content.get(name) for name in _CODEC_FIELDS]))
        if any("pickle" in name.lower() for name in self.codec_names):
            raise MetadataError("the pickle codec can run code, so it is never decoded")
        self.key_prefix, usual_separator = _KEY_ENCODINGS[encoding]
        self.separator = keys.get("separator") or usual_separator
        if self.separator not in ("/", "."):
            raise MetadataError(f"chunk keys cannot be separated by {self.separator}")
        self.shape, self.object_shape = (*map(index, content["shape"]),), (*map(index, chunks),)
        if len(self.shape) != len(chunks):
            raise MetadataError("the array and its chunks have different numbers of dimensions")
        self.narrow_type = narrow = NarrowType.of(data_type)
        self.stored_dtype, self.stored_fill = self._stored_type(data_type)
        """As the codecs see them."""
        self.dtype = narrow.wide if narrow else self.stored_dtype
        self.fill_value = narrow.widen(self.stored_fill)[()] if narrow else self.stored_fill

    def _stored_type(self, stated: Any) -> tuple[np.dtype, Any]:
        fill = self.content.get("fill_value")
        if self.narrow_type:
            return self.narrow_type.bits, self.narrow_type.bits_of(fill)
        data_type = v2_type(stated, self.codec_names) if self.version == 2 else v3_type(stated)
        dtype = data_type.to_native_dtype()
        if fill is None and self.version == 2:  # undefined; a time of 0 would pass for 1970
            return dtype, np.array("NaT", dtype) if dtype.kind in "Mm" else np.zeros((), dtype)
        return dtype, scalar(fill, data_type, self.version)

    def describe(self, inner_chunks: tuple[int, ...] | None) -> Description:
        attributes, chunks = self.attributes, inner_chunks or self.object_shape
        dtype = self.dtype if self.dtype.hasobject else self.dtype.newbyteorder("<")
        check_limits(self.shape, chunks, dtype.itemsize)
        names = self.content.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS")
        names = names if isinstance(names, list) else None
        axes = make_axes(self.shape, chunks, names)
        if inner_chunks:
            sides = zip(axes, self.object_shape, strict=True)
            axes = tuple(replace(axis, chunks_per_shard=size // axis.chunk) for axis, size in sides)
        axes = with_dimension_units(axes, attributes)
        storage = {
            "format": f"zarr{self.version}",
            "shape": list(self.shape),
            "chunks": list(chunks),
            "shards": list(self.object_shape) if inner_chunks else None,
            "dimension_names": names,
            "codecs": self.codec_names,
            "fill_value": self.content.get("fill_value"),
        }
        if self.is_nczarr:
            storage["nczarr"] = True
        if self.narrow_type:
            storage["data_type"] = self.narrow_type.name
        return Description(
            *(axes, dtype, without_marks(attributes)),
            marks=marks_among(attributes),
            missing_value=cf.missing_value(self._stated_missing_value(), dtype),
            storage=storage,
            names_are_stated=bool(names) and all(isinstance(name, str) for name in names or ()),
            has_ambiguous_fill=self.version == 2 and storage["fill_value"] == 0,
        )

    def _stated_missing_value(self) -> Any:
        """In v2, xarray keeps `_FillValue` as the fill value. But 0 is every writer's default."""
        stated, fill = self.attributes.get("_FillValue"), self.content.get("fill_value")
        if stated is None and self.version == 2 and "_ARRAY_DIMENSIONS" in self.attributes:
            is_packed = any(name in self.attributes for name in cf.PACKING)
            if self.is_nczarr:
                return nczarr.implied_missing_value(fill, self.dtype)
            if self.dtype.kind in "iuf" and fill is not None and (is_packed or self.fill_value):
                return self.fill_value
        return stated


def codec_names(tree: Any, is_name: bool = True) -> Iterator[str]:
    """Of every codec in a list of them, nested ones too, and each before those inside it."""
    if isinstance(tree, dict):
        for key in sorted(tree, key=lambda key: key not in ("name", "id")):
            yield from codec_names(tree[key], key in ("name", "id", "codecs", "index_codecs"))
    elif isinstance(tree, list):
        for branch in tree:
            yield from codec_names(branch, is_name)
    elif is_name and isinstance(tree, str):
        yield tree


def _refuse_extensions(content: dict[str, Any]) -> None:
    if (version := content["zarr_format"]) != 3:
        raise MetadataError(f"Zarr version {version} is not supported")
    if (grid := named(content["chunk_grid"])[0]) != "regular":
        raise MetadataError(
            f"a {grid} chunk grid is not supported, only a regular one; "
            "rewrite the array with zarr-python in chunks of one size"
        )
    for name in content.keys() - _V3_FIELDS:
        stated = content[name]  # `storage_transformers` is usually there, but empty
        if stated != [] and (not isinstance(stated, dict) or stated.get("must_understand", True)):
            raise MetadataError(f"the extension {name} is not supported")


def with_dimension_units(axes: tuple[Axis, ...], attributes: dict[str, Any]) -> tuple[Axis, ...]:
    units = attributes.get("dimension_units")
    is_stated = isinstance(units, list) and len(units) == len(axes)
    return tuple(map(_calibrated, axes, units or ())) if is_stated else axes


def _calibrated(axis: Axis, unit: object) -> Axis:
    """`dimension_units`, as TensorStore and Neuroglancer spell it: "4 nm" or [4, "nm"]."""
    if isinstance(unit, list):
        unit = " ".join(map(str, unit))
    if not isinstance(unit, str) or not (match := _QUANTITY.fullmatch(unit)):
        return axis
    scale = float(match[1] or 1)
    return replace(axis, scale=scale, unit=match[2] or None) if 0 < abs(scale) < np.inf else axis
