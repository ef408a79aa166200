"""Which files of a folder belong together, by their names alone."""

import datetime
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fsmount.store.errors import MetadataError
from fsmount.store.kv.values import Stat
from fsmount.store.location import derive_key

STACK, TIME = "stack", "time"
_PLANES, _NETCDF = (".tif", ".tiff", ".png"), (".nc", ".nc4", ".cdf")
_NUMBER = re.compile(r"([0-9]+)")
_DATE = re.compile(
    r"(?<![0-9])(?P<year>(19|20)[0-9]{2})(?P<mark>[-_.]?)(?P<month>[01][0-9])(?P=mark)"
    r"(?P<day>[0-3][0-9])(?![0-9])"
)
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
    identity: str
    notes: tuple[str, ...]
    is_numbered: bool
    axes: Mapping[str | None, int] | None = None
    """Of planes, the size of each that their numbers run along, unnamed if they do not say."""
    days: tuple[int, ...] = ()
    """Of planes that are named by date, each one's since 1970."""
    runs: tuple[list[str], ...] = ()
    """Of NetCDF files, those that follow one another. Each run may have other variables."""


def series_in(files: Mapping[str, Stat]) -> Series | None:
    """Raises `MetadataError` if there nearly is one."""
    named = sorted(n for n in files if n.lower().endswith(_PLANES + _NETCDF) and n[0] != ".")
    by_pattern = defaultdict(list)
    for name in named:
        stem, _, suffix = name.rpartition(".")
        by_pattern[f"{_NUMBER.sub('#', stem)}.{suffix.lower()}"].append(name)
    several = {pattern: names for pattern, names in by_pattern.items() if len(names) > 1}
    order: dict[str, Any]
    if not any(pattern.endswith(_PLANES) for pattern in several):
        runs = _runs([name for name in named if name.lower().endswith(_NETCDF)], several)
        names, order = [name for run in runs for name in run], {"runs": runs}
    elif len(several) > 1:
        raise MetadataError(
            f"the folder has several series, {_some([*several])}; give each a folder of its own"
        )
    elif days := _days_of(names := next(iter(several.values()))):
        order = {"axes": {TIME: len(days)}, "days": days}
    else:
        axes, names = _in_order(names)
        order = {"axes": axes}
    if len(names) < 2:
        return None
    members = {name: files[name] for name in names}
    others = [name for name in named if name not in members]
    notes = (f"left out, as they are named otherwise: {_some(others)}",) if others else ()
    return Series(members, derive_key([*members.items()], notes), notes, bool(several), **order)


def _runs(names: list[str], several: Mapping[str, list[str]]) -> tuple[list[str], ...]:
    """A word after the date, as in `sst.20200103_preliminary.nc`, does not leave a day out."""

    def start(name: str) -> str:
        through_last_number = re.sub(r"[^0-9]*$", "", name.rpartition(".")[0])
        return re.sub("[0-9]", "#", through_last_number)

    runs = {pattern: [*run] for pattern, run in several.items()}
    by_start: dict[str, str] = {}
    for pattern in sorted(runs, key=len):
        other = by_start.setdefault(start(runs[pattern][0]), pattern)
        if other != pattern and _dates(runs[other]).isdisjoint(_dates(runs[pattern])):
            runs[other] += runs.pop(pattern)
    taken = {name for run in runs.values() for name in run}
    dates = {pattern: _dates(run) for pattern, run in runs.items()}
    for name in names:
        pattern = by_start.get(start(name), "")
        if name not in taken and pattern and dates[pattern].isdisjoint(_dates([name])):
            runs[pattern].append(name)
    return tuple(runs.values()) or (names,)


def _dates(names: list[str]) -> set[str]:
    return {" ".join(_NUMBER.findall(name.rpartition(".")[0])) for name in names}


def _days_of(names: list[str]) -> tuple[int, ...]:
    """Nothing, unless the names differ in a date and in nothing else."""
    shared = os.path.commonprefix(names)  # noqa: RUF071 - by characters, as these are no paths
    start = re.sub(r"[-_.0-9]*$", "", shared)
    days, rests = [], set()
    for name in names:
        try:
            found = _DATE.search(name, len(start))
            day = found and datetime.date(*map(int, found.group("year", "month", "day")))
        except ValueError:
            return ()
        if not (found and day):
            return ()
        days.append((day - datetime.date(1970, 1, 1)).days)
        rests.add((name[: found.start()], found["mark"], name[found.end() :]))
    return tuple(days) if len(rests) == 1 else ()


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
