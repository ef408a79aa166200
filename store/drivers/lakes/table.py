"""A snapshot of a lake table as rows: its Parquet files, without what is deleted."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from fsmount.store.arrays import Origin
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.lakes.columns import Column, id_of, repeated
from fsmount.store.drivers.lakes.deletes import deleted_rows
from fsmount.store.drivers.lakes.discovery import ICEBERG
from fsmount.store.drivers.lakes.objects import stat_of
from fsmount.store.drivers.lakes.snapshot import DataFile, Snapshot
from fsmount.store.drivers.parquet.part import Part, open_part
from fsmount.store.drivers.parquet.row_groups import RowGroup
from fsmount.store.drivers.parquet.table import MOST_BLOCKS
from fsmount.store.errors import ConflictError, CorruptDataError, MetadataError
from fsmount.store.location import derive_key
from fsmount.store.runtime.jobs import current_job
from fsmount.store.tables.table import Bounds
from fsmount.store.tables.values import is_text
from fsmount.store.tables.views.conditions import Condition
from fsmount.store.tables.views.narrowing import IndexedTable

_BYTES_PER_BLOCK = 500
_BYTES_PER_SPAN = 150


class _OpenFile(NamedTuple):
    stated: DataFile
    part: Part
    stored_names: dict[str, str]
    """Of the table's columns that are read from it."""


class _Block(NamedTuple):
    file: _OpenFile
    group: RowGroup
    group_number: int
    within: int
    rows: range
    """In the file, counting those that are deleted."""


class _Layout:
    """What the files' footers say."""

    def __init__(self, files: list[_OpenFile], names: list[str]) -> None:
        self.files, self.blocks = files, list[_Block]()
        self.column_bytes = dict.fromkeys(names, 0)
        numbers = itertools.count()
        for file in files:
            self.blocks += _blocks_of(file, numbers)
            if len(self.blocks) > MOST_BLOCKS:
                raise MetadataError(f"its table is over the limit of {MOST_BLOCKS:,} blocks")
            for name, stored in file.stored_names.items():
                self.column_bytes[name] += int(file.part.decoded_bytes[stored].sum())
        self.nbytes = _BYTES_PER_BLOCK * len(self.blocks)


class LakeTable(IndexedTable):
    """No data file is touched until rows or sizes are wanted, so a filter can leave most alone."""

    def __init__(
        self, catalog: Catalog, path: str, snapshot: Snapshot, *, is_current: bool = False
    ) -> None:
        self.catalog, self.path, self.snapshot = catalog, path, snapshot
        self.location = catalog.store.location(path)
        self.is_folder, self.notes = is_current, list(snapshot.notes)
        self.is_counted = not any(file.deletes for file in snapshot.files)
        self._columns = {column.field.name: column for column in snapshot.columns}
        self._opened: _Layout | None = None
        sources, is_remote = frozenset({self.location}), catalog.store.is_remote
        origin = Origin(catalog.engine, sources, is_remote, snapshot.modified_ns)
        super().__init__(pa.schema(c.field for c in snapshot.columns), origin, snapshot.key, {})

    def narrowed(self, condition: Condition) -> "LakeTable":
        what = "narrowed", derive_key(condition.identity)
        fewer = self.remember(what, lambda: self.snapshot.narrowed(condition))
        return self if fewer.key == self.key else LakeTable(self.catalog, self.path, fewer)

    @property
    def block_count(self) -> int:
        return len(self._layout.blocks)

    def rows_in(self, block: int) -> int:
        file, *_, rows = self._layout.blocks[block]
        if not file.stated.deletes:
            return len(rows)
        deleted = deleted_rows(self.catalog, file.stated.deletes)
        return len(rows) - deleted.range_cardinality(rows.start, rows.stop)

    def group_of(self, block: int) -> int:
        return self._layout.blocks[block].group_number

    def read(self, block: int, names: Sequence[str]) -> pa.Table:
        file, group, _, within, rows = self._layout.blocks[block]
        stored = [file.stored_names[name] for name in names if name in file.stored_names]
        try:
            held = group.read(within, stored)
        except ConflictError:
            self.catalog.refresh_within(self.path)
            raise
        columns = [self._values(file, self._columns[name], held, len(rows)) for name in names]
        read = pa.Table.from_arrays(columns, schema=pa.schema(map(self.schema.field, names)))
        return read if self.rows_in(block) == len(rows) else read.filter(self._are_live(block))

    @property
    def stored_row_limit(self) -> int:
        spans = self._spans()
        return next(reversed(spans.values())).stop if spans else 0

    def stored_rows(self, block: int) -> np.ndarray:
        """Deleted rows keep their numbers, so that the log alone says where each file begins."""
        file, *_, rows = self._layout.blocks[block]
        if rows.stop > len(span := self._spans()[file.stated.key]):
            raise CorruptDataError(f"{file.part.location} has more rows than its log's {len(span)}")
        numbers = span.start + np.arange(rows.start, rows.stop)
        return numbers[self._are_live(block)] if file.stated.deletes else numbers

    def bounds(self, block: int, name: str) -> Bounds:
        file, group, *_ = self._layout.blocks[block]
        if (stored := file.stored_names.get(name)) is None:
            if name in file.stated.constants:
                return self.snapshot.bounds_of_partition(file.stated.constants[name])
            return Bounds(may_have_values=self._columns[name].default is not None)
        with file.part.decoding():
            bounds = file.part.bounds(group.number, stored)
        if _compare_alike(file.part.schema.field(stored).type, self.schema.field(name).type):
            return bounds
        return replace(bounds, least=None, greatest=None)

    def estimate_bytes(self, names: Sequence[str]) -> int:
        return sum(self._layout.column_bytes[name] for name in names)

    def facts(self) -> dict[str, Any]:
        """For `info.json`. A part's rows include those that are deleted."""
        parts = [
            {
                "name": file.stated.key.removeprefix(f"{self.path}/"),
                "rows": sum(file.part.group_rows),
                "row_groups": len(file.part.group_rows),
                "bytes": file.stated.size,
            }
            for file in self._layout.files
        ]
        return {
            "format": self.snapshot.format.lower(),
            "version": self.snapshot.version or None,
            "partitioned_by": list(self.snapshot.partitioned_by),
            "parts": parts,
        }

    def _are_live(self, block: int) -> np.ndarray:
        file, *_, rows = self._layout.blocks[block]
        deleted = deleted_rows(self.catalog, file.stated.deletes)
        are_live = np.ones(len(rows), bool)
        are_live[np.fromiter(deleted & type(deleted)(rows), np.int64) - rows.start] = False
        return are_live

    def _spans(self) -> dict[str, range]:
        """The numbers of each file's rows in the whole version, whatever a filter has left."""

        def number() -> dict[str, range]:
            files = self.snapshot.narrowed_from or self.snapshot.files
            counts = {file.key: file.rows or 0 for file in files}

            def count(key: str) -> None:
                part = open_part(self.catalog, key, stat_of(self.catalog, key))
                counts[key] = sum(part.group_rows)

            if unstated := [key for key, rows in counts.items() if rows <= 0]:
                current_job().before_waiting()
                self.engine.workers.run_all(count, unstated, waits=self.origin.is_remote)
            edges = itertools.pairwise(itertools.accumulate(counts.values(), initial=0))
            return dict(zip(counts, itertools.starmap(range, edges), strict=True))

        return self.engine.metadata.get(
            (self.key, "spans"), number, size=lambda made: _BYTES_PER_SPAN * len(made)
        )

    @property
    def _layout(self) -> _Layout:
        if self._opened is None:
            what = "lake layout", self.path, self.key
            self._opened = self.catalog.remember(what, self._open_files, lambda made: made.nbytes)
        return self._opened

    def _open_files(self) -> _Layout:
        current_job().before_waiting()
        files, opened = self.snapshot.files, {}

        def open_one(number: int) -> None:
            opened[number] = self._open(files[number])

        self.engine.workers.run_all(open_one, range(len(files)), waits=self.origin.is_remote)
        return _Layout([opened[number] for number in range(len(files))], self.names)

    def _open(self, file: DataFile) -> _OpenFile:
        part = open_part(self.catalog, file.key, stat_of(self.catalog, file.key))
        fields, found = list(part.schema), {}
        by_id = {id_of(field): field for field in fields}
        by_name = {field.name: field for field in fields}
        if set(by_id) == {None} and not any(c.stored_names for c in self.snapshot.columns):
            raise CorruptDataError(
                f"{part.location} has no field ids, and its table no schema.name-mapping.default"
            )
        for name, column in self._columns.items():
            # Iceberg takes a partition's value only for a file that has no field with that id.
            if name in file.constants and not (
                self.snapshot.format == ICEBERG and column.id in by_id
            ):
                continue
            likely = (
                by_name.get(column.stored_names[0]) if column.id is None else by_id.get(column.id)
            )
            if stored := likely or column.find_in(fields):
                found[name] = stored.name
            elif not column.field.nullable and column.default is None:
                raise CorruptDataError(f"{part.location} lacks the required column {name!r}")
        return _OpenFile(file, part, found)

    def _values(
        self, file: _OpenFile, column: Column, held: dict[str, pa.Array], rows: int
    ) -> pa.Array:
        name = column.field.name
        if name not in file.stored_names:
            constant = file.stated.constants.get(name)
            return column.filled(rows) if constant is None else repeated(constant, rows)
        try:
            return column.conform(held[file.stored_names[name]])
        except pa.ArrowException as error:
            raise CorruptDataError(
                f"{file.part.location}: column {name!r} does not fit {column.field.type}: {error}"
            ) from None


def _blocks_of(file: _OpenFile, group_numbers: Iterator[int]) -> Iterator[_Block]:
    start = 0
    for number, rows in enumerate(file.part.group_rows):
        if rows:
            group, group_number = RowGroup(file.part, number, "us"), next(group_numbers)
            for within in range(group.block_count):
                stop = start + group.rows_in(within)
                yield _Block(file, group, group_number, within, range(start, stop))
                start = stop


def _compare_alike(stored: pa.DataType, shown: pa.DataType) -> bool:
    if types.is_timestamp(stored) and types.is_timestamp(shown):
        return stored.unit != "ns" or shown.unit == "ns"
    return stored == shown or any(f(stored) and f(shown) for f in (types.is_integer, is_text))
