"""One schema for all parts of a table, with the columns that Hive's folder names hold."""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.conventions import huggingface
from fsmount.store.drivers.parquet.discovery import BrokenTableError
from fsmount.store.tables.declared import Declared

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """Dictionaries differ between row groups and views cannot be gathered, so both are undone."""
    return pa.schema(map(_plain_field, schema), schema.metadata)


def _plain_field(field: pa.Field) -> pa.Field:
    kind = field.type
    if types.is_dictionary(kind):
        kind = kind.value_type
    elif types.is_string_view(kind):
        kind = pa.string()
    elif types.is_binary_view(kind):
        kind = pa.binary()
    elif types.is_struct(kind):
        kind = pa.struct(map(_plain_field, kind))
    elif types.is_map(kind):
        key, item = _plain_field(kind.key_field), _plain_field(kind.item_field)
        kind = pa.map_(key, item, kind.keys_sorted)
    elif types.is_fixed_size_list(kind):
        kind = pa.list_(_plain_field(kind.value_field), kind.list_size)
    elif isinstance(kind, pa.JsonType) and types.is_string_view(kind.storage_type):
        kind = pa.json_()
    elif types.is_list(kind) or types.is_list_view(kind):
        kind = pa.list_(_plain_field(kind.value_field))
    elif types.is_large_list(kind) or types.is_large_list_view(kind):
        kind = pa.large_list(_plain_field(kind.value_field))
    return field if kind == field.type else field.with_type(kind)


def plain_values(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """`kind` is from `plain_schema`. Arrow's own cast of a list view gives an invalid array."""
    if values.type == kind:
        return values
    if not types.is_nested(kind):
        return values.cast(kind)
    is_null = values.is_null()
    if types.is_struct(kind):
        members = [plain_values(values.field(n), field.type) for n, field in enumerate(kind)]
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=is_null)
    if types.is_map(kind):
        entries = values.view(pa.list_(values.type.field(0)))
        return plain_values(entries, pa.list_(kind.field(0))).view(kind)
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    items = plain_values(values.flatten(), kind.value_type)
    return pa.LargeListArray.from_arrays(
        np.append(0, np.cumsum(lengths)), items, pa.large_list(kind.value_field), mask=is_null
    ).cast(kind)


def unify(schemas: Mapping[str, pa.Schema]) -> pa.Schema:
    """Columns by name, in the order first seen. `schemas` is by the parts' addresses."""
    (first_address, unified), *others = schemas.items()
    previous = unified
    for address, schema in others:
        if schema.equals(previous):
            continue
        previous, shared = schema, set(unified.names) & set(schema.names)
        try:
            merged = pa.unify_schemas([unified, schema], promote_options="permissive")
        except pa.ArrowException as error:
            message = f"{address} does not agree with the parts from {first_address} on: {error}"
            raise BrokenTableError(message) from None
        unified = pa.schema(f if f.name in shared else f.with_nullable(True) for f in merged)
    metadata = dict(next(iter(schemas.values())).metadata or {})
    metadata.pop(huggingface.KEY, None)
    if features := huggingface.agreed_features(schemas.values()):
        metadata[huggingface.KEY] = huggingface.dump_features(features)
    return unified.with_metadata(metadata)


def partition_of(relative_key: str) -> dict[str, str | None]:
    """The values that the folders above a part give."""
    pairs = (folder.partition("=") for folder in relative_key.split("/")[:-1])
    return {
        unquote(name): None if value == NULL_PARTITION else unquote(value)
        for name, is_pair, value in pairs
        if is_pair and name
    }


def partition_type(texts: Sequence[str], declared: Declared | None) -> pa.DataType:
    """For a column that no part holds. Numbers only where that loses nothing: `007` is text."""
    if declared and declared.numpy_dtype is not None:
        return pa.from_numpy_dtype(declared.numpy_dtype)
    if declared or not texts or not all(map(_PLAIN_INTEGER.fullmatch, texts)):
        return pa.string()
    return pa.int32() if all(abs(int(text)) < 2**31 for text in texts) else pa.int64()
