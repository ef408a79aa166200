"""Saving into `append/` adds rows to a table."""

import hashlib
from collections.abc import Iterator

import pyarrow as pa

from fsmount.errors import ForbiddenError, RefusedSaveError
from fsmount.formats.layout import Content
from fsmount.formats.spool import IncompleteError, Spool
from fsmount.saving.destinations.base import Destination, Staged
from fsmount.store.drivers.parquet.table import StoredTable
from fsmount.store.errors import CorruptDataError
from fsmount.store.location import APPENDED, derive_key, join
from fsmount.store.writing.tables import incoming
from fsmount.store.writing.tables.append import stage_rows
from fsmount.store.writing.tables.parts import new_part_stem
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.nodes import AppendFolder


class NewRows(Destination):
    merges = False
    judges_empty_files = True

    def __init__(self, folder: AppendFolder, name: str, stated_ns: int | None) -> None:
        """`stated_ns` is the time that was set on a file before it was renamed, as rsync does."""
        self._name, self._suffix = name, name.rpartition(".")[2].lower()
        if self._suffix not in incoming.SUFFIXES:
            raise ForbiddenError(f"append/ takes only .{', .'.join(incoming.SUFFIXES)} files")
        self._is_lines = self._suffix in incoming.OF_LINES
        self.source, self._table, self._stated_ns = folder.source, folder.table, stated_ns
        self.changes = folder.table.origin.sources
        self._part_name = ""
        self._rows = self._size = self._staged_rows = self._staged_size = 0

    def check(self, spool: Spool, written: range) -> None:
        if not self._size:
            return
        is_after_a_line = spool.read(self._size - 1, self._size) == b"\n"
        if not (self._is_lines and is_after_a_line and written.start >= self._size):
            raise RefusedSaveError("its rows have been appended; put later ones in a new file")

    def stage(self, spool: Spool, transaction: Transaction, as_read: Content | None) -> Staged:
        if spool.may_grow and self._is_lines:
            raise IncompleteError("a file of lines is known to be whole only once it is closed")
        self._staged_size = spool.size
        if self._stated_ns is not None and not self._stage_receipt(spool, transaction):
            return Staged()
        # Fixed until it is committed, so that no retry can add the rows twice.
        self._part_name = self._part_name or f"{new_part_stem()}.parquet"
        try:
            stage_rows(self._table, self._new_rows(spool), self._part_name, transaction)
        except CorruptDataError as error:
            raise IncompleteError(str(error)) from None
        return Staged()

    def looks_unfinished(self, spool: Spool) -> bool:
        return self._is_lines and spool.read(spool.size - 1, spool.size) not in b"\r\n"

    def note_committed(self) -> None:
        self._rows, self._size = self._staged_rows, self._staged_size
        self._part_name, self._stated_ns, self.has_appended = "", None, True

    def _new_rows(self, spool: Spool) -> Iterator[pa.Table]:
        """`>>` adds lines to a file whose first ones are in the table already."""
        self._staged_rows = 0
        for rows in incoming.read_rows(spool.path, self._suffix, self._table):
            if len(new := rows.slice(max(0, self._rows - self._staged_rows))):
                yield new
            self._staged_rows += len(rows)

    def _stage_receipt(self, spool: Spool, transaction: Transaction) -> bool:
        """False if this very file has been appended: rsync sends whatever the folder lacks."""
        with spool.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        split = self._table.contents.split if isinstance(self._table, StoredTable) else ""
        receipt = derive_key(self._name, self._stated_ns, digest, *filter(None, [split]))
        store, key = self.source.catalog.store, join(self._table.path, f"{APPENDED}/{receipt}")
        if is_new := store.stat(key) is None:
            transaction.put_document(store, key, b"")
        return is_new
