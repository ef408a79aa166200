"""Adding rows to a folder of parts. New parts have names of their own, so writers never meet."""

from collections.abc import Iterable

import pyarrow as pa

from fsmount.store.conventions.pandas import UNNAMED_INDEX
from fsmount.store.conventions.petastorm import ROW_GROUPS_KEY
from fsmount.store.drivers.lakes.table import LakeTable
from fsmount.store.drivers.parquet.exported import first_categories, schema_like_parts
from fsmount.store.drivers.parquet.table import StoredTable
from fsmount.store.location import join
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.jobs import current_job
from fsmount.store.writing.tables.fitting import MisfitError
from fsmount.store.writing.tables.lakes.commits import stage_commit
from fsmount.store.writing.tables.parts import MOST_PARTITIONS, PartWriter
from fsmount.store.writing.tables.placing import Placer
from fsmount.store.writing.tables.untyped import leading_key, untyped_names
from fsmount.store.writing.transactions.amendments import Amendment
from fsmount.store.writing.transactions.transaction import Transaction


def stage_rows(
    table: StoredTable | LakeTable, batches: Iterable[pa.Table], name: str, transaction: Transaction
) -> None:
    """A part called `name` in each partition that gains rows. `batches` are from `read_rows`."""
    if isinstance(table, LakeTable):
        stage_commit(table, batches, transaction)
        return
    in_parts = {column for part in table.parts for column in part.leaves}
    in_folders_only = [column for column in table.partition_names if column not in in_parts]
    schema = schema_like_parts(table, [n for n in table.names if n not in in_folders_only])
    categories = first_categories(table)
    uses_int96 = bool(table.parts[0].int96_names)  # Spark cannot read nanoseconds in any other form
    placer, parts = Placer(table), dict[str, PartWriter]()
    _require_stored_index(table)
    untyped, newly_typed = untyped_names(table), []
    for batch in batches:
        for field in map(batch.field, untyped):
            if field.type != schema.field(field.name).type:
                schema = schema.set(schema.get_field_index(field.name), field)
                newly_typed.append(field.name)
        for folder, rows in placer.by_folder(batch):
            if folder not in parts:
                if len(parts) == MOST_PARTITIONS:
                    raise MisfitError(f"it is over the limit of {MOST_PARTITIONS} partitions")
                parts[folder] = PartWriter(
                    schema, categories=categories, use_deprecated_int96_timestamps=uses_int96
                )
            parts[folder].add(rows.select(schema.names))
        if sum(part.nbytes for part in parts.values()) > (limit := table.engine.working_memory):
            raise MisfitError(
                f"as Parquet it is over the limit of {limit // MIB} MiB, a quarter of `memory`; "
                "append it in pieces"
            )
        current_job().note_progress()
    if "=" not in table.path:  # or it is a partition of a larger table
        transaction.only_within = table.location
    name = placer.name_for(list(parts), name)
    store, written, row_groups = table.catalog.store, {}, []
    for folder, part in parts.items():
        key = join(folder, name)
        written[key] = part.finish()
        row_groups.append((key, part.row_groups))
    if newly_typed:
        empty = PartWriter(schema, use_deprecated_int96_timestamps=uses_int96)
        written[leading_key(table, name, newly_typed[0])] = empty.finish()
    if written and table.common and ROW_GROUPS_KEY in (table.common.footer().metadata or {}):
        # First: Petastorm fails on a part that its index lacks, but ignores an entry with no part.
        transaction.amend(store, Amendment(table.common.object_key, "row groups", row_groups))
    for key, data in written.items():
        transaction.put_document(store, join(table.path, key), data)


def _require_stored_index(table: StoredTable) -> None:
    """pandas takes a range from one footer, and only if it is as long as the whole table."""
    for name, labels in table.parts[0].labels.items():
        if name != UNNAMED_INDEX or labels != range(len(labels)):
            raise MisfitError(
                f"pandas noted the index {name!r} as a range, and would lose it if the table grew; "
                "store it first, with `fsmount copy` or with to_parquet(index=True)"
            )
