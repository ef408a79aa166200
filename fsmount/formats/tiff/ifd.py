"""TIFF directories, classic and BigTIFF, for any number of planes."""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fsmount.formats.layout import Content, Generated, Literal

BYTE, ASCII, SHORT, LONG, RATIONAL, DOUBLE, LONG8, IFD8 = 1, 2, 3, 4, 5, 12, 16, 18
_ITEM_FORMATS = {SHORT: "H", LONG: "I", RATIONAL: "I", LONG8: "Q", IFD8: "Q"}
_SAMPLE_FORMATS = {"u": 1, "i": 2, "f": 3, "c": 6}


@dataclass(frozen=True)
class TagValues:
    """A tag's values that lie elsewhere in the file. They must not fit in its entry."""

    count: int
    address: int


@dataclass(frozen=True)
class Packed:
    """A tag's values, in the file's byte order."""

    count: int
    data: bytes


Tags = dict[int, tuple[int, bytes | Sequence[int] | TagValues | Packed]]
"""Each tag's type and values, by its code. A second tag of one code has `AGAIN` added to it."""
AGAIN = 1 << 16

PackPlane = Callable[[int, int, int], bytes]
"""A plane's directories, given its number, their address and that of the next plane's."""


@dataclass(frozen=True)
class Variant:
    header: bytes
    """It points at the byte that follows it."""
    count_format: str
    address_format: str
    order: str = "<"

    @functools.cached_property
    def number(self) -> struct.Struct:
        """Of a directory's entries."""
        return struct.Struct(self.order + self.count_format)

    @functools.cached_property
    def word(self) -> struct.Struct:
        return struct.Struct(self.order + self.address_format)

    @functools.cached_property
    def entry(self) -> struct.Struct:
        """A tag's code, type and count, and its values or their address."""
        return struct.Struct(f"{self.order}HH{self.address_format}{self.word.size}s")

    def first_address(self, header: bytes) -> int:
        return self.word.unpack_from(header, len(self.header) - self.word.size)[0]

    def directory(self, tags: Tags, address: int, following: int) -> bytes:
        """The entries, then the values that are too long for them."""
        word, entry, parts = self.word, self.entry, [self.number.pack(len(tags))]
        long_start = address + len(parts[0]) + entry.size * len(tags) + word.size
        long_values = b""
        for code, (kind, values) in sorted(tags.items(), key=lambda tag: tag[0] % AGAIN):
            if isinstance(values, TagValues):
                count, field = values.count, word.pack(values.address)
            elif isinstance(values, Packed):
                count, field = values.count, values.data
            else:
                count = len(values) // 2 if kind == RATIONAL else len(values)
                field = _pack(kind, values, self.order)
            if len(field) > word.size:
                data, field = field, word.pack(long_start + len(long_values))
                long_values += data + bytes(len(data) % 2)
            parts.append(entry.pack(code % AGAIN, kind, count, field))
        return b"".join([*parts, word.pack(following), long_values])

    def chain(self, planes: int, pack: PackPlane) -> list[Content]:
        """The header and every plane's directories, rendered as they are read.

        From plane 1 on, `pack` must give bytes of one length, in which every field that varies
        grows evenly with the plane's number.
        """
        start = len(self.header)
        first = pack(0, start, 0)
        if planes == 1:
            return [Literal(self.header + first)]
        second = start + len(first)
        size = len(pack(1, second, 0))

        def packed(plane: int) -> bytes:
            address = second + (plane - 1) * size
            return pack(plane, address, address + size if plane < planes - 1 else 0)

        @functools.cache
        def progression() -> tuple[int, int]:
            """Read as one long integer, a plane's bytes grow evenly too."""
            one, two = (int.from_bytes(packed(plane), "little") for plane in (1, 2))
            return one, two - one

        def quickly_packed(plane: int) -> bytes:
            if plane < 3 or plane == planes - 1:
                return packed(plane)
            one, step = progression()
            return (one + (plane - 1) * step).to_bytes(size, "little")

        def render(begin: int, end: int) -> bytes:
            numbers = range(1 + begin // size, 1 - (-end // size))
            return b"".join(map(quickly_packed, numbers))[begin % size :][: end - begin]

        rest = Generated((planes - 1) * size, render, is_instant=True)
        return [Literal(self.header + pack(0, start, second)), rest]


CLASSIC = Variant(b"II*\0" + struct.pack("<I", 8), "H", "I")
BIG = Variant(b"II+\0" + struct.pack("<HHQ", 8, 0, 16), "Q", "Q")
VARIANTS = {
    each.header[:4]: each
    for each in (
        *(CLASSIC, BIG),
        Variant(b"MM\0*" + struct.pack(">I", 8), "H", "I", ">"),
        Variant(b"MM\0+" + struct.pack(">HHQ", 8, 0, 16), "Q", "Q", ">"),
    )
}
"""By a file's first four bytes."""


def image_tags(height: int, width: int, samples: int, dtype: np.dtype) -> Tags:
    """What every uncompressed image has, in strips or in tiles."""
    return {
        254: (LONG, [0]),
        256: (LONG, [width]),
        257: (LONG, [height]),
        258: (SHORT, [8 * dtype.itemsize] * samples),
        259: (SHORT, [1]),  # uncompressed
        262: (SHORT, [2 if samples == 3 else 1]),  # RGB, or black is zero
        277: (SHORT, [samples]),
        339: (SHORT, [_SAMPLE_FORMATS[dtype.kind]] * samples),
    }


def _pack(kind: int, values: bytes | Sequence[int], order: str) -> bytes:
    if isinstance(values, bytes):
        return values
    return struct.pack(f"{order}{len(values)}{_ITEM_FORMATS[kind]}", *values)
