"""A grid of equal cells, each blank or holding an array that is opened only when it is read."""

import abc
import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fsmount.store.arrays.array import Array, Cost, Origin
from fsmount.store.arrays.description import Axis, Description, check_limits
from fsmount.store.arrays.selection import Indices, Selection, shape_of
from fsmount.store.arrays.views.mosaic import between, shifted
from fsmount.store.runtime.evidence import gather, observe_unversioned


class _Stretch(NamedTuple):
    """Of a selection along one axis, within one cell."""

    cell: int
    start: int
    stop: int


class SparseGrid(Array):
    """An array lies in its cell's first corner, and zeros fill the rest."""

    def __init__(
        self,
        description: Description,
        origin: Origin,
        key: str,
        model: Array,
        cell: Sequence[float],
        counts: Mapping[int, int],
    ) -> None:
        """`model` is chunked as the arrays are likely to be, and `counts` is the cells by axis.

        A cell's size may be a fraction, as in a pyramid's level. Each edge is then rounded by
        itself, so that errors do not add up across the grid.
        """
        self._chunked_like = model
        self._edges = [
            [math.ceil(round(number * size, 6)) for number in range(counts.get(at, 1) + 1)]
            for at, size in enumerate(cell)
        ]
        axes = tuple(map(_spanning, description.axes, self._edges))
        super().__init__(replace(description, axes=axes), origin, key)
        check_limits(self.shape, [1] * len(axes), self.dtype.itemsize)

    @abc.abstractmethod
    def array_at(self, place: Sequence[int]) -> Array | None:
        """`place` numbers the cell along each axis. May read metadata."""

    def read(self, selection: Selection) -> np.ndarray:
        result, not_before = np.zeros(shape_of(selection), self.dtype), self.not_before()

        def copy(cell: Sequence[_Stretch]) -> None:
            # Metadata is up to `ttl` old, and as evidence would date what is read now.
            array = gather(None, lambda: self.array_at([each.cell for each in cell]))
            if array is None:
                observe_unversioned()  # it may yet be written
                return
            starts = [each.start for each in cell]
            stops = [min(c.stop, c.start + n) for c, n in zip(cell, array.shape, strict=True)]
            place = tuple(map(between, selection, starts, stops))
            if all(part.start < part.stop for part in place):
                self.engine.expire_before(array.origin.sources, not_before)
                result[place] = array.read(tuple(map(shifted, selection, place, starts)))
                self._hear_of(array)

        cells = list(itertools.product(*map(_stretches, selection, self._edges)))
        waits = self.origin.is_remote
        self.engine.workers.run_all(copy, cells, waits=waits, is_progress=not waits)
        return result

    def cost(self, selection: Selection) -> Cost:
        """As if every cell held the model."""
        model, chunks = self._chunked_like, 1
        for indices, edges, axis in zip(
            selection, self._edges, model.description.axes, strict=True
        ):
            chunks *= sum(_chunks_in(indices, each, axis) for each in _stretches(indices, edges))
        return Cost(chunks, model.cost(tuple(range(1) for _ in selection)).chunk_bytes)

    def _hear_of(self, array: Array) -> None:
        """A reader is kept to one state by the news of the generations that it knew at its open."""
        for ours, theirs in itertools.product(self.origin.generations, array.origin.generations):
            ours.news.share_doubts_of(theirs.news)


def _spanning(axis: Axis, edges: Sequence[int]) -> Axis:
    """Chunks start again in each cell, so they are a grid of the whole only if they divide it."""
    is_grid = len(edges) == 2 or all(edge % axis.chunk == 0 for edge in edges)
    return replace(axis, size=edges[-1], chunk=axis.chunk if is_grid else edges[1])


def _stretches(indices: Indices, edges: Sequence[int]) -> list[_Stretch]:
    if not len(indices):
        return []
    first, last = (bisect.bisect_right(edges, int(indices[end])) - 1 for end in (0, -1))
    near = (_Stretch(cell, edges[cell], edges[cell + 1]) for cell in range(first, last + 1))
    return [each for each in near if len(indices[between(indices, each.start, each.stop)])]


def _chunks_in(indices: Indices, stretch: _Stretch, axis: Axis) -> int:
    inside = indices[between(indices, stretch.start, stretch.stop)]
    first, last = ((int(inside[end]) - stretch.start) // axis.chunk for end in (0, -1))
    return min(len(inside), last - first + 1)
