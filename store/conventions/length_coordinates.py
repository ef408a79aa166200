"""Pixel sizes that only coordinate variables state, as in a volume that xarray or netCDF wrote."""

from dataclasses import replace

import numpy as np

from fsmount.store.arrays import Array, Axis, Description, Role, cf
from fsmount.store.arrays.units import microns_per
from fsmount.store.arrays.views import index

_MOST_POSITIONS = 1 << 22
_MOST_UNEVENNESS = 0.01
_METRE = 1e6


def with_note(description: Description) -> Description:
    """Reading them would fetch chunks, which a file's size must not need."""
    if not (names := [axis.name for axis in description.axes if _unit(axis, description)]):
        return description
    note = (
        f"the positions along {', '.join(names)} are in coordinate variables, so TIFF, NRRD, NIfTI "
        "and MRC files have no pixel size; `fsmount copy` gives a copy one where they are even"
    )
    return replace(description, notes=(*description.notes, note))


def measured(array: Array) -> Array:
    """With a pixel size and an origin along each axis whose coordinate is even. Fetches those."""
    description = array.description
    if not any(units := [_unit(axis, description) for axis in description.axes]):
        return array
    axes = tuple(map(_measured, description.axes, units))
    return index.redescribe(array, replace(description, axes=axes))


def _unit(axis: Axis, description: Description) -> str | None:
    """A map's coordinates go into its transform instead."""
    if not axis.coordinate or axis.unit or axis.role is not Role.SPACE:
        return None
    stated = axis.coordinate.array.description
    unit = str(stated.attributes.get("units", "")).strip()
    if not (microns := microns_per(unit)) or stated.dtype.kind not in "iuf":
        return None
    is_on_map = description.georeference or any(each.compass for each in description.axes)
    return None if is_on_map and microns >= _METRE else unit


def _measured(axis: Axis, unit: str | None) -> Axis:
    if not (unit and axis.coordinate and 2 <= axis.size <= _MOST_POSITIONS):
        return axis
    array = axis.coordinate.array
    if any(name in array.description.attributes for name in cf.PACKING):
        return axis
    # The last of a view's bins may be short.
    stored = array.read((range(axis.size - (axis.voxel_width > 1 and axis.size > 2)),))
    if not np.isfinite(stored).all():
        return axis
    first, last = float(str(stored[0])), float(str(stored[-1]))  # float32's 0.1 is 0.1
    digits = 6 if stored.dtype == np.float32 else 12
    step = float(f"{(last - first) / (len(stored) - 1):.{digits}g}")
    error = abs(first + step * np.arange(len(stored)) - stored).max()
    if not step or error > _MOST_UNEVENNESS * abs(step):
        return axis
    # A pixel size cannot say that the positions fall, so that coordinate is still left behind.
    coordinate = axis.coordinate if step < 0 else None
    return replace(axis, unit=unit, scale=step, origin=first, coordinate=coordinate)
