"""What stores that are built on other stores share."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import NOW
from fsmount.store.runtime.evidence import Evidence, gather, gathering
from fsmount.store.runtime.jobs import JobLock, current_job

T = TypeVar("T")


class Layer(KeyValueStore):
    """Traffic is counted by the store below, which is the one that makes requests."""

    def __init__(self, below: KeyValueStore, url: str | None = None) -> None:
        super().__init__(below.url)
        self.url = url or below.url
        self.below = below
        self.is_remote, self.waits = below.is_remote, below.waits
        self.requests = min(below.requests, self.requests)
        self.settings, self.login = below.settings, below.login
        self.traffic, self._traffic_lock = below.traffic, below._traffic_lock

    def _count_request(self, requests: int = 1, **amounts: int) -> None:
        current_job().note_progress()


def ask_below(question: Callable[[], T]) -> T:
    """The caller's cached value will rest on the layer's versions, not on those beneath it."""
    answer = gather(beneath := Evidence(), question)
    note_age(beneath.checked_at)
    return answer


def note_age(true_at: float) -> None:
    """What is being answered was last known to be true at this monotonic time."""
    if evidence := gathering.get():
        evidence.age_to(true_at)


class Pinned(Generic[T]):
    """One version of a whole store, kept until a reader needs something more recent.

    Everything read from it counts as being as old as the pin, so it all expires together, and a
    file opened after the pin has moved shows nothing from before.
    """

    def __init__(self, look_up: Callable[[float], T]) -> None:
        """`look_up` is given a `not_before`."""
        self._look_up = look_up
        self._known: tuple[T, float] | None = None
        self._looking = JobLock()

    def get(self, not_before: float) -> T:
        not_before = time.monotonic() if not_before == NOW else not_before
        known = self._known
        if known is None or known[1] < not_before:
            with self._looking:
                known = self._known
                if known is None or known[1] < not_before:
                    found = gather(seen := Evidence(), lambda: self._look_up(not_before))
                    known = self._known = found, seen.checked_at
        note_age(known[1])
        return known[0]

    def forget(self) -> None:
        with self._looking.however_long():
            self._known = None
