"""Commits to an Iceberg table, through its catalog or, where its files are that, through them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.exceptions import CommitFailedException, ValidationException
from pyiceberg.table import CommitTableResponse, Table, Transaction
from pyiceberg.table.update import TableRequirement, TableUpdate, update_table_metadata
from pyiceberg.transforms import IdentityTransform

from fsmount.store.catalog import Catalog
from fsmount.store.codecs.compression import deflate
from fsmount.store.drivers.lakes.discovery import VERSION_HINT
from fsmount.store.drivers.lakes.iceberg import IcebergLog
from fsmount.store.drivers.lakes.iceberg_current import CURE, file_system_version
from fsmount.store.drivers.lakes.iceberg_files import StoreFiles
from fsmount.store.errors import ConflictError, EngineError, NotWritableError
from fsmount.store.location import join, public_url
from fsmount.store.runtime.jobs import current_job
from fsmount.store.writing.tables.fitting import MisfitError
from fsmount.store.writing.tables.lakes.limits import (
    batches_in,
    require_few_partitions,
    without_uuids,
)
from fsmount.store.writing.tables.lakes.publishing import claim, discard, in_doubt

# As rows, sorted into partitions, and as Parquet.
_COPIES_WHILE_WRITING = 3
_CODE_TO_LOAD = ("py-io-impl", "write.py-location-provider.impl")


class IcebergWriter:
    def __init__(self, catalog: Catalog, path: str) -> None:
        self._log = log = IcebergLog(catalog, path)
        if reason := _why_not_writable(log):
            raise NotWritableError(f"{log.lake} takes no commit from here: {reason}")
        self._files = log.files()

    def append(self, rows: pa.ipc.RecordBatchFileReader) -> dict[str, Any]:
        log, metadata = self._log, self._log.metadata
        plain = (f for f in metadata.spec().fields if isinstance(f.transform, IdentityTransform))
        names = {metadata.schema().find_column_name(field.source_id) for field in plain}
        require_few_partitions(rows, [name for name in rows.schema.names if name in names])

        def stage(transaction: Transaction, table: Table) -> None:
            for piece in _pieces(rows, log.catalog.engine.working_memory // _COPIES_WHILE_WRITING):
                _require_separable(piece, names)
                transaction.append(without_uuids(piece))

        with log.explaining("refuses the rows", MisfitError):
            self._commit(stage)
        return {
            self._relative(key): None for key in self._files.written if key.endswith(".parquet")
        }

    def remove(self, files: dict[str, Any]) -> None:
        log = self._log

        def stage(transaction: Transaction, table: Table) -> None:
            intact = (task.file for task in table.scan().plan_files() if not task.delete_files)
            live = {self._relative(self._files.key_of(file.file_path)): file for file in intact}
            if files.keys() - live.keys():
                raise ConflictError(f"{log.lake} has since rewritten or deleted some of its rows")
            with transaction.update_snapshot().overwrite() as overwrite:
                for name in files:
                    overwrite.delete_data_file(live[name])

        with log.explaining("refuses it", NotWritableError):
            self._commit(stage)

    def _relative(self, key: str) -> str:
        return key.removeprefix(f"{self._log.path}/")

    def _commit(self, stage: Callable[[Transaction, Table], None]) -> None:
        log, files = self._log, self._files
        catalog = _OwningCatalog(log, files) if log.owner else _FileSystemCatalog(log, files)
        table = catalog.load_table()
        try:
            stage(transaction := table.transaction(), table)
            current_job().check()
        except BaseException:
            discard(files.store, files.written)
            raise
        try:
            transaction.commit_transaction()
        except (CommitFailedException, ValidationException) as error:
            discard(files.store, files.written)
            raise ConflictError(f"{log.lake} was changed meanwhile ({error}); try again") from None
        except EngineError:
            raise
        except Exception as error:
            raise in_doubt(f"{log.lake}: {type(error).__name__}") from None


class _OwningCatalog(NoopCatalog):
    """The table's own, but for the files: those go through the source's store."""

    def __init__(self, log: IcebergLog, files: StoreFiles) -> None:
        super().__init__("fsmount")
        assert log.owner
        self._files, self._identifier = files, log.owner.identifier
        self._catalog = load_catalog(log.owner.name, **log.owner.properties)

    def load_table(self, identifier: Any = None) -> Table:
        found = self._catalog.load_table(self._identifier)
        return Table(found.name(), found.metadata, found.metadata_location, self._files, self)

    def commit_table(self, *change: Any, **named: Any) -> CommitTableResponse:
        return self._catalog.commit_table(*change, **named)


class _FileSystemCatalog(NoopCatalog):
    """Whoever makes the next `vN.metadata.json` has committed. pyiceberg has no such catalog."""

    def __init__(self, log: IcebergLog, files: StoreFiles) -> None:
        super().__init__("fsmount")
        self._log, self._files = log, files

    def load_table(self, identifier: Any = None) -> Table:
        log = self._log
        location = f"{log.metadata.location.rstrip('/')}/metadata/{log.name}"
        return Table(("fsmount", "table"), log.metadata, location, self._files, self)

    def commit_table(
        self,
        table: Table,
        requirements: tuple[TableRequirement, ...],
        updates: tuple[TableUpdate, ...],
    ) -> CommitTableResponse:
        self._catch_up()
        log, store, base = self._log, self._files.store, self.load_table()
        for requirement in requirements:
            requirement.validate(log.metadata)
        metadata = update_table_metadata(log.metadata, updates, False, base.metadata_location)
        version = 1 + (file_system_version(log.name) or 0)
        name = f"v{version}.{log.name.partition('.')[2]}"
        data = metadata.model_dump_json(exclude_none=True).encode()
        if not claim(store, join(log.folder, name), deflate(data) if ".gz" in name else data):
            self._catch_up()
            raise CommitFailedException(f"another writer has made {name}")
        with contextlib.suppress(EngineError):
            self._advance_hint(version)
        location = f"{base.metadata_location.rpartition('/')[0]}/{name}"
        return CommitTableResponse(metadata=metadata, **{"metadata-location": location})

    def _catch_up(self) -> None:
        self._log.catalog.refresh()
        self._log = IcebergLog(self._log.catalog, self._log.path)

    def _advance_hint(self, version: int) -> None:
        """Never backwards, as DuckDB and pyiceberg look no further than it."""
        store, key = self._files.store, join(self._log.folder, VERSION_HINT)
        while hint := store.read(key):
            text = bytes(hint.data).decode(errors="replace").strip()
            if text.isdecimal() and int(text) >= version:
                return
            # Hadoop's local files have checksums beside them, and it fails on one that is stale.
            store.delete(join(self._log.folder, f".{VERSION_HINT}.crc"))
            with contextlib.suppress(ConflictError):
                store.write(key, str(version).encode(), expect=hint.stat.version)
                return


def _why_not_writable(log: IcebergLog) -> str | None:
    metadata, owner = log.metadata, log.owner
    if not log.is_here(metadata.location):
        return (
            f"it was moved or copied from {public_url(metadata.location)}, "
            "which its paths still name; append there"
        )
    if owner and not log.is_here(owner.metadata_location.rsplit("/", 2)[0]):
        return f"its catalog has the table at {public_url(owner.metadata_location)}; append there"
    if not (owner or (log.hint and file_system_version(log.name) is not None)):
        return f"its catalog would not see one; {CURE}"
    if metadata.format_version > 2:
        return f"pyiceberg cannot write format version {metadata.format_version}"
    if named := [name for name in _CODE_TO_LOAD if name in metadata.properties]:
        return f"its property {named[0]} names code to run"
    return None


def _require_separable(rows: pa.Table, partitioned_by: set[str | None]) -> None:
    """pyiceberg finds a partition's rows with `==`, so it would drop or repeat these."""
    while any(pa.types.is_struct(field.type) for field in rows.schema):
        rows = rows.flatten()
    for name, values in zip(rows.column_names, rows.columns, strict=True):
        if name in partitioned_by and pa.types.is_floating(values.type):
            spelled = set(map(repr, pc.unique(values).to_pylist()))
            if "nan" in spelled:
                raise ValueError(f"pyiceberg cannot partition by NaN; write a null in {name!r}")
            if {"0.0", "-0.0"} <= spelled:
                raise ValueError(f"pyiceberg cannot part -0.0 from 0.0; write 0.0 in {name!r}")


def _pieces(rows: pa.ipc.RecordBatchFileReader, most_bytes: int) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches_in(rows):
        if held and size + batch.nbytes > most_bytes:
            yield pa.Table.from_batches(held)
            held, size = [], 0
        held.append(batch)
        size += batch.nbytes
    yield pa.Table.from_batches(held)
