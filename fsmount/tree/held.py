"""What the kernel holds of the tree: inodes, and open files."""

import logging
import math
import time
from dataclasses import dataclass
from typing import Protocol

from fsmount.errors import ForbiddenError
from fsmount.formats.layout import Content
from fsmount.store.kv.values import Bytes
from fsmount.store.location import Location
from fsmount.store.runtime.evidence import Evidence, gather
from fsmount.store.runtime.jobs import Owner
from fsmount.tree.nodes import Node

log = logging.getLogger("fsmount.reads")

_MOST_TRACED = 1000


class Changes(Protocol):
    """Uncommitted writes to an inode, which its readers must see."""

    generation: int

    def amend(
        self, offset: int, data: Bytes, generation: int, *, is_cached: bool
    ) -> Bytes | None: ...


@dataclass(slots=True, eq=False)
class Inode:
    number: int
    parent: "Inode | None"
    name: str
    node: Node
    """A file's never changes. A folder's is replaced as its source changes."""
    resolved_at: float = -math.inf
    lookups: int = 0
    opens: int = 0
    pages_true_at: float = math.inf
    """When the oldest of the kernel's cached pages was last known to be true."""
    opens_dropping_pages: int = 0
    """Opens told to drop the cached pages, which may not have done so yet."""

    edit: Changes | None = None

    @property
    def path(self) -> str:
        return self.parent.path_of(self.name) if self.parent else "/"

    def path_of(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"


class Handle:
    """A file open for reading. Methods that take `wait` give None rather than block without it."""

    bypasses_page_cache = False
    lost_write: str | None = None
    changes: frozenset[Location] = frozenset()
    """The datasets that closing it may change."""
    may_commit = False
    """Whether `flush`, `fsync` and `release` have work that can wait."""

    def __init__(
        self, inode: Inode, content: Content, *, pages_valid_since: float = -math.inf
    ) -> None:
        """The kernel's cached pages are kept if they were true at `pages_valid_since` or later."""
        self.inode = inode
        self.content = content
        self.owner = Owner()
        self._asked_at: dict[int, float] = {}
        """By offset, for reads that could not be answered at once and will come again."""
        are_true = inode.pages_true_at >= pages_valid_since
        self.keeps_pages = are_true and not inode.opens_dropping_pages
        self._is_dropping_pages = not self.keeps_pages
        if self._is_dropping_pages:
            inode.pages_true_at = math.inf
            inode.opens_dropping_pages += 1

    def read(
        self, offset: int, size: int, *, wait: bool, is_cached: bool = True
    ) -> Bytes | list[Bytes] | None:
        """`is_cached` says that the bytes go into the kernel's pages."""
        self._note_opened()
        while edit := self.inode.edit:
            if not wait:
                return None
            generation = edit.generation
            stored = self._read_stored(offset, size, wait=True) or b""
            data = edit.amend(offset, stored, generation, is_cached=is_cached)
            if data is not None:
                return data
        return self._read_stored(offset, size, wait=wait)

    def _read_stored(self, offset: int, size: int, *, wait: bool) -> Bytes | None:
        stop = min(offset + size, self.content.size)
        if offset >= stop:
            return b""
        is_traced = log.isEnabledFor(logging.DEBUG)
        evidence = Evidence(room=_MOST_TRACED * is_traced)  # otherwise only its age matters here
        started = self._asked_at.pop(offset, evidence.checked_at)
        data = gather(evidence, lambda: self.content.read(offset, stop, wait=wait))
        if data is None:
            self._asked_at[offset] = started
            return None
        if len(data) != stop - offset:  # the kernel would take it for the end of the file
            raise RuntimeError(f"made {len(data)} bytes instead of {stop - offset}")
        # Not `min`: another thread can run after any call, and its older time would be lost.
        if evidence.checked_at < self.inode.pages_true_at:
            self.inode.pages_true_at = evidence.checked_at
        if is_traced:
            keys = sorted(key for _, key, _ in evidence.observations)
            cache = "miss" if evidence.fetched_at >= started else "hit"
            chunks, milliseconds = f"{len(keys)} {keys[:8]}", 1000 * (time.monotonic() - started)
            facts = self.inode.path, offset, stop, chunks.removesuffix(" []"), cache, milliseconds
            log.debug("read %r range=%d-%d chunks=%s cache=%s time=%.2fms", *facts)
        return data

    def write(self, offset: int, data: bytes, *, wait: bool) -> int | None:
        raise ForbiddenError("the file is not open for writing")

    def note_lost_write(self, reason: str) -> None:
        """The program was told that a write failed, so the rest must not be committed."""
        self.lost_write = reason

    def note_never_opened(self) -> None:
        """The open was given up, so the kernel has not been told to drop its pages."""
        if not self.keeps_pages:
            self.inode.pages_true_at = -math.inf

    def flush(self) -> None:
        """One descriptor was closed, which need not be the last."""

    def fsync(self) -> None:
        pass

    def release(self) -> None:
        """The last descriptor and mapping have gone. Nobody sees an error from here."""
        self._note_opened()

    def _note_opened(self) -> None:
        if self._is_dropping_pages:
            self._is_dropping_pages = False
            self.inode.opens_dropping_pages -= 1
