"""The types that a file's writer meant, and its values in those types."""

import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from fsmount.store.conventions import geoparquet, pandas
from fsmount.store.conventions.spark_calendar import LegacyCalendar, legacy_calendar
from fsmount.store.drivers.parquet.annotations import variant_leaves
from fsmount.store.drivers.parquet.schema import EXTENSION_NAME, EXTENSION_SETTINGS, plain_schema
from fsmount.store.tables.logical.geometry import Geometry
from fsmount.store.tables.logical.periods import Period
from fsmount.store.tables.logical.spans import INTERVAL_BYTES, Interval
from fsmount.store.tables.logical.variant import VARIANT_BYTES, Variant, could_be_variant
from fsmount.store.tables.nested import map_leaves, retyped, with_members
from fsmount.store.tables.ranges import Range
from fsmount.store.tables.table import whole
from fsmount.store.tables.values import is_bytes

_EXTENSIONS = {kind.NAME.encode(): kind for kind in (Period, Range, Geometry, Variant)}


class _Leaves:
    """A footer's columns, taken in the order in which a walk of the schema meets them."""

    def __init__(self, footer: pq.FileMetaData | None) -> None:
        self._footer, self._next = footer, 0
        self.met: list[pq.ColumnSchema | None] = []

    @functools.cached_property
    def _variants(self) -> set[int]:
        return variant_leaves(self._footer) if self._footer else set()

    def take(self) -> pq.ColumnSchema | None:
        if self._footer is None:
            return None
        self.met.append(self._footer.schema.column(self._next))
        self._next += 1
        return self.met[-1]

    def start_variant(self) -> bool:
        return self._next in self._variants

    def pass_variant(self, stored: pa.DataType) -> None:
        self._next += _count_leaves(stored)
        self.met += [None] * len(VARIANT_BYTES)


class Meaning:
    def __init__(self, written: pa.Schema, footer: pq.FileMetaData | None = None) -> None:
        """An Arrow file has no footer. Raises `ArrowInvalid` for a type that is not understood."""
        self.plain_schema = plain_schema(written)
        self._metadata = metadata = (footer.metadata if footer else written.metadata) or {}
        self.calendars: dict[str, list[LegacyCalendar | None]] = {}
        """For each leaf of the columns that have any."""
        writer = (footer and footer.created_by) or ""
        usual, int96 = (legacy_calendar(metadata, writer, is_int96=flag) for flag in (False, True))
        frame, shapes = pandas.Frame(metadata), geoparquet.shape_columns(metadata)
        leaves, fields = _Leaves(footer), []
        for field in self.plain_schema:
            leaves.met = []
            try:
                meant = self._meant(field, leaves)
                if field.name in shapes and is_bytes(field.type):
                    meant = meant.with_type(Geometry(field.type, **shapes[field.name]))
                elif (noted := frame.meant_type(meant)) != meant.type:
                    meant = meant.with_type(noted)
            except (ValueError, TypeError, RecursionError) as error:
                raise pa.ArrowInvalid(f"column {field.name!r}: {error}") from None
            fields.append(meant)
            found = [
                leaf and _calendar(leaf, usual, int96) for leaf in leaves.met if usual or int96
            ]
            if any(found):
                self.calendars[field.name] = found
        self.schema = pa.schema(fields, written.metadata)

    def values(self, name: str, stored: pa.Array, kind: pa.DataType) -> pa.Array:
        values = retyped(stored, kind)
        if name not in self.calendars:
            return values
        calendars = iter(self.calendars[name])

        def rebase(leaf: pa.Array) -> pa.Array:
            return calendar.rebase(leaf) if (calendar := next(calendars)) else leaf

        try:
            return map_leaves(values, rebase)
        except ValueError as error:
            raise pa.ArrowInvalid(f"column {name!r}: {error}") from None

    def _meant(self, field: pa.Field, leaves: _Leaves) -> pa.Field:
        kind = field.type
        if could_be_variant(kind) and leaves.start_variant():
            leaves.pass_variant(kind)
            return pa.field(field.name, Variant(VARIANT_BYTES), field.nullable, _other_notes(field))
        if isinstance(kind, pa.BaseExtensionType):
            self._meant(pa.field("", kind.storage_type), leaves)
            return field
        if types.is_nested(kind):
            kind = with_members(kind, lambda member: self._meant(member, leaves))
        elif types.is_interval(kind):
            kind = Interval(INTERVAL_BYTES)
        elif (leaf := leaves.take()) is not None and is_bytes(kind):
            if _logical_type(leaf)["Type"] == "Undefined":  # newer than pyarrow, whatever is noted
                return field
            kind = self._type_of(leaf, kind)
        notes = dict(field.metadata or {})
        if extension := _EXTENSIONS.get(notes.get(EXTENSION_NAME, b"")):
            settings = json.loads(notes.get(EXTENSION_SETTINGS) or b"{}")
            kind = extension(field.type, **settings)
        if not isinstance(kind, pa.BaseExtensionType):
            return field if kind == field.type else field.with_type(kind)
        return pa.field(field.name, kind, field.nullable, _other_notes(field))

    def _type_of(self, leaf: pq.ColumnSchema, kind: pa.DataType) -> pa.DataType:
        if leaf.converted_type == "INTERVAL":
            return Interval(kind)
        if leaf.converted_type == "ENUM":
            return pa.string()
        if (logical := _logical_type(leaf))["Type"] in ("Geometry", "Geography"):
            return Geometry(kind, **geoparquet.settings_of_type(logical, self._metadata))
        return kind


def meant_rows(
    written: pa.Schema, batches: Iterable[pa.Table], count: int, footer: pq.FileMetaData | None
) -> tuple[list[str], Iterator[pa.Table]]:
    """The columns and all `count` rows of a file that is no part of a table."""
    meaning = Meaning(written, footer)
    indexes = {
        index.column_among(written.names): index.labels
        for index in pandas.Frame(written.metadata).range_indexes
        if len(index.labels) == count and not index.only_counts_rows()
    }
    names = [*indexes, *written.names]

    def convert() -> Iterator[pa.Table]:
        start = 0
        for rows in filter(len, batches):
            rows.validate(full=True)
            columns = [labels_at(labels, start, len(rows)) for labels in indexes.values()]
            for field, column in zip(meaning.schema, rows.columns, strict=True):
                # The caller may have read INT96 in a finer unit.
                kind = column.type if types.is_timestamp(column.type) else field.type
                columns.append(meaning.values(field.name, whole(column), kind))
            yield pa.table(columns, names)
            start += len(rows)

    return names, convert()


def labels_at(labels: range, start: int, count: int) -> pa.Array:
    return pa.array(labels.start + labels.step * np.arange(start, start + count))


def _other_notes(field: pa.Field) -> dict[bytes, bytes] | None:
    notes = (field.metadata or {}).items()
    return {k: v for k, v in notes if k not in (EXTENSION_NAME, EXTENSION_SETTINGS)} or None


def _count_leaves(kind: pa.DataType) -> int:
    return sum(_count_leaves(kind.field(n).type) for n in range(kind.num_fields)) or 1


def _logical_type(leaf: pq.ColumnSchema) -> dict[str, Any]:
    return json.loads(leaf.logical_type.to_json())


def _calendar(
    leaf: pq.ColumnSchema, usual: LegacyCalendar | None, int96: LegacyCalendar | None
) -> LegacyCalendar | None:
    """Spark never had the old calendar for times without a zone."""
    if leaf.physical_type == "INT96":
        return int96
    logical = _logical_type(leaf)
    is_instant = logical["Type"] == "Timestamp" and logical["isAdjustedToUTC"]
    return usual if is_instant or logical["Type"] == "Date" else None
