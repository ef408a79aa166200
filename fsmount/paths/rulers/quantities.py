"""Numbers with a unit, such as `20um` and `500hPa`."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction

from fsmount import names
from fsmount.paths.rulers.base import parse_decimal
from fsmount.store.arrays.units import microns_per, pascals_per, seconds_per
from fsmount.store.errors import ViewError

UNIT = r"(?!to(?![a-z]))(?:[^\W\d_]|%[0-9A-Fa-f]{2})+?"
QUANTITY = rf"{names.NUMBER}(?:{UNIT})?"
_WITH_UNIT = re.compile(rf"({names.NUMBER})({UNIT})")

_DEGREES = re.compile(r"deg|\N{DEGREE SIGN}|degrees?([_ ]?(east|north|e|n))?", re.IGNORECASE)


def is_in_degrees(unit: str) -> bool:
    return bool(_DEGREES.fullmatch(unit))


_MEASURES: tuple[Callable[[str], float | None], ...] = (
    microns_per,
    seconds_per,
    pascals_per,
    lambda unit: 1.0 if is_in_degrees(unit) else None,
)


def unit_of(text: str) -> str:
    """Empty for anything but a number with a unit."""
    return match[2] if (match := _WITH_UNIT.fullmatch(text)) else ""


def with_common_unit(values: Sequence[str]) -> list[str]:
    """In `10to20um` and `1+2s`, a bare number has the unit of the last one that has any."""
    common = next(filter(None, map(unit_of, reversed(values))), "")
    return [value if unit_of(value) else value + common for value in values]


def parse_quantity(text: str, unit: str | None, axis: str) -> Fraction:
    """In `unit`, which a bare number is taken to have."""
    given = unit_of(text)
    number = parse_decimal(text.removesuffix(given))
    if not given or (given := names.unescape(given)) == unit:
        return number
    if not unit:
        raise ViewError(f"the coordinates of {axis} have no unit, so leave out {given!r}")
    for measure in _MEASURES:
        if (theirs := measure(given)) and (ours := measure(unit)):
            return number * Fraction(str(theirs)) / Fraction(str(ours))
    raise ViewError(f"{axis} is in {unit}, and {given!r} cannot be converted to that")
