"""Arrays that come a chunk at a time: which chunks a read needs, and which are worth keeping."""

import abc
import functools
import itertools
import math
from collections.abc import Sequence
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
    overlaps_of,
    shape_of,
    split_axis,
)
from fsmount.store.runtime.cache import Keep
from fsmount.store.runtime.jobs import current_job

ChunkIndex = tuple[int, ...]


class ChunkedArray(Array):
    fill_value: Any = 0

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
        return list(overlaps_of(self.split(selection)))

    def cost(self, selection: Selection) -> Cost:
        axes = zip(selection, self.description.axes, strict=True)
        counts = (_chunks_along(part, axis.chunk, axis.chunk_offset) for part, axis in axes)
        return Cost(math.prod(counts), self.chunk_bytes)

    def split(self, selection: Selection) -> list[list[Overlap]]:
        axes = zip(selection, self.description.axes, strict=True)
        return [split_axis(part, axis.chunk, axis.chunk_offset) for part, axis in axes]

    def coverage(self, per_axis: Sequence[Sequence[Overlap]]) -> list[list[bool]]:
        """For each overlap, whether it has all of its chunk along that axis."""
        axes = zip(per_axis, self.description.axes, strict=True)
        return [[_covers(overlap, axis) for overlap in overlaps] for overlaps, axis in axes]


class MadeArray(ChunkedArray):
    """Its chunks are made one at a time, from something other than a store's bytes."""

    @abc.abstractmethod
    def load_chunk(self, index: ChunkIndex) -> np.ndarray:
        """The values of `chunk_box(index)`."""

    def read(self, selection: Selection) -> np.ndarray:
        per_axis, not_before = self.split(selection), self.not_before()
        are_whole = map(all, itertools.product(*self.coverage(per_axis)))
        parts = list(zip(overlaps_of(per_axis), are_whole, strict=True))
        if len(parts) == 1 and parts[0][1]:
            chunk = self._chunk(parts[0][0][0], True, not_before).view()
            chunk.flags.writeable = False
            return np.asarray(chunk, self.dtype)
        result = self.engine.buffers.empty(shape_of(selection), self.dtype)

        def copy(part: Any) -> None:
            (index, within, place), is_whole = part
            chunk = self._chunk(index, is_whole, not_before)
            result[*place, ...] = chunk[as_index(within, chunk.shape)]

        waits, width = self.origin.is_remote, self.parallel_loads
        # A cached chunk says nothing of whether the store is answering.
        self.engine.workers.run_all(copy, parts, waits=waits, width=width, is_progress=not waits)
        return result

    def _chunk(self, index: ChunkIndex, is_whole: bool, not_before: float) -> np.ndarray:
        cache, key = self.engine.cache, (self.key, index)
        if not is_whole:  # the rest of it will probably be asked for soon
            keep = Keep.OR_SPILL if self.is_costly else Keep.IN_MEMORY
        elif self.is_costly or cache.has(key, not_before=not_before):
            keep = Keep.IF_ROOM
        else:
            return self._load(index)
        return cache.get(key, lambda: self._load(index), not_before=not_before, keep=keep)

    def _load(self, index: ChunkIndex) -> np.ndarray:
        chunk = self.load_chunk(index)
        current_job().note_progress()
        return chunk


def _covers(overlap: Overlap, axis: Axis) -> bool:
    number, _, place = overlap
    return place.stop - place.start == len(
        cell_range(number, axis.chunk, axis.chunk_offset, axis.size)
    )


def _chunks_along(indices: Indices, chunk: int, offset: int) -> int:
    if isinstance(indices, range):
        spanned = (indices[-1] + offset) // chunk - (indices[0] + offset) // chunk + 1
        return min(spanned, len(indices))
    return len(np.unique((indices + offset) // chunk))
