"""Attributes, as JSON can hold them."""

from typing import Any

import h5py
import numpy as np

_INTERNAL = frozenset(
    {
        *("DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS"),
        *("_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict"),
    }
)
_OF_A_SCALE = frozenset({"CLASS", "NAME"})
_MOST_VALUES = 1 << 16


def text_of(stored: bytes | str) -> str:
    """Older writers used Latin-1, in which any bytes are text."""
    data = stored.encode(errors="surrogateescape") if isinstance(stored, str) else bytes(stored)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def attribute(item: Any, name: str | bytes) -> Any:
    """None if there is none that JSON can hold."""
    try:
        stored = item.attrs.get_id(name)
        if stored.shape is None:
            return "" if stored.dtype.kind == "S" else []
        if np.prod(stored.shape) > _MOST_VALUES:
            return None
        value = np.asarray(item.attrs[name])
        if value.dtype == "S1" and value.ndim == 1:  # as Imaris writes all text
            return text_of(value.tobytes().rstrip(b"\0"))
        # netCDF has no scalar attributes, and its readers take one value for a scalar.
        return _plain(value[0] if value.shape == (1,) else value)
    except (KeyError, TypeError, ValueError, OSError, RuntimeError):
        return None


def is_scale(item: Any) -> bool:
    return "CLASS" in item.attrs and attribute(item, "CLASS") == "DIMENSION_SCALE"


def attributes_of(item: Any) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Those that are not HDF5's or netCDF's own, and a note of any that are left out."""
    hidden = _INTERNAL | _OF_A_SCALE if is_scale(item) else _INTERNAL
    found = {text_of(name): attribute(item, name) for name in item.attrs if name not in hidden}
    left_out = ", ".join(name for name, value in found.items() if value is None)
    note = f"these attributes are too large, or of a type that JSON lacks: {left_out}"
    return {n: v for n, v in found.items() if v is not None}, (note,) if left_out else ()


def _plain(value: Any) -> Any:
    if isinstance(value, bytes | str):
        return text_of(value)
    if isinstance(value, h5py.Reference) or not isinstance(value, np.ndarray | np.generic):
        raise TypeError
    if value.dtype.kind in "biu":
        return value.tolist()
    if value.dtype.kind == "f":
        return value.astype(float).tolist()
    if isinstance(value, np.ndarray):
        return [*map(_plain, value)] if value.ndim else _plain(value[()])
    if value.dtype.names:
        record: Any = np.asarray(value)
        return {name: _plain(record[name]) for name in value.dtype.names}
    if isinstance(value, np.complexfloating):
        return [float(value.real), float(value.imag)]
    raise TypeError
