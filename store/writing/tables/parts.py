"""Writing a Parquet part."""

import contextlib
import time
import uuid
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fsmount.store.drivers.parquet.annotations import annotated
from fsmount.store.tables.categories import Categories
from fsmount.store.tables.declared import SCHEMA_KEY, read_schema
from fsmount.store.tables.nested import retyped
from fsmount.store.tables.table import BLOCK_BYTES, MOST_BLOCK_ROWS, whole
from fsmount.store.writing.tables.fitting import MisfitError

MOST_PARTITIONS = 1000
"""That one append may write to."""
GROUP_BYTES = BLOCK_BYTES * 7 // 8
"""A row group under one block shuffles well and is cheap to seek in."""


def new_part_stem() -> str:
    """Sorts by time, after the parts that Spark and pyarrow number from 0."""
    now = time.time_ns()
    moment = time.strftime("%Y%m%dT%H%M%S", time.gmtime(now // 10**9))
    return f"part-at-{moment}{now % 10**9:09}-{uuid.uuid4().hex[:16]}"


class PartWriter:
    """Rows come in pieces of any size, but readers want row groups of an even one."""

    def __init__(
        self,
        schema: pa.Schema,
        group_rows: int = MOST_BLOCK_ROWS,
        group_bytes: int = GROUP_BYTES,
        categories: Mapping[str, Categories] | None = None,
        **settings: Any,
    ) -> None:
        """A row group ends at whichever limit it meets first. `settings` are pyarrow's."""
        with contextlib.suppress(KeyError, ValueError):
            declared = read_schema((schema.metadata or {})[SCHEMA_KEY])
            # Images and ndarrays neither repeat nor have an order.
            plain = [n for n in schema.names if n not in declared or not declared[n].codec]
            settings |= {"use_dictionary": plain, "write_statistics": plain}
        self.row_groups = 0
        self._schema, self._group_rows, self._group_bytes = schema, group_rows, group_bytes
        self._categories = categories or {}
        self._sink = pa.BufferOutputStream()
        self._writer = pq.ParquetWriter(self._sink, schema, write_page_checksum=True, **settings)
        self._held: list[pa.Table] = []
        self._held_rows = self._held_bytes = 0

    @property
    def nbytes(self) -> int:
        return self._sink.tell() + self._held_bytes

    def add(self, rows: pa.Table) -> None:
        most = max(1, len(rows) * self._group_bytes // max(rows.nbytes, 1))
        while len(rows):
            taken = rows.slice(0, min(most, self._group_rows - self._held_rows))
            if self._held and (not taken or self._held_bytes + taken.nbytes > self._group_bytes):
                self._write_group()
                continue
            self._held.append(taken)
            self._held_rows += len(taken)
            self._held_bytes += taken.nbytes
            rows = rows.slice(len(taken))

    def finish(self) -> memoryview:
        if self._held:
            self._write_group()
        self._writer.close()
        return annotated(memoryview(self._sink.getvalue()).cast("B"), self._schema)

    def _write_group(self) -> None:
        rows = pa.concat_tables(self._held)
        columns = [_encode(rows[f.name], f, self._categories.get(f.name)) for f in self._schema]
        self._writer.write_table(pa.table(columns, schema=self._schema), len(rows))
        self.row_groups += 1
        self._held, self._held_rows, self._held_bytes = [], 0, 0


def _encode(
    values: pa.ChunkedArray, field: pa.Field, known: Categories | None
) -> pa.ChunkedArray | pa.Array:
    if not pa.types.is_dictionary(field.type):
        return pa.chunked_array([retyped(chunk, field.type) for chunk in values.chunks], field.type)
    plain = whole(values)
    coded = known.including(plain).encode(plain) if known else plain.dictionary_encode()
    try:
        return coded.cast(field.type)
    except pa.ArrowInvalid:
        raise MisfitError(
            f"column {field.name!r} has more categories than {field.type.index_type} can number"
        ) from None
