"""The pyfuse3 adapter: the one importer of pyfuse3, and the one place where errors become errno.

Any stray exception would end the whole mount, so every handler is guarded.
"""

import contextlib
import errno
import functools
import itertools
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pyfuse3
import trio

from fsmount import errors
from fsmount.fuse import deadlines
from fsmount.fuse.control import LiveFile
from fsmount.fuse.filesystem import Attributes, Entry, Filesystem
from fsmount.store import errors as engine_errors
from fsmount.tree.held import Handle, Inode
from fsmount.tree.nodes import Folder

log = logging.getLogger(__name__)
T = TypeVar("T")

MOST_REQUESTS = 256
_LISTING_BATCH = 256
_SHEDDING_SECONDS = 0.5
SLOW_SECONDS = 0.5
# The kernel sends a failed read twice. The second try gets what is left of `timeout`.
_RETRY_WINDOW_SECONDS = 1.0
_TURN_SECONDS = 0.25
_FIRST_TRY_SHARE, _SECOND_TRY_SHARE = 0.85, 0.12

_EXPECTED: dict[type[Exception], int] = {
    errors.NoSuchPathError: errno.ENOENT,
    engine_errors.ViewError: errno.ENOENT,
    errors.StaleError: errno.ESTALE,
    errors.NotReadyError: errno.EAGAIN,
    errors.ReadOnlyError: errno.EROFS,
    errors.ForbiddenError: errno.EACCES,
    errors.ProtectedError: errno.EPERM,
    errors.ExistsError: errno.EEXIST,
}
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _errno_for(error: Exception, request: str) -> int:
    if code := _EXPECTED.get(type(error)):
        log.debug("%s: %s", request, error)
        return code
    is_understood = isinstance(error, engine_errors.EngineError | OSError)
    log.error("%s: %s", request, error, exc_info=None if is_understood else error)
    for cause in (error, error.__cause__):
        if isinstance(cause, OSError) and cause.errno in _DISK_FULL:
            return cause.errno
    return errno.EIO


def _guarded(handler: Callable[..., Awaitable[T]]) -> Callable[..., Any]:
    @functools.wraps(handler)
    async def guard(self: "Operations", subject: int, *arguments: Any) -> T:
        request = handler.__name__, subject, time.monotonic()
        self.under_way[id(request)] = request
        try:
            return await handler(self, subject, *arguments)
        except pyfuse3.FUSEError:
            raise
        except Exception as error:
            code = _errno_for(error, f"{handler.__name__} {self.describe(subject)}")
        finally:
            del self.under_way[id(request)]
            if (seconds := time.monotonic() - request[2]) >= SLOW_SECONDS:
                log.debug("%s %r took %.2f s", request[0], self.describe(subject), seconds)
        raise pyfuse3.FUSEError(code)

    return guard


@dataclass
class _Listing:
    folder: Inode
    entries: Iterator[Entry] | None = None
    position: int = 0
    """How many entries come before `batch`."""
    batch: list[Entry] = field(default_factory=list)


class Operations(pyfuse3.Operations):
    """One event loop takes every request, so what could wait goes to a thread, with a deadline."""

    supports_dot_lookup = False

    def __init__(self, filesystem: Filesystem) -> None:
        super().__init__()
        self.bytes_served = 0
        self.initialised = trio.Event()
        self.under_way: dict[int, tuple[str, int, float]] = {}
        """Each request's kind, its inode or handle, and when it came."""
        self._files = filesystem
        self._inodes = filesystem.inodes
        self._options = filesystem.options
        self._handles: dict[int, Handle] = {}
        self._listings: dict[int, _Listing] = {}
        self._numbers = itertools.count(1 << 63)  # apart from inode numbers
        self._stalled_handles = deadlines.RecentStalls(_RETRY_WINDOW_SECONDS)
        self._stalled_folders = deadlines.RecentStalls(_TURN_SECONDS)

    def init(self) -> None:
        self.initialised.set()
        trio.lowlevel.spawn_system_task(self._shed_inodes)

    async def _shed_inodes(self) -> None:
        while True:
            await trio.sleep(_SHEDDING_SECONDS)
            if surplus := self._inodes.surplus():
                await trio.to_thread.run_sync(_drop_names, surplus, abandon_on_cancel=True)

    def waiting(self) -> list[dict[str, Any]]:
        """The slow requests under way, oldest first."""
        now = time.monotonic()
        return [
            {"request": kind, "path": self.describe(subject), "seconds": now - started}
            for kind, subject, started in list(self.under_way.values())
            if now - started >= SLOW_SECONDS
        ]

    def describe(self, number: int) -> str:
        """The path behind an inode or handle number, for the log."""
        if handle := self._handles.get(number):
            return handle.inode.path
        if listing := self._listings.get(number):
            return listing.folder.path
        try:
            return self._inodes[number].path
        except errors.StaleError:
            return "a closed file"

    @_guarded
    async def lookup(self, parent_number: int, name: bytes, ctx: Any) -> pyfuse3.EntryAttributes:
        parent = self._inodes[parent_number]
        # The kernel sends a folder's lookups in turn, so this one may have waited for that stall.
        share = _SECOND_TRY_SHARE if parent_number in self._stalled_folders else 1.0
        try:
            text = os.fsdecode(name)
            entry = await self._call(self._files.lookup, parent, text, ctx.pid, share=share)
        except engine_errors.StalledError:
            self._stalled_folders.note(parent_number)
            raise
        return self._hand_over(parent, entry)

    async def forget(self, inode_list: Sequence[tuple[int, int]]) -> None:
        for number, count in inode_list:
            self._inodes.forget(number, count)

    @_guarded
    async def getattr(self, number: int, ctx: Any) -> pyfuse3.EntryAttributes:
        inode = self._inodes[number]
        if isinstance(inode.node, Folder):  # nothing to wait for
            return self._convert(self._files.getattr(inode))
        return self._convert(await self._call(self._files.getattr, inode))

    @_guarded
    async def opendir(self, number: int, ctx: Any) -> int:
        # A walk makes inodes faster than they are shed. Only here does it hold no folder's lock.
        with trio.move_on_after(_SHEDDING_SECONDS):
            while self._inodes.is_crowded:
                await trio.sleep(0.01)
        handle = next(self._numbers)
        self._listings[handle] = _Listing(self._inodes[number])
        return handle

    @_guarded
    async def readdir(self, handle: int, start: int, token: pyfuse3.ReaddirToken) -> None:
        listing = self._listings[handle]
        done = listing.position + len(listing.batch)
        if start == done and 0 < len(listing.batch) < _LISTING_BATCH:
            return
        if not listing.position <= start < done or start == 0:
            entries, listing.entries = listing.entries, None  # it is spent if the call fails
            if entries is None or start != done or start == 0:
                entries = itertools.islice(self._files.entries(listing.folder), start, None)
            listing.batch = await self._call(list, itertools.islice(entries, _LISTING_BATCH))
            listing.entries, listing.position = entries, start
        for position, entry in enumerate(listing.batch[start - listing.position :], start + 1):
            name: Any = os.fsencode(entry.name)
            if not pyfuse3.readdir_reply(token, name, self._convert(entry.attributes), position):
                return
            self._remember(listing.folder, entry)

    @_guarded
    async def releasedir(self, handle: int) -> None:
        del self._listings[handle]

    @_guarded
    async def open(self, number: int, flags: int, ctx: Any) -> pyfuse3.FileInfo:
        handle = await self._call(self._files.open, self._inodes[number], flags, ctx.pid)
        return self._register(handle)

    @_guarded
    async def read(self, number: int, offset: int, size: int) -> Any:
        handle = self._handles[number]
        data = handle.read(offset, size, wait=False)
        if data is None:
            is_retry = size <= 4096 and number in self._stalled_handles
            share = _SECOND_TRY_SHARE if is_retry else _FIRST_TRY_SHARE
            try:
                data = await self._call(lambda: handle.read(offset, size, wait=True), share=share)
            except engine_errors.StalledError:
                self._stalled_handles.note(number)
                raise
        assert data is not None
        if not isinstance(handle.inode.node, LiveFile):
            self.bytes_served += len(data)
        return data

    @_guarded
    async def write(self, number: int, offset: int, data: bytes) -> int | None:
        handle = self._handles[number]
        written = handle.write(offset, data, wait=False)
        try:
            return written or await self._call(lambda: handle.write(offset, data, wait=True))
        except engine_errors.StalledError as error:
            handle.note_lost_write(f"one of its writes failed: {error}")
            raise

    @_guarded
    async def create(
        self, parent: int, name: bytes, mode: int, flags: int, ctx: Any
    ) -> tuple[pyfuse3.FileInfo, pyfuse3.EntryAttributes]:
        place = self._inodes[parent], os.fsdecode(name)
        handle, attributes = await self._call(self._files.create, *place, flags, ctx.pid)
        return self._register(handle), self._convert(attributes)

    @_guarded
    async def mkdir(self, number: int, name: bytes, mode: int, ctx: Any) -> pyfuse3.EntryAttributes:
        parent = self._inodes[number]
        entry = await self._call(self._files.mkdir, parent, os.fsdecode(name), ctx.pid)
        return self._hand_over(parent, entry)

    @_guarded
    async def unlink(self, parent: int, name: bytes, ctx: Any) -> None:
        await self._call(self._files.unlink, self._inodes[parent], os.fsdecode(name))

    @_guarded
    async def rename(
        self, parent: int, name: bytes, new_parent: int, new_name: bytes, flags: int, ctx: Any
    ) -> None:
        old = self._inodes[parent], os.fsdecode(name)
        new = self._inodes[new_parent], os.fsdecode(new_name)
        await self._call(self._files.rename, *old, *new, flags)

    @_guarded
    async def setattr(
        self, number: int, attr: Any, fields: Any, handle: int | None, ctx: Any
    ) -> pyfuse3.EntryAttributes:
        size = attr.st_size if fields.update_size else None
        return self._convert(await self._call(self._files.setattr, self._inodes[number], size))

    @_guarded
    async def rmdir(self, parent: int, *_: Any) -> None:
        raise errors.ProtectedError("stored data is never removed, and a store has no links")

    link = symlink = mknod = rmdir

    @_guarded
    async def flush(self, number: int) -> None:
        if (handle := self._handles[number]).may_commit:
            await self._call(handle.flush)

    @_guarded
    async def fsync(self, number: int, datasync: bool) -> None:
        if (handle := self._handles[number]).may_commit:
            await self._call(handle.fsync)

    @_guarded
    async def release(self, number: int) -> None:
        handle = self._handles[number]
        try:
            if handle.may_commit:
                await self._call(self._files.saving.closing.begin(handle), must_finish=True)
            else:
                handle.release()
        finally:
            del self._handles[number]
            handle.inode.opens -= 1

    async def statfs(self, ctx: Any) -> pyfuse3.StatvfsData:
        """A store has no size to report, but programs refuse to save where nothing is free."""
        stats = pyfuse3.StatvfsData()
        stats.f_bsize = stats.f_frsize = 4096
        stats.f_blocks = stats.f_files = 1 << 38
        free = stats.f_blocks if self._options.can_write else 0
        stats.f_bfree = stats.f_bavail = stats.f_ffree = stats.f_favail = free
        stats.f_namemax = 255
        return stats

    async def _call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        share: float = 1.0,
        must_finish: bool = False,
    ) -> T:
        work = functools.partial(function, *arguments)
        return await deadlines.within(self._options.timeout * share, work, must_finish=must_finish)

    def _register(self, handle: Handle) -> pyfuse3.FileInfo:
        number: Any = next(self._numbers)
        self._handles[number] = handle
        handle.inode.opens += 1
        return pyfuse3.FileInfo(number, handle.bypasses_page_cache, handle.keeps_pages)

    def _hand_over(self, parent: Inode, entry: Entry) -> pyfuse3.EntryAttributes:
        self._remember(parent, entry)
        return self._convert(entry.attributes)

    def _remember(self, parent: Inode, entry: Entry) -> None:
        inode = self._inodes.remember(parent, entry.name, entry.node, entry.attributes.number)
        # At a new time the kernel drops the file's pages, and waits for any stalled read of them
        # while the whole folder waits too. This has it ignore our reply's time, and ask later.
        if inode.opens and entry.attributes.time_moves:
            with contextlib.suppress(OSError):
                pyfuse3.invalidate_inode(pyfuse3.InodeT(inode.number), attr_only=True)

    def _convert(self, attributes: Attributes) -> pyfuse3.EntryAttributes:
        entry: Any = pyfuse3.EntryAttributes()
        entry.st_ino = attributes.number
        entry.st_mode = attributes.mode
        entry.st_size = attributes.size
        entry.st_blocks = -(-attributes.size // 512)  # with fewer, `tar -S` stores only zeros
        entry.st_blksize = attributes.block_size
        entry.st_uid, entry.st_gid = self._options.uid, self._options.gid
        entry.st_atime_ns = entry.st_mtime_ns = entry.st_ctime_ns = attributes.modified_ns
        entry.entry_timeout = attributes.name_seconds
        entry.attr_timeout = attributes.attribute_seconds
        return entry


def drop_pages(inode: Inode) -> None:
    """Never from the event loop, nor while a read or write of the inode waits on the caller."""
    with contextlib.suppress(OSError):  # the kernel has forgotten it
        pyfuse3.invalidate_inode(pyfuse3.InodeT(inode.number))


def _drop_names(inodes: list[Inode]) -> None:
    for inode in inodes:
        assert inode.parent
        with contextlib.suppress(OSError):
            name = pyfuse3.FileNameT(os.fsencode(inode.name))
            pyfuse3.invalidate_entry(pyfuse3.InodeT(inode.parent.number), name)


def attach(operations: Operations, point: str, mount_options: set[str]) -> None:
    pyfuse3.init(operations, point, mount_options)


async def serve() -> None:
    """Returns once unmounted, or after `stop`."""
    await pyfuse3.main(max_tasks=MOST_REQUESTS)


def stop() -> None:
    pyfuse3.terminate()


def detach() -> None:
    pyfuse3.close(unmount=True)
