"""What the libraries are given at once."""

from collections.abc import Iterator

import pyarrow as pa

from fsmount.store.tables.values import bare_type
from fsmount.store.writing.tables.fitting import MisfitError
from fsmount.store.writing.tables.parts import MOST_PARTITIONS


def batches_in(rows: pa.ipc.RecordBatchFileReader) -> Iterator[pa.RecordBatch]:
    return map(rows.get_batch, range(rows.num_record_batches))


def without_uuids(rows: pa.Table) -> pa.Table:
    """Arrow cannot group by them, but can by their bytes."""
    fields = (f.with_type(bare_type(f.type)) if f.type == pa.uuid() else f for f in rows.schema)
    return rows.cast(pa.schema(fields))


def require_few_partitions(rows: pa.ipc.RecordBatchFileReader, names: list[str]) -> None:
    """A library holds a file open for each."""
    seen = without_uuids(pa.Table.from_batches([], rows.schema).select(names))
    for batch in batches_in(rows) if names else ():
        both = pa.concat_tables([seen, without_uuids(pa.table(batch.select(names)))])
        if len(seen := both.group_by(names, use_threads=False).aggregate([])) > MOST_PARTITIONS:
            raise MisfitError(f"it is over the limit of {MOST_PARTITIONS} partitions")
