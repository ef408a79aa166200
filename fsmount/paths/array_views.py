"""The names of array views, such as `z_100-200` and `bin_2_max`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fsmount import names
from fsmount.paths import relabel
from fsmount.paths.named_axes import NamedAxes, apply_named
from fsmount.paths.reducing_views import parse_bin, parse_projection
from fsmount.store.arrays import Array, Axis, Indices
from fsmount.store.arrays.casts import INTEGER_TYPES
from fsmount.store.arrays.views import index, values
from fsmount.store.errors import ViewError

_NUMBER_TYPES = (*INTEGER_TYPES, "float16", "float32", "float64", "complex64", "complex128")


def apply_view(array: Array, name: str) -> Array:
    if name == "unpack":
        return values.unpack(array)
    if name in relabel.NAMES:
        return relabel.relabel(array)
    return apply_named(array, NamedAxes.of(array), name, OPERATORS, _take)


def _take(array: Array, axis: Axis, positions: Indices | int) -> Array:
    return index.take(array, array.description.names.index(axis.name), positions)


def _position(array: Array, text: str) -> int:
    return array.description.names.index(NamedAxes.of(array).named(text).name)


def _transpose(array: Array, text: str) -> Array:
    turned = index.transpose(array, [_position(array, name) for name in text.split("+")])
    return index.redescribe(turned, replace(turned.description, is_resliced=True))


def _dtype(text: str) -> np.dtype:
    if text not in _NUMBER_TYPES:
        raise ViewError(f"{text!r} is not one of {', '.join(_NUMBER_TYPES)}")
    return np.dtype(text)


def _window(array: Array, text: str) -> Array:
    low, is_range, high = text.partition("to")
    if not is_range:
        raise ViewError("a window is spelled like window_100to4000")
    return values.window(array, names.parse_number(low), names.parse_number(high))


def _mask(array: Array, text: str) -> Array:
    words = {"true": 1, "false": 0} if array.dtype.kind == "b" else {}
    items = text.split("+")
    return values.mask(array, [words[i] if i in words else names.parse_number(i) for i in items])


OPERATORS: dict[str, Callable[[Array, str], Array]] = {
    "at": lambda array, text: _take(array, *NamedAxes.of(array).at(text)),
    "flip": lambda array, text: index.flip(array, _position(array, text)),
    "transpose": _transpose,
    "axes": lambda array, text: index.rename(array, [*map(names.unescape, text.split("+"))]),
    "as": lambda array, text: values.cast(array, _dtype(text)),
    "exact": lambda array, text: values.exact(array, _dtype(text)),
    "window": _window,
    "mask": _mask,
    "bin": lambda array, text: parse_bin(NamedAxes.of(array), text).apply(array),
    "project": lambda array, text: parse_projection(NamedAxes.of(array), text).apply(array),
}
