"""An array as the dataset `data`: a header with its attributes, then the elements in C order."""

import contextlib
import itertools
from typing import Any

import numpy as np

from fsmount.formats import attributes, encoded
from fsmount.formats.calibration import MICRONS, spacing_in
from fsmount.formats.h5 import structures
from fsmount.formats.h5.structures import Value, is_text
from fsmount.formats.layout import Layout, Literal, NotOfferedError, Pixels
from fsmount.names import escape
from fsmount.store.arrays import Array, Description, Role, cf
from fsmount.store.arrays.casts import exact_cast, saturating_cast
from fsmount.store.errors import InexactValueError

LABELS, SIZES, _FILL = "DIMENSION_LABELS", "element_size_um", "_FillValue"
# Libraries take these for the structure of the file, and some crash if they are anything else.
_RESERVED = frozenset(
    {LABELS, "DIMENSION_LIST", "REFERENCE_LIST", "CLASS", "NAME"}
    | {"_Netcdf4Coordinates", "_Netcdf4Dimid", "_NCProperties", "_nc3_strict"}
)
_RENAMED = "attribute."
_LIKE_THE_VALUES = ("missing_value", *cf.RANGES)
_MOST_ATTRIBUTES = 4096  # the library takes time that grows with the square of their number
_LONGEST_NAME_BYTES = 4096
_BYTES_PER_TEXT = 16
_MOST_AXES = 32


def in_file_type(array: Array) -> tuple[Array, bytes]:
    """With HDF5's description of that type."""
    kind = array.dtype.kind
    if kind == "T" or array.dtype.hasobject:
        raise NotOfferedError("its values vary in length, so only reading them gives a size")
    if kind in "Mm":
        array = encoded.as_counts(array, "HDF5")
    elif kind == "U" and array.dtype.itemsize:
        array = encoded.as_characters(array)
    return array, structures.datatype(array.dtype, is_utf8=kind == "U")


def layout(array: Array) -> Layout:
    array, kind = in_file_type(array)
    pixels, stated = Pixels(array), _attributes(array.description)
    file = Layout(
        Literal(structures.header("data", array.shape, kind, pixels.size, stated)), pixels
    )
    file.scratch, file.is_refused_at_close = [structures.OPEN_FLAG], True
    return file


def _attributes(description: Description) -> dict[str, Value]:
    found: dict[str, Value] = {}
    if description.axes:
        found[LABELS] = [name if is_text(name) else escape(name) for name in description.names]
    if sizes := _element_size(description):
        found[SIZES] = np.array(sizes)
    if description.missing_value is not None and description.dtype.kind in "iufc":
        found[_FILL] = np.array(description.missing_value, description.dtype)
    untrue = {*description.layout_attributes, SIZES, *found.keys() - {LABELS}}
    own = {k: v for k, v in cf.stating_valid_range(description).items() if k not in untrue}
    texts_left = structures.MOST_TEXTS - _MOST_ATTRIBUTES - _MOST_AXES
    for name, value in itertools.islice(attributes.for_header(own).items(), _MOST_ATTRIBUTES):
        is_free = name and name not in _RESERVED and is_text(name)
        label = name if is_free else _RENAMED + escape(name)
        if len(label.encode()) <= _LONGEST_NAME_BYTES and (is_free or label not in own):
            like = description.dtype if name in _LIKE_THE_VALUES else None
            found[label] = held = _value(value, like, texts_left)
            texts_left -= len(held) if isinstance(held, list) else 0
    return found


def _element_size(description: Description) -> list[float] | None:
    """Fiji's reader wants three, so a plane has the step of the axis it was cut from, or 1."""
    space = [axis for axis in description.axes if axis.role is Role.SPACE]
    sizes = [found.step for axis in space if (found := spacing_in(MICRONS, axis))]
    if len(sizes) < max(len(space), 2):
        return None
    cut = (spacing_in(MICRONS, axis) for axis in description.dropped if axis.role is Role.SPACE)
    depth = next((found.step for found in cut if found), 1.0)
    return sizes if len(sizes) > 2 else [depth, *sizes]


def _value(value: Any, like: np.dtype | None, texts_left: int) -> Value:
    """Whatever HDF5 has no exact form for is JSON."""
    if isinstance(value, str) and is_text(value):
        return value
    most_texts = min(texts_left, structures.MOST_MESSAGE_BYTES // _BYTES_PER_TEXT)
    is_short_list = isinstance(value, list) and 0 < len(value) <= most_texts
    if is_short_list and all(isinstance(item, str) and is_text(item) for item in value):
        return value
    numbers = _numbers(value)
    if numbers is None or numbers.nbytes > structures.MOST_MESSAGE_BYTES:
        return attributes.as_json(value)
    if like is not None and like.kind == numbers.dtype.kind == "f":  # rounded as the values were
        return saturating_cast(numbers, like)
    if like is not None and like.kind in "iuf":
        with contextlib.suppress(InexactValueError):
            return exact_cast(numbers, like)
    return numbers


def _numbers(value: Any) -> np.ndarray | None:
    """None unless one array holds them all unchanged."""
    if not isinstance(value, int | float | list | tuple | np.generic | np.ndarray):
        return None
    try:
        given = np.array(value, object)
    except ValueError:  # they are nested too deeply
        return None
    if not given.size or given.ndim > _MOST_AXES:
        return None
    items = [item.item() if isinstance(item, np.generic) else item for item in given.flat]
    kinds = set(map(type, items))
    if kinds != {bool} and not kinds <= {int, float}:
        return None
    numbers = np.array(items)
    if numbers.dtype.kind not in "biuf":
        return None
    is_exact = all(a == b for a, b in zip(items, numbers.tolist(), strict=True) if type(a) is int)
    return numbers.reshape(given.shape) if is_exact else None
