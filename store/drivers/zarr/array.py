"""Zarr arrays: where each chunk is, alone or inside a shard."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fsmount.store.arrays import ChunkIndex, StoredArray
from fsmount.store.arrays.fetched import Absent
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.zarr.codecs import LOSSLESS, ChunkCodec, Shard, object_codec
from fsmount.store.drivers.zarr.metadata import Metadata
from fsmount.store.errors import ConflictError, CorruptDataError, MetadataError, NotWritableError
from fsmount.store.kv.values import Answer, ByteRange, Bytes, Document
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
        self._codec: ChunkCodec = codec
        self._separator = parsed.separator
        self.driver = "zarr2" if parsed.version == 2 else "zarr"
        description, stated = parsed.describe(inner_chunks), [content, parsed.attributes]
        super().__init__(description, catalog, path, document, stated)
        self._narrow = parsed.narrow_type
        self.kernel = None if self._narrow else codec.kernel_for(self.dtype)
        self.fill_value = parsed.fill_value
        names = {name.removeprefix("numcodecs.") for name in parsed.codec_names}
        self.is_lossless = names <= LOSSLESS and not self._narrow
        # Old stores nest their keys without saying so. The first chunk found settles it.
        is_unstated = parsed.version == 2 and not content.get("dimension_separator")
        self._may_be_nested = is_unstated and len(self.shape) > 1

    @functools.cached_property
    def encoding(self) -> str:
        stated = sorted(item for item in self._metadata.stated.items() if item[0] not in _LABELS)
        return derive_key([(name, json.dumps(value, sort_keys=True)) for name, value in stated])

    @property
    def encoding_at_any_size(self) -> object:
        stated = self._metadata.stated.items()
        return json.dumps({k: v for k, v in stated if k not in (*_LABELS, "shape")}, sort_keys=True)

    def object_key(self, index: ChunkIndex) -> str:
        return self._key(index, self._separator)

    def other_keys(self, index: ChunkIndex) -> Sequence[str]:
        return [self._key(index, "/")] if self._may_be_nested else ()

    def found_under(self, index: ChunkIndex, key: str, data: Bytes) -> Bytes:
        self._separator = "/" if key == self._key(index, "/") else "."
        self._may_be_nested = False
        return data

    def prepare_to_write(self) -> None:
        if self._may_be_nested:
            listing = self.store.list(self.path)
            if listing is None:
                raise NotWritableError("cannot list the array to see whether its keys are nested")
            if any(name.isdigit() for name in listing.folders):
                self._separator = "/"
            self._may_be_nested = False

    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        values = self._codec.decode(data)
        return self._narrow.widen(values) if self._narrow else values

    def encode_chunk(self, index: ChunkIndex, values: np.ndarray) -> Bytes:
        if values.shape != self.chunk_shape:  # edge chunks are stored at full size
            padded = np.full(self.chunk_shape, self.fill_value, self.dtype)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        return self._codec.encode(self._narrow.narrow(values) if self._narrow else values)

    def _key(self, index: ChunkIndex, separator: str) -> str:
        steps = [*self._metadata.key_prefix, *map(str, index)]
        return join(self.path, separator.join(steps) or "0")

    @property
    def object_shape(self) -> tuple[int, ...]:
        return self._metadata.object_shape


class ShardedZarrArray(ZarrArray):
    """The unit of reading is the inner chunk, found through the shard's index."""

    is_sharded = True

    def object_key(self, index: ChunkIndex) -> str:
        return super().object_key(self._shard_of(index)[0])

    def locate(self, indices: Sequence[ChunkIndex]) -> list[ByteRange | Absent]:
        shards, positions = np.divmod(np.array(indices, np.int64), self._shard.grid)
        names = list(map(tuple, shards.tolist()))
        examples = dict(zip(names, indices, strict=True))
        keys = {name: self.object_key(index) for name, index in examples.items()}

        def parse(found: list[ChunkIndex], answers: list[Answer]) -> Iterator[np.ndarray]:
            for name, answer in zip(found, answers, strict=True):
                with self.blaming(examples[name]):
                    yield self._shard.index_codec.decode(answer.data)

        part = self._shard.index_part
        indexes = self.shard_indexes({n: ByteRange(key, part) for n, key in keys.items()}, parse)
        places: list[ByteRange | Absent] = []
        for index, name, position in zip(indices, names, positions.tolist(), strict=True):
            key, (stat, table), span = keys[name], indexes[name], None
            if stat and table is not None:
                try:
                    span = self._shard.span(table[*position], stat.size)
                except CorruptDataError:
                    with self.blaming(index):
                        raise
            places.append(ByteRange(key, span, stat) if span else Absent(key, stat))
        return places

    def was_replaced(self, index: ChunkIndex, error: ConflictError) -> None:
        self.forget_shard_index(self._shard_of(index)[0])

    def chunks_in_object(self, index: ChunkIndex) -> int:
        places = zip(self._shard_of(index)[0], self._shard.grid, self.description.axes, strict=True)
        return math.prod(min(n, axis.chunk_count - shard * n) for shard, n, axis in places)

    def spans_in_shard(
        self, index: ChunkIndex, read: Callable[[slice], Bytes], size: int
    ) -> dict[ChunkIndex, slice]:
        corner = np.multiply(self._shard_of(index)[0], self._shard.grid).tolist()
        spans = self._shard.spans(read, size).items()
        return {tuple(map(int.__add__, corner, within)): span for within, span in spans}

    def lay_out_shard(self, sizes: Mapping[ChunkIndex, int]) -> list[bytes | ChunkIndex]:
        indices = {self._shard_of(index)[1]: index for index in sizes}
        layout = self._shard.lay_out({within: sizes[index] for within, index in indices.items()})
        return [part if isinstance(part, bytes) else indices[part] for part in layout]

    def _shard_of(self, index: ChunkIndex) -> tuple[ChunkIndex, ChunkIndex]:
        """The shard, and the chunk's place in it."""
        pairs = list(map(divmod, index, self._shard.grid))
        return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)
