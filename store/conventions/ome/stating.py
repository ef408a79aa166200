"""The attributes of an OME-Zarr image that we make."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fsmount.store.arrays import Axis, Channel, Role, units

VERSIONS = {2: "0.4", 3: "0.5"}
"""Of OME-Zarr, by the version of Zarr."""

_LENGTHS = ("angstrom", *(f"{p}meter" for p in ("pico", "nano", "micro", "milli", "centi", "")))
_TIMES = (*(f"{p}second" for p in ("pico", "nano", "micro", "milli", "")), "minute", "hour")


def as_attributes(version: int, ome: Mapping[str, Any]) -> dict[str, Any]:
    """0.4 states its version in each part, and 0.5 once, around them all."""
    stamp = {"version": VERSIONS[version]}
    if version == 3:
        return {"ome": stamp | dict(ome)}
    stamped = {name: ome[name] | stamp for name in ("omero", "image-label") if name in ome}
    if "multiscales" in ome:
        stamped["multiscales"] = [each | stamp for each in ome["multiscales"]]
    return {**ome, **stamped}


def multiscale(
    levels: Sequence[Sequence[Axis]], method: str, *, states_zero: bool = False
) -> dict[str, Any]:
    """The levels are named 0, 1, ..."""
    datasets = [
        {
            "path": str(number),
            "coordinateTransformations": transformations(axes, states_zero=states_zero),
        }
        for number, axes in enumerate(levels)
    ]
    return {"axes": [*map(_axis, levels[0])], "datasets": datasets, "type": method}


def transformations(axes: Sequence[Axis], *, states_zero: bool = False) -> list[dict[str, Any]]:
    steps = [{"type": "scale", "scale": [axis.scale for axis in axes]}]
    if states_zero or any(axis.origin for axis in axes):
        steps.append({"type": "translation", "translation": [axis.origin for axis in axes]})
    return steps


def omero(channels: Sequence[Channel], dtype: np.dtype) -> dict[str, Any]:
    return {"channels": [_channel(channel, dtype) for channel in channels]}


def unit_name(unit: str) -> str:
    """As the specification spells it, if it knows the unit."""
    for size_of, names in ((units.microns_per, _LENGTHS), (units.seconds_per, _TIMES)):
        if name := {size_of(name): name for name in names}.get(size_of(unit)):
            return name
    return unit


def _axis(axis: Axis) -> dict[str, str]:
    stated = {"name": axis.name, "type": (Role.TIME if axis.role is Role.ROW else axis.role).value}
    return stated | ({"unit": unit_name(axis.unit)} if axis.unit else {})


def _channel(channel: Channel, dtype: np.dtype) -> dict[str, Any]:
    """The specification wants a colour and a window for each."""
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    start, end = channel.display_range or (least, most)
    window = {"min": min(least, start), "max": max(most, end), "start": start, "end": end}
    stated = {"color": bytes(channel.colour or (255, 255, 255)).hex().upper(), "window": window}
    return stated | ({"label": channel.name} if channel.name else {})
