"""A file that a program is saving, held on the state disk until it is complete."""

import itertools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.layout import Content
from fsmount.formats.stretches import Stretches
from fsmount.store.kv.local.files import write_all
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.jobs import JobLock, current_job
from fsmount.store.runtime.locks import FileLock
from fsmount.store.runtime.memory import SteadyMapping
from fsmount.store.runtime.spill import Lease, Room

PIECE_BYTES = 1 << 20
_numbers = itertools.count()


class IncompleteError(RefusedSaveError):
    """More writes could still make the file whole."""


class UnfinishedError(IncompleteError):
    """No pixel has been written yet. Some programs close such a file, then reopen and map it."""


class Spool:
    """The file lasts as long as this object. Without a `room`, only the disk limits it."""

    def __init__(self, folder: Path, room: Room | None = None) -> None:
        self.path = folder / f"save-{next(_numbers)}"
        self.size = 0
        self.written = Stretches()
        self.holes_are_zeros = False
        """Otherwise a file that is all holes is still waiting for its pixels."""
        self.may_grow = False
        """It is being committed before its last close."""
        self._room, self._lease, self._is_over_the_limit = room, Lease(room), False
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._file = FileLock(self._descriptor)
        weakref.finalize(self, _remove, self.path, self._file)

    @property
    def nbytes(self) -> int:
        return self._lease.nbytes

    def read(self, start: int, stop: int, *, wait: bool = True) -> bytes:
        return os.pread(self._descriptor, stop - start, start)

    def write(self, offset: int, data: Bytes) -> None:
        stop = offset + len(data)
        # One zero byte out beyond the end is how NumPy and tifffile extend a file.
        is_extension = offset > self.size and data == b"\0"
        grown = self.nbytes + sum(map(len, self.written.gaps(offset, stop)))
        if self._is_over_the_limit:
            self._lease.resize(grown)
        write_all(self._descriptor, offset, data)
        if not is_extension:
            self.written.add(offset, stop)
        self.size, self._is_over_the_limit = max(self.size, stop), True
        self._lease.resize(grown)  # last, so that even the write that is refused is kept
        self._is_over_the_limit = False

    def write_if_room(self, offset: int, data: Bytes) -> bool:
        """All of it or nothing."""
        before = self.nbytes
        try:
            self._lease.resize(
                before + sum(map(len, self.written.gaps(offset, offset + len(data))))
            )
            write_all(self._descriptor, offset, data)
        except OSError:
            self._lease.resize(before)
            return False
        self.written.add(offset, offset + len(data))
        self.size = max(self.size, offset + len(data))
        return True

    def fill(self, content: Content, span: range) -> None:
        for start in span[::PIECE_BYTES]:
            data = content.read(start, min(start + PIECE_BYTES, span.stop), wait=True)
            assert data is not None
            self.write(start, data)
            current_job().check()
            current_job().note_progress()

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)
        self.size = size
        self.written.cut_at(size)
        self._lease.resize(sum(map(len, self.written)))

    def beside(self) -> "Spool":
        """An empty one, under the same limit."""
        return Spool(self.path.parent, self._room)

    def copy(self) -> "Spool":
        other = self.beside()
        for span in self.written:
            other.fill(self, span)
        other.truncate(self.size)
        other.holes_are_zeros = self.holes_are_zeros
        return other

    def link(self, path: Path) -> None:
        """A second name needs no room, and keeps up with later writes. We keep it locked."""
        self._file.take()
        os.link(self.path, path)

    def move_to(self, room: Room) -> None:
        """It is no save under way any more."""
        self._lease.move_to(room)

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def require_pixels(self, start: int, stop: int) -> None:
        """Raises unless the file reaches `stop`, and something from `start` on was written."""
        is_blank = self.written.gaps(start, stop) == [range(start, stop)]
        if is_blank and not (self.holes_are_zeros and self.size >= stop):
            raise UnfinishedError("its pixels were never written")
        if self.size < stop:
            raise IncompleteError(f"it is incomplete: {self.size} of {stop} bytes")

    def mapped(self, offset: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return np.ndarray(shape, dtype, SteadyMapping(self._descriptor), offset)


class LateCopy(Spool):
    """A copy that is made at its first use, and is never written to.

    Before HDF5 replaces a file, it opens it for writing and closes it again.
    """

    def __init__(self, content: Content, room: Room) -> None:
        super().__init__(room.folder, room)
        self.size, self._copying = content.size, JobLock()
        self._original: Content | None = content

    def read(self, start: int, stop: int, *, wait: bool = True) -> bytes:
        self._make()
        return super().read(start, stop)

    def copy(self) -> Spool:
        self._make()
        return super().copy()

    def _make(self) -> None:
        with self._copying:
            if self._original:
                self.fill(self._original, range(self.size))
                self._original = None


def _remove(path: Path, file: FileLock) -> None:
    path.unlink(missing_ok=True)
    file.close()
