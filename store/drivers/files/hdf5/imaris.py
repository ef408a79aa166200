"""Imaris's .ims files. Every attribute in them is text, and each volume is padded to its chunks."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Axis
from fsmount.store.arrays.description import make_axes
from fsmount.store.drivers.files.hdf5.facts import GroupFacts
from fsmount.store.drivers.files.hdf5.other_files import array_of
from fsmount.store.drivers.files.hdf5.places import dataset_at, find, members_of
from fsmount.store.drivers.files.hdf5.volumes import Pyramid
from fsmount.store.drivers.files.inside import Inside

_NO_NAME = "(name not specified)"
_MOST_JITTER = 0.01
"""Of the interval. Time points are stamped as they were taken."""


def is_imaris(top: GroupFacts) -> bool:
    return "ImarisDataSet" in top.attributes and {"DataSet", "DataSetInfo"} <= top.children.keys()


class Imaris(Pyramid):
    format, first = "imaris", (0, 0)

    def __init__(self, inside: Inside) -> None:
        self._inside, self._file = inside, inside.file
        times = self._count("DataSet/ResolutionLevel 0", "TimePoint")
        channels = self._count("DataSet/ResolutionLevel 0/TimePoint 0", "Channel")
        image = self._attributes("DataSetInfo/Image")
        shapes = [self._shape(n, image) for n in range(self._count("DataSet", "ResolutionLevel"))]
        t, c, *space = make_axes((times, channels, *shapes[0]), [1] * 5, "tczyx")
        if interval := _interval(self._attributes("DataSetInfo/TimeInfo"), times):
            t = replace(t, scale=interval, unit="s")
        space = [_calibrated(axis, image) for axis in space]
        self.levels = [(t, c, *map(_reduced, space, shape)) for shape in shapes]
        stated = (self._attributes(f"DataSetInfo/Channel {n}") for n in range(channels))
        self.omero = [*map(_channel, stated)]

    def volume(self, level: int, position: tuple[int, ...], path: str) -> Array:
        stored = "DataSet/ResolutionLevel {}/TimePoint {}/Channel {}/Data".format(level, *position)
        return array_of(self._inside, path, *dataset_at(self._file, stored))

    def fits(self, volume: Array, shape: Sequence[int]) -> bool:
        return len(volume.shape) == 3 and all(map(int.__ge__, volume.shape, shape))

    def _attributes(self, path: str) -> Mapping[str, Any]:
        found = find(self._file, path.encode())
        return found.facts.attributes if found else {}

    def _count(self, path: str, kind: str) -> int:
        names = members_of(self._file, path)
        count = sum(name.startswith(f"{kind} ") for name in names)
        if gap := next((n + 1 for n in range(count or 1) if f"{kind} {n}" not in names), 0):
            raise self._file.refusal(f"it has no {path}/{kind} {gap - 1}")
        return count

    def _shape(self, level: int, image: Mapping[str, Any]) -> list[int]:
        own = self._attributes(f"DataSet/ResolutionLevel {level}/TimePoint 0/Channel 0")
        stated = (own.get(f"ImageSize{n}", None if level else image.get(n)) for n in "ZYX")
        sizes = [int(size) for each in stated for size in _numbers(each, 1) if size >= 1]
        if len(sizes) != 3:
            raise self._file.refusal(f"it does not state the size of ResolutionLevel {level}")
        return sizes


def _numbers(stated: object, count: int) -> list[float]:
    """Empty unless the text has that many. Some writers follow their locale's decimal comma."""
    with contextlib.suppress(ValueError):
        found = [*map(float, str(stated).replace(",", ".").split())]
        if len(found) == count and all(map(math.isfinite, found)):
            return found
    return []


def _calibrated(axis: Axis, image: Mapping[str, Any]) -> Axis:
    """The extents are the outer edges of the first and last voxels."""
    number = "xyz".index(axis.name)
    ends = [x for end in ("Min", "Max") for x in _numbers(image.get(f"Ext{end}{number}"), 1)]
    if len(ends) != 2 or ends[0] == ends[1]:
        return axis
    scale, unit = (ends[1] - ends[0]) / axis.size, str(image.get("Unit") or "um")
    return replace(axis, scale=scale, origin=ends[0] + scale / 2, unit=unit)


def _reduced(finest: Axis, size: int) -> Axis:
    """Levels are made by halving, which drops an odd voxel at the end."""
    powers = (1 << bits for bits in range(finest.size.bit_length()))
    factor = next((n for n in powers if finest.size // n == size), finest.size / size)
    scale, origin = finest.scale or 1.0, finest.origin or 0.0
    return replace(
        finest, size=size, scale=scale * factor, origin=origin + scale * (factor - 1) / 2
    )


def _interval(stamps: Mapping[str, Any], count: int) -> float | None:
    """In seconds, if the time points are evenly spaced."""
    try:
        times = [datetime.fromisoformat(stamps[f"TimePoint{n + 1}"]) for n in range(count)]
        seconds = np.array([(time - times[0]).total_seconds() for time in times])
    except (KeyError, ValueError, TypeError):
        return None
    interval = float(seconds[-1]) / max(count - 1, 1)
    is_even = np.abs(seconds - interval * np.arange(count)).max() < _MOST_JITTER * interval
    return interval if is_even else None


def _channel(stated: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if (name := stated.get("Name")) and name != _NO_NAME:
        found["label"] = str(name)
    if stated.get("ColorMode") != "TableColor" and (colour := _numbers(stated.get("Color"), 3)):
        found["color"] = bytes(round(255 * min(max(part, 0), 1)) for part in colour).hex().upper()
    if window := _numbers(stated.get("ColorRange"), 2):
        found["window"] = {"start": window[0], "end": window[1]}
    return found
