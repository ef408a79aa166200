"""N5 datasets. Every list in their metadata, and a block's path, is fastest axis first."""

import math
import struct
from collections.abc import Callable
from typing import Any

import numcodecs
import numpy as np

from fsmount.store.arrays import ChunkIndex, Description, StoredArray, shape_of
from fsmount.store.arrays.description import check_limits, marks_among, without_marks
from fsmount.store.arrays.fetched import Kernel
from fsmount.store.catalog import Catalog
from fsmount.store.codecs.compression import decompressor
from fsmount.store.conventions import fields, volumes
from fsmount.store.drivers.calibration import n5_axes
from fsmount.store.errors import CorruptDataError, MetadataError
from fsmount.store.kv.values import Bytes, Document
from fsmount.store.location import join

_STRUCTURE = ("dimensions", "blockSize", "dataType", "compression", "compressionType")
_PLAIN_MODE, _COUNTED_MODE = 0, 1
_DEFAULT_GZIP_LEVEL = 6


def _gzip(options: dict[str, Any]) -> dict[str, Any]:
    level = options.get("level", -1)
    name = "zlib" if options.get("useZlib") else "gzip"
    return {"id": name, "level": _DEFAULT_GZIP_LEVEL if level == -1 else level}


def _blosc(options: dict[str, Any]) -> dict[str, Any]:
    known = ("cname", "clevel", "shuffle", "blocksize")
    return {"id": "blosc", **{name: options[name] for name in known if name in options}}


_NUMCODECS_CONFIGS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "gzip": _gzip,
    "zlib": lambda options: _gzip({**options, "useZlib": True}),
    "bzip2": lambda options: {"id": "bz2", "level": options.get("blockSize", 9)},
    "xz": lambda options: {"id": "lzma", "preset": options.get("preset", 6)},
    "zstd": lambda options: {"id": "zstd", "level": options.get("level", 3)},
    "blosc": _blosc,
}


class N5Array(StoredArray):
    driver, key_order = "n5", slice(None, None, -1)

    def __init__(self, catalog: Catalog, path: str, document: Document) -> None:
        content = document.content
        if content.get("isLabelMultiset"):
            raise MetadataError("label multisets are unsupported")
        dtype = fields.number_type(content["dataType"], "dataType")
        shape = fields.integers(content["dimensions"], "dimensions")[::-1]
        chunks = fields.integers(content["blockSize"], "blockSize")[::-1]
        check_limits(shape, chunks, dtype.itemsize)
        # Version 1 has only a name.
        options = content.get("compression") or {"type": content.get("compressionType", "raw")}
        name = fields.one_of(options["type"], "compression", ("raw", *_NUMCODECS_CONFIGS))
        self._config = None if name == "raw" else _NUMCODECS_CONFIGS[name](options)
        self._decompress = self._config and decompressor(self._config)
        self._stored_dtype = dtype.newbyteorder(">")
        self._header = struct.Struct(f">HH{len(shape)}I")
        axes, notes = n5_axes(catalog, path, content, shape, chunks)
        description = Description(
            axes,
            dtype,
            {name: v for name, v in without_marks(content).items() if name not in _STRUCTURE},
            marks=marks_among(content),
            storage={"format": "n5", "shape": shape, "chunks": chunks, "compression": options},
            notes=notes,
            layout_attributes=("n5", *volumes.layout_among(content)),
        )
        super().__init__(description, catalog, path, document)
        codec_id = self._config["id"] if self._config else "raw"
        self.kernel = Kernel.of(codec_id, self._stored_dtype, dtype)

    @property
    def encoding_at_any_size(self) -> object:
        return self.dtype.str, self.chunk_shape, self._config

    def object_key(self, index: ChunkIndex) -> str:
        return join(self.path, "/".join(map(str, index[::-1])) or "0")

    def kernel_input(self, index: ChunkIndex, data: Bytes) -> tuple[Bytes, tuple[int, ...]] | None:
        with self.blaming(index):
            body, shape = self._split_block(data)
        is_full = shape == self.chunk_shape or shape == shape_of(self.chunk_box(index))
        return (body, shape) if is_full else None

    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        body, shape = self._split_block(data)
        nbytes = math.prod(shape) * self.dtype.itemsize
        raw = np.frombuffer(self._decompress(body, nbytes) if self._decompress else body, np.uint8)
        if raw.size != nbytes:
            raise CorruptDataError(f"it decodes to {raw.size} bytes, not {nbytes}")
        values = raw.view(self._stored_dtype).reshape(shape)
        needed = shape_of(self.chunk_box(index))
        lacking = [(0, max(0, want - size)) for want, size in zip(needed, shape, strict=True)]
        # A block that was cropped before the dataset grew.
        return np.pad(values, lacking) if any(after for _, after in lacking) else values

    def encode_chunk(self, index: ChunkIndex, values: np.ndarray) -> Bytes:
        body: Any = np.ascontiguousarray(values, self._stored_dtype)
        if self._config:
            body = numcodecs.get_codec(self._config).encode(body)
        return self._header.pack(_PLAIN_MODE, values.ndim, *values.shape[::-1]) + bytes(body)

    def _split_block(self, data: Bytes) -> tuple[Bytes, tuple[int, ...]]:
        """The header gives the block's size: writers crop or pad at the edge as they like."""
        mode, rank, *sizes = self._header.unpack_from(data)
        shape = tuple(sizes[::-1])
        if mode not in (_PLAIN_MODE, _COUNTED_MODE) or rank != len(shape):
            raise CorruptDataError(f"its header gives mode {mode} and rank {rank}")
        if any(size > most for size, most in zip(shape, self.chunk_shape, strict=True)):
            raise CorruptDataError(f"its size {sizes} exceeds blockSize")
        return memoryview(data)[self._header.size + 4 * (mode == _COUNTED_MODE) :], shape
