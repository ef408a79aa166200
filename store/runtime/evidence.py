"""What a cached value was made from.

Stores report every object they read to the evidence being gathered. When a value grows stale,
asking for those objects' versions is enough to keep it: no body travels twice.
"""

import contextvars
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
Observation = tuple[Any, str, str | None]
"""A key-value store, a key, and the fingerprint of what was there (None: it was absent)."""

_ageing = threading.Lock()


class Evidence:
    __slots__ = ("checked_at", "confirmable", "fetched_at", "observations", "room")

    def __init__(self, *, room: int = 10_000) -> None:
        self.room = room
        """With more observations than this, the value is made again rather than confirmed."""
        self.checked_at = time.monotonic()
        self.fetched_at = -math.inf
        """When a store last answered for any of it. Only the trace of reads looks at this."""
        self.observations: set[Observation] = set()
        self.confirmable = True

    def observe_all(self, store: object, stats: Mapping[str, Any]) -> None:
        self.fetched_at, now = time.monotonic(), time.time()
        if not self.has_room:
            self.confirmable = False
            return
        for key, stat in stats.items():
            self.observations.add((store, key, stat and stat.fingerprint))
            if stat and not stat.has_reliable_version(now):
                self.confirmable = False

    @property
    def has_room(self) -> bool:
        return len(self.observations) < self.room

    def age_to(self, true_at: float) -> None:
        """A value is as old as its oldest part, and its parts come from several threads."""
        with _ageing:
            self.checked_at = min(self.checked_at, true_at)

    def absorb(self, other: "Evidence") -> None:
        self.age_to(other.checked_at)
        if other.fetched_at > self.fetched_at:
            self.fetched_at = other.fetched_at
        if has_room := self.has_room:
            self.observations |= other.observations
        if not (has_room and other.confirmable):
            self.confirmable = False
        if not other.has_room:  # some of its objects are not known, so neither are ours
            self.room = 0

    def without_observations(self) -> "Evidence":
        slim = Evidence(room=0)
        slim.checked_at, slim.fetched_at, slim.confirmable = self.checked_at, self.fetched_at, False
        return slim


TIMELESS = Evidence()
"""Of a value that rests on no store."""
TIMELESS.checked_at = math.inf

gathering: contextvars.ContextVar[Evidence | None] = contextvars.ContextVar(
    "evidence", default=None
)


def gather(evidence: Evidence | None, work: Callable[[], T]) -> T:
    """What `work` reads is reported to `evidence`, and not to the caller's."""
    outer = gathering.set(evidence)
    try:
        return work()
    finally:
        gathering.reset(outer)


def report(evidence: Evidence) -> None:
    """What the caller is making rests on this too."""
    if evidence is not TIMELESS and (outer := gathering.get()):
        outer.absorb(evidence)


def observe_unversioned() -> None:
    """Something was read that no version stands for, such as a listing."""
    if evidence := gathering.get():
        evidence.confirmable = False


def look_again(
    observations: Iterable[Observation], not_before: float
) -> tuple[dict[Observation, Any], float]:
    """The stat now of each object that has changed, and when the answers were all true."""
    by_store: dict[Any, set[Observation]] = defaultdict(set)
    for observation in observations:
        by_store[observation[0]].add(observation)
    changed, true_at = {}, time.monotonic()
    for store, seen in by_store.items():
        answers = store.stat_again([(key, known) for _, key, known in seen], not_before)
        for observation, answer in zip(seen, answers, strict=True):
            stat, true_at = answer.checked().stat, min(true_at, answer.true_at)
            if (stat and stat.fingerprint) != observation[2]:
                changed[observation] = stat
    return changed, true_at
