"""Where the voxels of a scan lie in the world, as the matrices that headers want."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fsmount.formats.calibration import MICRONS, Spacing, spacing
from fsmount.store.arrays import Axis, Description
from fsmount.store.conventions import orientation


class Pose(NamedTuple):
    steps: np.ndarray
    """A row for each axis."""
    corner: np.ndarray
    frame: str
    has_unit: bool


def pose_of(description: Description, first: Sequence[Axis], microns: float) -> Pose | None:
    """In units of so many microns, for `first` and then any dropped axes. None without one."""
    frame, directed = orientation.frame_of(description), orientation.directed(description)
    if frame in (None, orientation.UNKNOWN):
        return None
    others = [axis for axis in directed if axis.name not in (each.name for each in first)]
    spare = iter(sorted(others, key=lambda axis: axis.name))
    axes = [axis if axis.direction else next(spare, axis) for axis in first] + [*spare]
    vectors = np.array([a.direction.vector if a.direction else (0, 0, 1) for a in axes], float)
    found = [spacing(axis) or Spacing() for axis in axes]
    divisors = np.array([microns if each.unit == MICRONS else 1.0 for each in found])
    steps = vectors * (np.array([each.step for each in found]) / divisors)[:, None]
    corner = (np.array([each.origin for each in found]) / divisors) @ vectors
    return Pose(steps, corner, str(frame), all(each.unit == MICRONS for each in found))
