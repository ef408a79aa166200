"""Ranges, lists, flips, transposes and renames. Any chain of them folds into one view."""

import itertools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import bands, cf
from fsmount.store.arrays.array import Array, Cost, Patch, Staging
from fsmount.store.arrays.description import Axis, Description, role_of
from fsmount.store.arrays.selection import Indices, Selection, as_index, compose, shape_of, simplify
from fsmount.store.errors import ViewError
from fsmount.store.location import derive_key


class IndexView(Array):
    def __init__(
        self,
        base: Array,
        indices: Sequence[Indices],
        order: Sequence[int],
        description: Description,
    ) -> None:
        """`indices` has an entry per base axis; `order` lists the base axes that remain."""
        self.base = base
        self.indices = tuple(indices)
        self.order = tuple(order)
        spelled = [part if isinstance(part, range) else part.tolist() for part in indices]
        unchanged = spelled == [*map(range, base.shape)] and [*order] == [*range(len(indices))]
        key = base.key if unchanged else derive_key(base.key, spelled, self.order)
        super().__init__(description, base.origin, key)
        dropped = [axis for axis in range(len(indices)) if axis not in self.order]
        self._base_order = (*self.order, *dropped)

    def read(self, selection: Selection) -> np.ndarray:
        below, reorder = self._translate(selection)
        values = self.base.read(below)
        values = values[as_index(reorder, values.shape)]
        return values.transpose(self._base_order).reshape(shape_of(selection))

    def cost(self, selection: Selection) -> Cost:
        return self.base.cost(self._translate(selection)[0])

    def fetch_around(self, selection: Selection, within: Selection) -> None:
        self.base.fetch_around(self._translate(selection)[0], self._translate(within)[0])

    def coarser_levels(self) -> tuple[Array, ...]:
        """Those in which every axis that we cut or reverse is at full size."""
        views = map(self._applied_to, self.base.coarser_levels())
        return tuple(view for view in views if view and view.shape != self.shape)

    def _applied_to(self, level: Array) -> Array | None:
        parts = list(self.indices)
        for axis, (full, size) in enumerate(zip(self.base.shape, level.shape, strict=True)):
            if size != full:
                if not isinstance(parts[axis], range) or parts[axis] != range(full):
                    return None
                parts[axis] = range(size)
        axes = tuple(
            own
            if level.shape[axis] == self.base.shape[axis]
            else replace(level.description.axes[axis], name=own.name, role=own.role)
            for own, axis in zip(self.description.axes, self.order, strict=True)
        )
        return IndexView(level, parts, self.order, replace(level.description, axes=axes))

    def why_read_only(self) -> str | None:
        for part in self.indices:
            if not isinstance(part, range) and len(np.unique(part)) < len(part):
                return "it repeats an index"
        return self.base.why_read_only()

    def write(self, transaction: Staging, selection: Selection, patch: Patch) -> None:
        self.require_writable()
        below, reorder = self._translate(selection)
        padded = shape_of(selection) + (1,) * (len(self.indices) - len(self.order))
        to_base = np.argsort(self._base_order)
        patch = patch.rearranged(lambda values: values.reshape(padded).transpose(to_base))
        for stretches in itertools.product(*map(_stretches, below, reorder)):
            places = tuple(place for _, place in stretches)
            part = patch.rearranged(operator.itemgetter((*places, ...)))
            self.base.write(transaction, tuple(indices for indices, _ in stretches), part)

    def _translate(self, selection: Selection) -> tuple[Selection, list[Any]]:
        """The ascending selection of the base, and how to bring its values into our order."""
        wanted = list(self.indices)
        for axis, part in zip(self.order, selection, strict=True):
            wanted[axis] = compose(wanted[axis], part)
        reorder: list[Any] = [slice(None)] * len(wanted)
        for axis, part in enumerate(wanted):
            if not isinstance(part, range):
                distinct, reorder[axis] = np.unique(part, return_inverse=True)
                wanted[axis] = simplify(distinct)
            elif part.step < 0:
                wanted[axis], reorder[axis] = part[::-1], slice(None, None, -1)
        return tuple(wanted), reorder


def take(array: Array, axis: int, indices: Indices | int) -> Array:
    """Keep `indices` of an axis, in their order. A single int drops the axis."""
    base, parts, order = _unfold(array)
    axes = list(array.description.axes)
    chosen = range(indices, indices + 1) if isinstance(indices, int) else indices
    _check_bounds(axes[axis], chosen)
    parts[order[axis]] = compose(parts[order[axis]], chosen)
    axes[axis] = axes[axis].select(compose(range(axes[axis].size), chosen))
    companions = along(array.description.companions, axes[axis].name, _taking(indices))
    attributes, dropped = array.description.attributes, array.description.dropped
    if axes[axis].name == bands.AXIS:
        attributes = bands.attributes_of(array.description, [*map(int, chosen)])
    if isinstance(indices, int):
        del order[axis]
        dropped += (gone := axes.pop(axis),)
        if gone.coordinate:
            scalar = gone.coordinate.array
            companions[gone.name] = take(_named(scalar, gone.name), 0, 0)
    changes: Any = {"axes": tuple(axes), "companions": companions, "dropped": dropped}
    return IndexView(
        base, parts, order, replace(array.description, attributes=attributes, **changes)
    )


def _taking(indices: Indices | int) -> Callable[[Array, int], Array]:
    return lambda array, axis: take(array, axis, indices)


def along(
    arrays: Mapping[str, Array], name: str, view: Callable[[Array, int], Array]
) -> dict[str, Array]:
    """With `view`, given the axis's position, applied to each array that has the axis `name`."""
    return {
        key: view(array, names.index(name)) if name in (names := array.description.names) else array
        for key, array in arrays.items()
    }


def flip(array: Array, axis: int) -> Array:
    return take(array, axis, range(array.shape[axis])[::-1])


def transpose(array: Array, new_order: Sequence[int]) -> Array:
    base, parts, order = _unfold(array)
    if sorted(new_order) != list(range(len(order))):
        raise ViewError(f"name each of the axes once: {', '.join(array.description.names)}")
    axes = tuple(array.description.axes[axis] for axis in new_order)
    description = replace(array.description, axes=axes)
    return IndexView(base, parts, [order[axis] for axis in new_order], description)


def rename(array: Array, names: Sequence[str]) -> Array:
    """A new name brings its own role, and calibration does not survive a change of role."""
    old_axes = array.description.axes
    if len(set(names)) != len(old_axes) or len(names) != len(old_axes) or not all(names):
        raise ViewError(f"give {len(old_axes)} different names")

    def renamed(old: Axis, name: str) -> Axis:
        if name != old.name and role_of(name) is not old.role:
            old = replace(old, role=role_of(name), unit=None, scale=1.0, origin=0.0)
            old = replace(old, channels=None, compass=None)
        return replace(old, name=name)

    description = replace(array.description, axes=tuple(map(renamed, old_axes, names)))
    new_names = dict(zip(array.description.names, names, strict=True))
    if new_names.get(bands.AXIS, bands.AXIS) != bands.AXIS:
        if bands.are_packed_apart(array.description):
            raise ViewError("its bands are packed differently, so put unpack first")
        description = cf.without(description, bands.listed(array.description))
    return redescribe(array, _following_names(description, new_names))


def with_names(array: Array, new_names: Mapping[str, str]) -> Array:
    """Only the names of those axes change. For a coordinate, which goes by its axis's name."""
    old = array.description
    if all(new_names.get(name, name) == name for name in old.names):
        return array
    axes = tuple(replace(axis, name=new_names.get(axis.name, axis.name)) for axis in old.axes)
    return redescribe(array, _following_names(replace(old, axes=axes), new_names))


def _named(coordinate: Array, name: str) -> Array:
    return with_names(coordinate, {coordinate.description.names[0]: name})


def _following_names(description: Description, new_names: Mapping[str, str]) -> Description:
    """What refers to axes by name, once they have `new_names`."""
    companions = {key: with_names(each, new_names) for key, each in description.companions.items()}
    attributes = dict(description.attributes)
    if isinstance(methods := attributes.get("cell_methods"), str):
        attributes["cell_methods"] = re.sub(
            r"[^\s:]+(?=:)", lambda word: new_names.get(word[0], word[0]), methods
        )
    return replace(description, companions=companions, attributes=attributes)


def redescribe(array: Array, description: Description) -> Array:
    """The same values, shape and dtype under another description."""
    return IndexView(*_unfold(array), description)


def _unfold(array: Array) -> tuple[Array, list[Indices], list[int]]:
    if isinstance(array, IndexView):
        return array.base, list(array.indices), list(array.order)
    return array, [range(size) for size in array.shape], list(range(len(array.shape)))


def _check_bounds(axis: Axis, indices: Indices) -> None:
    if not (bool(indices) if isinstance(indices, range) else len(indices)):
        raise ViewError(f"it selects nothing of {axis.name}")
    ends = (indices[0], indices[-1]) if isinstance(indices, range) else indices
    if min(ends) < 0 or max(ends) >= axis.size:
        raise ViewError(f"{axis.name} has {axis.size} positions, so {max(ends)} is out of range")


def _stretches(below: Indices, reorder: slice | np.ndarray) -> list[tuple[Indices, slice]]:
    """Base positions and the slice of our values for them. Slices, so that nothing is copied."""
    if isinstance(reorder, slice):
        return [(below, reorder)]
    cuts = [0, *np.flatnonzero(np.diff(reorder) < 0) + 1, len(reorder)]
    return [(compose(below, reorder[a:b]), slice(a, b)) for a, b in itertools.pairwise(cuts)]
