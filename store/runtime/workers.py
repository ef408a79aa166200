"""Threads: who starts them, and where their failures go."""

import contextlib
import contextvars
import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fsmount.store.errors import CancelledError, EngineError
from fsmount.store.runtime.jobs import Job, current_job

log = logging.getLogger(__name__)
T = TypeVar("T")

CORES = len(os.sched_getaffinity(0))
WAITING_THREADS = 64


def fulfil(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def start_thread(name: str, work: Callable[[], T]) -> Future[T]:
    """For work that may never end, and must not hold up an exit. The caller owns the outcome."""
    future: Future[T] = Future()
    threading.Thread(target=fulfil, args=(future, work), name=name, daemon=True).start()
    return future


def log_failure(name: str, error: BaseException) -> None:
    """Of work that nobody waits for. What we can explain, whoever needs the result meets again."""
    if isinstance(error, CancelledError):
        log.debug("%s was cancelled", name)
    elif isinstance(error, EngineError):
        log.info("%s failed: %s", name, error)
    else:
        log.error("%s failed", name, exc_info=error)


class Workers:
    """The owner of an engine's threads, so that they end with it and no failure goes missing.

    Remote read-ahead has pools of its own, so that it cannot queue in front of a waiting reader.
    Local read-ahead shares the readers' pool, as both only need the same cores.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._compute = ThreadPoolExecutor(CORES, "compute")
        self._requests = ThreadPoolExecutor(WAITING_THREADS, "request")
        self._background_requests = ThreadPoolExecutor(WAITING_THREADS, "request-ahead")
        self._background_tasks = ThreadPoolExecutor(WAITING_THREADS // 2, "ahead")
        self._repeating: dict[Callable[[], object], Future[None]] = {}
        self._starting = threading.Lock()
        self._closed = threading.Event()

    def start(
        self,
        name: str,
        task: Callable[[], T],
        *,
        waits: bool,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> Future[T | None]:
        """Queue `task` as a background job. A failure is logged, and gives None."""

        def run() -> T | None:
            return _logged(name, Job(self._patience, background=True, is_wanted=is_wanted), task)

        return (self._background_tasks if waits else self._compute).submit(run)

    def spawn(self, name: str, task: Callable[[], T], job: Job | None = None) -> Future[T | None]:
        """Run `task` at once, for a caller that may stop waiting."""
        return start_thread(name, lambda: _logged(name, job or Job(self._patience), task))

    def repeat(self, name: str, seconds: float, task: Callable[[], object]) -> None:
        """Run `task` until `close`, whether or not it fails. Asking again changes nothing."""

        def loop() -> None:
            while not self._closed.wait(seconds):
                _logged(name, Job(self._patience, background=True), task)

        with self._starting:
            if task not in self._repeating:
                self._repeating[task] = start_thread(name, loop)

    def run_all(
        self,
        function: Callable[[T], object],
        items: Sequence[T],
        *,
        waits: bool,
        width: int = WAITING_THREADS,
        is_progress: bool = True,
    ) -> None:
        """Call `function` on every item, in parallel, and raise the first failure.

        `waits` says that the calls mostly wait for I/O, so more threads than cores pay off.
        `is_progress` says that each finished call renews the job's patience.
        The caller takes items too, so nested calls finish even when every pool is full.
        """
        job = current_job()
        remaining = iter(items)
        failures: list[BaseException] = []

        def drain() -> None:
            try:
                for item in remaining:
                    if failures:
                        return
                    job.check()
                    function(item)
                    if is_progress:
                        job.note_progress()
            except BaseException as failure:
                failures.append(failure)

        if not waits:
            pool, width = self._compute, min(width, CORES)
        else:
            pool = self._background_requests if job.background else self._requests
        # A cancelled helper stays in a busy pool's queue, where it must keep no buffer alive.
        helpers, drain_if_alive = [], weakref.proxy(drain)
        with contextlib.suppress(RuntimeError):  # Python is exiting, and a last write needs us
            for _ in range(min(width, len(items), WAITING_THREADS) - 1):
                helpers.append(pool.submit(contextvars.copy_context().run, drain_if_alive))
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        try:
            if failures:
                raise failures[0]
        finally:
            failures.clear()  # in a cycle with their tracebacks, they would keep buffers alive

    def close(self) -> None:
        self._closed.set()
        pools = (self._compute, self._requests, self._background_requests, self._background_tasks)
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)


def _logged(name: str, job: Job, task: Callable[[], T]) -> T | None:
    try:
        return job.run(task)
    except Exception as error:
        log_failure(name, error)
        return None
