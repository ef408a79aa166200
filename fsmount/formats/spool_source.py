"""A saved file as a source, so that the readers of files also parse what programs save."""

import uuid

from fsmount.errors import RefusedSaveError
from fsmount.formats.spool import Spool
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.files.source_file import Reach, SourceFile
from fsmount.store.kv.base import KeyValueStore, StoreOptions
from fsmount.store.kv.values import NOW, Listing, Stat, Value
from fsmount.store.runtime.engine import Engine


def as_source(spool: Spool, engine: Engine, name: str) -> SourceFile:
    """The spool as it is now, for `open_file`. It must not change while this is in use.

    `name` is what errors call it. Its suffix decides the format where the first bytes do not.
    """
    store = _SpoolStore(spool, name)
    catalog = Catalog(store, engine, (), Catalog.node)
    return SourceFile(catalog, "", store.only_stat, _NoReach(catalog, StoreOptions()))


class _SpoolStore(KeyValueStore):
    is_remote = waits = False

    def __init__(self, spool: Spool, name: str) -> None:
        super().__init__("saved")
        self.url, self._spool = name, spool
        # Each has a version of its own, so nothing that is cached of another can pass for it.
        self.only_stat = Stat(spool.size, uuid.uuid4().hex, 0)

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        start, stop, _ = (part or slice(None)).indices(self.only_stat.size)
        return None if key else Value(self._spool.read(start, max(start, stop)), self.only_stat)

    def _stat(self, key: str, not_before: float = NOW) -> Stat | None:
        return None if key else self.only_stat

    def _list(self, folder: str, not_before: float = NOW) -> Listing | None:
        return None


class _NoReach(Reach):
    def resolve(self, target: str, named_by: str) -> tuple[Catalog, str]:
        raise RefusedSaveError(f"its values are in another file, {target}; save them in this one")
