"""The attributes of an OME-Zarr image that we make or recalibrate."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from fsmount.store.arrays import Axis, Channel, Description, Role, units
from fsmount.store.conventions.ome import systems
from fsmount.store.conventions.ome.image import Image
from fsmount.store.conventions.ome.systems import STEPS, SYSTEMS
from fsmount.store.conventions.ome.transformations import is_scale_and_shift
from fsmount.store.errors import NotWritableError

VERSIONS = {2: "0.4", 3: "0.5"}
"""Of OME-Zarr, by the version of Zarr."""

_LENGTHS = ("angstrom", *(f"{p}meter" for p in ("pico", "nano", "micro", "milli", "centi", "")))
_TIMES = (*(f"{p}second" for p in ("pico", "nano", "micro", "milli", "")), "minute", "hour")


def as_attributes(
    version: int, ome: Mapping[str, Any], within: Image | None = None
) -> dict[str, Any]:
    """0.4 states its version in each part, and later ones once, around them all.

    What lies `within` an image of 0.6 must be of that version too.
    """
    stamp = {"version": VERSIONS[version]}
    if within and version == 3 and (system := systems.intrinsic_system(within.multiscale)):
        stamp = {"version": within.attributes.get("version", "0.6")}
        if "multiscales" in ome:
            ome = {**ome, "multiscales": [_with_system(m, system) for m in ome["multiscales"]]}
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


def recalibrated(image: Image, levels: Sequence[Sequence[Axis]]) -> list[dict[str, Any]]:
    """Its `multiscales`, once its levels have these axes. Raises `NotWritableError`."""
    first, *others = copy.deepcopy(image.attributes["multiscales"])
    if others:
        raise NotWritableError("the image has several pyramids")
    system = systems.intrinsic_system(first)
    entries = (system or first).get("axes") or [None]
    if not all(STEPS in level for level in first["datasets"]) or not isinstance(entries[0], dict):
        raise NotWritableError("OME-Zarr before 0.4 has no place for it")
    if any(not system or step["type"] != "identity" for step in systems.alternatives(first)):
        raise NotWritableError(
            "its transformations to other coordinate systems would no longer fit"
        )
    if not all(is_scale_and_shift(each.get(STEPS) or ()) for each in (first, *first["datasets"])):
        raise NotWritableError("it has other transformations than scales and translations")
    if not system:  # what holds for all levels is folded into each, where it can be changed alone
        first.pop(STEPS, None)
    for level, axes in zip(first["datasets"], levels, strict=True):
        steps, last = transformations(axes), (level[STEPS] or [{}])[-1]
        ends = {name: last[name] for name in ("name", "input", "output") if name in last}
        level[STEPS] = [_as_one(steps) | ends] if system else steps
    for entry, axis in zip(entries, levels[0], strict=True):
        entry.pop("unit", None)
        entry |= {"unit": unit_name(axis.unit)} if axis.unit else {}
    return [first]


def omero(channels: Sequence[Channel], of: Description) -> dict[str, Any]:
    return {"channels": [_channel(channel, of) for channel in channels]}


def unit_name(unit: str) -> str:
    """As the specification spells it, if it knows the unit."""
    for size_of, names in ((units.microns_per, _LENGTHS), (units.seconds_per, _TIMES)):
        if name := {size_of(name): name for name in names}.get(size_of(unit)):
            return name
    return unit


def _with_system(multiscale: Mapping[str, Any], system: Mapping[str, Any]) -> dict[str, Any]:
    """In the form of 0.6, with an intrinsic system of that one's name."""
    name, datasets = system["name"], []
    for level in multiscale["datasets"]:
        ends = {"input": {"path": level["path"]}, "output": {"name": name}}
        datasets.append(level | {STEPS: [_as_one(level[STEPS]) | ends]})
    rest = {key: value for key, value in multiscale.items() if key != "axes"}
    return rest | {SYSTEMS: [{"name": name, "axes": multiscale["axes"]}], "datasets": datasets}


def _as_one(steps: list[dict[str, Any]]) -> dict[str, Any]:
    return steps[0] if len(steps) == 1 else {"type": "sequence", "transformations": steps}


def _axis(axis: Axis) -> dict[str, str]:
    stated = {"name": axis.name, "type": (Role.TIME if axis.role is Role.ROW else axis.role).value}
    return stated | ({"unit": unit_name(axis.unit)} if axis.unit else {})


def _channel(channel: Channel, of: Description) -> dict[str, Any]:
    """The specification wants a colour and a window for each."""
    least, most = of.value_bounds or (0, 1)
    start, end = channel.display_range or (least, most)
    window = {"min": min(least, start), "max": max(most, end), "start": start, "end": end}
    stated = {"color": bytes(channel.colour or (255, 255, 255)).hex().upper(), "window": window}
    return stated | ({"label": channel.name} if channel.name else {})
