"""Choosing the shape of chunks, and cutting an array into blocks of whole ones."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from fsmount.store.arrays.description import Axis, Description, Role, check_limits
from fsmount.store.arrays.selection import Box, cell_range
from fsmount.store.errors import MetadataError, ViewError

_CHUNK_ELEMENTS = 64**3
Extents = Sequence[int] | Mapping[str, int]
"""One number for all space axes, one for each axis, or some by axis name."""


def grow(
    unit: Sequence[int], shape: Sequence[int], fits: Callable[[Sequence[int]], bool]
) -> tuple[int, ...]:
    """`unit`, doubled along the fastest axes first for as long as it `fits`."""
    block = list(unit)
    for axis in reversed(range(len(block))):
        while block[axis] < shape[axis]:
            larger = [*block[:axis], 2 * block[axis], *block[axis + 1 :]]
            if not fits([*map(min, larger, shape)]):
                return tuple(block)
            block = larger
    return tuple(block)


def spans_of_blocks(description: Description, most_bytes: int) -> list[list[range]]:
    """For each axis, where blocks of at most `most_bytes`, or else of one chunk, lie along it."""
    axes, most = description.axes, most_bytes // max(1, description.dtype.itemsize)
    shape = [axis.size + axis.chunk_offset for axis in axes]
    block = grow([axis.chunk for axis in axes], shape, lambda sizes: math.prod(sizes) <= most)
    return list(map(_spans, axes, block))


def blocks(description: Description, most_bytes: int) -> Iterator[Box]:
    """In C order. An empty array has none."""
    if 0 not in description.shape:
        yield from itertools.product(*spans_of_blocks(description, most_bytes))


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(part.start, part.stop) for part in box)


def _spans(axis: Axis, length: int) -> list[range]:
    count = max(1, -(-(axis.size + axis.chunk_offset) // length))
    return [cell_range(number, length, axis.chunk_offset, axis.size) for number in range(count)]


def extents(
    given: Extents | None, axes: Sequence[Axis], usual: Sequence[int], what: str, least: int = 1
) -> tuple[int, ...]:
    names = [axis.name for axis in axes]
    if given is None or isinstance(given, Mapping):
        by_name = dict(given or {})
    elif len(given) == len(axes):
        by_name = dict(zip(names, given, strict=True))
    elif len(given) == 1:
        by_name = {axis.name: given[0] for axis in axes if axis.role is Role.SPACE}
    else:
        raise ViewError(f"{what}: give one size, or one for each of {', '.join(names)}")
    for name, size in by_name.items():
        if name not in names:
            raise ViewError(f"{what}: there is no axis {name!r}; the axes are {', '.join(names)}")
        if size < least:
            raise ViewError(f"{what}: sizes must be {least} or more")
    return tuple(by_name.get(name, size) for name, size in zip(names, usual, strict=True))


def default_chunks(axes: Sequence[Axis]) -> tuple[int, ...]:
    """Cubes in space; time points and channels apart, unless they are the fastest axis."""
    chunks = [1] * len(axes)
    shared = [i for i, axis in enumerate(axes) if axis.role is Role.SPACE or i == len(axes) - 1]
    room = _CHUNK_ELEMENTS
    for left, position in reversed(list(enumerate(sorted(shared, key=lambda i: -axes[i].size), 1))):
        edge = 1 << (room.bit_length() - 1) // left
        chunks[position] = max(1, min(axes[position].size, edge))
        room //= chunks[position]
    return tuple(chunks)


def chunks_for(description: Description, given: Extents | None) -> tuple[int, ...]:
    chunks = extents(given, description.axes, default_chunks(description.axes), "chunks")
    try:
        check_limits(description.shape, chunks, description.dtype.itemsize)
    except MetadataError as error:
        raise ViewError(str(error)) from None
    return chunks
