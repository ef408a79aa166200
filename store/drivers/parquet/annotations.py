"""The marks for INTERVAL and VARIANT in a footer's schema, where pyarrow cannot reach them."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from fsmount.store.drivers.parquet import thrift
from fsmount.store.tables.logical.spans import Interval
from fsmount.store.tables.logical.variant import Variant

# The numbers are parquet.thrift's.
_CHILDREN, _CONVERTED_TYPE, _LOGICAL_TYPE = 5, 6, 10
_INTERVAL, _VARIANT = 21, 16
_VARIANT_1 = thrift.alone((_VARIANT, thrift.STRUCT, thrift.struct([(1, thrift.BYTE, b"\1")])))
_INTERVAL_MARK = thrift.alone(thrift.integer(_CONVERTED_TYPE, _INTERVAL))
_VARIANT_MARK = thrift.alone((_LOGICAL_TYPE, thrift.STRUCT, _VARIANT_1 + b"\0"))


def variant_leaves(footer: pq.FileMetaData) -> set[int]:
    """The first leaf of each VARIANT."""
    found, leaves = set(), 0
    for element, _ in _elements(thrift.footer_bytes(footer)):
        if _VARIANT in element.get(_LOGICAL_TYPE, ()):
            found.add(leaves)
        leaves += not element.get(_CHILDREN)
    return found


def annotated(file: memoryview, schema: pa.Schema) -> memoryview:
    """`file` is what pyarrow wrote for `schema`."""
    starting = [kind for field in schema for kind in _leaves(field.type)]
    if not any(isinstance(kind, Interval | Variant) for kind in starting):
        return file
    start = len(file) - 8 - int.from_bytes(file[-8:-4], "little")
    footer, leaves = bytearray(file[start:-8]), iter(starting)
    marks, previous_end = [], 0
    for element, end in _elements(bytes(footer)):
        kind = None if _CHILDREN in element else next(leaves)
        if isinstance(kind, Interval):
            marks.append((end, _INTERVAL_MARK))
        elif isinstance(kind, Variant):  # the mark belongs to the group
            marks.append((previous_end, _VARIANT_MARK))
        previous_end = end
    for place, mark in reversed(marks):
        footer[place:place] = mark
    length = len(footer).to_bytes(4, "little")
    return memoryview(b"".join((file[:start], footer, length, file[-4:])))


def _elements(footer: bytes) -> Iterator[tuple[thrift.Struct, int]]:
    """Each group and leaf of the schema, and where its fields end."""
    reader = thrift.Reader(footer)
    reader.struct(last=1)
    reader.position += 1  # the schema's own tag
    for _ in range(reader.list_header()[0]):
        yield reader.struct(), reader.position - 1


def _leaves(kind: pa.DataType) -> Iterator[pa.DataType]:
    """For each leaf, the type that begins with it."""
    storage = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    if isinstance(kind, Variant):
        yield from (kind, pa.binary())
    elif storage.num_fields:
        for number in range(storage.num_fields):
            yield from _leaves(storage.field(number).type)
    else:
        yield kind
