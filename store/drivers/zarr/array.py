"""Zarr arrays: where each chunk is, alone or inside a shard."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fsmount.store.arrays import ChunkIndex, StoredArray
from fsmount.store.catalog import Catalog
from fsmount.store.codecs.compression import fill_from_many, fill_from_one
from fsmount.store.drivers.zarr.codecs import LOSSLESS, Shard, object_codec
from fsmount.store.drivers.zarr.metadata import Metadata
from fsmount.store.errors import MetadataError, NotWritableError
from fsmount.store.kv.base import Bytes, Document, Stat
from fsmount.store.location import derive_key, join

_LABELS = ("attributes", "dimension_names")


def open_array(catalog: Catalog, path: str, document: Document, attributes: Any) -> StoredArray:
    try:
        parsed = Metadata(document.content, attributes)
        codec = object_codec(parsed)
        kind = ShardedZarrArray if isinstance(codec, Shard) else ZarrArray
        return kind(catalog, path, document, parsed, codec)
    except Exception as error:  # zarr-python and numcodecs raise every kind for bad metadata
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        where = catalog.store.describe(document.key)
        raise MetadataError(f"{where}: {' '.join(cause.split())[:300]}") from None


class ZarrArray(StoredArray):
    def __init__(
        self, catalog: Catalog, path: str, document: Document, parsed: Metadata, codec: Any
    ) -> None:
        self._metadata, content, inner_chunks = parsed, document.content, None
        if isinstance(codec, Shard):
            self._shard, inner_chunks, codec = codec, codec.chunk_shape, codec.chunk_codec
        self._codec, self._separator = codec, parsed.separator
        self.driver = "zarr2" if parsed.version == 2 else "zarr"
        description, stated = parsed.describe(inner_chunks), [content, parsed.attributes]
        super().__init__(description, catalog.engine, catalog.store, path, document, stated)
        self.fill_value = parsed.fill_value
        self.is_lossless = {n.removeprefix("numcodecs.") for n in parsed.codec_names} <= LOSSLESS
        # Old stores nest their keys without saying so. The first chunk found settles it.
        is_unstated = parsed.version == 2 and not content.get("dimension_separator")
        self._may_be_nested = is_unstated and len(self.shape) > 1

    @functools.cached_property
    def encoding(self) -> str:
        stated = sorted(item for item in self._metadata.content.items() if item[0] not in _LABELS)
        return derive_key([(name, json.dumps(value, sort_keys=True)) for name, value in stated])

    def object_key(self, index: ChunkIndex) -> str:
        return self._key(index, self._separator)

    def fetch_chunk(self, index: ChunkIndex) -> Bytes | None:
        if not self._may_be_nested:
            return super().fetch_chunk(index)
        for separator in "./":
            key = self._key(index, separator)
            if value := self.store.read(key, limit=self.encoded_chunk_limit):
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
        codec = self._codec
        if not (place.dtype == codec.dtype and fill_from_one(codec.lone_codec, data, place)):
            place[...] = codec.decode(data)

    def decode_together(self, chunks: Sequence[Bytes], stack: np.ndarray) -> bool:
        codec = self._codec
        return stack.dtype == codec.dtype and fill_from_many(codec.lone_codec, chunks, stack)

    def encode_chunk(self, index: ChunkIndex, values: np.ndarray) -> Bytes:
        if values.shape != self.chunk_shape:  # edge chunks are stored at full size
            padded = np.full(self.chunk_shape, self.fill_value, self.dtype)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        return self._codec.encode(values)

    def _key(self, index: ChunkIndex, separator: str) -> str:
        steps = [*self._metadata.key_prefix, *map(str, index)]
        return join(self.path, separator.join(steps) or "0")

    @property
    def object_shape(self) -> tuple[int, ...]:
        return self._metadata.object_shape


class ShardedZarrArray(ZarrArray):
    """The unit of reading is the inner chunk, found through the shard's index."""

    def object_key(self, index: ChunkIndex) -> str:
        return super().object_key(self._locate(index)[0])

    def fetch_chunk(self, index: ChunkIndex) -> Bytes | None:
        def span_in(table: np.ndarray, stat: Stat) -> range | None:
            with self.blaming(index):
                return self._shard.span(table[self._locate(index)[1]], stat.size)

        key = self.object_key(index)
        return self.fetch_indexed(key, "index", lambda: self._fetch_index(index), span_in)

    fetch_row = StoredArray.fetch_row

    def chunks_in_object(self, index: ChunkIndex) -> int:
        places = zip(self._locate(index)[0], self._shard.grid, self.description.axes, strict=True)
        return math.prod(min(n, axis.chunk_count - shard * n) for shard, n, axis in places)

    def unpack_object(self, index: ChunkIndex, data: Bytes) -> dict[ChunkIndex, Bytes]:
        corner = np.multiply(self._locate(index)[0], self._shard.grid)
        chunks = self._shard.unpack(data).items()
        return {tuple((corner + within).tolist()): chunk for within, chunk in chunks}

    def pack_object(self, chunks: Mapping[ChunkIndex, Bytes]) -> Bytes:
        return self._shard.pack({self._locate(index)[1]: data for index, data in chunks.items()})

    def _locate(self, index: ChunkIndex) -> tuple[ChunkIndex, ChunkIndex]:
        """The shard, and the chunk's place in it."""
        pairs = list(map(divmod, index, self._shard.grid))
        return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)

    def _fetch_index(self, index: ChunkIndex) -> tuple[np.ndarray, Stat] | None:
        value = self.store.read(self.object_key(index), self._shard.index_part)
        if value is None:
            self.confirm_alive()
            return None
        with self.blaming(index):
            return self._shard.index_codec.decode(value.data), value.stat
