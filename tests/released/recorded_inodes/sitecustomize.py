"""On PYTHONPATH, this has unpacked files report the inode numbers that they had when packed.

A local file's version includes its inode number, and no system call can choose one.
"""

import json
import os

from fsmount.store.codecs import native

_RECORDED = json.loads(os.environ["RECORDED_INODES"])


def _as_recorded(stat):
    def wrapper(*arguments, **keywords):
        status = stat(*arguments, **keywords)
        number = _RECORDED.get(f"{status.st_dev} {status.st_ino} {status.st_mtime_ns}")
        if number is None:
            return status
        _, ((mode, _, *rest), named) = status.__reduce__()
        return os.stat_result((mode, number, *rest), named)

    return wrapper


class _Entry:
    def __init__(self, entry):
        self._entry = entry
        self.stat = _as_recorded(entry.stat)

    def __getattr__(self, name):
        return getattr(self._entry, name)

    def __fspath__(self):
        return self._entry.path


class _Scan:
    def __init__(self, *arguments, scandir=os.scandir):
        self._entries = scandir(*arguments)
        self.close = self._entries.close

    def __iter__(self):
        return self

    def __next__(self):
        return _Entry(next(self._entries))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _read_no_files(requests, limit):
    """The kernel makes its own system calls, so every file is left to Python's."""
    return [True] * len(requests)


native.read_files = _read_no_files
os.stat, os.lstat, os.fstat = map(_as_recorded, (os.stat, os.lstat, os.fstat))
os.scandir = _Scan
