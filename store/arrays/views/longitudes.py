"""Longitudes that cross the seam of their grid, where 350 is followed by 0."""

from dataclasses import replace

import numpy as np

from fsmount.store.arrays import Array, Compass, Cost, Selection, cf, everything
from fsmount.store.arrays.selection import as_array
from fsmount.store.arrays.views import values
from fsmount.store.location import derive_key

FULL_CIRCLE = 360
_MOST_UNWRAPPED = 1 << 24


def monotonic(coordinate: Array) -> Array:
    """340, 350, 0, 10 as -20, -10, 0, 10, with its bounds. Other longitudes stay as they are."""
    if coordinate.dtype.kind not in "iuf" or coordinate.shape[0] > _MOST_UNWRAPPED:
        return coordinate
    centres = _turnable(coordinate)
    companions = {
        name: _Turned(_turnable(bounds), centres, {})
        for name, bounds in coordinate.description.companions.items()
    }
    return _Turned(centres, centres, companions)


def is_longitude(name: str, array: Array) -> bool:
    return cf.compass_of(name, array.description.attributes) is Compass.LONGITUDE


def _turnable(array: Array) -> Array:
    is_packed = not array.description.attributes.keys().isdisjoint(cf.PACKING)
    is_narrow = array.dtype.kind == "u" or array.dtype.itemsize == 1
    return values.unpack(array) if is_packed or is_narrow else array


class _Turned(Array):
    """Longitudes or their bounds, each moved by whole turns to lie beside its neighbours."""

    def __init__(self, base: Array, centres: Array, companions: dict[str, "_Turned"]) -> None:
        description = replace(cf.without(base.description, cf.RANGES), companions=companions)
        origin = replace(
            base.origin,
            sources=base.origin.sources | centres.origin.sources,
            generations=base.origin.generations | centres.origin.generations,
            nesting=max(base.origin.nesting, centres.origin.nesting),
        )
        super().__init__(description, origin, derive_key(base.key, "turned", centres.key))
        self._base, self._centres = base, centres

    def read(self, selection: Selection) -> np.ndarray:
        found = self._base.read(selection)
        centres = _unwrapped(self._centres.read(everything(self._centres.shape)))
        near = centres[as_array(selection[0])].reshape(-1, *[1] * (found.ndim - 1))
        turns = np.nan_to_num(np.rint((near - found) / FULL_CIRCLE))
        return found + (turns * FULL_CIRCLE).astype(self.dtype)

    def cost(self, selection: Selection) -> Cost:
        return self._base.cost(everything(self.shape))


def _unwrapped(stored: np.ndarray) -> np.ndarray:
    stored = stored.astype(np.float64)
    if len(stored) > 2 and _is_monotonic(stored):
        return stored
    unwrapped = np.unwrap(stored, period=FULL_CIRCLE)
    if not _is_monotonic(unwrapped) or (unwrapped == stored).all():
        return stored
    return unwrapped - FULL_CIRCLE * (unwrapped.max() >= FULL_CIRCLE)


def _is_monotonic(numbers: np.ndarray) -> bool:
    steps = np.diff(numbers)
    return bool((steps > 0).all() or (steps < 0).all())
