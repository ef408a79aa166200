"""The values of a large page, a few at a time."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import pyarrow as pa

from fsmount.store.drivers.parquet.pages import _scan, runs
from fsmount.store.drivers.parquet.pages.decompression import PIECE_BYTES
from fsmount.store.drivers.parquet.pages.stream import Stream
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.cache import Cache, Keep
from fsmount.store.runtime.jobs import current_job

PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY = 0, 2, 3, 8
_LENGTH_BYTES = 4
_MOST_INDEX_BITS = 32


class Values(Protocol):
    @property
    def encoding(self) -> int: ...

    def take(self, most: int) -> tuple[int, Bytes]:
        """How many it took, which is at least one, and those as the body of a page."""


class PlainValues:
    encoding = PLAIN

    def __init__(self, stream: Stream, width: int | None) -> None:
        """Values that have no `width` each start with their length."""
        self._stream, self._width = stream, width

    def take(self, most: int) -> tuple[int, Bytes]:
        stream = self._stream
        if self._width:
            count = min(most, -(-PIECE_BYTES // self._width))
            return count, stream.take(count * self._width)
        first = _LENGTH_BYTES + int.from_bytes(stream.peek(_LENGTH_BYTES)[:_LENGTH_BYTES], "little")
        size = max(first, PIECE_BYTES)
        edges = _edges(stream.peek(size)[:size], min(most, PIECE_BYTES // _LENGTH_BYTES), None)
        return len(edges) - 1, stream.take(max(int(edges[-1]), first))


class Indices:
    """Into a dictionary that pyarrow holds."""

    encoding = RLE_DICTIONARY

    def __init__(self, stream: Stream) -> None:
        width = int.from_bytes(stream.read(1))  # a page of nulls may leave it out
        if width > _MOST_INDEX_BITS:
            raise pa.ArrowInvalid("a page's indices are too wide")
        self.numbers = runs.Runs(stream, width)

    def take(self, most: int) -> tuple[int, Bytes]:
        encoded = runs.encode(self.numbers.take(most), _MOST_INDEX_BITS)
        return most, bytes([_MOST_INDEX_BITS]) + encoded


class LargeDictionary:
    """Kept in the cache in pieces, which are decoded when they are first needed."""

    def __init__(
        self, cache: Cache, key: object, start: Callable[[], Stream], width: int | None, count: int
    ) -> None:
        self._cache, self._key, self._start = cache, key, start
        self._width, self._count = width, count
        self._firsts = [0]
        """The first entry of each piece that has been met, and then of the next."""
        self._source = PlainValues(start(), width)
        self._next_piece = 0
        # Entries lie in the order of their first use, and most large values are used only once.
        self._keep = Keep.IN_MEMORY

    def look_up(self, indices: np.ndarray) -> Bytes:
        if (greatest := int(indices.max())) >= self._count:
            raise pa.ArrowInvalid("an index lies outside its dictionary")
        found = []
        order = np.argsort(indices)
        ascending = indices[order].astype(np.int64)
        done = 0
        while done < len(indices):
            while self._firsts[-1] <= ascending[done]:
                self._decode_next()
            number = int(np.searchsorted(self._firsts, ascending[done], "right")) - 1
            first, stop = self._firsts[number : number + 2]
            end = len(indices) if greatest < stop else int(ascending.searchsorted(stop))
            found.append(self._entries(number, stop - first).take(ascending[done:end] - first))
            done = end
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        _, offsets, data = pa.concat_arrays(found).take(places).buffers()
        return memoryview(data).cast("B")[: np.frombuffer(offsets, np.int64)[len(indices)]]

    def _entries(self, number: int, count: int) -> pa.Array:
        """As they are stored, so with any lengths before them."""

        def decode_again() -> np.ndarray:
            self._keep = Keep.OR_SPILL
            if self._next_piece > number:
                self._source, self._next_piece = PlainValues(self._start(), self._width), 0
            while self._next_piece < number:
                self._decode_next()
            return self._decode()

        data = self._cache.get((self._key, number), decode_again, keep=Keep.OR_SPILL)
        buffers = [None, pa.py_buffer(_edges(data.data, count, self._width)), pa.py_buffer(data)]
        return pa.Array.from_buffers(pa.large_binary(), count, buffers)

    def _decode_next(self) -> None:
        key, data = (self._key, self._next_piece), self._decode()
        self._cache.get(key, lambda: data, keep=self._keep)

    def _decode(self) -> np.ndarray:
        count, data = self._source.take(self._count - self._firsts[self._next_piece])
        self._next_piece += 1
        if self._next_piece == len(self._firsts):
            self._firsts.append(self._firsts[-1] + count)
        current_job().note_progress()
        return np.frombuffer(data, np.uint8).copy()  # a slice would keep its neighbours alive


class LookedUpValues:
    encoding = PLAIN

    def __init__(self, indices: Indices, dictionary: LargeDictionary, value_bytes: int) -> None:
        """`value_bytes` is the mean size of the dictionary's entries."""
        self._indices, self._dictionary = indices.numbers, dictionary
        self._most = -(-4 * PIECE_BYTES // max(value_bytes, 1))

    def take(self, most: int) -> tuple[int, Bytes]:
        count = min(most, self._most)
        return count, self._dictionary.look_up(self._indices.take(count))


def _edges(data: memoryview, most: int, width: int | None) -> np.ndarray:
    """Where each of the whole values in `data` starts, and where the last one ends."""
    if width:
        return np.arange(most + 1, dtype=np.int64) * width
    edges = np.zeros(most + 1, np.int64)
    return edges[: 1 + _scan.byte_array_ends(data, edges[1:])]
