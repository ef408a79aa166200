"""Settings of the kernel and the C library that matter to speed. The mount works without them."""

import contextlib
import ctypes
import gc
import mmap
import os
import resource
import sys
from importlib.abc import MetaPathFinder
from pathlib import Path

from fsmount.mount_table import MountEntry

TRIMMING_SECONDS = 0.1
_UNBUDGETED_BYTES = 128 << 20  # Python and the libraries
_GROWTH_BETWEEN_TRIMS = 16 << 20
_MOST_BYTES_IN_HUGE_PAGES = 1 << 30
_HEAP_STEP_BYTES = 16 << 20  # below the size that glibc maps by itself
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_READ_AHEAD_KIB = 1024
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def recycle_buffers() -> None:
    """Have glibc reuse freed chunks and tiles: faulting in fresh pages costs more than decoding."""
    # Arrow's default pool keeps a heap for each of our hundred threads, and its jemalloc hands
    # large buffers straight back to the kernel.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)  # with one heap, what one thread frees serves all
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def prefer_huge_pages(budget: int) -> None:
    """Have the next stretch of the heap fault in 2 MiB at a time. It takes no memory until used.

    NumPy asks this for its own buffers, but fetched bytes and Arrow's buffers get small pages.
    glibc's tunable for it can only be set before a process starts.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):  # not glibc
        return
    libc.malloc.restype = ctypes.c_void_p
    count = min(budget, _MOST_BYTES_IN_HUGE_PAGES) // _HEAP_STEP_BYTES
    # The last is never touched or freed, so that the heap cannot shrink and lose the advice.
    blocks = [libc.malloc(_HEAP_STEP_BYTES) for _ in range(count + 1)]
    for block in filter(None, blocks[:-1]):
        first_page = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(first_page, _HEAP_STEP_BYTES + mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


class HeapTrimmer:
    """Buffers of many sizes leave holes in the heap, which glibc keeps.

    That is quick, and harmless until the process has outgrown its budget.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget + _UNBUDGETED_BYTES
        self._after_trimming = 0
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

    def __call__(self) -> None:
        resident = _resident_bytes()
        self._after_trimming = min(self._after_trimming, resident)
        if self._trim and resident > max(
            self._budget, self._after_trimming + _GROWTH_BETWEEN_TRIMS
        ):
            self._trim(0)
            self._after_trimming = _resident_bytes()


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class _NoPandas(MetaPathFinder):
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("a mount does without pandas", name=name)


def keep_pandas_out() -> None:
    """pyarrow imports it wherever it is installed, which delays a table's first read."""
    sys.meta_path.insert(0, _NoPandas())


def freeze_loaded_objects() -> None:
    """Modules last for good, and every full collection would walk them again with the GIL held."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)  # a read makes many, and next to no cycles


def allow_many_descriptors() -> None:
    """Each request in flight needs a socket or a file, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def widen_read_ahead(mount: MountEntry) -> None:
    """Only root may, and only after INIT. By default reads come 128 KiB at a time."""
    with contextlib.suppress(OSError):
        Path("/sys/class/bdi", mount.device, "read_ahead_kb").write_text(str(_READ_AHEAD_KIB))
