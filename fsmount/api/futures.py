"""Work that goes on while its caller does something else."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from fsmount.store.runtime.workers import fulfil

T = TypeVar("T")

_THREADS = 32


class Future(concurrent.futures.Future[T]):
    """It can also be awaited under asyncio. It cannot be cancelled."""

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


def start(function: Callable[[], T]) -> Future[T]:
    """Functions begin in the order given, so one may wait for an earlier one."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    _pool(os.getpid()).submit(fulfil, future, function)
    return future


def finished() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


@functools.cache
def _pool(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """Python waits for it at exit."""
    return concurrent.futures.ThreadPoolExecutor(_THREADS, "fsmount")
