"""Shapes, stored as well-known binary and spelled as well-known text (OGC Simple Features)."""

import contextlib
import io
import math
import re
import struct
from collections import deque
from collections.abc import Callable

import pyarrow as pa

from fsmount.store.tables.logical.base import TEXT, LogicalType, map_distinct

_NAMES = {
    1: "POINT",
    2: "LINESTRING",
    3: "POLYGON",
    4: "MULTIPOINT",
    5: "MULTILINESTRING",
    6: "MULTIPOLYGON",
    7: "GEOMETRYCOLLECTION",
}
_CODES = {name: code for code, name in _NAMES.items()}
_POINT, _LINE, _POLYGON, _MULTIPOINT, _COLLECTION = 1, 2, 3, 4, 7
_DIMENSIONS = ("", "Z", "M", "ZM")
"""By the thousands of a shape's code."""
_POSTGIS_Z, _POSTGIS_M = 1 << 31, 1 << 30
_FAILURES = (LookupError, ValueError, struct.error, RecursionError)


class Geometry(LogicalType):
    """Its settings are GeoArrow's, such as `crs`."""

    NAME = "geoarrow.wkb"

    def __str__(self) -> str:
        return "geometry"

    def spell(self, storage: pa.Array) -> pa.Array:
        return map_distinct(storage, _as_text, TEXT)

    def parse(self, texts: pa.Array) -> pa.Array:
        return self.wrap_array(map_distinct(texts, _as_binary, self.storage_type))


def _as_text(cell: bytes) -> str:
    """What is not a simple feature, such as a curve, is in hexadecimal, as PostGIS shows it."""
    with contextlib.suppress(*_FAILURES):
        text = " ".join(_read_shape(file := io.BytesIO(cell)))
        if file.tell() == len(cell):
            return text
    return cell.hex().upper()


def _read_shape(file: io.BytesIO) -> tuple[str, str]:
    """Its name, and what follows that."""
    order = "><"[file.read(1)[0]]

    def integer() -> int:
        return int(struct.unpack(order + "I", file.read(4))[0])

    flagged = integer()
    thousands, code = divmod(flagged & ~(_POSTGIS_Z | _POSTGIS_M), 1000)
    dimensions = _DIMENSIONS[
        thousands + bool(flagged & _POSTGIS_Z) + 2 * bool(flagged & _POSTGIS_M)
    ]
    name, point = f"{_NAMES[code]} {dimensions}".strip(), f"{order}{2 + len(dimensions)}d"

    def points(count: int) -> list[str]:
        if len(data := file.read(size := count * struct.calcsize(point))) < size:
            raise ValueError
        rows = struct.iter_unpack(point, data)
        return [" ".join(repr(number).removesuffix(".0") for number in row) for row in rows]

    if code == _POINT:
        members = [text for text in points(1) if set(text.split()) != {"nan"}]
    elif code == _LINE:
        members = points(integer())
    elif code == _POLYGON:
        members = [_enclosed(points(integer())) for _ in range(integer())]
    else:
        shapes = (_read_shape(file) for _ in range(integer()))
        members = [" ".join(shape) if code == _COLLECTION else shape[1] for shape in shapes]
    return name, _enclosed(members)


def _enclosed(members: list[str]) -> str:
    return f"({', '.join(members)})" if members else "EMPTY"


def _as_binary(text: str) -> bytes:
    with contextlib.suppress(*_FAILURES):
        if text.startswith(("00", "01")):
            return bytes.fromhex(text)
        words = deque(re.findall(r"[(),]|[^\s(),]+", text.upper()))
        cell = _write_named(words)
        if not words:
            return cell
    raise ValueError("a geometry is like POINT (1 2)")


def _write_named(words: deque[str]) -> bytes:
    code = _CODES[words.popleft()]
    return _write_shape(words, code, words.popleft() if words[0] in _DIMENSIONS else "")


def _write_shape(words: deque[str], code: int, dimensions: str) -> bytes:
    width = 2 + len(dimensions)

    def header(code: int) -> bytes:
        return struct.pack("<BI", 1, code + 1000 * _DIMENSIONS.index(dimensions))

    def point() -> bytes:
        return struct.pack(f"<{width}d", *(float(words.popleft()) for _ in range(width)))

    def counted(write_member: Callable[[], bytes]) -> bytes:
        members = _members(words, write_member)
        return struct.pack("<I", len(members)) + b"".join(members)

    def member() -> bytes:
        if code == _COLLECTION:
            return _write_named(words)
        if code == _MULTIPOINT and words[0] not in ("(", "EMPTY"):  # their brackets are optional
            return header(_POINT) + point()
        return _write_shape(words, code - _MULTIPOINT + _POINT, dimensions)

    if code == _POINT:
        (body,) = _members(words, point) or [struct.pack("<d", math.nan) * width]
    else:
        body = counted({_LINE: point, _POLYGON: lambda: counted(point)}.get(code, member))
    return header(code) + body


def _members(words: deque[str], write_member: Callable[[], bytes]) -> list[bytes]:
    if (word := words.popleft()) == "EMPTY":
        return []
    members: list[bytes] = []
    while word == ("," if members else "("):
        members.append(write_member())
        word = words.popleft()
    if word != ")" or not members:
        raise ValueError
    return members
