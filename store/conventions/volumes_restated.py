"""The attributes that give N5 and Zarr arrays another calibration, in the convention they use."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fsmount.store.arrays import Axis, Role
from fsmount.store.arrays.units import microns_per
from fsmount.store.conventions import volumes
from fsmount.store.conventions.volumes import IMAGEJ_STEPS, Attributes
from fsmount.store.errors import NotWritableError

Axes = Sequence[Axis]


def for_array(own: Attributes, axes: Axes, *, is_n5: bool = False) -> dict[str, Any]:
    """For an array that stands alone, and is not downsampled. `own` shows the convention."""
    if volumes.has_transform(own):
        return _transform(own, axes)
    if volumes.is_by_imagej(own):
        return _imagej(axes)
    volume = volumes.Volume([axis.size for axis in axes], own, is_n5)
    name, order = volume.size_name, volume.order
    fields: dict[str, Any] = {"axes": [axis.name for axis in axes[order]]} if "axes" in own else {}
    if "axis_names" in own or "types" in own:
        fields["axis_names"] = [axis.name + "^" * (axis.role is Role.CHANNEL) for axis in axes]
        fields["types"] = [str(Role.TIME if a.role is Role.ROW else a.role) for a in axes]
    sized = axes
    if name == "voxel_size" or len(volume.size_in(own) or axes) < len(axes):
        sized = [axis for axis in axes if axis.role is not Role.CHANNEL]
    if not sized:
        return fields
    sizes = [_plain(axis.scale) for axis in sized[order]]
    if name == "pixelResolution":
        return fields | {name: {"dimensions": sizes, "unit": _length_unit(axes)}}
    if name == "element_size_um":
        lengths = [axis for axis in axes if axis.role is Role.SPACE]
        microns = {a.name: (a.scale or 1) * (microns_per(a.unit) or 1) for a in lengths}
        letters = volumes.sized_by_name(own, own[name])
        old = dict(zip(letters, own[name], strict=False))
        return fields | {name: [(old | microns)[each] for each in letters or microns]}
    fields[name or "resolution"] = sizes
    if "offset" in own or any(axis.origin for axis in sized):
        fields["offset"] = [_plain(axis.origin) for axis in sized[order]]
    stated, units = own.get("units"), [axis.unit or "" for axis in sized[order]]
    # A single text is the unit of all lengths, or else that of the values.
    is_single = isinstance(stated, str)
    if any(units) and (not is_single or (microns_per(stated) and {*units} - {"", stated})):
        fields["units"] = units
    return fields


def with_axis_tags(own: Attributes, names: Sequence[str]) -> dict[str, Any]:
    """With ilastik's tags for just these axes, or with none if it has no tag for one of them."""
    tags, restated = volumes.axis_tags(own), dict(own)
    if tags and [*tags] != [*names]:
        del restated["axistags"]
        if tags.keys() >= {*names}:
            restated["axistags"] = json.dumps({"axes": [tags[name] for name in names]})
    return restated


def for_n5(
    nodes: Mapping[str, Attributes], top: str, levels: Mapping[str, tuple[Axes, Axes]]
) -> dict[str, dict[str, Any]]:
    """By path. `levels` has each dataset's old and new axes, finest first.

    `nodes` has the attributes of those and of `top`, which is their group or the only dataset.
    """
    (finest, (old, new)), *_ = levels.items()
    if volumes.has_transform(nodes[finest]):
        return {path: _transform(nodes[path], axes) for path, (_, axes) in levels.items()}
    if volumes.is_by_imagej(nodes[finest]):
        return {path: _imagej(axes) for path, (_, axes) in levels.items()}
    if "voxel_size" in nodes[finest]:
        return {
            path: for_array(nodes[path], axes, is_n5=True) for path, (_, axes) in levels.items()
        }
    # A size that the finest level inherits may be shared with other datasets, so it gets its own.
    found = {path: _sizes(stated, old, new) for path, stated in nodes.items()}
    factors = nodes[finest].get("downsamplingFactors") or []
    if not found[top] and not found[finest]:
        sizes = [axis.scale for axis in new[::-1]]
        sizes[: len(factors)] = [size / by for size, by in zip(sizes, factors, strict=False)]
        found[top] = {"resolution": sizes, "units": _units(new)}
    moved = any(before.origin != after.origin for before, after in zip(old, new, strict=True))
    if moved or any(axis.origin for axis in new):
        if "pixelResolution" in (found[finest] or found[top]) and moved:
            raise NotWritableError("N5's pixelResolution has no place for an origin")
        if any(by != 1 for by in factors):
            raise NotWritableError("its origin follows from its downsamplingFactors")
        for path, stated in nodes.items():
            if path == top or "offset" in stated:
                found[path]["offset"] = [axis.origin for axis in new[::-1]]
    return found


def _plain(number: float | None) -> float | None:
    """funlib takes only integers."""
    return int(number) if number is not None and float(number).is_integer() else number


def _transform(stated: Attributes, axes: Axes) -> dict[str, Any]:
    if not isinstance(stated.get("transform"), dict):
        raise NotWritableError("its levels state their calibration in different ways")
    ordered = axes[volumes.transform_order(stated["transform"])]
    figures = {"scale": [a.scale for a in ordered], "translate": [a.origin for a in ordered]}
    labels = {"axes": [a.name for a in ordered], "units": _units(ordered[::-1])}
    fields = {"transform": stated["transform"] | figures | labels}
    if isinstance(stated.get("pixelResolution"), dict):
        sizes = [axis.scale for axis in axes[::-1]]
        fields["pixelResolution"] = {"dimensions": sizes, "unit": _length_unit(axes)}
    return fields


def _imagej(axes: Axes) -> dict[str, Any]:
    fields: dict[str, Any] = {"pixelUnit": _length_unit(axes)}
    for axis in axes:
        if axis.role is Role.TIME and axis.unit:
            raise NotWritableError("Fiji's N5 export has no place for a unit of time")
        if axis.name in IMAGEJ_STEPS:
            fields[IMAGEJ_STEPS[axis.name]] = axis.scale
        if axis.role is Role.SPACE:
            fields[f"{axis.name}Origin"] = 0.0 - (axis.origin or 0) / (axis.scale or 1)
    return fields


def _sizes(stated: Attributes, old: Axes, new: Axes) -> dict[str, Any]:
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
