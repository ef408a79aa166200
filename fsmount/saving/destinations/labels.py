"""A file saved in `labels/`: a label image of the whole image, or its labels for a part of it."""

import contextlib
from typing import NamedTuple

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.hyperstack import as_hyperstack
from fsmount.formats.layout import NotOfferedError
from fsmount.formats.saved_file import UNNAMED, Matching, SavedArray, SavedFile
from fsmount.formats.spool import IncompleteError
from fsmount.paths.base import Source
from fsmount.saving.destinations import maps
from fsmount.saving.destinations.base import NotAnArrayError, Staged
from fsmount.saving.destinations.named import NamedOutput, Plan
from fsmount.saving.destinations.overlays import stage_first_overlay, stage_overlay
from fsmount.store.arrays import Array, Axis, Role
from fsmount.store.arrays.casts import exact_cast
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.placement import Placement, lies_over, placement_of
from fsmount.store.arrays.views import index
from fsmount.store.conventions.stated import Measure, Stated
from fsmount.store.errors import InexactValueError
from fsmount.store.runtime.jobs import current_job
from fsmount.store.writing import designs, new_labels, new_outputs
from fsmount.store.writing.designs import Site
from fsmount.store.writing.transactions.transaction import Transaction

_PIECE_ELEMENTS = 1 << 20


class _Fit(NamedTuple):
    flat: set[int]
    """The axes along which the labels do not vary."""
    matching: Matching


class LabelOutput(NamedOutput):
    def __init__(
        self, source: Source, key: str, name: str, suffix: str, view: Array | None = None
    ) -> None:
        """`view` is the part of the image that the labels are for, if the folder says so."""
        super().__init__(source, key, name, suffix)
        self._view = view

    def _stage(
        self, file: SavedFile, transaction: Transaction, as_read: Stated | None, exists: bool
    ) -> Staged:
        image = new_labels.image_labelled_by(self._catalog, self.key.rpartition("/")[0])
        if image is None:
            raise RefusedSaveError("its image is no longer there")
        site = self._site(int(image.group.format[-1]), exists)
        # Labels that may have been put together from many parts do not give way to a misfit.
        misfit = RefusedSaveError if exists else NotAnArrayError
        try:
            file = file.as_labels()
            (saved := file.as_one()).values()
        except IncompleteError:
            raise
        except RefusedSaveError as error:
            raise misfit(str(error)) from None
        if reason := _why_no_labels(saved):
            raise misfit(reason)
        view = self._view or (None if _fit(saved, image) else _crop_at_origin(saved, image))
        if view:
            staged = self._stage_part(transaction, site, file, view, as_read)
        else:
            staged = self._stage_all(transaction, site, file, image, as_read)
        if staged is None:
            raise misfit(str(saved.wrong_shape(view or image)))
        new_labels.register(transaction, self._catalog, site.version, self.key)
        return staged

    def _stage_all(
        self,
        transaction: Transaction,
        site: Site,
        file: SavedFile,
        image: MultiscaleImage,
        as_read: Stated | None,
    ) -> Staged | None:
        saved = file.as_one()
        for number, level in enumerate((image, *image.coarser_levels())):
            if (fit := _fit(saved, level)) and not (number and _has_pixels_of(saved, image)):
                design = designs.label_image(site, image, number, fit.flat, _label_type(saved))
                form = maps.form_over(level, saved, design.array, fit.matching)
                plan = Plan(saved, design, fit.matching, form)
                return self._stage_whole(transaction, site, file, [plan], as_read)
        return None

    def _stage_part(
        self,
        transaction: Transaction,
        site: Site,
        file: SavedFile,
        view: Array,
        as_read: Stated | None,
    ) -> Staged | None:
        catalog, saved, placement = self._catalog, file.as_one(), placement_of(view)
        assert placement
        if site.is_taken:
            labels = catalog.open(self.key)
            if not isinstance(labels, Array) or not lies_over(labels, placement.base):
                raise RefusedSaveError("the labels of that name do not cover the finest level")
            if any(_cuts_time(placement, at) for at, size in enumerate(labels.shape) if size == 1):
                raise RefusedSaveError("the labels of that name are the same at every time point")
        else:
            if (fit := _fit(saved, view)) is None:
                return None
            flat = {placement.order[at] for at in fit.flat}
            if any(_cuts_time(placement, at) for at in flat):
                return None
            axes = placement.base.description.axes
            flat |= {at for at in _along(axes, Role.CHANNEL) if at not in placement.order}
            # The next part may have more objects than this one.
            dtype = np.promote_types(own := _label_type(saved), f"{own.kind}2")
            design = designs.label_image(site, placement.base, 0, flat, dtype)
            labels = design.array
        part = placement.applied_to(labels, view)
        if (matching := _matching(saved, part)) is None:
            return None
        form = maps.form_over(view, saved, part, matching)
        if site.is_taken:
            stage_overlay(transaction, catalog, part, saved.stated.annotations, as_read)
        else:
            new_outputs.stage_nodes(transaction, site, [design])
            stage_first_overlay(transaction, catalog, part, saved.stated.annotations, site.version)
        saved.stage(part, form, transaction)
        return Staged(part, file.shown_from(saved, part, form))


def _label_type(saved: SavedArray) -> np.dtype:
    """Labels are integers, but beyond 65,535 ImageJ can only save them as floats."""
    return np.dtype({"b": "uint8", "f": "uint32"}.get(saved.dtype.kind, saved.dtype.name))


def _why_no_labels(saved: SavedArray) -> str | None:
    if saved.dtype.kind not in "biuf":
        return f"labels are whole numbers, not {saved.dtype}"
    values = saved.values() if saved.dtype.kind == "f" else np.empty(0)
    try:
        for start in range(0, len(values), _PIECE_ELEMENTS):
            exact_cast(
                values[start : start + _PIECE_ELEMENTS].astype(saved.dtype), _label_type(saved)
            )
            current_job().note_progress()
    except InexactValueError as error:
        return f"labels are whole numbers: {error}"
    return None


def _along(axes: tuple[Axis, ...], role: Role) -> set[int]:
    return {at for at, axis in enumerate(axes) if axis.role is role}


def _cuts_time(placement: Placement, axis: int) -> bool:
    is_time = placement.base.description.axes[axis].role is Role.TIME
    return is_time and len(placement.indices[axis]) < placement.base.shape[axis]


def _fit(saved: SavedArray, image: Array) -> _Fit | None:
    """Labels cover all of the space, though perhaps not each channel or time point."""
    channels, times = (_along(image.description.axes, role) for role in (Role.CHANNEL, Role.TIME))
    for flat in (channels, set(), channels | times):
        flattened = image
        for axis in flat:
            flattened = index.take(flattened, axis, range(1))
        if (matching := _matching(saved, flattened)) is not None:
            return _Fit(flat, matching)
    return None


def _matching(saved: SavedArray, array: Array) -> Matching | None:
    """Axes of one position do not count."""
    with contextlib.suppress(RefusedSaveError):
        return saved.matching(array)
    own, its = ([at for at, size in enumerate(each.shape) if size > 1] for each in (saved, array))
    is_alike = [saved.shape[at] for at in own] == [array.shape[at] for at in its]
    return dict(zip(own, its, strict=True)) if is_alike and {*saved.letters} <= {UNNAMED} else None


def _has_pixels_of(saved: SavedArray, image: Array) -> bool:
    """Then it is a crop, though it may have the shape of a coarser level."""
    stated, axis = saved.stated.calibration.get("X"), as_hyperstack(image).axis("X")
    return bool(stated and axis and stated.has_step_of(Measure.of(axis)))


def _crop_at_origin(saved: SavedArray, image: Array) -> Array | None:
    """The part of the image that the file says it is of. No header has a position in time."""
    try:
        stack = as_hyperstack(image)
    except NotOfferedError:
        return None
    letters = (
        saved.letters.replace(UNNAMED, "Z") if saved.letters.count(UNNAMED) == 1 else saved.letters
    )
    sizes, stated = dict(zip(letters, saved.shape, strict=True)), saved.stated.calibration
    has_origin = any(stated[role].origin is not None for role in "YX" if role in stated)
    if sizes.get("T", 1) != stack.size("T") or not {*"YX"} <= sizes.keys():
        return None
    crop = image
    for role in "ZYX":
        axis, size, measure = stack.axis(role), sizes.get(role, 1), stated.get(role, Measure())
        if axis is None or size == axis.size:
            continue
        # ImageJ leaves out an origin of 0, but only for y and x does it keep one up to date.
        is_placed = measure.origin is not None or (role != "Z" and has_origin)
        if not is_placed or not measure.has_step_of(Measure.of(axis)) or not axis.scale:
            return None
        start = ((measure.converted(axis.unit).origin or 0) - (axis.origin or 0)) / axis.scale
        start -= (size - 1) * (axis.scale < 0)  # a file's origin is its lowest position
        if abs(start - round(start)) > 0.05 or not 0 <= round(start) <= axis.size - size:
            return None
        crop = index.take(crop, stack.positions[role], range(round(start), round(start) + size))
    return None if crop is image else crop
