"""What takes several requests: walking a folder, deleting it, and finding out where it is."""

import uuid
from collections.abc import Iterable, Iterator

from fsmount.store.errors import AccessDeniedError, NotWritableError
from fsmount.store.kv.base import PROBE_PREFIX, KeyValueStore
from fsmount.store.kv.values import Listing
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
        engine.workers.run_all(look, folders, waits=store.waits)
        yield from (join(path, name) for path in folders for name in found[path].files)
        folders = [join(path, name) for path in folders for name in found.pop(path).folders]


def delete_all(store: KeyValueStore, keys: Iterable[str], engine: Engine) -> None:
    engine.workers.run_all(store.delete, list(keys), waits=store.waits)


def are_one_place(writable: KeyValueStore, other: KeyValueStore, url: str) -> bool:
    """Two endpoints or profiles can lead to one bucket. So write by one, and look by the other."""
    probe = f"{url}/{PROBE_PREFIX}{uuid.uuid4().hex}"
    writable.write(key := probe.removeprefix(f"{writable.url}/"), b"")
    try:
        return other.stat(probe.removeprefix(f"{other.url}/")) is not None
    except AccessDeniedError:  # S3's answer for an absent key, where listing is denied
        return False
    finally:
        writable.delete(key)
