"""Carrying a pixel size or origin that a file's writer changed back through its view."""

from dataclasses import replace

from fsmount.errors import RefusedSaveError
from fsmount.formats.hyperstack import as_hyperstack
from fsmount.store.arrays import Array, Axis, Indices, picture
from fsmount.store.arrays.placement import Placement, placement_of
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.stated import Measure, Stated
from fsmount.store.errors import NotWritableError
from fsmount.store.writing.recalibration import recalibrate
from fsmount.store.writing.transactions.transaction import Transaction


def stage_calibration(
    transaction: Transaction, catalog: Catalog, view: Array, saved: Stated, as_read: Stated | None
) -> None:
    """Raises `RefusedSaveError` if there is a change that the store has no place for."""
    placement, changes = placement_of(view), {}
    for role, at in as_hyperstack(view).positions.items():
        if (stated := saved.calibration.get(role)) is not None:
            axis = view.description.axes[at]
            before = Measure.of(axis)
            if as_read:
                before = _as_shown(as_read.calibration.get(role, Measure()), before)
            change = _changed(stated, before)
            if axis.origin is None or not _means_origin(
                catalog, change, placement, view, at, as_read
            ):
                change = replace(change, origin=None)
            if change.step or change.origin is not None:
                changes[at] = change
    try:
        if changes and placement is None:
            raise NotWritableError("the view is no part of one stored array")
        if changes and placement:
            _stage(transaction, catalog, view, placement, changes)
    except NotWritableError as error:
        names = ", ".join(view.description.names[at] for at in sorted(changes))
        raise RefusedSaveError(
            f"it changes the calibration of {names}, which cannot be stored: {error}"
        ) from None


def _as_shown(read: Measure, view: Measure) -> Measure:
    """Our headers leave out a step with no unit, and an origin of 0."""
    if read == Measure() and not view.unit:
        return view
    return replace(read, origin=view.converted(read.unit).origin) if read.origin is None else read


def _changed(stated: Measure, before: Measure) -> Measure:
    """Only the figures that differ. An origin in pixels says nothing of a calibrated axis."""
    is_resized = stated.step is not None and not stated.has_step_of(before)
    is_moved = bool(stated.unit or not before.unit) and not stated.has_origin_of(before)
    return Measure(
        stated.step if is_resized else None, stated.unit, stated.origin if is_moved else None
    )


def _means_origin(
    catalog: Catalog,
    change: Measure,
    placement: Placement | None,
    view: Array,
    at: int,
    as_read: Stated | None,
) -> bool:
    """A file from elsewhere, put over part of an image, states where it used to lie."""
    if change.origin is None or placement is None:
        return True
    if as_read is None:
        return placement.is_whole and [*placement.order] == sorted(placement.order)
    base = catalog.open(placement.base.path)  # with the calibration that its neighbours give it
    under = (base if isinstance(base, Array) else placement.base).description.axes[
        placement.order[at]
    ]
    stated = change.converted(under.unit)
    if placement.is_whole_along(placement.order[at]) or stated.unit != under.unit:
        return True
    # Its writer may have had both open: another crop starts on one of the image's own pixels.
    index = ((stated.origin or 0) - (picture.lowest_position(under) or 0)) / abs(under.scale or 1)
    return abs(index - round(index)) > 1e-3 or not 0 <= round(index) <= under.size - view.shape[at]


def _stage(
    transaction: Transaction,
    catalog: Catalog,
    view: Array,
    placement: Placement,
    changes: dict[int, Measure],
) -> None:
    catalog.refresh()
    base = catalog.open(placement.base.path)
    if not isinstance(base, Array) or len(base.shape) != len(placement.indices):
        raise NotWritableError("the array has been replaced")
    axes = list(base.description.axes)
    for at, change in changes.items():
        under = placement.order[at]
        if view.description.axes[at].role is not axes[under].role:
            raise NotWritableError(f"the view gives {axes[under].name} another role")
        for other in base.description.axes:  # some formats have one unit for all lengths
            change = change.converted(other.unit) if change.unit else change
        axes[under] = _carried_back(axes[under], placement.indices[under], change)
    recalibrate(transaction, catalog, placement.base.path, axes)


def _carried_back(axis: Axis, indices: Indices, change: Measure) -> Axis:
    """A new pixel size leaves the array's first pixel where it is."""
    if not isinstance(indices, range) or not axis.scale:
        raise NotWritableError(f"the view's positions along {axis.name} are not evenly spaced")
    change = change.converted(axis.unit)
    scale, origin, unit = axis.scale, axis.origin or 0.0, axis.unit
    if change.step:
        scale = float(f"{change.step / abs(indices.step):.15g}") * (1 if scale > 0 else -1)
        if change.unit != unit:  # the old origin has no meaning but in pixels
            origin, unit = origin * scale / axis.scale, change.unit
    if change.origin is not None:
        lowest = min(indices[0] * scale, indices[-1] * scale)
        origin = float(f"{change.origin - lowest:.12g}")
    return replace(axis, scale=scale, origin=origin, unit=unit)
