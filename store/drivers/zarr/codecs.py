"""A chunk's bytes to its values and back.

zarr-python's own pipeline costs several times the decoding itself, and believes the sizes in a
chunk's header. So it is used only for codecs that we do not know.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import index
from typing import Any

import numcodecs
import numpy as np
import zarr
from numcodecs.compat import ensure_contiguous_ndarray
from zarr.buffer import cpu
from zarr.registry import get_codec_class
from zarr.storage import MemoryStore, StorePath

from fsmount.store.arrays import ChunkIndex
from fsmount.store.arrays.description import check_limits
from fsmount.store.arrays.fetched import Kernel
from fsmount.store.codecs import image_codecs
from fsmount.store.codecs.compression import Decompress, decompressor
from fsmount.store.codecs.image_codecs import ImageCodec
from fsmount.store.drivers.zarr import hdf5_filters, value_codecs
from fsmount.store.drivers.zarr.data_types import named, v3_type
from fsmount.store.drivers.zarr.metadata import Metadata, codec_names
from fsmount.store.drivers.zarr.old_writers import respell_v3_codecs
from fsmount.store.drivers.zarr.value_codecs import Filter, Step
from fsmount.store.errors import CorruptDataError, MetadataError
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.engine import MIB

_SHARDING = "sharding_indexed"
_MAX_CHUNKS_PER_SHARD = 1 << 22
_ABSENT = 2**64 - 1
_BYTE_ORDERS: dict[str, Any] = {"little": "<", "big": ">"}
_BLOSC_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
_COMPRESSORS = {"blosc", "gzip", "zstd", "zlib", "lz4", "bz2", "lzma"}
_CHECKSUMS = {"crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3"}
_INDEX_OVERHEADS = {"bytes": 0, "transpose": 0} | dict.fromkeys(_CHECKSUMS, 4)
_BYTES_TO_BYTES = {*_COMPRESSORS, *_CHECKSUMS, "shuffle"}
_BYTES_TO_BYTES |= {image_codecs.PREFIX + name for name in image_codecs.STREAMS}
_VALUE_CODECS = {"scale_offset", "cast_value"}
_FILTERS = {"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "transpose"}
_FILTERS |= _VALUE_CODECS | {image_codecs.PREFIX + name for name in image_codecs.FILTERS}
_SERIALIZERS = {"vlen-utf8", "vlen-bytes", "numcodecs.pcodec", "numcodecs.zfpy"}
LOSSLESS = {*_COMPRESSORS, "crc32c", "bytes", "transpose", _SHARDING}


@dataclass
class ChunkCodec:
    """`filters` make an array of `shape` and `dtype`. `codecs` get it as `present` shows it."""

    filters: list[Filter]
    shape: Sequence[int]
    dtype: np.dtype
    codecs: list[Any]
    present: Step = np.asarray

    def __post_init__(self) -> None:
        self._nbytes = math.prod(self.shape) * self.dtype.itemsize
        # Only the last decoder must give exactly a chunk; a filter may have widened it before.
        self._decoders = [
            (_decoder(codec), 16 * self._nbytes + MIB if position else self._nbytes)
            for position, codec in enumerate(self.codecs)
        ][::-1]

    def kernel_for(self, dtype: np.dtype) -> Kernel | None:
        """If the native kernel can decode a chunk straight into an array of `dtype`."""
        names = [getattr(codec, "codec_id", "") for codec in self.codecs] or ["raw"]
        if self.filters or len(names) > 1 or dtype.hasobject or not dtype.itemsize:
            return None
        return Kernel.of(names[0], self.dtype, dtype)

    def decode(self, data: Any) -> np.ndarray:
        for decode, limit in self._decoders:
            data = decode(data, limit)
        raw = data.ravel(order="A") if isinstance(data, np.ndarray) else np.frombuffer(data, "u1")
        if raw.dtype.hasobject:
            raw = raw.astype(self.dtype)
        elif self.dtype.hasobject:
            raise CorruptDataError("it decodes to plain bytes, not to values of varying length")
        if raw.nbytes != self._nbytes:
            raise CorruptDataError(f"it decodes to {raw.nbytes} bytes, not {self._nbytes}")
        # Long strings live with their array's own dtype object, so a view must not swap it.
        values = (raw if raw.dtype.hasobject else raw.view(self.dtype)).reshape(self.shape)
        for _, undo in reversed(self.filters):
            values = undo(values)
        return values

    def encode(self, values: np.ndarray) -> Bytes:
        for apply, _ in self.filters:
            values = apply(values)
        data: Any = self.present(np.asarray(values, self.dtype, order="C"))
        if data.dtype.names and not data.dtype.hasobject:  # no buffer can hold a field of times
            data = data.view(f"V{data.dtype.itemsize}")
        for codec in self.codecs:
            data = codec.encode(data)
        return data if isinstance(data, bytes) else ensure_contiguous_ndarray(data).tobytes()


class Shard:
    """Chunks side by side, with an index that gives the offset and length of each."""

    def __init__(self, config: Any, shape: Sequence[int], dtype: np.dtype, fill: Any) -> None:
        self._shape, self._dtype, self._fill = shape, dtype, fill
        self.chunk_shape = chunks = tuple(map(index, config["chunk_shape"]))
        check_limits(shape, chunks, dtype.itemsize)
        if any(outer % inner for outer, inner in zip(shape, chunks, strict=True)):
            raise MetadataError(f"shards {list(shape)} are not whole chunks of {list(chunks)}")
        self.grid = tuple(outer // inner for outer, inner in zip(shape, chunks, strict=True))
        if math.prod(self.grid) > _MAX_CHUNKS_PER_SHARD:
            raise MetadataError(f"a shard may hold at most {_MAX_CHUNKS_PER_SHARD} chunks")
        self.chunk_codec = _v3_codec(config["codecs"], chunks, dtype, fill)
        self.index_codec = _v3_codec(config["index_codecs"], (*self.grid, 2), np.dtype("u8"), 0)
        overhead = sum(_INDEX_OVERHEADS[_id(codec)] for codec in config["index_codecs"])
        self.index_bytes = size = 16 * math.prod(self.grid) + overhead
        parts = {"start": slice(0, size), "end": slice(-size, None)}
        self.index_part = parts[config.get("index_location", "end")]

    def spans(self, read: Callable[[slice], Bytes], size: int) -> dict[ChunkIndex, slice]:
        table = self.index_codec.decode(read(self.index_part))
        spans = ((within, self.span(table[within], size)) for within in np.ndindex(self.grid))
        return {within: span for within, span in spans if span}

    def lay_out(self, sizes: Mapping[ChunkIndex, int]) -> list[bytes | ChunkIndex]:
        table = np.full((*self.grid, 2), _ABSENT, np.uint64)
        is_index_first = self.index_part.start == 0
        offset, in_order = self.index_bytes if is_index_first else 0, sorted(sizes)
        for within in in_order:
            table[within] = offset, sizes[within]
            offset += sizes[within]
        encoded = bytes(self.index_codec.encode(table))
        return [encoded, *in_order] if is_index_first else [*in_order, encoded]

    def decode(self, data: Bytes) -> np.ndarray:
        values, shard = np.full(self._shape, self._fill, self._dtype), memoryview(data)
        for within, span in self.spans(shard.__getitem__, len(shard)).items():
            values[self._box(within)] = self.chunk_codec.decode(shard[span])
        return values

    def encode(self, values: np.ndarray) -> Bytes:
        encode = self.chunk_codec.encode
        chunks = {at: encode(values[self._box(at)]) for at in np.ndindex(self.grid)}
        layout = self.lay_out({at: len(chunk) for at, chunk in chunks.items()})
        return b"".join(part if isinstance(part, bytes) else chunks[part] for part in layout)

    def _box(self, within: ChunkIndex) -> tuple[slice, ...]:
        sides = zip(within, self.chunk_shape, strict=True)
        return tuple(slice(at * size, (at + 1) * size) for at, size in sides)

    @staticmethod
    def span(entry: np.ndarray, shard_size: int) -> slice | None:
        offset, length = entry.tolist()
        if offset == length == _ABSENT:
            return None
        if length == 0 or offset + length > shard_size:
            raise CorruptDataError("its index points outside it")
        return slice(offset, offset + length)


class _LeftToZarr:
    """Codecs from zarr-python's registry, run on an array of one chunk in memory."""

    def __init__(self, codecs: list[Any], shape: Any, dtype: np.dtype, fill: Any) -> None:
        names = [*codec_names(codecs)]
        # A plug-in that the user installed is beyond our limits anyway. zarr's own codecs are not.
        is_own = all(get_codec_class(name).__module__.startswith("zarr.") for name in names)
        if is_own and {*_COMPRESSORS, _SHARDING} & {*map(_id, names)}:
            raise MetadataError(f"{', '.join(names)} cannot be decoded within limits")
        model = zarr.create_array({}, shape=shape, chunks=shape, dtype=dtype, fill_value=fill)
        in_full = [{"name": name, "configuration": config} for name, config in map(named, codecs)]
        self._document: Any = model.metadata.to_dict() | {"codecs": in_full}
        self._key = "c" + "/0" * len(shape)
        self._open({})  # raises if it does not know them either

    def decode(self, data: Bytes) -> np.ndarray:
        return np.asarray(self._open({self._key: cpu.Buffer.from_bytes(data)})[...], order="C")

    def encode(self, values: np.ndarray) -> Bytes:
        stored: dict[str, Any] = {}
        self._open(stored).with_config({"write_empty_chunks": True})[...] = values
        return stored[self._key].to_bytes()

    def _open(self, stored: dict[str, Any]) -> Any:
        return zarr.Array.from_dict(StorePath(MemoryStore(stored)), self._document)


def object_codec(metadata: Metadata) -> ChunkCodec | Shard:
    content, shape, dtype = metadata.content, metadata.object_shape, metadata.stored_dtype
    if metadata.version == 3:
        if [*map(_id, content["codecs"])] == [_SHARDING]:  # beside another codec, it is read whole
            return Shard(named(content["codecs"][0])[1], shape, dtype, metadata.stored_fill)
        return _v3_codec(content["codecs"], shape, dtype, metadata.stored_fill)
    codecs = list(_v2_codecs(metadata))
    if {"C": True, "F": len(shape) < 2}[content["order"]]:
        return ChunkCodec([], shape, dtype, codecs)
    if codecs and isinstance(codecs[0], ImageCodec) and codecs[0].is_image:  # it has its own order
        return ChunkCodec([], shape, dtype, codecs)
    # v2 codecs get the chunk in its own shape and type, which the likes of zfpy rely on.
    return ChunkCodec([(np.transpose, np.transpose)], shape[::-1], dtype, codecs, np.transpose)


def _v2_codecs(metadata: Metadata) -> Iterator[Any]:
    content, chunks, dtype = metadata.content, metadata.object_shape, metadata.stored_dtype
    for stated in filter(None, (*content["filters"], content["compressor"])):
        config = dict(stated)
        if config["id"] == "szip":
            config = hdf5_filters.szip_settings(config, metadata.shape, chunks, dtype)
        if config["id"] == "shuffle":  # netCDF writes 0 for the size of the type
            yield hdf5_filters.Shuffle(config.get("elementsize", 4) or dtype.itemsize)
        elif config["id"].startswith(image_codecs.PREFIX):
            yield ImageCodec(config.pop("id"), config, chunks, dtype)
        else:
            yield numcodecs.get_codec(config)
            chunks, dtype = (math.prod(chunks),), _type_after(config, dtype)  # they flatten it


def _v3_codec(chain: list[Any], shape: Sequence[int], dtype: np.dtype, fill: Any) -> ChunkCodec:
    chain, filters, steps = respell_v3_codecs(chain, len(shape)), list[Filter](), list[Any]()
    while chain and _id(chain[0]) in _FILTERS:
        if named(codec := chain.pop(0))[1] != {"order": [*range(len(shape))]}:  # else a no-op
            unfiltered = dtype
            both_ways, shape, dtype = _filter(codec, shape, dtype)
            filters.append(both_ways)
            if _id(codec) in _VALUE_CODECS:  # for the chunks that a later shard leaves out
                fill = both_ways[0](np.full(1, fill, unfiltered))[0]
    while chain and _id(chain[-1]) in _BYTES_TO_BYTES:
        is_of_imagecodecs = _id(codec := chain.pop()).startswith(image_codecs.PREFIX)
        steps.insert(
            0, _image_codec(codec, shape, dtype) if is_of_imagecodecs else _numcodec(codec, dtype)
        )
    name, config = named(chain[0]) if len(chain) == 1 else ("", {})
    if name == "bytes":
        dtype = dtype.newbyteorder(_BYTE_ORDERS[config.get("endian") or "little"])
        return ChunkCodec(filters, shape, dtype, steps, lambda values: values.ravel().view("u1"))
    if name == _SHARDING:
        return ChunkCodec(filters, shape, dtype, [Shard(config, shape, dtype, fill), *steps])
    if name in _SERIALIZERS:
        return ChunkCodec(filters, shape, dtype, [_numcodec(chain[0], dtype), *steps])
    if name and _id(name).startswith(image_codecs.PREFIX):
        return ChunkCodec(filters, shape, dtype, [_image_codec(chain[0], shape, dtype), *steps])
    return ChunkCodec(filters, shape, dtype, [_LeftToZarr(chain, shape, dtype, fill), *steps])


def _filter(stated: Any, shape: Sequence[int], dtype: np.dtype) -> tuple[Filter, Any, np.dtype]:
    """Also gives the shape and type of what it makes."""
    name, config = named(stated)
    if name == "transpose":
        order = config["order"]
        back, new_shape = [*map(order.index, range(len(shape)))], tuple(shape[n] for n in order)
        return (lambda v: v.transpose(order), lambda v: v.transpose(back)), new_shape, dtype
    if name == "scale_offset":
        return value_codecs.scale_offset(config, dtype), shape, dtype
    if name == "cast_value":
        stored = v3_type(config["data_type"]).to_native_dtype()
        return value_codecs.cast_value(config, dtype, stored), shape, stored
    if _id(stated).startswith(image_codecs.PREFIX):
        alone = ChunkCodec([], shape, dtype, [_image_codec(stated, shape, dtype)])
        return (
            (lambda v: np.frombuffer(alone.encode(v), dtype).reshape(shape), alone.decode),
            shape,
            dtype,
        )
    codec, new_shape, new_type = _numcodec(stated, dtype), tuple(shape), _type_after(config, dtype)
    if _id(stated) == "packbits":  # its first byte counts the bits of padding
        new_type, new_shape = np.dtype("u1"), (1 + math.ceil(math.prod(shape) / 8),)
    both_ways: Filter = (
        lambda v: codec.encode(np.ascontiguousarray(v, dtype)).view(new_type).reshape(new_shape),
        lambda v: codec.decode(np.ascontiguousarray(v, new_type)).view(dtype).reshape(shape),
    )
    return both_ways, new_shape, new_type


def _type_after(config: dict[str, Any], dtype: np.dtype) -> np.dtype:
    return np.dtype(config.get("astype") or config.get("encode_dtype") or dtype)


def _image_codec(stated: Any, shape: Sequence[int], dtype: np.dtype) -> ImageCodec:
    implied = {"itemsize": dtype.itemsize} if _id(stated) == "imagecodecs_bitshuffle" else {}
    return ImageCodec(_id(stated), implied | named(stated)[1], shape, dtype)


def _id(codec: Any) -> str:
    return named(codec)[0].removeprefix("numcodecs.")


def _numcodec(codec: Any, dtype: np.dtype) -> Any:
    """v3 may leave out the settings that follow from the type."""
    name, config = named(codec)
    implied: dict[str, Any] = {
        "blosc": {"typesize": dtype.itemsize},
        "numcodecs.shuffle": {"elementsize": dtype.itemsize},
        "numcodecs.astype": {"decode_dtype": dtype},
        "numcodecs.fixedscaleoffset": {"dtype": dtype},
        "numcodecs.quantize": {"dtype": dtype},
    }
    if name == "blosc":
        config = config | {"shuffle": _BLOSC_SHUFFLES[config.get("shuffle", "shuffle")]}
    return numcodecs.get_codec(implied.get(name, {}) | config | {"id": _id(codec)})


def _decoder(codec: Any) -> Decompress:
    if isinstance(codec, ImageCodec):
        return codec.decode
    bounded = isinstance(codec, numcodecs.abc.Codec) and decompressor(codec.get_config())
    return bounded or (lambda data, _: codec.decode(data))
