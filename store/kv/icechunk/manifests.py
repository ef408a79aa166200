"""Where virtual chunks point. The library would follow a reference, but does not show it.

Snapshots and manifests are FlatBuffers. Fields are numbered as in the format's own schemas.
"""

import bisect
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import zstandard

from fsmount.store.errors import CorruptDataError
from fsmount.store.kv.values import Bytes

_HEADER_BYTES = 39  # the last says whether zstd follows
_MOST_BYTES, _LONGEST_LOCATION = 2 << 30, 1 << 16
_BASE32 = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
DAMAGE = struct.error, IndexError, ValueError, zstandard.ZstdError
"""What the functions here raise for a damaged file."""


class VirtualChunk(NamedTuple):
    location: str
    offset: int
    length: int
    etag: str
    modified: int
    """In seconds, or 0. The file must be no newer."""


class Manifests(NamedTuple):
    """Of one array."""

    node: bytes
    extents: dict[str, list[range]]
    """By each manifest's name, the chunks that it covers along each axis."""

    def covering(self, index: Sequence[int]) -> str | None:
        fitting = (
            name for name, box in self.extents.items() if all(map(range.__contains__, box, index))
        )
        return next(fitting, None)


class _Table(NamedTuple):
    data: bytes
    at: int

    @classmethod
    def behind(cls, data: bytes, pointer: int) -> "_Table":
        return cls(data, pointer + struct.unpack_from("<I", data, pointer)[0])

    def field(self, number: int) -> int:
        """Its address, or 0 if it is absent."""
        fields = self.at - struct.unpack_from("<i", self.data, self.at)[0]
        if 4 + 2 * number >= struct.unpack_from("<H", self.data, fields)[0]:
            return 0
        (offset,) = struct.unpack_from("<H", self.data, fields + 4 + 2 * number)
        return offset and self.at + offset

    def fixed(self, number: int, size: int) -> bytes:
        return self.data[at : at + size] if (at := self.field(number)) else bytes(size)

    def integer(self, number: int, size: int) -> int:
        return int.from_bytes(self.fixed(number, size), "little")

    def vector(self, number: int, item_size: int) -> range:
        """The addresses of its items."""
        if not (at := self.field(number)):
            return range(0)
        start = self.behind(self.data, at).at + 4
        stop = start + item_size * struct.unpack_from("<I", self.data, start - 4)[0]
        if stop > len(self.data):
            raise ValueError("it is cut short")
        return range(start, stop, item_size)

    def text(self, number: int) -> bytes:
        items = self.vector(number, 1)
        return self.data[items.start : items.stop]

    def words(self, number: int, per_item: int = 1) -> tuple[int, ...]:
        items = self.vector(number, 4 * per_item)
        return struct.unpack_from(f"<{len(items) * per_item}I", self.data, items.start)

    def tables(self, number: int) -> list["_Table"]:
        return [self.behind(self.data, pointer) for pointer in self.vector(number, 4)]

    def search(self, number: int, key: Callable[["_Table"], Any], wanted: Any) -> "_Table | None":
        """Among tables that are sorted by `key`."""
        pointers = self.vector(number, 4)
        at = bisect.bisect_left(pointers, wanted, key=lambda p: key(self.behind(self.data, p)))
        found = self.behind(self.data, pointers[at]) if at < len(pointers) else None
        return found if found and key(found) == wanted else None


def unpacked(stored: Bytes) -> bytes:
    body = bytes(stored[_HEADER_BYTES:])
    if not stored[_HEADER_BYTES - 1]:
        return body
    pieces, reader = bytearray(), zstandard.ZstdDecompressor().stream_reader(body)
    while piece := reader.read(1 << 20):
        pieces += piece
        if len(pieces) > _MOST_BYTES:
            raise CorruptDataError("it is larger than a FlatBuffer can be")
    return bytes(pieces)


def arrays_in(snapshot: bytes) -> dict[str, Manifests]:
    """By path."""
    found = {}
    for node in _Table.behind(snapshot, 0).tables(2):
        if node.integer(3, 1) == 1:  # the kind of a union takes a field, before its value
            extents = {}
            for manifest in _Table.behind(snapshot, node.field(4)).tables(2):
                ends = manifest.words(1, per_item=2)
                extents[_spell(manifest.fixed(0, 12))] = [*map(range, ends[::2], ends[1::2])]
            found[node.text(1).decode().strip("/")] = Manifests(node.fixed(0, 8), extents)
    return found


def find(manifest: bytes, node: bytes, index: tuple[int, ...]) -> VirtualChunk | None:
    """None unless that chunk of that array is virtual."""
    top = _Table.behind(manifest, 0)
    array = top.search(1, lambda each: each.fixed(0, 8), node)
    if not (chunk := array and array.search(1, lambda each: each.words(0), index)):
        return None
    location = chunk.text(5)
    if packed := chunk.text(8):
        dictionary = zstandard.ZstdCompressionDict(top.text(2)) if top.text(2) else None
        reader = zstandard.ZstdDecompressor(dictionary).stream_reader(packed)
        location = reader.read(_LONGEST_LOCATION)
    place = chunk.integer(2, 8), chunk.integer(3, 8)
    checks = chunk.text(6).decode(), chunk.integer(7, 4)
    return VirtualChunk(location.decode(), *place, *checks) if location else None


def _spell(name: bytes) -> str:
    """Twelve bytes in Crockford's base 32, as files are named."""
    number = int.from_bytes(name) << 4
    return "".join(_BASE32[number >> shift & 31] for shift in range(95, -1, -5))
