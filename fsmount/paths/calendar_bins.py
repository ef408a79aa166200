"""`bin_time_month` and its like: the times of each calendar period become one."""

from dataclasses import replace

import numpy as np

from fsmount import names
from fsmount.paths.coordinate_views import coordinate_ruler
from fsmount.paths.rulers.numbers import Times
from fsmount.store.arrays import Array, Axis, Cost, Description, Role, Selection, cf
from fsmount.store.arrays.selection import as_array, simplify
from fsmount.store.arrays.variables import CoordinateVariable
from fsmount.store.arrays.views import index, reduce
from fsmount.store.conventions.cf_times import Period
from fsmount.store.errors import ViewError
from fsmount.store.location import derive_key


class CalendarBins:
    """Each bin's coordinate is the start of its period. A period with no time in it has no bin."""

    def __init__(self, axis: Axis, period: Period) -> None:
        ruler = coordinate_ruler(axis) if axis.coordinate and axis.size else None
        if not isinstance(ruler, Times) or not ruler.is_known.any():
            raise ViewError(
                f"{axis.name} has no coordinate of dates; to merge a number of positions, "
                f"use a name such as bin_{names.escape(axis.name)}24"
            )
        known = np.flatnonzero(ruler.is_known)
        spans, periods = ruler.timeline.periods_holding(ruler.coordinates[known], period)
        if (np.diff(periods) < 0).any() and (np.diff(periods) > 0).any():
            order = np.argsort(ruler.coordinates[known], kind="stable")
            known, periods = known[order], periods[order]
        self._name, self._positions = axis.name, simplify(known)
        self._edges = np.array([0, *np.flatnonzero(np.diff(periods)) + 1, len(periods)])
        self._coordinate = _coordinate_of(spans[periods[self._edges[:-1]]], ruler)

    def apply(self, array: Array, method: str | None) -> Array:
        axis = array.description.names.index(self._name)
        in_runs = index.take(array, axis, self._positions)
        return reduce.group(in_runs, axis, self._edges, method, self._coordinate)


def _coordinate_of(spans: np.ndarray, ruler: Times) -> CoordinateVariable:
    """Counted as the stored coordinate is, with the periods as its bounds."""
    assert ruler.axis.coordinate
    stored, stored_bounds = ruler.axis.coordinate.array, ruler.axis.coordinate.bounds
    is_whole = stored.dtype.kind != "f" and ((spans % 1 == 0) & (np.abs(spans) < 2**63)).all()
    ends = spans.astype(np.int64 if is_whole else np.float64)
    counting = {"units": ruler.timeline.units, "calendar": ruler.timeline.calendar}
    if stored.dtype.kind == "M" and is_whole:
        ends, counting = ends.view(f"M8[{ruler.timeline.units.split()[0]}]"), {}
    own = Axis(ruler.axis.name, len(ends), Role.TIME, chunk=len(ends))
    has_two_ends = stored_bounds and stored_bounds.shape[1:] == (2,)
    sides = Axis(stored_bounds.description.names[1] if has_two_ends else "bnds", 2, Role.SPACE, 2)
    bounds = _Listed(ends, Description((own, sides), ends.dtype, names_are_stated=True), stored)
    name = next(iter(stored.description.companions), f"{own.name}_bnds")
    untrue = (*cf.PACKING, *cf.MISSING, *cf.RANGES, *cf.BOUNDS)
    attributes = {**cf.without(stored.description, untrue).attributes, **counting, "bounds": name}
    description = replace(
        bounds.description, axes=(own,), attributes=attributes, companions={name: bounds}
    )
    return CoordinateVariable(_Listed(ends[:, 0], description, stored))


class _Listed(Array):
    """Values that were worked out from `source` when the view was named."""

    def __init__(self, values: np.ndarray, description: Description, source: Array) -> None:
        key = derive_key(values.dtype.str, values.shape, values.tobytes())
        super().__init__(description, source.origin, key)
        self._values = values

    def read(self, selection: Selection) -> np.ndarray:
        return self._values[np.ix_(*map(as_array, selection))]

    def cost(self, selection: Selection) -> Cost:
        return Cost(chunks=0, chunk_bytes=0)
