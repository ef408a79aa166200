"""Undoing the slope and intercept with which nibabel fits floats into a file's integers."""

import math

import numpy as np

from fsmount.formats import nifti
from fsmount.store.arrays import Array
from fsmount.store.arrays.casts import converted, exact_cast
from fsmount.store.conventions.stated import USUAL_SLACK
from fsmount.store.drivers.files.volume import Volume
from fsmount.store.errors import InexactValueError

Packing = tuple[float, float]
UNPACKED = 1.0, 0.0
_SINGLE_PRECISION = 4e-7


def packing_to_reach(volume: Volume, array: Array) -> Packing | None:
    """That of data.nii, if the file has another. The other formats hold the stored numbers."""
    if volume.format != "nifti":
        return None
    attributes = array.description.attributes
    theirs, ours = volume.packing or UNPACKED, nifti.packing_of(array) or UNPACKED
    stated = attributes.get("scale_factor", 1), attributes.get("add_offset", 0)
    for own in (ours, stated) if volume.packing else (ours,):
        pairs = zip(own, theirs, strict=True)
        if all(
            type(a) in (int, float) and math.isclose(a, b, rel_tol=USUAL_SLACK) for a, b in pairs
        ):
            return None
    return ours


def repacked(numbers: np.ndarray, theirs: Packing, ours: Packing, dtype: np.dtype) -> np.ndarray:
    """A whole number is taken for itself if it is within the file's own rounding."""
    meant = numbers.astype(complex if numbers.dtype.kind == "c" else float) * theirs[0] + theirs[1]
    stored = (meant - ours[1]) / ours[0]
    if dtype.kind in "fc":
        return converted(stored, dtype)
    whole = np.rint(stored)
    if ours == UNPACKED:  # a packed array is as coarse as it is by its owner's choice
        rounding = abs(theirs[0]) / 2 if abs(theirs[0]) < 1 and numbers.dtype.kind in "iu" else 0
        slack = rounding + _SINGLE_PRECISION * (np.abs(meant) + abs(theirs[1]))
        if (is_unfit := np.abs(whole - stored) > slack).any():
            raise InexactValueError(f"the value {meant[is_unfit][0]:.7g} does not fit {dtype}")
    try:
        return exact_cast(whole, dtype)
    except InexactValueError as error:
        packed = f", once packed with the scale {ours[0]:g} and the offset {ours[1]:g}"
        raise InexactValueError(f"{error}{packed * (ours != UNPACKED)}") from None
