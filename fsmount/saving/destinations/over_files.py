"""Saving over one of an array's files."""

from fsmount.formats.layout import Content
from fsmount.formats.registry import formats_with
from fsmount.formats.saved_file import SavedCopy
from fsmount.formats.spool import Spool
from fsmount.saving.destinations.base import Destination, Staged
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.arrays.files import ArrayFile


class OverFile(Destination):
    def __init__(self, file: ArrayFile) -> None:
        self.source, self.changes, self._file = file.source, file.array.origin.sources, file

    def stage(self, spool: Spool, transaction: Transaction, as_read: Content | None) -> Staged:
        file = self._file
        parse = formats_with("parse").get(file.suffix)
        saved = parse(spool) if parse else SavedCopy(spool, file.layout)
        return Staged(file.array, saved.stage(file.array, transaction))
