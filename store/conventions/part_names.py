"""What the names of a table's parts say of their order."""

import re
from collections.abc import Iterable
from decimal import Decimal

APPENDED = re.compile(r"part-at-([0-9]{8}T[0-9]{15})-[0-9a-f]{16}")
"""Is in the name of each part that we have added, with the time."""

# A long run of hex digits is a hash, or a count of fixed width, and its digits are no numbers.
_NUMBER = re.compile(r"(?<![0-9A-Za-z])([0-9a-f]{8,})(?![0-9A-Za-z])|0*([0-9]+)")
_NUMERIC_PARTITION = re.compile(r"([^=]+=)(-?[0-9]+(?:\.[0-9]+)?(?:[eE]-?[0-9]{1,3})?)")


def in_order(keys: Iterable[str]) -> list[str]:
    """`part.2` before `part.10`, and `k=-1` before `k=0.5`."""
    return appended_last(sorted(keys, key=lambda key: [*map(_place, key.split("/"))]))


def appended_last(keys: Iterable[str]) -> list[str]:
    """Earlier appends first, and otherwise as they were, so that an append renumbers no row."""
    return sorted(keys, key=time_appended)


def time_appended(key: str) -> str:
    found = APPENDED.search(key.rpartition("/")[2])
    return found[1] if found else ""


def named_after(name: str, last_key: str) -> str:
    """A new part's name, with its time moved on if another machine's clock was ahead of ours."""
    ours, theirs = time_appended(name), time_appended(last_key)
    if not ours or ours > theirs:
        return name
    day, _, clock = theirs.partition("T")
    return name.replace(ours, f"{day}T{int(clock) + 1:015}")


def _place(step: str) -> tuple[str, Decimal, str]:
    if number := _NUMERIC_PARTITION.fullmatch(step.replace("%2B", "").replace("+", "")):
        return number[1], Decimal(number[2]), step
    return _NUMBER.sub(_by_length, step), Decimal("Infinity"), step


def _by_length(number: re.Match[str]) -> str:
    digits = number[1] or number[2]
    return f"{len(digits):04}{digits}"
