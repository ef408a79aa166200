"""Several arrays as one: stacked, joined end to end, or laid over each other."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import cf
from fsmount.store.arrays.array import Array, Cost, Origin, Patch, Staging
from fsmount.store.arrays.casts import as_values, converted
from fsmount.store.arrays.description import Axis, Description, check_limits
from fsmount.store.arrays.selection import Indices, Selection, shape_of
from fsmount.store.arrays.views.numpy_index import new_axis
from fsmount.store.errors import ViewError
from fsmount.store.location import derive_key

_Part = tuple[Array, Selection, tuple[slice, ...]]
"""A layer, what is selected of it, and where that lies in the selection."""


class Mosaic(Array):
    def __init__(
        self,
        layers: Sequence[Array],
        corners: Sequence[Sequence[int]],
        axes: Sequence[Axis],
        fill: np.ndarray | None = None,
    ) -> None:
        """Without `fill`, the layers cover everything exactly once. With it, the last wins."""
        origins = [layer.origin for layer in layers]
        origin = Origin(
            origins[0].engine,
            frozenset().union(*(each.sources for each in origins)),
            any(each.is_remote for each in origins),
            max(each.modified_ns for each in origins),
            any(each.is_computed for each in origins),
            frozenset().union(*(each.generations for each in origins)),
            nesting=max(each.nesting for each in origins),
        )
        placed = [(layer.key, list(corner)) for layer, corner in zip(layers, corners, strict=True)]
        key = derive_key("mosaic", placed, None if fill is None else repr(fill.tolist()))
        super().__init__(_shared_description(layers, axes), origin, key)
        check_limits(self.shape, [1] * len(axes), self.dtype.itemsize)
        self._layers = layers
        self._fill = fill
        self._starts = np.array(corners, np.int64)
        self._stops = self._starts + np.array([layer.shape for layer in layers], np.int64)

    def read(self, selection: Selection) -> np.ndarray:
        parts, shape = list(self._parts(selection)), shape_of(selection)
        if parts and shape_of(parts[-1][1]) == shape:
            return parts[-1][0].read(parts[-1][1])
        if self._fill is not None and not parts:
            return np.broadcast_to(self._fill, shape)
        result = np.empty(shape, self.dtype)

        def copy(part: _Part) -> None:
            layer, below, place = part
            result[place] = layer.read(below)

        if self._fill is None:
            waits = self.origin.is_remote
            self.engine.workers.run_all(copy, parts, waits=waits, is_progress=not waits)
        else:
            result[...] = self._fill
            for part in parts:
                copy(part)
        return result

    def cost(self, selection: Selection) -> Cost:
        costs = [layer.cost(below) for layer, below, _ in self._parts(selection)]
        largest = max((cost.chunk_bytes for cost in costs), default=0)
        return Cost(sum(cost.chunks for cost in costs), largest)

    def why_read_only(self) -> str | None:
        if self._fill is not None:
            return "it is an overlay; write to one of its layers"
        return next(filter(None, (layer.why_read_only() for layer in self._layers)), None)

    def write(self, transaction: Staging, selection: Selection, patch: Patch) -> None:
        if self._fill is not None:
            self.require_writable()
        for layer, below, place in self._parts(selection):
            layer.write(transaction, below, patch.rearranged(lambda v, at=place: v[at]))  # type: ignore[misc]

    def _parts(self, selection: Selection) -> Iterator[_Part]:
        firsts, lasts = ([int(part[end]) for part in selection] for end in (0, -1))
        is_near = ((self._starts <= lasts) & (self._stops > firsts)).all(axis=1)
        for number in np.flatnonzero(is_near).tolist():
            starts, stops = self._starts[number].tolist(), self._stops[number].tolist()
            place = tuple(map(_between, selection, starts, stops))
            if all(at.start < at.stop for at in place):
                below = tuple(map(_shifted, selection, place, starts))
                yield self._layers[number], below, place


def stack(arrays: Sequence[Array], name: str, position: int = 0) -> Array:
    """Along a new axis."""
    _check_alike(arrays)
    names = arrays[0].description.names
    if not isinstance(name, str) or not name or name in names:
        raise ViewError(f"the new axis needs a name other than {', '.join(names)}, not {name!r}")
    if not -len(names) - 1 <= position <= len(names):
        raise ViewError(f"position {position} is out of range for {len(names)} axes")
    position %= len(names) + 1
    return concat([new_axis(array, position, name) for array in arrays], position)


def concat(arrays: Sequence[Array], axis: int | str) -> Array:
    _check_alike(arrays)
    axes, names = list(arrays[0].description.axes), arrays[0].description.names
    if axis not in (*names, *range(-len(names), len(names))):
        raise ViewError(f"there is no axis {axis!r}; the axes are {', '.join(names)}")
    along = names.index(axis) if isinstance(axis, str) else axis % len(names)
    for number, array in enumerate(arrays):
        for at, (size, first) in enumerate(zip(array.shape, axes, strict=True)):
            if at != along and size != first.size:
                raise ViewError(
                    f"{first.name} has {first.size} positions in array 0, "
                    f"and {size} in array {number}"
                )
    *starts, total = [0, *itertools.accumulate(array.shape[along] for array in arrays)]
    own = [array.description.axes[along] for array in arrays]
    channels = tuple(channel for each in own for channel in each.channels or ())
    is_even = all((each.scale, each.unit) == (own[0].scale, own[0].unit) for each in own)
    scale = own[0].scale if is_even else None
    known = channels if channels and len(channels) == total else None
    axes[along] = replace(_extended(axes[along], total), scale=scale, channels=known)
    corners = [[start * (at == along) for at in range(len(axes))] for start in starts]
    return Mosaic(arrays, corners, axes)


def overlay(
    arrays: Sequence[Array], offsets: Sequence[Sequence[int]] | None, fill_value: Any
) -> Array:
    """It starts at 0 and is just large enough. Later arrays hide earlier ones."""
    _check_alike(arrays)
    first = arrays[0].description
    corners = [[0] * len(first.axes)] * len(arrays) if offsets is None else offsets
    if [len(corner) for corner in corners] != [len(first.axes)] * len(arrays):
        raise ViewError(f"offsets: give each array a position along {', '.join(first.names)}")
    axes = []
    for at, axis in enumerate(first.axes):
        size = max(c[at] + array.shape[at] for c, array in zip(corners, arrays, strict=True))
        if size != axis.size:
            shift = corners[0][at] * (axis.scale or 0)
            origin = None if axis.origin is None else axis.origin - shift
            offset = (axis.chunk_offset - corners[0][at]) % axis.chunk
            axis = replace(_extended(axis, size), origin=origin, chunk_offset=offset)
        axes.append(axis)
    check_limits([axis.size for axis in axes], [1] * len(axes), first.dtype.itemsize)
    if np.ndim(fill_value):
        raise ViewError("fill_value must be a single value")
    fill = np.zeros((), first.dtype) if fill_value is None else as_values(fill_value, first.dtype)
    return Mosaic(arrays, corners, axes, converted(fill, first.dtype))


def _check_alike(arrays: Sequence[Array]) -> None:
    if not arrays:
        raise ViewError("give at least one array")
    first = arrays[0].description
    for number, other in enumerate(array.description for array in arrays):
        if other.names != first.names:
            raise ViewError(
                f"array 0 has the axes {', '.join(first.names)}, and array {number} has "
                f"{', '.join(other.names)}; a transpose_ or axes_ view can make them agree"
            )
        if other.dtype != first.dtype:
            raise ViewError(
                f"array 0 holds {first.dtype}, and array {number} {other.dtype}; "
                "an as_ view can make them agree"
            )
        if _meaning(other) != _meaning(first):
            raise ViewError(
                f"arrays 0 and {number} differ in scale_factor, add_offset or _FillValue; "
                "the view unpack can make them agree"
            )


def _meaning(description: Description) -> str:
    return repr([description.missing_value, *map(description.attributes.get, cf.PACKING)])


def _shared_description(layers: Sequence[Array], axes: Sequence[Axis]) -> Description:
    first, *others = (layer.description for layer in layers)
    attributes = {
        name: value
        for name, value in first.attributes.items()
        if all(repr(other.attributes.get(name)) == repr(value) for other in others)
    }
    is_label = all(layer.description.is_label for layer in layers)
    return replace(first, axes=tuple(axes), attributes=attributes, is_label=is_label, storage={})


def _extended(axis: Axis, size: int) -> Axis:
    """What was known of each position no longer covers them all."""
    return replace(axis, size=size, channels=None, coordinate=None, voxels=None, voxel_width=1)


def _between(indices: Indices, start: int, stop: int) -> slice:
    return slice(bisect.bisect_left(indices, start), bisect.bisect_left(indices, stop))


def _shifted(indices: Indices, place: slice, start: int) -> Indices:
    part = indices[place]
    if isinstance(part, range):
        return range(part.start - start, part.stop - start, part.step)
    return part - start
