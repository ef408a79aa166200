"""Windows of consecutive rows that are close in time."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import pyarrow as pa
from pyarrow import types

from fsmount.store.errors import ViewError
from fsmount.store.tables.logical.periods import Period
from fsmount.store.tables.table import Bounds, Table, whole
from fsmount.store.tables.values import NANOSECONDS, bare, is_number, ticks_of
from fsmount.store.tables.views.subsets import View

MOST_ROWS = 1024


class Ngrams(View):
    """A window never holds a null time or a step back. `gap` is in seconds for times."""

    def __init__(
        self, base: Table, length: int, time: str, gap: Fraction | None, *, disjoint: bool = False
    ) -> None:
        kind = base.field(time).type
        kind = kind.storage_type if isinstance(kind, Period) else kind  # its gap is in periods
        if not 1 <= length <= MOST_ROWS:
            raise ViewError(f"a window has 1 to {MOST_ROWS} rows")
        if not (is_number(kind) or types.is_temporal(kind)):
            raise ViewError(f"column {time!r} is {kind}, not numbers or times")
        if gap is not None and gap < 0:
            raise ViewError("a gap cannot be negative")
        schema = pa.schema((field.name, pa.list_(field.type, length)) for field in base.schema)
        super().__init__(base, length, time, gap, disjoint, schema=schema)
        self._length, self._time, self._disjoint = length, time, disjoint
        self.is_counted = False
        self._gap = None if gap is None else _in_own_units(gap, kind)
        # Overlapping windows repeat each row, so a block of the base gives several of ours.
        self._pieces = 1 if disjoint else -(-length // 2)

    @property
    def block_count(self) -> int:
        return self.base.block_count * self._pieces

    def rows_in(self, block: int) -> int:
        return len(self._first_rows(block))

    def read(self, block: int, names: Sequence[str]) -> pa.Table:
        firsts = self._first_rows(block)
        rows = self.base.slice(int(firsts[0]), int(firsts[-1]) + self._length, names)
        rows = rows.take((firsts[:, None] - firsts[0] + np.arange(self._length)).ravel())
        windows = [pa.FixedSizeListArray.from_arrays(whole(c), self._length) for c in rows.columns]
        return pa.table(windows, schema=pa.schema(map(self.schema.field, names)))

    def stored_rows(self, block: int) -> np.ndarray:
        return self.base.stored_rows_at(self._first_rows(block))

    def group_of(self, block: int) -> int:
        return self.base.group_of(block // self._pieces)

    def bounds(self, block: int, name: str) -> Bounds:
        return Bounds()

    def estimate_bytes(self, names: Sequence[str]) -> int:
        return self.base.estimate_bytes(names) * (1 if self._disjoint else self._length)

    def _first_rows(self, block: int) -> np.ndarray:
        """The rows of the base at which this block's windows start."""
        if self._disjoint:
            return self._spread(block, int(self.remember("free rows", self._free_rows)[block]))
        source, piece = divmod(block, self._pieces)
        firsts = self._candidates(source)
        share = -(-len(firsts) // self._pieces)
        return firsts[piece * share : (piece + 1) * share]

    def _free_rows(self) -> np.ndarray:
        """For each block, the first row that no earlier block's window has taken."""
        free = [0]
        for block in range(self.base.block_count):
            firsts = self._spread(block, free[-1])
            free.append(int(firsts[-1]) + self._length if len(firsts) else free[-1])
        return np.array(free)

    def _spread(self, block: int, free: int) -> np.ndarray:
        def choose() -> np.ndarray:
            chosen, next_free = [], free
            for first in self._candidates(block).tolist():
                if first >= next_free:
                    chosen.append(first)
                    next_free = first + self._length
            return np.array(chosen, np.int64)

        return self.engine.cache.get((self.key, "disjoint", block), choose)

    def _candidates(self, block: int) -> np.ndarray:
        def find() -> np.ndarray:
            starts, length = self.base.starts(), self._length
            start, stop = int(starts[block]), int(min(starts[block + 1] + length - 1, starts[-1]))
            if stop - start < length:
                return np.empty(0, np.int64)
            times = bare(whole(self.base.slice(start, stop, [self._time]).column(0)))
            is_valid = times.is_valid().to_numpy(False)
            is_joined = self._are_close(times) & is_valid[1:] & is_valid[:-1]
            breaks = np.cumsum(np.append(0, ~is_joined))
            count = len(times) - length + 1
            is_unbroken = breaks[length - 1 :] == breaks[:count]
            return start + np.flatnonzero(is_unbroken & is_valid[:count])

        return self.engine.cache.get((self.key, "candidates", block), find)

    def _are_close(self, times: pa.Array) -> np.ndarray:
        """For each step from one row to the next."""
        ticks = ticks_of(times) if types.is_temporal(times.type) else times
        values = ticks.fill_null(0).to_numpy(False)
        later, earlier = values[1:], values[:-1]
        if self._gap is None:
            return later >= earlier
        if values.dtype.kind in "iu":  # a step forwards is exact in unsigned arithmetic
            steps = later.astype(np.uint64) - earlier.astype(np.uint64)
            return (later >= earlier) & (steps <= min(math.floor(self._gap), 2**64 - 1))
        gap = float(self._gap) if values.dtype.kind == "f" else self._gap
        return (later >= earlier) & (later - earlier <= gap)


def _in_own_units(gap: Fraction, kind: pa.DataType) -> Fraction:
    """Dates count in days, and other times in seconds."""
    if types.is_date64(kind):
        return gap * 86_400_000
    if types.is_temporal(kind) and not types.is_date(kind):
        return gap * 10**9 / NANOSECONDS[kind.unit]
    return gap
