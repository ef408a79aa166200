"""Columns that have had no value yet, to which Arrow gives the type `null`."""

import posixpath
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.conventions import huggingface
from fsmount.store.drivers.parquet.table import StoredTable
from fsmount.store.location import join
from fsmount.store.tables.nested import with_members
from fsmount.store.tables.table import Table, whole
from fsmount.store.tables.values import is_list
from fsmount.store.writing.tables.fitting import MisfitError

_MAY_BE_NO_TEXT = r"(?i)^\s*([-+]?(0|[1-9]\d*)?(\.\d*)?(e[-+]?\d+)?|true|false|nan)\s*$"


def untyped_names(table: Table) -> list[str]:
    """Lists that have all been empty are such too. A lake's types are its library's to change."""
    fields = table.schema if isinstance(table, StoredTable) else ()
    return [field.name for field in fields if types.is_null(_innermost(field.type))]


def holding(field: pa.Field, kind: pa.DataType) -> pa.Field:
    """With `kind` in place of `null`."""
    if is_list(field.type):
        inner = kind.value_type if is_list(kind) else kind
        return field.with_type(with_members(field.type, lambda item: holding(item, inner)))
    return field.with_type(kind.value_type if types.is_dictionary(kind) else kind)


def first_types(
    table: Table, batches: Iterable[pa.Table], *, are_spelt: bool
) -> dict[str, pa.Field]:
    """Of those columns to which `batches` bring values."""
    found, with_words, names = {}, set(), untyped_names(table)
    for rows in batches:
        for name in set(names).intersection(rows.column_names):
            values = whole(rows[name])
            while is_list(values.type):
                values = values.flatten()
            if values.null_count < len(values):
                found[name] = holding(table.field(name), rows[name].type)
                if not are_spelt or pc.match_substring_regex(values, _MAY_BE_NO_TEXT).false_count:
                    with_words.add(name)
    if doubtful := sorted(found.keys() - with_words):
        raise MisfitError(
            f"column {doubtful[0]!r} has no type yet, and these values may be text or not; "
            "append them as Parquet, which says what they are"
        )
    return found


def leading_key(table: StoredTable, name: str, column: str) -> str:
    """For a part that sorts first, as pyarrow and DuckDB take all types from that one."""
    folder, first = posixpath.split(min(table.relative(part.object_key) for part in table.parts))
    leading = f"0{'-' * (first.count('-') + 1)}{name}"
    has_features = column in huggingface.read_features(table.schema.metadata)
    if leading > first or has_features or table.common or table.contents.split:
        raise MisfitError(
            f"column {column!r} has no type, and the table's readers would fail on a part that "
            "gave it one; write the table again with a type for that column"
        )
    return join(folder, leading)


def _innermost(kind: pa.DataType) -> pa.DataType:
    return _innermost(kind.value_type) if is_list(kind) else kind
