"""Making the columns of a new file fit a table's types, exactly or not at all."""

import base64
import contextlib
import json
import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.conventions.pandas import UNNAMED_INDEX
from fsmount.store.errors import InexactValueError
from fsmount.store.tables import cells
from fsmount.store.tables.declared import Declared
from fsmount.store.tables.logical.base import LogicalType
from fsmount.store.tables.logical.spans import parse_durations
from fsmount.store.tables.text import as_json
from fsmount.store.tables.values import bare_type, is_bytes, is_list, is_number, is_text
from fsmount.store.writing.tables.printed import read_cell

_FAILURES = (ValueError, TypeError, OverflowError, RecursionError, pa.ArrowException)
_MOST_CHARACTERS_SHOWN = 60
EMPTY = "it is empty; write the rows, under the names of their columns"
# Only a date with its year first has one meaning. Zeros finer than a column's unit lose nothing.
_RESPELLINGS = (
    (r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3"),
    (r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)", r"\1-\2-\3"),
    (r"^(\d{4})-(\d)-", r"\1-0\2-"),
    (r"^(\d{4}-\d\d)-(\d)($|[ T])", r"\1-0\2\3"),
    (r"([ T])(\d):", r"\10\2:"),
    (r" ?(UTC|GMT|Z)$", "Z"),
    (r" ([+-]\d\d:?\d\d)$", r"\1"),
    (r"(?:(\.\d*[1-9])|\.)0+($|[Z+-])", r"\1\2"),
)


class MisfitError(InexactValueError):
    """New rows do not suit the table. The message names the column."""


def check_names(given: Sequence[str], expected: Sequence[str]) -> None:
    """pandas' row labels may be absent, as they mean nothing beside another frame's."""
    lacking = [name for name in expected if name not in given and name != UNNAMED_INDEX]
    problems = [f"it lacks column {name!r}" for name in lacking][:5]
    problems += [f"the table has no column {name!r}" for name in given if name not in expected][:5]
    problems += [f"it has column {name!r} twice" for name in expected if given.count(name) > 1]
    if problems:
        raise MisfitError("; ".join(problems))


def from_typed(values: pa.Array, field: pa.Field, first_row: int) -> pa.Array:
    if values.type == field.type:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), field.type)
    if not is_same_family(values.type, field.type):
        raise MisfitError(f"column {field.name!r} is {values.type}, but the table has {field.type}")

    def cast(given: pa.Array) -> pa.Array:
        result = given.cast(field.type)
        try:
            back = result.cast(given.type)
        except pa.ArrowNotImplementedError:  # to `null`, which lists that are all empty hold
            back = result
        if not as_json(back).equals(as_json(given)):
            raise ValueError
        return result

    return _naming_the_row(cast, values, field, first_row)


def from_text(texts: pa.Array, field: pa.Field, first_row: int) -> pa.Array:
    """Reads the spellings that `text.as_text` writes."""
    return _naming_the_row(lambda given: _parse(given, field.type), texts, field, first_row)


def check_values(
    values: pa.Array, field: pa.Field, declared: Declared | None, first_row: int
) -> None:
    if values.null_count and not (field.nullable and (declared is None or declared.nullable)):
        row = first_row + pc.index(values.is_null(), True).as_py()
        raise MisfitError(f"column {field.name!r} may not be null, but is in data row {row + 1}")
    if declared and declared.suffix and declared.shape and is_bytes(field.type):
        for row, cell in enumerate(values.to_pylist(), first_row + 1):
            if cell is not None and (problem := _against_declared(cell, declared)):
                raise MisfitError(f"column {field.name!r}, data row {row}: {problem}")


def _against_declared(cell: bytes, declared: Declared) -> str | None:
    try:
        shape, dtype = cells.form_of(cell)
    except ValueError as error:
        return str(error)
    if not declared.fits(shape):
        return f"its shape is {shape}, not {declared.shape}"
    if declared.numpy_dtype is not None and declared.numpy_dtype != dtype:
        return f"it is {dtype}, not {declared.dtype}"
    return None


def _naming_the_row(
    convert: Callable[[pa.Array], pa.Array], values: pa.Array, field: pa.Field, first_row: int
) -> pa.Array:
    try:
        return convert(values)
    except _FAILURES:
        start, stop = 0, len(values)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            convert(values[start:middle])
            start = middle
        except _FAILURES:
            stop = middle
    shown = as_json(values[start:stop])[0].as_py()[:_MOST_CHARACTERS_SHOWN]
    raise MisfitError(
        f"column {field.name!r}, data row {first_row + start + 1}: "
        f"{shown} is not a value of type {field.type}{_hint(field.type, values.type)}"
    )


def _hint(kind: pa.DataType, given: pa.DataType) -> str:
    if types.is_timestamp(kind):
        zone = "Z, with a zone" if kind.tz else ", with no zone"
        return f" (write it like 2017-01-16 01:02:05{zone} and with the year in full)"
    if types.is_date(kind):
        return " (write it like 2017-01-16, with the year in full and no time of day)"
    if types.is_nested(kind) and is_text(given):
        return " (write it as JSON, or append Parquet: NumPy prints arrays rounded and cut short)"
    return " (a null is an empty cell; numbers are like 1234.5)" if is_number(kind) else ""


def _parse(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    if isinstance(kind, LogicalType):
        return kind.parse(pc.if_else(pc.equal(texts, ""), pa.scalar(None, texts.type), texts))
    if isinstance(kind, pa.UuidType):
        return _each(texts, lambda text: uuid.UUID(text).bytes, kind.storage_type).cast(kind)
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(_parse(texts, kind.storage_type))
    if is_text(kind):
        return texts.cast(kind)
    if is_bytes(kind):
        return _each(texts, lambda text: base64.b64decode(text, validate=True), kind)
    texts = pc.utf8_trim_whitespace(texts)
    texts = pc.if_else(pc.equal(texts, ""), pa.scalar(None, texts.type), texts)
    if texts.null_count == len(texts):
        return pa.nulls(len(texts), kind)
    if types.is_nested(kind):
        documents = [text and read_cell(text) for text in texts.to_pylist()]
        return _from_json(documents, kind)
    if types.is_duration(kind):
        return parse_durations(texts, kind)
    if types.is_integer(kind):
        if pc.match_substring_regex(texts, r"^[+-]?[0-9]+(\.0*)?$").false_count:
            raise ValueError
        digits = pc.replace_substring_regex(texts, r"^\+|\.0*$", "")
        return digits.cast(kind)
    if types.is_time(kind):
        moments = _as_iso(pc.replace_substring_regex(texts, "^(.)", r"1970-01-01 \1"))
        return moments.cast(pa.timestamp(kind.unit)).cast(kind)
    if types.is_date(kind):
        days = pc.replace_substring_regex(_as_iso(texts), r"[ T]00:00(:00)?$", "")
        return days.cast(pa.date32()).cast(kind)
    if types.is_timestamp(kind):
        with contextlib.suppress(pa.ArrowInvalid):  # most need no respelling, which is slow
            return texts.cast(kind)
        return _as_iso(texts).cast(kind)
    values = texts.cast(kind)
    if types.is_floating(kind):
        is_infinite = pc.is_inf(values.cast(pa.float64()))
        if pc.and_not(is_infinite, pc.match_substring(texts, "inf", ignore_case=True)).true_count:
            raise OverflowError
    return values


def _as_iso(texts: pa.Array) -> pa.Array:
    for pattern, replacement in _RESPELLINGS:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _from_json(items: list[Any], kind: pa.DataType) -> pa.Array:
    is_null = pa.array([item is None for item in items], pa.bool_())
    if not types.is_nested(kind):
        if any(isinstance(item, list | dict) for item in items):
            raise TypeError
        if not types.is_floating(kind):  # pandas has NaN for a missing value of any type
            items = [
                None if isinstance(item, float) and math.isnan(item) else item for item in items
            ]
        spelled = [
            item if item is None or isinstance(item, str) else json.dumps(item) for item in items
        ]
        return _parse(pa.array(spelled, pa.string()), kind)
    if not all(item is None or isinstance(item, list if is_list(kind) else dict) for item in items):
        raise TypeError
    if types.is_struct(kind):
        if {name for item in items for name in item or ()} - {field.name for field in kind}:
            raise ValueError
        children = [_from_json([(i or {}).get(f.name) for i in items], f.type) for f in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=is_null)
    offsets = pc.cumulative_sum(pa.array([0, *(len(item or ()) for item in items)], pa.int32()))
    members = [member for item in items for member in item or ()]
    if is_list(kind):
        values = _from_json(members, kind.value_type)
        return pa.ListArray.from_arrays(offsets, values, mask=is_null).cast(kind)
    values = _from_json([v for item in items for v in (item or {}).values()], kind.item_type)
    keys = _from_json(members, kind.key_type)
    return pa.MapArray.from_arrays(offsets, keys, values, mask=is_null).cast(kind)


def _each(texts: pa.Array, parse: Callable[[str], bytes], kind: pa.DataType) -> pa.Array:
    return pa.array([None if text is None else parse(text) for text in texts.to_pylist()], kind)


def is_same_family(given: pa.DataType, wanted: pa.DataType) -> bool:
    """Arrow would also cast text to numbers, or a local time to UTC."""
    if any(isinstance(kind, LogicalType) for kind in (given, wanted)):
        return (
            given == wanted
            or types.is_null(given)
            or (is_bytes(given) and cells.holds_files(wanted))
        )
    given, wanted = bare_type(given), bare_type(wanted)
    if types.is_null(given) or given == wanted:
        return True
    if is_list(given) and is_list(wanted):
        return is_same_family(given.value_type, wanted.value_type)
    if types.is_map(given) and types.is_map(wanted):
        pairs = ((given.key_type, wanted.key_type), (given.item_type, wanted.item_type))
        return all(is_same_family(*pair) for pair in pairs)
    if types.is_struct(given) and types.is_struct(wanted):
        return sorted(given.names) == sorted(wanted.names) and all(
            is_same_family(field.type, wanted.field(field.name).type) for field in given
        )
    if types.is_timestamp(given) and types.is_timestamp(wanted):
        return bool(given.tz) == bool(wanted.tz)
    families = (is_number, is_text, is_bytes, types.is_date, types.is_time, types.is_duration)
    return any(is_member(given) and is_member(wanted) for is_member in families)
