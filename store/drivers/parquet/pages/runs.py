"""Levels and dictionary indices: small numbers, stored as repeats and bit-packed groups."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from fsmount.store.drivers.parquet import thrift
from fsmount.store.drivers.parquet.pages import _scan
from fsmount.store.drivers.parquet.pages.stream import Stream

_BATCH = 1 << 15
_LONGEST_STEP_BYTES = 64


class Runs:
    def __init__(self, stored: Stream, width: int) -> None:
        self._decoded = Stream(_decode(stored, width))

    def take(self, count: int) -> np.ndarray:
        return np.frombuffer(self._decoded.take(4 * count), np.uint32)


def encode(numbers: np.ndarray, width: int) -> bytes:
    """As one run."""
    if not len(numbers):
        return b""
    if (first := int(numbers[0])) == numbers.min() == numbers.max():
        return thrift.varint(len(numbers) << 1) + first.to_bytes(4, "little")[: -(-width // 8)]
    groups = -(-len(numbers) // 8)
    if width == 32:
        packed = numbers.astype("<u4")
    else:
        bits = np.empty((len(numbers), width), bool)
        for bit in range(width):
            bits[:, bit] = numbers & 1 << bit
        packed = np.packbits(bits, bitorder="little")
    return thrift.varint(groups << 1 | 1) + packed.tobytes().ljust(groups * width, b"\0")


def _decode(stored: Stream, width: int) -> Iterator[memoryview]:
    left = value = 0
    while True:
        window, target = stored.peek(_LONGEST_STEP_BYTES), np.empty(_BATCH, np.uint32)
        consumed, produced, left, value = _scan.decode_runs(window, width, target, left, value)
        if not (consumed or produced):
            if not (window and left):
                raise pa.ArrowInvalid("a page's levels or indices end too soon")
            # Some writers do not pad the last group.
            _scan.decode_runs(memoryview(bytes(window).ljust(width, b"\0")), width, target, 1, -1)
            consumed, produced = len(window), 8 * len(window) // max(width, 1)
        stored.skip(consumed)
        yield target[:produced].view(np.uint8).data
