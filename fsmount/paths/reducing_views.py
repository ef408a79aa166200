"""`bin_` and `project_`, which mean the same for an array and for each variable of a group."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from fsmount import names
from fsmount.paths.calendar_bins import CalendarBins
from fsmount.paths.named_axes import NamedAxes
from fsmount.store.arrays import Array
from fsmount.store.arrays.views import reduce
from fsmount.store.conventions.cf_times import PERIODS
from fsmount.store.conventions.space_axes import space_axes
from fsmount.store.errors import ViewError


@dataclass(frozen=True)
class Reduction:
    axes: Collection[str]
    apply: Callable[[Array], Array]
    """To an array that has at least one of `axes`."""


def parse_projection(axes: NamedAxes, text: str) -> Reduction:
    axis, _, method = text.rpartition("_")
    if method not in reduce.PROJECTION_METHODS:
        raise ViewError(f"a projection ends in _{', _'.join(reduce.PROJECTION_METHODS)}")
    name = axes.named(axis).name
    return Reduction([name], lambda a: reduce.project(a, a.description.names.index(name), method))


def parse_bin(axes: NamedAxes, text: str) -> Reduction:
    spec, _, ending = text.rpartition("_")
    spec, method = (spec, ending) if ending in (*reduce.BIN_METHODS, "sum") else (text, None)
    axis, _, word = spec.rpartition("_")
    if axis and (period := next((each for each in PERIODS if each == word), None)):
        bins = CalendarBins(axes.named(axis), period)
        return Reduction([axes.named(axis).name], lambda array: bins.apply(array, method))
    if method == "sum":
        raise ViewError("only calendar bins take _sum, as in bin_time_month_sum")
    factors = _factors(axes, spec)

    def downsample(array: Array) -> Array:
        return reduce.downsample(
            array, [factors.get(n, 1) for n in array.description.names], method
        )

    return Reduction(factors, downsample)


def _factors(axes: NamedAxes, spec: str) -> dict[str, int]:
    if not re.fullmatch(r"[0-9]+(x[0-9]+)*", spec):
        named = dict(_named_factor(axes, item) for item in spec.split("+"))
        if len(named) <= spec.count("+"):
            raise ViewError("an axis is named twice")
        return named
    listed = [names.parse_count(item) for item in spec.split("x")]
    if len(listed) == 1 and (space := space_axes(axes.axes, axes.dropped)):
        return {axis.name: listed[0] for axis in space}
    if axes.are_ordered and len(listed) == len(axes.axes):
        return {axis.name: factor for axis, factor in zip(axes.axes, listed, strict=True)}
    if not axes.axes:
        raise ViewError("it has no axis to bin")
    example = f"bin_{names.escape(axes.axes[-1].name)}{listed[-1]}"
    if len(listed) == 1:
        raise ViewError(f"none of its axes ({axes}) is space; name those to bin, as in {example}")
    if axes.are_ordered:
        raise ViewError(f"give one factor for each axis: {axes}")
    raise ViewError(f"a group's axes ({axes}) have no order; name those to bin, as in {example}")


def _named_factor(axes: NamedAxes, text: str) -> tuple[str, int]:
    for end in range(len(text) - 1, 0, -1):
        if (axis := axes.by_name.get(names.unescape(text[:end]))) and text[end:].isdigit():
            return axis.name, names.parse_count(text[end:])
    raise ViewError(
        f"binning is spelled like bin_2, bin_1x4x4, bin_y4+x4 or bin_time_month (or "
        f"{', '.join(period for period in PERIODS if period != 'month')}), "
        f"then perhaps _{', _'.join(reduce.BIN_METHODS)}; the axes are {axes}"
    )
