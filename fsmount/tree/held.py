"""What the kernel holds of the tree: inodes, and open files."""

import logging
import math
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from fsmount.errors import ForbiddenError
from fsmount.formats.layout import Content
from fsmount.store.kv.values import Bytes
from fsmount.store.location import Location
from fsmount.store.reading.served import Receipt, Served
from fsmount.store.runtime.evidence import gather
from fsmount.store.runtime.jobs import Owner
from fsmount.tree.nodes import Node

log = logging.getLogger("fsmount.reads")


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
    is_renamed: bool = False
    lookups: int = 0
    opens: int = 0
    listings: frozenset[int] = frozenset()
    """Of a folder, the handles that have read it and are still open. Replaced, never changed."""
    pages_true_at: float = math.inf
    """When the oldest of the kernel's cached pages was last known to be true."""
    opens_dropping_pages: int = 0
    """Opens told to drop the cached pages, which may not have done so yet."""
    served: weakref.ref[Served] | None = None
    """What is behind those pages. Once it is closed the cache holds this, while there is room."""
    shown_time: tuple[int, float] | None = None
    """The time that `stat` last gave, and when."""

    edit: Changes | None = None
    witnesses: Mapping["Handle", Any] = field(default_factory=dict)
    """Of the open files whose processes may save over it. Replaced, never changed."""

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
    is_forsaken = False
    """Its save has failed for good. HDF5 leaves such a file open, and its lock must not count."""
    may_commit = False
    """Whether `flush` and `release` have work that can wait."""

    def __init__(
        self,
        inode: Inode,
        content: Content,
        *,
        pages_valid_since: float = -math.inf,
        served: Served | None = None,
    ) -> None:
        """The kernel's cached pages are kept if they were true at `pages_valid_since` or later."""
        self.inode = inode
        self.content = content
        self.owner = Owner()
        self._served = served
        self._asked_at: dict[int, float] = {}
        """By offset, for reads that could not be answered at once and will come again."""
        are_true = inode.pages_true_at >= pages_valid_since
        self.keeps_pages = are_true and not inode.opens_dropping_pages
        self._is_dropping_pages = not self.keeps_pages
        if self._is_dropping_pages:
            inode.pages_true_at = math.inf
            inode.opens_dropping_pages += 1

    def read(self, offset: int, size: int, *, wait: bool, is_cached: bool = True) -> Bytes | None:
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
        started = self._asked_at.pop(offset, None) or time.monotonic()
        data, receipt = self._with_receipt(lambda: self.content.read(offset, stop, wait=wait))
        if data is None:
            self._asked_at[offset] = started
            return None
        if len(data) != stop - offset:  # the kernel would take it for the end of the file
            raise RuntimeError(f"made {len(data)} bytes instead of {stop - offset}")
        # Not `min`: another thread can run after any call, and its older time would be lost.
        if receipt.checked_at < self.inode.pages_true_at:
            self.inode.pages_true_at = receipt.checked_at
        if log.isEnabledFor(logging.DEBUG):
            parts = [receipt, *receipt.parts]
            keys = sorted({key for part in parts for _, key, _ in part.observations})
            cache = "miss" if any(part.fetched_at >= started for part in parts) else "hit"
            chunks, milliseconds = f"{len(keys)} {keys[:8]}", 1000 * (time.monotonic() - started)
            facts = self.inode.path, offset, stop, chunks.removesuffix(" []"), cache, milliseconds
            log.debug("read %r range=%d-%d chunks=%s cache=%s time=%.2fms", *facts)
        return data

    def _with_receipt(self, read: Callable[[], Bytes | None]) -> tuple[Bytes | None, Receipt]:
        if self._served is None:
            return gather(receipt := Receipt(), read), receipt
        data, receipt = self._served.read(read)
        later = self.inode.served() if self.inode.served else None
        if later and later is not self._served and data is not None:
            later.note(receipt)
        return data, receipt

    def write(self, offset: int, data: bytes, *, wait: bool) -> int | None:
        raise ForbiddenError("the file is not open for writing")

    def note_lost_write(self, reason: str) -> None:
        """The program was told that a write failed, so the rest must not be committed."""
        self.lost_write = reason

    def note_never_opened(self) -> None:
        """The open was given up, so the kernel has not been told to drop its pages."""
        if not self.keeps_pages:
            self.inode.pages_true_at = -math.inf

    def raise_refusal(self) -> None:
        """If what was written through it has been set aside."""

    def flush(self, thread: int) -> None:
        """That thread has closed one descriptor, which need not be the last."""

    def release(self) -> None:
        """The last descriptor and mapping have gone. Nobody sees an error from here."""
        self._note_opened()
        if (served := self._served) and self.inode.served and self.inode.served() is served:
            served.engine.metadata.discard(key := ("served", self.inode.number))
            served.engine.metadata.put(key, served)

    def _note_opened(self) -> None:
        if self._is_dropping_pages:
            self._is_dropping_pages = False
            self.inode.opens_dropping_pages -= 1
