"""The CF attributes that say what stored numbers mean. Zarr itself never applies them."""

import base64
import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays.casts import exact_cast
from fsmount.store.arrays.description import Description
from fsmount.store.errors import InexactValueError

PACKING = ("scale_factor", "add_offset", "_Unsigned")
MISSING = ("_FillValue", "missing_value")
RANGES = ("valid_min", "valid_max", "valid_range", "actual_range")
MEANING = ("units", "standard_name", "flag_values", "flag_masks", "flag_meanings")
ABOUT_VALUES = (*PACKING, *MISSING, *RANGES, *MEANING)


def missing_value(stated: object, dtype: np.dtype) -> Any:
    """`stated` as a scalar of `dtype`, or None if no element could ever equal it."""
    if stated is None or dtype.kind not in "iuf":
        return None
    with contextlib.suppress(InexactValueError, ValueError, TypeError), np.errstate(over="ignore"):
        if isinstance(stated, str):
            stated = _spelled_float(stated)
        value = np.asarray(stated).reshape(())
        return (value.astype(dtype) if dtype.kind == "f" else exact_cast(value, dtype))[()]
    return None


def missing_values(description: Description) -> list[Any]:
    """The `_FillValue`, then each `missing_value`. NaN is left out, as it is always missing."""
    stated = description.attributes.get("missing_value")
    others = stated if isinstance(stated, list) else [stated]
    found = [description.missing_value, *(missing_value(v, description.dtype) for v in others)]
    return [value for value in found if value is not None and value == value]


def with_missing_value(description: Description) -> Description:
    """Many files have only `missing_value`, beside the NaN that xarray gives every float."""
    found = missing_values(description)
    if not found or found[0] == description.missing_value:
        return description
    return replace(description, missing_value=found[0])


def meant_dtype(description: Description) -> np.dtype:
    """Classic NetCDF has no unsigned types, so files that came from it say so in an attribute."""
    dtype, stated = description.dtype, str(description.attributes.get("_Unsigned")).lower()
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((dtype.kind, stated))
    return np.dtype(f"<{kind}{dtype.itemsize}") if kind else dtype


def _spelled_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:  # in Zarr v3, xarray writes the bytes of a float64 in base64
        return float(np.frombuffer(base64.b64decode(text), "<f8").item())


def is_missing(values: np.ndarray, missing: Any) -> np.ndarray | None:
    """Where `values` is NaN or `missing`. None if nowhere."""
    found = np.isnan(values) if values.dtype.kind in "fc" else None
    if missing is not None and missing == missing:
        found = values == missing if found is None else found | (values == missing)
    return np.asarray(found) if found is not None and found.any() else None


def without(description: Description, untrue: Iterable[str], **changes: Any) -> Description:
    """`description` minus the attributes, and any display ranges, that a view made untrue."""
    dropped = set(untrue)
    attributes = {name: v for name, v in description.attributes.items() if name not in dropped}
    if dropped.issuperset(MISSING):
        changes.setdefault("missing_value", None)
    axes = changes.pop("axes", description.axes)
    if dropped.issuperset(RANGES):
        axes = tuple(
            replace(axis, channels=tuple(replace(c, display_range=None) for c in axis.channels))
            if axis.channels
            else axis
            for axis in axes
        )
        if description.only_channel:
            changes["only_channel"] = replace(description.only_channel, display_range=None)
    return replace(description, attributes=attributes, axes=axes, **changes)
