"""Holding a file's place on the map against an array's."""

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.stated import Grid
from fsmount.store.arrays import Axis, everything
from fsmount.store.arrays.views import values

_SLACK_IN_PIXELS = 0.25
_FULL_CIRCLE = 360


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
    is_angle = max(abs(stated).max(), abs(positions).max()) <= _FULL_CIRCLE
    for turn in (0, _FULL_CIRCLE, -_FULL_CIRCLE) if is_angle else (0,):
        for is_backward in (False, True):
            apart = stated + turn - (positions[::-1] if is_backward else positions)
            if abs(apart).max() <= abs(grid.step) * _SLACK_IN_PIXELS:
                return is_backward
    return None
