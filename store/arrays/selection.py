"""Index arithmetic. Pure: nothing here reads anything."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Indices = range | np.ndarray
"""Positions along one axis."""

Selection = tuple[Indices, ...]
"""The outer product of one non-empty, strictly ascending `Indices` per axis."""

Box = tuple[range, ...]
"""A selection without gaps."""


def everything(shape: Sequence[int]) -> Box:
    return tuple(range(size) for size in shape)


def shape_of(selection: Selection) -> tuple[int, ...]:
    return tuple(map(len, selection))


def as_array(indices: Indices) -> np.ndarray:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return indices


def simplify(indices: np.ndarray) -> Indices:
    """A range if the indices are evenly spaced."""
    first = int(indices[0])
    step = int(indices[1]) - first if len(indices) > 1 else 1
    if step and (np.diff(indices) == step).all():
        return range(first, first + step * len(indices), step)
    return indices


def compose(outer: Indices, inner: Indices) -> Indices:
    """`outer[inner]`."""
    if isinstance(outer, range):
        if isinstance(inner, range):
            start, step = outer[inner[0]], outer.step * inner.step if len(inner) > 1 else 1
            return range(start, start + step * len(inner), step)
        return simplify(outer.start + outer.step * inner)
    return simplify(outer[as_array(inner)])


def as_index(parts: Sequence[slice | np.ndarray], shape: Sequence[int]) -> Any:
    """A NumPy index that takes each part along its own axis of an array of `shape`."""
    if sum(not isinstance(part, slice) for part in parts) <= 1:
        return (*parts, ...)
    pairs = zip(parts, shape, strict=True)
    return np.ix_(*(np.arange(*p.indices(n)) if isinstance(p, slice) else p for p, n in pairs))


Overlap = tuple[int, slice | np.ndarray, slice]
"""A cell's number, the selected positions within it, and where they lie in the selection."""


def split_axis(indices: Indices, cell: int, offset: int = 0) -> list[Overlap]:
    """Share `indices` out over cells of `cell` positions; the first is `offset` short."""
    overlaps: list[Overlap] = []
    done, count = 0, len(indices)
    while done < count:
        first = int(indices[done])
        number = (first + offset) // cell
        start, stop = max(0, number * cell - offset), (number + 1) * cell - offset
        within: slice | np.ndarray
        if isinstance(indices, range):
            end = min(count, done - (first - stop) // indices.step)
            within = slice(first - start, indices[end - 1] + 1 - start, indices.step)
        else:
            end = int(np.searchsorted(indices, stop))
            within = indices[done:end] - start
        overlaps.append((number, within, slice(done, end)))
        done = end
    return overlaps


Batch = tuple[list[Overlap], ...]
"""A box of cells, as some overlaps of each axis."""


def in_batches(
    per_axis: Sequence[list[Overlap]], per_shard: Sequence[int], most: int
) -> list[Batch]:
    """Of at most `most` cells: first those of one shard, which are neighbours, then along rows."""
    if math.prod(map(len, per_axis)) <= most:
        return [tuple(per_axis)]
    steps, taken = [1] * len(per_axis), [1] * len(per_axis)
    for ceilings in (per_shard, [most] * len(per_axis)):
        for axis in reversed(range(len(per_axis))):
            room = most // (math.prod(taken) // taken[axis])
            steps[axis] = max(steps[axis], min(room, ceilings[axis]) // steps[axis] * steps[axis])
            taken[axis] = min(steps[axis], len(per_axis[axis]))
    return list(itertools.product(*map(_in_runs, per_axis, steps)))


def _in_runs(overlaps: list[Overlap], step: int) -> list[list[Overlap]]:
    return [list(run) for _, run in itertools.groupby(overlaps, lambda each: each[0] // step)]


def cell_range(number: int, cell: int, offset: int, size: int) -> range:
    return range(max(0, number * cell - offset), min(size, (number + 1) * cell - offset))


def boxes_of_run(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The few boxes that cover C-order elements `start` to `stop`, in that order."""
    if not shape:
        yield ()
        return
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        box = []
        rest = start
        for size, stride in zip(shape, strides, strict=True):
            index, rest = divmod(rest, stride)
            if rest == 0 and stop - start >= stride:
                count = min(size - index, (stop - start) // stride)
                box.append(range(index, index + count))
                start += count * stride
                break
            box.append(range(index, index + 1))
        yield (*box, *map(range, shape[len(box) :]))


def overlaps_of(
    per_axis: Sequence[Sequence[Overlap]],
) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...], tuple[Any, ...]]]:
    """Every combination of per-axis overlaps, as (cell index, within it, within the selection)."""
    columns = [[[overlap[field] for overlap in axis] for axis in per_axis] for field in range(3)]
    combinations: list[Any] = [itertools.product(*column) for column in columns]
    return zip(*combinations, strict=True)


def share(total: int, index: int, count: int) -> range:
    """One of `count` runs that cover `total`. The longer ones come first."""
    length, extra = divmod(total, count)
    start = index * length + min(index, extra)
    return range(start, start + length + (index < extra))
