"""Several arrays as one: stacked, joined end to end, or laid over each other.

With `by_position` their coordinates are dropped. With `is_lazy` those are compared only once
values are read, so that describing the result fetches nothing.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Axis, Role, bands
from fsmount.store.arrays.casts import as_values, converted
from fsmount.store.arrays.description import check_limits
from fsmount.store.arrays.variables import CoordinateVariable
from fsmount.store.arrays.views import index, values
from fsmount.store.arrays.views.mosaic import Mosaic
from fsmount.store.arrays.views.numpy_index import new_axis
from fsmount.store.conventions.geo.metadata import ABOUT_THE_CRS, grid_mapping_of
from fsmount.store.conventions.labelled import alignment, coding, joined_axes
from fsmount.store.conventions.labelled.labels import located
from fsmount.store.conventions.labelled.measures import Measure
from fsmount.store.conventions.labelled.parts import BY_POSITION, Part
from fsmount.store.errors import ViewError


def stack(
    arrays: Sequence[Array], name: str, position: int, by_position: bool, is_lazy: bool = False
) -> Array:
    """Along a new axis, or one that an index took from each of them."""
    arrays = _made_alike(arrays, by_position)
    names = arrays[0].description.names
    if not isinstance(name, str) or not name or name in names:
        raise ViewError(f"the new axis needs a name other than {', '.join(names)}, not {name!r}")
    if not -len(names) - 1 <= position <= len(names):
        raise ViewError(f"position {position} is out of range for {len(names)} axes")
    position %= len(names) + 1
    return _end_to_end([_with_axis(array, position, name) for array in arrays], position, is_lazy)


def concat(
    arrays: Sequence[Array], axis: int | str, by_position: bool, is_lazy: bool = False
) -> Array:
    arrays = _made_alike(arrays, by_position)
    names = arrays[0].description.names
    if axis not in (*names, *range(-len(names), len(names))):
        raise ViewError(f"there is no axis {axis!r}; the axes are {', '.join(names)}")
    along = names.index(axis) if isinstance(axis, str) else axis % len(names)
    return _end_to_end(arrays, along, is_lazy)


def overlay(
    arrays: Sequence[Array],
    offsets: Sequence[Sequence[int]] | None,
    fill_value: Any,
    by_position: bool,
    is_lazy: bool = False,
) -> Array:
    """It starts at 0 and is just large enough. Later arrays hide earlier ones."""
    arrays = _made_alike(arrays, by_position)
    names = arrays[0].description.names
    corners = [[0] * len(names)] * len(arrays) if offsets is None else offsets
    if [len(corner) for corner in corners] != [len(names)] * len(arrays):
        raise ViewError(f"offsets: give each array a position along {', '.join(names)}")
    check_limits(_extent(arrays, corners), [1] * len(names), arrays[0].dtype.itemsize)
    return _join(arrays, corners, None, _fill(arrays, corners, fill_value), is_lazy)


def _end_to_end(arrays: Sequence[Array], along: int, is_lazy: bool) -> Array:
    axes = arrays[0].description.axes
    for number, array in enumerate(arrays):
        for at, (size, first) in enumerate(zip(array.shape, axes, strict=True)):
            if at != along and size != first.size:
                raise ViewError(
                    f"{first.name} has {first.size} positions in array 0, "
                    f"and {size} in array {number}"
                )
    arrays = [array for array in arrays if array.shape[along]] or arrays
    starts = [0, *itertools.accumulate(array.shape[along] for array in arrays[:-1])]
    corners = [[start * (at == along) for at in range(len(axes))] for start in starts]
    return _join(arrays, corners, axes[along].name, None, is_lazy)


def _join(
    arrays: Sequence[Array],
    corners: Sequence[Sequence[int]],
    along: str | None,
    fill: np.ndarray | None,
    is_lazy: bool,
) -> Array:
    first = arrays[0].description
    sizes = {
        name: size
        for at, (name, size) in enumerate(zip(first.names, _extent(arrays, corners), strict=True))
        if any(array.shape[at] != size for array in arrays)
    }
    kept = [at for at, name in enumerate(first.names) if name not in sizes]
    for number, array in enumerate(arrays):
        with alignment.explained(f"arrays 0 and {number} cannot be joined", BY_POSITION):
            alignment.require_same_rotation(first, array.description, {*first.names} - {*sizes})
    arrays = [_with_channels_of(array, [first.axes[at] for at in kept]) for array in arrays]
    shared = [joined_axes.shared_axis([a.description.axes[at] for a in arrays]) for at in kept]
    parts = [
        Part(number, array, corner, shared, is_lazy=is_lazy)
        for number, (array, corner) in enumerate(zip(arrays, corners, strict=True))
    ]
    axes = {axis.name: axis for axis in shared}
    for name, size in sizes.items():
        axes[name] = joined_axes.joined_axis(name, size, parts, is_overlay=along is None)
    description = joined_axes.shared_description(arrays, [axes[name] for name in first.names])
    companions = joined_axes.joined_companions(parts, sizes, along, grid_mapping_of(first))
    others = [array.description for array in arrays]
    channels = {other.only_channel and other.only_channel.name for other in others}
    description = replace(
        description,
        companions=companions,
        dropped=tuple(
            a for a in first.dropped if _is_true_of_all(a, arrays, companions.get(a.name))
        ),
        only_channel=first.only_channel if len(channels) == 1 else None,
    )
    if along == bands.AXIS:
        description = bands.joined(others, description)
    return Mosaic([part.layer() for part in parts], corners, description, fill)


def _extent(arrays: Sequence[Array], corners: Sequence[Sequence[int]]) -> list[int]:
    ends = [map(sum, zip(c, a.shape, strict=True)) for c, a in zip(corners, arrays, strict=True)]
    return [max(along) for along in zip(*ends, strict=True)]


def _is_true_of_all(dropped: Axis, arrays: Sequence[Array], companion: Array | None) -> bool:
    if dropped.coordinate:
        return bool(companion and not companion.shape)
    return all(dropped in array.description.dropped for array in arrays)


def _with_channels_of(array: Array, axes: Sequence[Axis]) -> Array:
    own = {axis.name: axis for axis in array.description.axes}
    orders = {axis.name: alignment.channel_order(own[axis.name], axis) for axis in axes}
    return alignment.reordered(array, {k: v for k, v in orders.items() if v is not None})


def _with_axis(array: Array, position: int, name: str) -> Array:
    """Of one position, with all that was known of it: as a dropped axis, or a scalar."""
    array = new_axis(array, position, name)
    old = array.description
    axes, companions = list(old.axes), dict(old.companions)
    axis = next((each for each in old.dropped if each.name == name), axes[position])
    if (scalar := companions.pop(name, None)) and not scalar.shape:
        bounds = {k: new_axis(each, 0, name) for k, each in scalar.description.companions.items()}
        labels = new_axis(scalar, 0, name)
        labels = index.redescribe(labels, replace(labels.description, companions=bounds))
        role = Role.TIME if Measure.of(labels.description).calendar else axis.role
        axis = replace(axis, role=role, coordinate=CoordinateVariable(labels))
    only_channel = old.only_channel
    if axis.role is Role.CHANNEL and only_channel:
        axis, only_channel = replace(axis, channels=axis.channels or (only_channel,)), None
    axes[position] = replace(axis, chunk=1, chunk_offset=0)
    dropped = tuple(each for each in old.dropped if each.name != name)
    changes: Any = {"companions": companions, "dropped": dropped, "only_channel": only_channel}
    return index.redescribe(array, replace(old, axes=tuple(axes), **changes))


def _fill(arrays: Sequence[Array], corners: Sequence[Sequence[int]], given: Any) -> np.ndarray:
    """A gap is missing, where the arrays have a way to say so."""
    first = values.with_one_missing_value(arrays[0]).description
    if np.ndim(given):
        raise ViewError("fill_value must be a single value")
    if given is None or (given != given and first.missing_value is not None):
        offset = (coding.packing(first) or (1, 0))[1]
        is_zero_a_value = offset or Measure.of(first).calendar
        given = coding.stand_in(first) if is_zero_a_value else first.missing_value
        shapes = [array.shape for array in arrays]
        if given is None and is_zero_a_value and not joined_axes.is_covered(corners, shapes):
            raise ViewError(
                "the arrays have no _FillValue for the gaps between them; "
                "give a fill_value, or apply the view unpack"
            )
        return np.zeros((), first.dtype) if given is None else np.asarray(given).astype(first.dtype)
    return converted(as_values(given, first.dtype), first.dtype)


def _made_alike(arrays: Sequence[Array], by_position: bool) -> list[Array]:
    """Raises unless equal numbers mean the same in all. Dates are made to."""
    if not arrays:
        raise ViewError("give at least one array")
    arrays = [_without_places(array) if by_position else located(array) for array in arrays]
    for number, array in enumerate(arrays):
        with alignment.explained(f"arrays 0 and {number} cannot be joined"):
            alignment.require_same_meaning(arrays[0].description, array.description)
    measures = {Measure.of(array.description) for array in arrays}
    if len(measures) > 1 and all(measure.calendar for measure in measures):
        arrays = coding.alike(arrays)
    first = arrays[0].description
    for number, other in enumerate(array.description for array in arrays):
        if other.names != first.names:
            raise ViewError(
                f"array 0 has the axes {', '.join(first.names)}, and array {number} has "
                f"{', '.join(other.names)}; a transpose_ or axes_ view can make them agree"
            )
        if coding.coding(other) != coding.coding(first):
            raise ViewError(
                f"arrays 0 and {number} differ in scale_factor, add_offset, missing values or "
                "valid range; the view unpack can make them agree"
            )
        if other.dtype != first.dtype:
            raise ViewError(
                f"array 0 holds {first.dtype}, and array {number} {other.dtype}; "
                "an as_ view can make them agree"
            )
    return list(arrays)


def _without_places(array: Array) -> Array:
    old = array.description
    axes = tuple(
        Axis(a.name, a.size, a.role, a.chunk, a.chunk_offset, channels=a.channels, voxel_width=0)
        if a.coordinate or a.lattice
        else a
        for a in old.axes
    )
    attributes = {k: v for k, v in old.attributes.items() if k not in ABOUT_THE_CRS}
    changes: Any = {"companions": {}, "dropped": (), "georeference": None}
    return index.redescribe(array, replace(old, axes=axes, attributes=attributes, **changes))
