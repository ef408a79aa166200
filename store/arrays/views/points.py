"""Scattered elements, as several index arrays choose them. Only their own chunks are touched."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fsmount.store.arrays import Array, Axis, Cost, Patch, Selection, shape_of
from fsmount.store.arrays.array import Staging
from fsmount.store.arrays.selection import as_array, simplify
from fsmount.store.location import derive_key


@dataclass(frozen=True)
class _Group:
    """The points that lie in one chunk."""

    members: np.ndarray
    """Their numbers among the selected points, ascending."""
    below: Selection
    """Of the base: it holds them all."""
    places: tuple[np.ndarray, ...]
    """Where each lies within `below`."""


class Points(Array):
    """Its first axes are those of the index arrays. The base's other axes follow."""

    def __init__(self, base: Array, lists: Mapping[int, np.ndarray], axes: Sequence[Axis]) -> None:
        """`lists` has, for some axes of the base, positions that broadcast to the new `axes`."""
        others = [at for at in range(len(base.shape)) if at not in lists]
        kept = (base.description.axes[at] for at in others)
        description = replace(base.description, axes=(*axes, *kept))
        spelled = [
            (at, item.shape, hashlib.blake2b(item.tobytes()).digest()) for at, item in lists.items()
        ]
        key = derive_key(base.key, "points", spelled, description.shape)
        super().__init__(description, base.origin, key)
        self.base = base
        self._rank = len(axes)
        shape = self.shape[: self._rank]
        self._lists = {at: np.broadcast_to(item, shape) for at, item in lists.items()}
        self._order = [*lists, *others]

    def read(self, selection: Selection) -> np.ndarray:
        result = np.empty(shape_of(selection), self.dtype)
        flat = self._flattened(result)

        def gather(group: _Group) -> None:
            flat[group.members] = self.base.read(group.below).transpose(self._order)[group.places]

        groups, waits = self._groups(selection), self.origin.is_remote
        self.engine.workers.run_all(gather, groups, waits=waits, is_progress=not waits)
        return result

    def cost(self, selection: Selection) -> Cost:
        """As if each point had chunks of its own."""
        corner = tuple(part[:1] for part in selection[: self._rank])
        (first,) = self._groups(corner + self._rest(selection))
        one = self.base.cost(first.below)
        return replace(one, chunks=one.chunks * math.prod(shape_of(selection[: self._rank])))

    def why_read_only(self) -> str | None:
        return self.base.why_read_only()

    def write(self, transaction: Staging, selection: Selection, patch: Patch) -> None:
        """Where a point is repeated, its last value counts."""
        values = self._flattened(patch.values)
        mask = None if patch.mask is None else self._flattened(patch.mask)
        for group in self._groups(selection):
            block = np.zeros(shape_of(group.below), values.dtype)
            is_set = np.zeros(block.shape, bool)
            part = values[group.members]
            chosen = np.ones(part.shape, bool) if mask is None else mask[group.members]
            member, *rest = chosen.nonzero()
            where = (*(place[member] for place in group.places), *rest)
            block.transpose(self._order)[where] = part[chosen]
            is_set.transpose(self._order)[where] = True
            self.base.write(transaction, group.below, replace(patch, values=block, mask=is_set))

    def _rest(self, selection: Selection) -> Selection:
        return selection[self._rank :]

    def _flattened(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *values.shape[self._rank :])

    def _groups(self, selection: Selection) -> list[_Group]:
        chosen = np.ix_(*map(as_array, selection[: self._rank]))
        points = {at: item[chosen].ravel() for at, item in self._lists.items()}
        axes = self.base.description.axes
        cells = np.array([(p + axes[a].chunk_offset) // axes[a].chunk for a, p in points.items()])
        order = np.lexsort(cells[::-1])
        starts = np.flatnonzero(np.diff(cells[:, order]).any(axis=0)) + 1
        groups = []
        for members in np.split(order, starts):
            distinct = [np.unique(p[members], return_inverse=True) for p in points.values()]
            parts = [*(simplify(positions) for positions, _ in distinct), *self._rest(selection)]
            below = tuple(parts[at] for at in np.argsort(self._order))
            groups.append(_Group(members, below, tuple(places for _, places in distinct)))
        return groups
