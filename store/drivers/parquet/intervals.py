"""Marking columns as INTERVAL in a file's footer, since pyarrow writes only their bytes."""

from collections.abc import Iterator

import pyarrow as pa

from fsmount.store.drivers.parquet import thrift
from fsmount.store.tables.logical.spans import Interval

# The numbers are parquet.thrift's.
_NAME, _CHILDREN, _CONVERTED_TYPE = 4, 5, 6
_INTERVAL = 21


def mark_intervals(file: memoryview, schema: pa.Schema) -> memoryview:
    """`file` is what pyarrow wrote for `schema`."""
    wanted = [is_interval for field in schema for is_interval in _leaves(field.type)]
    if not any(wanted):
        return file
    start = len(file) - 8 - int.from_bytes(file[-8:-4], "little")
    footer, leaves, places = bytearray(file[start:-8]), iter(wanted), []
    reader = thrift.Reader(bytes(footer))
    reader.struct(last=1)
    reader.position += 1  # the tag of the schema, which is a list of elements
    for _ in range(reader.list_header()[0]):
        element = reader.position
        reader.struct(last=_NAME)
        after_name, reader.position = reader.position, element
        if _CHILDREN not in reader.struct() and next(leaves):
            places.append(after_name)
    marker = thrift.struct([thrift.integer(_CONVERTED_TYPE, _INTERVAL)], after=_NAME)[:-1]
    for place in reversed(places):
        if footer[place]:  # a field's tag has its distance from the one before
            footer[place] -= _CONVERTED_TYPE - _NAME << 4
        footer[place:place] = marker
    return memoryview(
        b"".join((file[:start], footer, len(footer).to_bytes(4, "little"), file[-4:]))
    )


def _leaves(kind: pa.DataType) -> Iterator[bool]:
    storage = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    if not storage.num_fields:
        yield isinstance(kind, Interval)
    for number in range(storage.num_fields):
        yield from _leaves(storage.field(number).type)
