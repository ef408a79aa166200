"""For each object of one store, the kept commits that changed it."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fsmount.store.kv.base import KeyValueStore
from fsmount.store.location import join
from fsmount.store.writing.history.places import Places
from fsmount.store.writing.history.recorded import changes_in, find_key
from fsmount.store.writing.transactions.journal import Record
from fsmount.store.writing.transactions.ledger import Entry, History


class Touch(NamedTuple):
    entry: Entry
    record: Record
    version: str | None
    """The one that it left, if known."""
    shard_of: str | None
    """The array's path, if it changed chunks of a shard."""


@dataclass
class _Contents:
    """Of one journal."""

    by_key: dict[str, list[Touch]] = field(default_factory=lambda: defaultdict(list))
    children: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    listed: dict[str, dict[str, str]] = field(default_factory=dict)


class Touches:
    """It reads a journal only once, and only when its entry names a place that is asked for."""

    def __init__(self, history: History, store: KeyValueStore) -> None:
        self._history, self._store = history, store
        self._stamp: Any = None
        self._lock = threading.Lock()
        self._contents: dict[str, _Contents] = {}
        self.places = Places(store.location(), [])

    def update(self) -> Places:
        """As they are now."""
        if (stamp := self._history.stamp()) != self._stamp:
            with self._lock:
                if stamp != self._stamp:
                    entries = self._history.entries([self._store])
                    kept = self._contents.keys() & {entry.name for entry in entries}
                    self._contents = {name: self._contents[name] for name in kept}
                    self.places, self._stamp = Places(self._store.location(), entries), stamp
        return self.places

    def of(self, key: str, entries: Iterable[Entry]) -> Iterator[list[Touch]]:
        """The changes of each entry that has any. Journals are read as the caller goes on."""
        return filter(None, (self._read(entry).by_key.get(key) for entry in entries))

    def has(self, key: str) -> bool:
        return any(self.of(key, self.places.over(key)))

    def children(self, folder: str) -> set[str]:
        """The names in it that lead to something which a commit has changed."""
        inner = (self._read(entry).children.get(folder, ()) for entry in self.places.over(folder))
        return self.places.children(folder).union(*inner)

    def last_ended_ns(self, folder: str) -> int:
        """Of the commits that changed something in it."""
        over = (e for e in reversed(self.places.over(folder)) if folder in self._read(e).children)
        found = filter(None, [self.places.last_below(folder), next(over, None)])
        return max((entry.ended_ns for entry in found), default=0)

    def listed(self, entry: Entry) -> dict[str, dict[str, str]]:
        """By an array's path, the versions that its objects had at that commit's end."""
        return self._read(entry).listed

    def _read(self, entry: Entry) -> _Contents:
        if (contents := self._contents.get(entry.name)) is None:
            with self._lock:
                contents = self._contents.get(entry.name) or self._index(entry)
                self._contents[entry.name] = contents
        return contents

    def _index(self, entry: Entry) -> _Contents:
        contents = _Contents()
        with self._history.journal_of(entry) as journal:
            for number, versions in journal.listed.items():
                target = journal.header["targets"][number]
                if array := find_key([self._store], target, top := target["path"]):
                    contents.listed[array[1]] = {
                        join(array[1], key.removeprefix(top).lstrip("/")): version
                        for key, version in versions.items()
                    }
            for record in changes_in(journal):
                target = journal.header["targets"][record.target]
                if not (found := find_key([self._store], target, record.key)):
                    continue
                is_shard = record.kind == "chunks" and target["is_sharded"]
                array = find_key([self._store], target, target["path"]) if is_shard else None
                version, key = journal.done.get(record.offset), found[1]
                touch = Touch(entry, journal.as_made(record), version, array[1] if array else None)
                contents.by_key[key].append(touch)
                while key:
                    key, _, name = key.rpartition("/")
                    contents.children[key].add(name)
        return contents
