"""The axes, coordinates and companions of arrays that are joined. None is made up."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Axis, Channel, Description, cf
from fsmount.store.arrays.variables import CoordinateVariable
from fsmount.store.arrays.views import index
from fsmount.store.arrays.views.mosaic import Mosaic
from fsmount.store.arrays.views.numpy_index import new_axis
from fsmount.store.conventions.labelled import alignment, coding
from fsmount.store.conventions.labelled.labels import MOST_LABELS, is_calibrated, labels_of
from fsmount.store.conventions.labelled.measures import Measure, MismatchError
from fsmount.store.conventions.labelled.parts import BY_POSITION, Part

_UNCALIBRATED: Mapping[str, Any] = {"unit": None, "scale": 1.0, "origin": 0.0, "voxels": None}
_MOST_CELLS_OF_A_COVER = 1 << 24


def shared_axis(own: Sequence[Axis]) -> Axis:
    """Of one that every part spans: the first coordinate, and whatever else is true of all."""
    axis = next((each for each in own if each.coordinate), own[0])
    if len({tuple(channel.name for channel in each.channels or ()) for each in own} - {()}) > 1:
        axis = replace(axis, channels=None)
    return axis if axis.coordinate else _calibrated(axis, own, [0] * len(own))


def joined_axis(name: str, size: int, parts: Sequence[Part], *, is_overlay: bool) -> Axis:
    own, starts = [part.axes[name] for part in parts], [part.corner[name] for part in parts]
    first = own[0]
    axis = replace(
        first,
        size=size,
        chunk_offset=(first.chunk_offset - starts[0]) % first.chunk,
        channels=_channels(own, starts, size),
        coordinate=None,
        lattice=None,
        voxels=None,
        voxel_width=1,
    )
    axis = _calibrated(axis, own, starts, is_overlay=is_overlay)
    is_uneven = not is_overlay and axis.scale is None
    if not (is_uneven or any(each.coordinate for each in own)):
        return axis if all(each.voxel_width for each in own) else replace(axis, voxel_width=0)
    labels = [labels_of(each, part.array) for each, part in zip(own, parts, strict=True)]
    known = [each for each in labels if each]
    joined = _joined(name, known, parts, {name: size}) if len(known) == len(own) else None
    if joined is None:  # and positions must not pass for coordinates
        return replace(axis, scale=None, origin=None, voxel_width=0)
    coordinate = CoordinateVariable(joined)
    lattice = first.lattice and first.lattice.over(coordinate)
    return replace(axis, coordinate=coordinate, lattice=lattice)


def _channels(own: Sequence[Axis], starts: Sequence[int], size: int) -> tuple[Channel, ...] | None:
    if not any(axis.channels for axis in own) or size > MOST_LABELS:
        return None
    channels = [Channel()] * size
    for axis, start in zip(own, starts, strict=True):
        channels[start : start + axis.size] = axis.channels or [Channel()] * axis.size
    return tuple(channels)


def _calibrated(
    axis: Axis, own: Sequence[Axis], starts: Sequence[int], *, is_overlay: bool = False
) -> Axis:
    """`axis` with the scale and the origin that hold for each part, where it now starts."""
    rulers = [_ruler(each, own[0].unit) for each in own]
    scales, origins = [ruler[0] for ruler in rulers], [ruler[1] for ruler in rulers]
    step, is_in_one_place = scales[0], _are_close(origins, abs(scales[0]))
    if all(each.size == 1 for each in own) and starts[-1] != starts[0] and not is_in_one_place:
        step = (origins[-1] - origins[0]) / (starts[-1] - starts[0])
    zeros = [origin - start * step for origin, start in zip(origins, starts, strict=True)]
    steps = [scale if each.size > 1 else step for scale, each in zip(scales, own, strict=True)]
    is_even = bool(step) and _are_close([step, *steps], 0) and _are_close(zeros, abs(step))
    if not any(map(is_calibrated, own)):
        return axis if is_even and not any(starts) else replace(axis, **_UNCALIBRATED)
    # An overlay's offsets say where its layers lie, if those do not.
    if is_even or (is_overlay and is_in_one_place and _are_close(scales, 0)):
        return replace(axis, unit=own[0].unit, scale=step, origin=zeros[0])
    is_apart = any(starts) and not (is_in_one_place or is_overlay or math.isnan(sum(origins)))
    has_one_width = _are_close([abs(scale) for scale in scales], 0) and not is_apart
    return replace(axis, scale=scales[0] if has_one_width else None, origin=None)


def _ruler(axis: Axis, unit: str | None) -> tuple[float, float]:
    """Its scale and its origin in `unit`. NaN where that is unknown."""
    numbers = np.array([axis.scale, axis.origin], float)
    try:
        convert = Measure(axis.unit).conversion_to(Measure(unit))
    except MismatchError:
        return math.nan, math.nan
    scale, origin = map(float, convert(numbers) if convert else numbers)
    return (scale, origin) if bool(axis.unit) == bool(unit) else (math.nan, math.nan)


def _are_close(numbers: Sequence[float], step: float) -> bool:
    slack = step / 1000 if step > 0 else 0
    return all(math.isclose(number, numbers[0], abs_tol=slack) for number in numbers)


def joined_companions(
    parts: Sequence[Part], sizes: Mapping[str, int], along: str | None, mapping: str | None
) -> dict[str, Array]:
    """Those that every part has. `sizes` are those of the joined axes, and `mapping` is kept."""
    found = {}
    for name, first in parts[0].array.description.companions.items():
        own = [part.array.description.companions.get(name) for part in parts]
        present = [each for each in own if each]
        if name == mapping:
            found[name] = first
        elif len(present) < len(parts) or not {*first.description.names} <= {*parts[0].axes}:
            continue
        elif not any(each.shape for each in present) and _are_equal(present, parts[0].is_lazy):
            found[name] = first
        else:
            if along and not all(each.shape for each in present):
                lengths = (part.axes[along].size for part in parts)
                present = [
                    _spread(each, along, n) for each, n in zip(present, lengths, strict=True)
                ]
            if joined := _joined(name, present, parts, sizes):
                found[name] = joined
    return found


def _are_equal(scalars: Sequence[Array], is_lazy: bool) -> bool:
    """Without a fetch, if `is_lazy`, only as far as is known."""
    if is_lazy:
        return all(alignment.are_one(each, scalars[0]) for each in scalars)
    with contextlib.suppress(MismatchError):
        for each in scalars:
            alignment.require_equal(each, scalars[0])
        return True
    return False


def _spread(companion: Array, along: str, length: int) -> Array:
    """A scalar, and its bounds, repeated for each position of its part."""
    if companion.shape or length > MOST_LABELS:
        return companion

    def repeated(array: Array) -> Array:
        return index.take(new_axis(array, 0, along), 0, np.zeros(length, np.int64))

    bounds = {name: repeated(each) for name, each in companion.description.companions.items()}
    spread = repeated(companion)
    return index.redescribe(spread, replace(spread.description, companions=bounds))


def _joined(
    name: str, own: Sequence[Array], parts: Sequence[Part], sizes: Mapping[str, int]
) -> Array | None:
    """A coordinate of each part as one, with its bounds. None if they leave a gap."""
    names = own[0].description.names
    if not names or any({*each.description.names} != {*names} for each in own):
        return None
    own = [alignment.in_axis_order(each, names) for each in own]
    corners = [[part.corner[axis] for axis in names] for part in parts]
    if sizes.keys().isdisjoint(names):
        joined = parts[0].aligned(own[0])
    elif not is_covered(corners, [each.shape for each in own]):
        return None
    else:
        with alignment.explained(f"the {name} of the arrays cannot be joined", BY_POSITION):
            joined = _pieced_together(own, parts, sizes)
            bounds = _joined_bounds(own, parts, sizes)
        stated = {
            k: v for k, v in own[0].description.attributes.items() if k in cf.BOUNDS and bounds
        }
        description = cf.without(joined.description, cf.BOUNDS, companions=bounds)
        attributes = {**description.attributes, **stated}
        joined = index.redescribe(joined, replace(description, attributes=attributes))
    if sum(math.prod(each.shape) for each in own) > math.prod(joined.shape):
        for part, each, corner in zip(parts, own, corners, strict=True):
            spans = {
                a: range(at, at + n) for a, at, n in zip(names, corner, each.shape, strict=True)
            }
            part.expect(name, part.aligned(each), alignment.reordered(joined, spans))
    return joined


def _joined_bounds(
    own: Sequence[Array], parts: Sequence[Part], sizes: Mapping[str, int]
) -> dict[str, Array]:
    """Bounds are in their coordinate's units, and need not say so."""
    found = []
    for coordinate in own:
        for bounds in list(coordinate.description.companions.values())[:1]:
            old = bounds.description
            attributes = {**Measure.of(coordinate.description).attributes, **old.attributes}
            bounds = index.redescribe(bounds, replace(old, attributes=attributes))
            found.append(
                alignment.in_axis_order(bounds, [*coordinate.description.names, old.names[-1]])
            )
    if len(found) < len(own) or len({bounds.shape[-1] for bounds in found}) > 1:
        return {}
    return {next(iter(own[0].description.companions)): _pieced_together(found, parts, sizes)}


def _pieced_together(
    own: Sequence[Array], parts: Sequence[Part], sizes: Mapping[str, int]
) -> Array:
    layers = [part.aligned(each) for part, each in zip(parts, coding.alike(own), strict=True)]
    first = layers[0].description
    axes = [Axis(a.name, sizes.get(a.name, a.size), a.role, a.chunk) for a in first.axes]
    corners = [[part.corner.get(name, 0) for name in first.names] for part in parts]
    description = replace(shared_description(layers, axes), companions={}, dropped=())
    overlaps = sum(math.prod(layer.shape) for layer in layers) > math.prod(description.shape)
    return Mosaic(layers, corners, description, np.zeros((), first.dtype) if overlaps else None)


def shared_description(layers: Sequence[Array], axes: Sequence[Axis]) -> Description:
    """With the attributes that all have. Their units have been found to mean the same."""
    first, *others = (layer.description for layer in layers)
    attributes = {
        name: value
        for name, value in first.attributes.items()
        if name in ("units", "calendar", "grid_mapping", *cf.PACKING, *cf.MISSING)
        or all(repr(other.attributes.get(name)) == repr(value) for other in others)
    }
    is_label = all(layer.description.is_label for layer in layers)
    return replace(first, axes=tuple(axes), attributes=attributes, is_label=is_label, storage={})


def is_covered(corners: Sequence[Sequence[int]], shapes: Sequence[Sequence[int]]) -> bool:
    """Whether such boxes leave no gap, from 0 to where the furthest end. False if in doubt."""
    starts = np.array(corners, np.int64)
    stops = starts + np.array(shapes, np.int64)
    edges = [np.unique([0, *a, *b]) for a, b in zip(starts.T, stops.T, strict=True)]
    if math.prod(map(len, edges)) > _MOST_CELLS_OF_A_COVER:
        return False
    cells = np.zeros([len(along) - 1 for along in edges], bool)
    for ends in np.stack([starts, stops], axis=-1):
        cells[tuple(slice(*np.searchsorted(*pair)) for pair in zip(edges, ends, strict=True))] = (
            True
        )
    return bool(cells.all())
