"""A chunk's bytes to its values and back.

zarr-python's own pipeline costs several times the decoding itself, so it is used only for chains
with a rare array codec.
"""

import abc
import asyncio
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numcodecs
import numpy as np
from numcodecs.compat import ensure_contiguous_ndarray
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec
from zarr.core.array_spec import ArrayConfig, ArraySpec
from zarr.core.buffer import Buffer, default_buffer_prototype
from zarr.core.codec_pipeline import BatchedCodecPipeline
from zarr.core.metadata import ArrayV2Metadata
from zarr.core.sync import sync

from fsmount.store.codecs.compression import Decompress, decompressor, fill_from_many, filler
from fsmount.store.errors import CorruptDataError, MetadataError
from fsmount.store.kv.base import Bytes
from fsmount.store.runtime.engine import MIB

# Advice for people who are creating arrays.
warnings.filterwarnings("ignore", "Combining a `sharding_indexed` codec")

_MAX_CHUNKS_PER_SHARD = 1 << 22
_BLOSC_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
_PLAIN_V3_CODECS = ("blosc", "gzip", "zstd", "crc32c")
_LOSSLESS = {
    *_PLAIN_V3_CODECS,
    "bytes",
    "transpose",
    "sharding_indexed",
    "zlib",
    "lz4",
    "bz2",
    "lzma",
}


class ChunkCodec(abc.ABC):
    @abc.abstractmethod
    def decode(self, data: Bytes) -> np.ndarray: ...

    @abc.abstractmethod
    def encode(self, values: np.ndarray) -> Bytes: ...

    def decode_into(self, data: Bytes, place: np.ndarray) -> None:
        place[...] = self.decode(data)

    def decode_together(self, chunks: Sequence[Bytes], stack: np.ndarray) -> bool:
        return False


class _DirectCodec(ChunkCodec):
    """Axes in some order, through numcodecs steps."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: np.dtype,
        order: Sequence[int],
        codecs: Sequence[Any],
        present: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        """`present` turns the values, in stored order, into what the first codec expects."""
        self._dtype = dtype
        self._order = tuple(order)
        self._stored_shape = tuple(shape[axis] for axis in order)
        self._restore = tuple(np.argsort(order)) if list(order) != sorted(order) else None
        self._codecs = codecs
        self._present = present
        self._nbytes = math.prod(shape) * dtype.itemsize
        # Only the last decoder must give exactly a chunk; a filter may have widened it before.
        self._decoders = [
            (_decoder(codec), _widened(self._nbytes) if position else self._nbytes)
            for position, codec in enumerate(codecs)
        ][::-1]
        is_plain = len(codecs) == 1 and self._restore is None
        self._fill = filler(codecs[0].codec_id) if is_plain else None

    def decode_into(self, data: Bytes, place: np.ndarray) -> None:
        if not (self._fill and place.dtype == self._dtype and self._fill(data, place)):
            place[...] = self.decode(data)

    def decode_together(self, chunks: Sequence[Bytes], stack: np.ndarray) -> bool:
        is_plain = self._fill is not None and stack.dtype == self._dtype
        return is_plain and fill_from_many(self._codecs[0].codec_id, chunks, stack)

    def decode(self, data: Any) -> np.ndarray:
        for decode, limit in self._decoders:
            data = decode(data, limit)
        raw = data.ravel(order="A") if isinstance(data, np.ndarray) else np.frombuffer(data, "u1")
        if raw.dtype.hasobject:
            raw = raw.astype(self._dtype)
        elif self._dtype.hasobject:
            raise CorruptDataError("it decodes to plain bytes, not to values of varying length")
        if raw.nbytes != self._nbytes:
            raise CorruptDataError(f"it decodes to {raw.nbytes} bytes, not {self._nbytes}")
        # Long strings live with their array's own dtype object, so a view must not swap it.
        typed = raw if raw.dtype.hasobject else raw.view(self._dtype)
        values: np.ndarray = typed.reshape(self._stored_shape)
        return values.transpose(self._restore) if self._restore else values

    def encode(self, values: np.ndarray) -> Bytes:
        data: Any = self._present(np.ascontiguousarray(values.transpose(self._order), self._dtype))
        for codec in self._codecs:
            data = codec.encode(data)
        return data if isinstance(data, bytes) else ensure_contiguous_ndarray(data).tobytes()


class _CheckedStep(BytesBytesCodec):
    """A step of zarr-python's pipeline that decodes with our checks on sizes."""

    is_fixed_size = False

    def __init__(self, codec: Any, decode: Decompress, limit: int) -> None:
        self._codec = codec
        self._decode = decode
        self._limit = limit

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> Buffer:
        data = await asyncio.to_thread(self._decode, chunk_data.as_numpy_array(), self._limit)
        return chunk_spec.prototype.buffer.from_bytes(data)

    async def _encode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> Buffer | None:
        (encoded,) = await self._codec.encode([(chunk_data, chunk_spec)])
        return encoded

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError


def _checked(codec: Any, shape: Sequence[int], dtype: np.dtype) -> Any:
    if isinstance(codec, ShardingCodec):
        inner = codec.chunk_shape
        check_shard(shape, inner)
        return replace(codec, codecs=tuple(_checked(step, inner, dtype) for step in codec.codecs))
    plain = isinstance(codec, BytesBytesCodec) and _numcodec(codec, dtype)
    decode = plain and decompressor(plain.get_config())
    limit = _widened(math.prod(shape) * dtype.itemsize)
    return _CheckedStep(codec, decode, limit) if decode else codec


class _PipelineCodec(ChunkCodec):
    def __init__(self, codecs: Sequence[Any], shape: Sequence[int], dtype: Any, fill: Any) -> None:
        self._pipeline = BatchedCodecPipeline.from_codecs(
            [_checked(codec, shape, dtype.to_native_dtype()) for codec in codecs]
        )
        self._buffers = default_buffer_prototype()
        config = ArrayConfig(order="C", write_empty_chunks=True)
        self._spec = ArraySpec(tuple(shape), dtype, fill, config, self._buffers)

    def decode(self, data: Bytes) -> np.ndarray:
        buffer = self._buffers.buffer.from_bytes(bytes(data))
        (decoded,) = sync(self._pipeline.decode_batch([(buffer, self._spec)]))
        if decoded is None or decoded.shape != self._spec.shape:
            raise CorruptDataError(f"it does not decode to shape {self._spec.shape}")
        return decoded.as_numpy_array()

    def encode(self, values: np.ndarray) -> Bytes:
        native = np.array(values, self._spec.dtype.to_native_dtype(), order="C")
        buffer = self._buffers.nd_buffer.from_numpy_array(native)
        (encoded,) = sync(self._pipeline.encode_batch([(buffer, self._spec)]))
        assert encoded is not None
        return encoded.to_bytes()


def check_shard(shard: Sequence[int], chunk: Sequence[int]) -> None:
    if math.prod(shard) > _MAX_CHUNKS_PER_SHARD * math.prod(chunk):
        raise MetadataError(f"a shard may hold at most {_MAX_CHUNKS_PER_SHARD} chunks")


def are_lossless(names: Iterable[str]) -> bool:
    return _LOSSLESS.issuperset(name.removeprefix("numcodecs.") for name in names)


def v2_codec(metadata: ArrayV2Metadata) -> ChunkCodec:
    codecs = [codec for codec in (*(metadata.filters or ()), metadata.compressor) if codec]
    dtype, order = metadata.dtype.to_native_dtype(), range(len(metadata.shape))
    # v2 codecs get the chunk in its own shape and type, which the likes of zfpy rely on.
    if metadata.order == "F":
        return _DirectCodec(metadata.chunks, dtype, order[::-1], codecs, np.transpose)
    return _DirectCodec(metadata.chunks, dtype, order, codecs, np.asarray)


def v3_codec(codecs: Sequence[Any], shape: Sequence[int], zarr_dtype: Any, fill: Any) -> ChunkCodec:
    dtype = zarr_dtype.to_native_dtype()
    order, steps = list(range(len(shape))), []
    for codec in codecs:
        if isinstance(codec, TransposeCodec):
            order = [order[axis] for axis in codec.order]
        elif isinstance(codec, BytesCodec) and dtype.names is None and not dtype.hasobject:
            dtype = dtype.newbyteorder(">" if codec.endian and codec.endian.value == "big" else "<")
        elif isinstance(codec, BytesBytesCodec) and (plain := _numcodec(codec, dtype)):
            steps.append(plain)
        else:
            return _PipelineCodec(codecs, shape, zarr_dtype, fill)
    return _DirectCodec(shape, dtype, order, steps, lambda values: values.ravel().view(np.uint8))


def _numcodec(codec: Any, dtype: np.dtype) -> Any | None:
    """The numcodecs codec behind a v3 bytes-to-bytes codec."""
    name, config = codec.to_dict()["name"], dict(codec.to_dict().get("configuration", {}))
    if name == "blosc":
        config["shuffle"] = _BLOSC_SHUFFLES[config["shuffle"]]
    elif name == "numcodecs.shuffle":
        config.setdefault("elementsize", dtype.itemsize)
    elif name not in _PLAIN_V3_CODECS and not name.startswith("numcodecs."):
        return None
    return numcodecs.get_codec({**config, "id": name.removeprefix("numcodecs.")})


def _widened(nbytes: int) -> int:
    """The most that a filter makes of a chunk."""
    return 16 * nbytes + MIB


def _decoder(codec: Any) -> Decompress:
    return decompressor(codec.get_config()) or (lambda data, _: codec.decode(data))
