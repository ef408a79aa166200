"""Commits to a Delta table. deltalake makes them on its copy of the log, and we store them."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import deltalake
import pyarrow as pa
import pyarrow.compute as pc
from deltalake.transaction import RemoveAction

from fsmount.store.catalog import MAX_METADATA_BYTES, Catalog
from fsmount.store.drivers.lakes.delta import FOLDER, DeltaLog, commit_name
from fsmount.store.errors import ConflictError, EngineError, NotWritableError
from fsmount.store.kv.base import attempts
from fsmount.store.kv.streams import Stream, file_pieces
from fsmount.store.location import join
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.jobs import current_job
from fsmount.store.tables.table import MOST_BLOCK_ROWS, PART_BYTES
from fsmount.store.tables.values import can_be_empty
from fsmount.store.writing.tables.fitting import MisfitError
from fsmount.store.writing.tables.lakes.limits import batches_in, require_few_partitions
from fsmount.store.writing.tables.lakes.publishing import InDoubtError, claim, discard

_LAST_CHECKPOINT = "_last_checkpoint"
_SLOWEST_BYTES_PER_SECOND = 2 * MIB
# Old commits are for the table's own writers to clean up.
_AFTERWARDS = deltalake.PostCommitHookProperties(cleanup_expired_logs=False)


class DeltaWriter:
    def __init__(self, catalog: Catalog, path: str) -> None:
        self._log, self._store = DeltaLog(catalog, path), catalog.store

    def append(self, rows: pa.ipc.RecordBatchFileReader) -> dict[str, Any]:
        log = self._log
        with log.explaining("refuses the rows", MisfitError), log.copied(log.latest) as copy:
            table, scratch = copy
            snapshot = log.describe(table)
            if [column.field.name for column in snapshot.columns] != rows.schema.names:
                raise ValueError("its columns have changed meanwhile")
            size = _check_partitions(rows, list(snapshot.partitioned_by))
            current_job().note_progress(quiet_for=size / _SLOWEST_BYTES_PER_SECOND)
            deltalake.write_deltalake(
                table,
                pa.RecordBatchReader.from_batches(rows.schema, batches_in(rows)),
                mode="append",
                target_file_size=min(PART_BYTES, log.catalog.engine.working_memory),
                writer_properties=deltalake.WriterProperties(
                    max_row_group_size=MOST_BLOCK_ROWS, compression="SNAPPY"
                ),
                post_commithook_properties=_AFTERWARDS,
            )
            return self._publish(scratch)

    def remove(self, files: dict[str, Any]) -> None:
        log, now = self._log, time.time_ns() // 10**6
        with log.explaining("refuses it", NotWritableError), log.copied(log.latest) as copy:
            table, scratch = copy
            live = {file.key: file for file in log.describe(table).files if not file.deletes}
            if not all(join(log.path, name) in live for name in files):
                raise ConflictError(f"{log.lake} has since rewritten or deleted some of its rows")
            table.create_write_transaction(
                [
                    RemoveAction(name, True, now, live[join(log.path, name)].size, partition)
                    for name, partition in files.items()
                ],
                "append",
                table.schema(),
                table.metadata().partition_columns,
                post_commithook_properties=_AFTERWARDS,
            )
            self._publish(scratch)

    def _publish(self, scratch: Path) -> dict[str, Any]:
        log, version = self._log, self._log.latest + 1
        commit = (scratch / FOLDER / commit_name(version)).read_bytes()
        adds = (action["add"] for action in _actions_in(commit) if "add" in action)
        added = {unquote(add["path"]): add["partitionValues"] for add in adds}
        try:
            log.catalog.engine.workers.run_all(
                lambda name: self._upload(scratch, name), [*added], waits=self._store.waits, width=4
            )
            made = self._commit(commit, version)
        except InDoubtError:
            raise
        except EngineError:
            discard(self._store, (join(log.path, name) for name in added))
            raise
        checkpoints = sorted((scratch / FOLDER).glob(f"{version:020}.checkpoint*.parquet"))
        if made == version and checkpoints:
            with contextlib.suppress(EngineError, OSError):  # it only saves readers time
                for name in (*(each.name for each in checkpoints), _LAST_CHECKPOINT):
                    self._upload(scratch, f"{FOLDER}/{name}")
        return added

    def _commit(self, commit: bytes, version: int) -> int:
        """An append that read nothing can follow any commit that leaves the table's rules alone."""
        actions, store = _actions_in(commit), self._store
        can_follow = all(map(_holds_at_any_version, actions))
        for _ in attempts(store.describe(self._log.folder)):
            if claim(store, self._key_of(version), commit):
                break
            while theirs := store.read(self._key_of(version), limit=MAX_METADATA_BYTES):
                others = _actions_in(bytes(theirs.data))
                if not can_follow or any({"metaData", "protocol"} & a.keys() for a in others):
                    raise ConflictError(f"{self._log.lake} was changed meanwhile; try again")
                version += 1
        return version

    def _key_of(self, version: int) -> str:
        return join(self._log.folder, commit_name(version))

    def _upload(self, scratch: Path, name: str) -> None:
        file = scratch / name
        stream = Stream(file.stat().st_size, lambda: file_pieces(file), scratch)
        self._store.write(join(self._log.path, name), stream)


def _actions_in(commit: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for line in commit.splitlines() if line.strip()]


def _holds_at_any_version(action: dict[str, Any]) -> bool:
    if "add" in action:
        return action["add"].get("baseRowId") is None
    return "commitInfo" in action and action["commitInfo"].get("inCommitTimestamp") is None


def _check_partitions(rows: pa.ipc.RecordBatchFileReader, names: list[str]) -> int:
    """Gives the rows' bytes."""
    require_few_partitions(rows, names)
    size = 0
    for batch in batches_in(rows):
        size += batch.nbytes
        for name in names:
            if pa.types.is_binary(batch[name].type) and batch[name].null_count < len(batch):
                raise MisfitError(
                    f"deltalake would not read back the bytes of the partition column {name!r}; "
                    "append with the table's own writer"
                )
            if (
                can_be_empty(batch[name].type)
                and pc.min(pc.binary_length(batch[name])).as_py() == 0
            ):
                raise MisfitError(
                    f"column {name!r} has an empty value, which Delta turns into a null "
                    "in a partition; write a null there"
                )
    return size
