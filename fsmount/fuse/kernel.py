"""What each of the kernel's requests means."""

import errno
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable

from fsmount import errors
from fsmount.formats.layout import Literal
from fsmount.fuse import protocol
from fsmount.fuse.control import LiveFile
from fsmount.fuse.filesystem import Attributes, Entry, Filesystem, Settings
from fsmount.fuse.listings import Listing
from fsmount.fuse.locks import Locks
from fsmount.fuse.protocol import IN_HEADER, NUMBER, TRANSFER_IN, Feature, Opcode, names_in
from fsmount.fuse.requests import RecentStalls, Reply, Request, Requests, Send
from fsmount.store.errors import CancelledError, StalledError
from fsmount.store.runtime.jobs import Owner, current_job
from fsmount.tree.held import Handle, Inode
from fsmount.tree.links import Link
from fsmount.tree.nodes import File

SHEDDING_SECONDS = 0.5
# The kernel sends a failed read twice. The second try gets what is left of `timeout`.
_RETRY_WINDOW_SECONDS = 1.0
_FIRST_TRY_SHARE, _SECOND_TRY_SHARE = 0.85, 0.12

# Not AUTO_INVAL_DATA, with which every new mtime would drop a file's pages, and wait for any
# stalled read of them. Not ASYNC_DIO, whose reads cannot be interrupted.
FEATURES = (
    Feature.ASYNC_READ
    | Feature.ATOMIC_O_TRUNC
    | Feature.BIG_WRITES
    | Feature.DO_READDIRPLUS
    | Feature.PARALLEL_DIROPS
    | Feature.MAX_PAGES
)

Handler = Callable[[Request, Inode, memoryview], None]


class Operations:
    """One thread takes every message, in the kernel's order, so a handler must never wait.

    A handler copies what it needs of the message, and leaves the rest to `Requests`.
    """

    def __init__(self, filesystem: Filesystem, send: Send, features: Feature = FEATURES) -> None:
        self.bytes_served = 0
        self.is_initialised = False
        self.is_stopping = False
        self.requests = Requests(send, filesystem.options.timeout)
        self._send, self._features = send, features
        self._files = filesystem
        self._inodes = filesystem.inodes
        self._user = filesystem.options.uid, filesystem.options.gid
        self._handles: dict[int, Handle] = {}
        self._listings: dict[int, Listing] = {}
        self._locks = Locks(self.requests)
        self._numbers = itertools.count(1)
        self._counting = threading.Lock()
        self._stalled_handles = RecentStalls(_RETRY_WINDOW_SECONDS)
        self._handlers: dict[int, Handler] = {
            Opcode.LOOKUP: self._lookup,
            Opcode.GETATTR: self._getattr,
            Opcode.SETATTR: self._setattr,
            Opcode.READLINK: self._readlink,
            Opcode.OPENDIR: self._opendir,
            Opcode.READDIRPLUS: self._readdir,
            Opcode.RELEASEDIR: self._releasedir,
            Opcode.OPEN: self._open,
            Opcode.CREATE: self._create,
            Opcode.READ: self._read,
            Opcode.WRITE: self._write,
            Opcode.FLUSH: self._flush,
            Opcode.FSYNC: self._fsync,
            Opcode.RELEASE: self._release,
            Opcode.MKDIR: self._mkdir,
            Opcode.UNLINK: self._remove,
            Opcode.RMDIR: self._remove,
            Opcode.SETLK: self._lock,
            Opcode.SETLKW: self._lock,
            Opcode.RENAME: self._rename,
            Opcode.RENAME2: self._rename,
            Opcode.STATFS: self._statfs,
            **dict.fromkeys((Opcode.LINK, Opcode.SYMLINK, Opcode.MKNOD), _refuse),
        }

    def take(self, message: memoryview) -> None:
        opcode, unique, number, uid, thread = IN_HEADER.unpack_from(message)
        body = message[IN_HEADER.size :]
        if (handler := self._handlers.get(opcode)) is None:
            self._take_other(opcode, unique, number, body)
        elif self.is_stopping:
            self._send(unique, -errno.ENOTCONN, ())
        else:
            request = Request(opcode, unique, thread, uid)
            try:
                inode = request.inode = self._inode_of(opcode, number, body)
                handler(request, inode, body)
            except Exception as error:
                self.requests.fail(request, error)

    def _take_other(self, opcode: int, unique: int, number: int, body: memoryview) -> None:
        if opcode == Opcode.FORGET:
            self._inodes.forget(number, NUMBER.unpack_from(body)[0])
        elif opcode == Opcode.BATCH_FORGET:
            (count,) = protocol.BATCH_FORGET_IN.unpack_from(body)
            pairs = body[protocol.BATCH_FORGET_IN.size :][: count * protocol.FORGET_ONE.size]
            for forgotten in protocol.FORGET_ONE.iter_unpack(pairs):
                self._inodes.forget(*forgotten)
        elif opcode == Opcode.INTERRUPT:
            (interrupted,) = NUMBER.unpack_from(body)
            self.requests.note_interrupt(interrupted)
            self._locks.interrupt(interrupted)
        elif opcode == Opcode.INIT:
            self._send(unique, 0, [protocol.agree(body, self._features)])
            self.is_initialised = True
        else:
            self._send(unique, -errno.ENOSYS, ())

    def _inode_of(self, opcode: int, number: int, body: memoryview) -> Inode:
        if inode := self._inodes.get(number):
            return inode
        # A release is sent in the background, and its inode's forget may overtake it.
        if opcode == Opcode.RELEASE:
            return self._handles[NUMBER.unpack_from(body)[0]].inode
        return self._inodes.root if opcode == Opcode.RELEASEDIR else self._inodes[number]

    def _lookup(self, request: Request, parent: Inode, body: memoryview) -> None:
        name = names_in(body)[0]

        def lookup() -> Reply:
            return self._hand_over(
                request, parent, self._files.lookup(parent, name, request.caller)
            )

        self.requests.answer(request, lookup)

    def _getattr(self, request: Request, inode: Inode, body: memoryview) -> None:
        describe = functools.partial(self._files.getattr, inode, request.caller)
        self.requests.answer(request, lambda: self._describe(describe()))

    def _setattr(self, request: Request, inode: Inode, body: memoryview) -> None:
        changed, number, size, seconds, ns, mode = protocol.SETATTR_IN.unpack_from(body)
        given = Settings(
            size if changed & protocol.SETATTR_SIZE else None,
            mode if changed & protocol.SETATTR_MODE else None,
            seconds * 10**9 + ns if changed & protocol.SETATTR_MTIME else None,
            self._handles[number] if changed & protocol.SETATTR_HANDLE else None,
        )
        change = functools.partial(self._files.setattr, inode, given, request.caller)
        self.requests.start(request, lambda: self._describe(change()))

    def _readlink(self, request: Request, inode: Inode, body: memoryview) -> None:
        assert isinstance(inode.node, Link)
        self.requests.reply(request, [os.fsencode(inode.node.target)])

    def _opendir(self, request: Request, folder: Inode, body: memoryview) -> None:
        def opendir() -> Reply:
            # A walk makes inodes faster than they are shed. Only here does it hold no lock.
            deadline = time.monotonic() + SHEDDING_SECONDS
            while self._inodes.is_crowded and time.monotonic() < deadline:
                current_job().before_waiting()
                current_job().note_progress()
                time.sleep(0.01)
            number = next(self._numbers)
            self._listings[number] = Listing(functools.partial(self._files.entries, folder))
            request.undo = functools.partial(self._listings.__delitem__, number)
            return [protocol.OPEN_OUT.pack(number, 0)]

        self.requests.answer(request, opendir)

    def _readdir(self, request: Request, folder: Inode, body: memoryview) -> None:
        number, start, size, _ = TRANSFER_IN.unpack_from(body)
        listing = self._listings[number]
        folder.listings |= {number}

        def readdir() -> Reply:
            entries, records, room = listing.following(start), [], size
            for position, entry in enumerate(entries, start + 1):
                record = protocol.listed(entry, self._user, position)
                if (room := room - len(record)) < 0:
                    break
                records.append(record)
            self._remember(request, folder, [e for e in entries[: len(records)] if e.is_known])
            return [b"".join(records)]

        self.requests.answer(request, readdir)

    def _releasedir(self, request: Request, folder: Inode, body: memoryview) -> None:
        del self._listings[number := NUMBER.unpack_from(body)[0]]
        folder.listings -= {number}
        self.requests.reply(request)

    def _open(self, request: Request, inode: Inode, body: memoryview) -> None:
        (flags,) = protocol.OPEN_IN.unpack_from(body)
        self.requests.note_open(inode)

        def open_file() -> Reply:
            handle = self._files.open(inode, flags, request.caller)
            if isinstance(inode.node, File) and inode.node.is_resized:
                self._drop_attributes(inode)
            return self._register(request, handle)

        self.requests.answer(request, open_file)

    def _create(self, request: Request, parent: Inode, body: memoryview) -> None:
        flags, mode = protocol.CREATE_IN.unpack_from(body)
        name = request.name = names_in(body, protocol.CREATE_IN.size)[0]

        def create() -> Reply:
            entry = self._files.create(parent, name, flags, mode, request.caller)
            named = self._hand_over(request, parent, entry)
            inode = self._inodes[entry.attributes.number]
            handle = self._files.open_created(inode, flags, request.caller)
            return [*named, *self._register(request, handle)]

        self.requests.start(request, create)

    def _read(self, request: Request, inode: Inode, body: memoryview) -> None:
        number, offset, size, flags = TRANSFER_IN.unpack_from(body)
        handle = self._handles[number]
        is_cached = not flags & protocol.READ_LOCKOWNER
        owner = request.owner = handle.owner

        def read(wait: bool = False) -> Reply | None:
            if (data := handle.read(offset, size, wait=wait, is_cached=is_cached)) is None:
                return None
            if not isinstance(inode.node, LiveFile):
                with self._counting:
                    self.bytes_served += len(data)
            return [data]

        def read_waiting() -> Reply:
            parts = read(wait=True)
            assert parts is not None
            return parts

        def on_stall(error: StalledError) -> None:
            if not isinstance(error, CancelledError):
                self._stalled_handles.note(number)
            elif handle.owner is owner:
                handle.owner = Owner()  # other processes may share the handle, and go on reading
                owner.leave()

        if not self.requests.attempt(request, read):
            request.paged_bytes, request.on_stall = size * is_cached, on_stall
            is_retry = size <= 4096 and number in self._stalled_handles
            share = _SECOND_TRY_SHARE if is_retry else _FIRST_TRY_SHARE
            self.requests.start(request, read_waiting, share=share)

    def _write(self, request: Request, inode: Inode, body: memoryview) -> None:
        number, offset, size, _ = TRANSFER_IN.unpack_from(body)
        handle, data = self._handles[number], body[TRANSFER_IN.size :][:size].tobytes()
        reply = [protocol.WRITE_OUT.pack(size)]

        def write() -> Reply:
            handle.write(offset, data, wait=True)
            return reply

        request.on_stall = lambda e: handle.note_lost_write(f"one of its writes failed: {e}")
        # Not as an attempt: a write that has begun must not be broken off and made again.
        if handle.write(offset, data, wait=False) is None:
            self.requests.start(request, write)
        else:
            self.requests.reply(request, reply)

    def _flush(self, request: Request, inode: Inode, body: memoryview) -> None:
        handle = self._handles[NUMBER.unpack_from(body)[0]]
        self.requests.note_close(inode, request.thread)
        self._commit(request, handle, functools.partial(handle.flush, request.thread))

    def _fsync(self, request: Request, inode: Inode, body: memoryview) -> None:
        self._change(
            request, functools.partial(self._files.sync, self._handles[NUMBER.unpack_from(body)[0]])
        )

    def _release(self, request: Request, inode: Inode, body: memoryview) -> None:
        handle = self._unregister(number := NUMBER.unpack_from(body)[0])
        request.must_finish = True
        closing = self._begin_closing(handle)
        self._locks.release(number)  # whoever gets it next will wait for that
        self._commit(request, handle, closing)

    def _lock(self, request: Request, inode: Inode, body: memoryview) -> None:
        number, kind = protocol.LOCK_IN.unpack_from(body)
        for holder in self._locks.holders(inode.path):
            if (handle := self._handles.get(holder)) and handle.is_forsaken:
                self._locks.release(holder)
        self._locks.take(request, inode.path, number, kind, waits=request.opcode == Opcode.SETLKW)

    def _mkdir(self, request: Request, parent: Inode, body: memoryview) -> None:
        name = request.name = names_in(body, protocol.MKDIR_IN.size)[0]

        def mkdir() -> Reply:
            return self._hand_over(request, parent, self._files.mkdir(parent, name, request.caller))

        self.requests.start(request, mkdir)

    def _remove(self, request: Request, parent: Inode, body: memoryview) -> None:
        name = request.name = names_in(body)[0]
        self._change(request, functools.partial(self._files.remove, parent, name, request.caller))

    def _rename(self, request: Request, parent: Inode, body: memoryview) -> None:
        fixed = protocol.RENAME2_IN if request.opcode == Opcode.RENAME2 else NUMBER
        new_number, flags, *_ = *fixed.unpack_from(body), 0
        request.name, new_name, *_ = names_in(body, fixed.size)
        old, new = (parent, request.name), (self._inodes[new_number], new_name)
        self._change(request, lambda: self._files.rename(old, new, flags, request.caller))

    def _statfs(self, request: Request, inode: Inode, body: memoryview) -> None:
        """A store has no size to report, but programs refuse to save where nothing is free."""
        total = 1 << 38
        free = total if self._files.options.can_write else 0
        counts = protocol.STATFS_OUT.pack(total, free, free, total, free, 4096, 255, 4096)
        self.requests.reply(request, [counts])

    def _commit(self, request: Request, handle: Handle, step: Callable[[], None]) -> None:
        if handle.may_commit:
            self._change(request, step)
        else:
            step()
            self.requests.reply(request)

    def _change(self, request: Request, change: Callable[[], None]) -> None:
        def work() -> Reply:
            change()
            return ()

        self.requests.start(request, work)

    def _register(self, request: Request, handle: Handle) -> Reply:
        number, undo_earlier = next(self._numbers), request.undo
        self._handles[number] = handle
        with self._counting:
            handle.inode.opens += 1

        def undo() -> None:
            if undo_earlier:
                undo_earlier()
            handle.note_never_opened()
            self._begin_closing(self._unregister(number))()

        request.undo = undo
        flags = protocol.OPEN_DIRECT_IO * handle.bypasses_page_cache
        flags |= protocol.OPEN_KEEP_CACHE * handle.keeps_pages
        # No read of bytes in memory can be pending, so its flush would tell us nothing.
        flags |= protocol.OPEN_NOFLUSH * isinstance(handle.content, Literal)
        return [protocol.OPEN_OUT.pack(number, flags)]

    def _unregister(self, number: int) -> Handle:
        handle = self._handles.pop(number)
        handle.owner.leave()
        with self._counting:
            handle.inode.opens -= 1
        return handle

    def _begin_closing(self, handle: Handle) -> Callable[[], None]:
        return self._files.saving.closing.begin(handle) if handle.may_commit else handle.release

    def _drop_attributes(self, inode: Inode) -> None:
        """A negative offset spares the pages, so this waits for nothing."""
        notice = protocol.INVAL_INODE_OUT.pack(inode.number, -1, 0)
        self._send(0, protocol.NOTIFY_INVAL_INODE, [notice])

    def _describe(self, attributes: Attributes) -> Reply:
        return [protocol.attr_out(attributes, self._user)]

    def _hand_over(self, request: Request, parent: Inode, entry: Entry) -> Reply:
        record = protocol.entry_out(entry.attributes, self._user)
        self._remember(request, parent, [entry])
        return [record]

    def _remember(self, request: Request, parent: Inode, entries: list[Entry]) -> None:
        """Before the reply, since the kernel may use an inode as soon as it has one."""
        for entry in entries:
            self._inodes.remember(parent, entry.name, entry.node, entry.attributes.number)

        def undo() -> None:
            for entry in entries:
                self._inodes.forget(entry.attributes.number, 1)

        request.undo = undo


def _refuse(request: Request, parent: Inode, body: memoryview) -> None:
    raise errors.ProtectedError("a store has no links, pipes or devices")
