"""A volume that ITK read from one of a view's files, and saved in another format.

ITK has no units. It takes the numbers of NRRD and MRC as they are, and those of NIfTI in
millimetres, with x and y negated. It writes whatever it has in the same ways.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fsmount.formats import nrrd
from fsmount.store.arrays import Axis, Role
from fsmount.store.arrays.units import microns_per
from fsmount.store.drivers.files.volume import Volume

UNITS = {"nrrd": "um", "nifti": "mm", "mrc": "angstrom"}
"""Of the numbers that ITK gets from our file of each format, unless it is a scan's."""


def has_numbers_in(volume: Volume, axes: Iterable[Axis], unit: str) -> bool:
    """Whether it is as from ITK, and has the voxel size of `axes` if read in that unit."""
    space = [axis for axis in volume.axes if axis.role is Role.SPACE]
    if not volume.may_be_default or (volume.format == "nifti" and not all(a.unit for a in space)):
        return False
    steps = [abs(axis.scale or 0) * (microns_per(unit) or 0) for axis in space]
    wanted = [abs(a.scale or 0) * (microns_per(a.unit) or 0) for a in axes if a.size > 1]
    return bool(wanted) and all(
        size and any(math.isclose(size, step, rel_tol=1e-5) for step in steps) for size in wanted
    )


def is_upright(volume: Volume) -> bool:
    """Whether this NIfTI or NRRD file has the directions that ITK gives to one in MRC."""
    vectors = [axis.direction.vector for axis in volume.axes[::-1] if axis.direction]
    usual = np.diag(nrrd.RAS_TO_LPS if volume.format == "nifti" else volume.signs)
    return all(np.allclose(*pair) for pair in zip(vectors, usual, strict=False))


def restated(volume: Volume, unit: str | None, signs: tuple[int, ...]) -> Volume:
    """The same numbers in another unit, and in a world whose axes have those signs."""

    def restored(axis: Axis) -> Axis:
        if not axis.direction:
            return axis
        vector = tuple(np.multiply(axis.direction.vector, signs).tolist())
        return replace(axis, unit=unit, direction=axis.direction._replace(vector=vector))

    axes, dropped = (tuple(map(restored, each)) for each in (volume.axes, volume.dropped))
    return replace(volume, axes=axes, dropped=dropped, may_be_default=False)
