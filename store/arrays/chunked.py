"""Arrays that come a chunk at a time: which chunks a read needs, and which are worth keeping."""

import abc
import functools
import itertools
import math
from typing import Any

import numpy as np

from fsmount.store.arrays.array import Array, Cost
from fsmount.store.arrays.description import Axis
from fsmount.store.arrays.selection import (
    Box,
    Indices,
    Overlap,
    Selection,
    as_index,
    cell_range,
    join_whole_cells,
    overlaps_of,
    shape_of,
    split_axis,
)
from fsmount.store.runtime.cache import Keep
from fsmount.store.runtime.jobs import current_job

ChunkIndex = tuple[int, ...]


class ChunkedArray(Array):
    fill_value: Any = 0

    @abc.abstractmethod
    def load_chunk(self, index: ChunkIndex) -> np.ndarray | None:
        """At least the values of `chunk_box(index)`, in any byte order; None if all are fill."""

    @property
    def chunks_per_row(self) -> int:
        """Above 1, whole chunks come from `copy_row`, this many at most, and are not cached."""
        return 1

    def copy_row(self, leading: ChunkIndex, numbers: range, target: np.ndarray) -> bool:
        """Put neighbours along the last axis in `target`. False, and untouched, if all are fill."""
        raise NotImplementedError

    @property
    def is_costly(self) -> bool:
        """Whether loading a chunk again costs more than keeping it on disk."""
        return self.origin.is_remote

    @property
    def parallel_loads(self) -> int:
        return max(1, self.engine.working_memory // (2 * self.chunk_bytes or 1))

    @functools.cached_property
    def chunk_shape(self) -> tuple[int, ...]:
        return tuple(axis.chunk for axis in self.description.axes)

    @functools.cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    def chunk_box(self, index: ChunkIndex) -> Box:
        return tuple(
            cell_range(number, axis.chunk, axis.chunk_offset, axis.size)
            for number, axis in zip(index, self.description.axes, strict=True)
        )

    def chunks_under(self, selection: Selection) -> list[Any]:
        """(chunk index, positions within it, place within the selection) for each chunk."""
        return list(overlaps_of(self._split(selection)))

    def cost(self, selection: Selection) -> Cost:
        axes = zip(selection, self.description.axes, strict=True)
        counts = (_chunks_along(part, axis.chunk, axis.chunk_offset) for part, axis in axes)
        return Cost(math.prod(counts), self.chunk_bytes)

    def read(self, selection: Selection) -> np.ndarray:
        result = self.engine.buffers.empty(shape_of(selection), self.dtype)
        only_ranges = all(isinstance(indices, range) for indices in selection)
        not_before = self.not_before()
        unwritten: list[np.ndarray] = []

        def copy(part: Any) -> None:
            index, within, place = part
            target = result[*place, ...]
            if index and isinstance(index[-1], range):
                if self.copy_row(index[:-1], index[-1], target):
                    return None
            elif (chunk := self._chunk(index, target.shape, not_before)) is not None:
                target[...] = chunk[within if only_ranges else as_index(within, chunk.shape)]
                return None
            return unwritten.append(target)

        parts = self._parts(selection)
        waits, width = self.origin.is_remote, self.parallel_loads
        # A cached chunk says nothing of whether the store is answering.
        self.engine.workers.run_all(copy, parts, waits=waits, width=width, is_progress=not waits)
        if len(unwritten) == len(parts):
            return np.broadcast_to(np.array(self.fill_value, self.dtype), result.shape)
        for target in unwritten:
            target[...] = self.fill_value
        return result

    def _parts(self, selection: Selection) -> list[Any]:
        """As `chunks_under`, but whole chunks that lie in a row come as one part."""
        per_axis = self._split(selection)
        if not per_axis or self.chunks_per_row < 2 or len(per_axis[-1]) < 2:
            return list(overlaps_of(per_axis))
        *leading, last = per_axis
        *axes, last_axis = self.description.axes
        rows = join_whole_cells(last, last_axis.chunk, self.chunks_per_row)
        parts: list[Any] = []
        for chosen in itertools.product(*leading):
            is_whole = all(map(_covers, chosen, axes))
            parts += overlaps_of([*zip(chosen), rows if is_whole else last])
        return parts

    def _split(self, selection: Selection) -> list[list[Overlap]]:
        axes = zip(selection, self.description.axes, strict=True)
        return [split_axis(part, axis.chunk, axis.chunk_offset) for part, axis in axes]

    def _chunk(
        self, index: ChunkIndex, wanted: tuple[int, ...], not_before: float
    ) -> np.ndarray | None:
        cache, key = self.engine.cache, (self.key, index)
        if wanted != self.chunk_shape and wanted != shape_of(self.chunk_box(index)):
            # The rest of it will probably be asked for soon.
            keep = Keep.OR_SPILL if self.is_costly else Keep.IN_MEMORY
        elif self.is_costly or cache.has(key, not_before=not_before):
            keep = Keep.IF_ROOM
        else:
            return self._load(index)
        return cache.get(key, lambda: self._load(index), not_before=not_before, keep=keep)

    def _load(self, index: ChunkIndex) -> np.ndarray | None:
        chunk = self.load_chunk(index)
        current_job().note_progress()
        return chunk


def _covers(overlap: Overlap, axis: Axis) -> bool:
    number, within, place = overlap
    cell = cell_range(number, axis.chunk, axis.chunk_offset, axis.size)
    return isinstance(within, slice) and place.stop - place.start == len(cell)


def _chunks_along(indices: Indices, chunk: int, offset: int) -> int:
    if isinstance(indices, range):
        spanned = (indices[-1] + offset) // chunk - (indices[0] + offset) // chunk + 1
        return min(spanned, len(indices))
    return len(np.unique((indices + offset) // chunk))
