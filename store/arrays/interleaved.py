"""Fetching from shards in which the chunks of a layer do not lie side by side.

zarr-python and Neuroglancer write a shard's chunks along a Morton curve. A layer of them would take
a request for each chunk, whereas an aligned block of neighbours is one stretch of the shard.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from fsmount.store.arrays.description import Axis
from fsmount.store.arrays.selection import Indices, Overlap, Selection, simplify
from fsmount.store.kv.values import ByteRange

BLOCK_CHUNKS = 4
"""Along each axis."""
LARGEST_CHUNK_BYTES = 256 << 10
"""A larger chunk costs more to carry than to ask for."""


def to_whole_blocks(selection: Selection, within: Selection, axes: Sequence[Axis]) -> Selection:
    """All of `within` that lies in the blocks from the first to the last under `selection`."""
    return tuple(map(_widened, selection, within, axes))


def judge(
    locate: Callable[[list[tuple[int, ...]]], Sequence[object]],
    wanted: Sequence[Sequence[Overlap]],
    around: Sequence[Sequence[Overlap]],
) -> bool | None:
    """Whether a block takes no more requests than its wanted part. None if this one cannot tell."""
    part, block = (
        [place for place in locate(list(_first_block(each))) if isinstance(place, ByteRange)]
        for each in (wanted, around)
    )
    return _stretches(block) <= _stretches(part) if 0 < len(part) < len(block) else None


def _first_block(per_axis: Sequence[Sequence[Overlap]]) -> Iterator[tuple[int, ...]]:
    """The indices of those chunks that share a block with the first."""
    numbers = [[overlap[0] for overlap in axis[:BLOCK_CHUNKS]] for axis in per_axis]
    return itertools.product(
        *([n for n in axis if n // BLOCK_CHUNKS == axis[0] // BLOCK_CHUNKS] for axis in numbers)
    )


def _stretches(ranges: Sequence[ByteRange]) -> int:
    spans = sorted((key, part.start, part.stop) if part else (key, 0, 0) for key, part, _ in ranges)
    pairs = itertools.pairwise(spans)
    return len(spans) - sum((a[0], a[2]) == (b[0], b[1]) for a, b in pairs)


def _widened(part: Indices, within: Indices, axis: Axis) -> Indices:
    block, offset = BLOCK_CHUNKS * axis.chunk, axis.chunk_offset
    start = (int(part[0]) + offset) // block * block - offset
    stop = ((int(part[-1]) + offset) // block + 1) * block - offset
    if isinstance(within, range):
        first, last = (max(0, -((within.start - end) // within.step)) for end in (start, stop))
        return within[first:last]
    return simplify(within[(start <= within) & (within < stop)])
