"""The attributes that give N5 datasets another calibration, in the convention that they use."""

from collections.abc import Mapping, Sequence
from typing import Any

from fsmount.store.arrays import Axis, Role
from fsmount.store.catalog import Catalog
from fsmount.store.errors import NotWritableError

Axes = Sequence[Axis]
_IMAGEJ_STEPS = {"t": "frameInterval", "z": "pixelDepth", "y": "pixelHeight", "x": "pixelWidth"}


def restated(
    catalog: Catalog, image_path: str | None, levels: Mapping[str, tuple[Axes, Axes]]
) -> dict[str, dict[str, Any]]:
    """By path. `levels` has each dataset's old and new axes, finest first."""
    own = {path: _attributes(catalog, path) for path in levels}
    (finest, (old, new)), *_ = levels.items()
    groups = [group.attributes for _, group, _ in catalog.groups_above(finest)]
    if groups and "multiscales" in groups[0]:
        raise NotWritableError("its N5 group states the calibration a second time, in multiscales")
    if isinstance(own[finest].get("transform"), dict) and "scale" in own[finest]["transform"]:
        return {path: _transform(own[path], axes) for path, (_, axes) in levels.items()}
    if "pixelWidth" in own[finest] and "numChannels" in own[finest]:
        return {path: _imagej(axes) for path, (_, axes) in levels.items()}
    # A size that the finest level inherits may be shared with other datasets, so it gets its own.
    top = finest if image_path is None else image_path
    holders = own | {top: _attributes(catalog, top)}
    found = {path: _sizes(stated, old, new) for path, stated in holders.items()}
    if not found[top] and not found[finest]:
        factors = own[finest].get("downsamplingFactors") or []
        sizes = [axis.scale for axis in new[::-1]]
        sizes[: len(factors)] = [size / by for size, by in zip(sizes, factors, strict=False)]
        found[top] = {"resolution": sizes, "units": _units(new)}
    moved = any(before.origin != after.origin for before, after in zip(old, new, strict=True))
    if moved or any(axis.origin for axis in new):
        if "pixelResolution" in (found[finest] or found[top]) and moved:
            raise NotWritableError("N5's pixelResolution has no place for an origin")
        if any(by != 1 for by in own[finest].get("downsamplingFactors") or ()):
            raise NotWritableError("its origin follows from its downsamplingFactors")
        for path, stated in holders.items():
            if path == top or "offset" in stated:
                found[path]["offset"] = [axis.origin for axis in new[::-1]]
    return found


def _attributes(catalog: Catalog, path: str) -> dict[str, Any]:
    document = catalog.document(path, "attributes.json")
    return document.content if document else {}


def _transform(stated: dict[str, Any], axes: Axes) -> dict[str, Any]:
    if not isinstance(stated.get("transform"), dict):
        raise NotWritableError("its levels state their calibration in different ways")
    ordered = axes[:: -1 if stated["transform"].get("order") == "F" else 1]
    figures = {"scale": [a.scale for a in ordered], "translate": [a.origin for a in ordered]}
    fields = {"transform": stated["transform"] | figures | {"units": _units(ordered[::-1])}}
    if isinstance(stated.get("pixelResolution"), dict):
        sizes = [axis.scale for axis in axes[::-1]]
        fields["pixelResolution"] = {"dimensions": sizes, "unit": _length_unit(axes)}
    return fields


def _imagej(axes: Axes) -> dict[str, Any]:
    fields: dict[str, Any] = {"pixelUnit": _length_unit(axes)}
    for axis in axes:
        if axis.role is Role.TIME and axis.unit:
            raise NotWritableError("Fiji's N5 export has no place for a unit of time")
        if axis.name in _IMAGEJ_STEPS:
            fields[_IMAGEJ_STEPS[axis.name]] = axis.scale
        if axis.role is Role.SPACE:
            fields[f"{axis.name}Origin"] = 0.0 - (axis.origin or 0) / (axis.scale or 1)
    return fields


def _sizes(stated: dict[str, Any], old: Axes, new: Axes) -> dict[str, Any]:
    """Each size that one node states, grown as the finest level's has."""
    ratios = [(b.scale or 1) / (a.scale or 1) for a, b in zip(old[::-1], new[::-1], strict=True)]
    fields: dict[str, Any] = {}
    for name in ("pixelResolution", "resolution"):
        if value := stated.get(name):
            sizes = value["dimensions"] if isinstance(value, dict) else value
            if any(ratio != 1 for ratio in ratios[len(sizes) :]):
                sizes = sizes + [1] * (len(ratios) - len(sizes))
            sizes = [float(f"{size * by:.15g}") for size, by in zip(sizes, ratios, strict=False)]
            is_named = isinstance(value, dict)
            fields[name] = {"dimensions": sizes, "unit": _length_unit(new)} if is_named else sizes
            fields["units"] = _units(new)
    return fields


def _units(axes: Axes) -> list[str]:
    return [axis.unit or "" for axis in axes[::-1]]


def _length_unit(axes: Axes) -> str | None:
    units = {axis.unit for axis in axes if axis.role is Role.SPACE}
    if len(units) > 1:
        raise NotWritableError("its N5 attributes have one unit for all lengths")
    return units.pop() if units else None
