"""Dates as view names spell them, and as CF coordinates count them."""

import datetime
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from fsmount.store.arrays.units import seconds_per
from fsmount.store.errors import ViewError

DATE = r"[0-9]{8}(?:T(?:[0-9]{6}(?:\.[0-9]{1,9})?|[0-9]{4}|[0-9]{2}))?"
_FIELDS = ("year", "month", "day", "hour", "minute", "second")
_SECONDS_BY_LENGTH = {8: 86400, 11: 3600, 13: 60, 15: 1}
_COUNTED_SINCE = re.compile(r"\s*(\S+)\s+since\s+(.+)", re.IGNORECASE)


def counts_time(attributes: Mapping[str, Any]) -> bool:
    return bool(_COUNTED_SINCE.match(str(attributes.get("units"))))


def period(text: str, units: str, calendar: str) -> tuple[Fraction, Fraction]:
    """Where the day, hour, minute or second that `text` names starts and ends, in CF `units`."""
    import cftime

    if not re.fullmatch(DATE, text):
        raise ViewError(f"{text!r} is no date (20170116) or time (20170116T010205)")
    counted = _COUNTED_SINCE.match(units)
    unit = counted and seconds_per(counted[1].lower())
    if not counted or not unit:
        raise ViewError(f"times in {units!r} are unsupported")
    whole, _, decimals = text.partition(".")
    digits = whole.replace("T", "").ljust(14, "0")
    parts = [int(digits[:4]), *map(int, re.findall("..", digits[4:]))]
    try:
        epoch: Any = cftime.num2date(0, f"seconds since {counted[2]}", calendar.lower())
        elapsed = epoch.replace(**dict(zip(_FIELDS, parts, strict=True)), microsecond=0) - epoch
    except (ValueError, TypeError, OverflowError) as error:
        raise ViewError(f"{text} in the {calendar} calendar: {error}") from None
    seconds = Fraction(elapsed // datetime.timedelta(microseconds=1), 10**6)
    start = seconds + Fraction(f"0.{decimals}0")
    length = Fraction(_SECONDS_BY_LENGTH[len(whole)], 10 ** len(decimals))
    return start / Fraction(str(unit)), (start + length) / Fraction(str(unit))
