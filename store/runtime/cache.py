"""Values that are costly to make, kept within a budget."""

import enum
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from fsmount.store.errors import EngineError, StalledError
from fsmount.store.runtime.evidence import Evidence, Observation, gather, gathering
from fsmount.store.runtime.jobs import Job, current_job
from fsmount.store.runtime.spill import SpillArea, SpilledArray
from fsmount.store.runtime.workers import Workers

T = TypeVar("T")

FAILURE_MEMORY_SECONDS = 1.0
_ENTRY_OVERHEAD_BYTES = 800
_OBSERVATION_BYTES = 250
_SMALLEST_SPILL_BYTES = 4096


class Keep(enum.Enum):
    """How much a value is worth once its caller is done with it."""

    IF_ROOM = enum.auto()
    IN_MEMORY = enum.auto()
    OR_SPILL = enum.auto()


@dataclass(slots=True)
class _Entry:
    value: Any
    size: int
    evidence: Evidence
    keep: Keep


class _Flight:
    """A computation that others can wait for."""

    def __init__(self) -> None:
        self.job = current_job()
        self.done = threading.Event()
        self.entry: _Entry | None = None

    def wait(self) -> None:
        current_job().wait_on(self.done.wait, lambda: [self.job])


def size_of(value: object) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes if any(value.strides) else value.itemsize
    return len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 0)


class Cache:
    """Many readers want the same chunk, which should be made once and must not outgrow memory.

    Concurrent requests for a key share one computation. The least recently used values go first,
    to `spill` if they are worth it. A failure is remembered for a second, because the kernel
    sends a failed read twice.
    """

    def __init__(self, capacity: int, workers: Workers, spill: SpillArea | None = None) -> None:
        self.capacity = capacity
        self.used = 0
        self.hits = 0
        self.misses = 0
        self._workers = workers
        self._spill = spill
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}
        # Eviction order. An entry on its way to disk is in none of the three.
        self._spare: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._wanted: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._on_disk: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._on_disk_overhead = 0
        self._flights: dict[Hashable, _Flight] = {}
        self._failures: dict[Hashable, tuple[float, EngineError]] = {}

    def get(
        self,
        key: Hashable,
        compute: Callable[[], T],
        *,
        not_before: float = -math.inf,
        keep: Keep = Keep.IN_MEMORY,
        size: Callable[[T], int] = size_of,
    ) -> T:
        """The value for `key`, known to be true at or after monotonic time `not_before`."""
        while True:
            with self._lock:
                entry = self._entries.get(key)
                if entry and entry.evidence.checked_at >= not_before:
                    self._touch(key, entry, keep)
                    flight = None
                elif (flight := self._flights.get(key)) is None:
                    self._raise_recent_failure(key, not_before)
                    current_job().before_waiting()
                    flight = self._flights[key] = _Flight()
                    break
            if flight:
                flight.wait()
                entry = flight.entry
            if entry and entry.evidence.checked_at >= not_before:
                try:
                    return cast(T, self._hand_out(entry))
                except OSError:  # its spill file has gone
                    self.discard(key)
        try:
            if entry and self._confirm(entry.evidence, not_before):
                flight.entry = entry
            else:
                value = gather(evidence := Evidence(not_before), compute)
                flight.entry = _Entry(value, size(value) + _overhead(evidence), evidence, keep)
                self._add(key, flight.entry)
        except EngineError as failure:
            self._remember_failure(key, failure, flight.job)
            raise
        finally:
            with self._lock:
                del self._flights[key]
            flight.done.set()
        self._make_room()
        try:
            return cast(T, self._hand_out(flight.entry))
        except OSError:
            self.discard(key)
            return compute()

    def get_nowait(self, key: Hashable, *, not_before: float) -> Any | None:
        """The value if it is fresh and in memory."""
        with self._lock:
            entry = self._entries.get(key)
            if not entry or entry.evidence.checked_at < not_before:
                return None
            value = entry.value
            if isinstance(value, SpilledArray):
                return None
            self._touch(key, entry, entry.keep)
        if outer := gathering.get():
            outer.absorb(entry.evidence)
        return value

    def has(self, key: Hashable, *, not_before: float) -> bool:
        """Whether `get` would find the value ready or on its way."""
        entry = self._entries.get(key)
        return bool(entry and entry.evidence.checked_at >= not_before) or key in self._flights

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._remove(key)
            self._failures.pop(key, None)

    def lend(self, nbytes: int) -> None:
        """Count memory held elsewhere against the capacity; a negative amount returns it."""
        with self._lock:
            self.used += nbytes
        self._make_room()

    def _add(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            self.misses += 1
            self._remove(key)
            self._entries[key] = entry
            (self._spare if entry.keep is Keep.IF_ROOM else self._wanted)[key] = entry
            self.used += entry.size

    def _confirm(self, evidence: Evidence, not_before: float) -> bool:
        """Ask the stores whether everything behind a stale value is unchanged."""
        if not evidence.confirmable:
            return False
        answers = Evidence(not_before)
        observations = list(evidence.observations)

        def check(observation: Observation) -> None:
            store, key, version = observation
            if evidence.confirmable:
                stat = store.stat(key)
                if (stat.version or "unknown" if stat else None) != version:
                    evidence.confirmable = False

        waits = any(store.is_remote for store, _, _ in observations)
        try:
            gather(answers, lambda: self._workers.run_all(check, observations, waits=waits))
        except StalledError:
            raise
        except EngineError:
            return False
        if evidence.confirmable:
            evidence.checked_at = answers.checked_at
        return evidence.confirmable

    @staticmethod
    def _hand_out(entry: _Entry) -> Any:
        value = entry.value
        if isinstance(value, SpilledArray):
            current_job().before_waiting()
            value = value.load()
        if outer := gathering.get():
            outer.absorb(entry.evidence)
        return value

    def _touch(self, key: Hashable, entry: _Entry, keep: Keep) -> None:
        self.hits += 1
        if entry.keep is Keep.IF_ROOM and keep is not Keep.IF_ROOM:
            entry.keep = keep
            self._wanted[key] = self._spare.pop(key)
        for queue in (self._wanted, self._spare, self._on_disk):
            if key in queue:
                queue.move_to_end(key)
                return

    def _remove(self, key: Hashable) -> None:
        entry = self._entries.pop(key, None)
        if entry and self._on_disk.pop(key, None):
            self._on_disk_overhead -= entry.size
            self.used -= entry.size
        elif entry and (self._spare.pop(key, None) or self._wanted.pop(key, None)):
            self.used -= entry.size

    def _make_room(self) -> None:
        while self.used > self.capacity:
            with self._lock:
                if self._spare:
                    self._remove(next(iter(self._spare)))
                    continue
                # An entry on disk still takes memory, and must not crowd out the values.
                if self._on_disk_overhead > (self.capacity // 4 if self._wanted else 0):
                    self._remove(next(iter(self._on_disk)))
                    continue
                # The newest value stays even if it alone is over capacity: it is being read.
                if len(self._wanted) <= 1:
                    return
                key, entry = self._wanted.popitem(last=False)
                self.used -= entry.size
                if not self._worth_spilling(entry):
                    del self._entries[key]
                    continue
            self._move_to_disk(key, entry)

    def _worth_spilling(self, entry: _Entry) -> bool:
        return (
            self._spill is not None
            and entry.keep is Keep.OR_SPILL
            and isinstance(entry.value, np.ndarray)
            and not entry.value.dtype.hasobject  # its bytes are only pointers
            and _SMALLEST_SPILL_BYTES <= size_of(entry.value) <= self._spill.capacity
        )

    def _move_to_disk(self, key: Hashable, entry: _Entry) -> None:
        assert self._spill
        with self._lock:
            while self._on_disk and not self._spill.has_room(entry.value.nbytes):
                self._remove(next(iter(self._on_disk)))
        spilled = self._spill.save(entry.value)
        with self._lock:
            if self._entries.get(key) is not entry:
                return
            if spilled is None:
                del self._entries[key]
                return
            entry.value, entry.size = spilled, _overhead(entry.evidence)
            self._on_disk[key] = entry
            self._on_disk_overhead += entry.size
            self.used += entry.size

    def _remember_failure(self, key: Hashable, failure: EngineError, job: Job) -> None:
        if job.seconds_left() <= 0:
            return  # the caller ran out of time, which says nothing about the key
        now = time.monotonic()
        # A fresh exception, so that no traceback keeps buffers alive.
        remembered = type(failure)(*failure.args)
        with self._lock:
            oldest = now - FAILURE_MEMORY_SECONDS
            self._failures = {k: each for k, each in self._failures.items() if each[0] > oldest}
            self._failures[key] = (now, remembered)

    def _raise_recent_failure(self, key: Hashable, not_before: float) -> None:
        when, failure = self._failures.get(key, (0, None))
        if failure and when >= max(not_before, time.monotonic() - FAILURE_MEMORY_SECONDS):
            raise type(failure)(*failure.args)


def _overhead(evidence: Evidence) -> int:
    return _ENTRY_OVERHEAD_BYTES + _OBSERVATION_BYTES * len(evidence.observations)
