"""One array's values as another must store them, each in the place that its labels name."""

import math

from fsmount.store.arrays import Array, Axis, Description, Indices, cf, everything
from fsmount.store.arrays.views import longitudes, values
from fsmount.store.conventions.labelled import alignment, coding
from fsmount.store.conventions.labelled.labels import is_coordinate, labels_of, located
from fsmount.store.conventions.labelled.measures import Measure, MismatchError

_BY_POSITION = (
    "select the same places of both, or go by position with a value that has no coordinates, "
    "such as a DataArray's .variable"
)


def in_places_of(target: Array, value: Array) -> Array:
    """Along an axis of one name and size, coordinates must be the same, in any order."""
    target, value = located(target), located(value)
    ours, theirs = target.description, value.description
    sizes = set(zip(theirs.names, theirs.shape, strict=True))
    shared = {axis.name: axis for axis in ours.axes if (axis.name, axis.size) in sizes}
    with alignment.explained("the value lies elsewhere", _BY_POSITION):
        alignment.require_same_rotation(ours, theirs, shared)
    orders = {}
    for axis in theirs.axes:
        if axis.name in shared:
            with alignment.explained(f"the value's {axis.name} differs", _BY_POSITION):
                orders[axis.name] = _order(value, axis, target, shared[axis.name])
    moved = alignment.reordered(value, orders)
    if moved is not value and moved.key == target.key:
        raise MismatchError(
            "the value is this array in another order, so by its labels nothing would change; "
            "np.asarray(value) goes by position"
        )
    for name, own in ours.companions.items():
        other = moved.description.companions.get(name)
        names = own.description.names
        is_placed = {*names} <= {*shared} and not all(shared[n].coordinate for n in names)
        if other and is_placed and {*names} == {*other.description.names}:
            with alignment.explained(f"the value's {name} differs", _BY_POSITION):
                is_longitude = longitudes.is_longitude(name, own)
                other = alignment.in_axis_order(other, names)
                alignment.require_equal(other, own, is_longitude=is_longitude)
    return moved


def _order(value: Array, theirs: Axis, target: Array, ours: Axis) -> Indices:
    """Calibration and channel names place a value only where they are the same as its own, since
    one part of an image is often copied to another.
    """
    forwards = range(ours.size)
    if not theirs.coordinate:
        by_name = alignment.channel_order(theirs, ours)
        return forwards if by_name is None else by_name
    wanted = labels_of(ours, target)
    if wanted is None or is_coordinate(target):  # its old values do not place the new
        return forwards
    try:
        return alignment.order_of(theirs.coordinate.array, wanted, ours)
    except MismatchError:
        if ours.coordinate or _are_opposed(theirs.coordinate.array, wanted):
            raise
        return forwards


def _are_opposed(*labels: Array) -> bool:
    if any(each.dtype.kind not in "iuf" for each in labels):
        return False
    found = [coding.read_physical(each, everything(each.shape))[0] for each in labels]
    return math.prod(float(each[-1]) - float(each[0]) for each in found) < 0


def as_stored_in(target: Array, value: Array, *, is_decoded: bool) -> Array:
    """`is_decoded` says that its numbers are physical ones, though no attribute may show it."""
    ours, theirs = values.with_one_missing_value(target).description, value.description
    with alignment.explained("the value and the array do not mean the same"):
        alignment.require_same_meaning(ours, theirs)
    own, other = Measure.of(ours), Measure.of(theirs)
    if not {ours.dtype.kind, theirs.dtype.kind} <= {*coding.QUANTITY_KINDS}:
        return value
    if not (own.units and other.units) and {ours.dtype.kind, theirs.dtype.kind} & {*"Mm"}:
        return value  # the cast refuses it
    is_bare = not is_decoded and _says_nothing(theirs)
    if is_bare and coding.packing(ours) and ours.dtype == theirs.dtype:
        raise MismatchError(
            f"the array is packed, and nothing says whether the value's {theirs.dtype} numbers "
            "are; give np.asarray(value) for stored numbers, or float64 for physical ones"
        )
    is_alike = coding.coding(target.description) == coding.coding(theirs) and own.is_same(other)
    if is_alike and ours.dtype == theirs.dtype:
        return value
    return coding.recoded(value, ours, keeps_codes=is_bare and not coding.packing(ours))


def _says_nothing(description: Description) -> bool:
    is_stated = description.attributes.keys() & {"units", *cf.PACKING}
    return not (is_stated or cf.missing_values(description) or description.valid_range)
