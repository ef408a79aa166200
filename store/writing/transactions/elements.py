"""A chunk's elements: decoding and encoding them, comparing them, and masks of them."""

import zlib
from typing import Any

import numpy as np

from fsmount.store.arrays import ChunkIndex, StoredArray, shape_of
from fsmount.store.errors import ConflictError, InexactValueError
from fsmount.store.kv.values import Bytes
from fsmount.store.writing.transactions.changes import DIFFERING


class ClashError(ConflictError):
    """Someone else has changed elements that a commit changes too, since its author read them."""


def clash(array: StoredArray, count: int, position: tuple[int, ...]) -> ClashError:
    where = ", ".join(f"{n}={at}" for n, at in zip(array.description.names, position, strict=True))
    many = f"{count} elements, such as that at" if count > 1 else "1 element, at"
    return ClashError(f"{array.location}: someone else has also changed {many} ({where})")


def first_position(array: StoredArray, index: ChunkIndex, mask: np.ndarray) -> tuple[int, ...]:
    within = np.unravel_index(mask.argmax(), mask.shape) if mask.ndim else ()
    return tuple(part[int(at)] for part, at in zip(array.chunk_box(index), within, strict=True))


def decode(array: StoredArray, index: ChunkIndex, data: Bytes | None) -> np.ndarray:
    """The result may be shared: never write to it."""
    shape = shape_of(array.chunk_box(index))
    if data is None:
        return np.full(shape, array.fill_value, array.dtype)
    with array.blaming(index):
        values = array.decode_chunk(index, data)
    inside: Any = (*map(slice, shape), ...)
    return np.asarray(values[inside], array.dtype, order="C")


def encode(array: StoredArray, index: ChunkIndex, values: np.ndarray) -> Bytes:
    values = np.asarray(values, array.dtype, order="C")
    data = array.encode_chunk(index, values)
    if not array.is_lossless:
        lost = differing(values, decode(array, index, data))
        if lost.any():
            raise InexactValueError(f"the array's codec would change the value {values[lost][0]}")
    return data


def grown_since(
    array: StoredArray, index: ChunkIndex, before: Bytes | None, now: Bytes | None
) -> np.ndarray | None:
    """All of a chunk at the edge, if someone has set values in it beyond the shape that we know."""
    inside = shape_of(array.chunk_box(index))
    if now is None or inside == array.chunk_shape:
        return None
    with array.blaming(index):
        whole = np.array(array.decode_chunk(index, now), array.dtype, order="C")
        earlier = None if before is None else array.decode_chunk(index, before)
    if earlier is None or earlier.shape != whole.shape:
        earlier = np.full(whole.shape, array.fill_value, array.dtype)
    is_theirs = differing(whole, np.asarray(earlier, array.dtype, order="C"))
    is_theirs[tuple(map(slice, inside))] = False
    return whole if is_theirs.any() else None


def encode_within(
    array: StoredArray, index: ChunkIndex, values: np.ndarray, whole: np.ndarray | None
) -> Bytes:
    """With what `grown_since` has found around them, which padding would blank."""
    data = encode(array, index, values)  # which refuses what the codec would change
    if whole is None:
        return data
    whole[tuple(map(slice, values.shape))] = values
    return array.encode_chunk(index, whole)


def differing(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Bit for bit, so NaN equals itself."""
    if first.dtype.hasobject:
        return np.asarray(first != second)
    size = first.itemsize
    bits = np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")
    return np.asarray(first.view(bits) != second.view(bits))


def pack_mask(mask: np.ndarray | None) -> bytes:
    return b"" if mask is None else zlib.compress(np.packbits(mask).data, 1)


def unpack_mask(packed: Bytes, shape: tuple[int, ...]) -> np.ndarray:
    if not packed:
        return np.ones(shape, bool)
    bits = np.frombuffer(zlib.decompress(packed), np.uint8)
    return np.unpackbits(bits, count=int(np.prod(shape))).reshape(shape).view(bool)


def mask_between(packed: Bytes, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return differing(old, new) if packed == DIFFERING else unpack_mask(packed, new.shape)


def same_bytes(first: Bytes | None, second: Bytes | None) -> bool:
    if first is None or second is None or first is second:
        return first is second
    return len(first) == len(second) and bytes(first) == bytes(second)
