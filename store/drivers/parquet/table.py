"""A Parquet file, or a folder of them, as one table."""

import bisect
import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from fsmount.store.arrays import Origin
from fsmount.store.catalog import Catalog
from fsmount.store.conventions import hive, huggingface, pandas, petastorm
from fsmount.store.drivers.parquet.above import places_from
from fsmount.store.drivers.parquet.discovery import (
    COMMON_METADATA,
    BrokenTableError,
    Contents,
    is_partition,
)
from fsmount.store.drivers.parquet.part import Part, open_part
from fsmount.store.drivers.parquet.row_groups import RowGroup
from fsmount.store.drivers.parquet.schema import unify
from fsmount.store.drivers.parquet.together import as_one_table
from fsmount.store.errors import InexactValueError
from fsmount.store.location import derive_key, join
from fsmount.store.runtime.engine import MIB
from fsmount.store.tables.declared import SCHEMA_KEY, Declared, read_schema
from fsmount.store.tables.table import Bounds, Table
from fsmount.store.tables.values import comparable, fits_nanoseconds

MOST_BLOCKS = 1_000_000
_MOST_INT96_BYTES_SCANNED = 4 * MIB
_BYTES_PER_BLOCK = 300
_PARTS_CHECKED = 20


class StoredTable(Table):
    def __init__(
        self, catalog: Catalog, path: str, contents: Contents, parts: list[Part], key: str
    ) -> None:
        self.catalog = catalog
        self.path = path
        self.contents = contents
        parts, notes = as_one_table(parts)
        self.parts = parts
        self.is_folder = path not in contents.parts
        self.location = catalog.store.location(path)
        self.notes = [f"{self.relative(key)} is not a part" for key in contents.ignored[:20]]
        self.notes += notes
        self.common = None
        """The footer without rows in which Spark and Petastorm keep the schema."""
        if stat := contents.common_metadata:
            self.common = open_part(catalog, join(path, COMMON_METADATA), stat)
        self.declared_by = ""
        self.declared = self._read_declared()
        int96_unit = self._choose_int96_unit()
        schemas = {part.location.url: _schema_in(part, int96_unit) for part in parts}
        schema = unify(schemas, huggingface.features_in_card(contents.features))
        self._constants: dict[str, dict[str, pa.Array]] = {part.key: {} for part in parts}
        self.partitions: dict[str, hive.PartitionColumn] = {}
        schema = self._add_partitions(schema)
        self.partition_names = list(self.partitions)
        modified_ns = max(part.stat.modified_ns for part in parts)
        is_remote = catalog.store.is_remote
        origin = Origin(catalog.engine, frozenset({self.location}), is_remote, modified_ns)
        super().__init__(schema, origin, key, self.declared)
        self.groups = [group for part in parts for group in _groups_of(part, int96_unit)]
        if sum(group.block_count for group in self.groups) > MOST_BLOCKS:
            raise BrokenTableError(f"{self.location} is over the limit of {MOST_BLOCKS:,} blocks")
        self._blocks = [
            (n, block) for n, group in enumerate(self.groups) for block in range(group.block_count)
        ]
        self._group_starts = [0, *itertools.accumulate(group.rows for group in self.groups)]
        self._column_bytes = dict.fromkeys(self.names, 0)
        for part in parts:
            for name, sizes in part.decoded_bytes.items():
                self._column_bytes[name] += int(sizes.sum())
        self.nbytes = _BYTES_PER_BLOCK * len(self._blocks)

    @property
    def block_count(self) -> int:
        return len(self._blocks)

    def rows_in(self, block: int) -> int:
        number, within = self._blocks[block]
        return self.groups[number].rows_in(within)

    def group_of(self, block: int) -> int:
        return self._blocks[block][0]

    def read(self, block: int, names: Sequence[str]) -> pa.Table:
        number, within = self._blocks[block]
        group = self.groups[number]
        held = group.read(within, self._held_by(group.part, names))
        return self._completed(group.part, held, group.rows_in(within), names)

    def slice(self, start: int, stop: int, names: Sequence[str]) -> pa.Table:
        """Rows of one row group that is decoded whole need not be cut into blocks and joined."""
        number = bisect.bisect_right(self._group_starts, start) - 1
        group, first = self.groups[number], self._group_starts[number]
        held = self._held_by(group.part, names)
        if stop - first > group.rows or group.is_streamed(held):
            return super().slice(start, stop, names)
        columns = group.slice(start - first, stop - first, held)
        return self._completed(group.part, columns, stop - start, names)

    def _held_by(self, part: Part, names: Sequence[str]) -> list[str]:
        constants = self._constants[part.key]
        return [name for name in names if name in part.leaves and name not in constants]

    def _completed(
        self, part: Part, held: dict[str, pa.Array], rows: int, names: Sequence[str]
    ) -> pa.Table:
        """In the table's types, with the columns that the part lacks."""
        constants = self._constants[part.key]
        fields, columns = [self.schema.field(name) for name in names], []
        for field in fields:
            if field.name in constants:
                columns.append(pa.repeat(constants[field.name][0], rows))
            elif field.name in held:
                columns.append(_widen(held[field.name], field, part))
            else:
                columns.append(pa.nulls(rows, field.type))
        return pa.Table.from_arrays(columns, schema=pa.schema(fields))

    def release(self, start: int, stop: int, name: str) -> None:
        if self.origin.is_remote:
            return
        starts = self._group_starts
        for number in range(
            bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)
        ):
            group, first = self.groups[number], starts[number]
            if name in group.part.leaves:
                group.release(max(start - first, 0), min(stop - first, group.rows), name)

    def bounds(self, block: int, name: str) -> Bounds:
        group = self.groups[self._blocks[block][0]]
        if (constant := self._constants[group.part.key].get(name)) is not None:
            (value,) = comparable(constant)
            return Bounds(value is None, value is not None, value, value)
        if name not in group.part.leaves:
            return Bounds(may_have_values=False)
        with group.part.decoding():
            bounds = group.part.bounds(group.number, name)
        kind = self.schema.field(name).type
        is_rounded = pa.types.is_floating(kind) and group.part.schema.field(name).type != kind
        return replace(bounds, least=None, greatest=None) if is_rounded else bounds

    def estimate_bytes(self, names: Sequence[str]) -> int:
        return sum(self._column_bytes[name] for name in names)

    def relative(self, key: str) -> str:
        return key.removeprefix(self.path).lstrip("/")

    def enclosing_partitions(self) -> dict[str, hive.PartitionColumn]:
        """Those that the table's own folder is in, even above the source, and its rows are too."""
        ways = (place.way_down for place in places_from(self.catalog, self.path))
        *_, way = itertools.takewhile(lambda way: not way or is_partition(way.split("/")[0]), ways)
        first, found = self.parts[0], {}
        for name, spelled in hive.partition_of(f"{way}/").items():
            hints = self._hints_for(name, {first: spelled}, self.schema)
            column = hive.PartitionColumn(name, (spelled,), hints)
            with contextlib.suppress(ValueError):
                column.value(spelled)
                if name not in self.partitions and not _contradicts(first, column, spelled):
                    found[name] = column
        return found

    def _read_declared(self) -> dict[str, Declared]:
        metadata = (self.common or self.parts[0]).footer().metadata or {}
        for owner, key, read in (
            ("fsmount", SCHEMA_KEY, read_schema),
            ("Petastorm", petastorm.SCHEMA_KEY, petastorm.read_schema),
        ):
            if key in metadata:
                self.declared_by = owner
                try:
                    return read(metadata[key])
                except ValueError as error:
                    self.notes.append(f"{owner}'s schema is not used: {error}")
        return {}

    def _choose_int96_unit(self) -> str:
        """INT96 holds nanoseconds over any year; Arrow holds one or the other."""
        columns = [(part, name) for part in self.parts for name in part.int96_names]
        size = sum(int(part.decoded_bytes[name].sum()) for part, name in columns)
        if size <= _MOST_INT96_BYTES_SCANNED and all(_fits_nanoseconds(*c) for c in columns):
            return "ns"
        self.notes.append("INT96 times are in microseconds; any finer digits are dropped")
        return "us"

    def _add_partitions(self, schema: pa.Schema) -> pa.Schema:
        """A part's own column wins over the folder that it is in."""
        folders = {part: hive.partition_of(self.relative(part.object_key)) for part in self.parts}
        for name in dict.fromkeys(name for found in folders.values() for name in found):
            spelled = {part: found[name] for part, found in folders.items() if name in found}
            hints = self._hints_for(name, spelled, schema)
            column = hive.PartitionColumn(name, tuple(dict.fromkeys(spelled.values())), hints)
            self.partitions[name], kind = column, column.type
            for part, spelling in spelled.items():
                if not _held_type(part.schema, name):
                    self._constants[part.key][name] = _partition_value(part, column, spelling)
            if any(_contradicts(p, column, spelled[p]) for p in list(spelled)[:_PARTS_CHECKED]):
                self.notes.append(f"{name} is as the parts hold it, though their folders differ")
            if name not in schema.names:
                schema = schema.append(pa.field(name, kind))
            elif not _held_type(schema, name):
                schema = schema.set(schema.get_field_index(name), pa.field(name, kind))
        return schema

    def _hints_for(self, name: str, spelled: dict[Part, str], schema: pa.Schema) -> hive.Hints:
        kind = _held_type(schema, name) or (self.common and _held_type(self.common.schema, name))
        if not kind and (declared := self.declared.get(name)):
            dtype = declared.numpy_dtype
            kind = pa.string() if dtype is None else pa.from_numpy_dtype(dtype)
        writers = (p.footer().created_by for p in spelled if spelled[p] == hive.DUCKDB_NULL)
        noted = pandas.Frame(self.parts[0].footer().metadata).dtype(name)
        return hive.Hints(kind, noted, any(map(hive.spells_null_as_a_word, writers)))


def open_table(catalog: Catalog, path: str, contents: Contents) -> StoredTable | None:
    """None for separate tables that only share a folder."""
    engine, store = catalog.engine, catalog.store
    path = contents.split_of if contents.split else path
    stated = huggingface.features_in_card(contents.features)
    # A copy that an earlier release began must not go on with other types for these columns.
    is_partitioned = any("=" in part.removeprefix(path) for part in contents.parts)
    meanings = filter(None, [is_partitioned, stated])
    key = derive_key(store.location(path), contents, *meanings)

    def build() -> StoredTable | None:
        opened = {}

        def open_one(part_key: str) -> None:
            opened[part_key] = open_part(catalog, part_key, contents.parts[part_key])

        engine.workers.run_all(open_one, list(contents.parts), waits=store.is_remote)
        parts = [opened[part_key] for part_key in contents.parts]
        column_sets = {frozenset(part.leaves) for part in parts if part.leaves}
        if contents.is_surely_one_table or len(column_sets) <= 1:
            return StoredTable(catalog, path, contents, parts, key)
        with contextlib.suppress(BrokenTableError):
            if frozenset.intersection(*column_sets):
                return StoredTable(catalog, path, contents, parts, key)
        if contents.split:
            names = ", ".join(part.location.url.rpartition("/")[2] for part in parts[:5])
            raise BrokenTableError(
                f"the files of the split {contents.split} have columns that do not agree; "
                f"open each by its name in {store.describe(path)}: {names}"
            )
        return None

    role = contents.why_no_appends, contents.split, contents.splits
    return engine.metadata.get((catalog, key, role), build)


def _groups_of(part: Part, int96_unit: str) -> list[RowGroup]:
    return [RowGroup(part, number, int96_unit) for number, n in enumerate(part.group_rows) if n]


def _fits_nanoseconds(part: Part, name: str) -> bool:
    return pa.types.is_timestamp(part.schema.field(name).type) and all(
        fits_nanoseconds(group.read(block, [name])[name])
        for group in _groups_of(part, "us")
        for block in range(group.block_count)
    )


def _schema_in(part: Part, int96_unit: str) -> pa.Schema:
    schema = part.schema
    for name in part.int96_names if int96_unit == "ns" else ():
        field = schema.field(name)
        in_nanoseconds = field.with_type(pa.timestamp("ns", field.type.tz))
        schema = schema.set(schema.get_field_index(name), in_nanoseconds)
    return schema


def _held_type(schema: pa.Schema, name: str) -> pa.DataType | None:
    position = schema.get_field_index(name)
    is_held = position >= 0 and not pa.types.is_null(schema.field(position).type)
    return schema.field(position).type if is_held else None


def _contradicts(part: Part, column: hive.PartitionColumn, spelled: str) -> bool:
    """By its statistics, a part holds other values than its folder says."""
    if not (_held_type(part.schema, column.name) and part.group_rows):
        return False
    with contextlib.suppress(ValueError), part.decoding():
        (value,), bounds = comparable(column.value(spelled)), part.bounds(0, column.name)
        return bounds.least is not None and not bounds.least == value == bounds.greatest
    return False


def _partition_value(part: Part, column: hive.PartitionColumn, spelled: str) -> pa.Array:
    try:
        return column.value(spelled)
    except ValueError as error:
        message = f"{part.location} is in a wrong folder for {column.name}: {error}"
        raise BrokenTableError(message) from None


def _widen(values: pa.Array, field: pa.Field, part: Part) -> pa.Array:
    if values.type == field.type:
        return values
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), field.type)
    try:
        return values.cast(field.type)
    except pa.ArrowException as error:
        raise InexactValueError(
            f"{part.location}: column {field.name!r} does not fit {field.type}, "
            f"which the other parts need: {error}"
        ) from None
