"""Hundreds of requests at once, on one thread."""

import asyncio
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

from fsmount.store.runtime.jobs import Job, current_job
from fsmount.store.runtime.workers import start_thread

T = TypeVar("T")
R = TypeVar("R")


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    start_thread("requests", loop.run_forever)
    return loop


class Batch(Generic[T, R]):
    """One caller's requests. Only the loop's thread changes it."""

    def __init__(
        self, send: "Callable[[T, Batch[T, R]], Coroutine[Any, Any, R]]", items: Sequence[T]
    ) -> None:
        self.send, self.items, self.job = send, items, current_job()
        self.outcomes: list[Any] = [None] * len(items)
        self.started = 0
        self.tasks: dict[asyncio.Task[R], int] = {}
        self.done = threading.Event()
        self.receiving = 0
        """How many bodies are arriving."""


class InFlight:
    """Keeps up to `most` of a store's requests under way, in the order in which they came.

    Read-ahead goes last and leaves some places free, so that no waiting reader queues behind it.
    """

    def __init__(self, most: int, silence: float) -> None:
        """The client itself gives up on a server that has been silent for `silence` seconds."""
        self._most, self._most_ahead = most, most - most // 8
        self._silence = silence
        self._running = 0
        self._urgent: deque[Batch[Any, Any]] = deque()
        self._ahead: deque[Batch[Any, Any]] = deque()
        self._answering = Job()
        """Its progress is that of all requests, which is what one in the queue waits for."""

    def run(
        self, send: Callable[[T, Batch[T, R]], Coroutine[Any, Any, R]], items: Sequence[T]
    ) -> list[R | BaseException]:
        """The outcome of `send` for each. All are dropped if the job stalls or is cancelled."""
        if not items:
            return []
        batch, loop = Batch(send, items), _loop(os.getpid())

        def is_over(seconds: float) -> bool:
            # The client says nothing until a body is whole, but fails by itself if one stops.
            if batch.receiving and batch.job.patience >= self._silence:
                batch.job.note_progress()
                self._answering.note_progress()
            return batch.done.wait(seconds)

        loop.call_soon_threadsafe(self._enqueue, batch)
        try:
            batch.job.wait_on(is_over, lambda: [] if batch.tasks else [self._answering])
        except BaseException:
            loop.call_soon_threadsafe(self._cancel, batch)
            raise
        outcomes, batch.outcomes = batch.outcomes, []
        return outcomes

    def _enqueue(self, batch: Batch[Any, Any]) -> None:
        (self._ahead if batch.job.background else self._urgent).append(batch)
        self._start_more()

    def _start_more(self) -> None:
        while self._running < (self._most if self._urgent else self._most_ahead):
            if not (queue := self._urgent or self._ahead):
                return
            batch = queue[0]
            if (number := batch.started) < len(batch.items):
                task = asyncio.create_task(batch.send(batch.items[number], batch))
                task.add_done_callback(functools.partial(self._finish, batch))
                batch.tasks[task] = number
                batch.started += 1
                self._running += 1
            if batch.started == len(batch.items):
                queue.popleft()

    def _finish(self, batch: Batch[Any, Any], task: asyncio.Task[Any]) -> None:
        self._running -= 1
        number = batch.tasks.pop(task)
        if not task.cancelled():
            if (error := task.exception()) is None:
                batch.job.note_progress()
                self._answering.note_progress()
            batch.outcomes[number] = error or task.result()
        if not batch.tasks and batch.started == len(batch.items):
            batch.done.set()
        self._start_more()

    @staticmethod
    def _cancel(batch: Batch[Any, Any]) -> None:
        batch.started = len(batch.items)
        for task in batch.tasks:
            task.cancel()
