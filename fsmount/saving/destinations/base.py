"""What a finished file becomes."""

import abc

from fsmount.formats.layout import Layout
from fsmount.formats.registry import formats_with
from fsmount.formats.saved_file import SavedCopy
from fsmount.formats.spool import Spool
from fsmount.paths.base import Source
from fsmount.store.arrays import Array
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.arrays.files import ArrayFile


class Destination(abc.ABC):
    source: Source
    array: Array | None = None
    """The array that the name stands for once a save is committed."""
    layout: Layout | None = None
    """Shows `array` with the header and offsets of the last file staged, if any can."""
    may_grow = False
    """Set before `stage`: this is an fsync, so more may still be written."""

    @abc.abstractmethod
    def stage(self, spool: Spool, transaction: Transaction) -> None:
        """Raises `RefusedSaveError`, or any engine error, if the file will not do.

        It runs again if the program writes more after an fsync.
        """

    def committed(self) -> None:
        """The transaction is in the journal or the store."""


class OverFile(Destination):
    """Sets every element of the file's view."""

    def __init__(self, file: ArrayFile) -> None:
        self.source, self.array, self._file = file.source, file.array, file

    def stage(self, spool: Spool, transaction: Transaction) -> None:
        file = self._file
        parse = formats_with("parse").get(file.suffix)
        saved = parse(spool) if parse else SavedCopy(spool, file.layout)
        self.layout = saved.stage(file.array, transaction)
