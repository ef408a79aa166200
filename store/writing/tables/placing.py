"""Where in a folder of parts new rows go, so that its other readers find them too."""

import posixpath
from collections.abc import Iterator, Sequence
from urllib.parse import quote

import pyarrow as pa

from fsmount.store.conventions import hive
from fsmount.store.conventions.part_names import named_after
from fsmount.store.drivers.parquet.divisions import name_in_split
from fsmount.store.drivers.parquet.table import StoredTable
from fsmount.store.location import join
from fsmount.store.tables.table import whole
from fsmount.store.tables.text import as_text
from fsmount.store.writing.tables.fitting import MisfitError

_Partition = tuple[str | None, ...]
"""The text of each partition column's value."""


class Placer:
    """Writers differ in how they spell a value, so a folder that exists keeps its spelling."""

    def __init__(self, table: StoredTable) -> None:
        if table.contents.why_no_appends:
            raise MisfitError(table.contents.why_no_appends)
        self._table, self._columns = table, table.partitions
        self._keys = [table.relative(part.object_key) for part in table.parts]
        self._folders: dict[_Partition, str] = {}
        """Of the partitions, and of those above them."""
        self._spellings: dict[tuple[str, str | None], str] = {}
        self._new: dict[str, dict[str, str | None]] = {name: {} for name in self._columns}
        for key in {posixpath.dirname(key): key for key in self._keys}.values():
            self._learn(key)

    def by_folder(self, rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        if not self._columns:
            yield "", rows
            return
        members: dict[_Partition, list[int]] = {}
        texts = (as_text(whole(rows[name])).to_pylist() for name in self._columns)
        for row, partition in enumerate(zip(*texts, strict=True)):
            members.setdefault(partition, []).append(row)
        for partition, numbers in members.items():
            taken = rows.take(numbers)
            yield self._folder_for(partition, taken), taken

    def name_for(self, folders: Sequence[str], name: str) -> str:
        """Of the new part in each of `folders`. Refuses folders that would be misread."""
        table, name = self._table, named_after(name, self._keys[-1])
        try:
            for column in self._columns.values():
                column.require_unchanged_by(self._new[column.name])
            split = table.contents.split
            return name_in_split(table.catalog, table.path, split, self._keys, folders, name)
        except ValueError as error:
            raise MisfitError(str(error)) from None

    def _learn(self, key: str) -> None:
        partition: _Partition = ()
        found, steps = hive.partition_of(key), key.split("/")[:-1]
        if list(found) != list(self._columns) or len(steps) != len(found):
            return
        for depth, (name, spelled) in enumerate(found.items(), 1):
            try:
                partition += (text := hive.text_of(self._columns[name].value(spelled)),)
            except ValueError:  # the part holds the column, and its folder's name is not read
                return
            self._spellings.setdefault((name, text), spelled)
            self._folders.setdefault(partition, "/".join(steps[:depth]))

    def _folder_for(self, partition: _Partition, rows: pa.Table) -> str:
        folder = ""
        for depth, (name, text) in enumerate(zip(self._columns, partition, strict=True), 1):
            if (start := partition[:depth]) not in self._folders:
                step = f"{self._spelled_name(name)}={self._spelled(name, text, rows)}"
                self._folders[start] = join(folder, step)
            folder = self._folders[start]
        return folder

    def _spelled_name(self, name: str) -> str:
        used = (step.partition("=")[0] for key in self._keys for step in key.split("/")[:-1])
        return next((each for each in used if hive.unescape(each) == name), quote(name, safe=""))

    def _spelled(self, name: str, text: str | None, rows: pa.Table) -> str:
        if (name, text) not in self._spellings:
            try:
                spelled = self._columns[name].spell(whole(rows[name].slice(0, 1)))
            except ValueError as error:
                raise MisfitError(str(error)) from None
            self._spellings[name, text] = spelled
            self._new[name][spelled] = text
        return self._spellings[name, text]
