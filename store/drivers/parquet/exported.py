"""A table's schema as other programs should meet it, in an Arrow file or in a new part."""

from collections.abc import Mapping, Sequence
from functools import partial

import pyarrow as pa
from pyarrow import types

from fsmount.store.conventions import geoparquet, huggingface, pandas, petastorm, spark_calendar
from fsmount.store.drivers.parquet.fetching import PartFile
from fsmount.store.drivers.parquet.part import Part, span_of
from fsmount.store.drivers.parquet.schema import as_storage
from fsmount.store.drivers.parquet.table import StoredTable
from fsmount.store.runtime.engine import MIB
from fsmount.store.tables.categories import Categories
from fsmount.store.tables.images import MODE_KEY
from fsmount.store.tables.logical.geometry import Geometry
from fsmount.store.tables.logical.spans import Interval
from fsmount.store.tables.nested import retyped, with_members
from fsmount.store.tables.table import Table, whole
from fsmount.store.tables.values import is_text

MOST_CATEGORY_BYTES = 4 * MIB
_POLARS = b"_PL_"


def arrow_schema(table: Table) -> pa.Schema:
    """Spark's notes are left out, as they would have it shift old dates a second time."""

    def exported(field: pa.Field) -> pa.Field:
        if isinstance(field.type, Interval):
            return field.with_type(pa.month_day_nano_interval())
        return field.with_type(with_members(field.type, exported))

    others = {
        key: value
        for key, value in (table.schema.metadata or {}).items()
        if not key.startswith((spark_calendar.PREFIX, huggingface.KEY, pandas.KEY, geoparquet.KEY))
    }
    fields = [exported(_without_our_notes(field)) for field in table.schema]
    return pa.schema(fields, others | _notes(table, table.names) or None)


def parquet_schema(table: Table, names: Sequence[str]) -> pa.Schema:
    """With the notes of other programs that say what the columns are."""
    fields = [_without_our_notes(table.field(name)) for name in names]
    if geoparquet.has_plain_columns(table.stored.schema.metadata):
        fields = [as_storage(f) if isinstance(f.type, Geometry) else f for f in fields]
    return pa.schema(fields, _notes(table, names))


def schema_like_parts(table: StoredTable, names: Sequence[str]) -> pa.Schema:
    """For one more part. Some readers refuse a folder whose parts differ in a column's type."""
    schema, first = parquet_schema(table, names), table.parts[0]
    written = {field.name: field.type for field in first.written_schema()}

    def as_written(field: pa.Field) -> pa.Field:
        kind = written.get(field.name, field.type)
        is_coded = types.is_dictionary(kind) and kind.value_type == field.type
        is_timed = types.is_duration(field.type) and field.name in first.reinterpreted
        is_same = is_coded or (is_timed and first.schema.field(field.name).type == field.type)
        return field.with_type(kind) if is_same else field

    # Readers take these from whichever part sorts first. Other keys may describe one part's rows.
    kept = {
        key: value
        for key, value in (first.footer().metadata or {}).items()
        if key.startswith((b"fsmount.", petastorm.SCHEMA_KEY))
    }
    return pa.schema(map(as_written, schema), kept | (schema.metadata or {}))


def means_more(table: Table) -> bool:
    """Whether a copy of the bare values, as pyarrow reads them, would lose or change anything."""
    parts = table.stored.parts if isinstance(table.stored, StoredTable) else []
    is_changed = any(p.labels or p.reinterpreted or p.meaning.calendars for p in parts)
    return is_changed or bool(huggingface.features_of(table) or first_categories(table))


def first_categories(table: Table) -> dict[str, Categories]:
    """Of each column that was written as categories: those of its first row group."""
    parts = table.stored.parts if isinstance(table.stored, StoredTable) else []
    if (part := next((part for part in parts if any(part.group_rows)), None)) is None:
        return {}
    frame, found = pandas.Frame(part.schema.metadata), {}
    for field in part.written_schema():
        name, is_coded = field.name, types.is_dictionary(field.type)
        is_ordered = field.type.ordered if is_coded else frame.is_ordered(name)
        is_meant = is_ordered or frame.pandas_type(name) == "categorical"
        is_meant |= is_coded and any(key.startswith(_POLARS) for key in field.metadata or ())
        if is_meant and name in table.names and is_text(kind := table.field(name).type):
            key = part.key, "categories", name
            values = part.engine.cache.get(key, partial(_read, part, name))
            if is_text(values.type):
                found[name] = Categories(values.cast(kind), is_ordered)
    return found


def all_categories(table: Table) -> dict[str, Categories]:
    """The same, followed by those of later rows. A column with too many is left out."""

    def complete(name: str, known: Categories) -> Categories | None:
        for rows in table.batches([name]):
            known = known.including(whole(rows.column(0)))
            if known.values.nbytes > MOST_CATEGORY_BYTES:
                return None
        return known

    found = {name: complete(name, known) for name, known in first_categories(table).items()}
    return {name: known for name, known in found.items() if known}


def with_categories(schema: pa.Schema, categories: Mapping[str, Categories]) -> pa.Schema:
    fields = [f.with_type(categories[f.name].type) if f.name in categories else f for f in schema]
    return pa.schema(fields, schema.metadata)


def exported_rows(
    rows: pa.Table, schema: pa.Schema, categories: Mapping[str, Categories]
) -> pa.Table:
    """`categories` must have every value."""

    def convert(field: pa.Field) -> pa.ChunkedArray:
        known = categories.get(field.name)
        change = known.encode if known else partial(retyped, kind=field.type)
        return pa.chunked_array(map(change, rows[field.name].chunks), field.type)

    return pa.Table.from_arrays(list(map(convert, schema)), schema=schema)


def _read(part: Part, name: str) -> pa.Array:
    """A chunk's first row brings its whole dictionary, with the categories that no row has.

    Without a small dictionary of text, it is an array of no type.
    """
    group = next(number for number, rows in enumerate(part.group_rows) if rows)
    if not is_text(part.schema.field(name).type):
        return pa.nulls(0)
    with part.decoding():
        (chunk,) = part.chunks(group, [name])
        share = (chunk.data_page_offset - span_of(chunk).start) / max(
            chunk.total_compressed_size, 1
        )
        if (share or 1) * chunk.total_uncompressed_size > MOST_CATEGORY_BYTES:
            return pa.nulls(0)
        file, leaves = pa.PythonFile(PartFile(part, []), mode="r"), part.leaves[name]
        reader = part.open_reader(file, "us", 64 << 10, coded_leaves=leaves)
        return next(reader.iter_batches(1, [group], leaves, use_threads=False)).column(0).dictionary


def _without_our_notes(field: pa.Field) -> pa.Field:
    notes = {key: value for key, value in (field.metadata or {}).items() if key != MODE_KEY}
    return pa.field(field.name, field.type, field.nullable, notes or None)


def _notes(table: Table, names: Sequence[str]) -> dict[bytes, bytes]:
    stored = table.stored.schema
    unchanged = {name for name in names if table.field(name).type == stored.field(name).type}
    notes = pandas.Frame(stored.metadata).for_columns(
        unchanged, are_all=len(unchanged) == len(names)
    )
    features = huggingface.features_of(table)
    if features := {name: features[name] for name in names if name in features}:
        notes[huggingface.KEY] = huggingface.dump_features(features)
    return notes | geoparquet.for_columns(stored.metadata, unchanged)
