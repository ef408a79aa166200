"""Coordinates that decide where a labelled value goes, though the target does not show them."""

import contextlib
import posixpath
from collections.abc import Callable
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


class StagedCoordinates:
    """What a transaction has written to coordinates, which no read sees until it ends."""

    def __init__(self) -> None:
        self._written: dict[frozenset[Location], list[tuple[np.ndarray, np.ndarray]]] = {}

    def note(self, array: Array, box: Box, values: np.ndarray) -> None:
        if is_coordinate(array) and array.shape[0] <= MOST_LABELS:
            positions = as_array(compose(array.description.axes[0].voxel_coordinates, box[0]))
            self._written.setdefault(array.origin.sources, []).append((positions, values.copy()))

    def applied_to(self, target: Array) -> Array:
        return target if is_coordinate(target) else _with_axes(target, self._as_written)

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


def with_those_of_its_group(target: Array, source: Address | None) -> Array:
    """A variable that was opened by its own path has its coordinates beside it, out of its view."""
    is_the_source = [each.path for each in target.origin.generations] == [""]
    if not (source and is_the_source and target.description.names_are_stated):
        return target
    above, name = posixpath.split(source.source.rstrip("/"))
    given = tuple(option for option in source.given if option[0] != "writable")
    found = None
    with contextlib.suppress(EngineError):  # there need be no group, nor any right to read one
        found = replace(source, source=above, steps=(name,), given=given).resolve()
    if not isinstance(found, ArrayPath) or is_coordinate(found.array):
        return target
    stored = {axis.name: axis for axis in found.array.description.axes if axis.coordinate}

    def with_coordinate(axis: Axis) -> Axis:
        whole = stored.get(axis.name)
        if not whole or not axis.size or as_array(axis.voxel_coordinates).max() >= whole.size:
            return axis
        return whole.select(axis.voxel_coordinates)

    return _with_axes(target, with_coordinate)


def _with_axes(array: Array, change: Callable[[Axis], Axis]) -> Array:
    axes = tuple(map(change, array.description.axes))
    return index.redescribe(array, replace(array.description, axes=axes))
