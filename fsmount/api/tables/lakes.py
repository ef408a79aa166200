"""Appending a program's rows to a Delta or Iceberg table."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa

from fsmount.api.addresses import Address
from fsmount.api.errors import public_errors
from fsmount.paths.tables import TablePath
from fsmount.store.drivers.lakes.table import LakeTable
from fsmount.store.tables.table import whole
from fsmount.store.writing.tables import fitting
from fsmount.store.writing.tables.lakes.commits import spool_rows, writer_for


def lake_at(address: Address) -> LakeTable | None:
    """Open for writing."""
    found = address.run(replace(address, given=(*address.given, ("writable", True))).resolve)
    table = found.table if isinstance(found, TablePath) else None
    return table if isinstance(table, LakeTable) else None


def append_to_lake(address: Address, table: LakeTable, pieces: Iterable[pa.Table]) -> None:
    """As one commit. The rows are gathered outside any request, as they may be slow to come."""
    address.run(lambda: writer_for(table.catalog, table.path))  # refuses before the work, not after
    rows = spool_rows(table, _fitted(pieces, table, str(address)))
    if rows.num_record_batches:
        address.run(lambda: writer_for(table.catalog, table.path).append(rows))


def _fitted(pieces: Iterable[pa.Table], table: LakeTable, name: str) -> Iterator[pa.Table]:
    first_row = 0
    for piece in pieces:
        with public_errors(name):
            fitting.check_names(piece.column_names, table.names)
            columns = [fitting.from_typed(whole(piece[f.name]), f, first_row) for f in table.schema]
            for values, field in zip(columns, table.schema, strict=True):
                fitting.check_values(values, field, None, first_row)
        yield pa.Table.from_arrays(columns, schema=table.schema)
        first_row += len(piece)
