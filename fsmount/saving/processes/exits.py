"""How a writer ends, which is known only after its files are closed."""

import contextlib
import ctypes
import fcntl
import functools
import os
import select
import struct
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from fsmount.saving.processes.writers import Failure, Writer
from fsmount.store.runtime.jobs import JobLock, current_job
from fsmount.store.runtime.workers import Workers, log_failure

_SYS_PIDFD_OPEN = 434  # conda-forge's Python is built without `os.pidfd_open`
_INFO = struct.Struct("=Q52xi")  # <linux/pidfd.h>: which fields are filled in, and the exit status
_PIDFD_GET_INFO, _INFO_EXIT = 0xC040FF0B, 1 << 3
_SWEEP_SECONDS = 0.05
_REAPING_SECONDS = 1.0


class Ending:
    """/proc forgets a process once its parent has reaped it. Since Linux 6.15 a pidfd does not."""

    def __init__(self, writer: Writer) -> None:
        """Make it while the process is waiting for us, and so surely has its pid."""
        self.writer = writer
        self._failure: Failure | None = None
        self._descriptor = ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, writer.pid, 0)
        if self._descriptor >= 0:
            weakref.finalize(self, os.close, self._descriptor)

    def has_come(self, within: float = 0) -> bool:
        if self._descriptor < 0:
            return False
        (poll := select.poll()).register(self._descriptor, select.POLLIN)
        return bool(poll.poll(1000 * within))

    def failure(self, within: float = 0) -> Failure | None:
        """None if it ended well, is still running after that many seconds, or cannot be seen."""
        current_job().note_progress(quiet_for=within)
        self._failure = self._failure or self.writer.failure()
        if not self._failure and self.has_come(within):
            self._failure = self.writer.failure() or self._failure_once_reaped()
        return self._failure

    def _failure_once_reaped(self) -> Failure | None:
        """Until then /proc has the status, but shows it only to its owner and to root."""
        if os.geteuid() not in (0, self.writer.uid):
            (poll := select.poll()).register(self._descriptor, select.POLLHUP)
            poll.poll(1000 * _REAPING_SECONDS)
        with contextlib.suppress(OSError):
            answer = fcntl.ioctl(self._descriptor, _PIDFD_GET_INFO, _INFO.pack(_INFO_EXIT, 0))
            known, status = _INFO.unpack(answer)
            if known & _INFO_EXIT and status:
                return Failure.of(self.writer.program, status)
        return None


@dataclass
class _Watch:
    until: float
    on_failure: Callable[[Failure], None]
    is_urgent: bool


class Exits:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._endings: weakref.WeakValueDictionary[Writer, Ending] = weakref.WeakValueDictionary()
        self._watches: dict[Ending, list[_Watch]] = {}
        self._urgent: set[Ending] = set()
        self._lock, self._settling = threading.Lock(), JobLock()

    def of(self, writer: Writer) -> Ending:
        with self._lock:
            return self._endings.get(writer) or self._endings.setdefault(writer, Ending(writer))

    def watch(
        self,
        ending: Ending,
        seconds: float,
        on_failure: Callable[[Failure], None],
        *,
        is_urgent: bool = False,
    ) -> None:
        """`is_urgent` says that `on_failure` changes what readers must be shown."""
        if ending.writer.pid:
            with self._lock:
                watch = _Watch(time.monotonic() + seconds, on_failure, is_urgent)
                self._watches.setdefault(ending, []).append(watch)
                self._urgent |= {ending} if is_urgent else set()
            self._workers.repeat("watching writers", _SWEEP_SECONDS, self.settle)

    def settle_urgent(self) -> None:
        """So that the program that runs next sees what became of the last one's save."""
        if any(ending.has_come() for ending in list(self._urgent)):
            current_job().before_waiting()
            self.settle()

    def settle(self) -> None:
        with self._settling:
            for ending in list(self._watches):
                has_come, now = ending.has_come(), time.monotonic()
                failure = ending.failure() if has_come else None
                with self._lock:
                    watches = self._watches.pop(ending)
                    if left := [each for each in watches if each.until > now and not has_come]:
                        self._watches[ending] = left
                if failure:
                    for watch in reversed(watches):  # as commits are undone
                        _call(functools.partial(watch.on_failure, failure))
                with self._lock:
                    if not any(each.is_urgent for each in self._watches.get(ending, ())):
                        self._urgent.discard(ending)


def _call(work: Callable[[], None]) -> None:
    try:
        work()
    except Exception as error:  # it must not keep later ones from their turn
        log_failure("dealing with a writer's failure", error)
