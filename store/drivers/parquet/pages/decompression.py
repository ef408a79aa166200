"""Decompressing a page a piece at a time."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from fsmount.store.drivers.parquet import thrift
from fsmount.store.drivers.parquet.pages import _scan
from fsmount.store.drivers.parquet.pages.stream import Stream
from fsmount.store.kv.values import Bytes

PIECE_BYTES = 256 << 10
CODECS = frozenset({"UNCOMPRESSED", "SNAPPY", "GZIP", "BROTLI", "ZSTD"})
_SNAPPY_HISTORY_BYTES = 64 << 10
_LONG_LITERAL = bytes([63 << 2])


class _File:
    closed = False

    def __init__(self, stream: Stream) -> None:
        self.read = stream.read

    def close(self) -> None:
        pass


def decompress(codec: str, stored: Stream, again: Callable[[], Bytes]) -> Iterator[Bytes]:
    """`again` gives all of `stored` at once."""
    if codec == "SNAPPY":
        yield from _snappy(stored, again)
    elif codec == "UNCOMPRESSED":
        while piece := stored.read(len(stored.peek(1))):
            yield piece
    else:
        source = pa.CompressedInputStream(pa.PythonFile(_File(stored), mode="r"), codec.lower())
        while data := source.read(PIECE_BYTES):
            yield data


def _snappy(stored: Stream, again: Callable[[], Bytes]) -> Iterator[Bytes]:
    """The library takes only whole messages, so each run of elements is made into one.

    It starts with a literal of the output so far, as far back as Google's compressor refers.
    """
    preamble = thrift.Reader(bytes(stored.peek(10)[:10]).ljust(10, b"\0"))
    total, done = preamble.varint(), 0
    stored.skip(preamble.position)
    history: Bytes = b""
    wanted = PIECE_BYTES
    while done < total:
        window = stored.peek(wanted)
        consumed, produced = _scan.snappy_elements(window, PIECE_BYTES)
        if not produced:
            if len(window) < wanted:
                raise pa.ArrowInvalid("a compressed page ends too soon")
            wanted = 2 * len(window)  # one long literal
            continue
        size, wanted = len(history) + produced, 1 + _SNAPPY_HISTORY_BYTES
        opening = _LONG_LITERAL + (len(history) - 1).to_bytes(4, "little") if history else b""
        message = b"".join((thrift.varint(size), opening, history, stored.take(consumed)))
        try:
            output = memoryview(pa.decompress(message, size, "snappy")).cast("B")
        except OSError:  # the format allows references further back
            yield memoryview(pa.decompress(again(), total, "snappy")).cast("B")[done:]
            return
        yield output[len(history) :]
        history, done = output[-_SNAPPY_HISTORY_BYTES:], done + produced
