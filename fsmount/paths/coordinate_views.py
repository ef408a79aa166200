"""`at_` views: from coordinates as people write them to positions along an axis."""

import abc
import bisect
import math
import re
from fractions import Fraction
from typing import Any

import numpy as np

from fsmount import names
from fsmount.store.arrays import Array, Axis, Indices, cf, everything
from fsmount.store.arrays.selection import simplify
from fsmount.store.arrays.views import values
from fsmount.store.conventions import cf_times as times
from fsmount.store.errors import ViewError
from fsmount.store.runtime.jobs import current_job

MOST_COORDINATES = 1 << 24
_MOST_DIGITS = 40
_UNEVENNESS = 0.1


def positions_at(axis: Axis, text: str) -> Indices | int:
    """For a value, a list `A+B`, or a range `A-B`, `A-` or `AtoB` with an optional `_stepN`.

    A range keeps the axis's own order, whichever way its ends are given.
    """
    ruler = _ruler(axis)
    bound = f"({ruler.bound})"
    form = f"{bound}(?:-{bound}?|to{bound})(?:_step(.+))?"
    if ruler.bound and (span := re.fullmatch(form, text)):
        found = ruler.between(span[1], span[2] or span[3], includes_end=bool(span[3]))
        if not (step := names.parse_count(span[4] or "1")):
            raise ViewError("a step must be 1 or more")
        return ruler.require(found, text)[::step]
    items = [ruler.require(ruler.at(item), item) for item in text.split("+")]
    if len(items) == 1:
        return int(items[0][0]) if len(items[0]) == 1 else items[0]
    return simplify(np.concatenate(items))


class _Ruler(abc.ABC):
    bound: str | None = names.NUMBER
    """How an end of a range is spelled, if the coordinates have an order."""

    def __init__(self, axis: Axis) -> None:
        self.axis = axis

    @abc.abstractmethod
    def at(self, text: str) -> Indices: ...

    @abc.abstractmethod
    def between(self, start: str, end: str | None, *, includes_end: bool) -> Indices: ...

    @abc.abstractmethod
    def extent(self) -> str: ...

    def require(self, found: Indices, text: str) -> Indices:
        if len(found) == 0:
            raise ViewError(f"nothing of {self.axis.name} is at {text}; {self.extent()}")
        return found if isinstance(found, range) else simplify(found)


class _Voxels(_Ruler):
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
        voxel = math.floor(_fraction(text))
        return self._holding(voxel, voxel + 1)

    def between(self, start: str, end: str | None, *, includes_end: bool) -> Indices:
        first = math.floor(_fraction(start))
        last = self._high if end is None else math.floor(_fraction(end))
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


class _Numbers(_Ruler):
    def __init__(self, axis: Axis, coordinates: np.ndarray, is_known: np.ndarray) -> None:
        super().__init__(axis)
        self._coordinates = coordinates
        self._is_known = is_known

    def at(self, text: str) -> Indices:
        """On an even grid of floats, a point selects the cell that it lies in."""
        found = self.between(text, text, includes_end=True)
        centres = self._coordinates
        if len(found) or centres.dtype.kind != "f" or len(centres) < 2:
            return found
        centres = centres.astype(np.float64)
        spacing = (centres[-1] - centres[0]) / (len(centres) - 1)
        distances = np.abs(centres - float(_fraction(text)))
        is_even = (np.abs(np.diff(centres) - spacing) <= _UNEVENNESS * abs(spacing)).all()
        if not is_even or distances.min() > abs(spacing) * (1 + _UNEVENNESS) / 2:
            return found
        nearest = np.flatnonzero(distances == distances.min())
        return nearest[[centres[nearest].argmax()]]  # ties go as in xarray's "nearest"

    def between(self, start: str, end: str | None, *, includes_end: bool) -> Indices:
        past, short = self._after, self._before
        if end is not None and self._value(start) > self._value(end):
            past, short = short, past
        chosen = ~short(start)
        if end is not None:
            chosen &= ~past(end) if includes_end else short(end)
        return np.flatnonzero(chosen & self._is_known)

    def extent(self) -> str:
        known = self._coordinates[self._is_known]
        return f"it runs from {known[0]} to {known[-1]}" if len(known) else "it has no values"

    def _value(self, text: str) -> Fraction:
        return _fraction(text)

    def _before(self, text: str) -> np.ndarray:
        return self._coordinates < self._in_own_type(self._value(text), math.ceil)

    def _after(self, text: str) -> np.ndarray:
        return self._coordinates > self._in_own_type(self._value(text), math.floor)

    def _in_own_type(self, value: Fraction, to_integer: Any) -> Any:
        """So that 51.1 equals a float32 51.1."""
        if self._coordinates.dtype.kind != "f":
            return to_integer(value)
        with np.errstate(over="ignore"):
            return self._coordinates.dtype.type(float(value))


class _Times(_Numbers):
    """A date stands for its whole day, and a time for its whole hour, minute or second."""

    bound = times.DATE

    def __init__(
        self, axis: Axis, coordinates: np.ndarray, is_known: np.ndarray, units: str, calendar: str
    ) -> None:
        super().__init__(axis, coordinates, is_known)
        self._units = units
        self._calendar = calendar

    def at(self, text: str) -> Indices:
        return self.between(text, text, includes_end=True)

    def extent(self) -> str:
        return f"{super().extent()} {self._units}"

    def _value(self, text: str) -> Fraction:
        return times.period(text, self._units, self._calendar)[0]

    def _after(self, text: str) -> np.ndarray:
        _, end = times.period(text, self._units, self._calendar)
        # A float may be too coarse to tell the period's start from its end.
        return super()._after(text) & (self._coordinates >= self._in_own_type(end, math.ceil))


class _Names(_Ruler):
    bound = None

    def __init__(self, axis: Axis, coordinates: np.ndarray) -> None:
        super().__init__(axis)
        self._names = [_spelled(item) for item in coordinates.tolist()]

    def at(self, text: str) -> Indices:
        wanted = names.unescape(text)
        return np.flatnonzero([name == wanted for name in self._names])

    def between(self, start: str, end: str | None, *, includes_end: bool) -> Indices:
        raise ViewError(f"the values of {self.axis.name} have no order")

    def extent(self) -> str:
        return f"its values begin with {', '.join(map(names.escape, self._names[:5]))}"


def _ruler(axis: Axis) -> _Ruler:
    if axis.size == 0:
        raise ViewError(f"{axis.name} is empty")
    if axis.coordinate is None:
        return _Voxels(axis)
    variable = axis.coordinate.array
    attributes, kind = variable.description.attributes, variable.dtype.kind
    if kind in "iuf" and any(name in attributes for name in cf.PACKING):
        variable = values.unpack(variable)
    coordinates = _read(variable, axis.name)
    if kind == "M":
        unit, count = np.datetime_data(coordinates.dtype)
        if unit not in ("ms", "us", "ns") or count != 1:
            unit, coordinates = "s", coordinates.astype("M8[s]")
        counts, units = coordinates.view(np.int64), f"{unit} since 1970-01-01"
        return _Times(axis, counts, ~np.isnat(coordinates), units, "proleptic_gregorian")
    if kind not in "iuf":
        return _Names(axis, coordinates)
    missing = cf.is_missing(coordinates, variable.description.missing_value)
    is_known = np.ones(axis.size, bool) if missing is None else ~missing
    if times.counts_time(attributes):
        calendar = str(attributes.get("calendar", "standard"))
        return _Times(axis, coordinates, is_known, attributes["units"], calendar)
    return _Numbers(axis, coordinates, is_known)


def _read(variable: Array, name: str) -> np.ndarray:
    if variable.shape[0] > MOST_COORDINATES:
        raise ViewError(f"{name} has more than {MOST_COORDINATES:,} coordinates; crop it first")
    variable.engine.expire(variable.origin.sources, older_than=variable.engine.ttl)
    current_job().before_waiting()  # even from the cache, a long coordinate takes a while
    return variable.read(everything(variable.shape))


def _spelled(item: object) -> str:
    if isinstance(item, bytes):
        return item.decode(errors="surrogateescape")
    return str(item).lower() if isinstance(item, bool) else str(item)


def _fraction(text: str) -> Fraction:
    if not re.fullmatch(names.NUMBER, text) or len(text) > _MOST_DIGITS:
        raise ViewError(f"{text!r} is no coordinate (51.5), range (51-52, 51to52) or list (3+7)")
    return Fraction(text)
