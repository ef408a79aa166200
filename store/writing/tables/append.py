"""Adding rows to a folder of parts. New parts have names of their own, so writers never meet."""

import posixpath
from collections.abc import Iterable, Iterator
from urllib.parse import quote

import pyarrow as pa

from fsmount.store.conventions.petastorm import ROW_GROUPS_KEY
from fsmount.store.drivers.lakes.table import LakeTable
from fsmount.store.drivers.parquet.exported import first_categories, schema_like_parts
from fsmount.store.drivers.parquet.schema import NULL_PARTITION, partition_of
from fsmount.store.drivers.parquet.table import StoredTable
from fsmount.store.location import join
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.jobs import current_job
from fsmount.store.tables.table import whole
from fsmount.store.tables.text import as_text
from fsmount.store.writing.lakes.commits import stage_commit
from fsmount.store.writing.tables.fitting import MisfitError
from fsmount.store.writing.tables.parts import MOST_PARTITIONS, PartWriter
from fsmount.store.writing.transactions.amendments import Amendment
from fsmount.store.writing.transactions.transaction import Transaction

_Partition = tuple[str | None, ...]


def stage_rows(
    table: StoredTable | LakeTable, batches: Iterable[pa.Table], name: str, transaction: Transaction
) -> None:
    """A part called `name` in each partition that gains rows. `batches` have the table's schema."""
    if isinstance(table, LakeTable):
        stage_commit(table, batches, transaction)
        return
    in_parts = {column for part in table.parts for column in part.leaves}
    in_folders_only = [column for column in table.partition_names if column not in in_parts]
    schema = schema_like_parts(table, [n for n in table.names if n not in in_folders_only])
    categories = first_categories(table)
    uses_int96 = bool(table.parts[0].int96_names)  # Spark cannot read nanoseconds in any other form
    parts: dict[_Partition, PartWriter] = {}
    for batch in batches:
        for partition, rows in _by_partition(batch, table.partition_names):
            if partition not in parts:
                if len(parts) == MOST_PARTITIONS:
                    raise MisfitError(f"it is over the limit of {MOST_PARTITIONS} partitions")
                parts[partition] = PartWriter(
                    schema, categories=categories, use_deprecated_int96_timestamps=uses_int96
                )
            parts[partition].add(rows.select(schema.names))
        if sum(part.nbytes for part in parts.values()) > (limit := table.engine.working_memory):
            raise MisfitError(
                f"as Parquet it is over the limit of {limit // MIB} MiB, a quarter of `memory`; "
                "append it in pieces"
            )
        current_job().note_progress()
    if "=" not in table.path:  # or it is a partition of a larger table
        transaction.only_within = table.location
    existing = _folders_of(table)
    store, written, row_groups = table.catalog.store, {}, []
    for partition, part in parts.items():
        key = join(existing.get(partition) or _folder_for(table.partition_names, partition), name)
        written[key] = part.finish()
        row_groups.append((key, part.row_groups))
    if written and table.common and ROW_GROUPS_KEY in (table.common.footer().metadata or {}):
        # First: Petastorm fails on a part that its index lacks, but ignores an entry with no part.
        transaction.amend(store, Amendment(table.common.object_key, "row groups", row_groups))
    for key, data in written.items():
        transaction.put_document(store, join(table.path, key), data)


def _by_partition(rows: pa.Table, names: list[str]) -> Iterator[tuple[_Partition, pa.Table]]:
    if not names:
        yield (), rows
        return
    members: dict[_Partition, list[int]] = {}
    texts = (as_text(whole(rows[name])).to_pylist() for name in names)
    for row, partition in enumerate(zip(*texts, strict=True)):
        members.setdefault(partition, []).append(row)
    for partition, numbers in members.items():
        yield partition, rows.take(numbers)


def _folders_of(table: StoredTable) -> dict[_Partition, str]:
    """Writers differ in what they escape, so a folder that exists keeps its spelling."""
    folders = {}
    for key in (table.relative(part.object_key) for part in table.parts):
        if list(values := partition_of(key)) == table.partition_names:
            folders[tuple(values.values())] = posixpath.dirname(key)
    return folders


def _folder_for(names: list[str], partition: _Partition) -> str:
    steps = []
    for name, text in zip(names, partition, strict=True):
        step = f"{quote(name, safe='')}={NULL_PARTITION if text is None else quote(text, safe='')}"
        if len(step) > 255 or text == NULL_PARTITION:
            raise MisfitError(f"column {name!r} has a value that cannot name a folder")
        steps.append(step)
    return "/".join(steps)
