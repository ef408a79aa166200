"""Where a view's elements lie in the stored array or image beneath it."""

from dataclasses import dataclass, replace

import numpy as np

from fsmount.store.arrays.array import Array
from fsmount.store.arrays.description import Role
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.selection import Indices, compose
from fsmount.store.arrays.stored import StoredArray
from fsmount.store.arrays.views import index
from fsmount.store.arrays.views.index import IndexView
from fsmount.store.arrays.views.values import ValueView
from fsmount.store.location import derive_key, join


@dataclass(frozen=True, eq=False)
class Placement:
    base: MultiscaleImage | StoredArray
    indices: tuple[Indices, ...]
    """For each axis of the base."""
    order: tuple[int, ...]
    """The base's axis under each of the view's."""

    @property
    def array_path(self) -> str:
        """Of the stored array: an image's finest level."""
        base = self.base
        return join(base.path, base.level_paths[0] if isinstance(base, MultiscaleImage) else "")

    @property
    def key(self) -> str:
        """Equal for views of the same elements in the same order, also once the base has grown."""
        spelled = [
            None if self.is_whole_along(axis) else _spelled(part)
            for axis, part in enumerate(self.indices)
        ]
        return derive_key(spelled, self.order)

    @property
    def is_whole(self) -> bool:
        return all(map(self.is_whole_along, range(len(self.indices))))

    def is_whole_along(self, axis: int) -> bool:
        part = self.indices[axis]
        return isinstance(part, range) and part == range(self.base.shape[axis])

    @property
    def repeats(self) -> bool:
        lists = (part for part in self.indices if not isinstance(part, range))
        return any(len(np.unique(part)) < len(part) for part in lists)

    def applied_to(self, labels: Array, view: Array) -> Array:
        """The labels under `view`, whose placement this is, with its names for the axes.

        They have the base's shape, but for axes along which they do not vary. Those are dropped.
        """
        for axis, part in enumerate(self.indices):
            if labels.shape[axis] == self.base.shape[axis]:
                labels = index.take(labels, axis, part)
        named = dict(zip(self.order, view.description.axes, strict=True))
        kept = [
            axis
            for axis, own in named.items()
            if labels.shape[axis] == own.size and (own.size > 1 or own.role is not Role.CHANNEL)
        ]
        dropped = [axis for axis in range(len(self.indices)) if axis not in kept]
        labels = index.transpose(labels, dropped + kept)
        for _ in dropped:
            labels = index.take(labels, 0, 0)
        labels = index.rename(labels, [named[axis].name for axis in kept])
        is_resliced = view.description.is_resliced
        return index.redescribe(labels, replace(labels.description, is_resliced=is_resliced))


def lies_over(labels: Array, level: Array) -> bool:
    """Labels need not vary with the channel or with time."""
    ours, theirs = labels.description, level.description
    return ours.names == theirs.names and all(
        own.size == other.size or (own.size == 1 and other.role is not Role.SPACE)
        for own, other in zip(ours.axes, theirs.axes, strict=True)
    )


def placement_of(array: Array) -> Placement | None:
    """None if an element of the view is made of several stored ones, or of none."""
    if isinstance(array, MultiscaleImage | StoredArray):
        return Placement(array, tuple(map(range, array.shape)), tuple(range(len(array.shape))))
    if isinstance(array, ValueView):
        return placement_of(array.base)
    if not isinstance(array, IndexView) or (below := placement_of(array.base)) is None:
        return None
    indices = list(below.indices)
    for axis, part in zip(below.order, array.indices, strict=True):
        indices[axis] = compose(indices[axis], part)
    return Placement(below.base, tuple(indices), tuple(below.order[axis] for axis in array.order))


def _spelled(part: Indices) -> list[int] | tuple[int, int, int]:
    if not isinstance(part, range):
        return part.tolist()
    return part[0], len(part), part.step if len(part) > 1 else 1
