"""Single values of a column's type: reading them from text, and comparing them with statistics."""

import re
import uuid
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.tables.logical.base import LogicalType
from fsmount.store.tables.logical.spans import parse_durations

NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

_COMPACT_DATE = re.compile(r"^([0-9]{4})([0-9]{2})([0-9]{2})(?=T|$)")
_COMPACT_TIME = re.compile(r"(^|T)([0-9]{2})([0-9]{2})([0-9]{2})(?=[-+.Z]|$)")
_SPARE_ZEROS = re.compile(r"(?:(\.[0-9]*[1-9])0+|\.0+)(?![0-9])")
_OFFSET = re.compile(r"[T ][0-9:.]+[-+][0-9:]+$")


def is_text(kind: pa.DataType) -> bool:
    return types.is_string(kind) or types.is_large_string(kind)


def is_bytes(kind: pa.DataType) -> bool:
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def is_number(kind: pa.DataType) -> bool:
    return types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)


def can_be_empty(kind: pa.DataType) -> bool:
    """Whether empty text is the spelling of a value, rather than of a null."""
    is_own = not isinstance(kind, LogicalType)
    return is_own and (is_text(bare_type(kind)) or is_bytes(bare_type(kind)))


def bare_type(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def bare(values: pa.Array) -> pa.Array:
    """An extension array's storage, with narrow numbers widened: Arrow computes on neither."""
    if isinstance(values.type, LogicalType):
        return values.type.computable(values.storage)
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    if types.is_decimal(values.type) and values.type.bit_width < 128:
        return values.cast(pa.decimal128(values.type.precision, values.type.scale))
    return values.cast(pa.float32()) if types.is_float16(values.type) else values


def ticks_of(times: pa.Array) -> pa.Array:
    return times.view(pa.int64() if times.type.bit_width == 64 else pa.int32())


def without_times_of_day(values: pa.Array) -> pa.Array:
    """NumPy has no time of day, so that becomes the time since midnight."""
    is_time = types.is_time(kind := values.type)
    return ticks_of(values).cast(pa.int64()).view(pa.duration(kind.unit)) if is_time else values


def fits_nanoseconds(microseconds: pa.Array) -> bool:
    extremes = pc.min_max(microseconds.view(pa.int64())).as_py().values()
    return all(abs(value or 0) < 2**63 // 1000 for value in extremes)


def parse_value(text: str, kind: pa.DataType) -> pa.Array:
    """An array of one value. Times are ISO, with or without punctuation; UTC, or an offset."""
    if not isinstance(kind, LogicalType | pa.UuidType):
        kind = bare_type(kind)
    try:
        if isinstance(kind, LogicalType):
            return kind.parse(pa.array([text]))
        if isinstance(kind, pa.UuidType):
            return pa.array([uuid.UUID(text).bytes], kind.storage_type)
        if is_bytes(kind):
            return pa.array([text.encode(errors="surrogateescape")], kind)
        if types.is_duration(kind):
            return parse_durations(pa.array([text]), kind)
        if types.is_temporal(kind):
            return _parse_time(text, kind)
        if types.is_integer(kind) and not re.fullmatch(r"-?[0-9]+", text):
            raise ValueError
        return pa.array([text]).cast(kind)
    except (ValueError, pa.ArrowException):
        raise ValueError(f"{text!r} is not a value of type {kind}") from None


def _parse_time(text: str, kind: pa.DataType) -> pa.Array:
    text = _COMPACT_TIME.sub(r"\1\2:\3:\4", _COMPACT_DATE.sub(r"\1-\2-\3", text)).removesuffix("Z")
    if types.is_date(kind):
        return pa.array([text]).cast(pa.date32()).cast(kind)
    day = "1970-01-01T" if types.is_time(kind) else ""
    text = day + _SPARE_ZEROS.sub(r"\1", text)
    zone = "UTC" if _OFFSET.search(text) else None
    return pa.array([text]).cast(pa.timestamp(kind.unit, zone)).cast(kind)


def comparable(values: pa.Array) -> list[Any]:
    """Python values that order as Parquet's statistics do: text as bytes, times in nanoseconds."""
    values = bare(values)
    kind = values.type
    if is_text(kind):
        return values.cast(pa.large_binary()).to_pylist()
    if types.is_date(kind):
        return values.cast(pa.date32()).view(pa.int32()).to_pylist()
    if types.is_temporal(kind):
        ticks = ticks_of(values).to_pylist()
        return [None if tick is None else tick * NANOSECONDS[kind.unit] for tick in ticks]
    return values.to_pylist()
