"""Seeing that what one reader is given comes from one state of its arrays."""

import math
import threading
import time
from collections.abc import Callable, Collection
from typing import TypeVar

import numpy as np

from fsmount.store.arrays import Array, Selection
from fsmount.store.arrays.generation import Generation
from fsmount.store.errors import ConflictError
from fsmount.store.kv.values import Stat
from fsmount.store.runtime.evidence import Evidence, Observation, gather, look_again
from fsmount.store.runtime.jobs import JobLock, current_job
from fsmount.store.runtime.news import MOST_SKEW_SECONDS, surely_after

T = TypeVar("T")

_MOST_OBSERVATIONS = 20_000
_OBSERVATION_BYTES = 300
_READS_ACROSS_COMMITS = 8
_REMOTE_SAMPLE, _LOCAL_SAMPLE = 32, 4


class Receipt(Evidence):
    """Of one read. Its cached parts are kept apart, as each has an age of its own."""

    __slots__ = ("parts",)

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[Evidence] = []

    def absorb(self, other: Evidence) -> None:
        self.parts.append(other)
        self.age_to(other.checked_at)


class Served:
    """A reader may be given what was cached before it came, or what is fetched now, but never both
    across another program's change that had ended by then.

    So we keep the versions behind all that it is given. If a fetch meets an object that is newer
    than any of that, the older objects are looked at again. If they have changed, so has the
    array: its caches expire, and a reader who has been given some of the old values fails.

    A deleted chunk has no time, and a server's clock can be slow or missing. Those doubts are
    common and mostly idle, so they are settled by a sample.
    """

    def __init__(
        self,
        generations: Collection[Generation],
        *,
        looks_first: bool = False,
        has_header: bool = True,
    ) -> None:
        """With `looks_first`, looking at the store is cheap, so a sample needs no doubt."""
        self._generations = generations
        self.engine = next(iter(generations)).engine
        self._news = [generation.news for generation in generations]
        self._is_remote = any(generation.store.waits for generation in generations)
        self._looks_first, self._has_header = looks_first, has_header
        self._given: dict[int, Evidence] = {}
        self._observations = 0
        self._forgotten_at = math.inf
        """When the oldest of what did not fit in `_given` was true."""
        self._inherited: dict[int, Evidence] = {}
        """What it was given from before the last open, and has not been confirmed since."""
        self._inherited_at = math.inf
        self._opened_at = time.monotonic()
        self._waited_at = self._opened_at
        self._has_sampled = False
        self._failure: str | None = None
        self._lock, self._checking = threading.Lock(), JobLock()

    @property
    def nbytes(self) -> int:
        return _OBSERVATION_BYTES * self._observations

    def reopen(self) -> bool:
        """For another reader of the same pages. False if they must be dropped instead."""
        with self._checking:
            if self._failure or self._has_changed(list(self._given.values())):
                return False
            with self._lock:
                self._opened_at, self._has_sampled = time.monotonic(), False
                self._inherited = dict(self._given)
                times = (evidence.checked_at for evidence in self._given.values())
                self._inherited_at = min([*times, self._forgotten_at])
        return True

    def read(self, work: Callable[[], T | None]) -> tuple[T | None, Receipt]:
        """`work` may run again, and gives None if it could not do without waiting."""
        # Once the caches have expired nothing more is inherited, so only commits make it go on.
        for _ in range(_READS_ACROSS_COMMITS):
            self.require_whole()
            result = gather(receipt := Receipt(), work)
            if result is None or self._accept(receipt):
                return result, receipt
        where = min(generation.location for generation in self._generations)
        raise ConflictError(f"{where} keeps changing while it is being read")

    def require_whole(self) -> None:
        if self._failure:
            raise ConflictError(self._failure)

    def note(self, receipt: Receipt) -> None:
        """Of a read by an earlier reader, into the kernel's pages that ours share."""
        self._accept(receipt)

    def _accept(self, receipt: Receipt) -> bool:
        """False if the read should be made again, as the reader has had nothing old yet."""
        parts = [*receipt.parts, receipt] if receipt.observations else receipt.parts
        new = [part for part in parts if id(part) not in self._given]
        old = [part for part in new if part.checked_at < self._opened_at]
        if self._has_header:
            self._check_description()
        if (waited_at := max(n.waited_for_others_at for n in self._news)) > self._waited_at:
            self._require_unchanged(waited_at)
        if self._has_straddled_a_commit(new):
            return False
        if (old or self._inherited_at < math.inf) and self._doubt(old):
            current_job().before_waiting()
            with self._checking:
                self.require_whole()
                if not self._settle(old):
                    return False
        self.require_whole()
        with self._lock:
            for part in new:
                if self._observations < _MOST_OBSERVATIONS and part.has_room:
                    self._given[id(part)] = part
                    self._observations += len(part.observations) + 1
                else:
                    self._forgotten_at = min(self._forgotten_at, part.checked_at)
            self._inherited.update((id(part), part) for part in old if id(part) in self._given)
            self._inherited_at = min([self._inherited_at, *(part.checked_at for part in old)])
        return True

    def _require_unchanged(self, waited_at: float) -> None:
        """A read has waited for another process's commit. What was given may be from before it."""
        current_job().before_waiting()
        with self._checking:
            if waited_at > self._waited_at:
                given = [part for part in list(self._given.values()) if part.checked_at < waited_at]
                if self._forgotten_at < waited_at or _look_at(given, _MOST_OBSERVATIONS):
                    self._fail()
                self._waited_at = waited_at

    def _has_straddled_a_commit(self, parts: list[Evidence]) -> bool:
        """While one thread waited for it, another may have fetched what it had yet to change."""
        if (waited_at := max(news.waited_at for news in self._news)) < self._opened_at:
            return False
        if not (early := [part for part in parts if part.checked_at < waited_at]):
            return False
        current_job().before_waiting()
        if changed := _look_at(early, _MOST_OBSERVATIONS):
            for generation in self._generations:
                generation.note_change()
        return bool(changed)

    def _doubt(self, old: list[Evidence]) -> int | None:
        """How many of the inherited objects to look at, if any."""
        oldest = min([self._inherited_at, *(part.checked_at for part in old)])
        if any(max(news.written_at, news.changed_at) > oldest for news in self._news):
            return _MOST_OBSERVATIONS
        if self._has_sampled or oldest == math.inf:
            return None
        if self._looks_first and old and not self._inherited:
            return _LOCAL_SAMPLE
        for news in self._news:
            is_skewed = self._is_remote and news.written_at + MOST_SKEW_SECONDS > oldest
            is_blank = news.absent_at > max(oldest, news.absence_checked_at)
            may_lack_a_cue = (is_skewed or news.is_undated) and news.fetched_at > self._opened_at
            if is_blank or may_lack_a_cue:
                return _REMOTE_SAMPLE
        return None

    def _settle(self, old: list[Evidence]) -> bool:
        """Empties `old` if all of it is confirmed."""
        if (most := self._doubt(old)) is None:  # another thread has settled it
            return True
        started, is_thorough = time.monotonic(), most == _MOST_OBSERVATIONS
        had_old_values = self._inherited_at < math.inf
        inherited = list(self._inherited.values())
        changed = _look_at([*inherited, *old], most)
        is_unknown = self._forgotten_at < self._opened_at or not all(p.has_room for p in old)
        if not (changed or (is_thorough and is_unknown)):
            self._note_confirmed([*inherited, *old], started, most)
            if is_thorough:
                old.clear()
            return True
        # An object that was written after the open shows that the change had not ended by then.
        times = [
            surely_after(s.modified_ns, is_remote=self._is_remote) for s in changed.values() if s
        ]
        is_later = max([*times, *(news.surely_written_at for news in self._news)]) > self._opened_at
        for generation in self._generations:
            generation.note_change()
        is_spoiled = not changed or any(not p.observations.isdisjoint(changed) for p in inherited)
        if had_old_values and not is_later and (is_spoiled or not is_thorough):
            self._fail()
        with self._lock:
            self._inherited, self._inherited_at = {}, math.inf
            self._forgotten_at = math.inf
        return False

    def _note_confirmed(self, parts: list[Evidence], started: float, most: int) -> None:
        if most == _MOST_OBSERVATIONS:
            for part in parts:
                if part.confirmable:
                    part.checked_at = max(part.checked_at, started)
            with self._lock:
                self._inherited, self._inherited_at = {}, math.inf
        elif most == _REMOTE_SAMPLE:
            self._has_sampled = True
            for news in self._news:
                news.absence_checked_at = started

    def _has_changed(self, parts: list[Evidence]) -> bool:
        oldest = min((part.checked_at for part in parts), default=math.inf)
        is_blank = any(n.absent_at > max(oldest, n.absence_checked_at) for n in self._news)
        if not (is_blank or self._looks_first):
            return False
        started, most = time.monotonic(), _REMOTE_SAMPLE if is_blank else _LOCAL_SAMPLE
        if changed := _look_at(parts, most):
            for generation in self._generations:
                generation.note_change()
        else:
            self._note_confirmed(parts, started, most)
        return bool(changed)

    def _check_description(self) -> None:
        """A header from before a change must not come with values from after it."""
        for news in self._news:
            if (change := news.redescribed) and change.found_at > self._opened_at:
                has_ended = (
                    surely_after(change.modified_ns, is_remote=self._is_remote) < self._opened_at
                )
                if has_ended and max(news.written_at, news.absent_at) > change.old_was_true_at:
                    self._fail()

    def _fail(self) -> None:
        where = min(generation.location for generation in self._generations)
        self._failure = f"{where} was changed by another program; open it again"
        raise ConflictError(self._failure)


def expire_outdated(generations: Collection[Generation]) -> None:
    """Have whatever was cached before the last write that we know of checked before its use."""
    if written_at := [generation.news.written_at for generation in generations]:
        engine = next(iter(generations)).engine
        engine.expire_before([generation.location for generation in generations], max(written_at))


def read_whole(array: Array, selection: Selection) -> np.ndarray:
    """As `array.read`, for a reader who makes only this read."""
    if not (generations := array.origin.generations):
        return array.read(selection)
    for tries_left in reversed(range(_READS_ACROSS_COMMITS)):
        expire_outdated(generations)
        started = time.monotonic()
        values, receipt = Served(generations, has_header=False).read(lambda: array.read(selection))
        # A whole commit may have come between two of its fetches.
        is_doubted = any(each.news.surely_written_at > started for each in generations)
        parts = [*receipt.parts, receipt]
        if not (tries_left and is_doubted and _look_at(parts, _MOST_OBSERVATIONS)):
            break
        for generation in generations:
            generation.note_change()
    assert values is not None
    return values


def _look_at(parts: list[Evidence], most: int) -> dict[Observation, Stat | None]:
    """What has changed, of at most that many of the objects behind `parts`."""
    step = -(-len(parts) // most) or 1
    seen = list({each for part in parts[::step] for each in part.observations})
    if most < _MOST_OBSERVATIONS:
        seen = [each for each in seen if each[2] is not None] or seen
        seen = seen[:: -(-len(seen) // most) or 1]
    return gather(None, lambda: look_again(seen, time.monotonic()))[0]
