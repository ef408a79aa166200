"""Views that change each value by itself: casts, windows, masks and CF unpacking."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Cost, Description, Patch, Selection, bands, cf
from fsmount.store.arrays.array import Staging, first_element, is_uniform
from fsmount.store.arrays.casts import NUMBER_KINDS, exact_cast, holds, saturating_cast
from fsmount.store.arrays.selection import as_array
from fsmount.store.arrays.views import pieces
from fsmount.store.errors import InexactValueError, ViewError
from fsmount.store.location import derive_key
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.workers import CORES

Conversion = Callable[[np.ndarray], np.ndarray]

UINT8 = np.dtype(np.uint8)
FLOAT64 = np.dtype(np.float64)


_PIECE_BYTES = 8 * MIB
_RUN_ELEMENTS = 1 << 17  # so that a conversion's temporaries stay in the CPU's caches
_TEMPORARY_BYTES = 24  # for each element of a run


class ValueView(Array):
    """Reads its base in pieces and converts them in runs, so only the result can be large."""

    def __init__(
        self,
        base: Array,
        description: Description,
        name: object,
        convert: Conversion,
        invert: Conversion | None = None,
    ) -> None:
        super().__init__(description, pieces.origin_above(base), derive_key(base.key, name))
        self.base = base
        self._convert = convert
        self._invert = invert

    def read(self, selection: Selection) -> np.ndarray:
        base, itemsize = self.base, max(self.base.dtype.itemsize, 1)
        most = max(1, min(_PIECE_BYTES, self.engine.memory // 32) // itemsize)
        places = pieces.along_chunks(base, selection, most)
        blanks: list[tuple[np.ndarray, np.ndarray]] = []

        def weight(elements: int) -> int:
            return elements * itemsize + min(elements, _RUN_ELEMENTS) * _TEMPORARY_BYTES

        def convert(place: pieces.Place) -> None:
            target = result[*place, ...]
            with pieces.reserve(base, weight(target.size)):
                values = base.read(pieces.select(selection, place))
                if is_uniform(values):
                    blanks.append((target, self._convert(first_element(values).reshape(1))))
                else:
                    self._convert_into(target, values, is_alone=len(places) == 1)
                del values  # before its room is given back

        with pieces.new_result(self, base, selection) as result:
            pieces.for_each(base, convert, places, pieces.side_by_side(base, weight(most)))
        if len(blanks) == len(places) and len({value.tobytes() for _, value in blanks}) == 1:
            return np.broadcast_to(blanks[0][1], result.shape)
        for target, value in blanks:
            target[...] = value
        return result

    def _convert_into(self, target: np.ndarray, values: np.ndarray, *, is_alone: bool) -> None:
        def convert(run: pieces.Place) -> None:
            target[*run, ...] = self._convert(values[*run, ...])

        runs, width = pieces.in_c_order(values.shape, _RUN_ELEMENTS), CORES if is_alone else 1
        self.engine.workers.run_all(convert, runs, waits=False, width=width, is_progress=False)

    def cost(self, selection: Selection) -> Cost:
        return self.base.cost(selection)

    def fetch_around(self, selection: Selection, within: Selection) -> None:
        self.base.fetch_around(selection, within)

    def why_read_only(self) -> str | None:
        return self.base.why_read_only() if self._invert else "its values cannot be turned back"

    def write(self, transaction: Staging, selection: Selection, patch: Patch) -> None:
        if self._invert is None:
            return super().write(transaction, selection, patch)
        return self.base.write(transaction, selection, patch.then(self._invert))


class _ExactView(ValueView):
    """The base's own numbers, in another type."""

    def _convert_into(self, target: np.ndarray, values: np.ndarray, *, is_alone: bool) -> None:
        if holds(self.dtype, values.dtype):
            np.copyto(target, values, "unsafe")  # one pass, with no temporary and no GIL
        else:
            super()._convert_into(target, values, is_alone=is_alone)


def cast(array: Array, dtype: np.dtype) -> Array:
    require_numbers(array, NUMBER_KINDS)
    if holds(dtype, array.dtype):
        return exact(array, dtype)
    missing = cf.missing_value(array.description.missing_value, dtype)
    untrue = cf.RANGES + (cf.MISSING if missing is None else ())
    description = cf.without(array.description, untrue, dtype=dtype, missing_value=missing)
    if dtype.kind == "f":  # rounding moves no value far enough to show
        shown = ("axes", "dropped", "only_channel")
        kept = {name: getattr(array.description, name) for name in shown}
        description = replace(description, bounds=array.description.value_bounds, **kept)
    if dtype.kind == "f" and (valid := array.description.valid_range):  # rounding keeps the order
        low, high = saturating_cast(np.array(valid, FLOAT64), dtype).tolist()
        description = _with_valid_range(description, (low, high))
    convert = functools.partial(saturating_cast, dtype=dtype)
    return ValueView(array, description, ("as", dtype.str), convert)


def exact(array: Array, dtype: np.dtype) -> Array:
    if dtype == array.dtype:
        return array
    require_numbers(array, NUMBER_KINDS)
    missing = cf.missing_value(array.description.missing_value, dtype)
    bounds = array.description.value_bounds if dtype.kind == "f" else None
    description = replace(array.description, dtype=dtype, missing_value=missing, bounds=bounds)
    convert, invert = (functools.partial(exact_cast, dtype=kind) for kind in (dtype, array.dtype))
    return _ExactView(array, description, ("exact", dtype.str), convert, invert)


def with_meant_sign(array: Array) -> Array:
    """Applies `_Unsigned`, so that no view computes with numbers of the wrong sign."""
    stored, meant, description = array.dtype, cf.meant_dtype(array.description), array.description
    if meant == stored:
        return array
    missing = cf.missing_value(description.attributes.get("_FillValue"), meant)
    if description.missing_value is not None:
        missing = np.asarray(description.missing_value, stored).astype(meant)[()]
    untrue = ("_Unsigned", *cf.MISSING, *cf.RANGES)
    description = cf.without(description, untrue, dtype=meant, missing_value=missing)
    description = _with_valid_range(description, array.description.valid_range)
    name = "sign", meant.str
    return ValueView(
        array, description, name, lambda v: v.astype(meant), lambda v: v.astype(stored)
    )


def _with_valid_range(description: Description, valid: tuple[Any, Any] | None) -> Description:
    description = replace(description, valid_range=valid)
    return replace(description, attributes=cf.stating_valid_range(description))


def with_one_missing_value(array: Array) -> Array:
    """Whatever CF counts as missing becomes `missing_value`, which is all that a sum can skip."""
    description, dtype = array.description, array.dtype
    valid, missing = description.valid_range, cf.missing_values(description)
    if dtype.kind not in "iuf" or (valid is None and len(missing) < 2):
        return array
    stand_in = description.missing_value
    if stand_in is None and dtype.kind != "f":
        limits = np.iinfo(dtype)
        if valid is None or (valid[0] <= limits.min and limits.max <= valid[1]):
            return array
        stand_in = dtype.type(limits.max if valid[1] < limits.max else limits.min)

    def convert(values: np.ndarray) -> np.ndarray:
        replacement = dtype.type(np.nan) if stand_in is None else stand_in
        return np.where(is_invalid(values, missing, valid), replacement, values)

    name = "one missing value", repr((stand_in, missing, valid))
    return ValueView(array, replace(description, missing_value=stand_in), name, convert)


def is_invalid(values: np.ndarray, missing: Sequence[Any], valid: Any) -> np.ndarray:
    found = np.isin(values, missing) if missing else np.zeros(values.shape, bool)
    return found if valid is None else found | (values < valid[0]) | (values > valid[1])


def narrowest(array: Array) -> Array:
    """The same numbers, from before any casts that only widened them."""
    while isinstance(array, _ExactView) and holds(array.dtype, array.base.dtype):
        array = array.base
    return array


def window(array: Array, low: float, high: float) -> Array:
    require_numbers(array, "biuf")
    if low == high:
        raise ViewError("a window needs two different ends")
    working: Any = FLOAT64 if holds(FLOAT64, array.dtype) else np.dtype(np.longdouble)
    start, width = working.type(low), working.type(high - low)

    def convert(values: np.ndarray) -> np.ndarray:
        # Multiplying first keeps exact halves exact.
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = values.astype(working)
            scaled -= start
            scaled *= 255
            scaled /= width
        return saturating_cast(scaled, UINT8)

    description = cf.without(array.description, cf.ABOUT_VALUES, dtype=UINT8, is_label=False)
    return ValueView(array, description, ("window", low, high), convert)


def mask(array: Array, wanted: Sequence[Any]) -> Array:
    require_numbers(array, "biuf")
    members = np.array([_element(value, array.dtype) for value in wanted], array.dtype)

    def convert(values: np.ndarray) -> np.ndarray:
        return np.isin(values, members).view(UINT8) * UINT8.type(255)

    description = cf.without(array.description, cf.ABOUT_VALUES, dtype=UINT8)
    return ValueView(array, description, ("mask", members.tobytes()), convert)


def unpack(array: Array) -> Array:
    require_numbers(array, "biuf")
    attributes, missing = array.description.attributes, cf.missing_values(array.description)
    valid = array.description.valid_range
    try:
        scale = np.asarray(attributes.get("scale_factor", 1.0), FLOAT64).item()
        offset = np.asarray(attributes.get("add_offset", 0.0), FLOAT64).item()
    except (TypeError, ValueError):
        raise ViewError("scale_factor and add_offset must be single numbers") from None

    def convert(values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            unpacked = values.astype(FLOAT64)
            unpacked *= scale
            unpacked += offset
        if missing or valid:
            np.copyto(unpacked, np.nan, where=is_invalid(values, missing, valid))
        return unpacked

    untrue = [*cf.PACKING, *cf.MISSING, *cf.RANGES]
    if (scale, offset) != (1, 0) or not cf.holds_codes(array.description):
        untrue += cf.FLAGS
    ends = sorted(end * scale + offset for end in array.description.value_bounds or ())
    bounds = tuple(ends) if ends and np.isfinite(ends).all() else None
    # CDO and NCO skip NaN only where it is the stated fill value.
    fill = FLOAT64.type(np.nan) if valid or array.description.missing_value is not None else None
    changes = {"dtype": FLOAT64, "bounds": bounds, "missing_value": fill}
    description = cf.without(array.description, untrue, **changes)
    name = "unpack", scale, offset, repr(missing), *(valid or ())
    unpacked = ValueView(array, description, name, convert)
    is_apart = bands.are_packed_apart(array.description)
    return _UnpackedBands(unpacked, array.description) if is_apart else unpacked


class _UnpackedBands(Array):
    """`base` has had whichever of a scale and an offset all bands share."""

    def __init__(self, base: Array, packed: Description) -> None:
        self.base, self._axis, listed = base, packed.names.index(bands.AXIS), bands.listed(packed)
        count = base.shape[self._axis]
        try:
            self._scales = np.array(listed.get("scales", [1] * count), FLOAT64).reshape(count)
            self._offsets = np.array(listed.get("offsets", [0] * count), FLOAT64).reshape(count)
        except (TypeError, ValueError):
            raise ViewError("scales and offsets must have a number for each band") from None
        # A shared offset has been added already, and must not be scaled.
        self._offsets += np.asarray(packed.attributes.get("add_offset", 0)) * (1 - self._scales)
        key = derive_key(base.key, self._axis, self._scales.tolist(), self._offsets.tolist())
        super().__init__(base.description, base.origin, key)

    def read(self, selection: Selection) -> np.ndarray:
        chosen = as_array(selection[self._axis]).reshape(
            -1, *[1] * len(selection[self._axis + 1 :])
        )
        found = self.base.read(selection) * self._scales[chosen]
        found += self._offsets[chosen]
        return found

    def cost(self, selection: Selection) -> Cost:
        return self.base.cost(selection)


def require_numbers(array: Array, kinds: str) -> None:
    if array.dtype.kind not in kinds:
        raise ViewError(f"it does not apply to {array.dtype} values")


def _element(value: Any, dtype: np.dtype) -> Any:
    if dtype.kind == "f":
        nearest = saturating_cast(np.asarray(float(value)), dtype)
        if np.isfinite(nearest):
            return nearest
    with contextlib.suppress(InexactValueError):
        return exact_cast(np.asarray(value), dtype)
    raise ViewError(f"{value} is not a {dtype} value")
