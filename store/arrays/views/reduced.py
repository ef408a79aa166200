"""Views in which each value stands for a block of the base, and how they read that base."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fsmount.store.arrays import Array, Cost, Description, Indices, Selection, shape_of
from fsmount.store.arrays.chunked import ChunkIndex, MadeArray
from fsmount.store.arrays.description import Axis, Blocks
from fsmount.store.arrays.selection import as_array, simplify, split_axis
from fsmount.store.arrays.views import index, pieces, reducers
from fsmount.store.arrays.views.values import require_numbers
from fsmount.store.errors import ViewError
from fsmount.store.location import derive_key
from fsmount.store.runtime.jobs import current_job

_REDUCERS: dict[str, type[reducers.Reducer]] = {
    "mean": reducers.Mean,
    "min": reducers.Min,
    "max": reducers.Max,
    "median": reducers.Median,
    "mode": reducers.Mode,
    "sum": reducers.Sum,
}

_PIECE_ELEMENTS = 1 << 21


class ReducedView(Array):
    """Reads its base in pieces of bounded size, whatever the size of a block."""

    def __init__(
        self, base: Array, factors: Sequence[int], method: str, description: Description
    ) -> None:
        require_numbers(base, "biufc" if method in ("mean", "sum") else "biuf")
        missing = base.description.missing_value
        key = derive_key(base.key, method, list(factors), description.dtype.str, repr(missing))
        super().__init__(description, pieces.origin_above(base), key)
        self.base = base
        self.factors = [max(1, factor) for factor in map(min, factors, base.shape)]
        block = math.prod(self.factors)
        self._reducer = _REDUCERS[method](base.dtype, self.dtype, missing, self.factors)
        limit = reducers.MOST_SUMMED if self._reducer.merges else reducers.MOST_SORTED
        if block > limit:
            raise ViewError(f"{method} takes blocks of at most {limit} values, not {block}")
        in_order = max(self.factors) <= reducers.MOST_FOLDED_IN_ORDER and block <= _PIECE_ELEMENTS
        self.is_repeatable = in_order or not self._reducer.depends_on_order
        """Otherwise the last bits of a value depend on what is read along with it."""
        must_keep_order = in_order and self._reducer.depends_on_order
        self._splits_blocks = self._reducer.merges and not must_keep_order

    def read(self, selection: Selection) -> np.ndarray:
        lengths = self._piece_lengths(selection)
        groups = [self._groups(axis, part, lengths[axis]) for axis, part in enumerate(selection)]
        places = list(itertools.product(*groups))
        weight = self._reducer.memory_for(lengths)
        width = pieces.side_by_side(self.base, weight)

        def reduce_group(place: pieces.Place) -> None:
            blocks = pieces.select(selection, place)
            per_axis = [self._pieces(axis, part, lengths[axis]) for axis, part in enumerate(blocks)]
            count, parts = math.prod(map(len, per_axis)), itertools.product(*per_axis)
            # With few groups, as in a projection of planes, the cores share a group's pieces.
            together = min(count, max(1, width // len(places)))
            with pieces.reserve(self.base, together * weight):
                if count == 1:
                    result[place] = self._reducer.whole(self._source.read(next(parts)))
                else:
                    result[place] = self._reducer.finish(self._merged(parts, together))
            current_job().note_progress()

        with pieces.new_result(self, self.base, selection) as result:
            pieces.for_each(self.base, reduce_group, places, width)
        return result

    def cost(self, selection: Selection) -> Cost:
        return self.base.cost(self._span_below(selection))

    def fetch_around(self, selection: Selection, within: Selection) -> None:
        if all(part[-1] - part[0] < len(part) for part in within):  # or its span holds far more
            self.base.fetch_around(self._span_below(selection), self._span_below(within))

    def _span_below(self, selection: Selection) -> Selection:
        spans = zip(selection, self.factors, self.base.shape, strict=True)
        return tuple(
            part if factor == 1 else range(part[0] * factor, min(size, (part[-1] + 1) * factor))
            for part, factor, size in spans
        )

    @functools.cached_property
    def _source(self) -> Array:
        """The base, through spill if pieces come back to more chunks than the cache can hold."""
        cell = tuple(range(min(axis.chunk, axis.size)) for axis in self.description.axes)
        cost, lengths = self.cost(cell), self._piece_lengths(cell)
        spans = map(operator.mul, shape_of(cell), self.factors)
        axes = zip(lengths, spans, self.base.description.axes, strict=True)
        cuts_chunks = any(length < min(span, axis.chunk, axis.size) for length, span, axis in axes)
        outgrows = (
            cost.chunks > 1 and 2 * cost.chunks * cost.chunk_bytes > self.engine.cache.capacity
        )
        spills_anyway = self.origin.is_remote or self.origin.is_computed
        return Memoized(self.base) if cuts_chunks and outgrows and not spills_anyway else self.base

    def _merged(self, parts: Iterator[Selection], together: int) -> reducers.Partial:
        """In their order, whichever is ready first, since the order changes a sum of floats."""
        partials: dict[int, reducers.Partial] = {}

        def start(numbered: tuple[int, Selection]) -> None:
            partials[numbered[0]] = self._reducer.start(self._source.read(numbered[1]))
            current_job().note_progress()

        total: reducers.Partial = []
        while wave := list(enumerate(itertools.islice(parts, together))):
            pieces.for_each(self.base, start, wave, together)
            for number, _ in wave:
                partial = partials.pop(number)
                total = self._reducer.merge(total, partial) if total else partial
        return total

    def _piece_lengths(self, selection: Selection) -> list[int]:
        """How many base positions of each axis to read at once. Whole chunks where possible."""
        lengths = [*map(operator.mul, shape_of(selection), self.factors)]
        chunks = [axis.chunk for axis in self.base.description.axes]
        for floors in (chunks, [1] * len(chunks)):
            for axis, floor in enumerate(floors):
                others = math.prod(lengths) // lengths[axis]
                fitting = max(floor, _PIECE_ELEMENTS // others // floor * floor)
                least = 1 if self._splits_blocks else self.factors[axis]
                lengths[axis] = min(lengths[axis], max(fitting, least))
        return lengths

    def _groups(self, axis: int, part: Indices, length: int) -> list[slice]:
        """Stretches of `part` whose blocks make up at most `length`, or are just one block."""
        per_group = max(1, length // self.factors[axis])
        if per_group >= len(part):
            return [slice(None)]
        own = self.description.axes[axis]
        into_chunk = (own.chunk_offset + int(part[0])) % math.gcd(per_group, own.chunk)
        return [place for _, _, place in split_axis(range(len(part)), per_group, into_chunk)]

    def _pieces(self, axis: int, blocks: Indices, length: int) -> list[Indices]:
        """The base positions under `blocks`: together, or one long block in parts."""
        factor, base_axis = self.factors[axis], self.base.description.axes[axis]
        if factor == 1:
            return [blocks]
        first, last = int(blocks[0]), int(blocks[-1])
        if last - first + 1 > len(blocks):
            positions = (as_array(blocks)[:, None] * factor + np.arange(factor)).ravel()
            return [simplify(positions[positions < base_axis.size])]
        span = range(first * factor, min(base_axis.size, (last + 1) * factor))
        if length >= factor:
            return [span]
        return [span[place] for _, _, place in split_axis(span, length, base_axis.chunk_offset)]


class Memoized(MadeArray):
    """Computes whole chunks and caches them.

    For views where a part costs as much as the whole, or would not come out quite the same.
    """

    is_costly = True

    def __init__(self, base: Array) -> None:
        description = replace(base.description, axes=base.working_axes)
        grid = [(axis.chunk, axis.chunk_offset) for axis in description.axes]
        super().__init__(description, base.origin, derive_key(base.key, grid))
        self.base = base

    def load_chunk(self, index: ChunkIndex) -> np.ndarray:
        return self.base.read(self.chunk_box(index))

    def cost(self, selection: Selection) -> Cost:
        return self.base.cost(selection)


def memoized(view: Array) -> Array:
    """Its grid depends on the budget, which nobody should see."""
    return index.redescribe(Memoized(view), view.description)


class GroupedView(Array):
    """Blocks of uneven length along one axis, such as months.

    Neighbours of one length are reduced together, so hours become days in a single `ReducedView`.
    """

    def __init__(
        self, base: Array, axis: int, edges: np.ndarray, method: str, description: Description
    ) -> None:
        self.base, self._axis, self._edges, self._method = base, axis, edges, method
        self._lengths = np.diff(edges)
        self._bare = replace(description, companions={})
        self._bare_base = index.redescribe(base, _bare(base.description))
        longest = int(self._lengths.argmax())
        self._longest = self._stretch(longest, longest + 1)  # raises if the method cannot take it
        key = derive_key(self._longest.key, base.key, axis, edges.tolist())
        super().__init__(description, pieces.origin_above(self._longest), key)

    def read(self, selection: Selection) -> np.ndarray:
        axis = self._axis
        # A few chunks across at a time, so that one that spans many blocks stays in the cache.
        most = max(1, _PIECE_ELEMENTS // int(self._lengths.max()))
        with pieces.new_result(self, self._longest, selection) as result:
            for place in pieces.along_chunks(self, selection, most):
                part, target = list(pieces.select(selection, place)), result[place]
                blocks = as_array(part[axis])
                is_cut = (np.diff(blocks) > 1) | (np.diff(self._lengths[blocks]) != 0)
                cuts = [0, *np.flatnonzero(is_cut) + 1, len(blocks)]
                for first, last in itertools.pairwise(cuts):
                    stretch = self._stretch(int(blocks[first]), int(blocks[last - 1]) + 1)
                    part[axis] = range(last - first)
                    target[*[slice(None)] * axis, first:last] = stretch.read(tuple(part))
        return result

    def cost(self, selection: Selection) -> Cost:
        below, blocks = list(selection), selection[self._axis]
        below[self._axis] = range(self._edges[blocks[0]], self._edges[blocks[-1] + 1])
        return self.base.cost(tuple(below))

    def _stretch(self, first: int, last: int) -> ReducedView:
        """Those blocks, which have one length."""
        span = range(int(self._edges[first]), int(self._edges[last]))
        base = index.take(self._bare_base, self._axis, span)
        factors = [1] * len(base.shape)
        factors[self._axis] = int(self._lengths[first])
        axes = tuple(map(Axis.bin, base.description.axes, factors))
        return ReducedView(base, factors, self._method, replace(self._bare, axes=axes))


def _bare(description: Description) -> Description:
    axes = tuple(replace(axis, coordinate=None) for axis in description.axes)
    return replace(description, axes=axes, companions={})


def merged_axes(axes: Sequence[Axis], blocks: Sequence[Blocks]) -> tuple[Axis, ...]:
    pairs = zip(axes, blocks, strict=True)
    return tuple(a.group(b) if isinstance(b, np.ndarray) else a.bin(b) for a, b in pairs)


def merged(array: Array, blocks: Sequence[Blocks], method: str, description: Description) -> Array:
    """`blocks` has an entry for each axis. Edges go with factors of 1."""
    for axis, edges in enumerate(blocks):
        if isinstance(edges, np.ndarray):
            return memoized(GroupedView(array, axis, edges, method, description))
    view = ReducedView(array, [*map(int, blocks)], method, description)
    return view if view.is_repeatable else memoized(view)
