"""Keeping an array's chunks and its metadata together, while other programs may replace both."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from fsmount.store.arrays import marks
from fsmount.store.arrays.selection import Box
from fsmount.store.errors import AccessDeniedError, MetadataError, ReplacedError, VanishedError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import NOW, Answer, Document, Stat
from fsmount.store.location import join
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.evidence import gather
from fsmount.store.runtime.jobs import JobLock
from fsmount.store.runtime.news import MOST_SKEW_SECONDS, Redescription, as_monotonic

# A web server keeps the times of files that are moved into place, so old chunks prove little.
_RECHECK_SECONDS = 1.0
# A version that is made of the time and the size holds once that second is surely over.
_SAME_SECOND_SECONDS = 2.0


class _Need(NamedTuple):
    """From when the metadata must be known to be ours, for some chunks to be."""

    from_the_server: float = -math.inf
    as_kept: float = -math.inf
    """For those from a disk cache or a snapshot, which has the metadata that goes with them."""


class Described(Protocol):
    key: str
    shape: tuple[int, ...]
    path: str
    generation: "Generation"

    @property
    def chunk_meaning(self) -> str: ...

    def possible_keys(self) -> set[str]: ...


class Finder(Protocol):
    """All that an array knows of its catalog."""

    engine: Engine
    store: KeyValueStore

    def probe_afresh(self, path: str) -> object: ...

    def refresh(self, folder: str = "") -> None: ...


def is_near(store: KeyValueStore, engine: Engine) -> bool:
    """Whether a look for changes is cheap enough for every open. `ttl=never` forbids any."""
    return not (store.waits or store.is_snapshot or engine.ttl == math.inf)


class Generation:
    """Bytes mean nothing without the metadata that they were written under.

    A writer replaces the metadata before it writes chunks for it, or deletes it first. So a
    chunk is ours if the metadata is still ours after the chunk has come. Absence, too, counts
    only beside live metadata, as a vanished bucket also says "not found".
    """

    def __init__(
        self,
        catalog: Finder,
        path: str,
        document: Document,
        objects: int,
        array: Callable[[], Described],
    ) -> None:
        """The array has at most that many `objects` of chunks."""
        self.engine, self.store, self.path = catalog.engine, catalog.store, path
        self.location = self.store.location(path)
        self.news = self.engine.news_of(self.location)
        self.metadata_key, self.objects = document.key, objects
        self.can_be_marked = objects > 1 and not (self.store.is_atomic or self.store.is_snapshot)
        self._catalog, self._array = catalog, array
        self._versions = dict(document.versions)
        self._compared_at = document.true_at
        self._confirmed_at = document.true_at
        self._marks: marks.Marks = {}
        self._marks_at = -math.inf
        self._indexes_need = _Need()
        self._checking = JobLock()

    def note_indexes(self, answers: Sequence[Answer], asked_at: float) -> None:
        """These name the versions that chunks will be read from, and are vouched for with those."""
        need = self._note(answers, asked_at)
        self._indexes_need = _Need(*map(max, need, self._indexes_need))
        if self.store.is_remote and self._is_due(need.from_the_server, with_marks=True):
            check = functools.partial(self.confirm, need.from_the_server, with_marks=True)
            self.engine.workers.spawn("checking metadata", check)  # while the chunks travel

    def vouch_for(
        self, answers: Sequence[Answer], asked_at: float, not_before: float, *, are_pinned: bool
    ) -> None:
        need = self._note(answers, asked_at)
        self.confirm((self._indexes_need if are_pinned else need).from_the_server, with_marks=True)
        self.confirm(max(need.as_kept, self._indexes_need.as_kept), not_before)
        is_blank = not answers or any(not (each.stat or each.error) for each in answers)
        if is_blank and self.metadata_key not in self._versions:  # it is new, or known from a copy
            (own,) = self.store.stat_many([self.metadata_key], not_before=not_before)
            if own.checked().stat is None:
                raise self._vanished()

    def confirm(self, since: float, not_before: float = NOW, *, with_marks: bool = False) -> None:
        """Raises unless the metadata still meant the same at the time `since`, or later.

        One check answers for everything that came before it began. A commit marks its region
        before it writes there, so the same check shows whether a chunk is of one that is half made.
        """
        if not self._is_due(since, with_marks=with_marks):
            return
        with self._checking:
            started = time.monotonic()
            keys = [*self._versions] if self._confirmed_at < since else []
            looks = with_marks and self.can_be_marked and self._marks_at < since
            asked = keys + [join(self.path, marks.MARKER)] * looks
            answers = self.store.stat_many(asked, not_before=not_before) if asked else []
            if keys:
                stats = [answer.checked().stat for answer in answers[: len(keys)]]
                if not all(map(self._is_surely_ours, self._versions.values(), stats)):
                    gather(None, lambda: self._compare(stats))
                    self._compared_at = started
                true_at = min(answer.true_at for answer in answers[: len(keys)])
                self._confirmed_at = max(self._confirmed_at, true_at)
            if looks:
                self._note_marker(answers[-1], started)

    def wait_if_marked(self, boxes: Iterable[Box]) -> bool:
        """True if a commit was half made in these, and has ended. They must be fetched again."""
        if not self._marks:
            return False
        chunks = list(boxes)
        if not (met := [mark for mark in self._marks.values() if mark.covers(chunks)]):
            return False
        try:
            marks.wait_for_marks(self.store, self.path, self.news, lambda _, m: m.covers(chunks))
        finally:
            self._marks_at = -math.inf
            self.note_change()  # a disk cache has kept what we were sent, and a shard its index
        self.news.waited_at = time.monotonic()
        if not all(mark.is_of_this_process for mark in met):
            self.news.waited_for_others_at = self.news.waited_at
        self.confirm(time.monotonic(), with_marks=True)
        return True

    def _is_due(self, since: float, *, with_marks: bool) -> bool:
        if not self._versions:  # it is new, or known only from a copy
            return False
        return self._confirmed_at < since or (
            with_marks and self.can_be_marked and self._marks_at < since
        )

    def _note_marker(self, answer: Answer, asked_at: float) -> None:
        # Many servers answer 403 for what is absent.
        is_absent = isinstance(answer.error, AccessDeniedError) or not answer.checked().stat
        self._marks = {} if is_absent else marks.read_marks(self.store, self.path)[0]
        self._marks_at = asked_at

    def possible_keys(self) -> set[str]:
        """Of every object that the array may have."""
        return {self.metadata_key, *self._versions, *self._array().possible_keys()}

    def note_change(self) -> None:
        self.store.distrust(self.path)
        self.engine.note_change([self.location])

    def _note(self, answers: Sequence[Answer], asked_at: float) -> _Need:
        """Also tells `news` of them."""
        now, is_remote = time.monotonic(), self.store.is_remote
        answers = [each for each in answers if not each.error]
        fresh = [] if self.store.is_snapshot else [a for a in answers if a.true_at >= asked_at]
        kept = [each for each in answers if each.true_at < asked_at] if fresh else answers
        if kept and not self.store.is_snapshot:
            self.news.note_kept(max((a.stat.modified_ns for a in kept if a.stat), default=0))
        need = _Need(as_kept=min(now, max((each.true_at for each in kept), default=-math.inf)))
        if not fresh:
            return need
        times = [each.stat.arrived_ns for each in fresh if each.stat]
        if len(times) < len(fresh):
            self.news.note_absence()
        self.news.note_fetched(max(times, default=0), is_remote=self.store.waits)
        self.news.is_undated |= 0 in times
        is_dated = is_remote and len(times) == len(fresh) and min(times) > 0
        is_old = is_dated and as_monotonic(max(times)) < self._confirmed_at - MOST_SKEW_SECONDS
        return need._replace(from_the_server=now - _RECHECK_SECONDS if is_old else now)

    def _is_surely_ours(self, known: Stat, now: Stat | None) -> bool:
        if now != known:
            return False
        has_settled = self._compared_at > as_monotonic(known.modified_ns) + _SAME_SECOND_SECONDS
        return known.has_reliable_version(time.time()) or (has_settled and known.modified_ns > 0)

    def _compare(self, stats: Sequence[Stat | None]) -> None:
        """The chunks are still ours if the array has only grown, or been given other labels."""
        ours = self._array()
        now: Any = None
        with contextlib.suppress(MetadataError):
            now = self._catalog.probe_afresh(self.path) if any(stats) else None
        is_alike = getattr(now, "chunk_meaning", None) == ours.chunk_meaning
        if not (now and is_alike and all(map(int.__ge__, now.shape, ours.shape))):
            self._catalog.refresh()
            self.note_change()
            if not any(stats):
                raise self._vanished()
            raise ReplacedError(f"{self.location} has been resized or replaced since it was opened")
        versions = now.generation._versions
        if versions != self._versions and now.key == ours.key:
            self.news.note_rewritten()
        elif versions != self._versions:
            self._catalog.refresh()
            made_ns = max(stat.modified_ns for stat in versions.values())
            self.news.note_redescribed(Redescription(self._confirmed_at, made_ns))
        self._versions = versions

    def _vanished(self) -> VanishedError:
        where = self.store.describe(self.metadata_key)
        return VanishedError(f"{where} has vanished, so missing chunks may not be blank")
