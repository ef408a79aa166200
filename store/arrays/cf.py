"""The CF attributes that say what stored numbers mean. Zarr itself never applies them."""

import base64
import contextlib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import bands
from fsmount.store.arrays.casts import exact_cast
from fsmount.store.arrays.description import Axis, Compass, Description
from fsmount.store.errors import InexactValueError

PACKING = ("scale_factor", "add_offset", "_Unsigned")
PACKING_TYPE = "packing_type"
"""In `storage`: that of the scale and the offset, if the format has one and it is not float64."""
MISSING = ("_FillValue", "missing_value")
VALID = ("valid_min", "valid_max", "valid_range")
RANGES = (*VALID, "actual_range")
FLAGS = ("flag_values", "flag_masks", "flag_meanings")
MEANING = ("units", "standard_name", *FLAGS)
ABOUT_VALUES = (*PACKING, *MISSING, *RANGES, *MEANING)
BOUNDS = ("bounds", "climatology")
"""Either names the variable that has the ends of a coordinate's cells."""

_DEGREES = re.compile(r"degrees?[_ ]?(?:(e|east)|n|north)", re.IGNORECASE)
_COMPASS_BY_STANDARD_NAME = {
    "longitude": Compass.LONGITUDE,
    "latitude": Compass.LATITUDE,
    "grid_longitude": Compass.EASTING,
    "grid_latitude": Compass.NORTHING,
    "projection_x_coordinate": Compass.EASTING,
    "projection_y_coordinate": Compass.NORTHING,
    "projection_x_angular_coordinate": Compass.EASTING,
    "projection_y_angular_coordinate": Compass.NORTHING,
}
_COMPASS_BY_NAME = {
    **dict.fromkeys(("lon", "lons", "longitude", "nav_lon"), Compass.LONGITUDE),
    **dict.fromkeys(("lat", "lats", "latitude", "nav_lat"), Compass.LATITUDE),
    **dict.fromkeys(("easting", "rlon", "west_east", "west_east_stag"), Compass.EASTING),
    **dict.fromkeys(("northing", "rlat", "south_north", "south_north_stag"), Compass.NORTHING),
}
_CELL_METHODS = {"min": "minimum", "max": "maximum"}
_OPEN_ENDS = (-math.inf, math.inf)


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
    if (valid := _valid_range(description)) != description.valid_range:
        description = replace(description, valid_range=valid)
    found = missing_values(description)
    if not found or found[0] == description.missing_value:
        return description
    return replace(description, missing_value=found[0])


def _valid_range(description: Description) -> tuple[Any, Any] | None:
    """In stored numbers of the meant sign. None if every number is valid."""
    attributes, dtype = description.attributes, meant_dtype(description)
    if dtype.kind not in "iuf" or attributes.keys().isdisjoint(VALID):
        return None
    stated = attributes.get("valid_range")
    if not isinstance(stated, list) or len(stated) != 2:
        stated = [attributes.get("valid_min"), attributes.get("valid_max")]
    low, high = (_number(end, default) for end, default in zip(stated, _OPEN_ENDS, strict=True))
    if dtype.kind == "f":
        with np.errstate(over="ignore"):  # rounded as the values were
            low, high = float(dtype.type(low)), float(dtype.type(high))
        return (low, high) if low <= high and (low, high) != _OPEN_ENDS else None
    limits = np.iinfo(dtype)
    if dtype.kind == "u" and description.dtype.kind == "i":
        low, high = (end + limits.max + 1 if -math.inf < end < 0 else end for end in (low, high))
    low, high = _as_packed(low, high, attributes, limits)
    low, high = math.ceil(max(low, limits.min)), math.floor(min(high, limits.max))
    return (low, high) if low <= high and (low, high) != (limits.min, limits.max) else None


def _as_packed(low: float, high: float, attributes: Mapping[str, Any], limits: Any) -> Any:
    """CF wants the range in packed numbers, but NCEP and others give it unpacked, as floats.

    Others again write packed numbers as floats. Unpacked, those lie beyond what can be stored.
    """
    scale = _number(attributes.get("scale_factor"), 1)
    offset = _number(attributes.get("add_offset"), 0)
    ends = [end for end in (low, high) if math.isfinite(end)]
    if not scale or not any(isinstance(end, float) for end in ends):
        return low, high
    packed = sorted(((low - offset) / scale, (high - offset) / scale))

    def can_be_stored(numbers: Iterable[float]) -> bool:
        return all(limits.min - 1 <= n <= limits.max + 1 for n in numbers if math.isfinite(n))

    if all(end == int(end) for end in ends) and can_be_stored(ends) and not can_be_stored(packed):
        return low, high
    is_packed = (scale, offset) != (1, 0)
    return [round(end) if is_packed and math.isfinite(end) else end for end in packed]


def _number(stated: Any, default: float) -> float:
    if isinstance(stated, list) and len(stated) == 1:
        stated = stated[0]
    return stated if isinstance(stated, int | float) and stated == stated else default


def narrow_packing(description: Description) -> dict[str, np.float32]:
    """Those of its scale and offset that were stored as float32, which readers then unpack to."""
    if description.storage.get(PACKING_TYPE) != "float32":
        return {}
    stated = {name: description.attributes.get(name) for name in PACKING}
    with np.errstate(over="ignore"):
        narrow = {name: np.float32(x) for name, x in stated.items() if isinstance(x, float)}
    return {name: value for name, value in narrow.items() if float(value) == stated[name]}


def stating_valid_range(description: Description) -> dict[str, Any]:
    """The attributes, with the valid range as it was understood, so that readers agree."""
    attributes = dict(description.attributes)
    if description.valid_range is None:
        return attributes
    low, high = description.valid_range
    understood = {"valid_min": low, "valid_max": high, "valid_range": [low, high]}
    names = attributes.keys() & VALID or ["valid_range"]
    return attributes | {name: understood[name] for name in names}


def is_scaled(description: Description) -> bool:
    return "scale_factor" in description.attributes or "add_offset" in description.attributes


def holds_codes(description: Description) -> bool:
    """Whether its numbers name classes or bits, so that none between them means anything.

    Flags that all lie outside the valid range only say why a measurement is missing.
    """
    attributes, valid = description.attributes, description.valid_range
    if description.is_label or "flag_masks" in attributes:
        return True
    if (flags := attributes.get("flag_values")) is None:
        return False
    numbers = [_number(flag, math.nan) for flag in (flags if isinstance(flags, list) else [flags])]
    return valid is None or not all(flag < valid[0] or flag > valid[1] for flag in numbers)


def compass_of(name: str, attributes: Mapping[str, Any]) -> Compass | None:
    """Of a coordinate. A bare x or y has none, as a microscope has those too."""
    units = str(attributes.get("units", "degrees")).strip()
    if found := _COMPASS_BY_STANDARD_NAME.get(str(attributes.get("standard_name"))):
        return found
    if degrees := _DEGREES.fullmatch(units):
        return Compass.LONGITUDE if degrees[1] else Compass.LATITUDE
    if found := _COMPASS_BY_NAME.get(name.lower()):
        if not units or units.lower().startswith("deg"):
            return found
        return Compass.EASTING if found.is_eastward else Compass.NORTHING
    return {"X": Compass.EASTING, "Y": Compass.NORTHING}.get(str(attributes.get("axis")).upper())


def named_in(attributes: Mapping[str, Any], *references: str) -> list[str]:
    """The variables that such attributes name. `grid_mapping` may read `crs: x y`."""
    stated = (attributes.get(reference) for reference in references)
    words = (word for text in stated if isinstance(text, str) for word in text.split())
    return list(dict.fromkeys(word.removesuffix(":") for word in words))


def with_cell_method(description: Description, names: Iterable[str], method: str) -> Description:
    """Says how the values were made along those axes, after however they were made before."""
    step = "".join(f"{name}: " for name in names) + _CELL_METHODS.get(method, method)
    stated = f"{description.attributes.get('cell_methods', '')} {step}".strip()
    return replace(description, attributes={**description.attributes, "cell_methods": stated})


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
    if dropped.issuperset(PACKING):
        dropped |= bands.listed(description).keys() & bands.PACKING
    attributes = {name: v for name, v in description.attributes.items() if name not in dropped}
    if dropped.issuperset(MISSING):
        changes.setdefault("missing_value", None)
    axes = changes.pop("axes", description.axes)
    if dropped.issuperset(RANGES):
        changes.setdefault("valid_range", None)
        changes.setdefault("bounds", None)
        axes = tuple(map(_without_display_ranges, axes))
        gone = changes.get("dropped", description.dropped)
        changes["dropped"] = tuple(map(_without_display_ranges, gone))
        if description.only_channel:
            changes["only_channel"] = replace(description.only_channel, display_range=None)
    return replace(description, attributes=attributes, axes=axes, **changes)


def _without_display_ranges(axis: Axis) -> Axis:
    if not axis.channels:
        return axis
    return replace(axis, channels=tuple(replace(c, display_range=None) for c in axis.channels))
