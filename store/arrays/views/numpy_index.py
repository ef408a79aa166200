"""NumPy's indexing rules, as views."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Axis, Cost, Patch, Role, Selection, shape_of
from fsmount.store.arrays.array import Staging
from fsmount.store.arrays.description import MAX_RANK, role_of
from fsmount.store.arrays.views import index
from fsmount.store.arrays.views.points import Points
from fsmount.store.location import derive_key

_Item = int | slice | np.ndarray | None
_KINDS = "integers, slices, ..., None, and arrays of integers or booleans"


class _WithNewAxis(Array):
    def __init__(self, base: Array, position: int, axis: Axis) -> None:
        axes = base.description.axes
        description = replace(base.description, axes=(*axes[:position], axis, *axes[position:]))
        super().__init__(description, base.origin, derive_key(base.key, "new axis", position))
        self.base = base
        self._position = position

    def read(self, selection: Selection) -> np.ndarray:
        return np.expand_dims(self.base.read(self._below(selection)), self._position)

    def cost(self, selection: Selection) -> Cost:
        return self.base.cost(self._below(selection))

    def why_read_only(self) -> str | None:
        return self.base.why_read_only()

    def write(self, transaction: Staging, selection: Selection, patch: Patch) -> None:
        patch = patch.rearranged(lambda values: values.squeeze(self._position))
        self.base.write(transaction, self._below(selection), patch)

    def _below(self, selection: Selection) -> Selection:
        return selection[: self._position] + selection[self._position + 1 :]


class _Empty(Array):
    """Other views cannot select nothing."""

    def __init__(self, base: Array, axes: Sequence[Axis]) -> None:
        description = replace(base.description, axes=tuple(axes), companions={})
        super().__init__(description, base.origin, derive_key("empty", description.shape))
        self._base = base

    def read(self, selection: Selection) -> np.ndarray:
        return np.empty(shape_of(selection), self.dtype)

    def cost(self, selection: Selection) -> Cost:
        return Cost(0, 0)

    def why_read_only(self) -> str | None:
        return self._base.why_read_only()


def new_axis(array: Array, position: int, name: str | None = None) -> Array:
    """With one more axis, of size 1."""
    name = name or _unused("new", array.description.names)
    return _WithNewAxis(array, position, Axis(name, 1, role_of(name), 1))


def freeze(key: Any) -> Any:
    """A private copy of an index, made of plain things. Raises `IndexError` for other things."""
    if isinstance(key, Mapping):
        return {name: _frozen(item) for name, item in key.items()}
    return tuple(map(_frozen, key if isinstance(key, tuple) else (key,)))


def apply(array: Array, key: Any) -> Array:
    """`array[key]`, for a frozen key. In a mapping, each named axis is indexed by itself."""
    if not isinstance(key, dict):
        return _by_position(array, key)
    for name, item in key.items():
        if name not in (names := array.description.names):
            raise IndexError(f"there is no axis {name!r}; the axes are {', '.join(names)}")
        if not isinstance(item, int | slice) and np.ndim(item) != 1:
            raise IndexError(f"index {name} by an integer, a slice or a one-dimensional array")
        array = _by_position(array, (*[slice(None)] * names.index(name), item))
    return array


def _frozen(item: Any) -> Any:
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        ends = (item.start, item.stop, item.step)
        return slice(*(None if end is None else operator.index(end) for end in ends))
    if isinstance(item, int) and not isinstance(item, bool):
        return item
    values = np.array(item)
    if values.size == 0 and not hasattr(item, "dtype"):
        values = values.astype(np.int64)
    if values.dtype.kind not in "biu":
        raise IndexError(f"only {_KINDS} are indices, not {values.dtype} values")
    return int(values) if values.ndim == 0 and values.dtype != bool else values


def _by_position(array: Array, key: tuple[Any, ...]) -> Array:
    is_fancy = any(isinstance(item, np.ndarray) for item in key)
    # Beside an array, an integer counts as one, and the two kinds of place follow from that.
    fancy = [at for at, item in enumerate(key) if isinstance(item, np.ndarray | int)]
    is_apart = is_fancy and fancy[-1] - fancy[0] >= len(fancy)
    array, items = _one_for_each_axis(array, key)
    axes = array.description.axes
    lists = {at: item for at, item in enumerate(items) if isinstance(item, np.ndarray)}
    try:
        shape = np.broadcast_shapes(*(item.shape for item in lists.values()))
    except ValueError:
        shapes = " ".join(str(item.shape) for item in lists.values())
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast together") from None
    spans = {at: range(axes[at].size)[i] for at, i in enumerate(items) if isinstance(i, slice)}
    if len(spans) + len(shape) > MAX_RANK:
        raise IndexError(f"the result would have more than {MAX_RANK} axes")
    first = next((at for at in range(len(items)) if at not in spans), 0)
    place = 0 if is_apart else first
    numbers = {at: _within(axes[at], i) for at, i in enumerate(items) if isinstance(i, int)}
    if math.prod(shape):
        lists = {at: _within(axes[at], item) for at, item in lists.items()}
    listed = _axes_of_lists(axes, lists, shape)
    if 0 in shape or 0 in map(len, spans.values()):
        kept = [_resized(axes[at], len(span)) for at, span in spans.items()]
        return _Empty(array, [*kept[:place], *listed, *kept[place:]])
    for at, span in spans.items():
        if span != range(axes[at].size):
            array = index.take(array, at, span)
    for at in reversed(numbers):
        array = index.take(array, at, numbers[at])
    lists = {at - sum(n < at for n in numbers): item for at, item in lists.items()}
    return _with_lists(array, lists, listed, place) if lists else array


def _one_for_each_axis(array: Array, key: tuple[Any, ...]) -> tuple[Array, list[_Item]]:
    """With the new axes added, masks turned into lists, and the ellipsis spelled out."""
    ellipses = sum(item is ... for item in key)
    used = sum(item.ndim if _is_mask(item) else item is not None for item in key) - ellipses
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis")
    if used > (rank := len(array.shape)):
        raise IndexError(f"too many indices: {used}, for {rank} axes")
    items: list[_Item] = []
    for item in key if ellipses else (*key, ...):
        at = len(items)
        if item is ...:
            items += [slice(None)] * (rank - used)
        elif item is None or (_is_mask(item) and item.ndim == 0):
            array = new_axis(array, at)
            items.append(slice(None) if item is None else np.flatnonzero(item))
        elif _is_mask(item):
            covered = array.shape[at : at + item.ndim]
            if any(own not in (size, 0) for own, size in zip(item.shape, covered, strict=True)):
                raise IndexError(f"a mask of shape {item.shape} does not fit axes of {covered}")
            items += item.nonzero()
        else:
            items.append(item)
    return array, items


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool


def _within(axis: Axis, item: Any) -> Any:
    """Counted from the start."""
    for end in (item,) if isinstance(item, int) else (int(item.min()), int(item.max())):
        if not -axis.size <= end < axis.size:
            raise IndexError(f"index {end} is out of bounds for {axis.name}, of size {axis.size}")
    return item % axis.size if isinstance(item, int) else item.astype(np.int64) % axis.size


def _is_outer(lists: Mapping[int, np.ndarray], rank: int) -> bool:
    """As from `np.ix_`: each list runs along an axis of its own."""
    return len(lists) == rank and all(
        item.ndim >= rank - own and item.size == item.shape[own - rank]
        for own, item in enumerate(lists.values())
    )


def _axes_of_lists(
    axes: Sequence[Axis], lists: Mapping[int, np.ndarray], shape: tuple[int, ...]
) -> list[Axis]:
    if _is_outer(lists, len(shape)):
        return [_resized(axes[at], size) for at, size in zip(lists, shape, strict=True)]
    made: list[Axis] = []
    for size in shape:
        name = _unused("points", [axis.name for axis in (*axes, *made)])
        made.append(Axis(name, size, Role.SPACE, 1))
    return made


def _with_lists(
    array: Array, lists: Mapping[int, np.ndarray], listed: Sequence[Axis], place: int
) -> Array:
    """The axes that the lists make go at `place` among the others."""
    positions = list(range(len(listed)))
    if _is_outer(lists, len(listed)):
        positions = list(lists)
        for at, item in lists.items():
            flat = item.ravel()
            if len(np.unique(flat)) == len(flat):
                array = index.take(array, at, flat)
            else:  # which only `Points` can write
                description = index.take(array, at, flat).description
                points = Points(array, {at: flat}, [description.axes[at]])
                array = index.redescribe(_moved(points, [0], at), description)
    else:
        array = _at_points(array, lists, listed)
    return _moved(array, positions, place)


def _at_points(array: Array, lists: Mapping[int, np.ndarray], listed: Sequence[Axis]) -> Array:
    """The coordinates of the axes that are indexed become companions, as in xarray."""
    old = array.description
    by_name = {old.names[at]: item for at, item in lists.items()}
    followers = dict(old.companions)
    for axis in (old.axes[at] for at in lists):
        if axis.coordinate:
            stored = axis.coordinate.array
            followers[axis.name] = index.with_names(
                stored, {stored.description.names[0]: axis.name}
            )
    for name, each in followers.items():
        names = enumerate(each.description.names)
        if own := {at: by_name[axis] for at, axis in names if axis in by_name}:
            followers[name] = _at_points(each, own, listed)
    points = Points(array, lists, listed)
    return index.redescribe(points, replace(points.description, companions=followers))


def _moved(array: Array, positions: Sequence[int], place: int) -> Array:
    others = [at for at in range(len(array.shape)) if at not in positions]
    return index.transpose(array, [*others[:place], *positions, *others[place:]])


def _resized(axis: Axis, size: int) -> Axis:
    return Axis(axis.name, size, axis.role, 1)


def _unused(stem: str, taken: Iterable[str]) -> str:
    names = set(taken)
    return next(name for n in range(len(names) + 1) if (name := f"{stem}{n or ''}") not in names)
