"""Bytes with versions: what every store offers."""

import abc
import enum
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Literal

from fsmount.store.errors import ConflictError, NotWritableError, StalledError, StoreError
from fsmount.store.location import Location, is_plain_name, join, public_url, server_of
from fsmount.store.runtime import evidence
from fsmount.store.runtime.jobs import current_job

PROBE_PREFIX = ".fsmount-probe-"
_MOST_ATTEMPTS = 200
_LONGEST_PAUSE_SECONDS = 0.25

Bytes = bytes | bytearray | memoryview

_SETTLED_AFTER_SECONDS = 60


@dataclass(slots=True)
class Stat:
    size: int
    version: str | None
    """Changes whenever the bytes do. None if the store has nothing that reliable."""
    modified_ns: int

    def is_of(self, other: "Stat | None") -> bool:
        """A listing and a GET can round the same time differently, so a version comes first."""
        if other and self.version:
            return (self.version, self.size) == (other.version, other.size)
        return self == other

    def is_settled(self, seen_at: float) -> bool:
        """Whether any write after that wall-clock time is bound to change `modified_ns`."""
        return 0 < self.modified_ns < (seen_at - _SETTLED_AFTER_SECONDS) * 1e9

    def has_reliable_version(self, seen_at: float) -> bool:
        """nginx makes its ETag of the size and the second, so two writes can share one."""
        if self.version and self.version.endswith(f'-{self.size:x}"'):
            has_second = f'"{self.modified_ns // 10**9:x}-' in self.version
            return not has_second or self.is_settled(seen_at)
        return self.version is not None


@dataclass(slots=True)
class Value:
    data: Bytes
    stat: Stat
    """Of the whole object, also when `data` is a range of it."""


@dataclass(slots=True)
class Listing:
    folders: set[str] = field(default_factory=set)
    files: dict[str, Stat] = field(default_factory=dict)
    modified_ns: int = 0
    """Of the folder itself, where stores have such a thing."""


class _Anything(enum.Enum):
    ANYTHING = enum.auto()


ANYTHING: Final = _Anything.ANYTHING
Expected = str | None | Literal[_Anything.ANYTHING]
"""What a write may replace: that version, nothing (None), or whatever is there."""


@dataclass(frozen=True)
class StoreOptions:
    timeout: float = 30.0
    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None
    anon: bool = False
    missing: frozenset[int] = frozenset({404})
    follow_links: bool = False
    ttl: float = 60.0
    cache_dir: Path | None = None
    cache_size: int | None = None


class KeyValueStore(abc.ABC):
    """Disks, buckets and servers differ, but all can give bytes and say which version they were.

    Keys are `/`-separated and relative; the empty key is the source itself.
    Only a definite "not found" gives None. Every other failure raises `StoreError`.
    """

    is_remote = True
    """Requests mostly wait, and fetching twice is costly."""

    is_atomic = False
    """Writes go through `change_atomically`, and need no journal."""

    unlisted_folders: frozenset[str] = frozenset()
    """Paths that can be entered, but that `list` leaves out so that `find` and `du` do too."""

    def __init__(self, url: str) -> None:
        self.url = public_url(url).rstrip("/") or "/"
        self.settings: dict[str, str] = {}
        """The `StoreOptions`, none of them secret, that are needed to find this store again."""
        self.login = ""
        """A digest of what `url` leaves out, where that can change what the server answers."""
        self._ignores_conditions = False
        self.traffic: Counter[str] = Counter()
        self._traffic_lock = threading.Lock()

    def read(
        self, key: str, part: slice | None = None, *, limit: int | None = None
    ) -> Value | None:
        """The object, or `part` of it: `slice(a, b)`, or `slice(-n, None)` for its last bytes.

        A part that runs over the end is clipped. More than `limit` bytes is an error.
        """
        current_job().before_waiting()
        value = self._read(check_key(key), part, limit)
        self._note(key, value.stat if value else None, len(value.data) if value else 0)
        return value

    def read_version(self, key: str, span: range, stat: Stat, limit: int | None = None) -> Bytes:
        """Part of the version that `stat` describes. `ConflictError` if that has been replaced."""
        part = slice(span.start, span.stop) if len(span) < stat.size else None
        try:
            value = self.read(key, part, limit=limit) if span else Value(b"", stat)
        except StoreError as error:  # an object that shrank refuses the range
            if isinstance(error, StalledError) or stat.is_of(self.stat(key)):
                raise
            value = None
        if value is None or not stat.is_of(value.stat) or len(value.data) != len(span):
            raise ConflictError(f"{self.describe(key)} changed while being read")
        return value.data

    def read_siblings(
        self, stem: str, endings: Iterable[int], *, limit: int
    ) -> Sequence[Bytes | None]:
        """The objects whose keys are `stem` and a number. A store may be quicker at it."""
        values = (self.read(f"{stem}{ending}", limit=limit) for ending in endings)
        return [value.data if value else None for value in values]

    def stat(self, key: str) -> Stat | None:
        current_job().before_waiting()
        stat = self._stat(check_key(key))
        self._note(key, stat, 0)
        return stat

    def list(self, folder: str) -> Listing | None:
        """What is directly in `folder` (nothing, if it is absent), or None if we cannot list."""
        current_job().before_waiting()
        listing = self._list(check_key(folder))
        evidence.observe_unversioned()
        self._count_request()
        if listing:
            listing.folders = {name for name in listing.folders if is_plain_name(name)}
            listing.files = {n: s for n, s in listing.files.items() if is_plain_name(n)}
        return listing

    def write(self, key: str, data: Bytes, *, expect: Expected = ANYTHING) -> None:
        """Replace the object, whole and durably, or raise `ConflictError`.

        No failure proves that the write did not land: a retry may have collided with itself.
        """
        self._write(check_key(key), data, ANYTHING if self._ignores_conditions else expect)
        self._count_request(bytes_written=len(data))

    def delete(self, key: str) -> None:
        """Whatever its version. An absent key is no error."""
        self._delete(check_key(key))
        self._count_request()

    def allow_writes(self, *, single_writer: bool) -> None:
        """Call once before writing. Raises unless writers are safe from each other."""
        self._ignores_conditions = not self.can_compare_and_swap()
        if self._ignores_conditions and not single_writer:
            raise NotWritableError(
                f"{self.url} cannot compare-and-swap, so writers could undo each other; "
                "add single_writer if nobody else writes to it"
            )

    def change_atomically(self, change: Callable[["KeyValueStore"], None], message: str) -> None:
        """Publish all that `change` writes to the store it is given, or none. It may run again."""
        raise NotWritableError(f"{self.url} cannot change several objects at once")

    def why_read_only(self, path: str) -> str | None:
        """Why nothing at `path` can be written, even after `allow_writes`."""
        return None

    def can_compare_and_swap(self) -> bool:
        """Whether `write` really honours `expect`. May write and delete a probe object."""
        return False

    def location(self, key: str = "") -> Location:
        return Location(self.describe(key), server_of(self.settings, self.login))

    def describe(self, key: str) -> str:
        """For messages only: objects on two servers can have the same description."""
        return join(self.url, key)

    @abc.abstractmethod
    def _read(self, key: str, part: slice | None, limit: int | None) -> Value | None: ...

    @abc.abstractmethod
    def _stat(self, key: str) -> Stat | None: ...

    @abc.abstractmethod
    def _list(self, folder: str) -> Listing | None: ...

    def _write(self, key: str, data: Bytes, expect: Expected) -> None:
        raise NotWritableError(f"{self.url} is a read-only kind of store")

    def _delete(self, key: str) -> None:
        raise NotWritableError(f"nothing can be deleted from {self.url}")

    def _check_size(self, key: str, size: int, limit: int | None) -> None:
        if limit is not None and size > limit:
            raise StoreError(f"{self.describe(key)} has {size} bytes; the limit is {limit}")

    def _check_version(self, key: str, expect: Expected) -> None:
        if expect is not ANYTHING:
            stat = self._stat(key)
            if (stat.version if stat else None) != expect:
                raise ConflictError(f"{self.describe(key)} was changed by someone else")

    def _cut(self, key: str, data: Bytes, part: slice | None, limit: int | None) -> Bytes:
        data = memoryview(data)[part] if part else data
        self._check_size(key, len(data), limit)
        return data

    def _note(self, key: str, stat: Stat | None, nbytes: int) -> None:
        evidence.observe(self, key, stat.version if stat else None)
        if stat and not stat.has_reliable_version(time.time()):
            evidence.observe_unversioned()
        self._count_request(bytes_read=nbytes)

    def _count_request(self, **amounts: int) -> None:
        self._count(requests=1, **amounts)
        current_job().note_progress()

    def _count(self, **amounts: int) -> None:
        with self._traffic_lock:
            for what, amount in amounts.items():
                self.traffic[what] += amount


_LEAVES_THE_SOURCE = re.compile(r"(?:^|/)\.\.?(?:/|\Z)|^/|//|/\Z|\0")


def check_key(key: str) -> str:
    if _LEAVES_THE_SOURCE.search(key):
        raise StoreError(f"{key!r} is not a path inside the source")
    return key


def listing_of(folder: str, objects: Iterable[tuple[str, Stat]]) -> Listing:
    """What is directly in `folder`, out of all of a store's keys."""
    listing, start = Listing(), folder and folder + "/"
    for key, stat in objects:
        if key.startswith(start):
            name, is_folder, _ = key.removeprefix(start).partition("/")
            if is_folder:
                listing.folders.add(name)
            else:
                listing.files[name] = stat
    return listing


def attempts(address: str, *, first_pause: float = 0.002) -> Iterator[int]:
    """For a compare-and-swap that others may win. It pauses between, and raises after the last."""
    for attempt in range(_MOST_ATTEMPTS):
        yield attempt
        time.sleep(random.uniform(0, min(first_pause * attempt**2, _LONGEST_PAUSE_SECONDS)))
    raise StoreError(f"{address} changes too often to be written")


@dataclass(frozen=True)
class Document:
    """A JSON object from the store."""

    content: dict[str, Any]
    key: str
    modified_ns: int
    nbytes: int = 0
