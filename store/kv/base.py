"""Bytes with versions: what every store offers."""

import abc
import contextlib
import contextvars
import copy
import enum
import functools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal, NamedTuple, Self

from fsmount.store.errors import (
    ConflictError,
    EngineError,
    NotWritableError,
    OtherSizeError,
    StalledError,
    StoreError,
)
from fsmount.store.kv.ranges import LARGEST_REQUEST_BYTES, Plan
from fsmount.store.kv.streams import PIECE_BYTES, Body, Stream
from fsmount.store.kv.values import DIGEST_MARK, NOW, Answer, ByteRange, Bytes, Listing, Stat, Value
from fsmount.store.location import Location, is_plain_name, join, public_url, server_of
from fsmount.store.runtime import evidence
from fsmount.store.runtime.jobs import current_job
from fsmount.store.runtime.memory import Allowance
from fsmount.store.runtime.workers import WAITING_THREADS

PROBE_PREFIX = ".fsmount-probe-"
MOST_BYTES_IN_PASSING = 64 << 20
_MOST_ATTEMPTS = 200
_LONGEST_PAUSE_SECONDS = 0.25


Answers = list[Answer]
"""Within a store, `list` is one of its methods."""


class _Anything(enum.Enum):
    ANYTHING = enum.auto()


ANYTHING: Final = _Anything.ANYTHING
Expected = str | None | Literal[_Anything.ANYTHING]
"""What a write may replace: that version, nothing (None), or whatever is there."""


class Intent(NamedTuple):
    """A write or deletion that a commit is about to make."""

    key: str
    size: int
    freed: int = 0
    """The bytes that are given back once it is made."""
    like: str | None = None
    """The object whose owner and permissions it is to have, if not those of its neighbours."""
    is_new: bool = False
    """Nothing will be there by then."""
    is_deletion: bool = False


@dataclass(frozen=True)
class StoreOptions:
    timeout: float = 30.0
    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None
    anon: bool = False
    requester_pays: bool | str = False
    """On GCS, it may name the project to bill."""
    missing: frozenset[int] = frozenset({404})
    follow_links: bool = False
    allow_refs: tuple[str, ...] = ()
    ttl: float = 60.0
    cache_dir: Path | None = None
    cache_size: int | None = None
    requests: int | None = None


class KeyValueStore(abc.ABC):
    """Disks, buckets and servers differ, but all can give bytes and say which version they were.

    Keys are `/`-separated and relative; the empty key is the source itself.
    Only a definite "not found" gives None. Every other failure raises `StoreError`.
    A store that remembers answers gives only those that were true at the monotonic time
    `not_before` or later.
    """

    is_remote = True
    """Fetching twice is costly."""

    waits = True
    """Requests mostly wait, so many should be in flight: this many."""
    requests = WAITING_THREADS

    is_snapshot = False
    """All of its objects change together, and only for a caller who asks for something newer."""

    is_atomic = False
    """Writes go through `change_atomically`, and need no journal."""

    holds_any_object = True
    """Otherwise only Zarr's metadata and chunks."""

    deletes_by_version = False
    """Nothing can come between `delete`'s look at the version and the deletion."""

    swaps_absent_objects = False
    """A write that expects a version succeeds if the object has been deleted, as on MinIO."""

    lists_stored_sizes = False
    """A listing may give the size under a Content-Encoding, where a read gives decoded bytes."""

    unlisted_folders: frozenset[str] = frozenset()
    """Paths that can be entered, but that `list` leaves out so that `find` and `du` do too."""

    def __init__(self, url: str) -> None:
        self.url = public_url(url).rstrip("/") or "/"
        self.settings: dict[str, str] = {}
        """The `StoreOptions`, none of them secret, that are needed to find this store again."""
        self.login = ""
        """A digest of what `url` leaves out, where that can change what the server answers."""
        self.ignores_conditions = False
        self._in_passing = Allowance(MOST_BYTES_IN_PASSING)
        """For whole objects that a poor server makes us fetch, though no caller wants them."""
        self.traffic: Counter[str] = Counter()
        self._traffic_lock = threading.Lock()

    def read(
        self,
        key: str,
        part: slice | None = None,
        *,
        limit: int | None = None,
        not_before: float = NOW,
    ) -> Value | None:
        """The object, or `part` of it: `slice(a, b)`, or `slice(-n, None)` for its last bytes.

        A part that runs over the end is clipped. More than `limit` bytes is an error.
        """
        current_job().before_waiting()
        value = self._read(check_key(key), part, limit, not_before)
        self._note(key, value.stat if value else None, len(value.data) if value else 0)
        return value

    def read_many(
        self,
        ranges: Sequence[ByteRange],
        *,
        limit: int | None = None,
        not_before: float = NOW,
        usual_size: int = 0,
    ) -> Answers:
        """Neighbours share a request, large ranges take several, and all are in flight together.

        `usual_size` is about how large the whole objects among them are. The caller tells its
        evidence what it makes of the answers.
        """
        current_job().before_waiting()
        if usual_size > 2 * LARGEST_REQUEST_BYTES and self._splits_objects:
            return self._read_large(ranges, limit, not_before)
        if not any(each.of for each in ranges):
            return self._fetch_all(ranges, limit, not_before)
        plan = Plan(ranges, limit, self.describe, splits=self._splits_objects)
        answers = self._fetch_all(plan.requests, None if plan.is_pinned else limit, not_before)
        check = functools.partial(self._require_version, not_before=not_before)
        return plan.deal(list(map(check, plan.requests, answers)))

    def stat(self, key: str, *, not_before: float = NOW) -> Stat | None:
        current_job().before_waiting()
        stat = self._stat(check_key(key), not_before)
        self._note(key, stat, 0)
        return stat

    def stat_many(self, keys: Sequence[str], *, not_before: float = NOW) -> Answers:
        def look(key: str) -> Value | None:
            stat = self.stat(key, not_before=not_before)
            return Value(b"", stat) if stat else None

        return self._answer_all([functools.partial(look, key) for key in keys])

    def stat_again(self, seen: Sequence[tuple[str, str | None]], not_before: float) -> Answers:
        """For keys and their earlier fingerprints, stats that can be compared with those."""

        def trace(key: str, known: str) -> Value | None:
            with self._in_passing.reserve(int(known[1:].partition(" ")[0])):
                value = self.read(key, not_before=not_before)
                return value and Value(b"", value.stat.traceable(value.data))

        traces = {
            number: functools.partial(trace, key, known)
            for number, (key, known) in enumerate(seen)
            if known and known.startswith(DIGEST_MARK)
        }
        others = [key for number, (key, _) in enumerate(seen) if number not in traces]
        stats = iter(self.stat_many(others, not_before=not_before))
        traced = iter(self._answer_all(list(traces.values())))
        return [next(traced if number in traces else stats) for number in range(len(seen))]

    def list_below(self, folder: str, most: int) -> dict[str, int] | None:
        """The time of each thing but bystanders, at any depth. None if over `most`, or if we
        cannot list. The folder's own time, if it has one, is under its key.
        """
        return None

    def some_names(self, folder: str, most: int) -> Sequence[str]:
        """A sample of what a disk has directly in `folder`, however much that is."""
        return ()

    def objects_below(self, folder: str) -> dict[str, Stat]:
        """By key, at any depth: all that has to go for the folder to be gone."""
        if (listing := self.list(folder)) is None:
            raise NotWritableError(f"cannot list {self.describe(folder)} to see what is there")
        found = {join(folder, name): stat for name, stat in listing.files.items()}
        for name in listing.folders:
            found |= self.objects_below(join(folder, name))
        return found

    def nearest_folder(self, key: str) -> tuple[str, int] | None:
        """The deepest that exists above `key`, and when a name in it last came or went."""
        return None

    def surroundings(self) -> "tuple[KeyValueStore, str] | None":
        """The whole disk, bucket or archive, and this store's key in it. None if it has no listing.

        What lies above a source can decide what the source is. None of it is ever shown.
        """
        return None

    def _widened(self, key: str) -> Self:
        """A twin that shares our connections and counts, under the URL of which ours is `key`."""
        wide = copy.copy(self)
        wide.url = self.url.removesuffix(key).rstrip("/") or "/"
        return wide

    def stream(self, key: str, stat: Stat) -> Stream:
        """That version of the object. Its pieces raise `ConflictError` once it has gone."""

        def pieces() -> Iterator[Bytes]:
            for start in range(0, stat.size, PIECE_BYTES):
                part = slice(start, min(start + PIECE_BYTES, stat.size))
                yield self.read_many([ByteRange(key, part, stat)])[0].checked().data

        return Stream(stat.size, pieces)

    def link(self, key: str, stat: Stat, path: Path) -> bool:
        """Give that version a second name, which outlasts its replacement, if that is free."""
        return False

    def link_back(self, key: str, path: Path, *, expect: str | None) -> bool:
        """As `write`, of what `link` kept, and needing no room. False if it cannot be done."""
        return False

    def distrust(self, folder: str) -> None:
        """Something in it has changed, so what outlasts this process must be checked again."""

    def list(self, folder: str, *, not_before: float = NOW) -> Listing | None:
        """What is directly in `folder` (nothing, if it is absent), or None if we cannot list."""
        current_job().before_waiting()
        listing = self._list(check_key(folder), not_before)
        evidence.observe_unversioned()
        self._count_request()
        if listing:
            listing.folders = {name for name in listing.folders if is_plain_name(name)}
            listing.files = {n: s for n, s in listing.files.items() if is_plain_name(n)}
        return listing

    def write(self, key: str, data: Body, *, expect: Expected = ANYTHING) -> str | None:
        """Replace the object, whole and durably, or raise `ConflictError`. Gives any new version.

        No failure proves that the write did not land: a retry may have collided with itself.
        """
        expect = ANYTHING if self.ignores_conditions else expect
        version = self._write(check_key(key), data, expect)
        self._count_request(bytes_written=len(data))
        return version

    def create(self, key: str, data: Body) -> None:
        """As `write` over nothing, and safe also from programs that take none of our locks."""
        self.write(key, data, expect=None)

    def writing_together(self) -> AbstractContextManager[None]:
        """What this thread writes meanwhile need be durable only at the end."""
        return contextlib.nullcontext()

    def delete(self, key: str, *, expect: Expected = ANYTHING) -> None:
        """An absent key is no error, unless a version is expected."""
        if expect is ANYTHING or self.ignores_conditions:
            self._delete(check_key(key))
        else:
            self._delete_version(check_key(key), expect)
        self._count_request()

    def delete_empty_folders(self, folder: str) -> bool:
        """Those at or below `folder`, where a store has such things. Whether there were any."""
        return False

    def check_intents(self, intents: Sequence[Intent]) -> bool:
        """Raises if one is bound to be refused. False if there is room only for one at a time."""
        return True

    def note_array(self, folder: str, *, is_empty: bool) -> None:
        """Chunks are about to be written below it, and new ones are to be like those there."""

    def traits_of(self, keys: Sequence[str]) -> dict[str, str]:
        """What the store keeps of each beside its bytes, such as an ACL, as text for a journal."""
        return {}

    def give_traits(self, key: str, traits: str) -> None:
        """For the object that is about to be made there, in place of its neighbours'."""

    def allow_writes(self, *, single_writer: bool) -> None:
        """Call once before writing. Raises unless writers are safe from each other."""
        self.ignores_conditions = not self.can_compare_and_swap()
        if self.ignores_conditions and not single_writer:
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
        return join(self.url, key) if self.url != "/" else f"/{key}"

    @property
    def _splits_objects(self) -> bool:
        return self.is_remote

    def _fetch_all(
        self, ranges: Sequence[ByteRange], limit: int | None, not_before: float
    ) -> Answers:
        """A request for each, whatever its version. A store may be quicker at it."""
        read = functools.partial(self.read, limit=limit, not_before=not_before)
        return self._answer_all([functools.partial(read, key, part) for key, part, _ in ranges])

    def _answer_all(self, questions: Sequence[Callable[[], Value | None]]) -> Answers:
        if not self.waits:
            return list(map(answer_to, questions))
        try:
            asked = [
                self._threads.submit(contextvars.copy_context().run, answer_to, question)
                for question in questions
            ]
        except RuntimeError:  # Python is exiting, and a last write needs us
            return list(map(answer_to, questions))
        return [future.result() for future in asked]

    @functools.cached_property
    def _threads(self) -> ThreadPoolExecutor:
        """For a client that can only block. They end with the store."""
        return ThreadPoolExecutor(self.requests, "store")

    def _require_version(self, asked: ByteRange, answer: Answer, not_before: float) -> Answer:
        key, part, version = asked
        if version is None or isinstance(answer.error, StalledError):
            return answer
        if answer.error:  # an object that shrank refuses the range
            (now,) = self.stat_many([key], not_before=not_before if self.is_snapshot else NOW)
            if now.error or version.is_of(now.stat):
                return answer
        elif version.is_of(answer.stat):
            wanted = part.stop - part.start if part else version.size
            if len(answer.data) == wanted:
                return answer
            cause = f"got {len(answer.data)} of {wanted} bytes"
            return Answer.failed(StoreError(f"{self.describe(key)}: {cause}"))
        return Answer.failed(self._conflict(key, version, answer.stat))

    def _conflict(self, key: str, wanted: Stat, found: Stat | None) -> ConflictError:
        if found and wanted.version and wanted.version == found.version:
            cause = f"has {found.size} bytes, and not the {wanted.size} that were listed"
            return OtherSizeError(f"{self.describe(key)} {cause}", found.size)
        return ConflictError(f"{self.describe(key)} changed while being read")

    def _read_large(
        self, ranges: Sequence[ByteRange], limit: int | None, not_before: float
    ) -> Answers:
        """One connection is slow. The start of an object says how much more there is to ask for."""
        read = functools.partial(self.read_many, limit=limit, not_before=not_before)
        start = slice(0, LARGEST_REQUEST_BYTES)
        answers = read([each if each.part else ByteRange(each.key, start) for each in ranges])
        for number, (asked, first) in enumerate(zip(ranges, answers, strict=True)):
            if asked.part or isinstance(first.error, StalledError):
                continue
            if first.stat and len(first.data) < first.stat.size <= (limit or first.stat.size):
                rest = slice(len(first.data), first.stat.size)
                (more,) = read([ByteRange(asked.key, rest, first.stat)])
                first = (
                    more if more.error else first._replace(data=b"".join([first.data, more.data]))
                )
            # It was replaced meanwhile, or is empty, gzipped by its server or over the limit.
            if first.error or (first.stat and len(first.data) < first.stat.size):
                (first,) = read([asked])
            answers[number] = first
        return answers

    @abc.abstractmethod
    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None: ...

    @abc.abstractmethod
    def _stat(self, key: str, not_before: float = NOW) -> Stat | None: ...

    @abc.abstractmethod
    def _list(self, folder: str, not_before: float = NOW) -> Listing | None: ...

    def _write(self, key: str, data: Body, expect: Expected) -> str | None:
        raise NotWritableError(f"{self.url} is a read-only kind of store")

    def _delete(self, key: str) -> None:
        raise NotWritableError(f"nothing can be deleted from {self.url}")

    def _delete_version(self, key: str, expect: str | None) -> None:
        self._check_version(key, expect)
        self._delete(key)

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
        if gathered := evidence.gathering.get():
            gathered.observe_all(self, {key: stat})
        self._count_request(bytes_read=nbytes)

    def _count_request(self, requests: int = 1, **amounts: int) -> None:
        self._count(requests=requests, **amounts)
        current_job().note_progress()

    def _count(self, **amounts: int) -> None:
        with self._traffic_lock:
            for what, amount in amounts.items():
                self.traffic[what] += amount


def answer_to(question: Callable[[], Value | None]) -> Answer:
    seen = evidence.Evidence()
    try:
        current_job().check()
        value = evidence.gather(seen, question)
    except EngineError as error:
        return Answer.failed(error)
    if value is None:
        return Answer(b"", None, seen.checked_at)
    return Answer(value.data, value.stat, seen.checked_at)


_NO_NAMES = frozenset({"", ".", ".."})


def is_key(key: str) -> bool:
    return not key or ("\0" not in key and _NO_NAMES.isdisjoint(key.split("/")))


def check_key(key: str) -> str:
    if not is_key(key):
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
