"""What a finished file becomes."""

import abc
from dataclasses import dataclass

from fsmount.errors import RefusedSaveError
from fsmount.formats.layout import Content, Layout
from fsmount.formats.spool import Spool
from fsmount.paths.base import Source
from fsmount.store.arrays import Array
from fsmount.store.location import Location
from fsmount.store.writing.transactions.transaction import Transaction

_MOST_PADDING_BYTES = 64  # writers seek over the bytes that align their pixels


class NotAnArrayError(RefusedSaveError):
    """The file is complete, but no array could hold all that it has."""


@dataclass(frozen=True)
class Staged:
    """What a name should show once its save is committed. With neither, it shows what is stored."""

    array: Array | None = None
    layout: Layout | None = None
    """Shows `array` with the header and offsets of the saved file, if any can."""


class Destination(abc.ABC):
    source: Source
    changes: frozenset[Location] = frozenset()
    """The existing datasets that a save may change."""
    merges = True
    """Whether it holds elements, of which only those that the writer changed are set."""
    replaces_arrays = True
    """Whether a new array that it stages takes the place of those in `changes`."""
    is_raced = False
    """Whether, though it does not merge, it is staged again if another commit overtakes it."""
    judges_empty_files = False
    """Whether an empty file is staged at its close, rather than left for its program to reopen."""
    has_appended = False
    """Whether it has committed what a save under another name would add a second time."""

    def check(self, spool: Spool, written: range) -> None:
        """After each write. Raises `RefusedSaveError` if no later write could make it fit."""

    def is_last_chance(self, spool: Spool, written: range) -> bool:
        """After each write. Whether its program can bear an error now, but could not at `close`."""
        return False

    @abc.abstractmethod
    def stage(self, spool: Spool, transaction: Transaction, as_read: Content | None) -> Staged:
        """Raises `RefusedSaveError`, or any engine error, if the file will not do.

        `as_read` is the file as its writer last read or saved it: what their headers agree on, the
        writer did not change. This may run again, and in a transaction that is never committed.
        """

    def looks_unfinished(self, spool: Spool) -> bool:
        """It can be committed, but is also what a writer that stopped half-way would leave."""
        return any(len(gap) > _MOST_PADDING_BYTES for gap in spool.written.gaps(0, spool.size))

    def note_committed(self) -> None:
        """What was last staged is in the store or the journal."""
