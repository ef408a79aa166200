"""Committing a whole file so that it changes only what its author changed."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.spool import Spool
from fsmount.saving.destinations.base import Destination, Staged
from fsmount.saving.processes.own_saves import OwnSave
from fsmount.saving.processes.reading import Reading
from fsmount.saving.save import Save
from fsmount.store.errors import ConflictError, EngineError, ReplacedError
from fsmount.store.kv.base import attempts
from fsmount.store.runtime.jobs import current_job
from fsmount.store.writing.transactions.elements import ClashError, clash, differing, first_position
from fsmount.store.writing.transactions.transaction import Transaction

Stage = Callable[[Transaction], None]
_MOST_RACES = 20


class Merge:
    """One commit of a spool. Without a `reading`, it sets every element."""

    def __init__(
        self, save: Save, destination: Destination, spool: Spool, reading: Reading | None
    ) -> None:
        self.staged = Staged()
        self._save, self._destination, self._spool = save, destination, spool
        self._reading = reading.in_force if reading and destination.merges else None
        self._before: Spool | None = None
        self._own: list[OwnSave] = []

    def commit(self, also: Stage | None) -> str | None:
        save, destination = self._save, self._destination

        def stage(transaction: Transaction) -> None:
            self._stage(transaction)
            for own in self._own:
                transaction.as_written.append(earlier := transaction.another())
                own.stage(earlier)
            if also:
                also(transaction)

        may_retry = destination.merges or destination.is_raced
        commit = self._despite_races(stage) if may_retry else save.commit(stage)
        if commit and destination.merges:
            spools = list(filter(None, [self._spool, self._before]))
            again = functools.partial(_stage_changes, destination, self._spool, self._before)
            own = OwnSave(commit, destination.changes, again, sum(each.nbytes for each in spools))
            save.commits.readings.note_own_save(save.writer, save.path, own)
            for spool in spools[1:]:
                spool.move_to(save.commits.readings.kept_saves)
        return commit

    def rehearse(self) -> None:
        """Raises what a commit would be refused for, as things stand. It commits nothing."""
        with Transaction(self._save.commits.engine) as transaction:
            self._stage(transaction)
            if transaction.as_read and not self._find_own_saves():
                _require_no_clash(transaction)

    def _stage(self, transaction: Transaction) -> None:
        if self._reading and not self._before:
            self._before = self._reading.as_file(self._save.commits.room)
        self.staged = _stage_changes(self._destination, self._spool, self._before, transaction)

    def _despite_races(self, stage: Stage) -> str | None:
        """What a save stages depends on what is stored, so one that was overtaken stages again.

        The parts of one new label image are often saved at once, and only the first creates it.
        """
        for _ in itertools.islice(attempts(self._save.path, first_pause=0.02), _MOST_RACES):
            try:
                return self._save.commit(stage)
            except ClashError:
                if self._own or not self._find_own_saves():
                    raise
            except ReplacedError:
                raise
            except ConflictError:
                current_job().check()
        return self._save.commit(stage)

    def _find_own_saves(self) -> bool:
        """Only after a clash, as each is as much work as a save."""
        if self._reading:
            saves, changes = self._save.commits.readings.own_saves, self._destination.changes
            self._own = saves.since(self._save.writer, self._reading.opened_at, changes)
        return bool(self._own)


def _stage_changes(
    destination: Destination, spool: Spool, before: Spool | None, transaction: Transaction
) -> Staged:
    staged = destination.stage(spool, transaction, before)
    if before and transaction.arrays:
        before.holes_are_zeros = True
        transaction.as_read = transaction.another()
        try:
            destination.stage(before, transaction.as_read, before)
        except EngineError as error:
            raise RefusedSaveError(
                f"the array has been replaced since its program read it ({error}); "
                "open it again, and repeat the change"
            ) from None
        is_new = any(each.is_new for each in transaction.arrays.values())
        replaces = is_new and destination.changes and destination.replaces_arrays
        if replaces and has_other_values(transaction.as_read):
            raise RefusedSaveError(
                "the array has changed since its program read it, and a file of another shape or "
                "type cannot be merged; open it again, and repeat the change"
            )
    return staged


def _require_no_clash(transaction: Transaction) -> None:
    for staged in transaction.arrays.values():
        (array := staged.array).engine.expire(array.origin.sources, older_than=0)
        for index in staged.chunks:
            values, _, guard, read = transaction.edit(staged, index)
            if guard is not None and read is not None:
                now = np.asarray(array.read(array.chunk_box(index)), order="C")
                if (clashing := guard & differing(values, now) & differing(now, read)).any():
                    raise clash(array, int(clashing.sum()), first_position(array, index, clashing))
            current_job().note_progress()


def has_other_values(transaction: Transaction) -> bool:
    """Whether committing it would change any element of the store as it is now."""
    for staged in transaction.arrays.values():
        if staged.is_new:
            return True
        (array := staged.array).engine.expire(array.origin.sources, older_than=0)
        for index in staged.chunks:
            values, mask, *_ = transaction.edit(staged, index)
            other = differing(values, np.asarray(array.read(array.chunk_box(index)), order="C"))
            if (other if mask is None else other & mask).any():
                return True
    return False
