"""Keeping what ImageJ has drawn on a view, beside what others have drawn since it was read."""

from collections import Counter

from fsmount.errors import RefusedSaveError
from fsmount.store.arrays import Array
from fsmount.store.arrays.placement import Placement, placement_of
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.stated import Annotations, Stated
from fsmount.store.writing.attributes import set_attributes, set_mark
from fsmount.store.writing.kept import most_kept_bytes, stage_kept
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.arrays.overlays import MARK, Overlay, kept_name, stored_overlay

_OVERLAY = "over"
_MARKED = "kept"


def stage_overlay(
    transaction: Transaction,
    catalog: Catalog,
    view: Array,
    saved: Annotations | None,
    as_read: Stated | None,
) -> None:
    before = (as_read.annotations or {}) if as_read else None
    if saved is None or saved == before:
        return
    if (placement := placement_of(view)) is None:
        if saved:
            raise RefusedSaveError("its overlay has no place: the view is no part of one array")
        return
    catalog.refresh(placement.base.path)
    stored = stored_overlay(catalog, placement)
    merged = saved if before is None else _merged(before, saved, stored.annotations)
    if merged != stored.annotations:
        # Emptied and not deleted, so that one who has drawn meanwhile is met as a conflict.
        _stage(transaction, catalog, placement, Overlay(merged, stored.version))
    if merged:
        set_attributes(transaction, catalog, placement.array_path, {(MARK,): _MARKED})


def stage_first_overlay(
    transaction: Transaction, catalog: Catalog, view: Array, saved: Annotations | None, version: int
) -> None:
    """For a view of an array that this transaction makes."""
    if saved and (placement := placement_of(view)):
        _stage(transaction, catalog, placement, Overlay(saved))
        set_mark(transaction, catalog, placement.array_path, version, MARK, _MARKED)


def _stage(
    transaction: Transaction, catalog: Catalog, placement: Placement, overlay: Overlay
) -> None:
    if len(data := overlay.encode()) > most_kept_bytes(catalog):
        raise RefusedSaveError("its overlay is too large for this store")
    path, name = placement.array_path, kept_name(placement)
    stage_kept(transaction, catalog, path, name, data, replaces=overlay.version)


def _merged(before: Annotations, saved: Annotations, stored: Annotations) -> Annotations:
    """An overlay is merged ROI by ROI. Of anything else that the writer changed, its own wins."""
    merged = {}
    for kind in sorted({*before, *saved, *stored}):
        old, ours, theirs = (each.get(kind, ()) for each in (before, saved, stored))
        blocks = theirs if ours == old else ours
        if kind == _OVERLAY and old not in (ours, theirs):
            deleted, added = set(old) - set(theirs), Counter(theirs) - Counter(old) - Counter(ours)
            blocks = (*(block for block in ours if block not in deleted), *added.elements())
        if blocks:
            merged[kind] = blocks
    return merged
