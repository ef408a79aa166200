"""Arrays whose chunks are objects, or parts of objects, in a key-value store."""

import abc
import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from fsmount.store.arrays.array import Origin, Patch, Staging
from fsmount.store.arrays.chunked import ChunkedArray, ChunkIndex
from fsmount.store.arrays.description import Description
from fsmount.store.arrays.selection import Selection
from fsmount.store.errors import ConflictError, CorruptDataError, EngineError, StoreError
from fsmount.store.kv.base import Bytes, Document, KeyValueStore, Stat
from fsmount.store.location import derive_key
from fsmount.store.runtime.engine import MIB, Engine
from fsmount.store.runtime.jobs import JobLock

ReadIndex = Callable[[], tuple[np.ndarray, Stat] | None]

_SHARD_READ_ATTEMPTS = 8
_ROW_BYTES = 4 * MIB
_SMALL_CHUNK_BYTES = 128 << 10


class StoredArray(ChunkedArray):
    """Formats differ only in where a chunk lies and how it is encoded, so a driver says just that.

    One whose objects hold several chunks also overrides the object methods.
    """

    driver = ""
    """The name of the `Driver` that can resize it."""
    key_order = slice(None)
    """From the numbers in an object's key to the order of the axes."""
    is_lossless = True
    """Otherwise every chunk written is decoded again, to refuse values that would not survive."""

    def __init__(
        self,
        description: Description,
        engine: Engine,
        store: KeyValueStore,
        path: str,
        document: Document,
        stated: object = None,
    ) -> None:
        """`stated` is all the JSON that decides what the chunks mean, if `document` is not."""
        self.location = store.location(path)
        origin = Origin(engine, frozenset({self.location}), store.is_remote, document.modified_ns)
        key = derive_key(self.location, json.dumps(stated or document.content))
        super().__init__(description, origin, key)
        self.store = store
        self.path = path
        """Where `Catalog.open` finds this array again, as a journal's replay must."""
        self.metadata_key = document.key
        self._seen_alive_at = -math.inf
        self._alive_check = JobLock()

    @abc.abstractmethod
    def object_key(self, index: ChunkIndex) -> str:
        """The key of the object that holds this chunk."""

    @abc.abstractmethod
    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        """At least the values of `chunk_box(index)`. May raise anything for bad data."""

    @abc.abstractmethod
    def encode_chunk(self, index: ChunkIndex, values: np.ndarray) -> Bytes:
        """The stored form of the values of `chunk_box(index)`."""

    def decode_into(self, index: ChunkIndex, data: Bytes, place: np.ndarray) -> None:
        """`place` is contiguous and has the shape of a whole chunk."""
        inside = tuple(slice(len(side)) for side in self.chunk_box(index))
        place[inside] = self.decode_chunk(index, data)[inside]

    def decode_together(self, chunks: Sequence[Bytes], stack: np.ndarray) -> bool:
        """A short cut for `decode_into` on each element of `stack`. False if there is none."""
        return False

    def fetch_chunk(self, index: ChunkIndex) -> Bytes | None:
        value = self.store.read(self.object_key(index), limit=self.encoded_chunk_limit)
        return None if value is None else value.data

    def fetch_indexed(
        self, key: str, name: object, read_index: ReadIndex, span_in: Callable[..., range | None]
    ) -> Bytes | None:
        """A chunk in a shard, whose index is cached under `name` and may have been replaced."""
        cache, name = self.engine.cache, (self.key, key, name)

        def size(found: tuple[np.ndarray, Stat] | None) -> int:
            return found[0].nbytes if found else 0

        for _ in range(_SHARD_READ_ATTEMPTS):
            try:
                found = cache.get(name, read_index, not_before=self.not_before(), size=size)
                if found is None or (span := span_in(*found)) is None:
                    return None
                return self.store.read_version(key, span, found[1], self.encoded_chunk_limit)
            except ConflictError:
                cache.discard(name)
        raise ConflictError(f"{self.store.describe(key)} keeps changing while it is being read")

    def fetch_row(self, leading: ChunkIndex, numbers: range) -> Sequence[Bytes | None]:
        return [self.fetch_chunk((*leading, number)) for number in numbers]

    @property
    def object_shape(self) -> tuple[int, ...]:
        """Of the box that one object holds, where objects are boxes."""
        return self.chunk_shape

    def chunks_in_object(self, index: ChunkIndex) -> int:
        """How many chunks within the array's bounds share this chunk's object."""
        return 1

    def unpack_object(self, index: ChunkIndex, data: Bytes) -> dict[ChunkIndex, Bytes]:
        """The encoded chunks in the object that holds chunk `index`."""
        return {index: data}

    def pack_object(self, chunks: Mapping[ChunkIndex, Bytes]) -> Bytes:
        (data,) = chunks.values()
        return data

    def prepare_to_write(self) -> None:
        """Settle anything that `object_key` still has to learn from the store."""

    @property
    def encoding(self) -> str:
        """Equal for two arrays if each can read the other's chunks. Journals keep it."""
        return derive_key(self.dtype.descr, self.shape, self.chunk_shape, self.description.storage)

    @property
    def encoded_chunk_limit(self) -> int:
        """Generous: a filter may widen each element before anything is compressed."""
        return 16 * self.chunk_bytes + MIB

    def why_read_only(self) -> str | None:
        return self.store.why_read_only(self.path)

    def write(self, transaction: Staging, selection: Selection, patch: Patch) -> None:
        self.require_writable()
        transaction.stage(self, selection, patch)

    def load_chunk(self, index: ChunkIndex) -> np.ndarray | None:
        if self.chunk_bytes < MIB:
            return self._fetch_and_decode(index)
        with self.engine.reserve(2 * self.chunk_bytes):
            return self._fetch_and_decode(index)

    @property
    def chunks_per_row(self) -> int:
        if self.is_costly or self.dtype.hasobject:
            return 1
        return min(_ROW_BYTES, self.engine.memory // 128) // max(self.chunk_bytes, 1)

    def copy_row(self, leading: ChunkIndex, numbers: range, target: np.ndarray) -> bool:
        """Each step for all chunks in turn: decoding between them would chill the CPU's caches."""
        fetched = self.fetch_row(leading, numbers)
        if misses := sum(data is None for data in fetched):
            self.confirm_alive()
            if misses == len(numbers):
                return False
        self.decode_row(leading, numbers, fetched, target)
        return True

    def decode_row(
        self, leading: ChunkIndex, numbers: range, row: Sequence[Bytes | None], target: np.ndarray
    ) -> None:
        stack = np.empty((len(numbers), *self.chunk_shape), self.dtype)
        stored = [data for data in row if data is not None]
        is_batch = len(stored) == len(row) and self.chunk_bytes <= _SMALL_CHUNK_BYTES
        if not (is_batch and self.decode_together(stored, stack)):
            for number, data, place in zip(numbers, row, stack, strict=True):
                self._decode_or_fill((*leading, number), data, place)
        _lay_side_by_side(stack[:, *map(slice, target.shape[:-1])], target)

    def _decode_or_fill(self, index: ChunkIndex, data: Bytes | None, place: np.ndarray) -> None:
        if data is None:
            place[...] = self.fill_value
            return
        try:
            self.decode_into(index, data, place)
        except Exception:
            with self.blaming(index):
                raise

    def _fetch_and_decode(self, index: ChunkIndex) -> np.ndarray | None:
        data = self.fetch_chunk(index)
        if data is None:
            self.confirm_alive()
            return None
        try:
            return self.decode_chunk(index, data)
        except Exception:
            with self.blaming(index):
                raise

    @contextlib.contextmanager
    def blaming(self, index: ChunkIndex) -> Iterator[None]:
        """Report whatever a codec raises as damage to this chunk's object."""
        try:
            yield
        except Exception as error:
            if isinstance(error, EngineError) and not isinstance(error, CorruptDataError):
                raise
            where = self.store.describe(self.object_key(index))
            raise CorruptDataError(f"{where} is corrupt: {error}") from None

    def confirm_alive(self) -> None:
        """A vanished bucket also says "not found", so absence counts only beside live metadata.

        One check answers for every miss that came before it began.
        """
        missed_at = time.monotonic()
        with self._alive_check:
            if self._seen_alive_at < missed_at:
                started = time.monotonic()
                if self.store.stat(self.metadata_key) is None:
                    where = self.store.describe(self.metadata_key)
                    raise StoreError(f"{where} has vanished, so missing chunks may not be blank")
                self._seen_alive_at = started


def _lay_side_by_side(stack: np.ndarray, target: np.ndarray) -> None:
    """One copy for all, with a chunk's row as one element: twice as fast as one for each."""
    row = np.dtype((np.void, stack.shape[-1] * stack.itemsize))
    target.view(row)[...] = np.moveaxis(stack.view(row)[..., 0], 0, -1)
