"""A file that a program is saving, held on the state disk until it is complete."""

import bisect
import itertools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.store.kv.local import write_all
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.memory import SteadyMapping

_numbers = itertools.count()


class IncompleteError(RefusedSaveError):
    """More writes could still make the file whole."""


class UnfinishedError(IncompleteError):
    """No pixel has been written yet. Some programs close such a file, then reopen and map it."""


class Spool:
    """The file lasts as long as this object."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"save-{next(_numbers)}"
        self.size = 0
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._edges: list[int] = []
        """Starts and stops, alternately, of the stretches that were written rather than skipped."""
        weakref.finalize(self, _remove, self.path, self._descriptor)

    def read(self, start: int, stop: int, *, wait: bool = True) -> bytes:
        return os.pread(self._descriptor, stop - start, start)

    def write(self, offset: int, data: Bytes) -> None:
        write_all(self._descriptor, offset, data)
        stop = offset + len(data)
        # One zero byte out beyond the end is how NumPy and tifffile extend a file.
        if not (offset > self.size and data == b"\0"):
            low = bisect.bisect_left(self._edges, offset)
            high = bisect.bisect_right(self._edges, stop)
            self._edges[low:high] = [offset] * (low % 2 == 0) + [stop] * (high % 2 == 0)
        self.size = max(self.size, stop)

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)
        self.size = size
        kept = bisect.bisect_left(self._edges, size)
        self._edges[kept:] = [size] * (kept % 2)

    def require_pixels(self, start: int, stop: int) -> None:
        """Raises unless the file reaches `stop`, and something from `start` on was written."""
        after_start = bisect.bisect_right(self._edges, start)
        inside = after_start % 2 or bisect.bisect_left(self._edges, stop) > after_start
        if start < stop and not inside:
            raise UnfinishedError("its pixels were never written")
        if self.size < stop:
            raise IncompleteError(f"it is incomplete: {self.size} of {stop} bytes")

    def mapped(self, offset: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return np.ndarray(shape, dtype, SteadyMapping(self._descriptor), offset)


def _remove(path: Path, descriptor: int) -> None:
    path.unlink(missing_ok=True)
    os.close(descriptor)
