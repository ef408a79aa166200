"""Views that keep some columns or rows of a table, in their order."""

import abc
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fsmount.store.arrays.selection import share
from fsmount.store.errors import ViewError
from fsmount.store.location import derive_key
from fsmount.store.tables.table import Bounds, Table, whole
from fsmount.store.tables.views.conditions import Condition


class View(Table):
    """By default, each block is the same block of `base`."""

    def __init__(self, base: Table, *identity: object, schema: pa.Schema | None = None) -> None:
        key = derive_key(base.key, type(self).__name__, identity)
        super().__init__(base.schema if schema is None else schema, base.origin, key, base.declared)
        self.base, self.is_counted = base, base.is_counted

    @property
    def block_count(self) -> int:
        return self.base.block_count

    def rows_in(self, block: int) -> int:
        return self.base.rows_in(block)

    def read(self, block: int, names: Sequence[str]) -> pa.Table:
        return self.base.read(block, names)

    def stored_rows(self, block: int) -> np.ndarray:
        return self.base.stored_rows(block)

    def group_of(self, block: int) -> int:
        return self.base.group_of(block)

    def bounds(self, block: int, name: str) -> Bounds:
        return self.base.bounds(block, name)

    def estimate_bytes(self, names: Sequence[str]) -> int:
        return self.base.estimate_bytes(names)

    def estimate_decoded_bytes(self, names: Sequence[str]) -> int:
        return self.base.estimate_decoded_bytes(names)

    @property
    def stored(self) -> Table:
        return self.base.stored


class Columns(View):
    def __init__(self, base: Table, names: Sequence[str]) -> None:
        if not names:
            raise ViewError("no column would be left")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ViewError(f"column {repeated[0]!r} is named twice")
        super().__init__(base, *names, schema=pa.schema([base.field(name) for name in names]))


class Filtered(View):
    def __init__(self, base: Table, condition: Condition) -> None:
        super().__init__(base, condition.identity)
        self.condition, self.is_counted = condition, False

    def rows_in(self, block: int) -> int:
        if self._is_ruled_out(block) or not self.base.rows_in(block):
            return 0
        return self._matches(block).true_count

    def read(self, block: int, names: Sequence[str]) -> pa.Table:
        rows, matches = self.base.read(block, names), self._matches(block)
        return rows if matches.true_count == len(matches) else rows.filter(matches)

    def stored_rows(self, block: int) -> np.ndarray:
        return self.base.stored_rows(block)[self._matches(block).to_numpy(False)]

    def bounds(self, block: int, name: str) -> Bounds:
        bounds = self.base.bounds(block, name)
        if name == self.condition.name and not self.condition.keeps_nulls:
            return replace(bounds, may_have_nulls=False)
        return bounds

    def _is_ruled_out(self, block: int) -> bool:
        return not self.condition.could_match(self.base.bounds(block, self.condition.name))

    def _matches(self, block: int) -> pa.BooleanArray:
        def test() -> pa.BooleanArray:
            values = whole(self.base.read(block, [self.condition.name]).column(0))
            return self.condition.matches(values)

        return self.engine.cache.get((self.key, "matches", block), test)


class _Run(View):
    """Evenly spaced rows of `base`."""

    @property
    @abc.abstractmethod
    def _rows(self) -> range: ...

    @property
    def _base_starts(self) -> np.ndarray:
        return self.base.starts(self._rows.stop)

    @property
    def _blocks(self) -> range:
        if not (rows := self._rows):
            return range(0)
        first, last = np.searchsorted(self._base_starts, [rows[0], rows[-1]], "right") - 1
        return range(first, last + 1)

    @property
    def block_count(self) -> int:
        return len(self._blocks)

    def rows_in(self, block: int) -> int:
        return len(self._within(block))

    def read(self, block: int, names: Sequence[str]) -> pa.Table:
        rows, wanted = self.base.read(self._blocks[block], names), self._within(block)
        if wanted.step == 1:
            return rows.slice(wanted.start, len(wanted))
        return rows.take(np.arange(wanted.start, wanted.stop, wanted.step))

    def stored_rows(self, block: int) -> np.ndarray:
        wanted = self._within(block)
        return self.base.stored_rows(self._blocks[block])[wanted.start : wanted.stop : wanted.step]

    def group_of(self, block: int) -> int:
        return self.base.group_of(self._blocks[block])

    def bounds(self, block: int, name: str) -> Bounds:
        return self.base.bounds(self._blocks[block], name)

    def estimate_decoded_bytes(self, names: Sequence[str]) -> int:
        everything, base = self.base.estimate_decoded_bytes(names), self.base
        if not (base.is_counted or self.is_counted):  # all rows must be counted first
            return everything
        if not (blocks := self._blocks):
            return 0
        first = blocks.start if base.is_counted else 0
        while first and base.group_of(first - 1) == base.group_of(blocks.start):
            first -= 1
        return everything * (blocks.stop - first) // base.block_count

    def _within(self, block: int) -> range:
        number, rows = self._blocks[block], self._rows
        start, stop = map(int, self._base_starts[number : number + 2])
        first = rows.start - start if rows.start >= start else (rows.start - start) % rows.step
        return range(first, min(stop, rows.stop) - start, rows.step)


class Rows(_Run):
    def __init__(self, base: Table, rows: range) -> None:
        """`rows` must ascend, and lie within `base`."""
        super().__init__(base, rows)
        self._range, self.is_counted = rows, True

    @property
    def _rows(self) -> range:
        return self._range

    def estimate_bytes(self, names: Sequence[str]) -> int:
        return self.base.estimate_bytes(names) * self.block_count // max(self.base.block_count, 1)


class Shard(_Run):
    def __init__(self, base: Table, index: int, count: int, *, even: bool = False) -> None:
        if not 0 <= index < count:
            raise ViewError(f"there is no shard {index} of {count}: they count from 0")
        super().__init__(base, index, count, even)
        self._index, self._count, self._even = index, count, even

    @property
    def _rows(self) -> range:
        total = self.base.row_count
        return share(total - total % self._count * self._even, self._index, self._count)

    def estimate_bytes(self, names: Sequence[str]) -> int:
        return self.base.estimate_bytes(names) // self._count


class Picked(View):
    """Rows that were chosen elsewhere, such as by a Python function."""

    def __init__(self, base: Table, bits: bytes) -> None:
        """One bit for each row of `base`, the lowest first."""
        super().__init__(base, hashlib.sha256(bits).hexdigest())
        self.is_counted = True
        self._kept = pa.Array.from_buffers(pa.bool_(), base.row_count, [None, pa.py_buffer(bits)])

    def rows_in(self, block: int) -> int:
        return self._kept_in(block).true_count

    def read(self, block: int, names: Sequence[str]) -> pa.Table:
        return self.base.read(block, names).filter(self._kept_in(block))

    def stored_rows(self, block: int) -> np.ndarray:
        return self.base.stored_rows(block)[self._kept_in(block).to_numpy(False)]

    def _kept_in(self, block: int) -> pa.BooleanArray:
        start, stop = self.base.starts()[block : block + 2]
        return self._kept.slice(start, stop - start)
