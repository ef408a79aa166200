"""An xarray group: variables that share named axes, and the coordinates along those."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fsmount.store.arrays import cf
from fsmount.store.arrays.array import Array, Cost
from fsmount.store.arrays.description import Axis, Blocks, Compass, Description
from fsmount.store.arrays.generation import Generation
from fsmount.store.arrays.selection import Indices, Selection, as_array
from fsmount.store.arrays.views import cells, index, longitudes, values
from fsmount.store.location import Location, derive_key

_NAMING_OTHER_DATA = ("ancillary_variables", "cell_measures", "formula_terms")


@dataclass(frozen=True)
class Variables:
    arrays: Mapping[str, Array]
    """By name, coordinate variables too. Axes of one name have one size."""
    attributes: Mapping[str, Any]
    modified_ns: int
    notes: tuple[str, ...] = ()

    @property
    def axes(self) -> dict[str, Axis]:
        arrays = self.arrays.values()
        return {axis.name: axis for array in arrays for axis in array.description.axes}

    @property
    def coordinates(self) -> dict[str, Array]:
        """The variables that are named after their only axis."""
        named = self.arrays.items()
        return {name: array for name, array in named if array.description.names == (name,)}

    @property
    def data(self) -> dict[str, Array]:
        """The variables that are no coordinate, bounds or grid mapping."""
        others = {*self.coordinates}
        for array in self.arrays.values():
            others.update(array.description.companions)
        return {name: array for name, array in self.arrays.items() if name not in others}

    @property
    def key(self) -> str:
        """Differs whenever a name, a value or an attribute does."""
        parts = [(name, a.key, a.description.axes) for name, a in self.arrays.items()]
        return derive_key(parts, self.attributes)

    @property
    def sources(self) -> frozenset[Location]:
        return frozenset().union(*(array.origin.sources for array in self.arrays.values()))

    @property
    def generations(self) -> frozenset[Generation]:
        return frozenset().union(*(array.origin.generations for array in self.arrays.values()))

    def along(self, name: str, view: Callable[[Array, int], Array]) -> "Variables":
        """With `view`, given the axis's position, applied to every variable that has that axis.

        It is given no coordinate of the data, as those follow the data.
        """
        return self.of(index.along(self._leaders(), name, view))

    def viewed(self, view: Callable[[Array], Array]) -> "Variables":
        """With `view` applied to the data, and to any coordinate that no data has."""
        return self.of({name: view(array) for name, array in self._leaders().items()})

    def of(self, leaders: Mapping[str, Array]) -> "Variables":
        """These arrays in place of ours, with all that says where their values lie."""
        arrays = dict(leaders)
        for array in leaders.values():
            arrays.update(_followers(array))
        # xarray's way to mark coordinates that no variable has, such as all of a mean's.
        attributes = _naming(self.attributes, "coordinates", arrays)
        arrays = {name: _with_references(array, arrays) for name, array in sorted(arrays.items())}
        return replace(self, arrays=arrays, attributes=attributes)

    def _leaders(self) -> dict[str, Array]:
        data = self.data
        followers = {name for array in data.values() for name, _ in _followers(array)}
        return {name: array for name, array in self.arrays.items() if name not in followers} | data

    def with_monotonic_longitudes(self) -> "Variables":
        """As CF demands of a coordinate, which a box across the grid's seam does not give."""
        arrays = dict(self.arrays)
        for name, axis in self.axes.items():
            voxels = axis.voxel_coordinates
            is_in_order = isinstance(voxels, range) and abs(voxels.step) == 1
            if axis.compass is Compass.LONGITUDE and name in self.coordinates and not is_in_order:
                arrays[name] = longitudes.monotonic(arrays[name])
                arrays |= arrays[name].description.companions
        return replace(self, arrays=arrays)


def of_array(array: Array, name: str) -> Variables:
    """One array with its coordinates. A calibrated axis that has none gets its positions."""
    old = array.description
    taken = {name, *old.names}
    companions = {key: each for key, each in old.companions.items() if key not in taken}
    for axis in old.dropped:
        if axis.unit and axis.name not in taken and (found := positions(axis, array)):
            companions.setdefault(axis.name, index.take(found, 0, 0))
    axes = tuple(
        replace(axis, coordinate=CoordinateVariable(found))
        if (found := positions(axis, array))
        else axis
        for axis in old.axes
    )
    description = cf.without(old, _NAMING_OTHER_DATA, axes=axes, companions=companions)
    alone = index.redescribe(array, description)
    return Variables({}, {}, array.origin.modified_ns).of({name: alone})


def _followers(array: Array) -> Iterator[tuple[str, Array]]:
    """Its coordinates and companions, and theirs, each knowing its own axes' coordinates."""
    axes = {axis.name: axis for axis in array.description.axes}
    found = dict(array.description.companions)
    for name, axis in axes.items():
        if axis.coordinate:
            stored = axis.coordinate.array
            found[name] = index.with_names(stored, {stored.description.names[0]: name})
    for name, follower in found.items():
        yield name, _on_axes(follower, axes, {})
        # Bounds count time as their coordinate does, and need not say so.
        attributes = follower.description.attributes
        is_time = " since " in str(attributes.get("units"))
        shared = {k: attributes[k] for k in ("units", "calendar") if is_time and k in attributes}
        for bounds_name, bounds in follower.description.companions.items():
            yield bounds_name, _on_axes(bounds, axes, shared)


def _on_axes(follower: Array, axes: Mapping[str, Axis], shared: Mapping[str, Any]) -> Array:
    old = follower.description
    own = tuple(
        replace(axes[axis.name], chunk=axis.chunk, chunk_offset=axis.chunk_offset)
        if axis.name in axes
        else axis
        for axis in old.axes
    )
    attributes = {**shared, **old.attributes}
    return index.redescribe(follower, replace(old, axes=own, attributes=attributes))


def _with_references(array: Array, present: Collection[str]) -> Array:
    """With attributes that name its companions, and nothing that is absent."""
    old = array.description
    attributes = _naming(old.attributes, "coordinates", present)
    for reference in ("grid_mapping", *cf.BOUNDS):
        if not all(name in present for name in cf.named_in(attributes, reference)):
            del attributes[reference]
    named = cf.named_in(attributes, "coordinates", "grid_mapping", *cf.BOUNDS)
    if new := [name for name in old.companions if name not in named]:
        attributes["coordinates"] = " ".join([*cf.named_in(attributes, "coordinates"), *new])
    if attributes == old.attributes:
        return array
    return index.redescribe(array, replace(old, attributes=attributes))


def _naming(stated: Mapping[str, Any], reference: str, present: Collection[str]) -> dict[str, Any]:
    attributes, names = dict(stated), cf.named_in(stated, reference)
    if (kept := [name for name in names if name in present]) != names:
        del attributes[reference]
        attributes |= {reference: " ".join(kept)} if kept else {}
    return attributes


class CoordinateVariable:
    """Follows its axis through views. Nothing is fetched until `array` is read."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __repr__(self) -> str:
        """Complete, since files derive their identity from their axes."""
        return f"CoordinateVariable({self.array.key})"

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.array.key)

    @property
    def bounds(self) -> Array | None:
        return next(iter(self.array.description.companions.values()), None)

    def select(self, indices: Indices) -> "CoordinateVariable":
        return CoordinateVariable(index.take(self.array, 0, indices))

    def bin(self, blocks: Blocks) -> "CoordinateVariable | None":
        (name,) = self.array.description.names
        is_longitude = longitudes.is_longitude(name, self.array)
        merged = cells.merged(self.array, {name: blocks}, is_longitude=is_longitude)
        return CoordinateVariable(merged) if merged else None

    def as_one_cell(self) -> "CoordinateVariable | None":
        (axis,) = self.array.description.axes
        return CoordinateVariable(cells.with_bounds(self.array, axis.name)).bin(axis.size)


def positions(axis: Axis, owner: Array) -> Array | None:
    is_calibrated = axis.unit or axis.origin or axis.scale != 1
    is_known = axis.scale and axis.origin is not None
    return _Positions(axis, owner) if is_calibrated and is_known and not axis.coordinate else None


class _Positions(Array):
    """Those along a calibrated axis."""

    def __init__(self, axis: Axis, owner: Array) -> None:
        own = Axis(axis.name, axis.size, axis.role, chunk=1 << 16)
        description = Description((own,), values.FLOAT64, {"units": axis.unit} if axis.unit else {})
        super().__init__(description, owner.origin, derive_key(axis.size, axis.scale, axis.origin))
        self._axis = axis

    def read(self, selection: Selection) -> np.ndarray:
        return as_array(selection[0]) * np.float64(self._axis.scale) + np.float64(self._axis.origin)

    def cost(self, selection: Selection) -> Cost:
        return Cost(chunks=0, chunk_bytes=0)
