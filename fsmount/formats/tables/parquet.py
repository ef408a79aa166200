"""Parquet: a row group for each piece. pyarrow writes each as a file, and we join their footers."""

import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fsmount.formats.layout import Content, Generated, Layout, Literal, NotOfferedError
from fsmount.formats.tables.base import Piece, Renderer
from fsmount.store.conventions import petastorm
from fsmount.store.drivers.parquet import exported, thrift
from fsmount.store.drivers.parquet.annotations import annotated
from fsmount.store.drivers.parquet.discovery import MAGIC
from fsmount.store.runtime.jobs import current_job
from fsmount.store.tables import declared
from fsmount.store.tables.table import BLOCK_BYTES, Table
from fsmount.store.tables.values import is_bytes, is_text

MOST_CHUNKS = 1_000_000
"""Row groups times columns. The footer describes each, and it is held here and by every reader."""
_LONGEST_BOUND_BYTES = 128
# The numbers are parquet.thrift's.
_SCHEMA, _ROWS, _ROW_GROUPS, _ORDINAL = 2, 3, 4, 7
_OFFSETS = frozenset({(5,), (1, 2), (1, 3, 9), (1, 3, 10), (1, 3, 11)})
"""The ways from a row group to its own position in the file, and to those of its pages."""
_ABOVE_OFFSETS = frozenset({(1,), (1, 3)})


@dataclass(frozen=True, slots=True)
class _RowGroup:
    """Its entry in the footer, without the offsets, which depend on the pieces before it."""

    packed: bytes
    gaps: np.ndarray
    """A row for each offset: its place in the entry, and its value were this group the first."""

    def entry(self, shift: int) -> bytes:
        rest, parts, done = zlib.decompress(self.packed), [], 0
        for place, offset in self.gaps.tolist():
            parts += [rest[done:place], thrift.varint(2 * (offset + shift))]
            done = place
        return b"".join([*parts, rest[done:]])

    def read(self, shift: int, start: int, stop: int) -> bytes:
        return self.entry(shift)[start:stop]


class ParquetFile(Renderer):
    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self.piece_bytes = 2 * BLOCK_BYTES  # readers are slow on small row groups
        self._categories = exported.all_categories(table)
        schema = exported.with_categories(
            exported.parquet_schema(table, table.names), self._categories
        )
        self._schema = schema.with_metadata(_other_notes(table) | (schema.metadata or {}))

    def render(self, rows: pa.Table, first_row: int) -> np.ndarray:
        return _split(self._as_file(rows))[0]

    def measure(self, rows: pa.Table, first_row: int) -> tuple[np.ndarray, _RowGroup]:
        pages, footer = _split(self._as_file(rows))
        return pages, _only_row_group(footer)

    def frame(self, pieces: Sequence[Piece]) -> tuple[Content, Content]:
        """The footer is pyarrow's own for no rows, with our count and our row groups."""
        with self._writer(sink := pa.BufferOutputStream(), True):
            pass
        _, empty = _split(annotated(memoryview(sink.getvalue()).cast("B"), self._schema))
        reader = thrift.Reader(empty)
        reader.struct(last=_SCHEMA)
        before = empty[: reader.position]
        reader.struct(last=_ROW_GROUPS - _SCHEMA)  # it numbers the fields from where it starts
        count = thrift.integer(_ROWS, sum(piece.rows for piece in pieces), thrift.I64)
        listed = _ROW_GROUPS, thrift.LIST, thrift.list_header(len(pieces))
        parts: list[Content] = [
            Literal(before + thrift.struct([count, listed], after=_SCHEMA)[:-1])
        ]
        shifts = itertools.accumulate((piece.size for piece in pieces), initial=0)
        for piece, shift in zip(pieces, shifts, strict=False):
            size = len(piece.note.entry(shift))
            parts.append(Generated(size, functools.partial(piece.note.read, shift)))
            current_job().note_progress()
        footer = Layout(*parts, Literal(empty[reader.position :]))
        return Literal(MAGIC), Layout(footer, Literal(footer.size.to_bytes(4, "little") + MAGIC))

    def _as_file(self, rows: pa.Table) -> memoryview:
        rows = exported.exported_rows(rows, self._schema, self._categories)
        # Pages end where chunks do, and the same rows may come in other chunks next time.
        columns = [pa.concat_arrays(column.chunks) for column in rows.columns]
        pairs = zip(rows.column_names, columns, strict=True)
        bounded = [name for name, values in pairs if _has_short_bounds(values)]
        with self._writer(sink := pa.BufferOutputStream(), bounded) as writer:
            writer.write_table(pa.Table.from_arrays(columns, schema=self._schema), len(rows))
        return memoryview(sink.getvalue()).cast("B")

    def _writer(self, sink: pa.NativeFile, statistics: bool | list[str]) -> pq.ParquetWriter:
        return pq.ParquetWriter(
            sink,
            self._schema,
            compression="snappy",
            write_statistics=statistics,
            write_page_index=False,
        )


def check(table: Table, may_read: bool) -> bool:
    most = max(MOST_CHUNKS // sum(_leaves(field.type) for field in table.schema), 1)
    if not (may_read or table.is_counted):  # a filter's blocks may be empty
        return table.stored.block_count <= most
    if table.block_count > most and len(starts := np.unique(table.starts())) - 1 > most:
        reason = f"its footer would be over the limit of {MOST_CHUNKS:,} column chunks"
        raise NotOfferedError(reason, f"rows_0-{starts[most]}")
    return True


def _leaves(kind: pa.DataType) -> int:
    return sum(_leaves(kind.field(number).type) for number in range(kind.num_fields)) or 1


def _other_notes(table: Table) -> dict[bytes, bytes]:
    """Notes that we do not know may describe the columns, as Avro's and Iceberg's schemas do."""
    notes = {}
    if table.schema.equals(table.stored.schema):
        notes = dict(exported.arrow_schema(table).metadata or {})
    notes = {k: v for k, v in notes.items() if not k.startswith(petastorm.PREFIX)}
    columns = {name: table.declared[name] for name in table.names if name in table.declared}
    return notes | ({declared.SCHEMA_KEY: declared.dump_schema(columns)} if columns else {})


def _has_short_bounds(values: pa.Array) -> bool:
    """The least and greatest value go into the footer, which must stay small."""
    values = values.dictionary if pa.types.is_dictionary(values.type) else values
    if is_text(values.type) or is_bytes(values.type):
        return (pc.max(pc.binary_length(values)).as_py() or 0) <= _LONGEST_BOUND_BYTES
    return not (pa.types.is_nested(values.type) or isinstance(values.type, pa.BaseExtensionType))


def _split(file: memoryview) -> tuple[np.ndarray, bytes]:
    """Its pages, as a copy since the sink holds up to twice as much, and its footer."""
    start = len(file) - 8 - int.from_bytes(file[-8:-4], "little")
    return np.array(file[len(MAGIC) : start], np.uint8), bytes(file[start:-8])


def _only_row_group(footer: bytes) -> _RowGroup:
    reader = thrift.Reader(footer)
    reader.struct(last=_ROWS)
    reader.position += 1  # the list's own tag
    reader.list_header()
    rest, gaps, done = bytearray(), [], reader.position
    for start, offset in _cuts(reader, ()):
        rest += footer[done:start]
        done = reader.position
        gaps += [(len(rest), offset)] if offset else []
    return _RowGroup(
        zlib.compress(rest + footer[done : reader.position]), np.array(gaps, np.uint32)
    )


def _cuts(reader: thrift.Reader, way: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Where each offset starts, and its value, with the reader at its end.

    The row group's ordinal, its last field, would be 0 in each. It is cut out with no value.
    """
    for number, kind in reader.fields():
        start, here = reader.position, (*way, number)
        if here in _ABOVE_OFFSETS:
            for _ in range(reader.list_header()[0] if kind == thrift.LIST else 1):
                yield from _cuts(reader, here)
            continue
        value = reader.field_value(kind)
        if here in _OFFSETS and value:  # 0 says that there is none
            yield start, value
        elif here == (_ORDINAL,):
            yield start - 1, 0
