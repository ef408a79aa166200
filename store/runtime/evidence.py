"""What a cached value was made from.

Stores report every object they read to the evidence being gathered. When a value grows stale,
asking for those objects' versions is enough to keep it: no body travels twice.
"""

import contextvars
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Observation = tuple[Any, str, str | None]
"""A key-value store, a key, and the version seen there (None: it was absent)."""


class Evidence:
    fetched_at = -math.inf
    """When a store last answered for any of it. Only the trace of reads looks at this."""

    def __init__(self, not_before: float = -math.inf, *, room: int = 10_000) -> None:
        self.not_before = not_before
        """A store may answer from what it knew at this time or later, if it says when that was."""
        self.room = room
        """With more observations than this, the value is made again rather than confirmed."""
        self.checked_at = time.monotonic()
        self.observations: set[Observation] = set()
        self.confirmable = True
        self._ageing = threading.Lock()

    def age_to(self, true_at: float) -> None:
        """A value is as old as its oldest part, and its parts come from several threads."""
        with self._ageing:
            self.checked_at = min(self.checked_at, true_at)

    def absorb(self, other: "Evidence") -> None:
        self.age_to(other.checked_at)
        if other.fetched_at > self.fetched_at:
            self.fetched_at = other.fetched_at
        if has_room := len(self.observations) < self.room:
            self.observations |= other.observations
        if not (has_room and other.confirmable):
            self.confirmable = False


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


def observe(store: object, key: str, version: str | None) -> None:
    if evidence := gathering.get():
        evidence.observations.add((store, key, version))
        evidence.fetched_at = time.monotonic()


def observe_unversioned() -> None:
    """Something was read that no version stands for, such as a listing."""
    if evidence := gathering.get():
        evidence.confirmable = False
