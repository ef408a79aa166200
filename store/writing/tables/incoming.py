"""Reading a file of new rows, in batches that have a table's own columns and types."""

import csv
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fsmount.store.conventions.huggingface import Features, read_features
from fsmount.store.conventions.pandas import UNNAMED_INDEX
from fsmount.store.drivers.parquet.meaning import meant_rows
from fsmount.store.errors import CorruptDataError
from fsmount.store.tables.table import Table, whole
from fsmount.store.tables.text import as_text
from fsmount.store.tables.values import fits_nanoseconds, is_text
from fsmount.store.writing.tables import fitting, untyped
from fsmount.store.writing.tables.incoming_csv import read_csv
from fsmount.store.writing.tables.incoming_jsonl import read_jsonl
from fsmount.store.writing.tables.incoming_xlsx import read_xlsx
from fsmount.store.writing.tables.labels import labels_of
from fsmount.store.writing.tables.target import Target

_READERS_OF_TEXT: dict[str, Callable[[Path, Target], Iterator[pa.Table]]] = {
    "csv": read_csv,
    "tsv": functools.partial(read_csv, usual_delimiter="\t"),
    "jsonl": read_jsonl,
    "xlsx": read_xlsx,
}
SUFFIXES = ("parquet", "arrow", *_READERS_OF_TEXT)
OF_LINES = ("csv", "tsv", "jsonl")
"""Such a file has no mark at its end, and is still whole when lines are added."""


def read_rows(path: Path, suffix: str, table: Table) -> Iterator[pa.Table]:
    """Raises `MisfitError`, or `CorruptDataError` if the file is not whole.

    A column keeps its type, unless it had none, or is text that only passed for a number.
    """
    try:
        if not path.stat().st_size:
            raise fitting.MisfitError(fitting.EMPTY)
        read = _READERS_OF_TEXT.get(suffix)
        yield from _spelt_rows(path, read, table) if read else _typed_rows(path, suffix, table)
    except UnicodeError:
        raise CorruptDataError("it is not UTF-8 text; save it as UTF-8") from None
    except (pa.ArrowException, OSError, csv.Error) as error:
        cause = " ".join(str(error).split())[:300]
        raise CorruptDataError(f"it cannot be read as a .{suffix} file: {cause}") from None


def _spelt_rows(
    path: Path, read: Callable[[Path, Target], Iterator[pa.Table]], table: Table
) -> Iterator[pa.Table]:
    labels = labels_of(table)
    fields = {name: column.field_of_names for name, column in labels.items()}

    def convert(texts: pa.Array, field: pa.Field, first_row: int) -> pa.Array:
        values = fitting.from_text(texts, field, first_row)
        return labels[field.name].numbered(values) if field.name in labels else values

    def rows_with(others: dict[str, pa.Field]) -> Iterator[pa.Table]:
        target = Target(table, fields | others)
        return _fitted(read(path, target), table, target, convert)

    names = untyped.untyped_names(table)
    tried = {name: untyped.holding(table.field(name), pa.string()) for name in names}
    return rows_with(tried and untyped.first_types(table, rows_with(tried), are_spelt=True))


def _typed_rows(path: Path, suffix: str, table: Table) -> Iterator[pa.Table]:
    labels, target = labels_of(table), Target(table, {})
    features, batches = _open_typed(path, suffix, target)
    if untyped.untyped_names(table):
        target = Target(table, untyped.first_types(table, batches, are_spelt=False))
        features, batches = _open_typed(path, suffix, target)

    def convert(values: pa.Array, field: pa.Field, first_row: int) -> pa.Array:
        if column := labels.get(field.name):
            return column.from_typed(values, features.get(field.name), first_row)
        if field.name in target.guessed and is_text(values.type):
            target.check_spellings(field.name, values)
            return fitting.from_text(values, field, first_row)
        if field.name in target.guessed and target.guessed[field.name].holds_text:
            values = as_text(values)
        return fitting.from_typed(values, field, first_row)

    return _fitted(batches, table, target, convert)


def _fitted(
    batches: Iterator[pa.Table],
    table: Table,
    target: Target,
    convert: Callable[[pa.Array, pa.Field, int], pa.Array],
) -> Iterator[pa.Table]:
    first_row = 0
    for rows in filter(len, batches):
        fields, columns = [], []
        for field in target.schema:
            is_given = field.name in rows.column_names
            given = whole(rows[field.name]) if is_given else pa.nulls(len(rows), pa.string())
            values = convert(given, field, first_row)
            fitting.check_values(values, field, table.declared.get(field.name), first_row)
            if is_given:
                target.check_partition(field.name, values)
            if field.name not in target.optional:
                fields.append(field.with_type(values.type))
                columns.append(values)
        yield pa.Table.from_arrays(columns, schema=pa.schema(fields, table.schema.metadata))
        first_row += len(rows)


def _open_typed(path: Path, suffix: str, target: Target) -> tuple[Features, Iterator[pa.Table]]:
    written, names, batches = _open_parquet(path) if suffix == "parquet" else _open_arrow(path)
    target.check_names([n for n in names if n in target.names or n != UNNAMED_INDEX])
    drops_index = UNNAMED_INDEX in names and UNNAMED_INDEX not in target.names

    def checked(rows: pa.Table) -> pa.Table:
        if drops_index and not pa.types.is_integer(rows[UNNAMED_INDEX].type):
            raise fitting.MisfitError(
                "the table has no column for its index; name it, or write it with index=False"
            )
        return rows

    return read_features(written.metadata), map(checked, batches)


def _open_parquet(path: Path) -> tuple[pa.Schema, list[str], Iterator[pa.Table]]:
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
    written = coarse.schema_arrow
    return written, *meant_rows(written, batches, coarse.metadata.num_rows, coarse.metadata)


def _open_arrow(path: Path) -> tuple[pa.Schema, list[str], Iterator[pa.Table]]:
    file = pa.ipc.open_file(pa.OSFile(str(path)))
    numbers = range(file.num_record_batches)
    count = sum(file.get_batch(n).num_rows for n in numbers)
    batches = (pa.table(file.get_batch(n)) for n in numbers)
    return file.schema, *meant_rows(file.schema, batches, count, None)
