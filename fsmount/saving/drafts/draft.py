"""A file being saved whole. It is a new inode, so readers of the old one are unharmed."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsmount.errors import RefusedSaveError
from fsmount.formats.spool import IncompleteError, Spool, UnfinishedError
from fsmount.paths.base import Source
from fsmount.saving.commit_log import CommitLog
from fsmount.saving.destinations.base import Destination, Staged
from fsmount.saving.writers import Writer
from fsmount.store.errors import EngineError, PendingCommitError
from fsmount.store.runtime.jobs import JobLock
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.held import Handle, Inode
from fsmount.tree.nodes import File


class Draft(File):
    """A save arrives in pieces and may never finish, so it stays in a spool until it is whole.

    Without a `destination` it is a temporary file, waiting to be renamed.
    """

    is_movable = True
    block_size = 1 << 20

    def __init__(
        self,
        commits: CommitLog,
        source: Source,
        path: str,
        destination: Destination | None,
        writer: Writer,
    ) -> None:
        self.identity = uuid.uuid4().hex
        self.modified_ns = time.time_ns()
        self.source = source
        self.path = path
        self.destination = destination
        self.writer = writer
        self.spool = Spool(commits.engine.spill.folder)
        self.lock = JobLock()
        self.writers = 0
        self.staged = Staged()
        self.is_committed = False
        """Whether all that has been written is in the store."""
        self.is_synced = False
        self.refusal: str | None = None
        """Why it was set aside, as it is now."""
        self.is_spoiled = False
        """A write failed or its writer was killed, so it may look whole without being so."""
        self.lost_write: str | None = None
        self.is_retired = False
        self._is_set_aside = False
        self._disk_error: OSError | None = None
        self._commits = commits

    @property
    def commits_on_close(self) -> bool:
        return self.source.options.commit == "close"

    def content(self) -> Spool:
        return self.spool

    def explain(self) -> dict[str, Any]:
        kind = "saved file" if self.is_committed else "file being saved, not yet in the store"
        return {"kind": kind, "size": self.spool.size}

    def change(self, alter: Callable[[Spool], None]) -> None:
        """Hold `lock`, as for everything below."""
        if self.is_spoiled:
            raise RefusedSaveError(self.refusal) from self._disk_error
        self.is_committed = self.is_synced = False
        self.refusal = None
        self.modified_ns = time.time_ns()
        try:
            alter(self.spool)
        except OSError as error:
            self._disk_error = OSError(*error.args)  # a copy: its traceback would keep us alive
            raise self.refuse(error, spoils=True) from error

    def commit(self, *, tolerating: type[IncompleteError] | tuple[()] = UnfinishedError) -> None:
        """Does nothing to a temporary file, or to one that is incomplete in the tolerated way."""
        if self.refusal:
            raise RefusedSaveError(self.refusal) from self._disk_error
        if self.lost_write:
            raise self.refuse(RefusedSaveError(self.lost_write), spoils=True)
        destination = self.destination
        if self.is_committed or destination is None or (tolerating and not self.spool.size):
            return
        destination.may_grow = tolerating is IncompleteError  # type: ignore[attr-defined]

        def stage(transaction: Transaction) -> None:
            self.staged = destination.stage(self.spool, transaction, None)

        try:
            self._commits.commit(stage, self.path, self.writer)
        except PendingCommitError:
            self.is_committed = True
            raise
        except Exception as error:
            if isinstance(error, tolerating):
                return
            raise self.refuse(error) from error
        self.is_committed = True
        getattr(destination, "committed", bool)()

    def commit_renamed(self) -> None:
        """A file that is still open commits when it is closed; any other must be whole now."""
        if not self.is_spoiled:
            self.refusal = None
        if self.writers or self.destination is None:
            return
        if not self.commits_on_close and not self.is_synced:
            raise self.refuse(RefusedSaveError("it was renamed without fsync, under commit=fsync"))
        self.commit(tolerating=())

    def may_be_reopened(self) -> bool:
        """Whether it is a temporary file, or has no pixels yet."""
        if self.destination is None or self.commits_on_close or not self.spool.size:
            return True
        try:
            with Transaction(self._commits.engine) as trial:
                self.destination.stage(self.spool, trial, None)
        except (EngineError, OSError) as error:
            return isinstance(error, UnfinishedError)
        return False

    def refuse(self, cause: Exception, *, spoils: bool = False) -> RefusedSaveError:
        self.refusal = str(cause)
        self.is_spoiled |= spoils
        if not self._is_set_aside:
            self._is_set_aside = True
            name = self.path.rpartition("/")[2]
            self._commits.refuse(self.path, self.writer, cause, name, self._link)
        return RefusedSaveError(self.refusal)

    def _link(self, path: Path) -> None:
        """A link needs no room, and keeps up with anything that is written later."""
        os.link(self.spool.path, path)


class DraftHandle(Handle):
    may_commit = True

    def __init__(
        self,
        inode: Inode,
        draft: Draft,
        flags: int,
        writer: Writer,
        on_closed: Callable[[Draft], None],
    ) -> None:
        """Hold the draft's lock. `on_closed` is called, under it, when no writer is left."""
        super().__init__(inode, draft.spool)
        self._draft = draft
        self._writer = draft.writer = writer
        self._on_closed = on_closed
        self._can_map = flags & os.O_ACCMODE == os.O_RDWR
        # Pages cached for a plain writer would only double what the spool holds.
        self.bypasses_page_cache = flags & os.O_ACCMODE == os.O_WRONLY and not draft.spool.size
        draft.writers += 1
        if draft.destination:
            self.changes = draft.destination.changes

    def write(self, offset: int, data: bytes, *, wait: bool) -> int | None:
        if not wait and (self._can_map or not self._draft.lock.acquire_nowait()):
            return None
        if wait:
            self._draft.lock.acquire()
        try:
            self._draft.change(lambda spool: spool.write(offset, data))
            # A process that closed the file before mapping it dies without another flush.
            if self._can_map:
                self._refuse_if_killed()
        finally:
            self._draft.lock.release()
        return len(data)

    def note_lost_write(self, reason: str) -> None:
        self._draft.lost_write = reason

    def flush(self) -> None:
        with (draft := self._draft).lock:
            self._refuse_if_killed()
            is_finished = draft.writers == 1 and not self._writer.still_writes(self.inode.number)
            if is_finished and (draft.commits_on_close or draft.is_synced or draft.refusal):
                draft.commit()

    def fsync(self) -> None:
        with self._draft.lock:
            self._draft.is_synced = True
            self._draft.commit(tolerating=IncompleteError)  # as with O_SYNC, more may follow

    def release(self) -> None:
        super().release()
        draft = self._draft
        with draft.lock.however_long():
            draft.writers -= 1
            try:
                with contextlib.suppress(RefusedSaveError):  # it is on record
                    self._refuse_if_killed()
                    if not draft.writers and draft.commits_on_close:
                        draft.commit()
            finally:
                if not draft.writers:
                    self._on_closed(draft)

    def _refuse_if_killed(self) -> None:
        if not self._draft.is_committed and (death := self._writer.cause_of_death()):
            raise self._draft.refuse(RefusedSaveError(death), spoils=True)
