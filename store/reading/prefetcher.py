"""Making the blocks of a file before they are read."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from fsmount.store.runtime.engine import MIB, Engine
from fsmount.store.runtime.jobs import Owner, current_job
from fsmount.store.runtime.workers import CORES

REORDER_SLACK_BYTES = 4 * MIB
"""The kernel's own read-ahead arrives out of order, by up to this much."""
_MOST_AHEAD_BYTES = 256 * MIB  # with the block that is being read
# Enough to keep the cores busy. More would only touch fresh memory, which is slow.
_MOST_AHEAD_ON_LOCAL_DISK = min(CORES * 16 * MIB, _MOST_AHEAD_BYTES)
_MOST_STREAMS = 64
LONG_STREAM_BYTES = 16 * MIB


@dataclass(slots=True, eq=False)
class Stream:
    """Bytes that were read one after another, through whichever open files."""

    start: int
    stop: int
    is_sequential: bool = False
    planned: int = -1
    """The last block that read-ahead has considered."""
    owners: frozenset[Owner | None] = field(default_factory=frozenset)

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def is_long(self) -> bool:
        return self.length >= LONG_STREAM_BYTES

    @property
    def horizon(self) -> int:
        """How far it is likely to go. A short one may be a viewer that wants a single plane."""
        return self.stop + (self.length * 8 if self.is_long else self.length // 2)

    def is_wanted(self) -> bool:
        return any(owner is None or not owner.is_gone for owner in self.owners)


class Prefetcher:
    """A store is slow to answer, and one core to decode, so a stream's next blocks start early.

    Blocks are numbered in the order in which a stream first needs them. `make` puts one in the
    cache. The work stops when the files that the stream came through have been closed.
    """

    def __init__(
        self,
        engine: Engine,
        make: Callable[[int], object],
        is_ready: Callable[[int], bool],
        *,
        count: int,
        weight: int,
        waits: bool,
        sequential_after: int = 128 << 10,
    ) -> None:
        """Making one of the `count` blocks takes `weight` bytes, and `waits` for a store."""
        self._engine, self._make, self._is_ready = engine, make, is_ready
        self._count, self._weight, self._waits = count, weight, waits
        self._sequential_after = sequential_after
        room = min(engine.working_memory, _MOST_AHEAD_BYTES if waits else _MOST_AHEAD_ON_LOCAL_DISK)
        self._most_ahead = max(room // weight - 1, weight <= engine.largest_slab)
        self._lock = threading.Lock()
        self._streams: deque[Stream] = deque(maxlen=_MOST_STREAMS)
        self._queued: set[int] = set()

    def follow(self, start: int, stop: int) -> Stream:
        """The stream that this read continues, or a new one. Repeating a read changes nothing."""
        owner = current_job().owner
        with self._lock:
            for stream in self._streams:
                earliest = max(stream.start, stream.stop - REORDER_SLACK_BYTES)
                if earliest <= start <= stream.stop + (stop - start) * stream.is_sequential:
                    stream.stop = max(stream.stop, stop)
                    stream.is_sequential |= start - stream.start >= self._sequential_after
                    self._streams.remove(stream)
                    break
            else:
                stream = Stream(start, stop)
            self._streams.appendleft(stream)
            if owner not in stream.owners:
                staying = {other for other in stream.owners if not (other and other.is_gone)}
                stream.planned = stream.planned if staying else -1  # its plan was cancelled
                stream.owners = frozenset({owner, *staying})
        return stream

    def plan(
        self,
        stream: Stream,
        current: int,
        start_of: Callable[[int], int],
        *,
        is_eager: bool = False,
    ) -> None:
        """Start the blocks after `current` that the stream will soon reach, as `start_of` says."""
        if not stream.is_sequential:
            return
        horizon = stream.stop + 16 * stream.length if is_eager else stream.horizon
        furthest = min(current + self._most_ahead, self._count - 1)
        for number in range(max(stream.planned, current) + 1, furthest + 1):
            if start_of(number) > horizon:
                return
            stream.planned = number
            if not self._is_ready(number):
                self.start(stream, number)

    def start(self, stream: Stream, number: int) -> bool:
        """False if it was queued already."""

        def prepare() -> None:
            try:
                current_job().check()
                if number in self._queued:
                    # Twice: once for the block, and once for another that it pushes out to disk.
                    with self._engine.reserve_ahead(2 * self._weight):
                        if number in self._queued:
                            self._make(number)
            finally:
                self._queued.discard(number)

        with self._lock:
            if number in self._queued:
                return False
            self._queued.add(number)
        start = self._engine.workers.start
        start("read-ahead", prepare, waits=self._waits, is_wanted=stream.is_wanted)
        return True

    def withdraw(self, number: int) -> None:
        """Someone is making it, who may also be done with it before its turn in the queue."""
        self._queued.discard(number)
