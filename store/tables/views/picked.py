"""Rows that were chosen elsewhere, such as by a Python function."""

import hashlib
from collections.abc import Sequence

import pyarrow as pa

from fsmount.store.tables.table import Table
from fsmount.store.tables.views.subsets import View


class Picked(View):
    def __init__(self, base: Table, bits: bytes) -> None:
        """One bit for each row of `base`, the lowest first."""
        super().__init__(base, hashlib.sha256(bits).hexdigest())
        self._kept = pa.Array.from_buffers(pa.bool_(), base.row_count, [None, pa.py_buffer(bits)])

    @property
    def is_counted(self) -> bool:
        return True

    def rows_in(self, block: int) -> int:
        return self._kept_in(block).true_count

    def read(self, block: int, names: Sequence[str]) -> pa.Table:
        return self.base.read(block, names).filter(self._kept_in(block))

    def _kept_in(self, block: int) -> pa.BooleanArray:
        start, stop = self.base.starts()[block : block + 2]
        return self._kept.slice(start, stop - start)
