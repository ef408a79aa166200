"""What an array's numbers count or measure, and how they become numbers of other units."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from fsmount.store.arrays import Description
from fsmount.store.arrays.units import microns_per, seconds_per
from fsmount.store.conventions.cf_times import Timeline, counts_time
from fsmount.store.errors import ViewError

DAY_SECONDS = 86400
TIME_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}
_TICKS = {"Y": "years", "M": "months", "W": "weeks", **TIME_UNITS}
_EARTHLY_CALENDARS = ("standard", "proleptic_gregorian", "julian")
_SYNONYMS = {
    "K": "kelvin|degk|deg_k|degrees?_?k(elvin)?",
    "degC": "celsius|deg_?c|degrees?_?c(elsius)?|\N{DEGREE SIGN}c",
    "degree": "degs?|degrees?(_?(e|east|n|north))?",
    "hPa": "hectopascals?|mb|mbar|millibars?",
    "Pa": "pascals?",
    "%": "percent",
}
_FACTOR = re.compile(r"(/?)\s*([^\W\d]+)(?:(?:\^|\*\*)?([-+]?\d{1,2}))?[\s.*]*")


class MismatchError(ViewError):
    """Two arrays cannot stand for the same things."""


@dataclass(frozen=True)
class Measure:
    units: str | None
    calendar: str | None = None
    """Only dates have one."""

    @classmethod
    def of(cls, description: Description) -> "Measure":
        dtype, attributes = description.dtype, description.attributes
        if dtype.kind in "Mm":
            code, multiple = np.datetime_data(dtype)
            tick = _TICKS.get(code, str(dtype)) if multiple == 1 else str(dtype)
            is_date = dtype.kind == "M"
            return cls(f"{tick} since 1970-01-01", "proleptic_gregorian") if is_date else cls(tick)
        units = str(attributes.get("units") or "").strip() or None
        is_date = counts_time(attributes)
        return cls(units, str(attributes.get("calendar") or "standard") if is_date else None)

    def __str__(self) -> str:
        return f"{self.units!r}" + (f" in the {self.calendar} calendar" if self.calendar else "")

    @property
    def attributes(self) -> dict[str, str]:
        stated = {"units": self.units, "calendar": self.calendar}
        return {name: value for name, value in stated.items() if value}

    @property
    def timeline(self) -> Timeline | None:
        """None unless it counts dates, in a way that is understood."""
        return _timeline(self.units, self.calendar) if self.calendar else None

    def is_same(self, other: "Measure") -> bool:
        """However they are spelled. One that is not stated goes with any."""
        if self == other or not (self.units and other.units):
            return True
        if self.calendar or other.calendar:
            return False
        return _factors(self.units) == _factors(other.units)

    def conversion_to(self, other: "Measure") -> Callable[[np.ndarray], np.ndarray] | None:
        """Of dates, durations and lengths, to long doubles. None if the numbers stay."""
        if self.is_same(other):
            return None
        ours, theirs = self.timeline, other.timeline
        if ours and theirs and (shift := _seconds_between(theirs, ours)) is not None:
            return lambda counts: theirs.counts(ours.seconds(counts) + shift)
        for size_of in (seconds_per, microns_per):
            if (old := size_of(self.units)) and (new := size_of(other.units)):
                times, by = (Fraction(str(old)) / Fraction(str(new))).as_integer_ratio()
                return lambda numbers: numbers.astype(np.longdouble) * times / by
        raise MismatchError(f"{self} cannot be turned into {other}")


@functools.lru_cache(1024)
def _timeline(units: str, calendar: str) -> Timeline | None:
    try:
        return Timeline(units, calendar)
    except ViewError:
        return None


def _seconds_between(first: Timeline, second: Timeline) -> int | None:
    """Of their epochs' days. None if a model's calendar has no such day in the other."""
    start, end = first.midnight, second.midnight
    if start.calendar != end.calendar and {start.calendar, end.calendar} - {*_EARTHLY_CALENDARS}:
        return None
    return int(end.toordinal() - start.toordinal()) * DAY_SECONDS


def _factors(units: str) -> object:
    """Equal for `m/s`, `m s-1` and `metre second**-1`."""
    if (known := _symbol(units.replace(" ", "_"))) in _SYNONYMS:
        return {known: 1}
    if _FACTOR.sub("", units):
        return units
    powers: Counter[object] = Counter()
    for divides, name, power in _FACTOR.findall(units):
        powers[_symbol(name)] += int(power or 1) * (-1 if divides else 1)
    return dict(powers)


def _symbol(name: str) -> object:
    for symbol, spellings in _SYNONYMS.items():
        if name == symbol or re.fullmatch(spellings, name.lower()):
            return symbol
    sizes = microns_per(name), seconds_per(name)
    return sizes if any(sizes) else name
