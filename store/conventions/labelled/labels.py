"""All that is known of an array's positions, as coordinates: calibration and channel names too."""

import math
from dataclasses import replace

import numpy as np

from fsmount.store.arrays import Array, Axis, variables
from fsmount.store.arrays.literal import LiteralArray
from fsmount.store.arrays.variables import CoordinateVariable, Variables
from fsmount.store.arrays.views import index
from fsmount.store.location import derive_key

MOST_LABELS = 1 << 24
"""Of one axis, that are held in memory together."""


def is_calibrated(axis: Axis) -> bool:
    """Whether its scale and origin say more than which stored positions a view has kept."""
    if axis.unit or axis.coordinate:
        return bool(axis.unit)
    voxels = axis.voxel_coordinates
    if axis.scale is None or axis.origin is None or not isinstance(voxels, range):
        return False
    if not axis.voxel_width or not voxels:
        return False
    is_step = axis.size == 1 or axis.scale == voxels.step
    return not (is_step and math.isclose(axis.origin, voxels[0] + (axis.voxel_width - 1) / 2))


def channel_names(axis: Axis) -> list[str] | None:
    """If every channel has one."""
    names = [channel.name for channel in axis.channels or () if channel.name]
    return names if names and len(names) == axis.size else None


def labels_of(axis: Axis, owner: Array) -> Array | None:
    """Its coordinate, or else its channels' names, or else its calibrated positions."""
    if axis.coordinate:
        stored: Array = axis.coordinate.array
        return index.with_names(stored, {stored.description.names[0]: axis.name})
    if names := channel_names(axis):
        return LiteralArray(owner.engine, np.array(names), [axis.name], {}, derive_key(names))
    is_wanted = is_calibrated(axis) and axis.size <= MOST_LABELS
    return variables.positions(axis, owner) if is_wanted else None


def located(array: Array) -> Array:
    """With coordinates along those axes of a map that only a transform places."""
    old = array.description
    stated = old.georeference and old.georeference.transform
    if not stated or stated.is_rotated:
        return array

    def place(axis: Axis) -> Axis:
        if axis.coordinate or not (lattice := axis.lattice) or not lattice.step:
            return axis
        edge, size = (stated.c, stated.a) if lattice.letter == "x" else (stated.f, stated.e)
        origin = edge + (lattice.first + 0.5) * size
        centres = replace(axis, unit=None, scale=lattice.step * size, origin=origin)
        found = variables.positions(centres, array)
        return replace(axis, coordinate=CoordinateVariable(found)) if found else axis

    return index.redescribe(array, replace(old, axes=tuple(map(place, old.axes))))


def name_of(array: Array) -> str:
    """That of the variable that it is a view of, or `data`."""
    names = {generation.path.rpartition("/")[2] for generation in array.origin.generations}
    name = names.pop() if len(names) == 1 else ""
    is_level = name.isdigit() or len(array.origin.sources) > len(array.origin.generations)
    description = array.description
    name = name if name and description.names_are_stated and not is_level else "data"
    taken = {*description.names, *description.companions, *(a.name for a in description.dropped)}
    while name in taken and not is_coordinate(array):
        name += "_"
    return name


def is_coordinate(array: Array) -> bool:
    """Of its own, only axis."""
    axes = array.description.axes
    return len(axes) == 1 and bool(axes[0].coordinate and axes[0].coordinate.array.key == array.key)


def with_labels(array: Array) -> Variables:
    """The array, under `name_of` it, among its coordinates."""
    old = located(array).description

    def labelled(axis: Axis) -> Axis:
        if labels := labels_of(axis, array):
            return replace(axis, coordinate=CoordinateVariable(labels))
        return replace(axis, unit=None, scale=1.0, origin=0.0)

    companions = dict(old.companions)
    for axis in old.dropped:
        if axis.name not in companions and (labels := labels_of(axis, array)):
            companions[axis.name] = index.take(labels, 0, 0)
    axes = tuple(map(labelled, old.axes))
    description = replace(old, axes=axes, companions=companions, dropped=())
    return variables.of_array(index.redescribe(array, description), name_of(array))
