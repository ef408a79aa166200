"""One save on its way through the states: committed, or refused and set aside."""

import logging
from collections.abc import Callable
from pathlib import Path

from fsmount.errors import RefusedSaveError
from fsmount.saving.commit_log import CommitLog, Refusal
from fsmount.saving.processes.writers import Failure, Writer
from fsmount.saving.states import TRANSITIONS, Event, State
from fsmount.store.errors import EngineError, PendingCommitError
from fsmount.store.writing.transactions.transaction import Transaction

log = logging.getLogger(__name__)

Keep = Callable[[Path], object]
"""Puts what was written at that path."""

REOPEN_SECONDS = 5.0
"""How long a closed save, or an unlinked name, waits for its program."""
_WATCHED_SECONDS = 30.0
_MOMENT_SECONDS, _WINDING_DOWN_SECONDS = 0.25, 5.0


class Save:
    """Its owner holds a lock around every call."""

    def __init__(
        self, commits: CommitLog, path: str, writer: Writer, state: State, kept_as: str = "{}"
    ) -> None:
        """`kept_as` makes the name of what is set aside from that of the file."""
        self.commits = commits
        self.path = path
        self.state = state
        self.ending = commits.exits.of(writer)
        self._kept_as = kept_as
        self._refusal: Refusal | None = None
        self._disk_error: OSError | None = None

    @property
    def writer(self) -> Writer:
        return self.ending.writer

    @property
    def is_uncommitted(self) -> bool:
        return self.state in (State.WRITING, State.WAITING)

    @property
    def is_set_aside(self) -> bool:
        return self.state in (State.REFUSED, State.SPOILED)

    def note(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state, event]

    def raise_refusal(self) -> None:
        if self.is_set_aside and self._refusal:
            raise RefusedSaveError(self._refusal.reason) from self._disk_error

    def commit(self, stage: Callable[[Transaction], None]) -> str | None:
        """Gives the commit's id. Any error but `PendingCommitError` leaves the state as it was."""
        try:
            commit = self.commits.commit(stage, self.path, self.writer)
        except PendingCommitError:
            self._note_commit()
            raise
        self._note_commit()
        if commit:
            mark = self.commits.committer.history.note_failure
            self.commits.exits.watch(self.ending, _WATCHED_SECONDS, lambda f: mark(commit, f.text))
        return commit

    def refuse(self, event: Event, cause: Exception, keep: Keep) -> RefusedSaveError:
        if self.state not in (State.SPOILED, State.DROPPED):
            self.note(event)
            disk = next((e for e in (cause, cause.__cause__) if isinstance(e, OSError)), None)
            self._disk_error = disk and OSError(*disk.args)  # its traceback would keep us alive
            self._withdraw_refusal()
            self._refusal = self._set_aside(self.path, cause, keep)
        error = RefusedSaveError(self._refusal.reason if self._refusal else str(cause))
        error.__cause__ = self._disk_error
        return error

    def share_refusal(self, other: "Save") -> None:
        """What was set aside for that one holds our writes too."""
        self.note(Event.FAILURE)
        self._refusal, self._disk_error = other._refusal, other._disk_error

    def await_failure(self) -> Failure | None:
        """For a commit that nobody is waiting for, which can therefore wait for its writer."""
        is_ending = self.writer.is_winding_down()
        return self.ending.failure(_WINDING_DOWN_SECONDS if is_ending else _MOMENT_SECONDS)

    def take_back_on_failure(
        self, commit: str | None, keep: Keep, *, may_be_mapped: bool, looks_unfinished: bool = False
    ) -> None:
        """For a commit at a close that the program may not have asked for.

        A script that raises leaves its files to the interpreter, which closes them before there is
        an exit status. Waiting for that would let whatever runs next read the store too early.
        """
        path, writer = self.path, self.writer
        if not commit:
            return
        if writer.is_winding_down():
            seconds = _WATCHED_SECONDS
        elif looks_unfinished and writer.could_wind_down_unseen():
            seconds = _WINDING_DOWN_SECONDS
        elif may_be_mapped and not writer.handles_ctrl_c:
            seconds = _MOMENT_SECONDS
        else:
            return

        def take_back(failure: Failure) -> None:
            try:
                self.commits.undo(commit, writer)
            except EngineError as error:
                log.error("%s: %s, but its save stays: %s", path, failure.text, error)
            else:
                self._set_aside(path, RefusedSaveError(failure.text), keep)

        self.commits.exits.watch(self.ending, seconds, take_back, is_urgent=True)

    def _set_aside(self, path: str, cause: Exception, keep: Keep) -> Refusal:
        name = self._kept_as.format(path.rpartition("/")[2])
        return self.commits.refuse(path, self.writer, cause, name, keep)

    def _note_commit(self) -> None:
        self.note(Event.COMMIT)
        self._withdraw_refusal()

    def _withdraw_refusal(self) -> None:
        """Later writes have overtaken what was set aside."""
        if self._refusal:
            self.commits.withdraw(self._refusal)
            self._refusal = None
