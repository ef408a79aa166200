"""Whether two arrays measure the same thing in the same places, and in which order."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from fsmount.store.arrays import Array, Axis, Compass, Description, Indices, cf, everything
from fsmount.store.arrays.blocks import blocks
from fsmount.store.arrays.selection import Box, simplify
from fsmount.store.arrays.views import index
from fsmount.store.arrays.views.longitudes import FULL_CIRCLE
from fsmount.store.conventions.geo import crs
from fsmount.store.conventions.labelled import coding
from fsmount.store.conventions.labelled.labels import MOST_LABELS, channel_names
from fsmount.store.conventions.labelled.measures import Measure, MismatchError
from fsmount.store.runtime.engine import MIB

_SHARE_OF_STEP = 1e-3
_BYTES_COMPARED_AT_ONCE = 4 * MIB


@contextlib.contextmanager
def explained(before: str, after: str = "") -> Iterator[None]:
    """Adds to a mismatch what it is of, and what to do about it."""
    try:
        yield
    except MismatchError as error:
        raise MismatchError(f"{before}: {error}" + (f"; {after}" if after else "")) from None


def require_same_meaning(ours: Description, theirs: Description) -> None:
    """Of the values' units and classes, and of the map. Dates can be counted anew."""
    own, other = Measure.of(ours), Measure.of(theirs)
    is_time = (own.calendar and other.calendar) or "m" in (ours.dtype.kind, theirs.dtype.kind)
    if is_time:
        other.conversion_to(own)
    elif not own.is_same(other):
        raise MismatchError(f"one is in {own}, and the other in {other}; convert one of them")
    for name in cf.FLAGS:
        flags = [
            np.ravel(d.attributes[name]).tolist() for d in (ours, theirs) if name in d.attributes
        ]
        if len(flags) == 2 and flags[0] != flags[1]:
            raise MismatchError(f"their {name} differ; give one of them the other's classes")
    places = [d.georeference for d in (ours, theirs) if d.georeference]
    stated = [place.crs for place in places if place.crs and not place.is_crs_assumed]
    if len(stated) == 2 and not crs.are_same(stated[0], stated[1]):
        raise MismatchError("their coordinate reference systems differ; reproject one of them")


def require_same_rotation(ours: Description, theirs: Description, names: Iterable[str]) -> None:
    """A rotated grid has no coordinates along those axes, only its transform."""
    stated = [d.georeference.transform for d in (ours, theirs) if d.georeference]
    if len(stated) == 2 and any(transform and transform.is_rotated for transform in stated):
        lattices = [
            {a.name: a.lattice and (a.lattice.first, a.lattice.step) for a in d.axes}
            for d in (ours, theirs)
        ]
        if stated[0] != stated[1] or any(lattices[0][n] != lattices[1][n] for n in names):
            raise MismatchError("they lie on different parts of a rotated grid")


def channel_order(theirs: Axis, ours: Axis) -> Indices | None:
    """If they have our channels' names in another order: the position of each among theirs."""
    found, wanted = channel_names(theirs) or [], channel_names(ours) or []
    if found == wanted or sorted(found) != sorted(wanted) or len(set(found)) < len(found):
        return None
    positions = {name: at for at, name in enumerate(found)}
    return simplify(np.array([positions[name] for name in wanted]))


def reordered(array: Array, orders: Mapping[str, Indices]) -> Array:
    """Along those of the axes that it has."""
    for at, axis in enumerate(array.description.axes):
        order = orders.get(axis.name, range(axis.size))
        if not isinstance(order, range) or order != range(axis.size):
            array = index.take(array, at, order)
    return array


def in_axis_order(array: Array, names: Sequence[str]) -> Array:
    return index.transpose(array, [array.description.names.index(name) for name in names])


def order_of(theirs: Array, ours: Array, axis: Axis) -> Indices:
    """For each of our labels along `axis`, the position of theirs that equals it."""
    forwards = range(axis.size)
    if are_one(theirs, ours) or not forwards:
        return forwards
    if axis.size > MOST_LABELS:
        require_equal(theirs, ours)
        return forwards
    pair = _Pair(theirs, ours, is_longitude=axis.compass is Compass.LONGITUDE)
    found, wanted = pair.read(everything(ours.shape))
    slack = max(pair.slack(wanted), _SHARE_OF_STEP * _least_step(wanted))
    if not pair.differ(found, wanted, slack).any():
        return forwards
    if not pair.differ(found[::-1], wanted, slack).any():
        return forwards[::-1]
    own, other = (np.argsort(pair.rising(labels, slack)) for labels in (wanted, found))
    are_distinct = pair.differ(wanted[own][1:], wanted[own][:-1], slack).all()
    if not are_distinct or pair.differ(found[other], wanted[own], slack).any():
        raise pair.mismatch(found, wanted, slack)
    return simplify(other[np.argsort(own)])


def require_equal(theirs: Array, ours: Array, *, is_longitude: bool = False) -> None:
    """Of coordinates that have the same axes, in the same order."""
    if not are_one(theirs, ours):
        pair = _Pair(theirs, ours, is_longitude=is_longitude)
        for box in blocks(ours.description, _BYTES_COMPARED_AT_ONCE):
            found, wanted = pair.read(box)
            if pair.differ(found, wanted, slack := pair.slack(wanted)).any():
                raise pair.mismatch(found, wanted, slack)


def are_one(first: Array, second: Array) -> bool:
    measures = {Measure.of(array.description) for array in (first, second)}
    return first.key == second.key and len(measures) == 1


class _Pair:
    """Two coordinates in one unit."""

    def __init__(self, theirs: Array, ours: Array, *, is_longitude: bool) -> None:
        floats = [array.dtype for array in (theirs, ours) if array.dtype.kind == "f"]
        self._precision = max(float(np.finfo(each).eps) for each in (*floats, np.dtype("f8")))
        self._ours, self._theirs = coding.alike([ours, theirs])
        self._is_longitude = is_longitude and ours.dtype.kind in "iuf"

    def read(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Theirs and ours, flat. A missing float is NaN."""

        def flat(array: Array) -> np.ndarray:
            found, is_missing = coding.read_physical(array, box)
            if found.dtype.kind == "f" or self._is_longitude:
                found = np.where(is_missing, np.nan, found.astype(np.float64))
            return found.ravel()

        return flat(self._theirs), flat(self._ours)

    def slack(self, labels: np.ndarray) -> float:
        """What rounding explains, as long as that leaves neighbours apart."""
        if labels.dtype.kind != "f":
            return 0
        largest = abs(labels[np.isfinite(labels)]).max(initial=FULL_CIRCLE * self._is_longitude)
        step = _least_step(labels) if len(self._ours.shape) == 1 else 0
        return float(min(4 * self._precision * largest, step / 4 or np.inf))

    def differ(self, found: np.ndarray, wanted: np.ndarray, slack: float) -> np.ndarray:
        if wanted.dtype.kind != "f":
            return found != wanted
        with np.errstate(invalid="ignore"):
            apart = found - wanted
            if self._is_longitude:
                apart -= FULL_CIRCLE * np.rint(apart / FULL_CIRCLE)
        return (abs(apart) > slack) | (np.isnan(found) != np.isnan(wanted))

    def rising(self, labels: np.ndarray, slack: float) -> np.ndarray:
        """What to sort them by."""
        return (labels + slack) % FULL_CIRCLE if self._is_longitude else labels

    def mismatch(self, found: np.ndarray, wanted: np.ndarray, slack: float) -> MismatchError:
        at, measure = self.differ(found, wanted, slack).argmax(), Measure.of(self._ours.description)
        theirs, ours = (coding.spell(labels[at], measure) for labels in (found, wanted))
        return MismatchError(f"{theirs} stands in the place of {ours}")


def _least_step(labels: np.ndarray) -> float:
    if labels.dtype.kind != "f":
        return 0
    steps = np.diff(np.unique(labels[np.isfinite(labels)]))
    return float(steps.min()) if len(steps) else 0
