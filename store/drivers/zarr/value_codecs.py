"""The extensions `scale_offset` and `cast_value`, of which only newer zarr-pythons know."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fsmount.store.drivers.zarr.data_types import scalar_of
from fsmount.store.errors import InexactValueError, MetadataError

Step = Callable[[np.ndarray], np.ndarray]
Filter = tuple[Step, Step]  # a step and its inverse

_ROUNDINGS: dict[str, Step] = {
    "nearest-even": np.rint,
    "nearest-away": lambda v: np.where(abs(v - np.trunc(v)) == 0.5, v + np.sign(v) / 2, np.rint(v)),
    "towards-zero": np.trunc,
    "towards-positive": np.ceil,
    "towards-negative": np.floor,
}


def scale_offset(config: dict[str, Any], dtype: np.dtype) -> Filter:
    """It stores `(value - offset) * scale`, computed in the array's own type."""
    _require_numbers("scale_offset", dtype)
    offset, scale = (scalar_of(config.get(*each), dtype) for each in (("offset", 0), ("scale", 1)))
    if scale == 0:
        raise MetadataError("the scale of scale_offset is 0")
    if dtype.kind == "f":
        quietly = np.errstate(all="ignore")
        return quietly(lambda v: (v - offset) * scale), quietly(lambda v: v / scale + offset)

    def encode(values: np.ndarray) -> np.ndarray:
        _require_range([(end - int(offset)) * int(scale) for end in _ends(values)], dtype)
        return np.multiply(np.subtract(values, offset), scale)  # a step may wrap; the result fits

    def decode(values: np.ndarray) -> np.ndarray:
        if (values % scale).any():
            raise ValueError(f"it has a value that is no multiple of the scale {scale}")
        _require_range([end // int(scale) + int(offset) for end in _ends(values)], dtype)
        return np.add(values // scale, offset)

    return encode, decode


def cast_value(config: dict[str, Any], dtype: np.dtype, stored: np.dtype) -> Filter:
    _require_numbers("cast_value", dtype, stored)
    rounding, overflow = config.get("rounding", "nearest-even"), config.get("out_of_range")
    if unknown := config.keys() - {"data_type", "rounding", "out_of_range", "scalar_map"}:
        raise MetadataError(f"cast_value has the unknown setting {min(unknown)}")
    if rounding not in _ROUNDINGS or overflow not in (None, "clamp", "wrap"):
        raise MetadataError(f"cast_value cannot round by {rounding} and overflow by {overflow}")

    def step(direction: str, source: np.dtype, target: np.dtype) -> Step:
        stated = (config.get("scalar_map") or {}).get(direction) or ()
        pairs = [(scalar_of(old, source), scalar_of(new, target)) for old, new in stated]
        convert = _to_floats if target.kind == "f" else _to_integers

        def cast(values: np.ndarray) -> np.ndarray:
            result, is_left = np.empty(values.shape, target), np.ones(values.shape, bool)
            for old, new in reversed(pairs):  # the first pair wins
                matches = values == old if old == old else np.isnan(values)
                result[matches], is_left[matches] = new, False
            with np.errstate(all="ignore"):
                result[is_left] = convert(values[is_left], target, rounding, overflow)
            return result

        return cast

    return step("encode", dtype, stored), step("decode", stored, dtype)


def _to_integers(values: np.ndarray, target: np.dtype, rounding: str, overflow: Any) -> np.ndarray:
    if np.can_cast(values.dtype, target):
        return values
    limits, exact = np.iinfo(target), values.astype(np.longdouble)  # which holds 64 bits
    exact = _ROUNDINGS[rounding](exact)
    if overflow == "clamp":
        exact = exact.clip(limits.min, limits.max)
    elif overflow == "wrap":
        exact = np.mod(exact, np.longdouble(2) ** limits.bits)
        exact = np.where(exact > limits.max, exact - np.longdouble(2) ** limits.bits, exact)
    _require_fit((limits.min <= exact) & (exact <= limits.max), values, target)
    return exact.astype(target)


def _to_floats(values: np.ndarray, target: np.dtype, rounding: str, overflow: Any) -> np.ndarray:
    result = values.astype(target)
    if rounding != "nearest-even":
        exact = values.astype(np.longdouble)
        is_above = result > exact
        other = np.nextafter(result, np.where(is_above, -np.inf, np.inf).astype(target))
        takes_other = {
            "nearest-away": (exact - result == other - exact) & (abs(other) > abs(result)),
            "towards-zero": abs(result) > abs(exact),
            "towards-positive": result < exact,
            "towards-negative": is_above,
        }
        result = np.where(takes_other[rounding], other, result)
    if overflow != "clamp":  # which, for floats, is to infinity
        _require_fit(np.isfinite(result) | ~np.isfinite(values), values, target)
    return result


def _require_numbers(codec: str, *dtypes: np.dtype) -> None:
    if any(dtype.kind not in "iuf" for dtype in dtypes):
        raise MetadataError(f"{codec} takes only NumPy's integers and floats")


def _ends(values: np.ndarray) -> tuple[int, int]:
    return int(values.min()), int(values.max())


def _require_range(ends: list[int], dtype: np.dtype) -> None:
    if min(ends) < np.iinfo(dtype).min or max(ends) > np.iinfo(dtype).max:
        raise InexactValueError(f"scale_offset takes a value beyond the range of {dtype}")


def _require_fit(fits: np.ndarray, values: np.ndarray, target: np.dtype) -> None:
    if not fits.all():
        raise InexactValueError(f"cast_value cannot make {target} of the value {values[~fits][0]}")
