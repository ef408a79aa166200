"""What a GeoTIFF that is saved under a new name says of its place and its bands."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fsmount.errors import RefusedSaveError
from fsmount.formats.georeference import Fit, fit_on
from fsmount.formats.saved_file import Matching, SavedArray
from fsmount.formats.skeleton import Form
from fsmount.formats.tiff.geo_bands import labels_of
from fsmount.saving.destinations.base import NotAnArrayError
from fsmount.store.arrays import Array, Axis, Description, bands, cf
from fsmount.store.arrays.georeference import Lattice
from fsmount.store.catalog import Catalog
from fsmount.store.conventions import xarray
from fsmount.store.conventions.geo.metadata import grid_mapping_of
from fsmount.store.conventions.geo.stating import standing_alone
from fsmount.store.group import Group


def form_over(image: Array, saved: SavedArray, labels: Array, matching: Matching) -> Form:
    """Of `labels`, which have the axes of `image`, and lie where it does."""
    place = saved.stated.georeference
    if not (fit := place and fit_on(image.description, place, saved.plane_shape)):
        return saved.form(labels, matching)
    placed = {saved.letters.index("Y"): fit.rows, saved.letters.index("X"): fit.columns}
    order = [placed.get(own, matching[own]) for own in sorted(matching)]
    return saved.form_with(labels, [axis for axis in order if axis is not None], fit.flipped)


def located(description: Description, saved: SavedArray, letters: Sequence[str]) -> Description:
    """Of a new array, whose axes have those roles in the file."""
    stated, axes = saved.stated, list(description.axes)
    if stated.georeference is None:
        return description
    if stated.georeference.problem:
        raise NotAnArrayError(stated.georeference.problem)
    y, x = letters.index("Y"), letters.index("X")
    axes[y] = replace(axes[y], lattice=Lattice("y", axes[y].size, axes[y].size))
    axes[x] = replace(axes[x], lattice=Lattice("x", axes[x].size, axes[x].size))
    attributes: dict[str, Any] = dict(description.attributes)
    missing = cf.missing_value(stated.nodata, saved.dtype)
    if missing is not None and math.isfinite(missing):
        attributes["missing_value"] = missing.item()
    if len(set(stated.packing)) > 1:
        if bands.AXIS not in description.names:
            raise NotAnArrayError("its bands have different scales or offsets")
        attributes["scales"], attributes["offsets"] = map(list, zip(*stated.packing, strict=True))
    elif stated.packing:
        attributes["scale_factor"], attributes["add_offset"] = stated.packing[0]
    attributes |= {"units": stated.unit} if stated.unit else {}
    changes: Any = {"axes": tuple(axes), "attributes": attributes}
    return replace(description, georeference=stated.georeference, **changes)


def maps_beside(catalog: Catalog, key: str) -> list[Description]:
    """A variable on each of the grids of the same group."""
    folder, _, stem = key.rpartition("/")
    group = catalog.node(folder)
    found = xarray.open_variables(catalog, folder, group) if isinstance(group, Group) else None
    others = [a.description for name, a in found.data.items() if name != stem] if found else []
    by_grid = {
        (each.georeference, *(axis.name for axis in each.axes if axis.lattice)): each
        for each in others
        if each.georeference
    }
    return list(by_grid.values())


def grid_under(saved: SavedArray, maps: Sequence[Description]) -> tuple[Description, Fit] | None:
    """The one of `maps` that lies just where the file does."""
    for each in maps:
        with contextlib.suppress(RefusedSaveError):
            place = saved.stated.georeference
            if fit := place and fit_on(each, place, saved.plane_shape):
                return each, fit
    return None


def band_dimension(
    saved: SavedArray, axes: Mapping[str, Axis], maps: Sequence[Description]
) -> str | None:
    """Bands that are described take only a dimension whose positions are described alike."""
    described = list(saved.stated.descriptions)
    listed = (axis for each in maps for axis in each.axes if axis.channels)
    for axis in (*listed, *axes.values()):
        is_candidate = axis.size == len(described) and axis.name in axes and not axis.lattice
        if is_candidate and labels_of(axis, is_alone=True) == described:
            return axis.name
    return None


def band_names(saved: SavedArray, axes: Sequence[Axis], letters: Sequence[str]) -> dict[str, Any]:
    """As rioxarray states them, unless they only repeat a coordinate."""
    along = axes[letters.index("S")] if "S" in letters else None
    names = (
        [] if along and along.coordinate and not along.channels else [*saved.stated.descriptions]
    )
    return {"long_name": names if len(names) > 1 else names[0]} if any(names) else {}


def attributes_beside(own: Description, neighbour: Description) -> dict[str, Any]:
    """Of a new variable on its neighbour's axes, so that rioxarray finds the same grid mapping."""
    if name := grid_mapping_of(neighbour):
        return {**own.attributes, "grid_mapping": name}
    assert neighbour.georeference
    if neighbour.georeference.is_crs_assumed:
        return dict(own.attributes)
    return standing_alone(replace(neighbour, attributes=own.attributes))
