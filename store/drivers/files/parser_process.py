"""The process in which libraries parse files. It has no file of its own, and asks for each byte."""

import contextlib
import io
import math
import os
import pickle
import resource
import signal
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from fsmount.store.errors import MetadataError

T = TypeVar("T")

IDLE_SECONDS = 60.0
MOST_MEMORY = 2 << 30
_BLOCK_BYTES, _MOST_BLOCKS, _MOST_FILES = 16 << 10, 256, 8


class Question(NamedTuple):
    identity: str
    name: str
    size: int
    call: bytes
    """A function and its arguments, pickled."""
    seconds: float


class Wanted(NamedTuple):
    start: int
    stop: int


class Reply(NamedTuple):
    value: bytes
    failure: str | None = None
    holds_until: float = math.inf
    """By the monotonic clock. A crash or a hang may be the machine's fault, and not the file's."""


class OpenFile(io.RawIOBase):
    """One version of a file, for a library to seek in and read."""

    def __init__(self, question: Question, parent: Connection) -> None:
        self.name, self.size = question.name, question.size
        self._parent, self._position = parent, 0
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._opened: dict[Callable[..., Any], Any] = {}

    def opened_by(self, library: Callable[["OpenFile"], T]) -> T:
        """What `library` makes of this file, kept for later questions while there is room."""
        if library not in self._opened:
            self.seek(0)
            self._opened[library] = library(self)
        return self._opened[library]

    def close(self) -> None:
        while self._opened:
            with contextlib.suppress(Exception):
                self._opened.popitem()[1].close()

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self.size)[whence]) < 0:
            raise OSError("the file is too short")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(self.size)

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self.size if size is None or size < 0 else min(start + size, self.size)
        if stop <= start:
            return b""
        self._position = stop
        if stop - start > _BLOCK_BYTES:
            return self._fetch(start, stop)
        first, last = start // _BLOCK_BYTES, (stop - 1) // _BLOCK_BYTES
        data = self._block(first) + (self._block(last) if last > first else b"")
        return data[start - first * _BLOCK_BYTES : stop - first * _BLOCK_BYTES]

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)

    def _block(self, number: int) -> bytes:
        if number not in self._blocks:
            start = number * _BLOCK_BYTES
            self._blocks[number] = self._fetch(start, min(start + _BLOCK_BYTES, self.size))
            if len(self._blocks) > _MOST_BLOCKS:
                self._blocks.popitem(last=False)
        self._blocks.move_to_end(number)
        return self._blocks[number]

    def _fetch(self, start: int, stop: int) -> bytes:
        """If the store fails we are ended, so no library can take that for the end of the file."""
        self._parent.send(Wanted(start, stop))
        return self._parent.recv_bytes()


def _answer(question: Question, file: OpenFile) -> Reply:
    # The parent ends a parser that hangs, unless it has been killed itself.
    signal.setitimer(signal.ITIMER_PROF, 2 * question.seconds)
    try:
        function, arguments = pickle.loads(question.call)
        file.seek(0)
        return Reply(pickle.dumps(function(file, *arguments), pickle.HIGHEST_PROTOCOL))
    except MemoryError:
        return Reply(b"", f"parsing it takes more than {MOST_MEMORY >> 30} GiB")
    except MetadataError as error:
        return Reply(b"", str(error))
    except Exception as error:  # libraries raise every kind for a bad file
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        return Reply(b"", f"it is damaged or cut short ({cause})")


def serve(parent: Connection) -> None:
    files: OrderedDict[str, OpenFile] = OrderedDict()
    while parent.poll(IDLE_SECONDS):
        question: Question = parent.recv()
        file = files.setdefault(question.identity, OpenFile(question, parent))
        files.move_to_end(question.identity)
        if len(files) > _MOST_FILES:
            files.popitem(last=False)[1].close()
        parent.send(_answer(question, file))


def main() -> None:
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    with contextlib.suppress(EOFError, OSError):
        serve(Connection(int(sys.argv[1])))
    os._exit(0)  # libraries would read as they close their files
