"""A column as an array whose first axis is `row`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.arrays import Axis, ChunkIndex, Description, Role
from fsmount.store.arrays.chunked import MadeArray
from fsmount.store.arrays.description import make_axes
from fsmount.store.errors import CorruptDataError
from fsmount.store.location import derive_key
from fsmount.store.runtime.engine import MIB
from fsmount.store.tables import cells
from fsmount.store.tables.logical.base import LogicalType
from fsmount.store.tables.logical.periods import Period
from fsmount.store.tables.table import BLOCK_BYTES, Bounds, Table, whole
from fsmount.store.tables.values import bare_type, is_list, without_times_of_day

MOST_BYTES_SURVEYED = 32 * MIB
"""In a larger column the first block sets the shape, and a cell of another shape is an error."""
_CHUNKS_IN_MEMORY = 64
_DECODED_CHUNK_BYTES = MIB // 4
_EXACT_IN_FLOAT64 = 2**53


class NoArrayError(Exception):
    """The column's values do not make one array; the message says why."""


@dataclass(frozen=True)
class Form:
    list_shape: tuple[int, ...]
    """The lengths of the lists that hold the values."""
    cell_shape: tuple[int, ...]
    """The shape of each image or ndarray."""
    dtype: np.dtype
    suffix: str | None = None
    needs_mask: bool = False
    """There are nulls, and `dtype` has no NaN or NaT for them."""
    fits_float64: bool = True


class _RowArray(MadeArray):
    def __init__(
        self, table: Table, name: str, form: Form, inner: tuple[Axis, ...], dtype: np.dtype
    ) -> None:
        row_bytes = max(1, math.prod(axis.size for axis in inner) * dtype.itemsize)
        plain_bytes = min(BLOCK_BYTES, table.engine.memory // _CHUNKS_IN_MEMORY)
        chunk_bytes = _DECODED_CHUNK_BYTES if form.suffix else plain_bytes
        most = max(1, chunk_bytes // row_bytes)
        typical = table.stored.largest_group_rows
        rows = Axis("row", table.row_count, Role.ROW, -(-typical // -(-typical // most)))
        storage = {"format": "parquet", "column": name, "type": str(table.field(name).type)}
        key = derive_key(table.key, name, type(self).__name__)
        super().__init__(Description((rows, *inner), dtype, storage=storage), table.origin, key)
        self._table, self._name, self._form = table, name, form

    @property
    def is_costly(self) -> bool:
        return self._form.suffix is not None  # the table caches what it has fetched

    def _leaves(self, rows: range) -> pa.Array:
        values = whole(self._table.slice(rows.start, rows.stop, [self._name]).column(0))
        try:
            return _flatten(values, self._form.list_shape)
        except NoArrayError as error:
            raise self._misfit(rows.start, str(error)) from None

    def _misfit(self, row: int, reason: str) -> CorruptDataError:
        address = min(self.origin.sources)
        return CorruptDataError(f"{address}: column {self._name!r}, from row {row}: {reason}")


class ColumnArray(_RowArray):
    def __init__(self, table: Table, name: str, form: Form) -> None:
        if form.needs_mask and not form.fits_float64:
            reason = f"it has nulls, and float64 cannot hold its other {form.dtype} values exactly"
            raise NoArrayError(reason)
        dtype = np.dtype(np.float64) if form.needs_mask else form.dtype
        super().__init__(table, name, form, _inner_axes(form), dtype)

    def load_chunk(self, index: ChunkIndex) -> np.ndarray:
        rows = self.chunk_box(index)[0]
        leaves = self._leaves(rows)
        if leaves.null_count and self.dtype.kind not in "fcmM":
            raise self._misfit(rows.start, "it has nulls that its statistics deny")
        values = self._decode(leaves, rows) if self._form.suffix else _as_numpy(leaves, self.dtype)
        self._table.release(rows.start, rows.stop, self._name)
        return values.reshape(len(rows), *self.shape[1:])

    def _decode(self, leaves: pa.Array, rows: range) -> np.ndarray:
        form, decoding = self._form, cells.decoding_of(self._table, self._name)
        result = np.empty((len(leaves), *form.cell_shape), self.dtype)
        for position, cell in enumerate(leaves.to_pylist()):
            row = rows.start + position // math.prod(form.list_shape)
            if cell is None:
                result[position] = "NaT" if self.dtype.kind in "mM" else np.nan
                continue
            try:
                values = cells.decode(cell, decoding)
            except ValueError as error:
                raise self._misfit(row, str(error)) from None
            if (values.shape, values.dtype.newbyteorder("<")) != (form.cell_shape, form.dtype):
                found, expected = (values.dtype, values.shape), (form.dtype, form.cell_shape)
                raise self._misfit(row, "it is {} {}, not {} {}".format(*found, *expected))
            result[position] = values
        return result


class ValidArray(_RowArray):
    """True where a column has a value."""

    def __init__(self, table: Table, name: str, form: Form) -> None:
        form = replace(form, cell_shape=(), suffix=None)
        super().__init__(table, name, form, _inner_axes(form), np.dtype(bool))

    def load_chunk(self, index: ChunkIndex) -> np.ndarray:
        rows = self.chunk_box(index)[0]
        return self._leaves(rows).is_valid().to_numpy(False).reshape(len(rows), *self.shape[1:])


def survey(table: Table, name: str) -> Form:
    """Reads only what the schema and the statistics leave open. Raises `NoArrayError`."""

    def attempt() -> Form | str:
        try:
            return _with_nulls(table, name, _shape_and_type(table, name))
        except NoArrayError as error:
            return str(error)

    if isinstance(found := table.remember(("form", name), attempt), str):
        raise NoArrayError(found)
    return found


def _shape_and_type(table: Table, name: str) -> Form:
    kind = table.field(name).type
    lengths: list[int | None] = []
    while is_list(bare_type(kind)):
        if isinstance(kind, pa.FixedShapeTensorType):
            lengths += [kind.shape[axis] for axis in kind.permutation or range(len(kind.shape))]
        else:
            kind = bare_type(kind)
            lengths.append(kind.list_size if types.is_fixed_size_list(kind) else None)
        kind = kind.value_type
    if isinstance(kind, LogicalType) and not isinstance(kind, Period):
        raise NoArrayError(f"no NumPy type holds {kind} exactly")
    kind = _storage(pa.nulls(0, kind)).type
    dtype = None if cells.holds_files(kind) else _dtype_of(kind)
    if None in lengths:
        forms = (_list_shape(values) for values in _sample(table, name))
        list_shape = next((shape for shape in forms if shape is not None), None)
        if list_shape is None:
            raise NoArrayError("it has no values to take a shape from")
        for values in _sample(table, name):
            _flatten(values, list_shape)
    else:
        list_shape = tuple(length or 0 for length in lengths)
    if dtype is not None:
        return Form(list_shape, (), dtype)
    declared = table.declared.get(name)
    if declared and declared.suffix and declared.numpy_dtype is not None:
        shape = tuple(size for size in declared.shape if size is not None)
        if shape and shape == declared.shape:
            return Form(list_shape, shape, declared.numpy_dtype, declared.suffix)
    return _form_of_cells(table, name, list_shape)


def _form_of_cells(table: Table, name: str, list_shape: tuple[int, ...]) -> Form:
    form, decoding = None, cells.decoding_of(table, name)
    for values in _sample(table, name):
        for cell in _flatten(values, list_shape).drop_null().to_pylist():
            try:
                shape, dtype = cells.form_of(cell, decoding)
            except ValueError as error:
                raise NoArrayError(f"a cell cannot be decoded: {error}") from None
            form = form or Form(list_shape, shape, dtype, cells.sniff(cell))
            if (shape, dtype) != (form.cell_shape, form.dtype):
                forms = f"{form.dtype} {form.cell_shape} and {dtype} {shape}"
                raise NoArrayError(f"its cells differ: {forms}")
    if form is None:
        raise NoArrayError("it has no values to take a shape from")
    if not form.dtype.itemsize:
        raise NoArrayError("its cells hold nothing")
    return form


def _sample(table: Table, name: str) -> Iterator[pa.Array]:
    columns = (whole(rows.column(0)) for rows in table.batches([name]))
    filled = (values for values in columns if values.null_count < len(values))
    is_small = table.estimate_bytes([name]) <= MOST_BYTES_SURVEYED
    return filled if is_small else itertools.islice(filled, 1)


def _with_nulls(table: Table, name: str, form: Form) -> Form:
    if form.dtype.kind in "fcmM":
        return form

    def leaves(block: int) -> pa.Array:
        return _flatten(table.column(block, name), form.list_shape)

    def has_nulls(block: int) -> bool:
        may = table.bounds(block, name).may_have_nulls and table.rows_in(block)
        return bool(may and leaves(block).null_count)

    def fits(block: int) -> bool:
        if _is_exact(table.bounds(block, name)) or not table.rows_in(block):
            return True
        values = leaves(block).drop_null().to_numpy(False)
        large = values[np.abs(values.astype(np.float64)) >= _EXACT_IN_FLOAT64]
        return all(float(value) == value for value in large.tolist())

    stored = table.stored
    if not any(stored.bounds(block, name).may_have_nulls for block in range(stored.block_count)):
        return form
    if not any(table.map_blocks(has_nulls)):
        return form
    is_narrow = form.dtype.kind in "biu" and form.dtype.itemsize < 8
    is_exact = is_narrow or (not form.suffix and all(table.map_blocks(fits)))
    return replace(form, needs_mask=True, fits_float64=is_exact)


def _is_exact(bounds: Bounds) -> bool:
    if bounds.least is None:
        return not bounds.may_have_values
    return bounds.least >= -_EXACT_IN_FLOAT64 and bounds.greatest <= _EXACT_IN_FLOAT64


def _dtype_of(kind: pa.DataType) -> np.dtype:
    if types.is_timestamp(kind):
        return np.dtype(f"M8[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_time(kind) or types.is_duration(kind):
        return np.dtype(f"m8[{kind.unit}]")
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"<{letter}{kind.byte_width}")
    raise NoArrayError(f"no NumPy type holds {kind} exactly")


def _as_numpy(values: pa.Array, dtype: np.dtype) -> np.ndarray:
    if types.is_boolean(values.type) and values.null_count:
        values = values.cast(pa.uint8())
    return without_times_of_day(values).to_numpy(False).astype(dtype, copy=False)


def _list_shape(values: pa.Array) -> tuple[int, ...] | None:
    shape = []
    while is_list((values := _storage(values)).type):
        if (length := pc.max(pc.list_value_length(values)).as_py()) is None:
            return None
        shape.append(length)
        values = values.flatten()
    return tuple(shape)


def _flatten(values: pa.Array, list_shape: tuple[int, ...]) -> pa.Array:
    """Every element in C order, with nulls for those of a null list."""
    for length in list_shape:
        values = _storage(values)
        if pc.not_equal(pc.list_value_length(values), length).true_count:
            raise NoArrayError("its lists differ in length")
        elements = values.flatten()
        if values.null_count:
            is_null = np.repeat(values.is_null().to_numpy(False), length)
            elements = elements.take(pa.array(np.cumsum(~is_null) - 1, mask=is_null))
        values = elements
    return cells.as_files(values) if cells.holds_files(values.type) else _storage(values)


def _storage(values: pa.Array) -> pa.Array:
    if isinstance(values, pa.FixedShapeTensorArray):
        return _as_nested_lists(values)
    if isinstance(values.type, Period):
        return values.type.plain(values.storage)
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def _as_nested_lists(tensors: pa.FixedShapeTensorArray) -> pa.Array:
    kind, storage = tensors.type, tensors.storage
    order = np.arange(math.prod(kind.shape)).reshape(kind.shape)
    order = order.transpose(kind.permutation or range(order.ndim))
    nested = storage.values.slice(storage.offset * order.size, len(storage) * order.size)
    if kind.permutation:
        starts = np.arange(len(storage))[:, None] * order.size
        nested = nested.take((starts + order.ravel()).ravel())
    for length in order.shape[:0:-1]:
        nested = pa.FixedSizeListArray.from_arrays(nested, length)
    return pa.FixedSizeListArray.from_arrays(nested, len(order), mask=storage.is_null())


def _inner_axes(form: Form) -> tuple[Axis, ...]:
    shape = (*form.list_shape, *form.cell_shape)
    rank = len(form.cell_shape if form.suffix else shape)
    is_colour = rank >= 3 and (form.suffix in cells.IMAGE_SUFFIXES or shape[-1] == 3)
    customary = ("zyxc" if is_colour else "zyx")[-rank:] if rank else ""
    lists = "t" if form.suffix and len(form.list_shape) == 1 else ""
    names = [*lists, *customary]
    names = [*(f"d{1 + n}" for n in range(len(shape) - len(names))), *names]
    return make_axes(shape, [max(size, 1) for size in shape], names)
