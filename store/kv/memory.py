"""`memory://NAME`: scratch space that lasts as long as the process."""

import itertools
import threading
import time
from collections import ChainMap
from collections.abc import Callable, MutableMapping

from fsmount.store.kv.base import Expected, KeyValueStore, listing_of
from fsmount.store.kv.values import NOW, Bytes, Listing, Stat, Value

_objects: dict[str, Value] = {}
"""By address, so that two stores with overlapping URLs see the same objects."""
_publishing = threading.RLock()
_changing = threading.RLock()
_versions = itertools.count()


class MemoryStore(KeyValueStore):
    """Atomic, since a journal could only outlive what it is meant to repair."""

    is_remote = waits = False
    is_atomic = True

    def __init__(self, url: str, options: object = None) -> None:
        super().__init__(url)
        self.url = "memory://" + (url.partition("://")[2].strip("/") or "scratch")
        self._objects: MutableMapping[str, Value] = _objects
        self._writing = _changing

    def can_compare_and_swap(self) -> bool:
        return True

    def change_atomically(self, change: Callable[[KeyValueStore], None], message: str) -> None:
        draft = MemoryStore(self.url)
        written: dict[str, Value] = {}
        draft._objects, draft._writing = ChainMap(written, _objects), threading.RLock()
        with _changing:
            change(draft)
            with _publishing:
                _objects.update(written)

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        with _publishing:
            value = self._objects.get(self.describe(key))
        return value and Value(self._cut(key, value.data, part, limit), value.stat)

    def _stat(self, key: str, not_before: float = NOW) -> Stat | None:
        value = self._read(key, None, None)
        return value.stat if value else None

    def _list(self, folder: str, not_before: float = NOW) -> Listing:
        with _publishing:
            objects = [(address, value.stat) for address, value in self._objects.items()]
        return listing_of(self.describe(folder), objects)

    def _write(self, key: str, data: Bytes, expect: Expected) -> None:
        data = bytes(data)
        with self._writing:
            self._check_version(key, expect)
            stat = Stat(len(data), str(next(_versions)), time.time_ns())
            with _publishing:
                self._objects[self.describe(key)] = Value(data, stat)

    def _delete(self, key: str) -> None:
        with self._writing, _publishing:
            self._objects.pop(self.describe(key), None)
