"""Several arrays as one, each at a corner of its own."""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from fsmount.store.arrays.array import Array, Cost, Origin, Patch, Staging
from fsmount.store.arrays.description import Description, check_limits
from fsmount.store.arrays.selection import Indices, Selection, shape_of
from fsmount.store.location import derive_key

_Part = tuple[Array, Selection, tuple[slice, ...]]
"""A layer, what is selected of it, and where that lies in the selection."""


class Mosaic(Array):
    def __init__(
        self,
        layers: Sequence[Array],
        corners: Sequence[Sequence[int]],
        description: Description,
        fill: np.ndarray | None = None,
    ) -> None:
        """Without `fill`, the layers cover everything exactly once. With it, the last wins."""
        origins = [layer.origin for layer in layers]
        origin = Origin(
            origins[0].engine,
            frozenset().union(*(each.sources for each in origins)),
            any(each.is_remote for each in origins),
            max(each.modified_ns for each in origins),
            any(each.is_computed for each in origins),
            frozenset().union(*(each.generations for each in origins)),
            nesting=max(each.nesting for each in origins),
        )
        placed = [(layer.key, list(corner)) for layer, corner in zip(layers, corners, strict=True)]
        key = derive_key("mosaic", placed, None if fill is None else repr(fill.tolist()))
        super().__init__(description, origin, key)
        check_limits(self.shape, [1] * len(self.shape), self.dtype.itemsize)
        self._layers = layers
        self._fill = fill
        self._starts = np.array(corners, np.int64)
        self._stops = self._starts + np.array([layer.shape for layer in layers], np.int64)

    def read(self, selection: Selection) -> np.ndarray:
        parts, shape = list(self._parts(selection)), shape_of(selection)
        if parts and shape_of(parts[-1][1]) == shape:
            return parts[-1][0].read(parts[-1][1])
        if self._fill is not None and not parts:
            return np.broadcast_to(self._fill, shape)
        result = np.empty(shape, self.dtype)

        def copy(part: _Part) -> None:
            layer, below, place = part
            result[place] = layer.read(below)

        if self._fill is None:
            waits = self.origin.is_remote
            self.engine.workers.run_all(copy, parts, waits=waits, is_progress=not waits)
        else:
            result[...] = self._fill
            for part in parts:
                copy(part)
        return result

    def cost(self, selection: Selection) -> Cost:
        costs = [layer.cost(below) for layer, below, _ in self._parts(selection)]
        largest = max((cost.chunk_bytes for cost in costs), default=0)
        return Cost(sum(cost.chunks for cost in costs), largest)

    def why_read_only(self) -> str | None:
        if self._fill is not None:
            return "it is an overlay; write to one of its layers"
        if any(layer.origin.numbering for layer in self._layers):
            return "each relabel in it has a numbering of its own; join first, and relabel that"
        return next(filter(None, (layer.why_read_only() for layer in self._layers)), None)

    def write(self, transaction: Staging, selection: Selection, patch: Patch) -> None:
        if self._fill is not None:
            self.require_writable()
        for layer, below, place in self._parts(selection):
            layer.write(transaction, below, patch.rearranged(lambda v, at=place: v[at]))  # type: ignore[misc]

    def _parts(self, selection: Selection) -> Iterator[_Part]:
        firsts, lasts = ([int(part[end]) for part in selection] for end in (0, -1))
        is_near = ((self._starts <= lasts) & (self._stops > firsts)).all(axis=1)
        for number in np.flatnonzero(is_near).tolist():
            starts, stops = self._starts[number].tolist(), self._stops[number].tolist()
            place = tuple(map(between, selection, starts, stops))
            if all(at.start < at.stop for at in place):
                below = tuple(map(shifted, selection, place, starts))
                yield self._layers[number], below, place


def between(indices: Indices, start: int, stop: int) -> slice:
    return slice(bisect.bisect_left(indices, start), bisect.bisect_left(indices, stop))


def shifted(indices: Indices, place: slice, start: int) -> Indices:
    part = indices[place]
    if isinstance(part, range):
        return range(part.start - start, part.stop - start, part.step)
    return part - start
