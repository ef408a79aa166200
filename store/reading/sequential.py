"""Reading an array as one long C-order run, the way a file presents it."""

import contextlib
import math
import threading
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, shape_of
from fsmount.store.arrays.array import is_uniform
from fsmount.store.arrays.selection import boxes_of_run, overlaps_of
from fsmount.store.errors import EngineError
from fsmount.store.reading.tiles import TileGrid, TileIndex
from fsmount.store.runtime.cache import Keep
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.workers import CORES

SEQUENTIAL_AFTER_BYTES = 128 << 10
_REORDER_SLACK_BYTES = 4 * MIB  # the kernel's own read-ahead arrives out of order
_MOST_AHEAD_BYTES = 256 * MIB
# Enough to keep the cores busy. More would only touch fresh memory, which is slow.
_MOST_AHEAD_ON_LOCAL_DISK = min(CORES * 8 * MIB, _MOST_AHEAD_BYTES)
_MOST_STREAMS = 64
_MOST_TRACKED_TILES = 16384
_FINISHED_BYTES_KEPT = 16 * MIB


@dataclass(slots=True, eq=False)
class _Stream:
    """Elements that were read one after another, by whichever file handles."""

    start: int
    stop: int
    is_sequential: bool = False
    planned: int = -1
    """The number of the last tile that read-ahead has considered."""
    tile: tuple[TileIndex, range] = ((), range(0))
    """In a contiguous grid, the tile that it last read from, and that tile's elements."""


_Piece = tuple[TileIndex, tuple[Any, ...], np.ndarray]
"""A tile, a part of it, and the place in the result for that part."""


class SequentialReader:
    """A file is read row by row, so without help each chunk would be fetched once for every row.

    Reads that follow one another, through whichever handles, form a stream. A stream is served
    from tiles, which are decoded once, kept (on disk if need be) until it has crossed every plane
    of them, and prepared ahead over a distance that grows with its length. A scattered read
    takes only the chunks under it.
    """

    def __init__(self, array: Array) -> None:
        self.array = array
        self._engine = array.engine
        self._grid = TileGrid(array)
        self._lock = threading.Lock()
        self._streams: deque[_Stream] = deque(maxlen=_MOST_STREAMS)
        self._queued: set[TileIndex] = set()
        self._served: OrderedDict[TileIndex, int] = OrderedDict()
        self._finished: deque[TileIndex] = deque()
        most_ahead = _MOST_AHEAD_BYTES if array.origin.is_remote else _MOST_AHEAD_ON_LOCAL_DISK
        most_ahead = min(self._engine.working_memory, most_ahead)
        self._most_ahead = max(most_ahead // self._grid.weight, self._grid.is_slab)
        self._finished_kept = min(2, _FINISHED_BYTES_KEPT // self._grid.weight)

    def read_nowait(self, start: int, stop: int, dtype: np.dtype) -> np.ndarray | None:
        """Elements `start` to `stop`, flat, if they are in memory. Starts any read-ahead due."""
        return self._read(start, stop, dtype, wait=False)

    def read(self, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
        result = self._read(start, stop, dtype, wait=True)
        assert result is not None
        return result

    def _read(self, start: int, stop: int, dtype: np.dtype, *, wait: bool) -> np.ndarray | None:
        """The result may be part of a tile: never write to it."""
        with self._lock:
            stream = self._follow(start, stop)
        if self._grid.is_contiguous and (values := self._slice(stream, start, stop)) is not None:
            return np.ascontiguousarray(values, dtype)
        return self._gather(stream, start, stop, dtype, wait=wait)

    def _slice(self, stream: _Stream, start: int, stop: int) -> np.ndarray | None:
        """The elements, if they lie in one tile that is at hand."""
        index, run = stream.tile
        if start not in run:
            index, run = stream.tile = self._grid.run_around(start)
        if stop > run.stop:
            return None
        not_before = self.array.not_before()
        tile = self._engine.cache.get_nowait(self._key(index), not_before=not_before)
        if tile is None:
            return None
        with self._lock:
            if stream.is_sequential:
                self._plan(stream, index, not_before)
            self._retire(index, stop - start, stop)
        return tile.reshape(-1)[start - run.start : stop - run.start]

    def _gather(
        self, stream: _Stream, start: int, stop: int, dtype: np.dtype, *, wait: bool
    ) -> np.ndarray | None:
        result = np.empty(stop - start, dtype)
        pieces = self._pieces(start, stop, result)
        cache, not_before = self._engine.cache, self.array.not_before()
        tiles = {i: cache.get_nowait(self._key(i), not_before=not_before) for i, _, _ in pieces}
        missing = [index for index, tile in tiles.items() if tile is None]
        absent = {i for i in missing if not cache.has(self._key(i), not_before=not_before)}
        with self._lock:
            # A scattered read makes a tile only if it needs its chunks anyway.
            wanted = [(index, within) for index, within, _ in pieces if index in absent]
            is_needed = self._grid.is_needed_for
            worthwhile = [i for i, within in wanted if stream.is_sequential or is_needed(i, within)]
            if any(index not in self._queued for index in worthwhile):
                stream.planned = -1  # the plan has fallen behind, or its tiles were evicted
            for index in worthwhile:
                self._enqueue(index)
            # The slab after the next waits until this one's buffer is free.
            if stream.is_sequential and not self._grid.is_slab:
                self._plan(stream, max(tiles), not_before)
        if missing and not wait:
            return None
        for index in missing:
            if index not in absent or index in worthwhile:
                # It may fail on a chunk that this read does not need.
                with contextlib.suppress(EngineError):
                    tiles[index] = self._tile(index)
        for index, within, target in pieces:
            tile = tiles[index]
            if tile is None:
                sides = zip(self._grid.box(index), within, strict=True)
                target[...] = self.array.read(tuple(side[part] for side, part in sides))
            else:
                target[...] = tile[within]
        with self._lock:
            for index, _, target in pieces:
                self._retire(index, target.size, stop)
        return result

    def _pieces(self, start: int, stop: int, result: np.ndarray) -> list[_Piece]:
        pieces: list[_Piece] = []
        done = 0
        for box in boxes_of_run(self.array.shape, start, stop):
            shape = shape_of(box)
            target = result[done : done + math.prod(shape)].reshape(shape)
            done += target.size
            for index, within, place in overlaps_of(self._grid.split(box)):
                pieces.append((index, within, target[(*place, ...)]))
        return pieces

    def _tile(self, index: TileIndex) -> np.ndarray:
        def assemble() -> np.ndarray:
            self._queued.discard(index)
            is_slab, weight = self._grid.is_slab, self._grid.weight
            with self._engine.reserve_slab(weight) if is_slab else contextlib.nullcontext():
                values = self.array.read(self._grid.box(index))
                return values if is_uniform(values) else np.require(values, requirements="C")

        key, not_before = self._key(index), self.array.not_before()
        return self._engine.cache.get(key, assemble, not_before=not_before, keep=Keep.OR_SPILL)

    def _key(self, index: TileIndex) -> tuple[str, TileIndex]:
        return self._grid.key, index

    def _follow(self, start: int, stop: int) -> _Stream:
        """The stream that this read continues, or a new one. Repeating a read changes nothing."""
        itemsize = self.array.dtype.itemsize
        for stream in self._streams:
            earliest = max(stream.start, stream.stop - _REORDER_SLACK_BYTES // itemsize)
            if earliest <= start <= stream.stop + (stop - start) * stream.is_sequential:
                stream.stop = max(stream.stop, stop)
                if (start - stream.start) * itemsize >= SEQUENTIAL_AFTER_BYTES:
                    stream.is_sequential = True
                self._streams.remove(stream)
                break
        else:
            stream = _Stream(start, stop)
        self._streams.appendleft(stream)
        return stream

    def _plan(self, stream: _Stream, last: TileIndex, not_before: float) -> None:
        current = self._grid.number(last)
        length = stream.stop - stream.start
        # A slab takes longer to make than to read, so it cannot be started too soon.
        horizon = stream.stop + (length * 16 if self._grid.is_slab else length // 2)
        furthest = min(current + self._most_ahead, self._grid.count - 1)
        for number in range(max(stream.planned, current) + 1, furthest + 1):
            index = self._grid.index(number)
            if self._grid.next_needed(index, stream.stop - 1) > horizon:
                return
            stream.planned = number
            if not self._engine.cache.has(self._key(index), not_before=not_before):
                self._enqueue(index)

    def _enqueue(self, index: TileIndex) -> None:
        def prepare() -> None:
            try:
                if index in self._queued:
                    # Twice: once for the tile, and once for another that it pushes out to disk.
                    with self._engine.reserve_ahead(2 * self._grid.weight):
                        if index in self._queued:
                            self._tile(index)
            finally:
                self._queued.discard(index)

        if index not in self._queued:
            self._queued.add(index)
            self._engine.workers.start("read-ahead", prepare, waits=self.array.origin.is_remote)

    def _retire(self, index: TileIndex, count: int, stop: int) -> None:
        """Drop a tile once the kernel has had it in full, so that its memory serves the next."""
        if not self._grid.is_cheap:
            return
        left = self._served.get(index)
        if left is None:
            left = self._grid.size(index)
            if len(self._served) >= _MOST_TRACKED_TILES:
                self._served.popitem(last=False)
        left = self._served[index] = left - count
        if left <= 0 and self._grid.last_element(index) < stop:
            del self._served[index]
            self._finished.append(index)
            if len(self._finished) > self._finished_kept:
                self._engine.cache.discard(self._key(self._finished.popleft()))


def sequential_reader(array: Array) -> SequentialReader:
    """The reader that every file and handle of this view shares."""
    return array.engine.metadata.get((array.key, "reader"), lambda: SequentialReader(array))
