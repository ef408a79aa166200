"""The same rows in every process, even if parts are appended while a table travels."""

import io
import pickle
from dataclasses import dataclass

from fsmount.api.per_process import PerProcess
from fsmount.paths.base import DatasetPath
from fsmount.paths.tables import TablePath
from fsmount.store.drivers.lakes.snapshot import Snapshot
from fsmount.store.drivers.lakes.table import LakeTable
from fsmount.store.drivers.parquet.discovery import Contents
from fsmount.store.drivers.parquet.table import StoredTable, open_table
from fsmount.store.errors import ConflictError
from fsmount.store.tables.table import Table


@dataclass(frozen=True)
class _Pin:
    key: str
    contents: Contents | Snapshot
    views: bytes
    """The chain of views, pickled without the stored table and the engine below it."""


class _ViewPickler(pickle.Pickler):
    stored: Table

    def persistent_id(self, thing: object) -> str | None:
        return {id(self.stored): "stored", id(self.stored.engine): "engine"}.get(id(thing))


class _ViewUnpickler(pickle.Unpickler):
    stored: Table

    def persistent_load(self, name: str) -> object:
        return self.stored if name == "stored" else self.stored.engine


def pin(path: PerProcess[DatasetPath]) -> PerProcess[Table]:
    table, stored = _tables_of(path.get())
    pickler = _ViewPickler(views := io.BytesIO())
    pickler.stored = stored
    pickler.dump(table)
    if isinstance(stored, LakeTable):
        return PerProcess(_restore, path, _Pin(stored.key, stored.snapshot, views.getvalue()))
    return PerProcess(_restore, path, _Pin(stored.key, stored.contents, views.getvalue()))


def _restore(path: DatasetPath, pinned: _Pin) -> Table:
    _, stored = _tables_of(path)
    if isinstance(pinned.contents, Snapshot):
        stored = LakeTable(stored.catalog, stored.path, pinned.contents)
    elif stored.key != pinned.key:
        earlier = open_table(stored.catalog, stored.path, pinned.contents)
        assert earlier
        stored = earlier
    unpickler = _ViewUnpickler(io.BytesIO(pinned.views))
    unpickler.stored = stored
    return unpickler.load()


def _tables_of(path: DatasetPath) -> tuple[Table, StoredTable | LakeTable]:
    if not isinstance(path, TablePath):
        raise ConflictError("it is no longer a table")
    assert isinstance(path.table.stored, StoredTable | LakeTable)
    return path.table, path.table.stored
