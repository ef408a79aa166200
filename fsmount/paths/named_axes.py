"""The axes of an array or a group, as a view's name refers to them."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from fsmount import names
from fsmount.paths.coordinate_views import has_names, positions_at, positions_named
from fsmount.store.arrays import Array, Axis, Indices
from fsmount.store.errors import ViewError

T = TypeVar("T")


class NamedAxes:
    def __init__(self, axes: Iterable[Axis], dropped: Iterable[Axis], *, are_ordered: bool) -> None:
        """Where they are ordered, as an array's are, `d0`, `d1`, ... always mean position."""
        self.axes, self.dropped, self.are_ordered = tuple(axes), tuple(dropped), are_ordered
        self.by_name = {axis.name: axis for axis in self.axes}
        if are_ordered:
            self.by_name |= {f"d{position}": axis for position, axis in enumerate(self.axes)}

    @classmethod
    def of(cls, array: Array) -> "NamedAxes":
        return cls(array.description.axes, array.description.dropped, are_ordered=True)

    def __str__(self) -> str:
        return ", ".join(names.escape(axis.name) for axis in self.axes)

    def named(self, text: str) -> Axis:
        if (axis := self.by_name.get(names.unescape(text))) is None:
            raise ViewError(f"there is no axis {text!r}; the axes are {self}")
        return axis

    def at(self, text: str) -> tuple[Axis, Indices | int]:
        """What `at_` and then `text` selects."""
        if (found := names.split_name(text, self.by_name)) is None:
            raise ViewError(f"at_ takes an axis, as in at_x_3010-3040, and the axes are {self}")
        axis = self.by_name[found[0]]
        return axis, positions_at(axis, found[1])


def apply_named(
    dataset: T,
    axes: NamedAxes,
    name: str,
    operators: Mapping[str, Callable[[T, str], T]],
    take: Callable[[T, Axis, Indices | int], T],
) -> T:
    """An operator wins over an axis of the same name, but not over a longer one.

    Nor over a group's, which cannot be reached by position instead.
    """
    word, _, argument = name.partition("_")
    along = names.split_name(name, axes.by_name)
    is_group_index = not axes.are_ordered and word in axes.by_name and argument[:1].isdigit()
    if word in operators and not is_group_index:
        try:
            return operators[word](dataset, argument)
        except ViewError:
            if along is None or along[0] == word:
                raise
    if along is None:
        raise ViewError(
            f"it is no {'file' if axes.are_ordered else 'variable'} here, and starts with neither "
            f"an axis ({axes}) nor an operator ({', '.join(operators)}, unpack)"
        )
    axis = axes.by_name[along[0]]
    return take(dataset, axis, _positions(axis, along[1]))


def _positions(axis: Axis, text: str) -> Indices | int:
    """Indices, or names where the axis has them. Digits that can be an index are one."""
    try:
        return _indices(axis, text)
    except ViewError:
        is_indices = re.fullmatch(r"[0-9]+(\+[0-9]+)+", text)
        if not has_names(axis) or (is_indices and min(map(int, text.split("+"))) < axis.size):
            raise
    return positions_named(axis, text)


def _indices(axis: Axis, text: str) -> Indices | int:
    if (span := names.parse_index_range(text, axis.size, axis.name)) is not None:
        return span
    if not re.fullmatch(r"[0-9+]+", text):
        raise ViewError(
            f"{text!r} is no index (5), range (5-10, 5-, 0-10_step2) or list (3+7+9); "
            f"to select by coordinate, start with at_{names.escape(axis.name)}_"
        )
    listed = [names.parse_count(item) for item in text.split("+")]
    if max(listed) >= axis.size:
        raise ViewError(f"{axis.name} has {axis.size} positions, so {max(listed)} is out of range")
    return listed[0] if len(listed) == 1 else np.array(listed)
