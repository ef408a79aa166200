"""A draft that is open for writing, and how to tell that its program has finished."""

import contextlib
import mmap
import os
from collections.abc import Callable

from fsmount.errors import RefusedSaveError
from fsmount.saving.drafts.draft import Draft
from fsmount.saving.processes.exits import Ending
from fsmount.saving.processes.writers import is_last_descriptor
from fsmount.saving.states import Event, State
from fsmount.tree.held import Handle, Inode


class DraftHandle(Handle):
    may_commit = True

    def __init__(
        self,
        inode: Inode,
        draft: Draft,
        flags: int,
        ending: Ending,
        on_closed: Callable[[Draft], None],
    ) -> None:
        """Hold the draft's lock. `on_closed` is called, under it, when no more is to come."""
        super().__init__(inode, draft)
        self.writer, self._ending = ending.writer, ending
        self.is_closed = False
        self.has_written = draft.save.is_uncommitted and not draft.handles
        """Since the last commit. Creating or emptying the file counts."""
        self._draft, self._on_closed = draft, on_closed
        self._can_map = flags & os.O_ACCMODE == os.O_RDWR
        self._appends = bool(flags & os.O_APPEND) and not self._can_map
        # Pages cached for a plain writer would only double what the spool holds.
        self.bypasses_page_cache = not self._can_map
        self.changes = draft.destination.changes if draft.destination else frozenset()
        draft.handles.add(self)

    def write(self, offset: int, data: bytes, *, wait: bool) -> int | None:
        if not wait:  # the state disk can be slow
            return None
        with (draft := self._draft).lock:
            self._take_over()
            try:
                draft.write(draft.size if self._appends else offset, data)
            except RefusedSaveError:
                if draft.has_failed_a_flush:  # its program may try again without closing it
                    self.is_forsaken = True
                    self._on_closed(draft)
                raise
            # A process that closed the file before mapping it dies without another flush.
            if self._can_map and offset % mmap.PAGESIZE == 0:
                draft.refuse_if_failed(self.writer.failure())
        return len(data)

    def truncate(self, size: int) -> None:
        with self._draft.lock:
            self._take_over()
            self._draft.truncate(size, may_be_mapped=self._can_map)

    def raise_refusal(self) -> None:
        with self._draft.lock:
            self._refuse_if_incomplete()

    def flush(self, thread: int) -> None:
        with (draft := self._draft).lock:
            if draft.has_failed_a_flush:
                return
            self._refuse_if_incomplete()
            if self.has_written or self._can_map:
                failure = self.writer.failure_of_holder(thread, may_share_a_mapping=self._can_map)
                draft.refuse_if_failed(failure)
            others = [h for h in draft.handles if isinstance(h, DraftHandle) and h is not self]
            others = [other for other in others if not other.is_closed]
            own = sum(other.writer == self.writer for other in others)
            is_last = is_last_descriptor(self.writer, draft.shown_number or self.inode.number, own)
            self.is_closed = bool(is_last)
            if is_last is False or not self.has_written:
                return
            draft.save.raise_refusal()
            is_shared = any(other.has_written for other in others) and not draft.is_ordinary
            if is_shared or not draft.commits_on_close:
                return
            commit = draft.commit_at_close() if is_last and not others else draft.commit_if_whole()
            if commit and draft.destination and not draft.is_ordinary:
                draft.save.take_back_on_failure(
                    commit,
                    draft.share_spool().link,
                    may_be_mapped=self._can_map,
                    looks_unfinished=draft.destination.looks_unfinished(draft.spool),
                )

    def release(self) -> None:
        super().release()
        with (draft := self._draft).lock.however_long():
            draft.handles.remove(self)
            try:
                with contextlib.suppress(RefusedSaveError):  # it is on record
                    self._refuse_if_incomplete()
                    if not draft.handles and draft.save.is_uncommitted:
                        # Mapped pages came after the close, and nobody is waiting for them.
                        waits = self._can_map and self.has_written and not draft.awaits_rename
                        save = draft.save
                        draft.refuse_if_failed(save.await_failure() if waits else None)
                        draft.commit_at_close()
            finally:
                if not draft.handles:
                    draft.save.note(Event.CLOSE)
                    self._on_closed(draft)

    def _take_over(self) -> None:
        """The commit is that of whoever wrote last."""
        for handle in self._draft.handles if self._draft.save.state is State.SAVED else ():
            assert isinstance(handle, DraftHandle)
            handle.has_written = False
        self.has_written, self._draft.save.ending = True, self._ending

    def _refuse_if_incomplete(self) -> None:
        if self.lost_write:
            raise self._draft.refuse(RefusedSaveError(self.lost_write), Event.FAILURE)
