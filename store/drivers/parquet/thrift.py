"""Thrift's compact protocol, in which Parquet writes its footer and its pages' headers.

A struct is a dict by field number. Reading past the end of the data raises `IndexError`.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(1, 13)
Struct = dict[int, Any]
Field = tuple[int, int, bytes]
"""Its number, its type and its encoded value."""

_DEEPEST = 32


class Reader:
    def __init__(self, data: bytes | memoryview) -> None:
        self._data = data
        self.position = 0

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._data[self.position]
            self.position += 1
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise pa.ArrowInvalid("a number has too many digits")

    def struct(self, depth: int = 0, *, last: int | None = None) -> Struct:
        """With `last`, it stops after that field."""
        fields: Struct = {}
        number = 0
        while number != last and (tag := self._byte()):
            number = number + (tag >> 4) if tag >> 4 else self._value(I16, depth)
            kind = tag & 15
            fields[number] = kind == TRUE if kind <= FALSE else self._value(kind, depth)
        return fields

    def fields(self) -> Iterator[tuple[int, int]]:
        """The number and type of each field of a struct. The caller must read each one's value."""
        number = 0
        while tag := self._byte():
            number = number + (tag >> 4) if tag >> 4 else self._value(I16, 0)
            yield number, tag & 15

    def field_value(self, kind: int) -> Any:
        return kind == TRUE if kind <= FALSE else self._value(kind, 0)

    def list_header(self) -> tuple[int, int]:
        """How many members follow, and their type."""
        tag = self._byte()
        return self.varint() if tag >> 4 == 15 else tag >> 4, tag & 15

    def _byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]

    def _value(self, kind: int, depth: int) -> Any:
        """Text and doubles are passed over, as we need none."""
        if I16 <= kind <= I64:
            zigzag = self.varint()
            return (zigzag >> 1) ^ -(zigzag & 1)
        if kind <= BYTE:
            return self._byte()
        if kind in (DOUBLE, BINARY):
            length = 8 if kind == DOUBLE else self.varint()
            self.position += length
            if self.position > len(self._data):
                raise IndexError
            return None
        if kind == STRUCT and depth < _DEEPEST:
            return self.struct(depth + 1)
        if kind in (LIST, SET) and depth < _DEEPEST:
            count, member = self.list_header()
            return [self._value(member, depth + 1) for _ in range(count)]
        raise pa.ArrowInvalid("a header is malformed")


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    return bytes((*encoded, value))


def integer(number: int, value: int, kind: int = I32) -> Field:
    return number, kind, varint(value << 1 ^ value >> 63)


def binary(number: int, value: bytes) -> Field:
    return number, BINARY, varint(len(value)) + value


def structs(number: int, items: list[bytes]) -> Field:
    return number, LIST, list_header(len(items)) + b"".join(items)


def list_header(count: int) -> bytes:
    """Of a list of structs."""
    return bytes([0xF0 | STRUCT]) + varint(count)


def struct(fields: Iterable[Field], *, after: int = 0) -> bytes:
    """The fields must ascend by at most 15. With `after`, they follow that one, written before."""
    encoded = []
    for number, kind, value in fields:
        encoded += [bytes([number - after << 4 | kind]), value]
        after = number
    return b"".join(encoded) + b"\0"


def alone(field: Field) -> bytes:
    """With its number in full, so that it may follow any other."""
    number, kind, value = field
    return bytes([kind]) + varint(number << 1) + value


def footer_bytes(footer: pq.FileMetaData) -> bytes:
    footer.write_metadata_file(sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()[4:-8]  # without the magic bytes and the length
