"""Parquet's VARIANT, which is spelled as JSON (VariantEncoding.md and VariantShredding.md)."""

import base64
import itertools
import json
import math
import struct
import uuid
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.errors import CorruptDataError
from fsmount.store.tables.logical.base import TEXT, LogicalType

VARIANT_BYTES = pa.struct([pa.field(name, pa.binary(), False) for name in ("metadata", "value")])
_PRIMITIVE, _SHORT_TEXT, _OBJECT, _ARRAY = range(4)
_NULL, _TRUE, _FALSE, _DOUBLE, _DATE, _BYTES, _TEXT, _TIME, _UUID = 0, 1, 2, 7, 11, 15, 16, 17, 20
_INTEGERS = {3: 1, 4: 2, 5: 4, 6: 8}
_DECIMALS = {8: 4, 9: 8, 10: 16}
_FLOATS = {_DOUBLE: "<f8", 14: "<f4"}
_TIMESTAMPS = {12: ("us", "Z"), 13: ("us", ""), 18: ("ns", "Z"), 19: ("ns", "")}
_DAMAGE = (LookupError, ValueError, OverflowError, RecursionError, struct.error)


class Variant(LogicalType):
    """Held unshredded, as each part of a table may shred it differently."""

    NAME = "fsmount.variant"

    def __str__(self) -> str:
        return "variant"

    def spell(self, storage: pa.Array) -> pa.Array:
        pairs = zip(*(member.to_pylist() for member in storage.flatten()), strict=True)
        try:
            texts = [
                value and _spell(memoryview(value), _names_in(names)) for names, value in pairs
            ]
        except _DAMAGE:
            raise CorruptDataError("a VARIANT value is corrupt, or of an unknown type") from None
        return pa.array(texts, TEXT)

    def parse(self, texts: pa.Array) -> pa.Array:
        cells = [text and _from_json(text) for text in texts.to_pylist()]
        return self.wrap_array(pa.array(cells, VARIANT_BYTES))

    def plain(self, storage: pa.Array) -> pa.Array:
        return self.spell(storage)


def could_be_variant(kind: pa.DataType) -> bool:
    names = set(kind.names) if types.is_struct(kind) else set()
    return {"metadata"} < names <= {"metadata", "value", "typed_value"}


def unshredded(stored: pa.StructArray) -> pa.Array:
    """Raises `ArrowInvalid` for what the specification forbids."""
    metadata = pc.struct_field(stored, "metadata").cast(pa.binary())
    try:
        distinct = {cell: _names_in(cell) for cell in pc.unique(metadata).drop_null().to_pylist()}
        numbers = {cell: {n: at for at, n in enumerate(names)} for cell, names in distinct.items()}
        values = _gathered(stored, [numbers.get(cell, {}) for cell in metadata.to_pylist()])
    except _DAMAGE as error:
        raise pa.ArrowInvalid(f"a VARIANT value is malformed: {error}") from None
    members = [metadata.fill_null(b""), pa.array([v or b"\0" for v in values], pa.binary())]
    return pa.StructArray.from_arrays(members, fields=list(VARIANT_BYTES), mask=stored.is_null())


def _numbers(data: bytes | memoryview, start: int, count: int, width: int) -> list[int]:
    if (stop := start + count * width) > len(data):
        raise IndexError("it is cut short")
    return [int.from_bytes(data[at : at + width], "little") for at in range(start, stop, width)]


def _names_in(metadata: bytes) -> list[str]:
    if metadata[0] & 15 != 1:
        raise ValueError("its version is unknown")
    width = 1 + (metadata[0] >> 6)
    (count,) = _numbers(metadata, 1, 1, width)
    text = metadata[1 + width * (count + 2) :]
    edges = _numbers(metadata, 1 + width, count + 1, width) if count else []
    return [text[start:stop].decode() for start, stop in itertools.pairwise(edges)]


def _members(value: memoryview) -> tuple[list[int], list[memoryview]]:
    """An object's or array's values, and for an object the numbers of their names."""
    is_object, header = value[0] & 3 == _OBJECT, value[0] >> 2
    width, name_width = 1 + (header & 3), (1 + (header >> 2 & 3)) * is_object
    count_width = 4 if header & (16 if is_object else 4) else 1
    (count,) = _numbers(value, 1, 1, count_width)
    names = _numbers(value, 1 + count_width, count, name_width) if is_object else []
    starts = _numbers(value, table := 1 + count_width + count * name_width, count + 1, width)
    stops = dict(itertools.pairwise(sorted(starts)))  # the values may lie in any order
    if len(set(starts)) <= count:
        raise ValueError("its members overlap")
    body = value[table + (count + 1) * width :]
    return names, [body[start : stops[start]] for start in starts[:-1]]


def _spell(value: memoryview, names: Sequence[str]) -> str:
    basic, header = value[0] & 3, value[0] >> 2
    if basic == _PRIMITIVE:
        return _spell_primitive(header, value[1:])
    if basic == _SHORT_TEXT:
        return _quoted(str(value[1 : 1 + header], "utf-8"))
    numbers, members = _members(value)
    texts = [_spell(member, names) for member in members]
    if basic == _ARRAY:
        return f"[{','.join(texts)}]"
    pairs = (f"{_quoted(names[n])}:{text}" for n, text in zip(numbers, texts, strict=True))
    return f"{{{','.join(pairs)}}}"


def _spell_primitive(code: int, data: memoryview) -> str:
    def signed(width: int, start: int = 0) -> int:
        return int.from_bytes(
            struct.unpack_from(f"{width}s", data, start)[0], "little", signed=True
        )

    if code <= _FALSE:
        return ("null", "true", "false")[code]
    if code in _INTEGERS:
        return str(signed(_INTEGERS[code]))
    if code in _DECIMALS:
        return f"{Decimal(f'{signed(_DECIMALS[code], 1)}E-{data[0]}'):f}"
    if code in _FLOATS:
        (number,) = np.frombuffer(data, _FLOATS[code], 1)
        return str(number) if math.isfinite(number) else _quoted(json.dumps(float(number)))
    if code in (_BYTES, _TEXT):
        (content,) = struct.unpack_from(f"{signed(4)}s", data, 4)
        return _quoted((content if code == _TEXT else base64.b64encode(content)).decode())
    if code == _UUID:
        return f'"{uuid.UUID(bytes=bytes(data[:16]))}"'
    if code == _DATE:
        return f'"{np.array(signed(4), "M8[D]")}"'
    unit, zone = ("us", "") if code == _TIME else _TIMESTAMPS[code]
    day, _, clock = str(np.array(signed(8), f"M8[{unit}]")).partition("T")
    return f'"{clock}"' if code == _TIME else f'"{day} {clock}{zone}"'


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _gathered(group: pa.StructArray, numbers: Sequence[Mapping[str, int]]) -> list[bytes | None]:
    """Each row's `value` joined with its `typed_value`. None where it has neither."""
    members = dict(zip(group.type.names, group.flatten(), strict=True))
    values = members["value"].to_pylist() if "value" in members else [None] * len(group)
    if (typed := members.get("typed_value")) is None:
        return values
    if types.is_struct(typed.type):
        return list(_gathered_objects(typed, values, numbers))
    if types.is_nested(typed.type):
        lengths = pc.list_value_length(typed).to_pylist()
        owners = [row for row, n in zip(numbers, lengths, strict=True) for _ in range(n or 0)]
        items = (item or b"\0" for item in _gathered(typed.flatten(), owners))
        found = [None if n is None else _container([*itertools.islice(items, n)]) for n in lengths]
    else:
        found = _primitives(typed)
    if any(map(all, zip(found, values, strict=True))):
        raise ValueError("it is stored twice")
    return [ours or value for ours, value in zip(found, values, strict=True)]


def _gathered_objects(
    typed: pa.StructArray, values: Sequence[bytes | None], numbers: Sequence[Mapping[str, int]]
) -> Iterator[bytes | None]:
    fields = {
        n: _gathered(f, numbers) for n, f in zip(typed.type.names, typed.flatten(), strict=True)
    }
    for row, is_object in enumerate(typed.is_valid().to_pylist()):
        if not is_object:
            yield values[row]
            continue
        members: dict[str, Any] = {}
        if rest := values[row]:
            if rest[0] & 3 != _OBJECT:
                raise ValueError("it has fields, but is no object")
            names = {number: name for name, number in numbers[row].items()}
            members = {names[n]: m for n, m in zip(*_members(memoryview(rest)), strict=True)}
        members |= {name: column[row] for name, column in fields.items()}
        yield _object({name: member for name, member in members.items() if member}, numbers[row])


def _primitives(typed: pa.Array) -> list[bytes | None]:
    kind = typed.type
    if isinstance(kind, pa.UuidType):
        return [cell and bytes([_UUID << 2]) + cell for cell in typed.storage.to_pylist()]
    if types.is_timestamp(kind):
        codes = {form: code for code, form in _TIMESTAMPS.items()}
        code, dtype = codes[kind.unit, "Z" if kind.tz else ""], "<i8"
    elif kind in (pa.date32(), pa.time64("us")):
        code, dtype = _DATE if types.is_date(kind) else _TIME, f"<i{kind.byte_width}"
    elif types.is_signed_integer(kind):
        code, dtype = (
            next(c for c, w in _INTEGERS.items() if w == kind.byte_width),
            f"<i{kind.byte_width}",
        )
    elif types.is_float32(kind):
        code, dtype = 14, "<f4"
    elif types.is_unsigned_integer(kind) or types.is_fixed_size_binary(kind):
        raise ValueError(f"it cannot hold {kind}")
    else:
        return [None if item is None else _encoded(item, {}) for item in typed.to_pylist()]
    numbers = typed.view(pa.from_numpy_dtype(dtype)).fill_null(0).to_numpy()
    pairs = zip(numbers, typed.is_valid().to_pylist(), strict=True)
    return [
        bytes([code << 2]) + number.tobytes() if is_valid else None for number, is_valid in pairs
    ]


def _from_json(text: str) -> dict[str, bytes]:
    numbers: dict[str, int] = {}
    value = _encoded(json.loads(text, parse_float=_exact_number), numbers)
    names = [name.encode() for name in numbers]
    edges = [len(names), 0, *itertools.accumulate(map(len, names))]
    width = _width_of(max(edges))
    metadata = bytes([1 | width - 1 << 6]) + _packed(edges, width) + b"".join(names)
    return {"metadata": metadata, "value": value}


def _exact_number(text: str) -> float | Decimal:
    number = float(text)
    return number if repr(number) == text or "e" in text.lower() else Decimal(text)


def _encoded(item: Any, numbers: dict[str, int]) -> bytes:
    """New names are added to `numbers`."""
    match item:
        case None | True | False:
            return bytes([{None: _NULL, True: _TRUE, False: _FALSE}[item] << 2])
        case dict():
            for name in item:
                numbers.setdefault(name, len(numbers))
            return _object({name: _encoded(m, numbers) for name, m in item.items()}, numbers)
        case list():
            return _container([_encoded(member, numbers) for member in item])
        case str() | bytes():
            code, data = (_TEXT, item.encode()) if isinstance(item, str) else (_BYTES, item)
            return struct.pack("<BI", code << 2, len(data)) + data
        case float():
            return struct.pack("<Bd", _DOUBLE << 2, item)
        case int() if -(2**63) <= item < 2**63:
            return struct.pack("<Bq", 6 << 2, item)
        case int() | Decimal():
            digits, _, fraction = f"{Decimal(item):f}".partition(".")
            size = max(len(str(abs(unscaled := int(digits + fraction)))), len(fraction))
            if size <= 38:
                code = 8 + (size > 9) + (size > 18)
                data = unscaled.to_bytes(_DECIMALS[code], "little", signed=True)
                return bytes([code << 2, len(fraction)]) + data
    raise ValueError(f"it cannot hold {item!r:.60}")


def _object(members: Mapping[str, Any], numbers: Mapping[str, int]) -> bytes:
    names = sorted(members)
    return _container([members[name] for name in names], [numbers[name] for name in names])


def _container(members: Sequence[bytes], names: Sequence[int] | None = None) -> bytes:
    """An array, or with the numbers of its members' names an object."""
    edges = [0, *itertools.accumulate(map(len, members))]
    width, name_width = _width_of(edges[-1]), _width_of(max(names or [0]))
    is_large = len(members) > 255
    if names is None:
        header = _ARRAY | (width - 1 | is_large << 2) << 2
    else:
        header = _OBJECT | (width - 1 | name_width - 1 << 2 | is_large << 4) << 2
    count = _packed([len(members)], 4 if is_large else 1)
    tables = _packed(names or [], name_width) + _packed(edges, width)
    return b"".join((bytes([header]), count, tables, *members))


def _width_of(number: int) -> int:
    return max(1, -(-number.bit_length() // 8))


def _packed(numbers: Sequence[int], width: int) -> bytes:
    return b"".join(number.to_bytes(width, "little") for number in numbers)
