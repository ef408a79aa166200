"""Dates as people write them, and as CF coordinates count them in a calendar of their own."""

import datetime
import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal, get_args

import numpy as np

from fsmount.store.arrays.units import seconds_per
from fsmount.store.errors import ViewError

_SECOND = r"[0-9]{2}(?:\.[0-9]{1,9})?"
_CLOCK = rf"(?:T[0-9]{{2}}(?::?[0-9]{{2}}(?::?{_SECOND})?)?)?"
DATE = rf"[0-9]{{4}}(?:(?:[0-9]{{4}}|-[0-9]{{2}}-[0-9]{{2}}){_CLOCK}|-?[0-9]{{2}})?"
"""A year, month, day, hour, minute or second, with or without ISO 8601's separators."""

Period = Literal["hour", "day", "month", "year"]
PERIODS: tuple[Period, ...] = get_args(Period)

_DAY, _HOUR = 86400, 3600
_SECONDS_BY_FIELDS = {3: _DAY, 4: _HOUR, 5: 60, 6: 1}
_COUNTED_SINCE = re.compile(r"\s*(\S+)\s+since\s+(.+)", re.IGNORECASE)
_EPOCH = re.compile(
    r"(?P<year>[+-]?\d{1,7})(?:-(?P<month>\d\d?)(?:-(?P<day>\d\d?))?)?"
    r"(?:(?:T|\s+)(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?(?:\.\d{0,20})?))?)?)?"
    r"\s*(?:Z|UTC|GMT)?(?:(?P<sign>[+-]|(?<=\s))(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?",
    re.IGNORECASE,
)
_MONTHS_PER = {"month": 1, "year": 12, "yr": 12}
_DAYS_PER = {"week": 7, "common_year": 365}
_CALENDAR_BY_ALIAS = {"": "standard", "360": "360_day", "365": "noleap", "366": "all_leap"}
_CALENDAR_ERRORS = (ValueError, TypeError, OverflowError)
_MOST_DAYS = 9e8  # datetime.timedelta holds little more


def counts_time(attributes: Mapping[str, Any]) -> bool:
    return bool(_COUNTED_SINCE.match(str(attributes.get("units"))))


class Timeline:
    """Turns a time coordinate's counts into dates, and back.

    In between, a moment is the seconds since the midnight before the epoch. "Months since" and
    "years since" count the calendar's own months, as CDO does and as their writers mean.
    """

    def __init__(self, units: str, calendar: str = "standard") -> None:
        import cftime

        self.units = units
        self.calendar = _CALENDAR_BY_ALIAS.get(calendar.strip(), calendar.strip().lower())
        counted = _COUNTED_SINCE.match(units)
        unit, since = (counted[1].lower(), counted[2].strip()) if counted else ("", "")
        epoch = _EPOCH.fullmatch(re.sub(r"^(\d{4})(\d\d)(\d\d)", r"\1-\2-\3", since))
        self._months_per_count = _MONTHS_PER.get(unit.removesuffix("s"))
        seconds = seconds_per(unit) or _DAYS_PER.get(unit.removesuffix("s"), 0) * _DAY
        self._seconds_per_count = Fraction(str(seconds))
        if not epoch or not (seconds or self._months_per_count):
            raise ViewError(f"times in {units!r} are not understood; select them by index")
        year, month, day = (int(epoch[field] or 1) for field in ("year", "month", "day"))
        try:
            self.midnight: Any = cftime.datetime(year, month, day, calendar=self.calendar)
        except _CALENDAR_ERRORS as error:
            raise ViewError(
                f"times in {units!r} and the {calendar} calendar are not understood ({error}); "
                "select them by index"
            ) from None
        zone = _clock_seconds(epoch["hours"], epoch["minutes"])
        self._epoch = _clock_seconds(*epoch.group("hour", "minute", "second"))
        self._epoch += zone if epoch["sign"] == "-" else -zone

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "Timeline":
        return cls(str(attributes.get("units")), str(attributes.get("calendar") or ""))

    def period(self, text: str) -> tuple[Fraction, Fraction]:
        """The counts at which the period that `text` names starts and ends."""
        if not re.fullmatch(DATE, text):
            raise ViewError(
                f"{text!r} is no year (2017), month (2017-01), date (2017-01-16) "
                "or time (2017-01-16T01:02:05)"
            )
        whole, _, decimals = text.partition(".")
        fields = [int(whole[:4]), *map(int, re.findall("[0-9]{2}", whole[4:]))]
        try:
            if len(fields) <= 2:
                year, month = (*fields, 1)[:2]
                first = self.midnight.replace(year=year, month=month, day=1)
                start = self._moment_of(first)
                end = self._month_start(first, 12 if len(fields) == 1 else 1)
            else:
                names = ("year", "month", "day", "hour", "minute", "second")
                date = self.midnight.replace(**dict(zip(names, fields, strict=False)))
                start = self._moment_of(date) + Fraction(f"0.{decimals}0")
                end = start + Fraction(_SECONDS_BY_FIELDS[len(fields)], 10 ** len(decimals))
            return self._count(start), self._count(end)
        except _CALENDAR_ERRORS:
            raise ViewError(f"there is no {text} in the {self.calendar} calendar") from None

    def spell(self, count: float) -> str:
        """As ISO 8601, with the time of day unless it is midnight."""
        try:
            microseconds = round(self._moment(Fraction(np.asarray(count).item())) * 10**6)
            date = self.midnight + datetime.timedelta(microseconds=microseconds)
        except _CALENDAR_ERRORS:
            return f"{count} {self.units}"
        return str(date.isoformat()).removesuffix("T00:00:00")

    def periods_holding(self, counts: np.ndarray, period: Period) -> tuple[np.ndarray, np.ndarray]:
        """The counts at which each occupied period starts and ends, in rising order, as long
        doubles of shape (n, 2); and for each of `counts`, the number of its period.
        """
        slack = 5e-7 if counts.dtype.kind == "f" else 0  # cftime rounds to microseconds
        moments = np.floor(self.seconds(counts) + slack).astype(np.int64)
        if period in ("hour", "day"):
            length = _DAY if period == "day" else _HOUR
            firsts = np.unique(moments // length) * length
            spans = np.stack([firsts, firsts + length], axis=1)
        else:
            spans = self._months_holding(np.unique(moments // _DAY), 12 if period == "year" else 1)
        return self.counts(spans), np.searchsorted(spans[:, 1], moments, side="right")

    def _months_holding(self, days: np.ndarray, months: int) -> np.ndarray:
        spans, done = [], 0
        while done < len(days):
            date = self.midnight + datetime.timedelta(days=int(days[done]))
            back = (date.month - 1) % months
            spans.append([int(self._month_start(date, ahead - back)) for ahead in (0, months)])
            done = int(np.searchsorted(days, spans[-1][1] // _DAY))
        return np.array(spans, np.int64)

    def seconds(self, counts: np.ndarray) -> np.ndarray:
        """The moments of finite `counts`, as long doubles."""
        longest = self._seconds_per_count or 31 * _DAY * (self._months_per_count or 1)
        if np.abs(counts.astype(np.float64)).max(initial=0) * float(longest) > _MOST_DAYS * _DAY:
            raise ViewError(f"a time in {self.units!r} is millions of years away; crop it off")
        precise, unit = counts.astype(np.longdouble), self._seconds_per_count
        if not self._months_per_count:
            return np.asarray(precise * unit.numerator / unit.denominator + _long(self._epoch))
        months = precise * self._months_per_count
        whole, which = np.unique(np.floor(months), return_inverse=True)
        starts, ends = (np.array([self._months_on(int(n) + i) for n in whole]) for i in (0, 1))
        into_month = (months - whole[which]) * (ends - starts)[which]
        return np.asarray(starts[which] + into_month + _long(self._epoch))

    def counts(self, seconds: np.ndarray) -> np.ndarray:
        """The counts of those moments, as long doubles."""
        precise, unit = seconds.astype(np.longdouble), self._seconds_per_count
        if not self._months_per_count:
            return np.asarray((precise - _long(self._epoch)) * unit.denominator / unit.numerator)
        moments = (Fraction(*moment.as_integer_ratio()) for moment in precise.flat)
        return np.array([_long(self._count(moment)) for moment in moments]).reshape(seconds.shape)

    def _moment(self, count: Fraction) -> Fraction:
        if not self._months_per_count:
            return self._epoch + count * self._seconds_per_count
        whole, part = divmod(count * self._months_per_count, 1)
        start = self._months_on(whole)
        return self._epoch + start + part * (self._months_on(whole + 1) - start)

    def _count(self, moment: Fraction) -> Fraction:
        seconds = moment - self._epoch
        if not self._months_per_count:
            return seconds / self._seconds_per_count
        whole = 0
        while not (start := self._months_on(whole)) <= seconds < self._months_on(whole + 1):
            # No month is longer than 31 days, so this closes in on the one that holds the moment.
            whole += math.floor((seconds - start) / (31 * _DAY)) or 1
        part = (seconds - start) / (self._months_on(whole + 1) - start)
        return (whole + part) / self._months_per_count

    def _months_on(self, months: int) -> int:
        """The moment of the epoch's day of the month, or of the last day of a shorter month."""
        start, end = (self._month_start(self.midnight, months + i) for i in (0, 1))
        return int(min(start + (self.midnight.day - 1) * _DAY, end - _DAY))

    def _month_start(self, date: Any, months_later: int) -> Fraction:
        skips_zero = not self.midnight.has_year_zero
        year = date.year + (skips_zero and date.year < 0)
        year, month = divmod(12 * year + date.month - 1 + months_later, 12)
        year -= skips_zero and year <= 0
        return self._moment_of(self.midnight.replace(year=year, month=month + 1, day=1))

    def _moment_of(self, date: Any) -> Fraction:
        return Fraction((date - self.midnight) // datetime.timedelta(seconds=1))


def _clock_seconds(hours: str | None, minutes: str | None, seconds: str | None = None) -> Fraction:
    return int(hours or 0) * _HOUR + int(minutes or 0) * 60 + Fraction(seconds or 0)


def _long(value: Fraction) -> np.longdouble:
    whole, part = divmod(value, 1)
    return np.longdouble(whole) + np.longdouble(float(part))
