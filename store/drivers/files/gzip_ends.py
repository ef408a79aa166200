"""Whether a gzip stream is cut short, as far as its last bytes can tell."""

import contextlib
import struct
import zlib
from typing import Any

from fsmount.store.drivers.files.decoders import Gzip
from fsmount.store.errors import CorruptDataError, MetadataError

_TAIL_BYTES = 66 << 10
"""Enough for a whole member from bgzip, or from a data.nii.gz."""
_MEMBER_START = b"\x1f\x8b\x08"
_MOST_DECODED_BYTES, _PIECE_BYTES = 64 << 20, 1 << 20


def notes_on_end(file: Any, stream: range, length: int, spare: int) -> tuple[str, ...]:
    """Raises `MetadataError` if `stream` is known not to hold the `length` bytes that it should.

    gzip ends with the length of its last member. Another length may thus only mean that there are
    several, so a stream that is quick to decode is tried, and a longer one gets a note.
    """

    def read(start: int, stop: int) -> bytes:
        file.seek(start)
        return bytes(file.read(max(0, min(stop, stream.stop) - start)))

    stated = int.from_bytes(read(max(0, stream.stop - 4), stream.stop), "little")
    if stated == length % 2**32:
        return ()
    tail = read(max(stream.start, stream.stop - _TAIL_BYTES), stream.stop)
    if length > _MOST_DECODED_BYTES:
        is_padded = struct.pack("<I", length % 2**32) in tail
        if is_padded or (stated - length) % 2**32 <= spare or _has_last_member(tail):
            return ()
        return ("it is probably cut short: its gzip stream does not end with the length it needs",)
    if len(tail) < len(stream) and _has_last_member(tail):
        return ()
    decoder = Gzip(stream.start)
    try:
        while decoder.position <= length + spare and decoder.take(read, _PIECE_BYTES):
            pass
    except CorruptDataError as error:
        raise MetadataError(str(error)) from None
    if decoder.position < length:
        raise MetadataError(f"it is cut short: it has {decoder.position} of {length} decoded bytes")
    return ()


def _has_last_member(tail: bytes) -> bool:
    """A short one, that is whole and ends where the file does."""
    if (start := tail.rfind(_MEMBER_START)) >= 0:
        with contextlib.suppress(zlib.error):
            state = zlib.decompressobj(16 + zlib.MAX_WBITS)
            state.decompress(tail[start:], _PIECE_BYTES)
            return state.eof and not state.unused_data.strip(b"\0")
    return False
