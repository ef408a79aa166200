"""Holding a file's place on the map against an array's."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.store.arrays import Axis, Description, everything
from fsmount.store.arrays.georeference import Georeference, Transform
from fsmount.store.arrays.views import values
from fsmount.store.arrays.views.longitudes import FULL_CIRCLE
from fsmount.store.conventions.geo import crs
from fsmount.store.conventions.geo import grid as grids
from fsmount.store.conventions.stated import Grid
from fsmount.store.errors import MetadataError

_SLACK_IN_PIXELS = 0.25
_SLACK_ON_A_GRID = 0.05


class Fit(NamedTuple):
    """How a file lies on an array's grid."""

    rows: int | None
    """The array's axis along which its rows follow one another, unless an index has dropped it."""
    columns: int | None
    flipped: tuple[int, ...]


def fit_on(view: Description, stated: Georeference, shape: tuple[int, int]) -> Fit | None:
    """None if the view has no transform. Raises if the file lies elsewhere."""
    if view.georeference is None:
        return None
    if stated.problem or not stated.transform:
        raise RefusedSaveError(str(stated.problem))
    corners = np.array([[0, shape[1], 0, shape[1]], [0, 0, shape[0], shape[0]]])
    pixel = min(math.hypot(*stated.transform[at::3]) for at in (0, 1))
    slack = pixel * _SLACK_ON_A_GRID
    try:
        _require_same_crs(view.georeference, stated, stated.transform.at(*corners), slack)
        grid = grids.Grid.of(view)
        ours = grid.on_map()
    except MetadataError as error:
        if all(axis.coordinate for axis in view.axes if axis.lattice):
            return None
        raise RefusedSaveError(
            f"it has a place on the map, and the view has none: {error}"
        ) from None
    sizes = {"y": grid.y.size, "x": grid.x.size}
    wraps = bool(grid.stated.crs and crs.parse(grid.stated.crs).is_geographic)
    for letters, across, down in itertools.product(("yx", "xy"), (False, True), (False, True)):
        turned = ours.flipped(grid.x.size, grid.y.size, columns=across, rows=down)
        turned = turned if letters == "yx" else turned.transposed
        apart = np.subtract(turned.at(*corners), stated.transform.at(*corners))
        apart[0] -= wraps * FULL_CIRCLE * np.round(apart[0, 0] / FULL_CIRCLE)
        if tuple(map(sizes.get, letters)) == shape and abs(apart).max() <= slack:
            rows, columns = map(grid.positions.get, letters)
            flipped = [grid.positions.get(letter) for letter in "x" * across + "y" * down]
            return Fit(rows, columns, tuple(axis for axis in flipped if axis is not None))
    raise RefusedSaveError(
        f"it covers {_extent(stated.transform, *shape)}, but the view covers "
        f"{_extent(ours, grid.y.size, grid.x.size)}; save it under a new name, or warp it to that"
    )


def _require_same_crs(
    ours: Georeference, theirs: Georeference, corners: tuple[np.ndarray, np.ndarray], slack: float
) -> None:
    if not (ours.crs and theirs.crs):
        return
    if ours.is_crs_assumed and crs.parse(theirs.crs).is_geographic:
        return
    if not crs.are_same(theirs.crs, ours.crs, corners, slack):
        raise RefusedSaveError(
            f"its CRS is not the view's ({crs.name_of(theirs.crs)} against "
            f"{crs.name_of(ours.crs)}); save it under a new name, or reproject it with gdalwarp"
        )


def _extent(transform: Transform, height: int, width: int) -> str:
    xs, ys = transform.at(np.array([0, width, 0, width]), np.array([0, 0, height, height]))
    spans = f"x {min(xs):.10g} to {max(xs):.10g} and y {min(ys):.10g} to {max(ys):.10g}"
    return f"{spans} in {width} by {height} pixels{', askew' * transform.is_rotated}"


def runs_backwards(grid: Grid | None, axis: Axis) -> bool | None:
    """Whether the file starts at the axis's end. None if the array does not say where it lies.

    Raises if it says otherwise. Without a `grid`, the file lies askew.
    """
    if axis.coordinate and axis.coordinate.array.dtype.kind in "iuf":
        array = values.unpack(axis.coordinate.array)
        positions = array.read(everything(array.shape))
        found = grid and _direction(grid, positions)
        if found is None:
            where = (
                "lies askew"
                if grid is None
                else f"starts at {grid.first:g}, in steps of {grid.step:g}"
            )
            raise RefusedSaveError(
                f"along {axis.name} it {where}, but the view runs from "
                f"{positions[0]:g} to {positions[-1]:g}"
            )
        return found
    # data.nc gives a calibrated axis coordinates, by which GDAL turns it upside down.
    if grid and axis.scale and (axis.unit or axis.origin or axis.scale != 1):
        return _direction(grid, (axis.origin or 0) + axis.scale * np.arange(axis.size))
    return None


def _direction(grid: Grid, positions: np.ndarray) -> bool | None:
    stated = grid.first + grid.step * np.arange(len(positions))
    # GDAL moves longitudes from beyond 180 to below 0.
    is_angle = max(abs(stated).max(), abs(positions).max()) <= FULL_CIRCLE
    for turn in (0, FULL_CIRCLE, -FULL_CIRCLE) if is_angle else (0,):
        for is_backward in (False, True):
            apart = stated + turn - (positions[::-1] if is_backward else positions)
            if abs(apart).max() <= abs(grid.step) * _SLACK_IN_PIXELS:
                return is_backward
    return None
