"""Saving a GeoTIFF, which has one nodata value, over a map that has another or several."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.formats.saved_file import SavedArray
from fsmount.formats.skeleton import Form
from fsmount.formats.spool import PIECE_BYTES
from fsmount.formats.tiff.geotiff import nodata_of
from fsmount.store.arrays import Array, Patch, cf, everything
from fsmount.store.arrays.array import Staging
from fsmount.store.arrays.blocks import as_slices
from fsmount.store.arrays.selection import boxes_of_run
from fsmount.store.arrays.views.values import with_one_missing_value
from fsmount.store.runtime.jobs import current_job


def needs_recoding(saved: SavedArray, array: Array) -> bool:
    theirs, ours = cf.missing_value(saved.stated.nodata, saved.dtype), nodata_of(array)
    if theirs is None or ours is None or not array.description.georeference:
        return False
    has_several = with_one_missing_value(array) is not array
    return has_several or not np.array_equal(theirs, ours, equal_nan=True)


def stage_recoded(saved: SavedArray, array: Array, form: Form, transaction: Staging) -> None:
    theirs, ours = cf.missing_value(saved.stated.nodata, saved.dtype), nodata_of(array)
    as_saved, as_shown = form.of(array), with_one_missing_value(array)
    values, mask = saved.values().reshape(as_saved.shape), None
    if as_shown is not array:
        shown = replace(form, dtype=None, is_shifted=False).of(as_shown)
        mask = _unless_missing_in_both(saved, values, theirs, shown, ours)
    patch = Patch(values, mask).then(lambda part: np.where(_equal(part, theirs), ours, part))
    as_saved.write(transaction, everything(as_saved.shape), patch)


def _unless_missing_in_both(
    saved: SavedArray, values: np.ndarray, theirs: Any, shown: Array, ours: Any
) -> np.ndarray:
    """A code may say why a value is missing, which the file cannot. The mask lies on disk."""
    spool, count = saved.spool.beside(), math.prod(shown.shape)
    for start in range(0, count, PIECE_BYTES):
        for box in boxes_of_run(shown.shape, start, min(start + PIECE_BYTES, count)):
            stays = _equal(values[*as_slices(box), ...], theirs) & _equal(shown.read(box), ours)
            spool.write(spool.size, np.logical_not(stays).tobytes())
        current_job().note_progress()
    return spool.mapped(0, shown.shape, np.dtype(bool))


def _equal(values: np.ndarray, nodata: Any) -> np.ndarray:
    return np.isnan(values) if nodata != nodata else values == nodata
