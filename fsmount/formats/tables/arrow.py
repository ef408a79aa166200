"""Arrow's IPC file format: the schema, a record batch for each piece, and an index of those."""

import struct
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fsmount.formats.tables.base import Piece, Renderer

_MAGIC = b"ARROW1\0\0"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BLOCK = struct.Struct("<qi4xq")
"""In the footer: a batch's offset, the length of its metadata and the length of its body."""
_RECORD_BATCHES_SLOT = 3


class ArrowFile(Renderer):
    def header(self) -> bytes:
        return _MAGIC + self.table.schema.serialize().to_pybytes()

    def render(self, rows: pa.Table, first_row: int) -> np.ndarray:
        # Fresh buffers: a slice is written with whatever lies just past its end.
        columns = [pa.concat_arrays(column.chunks) for column in rows.columns]
        return np.frombuffer(pa.record_batch(columns, schema=rows.schema).serialize(), np.uint8)

    def footer(self, pieces: Sequence[Piece]) -> bytes:
        """pyarrow's own footer for no batches, pointed at a list of ours that is added to it."""
        sink = pa.BufferOutputStream()
        pa.ipc.new_file(sink, self.table.schema).close()
        empty = sink.getvalue().to_pybytes()
        footer = bytearray(empty[-10 - _int32(empty, len(empty) - 10) : -10])
        footer += bytes(-(len(footer) + 4) % 8)
        root = _int32(footer, 0)
        slots = root - _int32(footer, root) + 4
        pointer = root + struct.unpack_from("<H", footer, slots + 2 * _RECORD_BATCHES_SLOT)[0]
        struct.pack_into("<i", footer, pointer, len(footer) - pointer)
        footer += struct.pack("<i", len(pieces))
        offset = len(self.header())
        for piece in pieces:
            metadata_size = 8 + _int32(piece.opening, 4)
            footer += _BLOCK.pack(offset, metadata_size, piece.size - metadata_size)
            offset += piece.size
        return _END_OF_STREAM + footer + struct.pack("<i", len(footer)) + _MAGIC[:6]


def _int32(data: bytes | bytearray, offset: int) -> int:
    return struct.unpack_from("<i", data, offset)[0]
