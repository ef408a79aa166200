"""Staging values, and committing them in the order in which they were written."""

import concurrent.futures
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterable

import numpy as np

from fsmount.api import futures, session
from fsmount.api.arrays.coordinates import StagedCoordinates
from fsmount.api.errors import UsageError
from fsmount.store.arrays import Array, Box, Patch
from fsmount.store.arrays.blocks import blocks
from fsmount.store.arrays.casts import converted
from fsmount.store.location import Location
from fsmount.store.runtime.engine import MIB, Engine
from fsmount.store.writing.transactions.transaction import Transaction

log = logging.getLogger(__name__)

_MOST_BYTES_STAGED_AT_ONCE = 32 * MIB
_queues: dict[int, "_Queue"] = {}


class Writes:
    """One transaction. It runs on the engine of the first array written."""

    def __init__(self) -> None:
        self._staged: tuple[Engine, Transaction] | None = None
        self._sources: set[Location] = set()
        self._names: list[str] = []
        self.coordinates = StagedCoordinates()
        self._is_open = True
        self._failure: BaseException | None = None
        self._lock = threading.RLock()

    def stage(self, array: Array, values_of: Callable[[Box], np.ndarray], name: str) -> None:
        with self._lock:
            if not self._is_open:
                raise UsageError(f"{name}: the transaction that this write belongs to has ended")
            self._staged = self._staged or (array.engine, Transaction(array.engine))
            engine, staged = self._staged
            if engine.state_dir != array.engine.state_dir:
                raise UsageError(f"{name}: the arrays of a transaction must share one state_dir")
            self._sources |= array.origin.sources
            self._names.append(name)
            most_bytes = min(_MOST_BYTES_STAGED_AT_ONCE, engine.working_memory)
            is_begun = False
            try:
                for box in blocks(array.description, most_bytes):
                    patch = Patch(converted(values_of(box), array.dtype))
                    is_begun = True
                    array.write(staged, box, patch)
                    self.coordinates.note(array, box, patch.values)
            except BaseException as error:
                if is_begun:
                    self.spoil(error)
                raise

    def spoil(self, error: BaseException) -> None:
        """Only part of something was staged, so nothing may be committed."""
        self._failure = self._failure or error

    def commit(self) -> None:
        wait_for_commits(self._sources)
        self._commit()

    def commit_later(self) -> futures.Future[None]:
        return _queues.setdefault(os.getpid(), _Queue()).add(self._sources, self._commit)

    def discard(self) -> None:
        with self._lock:
            self._is_open = False
            if self._staged:
                self._staged[1].__exit__()
                self._staged = None

    def _commit(self) -> None:
        with self._lock, contextlib.ExitStack() as stack:
            stack.callback(self.discard)
            if self._failure:
                cause = f"part of the transaction failed ({self._failure})"
                raise UsageError(f"nothing was written, as {cause}") from self._failure
            if self._staged:
                session.commit(*self._staged, self._names[0])


class _Queue:
    """The last commit to each dataset that is still under way in the background."""

    def __init__(self) -> None:
        self._last: dict[str, futures.Future[None]] = {}
        """By URL, as two profiles or endpoints may lead to one dataset."""
        self._lock = threading.RLock()

    def last_commits(self, sources: set[Location]) -> set[futures.Future[None]]:
        with self._lock:
            self._last = {url: last for url, last in self._last.items() if not last.done()}
            return {self._last[source.url] for source in sources if source.url in self._last}

    def add(self, sources: set[Location], commit: Callable[[], None]) -> futures.Future[None]:
        def in_turn() -> None:
            concurrent.futures.wait(earlier)
            try:
                commit()
            except Exception as error:  # nobody need ever look at the future
                log.error("a write in the background failed: %s", error)
                raise

        with self._lock:
            earlier = self.last_commits(sources)
            future = futures.start(in_turn)
            self._last |= {source.url: future for source in sources}
        return future


def wait_for_commits(sources: Iterable[Location]) -> None:
    concurrent.futures.wait(_queues.get(os.getpid(), _Queue()).last_commits(set(sources)))
