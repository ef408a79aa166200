"""Parsing in other processes, since a library may crash or hang on a damaged file."""

import contextlib
import math
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from fsmount.store.drivers.files import parser_process
from fsmount.store.drivers.files.parser_process import Question, Reply, Wanted
from fsmount.store.errors import StoreError
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.jobs import current_job
from fsmount.store.runtime.memory import Allowance

_MOST_AT_ONCE = 4
_POLL_SECONDS = 0.1
_USUAL_SECONDS, _SECONDS_BEFORE_ANOTHER_TRY = 30.0, 300.0
_START = f"from {parser_process.__name__} import main; main()"


class _Parser:
    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.connection.Pipe()
        path = os.pathsep.join(os.path.abspath(each) for each in sys.path if each)
        # HDF5 would otherwise load any plug-in that a file names.
        settings = {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", "HDF5_PLUGIN_PRELOAD": "::"}
        try:
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    env=os.environ | settings,
                    cwd="/",
                    start_new_session=True,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
        except OSError as error:
            raise StoreError(f"cannot start a process to parse files: {error}") from None
        self.last_file, self.rested_at = "", time.monotonic()

    @property
    def is_usable(self) -> bool:
        """Well before it would leave by itself, so that it cannot do so as it is asked."""
        is_recent = time.monotonic() - self.rested_at < parser_process.IDLE_SECONDS * 0.8
        return is_recent and self.process.poll() is None

    def ask(self, question: Question, read: Callable[[int, int], Bytes]) -> Reply:
        """Only its own time counts against it, and not the store's."""
        job, seconds_left = current_job(), question.seconds
        with contextlib.suppress(EOFError, ConnectionError):
            self.connection.send(question)
            while seconds_left > 0:
                started = time.monotonic()
                has_spoken = self.connection.poll(_POLL_SECONDS)
                seconds_left -= time.monotonic() - started
                job.note_progress()
                job.check()
                if has_spoken:
                    if not isinstance(message := self.connection.recv(), Wanted):
                        return message
                    self.connection.send_bytes(read(*message))
        self.end()
        until = time.monotonic() + _SECONDS_BEFORE_ANOTHER_TRY
        if seconds_left <= 0:
            return Reply(b"", f"its parser had not finished after {question.seconds:.3g} s", until)
        code = self.process.returncode
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return Reply(b"", f"its parser crashed ({cause})", until)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


class _Pool:
    def __init__(self) -> None:
        self._resting: list[_Parser] = []
        self._turns = [Allowance(_MOST_AT_ONCE) for _ in ("near", "may stall")]

    def ask(self, question: Question, read: Callable[[int, int], Bytes], waits: bool) -> Reply:
        with self._turns[waits].reserve(1):
            parser = self._take(question.identity)
            try:
                reply = parser.ask(question, read)
            except BaseException:
                parser.end()
                raise
            parser.last_file, parser.rested_at = question.identity, time.monotonic()
            self._resting.append(parser)
            return reply

    def _take(self, identity: str) -> _Parser:
        """The one that has the file open, if it is free."""
        latest_first = self._resting[::-1]
        for parser in sorted(latest_first, key=lambda each: each.last_file != identity):
            with contextlib.suppress(ValueError):  # another thread has taken it
                self._resting.remove(parser)
                if parser.is_usable:
                    return parser
                parser.end()
        return _Parser()


_pools: dict[int, _Pool] = {}
"""By process, as a forked child must leave its parent's parsers alone."""


def ask(
    identity: str, name: str, size: int, call: bytes, read: Callable[[int, int], Bytes], waits: bool
) -> Reply:
    """Whatever `read` raises is raised here. A parser has as long as the job's patience."""
    job = current_job()
    job.before_waiting()
    seconds = job.patience if job.patience < math.inf else _USUAL_SECONDS
    pool = _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), _Pool())
    return pool.ask(Question(identity, name, size, call, seconds), read, waits)
