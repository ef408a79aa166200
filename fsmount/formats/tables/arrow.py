"""Arrow's IPC file format: the schema, a record batch for each piece, and an index of those."""

import struct
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fsmount.formats.tables.base import Piece, Renderer
from fsmount.store.drivers.parquet import exported
from fsmount.store.tables.table import Table, no_rows

_MAGIC = b"ARROW1\0\0"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BLOCK = struct.Struct("<qi4xq")
"""In the footer: a batch's offset, the length of its metadata and the length of its body."""
_RECORD_BATCHES_SLOT = 3


class ArrowFile(Renderer):
    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._categories = exported.all_categories(table)
        self._schema = exported.with_categories(exported.arrow_schema(table), self._categories)

    def header(self) -> bytes:
        """The schema, and a dictionary for each categorical column."""
        file = pa.BufferReader(empty := self._without_rows())
        file.seek(len(_MAGIC))
        for _ in range(1 + len(self._categories)):
            pa.ipc.read_message(file)
        return empty[: file.tell()]

    def render(self, rows: pa.Table, first_row: int) -> np.ndarray:
        return np.frombuffer(self._batch(rows).serialize(), np.uint8)

    def measure(self, rows: pa.Table, first_row: int) -> tuple[np.ndarray, int]:
        """Notes the length of the batch's metadata."""
        data = self.render(rows, first_row)
        return data, 8 + _int32(data[:8].tobytes(), 4)

    def footer(self, pieces: Sequence[Piece]) -> bytes:
        """pyarrow's own footer for no rows, pointed at a list of ours that is added to it."""
        empty = self._without_rows()
        footer = bytearray(empty[-10 - _int32(empty, len(empty) - 10) : -10])
        footer += bytes(-(len(footer) + 4) % 8)
        root = _int32(footer, 0)
        slots = root - _int32(footer, root) + 4
        pointer = root + struct.unpack_from("<H", footer, slots + 2 * _RECORD_BATCHES_SLOT)[0]
        struct.pack_into("<i", footer, pointer, len(footer) - pointer)
        footer += struct.pack("<i", len(pieces))
        offset = len(self.header())
        for piece in pieces:
            metadata_size = piece.note
            footer += _BLOCK.pack(offset, metadata_size, piece.size - metadata_size)
            offset += piece.size
        return _END_OF_STREAM + footer + struct.pack("<i", len(footer)) + _MAGIC[:6]

    def _batch(self, rows: pa.Table) -> pa.RecordBatch:
        rows = exported.exported_rows(rows, self._schema, self._categories)
        # Fresh buffers: a slice is written with whatever lies just past its end.
        columns = [pa.concat_arrays(column.chunks) for column in rows.columns]
        return pa.record_batch(columns, schema=self._schema)

    def _without_rows(self) -> bytes:
        with pa.ipc.new_file(sink := pa.BufferOutputStream(), self._schema) as file:
            if self._categories:  # they are written with the first batch
                file.write_batch(self._batch(no_rows(self.table.schema)))
        return sink.getvalue().to_pybytes()


def _int32(data: bytes | bytearray, offset: int) -> int:
    return struct.unpack_from("<i", data, offset)[0]
