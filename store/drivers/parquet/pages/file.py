"""A row group as a Parquet file of its own, which is made as pyarrow reads it."""

import base64
import os
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from fsmount.store.drivers.parquet import thrift
from fsmount.store.drivers.parquet.pages.chunk import Chunk
from fsmount.store.drivers.parquet.pages.stream import Stream
from fsmount.store.drivers.parquet.part import Part, parse_footer, parsed_size
from fsmount.store.kv.values import Bytes

# Nobody knows how long a chunk will be once its pages are cut, so each has this much room.
_STRIDE = 1 << 42
_TYPES = "BOOLEAN INT32 INT64 INT96 FLOAT DOUBLE BYTE_ARRAY FIXED_LEN_BYTE_ARRAY"
_CODECS = {"UNCOMPRESSED": 0, "SNAPPY": 1, "GZIP": 2, "LZO": 3, "BROTLI": 4, "ZSTD": 6}
# pyarrow names the two kinds of LZ4 ambiguously, and its reader of this one takes the other too.
_HADOOP_LZ4 = 5
_ARROW_SCHEMA = b"ARROW:schema"
_BUFFER_BYTES = 4096


class _File:
    closed = False

    def __init__(self, chunks: dict[int, Stream], size: int) -> None:
        self._chunks, self._size, self._position = chunks, size, 0
        self.failure: BaseException | None = None

    def read(self, size: int) -> Bytes:
        slot, offset = divmod(self._position, _STRIDE)
        chunk = self._chunks[slot - 1]
        try:
            chunk.skip(offset - chunk.position)
            assert offset == chunk.position, "pyarrow reads a chunk from front to back"
            data = chunk.read(size)
        except BaseException as failure:
            self.failure = failure
            raise
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (self._size if whence == os.SEEK_END else 0)

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        pass


def read_batches(
    part: Part,
    group: int,
    leaves: Sequence[int],
    *,
    rows: int,
    int96_unit: str,
    largest_page: int,
    window: int,
) -> Iterator[pa.RecordBatch]:
    """`window` is how much of each column may be fetched at once."""
    key = part.key, "footer", group
    footer = part.engine.cache.get(key, lambda: _footer(part, group), size=parsed_size)
    chunks = {n: Stream(Chunk(part, group, n, largest_page, window).pages()) for n in leaves}
    file = _File(chunks, (footer.num_columns + 1) * _STRIDE)
    reader = part.open_reader(pa.PythonFile(file, mode="r"), int96_unit, _BUFFER_BYTES, footer)
    try:
        yield from reader.iter_batches(rows, [0], list(leaves), use_threads=False)
    except (pa.ArrowException, OSError) as error:  # which may be all that pyarrow kept of ours
        failure, file.failure = file.failure, None
        raise failure or error from None


def _footer(part: Part, group: int) -> pq.FileMetaData:
    """The fields are numbered as in parquet.thrift."""
    footer = part.footer()
    row_group = footer.row_group(group)
    chunks = [_chunk(row_group.column(leaf), leaf) for leaf in range(footer.num_columns)]
    rows = thrift.integer(3, row_group.num_rows, thrift.I64)
    only_group = thrift.struct([thrift.structs(1, chunks), thrift.integer(2, 0, thrift.I64), rows])
    fields = [rows, thrift.structs(4, [only_group])]
    if _ARROW_SCHEMA in (footer.metadata or {}):
        # The plain schema, since pyarrow would gather all values of a dictionary type in memory.
        schema = base64.b64encode(part.meaning.plain_schema.remove_metadata().serialize())
        pair = thrift.struct([thrift.binary(1, _ARROW_SCHEMA), thrift.binary(2, schema)])
        fields.append(thrift.structs(5, [pair]))
    fields.append(thrift.binary(6, (footer.created_by or "").encode()))
    opening = part.engine.cache.get((part.key, "schema"), lambda: _version_and_schema(footer))
    return parse_footer(opening + thrift.struct(fields, after=2))


def _version_and_schema(footer: pq.FileMetaData) -> bytes:
    reader = thrift.Reader(data := thrift.footer_bytes(footer))
    reader.struct(last=2)
    return data[: reader.position]


def _chunk(chunk: pq.ColumnChunkMetaData, leaf: int) -> bytes:
    start = (leaf + 1) * _STRIDE
    counts = {5: chunk.num_values, 6: _STRIDE, 7: _STRIDE, 9: start}
    metadata = [
        thrift.integer(1, _TYPES.split().index(chunk.physical_type)),
        (2, thrift.LIST, bytes([thrift.I32])),  # no encodings and no path: pyarrow needs neither
        (3, thrift.LIST, bytes([thrift.BINARY])),
        thrift.integer(4, _CODECS.get(chunk.compression, _HADOOP_LZ4)),
        *(thrift.integer(number, count, thrift.I64) for number, count in counts.items()),
    ]
    offset = thrift.integer(2, start, thrift.I64)
    return thrift.struct([offset, (3, thrift.STRUCT, thrift.struct(metadata))])
