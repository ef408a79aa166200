"""The link to the kernel: mounting, and whole messages in both directions.

The kernel copies each message while the GIL is free.
"""

import contextlib
import ctypes
import errno
import os
import socket
import stat
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from fsmount import mount_table
from fsmount.errors import UsageError
from fsmount.fuse import protocol, unmounting
from fsmount.fuse.protocol import OUT_HEADER
from fsmount.store.kv.values import Bytes

_DEVICE = "/dev/fuse"
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MNT_DETACH = 1, 2, 4, 2
_MOST_BUFFERS = os.sysconf("SC_IOV_MAX") - 1
_UNMOUNTED = (errno.ENODEV, errno.ECONNABORTED)
_libc = ctypes.CDLL(None, use_errno=True)


class Connection:
    """Its descriptor is never closed: threads may still reply, and it goes with the process."""

    def __init__(self, point: Path, source: str, *, read_only: bool, allow_other: bool) -> None:
        """Mounts, or raises `UsageError`. Programs then wait until `messages` is read."""
        options = ["allow_other", "default_permissions"] if allow_other else []
        try:
            descriptor = _mount_directly(point, source, options, read_only=read_only)
            if descriptor is None:
                descriptor = _mount_with_helper(point, source, options + ["ro"] * read_only)
        except OSError as error:
            raise UsageError(f"cannot mount {point}: {error.strerror}") from None
        self._descriptor, self._point = descriptor, point
        self.mount = mount_table.mount_at(point)

    def messages(self) -> Iterator[memoryview]:
        """Until the mount has gone. Each is overwritten by the next."""
        buffers = [buffer := memoryview(bytearray(protocol.LARGEST_MESSAGE))]
        while True:
            try:
                size = os.readv(self._descriptor, buffers)
            except OSError as error:
                if error.errno in _UNMOUNTED:
                    self.mount = None
                    return
                if error.errno != errno.ENOENT:  # that request was withdrawn as we read it
                    raise
            else:
                yield buffer[:size]

    def send(self, unique: int, code: int, parts: Sequence[Bytes] = ()) -> bool:
        """False if the kernel no longer knows what it is about."""
        if len(parts) > _MOST_BUFFERS:
            parts = [b"".join(parts)]
        header = OUT_HEADER.pack(OUT_HEADER.size + sum(map(len, parts)), code, unique)
        try:
            os.writev(self._descriptor, (header, *parts))
        except OSError as error:
            if error.errno == errno.ENOENT or error.errno in _UNMOUNTED:
                return False
            raise
        return True

    def drop_pages(self, inode: int) -> None:
        """Never from the thread that reads messages, nor on behalf of a read or write of it."""
        with contextlib.suppress(OSError):
            self.send(0, protocol.NOTIFY_INVAL_INODE, [protocol.INVAL_INODE_OUT.pack(inode, 0, 0)])

    def drop_name(self, folder: int, name: str) -> None:
        """Waits for every request in that folder."""
        encoded = os.fsencode(name)
        parts = protocol.INVAL_ENTRY_OUT.pack(folder, len(encoded)), encoded, b"\0"
        with contextlib.suppress(OSError):
            self.send(0, protocol.NOTIFY_INVAL_ENTRY, parts)

    def unmount(self) -> None:
        """Even while it is in use. Whatever has been mounted there since is left alone."""
        now = mount_table.mount_at(self._point)
        is_ours = now and self.mount and now.device == self.mount.device
        if is_ours and _libc.umount2(bytes(self._point), _MNT_DETACH):
            with contextlib.suppress(UsageError, OSError):
                unmounting.detach(self._point, lazy=True)


def _mount_directly(point: Path, source: str, options: list[str], *, read_only: bool) -> int | None:
    """None without the privilege."""
    try:
        descriptor = os.open(_DEVICE, os.O_RDWR)
    except OSError as error:
        is_absent = error.errno in (errno.ENOENT, errno.ENODEV)
        reason = "device not found, try 'modprobe fuse'" if is_absent else error.strerror
        raise OSError(error.errno, f"failed to open {_DEVICE}: {reason}") from None
    owner = f"user_id={os.getuid()},group_id={os.getgid()}"
    data = ",".join([f"fd={descriptor}", f"rootmode={stat.S_IFDIR:o}", owner, *options])
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV | _MS_RDONLY * read_only)
    kind = mount_table.FILESYSTEM_TYPE
    if _libc.mount(source.encode(), bytes(point), kind.encode(), flags, data.encode()) == 0:
        return descriptor
    code = ctypes.get_errno()
    os.close(descriptor)
    if code != errno.EPERM:
        raise OSError(code, os.strerror(code))
    return None


def _mount_with_helper(point: Path, source: str, options: list[str]) -> int:
    """fusermount3 is set-uid. It mounts, and passes the descriptor back over a socket."""
    name = source.replace("\\", "\\\\").replace(",", "\\,")
    subtype = mount_table.FILESYSTEM_TYPE.removeprefix("fuse.")
    joined = ",".join(["nosuid", "nodev", f"fsname={name}", f"subtype={subtype}", *options])
    ours, theirs = socket.socketpair()
    with ours:
        try:
            with theirs:
                helper = subprocess.run(
                    ["fusermount3", "-o", joined, "--", point],
                    env={**os.environ, "_FUSE_COMMFD": str(theirs.fileno())},
                    pass_fds=[theirs.fileno()],
                    capture_output=True,
                    check=False,
                )
        except FileNotFoundError:
            raise OSError(errno.ENOENT, "fusermount3 not found; install fuse3") from None
        if not (descriptors := socket.recv_fds(ours, 1, 1)[1]):
            complaint = os.fsdecode(b" ".join(helper.stderr.split()))
            raise OSError(errno.EPERM, complaint or "fusermount3 failed")
    os.set_inheritable(descriptors[0], False)
    return descriptors[0]
