"""Which ids a label array holds, how many voxels each has, and where they lie."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fsmount.store.arrays import Array, everything
from fsmount.store.arrays.array import first_element, is_uniform
from fsmount.store.arrays.views import pieces
from fsmount.store.errors import ViewError
from fsmount.store.reading.served import expire_outdated

MOST_VOXELS = 1 << 30
MOST_FETCHED_BYTES = 16 << 30
MOST_CHUNKS = 1 << 15
_MOST_IDS = 1 << 24  # float32 counts no further
_MEMORY_FOR_EACH_ID = 1024
_PIECE_ELEMENTS, _RUN_ELEMENTS = 1 << 20, 1 << 17
_TEMPORARY_BYTES = 96  # for each element of a run, if no two neighbours are alike
_QUICK_SECONDS = 0.25


class TooManyIdsError(ViewError):
    """Known only once the values have been read."""


@dataclass(frozen=True, eq=False)
class Census:
    """Of every id but 0, in rising order."""

    ids: np.ndarray
    voxels: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    """For each id, its last position along each axis."""

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.ids, self.voxels, self.lowest, self.highest))


class _Counted(NamedTuple):
    census: Census | None
    """None if there are too many ids, which is as costly to find out and so is kept too."""
    seconds: float


def crop_to_count(array: Array) -> dict[str, int]:
    """The lengths to which axes must be cut before it can be counted. Fetches nothing."""
    sizes = list(array.shape)
    while max(sizes, default=1) > 1 and not _is_small_enough(array, sizes):
        longest = sizes.index(max(sizes))
        sizes[longest] = 1 << (sizes[longest] - 1).bit_length() - 1
    axes = zip(array.description.axes, sizes, strict=True)
    return {axis.name: size for axis, size in axes if size < axis.size}


def _is_small_enough(array: Array, sizes: Sequence[int]) -> bool:
    if not 0 < math.prod(sizes) <= MOST_VOXELS:
        return 0 in sizes
    cost = array.cost(everything(sizes))
    return cost.chunks <= MOST_CHUNKS and cost.chunks * cost.chunk_bytes <= MOST_FETCHED_BYTES


def census_of(array: Array, max_age: float) -> Census:
    """Reads all of it, or sees that no chunk has changed since it was last read."""
    engine, origin, key = array.engine, array.origin, ("census", array.key)
    most = min(_MOST_IDS, engine.memory // _MEMORY_FOR_EACH_ID)
    # One open takes several lookups, and a slow count must not be repeated for each.
    earlier = engine.cache.get_nowait(key, not_before=-math.inf)
    grace = 2 * earlier.seconds if earlier and earlier.seconds > _QUICK_SECONDS else 0
    engine.expire(origin.sources, older_than=max_age + grace)
    expire_outdated(origin.generations)

    def count() -> _Counted:
        started = time.monotonic()
        try:
            return _Counted(_count(array, most), time.monotonic() - started)
        except TooManyIdsError:
            return _Counted(None, time.monotonic() - started)

    def size(counted: _Counted) -> int:
        return counted.census.nbytes if counted.census else 0

    census = engine.cache.get(key, count, not_before=array.not_before(), size=size).census
    if census is None:
        raise TooManyIdsError(f"it has more than {most:,} ids")
    return census


def _count(array: Array, most_ids: int) -> Census:
    rank, whole, lock = len(array.shape), everything(array.shape), threading.Lock()
    nowhere = np.empty((0, rank), np.int64)
    parts = [Census(np.empty(0, array.dtype), np.empty(0, np.int64), nowhere, nowhere)]

    def add(part: Census) -> None:
        """Parts are joined once they outweigh the total, so that the work stays linear."""
        with lock:
            parts.append(part)
            if len(parts) > 256 or sum(len(each.ids) for each in parts) > 2 * len(parts[0].ids):
                parts[:] = [_joined(parts)]
            if len(parts[0].ids) > most_ids:
                raise TooManyIdsError

    def count(place: pieces.Place) -> None:
        box = pieces.select(whole, place)
        corner = np.array([part[0] for part in box], np.int64)
        with pieces.reserve(array, weight(math.prod(map(len, box)))):
            values = array.read(box)
            if is_uniform(values) and not first_element(values):
                return
            for run in pieces.in_c_order(values.shape, _RUN_ELEMENTS):
                add(_of_block(values[run], corner + [along.start for along in run]))

    def weight(elements: int) -> int:
        return elements * array.dtype.itemsize + min(elements, _RUN_ELEMENTS) * _TEMPORARY_BYTES

    if 0 not in array.shape:
        places = pieces.along_chunks(array, whole, _PIECE_ELEMENTS)
        pieces.for_each(array, count, places, pieces.side_by_side(array, weight(_PIECE_ELEMENTS)))
    if len((census := _joined(parts)).ids) > most_ids:
        raise TooManyIdsError
    return census


def _of_block(values: np.ndarray, corner: np.ndarray) -> Census:
    """By stretches of one id along the last axis, of which a segmentation has few."""
    flat = values.reshape(-1)
    is_first = np.empty(flat.size, bool)
    np.not_equal(flat[1:], flat[:-1], out=is_first[1:])
    is_first[:: values.shape[-1]] = True
    starts = np.flatnonzero(is_first)
    lengths = np.diff(starts, append=flat.size)
    is_object = flat[starts] != 0
    starts, lengths = starts[is_object], lengths[is_object]
    lowest = np.stack(np.unravel_index(starts, values.shape), axis=1) + corner
    highest = lowest.copy()
    highest[:, -1] += lengths - 1
    return _by_id(flat[starts], lengths, lowest, highest)


def _joined(parts: Sequence[Census]) -> Census:
    columns = zip(*((p.ids, p.voxels, p.lowest, p.highest) for p in parts), strict=True)
    return _by_id(*map(np.concatenate, columns))


def _by_id(ids: np.ndarray, voxels: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> Census:
    order = np.argsort(ids, kind="stable")
    distinct, firsts = np.unique(ids[order], return_index=True)
    return Census(
        distinct,
        np.add.reduceat(voxels[order], firsts),
        np.minimum.reduceat(lowest[order], firsts),
        np.maximum.reduceat(highest[order], firsts),
    )
