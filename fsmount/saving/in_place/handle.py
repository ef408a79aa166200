"""A file that is open for writing in place, and how to tell that its program has finished."""

import contextlib
import math
import mmap
import os
import time
from collections.abc import Callable

from fsmount.errors import RefusedSaveError
from fsmount.saving.in_place.edits import Edit
from fsmount.saving.processes.reading import Witness
from fsmount.saving.processes.witnessed import WitnessedHandle
from fsmount.saving.processes.writers import Failure, is_last_descriptor
from fsmount.saving.save import REOPEN_SECONDS, Save
from fsmount.saving.states import Event
from fsmount.tree.held import Inode

_POLL_SECONDS = 0.05


class EditHandle(WitnessedHandle):
    may_commit = True

    def __init__(
        self,
        inode: Inode,
        edit: Edit,
        flags: int,
        save: Save,
        witness: Witness | None,
        forget_reading: Callable[[], None],
        pages_valid_since: float,
    ) -> None:
        """`forget_reading` is for when the process holds values that were never stored."""
        self.can_map = flags & os.O_ACCMODE == os.O_RDWR
        # Pages cached before we began to record them could not be compared with anything.
        if self.can_map and not edit.can_be_mapped:
            inode.pages_true_at, pages_valid_since = -math.inf, math.inf
        super().__init__(inode, edit.file.layout, witness, pages_valid_since=pages_valid_since)
        self.changes = edit.file.sources
        self.save, self.forget_reading = save, forget_reading
        self.written = edit.new_bytes()
        self.is_closed = False
        self._edit = edit
        self._commits_on_close = edit.file.source.options.commit == "close"
        edit.handles.append(self)

    def write(self, offset: int, data: bytes, *, wait: bool) -> int | None:
        if not wait:
            return None
        with self._edit.lock:
            self.save.raise_refusal()
            self._edit.write(self, offset, data)
            self.tell_witnesses(offset, data, is_shared=False)
            # A process that closed the file before mapping it dies without another flush.
            if self.can_map and offset % mmap.PAGESIZE == 0:
                self._refuse_if_failed(self.save.writer.failure())
        return len(data)

    def raise_refusal(self) -> None:
        self.save.raise_refusal()

    def flush(self, thread: int) -> None:
        edit, writer = self._edit, self.save.writer
        with edit.lock:
            self.save.raise_refusal()
            if not edit.has_changes(self):
                return
            self._refuse_if_failed(
                writer.failure_of_holder(thread, may_share_a_mapping=self.can_map)
            )
            own = [h for h in edit.handles if isinstance(h, EditHandle) and h.save.writer == writer]
            others = sum(not h.is_closed and h is not self for h in own)
            is_last = is_last_descriptor(writer, self.inode.number, others)
            self.is_closed = bool(is_last)
            if self._commits_on_close and is_last is not False:
                self.save.take_back_on_failure(*edit.commit(self), may_be_mapped=self.can_map)

    def release(self) -> None:
        super().release()
        edit, self.is_closed, is_over = self._edit, True, True
        with edit.lock.however_long():
            try:
                if edit.has_changes(self):
                    with contextlib.suppress(RefusedSaveError):  # it is on record
                        is_over = self._finish()
            finally:
                if is_over:
                    edit.close(self)

    def _finish(self) -> bool:
        """False if it has been left waiting for an fsync."""
        edit, save = self._edit, self.save
        self._refuse_if_failed(save.await_failure() if self.can_map else save.ending.failure())
        if self._commits_on_close:
            edit.commit(self)
        elif self.written.nbytes or sum(h.can_map for h in edit.handles) == 1:
            save.note(Event.WRITE)
            save.note(Event.CLOSE)
            save.commits.in_background("awaiting an fsync", self._await_sync)
            return False
        return True

    def _await_sync(self) -> None:
        """`sync FILE` may follow."""
        deadline = time.monotonic() + REOPEN_SECONDS
        while self.save.is_uncommitted and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        with self._edit.lock.however_long():
            if self._edit.has_changes(self):
                cause = RefusedSaveError("it was closed without fsync, under commit=fsync")
                self._edit.refuse(self, cause)
            self._edit.close(self)

    def _refuse_if_failed(self, failure: Failure | None) -> None:
        if failure:
            raise self._edit.refuse(self, RefusedSaveError(failure.text))
