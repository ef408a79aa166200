"""For each object of one store, the kept commits that changed it."""

import threading
from collections import defaultdict
from typing import Any, NamedTuple

from fsmount.store.kv.base import KeyValueStore
from fsmount.store.location import join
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


class Touches:
    """It reads the journals only when asked, and each only once."""

    def __init__(self, history: History, store: KeyValueStore) -> None:
        self._history, self._store = history, store
        self._stamp: Any = None
        self._lock = threading.Lock()
        self._entries: list[Entry] = []
        self._indexed: set[int] = set()
        self.by_key: dict[str, list[Touch]] = {}
        """Oldest first."""
        self.children: dict[str, set[str]] = defaultdict(set)
        """The names in each folder that lead to one of those keys."""
        self.folder_times: dict[str, int] = {}
        """When the last commit below each folder ended."""
        self.listed: dict[int, dict[str, dict[str, str]]] = {}
        """By an entry's number and an array's path, the versions that its objects then had."""

    def entries(self) -> list[Entry]:
        """As they are now."""
        if (stamp := self._history.stamp()) != self._stamp:
            self._entries, self._stamp = self._history.entries([self._store]), stamp
        return self._entries

    def update(self) -> None:
        entries = self.entries()
        with self._lock:
            if entries and len(self._indexed) > 2 * len(entries):  # most have been evicted
                first = entries[0].number
                kept = {
                    k: [t for t in ts if t.entry.number >= first] for k, ts in self.by_key.items()
                }
                self.by_key = {key: touches for key, touches in kept.items() if touches}
                self.listed = {n: listed for n, listed in self.listed.items() if n >= first}
                self._indexed = {number for number in self._indexed if number >= first}
            for entry in entries:
                if entry.number not in self._indexed:
                    self._add(entry)
                    self._indexed.add(entry.number)

    def _add_listing(self, entry: Entry, target: dict[str, Any], versions: dict[str, str]) -> None:
        if array := find_key([self._store], target, target["path"]):
            below = {key.removeprefix(target["path"]).lstrip("/"): v for key, v in versions.items()}
            listed = {join(array[1], key): version for key, version in below.items()}
            self.listed.setdefault(entry.number, {})[array[1]] = listed

    def _add(self, entry: Entry) -> None:
        with self._history.journal_of(entry) as journal:
            for number, versions in journal.listed.items():
                self._add_listing(entry, journal.header["targets"][number], versions)
            for record in changes_in(journal):
                target = journal.header["targets"][record.target]
                if not (found := find_key([self._store], target, record.key)):
                    continue
                is_shard = record.kind == "chunks" and target["is_sharded"]
                array = find_key([self._store], target, target["path"]) if is_shard else None
                version, key = journal.done.get(record.offset), found[1]
                touch = Touch(entry, journal.as_made(record), version, array[1] if array else None)
                self.by_key[key] = [*self.by_key.get(key, ()), touch]
                while key:
                    key, _, name = key.rpartition("/")
                    self.children[key].add(name)
                    self.folder_times[key] = entry.ended_ns
