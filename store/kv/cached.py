"""A remote store behind the disk cache.

Bytes are kept under their object's version, so they are never wrong, only unwanted. What can go
stale is each key's sighting: the version last seen there, and when.
"""

import contextlib
import json
import math
import re
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace

from fsmount.store.errors import StalledError, StoreError
from fsmount.store.kv.base import Bytes, Expected, KeyValueStore, Listing, Stat, StoreOptions, Value
from fsmount.store.kv.disk_cache import DEFAULT_SIZE, DiskCache, default_folder
from fsmount.store.kv.layer import Layer, ask_below, note_age
from fsmount.store.location import join
from fsmount.store.runtime.evidence import gathering
from fsmount.store.runtime.jobs import current_job

_METADATA = re.compile(r"(^|/)([._][^/]*|info|[^/]*\.(json|xml))$")
_MOST_DOUBTS = 1000


@dataclass(frozen=True)
class _Sighting:
    stat: Stat | None
    seen_at: float
    """By the wall clock, as it outlives the process."""
    tag: str = ""
    """What the object's bytes are filed under."""
    is_in_doubt: bool = False
    """Absent, but perhaps only because the whole bucket was."""


class CachedStore(Layer):
    def __init__(self, below: KeyValueStore, options: StoreOptions, secrets: str = "") -> None:
        """`secrets` are the parts that `below.url` omits. They go into hashed names only."""
        super().__init__(below)
        self._ttl = options.ttl
        self._scope = [below.settings, secrets, sorted(options.missing)]
        self._doubts: dict[str, _Sighting] = {}
        self._doubts_lock = threading.Lock()
        for count in ("hits", "misses", "bytes_read", "failures"):
            self.traffic[f"disk_cache_{count}"] += 0  # so that status shows it from the start
        size = DEFAULT_SIZE if options.cache_size is None else options.cache_size
        self.traffic["disk_cache_size"] = size
        folder = options.cache_dir or default_folder()
        self._disk = DiskCache(folder, size, on_failure=lambda: self._count(disk_cache_failures=1))

    def allow_writes(self, *, single_writer: bool) -> None:
        """From now on every version is asked for, so that no commit rests on a stale one."""
        self.below.allow_writes(single_writer=single_writer)
        self._ttl = 0

    def can_compare_and_swap(self) -> bool:
        return self.below.can_compare_and_swap()

    def _read(self, key: str, part: slice | None, limit: int | None) -> Value | None:
        known = self._recall(key)
        if known and known.stat is None and not known.is_in_doubt and self._trust(known.seen_at):
            return None
        if known and known.stat:
            data = self._disk.get(self._bytes_name(key, known, part))
            if data is not None and self._is_current(key, known):
                self._check_size(key, len(data), limit)
                self._count(disk_cache_hits=1, disk_cache_bytes_read=len(data))
                return Value(data, known.stat)
        # A miss is in doubt because the whole bucket may have been gone. Finding this object
        # shows that it is there, which settles misses beside it, such as this name without `.gz`.
        doubts = self._doubts_where(lambda missed: key.startswith(_folder_of(missed)))
        asked_at = time.time()
        try:
            value = ask_below(lambda: self.below.read(key, part, limit=limit))
        except StoreError as error:
            if part and known and not isinstance(error, StalledError):
                with contextlib.suppress(StoreError):  # it may have shrunk below the range
                    self._look(key, known)
            raise
        seen = self._record(key, value.stat if value else None, asked_at, known)
        if value:
            self._count(disk_cache_misses=1)
            self._disk.put(self._bytes_name(key, seen, part), value.data)
            self._settle(doubts, were_real=True)
        elif seen.is_in_doubt:
            with self._doubts_lock:
                self._doubts[key] = seen
                if len(self._doubts) > _MOST_DOUBTS:
                    del self._doubts[next(iter(self._doubts))]
        return value

    def _stat(self, key: str) -> Stat | None:
        """A missing chunk is followed by a look at its array's metadata, which must be real.

        Only when that finds something may the chunk's absence be believed later.
        """
        doubts = {}
        if _METADATA.search(key):
            doubts = self._doubts_where(lambda missed: missed.startswith(_folder_of(key)))
        known = self._recall(key)
        if known and not doubts and self._trust(known.seen_at):
            return known.stat
        stat = self._look(key, known).stat
        self._settle(doubts, were_real=stat is not None)
        return stat

    def _doubts_where(self, is_relevant: Callable[[str], bool]) -> dict[str, _Sighting]:
        with self._doubts_lock:
            return {key: miss for key, miss in self._doubts.items() if is_relevant(key)}

    def _settle(self, doubts: dict[str, _Sighting], *, were_real: bool) -> None:
        for key, miss in doubts.items():
            if were_real and self._doubts.get(key) is miss and self._recall(key) == miss:
                self._keep(key, replace(miss, is_in_doubt=False))
            with self._doubts_lock:
                if self._doubts.get(key) is miss:
                    del self._doubts[key]

    def _list(self, folder: str) -> Listing | None:
        name = self._name("listing", folder)
        if content := self._disk.get(name):
            seen_at, folders, files, modified_ns = json.loads(bytes(content))
            if self._trust(seen_at):
                if folders is None:
                    return None
                return Listing(set(folders), {n: Stat(*s) for n, s in files.items()}, modified_ns)
        asked_at = time.time()
        listing = ask_below(lambda: self.below.list(folder))
        found = listing or Listing()
        files = {child: astuple(stat) for child, stat in found.files.items()}
        record = [asked_at, listing and sorted(found.folders), files, found.modified_ns]
        self._disk.put(name, json.dumps(record).encode())
        # A plain file is opened at its listed version, so no older one may be believed.
        for child, stat in found.files.items():
            known = self._recall(key := join(folder, child))
            if known and known.stat != stat:
                self._record(key, stat, asked_at, None)
            current_job().note_progress()
        return listing

    def _write(self, key: str, data: Bytes, expect: Expected) -> None:
        try:
            self.below.write(key, data, expect=expect)
        finally:
            self._forget(key)

    def _delete(self, key: str) -> None:
        try:
            self.below.delete(key)
        finally:
            self._forget(key)

    def _forget(self, key: str) -> None:
        self._disk.remove(self._name("sighting", key))
        while key:
            key = key.rpartition("/")[0]
            self._disk.remove(self._name("listing", key))

    def _trust(self, seen_at: float) -> bool:
        """Whether something seen then may be given as it is. If so, its age goes on record."""
        if self._ttl == math.inf:
            return True
        age, evidence = time.time() - seen_at, gathering.get()
        true_at = time.monotonic() - age
        if not 0 <= age < self._ttl or (evidence and true_at < evidence.not_before):
            return False
        note_age(true_at)
        return True

    def _is_current(self, key: str, known: _Sighting) -> bool:
        return self._trust(known.seen_at) or self._look(key, known).tag == known.tag

    def _look(self, key: str, known: _Sighting | None) -> _Sighting:
        asked_at = time.time()
        return self._record(key, ask_below(lambda: self.below.stat(key)), asked_at, known)

    def _record(
        self, key: str, stat: Stat | None, asked_at: float, known: _Sighting | None
    ) -> _Sighting:
        if stat is None:
            was_sure = known and known.stat is None and not known.is_in_doubt
            seen = _Sighting(None, asked_at, is_in_doubt=not (was_sure or _METADATA.search(key)))
        elif tag := _reliable_tag(stat, asked_at):
            seen = _Sighting(stat, asked_at, tag)
        elif known and known.stat == stat and self._trust(known.seen_at):
            return known
        else:
            seen = _Sighting(stat, asked_at, uuid.uuid4().hex)
        # With no `ttl` a later time alone is of no use to us, and not worth a write.
        if self._ttl or known is None or stat is None or replace(known, seen_at=asked_at) != seen:
            self._keep(key, seen)
        return seen

    def _keep(self, key: str, seen: _Sighting) -> None:
        self._disk.put(self._name("sighting", key), json.dumps(astuple(seen)).encode())

    def _recall(self, key: str) -> _Sighting | None:
        if content := self._disk.get(self._name("sighting", key)):
            stat, *rest = json.loads(bytes(content))
            return _Sighting(stat and Stat(*stat), *rest)
        return None

    def _bytes_name(self, key: str, seen: _Sighting, part: slice | None) -> str:
        return self._name("bytes", key, seen.tag, part and [part.start, part.stop])

    def _name(self, kind: str, key: str, *details: object) -> str:
        return json.dumps([kind, self.describe(key), self._scope, details], default=int)


def _folder_of(key: str) -> str:
    return key[: key.rfind("/") + 1]


def _reliable_tag(stat: Stat, seen_at: float) -> str | None:
    """Lacking a version, size and time will do once no write can fall in the same clock tick."""
    if stat.has_reliable_version(seen_at):
        return f"{stat.size} {stat.version}"
    if stat.is_settled(seen_at):
        return f"{stat.size} at {stat.modified_ns}"
    return None
