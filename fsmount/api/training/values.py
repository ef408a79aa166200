"""Arrow's columns as the NumPy and Python values that rows and batches hold."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.api.errors import DataError, UsageError
from fsmount.store.tables import cells, images
from fsmount.store.tables.table import Table, whole
from fsmount.store.tables.values import is_list, is_text, without_times_of_day

Row = dict[str, Any]
Batch = dict[str, np.ndarray]
Values = np.ndarray | list[Any]

_DECODED_SUFFIXES = (*cells.IMAGE_SUFFIXES, *cells.ARRAY_SUFFIXES)


class _BadCellError(Exception):
    pass


def encoded_columns(table: Table) -> frozenset[str]:
    """Those that hold images or ndarrays. The stored table decides, so that all views agree."""

    def suffix(name: str) -> str:
        declared = table.declared.get(name)
        if declared and declared.dtype == "bytes":
            return "bin"
        return (declared and declared.suffix) or cells.suffix_of(table.stored, name)

    return frozenset(name for name in table.names if suffix(name) in _DECODED_SUFFIXES)


def decode_columns(rows: pa.Table, encoded: Collection[str], source: str) -> dict[str, Values]:
    columns = {}
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        try:
            columns[name] = _values_of(whole(column), name in encoded)
        except _BadCellError:
            raise DataError(f"{source}: column {name!r}, {_blame(rows, name)}") from None
    return columns


def as_rows(columns: Mapping[str, Values]) -> list[Row]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def as_batch(columns: Mapping[str, Values]) -> Batch:
    return {name: _stack(values) for name, values in columns.items()}


def as_columns(rows: Sequence[Any]) -> dict[str, Values]:
    """Of the rows that a transform returned."""
    for row in rows:
        if not isinstance(row, Mapping):
            raise UsageError(f"for batches, a transform returns a dict, not {type(row).__name__}")
        if row.keys() != rows[0].keys():
            raise UsageError(f"the transform returned the keys {[*rows[0]]}, then {[*row]}")
    return {name: [row[name] for row in rows] for name in rows[0]}


def numeric(values: np.ndarray) -> np.ndarray | None:
    """What a tensor can hold of a batch's column: times become their ticks."""
    if values.dtype.kind in "mM":
        return values.view(np.int64)
    return values if values.dtype.kind in "biufc" else None


def _values_of(values: pa.Array, is_encoded: bool) -> Values:
    kind = values.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors(values)
    if is_list(kind):
        return _lists(values, _values_of(values.flatten(), is_encoded))
    if is_encoded and cells.holds_files(kind):
        values = values if types.is_binary(kind) else cells.as_files(values)
        files = values.to_numpy(False).tolist()
        if files and all(files) and (decoded := images.decode_plain(files)):
            return decoded
        return _decode(files)
    values = without_times_of_day(values)
    if types.is_integer(kind) or types.is_boolean(kind):
        if values.null_count:
            present = iter(values.drop_null().to_numpy(False))
            return [next(present) if valid else None for valid in values.is_valid().to_pylist()]
    elif not (types.is_floating(kind) or types.is_temporal(kind)):
        return _objects(values.to_pylist())
    return values.to_numpy(False, writable=True)


def _lists(values: pa.Array, elements: Values) -> Values:
    lengths = pc.list_value_length(values).to_pylist()
    is_regular = len(set(lengths)) == 1 and not values.null_count
    if is_regular and isinstance(elements, np.ndarray):
        return elements.reshape(len(values), lengths[0], *elements.shape[1:])
    stops = itertools.accumulate(length or 0 for length in lengths)
    return [
        None if length is None else _stack(elements[stop - length : stop])
        for length, stop in zip(lengths, stops, strict=True)
    ]


def _tensors(values: pa.FixedShapeTensorArray) -> Values:
    shape, order = values.type.shape, values.type.permutation
    flat = _values_of(values.storage, False)
    return [None if row is None else row.reshape(shape).transpose(order) for row in flat]


def _decode(files: list[bytes | None]) -> list[np.ndarray | None]:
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
                array = cells.decode(file)
            except ValueError as error:
                raise _BadCellError(str(error)) from None
            if file.startswith(b"\x93NUMPY\x01"):
                header = file[: 10 + int.from_bytes(file[8:10], "little")]
                size, model = len(file), array
        decoded.append(np.require(array, array.dtype.newbyteorder("="), ("C", "W")))
    return decoded


def _blame(rows: pa.Table, name: str) -> str:
    """A row's number means little after a shuffle, so its own values name it."""
    naming = [f.name for f in rows.schema if types.is_integer(f.type) or is_text(f.type)][:3]
    for row in (rows.slice(number, 1) for number in range(len(rows))):
        try:
            _values_of(whole(row[name]), True)
        except _BadCellError as error:
            values = ", ".join(f"{other} {row[other][0].as_py()!r:.60}" for other in naming)
            return f"in {f'the row with {values}' if values else 'one row'}: {error}"
    raise AssertionError("a cell failed only once")


def _stack(values: Values) -> np.ndarray:
    """One array of numbers where that changes no value, else an array of objects."""
    if isinstance(values, np.ndarray):
        return values
    if any(value is None or isinstance(value, str | bytes | dict) for value in values):
        return _objects(values)
    try:
        stacked = np.array(values)
    except ValueError:  # their shapes differ
        return _objects(values)
    # NumPy joins signed and unsigned 64-bit integers as floats.
    is_rounded = stacked.dtype.kind == "f" and all(np.asarray(v).dtype.kind != "f" for v in values)
    return _objects(values) if is_rounded or stacked.dtype.kind in "OSU" else stacked


def _objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))
