"""Writing in place, by write(2) or through a shared mapping.

A write(2) belongs to its handle. A mapped page comes whole, on any handle of the inode, with
stale bytes around the stored ones. So mapped changes belong to the inode, and are found by
comparing each page with the bytes that the kernel was given.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Protocol

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.saving.commit_log import CommitLog
from fsmount.saving.in_place.pixel_map import PixelMap, write_patch_file
from fsmount.saving.in_place.sparse import SparseBytes
from fsmount.saving.processes.own_saves import OwnSave
from fsmount.saving.save import Keep, Save
from fsmount.saving.states import Event, State
from fsmount.store.errors import PendingCommitError
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.jobs import JobLock
from fsmount.store.runtime.spill import Room
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.held import Inode

_MOST_GIVEN_BYTES = 1 << 30


class Editor(Protocol):
    """An open file that can write."""

    save: Save
    written: SparseBytes
    can_map: bool
    lost_write: str | None

    def forget_reading(self) -> None: ...


class Edit:
    """The uncommitted changes to one inode, for as long as any handle can write to it."""

    def __init__(
        self, inode: Inode, file: ArrayFile, commits: CommitLog, drop_pages: Callable[[Inode], None]
    ) -> None:
        self.file = file
        self.handles: list[Editor] = []
        self.lock = JobLock()
        self.new_bytes = functools.partial(SparseBytes, commits.room)
        self.mapped = self.new_bytes()
        self.generation = 0
        """Moves on whenever changes leave us, which spoils any read that began before."""
        self._inode = inode
        self._map = PixelMap(file.layout)
        self._drop_pages, self._spawn = drop_pages, commits.engine.workers.spawn
        # With a limit of their own, as a read must not fail for lack of room.
        self._new_given = functools.partial(SparseBytes, Room(commits.room.folder, sys.maxsize))
        self._given = [self._new_given()]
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

    def write(self, handle: Editor, offset: int, data: bytes) -> None:
        self._inode.pages_true_at = -math.inf  # until committed, they are not the array's
        written = np.frombuffer(data, np.uint8)
        handle.save.note(Event.WRITE)
        try:
            if reason := self._map.why_not(offset, data):
                handle.written.write(offset, written)
                if not self.file.layout.is_refused_at_close:
                    raise RefusedSaveError(reason)
                handle.lost_write = handle.lost_write or reason
            elif handle.can_map and self._map.is_like_mapped_pages(offset, len(data)):
                self._write_pages(handle, offset, written)
            else:
                self._write_plainly(handle, offset, written, np.ones(len(data), bool))
                self._map.check_values(offset, data)
            if self.can_be_mapped:
                self._note_given(offset, written)
        except Exception as error:
            raise self.refuse(handle, error) from error

    def commit(self, handle: Editor) -> tuple[str | None, Keep]:
        """Also gives a way to set those changes aside after all."""
        layers = self.layers_of(handle)
        handle.save.note(Event.WRITE)  # mapped pages may have come through another handle
        try:
            for other in self.handles:
                if other.lost_write and (other is handle or (other.can_map and handle.can_map)):
                    raise RefusedSaveError(other.lost_write)
            commit = handle.save.commit(stage := functools.partial(self._map.stage, layers))
        except PendingCommitError:
            self._take_layers(handle)
            raise
        except Exception as error:
            raise self.refuse(handle, error) from error
        if commit:
            save, nbytes = handle.save, sum(layer.nbytes for layer in layers)
            own = OwnSave(commit, self.file.sources, stage, nbytes)
            save.commits.readings.note_own_save(save.writer, save.path, own)
        return commit, functools.partial(write_patch_file, self._take_layers(handle))

    def sync(self) -> None:
        """As on a disk, an fsync is for the file and not for one of its descriptors."""
        with self.lock:
            for handle in list(self.handles):
                if self.has_changes(handle):
                    self.commit(handle)

    def refuse(self, handle: Editor, cause: Exception) -> RefusedSaveError:
        """Set the handle's changes aside. Nothing that it writes later can be whole."""
        sharing = [h for h in self.handles if h.can_map and handle.can_map and self.mapped.nbytes]
        keep = functools.partial(write_patch_file, self._take_layers(handle))
        error = handle.save.refuse(Event.FAILURE, cause, keep)
        for other in {handle, *sharing}:
            other.save.share_refusal(handle.save)
            other.forget_reading()
        self._inode.pages_true_at = -math.inf
        self._spawn("dropping pages", lambda: self._drop_pages(self._inode))
        return error

    def has_changes(self, handle: Editor) -> bool:
        is_live = handle.save.state is not State.SPOILED
        return is_live and any(layer.nbytes for layer in self.layers_of(handle))

    def layers_of(self, handle: Editor) -> list[SparseBytes]:
        return [handle.written, self.mapped] if handle.can_map else [handle.written]

    def close(self, handle: Editor) -> None:
        self.handles.remove(handle)
        handle.written.clear()
        if not self.can_be_mapped:
            self.generation += 1
            for layer in (self.mapped, *self._given):
                layer.clear()
        if not self.handles:
            self._inode.edit = None

    def _write_plainly(
        self, handle: Editor, offset: int, data: np.ndarray, present: np.ndarray
    ) -> None:
        handle.written.write(offset, data, present)
        if self.mapped.nbytes:  # it lies on top, so it must not keep older values of these bytes
            self.mapped.write(offset, data, present & self.mapped.overlay(offset, data.copy()))

    def _write_pages(self, handle: Editor, offset: int, pages: np.ndarray) -> None:
        if not (span := self._map.whole_elements(offset, offset + len(pages))):
            return
        before, was_given = np.zeros(len(span), np.uint8), np.zeros(len(span), bool)
        for given in self._given:
            was_given |= given.overlay(span.start, before)
        first, last = max(offset, span.start), min(offset + len(pages), span.stop)
        inside = slice(first - span.start, last - span.start)
        after = before.copy()
        after[inside] = pages[first - offset : last - offset]
        self.mapped.write(span.start, after, self._map.spread(span, after != before) & was_given)
        # What the kernel was never given cannot have been mapped.
        self._write_plainly(handle, first, after[inside], ~was_given[inside])

    def _note_given(self, offset: int, data: np.ndarray) -> None:
        self._given[-1].write(offset, data)
        if len(self._given) == 1 and self._given[0].nbytes > self._most_given:
            self._given.append(self._new_given())
            self._spawn("dropping pages", self._forget_given)

    def _forget_given(self) -> None:
        """Once the kernel has handed its pages back, our copy of them can go."""
        self._drop_pages(self._inode)
        with self.lock:
            self._given.pop(0).clear()

    def _take_layers(self, handle: Editor) -> list[SparseBytes]:
        layers = self.layers_of(handle)
        for layer in layers:
            layer.leave_room()
        self.generation += 1
        handle.written = self.new_bytes()
        if handle.can_map:
            self.mapped = self.new_bytes()
        return layers
