"""Turning the values that a program gives into an array's own type."""

import contextlib
from typing import Any

import numpy as np

from fsmount.store.arrays.casts import exact_cast
from fsmount.store.errors import InexactValueError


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
