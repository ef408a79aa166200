"""Rows with images and ndarrays, stored as a folder of Parquet parts."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from fsmount.api.addresses import Address, open_destination
from fsmount.api.errors import ConflictError, Error, UsageError, public_errors
from fsmount.api.tables.lakes import append_to_lake, lake_at
from fsmount.api.tables.schema import ColumnWriter, Schema, column_writers, size_of
from fsmount.api.tables.table import Table, table_at
from fsmount.api.training.feed import THREADS, ahead, whole_number
from fsmount.paths.tables import TablePath
from fsmount.store.drivers.lakes.discovery import LOG_FOLDERS
from fsmount.store.drivers.parquet.discovery import UNFINISHED, unfinished_prefixes
from fsmount.store.drivers.parquet.table import StoredTable
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import Listing
from fsmount.store.kv.walking import require_listing
from fsmount.store.runtime.engine import MIB
from fsmount.store.tables.declared import SCHEMA_KEY, Declared, dump_schema
from fsmount.store.tables.table import MOST_BLOCK_ROWS, PART_BYTES, whole
from fsmount.store.writing.tables.labels import labels_of
from fsmount.store.writing.tables.parts import PartWriter, new_part_stem

_BYTES_PER_TASK = MIB
_MOST_ROWS_PER_TASK = 256

_Columns = Mapping[str, ColumnWriter]


def write_table(
    destination: str | os.PathLike[str],
    rows: Iterable[Mapping[str, Any]],
    schema: Schema,
    *,
    append: bool = False,
    group_rows: int | None = None,
    **options: Any,
) -> Table:
    """Write dicts to a new folder, or with `append` add them to one of the same schema.

    The rows appear together, once all are stored. `group_rows` caps the rows in a row group.
    """
    columns = column_writers(schema)
    most_rows = MOST_BLOCK_ROWS if group_rows is None else whole_number("group_rows", group_rows, 1)
    address = Address.parse(destination, "", options)
    store = address.run(lambda: open_destination(address))
    listing = address.run(lambda: require_listing(store, ""))
    has_log = not listing.folders.isdisjoint(LOG_FOLDERS.values())
    lake = lake_at(_afresh(address)) if append and has_log else None
    table = None if lake else _check_destination(address, listing, columns, append)
    labels = labels_of(table) if table else {}
    declared = dump_schema({name: c.declared for name, c in columns.items()})
    arrow_schema = pa.schema([c.field for c in columns.values()], {SCHEMA_KEY: declared})

    def encode(task: list[list[Any]]) -> pa.Table:
        values = zip(columns.values(), zip(*task, strict=True), strict=True)
        piece = pa.table([column.encode(cells) for column, cells in values], schema=arrow_schema)
        with public_errors(str(address)):
            for name, classes in labels.items():
                classes.numbered(whole(piece[name]))
        return piece

    pieces = ahead(encode, _accepted(rows, columns, address), THREADS)
    if lake:
        append_to_lake(address, lake, pieces)
    else:
        parts = _parts(
            pieces, partial(PartWriter, arrow_schema, most_rows), may_be_none=bool(table)
        )
        _publish(parts, address, store, declared)
    address = _afresh(address)
    return table_at(address, address.path())


def _afresh(address: Address) -> Address:
    """The disk cache may hold a listing from before the write. A table lists only once anyway."""
    return replace(address.reopened(), given=(*address.given, ("ttl", 0.0)))


def _check_destination(
    address: Address, listing: Listing, columns: _Columns, append: bool
) -> StoredTable | None:
    """The table that it holds."""
    names = {name for name in (*listing.files, *listing.folders) if not name.startswith(".")}
    unfinished = (UNFINISHED, *unfinished_prefixes(listing))
    finished = any(not name.startswith(unfinished) for name in names)
    if names and not append:
        what = "is not empty" if finished else "holds a write that is running or was killed"
        raise ConflictError(f"{address} {what}; delete it, or give append=True")
    if not finished:
        return None
    found = address.run(_afresh(address).resolve)
    table = found.table if isinstance(found, TablePath) else None
    if not isinstance(table, StoredTable) or table.common or table.partition_names:
        raise ConflictError(f"{address} holds something other than a table from write_table")
    for name in dict.fromkeys([*table.names, *columns]):
        old, new = table.declared.get(name), columns[name].declared if name in columns else None
        if not old and name in table.names:
            raise ConflictError(f"{address}: column {name!r} was not written by write_table")
        if old != new:
            raise UsageError(f"{address}: column {name!r} is {_spell(old)}, not {_spell(new)}")
    return table


def _spell(declared: Declared | None) -> str:
    if declared is None:
        return "absent"
    form = f" {declared.shape} as {declared.codec}" if declared.codec else ""
    return f"{'nullable ' * declared.nullable}{declared.dtype}{form}"


def _accepted(
    rows: Iterable[Mapping[str, Any]], columns: _Columns, address: Address
) -> Iterator[list[list[Any]]]:
    task, size = [], 0
    for number, row in enumerate(rows):
        try:
            task.append(_accept(row, columns))
        except ValueError as error:
            raise UsageError(f"{address}: row {number}: {error}") from None
        size += sum(map(size_of, task[-1]))
        if size >= _BYTES_PER_TASK or len(task) == _MOST_ROWS_PER_TASK:
            yield task
            task, size = [], 0
    if task:
        yield task


def _accept(row: Mapping[str, Any], columns: _Columns) -> list[Any]:
    if not isinstance(row, Mapping):
        raise ValueError(f"it is {type(row).__name__}, not a dict")
    if unknown := [name for name in row if name not in columns]:
        raise ValueError(f"the schema has no column {unknown[0]!r}")
    accepted = []
    for name, column in columns.items():
        if name not in row and not column.declared.nullable:
            raise ValueError(f"it lacks column {name!r}")
        try:
            accepted.append(column.accept(row.get(name)))
        except ValueError as error:
            raise ValueError(f"column {name!r}: {error}") from None
    return accepted


def _parts(
    pieces: Iterable[pa.Table], new_part: Callable[[], PartWriter], *, may_be_none: bool
) -> Iterator[memoryview]:
    part = None if may_be_none else new_part()
    for piece in pieces:
        part = part or new_part()
        part.add(piece)
        if part.nbytes >= PART_BYTES:
            yield part.finish()
            part = None
    if part:
        yield part.finish()


def _publish(
    parts: Iterable[memoryview], address: Address, store: KeyValueStore, declared: bytes
) -> None:
    """While the marker exists, our readers pass over the parts that share its token.

    Each write is a request of its own, so a slow source of rows does not count as a stall.
    """
    token = new_part_stem().removeprefix("part-")
    written = [marker := UNFINISHED + token]
    names = (f"part-{token}-{number:05}.parquet" for number in itertools.count())
    try:
        address.run(partial(store.write, marker, declared))
        for part, name in zip(parts, names, strict=False):
            written.append(name)
            address.run(partial(store.write, name, part))
    except BaseException:
        with contextlib.suppress(Error):  # then the marker stays, and hides what is left
            for name in reversed(written):
                address.run(partial(store.delete, name))
        raise
    address.run(partial(store.delete, marker))
