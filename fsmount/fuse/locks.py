"""flock(2), by path. The kernel would lock the inode, which a save replaces."""

import errno
import fcntl
from collections import defaultdict
from typing import NamedTuple

from fsmount.fuse.requests import Request, Requests


class _Waiter(NamedTuple):
    request: Request
    handle: int
    kind: int


class Locks:
    """For the thread that takes the kernel's messages. A waiting request needs none of its own."""

    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        self._held: defaultdict[str, dict[int, int]] = defaultdict(dict)
        """By path, each handle's kind of lock."""
        self._paths: dict[int, str] = {}
        self._waiting: defaultdict[str, list[_Waiter]] = defaultdict(list)

    def take(self, request: Request, path: str, handle: int, kind: int, *, waits: bool) -> None:
        if self._held.get(path, {}).get(handle) != kind:
            self.release(handle)  # as on a disk, a lock is given up before it is converted
        if kind == fcntl.F_UNLCK or self._grant(path, handle, kind):
            self._requests.reply(request)
        elif waits:
            self._waiting[path].append(_Waiter(request, handle, kind))
        else:
            self._requests.decline(request, errno.EAGAIN)

    def holders(self, path: str) -> list[int]:
        return list(self._held.get(path, ()))

    def release(self, handle: int) -> None:
        if (path := self._paths.pop(handle, None)) is None:
            return
        del self._held[path][handle]
        if not self._held[path]:
            del self._held[path]
        for waiter in self._waiting.pop(path, ()):
            if self._grant(path, waiter.handle, waiter.kind):
                self._requests.reply(waiter.request)
            else:
                self._waiting[path].append(waiter)

    def interrupt(self, unique: int) -> None:
        for waiters in self._waiting.values():
            for waiter in [each for each in waiters if each.request.unique == unique]:
                waiters.remove(waiter)
                self._requests.decline(waiter.request, errno.EINTR)

    def _grant(self, path: str, handle: int, kind: int) -> bool:
        others = {theirs for other, theirs in self._held.get(path, {}).items() if other != handle}
        if others and fcntl.F_WRLCK in {kind, *others}:
            return False
        self._held[path][handle], self._paths[handle] = kind, path
        return True
