"""Requests under way. Each gets exactly one reply: its work's, or an error if that is too late.

Work is too late once it has stopped moving, or once its caller has gone.
"""

import errno
import functools
import logging
import math
import mmap
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from fsmount.fuse import callers
from fsmount.fuse.callers import Fate
from fsmount.fuse.errnos import errno_for
from fsmount.fuse.protocol import Opcode
from fsmount.saving.processes.writers import Caller
from fsmount.store.errors import CancelledError, StalledError
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.jobs import Job, Owner, WouldBlock
from fsmount.store.runtime.workers import log_failure, start_thread
from fsmount.tree.held import Inode

log = logging.getLogger(__name__)

Reply = Sequence[Bytes]
Send = Callable[[int, int, Reply], bool]

SLOW_SECONDS = 0.5
_WATCHING_SECONDS = 0.1
# Some programs open a file anew for each plane, and will want what the kernel is reading ahead.
_REOPENING_SECONDS = 0.2
_IDLE_THREAD_SECONDS = 2.0

_CANCELLABLE = {
    *(Opcode.LOOKUP, Opcode.GETATTR, Opcode.OPEN, Opcode.READ),
    *(Opcode.OPENDIR, Opcode.READDIRPLUS),
}
_KINDS = {int(opcode): opcode.name.lower() for opcode in Opcode}
_KINDS |= {Opcode.READDIRPLUS: "readdir", Opcode.RENAME2: "rename"}


class Request:
    inode: Inode | None = None
    name = ""
    """In that folder, if it is about one."""
    owner: Owner | None = None
    """Of any read-ahead that its work starts."""
    paged_bytes = 0
    """For a read into the page cache, its size. More than a page is the kernel's read-ahead."""
    on_stall: Callable[[StalledError], None] | None = None
    """Called before the caller hears that the request has stalled or was cancelled."""
    undo: Callable[[], None] | None = None
    """Takes back the inodes and handles that its work has made, if no reply hands them over."""

    job: Job
    started: float
    cancelled: threading.Event
    must_finish = False
    is_interrupted = False
    closed_at = math.inf

    def __init__(self, opcode: int, unique: int, thread: int, uid: int | None = None) -> None:
        self.opcode, self.unique, self.thread, self.uid = opcode, unique, thread, uid

    @property
    def caller(self) -> Caller:
        return Caller(self.thread, self.uid)

    @property
    def kind(self) -> str:
        return _KINDS[self.opcode]

    @property
    def path(self) -> str:
        if self.inode is None:
            return "a closed file"
        return self.inode.path_of(self.name) if self.name else self.inode.path

    def __str__(self) -> str:
        return f"{self.kind} {self.path}"


class Requests:
    """One thread calls `attempt`, `start` and the `note` methods. Another keeps calling `watch`."""

    def __init__(self, send: Send, timeout: float) -> None:
        self._send, self._timeout = send, timeout
        self._unanswered: dict[int, Request] = {}
        """Those that have a thread. Whoever takes one out has the right to reply."""
        self._threads = _Threads()

    def __len__(self) -> int:
        return len(self._unanswered)

    def attempt(self, request: Request, work: Callable[[], Reply | None]) -> bool:
        """Answer here and now, unless `work` would have to wait. It must then have done nothing."""
        try:
            reply = Job(self._timeout, may_wait=False, owner=request.owner).run(work)
        except WouldBlock:
            return False
        if reply is not None:
            self.reply(request, reply)
        return reply is not None

    def start(self, request: Request, work: Callable[[], Reply], *, share: float = 1.0) -> None:
        """Answer from a thread, which may be quiet for that share of `timeout`."""
        request.started = time.monotonic()
        request.cancelled = cancelled = threading.Event()
        request.job = Job(
            self._timeout * share, owner=request.owner, is_wanted=lambda: not cancelled.is_set()
        )
        self._unanswered[request.unique] = request
        try:
            self._threads.run(functools.partial(self._work_on, request, work))
        except RuntimeError as error:  # the system has no more threads
            if self._claim(request):
                self.fail(request, error)

    def answer(self, request: Request, work: Callable[[], Reply]) -> None:
        if not self.attempt(request, work):
            self.start(request, work)

    def reply(self, request: Request, reply: Reply = ()) -> None:
        if not self._send(request.unique, 0, reply):
            self._undo(request)

    def decline(self, request: Request, code: int) -> None:
        """For an answer that is no failure, and needs no reason."""
        self._send(request.unique, -code, ())

    def fail(self, request: Request, error: BaseException) -> None:
        if isinstance(error, StalledError) and request.on_stall:
            request.on_stall(error)
        self._undo(request)
        self._send(request.unique, -errno_for(error, request, request.uid), ())

    def note_interrupt(self, unique: int) -> None:
        if request := self._unanswered.get(unique):
            request.is_interrupted = True

    def note_close(self, inode: Inode, thread: int) -> None:
        """A thread that closes a file is not waiting for a read, so those of its own are ahead."""
        for read in self._paged_reads(inode) if thread else ():
            is_ahead = read.paged_bytes > mmap.PAGESIZE
            if read.thread == thread or (is_ahead and callers.share_a_process(thread, read.thread)):
                read.closed_at = time.monotonic()

    def note_open(self, inode: Inode) -> None:
        for read in self._paged_reads(inode):
            read.closed_at = math.inf

    def watch(self) -> float:
        """End the requests that have stalled or lost their callers. Gives when to call again."""
        fate_of, seconds = functools.cache(callers.fate_of), _WATCHING_SECONDS
        for request in list(self._unanswered.values()):
            if request.opcode in _CANCELLABLE and _is_unwanted(request, fate_of):
                self._cancel(request, errno.EINTR)
                continue
            try:
                request.job.check()
            except StalledError as error:
                self._give_up(request, error)
            else:
                seconds = min(seconds, request.job.seconds_left())
        return max(seconds, 0)

    def cancel_reads(self) -> None:
        """The mount is ending. What changes something is left to finish."""
        for request in list(self._unanswered.values()):
            if request.opcode in _CANCELLABLE:
                self._cancel(request, errno.ENOTCONN)

    def waiting(self) -> list[dict[str, Any]]:
        """The slow ones, oldest first."""
        now = time.monotonic()
        return [
            {"request": request.kind, "path": request.path, "seconds": now - request.started}
            for request in list(self._unanswered.values())
            if now - request.started >= SLOW_SECONDS
        ]

    def _work_on(self, request: Request, work: Callable[[], Reply]) -> None:
        is_ours = False
        try:
            reply = request.job.run(work)
            if is_ours := self._claim(request):
                self.reply(request, reply)
            else:
                self._undo(request)
        except BaseException as error:
            if is_ours or self._claim(request):
                self.fail(request, error)
                return
            self._undo(request)
            if not (request.cancelled.is_set() and isinstance(error, StalledError)):
                log_failure(f"{request}, which had been given up,", error)

    def _give_up(self, request: Request, error: StalledError) -> None:
        if self._claim(request):
            request.job.is_abandoned = not request.must_finish
            if request.on_stall:
                request.on_stall(error)
            self._send(request.unique, -errno_for(error, request, request.uid), ())

    def _cancel(self, request: Request, code: int) -> None:
        if self._claim(request):
            request.cancelled.set()
            log.debug("%s: cancelled", request)
            if request.on_stall:
                request.on_stall(CancelledError("its caller has gone"))
            self._send(request.unique, -code, ())

    def _claim(self, request: Request) -> bool:
        if self._unanswered.pop(request.unique, None) is None:
            return False
        if (seconds := time.monotonic() - request.started) >= SLOW_SECONDS:
            log.debug("%s %r took %.2f s", request.kind, request.path, seconds)
        return True

    def _undo(self, request: Request) -> None:
        """In a thread and a job of its own, as closing a handle may have to wait."""
        if undo := request.undo:
            request.undo = None
            self._threads.run(lambda: Job(self._timeout).run(undo))

    def _paged_reads(self, inode: Inode) -> list[Request]:
        return [r for r in list(self._unanswered.values()) if r.inode is inode and r.paged_bytes]


def _is_unwanted(request: Request, fate_of: Callable[[int], Fate]) -> bool:
    """Failing read-ahead fails no program: whoever needs one of its pages asks for it again."""
    now = time.monotonic()
    if now - request.closed_at >= _REOPENING_SECONDS:
        return True
    if now - request.started < _WATCHING_SECONDS and not request.is_interrupted:
        return False
    if (fate := fate_of(request.thread)) is not Fate.HANDLING_CTRL_C:
        return fate is Fate.DYING
    if request.paged_bytes and not callers.is_in_system_call(request.thread):
        return False
    # The signal is for one thread of the process, and the kernel interrupts only that one.
    return request.is_interrupted or request.paged_bytes > mmap.PAGESIZE


class _Threads:
    """As many as there are tasks, so that no number of stalled ones holds up another."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Callable[[], None]]] = []
        self._lock = threading.Lock()

    def run(self, task: Callable[[], None]) -> None:
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = queue.SimpleQueue()
            start_thread("answering", functools.partial(self._serve, inbox))
        inbox.put(task)

    def _serve(self, inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
        while True:
            try:
                task = inbox.get(timeout=_IDLE_THREAD_SECONDS)
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle:
                        self._idle.remove(inbox)
                        return
                continue
            try:
                task()
            except Exception as error:
                log_failure("answering a request", error)
            del task  # it holds a request's buffers
            with self._lock:
                self._idle.append(inbox)


class RecentStalls:
    """Where a program has just sat out one stall, so that its next request can be given less."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._moments: dict[int, float] = {}

    def note(self, number: int) -> None:
        recent = {n: moment for n, moment in self._moments.items() if n in self}
        self._moments = recent | {number: time.monotonic()}

    def __contains__(self, number: int) -> bool:
        return time.monotonic() - self._moments.get(number, -math.inf) < self._seconds
