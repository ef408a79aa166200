"""Zarr arrays: where each chunk is, alone or inside a shard."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from zarr.codecs import ShardingCodec
from zarr.core.dtype import UInt64
from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata

from fsmount.store.arrays.chunked import ChunkIndex
from fsmount.store.arrays.description import check_limits
from fsmount.store.arrays.stored import StoredArray
from fsmount.store.catalog import Catalog, Document
from fsmount.store.drivers.zarr import codecs, metadata
from fsmount.store.errors import (
    ConflictError,
    CorruptDataError,
    MetadataError,
    NotWritableError,
    StalledError,
    StoreError,
)
from fsmount.store.kv.base import Bytes, Stat
from fsmount.store.location import derive_key, join
from fsmount.store.runtime.cache import Keep

_LABELS = ("attributes", "dimension_names")
_ABSENT = 2**64 - 1
_SHARD_READ_ATTEMPTS = 8


def open_array(
    catalog: Catalog, path: str, document: Document, attributes: dict[str, Any], modified_ns: int
) -> StoredArray:
    try:
        parsed = metadata.parse(document.content)
        if getattr(parsed, "storage_transformers", None):
            raise MetadataError("storage transformers are not supported")
        # With a codec before or after it, a shard can only be read whole.
        is_sharded = isinstance(parsed, ArrayV3Metadata) and [
            type(codec) for codec in parsed.codecs
        ] == [ShardingCodec]
        kind = ShardedZarrArray if is_sharded else ZarrArray
        return kind(catalog, path, document, parsed, attributes, modified_ns)
    except Exception as error:  # zarr-python and numcodecs raise every kind for bad metadata
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        where = catalog.store.describe(document.key)
        raise MetadataError(f"{where}: {' '.join(cause.split())[:300]}") from None


class ZarrArray(StoredArray):
    def __init__(
        self,
        catalog: Catalog,
        path: str,
        document: Document,
        parsed: metadata.Metadata,
        attributes: dict[str, Any],
        modified_ns: int,
    ) -> None:
        self._metadata: Any = parsed
        content = document.content
        chunks = self._unit_of_reading()
        description = metadata.describe(parsed, content, attributes, chunks)
        self.driver = "zarr2" if parsed.zarr_format == 2 else "zarr"
        super().__init__(
            description,
            catalog.engine,
            catalog.store,
            path=path,
            metadata_key=document.key,
            modified_ns=modified_ns,
            metadata=[content, attributes],
        )
        self.fill_value = parsed.fill_value
        if self.fill_value is None:  # undefined; a time of 0 would pass for a date in 1970
            is_time = self.dtype.kind in "Mm"
            self.fill_value = np.array("NaT", self.dtype) if is_time else np.zeros((), self.dtype)
        self._codec = self._make_codec(chunks)
        self.is_lossless = codecs.are_lossless(metadata.codec_names(content))
        self._encoding = derive_key(
            sorted(
                (k, json.dumps(v, sort_keys=True)) for k, v in content.items() if k not in _LABELS
            )
        )
        self._prefix, self._separator = self._key_scheme()
        # Old stores nest their keys without saying so. The first chunk found settles it.
        self._may_be_nested = (
            parsed.zarr_format == 2 and len(chunks) > 1 and not content.get("dimension_separator")
        )

    @property
    def encoding(self) -> str:
        return self._encoding

    def object_key(self, index: ChunkIndex) -> str:
        return self._key(index, self._separator)

    def fetch_chunk(self, index: ChunkIndex) -> Bytes | None:
        if not self._may_be_nested:
            return super().fetch_chunk(index)
        for separator in "./":
            if value := self.store.read(
                self._key(index, separator), limit=self.encoded_chunk_limit
            ):
                self._separator, self._may_be_nested = separator, False
                return value.data
        return None

    def fetch_row(self, leading: ChunkIndex, numbers: range) -> Sequence[Bytes | None]:
        if self._may_be_nested:
            return super().fetch_row(leading, numbers)
        stem = self.object_key((*leading, 0)).removesuffix("0")
        return self.store.read_siblings(stem, numbers, limit=self.encoded_chunk_limit)

    def prepare_to_write(self) -> None:
        if self._may_be_nested:
            listing = self.store.list(self.path)
            if listing is None:
                raise NotWritableError("cannot list the array to see whether its keys are nested")
            if any(name.isdigit() for name in listing.folders):
                self._separator = "/"
            self._may_be_nested = False

    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        return self._codec.decode(data)

    def decode_into(self, index: ChunkIndex, data: Bytes, place: np.ndarray) -> None:
        self._codec.decode_into(data, place)

    def decode_together(self, chunks: Sequence[Bytes], stack: np.ndarray) -> bool:
        return self._codec.decode_together(chunks, stack)

    def encode_chunk(self, index: ChunkIndex, values: np.ndarray) -> Bytes:
        if values.shape != self.chunk_shape:  # edge chunks are stored at full size
            padded = np.full(self.chunk_shape, self.fill_value, self.dtype)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        return self._codec.encode(values)

    def _key(self, index: ChunkIndex, separator: str) -> str:
        return join(self.path, separator.join([*self._prefix, *map(str, index)]) or "0")

    def _key_scheme(self) -> tuple[list[str], str]:
        if isinstance(self._metadata, ArrayV2Metadata):
            return [], self._metadata.dimension_separator
        encoding = self._metadata.chunk_key_encoding
        if encoding.name not in ("default", "v2") or encoding.separator not in ("/", "."):
            raise MetadataError(f"chunk key encoding {encoding.name} is not supported")
        return ["c"] if encoding.name == "default" else [], encoding.separator

    @property
    def object_shape(self) -> tuple[int, ...]:
        return tuple(self._metadata.chunk_grid.chunk_shape)

    def _unit_of_reading(self) -> tuple[int, ...]:
        return self.object_shape

    def _make_codec(self, chunks: tuple[int, ...]) -> codecs.ChunkCodec:
        parsed = self._metadata
        if isinstance(parsed, ArrayV2Metadata):
            return codecs.v2_codec(parsed)
        return codecs.v3_codec(parsed.codecs, chunks, parsed.dtype, parsed.fill_value)


class ShardedZarrArray(ZarrArray):
    """The unit of reading is the inner chunk, found through the shard's index."""

    def _unit_of_reading(self) -> tuple[int, ...]:
        return tuple(self._metadata.codecs[0].chunk_shape)

    def _make_codec(self, chunks: tuple[int, ...]) -> codecs.ChunkCodec:
        parsed, sharding = self._metadata, self._metadata.codecs[0]
        shard = parsed.chunk_grid.chunk_shape
        self._per_shard = tuple(outer // inner for outer, inner in zip(shard, chunks, strict=True))
        check_limits(self.shape, self._per_shard, 0)
        codecs.check_shard(shard, chunks)
        index_shape = (*self._per_shard, 2)
        self._index_codec = codecs.v3_codec(sharding.index_codecs, index_shape, UInt64(), _ABSENT)
        self._index_bytes = 16 * math.prod(self._per_shard)
        for codec in sharding.index_codecs:
            self._index_bytes = codec.compute_encoded_size(self._index_bytes, None)
        self._index_is_first = sharding.index_location.value == "start"
        return codecs.v3_codec(sharding.codecs, chunks, parsed.dtype, parsed.fill_value)

    def object_key(self, index: ChunkIndex) -> str:
        return super().object_key(self._locate(index)[0])

    def fetch_chunk(self, index: ChunkIndex) -> Bytes | None:
        key, (shard, within) = self.object_key(index), self._locate(index)
        cache, cache_key = self.engine.cache, (self.key, "shard index", shard)
        for _ in range(_SHARD_READ_ATTEMPTS):
            found = cache.get(
                cache_key,
                lambda: self._fetch_index(index),
                not_before=self.not_before(),
                keep=Keep.IN_MEMORY,
                size=lambda found: self._index_bytes if found else 0,
            )
            if found is None:
                return None
            table, stat = found
            with self.blaming(index):
                span = self._span(table[within], stat.size)
            if span is None:
                return None
            try:
                value = self.store.read(key, span, limit=self.encoded_chunk_limit)
            except StoreError as error:  # a shard that shrank refuses the range
                if isinstance(error, StalledError) or self.store.stat(key) == stat:
                    raise
                value = None
            if value and value.stat == stat:
                return value.data
            cache.discard(cache_key)
        raise ConflictError(f"{self.store.describe(key)} keeps changing while it is being read")

    fetch_row = StoredArray.fetch_row

    def chunks_in_object(self, index: ChunkIndex) -> int:
        places = zip(self._locate(index)[0], self._per_shard, self.description.axes, strict=True)
        return math.prod(min(n, axis.chunk_count - shard * n) for shard, n, axis in places)

    def unpack_object(self, index: ChunkIndex, data: Bytes) -> dict[ChunkIndex, Bytes]:
        corner = np.multiply(self._locate(index)[0], self._per_shard)
        shard = memoryview(data)
        table = self._index_codec.decode(shard[self._index_part()])
        return {
            tuple((corner + within).tolist()): shard[span]
            for within in np.ndindex(self._per_shard)
            if (span := self._span(table[within], len(shard)))
        }

    def pack_object(self, chunks: Mapping[ChunkIndex, Bytes]) -> Bytes:
        table = np.full((*self._per_shard, 2), _ABSENT, np.uint64)
        offset = self._index_bytes if self._index_is_first else 0
        body = []
        for index in sorted(chunks):
            table[self._locate(index)[1]] = offset, len(chunks[index])
            offset += len(chunks[index])
            body.append(chunks[index])
        encoded = self._index_codec.encode(table)
        return b"".join([encoded, *body] if self._index_is_first else [*body, encoded])

    def _locate(self, index: ChunkIndex) -> tuple[ChunkIndex, ChunkIndex]:
        """The shard, and the chunk's place in it."""
        pairs = list(map(divmod, index, self._per_shard))
        return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)

    def _index_part(self) -> slice:
        return (
            slice(0, self._index_bytes) if self._index_is_first else slice(-self._index_bytes, None)
        )

    def _fetch_index(self, index: ChunkIndex) -> tuple[np.ndarray, Stat] | None:
        value = self.store.read(self.object_key(index), self._index_part())
        if value is None:
            self.confirm_alive()
            return None
        with self.blaming(index):
            return self._index_codec.decode(value.data), value.stat

    @staticmethod
    def _span(entry: np.ndarray, shard_size: int) -> slice | None:
        offset, length = entry.tolist()
        if offset == length == _ABSENT:
            return None
        if length == 0 or offset + length > shard_size:
            raise CorruptDataError("its index points outside it")
        return slice(offset, offset + length)
