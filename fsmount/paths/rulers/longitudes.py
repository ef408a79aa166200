"""The ruler for longitudes, on which -10 and 350 are one meridian."""

import math
from fractions import Fraction

import numpy as np

from fsmount.paths.rulers.numbers import UNEVENNESS, Numbers
from fsmount.store.arrays import Axis, Indices
from fsmount.store.arrays.views.longitudes import FULL_CIRCLE as TURN

MOST_DEGREES = 3 * TURN
"""Beyond this, the numbers are no longitudes, whatever they are called."""
_TURNS = sorted(range(-4, 5), key=abs)
_ROUNDING = 1e-4  # float32 keeps no more of 360.1


class Longitudes(Numbers):
    def __init__(
        self, axis: Axis, coordinates: np.ndarray, is_known: np.ndarray, unit: str | None
    ) -> None:
        super().__init__(axis, coordinates, is_known, unit or "degrees")
        self._degrees = degrees = coordinates.astype(np.float64)
        known = degrees[is_known]
        self._unwrapped = (
            known if len(known) > 2 and _direction(known) else np.unwrap(known, period=TURN)
        )
        self._direction = _direction(self._unwrapped)
        steps = np.diff(np.sort(self._unwrapped))
        self._widest_step = steps.max(initial=0)
        self._same_meridian = min(_ROUNDING, steps.min(initial=TURN) / 2)

    def at(self, text: str) -> Indices:
        value = self._value(text)
        for meridian in (value, *(value % TURN + turns * TURN for turns in _TURNS)):
            if (found := self._within(meridian, meridian, includes_end=True)).any():
                return np.flatnonzero(found)
        offsets = (self._degrees - float(value % TURN) + TURN / 2) % TURN - TURN / 2
        return self._cell(self._unwrapped, offsets) if self.is_known.all() else range(0)

    def between(self, start: str, end: str | None, *, includes_end: bool) -> Indices:
        """Ends that are given east first take the shorter way round, unless it leaves the grid
        and comes back to it.
        """
        first = self._value(start)
        if end is None:
            return self._east_of(first)
        last = self._value(end)
        if TURN / 2 < first - last < TURN:
            across = self._box(first, last + TURN, includes_end=includes_end)
            if not self._has_gap(across):
                return across
        return self._box(first, last, includes_end=includes_end)

    def _box(self, start: Fraction, end: Fraction, *, includes_end: bool) -> Indices:
        """Each meridian between the ends once, in the direction in which the axis runs."""
        west = min(start, end)
        as_written = self._within(start, end, includes_end=includes_end)
        turned = np.full(self.axis.size, np.nan)  # degrees east of the box's western end
        for turns in sorted(_TURNS):
            shift = (turns - math.floor(west / TURN)) * TURN
            inside = self._within(start + shift, end + shift, includes_end=includes_end)
            turned[inside] = self._degrees[inside] - float(west + shift)
        found = np.flatnonzero(~np.isnan(turned))
        if not self._direction or not len(found):
            return found
        found = found[np.argsort(turned[found], kind="stable")]
        meridians = np.cumsum(np.diff(turned[found], prepend=-np.inf) > self._same_meridian)
        if len(np.unique(meridians[as_written[found]])) == meridians[-1]:
            stored = np.flatnonzero(as_written)
            if not self._has_gap(stored):
                return stored
        if len(found) == len(self._unwrapped) and not self._is_global():
            return np.sort(found)
        # A cyclic point repeats a meridian. Of the two, take the one that was named.
        preferred = np.lexsort((~as_written[found], meridians))
        once = preferred[np.unique(meridians[preferred], return_index=True)[1]]
        return found[once][:: self._direction]

    def _east_of(self, start: Fraction) -> Indices:
        """To the eastern edge of a regional grid. A global one has only its stored numbers."""
        if len(self._unwrapped) and not self._is_global():
            end = start + (Fraction(self._unwrapped.max() + self._same_meridian) - start) % TURN
            if end - start <= np.ptp(self._unwrapped) + 2 * self._same_meridian:
                return self._box(start, end, includes_end=True)
        return np.flatnonzero(self._within(start, None, includes_end=False))

    def _is_global(self) -> bool:
        return bool(TURN - np.ptp(self._unwrapped) <= self._widest_step * (1 + UNEVENNESS))

    def _has_gap(self, positions: Indices) -> bool:
        if not self._direction:
            return False
        steps = np.diff(self._degrees[positions]) * self._direction % TURN
        return bool((steps > self._widest_step * (1 + UNEVENNESS)).any())


def _direction(degrees: np.ndarray) -> int:
    """1 if they rise, -1 if they fall, and 0 if they do both or repeat."""
    steps = np.diff(degrees)
    return 1 if (steps > 0).all() else -1 if (steps < 0).all() else 0
