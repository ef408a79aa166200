"""Changing the type of numbers, with every edge decided. NumPy leaves several undefined."""

import contextlib
from typing import Any

import numpy as np

from fsmount.store.codecs import native
from fsmount.store.errors import InexactValueError

INTEGER_TYPES = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", ""))
NUMBER_TYPES = (*INTEGER_TYPES, "float32", "float64")

NUMBER_KINDS = "biufc"


def saturating_cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """To integers: round half to even, saturate, NaN becomes 0. Complex keeps its real part."""
    if values.dtype.kind == "c" and dtype.kind != "c":
        values = values.real
    if dtype.kind not in "iu" or holds(dtype, values.dtype):
        with np.errstate(over="ignore", invalid="ignore"):
            return values.astype(dtype)
    source = np.float32 if values.dtype.char == "e" else values.dtype.newbyteorder("=")
    result = np.empty(values.shape, dtype.newbyteorder("="))
    native.saturate(np.require(values, source, ["C", "A"]), result)
    return result.astype(dtype, copy=False)


def exact_cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Raises `InexactValueError`, naming a value, unless every one survives."""
    if values.dtype == dtype:
        return values
    if holds(dtype, values.dtype):
        return values.astype(dtype)
    if values.dtype.kind not in NUMBER_KINDS or dtype.kind not in NUMBER_KINDS:
        return _exact_cast_of_others(values, dtype)
    result = saturating_cast(values, dtype)
    with np.errstate(invalid="ignore"):
        back = saturating_cast(result, values.dtype)
        changed = _differ(back.real, values.real)
        if values.dtype.kind == "c":
            changed |= _differ(back.imag, values.imag)
        # Saturation can hide a change: 2**63 - 1 and 2.0**63 turn into each other.
        for integers, floats in ((values, result), (result, values)):
            if integers.dtype.kind in "iu" and floats.dtype.kind in "fc":
                beyond = np.float64(np.iinfo(integers.dtype).max + 1)
                changed |= (floats.real >= beyond) | np.isinf(floats)
    _refuse_changed(values, changed, dtype)
    return result


def holds(dtype: np.dtype, other: np.dtype) -> bool:
    """Whether `dtype` has room for every value of `other`."""
    if dtype.kind not in NUMBER_KINDS or other.kind not in NUMBER_KINDS:
        return bool(np.can_cast(other, dtype, "equiv"))
    if other.kind in "iu" and dtype.kind in "fc":  # NumPy calls int64 to float64 "safe"
        return bool(np.iinfo(other).bits <= np.finfo(dtype).nmant + 1)
    return bool(np.can_cast(other, dtype, "safe"))


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """NaN may stay NaN."""
    return (first != second) & ((first == first) | (second == second))


def _exact_cast_of_others(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Text of another width, or times of another unit."""
    if values.dtype.kind != dtype.kind or dtype.kind not in "SUMm":
        raise InexactValueError(f"{values.dtype} values cannot be stored as {dtype}")
    result = values.astype(dtype)
    _refuse_changed(values, (result.astype(values.dtype) != values) & (values == values), dtype)
    return result


def _refuse_changed(values: np.ndarray, changed: np.ndarray, dtype: np.dtype) -> None:
    if changed.any():
        raise InexactValueError(f"the value {values[changed].flat[0]} does not fit {dtype}")


def as_values(value: Any, dtype: np.dtype) -> np.ndarray:
    """`value` as an array, from which `converted` can make `dtype`."""
    values = np.asarray(value)
    if dtype.kind in "iu" and values.dtype.kind == "f" and not hasattr(value, "dtype"):
        # NumPy makes floats of a list with both small integers and those above 2**63.
        with contextlib.suppress(OverflowError, ValueError):
            if ((integers := np.asarray(value, dtype)) == values).all():
                return integers
    return values


def converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats are rounded to the nearest. Any other change of a value is refused."""
    if values.dtype == dtype:
        return values
    once = values[(*(slice(None if stride else 1) for stride in values.strides), ...)]
    is_rounded = values.dtype.kind in "fc" and np.can_cast(values.dtype, dtype, "same_kind")
    is_rounded &= dtype.kind in "fc"
    is_parsed = dtype.kind == "M" and values.dtype.kind in "OU"
    try:
        if is_rounded or dtype.hasobject:
            with np.errstate(over="raise"):
                once = once.astype(dtype)
        else:
            once = exact_cast(once.astype("datetime64") if is_parsed else once, dtype)
    except (FloatingPointError, ValueError, TypeError) as error:
        raise InexactValueError(f"a value does not fit {dtype}: {error}") from None
    return np.broadcast_to(once, values.shape)
