"""Dates and times that Spark wrote in Java's old calendar, which is Julian before October 1582.

That calendar also knows no change of a time zone before 1900. Spark reads such a value as the
same date and clock time in the proleptic Gregorian calendar, which Parquet and Arrow use.
"""

import datetime as dt
import re
import zoneinfo
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fsmount.store.tables.values import NANOSECONDS, ticks_of

PREFIX = b"org.apache.spark."
_FIRST_GREGORIAN_DAY = -141_427
_FIRST_DAY_OF_1900 = -25_567
_FIRST_DAY_OF_1800 = -62_091
"""Every zone still had its first offset then."""
_JULIAN_MARCH_OF_YEAR_0 = -719_470
_DAY = 86_400
_EPOCH = dt.datetime(1970, 1, 1)


@dataclass(frozen=True)
class LegacyCalendar:
    zone: str
    """Where the writer's days began. Only Spark 3.2 and later say."""

    def rebase(self, values: pa.Array) -> pa.Array:
        """Of dates or timestamps. Raises `ValueError` if it needs a zone that is unknown."""
        ticks = ticks_of(values)
        numbers = ticks.fill_null(0).to_numpy().astype(np.int64)
        is_date = pa.types.is_date32(values.type)
        per_second = 0 if is_date else NANOSECONDS["s"] // NANOSECONDS[values.type.unit]
        first_sound = _FIRST_GREGORIAN_DAY if is_date else _FIRST_DAY_OF_1900 * _DAY * per_second
        if not (is_old := numbers < first_sound).any():
            return values
        old = numbers[is_old]
        shifts = (
            _days_ahead(old) if is_date else per_second * self._seconds_ahead(old // per_second)
        )
        numbers[is_old] += shifts
        return pa.array(numbers, ticks.type, ticks.is_null().to_numpy(False)).view(values.type)

    def _seconds_ahead(self, seconds: np.ndarray) -> np.ndarray:
        zone = _find_zone(self.zone)
        standard = min(_offset(zone, dt.datetime(2037, month, 1)) for month in (1, 7))
        clock = seconds + standard
        moved = _days_ahead(clock // _DAY) * _DAY
        clock = np.maximum(clock + moved, _FIRST_DAY_OF_1800 * _DAY)
        distinct, places = np.unique(clock, return_inverse=True)
        offsets = [_offset(zone, _EPOCH + dt.timedelta(seconds=s)) for s in distinct.tolist()]
        return standard + moved - np.array(offsets)[places]


def legacy_calendar(
    metadata: Mapping[bytes, bytes], created_by: str, *, is_int96: bool
) -> LegacyCalendar | None:
    """For a file's INT96 times, or for its other times and its dates."""
    marker, first_release = (b"legacyINT96", (3, 1)) if is_int96 else (b"legacyDateTime", (3, 0))
    if version := re.match(rb"([0-9]{1,9})\.([0-9]{1,9})", metadata.get(PREFIX + b"version", b"")):
        is_old = tuple(map(int, version.groups())) < first_release
    else:  # every release since 2.4.6 gives its version
        is_spark = PREFIX + b"sql.parquet.row.metadata" in metadata
        is_old = is_spark and created_by.startswith("parquet-mr")
    if not is_old and PREFIX + marker not in metadata:
        return None
    return LegacyCalendar(metadata.get(PREFIX + b"timeZone", b"UTC").decode(errors="replace"))


def widened(least: int, greatest: int, *, is_date: bool) -> tuple[int, int]:
    """Stored extremes, in days or nanoseconds, as bounds of the values once they are rebased."""
    # Dates keep their order. A time's zone may put it on either side of the ten days lost in 1582.
    day, margin = (1, 0) if is_date else (_DAY * NANOSECONDS["s"], 14)

    def moved(value: int, slack: int) -> int:
        if value // day >= _FIRST_DAY_OF_1900 + margin:
            return value
        return value + day * (int(_days_ahead(np.array(value // day))) + slack)

    return moved(least, -margin), moved(greatest, margin)


def _days_ahead(days: np.ndarray) -> np.ndarray:
    """A leap day that only the Julian calendar has becomes 1 March."""
    since_march = days - _JULIAN_MARCH_OF_YEAR_0
    years = (4 * since_march + 3) // 1461  # which begin in March, so that a leap day comes last
    return np.where(days < _FIRST_GREGORIAN_DAY, 2 - years // 100 + years // 400, 0)


def _find_zone(name: str) -> dt.tzinfo:
    if match := re.fullmatch(r"(?:UTC?|GMT|Z)?(?:([+-])([0-9]{1,2}):?([0-9]{2})?)?", name):
        offset = dt.timedelta(hours=int(match[2] or 0), minutes=int(match[3] or 0))
        return dt.timezone(-offset if match[1] == "-" else offset)
    try:
        return zoneinfo.ZoneInfo(name)
    except (LookupError, OSError, ValueError):
        reason = f"its times before 1900 need the time zone {name!r:.60}; install tzdata"
        raise ValueError(reason) from None


def _offset(zone: dt.tzinfo, clock: dt.datetime) -> int:
    return int((zone.utcoffset(clock) or dt.timedelta()).total_seconds())
