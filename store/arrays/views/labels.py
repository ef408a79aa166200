"""The labels that lie under a view of an image."""

from dataclasses import replace

import numpy as np

from fsmount.store.arrays import Array, Axis, Indices, Role
from fsmount.store.arrays.units import microns_per
from fsmount.store.arrays.views import index, numpy_index, reduce
from fsmount.store.arrays.views.index import IndexView
from fsmount.store.arrays.views.reduced import Memoized, ReducedView
from fsmount.store.arrays.views.values import ValueView
from fsmount.store.errors import ViewError

_Followed = IndexView | ValueView | ReducedView | Memoized


def root_of(view: Array) -> Array:
    """What lies beneath all the views that labels can follow."""
    while isinstance(view, _Followed):
        view = view.base
    return view


def under(view: Array, level: Array, labels: Array) -> Array:
    """`level` is the view's root as its image describes it. Raises `ViewError` with a reason."""
    followed, is_own = _follow(view, level, labels)
    pairs = zip(view.description.axes, followed.description.axes, strict=True)
    axes = tuple(
        replace(axis, size=own.size, chunk=own.chunk, chunk_offset=own.chunk_offset, channels=None)
        for axis, own in pairs
    )
    followed = index.redescribe(followed, replace(followed.description, axes=axes))
    for at in reversed(range(len(axes))):
        followed = followed if is_own[at] else index.take(followed, at, 0)
    return followed


def _follow(view: Array, level: Array, labels: Array) -> tuple[Array, list[bool]]:
    """Labels with each of the view's axes, and whether they had it or it was added at size 1."""
    if not isinstance(view, _Followed):
        return _on_grid_of(level, labels)
    followed, is_own = _follow(view.base, level, labels)
    varies = [own == size for own, size in zip(followed.shape, view.base.shape, strict=True)]
    if isinstance(view, IndexView):
        for at, part in enumerate(view.indices):
            followed = index.take(followed, at, part) if varies[at] and is_own[at] else followed
        dropped = [at for at in range(len(varies)) if at not in view.order]
        followed = index.transpose(followed, [*dropped, *view.order])
        for _ in dropped:
            followed = index.take(followed, 0, 0)
        return followed, [is_own[at] for at in view.order]
    if isinstance(view, ReducedView):
        factors = [n if it_does else 1 for n, it_does in zip(view.factors, varies, strict=True)]
        for n, old, new in zip(
            factors, view.base.description.axes, view.description.axes, strict=True
        ):
            if n > 1 and new.size == 1 and new.origin is None:  # a bin would have a position
                raise ViewError(f"the view projects along {old.name}")
        followed = reduce.downsample(followed, factors, "mode")
    return followed, is_own


def _on_grid_of(level: Array, labels: Array) -> tuple[Array, list[bool]]:
    axes, names = level.description.axes, labels.description.names
    if unknown := set(names) - set(level.description.names):
        raise ViewError(f"the image has no axis {min(unknown)}")
    sizes = {axis.name: axis.size for axis in axes}
    alike = (
        each
        for each in (labels, *labels.coarser_levels())
        if all(a.size == sizes[a.name] for a in each.description.axes if a.role is Role.SPACE)
    )
    labels = next(alike, labels)
    labels = index.transpose(labels, [names.index(a.name) for a in axes if a.name in names])
    for at, axis in enumerate(axes):
        if axis.name not in names:
            labels = numpy_index.new_axis(labels, at, axis.name)
        elif (size := labels.shape[at]) != axis.size and (size > 1 or axis.role is Role.SPACE):
            labels = index.take(labels, at, _nearest(axis, labels.description.axes[at]))
    return labels, [axis.name in names for axis in axes]


def _nearest(axis: Axis, own: Axis) -> Indices:
    """The position along `own` that covers each along `axis`."""
    ours, theirs = microns_per(own.unit), microns_per(axis.unit)
    ratio = theirs / ours if ours and theirs else 1.0
    step, first = (axis.scale or 1) * ratio, (axis.origin or 0) * ratio
    # Many writers give every level an origin of 0, and mean the same corner.
    start = (first - (own.origin or 0)) if first or own.origin else (step - (own.scale or 1)) / 2
    found = np.floor((start + step * np.arange(axis.size)) / (own.scale or 1) + 0.5)
    if found.min() < -1 or found.max() > own.size:
        raise ViewError(f"along {axis.name} they cover only part of the image")
    return found.clip(0, own.size - 1).astype(np.int64)
