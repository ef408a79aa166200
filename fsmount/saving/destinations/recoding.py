"""Saving a GeoTIFF over a map whose packing, missing values or order of bands is another."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.saved_file import SavedArray
from fsmount.formats.skeleton import Form
from fsmount.formats.spool import PIECE_BYTES
from fsmount.formats.tiff.geo_bands import Bands
from fsmount.formats.tiff.geotiff import nodata_of
from fsmount.store.arrays import Array, Patch, cf, everything
from fsmount.store.arrays.array import Staging
from fsmount.store.arrays.blocks import as_slices
from fsmount.store.arrays.casts import exact_cast
from fsmount.store.arrays.selection import boxes_of_run
from fsmount.store.arrays.views import index
from fsmount.store.arrays.views.values import is_invalid, with_one_missing_value
from fsmount.store.conventions.stated import USUAL_SLACK
from fsmount.store.errors import InexactValueError
from fsmount.store.runtime.jobs import current_job

_Packing = tuple[float, float]
_UNPACKED = 1.0, 0.0


def in_order_of(saved: SavedArray, array: Array) -> Array:
    """The view that has its bands in the order of the file's descriptions."""
    bands, theirs = Bands(array.description), list(saved.stated.descriptions)
    if not array.description.georeference or len(theirs) != bands.count or bands.count == 1:
        return array
    ours = bands.descriptions()
    places = {name: at for at, name in enumerate(ours) if name}
    moved = [name for name, own in zip(theirs, ours, strict=True) if name != own and name in places]
    if not moved:
        return array
    along = [axis for axis in bands.axes if axis.size > 1]
    if len(along) > 1 or sorted(theirs) != sorted(places):
        raise RefusedSaveError(
            f"{moved[0]!r} is its band {theirs.index(moved[0]) + 1}, but the view's band "
            f"{places[moved[0]] + 1}; save it over a view that has its bands, or under a new name"
        )
    order = np.array([places[name] for name in theirs])
    return index.take(array, array.description.names.index(along[0].name), order)


@dataclass(frozen=True)
class Recoding:
    saved: SavedArray
    array: Array
    nodata: Any
    """The file's."""
    packings: tuple[_Packing, _Packing] | None
    """The file's and the array's, if they differ."""

    @classmethod
    def of(cls, saved: SavedArray, array: Array) -> "Recoding | None":
        """None if the file holds the array's own numbers."""
        if not (saved.stated.georeference and array.description.georeference):
            return None
        theirs, ours = cf.missing_value(saved.stated.nodata, saved.dtype), nodata_of(array)
        packings = _packings(saved, array)
        has_several = with_one_missing_value(array) is not array
        is_other = theirs is not None and ours is not None
        is_other = is_other and (has_several or not _equal(theirs, ours))
        return cls(saved, array, theirs, packings) if packings or is_other else None

    def stage(self, form: Form, transaction: Staging) -> None:
        form, shown = (
            replace(form, dtype=None, is_shifted=False),
            with_one_missing_value(self.array),
        )
        target = form.of(self.array)
        values = self.saved.values().reshape(target.shape)
        mask = None if shown is self.array else self._unless_missing_in_both(values, form.of(shown))
        target.write(transaction, everything(target.shape), Patch(values, mask, (self._stored,)))

    def _is_missing(self, values: np.ndarray) -> np.ndarray:
        found = cf.is_missing(values, self.nodata)
        return np.zeros(values.shape, bool) if found is None else found

    def _stored(self, values: np.ndarray) -> np.ndarray:
        is_missing, result = self._is_missing(values), np.empty(values.shape, self.array.dtype)
        known = values[~is_missing]
        result[~is_missing] = (
            self._repacked(known) if self.packings else exact_cast(known, result.dtype)
        )
        if is_missing.any():
            if (ours := nodata_of(self.array)) is None:
                raise InexactValueError("it has nodata, and the array has no _FillValue")
            result[is_missing] = ours
        return result

    def _repacked(self, numbers: np.ndarray) -> np.ndarray:
        assert self.packings
        (theirs, ours), described = self.packings, self.array.description
        meant = numbers.astype(float) * theirs[0] + theirs[1]
        stored = (meant - ours[1]) / ours[0]
        if described.dtype.kind == "f":
            return stored.astype(described.dtype)
        whole, limits = np.rint(stored), np.iinfo(described.dtype)
        is_unfit = (whole < limits.min) | (whole > limits.max)
        is_unfit |= is_invalid(whole, cf.missing_values(described), described.valid_range)
        if ours == _UNPACKED:
            is_unfit |= ~np.isclose(whole, stored, rtol=1e-12)
        if is_unfit.any():
            raise InexactValueError(
                f"the value {meant[is_unfit][0]:.10g} does not fit the array's {described.dtype}, "
                f"whose scale and offset are {ours[0]:g} and {ours[1]:g}; save it under a new name"
            )
        return whole.astype(described.dtype)

    def _unless_missing_in_both(self, values: np.ndarray, shown: Array) -> np.ndarray:
        """A code may say why a value is missing, which the file cannot. The mask lies on disk."""
        spool, count, ours = (
            self.saved.spool.beside(),
            math.prod(shown.shape),
            nodata_of(self.array),
        )
        for start in range(0, count, PIECE_BYTES):
            for box in boxes_of_run(shown.shape, start, min(start + PIECE_BYTES, count)):
                stays = self._is_missing(np.asarray(values[as_slices(box)])) & _equal(
                    shown.read(box), ours
                )
                spool.write(spool.size, np.logical_not(stays).tobytes())
            current_job().note_progress()
        return spool.mapped(0, shown.shape, np.dtype(bool))


def _packings(saved: SavedArray, array: Array) -> tuple[_Packing, _Packing] | None:
    """Whole numbers with no scale are stored ones, as rasterio's profile drops the scale."""
    bands = Bands(array.description)
    scales, offsets = bands.packing("scale"), bands.packing("offset")
    ours = [*zip(scales or [1.0] * bands.count, offsets or [0.0] * bands.count, strict=True)]
    is_physical = saved.dtype.kind == "f" and array.dtype.kind in "iu"
    theirs = saved.stated.packing or [_UNPACKED] * is_physical
    if not theirs or array.dtype.kind not in "iuf":
        return None
    if np.allclose(np.resize(theirs, (len(ours), 2)), ours, rtol=USUAL_SLACK, atol=0):
        return None
    if len({*theirs}) > 1 or len({*ours}) > 1 or not ours[0][0]:
        raise RefusedSaveError(
            "its scales and offsets are not the view's, and differ among the bands; "
            "save one band at a time"
        )
    return theirs[0], ours[0]


def _equal(values: Any, nodata: Any) -> Any:
    return np.isnan(values) if nodata != nodata else values == nodata
