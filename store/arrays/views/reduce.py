"""Downsampling and projection: views in which each value stands for a block of the base."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Cost, Description, Indices, Selection, cf, shape_of
from fsmount.store.arrays.chunked import ChunkIndex, MadeArray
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
BIN_METHODS = ("mean", "min", "max", "median", "mode", "stride")
PROJECTION_METHODS = ("max", "min", "mean", "sum")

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
        self._factors = [max(1, factor) for factor in map(min, factors, base.shape)]
        block = math.prod(self._factors)
        self._reducer = _REDUCERS[method](base.dtype, self.dtype, missing, self._factors)
        limit = reducers.MOST_SUMMED if self._reducer.merges else reducers.MOST_SORTED
        if block > limit:
            raise ViewError(f"{method} takes blocks of at most {limit} values, not {block}")
        in_order = max(self._factors) <= reducers.MOST_FOLDED_IN_ORDER and block <= _PIECE_ELEMENTS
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
        spans = zip(selection, self._factors, self.base.shape, strict=True)
        return tuple(
            part if factor == 1 else range(part[0] * factor, min(size, (part[-1] + 1) * factor))
            for part, factor, size in spans
        )

    @functools.cached_property
    def _source(self) -> Array:
        """The base, through spill if pieces come back to more chunks than the cache can hold."""
        cell = tuple(range(min(axis.chunk, axis.size)) for axis in self.description.axes)
        cost, lengths = self.cost(cell), self._piece_lengths(cell)
        spans = map(operator.mul, shape_of(cell), self._factors)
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
        lengths = [*map(operator.mul, shape_of(selection), self._factors)]
        chunks = [axis.chunk for axis in self.base.description.axes]
        for floors in (chunks, [1] * len(chunks)):
            for axis, floor in enumerate(floors):
                others = math.prod(lengths) // lengths[axis]
                fitting = max(floor, _PIECE_ELEMENTS // others // floor * floor)
                least = 1 if self._splits_blocks else self._factors[axis]
                lengths[axis] = min(lengths[axis], max(fitting, least))
        return lengths

    def _groups(self, axis: int, part: Indices, length: int) -> list[slice]:
        """Stretches of `part` whose blocks make up at most `length`, or are just one block."""
        per_group = max(1, length // self._factors[axis])
        if per_group >= len(part):
            return [slice(None)]
        own = self.description.axes[axis]
        into_chunk = (own.chunk_offset + int(part[0])) % math.gcd(per_group, own.chunk)
        return [place for _, _, place in split_axis(range(len(part)), per_group, into_chunk)]

    def _pieces(self, axis: int, blocks: Indices, length: int) -> list[Indices]:
        """The base positions under `blocks`: together, or one long block in parts."""
        factor, base_axis = self._factors[axis], self.base.description.axes[axis]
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


def _memoized(view: Array) -> Array:
    """Its grid depends on the budget, which nobody should see."""
    return index.redescribe(Memoized(view), view.description)


def downsample(array: Array, factors: Sequence[int], method: str | None = None) -> Array:
    """Blocks start at the array's index 0. Without a method: `mode` for labels, else `mean`."""
    description = array.description
    method = method or ("mode" if description.is_label else "mean")
    if min(factors, default=1) < 1:
        raise ViewError("factors must be 1 or more")
    if max(factors, default=1) == 1:
        return array
    if method == "stride":
        for axis, factor in enumerate(factors):
            array = index.take(array, axis, range(0, array.shape[axis], factor))
        return array
    if 0 in array.shape:
        raise ViewError("the array is empty")
    axes = tuple(axis.bin(factor) for axis, factor in zip(description.axes, factors, strict=True))
    view = ReducedView(array, factors, method, _describe(description, method, axes=axes))
    return view if view.is_repeatable else _memoized(view)


def project(array: Array, axis: int, method: str) -> Array:
    if 0 in array.shape:
        raise ViewError("the array is empty")
    axes = list(array.description.axes)
    axes[axis] = replace(axes[axis], size=1, chunk=1, chunk_offset=0, channels=None)
    dtype = _projected_dtype(array.dtype, method)
    missing = cf.missing_value(array.description.missing_value, dtype)
    changes = {"axes": tuple(axes), "dtype": dtype, "missing_value": missing}
    description = _describe(array.description, method, **changes)
    factors = [size if other == axis else 1 for other, size in enumerate(array.shape)]
    return index.take(_memoized(ReducedView(array, factors, method, description)), axis, 0)


def _describe(base: Description, method: str, **changes: Any) -> Description:
    makes_new_values = method in ("mean", "sum")
    untrue = ["actual_range"]
    if makes_new_values:
        untrue += ["flag_values", "flag_masks", "flag_meanings"]
    if method == "sum":
        untrue += cf.RANGES
        if base.attributes.get("add_offset"):  # a sum would need it once for each value
            untrue += cf.PACKING + cf.MEANING
    return cf.without(base, untrue, is_label=base.is_label and not makes_new_values, **changes)


def _projected_dtype(dtype: np.dtype, method: str) -> np.dtype:
    if method in ("min", "max") or (method == "mean" and dtype == np.float32):
        return dtype
    if dtype.kind == "c":
        return np.dtype(np.complex128)
    if method == "sum" and dtype.kind in "biu":
        return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
    return np.dtype(np.float64)
