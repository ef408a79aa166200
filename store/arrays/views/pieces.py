"""How a view that computes reads its base: in pieces, side by side, within the budget."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fsmount.store.arrays import Array, Indices, Selection, shape_of
from fsmount.store.arrays.array import Origin
from fsmount.store.arrays.selection import split_axis
from fsmount.store.runtime.workers import CORES

T = TypeVar("T")
Place = tuple[Any, ...]
"""Slices that give a part of a selection, and of its result."""

_MOST_REMOTE_PIECES = 16
# Even all of the kernel's requests together hold little in pieces this small.
_UNCOUNTED_BYTES = 128 << 10
# A result larger than a tile is a slab or a Python array, which its caller has to account for.
_MOST_COUNTED_OF_RESULT = 8 << 20


def origin_above(base: Array) -> Origin:
    """Of a view that reserves room to read `base`."""
    return replace(base.origin, nesting=base.origin.nesting + 1)


def reserve(base: Array, nbytes: int) -> contextlib.AbstractContextManager[None]:
    """Room for a piece of `base`, and for what is computed from it."""
    return _reserve(base.origin, "pieces", nbytes)


@contextlib.contextmanager
def new_result(view: Array, base: Array, selection: Selection) -> Iterator[np.ndarray]:
    """Allocated only once there is room, or every reader that waits for a piece would hold one."""
    shape = shape_of(selection)
    nbytes = min(math.prod(shape) * view.dtype.itemsize, _MOST_COUNTED_OF_RESULT)
    with _reserve(base.origin, "results", nbytes):
        yield view.engine.buffers.empty(shape, view.dtype)


def _reserve(origin: Origin, use: str, nbytes: int) -> contextlib.AbstractContextManager[None]:
    # Somebody's function may read any other view, and so wait for the room that we hold.
    if nbytes <= _UNCOUNTED_BYTES or origin.is_computed:
        return contextlib.nullcontext()
    return origin.engine.for_views(use, origin.nesting, origin.is_remote).reserve(nbytes)


def side_by_side(base: Array, nbytes: int) -> int:
    """How many pieces to work on at once, if each reserves `nbytes`."""
    room = base.engine.for_views("pieces", base.origin.nesting, base.origin.is_remote).capacity
    most = _MOST_REMOTE_PIECES if base.origin.is_remote else CORES
    return max(1, min(room // max(nbytes, 1), most))


def for_each(base: Array, work: Callable[[T], object], items: Sequence[T], width: int) -> None:
    waits = base.origin.is_remote
    # Values from the cache say nothing of whether the store is answering.
    base.engine.workers.run_all(work, items, waits=waits, width=width, is_progress=not waits)


def select(selection: Selection, place: Place) -> Selection:
    return tuple(part[at] for part, at in zip(selection, place, strict=True))


def along_chunks(base: Array, selection: Selection, most: int) -> list[Place]:
    """Pieces of at most `most` elements, or else of one chunk. No chunk is in two of them."""
    lengths = list(shape_of(selection))
    per_axis = [[slice(None)] for _ in selection]
    for number, (part, axis) in enumerate(zip(selection, base.working_axes, strict=True)):
        if math.prod(lengths) <= most:
            break
        chunk = axis.chunk if axis.chunk > 1 else _apparent_chunk(base, selection, number)
        step = part.step if isinstance(part, range) else 1
        in_chunk = min(-(-chunk // step), len(part))
        chunks = max(1, most // (math.prod(lengths) // len(part)) // in_chunk)
        start = int(part[0]) - (int(part[0]) + axis.chunk_offset) % chunk
        cells = split_axis(part, chunks * max(chunk, step), -start)
        per_axis[number] = [place for _, _, place in cells]
        lengths[number] = max(place.stop - place.start for place in per_axis[number])
    return list(itertools.product(*per_axis))


def _apparent_chunk(base: Array, selection: Selection, number: int) -> int:
    """An axis that was picked by a list has no grid, though its positions still share chunks."""
    point: list[Indices] = [part[:1] for part in selection]
    one = base.cost(tuple(point))
    point[number] = selection[number]
    chunks = base.cost(tuple(point)).chunks // max(one.chunks, 1)
    across = math.prod(min(axis.chunk, axis.size) for axis in base.description.axes)
    return max(1, min(-(-len(point[number]) // max(chunks, 1)), one.chunk_bytes // across))


def in_c_order(shape: Sequence[int], most: int) -> list[Place]:
    """Runs of at most `most` elements."""
    per_axis = []
    for axis, size in enumerate(shape):
        length = max(1, most // math.prod(shape[axis + 1 :]))
        per_axis.append([slice(start, start + length) for start in range(0, size, length)])
    return list(itertools.product(*per_axis))
