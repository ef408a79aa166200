"""Saving into `append/` adds rows to a table."""

from fsmount.errors import ForbiddenError, RefusedSaveError
from fsmount.formats.layout import Content
from fsmount.formats.spool import IncompleteError, Spool
from fsmount.paths.base import Source
from fsmount.saving.destinations.base import Destination, Staged
from fsmount.store.drivers.parquet.table import StoredTable
from fsmount.store.errors import CorruptDataError
from fsmount.store.writing.tables import incoming
from fsmount.store.writing.tables.append import stage_rows
from fsmount.store.writing.tables.parts import new_part_stem
from fsmount.store.writing.transactions.transaction import Transaction


class NewRows(Destination):
    def __init__(self, source: Source, table: StoredTable, suffix: str) -> None:
        if suffix not in incoming.SUFFIXES:
            raise ForbiddenError("append/ takes .parquet, .arrow and .csv files")
        self.source = source
        self._table = table
        self._suffix = suffix
        # Fixed, so that no retry can add the rows twice.
        self._part_name = f"{new_part_stem()}.parquet"
        self._is_committed = self.may_grow = False

    def stage(self, spool: Spool, transaction: Transaction, as_read: Content | None) -> Staged:
        if self._is_committed:
            raise RefusedSaveError("its rows were appended at fsync; put later ones in a new file")
        if self.may_grow and self._suffix == "csv":
            raise IncompleteError("a CSV file is known to be whole only once it is closed")
        batches = incoming.read_rows(spool.path, self._suffix, self._table)
        try:
            stage_rows(self._table, batches, self._part_name, transaction)
        except CorruptDataError as error:
            raise IncompleteError(str(error)) from None
        return Staged()

    def committed(self) -> None:
        self._is_committed = True
