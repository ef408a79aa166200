"""Memory for work in flight: a share to wait for, mapped files, and large buffers to use again."""

import contextlib
import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Iterator

import numpy as np

from fsmount.store.runtime.jobs import Job, current_job

# glibc hands anything this large back to the kernel as soon as it is freed.
_RECYCLED_FROM_BYTES = 32 << 20
_CACHE_LINE_BYTES = 64


class Allowance:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._reserved = 0
        self._holders: list[Job] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def reserve(self, nbytes: int) -> Iterator[None]:
        """Wait for room. A request over the capacity gets in alone, so nesting could deadlock."""

        def has_room() -> bool:
            return not self._reserved or self._reserved + nbytes <= self.capacity

        job = current_job()
        with self._changed:
            if not has_room():
                job.wait_on(lambda s: self._changed.wait_for(has_room, s), lambda: self._holders)
            self._reserved += nbytes
            self._holders.append(job)
        try:
            yield
        finally:
            with self._changed:
                self._reserved -= nbytes
                self._holders.remove(job)
                self._changed.notify_all()


class SteadyMapping(mmap.mmap):
    """Of a file of our own that will not change, so that its values need not be copied."""

    def __new__(cls, descriptor: int) -> "SteadyMapping":
        return super().__new__(cls, descriptor, 0, prot=mmap.PROT_READ)


class Buffers:
    """Keeps the last large buffer freed: faulting in fresh pages costs as much as decoding."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._spare: deque[np.ndarray] = deque(maxlen=1)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if dtype.kind not in "biufc" or not _RECYCLED_FROM_BYTES <= nbytes <= self._largest:
            return np.empty(shape, dtype)
        try:
            buffer = self._spare.pop()
        except IndexError:
            buffer = np.empty(0, np.uint8)
        if buffer.nbytes != nbytes:
            # The kernel scatters chunks fastest into whole lines of the CPU's cache.
            buffer = np.empty(nbytes + _CACHE_LINE_BYTES, np.uint8)
            buffer = buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES :][:nbytes]
        # Through a memoryview, so that every view of the result refers to `loan` and not past it.
        loan = np.frombuffer(buffer.data, dtype)
        weakref.finalize(loan, self._spare.append, buffer).atexit = False
        return loan.reshape(shape)
