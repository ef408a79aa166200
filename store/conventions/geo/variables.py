"""Variables whose grid mappings and coordinates are true of the view, for GDAL and rioxarray."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Axis, Cost, Description, Selection, cf
from fsmount.store.arrays.selection import as_array
from fsmount.store.arrays.variables import Variables
from fsmount.store.arrays.views import index, values
from fsmount.store.conventions.geo import crs
from fsmount.store.conventions.geo.grid import Grid
from fsmount.store.conventions.geo.metadata import ABOUT_THE_GRID, grid_mapping_of
from fsmount.store.errors import MetadataError
from fsmount.store.location import derive_key

GEO_TRANSFORM = "GeoTransform"
_USUAL_NAME = "spatial_ref"


def geo_transform(grid: Grid) -> str | None:
    """None if the coordinates, which it reads, prove to be uneven."""
    with contextlib.suppress(MetadataError):
        return " ".join(map(repr, grid.on_map().for_gdal))
    return None


def placed(dataset: Variables, spell: Callable[[Grid], object] = geo_transform) -> Variables:
    """`spell` gives a GeoTransform attribute, and is all that may fetch."""
    arrays = dict(dataset.arrays)
    maps = {name: array for name, array in dataset.data.items() if array.description.georeference}
    by_mapping: dict[str, list[Array]] = {}
    made: dict[object, str] = {}
    for name, array in maps.items():
        described, grid = array.description, _grid(array.description)
        stated = {k: v for k, v in described.attributes.items() if k not in ABOUT_THE_GRID}
        if not (mapping := grid_mapping_of(described)) and _takes_mapping(described, grid):
            if (place := _place(described)) not in made:
                names = (f"{_USUAL_NAME}{n or ''}" for n in itertools.count())
                made[place] = next(n for n in names if n not in arrays and n not in dataset.axes)
                arrays[made[place]] = _Mapping(array)
            mapping = made[place]
            stated["coordinates"] = " ".join([*cf.named_in(stated, "coordinates"), mapping])
        if mapping in arrays:
            stated.setdefault("grid_mapping", mapping)
            if mapping in made.values():
                stated["grid_mapping"] = mapping
            by_mapping.setdefault(str(mapping), []).append(array)
        arrays[name] = _with_attributes(array, stated)
        _mend_coordinates(arrays, array, grid)
    for name, array in arrays.items():
        if name in by_mapping or GEO_TRANSFORM in array.description.attributes:
            arrays[name] = _made_true(array, by_mapping.get(name, []), spell)
    untrue = ABOUT_THE_GRID if maps else ()
    attributes = {name: v for name, v in dataset.attributes.items() if name not in untrue}
    return replace(dataset, arrays=arrays, attributes=attributes)


def with_rows_and_columns_last(dataset: Variables, *, also: str | None = None) -> Variables:
    """GDAL takes a variable's last axes for y and x, and would misplace one that has a CRS.

    The variable `also` is reordered even if it has only a latitude and a longitude.
    """

    def ordered(name: str, array: Array) -> Array:
        axes = array.description.axes
        ranks = [" yx".index(axis.lattice.letter) if axis.lattice else 0 for axis in axes]
        if not (name == also or _states_crs(array.description)) or ranks == sorted(ranks):
            return array
        return index.transpose(array, sorted(range(len(axes)), key=ranks.__getitem__))

    return replace(dataset, arrays={name: ordered(name, a) for name, a in dataset.arrays.items()})


def _grid(description: Description) -> Grid | None:
    with contextlib.suppress(MetadataError):
        return Grid.of(description)
    return None


def _place(description: Description) -> object:
    lattices = {(axis.name, axis.lattice) for axis in description.axes if axis.lattice}
    return description.georeference, frozenset(lattices)


def _states_crs(description: Description) -> bool:
    stated = description.georeference
    return bool(stated and stated.crs and not stated.is_crs_assumed)


def _takes_mapping(description: Description, grid: Grid | None) -> bool:
    """Plain latitudes and longitudes need none, until a short block makes them uneven to GDAL."""
    last = len(description.axes) - 1
    if _states_crs(description) or not grid or grid.positions != {"y": last - 1, "x": last}:
        return _states_crs(description)
    is_ragged = grid.y.is_ragged or grid.x.is_ragged
    return bool(grid.stated.crs) and is_ragged and min(grid.y.size, grid.x.size) > 1


def _needs_transform(grid: Grid) -> bool:
    """GDAL takes only coordinates that are even, and more than one."""
    is_odd = (each.size == 1 or each.is_ragged or not each.coordinate for each in (grid.y, grid.x))
    return grid.is_rotated or any(is_odd)


def _made_true(mapping: Array, users: list[Array], spell: Callable[[Grid], object]) -> Array:
    """One that serves several grids, or a row that has lost its axis, can have no transform."""
    stated = dict(mapping.description.attributes)
    had_transform = stated.pop(GEO_TRANSFORM, None) is not None
    planes = [
        each.description
        for each in users
        if sum(bool(a.lattice) for a in each.description.axes) == 2
    ]
    grid = _grid(planes[0]) if len({*map(_place, planes)}) == 1 else None
    is_needed = grid is not None and _needs_transform(grid)
    place = users[0].description.georeference if users else None
    # GDAL looks for a transform only beside WKT.
    if place and place.crs and (is_needed or not stated) and _USUAL_NAME not in stated:
        with contextlib.suppress(MetadataError):
            whole = crs.as_grid_mapping(place.crs)
            stated |= {name: whole[name] for name in ("crs_wkt", _USUAL_NAME)} if stated else whole
    if grid and (had_transform or is_needed) and (spelled := spell(grid)):
        stated[GEO_TRANSFORM] = spelled
    return _with_attributes(mapping, stated)


def _mend_coordinates(arrays: dict[str, Array], array: Array, grid: Grid | None) -> None:
    """Readers go by coordinates, so each must be its pixel's centre, in a short block too."""
    for axis in array.description.axes:
        lattice, own = axis.lattice, arrays.get(axis.name)
        if lattice is None or isinstance(own, _Centres):
            continue
        if grid is None or grid.is_rotated:
            if own and not lattice.coordinate and own.dtype.kind == "f":
                del arrays[axis.name]  # they count pixels
        elif not (lattice.coordinate and own):
            arrays[axis.name] = _Centres(grid, axis, array, None)
        elif not grid.stated.is_crs_assumed:
            stated = own.description.attributes
            if "standard_name" not in stated:  # without which GDAL leaves south at the top
                own = _with_attributes(own, _marks(grid, lattice.letter) | {**stated})
            arrays[axis.name] = _Centres(grid, axis, array, own) if lattice.is_ragged else own


def _marks(grid: Grid, letter: str) -> dict[str, Any]:
    with contextlib.suppress(MetadataError):
        if grid.stated.crs:
            listed = crs.horizontal(crs.parse(grid.stated.crs)).cs_to_cf()
            return next((each for each in listed if each.get("axis") == letter.upper()), {})
    return {}


def _with_attributes(array: Array, attributes: Mapping[str, Any]) -> Array:
    return index.redescribe(array, replace(array.description, attributes=attributes))


class _Mapping(Array):
    """A grid mapping's value means nothing."""

    def __init__(self, owner: Array) -> None:
        super().__init__(Description((), np.dtype("<i4")), owner.origin, derive_key("grid mapping"))

    def read(self, selection: Selection) -> np.ndarray:
        return np.zeros((), self.dtype)

    def cost(self, selection: Selection) -> Cost:
        return Cost(chunks=0, chunk_bytes=0)


class _Centres(Array):
    """Along one axis of a grid. They are the `means` after all, if those prove to be uneven."""

    def __init__(self, grid: Grid, axis: Axis, owner: Array, means: Array | None) -> None:
        assert axis.lattice
        self._grid, self._is_x = grid, axis.lattice.letter == "x"
        self._means = means and values.unpack(means)
        own = replace(axis, chunk=1 << 16, chunk_offset=0, coordinate=None)
        described = Description((own,), values.FLOAT64, _marks(grid, axis.lattice.letter))
        key = derive_key(grid.stated, grid.x, grid.y, self._is_x)
        super().__init__(
            self._means.description if self._means else described, (means or owner).origin, key
        )

    def read(self, selection: Selection) -> np.ndarray:
        try:
            transform = self._grid.transform()
        except MetadataError:
            if self._means is None:
                raise
            return self._means.read(selection)
        centres = as_array(selection[0]) + 0.5
        return transform.at(centres, centres)[0 if self._is_x else 1]

    def cost(self, selection: Selection) -> Cost:
        return self._means.cost(selection) if self._means else Cost(chunks=0, chunk_bytes=0)
