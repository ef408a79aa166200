"""Text and times as the bytes and numbers that NetCDF and HDF5 hold."""

import math
from dataclasses import replace

import numpy as np

from fsmount.formats.layout import NotOfferedError
from fsmount.store.arrays import Array
from fsmount.store.arrays.views.values import ValueView
from fsmount.store.conventions.labelled.measures import TIME_UNITS
from fsmount.store.errors import InexactValueError

_INT64 = np.dtype("<i8")
_TEXT_BYTES, _FEW_TEXTS, _TEXT_BYTES_OF_MANY = 4096, 4096, 256


def as_characters(array: Array) -> Array:
    if array.dtype.kind == "S":
        return array
    width = array.dtype.itemsize  # UTF-8 is never longer than UTF-32
    if array.dtype.kind == "T":  # the file's size is needed before any of them is read
        width = _TEXT_BYTES if math.prod(array.shape) <= _FEW_TEXTS else _TEXT_BYTES_OF_MANY
    dtype = np.dtype(f"S{width}")

    def encode(values: np.ndarray) -> np.ndarray:
        encoded = np.strings.encode(values, encoding="utf-8", errors="surrogatepass")
        if encoded.itemsize > width:
            raise InexactValueError(
                f"a text of {encoded.itemsize:,} bytes is over the limit of {width:,} in this "
                "NetCDF file; read it from Python"
            )
        return encoded.astype(dtype)

    stated = {**array.description.attributes, "_Encoding": "utf-8"}
    description = replace(array.description, dtype=dtype, attributes=stated)
    return ValueView(array, description, ("utf-8", width), encode)


def as_counts(array: Array, format_name: str) -> Array:
    """Times and durations the CF way: numbers, with their unit in an attribute."""
    code, multiple = np.datetime_data(array.dtype)
    if code not in TIME_UNITS or multiple != 1:
        raise NotOfferedError(f"{format_name} has no unit for {array.dtype} values")
    stated = {**array.description.attributes, "units": TIME_UNITS[code]}
    if array.dtype.kind == "M":
        stated["units"] += " since 1970-01-01"
        stated["calendar"] = "proleptic_gregorian"
    not_a_time = np.int64(np.iinfo(_INT64).min)
    counts = replace(array.description, dtype=_INT64, attributes=stated, missing_value=not_a_time)
    both_ways = lambda times: times.astype(_INT64), lambda numbers: numbers.astype(array.dtype)
    return ValueView(array, counts, "counts", *both_ways)
