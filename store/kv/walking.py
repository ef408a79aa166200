"""Finding and deleting every object under a folder."""

from collections.abc import Iterable, Iterator

from fsmount.store.errors import NotWritableError
from fsmount.store.kv.base import KeyValueStore, Listing
from fsmount.store.location import join
from fsmount.store.runtime.engine import Engine


def require_listing(store: KeyValueStore, folder: str) -> Listing:
    if (listing := store.list(folder)) is None:
        raise NotWritableError(f"cannot list {store.describe(folder)} to see what is there")
    return listing


def walk(store: KeyValueStore, folder: str, engine: Engine) -> Iterator[str]:
    """Keys, the shallowest first."""
    folders, found = [folder], dict[str, Listing]()

    def look(path: str) -> None:
        found[path] = require_listing(store, path)

    while folders:
        engine.workers.run_all(look, folders, waits=store.is_remote)
        yield from (join(path, name) for path in folders for name in found[path].files)
        folders = [join(path, name) for path in folders for name in found.pop(path).folders]


def delete_all(store: KeyValueStore, keys: Iterable[str], engine: Engine) -> None:
    engine.workers.run_all(store.delete, list(keys), waits=store.is_remote)
