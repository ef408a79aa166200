"""What becomes of the header of a saved NRRD, NIfTI or MRC file."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fsmount.errors import RefusedSaveError
from fsmount.formats.attributes import as_json
from fsmount.formats.hyperstack import as_hyperstack
from fsmount.formats.layout import NotOfferedError
from fsmount.formats.saved_file import SavedArray
from fsmount.formats.volumes.crossing import has_numbers_in
from fsmount.formats.volumes.placing import placed_on
from fsmount.formats.volumes.saved import SavedVolume
from fsmount.names import escape
from fsmount.saving.destinations.calibration import stage_calibration
from fsmount.store.arrays import Array, Axis, Description, Role
from fsmount.store.arrays.placement import placement_of
from fsmount.store.catalog import Catalog
from fsmount.store.conventions import orientation
from fsmount.store.conventions.stated import Measure, Stated
from fsmount.store.drivers.blueprint import image_attributes
from fsmount.store.drivers.files.volume import MOST_EXTRA_BYTES, Volume
from fsmount.store.writing.attributes import set_attributes
from fsmount.store.writing.transactions.transaction import Transaction

_NEW_NAME = "save it under a new name"
_NO_MILLIMETRES = "um", "m"
"""The other units that data.nii can have."""


def as_stated(description: Description, saved: SavedArray, own: Iterable[int]) -> Description:
    """Of a new array, whose axes are those of the file's."""
    if not isinstance(saved, SavedVolume):
        return description
    stated = saved.volume.description
    theirs = [stated.axes[at] for at in own]
    pairs = zip(description.axes, theirs, strict=True)
    axes = tuple(replace(axis, direction=other.direction) for axis, other in pairs)
    changes: Any = {"dropped": stated.dropped, "is_label": stated.is_label}
    return replace(description, axes=axes, attributes=stated.attributes, **changes)


def plain_attributes(saved: SavedArray, axes: tuple[Axis, ...] | None) -> dict[str, Any]:
    """Of a new array that is no image. Without `axes` it takes no geometry from the file."""
    if not isinstance(saved, SavedVolume):
        return {}
    if axes is None:
        return dict(saved.volume.description.attributes)
    described = as_stated(Description(axes, saved.dtype), saved, saved.upright)
    return {**described.attributes, **image_attributes(described), **orientation.marks(described)}


def stage_header(
    transaction: Transaction, catalog: Catalog, view: Array, saved: Volume, before: Volume | None
) -> None:
    """Of a file that is saved over ours. Raises `RefusedSaveError` if some would be lost."""
    _stage_geometry(transaction, catalog, view, saved, before)
    _stage_extras(transaction, catalog, view, saved, before)


def _stage_geometry(
    transaction: Transaction, catalog: Catalog, view: Array, saved: Volume, before: Volume | None
) -> None:
    axes, measures = view.description.axes, placed_on(saved, view).measures
    ours = dict(enumerate(map(Measure.of, axes)))
    resized = [at for at, measure in measures.items() if not measure.has_step_of(ours[at])]
    if not resized and all(m.origin is None or m.is_like(ours[at]) for at, m in measures.items()):
        return
    lengths = [axes[at] for at in resized if axes[at].role is Role.SPACE]
    if saved.format == "nifti" and any(has_numbers_in(saved, lengths, u) for u in _NO_MILLIMETRES):
        raise RefusedSaveError(
            "its voxel size has the view's numbers, but in millimetres, which is what ITK writes "
            f"for a file that stated no unit; state the view's unit, or {_NEW_NAME}"
        )
    has_unit = any(axis.unit for axis in saved.axes if axis.role is Role.SPACE)
    if not (before or has_unit) and any(ours[at].unit for at in resized):
        raise RefusedSaveError(
            f"its pixel size is not the view's, and it states no unit; state one, or {_NEW_NAME}"
        )
    try:
        positions = as_hyperstack(view).positions
    except NotOfferedError:
        raise RefusedSaveError(
            f"it changes the calibration of too many axes; {_NEW_NAME}"
        ) from None

    def by_role(found: Mapping[int, Measure]) -> Stated:
        return Stated({role: found[at] for role, at in positions.items() if at in found})

    read = None
    with contextlib.suppress(RefusedSaveError):  # the merge will say that it has been replaced
        read = by_role(ours | dict(placed_on(before, view).measures)) if before else None
    stage_calibration(transaction, catalog, view, by_role(measures), read)


def _stage_extras(
    transaction: Transaction, catalog: Catalog, view: Array, saved: Volume, before: Volume | None
) -> None:
    """Our own files have no place for them, so they become an attribute, as a source's do."""
    attributes, placement = view.description.attributes, placement_of(view)
    kept = stated if isinstance(stated := attributes.get(saved.extras_name), dict) else {}
    known = [kept, before.extras if before else {}]
    known.append({f"attribute.{escape(name)}": as_json(v) for name, v in attributes.items()})
    new = {
        name: value
        for name, value in saved.extras.items()
        if all(each.get(name) != value for each in known)
    }
    if saved.has_more or len(json.dumps(kept | new)) > 2 * MOST_EXTRA_BYTES:
        raise RefusedSaveError(f"its header holds more than an attribute can; {_NEW_NAME}")
    if new and placement is None:
        raise RefusedSaveError(f"the view has no place for its {', '.join(new)}; {_NEW_NAME}")
    if new and placement:
        changes: Any = {(saved.extras_name,): kept | new}
        set_attributes(transaction, catalog, placement.array_path, changes)
