"""The names of array views, such as `z_100-200` and `bin_2_max`."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from fsmount import names
from fsmount.paths.coordinate_views import positions_at
from fsmount.store.arrays import Array, Axis, Indices, Role
from fsmount.store.arrays.casts import INTEGER_TYPES
from fsmount.store.arrays.views import index, reduce, values
from fsmount.store.errors import ViewError

_NUMBER_TYPES = (*INTEGER_TYPES, "float16", "float32", "float64", "complex64", "complex128")


def apply_view(array: Array, name: str) -> Array:
    """An operator wins over an axis of the same name, but not over a longer one."""
    if name == "unpack":
        return values.unpack(array)
    word, _, argument = name.partition("_")
    axis = names.split_name(name, _axis_positions(array))
    if word in OPERATORS:
        try:
            return OPERATORS[word](array, argument)
        except ViewError:
            if axis is None or axis[0] == word:
                raise
    if axis is None:
        raise ViewError(
            f"it is no file here, and starts with neither an axis ({_listed_axes(array)}) "
            f"nor an operator ({', '.join(OPERATORS)}, unpack)"
        )
    position = _axis(array, names.escape(axis[0]))
    return index.take(array, position, _indices(array.description.axes[position], axis[1]))


def parse_selection(axes: Mapping[str, Axis], name: str) -> tuple[str, Indices | int]:
    """The axis and the positions that a range or `at_` view of a group names."""
    plain = names.split_name(name, axes)
    if name.startswith("at_") and (found := names.split_name(name.removeprefix("at_"), axes)):
        try:
            return found[0], positions_at(axes[found[0]], found[1])
        except ViewError:
            if plain is None or plain[0] == "at":
                raise
    if plain is None:
        raise ViewError(
            "it is no variable here, and no range or at_ view of an axis "
            f"({', '.join(map(names.escape, axes))})"
        )
    return plain[0], _indices(axes[plain[0]], plain[1])


def _axis_positions(array: Array) -> dict[str, int]:
    """`d0`, `d1`, ... always mean position."""
    named = {name: position for position, name in enumerate(array.description.names)}
    return named | {f"d{position}": position for position in range(len(array.shape))}


def _listed_axes(array: Array) -> str:
    return ", ".join(map(names.escape, array.description.names))


def _axis(array: Array, text: str) -> int:
    position = _axis_positions(array).get(names.unescape(text))
    if position is None:
        raise ViewError(f"there is no axis {text!r}; the axes are {_listed_axes(array)}")
    return position


def _indices(axis: Axis, text: str) -> Indices | int:
    if (span := names.parse_index_range(text, axis.size, axis.name)) is not None:
        return span
    if not re.fullmatch(r"[0-9+]+", text):
        raise ViewError(f"{text!r} is no index (5), range (5-10, 5-, 0-10_step2) or list (3+7+9)")
    listed = [names.parse_count(item) for item in text.split("+")]
    return listed[0] if len(listed) == 1 else np.array(listed)


def _at(array: Array, text: str) -> Array:
    positions = _axis_positions(array)
    if (found := names.split_name(text, positions)) is None:
        raise ViewError(f"it is spelled like at_x_3010-3040; the axes are {_listed_axes(array)}")
    axis = positions[found[0]]
    return index.take(array, axis, positions_at(array.description.axes[axis], found[1]))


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


def _bin(array: Array, text: str) -> Array:
    spec, _, method = text.rpartition("_")
    if method not in reduce.BIN_METHODS:
        spec, method = text, ""
    return reduce.downsample(array, _bin_factors(array, spec), method or None)


def _bin_factors(array: Array, spec: str) -> list[int]:
    axes = array.description.axes
    space = [position for position, axis in enumerate(axes) if axis.role is Role.SPACE]
    if re.fullmatch(r"[0-9]+(x[0-9]+)*", spec):
        listed = [names.parse_count(item) for item in spec.split("x")]
        if len(listed) == 1 and space:
            chosen = dict.fromkeys(space, listed[0])
        elif len(listed) == len(axes):
            chosen = dict(enumerate(listed))
        else:
            raise ViewError(f"give one factor for each axis: {_listed_axes(array)}")
    else:
        chosen = dict(_named_factor(array, item) for item in spec.split("+"))
        if len(chosen) <= spec.count("+"):
            raise ViewError("an axis is named twice")
    return [chosen.get(position, 1) for position in range(len(axes))]


def _named_factor(array: Array, text: str) -> tuple[int, int]:
    positions = _axis_positions(array)
    for end in range(len(text) - 1, 0, -1):
        if (name := names.unescape(text[:end])) in positions and text[end:].isdigit():
            return positions[name], names.parse_count(text[end:])
    raise ViewError(
        "binning is spelled like bin_2, bin_1x4x4 or bin_y4+x4, "
        f"then perhaps _{', _'.join(reduce.BIN_METHODS)}; the axes are {_listed_axes(array)}"
    )


def _project(array: Array, text: str) -> Array:
    axis, _, method = text.rpartition("_")
    if method not in reduce.PROJECTION_METHODS:
        raise ViewError(f"a projection ends in _{', _'.join(reduce.PROJECTION_METHODS)}")
    return reduce.project(array, _axis(array, axis), method)


OPERATORS: dict[str, Callable[[Array, str], Array]] = {
    "at": _at,
    "flip": lambda array, text: index.flip(array, _axis(array, text)),
    "transpose": lambda array, text: index.transpose(
        array, [_axis(array, a) for a in text.split("+")]
    ),
    "axes": lambda array, text: index.rename(array, [*map(names.unescape, text.split("+"))]),
    "as": lambda array, text: values.cast(array, _dtype(text)),
    "exact": lambda array, text: values.exact(array, _dtype(text)),
    "window": _window,
    "mask": _mask,
    "bin": _bin,
    "project": _project,
}
