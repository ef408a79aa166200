"""One schema for all parts of a table."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
from pyarrow import types

from fsmount.store.conventions import huggingface, pandas
from fsmount.store.drivers.parquet.discovery import BrokenTableError
from fsmount.store.tables.images import MODE_KEY
from fsmount.store.tables.nested import with_members

EXTENSION_NAME, EXTENSION_SETTINGS = b"ARROW:extension:name", b"ARROW:extension:metadata"


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """Dictionaries differ between row groups and views cannot be gathered, so both are undone."""
    return pa.schema(map(_plain_field, schema), schema.metadata)


def as_storage(field: pa.Field) -> pa.Field:
    """An extension type as Arrow gives it where it is not registered."""
    kind = field.type
    notes = {
        EXTENSION_NAME: kind.extension_name,
        EXTENSION_SETTINGS: kind.__arrow_ext_serialize__(),
    }
    return pa.field(field.name, kind.storage_type, field.nullable, (field.metadata or {}) | notes)


def _plain_field(field: pa.Field) -> pa.Field:
    if isinstance(field.type, pa.ExtensionType):  # or importing a library would change a table
        field = as_storage(field)
    kind = field.type
    if types.is_dictionary(kind):
        kind = kind.value_type
    elif types.is_string_view(kind):
        kind = pa.string()
    elif types.is_binary_view(kind):
        kind = pa.binary()
    elif isinstance(kind, pa.JsonType) and types.is_string_view(kind.storage_type):
        kind = pa.json_()
    else:
        kind = with_members(kind, _plain_field)
    return field if kind == field.type else field.with_type(kind)


def unify(
    schemas: Mapping[str, pa.Schema], stated: huggingface.Features | None = None
) -> pa.Schema:
    """Columns by name, in the order first seen. `schemas` is by the parts' addresses.

    `stated` has the features of the dataset's card.
    """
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
    return _with_notes(unified, list(schemas.values()), stated or {})


def _with_notes(
    unified: pa.Schema, schemas: Sequence[pa.Schema], stated: huggingface.Features
) -> pa.Schema:
    """The first part's, as far as they hold for all the parts."""
    first = schemas[0]
    notes = {key: value for key, value in (first.metadata or {}).items() if key != huggingface.KEY}
    unchanged = {field.name for field in first if field.type == unified.field(field.name).type}
    notes |= pandas.Frame(notes).for_columns(unchanged, are_all=True)
    if features := huggingface.agreed_features(schemas) | stated:
        notes[huggingface.KEY] = huggingface.dump_features(features)

    def with_mode(field: pa.Field) -> pa.Field:
        mode = huggingface.image_mode(features.get(field.name))
        return (
            field
            if mode is None
            else field.with_metadata((field.metadata or {}) | {MODE_KEY: mode})
        )

    return pa.schema(map(with_mode, unified), notes or None)
