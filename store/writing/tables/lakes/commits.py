"""A lake table's own commit within one of ours, and the receipt by which `undo` finds it."""

import json
import tempfile
import uuid
from collections.abc import Iterable
from typing import Any, Protocol

import pyarrow as pa

from fsmount.store.catalog import Catalog
from fsmount.store.drivers.lakes.discovery import DELTA, formats_at
from fsmount.store.drivers.lakes.table import LakeTable
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import NotWritableError
from fsmount.store.location import LAKE_RECEIPT, join
from fsmount.store.runtime.jobs import current_job
from fsmount.store.writing.transactions.transaction import Transaction


class Writer(Protocol):
    def append(self, rows: pa.ipc.RecordBatchFileReader) -> dict[str, Any]:
        """As one commit. Gives what `remove` must know of each new file, by its relative key."""

    def remove(self, files: dict[str, Any]) -> None:
        """As one commit. Raises `ConflictError` unless they are all still as they were added."""


def writer_for(catalog: Catalog, path: str) -> Writer:
    """For the table as it is now. Raises unless its readers would see a commit of ours."""
    fresh = open_catalog(catalog.store, catalog.engine)
    fresh.iceberg_catalog = catalog.iceberg_catalog
    fresh.refresh()
    if len(formats := formats_at(fresh, path)) != 1:
        logs = f"has {' and '.join(formats)} logs, which only its writer can keep in step"
        raise NotWritableError(f"{catalog.store.describe(path)} {logs if formats else 'is gone'}")
    if formats == [DELTA]:
        from fsmount.store.writing.tables.lakes.delta import DeltaWriter

        return DeltaWriter(fresh, path)
    from fsmount.store.writing.tables.lakes.iceberg import IcebergWriter

    return IcebergWriter(fresh, path)


def stage_commit(table: LakeTable, batches: Iterable[pa.Table], transaction: Transaction) -> None:
    if not (rows := spool_rows(table, batches)).num_record_batches:
        return

    def commit() -> None:
        added = writer_for(table.catalog, table.path).append(rows)
        receipt = {"added": added, "catalog": table.catalog.iceberg_catalog}
        key = join(table.path, LAKE_RECEIPT + uuid.uuid4().hex)
        transaction.put_document(table.catalog.store, key, json.dumps(receipt).encode())

    transaction.only_within = table.location
    transaction.commit_first = commit


def spool_rows(table: LakeTable, batches: Iterable[pa.Table]) -> pa.ipc.RecordBatchFileReader:
    """On disk, so that all rows are checked before a library sees any."""
    file = tempfile.TemporaryFile(dir=table.engine.spill.folder)  # noqa: SIM115
    with pa.ipc.new_file(file, table.schema) as writer:
        for batch in filter(len, batches):
            writer.write_table(batch)
            current_job().note_progress()
    file.flush()
    # Rust's Arrow needs decimals at multiples of 16 bytes, and the file has them at multiples of 8.
    aligned = pa.ipc.IpcReadOptions(ensure_alignment=pa.ipc.Alignment.At64Byte)
    return pa.ipc.open_file(file, options=aligned)


def stage_undo(catalog: Catalog, receipt: str, transaction: Transaction) -> None:
    """Of the commit that left this receipt: its files leave the table, in a new version."""
    path = receipt.rpartition(LAKE_RECEIPT)[0].rstrip("/")
    if (document := catalog.document("", receipt)) is None:
        address = catalog.store.describe(path)
        raise NotWritableError(f"rows have left {address}; to have them back, append them again")
    catalog.iceberg_catalog = document.content["catalog"]
    transaction.commit_first = lambda: writer_for(catalog, path).remove(document.content["added"])
