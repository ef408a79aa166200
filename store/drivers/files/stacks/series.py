"""Which files of a folder belong together, by their names alone."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from fsmount.store.errors import MetadataError
from fsmount.store.kv.values import Stat
from fsmount.store.location import derive_key

STACK = "stack"
_PLANES, _NETCDF = (".tif", ".tiff", ".png"), (".nc", ".nc4", ".cdf")
_NUMBER = re.compile(r"([0-9]+)")
_WORD_BEFORE = re.compile(r"([A-Z]+|[A-Z]?[a-z]+)[-_ ]?$")
_AXIS_BY_WORD = {
    **dict.fromkeys(("t", "time", "tp", "tm", "frame"), "t"),
    **dict.fromkeys(("c", "ch", "chn", "channel", "w", "band"), "c"),
    **dict.fromkeys(("z", "slice", "plane", "section"), "z"),
}
_MOST_NAMED = 3


@dataclass(frozen=True)
class Series:
    files: Mapping[str, Stat]
    """Planes are in the C order of `axes`."""
    axes: Mapping[str | None, int] | None
    """The size of each that the numbers of planes run along, unnamed if they do not say. None for
    NetCDF, whose times give the order."""
    identity: str
    notes: tuple[str, ...]
    is_numbered: bool


def series_in(files: Mapping[str, Stat]) -> Series | None:
    """Raises `MetadataError` if there nearly is one."""
    named = sorted(n for n in files if n.lower().endswith(_PLANES + _NETCDF) and n[0] != ".")
    by_pattern = defaultdict(list)
    for name in named:
        stem, _, suffix = name.rpartition(".")
        by_pattern[f"{_NUMBER.sub('#', stem)}.{suffix.lower()}"].append(name)
    several = {pattern: names for pattern, names in by_pattern.items() if len(names) > 1}
    if len(several) > 1:
        raise MetadataError(
            f"the folder has several series, {_some([*several])}; give each its own"
        )
    names = next(iter(several.values()), [n for n in named if n.lower().endswith(_NETCDF)])
    if len(names) < 2:
        return None
    axes, names = _in_order(names) if names[0].lower().endswith(_PLANES) else (None, names)
    members = {name: files[name] for name in names}
    others = [name for name in named if name not in members]
    notes = (f"left out, as they are named otherwise: {_some(others)}",) if others else ()
    return Series(members, axes, derive_key([*members.items()]), notes, bool(several))


def _in_order(names: list[str]) -> tuple[dict[str | None, int], list[str]]:
    parts = _NUMBER.split(names[0])
    numbers = {name: [*map(int, _NUMBER.findall(name))] for name in names}
    used = [sorted({*column}) for column in zip(*numbers.values(), strict=True)]
    varying = [at for at, values in enumerate(used) if len(values) > 1]
    axes = {at: _axis_after(parts[2 * at]) for at in varying}
    if len(axes) > 1 and (None in axes.values() or len({*axes.values()}) < len(axes)):
        raise MetadataError(
            f"several numbers vary in names such as {names[0]}, "
            "and they are not marked as t, c and z"
        )
    for at in varying:
        first = used[at][0]
        if gap := next((first + n for n, got in enumerate(used[at]) if got != first + n), None):
            before = next(name for name in names if numbers[name][at] == gap - 1)
            raise MetadataError(f"the planes' numbers have a gap: no {gap} follows {before}")
    varying.sort(key=lambda at: "tcz".find(axes[at] or ""))
    by_place: dict[tuple[int, ...], str] = {}
    for name in names:
        if (other := by_place.setdefault(tuple(numbers[name][at] for at in varying), name)) != name:
            raise MetadataError(f"{other} and {name} have the same number")
    sizes = {axes[at]: len(used[at]) for at in varying}
    if (count := math.prod(sizes.values())) != len(names):
        raise MetadataError(f"the planes' numbers have a gap: {len(names)} of {count} are there")
    return sizes, [by_place[place] for place in sorted(by_place)]


def _axis_after(text: str) -> str | None:
    word = _WORD_BEFORE.search(text)
    return _AXIS_BY_WORD.get(word[1].lower()) if word else None


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
