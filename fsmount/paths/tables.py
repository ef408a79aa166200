"""Tables, their views, and their columns as arrays."""

import functools

from fsmount import names
from fsmount.paths.base import ArrayPath, DatasetPath, Source
from fsmount.paths.table_views import apply_view
from fsmount.store.arrays import Array
from fsmount.store.drivers.blob import Blob
from fsmount.store.drivers.parquet.discovery import Contents
from fsmount.store.drivers.parquet.table import StoredTable
from fsmount.store.errors import ViewError
from fsmount.store.location import join
from fsmount.store.tables.columns import ColumnArray, NoArrayError, survey
from fsmount.store.tables.table import Table


class TablePath(DatasetPath):
    source: Source
    is_table = True

    def __init__(self, source: Source, table: Table, parts: DatasetPath | None = None) -> None:
        """In the folder `parts`, each part or partition is an unlisted table of its own."""
        contents = table.contents if isinstance(table, StoredTable) else Contents()
        parts = None if contents.split else parts  # a split's folder is ours, as a view's is
        self.source, self.table, self.parts = source, table, parts
        self._splits, self.is_listed_twice = contents.splits, contents.is_listed_twice
        self.key, self.modified_ns = parts.key if parts else None, table.origin.modified_ns

    def members(self) -> dict[str, None]:
        return dict.fromkeys(("columns", *self._splits))

    def member(self, name: str) -> DatasetPath | Blob | None:
        if name == "columns":
            return _ColumnsPath(self.source, self.table)
        if self.key is not None and name in self._splits:
            split = self.source.catalog.open(join(self.key, name))
            return TablePath(self.source, split) if isinstance(split, Table) else None
        return self.parts and self.parts.member(name)

    def view(self, name: str) -> "TablePath":
        return TablePath(self.source, apply_view(self.table, name))


class _ColumnsPath(DatasetPath):
    def __init__(self, source: Source, table: Table) -> None:
        self._source, self._table = source, table

    def members(self) -> dict[str, None]:
        return dict.fromkeys(map(names.as_file_name, self._table.names))

    def member(self, name: str) -> "ColumnPath | None":
        column = names.from_file_name(name, self._table.names)
        return None if column is None else ColumnPath(self._source, self._table, column)

    def view(self, name: str) -> "ColumnPath":
        """There are none, and `field` says which columns there are."""
        return ColumnPath(self._source, self._table, self._table.field(names.unescape(name)).name)


class ColumnPath(ArrayPath):
    """The array is worked out only when asked for, as that may have to read the column."""

    is_column = True

    def __init__(self, source: Source, table: Table, name: str) -> None:
        self.source, self.table, self.name = source, table, name
        self.modified_ns = table.origin.modified_ns

    @functools.cached_property
    def array(self) -> Array:
        try:
            return ColumnArray(self.table, self.name, survey(self.table, self.name))
        except NoArrayError as refusal:
            raise ViewError(f"column {self.name!r} is not an array: {refusal}") from None
