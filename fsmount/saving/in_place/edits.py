"""Writing in place, by write(2) or through a shared mapping.

A write(2) belongs to its handle. A mapped page comes whole, on any handle of the inode, with
stale bytes around the stored ones. So mapped changes belong to the inode, and are found by
comparing each page with the bytes that the kernel was given.
"""

import functools
import math
import os
from collections.abc import Callable

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.saving.commit_log import CommitLog
from fsmount.saving.in_place.pixel_map import PixelMap, write_patch_file
from fsmount.saving.in_place.sparse import SparseBytes
from fsmount.saving.writers import Writer
from fsmount.store.errors import PendingCommitError
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.jobs import JobLock
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.held import Handle, Inode

_MOST_GIVEN_BYTES = 1 << 30


class Edit:
    """The uncommitted changes to one inode, for as long as any handle can write to it."""

    def __init__(
        self, inode: Inode, file: ArrayFile, commits: CommitLog, drop_pages: Callable[[Inode], None]
    ) -> None:
        self.file = file
        self.handles: list[EditHandle] = []
        self.lock = JobLock()
        self.new_bytes = functools.partial(SparseBytes, commits.engine.spill.folder)
        self.mapped = self.new_bytes()
        self.generation = 0
        """Moves on whenever changes leave us, which spoils any read that began before."""
        self._inode = inode
        self._map = PixelMap(file.layout)
        self._commits = commits
        self._drop_pages, self._spawn = drop_pages, commits.engine.workers.spawn
        self._given = [self.new_bytes()]
        """What the kernel's pages hold, older generations first."""
        self._most_given = min(_MOST_GIVEN_BYTES, max(commits.engine.spill.capacity // 4, 1 << 24))

    @property
    def can_be_mapped(self) -> bool:
        return any(handle.can_map for handle in self.handles)

    def amend(self, offset: int, data: Bytes, generation: int, *, is_cached: bool) -> Bytes | None:
        """Stored bytes, read in that `generation`, with the changes on top. None: read again."""
        with self.lock:
            if generation != self.generation:
                return None
            amended = np.frombuffer(data, np.uint8).copy()
            for layer in (*(handle.written for handle in self.handles), self.mapped):
                if layer.nbytes and layer.overlay(offset, amended).any():
                    self._inode.pages_true_at = -math.inf
            if is_cached and self.can_be_mapped:
                self._note_given(offset, amended)
            return amended.data

    def write(self, handle: "EditHandle", offset: int, data: bytes) -> None:
        self._inode.pages_true_at = -math.inf  # until committed, they are not the array's
        written = np.frombuffer(data, np.uint8)
        try:
            if reason := self._map.why_not(offset, data):
                handle.written.write(offset, written)
                raise RefusedSaveError(reason)
            if handle.can_map and self._map.is_like_mapped_pages(offset, len(data)):
                self._write_pages(handle, offset, written)
            else:
                self._write_plainly(handle, offset, written, np.ones(len(data), bool))
            if self.can_be_mapped:
                self._note_given(offset, written)
        except Exception as error:
            raise self.refuse(handle, error) from error

    def commit(self, handle: "EditHandle") -> None:
        layers = self.layers_of(handle)
        stage = functools.partial(self._map.stage, layers)
        try:
            for other in self.handles:
                if other.lost_write and (other is handle or (other.can_map and handle.can_map)):
                    raise RefusedSaveError(other.lost_write)
            self._commits.commit(stage, self._inode.path, handle.writer)
        except PendingCommitError:
            self._clear(layers)
            raise
        except Exception as error:
            raise self.refuse(handle, error) from error
        self._clear(layers)

    def refuse(self, handle: "EditHandle", cause: Exception) -> RefusedSaveError:
        """Set the handle's changes aside. Nothing that it writes later can be whole."""
        layers = self.layers_of(handle)
        save = functools.partial(write_patch_file, layers)
        name = f"{self._inode.name[:200]}.patch"
        self._commits.refuse(self._inode.path, handle.writer, cause, name, save)
        shares_pages = handle.can_map and self.mapped.nbytes
        for other in self.handles:
            if other is handle or (shares_pages and other.can_map):
                other.refusal = str(cause)
        self._clear(layers)
        self._inode.pages_true_at = -math.inf
        self._spawn("dropping pages", lambda: self._drop_pages(self._inode))
        return RefusedSaveError(str(cause))

    def layers_of(self, handle: "EditHandle") -> list[SparseBytes]:
        return [handle.written, self.mapped] if handle.can_map else [handle.written]

    def close(self, handle: "EditHandle") -> None:
        self.handles.remove(handle)
        handle.written.clear()
        if not self.can_be_mapped:
            self._clear([self.mapped, *self._given])
        if not self.handles:
            self._inode.edit = None

    def _write_plainly(
        self, handle: "EditHandle", offset: int, data: np.ndarray, present: np.ndarray
    ) -> None:
        handle.written.write(offset, data, present)
        if self.mapped.nbytes:  # it lies on top, so it must not keep older values of these bytes
            self.mapped.write(offset, data, present & self.mapped.overlay(offset, data.copy()))

    def _write_pages(self, handle: "EditHandle", offset: int, pages: np.ndarray) -> None:
        if not (span := self._map.whole_elements(offset, offset + len(pages))):
            return
        before, was_given = np.zeros(len(span), np.uint8), np.zeros(len(span), bool)
        for given in self._given:
            was_given |= given.overlay(span.start, before)
        first, last = max(offset, span.start), min(offset + len(pages), span.stop)
        inside = slice(first - span.start, last - span.start)
        after = before.copy()
        after[inside] = pages[first - offset : last - offset]
        self.mapped.write(span.start, after, self._map.spread(after != before) & was_given)
        # What the kernel was never given cannot have been mapped.
        self._write_plainly(handle, first, after[inside], ~was_given[inside])

    def _note_given(self, offset: int, data: np.ndarray) -> None:
        self._given[-1].write(offset, data)
        if len(self._given) == 1 and self._given[0].nbytes > self._most_given:
            self._given.append(self.new_bytes())
            self._spawn("dropping pages", self._forget_given)

    def _forget_given(self) -> None:
        """Once the kernel has handed its pages back, our copy of them can go."""
        self._drop_pages(self._inode)
        with self.lock:
            self._given.pop(0).clear()

    def _clear(self, layers: list[SparseBytes]) -> None:
        self.generation += 1
        for layer in layers:
            layer.clear()


class EditHandle(Handle):
    may_commit = True

    def __init__(
        self, inode: Inode, edit: Edit, flags: int, writer: Writer, pages_valid_since: float
    ) -> None:
        self.can_map = flags & os.O_ACCMODE == os.O_RDWR
        # Pages cached before we began to record them could not be compared with anything.
        if self.can_map and not edit.can_be_mapped:
            inode.pages_true_at, pages_valid_since = -math.inf, math.inf
        super().__init__(inode, edit.file.layout, pages_valid_since=pages_valid_since)
        self.changes = edit.file.sources
        self.writer = writer
        self.written = edit.new_bytes()
        self.refusal: str | None = None
        self._edit = edit
        self._commits_on_close = edit.file.source.options.commit == "close"
        edit.handles.append(self)

    def write(self, offset: int, data: bytes, *, wait: bool) -> int | None:
        if not wait:
            return None
        with self._edit.lock:
            self._raise_refusal()
            self._edit.write(self, offset, data)
            # A process that closed the file before mapping it dies without another flush.
            if self.can_map:
                self._refuse_if_killed()
        return len(data)

    def flush(self) -> None:
        with self._edit.lock:
            self._raise_refusal()
            if self._has_changes():
                self._refuse_if_killed()
                if self._commits_on_close and not self.writer.still_writes(self.inode.number):
                    self._edit.commit(self)

    def fsync(self) -> None:
        with self._edit.lock:
            self._raise_refusal()
            if self._has_changes():
                self._edit.commit(self)

    def release(self) -> None:
        super().release()
        with self._edit.lock.however_long():
            try:
                if self._has_changes():
                    self._refuse_if_killed()
                    if self._commits_on_close:
                        self._edit.commit(self)
                    elif self.written.nbytes or sum(h.can_map for h in self._edit.handles) == 1:
                        cause = RefusedSaveError("it was closed without fsync, under commit=fsync")
                        self._edit.refuse(self, cause)
            finally:
                self._edit.close(self)

    def _has_changes(self) -> bool:
        return any(layer.nbytes for layer in self._edit.layers_of(self))

    def _refuse_if_killed(self) -> None:
        if death := self.writer.cause_of_death():
            raise self._edit.refuse(self, RefusedSaveError(death))

    def _raise_refusal(self) -> None:
        if self.refusal:
            raise RefusedSaveError(self.refusal)
