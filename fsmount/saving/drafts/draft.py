"""A file being saved whole. It is a new inode, so readers of the old one are unharmed."""

import time
import uuid
from collections.abc import Callable
from typing import Any

from fsmount.errors import RefusedSaveError
from fsmount.formats.layout import Content
from fsmount.formats.spool import IncompleteError, Spool, UnfinishedError
from fsmount.paths.base import Source
from fsmount.saving.destinations.base import Destination, Staged
from fsmount.saving.destinations.ordinary import OrdinaryFile, OutputOrFile
from fsmount.saving.destinations.over_numbered import OverNumberedFile
from fsmount.saving.drafts.merging import Merge, Stage, has_other_values
from fsmount.saving.processes.reading import Reading
from fsmount.saving.processes.writers import Failure
from fsmount.saving.save import Save
from fsmount.saving.states import Event, State
from fsmount.store.errors import EngineError, NotWritableError, PendingCommitError
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.jobs import JobLock
from fsmount.store.writing.transactions.elements import ClashError
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.held import Handle
from fsmount.tree.nodes import File


class Draft(File):
    """A save arrives in pieces and may never finish, so it stays in a spool until it is whole.

    Hold `lock` for whatever changes it.
    """

    is_movable = True
    block_size = 1 << 20

    def __init__(
        self,
        save: Save,
        source: Source,
        destination: Destination | None,
        spool: Spool | None = None,
    ) -> None:
        """Without a `destination` it can only be renamed. `spool` is never written to."""
        self.identity = uuid.uuid4().hex
        self.modified_ns = time.time_ns()
        self.stated_ns: int | None = None
        """The time that its program has set."""
        self.shown_number: int | None = None
        """The inode number of the ordinary file that was opened: vim checks that it stays."""
        self.save, self.source, self.destination = save, source, destination
        self.spool = spool or Spool(save.commits.room.folder, save.commits.room)
        self.lock = JobLock()
        self.handles: set[Handle] = set()
        """Those that can write."""
        self.expected = 0
        """Opens that have been sent here, and have not come yet."""
        self.awaits_rename = False
        self.is_synced = False
        self.has_failed_a_flush = False
        """That has told its program of the refusal, which it could not bear to hear again."""
        self.also: Stage | None = None
        """Stages what must happen in its next commit, such as the end of its old name."""
        self.staged = Staged()
        self.base: Reading | None = None
        """What its writes are changes to, if it did not begin empty."""
        self._readings = save.commits.readings
        self._shares_spool = spool is not None

    @property
    def size(self) -> int:
        return self.spool.size

    @property
    def is_ordinary(self) -> bool:
        return isinstance(self.destination, OrdinaryFile)

    @property
    def can_be_empty(self) -> bool:
        """`touch done.npy` makes a file. Emptying an array's file must destroy nothing."""
        is_new = isinstance(self.destination, OutputOrFile) and not self.destination.changes
        return self.is_ordinary or is_new

    @property
    def commits_on_close(self) -> bool:
        return self.is_ordinary or self.is_synced or self.source.options.commit == "close"

    def content(self) -> Content:
        return self

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes | None:
        return self.spool.read(start, stop) if wait else None  # the state disk can be slow

    def explain(self) -> dict[str, Any]:
        return {"kind": "file being saved", "state": self.save.state.value, "size": self.size}

    def share_spool(self) -> Spool:
        """As it is now, for good: our next write goes to a copy."""
        self._shares_spool = True
        return self.spool

    def leave_room(self) -> None:
        self.spool.move_to(self._readings.kept_saves)

    def is_outdated(self) -> bool:
        """Whether it is saved, and the array has other values: it was merged, or written since."""
        if self.handles or self.save.state is not State.SAVED or not self.staged.array:
            return False
        assert self.destination
        with Transaction(self.save.commits.engine) as transaction:
            try:
                self.destination.stage(self.spool, transaction, self.spool)
            except EngineError:
                return True
            return has_other_values(transaction)

    def write(self, offset: int, data: Bytes) -> None:
        """What is given is kept even if it is refused, as a mapping's writer hears no error."""
        self._change(lambda spool: spool.write(offset, data))
        self._check(written := range(offset, offset + len(data)))
        if self.destination and self.destination.is_last_chance(self.spool, written):
            self._rehearse(self.destination)

    def truncate(self, size: int, *, may_be_mapped: bool) -> None:
        before = self.size
        self._change(lambda spool: spool.truncate(size))
        # A sparse copy ends so. Programs that go on to map the file mostly write one byte instead.
        self.spool.holes_are_zeros |= size > before and not may_be_mapped
        self._check(range(min(size, before), size))

    def commit_at_close(self) -> str | None:
        """A file with no pixels stays as it is, since its program may reopen it."""
        is_always_judged = self.is_ordinary or (
            self.destination and self.destination.judges_empty_files
        )
        if self.awaits_rename or not self.commits_on_close or not (self.size or is_always_judged):
            return None
        return self._commit(tolerating=UnfinishedError)

    def commit_if_whole(self) -> str | None:
        """More may be written, so a file that is cut short stays as it is."""
        if self.awaits_rename or not (self.size or self.is_ordinary):
            return None
        self.spool.may_grow = True
        try:
            return self._commit(tolerating=IncompleteError)
        finally:
            self.spool.may_grow = False

    def sync(self) -> None:
        self.is_synced = self.spool.holes_are_zeros = True
        if self.handles:
            self.commit_if_whole()
        else:
            self.commit_at_close()

    def commit_finally(self) -> str | None:
        """Nothing more will come."""
        if not self.commits_on_close:
            raise self.refuse(RefusedSaveError("it was closed without fsync, under commit=fsync"))
        if self.destination is None:
            raise self.refuse(RefusedSaveError("it looked temporary, but was never renamed"))
        self.spool.holes_are_zeros = True
        return self._commit(tolerating=())

    def refuse(self, cause: Exception, event: Event = Event.MISFIT) -> RefusedSaveError:
        return self.save.refuse(event, cause, self.spool.link)

    def refuse_if_failed(self, failure: Failure | None) -> None:
        """A log is wanted all the more if its program fails, so only a signal spoils that."""
        if failure and self.save.is_uncommitted and (failure.is_signal or not self.is_ordinary):
            raise self.refuse(RefusedSaveError(failure.text), Event.FAILURE)

    @property
    def _read_as(self) -> str:
        """The path of the reading that it is a change to."""
        if isinstance(self.destination, OverNumberedFile):
            return self.destination.reading_path
        return self.save.path

    def _change(self, alter: Callable[[Spool], None]) -> None:
        save = self.save
        save.note(Event.WRITE)
        self.is_synced, self.modified_ns = False, time.time_ns()
        try:
            if self._shares_spool:
                self.spool, self._shares_spool = self.spool.copy(), False
            alter(self.spool)
        except OSError as error:
            raise self.refuse(error, Event.FAILURE) from error
        if save.state is State.SPOILED and not self.has_failed_a_flush:
            save.raise_refusal()

    def _check(self, written: range) -> None:
        if self.destination and self.save.state is State.WRITING:
            try:
                self.destination.check(self.spool, written)
            except RefusedSaveError as error:
                raise self.refuse(error, Event.FAILURE) from None

    def _rehearse(self, destination: Destination) -> None:
        """HDF5 crashes its program if `close` fails, but reports a flush that does."""
        save = self.save
        if save.state is not State.WRITING:
            return
        reading = self.base or save.commits.base_for(save.writer, self._read_as, self.spool)
        try:
            Merge(save, destination, self.spool, reading).rehearse()
        except EngineError as error:  # any other may have passed by the time of the commit
            is_misfit = isinstance(error, RefusedSaveError | ClashError | NotWritableError)
            # CDO also flushes between one variable and the next.
            may_mend = IncompleteError if save.writer.program == "cdo" else UnfinishedError
            if is_misfit and not isinstance(error, may_mend):
                self.has_failed_a_flush = True
                raise self.refuse(error, Event.FAILURE) from error

    def _commit(self, *, tolerating: type[IncompleteError] | tuple[()]) -> str | None:
        save, destination = self.save, self.destination
        save.raise_refusal()
        if destination is None or not save.is_uncommitted:
            return None
        try:
            if isinstance(destination, OverNumberedFile):
                destination.choose(save.writer, self.spool, is_continued=self.base is not None)
            reading = self.base or save.commits.base_for(save.writer, self._read_as, self.spool)
            merge = Merge(save, destination, self.spool, reading)
            commit = merge.commit(self.also)
        except PendingCommitError:
            self._note_committed(destination, Staged(), None)
            raise
        except Exception as error:
            if isinstance(error, tolerating):
                return None
            raise self.refuse(error) from error
        self._note_committed(destination, merge.staged, commit)
        return commit

    def _note_committed(self, destination: Destination, staged: Staged, commit: str | None) -> None:
        self.staged, self.also = staged, None
        self._readings.note_has_saved(self.save.writer, self.save.path)
        destination.note_committed()
        if destination.merges:
            self.base = Reading(staged.layout, spool=self.share_spool())
            saved = Reading(staged.layout, spool=self.spool)
            saved.commit = commit
            self._readings.note_saved(self.save.writer, self._read_as, saved)
