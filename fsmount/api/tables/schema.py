"""What the writer is told of a column, and how it checks and encodes that column's values."""

import datetime
import io
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from PIL import Image

from fsmount.api.errors import UsageError
from fsmount.api.training.feed import whole_number
from fsmount.store.arrays.casts import NUMBER_KINDS, exact_cast
from fsmount.store.errors import InexactValueError
from fsmount.store.runtime.engine import MIB
from fsmount.store.tables import cells
from fsmount.store.tables.declared import SUFFIX_OF_CODEC, Declared

MOST_CELL_BYTES = 1024 * MIB
# The dtypes, with what may follow height and width, that come back from a file as they went in.
_IMAGE_FORMS = {
    "png": {("uint8", ()), ("uint8", (2,)), ("uint8", (3,)), ("uint8", (4,)), ("uint16", ())},
    "jpeg": {("uint8", ()), ("uint8", (3,))},
}
_LONGEST_SIDE = {"png": 2**31 - 1, "jpeg": 65_500}


@dataclass(frozen=True)
class Column:
    """A column for `write_table`. A `None` in `shape` is a size that differs from row to row."""

    dtype: npt.DTypeLike
    shape: tuple[int | None, ...] = ()
    _: KW_ONLY
    codec: str | None = None
    """`png`, `jpeg`, `npy` or `npz`. With a shape, the default is `npy`."""
    nullable: bool = False
    quality: int = 90
    """Of JPEG, from 1 to 100."""


Schema = Mapping[str, Column | npt.DTypeLike]


class ColumnWriter:
    def __init__(self, name: str, column: Column) -> None:
        try:
            self.declared, self._dtype = _declare(column)
            self.field = pa.field(name, _arrow_type(self._dtype, self.declared), column.nullable)
        except (TypeError, ValueError) as error:
            raise UsageError(f"column {name!r}: {error}") from None
        self._quality = column.quality

    def accept(self, value: Any) -> Any:
        """A checked copy, since the caller may reuse its buffer. Raises `ValueError`."""
        if value is None:
            if not self.declared.nullable:
                raise ValueError("it is None, but the column is not nullable")
            return None
        if isinstance(value, bytes | bytearray) and self.declared.suffix:
            return self._accept_file(bytes(value))
        if self._dtype.kind in "US":
            return self._accept_string(value)
        values = _convert(value, self._dtype)
        self._check_form(values.shape)
        return values.copy() if self.declared.suffix else values[()]

    def encode(self, accepted: Sequence[Any]) -> pa.Array:
        if self.declared.suffix:
            accepted = [self._encode(v) if isinstance(v, np.ndarray) else v for v in accepted]
        elif self._dtype.kind not in "US":
            is_null = np.array([value is None for value in accepted], bool)
            values = np.zeros(len(accepted), self._dtype)
            values[~is_null] = [value for value in accepted if value is not None]
            return pa.array(values, self.field.type, mask=is_null)
        return pa.array(accepted, self.field.type)

    def _accept_string(self, value: Any) -> bytes:
        if not isinstance(value, str if self._dtype.kind == "U" else bytes | bytearray):
            raise ValueError(f"it is {type(value).__name__}, not {self.declared.dtype}")
        return _within_limit(value.encode() if isinstance(value, str) else bytes(value))

    def _accept_file(self, file: bytes) -> bytes:
        if cells.sniff(file) != self.declared.suffix:
            raise ValueError(f"its bytes are not a {self.declared.codec} file")
        shape, dtype = cells.form_of(_within_limit(file))
        if dtype != self._dtype:
            raise ValueError(f"its file holds {dtype}, not {self._dtype}")
        self._check_form(shape)
        return file

    def _check_form(self, shape: tuple[int, ...]) -> None:
        declared, codec = self.declared.shape, self.declared.codec
        if shape != declared and not self.declared.fits(shape):
            raise ValueError(f"its shape is {shape}, not {declared}")
        if codec in _IMAGE_FORMS:
            if not all(1 <= side <= _LONGEST_SIDE[codec] for side in shape[:2]):
                raise ValueError(f"{codec} has 1 to {_LONGEST_SIDE[codec]} pixels a side")
            if Image.MAX_IMAGE_PIXELS and shape[0] * shape[1] > Image.MAX_IMAGE_PIXELS:
                raise ValueError(f"it is over the limit of {Image.MAX_IMAGE_PIXELS:,} pixels")

    def _encode(self, values: np.ndarray) -> bytes:
        file = io.BytesIO()
        match self.declared.codec:
            case "npy":
                np.save(file, values)
            case "npz":
                np.savez_compressed(file, arr=values)
            case codec:
                Image.fromarray(values).save(file, codec, quality=self._quality)
        return file.getvalue()


def column_writers(schema: Schema) -> dict[str, ColumnWriter]:
    if not (isinstance(schema, Mapping) and schema and all(isinstance(n, str) for n in schema)):
        raise UsageError("a schema is a dict from each column's name to a dtype or a Column")
    return {
        name: ColumnWriter(name, column if isinstance(column, Column) else Column(column))
        for name, column in schema.items()
    }


def _declare(column: Column) -> tuple[Declared, np.dtype]:
    if column.dtype is None:  # NumPy would take it for float64
        raise TypeError("it has no dtype")
    dtype = np.dtype(column.dtype).newbyteorder("<")
    if not isinstance(column.shape, tuple | list):
        raise TypeError(f"a shape is a tuple, such as (64, None), not {column.shape!r}")
    shape = tuple(n if n is None else whole_number("a size", n, 0) for n in column.shape)
    codec = column.codec or ("npy" if shape else None)
    if codec not in (None, *SUFFIX_OF_CODEC):
        raise ValueError(f"the codecs are {', '.join(SUFFIX_OF_CODEC)}, not {codec!r}")
    if codec and dtype.kind not in NUMBER_KINDS + "mM":
        raise ValueError(f"an array holds numbers or times, not {dtype.name}")
    if codec in _IMAGE_FORMS and (
        len(shape) < 2 or (dtype.name, shape[2:]) not in _IMAGE_FORMS[codec]
    ):
        raise ValueError(f"{codec} cannot hold {dtype.name} of shape {shape}; npy and npz can")
    if dtype.kind in "mM" and np.datetime_data(dtype.str)[0] == "generic":
        raise ValueError(f"a time needs its unit, as in {dtype.name}[us]")
    if whole_number("quality", column.quality, 1) > 100:
        raise ValueError("quality is at most 100")
    name = {"U": "str", "S": "bytes"}.get(dtype.kind, dtype.name)
    suffix = codec and SUFFIX_OF_CODEC[codec]
    return Declared(name, shape, codec, suffix, bool(column.nullable)), dtype


def _arrow_type(dtype: np.dtype, declared: Declared) -> pa.DataType:
    if declared.suffix:
        return pa.binary()
    try:
        return pa.from_numpy_dtype(dtype)
    except pa.ArrowNotImplementedError:
        raise ValueError(f"Parquet has no type for {dtype}") from None


def _convert(value: Any, dtype: np.dtype) -> np.ndarray:
    """Only a float may be rounded, and only to a float."""
    if np.ma.is_masked(value):
        raise ValueError("it has masked elements; fill them first")
    if isinstance(value, Image.Image) and value.mode in ("P", "PA"):
        raise ValueError("it has a palette; give image.convert('RGB'), or np.asarray(image)")
    given = _within_limit(np.asarray(_as_numpy_time(value)))
    if given.dtype.kind in "mM" and not given.ndim and np.isnat(given):
        raise ValueError("it is NaT; a missing time is None, in a nullable column")
    if given.dtype == dtype:
        return given
    if given.dtype.kind == "f" and dtype.kind in "iu" and isinstance(value, list | tuple):
        # NumPy joins large integers with others as floats.
        exact = [np.asarray(number).item() for number in np.array(value, object).flat]
        if given.ravel().tolist() != exact:
            raise ValueError(f"its numbers have no one type; give an array of {dtype}")
    try:
        if given.dtype.kind + dtype.kind not in ("ff", "fc", "cc"):
            return np.asarray(exact_cast(given, dtype))
        with np.errstate(over="raise"):
            return given.astype(dtype)
    except (InexactValueError, ArithmeticError) as error:
        shown = f"{value!r:.60}" if not given.ndim else "a value"
        cause = error if given.ndim and isinstance(error, InexactValueError) else None
        raise ValueError(str(cause or f"{shown} does not fit {dtype}")) from None


def _as_numpy_time(value: Any) -> Any:
    if not isinstance(value, datetime.date | datetime.timedelta):
        return value
    if hasattr(value, "to_numpy"):  # pandas, whose times have nanoseconds
        return value.to_numpy()
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(value) if isinstance(value, datetime.date) else np.timedelta64(value)


def size_of(accepted: Any) -> int:
    return len(accepted) if isinstance(accepted, bytes) else getattr(accepted, "nbytes", 0)


def _within_limit(cell: Any) -> Any:
    if size_of(cell) > MOST_CELL_BYTES:
        raise ValueError(f"it is over the limit of {MOST_CELL_BYTES // MIB} MiB a cell")
    return cell
