"""Paths to try on a table. No row is read to choose them."""

import contextlib
from collections.abc import Iterator

from fsmount.formats.layout import NotOfferedError
from fsmount.formats.registry import FORMATS
from fsmount.paths.table_views import apply_view
from fsmount.store.drivers.parquet.table import StoredTable
from fsmount.store.errors import ViewError
from fsmount.store.tables.table import Table
from fsmount.tree.arrays.suggestions import is_plain_word
from fsmount.tree.tour.arrays import Example

_FIRST_ROWS = 100


def for_table(table: Table) -> Iterator[Example]:
    # Counting a lake's rows may take its delete files.
    rows = min(table.row_count, _FIRST_ROWS) if isinstance(table, StoredTable) else 0
    first, which = (f"rows_0-{rows}/", "the first rows") if rows else ("", "the rows")
    candidates = [
        (first, "csv", f"{which}, as text"),
        (first, "xlsx", f"{which}, for a spreadsheet"),
        ("", "arrow", "all of it, for pandas, Polars and R"),
    ]
    # Of words alone, as an underscore could also end a shorter column's name.
    if words := [name for name in table.names if is_plain_word(name) and "_" not in name][:2]:
        candidates += [
            (f"cols_{'+'.join(words)}/", "csv", "some columns"),
            (f"where_{words[0]}_notnull/", "parquet", "the rows that pass a test, for DuckDB"),
        ]
    for view, suffix, purpose in candidates:
        with contextlib.suppress(NotOfferedError, ViewError):
            viewed = apply_view(table, view.removesuffix("/")) if view else table
            if FORMATS[suffix].check_table(viewed, False):
                yield f"{view}data.{suffix}", purpose
    yield "columns/", "each column as an array, and each cell as a file"
