"""Coordinates that an array has, though its description does not show them."""

import contextlib
import posixpath
from dataclasses import replace

import numpy as np

from fsmount.api.addresses import Address
from fsmount.paths.base import ArrayPath
from fsmount.store.arrays import Array, Axis, Box, everything
from fsmount.store.arrays.literal import LiteralArray
from fsmount.store.arrays.selection import as_array, compose
from fsmount.store.arrays.variables import CoordinateVariable
from fsmount.store.arrays.views import index
from fsmount.store.conventions.labelled.labels import MOST_LABELS, is_coordinate
from fsmount.store.errors import EngineError
from fsmount.store.location import Location, derive_key

_OF_A_VARIABLE = {"_ARRAY_DIMENSIONS", "_FillValue", "coordinates", "grid_mapping", "units"}


class StagedCoordinates:
    """What a transaction has written to coordinates, which no read sees until it ends."""

    def __init__(self) -> None:
        self._written: dict[frozenset[Location], list[tuple[np.ndarray, np.ndarray]]] = {}

    def note(self, array: Array, box: Box, values: np.ndarray) -> None:
        if is_coordinate(array) and array.shape[0] <= MOST_LABELS:
            positions = as_array(compose(array.description.axes[0].voxel_coordinates, box[0]))
            self._written.setdefault(array.origin.sources, []).append((positions, values.copy()))

    def applied_to(self, target: Array) -> Array:
        if is_coordinate(target):
            return target
        axes = tuple(map(self._as_written, target.description.axes))
        return index.redescribe(target, replace(target.description, axes=axes))

    def _as_written(self, axis: Axis) -> Axis:
        old = axis.coordinate and axis.coordinate.array
        if not old or old.origin.sources not in self._written:
            return axis
        values, own = np.array(old.read(everything(old.shape))), as_array(axis.voxel_coordinates)
        for positions, written in self._written[old.origin.sources]:
            _, ours, theirs = np.intersect1d(own, positions, return_indices=True)
            values[ours] = written[theirs]
        new = LiteralArray(old.engine, values, [axis.name], {}, derive_key(values.tolist()))
        return replace(axis, coordinate=CoordinateVariable(index.redescribe(new, old.description)))


def with_those_of_its_group(array: Array, source: Address | None) -> Array:
    """A variable that was opened by its own path has its coordinates beside it, out of its view."""
    old = array.description
    own = {axis.name: axis for axis in (*old.axes, *old.dropped)}
    whole = _in_its_group(array, source) if source else None
    if whole is None or not own.keys() >= {*whole.description.names}:
        return array
    for name in whole.description.names:
        at, voxels = whole.description.names.index(name), own[name].voxel_coordinates
        is_merged = not len(voxels) or own[name].origin not in (None, voxels[0])
        if is_merged or max(voxels[0], voxels[-1]) >= whole.shape[at]:
            return array
        whole = index.take(whole, at, voxels if name in old.names else int(voxels[0]))
    found = whole.description
    axes = tuple({a.name: a for a in found.axes}.get(axis.name, axis) for axis in old.axes)
    described = replace(old, axes=axes, companions=found.companions, dropped=found.dropped)
    return index.redescribe(array, replace(described, georeference=found.georeference))


def _in_its_group(array: Array, source: Address) -> Array | None:
    """Looked for only if its axes or its attributes are such as a variable has."""
    old = array.description
    is_the_source = [each.path for each in array.origin.generations] == [""]
    is_variable = old.attributes.keys() & _OF_A_VARIABLE or not all(a.voxel_width for a in old.axes)
    if not (is_the_source and old.names_are_stated and is_variable) or "?" in source.source:
        return None
    above, name = posixpath.split(source.source.rstrip("/"))
    given = tuple(option for option in source.given if option[0] != "writable")
    with contextlib.suppress(EngineError, OSError):  # there need be no group, nor a right to it
        found = replace(source, source=above, steps=(name,), given=given).resolve()
        return found.array if isinstance(found, ArrayPath) else None
    return None
