"""Reading a file of new rows, in batches that have a table's own columns and types."""

import csv
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fsmount.store.conventions.pandas import UNNAMED_INDEX
from fsmount.store.drivers.parquet.meaning import meant_rows
from fsmount.store.errors import CorruptDataError
from fsmount.store.tables.table import Table, whole
from fsmount.store.tables.values import fits_nanoseconds
from fsmount.store.writing.tables import fitting
from fsmount.store.writing.tables.incoming_csv import read_csv
from fsmount.store.writing.tables.incoming_jsonl import read_jsonl
from fsmount.store.writing.tables.incoming_xlsx import read_xlsx

_READERS_OF_TEXT: dict[str, Callable[[Path, Table], Iterator[pa.Table]]] = {
    "csv": read_csv,
    "tsv": functools.partial(read_csv, usual_delimiter="\t"),
    "jsonl": read_jsonl,
    "xlsx": read_xlsx,
}
SUFFIXES = ("parquet", "arrow", *_READERS_OF_TEXT)
OF_LINES = ("csv", "tsv", "jsonl")
"""Such a file has no mark at its end, and is still whole when lines are added."""


def read_rows(path: Path, suffix: str, table: Table) -> Iterator[pa.Table]:
    """Raises `MisfitError`, or `CorruptDataError` if the file is not whole."""
    read = _READERS_OF_TEXT.get(suffix)
    convert = fitting.from_text if read else fitting.from_typed
    try:
        if not path.stat().st_size:
            raise fitting.MisfitError(fitting.EMPTY)
        batches = read(path, table) if read else _open_typed(path, suffix, table)
        first_row = 0
        for rows in filter(len, batches):
            columns = [convert(_column(rows, f.name), f, first_row) for f in table.schema]
            for values, field in zip(columns, table.schema, strict=True):
                fitting.check_values(values, field, table.declared.get(field.name), first_row)
            yield pa.Table.from_arrays(columns, schema=table.schema)
            first_row += len(rows)
    except UnicodeError:
        raise CorruptDataError("it is not UTF-8 text; save it as UTF-8") from None
    except (pa.ArrowException, OSError, csv.Error) as error:
        cause = " ".join(str(error).split())[:300]
        raise CorruptDataError(f"it cannot be read as a .{suffix} file: {cause}") from None


def _column(rows: pa.Table, name: str) -> pa.Array:
    return whole(rows[name]) if name in rows.column_names else pa.nulls(len(rows), pa.string())


def _open_typed(path: Path, suffix: str, table: Table) -> Iterator[pa.Table]:
    names, batches = _open_parquet(path) if suffix == "parquet" else _open_arrow(path)
    fitting.check_names([n for n in names if n in table.names or n != UNNAMED_INDEX], table.names)
    drops_index = UNNAMED_INDEX in names and UNNAMED_INDEX not in table.names
    for rows in batches:
        if drops_index and not pa.types.is_integer(rows[UNNAMED_INDEX].type):
            raise fitting.MisfitError(
                "the table has no column for its index; name it, or write it with index=False"
            )
        yield rows


def _open_parquet(path: Path) -> tuple[list[str], Iterator[pa.Table]]:
    coarse, fine = (
        pq.ParquetFile(path, coerce_int96_timestamp_unit=unit, page_checksum_verification=True)
        for unit in ("us", "ns")
    )
    pairs = zip(coarse.schema_arrow, fine.schema_arrow, strict=True)
    int96_names = [a.name for a, b in pairs if a != b and pa.types.is_timestamp(a.type)]

    def read(number: int) -> pa.Table:
        rows = coarse.read_row_group(number)
        for name in int96_names:
            if fits_nanoseconds(whole(rows[name])):
                exact = fine.read_row_group(number, [name])[name]
                rows = rows.set_column(rows.schema.get_field_index(name), name, exact)
        return rows

    batches = map(read, range(coarse.num_row_groups))
    return meant_rows(coarse.schema_arrow, batches, coarse.metadata.num_rows, coarse.metadata)


def _open_arrow(path: Path) -> tuple[list[str], Iterator[pa.Table]]:
    file = pa.ipc.open_file(pa.OSFile(str(path)))
    numbers = range(file.num_record_batches)
    count = sum(file.get_batch(n).num_rows for n in numbers)
    return meant_rows(file.schema, (pa.table(file.get_batch(n)) for n in numbers), count, None)
