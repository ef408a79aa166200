"""The coordinate system in which an image is shown, among those that its metadata names.

Up to 0.5 there is one, and the transformations that all levels share lead to it in turn. In 0.6
the levels lead to an intrinsic system, and each shared transformation to another. SpatialData
states 0.4 or 0.5, but its shared transformations are such alternatives too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fsmount.store.arrays import Axis, Role
from fsmount.store.conventions import fields
from fsmount.store.conventions.ome.transformations import NotAlongAxesError, Step, lines
from fsmount.store.errors import MetadataError

STEPS = "coordinateTransformations"
SYSTEMS = "coordinateSystems"
_SPATIALDATA_DEFAULT = "global"
_NO_UNIT = "unit"  # SpatialData's placeholder
_MOST_NAMED = 8


def intrinsic_system(multiscale: Mapping[str, Any]) -> dict[str, Any] | None:
    """None before 0.6."""
    if SYSTEMS not in multiscale:
        return None
    systems = fields.objects(multiscale[SYSTEMS], SYSTEMS)
    steps = multiscale["datasets"][0].get(STEPS)
    name = _name(steps[-1].get("output")) if steps else None
    if name is None and len(systems) == 1:
        return systems[0]
    if (found := next((each for each in systems if each["name"] == name), None)) is None:
        raise MetadataError(f"{SYSTEMS} has none named {name!r}")
    return found


def chained_steps(multiscale: Mapping[str, Any]) -> list[Step]:
    """The shared transformations that follow each level's own."""
    return [] if alternatives(multiscale) else list(multiscale.get(STEPS) or ())


def alternatives(multiscale: Mapping[str, Any]) -> list[Step]:
    """The shared transformations, if each is a way to another system."""
    steps = list(multiscale.get(STEPS) or ())
    return steps if SYSTEMS in multiscale or any("output" in step for step in steps) else []


def in_chosen_system(
    multiscale: Mapping[str, Any], axes: tuple[Axis, ...]
) -> tuple[tuple[Axis, ...], tuple[str, ...]]:
    """Axes of the intrinsic system, moved to a better one if there is any, and notes on that."""
    intrinsic = intrinsic_system(multiscale)
    own = intrinsic["name"] if intrinsic else None
    ways = {
        str(_name(step.get("output"))): step
        for step in alternatives(multiscale)
        if not _is_elsewhere(step) and (own is None or _name(step.get("input")) == own)
    }
    if not ways:
        return axes, ()
    outputs: Any
    if intrinsic is None:
        name = _SPATIALDATA_DEFAULT if _SPATIALDATA_DEFAULT in ways else next(iter(ways))
        outputs = ways[name]["output"]
    else:
        # The specification has viewers stay in the intrinsic system, but it may count pixels.
        name = next(iter(ways))
        outputs = {each["name"]: each for each in multiscale[SYSTEMS]}.get(name, {})
        has_lengths = any(axis.unit for axis in axes if axis.role is Role.SPACE)
        if has_lengths or len(ways) > 1 or not any(map(unit_of, outputs.get("axes", ()))):
            return axes, _not_applied(own, [*ways])
    try:
        with fields.reading(f"it is not placed in the coordinate system {name!r}"):
            moved = _moved(axes, ways[name], outputs["axes"])
    except MetadataError as error:
        return axes, (f"positions count pixels, as {error}",)
    return moved, _not_applied(name, [other for other in ways if other != name])


def unit_of(entry: Mapping[str, Any]) -> str | None:
    unit = fields.text(entry.get("unit"))
    return None if unit == _NO_UNIT else unit


def _moved(
    axes: tuple[Axis, ...], step: Step, outputs: Sequence[Mapping[str, Any]]
) -> tuple[Axis, ...]:
    names = [axis.name for axis in axes]
    source = step["input"].get("axes") if isinstance(step.get("input"), dict) else None
    inputs = [entry["name"] for entry in source] if source else names
    found, moved = dict(zip(inputs, lines([step], len(inputs)), strict=True)), []
    for axis in axes:
        if (line := found.get(axis.name)) and line.output is not None:
            target = outputs[line.output]
            if target["name"] != axis.name and target["name"] in names:
                raise NotAlongAxesError(f"it turns {axis.name} into {target['name']}")
            scale, origin = (axis.scale or 1) * line.scale, (axis.origin or 0) * line.scale
            axis = replace(axis, scale=scale, origin=origin + line.origin, unit=unit_of(target))
        moved.append(axis)
    return tuple(moved)


def _not_applied(chosen: str | None, others: Sequence[str]) -> tuple[str, ...]:
    listed = ", ".join(map(repr, others[:_MOST_NAMED]))
    return (f"positions are in the coordinate system {chosen!r}, not in {listed}",) * bool(others)


def _name(end: Any) -> Any:
    """Drafts of 0.6 give just the name."""
    return end.get("name") if isinstance(end, dict) else end


def _is_elsewhere(step: Step) -> bool:
    """It links the image to one of its label images."""
    ends = (step.get("input"), step.get("output"))
    return any(isinstance(end, dict) and end.get("path") for end in ends)
