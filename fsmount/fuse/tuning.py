"""Settings of the kernel and the C library that matter to speed. The mount works without them."""

import contextlib
import ctypes
import os
import platform
import sys
from importlib.abc import MetaPathFinder
from pathlib import Path

from fsmount.mount_table import MountEntry

_READ_AHEAD_KIB = 1024
_BACKGROUND_REQUESTS = 128
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def recycle_buffers() -> None:
    """Have glibc reuse freed chunks and tiles: faulting in fresh pages costs more than decoding."""
    # Arrow's default pool keeps a heap for each of our hundred threads, and its aligned buffers
    # fragment glibc's. jemalloc does neither, but only Arrow's wheels for x86 have it.
    pool = "jemalloc" if platform.machine() == "x86_64" else "system"
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", pool)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)  # with one heap, what one thread frees serves all
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


class _NoPandas(MetaPathFinder):
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("a mount does without pandas", name=name)


def keep_pandas_out() -> None:
    """pyarrow imports it wherever it is installed, which delays a table's first read."""
    sys.meta_path.insert(0, _NoPandas())


def widen_requests(mount: MountEntry) -> None:
    """Only root may. By default reads come 128 KiB at a time, and 12 stalled ones block all."""
    connection = Path("/sys/fs/fuse/connections", mount.device.partition(":")[2])
    settings = {
        Path("/sys/class/bdi", mount.device, "read_ahead_kb"): _READ_AHEAD_KIB,
        connection / "max_background": _BACKGROUND_REQUESTS,
        connection / "congestion_threshold": _BACKGROUND_REQUESTS * 3 // 4,
    }
    for path, value in settings.items():
        with contextlib.suppress(OSError):
            path.write_text(str(value))
