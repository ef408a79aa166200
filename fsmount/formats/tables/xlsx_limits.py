"""Whether a table fits a worksheet. Rows are read only where the footers cannot tell."""

import functools
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fsmount.formats.layout import NotOfferedError
from fsmount.names import escape
from fsmount.store.runtime.jobs import current_job
from fsmount.store.tables.table import BLOCK_BYTES, Table
from fsmount.store.tables.text import as_text, packed
from fsmount.store.tables.values import bare_type, is_bytes, is_text
from fsmount.store.tables.views.subsets import Rows

MOST_ROWS = (1 << 20) - 1
"""Beneath the row of names."""
MOST_COLUMNS = 1 << 14
MOST_CHARACTERS = (1 << 15) - 1
_LONGEST_VIEW = 255
_SCANNING_BYTES = 4 * BLOCK_BYTES
_FIRST_OF_FOUR_BYTES = 0xF0


def check(table: Table, may_read: bool) -> bool:
    if len(table.names) > MOST_COLUMNS:
        reason = f"a sheet has at most {MOST_COLUMNS:,} columns, and this has {len(table.names):,}"
        raise NotOfferedError(reason, _keeping(table.names))
    if table.stored.row_count > MOST_ROWS:
        if not (may_read or table.is_counted):
            return False
        if table.starts(MOST_ROWS + 1)[-1] > MOST_ROWS:
            raise _too_many_rows(table, may_read)
    if _in_doubt(table) and not may_read:
        return False
    if long := table.remember("too long for cells", functools.partial(_long_columns, table)):
        others = [name for name in table.names if name not in long]
        dropping = "drop_" + "+".join(map(escape, long))
        raise NotOfferedError(
            f"a cell has at most {MOST_CHARACTERS:,} characters, "
            f"and column {long[0][:80]!r} has a longer one",
            dropping if others and len(dropping) <= _LONGEST_VIEW else _keeping(others),
        )
    return True


def _too_many_rows(table: Table, may_read: bool) -> NotOfferedError:
    view: str | None = f"rows_0-{MOST_ROWS}"
    try:
        check(Rows(table, range(MOST_ROWS)), may_read)
    except NotOfferedError as further:
        view = further.view and f"{view}/{further.view}"
    return NotOfferedError(f"a sheet has at most {MOST_ROWS:,} rows beneath its names", view)


def _keeping(names: list[str]) -> str | None:
    """The view of as many of these columns as one name can list."""
    lists = itertools.accumulate(map(escape, names), lambda before, name: f"{before}+{name}")
    views = (f"cols_{listed}" for listed in lists)
    return max(itertools.takewhile(lambda view: len(view) <= _LONGEST_VIEW, views), default=None)


def _in_doubt(table: Table) -> list[str]:
    def may_be_long(field: pa.Field) -> bool:
        kind, stored = field.type, table.stored
        if is_text(kind) or is_bytes(kind):  # no value is larger than all of them together
            most = MOST_CHARACTERS if is_text(kind) else MOST_CHARACTERS // 4 * 3
            return stored.estimate_bytes([field.name]) > most
        bare = bare_type(kind)
        is_varied = is_text(bare) or is_bytes(bare) or pa.types.is_nested(bare)
        return is_varied and not isinstance(kind, pa.UuidType)

    return [field.name for field in table.schema if may_be_long(field)]


def _long_columns(table: Table) -> list[str]:
    found = set(itertools.compress(table.names, _are_long(pa.array(table.names))))
    doubted = _in_doubt(table)

    def scan(block: int) -> None:
        for name in doubted:
            if name not in found and table.rows_in(block):
                with table.engine.reserve_rendering(_SCANNING_BYTES):
                    if _are_long(table.column(block, name)).any():
                        found.add(name)
        current_job().note_progress()

    if doubted:
        current_job().before_waiting()
        table.for_blocks(scan, range(table.block_count))
    return [name for name in table.names if name in found]


def _are_long(values: pa.Array) -> np.ndarray:
    """Excel counts in UTF-16, where a character of four bytes in UTF-8 counts twice."""
    texts = as_text(values)
    lengths = pc.utf8_length(texts).fill_null(0).to_numpy()
    are_long = lengths > MOST_CHARACTERS
    edges, data = packed(texts)
    for row in np.flatnonzero(~are_long & (2 * lengths > MOST_CHARACTERS)):
        pairs = np.count_nonzero(data[edges[row] : edges[row + 1]] >= _FIRST_OF_FOUR_BYTES)
        are_long[row] = lengths[row] + pairs > MOST_CHARACTERS
    return are_long
