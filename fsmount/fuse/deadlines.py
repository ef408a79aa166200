"""Blocking work on behalf of a FUSE request, which cannot be interrupted.

The work runs in a thread, and is abandoned if it stops moving.
"""

import logging
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from fsmount.store.errors import StalledError
from fsmount.store.runtime.jobs import Job
from fsmount.store.runtime.workers import log_failure

log = logging.getLogger(__name__)
T = TypeVar("T")


async def within(patience: float, work: Callable[[], T], *, must_finish: bool = False) -> T:
    """Raises `StalledError` after `patience` seconds without progress."""
    job = Job(patience)
    finished = trio.Event()
    token = trio.lowlevel.current_trio_token()
    results: list[Any] = []
    is_given_up = False

    def deliver(result: Any) -> None:
        results.append(result)
        if is_given_up and (error := getattr(result, "error", None)):
            log_failure("a request that had timed out", error)
        try:
            token.run_sync_soon(finished.set)
        except trio.RunFinishedError:
            log.debug("a request outlived the mount")

    trio.lowlevel.start_thread_soon(lambda: job.run(work), deliver)
    while not results:
        try:
            job.check()
        except StalledError:
            is_given_up, job.is_abandoned = True, not must_finish
            raise
        with trio.move_on_after(max(0, job.seconds_left())):
            await finished.wait()
    return results.pop().unwrap()


class RecentStalls:
    """Where a program has just sat out one stall, so that its next request can be given less."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._moments: dict[int, float] = {}

    def note(self, number: int) -> None:
        self._moments = {n: moment for n, moment in self._moments.items() if n in self}
        self._moments[number] = time.monotonic()

    def __contains__(self, number: int) -> bool:
        return time.monotonic() - self._moments.get(number, -math.inf) < self._seconds
