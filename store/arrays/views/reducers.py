"""The arithmetic of reducing blocks of values to one each, with TensorStore's ties and edges.

Blocks start at index 0 of the values given, and the last on an axis may be short. A reducer
that `merges` can take one block in several pieces, so a block may be larger than memory.
"""

import abc
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fsmount.store.arrays import cf
from fsmount.store.codecs import native
from fsmount.store.errors import InexactValueError

Partial = list[np.ndarray]
"""A reducer's running state: the count of valid values, then arrays of its own."""

MOST_SUMMED = 1 << 31
"""The most 64-bit integers whose two 32-bit halves can be summed without overflow."""
MOST_SORTED = 1 << 22
MOST_FOLDED_IN_ORDER = 16
"""Up to this factor a block's values are combined first to last, whatever is read with them."""


class Reducer(abc.ABC):
    merges = True
    depends_on_order = False
    combine: np.ufunc = np.add

    def __init__(
        self, dtype: np.dtype, result_dtype: np.dtype, missing: Any, factors: Sequence[int]
    ) -> None:
        self.dtype = dtype
        self.result_dtype = result_dtype
        self.factors = tuple(factors)
        self.block = math.prod(factors)
        self._missing = missing

    @abc.abstractmethod
    def start(self, values: np.ndarray) -> Partial: ...

    def whole(self, values: np.ndarray) -> np.ndarray:
        """The results for blocks that are all there."""
        return self.finish(self.start(values))

    def memory_for(self, shape: Sequence[int]) -> int:
        """Roughly, of a piece: its values, a copy, masks, and some numbers for each block."""
        blocks = math.prod(_shape_of_blocks(shape, self.factors))
        per_block = 4 * max(self.result_dtype.itemsize, 4)
        return math.prod(shape) * (2 * self.dtype.itemsize + 2) + blocks * per_block

    def merge(self, first: Partial, second: Partial) -> Partial:
        with np.errstate(over="ignore", invalid="ignore"):
            return [first[0] + second[0], *map(self.combine, first[1:], second[1:])]

    def finish(self, partial: Partial) -> np.ndarray:
        counts, *state = partial
        with np.errstate(over="ignore", invalid="ignore"):
            result = self.conclude(np.maximum(counts, 1), *state).astype(self.result_dtype)
        if not counts.all():
            missing = np.nan if self._missing is None else self._missing
            result[np.broadcast_to(counts == 0, result.shape)] = missing
        return result

    def conclude(self, counts: np.ndarray, *state: np.ndarray) -> np.ndarray:
        return state[0]


class _Folding(Reducer):
    """Combines a block's values along one axis after another."""

    def start(self, values: np.ndarray) -> Partial:
        absent = cf.is_missing(values, self._missing)
        if absent is None:
            counts = _block_sizes(values.shape, self.factors)
        else:
            narrow = np.min_scalar_type(self.block)
            counts = _fold(np.add, ~absent, self.factors, narrow).astype(np.int64)
            values = np.where(absent, self.neutral(), values)
        with np.errstate(over="ignore", invalid="ignore"):
            return [counts, *self.fold(values)]

    def neutral(self) -> Any:
        """What stands in for a missing value without changing the result."""
        return self.dtype.type(0)

    @abc.abstractmethod
    def fold(self, values: np.ndarray) -> Partial: ...


class Max(_Folding):
    combine: np.ufunc = np.maximum

    def neutral(self) -> Any:
        return _extremes(self.dtype)[0]

    def fold(self, values: np.ndarray) -> Partial:
        return [_fold(self.combine, values, self.factors, self.dtype)]


class Min(Max):
    combine = np.minimum

    def neutral(self) -> Any:
        return _extremes(self.dtype)[1]


class Sum(_Folding):
    def __init__(
        self, dtype: np.dtype, result_dtype: np.dtype, missing: Any, factors: Sequence[int]
    ) -> None:
        super().__init__(dtype, result_dtype, missing, factors)
        self.depends_on_order = result_dtype.kind in "fc"

    def fold(self, values: np.ndarray) -> Partial:
        """64-bit integers are summed as high and low halves, so that nothing wraps."""
        factors = self.factors
        if self.result_dtype.kind in "fc":
            wide = np.dtype(np.complex128 if self.dtype.kind == "c" else np.float64)
            return [_fold(np.add, values, factors, wide)]
        bits = 8 * self.dtype.itemsize + (self.block - 1).bit_length()
        if bits < 64:
            return [_fold(np.add, values, factors, np.dtype(np.int32 if bits < 32 else np.int64))]
        values = values.astype(np.uint64 if self.dtype.kind == "u" else np.int64, copy=False)
        halves = values >> 32, values & 0xFFFFFFFF
        return [_fold(np.add, half, factors, np.dtype(np.int64)) for half in halves]

    def conclude(self, counts: np.ndarray, *state: np.ndarray) -> np.ndarray:
        if len(state) == 1:
            return state[0]
        high, low = state[0] + (state[1] >> 32), state[1] & 0xFFFFFFFF
        limits = np.iinfo(self.result_dtype)
        if high.min() < limits.min >> 32 or high.max() > limits.max >> 32:
            raise InexactValueError(f"a sum does not fit {self.result_dtype}")
        return high << 32 | low


class Mean(Sum):
    def whole(self, values: np.ndarray) -> np.ndarray:
        # The kernel adds floats from first to last, as `_fold` does only for small factors.
        is_same = not self.depends_on_order or max(self.factors) <= MOST_FOLDED_IN_ORDER
        is_same &= self.dtype == self.result_dtype and self.dtype.char in "BbHhIifd"
        if is_same and cf.is_missing(values, self._missing) is None:
            means = np.empty(_shape_of_blocks(values.shape, self.factors), self.dtype)
            if native.bin_means(np.require(values, self.dtype, ["C", "A"]), self.factors, means):
                return means
        return super().whole(values)

    def conclude(self, counts: np.ndarray, *state: np.ndarray) -> np.ndarray:
        mean: np.ndarray
        if state[0].dtype.kind in "fc":
            mean = state[0] / counts
        elif len(state) == counts.size == 1 and (count := counts.item()).bit_count() == 1:
            mean = _halved(state[0], count.bit_length() - 1)
        elif state[0].dtype == np.int32 and self.block < 1 << 20:
            mean = np.rint(state[0] / counts)  # float64 has bits to spare for telling ties apart
        else:
            mean, remainder = np.divmod(state[0], counts)
            if len(state) == 2:
                low = (remainder.astype(np.uint64) << 32) + state[1].astype(np.uint64)
                low, remainder = np.divmod(low, counts.astype(np.uint64))
                mean, remainder = (mean << 32) + low.astype(np.int64), remainder.astype(np.int64)
            mean += 2 * remainder + (mean & 1) > counts  # half goes to even
        return mean


class Median(Reducer):
    merges = False

    def start(self, values: np.ndarray) -> Partial:
        shape = _shape_of_blocks(values.shape, self.factors)
        result, counts = np.empty(shape, self.dtype), np.empty(shape, np.int64)
        for parts in itertools.product(*map(_even_stretches, values.shape, self.factors)):
            source, place, extents = zip(*parts, strict=True)
            rows = _as_rows(values[source], extents)
            valid = np.full(len(rows), rows.shape[1], np.int64)
            if (absent := cf.is_missing(rows, self._missing)) is not None:
                np.copyto(rows, _extremes(self.dtype)[1], where=absent)  # sorts past the count
                valid -= absent.sum(axis=1)
            rows.sort(axis=1)
            counts[place] = valid.reshape(counts[place].shape)
            result[place] = self.pick(rows, valid).reshape(result[place].shape)
        return [counts, result]

    def pick(self, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The lower middle, never an average."""
        return rows[np.arange(len(rows)), np.maximum(counts - 1, 0) // 2]


class Mode(Median):
    def pick(self, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """A tie goes to the smallest value."""
        working = np.dtype({"?": "B", "e": "f"}.get(rows.dtype.char, rows.dtype.char))
        modes = np.empty(len(rows), working)
        native.find_modes(rows.astype(working, copy=False), counts, modes)
        return modes


def _shape_of_blocks(shape: Sequence[int], factors: Sequence[int]) -> list[int]:
    return [-(-size // factor) for size, factor in zip(shape, factors, strict=True)]


def _fold(
    ufunc: np.ufunc, values: np.ndarray, factors: Sequence[int], dtype: np.dtype
) -> np.ndarray:
    for axis, factor in enumerate(factors):
        size = values.shape[axis]
        if min(factor, size) == 1:
            continue
        if factor <= MOST_FOLDED_IN_ORDER:  # also several times faster than reduceat
            before = (slice(None),) * axis
            first, *others = (values[*before, phase::factor] for phase in range(factor))
            if others[0].shape == first.shape:
                total = ufunc(first, others.pop(0), dtype=dtype, casting="unsafe")
            else:
                total = first.astype(dtype)
            for part in others:
                reached = total[*before, : part.shape[axis]]
                ufunc(reached, part, out=reached, dtype=dtype, casting="unsafe")
            values = total
        elif factor >= size:
            values = ufunc.reduce(values, axis, dtype, keepdims=True)
        else:
            values = ufunc.reduceat(values, np.arange(0, size, factor), axis, dtype)
    return values.astype(dtype, copy=False)


def _halved(sums: np.ndarray, times: int) -> np.ndarray:
    """`sums / 2**times`, half to even, in a fraction of the time that dividing takes."""
    if not times:
        return sums
    mean = sums >> times
    mean &= 1
    mean += (1 << times - 1) - 1
    mean += sums
    mean >>= times
    return mean


def _block_sizes(shape: Sequence[int], factors: Sequence[int]) -> np.ndarray:
    """The number of values in each block, in a form that broadcasts."""
    per_axis = [
        np.minimum(factor, size - np.arange(0, size if size % factor else 1, factor))
        for size, factor in zip(shape, factors, strict=True)
    ]
    return functools.reduce(np.multiply, np.ix_(*per_axis))


def _even_stretches(size: int, factor: int) -> list[tuple[slice, slice, int]]:
    """The whole blocks of an axis, then its short one: (values, results, block extent)."""
    whole, rest = divmod(size, factor)
    stretches = [(slice(0, whole * factor), slice(0, whole), factor)] if whole else []
    if rest:
        stretches.append((slice(whole * factor, size), slice(whole, whole + 1), rest))
    return stretches


def _as_rows(values: np.ndarray, extents: Sequence[int]) -> np.ndarray:
    """A copy, with one row for each block."""
    split = [
        (length, is_within)
        for size, extent in zip(values.shape, extents, strict=True)
        for length, is_within in ((size // extent, False), (extent, True))
    ]
    order = sorted(range(len(split)), key=lambda axis: split[axis][1])
    blocks = values.reshape([length for length, _ in split]).transpose(order)
    return blocks.copy().reshape(-1, math.prod(extents))


def _extremes(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)
    if dtype.kind == "b":
        return np.False_, np.True_
    return dtype.type(-np.inf), dtype.type(np.inf)
