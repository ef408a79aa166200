"""A file as gzip, with a size that is known and any range readable."""

import struct

from isal.isal_zlib import crc32

from fsmount.formats.layout import Layout
from fsmount.store.kv.values import Bytes

_MEMBER_START = b"\x1f\x8b\x08\0\0\0\0\0\0\xff\x01"
"""No name and no time, and then the mark of a last block that is stored as it is."""
_PAYLOAD_BYTES = 0xFFFF
_MEMBER_BYTES = len(_MEMBER_START) + 4 + _PAYLOAD_BYTES + 8


class _Members:
    """Each has a checksum of its own, so that no read needs the whole file."""

    def __init__(self, plain: Layout) -> None:
        self._plain = plain
        self.size = plain.size + -(-plain.size // _PAYLOAD_BYTES) * (_MEMBER_BYTES - _PAYLOAD_BYTES)

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes | None:
        first, end = start // _MEMBER_BYTES, -(-stop // _MEMBER_BYTES)
        last_byte = min(end * _PAYLOAD_BYTES, self._plain.size)
        if (data := self._plain.read(first * _PAYLOAD_BYTES, last_byte, wait=wait)) is None:
            return None
        parts: list[Bytes] = []
        for at in range(0, len(data), _PAYLOAD_BYTES):
            size = len(payload := memoryview(data)[at : at + _PAYLOAD_BYTES])
            lengths = struct.pack("<2H", size, size ^ 0xFFFF)
            parts += [_MEMBER_START, lengths, payload, struct.pack("<2I", crc32(payload), size)]
        return b"".join(parts)[start - first * _MEMBER_BYTES : stop - first * _MEMBER_BYTES]


class Gzipped(Layout):
    def __init__(self, plain: Layout) -> None:
        super().__init__(_Members(plain), also_reads=plain.also_reads)
        self._plain = plain

    @property
    def headers(self) -> list[bytes]:
        return self._plain.headers
