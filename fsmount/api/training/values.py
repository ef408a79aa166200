"""Arrow's columns as the NumPy and Python values that rows and batches hold."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.tables import cells, images
from fsmount.store.tables.images import Decoding
from fsmount.store.tables.logical.base import LogicalType
from fsmount.store.tables.table import Table, whole
from fsmount.store.tables.values import is_list, is_text, without_times_of_day

Row = dict[str, Any]
Batch = dict[str, np.ndarray]
Values = np.ndarray | list[Any]

_DECODED_SUFFIXES = (*cells.IMAGE_SUFFIXES, *cells.ARRAY_SUFFIXES)
_OFTEN_MORE_THAN_A_PICTURE = ("tif", "gif")


class BadCellError(Exception):
    pass


def decodings_of(table: Table) -> dict[str, Decoding]:
    """For the columns of images or ndarrays. The stored table decides, so that all views agree."""

    def is_encoded(name: str, decoding: Decoding) -> bool:
        if (declared := table.declared.get(name)) and declared.dtype == "bytes":
            return False
        if decoding.mode is not None:
            return cells.sniff(cells.first_cell(table.stored, name)) in _DECODED_SUFFIXES
        suffix = (declared and declared.suffix) or cells.suffix_of(table.stored, name)
        if suffix in _OFTEN_MORE_THAN_A_PICTURE:
            try:
                cells.form_of(cells.first_cell(table.stored, name), decoding)
            except ValueError:
                return False
        return suffix in _DECODED_SUFFIXES

    decodings = {name: cells.decoding_of(table, name) for name in table.names}
    return {name: decoding for name, decoding in decodings.items() if is_encoded(name, decoding)}


def is_numeric(kind: pa.DataType) -> bool:
    """Whether its values, or those in its lists, are of a kind that needs no objects."""
    if is_list(kind) or isinstance(kind, pa.FixedShapeTensorType):
        return is_numeric(kind.value_type)
    return types.is_primitive(kind) and not (types.is_null(kind) or types.is_interval(kind))


def numeric(values: np.ndarray) -> np.ndarray | None:
    """What a tensor can hold of a batch's column: times become their ticks."""
    if values.dtype.kind in "mM":
        return values.view(np.int64)
    return values if values.dtype.kind in "biufc" else None


def values_of(values: pa.Array, decoding: Decoding | None, depth: int) -> Values:
    """`depth` is as in `Stacking`, but the outermost axis is left to the caller."""
    values = values.type.plain(values.storage) if isinstance(values.type, LogicalType) else values
    kind = values.type
    if isinstance(kind, pa.FixedShapeTensorType):
        flat = values_of(values.storage, None, depth)
        return [r if r is None else r.reshape(kind.shape).transpose(kind.permutation) for r in flat]
    if is_list(kind):
        elements = values_of(values.flatten(), decoding, depth - 1)
        return _lists(values, objects(elements) if depth > 1 else elements)
    if decoding and cells.holds_files(kind):
        values = values if types.is_binary(kind) else cells.as_files(values)
        files = values.to_numpy(False).tolist()
        if files and all(files) and (decoded := images.decode_plain(files, decoding)):
            return decoded
        return _decode(files, decoding)
    values = without_times_of_day(values)
    if types.is_integer(kind) or types.is_boolean(kind):
        if values.null_count:
            present = iter(values.drop_null().to_numpy(False))
            return [next(present) if valid else None for valid in values.is_valid().to_pylist()]
    elif not is_numeric(kind):
        try:
            return objects(values.to_pylist())
        except OverflowError:
            raise BadCellError("it has a time that Python cannot hold; use to_arrow") from None
    return values.to_numpy(False, writable=True)


def _lists(values: pa.Array, elements: Values) -> Values:
    lengths = pc.list_value_length(values).to_pylist()
    is_regular = len(set(lengths)) <= 1 and not values.null_count
    if is_regular and isinstance(elements, np.ndarray):
        return elements.reshape(len(values), max(lengths, default=0), *elements.shape[1:])
    # An empty list has no values of its own to take a dtype from.
    empty = stack(elements[:1])[:0]
    stops = itertools.accumulate(length or 0 for length in lengths)
    return [
        stack(elements[stop - length : stop]) if length else None if length is None else empty
        for length, stop in zip(lengths, stops, strict=True)
    ]


def _decode(files: list[bytes | None], decoding: Decoding) -> list[np.ndarray | None]:
    decoded: list[np.ndarray | None] = []
    # Parsing a .npy header costs more than copying most arrays, and neighbours share theirs.
    header, size, model = b"", -1, np.empty(0)
    for file in files:
        if file is None:
            decoded.append(None)
            continue
        if len(file) == size and file.startswith(header):
            array = np.ndarray(model.shape, model.dtype, file, len(header), model.strides)
        else:
            try:
                array = cells.decode(file, decoding)
            except ValueError as error:
                raise BadCellError(str(error)) from None
            if file.startswith(b"\x93NUMPY\x01"):
                header = file[: 10 + int.from_bytes(file[8:10], "little")]
                size, model = len(file), array
        decoded.append(np.require(array, array.dtype.newbyteorder("="), ("C", "W")))
    return decoded


def blame(rows: pa.Table, name: str, decoding: Decoding | None) -> str:
    """A row's number means little after a shuffle, so its own values name it."""
    naming = [f.name for f in rows.schema if types.is_integer(f.type) or is_text(f.type)][:3]
    for row in (rows.slice(number, 1) for number in range(len(rows))):
        try:
            values_of(whole(row[name]), decoding, 0)
        except BadCellError as error:
            values = ", ".join(f"{other} {row[other][0].as_py()!r:.60}" for other in naming)
            return f"in {f'the row with {values}' if values else 'one row'}: {error}"
    raise AssertionError("a cell failed only once")


def stack(values: Values) -> np.ndarray:
    """One array of numbers where that changes no value, else an array of objects."""
    if isinstance(values, np.ndarray):
        return values
    if any(value is None or isinstance(value, str | bytes | dict) for value in values):
        return objects(values)
    try:
        stacked = np.array(values)
    except ValueError:  # their shapes differ
        return objects(values)
    # NumPy joins signed and unsigned 64-bit integers as floats.
    is_rounded = stacked.dtype.kind == "f" and all(np.asarray(v).dtype.kind != "f" for v in values)
    return objects(values) if is_rounded or stacked.dtype.kind in "OSU" else stacked


def objects(values: Values) -> np.ndarray:
    return np.fromiter(values, object, len(values))
