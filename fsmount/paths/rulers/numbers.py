"""Rulers for coordinate variables that hold numbers or times."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from fsmount.paths.rulers.base import Ruler
from fsmount.paths.rulers.quantities import QUANTITY, parse_quantity, unit_of
from fsmount.store.arrays import Axis, Indices
from fsmount.store.conventions.cf_times import DATE, Timeline
from fsmount.store.conventions.geo import crs

UNEVENNESS = 0.1


class Numbers(Ruler):
    bound = QUANTITY

    def __init__(
        self, axis: Axis, coordinates: np.ndarray, is_known: np.ndarray, unit: str | None
    ) -> None:
        super().__init__(axis)
        self.coordinates, self.is_known, self._unit = coordinates, is_known, unit

    def at(self, text: str) -> Indices:
        value = self._value(text)
        found = np.flatnonzero(self._within(value, value, includes_end=True))
        if len(found):
            return found
        centres = self.coordinates.astype(np.float64)
        return self._cell(centres, centres - float(value))

    def between(self, start: str, end: str | None, *, includes_end: bool) -> Indices:
        last = None if end is None else self._value(end)
        return np.flatnonzero(self._within(self._value(start), last, includes_end=includes_end))

    def extent(self) -> str:
        known = self.coordinates[self.is_known]
        if not len(known):
            return "it has no values"
        return f"it runs from {self._spelled(known[0])} to {self._spelled(known[-1])}" + (
            f" {self._unit}" if self._unit else ""
        )

    def _spelled(self, coordinate: Any) -> str:
        return str(coordinate)

    def _value(self, text: str) -> Fraction:
        unit, lattice = self._unit, self.axis.lattice
        if not unit and unit_of(text) and lattice and lattice.crs:
            unit = crs.unit_of(lattice.crs)
        return parse_quantity(text, unit, self.axis.name)

    def _cell(self, centres: np.ndarray, offsets: np.ndarray) -> Indices:
        """On an even grid of floats, the cell that holds the point that `offsets` count from."""
        if self.coordinates.dtype.kind != "f" or len(centres) < 2:
            return range(0)
        spacing, distances = (centres[-1] - centres[0]) / (len(centres) - 1), np.abs(offsets)
        is_even = (np.abs(np.diff(centres) - spacing) <= UNEVENNESS * abs(spacing)).all()
        if not is_even or distances.min() > abs(spacing) * (1 + UNEVENNESS) / 2:
            return range(0)
        nearest = np.flatnonzero(distances == distances.min())
        return nearest[[offsets[nearest].argmax()]]  # ties go as in xarray's "nearest"

    def _within(self, start: Fraction, end: Fraction | None, *, includes_end: bool) -> np.ndarray:
        past, short = self._above, self._below
        if end is not None and start > end:
            past, short = short, past
        chosen = ~short(start) & self.is_known
        if end is not None:
            chosen &= ~past(end) if includes_end else short(end)
        return chosen

    def _below(self, value: Fraction) -> np.ndarray:
        return self.coordinates < self._in_own_type(value, math.ceil)

    def _above(self, value: Fraction) -> np.ndarray:
        return self.coordinates > self._in_own_type(value, math.floor)

    def _in_own_type(self, value: Fraction, to_integer: Callable[[Fraction], int]) -> Any:
        """So that 51.1 equals a float32 51.1."""
        if self.coordinates.dtype.kind != "f":
            return to_integer(value)
        with np.errstate(over="ignore"):
            return self.coordinates.dtype.type(float(value))


class Times(Numbers):
    """A date stands for its whole year, month or day, and a time for its hour, minute or second."""

    bound = DATE

    def __init__(
        self, axis: Axis, counts: np.ndarray, is_known: np.ndarray, timeline: Timeline
    ) -> None:
        super().__init__(axis, counts, is_known, None)
        self.timeline = timeline

    def at(self, text: str) -> Indices:
        return self.between(text, text, includes_end=True)

    def between(self, start: str, end: str | None, *, includes_end: bool) -> Indices:
        first = self.timeline.period(start)
        last = None if end is None else self.timeline.period(end)
        if last and last[1] <= first[0]:
            chosen = ~self._after(first) & (
                ~self._below(last[0]) if includes_end else self._after(last)
            )
        else:
            chosen = ~self._below(first[0])
            if last:
                chosen &= ~self._after(last) if includes_end else self._below(last[0])
        return np.flatnonzero(chosen & self.is_known)

    def keeps_axis(self, text: str) -> bool:
        """A year or a month does, as in xarray, so the rank is the same for each of them."""
        return len(text) <= len("2020-02")

    def _spelled(self, coordinate: Any) -> str:
        return self.timeline.spell(coordinate)

    def _after(self, period: tuple[Fraction, Fraction]) -> np.ndarray:
        # A float may be too coarse to tell the period's start from its end.
        return self._above(period[0]) & ~self._below(period[1])
