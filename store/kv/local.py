"""A folder on a local or network disk.

Writes follow TensorStore's protocol, so both can write side by side: lock `KEY.__lock`,
compare KEY's version, fill the lock file, and rename it to KEY.
"""

import contextlib
import errno
import fcntl
import functools
import os
import stat
import struct
import time
from collections.abc import Iterable, Iterator

from fsmount.store.errors import AccessDeniedError, ConflictError, StoreError
from fsmount.store.kv import base
from fsmount.store.kv.base import Bytes, KeyValueStore, Listing, Stat, StoreOptions, Value
from fsmount.store.location import join
from fsmount.store.runtime import evidence
from fsmount.store.runtime.jobs import current_job

LOCK_SUFFIX = ".__lock"
_WHOLE_FILE_LOCK = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
# O_NONBLOCK: opening a named pipe must not hang.
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_ABSENT = (FileNotFoundError, NotADirectoryError)
_FOLDER_CHECK_SECONDS = 5


class LocalStore(KeyValueStore):
    is_remote = False

    def __init__(self, path: str, options: StoreOptions) -> None:
        self.root = os.path.realpath(path)
        super().__init__(self.root)
        self._follow_links = options.follow_links
        self._real_folder = functools.lru_cache(maxsize=4096)(self._resolve_folder)
        try:
            os.stat(self.root)
        except OSError as error:
            raise self._failure("", error) from None

    def can_compare_and_swap(self) -> bool:
        return True

    def read_siblings(self, stem: str, endings: Iterable[int], *, limit: int) -> list[Bytes | None]:
        """Checks the path and keeps the accounts once: for a small file they cost more than I/O."""
        first = base.check_key(f"{stem}0")
        try:
            start = self._path(first)[:-1]
        except OSError as error:
            raise self._failure(first, error) from None
        found: list[Bytes | None] = []
        nbytes = 0
        for ending in endings:
            key = f"{stem}{ending}"
            data, status = self._read_file(key, f"{start}{ending}", None, limit) or (None, None)
            evidence.observe(self, key, status and _version(status))
            found.append(data)
            nbytes += len(data or b"")
        self._count(requests=len(found), bytes_read=nbytes)
        return found

    def _read(self, key: str, part: slice | None, limit: int | None) -> Value | None:
        try:
            path = self._path(key)
        except OSError as error:
            raise self._failure(key, error) from None
        found = self._read_file(key, path, part, limit)
        return found and Value(found[0], _stat_of(found[1]))

    def _read_file(
        self, key: str, path: str, part: slice | None, limit: int | None
    ) -> tuple[bytes, os.stat_result] | None:
        try:
            descriptor = self._open(path)
        except _ABSENT:
            return None
        except OSError as error:
            raise self._failure(key, error) from None
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                if stat.S_ISDIR(status.st_mode):
                    return None
                raise StoreError(f"{self.describe(key)} is not a regular file")
            start, stop, _ = part.indices(status.st_size) if part else (0, status.st_size, 1)
            self._check_size(key, stop - start, limit)
            data = os.pread(descriptor, max(0, stop - start), start)
            while len(data) < stop - start:
                if not (more := os.pread(descriptor, stop - start - len(data), start + len(data))):
                    raise StoreError(f"{self.describe(key)} shrank while it was being read")
                data += more
            return data, status
        except OSError as error:
            raise self._failure(key, error) from None
        finally:
            os.close(descriptor)

    def _stat(self, key: str) -> Stat | None:
        try:
            path = self._path(key)
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                status = os.stat(self._follow(path))
        except _ABSENT:
            return None
        except OSError as error:
            raise self._failure(key, error) from None
        return _stat_of(status) if stat.S_ISREG(status.st_mode) else None

    def _list(self, folder: str) -> Listing:
        listing = Listing()
        try:
            path = self._inside(join(self.root, folder))
            listing.modified_ns = os.stat(path).st_mtime_ns
            with os.scandir(path) as entries:
                for entry in entries:
                    with contextlib.suppress(StoreError, OSError):
                        if entry.is_symlink():
                            self._follow(entry.path)
                        if entry.is_dir():
                            listing.folders.add(entry.name)
                        elif entry.is_file() and not entry.name.endswith(LOCK_SUFFIX):
                            listing.files[entry.name] = _stat_of(entry.stat())
        except _ABSENT:
            pass
        except OSError as error:
            raise self._failure(folder, error) from None
        return listing

    def _write(self, key: str, data: Bytes, expect: base.Expected) -> None:
        try:
            path = self._path(key)
            self._make_folder(os.path.dirname(path))
            with hold_lock_file(path + LOCK_SUFFIX) as descriptor:
                old = self._stat(key)
                if expect is not base.ANYTHING and (old.version if old else None) != expect:
                    raise ConflictError(f"{self.describe(key)} was changed by someone else")
                if os.fstat(descriptor).st_size:
                    os.ftruncate(descriptor, 0)
                write_all(descriptor, 0, data)
                # Inode numbers are reused, so within one clock tick only this tells versions apart.
                if old and os.fstat(descriptor).st_mtime_ns <= old.modified_ns:
                    os.utime(descriptor, ns=(old.modified_ns + 1, old.modified_ns + 1))
                os.fsync(descriptor)
                os.rename(path + LOCK_SUFFIX, path)
            sync_folder(os.path.dirname(path))
        except OSError as error:
            raise self._failure(key, error) from None

    def _delete(self, key: str) -> None:
        """Also the folders that this empties, as in an object store."""
        try:
            path = self._path(key)
            with contextlib.suppress(*_ABSENT):
                os.unlink(path)
            with contextlib.suppress(OSError):
                while key := key.rpartition("/")[0]:
                    os.rmdir(os.path.dirname(path))
                    path = os.path.dirname(path)
            with contextlib.suppress(*_ABSENT):
                sync_folder(os.path.dirname(path))
        except OSError as error:
            raise self._failure(key, error) from None

    def _make_folder(self, path: str) -> None:
        if os.path.isdir(path):
            return
        if path == self.root:  # an unplugged disk must not be recreated on the one below it
            raise StoreError(f"{self.root} has vanished")
        self._make_folder(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
        sync_folder(os.path.dirname(path))

    def _open(self, path: str) -> int:
        try:
            return os.open(path, _READ_FLAGS)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
        return os.open(self._follow(path), _READ_FLAGS)

    def _path(self, key: str) -> str:
        """Where `key` is, with every folder on the way checked. Its last part may be a link."""
        if not key:
            return self.root
        folder, _, name = key.rpartition("/")
        period = int(time.monotonic() / _FOLDER_CHECK_SECONDS)
        return f"{self._real_folder(folder, period)}/{name}"

    def _resolve_folder(self, folder: str, period: int) -> str:
        if not folder:
            return self.root
        parent, _, name = folder.rpartition("/")
        path = f"{self._real_folder(parent, period)}/{name}"
        return self._follow(path) if os.path.islink(path) else path

    def _follow(self, link: str) -> str:
        target = self._inside(link)
        if not os.path.exists(target):  # git-annex leaves these for data it has not fetched
            raise StoreError(f"{link} is a broken link")
        return target

    def _inside(self, path: str) -> str:
        target = os.path.realpath(path)
        if not self._follow_links and os.path.commonpath([target, self.root]) != self.root:
            raise StoreError(f"{path} is a link that leaves the source (see follow_links)")
        return target

    def _failure(self, key: str, error: OSError) -> StoreError:
        kind = AccessDeniedError if isinstance(error, PermissionError) else StoreError
        return kind(f"{self.describe(key)}: {error.strerror}")


def _stat_of(status: os.stat_result) -> Stat:
    return Stat(status.st_size, _version(status), status.st_mtime_ns)


def _version(status: os.stat_result) -> str:
    # No device number: it can change at a reboot, and journals outlive those.
    return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"


@contextlib.contextmanager
def hold_lock_file(path: str) -> Iterator[int]:
    """Hold the file at `path` exclusively, and remove it afterwards unless it was renamed."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            _wait_for_lock(descriptor)
            if _still_names(path, descriptor):
                try:
                    yield descriptor
                finally:
                    if _still_names(path, descriptor):
                        os.unlink(path)
                return
        finally:
            os.close(descriptor)


def _wait_for_lock(descriptor: int) -> None:
    """Polls, because a blocking lock could not honour the job's deadline."""
    pause = 0.0002
    while True:
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE_LOCK)
            return
        except (BlockingIOError, PermissionError):
            current_job().check()
            time.sleep(pause)
            pause = min(2 * pause, 0.02)


def _still_names(path: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.lstat(path), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def sync_folder(path: str | os.PathLike[str]) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_all(descriptor: int, offset: int, data: Bytes) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written
