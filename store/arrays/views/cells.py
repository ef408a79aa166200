"""What becomes of coordinates and their bounds when positions are merged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Axis, Cost, Description, Role, Selection, cf
from fsmount.store.arrays.description import Blocks
from fsmount.store.arrays.selection import as_array
from fsmount.store.arrays.views import index, longitudes, reduced, values
from fsmount.store.arrays.views.longitudes import FULL_CIRCLE
from fsmount.store.location import derive_key

_INT64 = np.dtype("<i8")
_ENDS = Axis("bnds", 2, Role.SPACE, chunk=2)


def merged(
    coordinate: Array, by_name: Mapping[str, Blocks], *, is_longitude: bool = False
) -> Array | None:
    """Each block's mean, as in xarray's `coarsen`. Only numbers and times have one."""
    names = coordinate.description.names
    if by_name.keys().isdisjoint(names):
        return coordinate
    if coordinate.dtype.kind not in "iufMm":
        return None
    blocks = [by_name.get(name, 1) for name in names]
    if cf.holds_codes(coordinate.description):
        return _reduced(coordinate, blocks, "mode")
    if is_longitude and len(names) == 1:
        coordinate = longitudes.monotonic(coordinate)
    numbers = _as_numbers(coordinate)
    means = _reduced(numbers, blocks, "mean")
    if is_longitude and len(names) > 1:
        means = _across_the_seam(numbers, blocks, means)
    # The corners of a curvilinear block are not its cells' least and greatest.
    bounds = {
        name: _ends(_as_numbers(each), blocks[0])
        for name, each in coordinate.description.companions.items()
        if len(names) == 1 and each.shape[1:] == (2,) and each.dtype.kind in "iufMm"
    }
    return index.redescribe(means, replace(means.description, companions=bounds))


def with_bounds(coordinate: Array, name: str) -> Array:
    """Where it has none, each of its values is a cell of no width."""
    old = coordinate.description
    if old.companions or coordinate.dtype.kind not in "iufMm":
        return coordinate
    kept = {"units", "calendar", *cf.PACKING}
    twice = cf.without(old, old.attributes.keys() - kept, axes=(*old.axes, _ENDS))
    bounds = _Combined([coordinate], twice, "twice", lambda each: np.stack([each, each], -1))
    attributes = {**old.attributes, "bounds": f"{name}_bnds"}
    companions = {f"{name}_bnds": bounds}
    return index.redescribe(coordinate, replace(old, attributes=attributes, companions=companions))


def _as_numbers(array: Array) -> Array:
    """In a type that has room for a mean."""
    if array.dtype.kind in "iu":
        array = values.cast(array, values.FLOAT64)
    return values.with_one_missing_value(array)


def _reduced(array: Array, blocks: Sequence[Blocks], method: str) -> Array:
    old = array.description
    axes = reduced.merged_axes(old.axes, blocks)
    description = cf.without(old, ["actual_range"], axes=axes, companions={})
    if array.dtype.kind not in "Mm":
        return reduced.merged(array, blocks, method, description)
    as_counts: Any = {
        "dtype": _INT64,
        "missing_value": np.int64(np.iinfo(_INT64).min),
    }  # that is NaT
    counts = values.ValueView(array, replace(old, **as_counts), "counts", _as_counts)
    counts_merged = reduced.merged(counts, blocks, method, replace(description, **as_counts))
    return values.ValueView(counts_merged, description, "times", lambda n: n.astype(array.dtype))


def _as_counts(times: np.ndarray) -> np.ndarray:
    return times.astype(_INT64)


def _across_the_seam(degrees: Array, blocks: Sequence[Blocks], means: Array) -> Array:
    """A block with both 179 and -179 has its mean at 180, not at 0."""

    def moved(start: int) -> Array:
        view = values.ValueView(
            plain, plain.description, ("from", start), lambda v: (v - start) % FULL_CIRCLE + start
        )
        return _reduced(view, blocks, "mean")

    def choose(*found: np.ndarray) -> np.ndarray:
        mean, least, most, from_zero, about_zero = found
        is_at_date_line = least < 0
        joined = np.where(is_at_date_line, from_zero, about_zero)
        joined[is_at_date_line & (joined > FULL_CIRCLE / 2)] -= FULL_CIRCLE
        joined[~is_at_date_line & (joined < 0)] += FULL_CIRCLE
        return np.where(most - least > FULL_CIRCLE / 2, joined, mean)

    plain = values.unpack(degrees)
    parts = [_reduced(plain, blocks, method) for method in ("mean", "min", "max")]
    description = replace(parts[0].description, axes=means.description.axes)
    return _Combined([*parts, moved(0), moved(-FULL_CIRCLE // 2)], description, "joined", choose)


def _ends(bounds: Array, blocks: Blocks) -> Array:
    """Each block's outer ends, in the order that its cells have theirs."""

    def outer(*found: np.ndarray) -> np.ndarray:
        least_first, most_first, least_second, most_second = found
        low, high = np.minimum(least_first, least_second), np.maximum(most_first, most_second)
        falls = least_first > least_second
        return np.stack([np.where(falls, high, low), np.where(falls, low, high)], -1)

    parts = [
        _reduced(index.take(bounds, 1, end), [blocks], method)
        for end in (0, 1)
        for method in ("min", "max")
    ]
    axes = (parts[0].description.axes[0], bounds.description.axes[1])
    description = replace(parts[0].description, axes=axes, dropped=())
    return _Combined(parts, description, "ends", outer)


class _Combined(Array):
    """A function of arrays of one shape, which may add a last axis of two ends."""

    def __init__(
        self,
        parts: Sequence[Array],
        description: Description,
        name: str,
        combine: Callable[..., np.ndarray],
    ) -> None:
        origin = max((part.origin for part in parts), key=lambda origin: origin.nesting)
        super().__init__(description, origin, derive_key([part.key for part in parts], name))
        self._parts, self._combine, self._rank = parts, combine, len(parts[0].shape)

    def read(self, selection: Selection) -> np.ndarray:
        found = self._combine(*(part.read(selection[: self._rank]) for part in self._parts))
        return found if len(selection) == self._rank else found[..., as_array(selection[-1])]

    def cost(self, selection: Selection) -> Cost:
        return self._parts[0].cost(selection[: self._rank])
