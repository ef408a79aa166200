"""A saved file's variables in the places, and as the numbers, of those that they are meant for."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.store.arrays import Array, Box, Indices, Patch, cf
from fsmount.store.arrays.array import Staging
from fsmount.store.arrays.blocks import blocks
from fsmount.store.arrays.casts import converted
from fsmount.store.arrays.views import index, longitudes, values
from fsmount.store.conventions.labelled import alignment, assigning, coding
from fsmount.store.conventions.labelled.measures import Measure, MismatchError
from fsmount.store.errors import CorruptDataError, InexactValueError, ViewError
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.jobs import current_job

_BLOCK_BYTES = 8 * MIB


@contextlib.contextmanager
def about(subject: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (ViewError, InexactValueError, CorruptDataError) as error:
        raise RefusedSaveError(f"{subject}: {error}" + (f"; {advice}" if advice else "")) from None


def bounds_among(arrays: Mapping[str, Array]) -> dict[str, str]:
    """For each variable of bounds, its coordinate."""
    return {
        bounds: name
        for name, array in arrays.items()
        for bounds in cf.named_in(array.description.attributes, *cf.BOUNDS)
        if bounds in arrays
    }


def with_units_of_bounds(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Bounds have their coordinate's units and calendar, and need not say so."""
    found = dict(arrays)
    for bounds, name in bounds_among(arrays).items():
        own, shared = arrays[bounds].description, Measure.of(arrays[name].description).attributes
        found[bounds] = restated(arrays[bounds], {**shared, **own.attributes})
    return found


def restated(array: Array, attributes: Mapping[str, Any]) -> Array:
    return index.redescribe(array, replace(array.description, attributes=attributes))


class Fitting:
    """Dimensions go by their names, and positions by their coordinates."""

    def __init__(self, saved: Mapping[str, Array], ours: Mapping[str, Array], *, by_cdo: bool):
        self.saved, self.ours = with_units_of_bounds(saved), with_units_of_bounds(ours)
        self._by_cdo, self._bounds = by_cdo, bounds_among(ours)
        self._axes = {axis.name: axis for each in ours.values() for axis in each.description.axes}
        self._orders: dict[str, Indices] = {}

    def align(self, name: str) -> None:
        """Along a dimension whose coordinate both have. They may be in any order."""
        theirs, ours = self.placed(name)
        if ours.shape:
            self._orders[name] = alignment.order_of(theirs, ours, self._axes[name])
        else:
            self.require_equal(name)

    def in_our_order(self, array: Array) -> Array:
        return alignment.reordered(array, self._orders)

    def placed(self, name: str) -> tuple[Array, Array]:
        """The saved variable and ours, with the same axes."""
        theirs, ours = self._with_our_names(name), self.ours[name]
        found, wanted = (_spell_axes(each) for each in (theirs, ours))
        theirs, ours = _without_lone_axes(theirs, ours), _without_lone_axes(ours, theirs)
        sizes = [{a.name: a.size for a in each.description.axes} for each in (theirs, ours)]
        if sizes[0] != sizes[1]:
            raise MismatchError(f"it has the dimensions ({found}) instead of ({wanted})")
        return alignment.in_axis_order(self.in_our_order(theirs), ours.description.names), ours

    def require_equal(self, name: str) -> None:
        """Of coordinates, which may have been rounded."""
        theirs, ours = self.placed(name)
        own = self._bounds.get(name, name)
        is_longitude = longitudes.is_longitude(own, self.ours[own])
        try:
            alignment.require_equal(theirs, ours, is_longitude=is_longitude)
        except MismatchError:
            if name not in self._bounds or own not in self._orders:
                raise
            # Whoever reverses a coordinate may swap the ends of its cells.
            swapped = index.flip(theirs, len(theirs.shape) - 1)
            alignment.require_equal(swapped, ours, is_longitude=is_longitude)

    def stage(self, name: str, transaction: Staging) -> None:
        theirs, ours = self.placed(name)
        stage_values(as_stored(theirs, ours), ours, transaction)

    def has_our_values(self, name: str) -> bool:
        theirs, ours = self.placed(name)
        stored = as_stored(theirs, ours)
        is_float = ours.dtype.kind in "fMm"
        return all(np.array_equal(stored.read(b), ours.read(b), is_float) for b in boxes_of(ours))

    def _with_our_names(self, name: str) -> Array:
        """CDO has names of its own for the ends of cells, and for axes without a coordinate."""
        theirs, ours = self.saved[name], self.ours[name].description.names
        found = theirs.description.names
        pairs = list(zip(found[::-1], ours[::-1], strict=False))
        new_names = {
            other: own
            for other, own in (pairs if self._by_cdo else pairs[:1] if name in self._bounds else ())
            if own not in found and other not in ours
            if own not in self.ours and other not in self.saved
        }
        return index.with_names(theirs, new_names)


def _spell_axes(array: Array) -> str:
    return ", ".join(f"{axis.name} {axis.size}" for axis in array.description.axes)


def _without_lone_axes(array: Array, other: Array) -> Array:
    """A dimension of one position is as good as a scalar coordinate."""
    for at, axis in reversed(list(enumerate(array.description.axes))):
        if axis.size == 1 and axis.name not in other.description.names:
            array = index.take(array, at, 0)
    return array


def as_stored(value: Array, target: Array) -> Array:
    """A read fails for a value that does not fit."""
    kinds = [each.dtype.kind in coding.TEXT_KINDS for each in (value, target)]
    if any(kinds):
        if not all(kinds):
            raise MismatchError("one holds text, and the other numbers")
        return _converting(value, target.dtype, _as_text)
    value, target = _without_shared_range(value, target)
    theirs, ours = value.description, target.description
    is_alike = coding.coding(theirs) == coding.coding(ours) and value.dtype.kind in "iu"
    if is_alike and target.dtype.kind in "biuf" and Measure.of(theirs).is_same(Measure.of(ours)):
        alignment.require_same_meaning(ours, theirs)
        return _converting(value, target.dtype, converted)  # so each code for "missing" stays
    if Measure.of(ours).calendar and target.dtype.kind == "f" and not coding.packing(ours):
        return _as_exact_dates(value, target)
    return assigning.as_stored_in(target, value, is_decoded=True)


def _converting(value: Array, dtype: np.dtype, convert: Any) -> Array:
    description = replace(value.description, dtype=dtype)
    name = "saved as", str(dtype)
    return values.ValueView(value, description, name, functools.partial(convert, dtype=dtype))


def _as_text(found: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if (found.dtype.kind == "S") != (dtype.kind == "S"):
        try:
            recode: Any = np.strings.encode if dtype.kind == "S" else np.strings.decode
            found = np.asarray(recode(found, "utf-8"))
        except UnicodeError:
            raise InexactValueError("its text is not UTF-8") from None
    if (is_cut := (stored := found.astype(dtype)).astype(found.dtype) != found).any():
        raise InexactValueError(f"the text {found[is_cut][0]!s} is too long for {dtype}")
    return stored


def _without_shared_range(value: Array, target: Array) -> tuple[Array, Array]:
    """xarray passes a valid range on without applying it, even to numbers that it has unpacked."""
    stated = (value.description.attributes, cf.stating_valid_range(target.description))
    if not all(are_same(stated[0].get(name), stated[1].get(name)) for name in cf.VALID):
        return value, target
    theirs, ours = (
        index.redescribe(each, cf.without(each.description, cf.VALID, valid_range=None))
        for each in (value, target)
    )
    return theirs, ours


def _as_exact_dates(value: Array, target: Array) -> Array:
    """Other floats may be rounded, but float32 would move a date by minutes."""
    ours = target.description
    wide = assigning.as_stored_in(values.exact(target, values.FLOAT64), value, is_decoded=True)

    def narrow(counts: np.ndarray, dtype: np.dtype) -> np.ndarray:
        stored = converted(counts, dtype)
        if (is_moved := abs(stored - counts) > abs(counts) * 2.0**-50).any():
            date = coding.spell(counts[is_moved][0], Measure.of(ours))
            raise InexactValueError(
                f"{date} cannot be stated exactly in {dtype} {Measure.of(ours)}"
            )
        return stored

    return _converting(wide, target.dtype, narrow)


def are_same(first: Any, second: Any) -> bool:
    """Of attributes. A writer may keep a number in a narrower type than it was given."""
    one, other = np.ravel(first), np.ravel(second)
    if one.shape != other.shape or not {one.dtype.kind, other.dtype.kind} <= {*"biuf"}:
        return one.tolist() == other.tolist()
    with np.errstate(over="ignore"):
        pairs = [(one, other), (one.astype("f4"), other), (one, other.astype("f4"))]
    return any(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def boxes_of(array: Array) -> Iterator[Box]:
    for box in blocks(array.description, min(_BLOCK_BYTES, array.engine.memory // 32)):
        current_job().check()
        yield box
        current_job().note_progress()


def stage_values(value: Array, target: Array, transaction: Staging) -> None:
    for box in boxes_of(target):
        target.write(transaction, box, Patch(value.read(box)))


def is_all_missing(array: Array) -> bool:
    is_numbers = array.dtype.kind in "iuf"
    return is_numbers and all(coding.read_physical(array, b)[1].all() for b in boxes_of(array))
