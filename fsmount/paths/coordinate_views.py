"""`at_` views and names such as `c_DAPI`: from what people write to positions along an axis."""

import re

import numpy as np

from fsmount import names
from fsmount.paths.rulers.base import Ruler
from fsmount.paths.rulers.labels import Labels
from fsmount.paths.rulers.longitudes import MOST_DEGREES, Longitudes
from fsmount.paths.rulers.numbers import Numbers, Times
from fsmount.paths.rulers.quantities import QUANTITY, is_in_degrees, unit_of, with_common_unit
from fsmount.paths.rulers.voxels import Calibrated, Voxels
from fsmount.store.arrays import Array, Axis, Compass, Indices, cf, everything
from fsmount.store.arrays.selection import simplify
from fsmount.store.arrays.views import values
from fsmount.store.conventions.cf_times import Timeline, counts_time
from fsmount.store.errors import ViewError
from fsmount.store.runtime.jobs import current_job

MOST_COORDINATES = 1 << 24
_TEXT_KINDS = "SUTO"
_BETWEEN_VALUES = re.compile(r"to(?=-?[0-9])|[-+]|_step")


def positions_at(axis: Axis, text: str) -> Indices | int:
    """For a value, a list `A+B`, or a range `A-B`, `A-` or `AtoB` with an optional `_stepN`.

    A range keeps the axis's own order, whichever way its ends are given.
    """
    if axis.size == 0:
        raise ViewError(f"{axis.name} is empty")
    if axis.coordinate:
        return _select(coordinate_ruler(axis), text)
    has_unit = any(map(unit_of, _BETWEEN_VALUES.split(text)))
    try:
        return _select(Calibrated(axis) if has_unit else Voxels(axis), text)
    except ViewError:
        if has_names(axis):
            return positions_named(axis, text)
        raise


def has_names(axis: Axis) -> bool:
    is_text = axis.coordinate and axis.coordinate.array.dtype.kind in _TEXT_KINDS
    return bool(is_text) or any(channel.name for channel in axis.channels or ())


def positions_named(axis: Axis, text: str) -> Indices | int:
    """For a name or a list of them, on an axis that `has_names`."""
    channels = [channel.name for channel in axis.channels or ()]
    return _select(Labels(axis, channels) if any(channels) else coordinate_ruler(axis), text)


def _select(ruler: Ruler, text: str) -> Indices | int:
    bound = f"({ruler.bound})"
    form = f"{bound}(?:-{bound}?|to{bound})(?:_step(.+))?"
    complete = with_common_unit if ruler.bound == QUANTITY else list
    if ruler.bound and (span := re.fullmatch(form, text)):
        start, *end = complete([given for given in span.group(1, 2, 3) if given])
        found = ruler.between(start, end[0] if end else None, includes_end=bool(span[3]))
        if not (step := names.parse_count(span[4] or "1")):
            raise ViewError("a step must be 1 or more")
        return ruler.require(found, text)[::step]
    is_one_name = not ruler.bound and len(ruler.at(text)) > 0  # such as CD4+
    listed = [text] if is_one_name else complete(text.split("+"))
    items = [ruler.require(ruler.at(item), item) for item in listed]
    if len(items) > 1:
        return simplify(np.concatenate(items))
    return items[0] if len(items[0]) > 1 or ruler.keeps_axis(text) else int(items[0][0])


def coordinate_ruler(axis: Axis) -> Ruler:
    """Reads the coordinate variable, which the axis must have."""
    assert axis.coordinate
    variable = axis.coordinate.array
    attributes, kind = variable.description.attributes, variable.dtype.kind
    if kind in "iuf" and any(name in attributes for name in cf.PACKING):
        variable = values.unpack(variable)
    coordinates = _read(variable, axis.name)
    if kind in "Mm":
        return _numpy_time_ruler(axis, coordinates)
    if kind not in "iuf":
        return Labels(axis, coordinates.tolist())
    missing = cf.is_missing(coordinates, variable.description.missing_value)
    is_known = np.isfinite(coordinates) & (True if missing is None else ~missing)
    if counts_time(attributes):
        if coordinates.dtype == np.int64:  # xarray writes NaT as this, with no _FillValue
            is_known &= coordinates != np.iinfo(np.int64).min
        return Times(axis, coordinates, is_known, Timeline.of(attributes))
    unit = str(attributes.get("units") or axis.unit or "").strip() or None
    wraps = axis.compass is Compass.LONGITUDE and (not unit or is_in_degrees(unit))
    if wraps and (np.abs(coordinates[is_known]) <= MOST_DEGREES).all():
        return Longitudes(axis, coordinates, is_known, unit)
    return Numbers(axis, coordinates, is_known, unit)


def _numpy_time_ruler(axis: Axis, times: np.ndarray) -> Ruler:
    unit, _ = np.datetime_data(times.dtype)
    if unit not in ("ms", "us", "ns") and (times.dtype.kind == "M" or unit not in ("D", "h")):
        unit = "s"
    times = times.astype(f"{times.dtype.kind}8[{unit}]", copy=False)
    counts, is_known = times.view(np.int64), ~np.isnat(times)
    if times.dtype.kind == "m":
        return Numbers(axis, counts, is_known, unit.lower())
    timeline = Timeline(f"{unit} since 1970-01-01", "proleptic_gregorian")
    return Times(axis, counts, is_known, timeline)


def _read(variable: Array, name: str) -> np.ndarray:
    if variable.shape[0] > MOST_COORDINATES:
        raise ViewError(f"{name} has more than {MOST_COORDINATES:,} coordinates; crop it first")
    variable.engine.expire(variable.origin.sources, older_than=variable.engine.ttl)
    current_job().before_waiting()  # even from the cache, a long coordinate takes a while
    return variable.read(everything(variable.shape))
