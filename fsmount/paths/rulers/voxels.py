"""Rulers for axes that have no coordinate variable: voxel numbers, and calibrated positions."""

import bisect
import math
from fractions import Fraction

import numpy as np

from fsmount import names
from fsmount.paths.rulers.base import Ruler, parse_decimal
from fsmount.paths.rulers.quantities import QUANTITY, parse_quantity
from fsmount.store.arrays import Axis, Indices
from fsmount.store.errors import ViewError

_SLACK = Fraction(1, 10**4)
"""Of a step. Pixel sizes are rounded, often to float32, and 3 * 0.1 is not 0.3."""


class Voxels(Ruler):
    """Voxel 3010 reaches from 3010 up to 3011, so Neuroglancer's 3010.5 lies within it."""

    def __init__(self, axis: Axis) -> None:
        super().__init__(axis)
        if not axis.voxel_width:
            raise ViewError(
                f"the coordinates of {axis.name} are unknown: mount the group that holds them, "
                "see that they are readable, and put at_ before a bin of scattered positions"
            )
        self._voxels = voxels = axis.voxel_coordinates
        ends = (voxels[0], voxels[-1]) if isinstance(voxels, range) else voxels
        self._low, self._high = int(min(ends)), int(max(ends)) + axis.voxel_width

    def at(self, text: str) -> Indices:
        voxel = math.floor(parse_decimal(text))
        return self._holding(voxel, voxel + 1)

    def between(self, start: str, end: str | None, *, includes_end: bool) -> Indices:
        first = math.floor(parse_decimal(start))
        last = self._high if end is None else math.floor(parse_decimal(end))
        if last < first and end is not None:
            low, high = last + (not includes_end), first + 1
        else:
            low, high = first, last + includes_end
        if low < self._low or high > self._high:
            raise ViewError(f"it is out of range: along {self.axis.name}, {self.extent()}")
        return self._holding(low, high) if low < high else range(0)

    def extent(self) -> str:
        return f"its voxels are {self._low} to {self._high - 1}"

    def _holding(self, low: int, high: int) -> Indices:
        voxels, low = self._voxels, low - self.axis.voxel_width + 1
        if not isinstance(voxels, range):
            return np.flatnonzero((voxels >= low) & (voxels < high))
        ascending = voxels if voxels.step > 0 else voxels[::-1]
        start, stop = bisect.bisect_left(ascending, low), bisect.bisect_left(ascending, high)
        if voxels.step < 0:
            start, stop = len(voxels) - stop, len(voxels) - start
        return range(start, stop)


class Calibrated(Ruler):
    """By pixel size and origin: a range takes the centres in it, and a point its pixel."""

    bound = QUANTITY

    def __init__(self, axis: Axis) -> None:
        super().__init__(axis)
        if not axis.unit:
            raise ViewError(
                f"{axis.name} has no unit; leave the unit out to count voxels, "
                f"or use indices such as {names.escape(axis.name)}_0-{axis.size}"
            )
        if not axis.scale or axis.origin is None:
            raise ViewError(f"{axis.name} is unevenly spaced; put at_ before a list of indices")
        self._scale, self._origin = Fraction(str(axis.scale)), Fraction(str(axis.origin))

    def at(self, text: str) -> Indices:
        """A point between two pixels belongs to the one with the greater coordinate."""
        upwards = _SLACK if self._scale > 0 else -_SLACK
        position = math.floor(self._position(text) + Fraction(1, 2) + upwards)
        return range(max(position, 0), min(position + 1, self.axis.size))

    def between(self, start: str, end: str | None, *, includes_end: bool) -> Indices:
        first = self._position(start)
        if end is None:
            is_rising, last = self._scale > 0, Fraction(self.axis.size if self._scale > 0 else -1)
        else:
            last = self._position(end)
            is_rising = first <= last
        beyond = _SLACK if includes_end else -_SLACK
        low, high = (
            (first - _SLACK, last + beyond) if is_rising else (last - beyond, first + _SLACK)
        )
        start_at = min(max(math.ceil(low), 0), self.axis.size)
        return range(start_at, max(min(math.floor(high) + 1, self.axis.size), start_at))

    def extent(self) -> str:
        last = self._origin + (self.axis.size - 1) * self._scale
        return f"it runs from {float(self._origin):.10g} to {float(last):.10g} {self.axis.unit}"

    def _position(self, text: str) -> Fraction:
        return (parse_quantity(text, self.axis.unit, self.axis.name) - self._origin) / self._scale
