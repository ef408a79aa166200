"""Telling that a chunk is about to change, without decoding it.

Blosc shuffles the first bytes of all elements together, and stores a run that does not compress as
it is. In measured data those are noise, so a few of them show that the values differ.
"""

import struct

import numpy as np

from fsmount.store.arrays import ChunkIndex, StoredArray
from fsmount.store.arrays.fetched import Kernel
from fsmount.store.kv.values import Bytes

# Version, the codec's version, flags, element size, sizes of all, of a block and as stored, and
# where the first block starts.
_HEADER = struct.Struct("<4B4I")
_SHUFFLED, _COPIED, _BIT_SHUFFLED, _NOT_SPLIT = 1, 2, 4, 16
_MOST_SPLITS, _SHORTEST_SPLIT = 16, 128
_SAMPLE = 64
HEAD = slice(0, 4096)
"""Enough of a chunk for that."""


def can_peek(array: StoredArray) -> bool:
    return array.kernel == Kernel("blosc")


def surely_differs(array: StoredArray, index: ChunkIndex, data: Bytes, values: np.ndarray) -> bool:
    """False says nothing. `data` may be only its start. `values` are all of it, in C order."""
    if not can_peek(array) or not (given := array.kernel_input(index, data)):
        return False
    frame, shape = given
    if shape != values.shape or len(frame) < _HEADER.size:
        return False
    _, _, flags, width, nbytes, block, _, start = _HEADER.unpack_from(frame)
    if flags & (_SHUFFLED | _COPIED | _BIT_SHUFFLED | _NOT_SPLIT) != _SHUFFLED:
        return False
    if not (
        0 < width <= _MOST_SPLITS and _SHORTEST_SPLIT * width <= block <= nbytes == values.nbytes
    ):
        return False
    is_at_hand = start + 4 + _SAMPLE <= len(frame)
    if not is_at_hand or int.from_bytes(frame[start : start + 4], "little") != block // width:
        return False
    ours = values.reshape(-1).view(np.uint8)[: _SAMPLE * width : width]
    return bytes(frame[start + 4 : start + 4 + _SAMPLE]) != ours.tobytes()
