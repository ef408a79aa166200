"""From stored numbers to the values that they stand for, and on to another array's numbers."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Description, Selection, bands, cf
from fsmount.store.arrays.casts import converted
from fsmount.store.arrays.views import values
from fsmount.store.conventions.labelled.measures import Measure, MismatchError
from fsmount.store.errors import InexactValueError, ViewError

QUANTITY_KINDS, TEXT_KINDS = "biufMm", "SUT"
_INT64 = np.dtype(np.int64)
_NOT_A_TIME = np.iinfo(_INT64).min


def packing(description: Description) -> tuple[float, float] | None:
    """Its `scale_factor` and `add_offset`, unless they change nothing."""
    stated = description.attributes.get
    if bands.are_packed_apart(description):
        raise ViewError("its bands are packed differently; take one band, or the view unpack")
    try:
        scale = np.asarray(stated("scale_factor", 1), np.float64).item()
        offset = np.asarray(stated("add_offset", 0), np.float64).item()
    except (TypeError, ValueError):
        raise ViewError("scale_factor and add_offset must be single numbers") from None
    return (
        None
        if (scale, offset) == (1, 0) or description.dtype.kind not in "iuf"
        else (scale, offset)
    )


def coding(description: Description) -> object:
    """Equal for arrays in which equal stored numbers stand for equal numbers."""
    return packing(description), set(cf.missing_values(description)), description.valid_range


def physical(array: Array) -> Array:
    """Unpacked, with at most one missing value. Integers that are not packed stay exact."""
    if bands.are_packed_apart(array.description) or packing(array.description):
        return values.unpack(array)
    return values.with_one_missing_value(array)


def read_physical(array: Array, selection: Selection) -> tuple[np.ndarray, np.ndarray]:
    """Its numbers or its text, and where those are missing."""
    meant = physical(array)
    return _split(meant.description, meant.read(selection))


def _split(description: Description, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if found.dtype.kind == "S":
        found = np.asarray(np.strings.decode(found, "utf-8", "replace"))
    if found.dtype.kind in "Mm":
        return found.astype(_INT64), np.asarray(np.isnat(found))
    is_missing = cf.is_missing(found, stand_in(description))
    return found, np.zeros(found.shape, bool) if is_missing is None else is_missing


def stand_in(description: Description) -> Any:
    """What is stored for a missing value. For a date xarray stores NumPy's, and does not say."""
    dtype = description.dtype
    if description.missing_value is not None:
        return description.missing_value
    if dtype.kind in "Mm" or (dtype == _INT64 and Measure.of(description).calendar):
        return _NOT_A_TIME
    return np.nan if dtype.kind == "f" else None


def recoded(array: Array, like: Description, *, keeps_codes: bool = False) -> Array:
    """The same values, as an array with the dtype, packing and units of `like` stores them.

    A read fails for one that cannot be stored, or, unless `keeps_codes`, would pass for missing.
    """
    source, measure = physical(array), Measure.of(like)
    in_other_units = Measure.of(source.description).conversion_to(measure)
    packed, code = packing(like), stand_in(like)
    dtype = _INT64 if like.dtype.kind in "Mm" else like.dtype

    def convert(found: np.ndarray) -> np.ndarray:
        numbers, is_missing = _split(source.description, found)
        known = numbers[~is_missing]
        meant = in_other_units(known) if in_other_units else known
        stored = (meant - np.float64(packed[1])) / np.float64(packed[0]) if packed else meant
        if dtype.kind in "iu" and (packed or in_other_units):
            slack = 0.5 if packed else _rounding_error(stored, known.dtype)
            whole, limits = np.rint(stored), np.iinfo(dtype)
            fits = (abs(stored - whole) <= slack) & (limits.min <= whole) & (whole < limits.max + 1)
            _refuse(meant[~fits], measure, f"does not fit {_spell_storage(like)}")
            stored = whole.astype(dtype)
        stored = converted(stored, dtype)
        if not keeps_codes:
            is_code = values.is_invalid(stored, cf.missing_values(like), like.valid_range)
            _refuse(meant[is_code], measure, "would be read as missing there")
        result = np.empty(found.shape, dtype)
        result[~is_missing] = stored
        if is_missing.any():
            if code is None:
                raise InexactValueError(
                    f"a value is missing, and the {dtype} array has no _FillValue"
                )
            result[is_missing] = code
        return result.view(like.dtype)

    stated = {name: like.attributes[name] for name in cf.PACKING if name in like.attributes}
    untrue = (*cf.PACKING, *cf.MISSING, *cf.RANGES, "units", "calendar")
    description = cf.without(source.description, untrue, dtype=like.dtype)
    stated |= {} if like.dtype.kind in "Mm" else measure.attributes
    description = replace(
        description,
        attributes={**description.attributes, **stated},
        missing_value=like.missing_value,
    )
    name = "recoded", like.dtype.str, Measure.of(array.description), measure, packed, code
    return values.ValueView(source, description, repr(name), convert)


def _rounding_error(numbers: np.ndarray, origin: np.dtype) -> np.ndarray:
    """Of numbers that had the type `origin` before their units changed."""
    if origin.kind == "f":
        return np.maximum(abs(numbers) * 2.0**-50, 1e-6)
    return np.maximum(abs(numbers) * 2.0**-60, 1e-15)


def _refuse(numbers: np.ndarray, measure: Measure, problem: str) -> None:
    if numbers.size:
        raise InexactValueError(f"the value {spell(numbers[0], measure)} {problem}")


def spell(value: Any, measure: Measure) -> str:
    """A date as a date."""
    if isinstance(value, str):
        return repr(str(value))
    if timeline := measure.timeline:
        return timeline.spell(float(value))
    return f"{float(value):.10g} {measure.units or ''}".strip()


def _spell_storage(like: Description) -> str:
    if not (packed := packing(like)):
        return f"{like.dtype}, which counts whole {Measure.of(like).units}"
    limits = np.iinfo(like.dtype)
    low, high = sorted(end * packed[0] + packed[1] for end in (limits.min, limits.max))
    return f"the packed {like.dtype}, which holds {low:g} to {high:g}"


def alike(arrays: Sequence[Array]) -> list[Array]:
    """Coordinates with one dtype, packing and unit, and no value changed. Fetches nothing."""
    descriptions = [array.description for array in arrays]
    first, measures = descriptions[0], list(dict.fromkeys(map(Measure.of, descriptions)))
    dtypes = list(dict.fromkeys(array.dtype for array in arrays))
    if len(dtypes) == len(measures) == 1 and all(coding(d) == coding(first) for d in descriptions):
        return list(arrays)
    kinds = {dtype.kind for dtype in dtypes}
    if kinds <= {*TEXT_KINDS}:
        return [_as_text(array, dtypes) for array in arrays]
    is_dated = {bool(measure.calendar) for measure in measures}
    if not kinds <= {*QUANTITY_KINDS} or len(is_dated) > 1:
        found = ("dates" if Measure.of(d).calendar else str(d.dtype) for d in descriptions)
        raise MismatchError(f"they hold {' and '.join(dict.fromkeys(found))}")
    if kinds in ({"M"}, {"m"}):
        return [recoded(array, Description((), np.result_type(*dtypes))) for array in arrays]
    measure, is_whole = _common_measure(measures)
    if "f" in kinds or any(map(packing, descriptions)):
        # Dates keep the finer unit, as thirds of a day are no round floats.
        measure = measure if measure.calendar else next((m for m in measures if m.units), measure)
        is_whole = False
    has_missing = kinds & {*"Mm"} or any(
        d.valid_range or cf.missing_values(d) for d in descriptions
    )
    missing: Any = None
    if has_missing:
        missing = _INT64.type(_NOT_A_TIME) if is_whole else np.float64(np.nan)
    dtype = _INT64 if is_whole else values.FLOAT64
    like = Description((), dtype, measure.attributes, missing_value=missing)
    return [recoded(array, like) for array in arrays]


def _common_measure(measures: Sequence[Measure]) -> tuple[Measure, bool]:
    """If it can be had, and then True, one in which whole numbers of the others are whole."""
    candidates = [measure for measure in measures if measure.units] or [*measures]
    if (first := candidates[0]).timeline:
        epoch = str(first.units).split(maxsplit=2)[2]
        candidates.append(replace(first, units=f"seconds since {epoch}"))

    def stays_whole(old: Measure, new: Measure) -> bool:
        convert = old.conversion_to(new)
        found = convert(np.arange(2)) if convert else np.arange(2)
        return bool((abs(found - np.rint(found)) <= _rounding_error(found, _INT64)).all())

    whole = (new for new in candidates if all(stays_whole(old, new) for old in measures))
    return (found, True) if (found := next(whole, None)) else (first, False)


def _as_text(array: Array, dtypes: Sequence[np.dtype]) -> Array:
    kinds = {dtype.kind for dtype in dtypes}
    dtype = np.result_type(*dtypes) if len(kinds) == 1 else np.dtypes.StringDType()
    if dtype == array.dtype:
        return array
    decode = functools.partial(np.strings.decode, encoding="utf-8", errors="replace")

    def convert(found: np.ndarray) -> np.ndarray:
        is_encoded = found.dtype.kind == "S" and dtype.kind != "S"
        return np.asarray(decode(found) if is_encoded else found).astype(dtype)

    description = replace(array.description, dtype=dtype)
    return values.ValueView(array, description, ("text", str(dtype)), convert)
