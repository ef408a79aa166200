"""`memory://NAME`: scratch space that lasts as long as the process."""

import itertools
import threading
import time
from collections.abc import Callable

from fsmount.store.kv.base import Expected, KeyValueStore, listing_of
from fsmount.store.kv.streams import Body, in_memory
from fsmount.store.kv.values import NOW, Listing, Stat, Value

_objects: dict[str, Value] = {}
"""By address, so that two stores with overlapping URLs see the same objects."""
_publishing = threading.RLock()
_changing = threading.RLock()
_versions = itertools.count()


class MemoryStore(KeyValueStore):
    """Atomic, since a journal could only outlive what it is meant to repair."""

    is_remote = waits = False
    is_atomic = deletes_by_version = True

    def __init__(self, url: str, options: object = None) -> None:
        super().__init__(url)
        self.url = "memory://" + (url.partition("://")[2].strip("/") or "scratch")
        self._draft: dict[str, Value | None] | None = None
        """In a draft, what has been written, and None for what has been deleted."""
        self._writing = _changing

    def can_compare_and_swap(self) -> bool:
        return True

    def change_atomically(self, change: Callable[[KeyValueStore], None], message: str) -> None:
        draft = MemoryStore(self.url)
        draft._draft, draft._writing = {}, threading.RLock()
        with _changing:
            change(draft)
            self._publish(draft._draft)

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        with _publishing:
            address = self.describe(key)
            value = (self._draft or {}).get(address, _objects.get(address))
        return value and Value(self._cut(key, value.data, part, limit), value.stat)

    def _stat(self, key: str, not_before: float = NOW) -> Stat | None:
        value = self._read(key, None, None)
        return value.stat if value else None

    def _list(self, folder: str, not_before: float = NOW) -> Listing:
        with _publishing:
            values = {**_objects, **(self._draft or {})}
        objects = [(address, value.stat) for address, value in values.items() if value]
        return listing_of(self.describe(folder), objects)

    def _write(self, key: str, data: Body, expect: Expected) -> str | None:
        data = bytes(in_memory(data))
        with self._writing:
            self._check_version(key, expect)
            stat = Stat(len(data), str(next(_versions)), time.time_ns())
            self._publish({self.describe(key): Value(data, stat)})
        return stat.version

    def _delete(self, key: str) -> None:
        with self._writing:
            self._publish({self.describe(key): None})

    def _delete_version(self, key: str, expect: str | None) -> None:
        with self._writing:
            super()._delete_version(key, expect)

    def _publish(self, changes: dict[str, Value | None]) -> None:
        with _publishing:
            if self._draft is not None:
                self._draft.update(changes)
                return
            for address, value in changes.items():
                if value:
                    _objects[address] = value
                else:
                    _objects.pop(address, None)
