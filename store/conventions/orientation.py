"""Which way a scan's axes point in the world. Zarr has no place for it, so a mark of ours does.

A voxel lies at the sum, over the space axes, of its position along each times that axis's
direction. So a view need only keep positions true, as it does for any array.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Axis, Description, Role, picture
from fsmount.store.arrays.description import MARK_PREFIX, Direction
from fsmount.store.conventions import fields
from fsmount.store.errors import MetadataError

MARK = f"{MARK_PREFIX}orientation"
ANATOMICAL = ("scanner", "aligned", "talairach", "mni152", "template")
"""NIfTI's, in the order of their codes. Their axes point right, anterior and superior."""
UNNAMED, UNKNOWN = "unnamed", "unknown"
"""A world whose axes mean nothing known, and that of a scan which says that it has none."""

_LEAST_VOLUME = 1e-6
_NOTE = (
    "only data.nii and data.nrrd carry the scan's orientation, and not in a view that takes a list "
    "of positions; other files have the voxels as stored, which may be mirrored"
)
_NOTE_IF_UNKNOWN = "the file states no orientation, so left and right are not known"


def placed(
    axes: Sequence[Axis], steps: np.ndarray, corner: np.ndarray | None, frame: str
) -> list[Axis]:
    """`steps` has a row for each axis, and `corner` is the centre of the first voxel."""
    lengths = np.linalg.norm(steps, axis=1)
    with np.errstate(all="ignore"):
        vectors = steps / lengths[:, None]
        is_usable = abs(np.linalg.det(vectors)) > _LEAST_VOLUME
    if not (is_usable and np.isfinite(lengths).all()):
        raise MetadataError("its axes do not span a space")
    is_placed = corner is not None and np.isfinite(corner).all()
    origins = np.linalg.solve(vectors.T, corner) if corner is not None and is_placed else None
    vectors = np.pad(vectors, [(0, 0), (0, 3 - len(axes))])
    return [
        replace(
            axis,
            scale=_tidy(lengths[at]),
            origin=None if origins is None else _tidy(origins[at]),
            direction=Direction(tuple(map(_tidy, vectors[at])), frame),
        )
        for at, axis in enumerate(axes)
    ]


def directed(description: Description) -> list[Axis]:
    """Those that have a direction, dropped ones last. Empty unless they still place each voxel."""
    axes = [axis for axis in (*description.axes, *description.dropped) if axis.direction]
    is_even = all(axis.role is Role.SPACE and axis.scale for axis in axes)
    space = [description.axes[at] for at in picture.space_order(description)[-3:]]
    return axes if is_even and all(a.direction or a.size == 1 for a in space) else []


def frame_of(description: Description) -> str | None:
    """None for an array that is no scan."""
    if not any(axis.direction for axis in (*description.axes, *description.dropped)):
        return None
    return next((a.direction.frame for a in directed(description) if a.direction), UNKNOWN)


def forwards(axis: Axis) -> Axis:
    """The same places in the world with a positive step, if it has a direction to turn."""
    if not (axis.direction and axis.scale and axis.scale < 0) or axis.direction.frame == UNKNOWN:
        return axis
    turned = axis.direction._replace(vector=tuple(0.0 - x for x in axis.direction.vector))
    return replace(axis, scale=-axis.scale, origin=0.0 - (axis.origin or 0), direction=turned)


def marks(description: Description) -> dict[str, str]:
    """For a new array, whose calibration is that of `forwards`."""
    if (frame := frame_of(description)) in (None, UNKNOWN):
        return {}
    axes = [forwards(axis) for axis in directed(description)]
    stated = {
        "frame": frame,
        "directions": {axis.name: axis.direction.vector for axis in axes if axis.direction},
        "dropped": {
            axis.name: {"scale": axis.scale, "origin": axis.origin or 0.0, "unit": axis.unit}
            for axis in axes
            if axis.name not in description.names
        },
    }
    return {MARK: json.dumps(stated, sort_keys=True)}


def describe(description: Description) -> Description:
    """Applies the mark, and says in a note what is carried."""
    note = None
    if MARK in description.marks:
        try:
            with fields.reading(f"{MARK} is ignored"):
                description = _marked(description, json.loads(description.marks[MARK]))
        except MetadataError as error:
            note = str(error)
    if frame := frame_of(description):
        note = _NOTE_IF_UNKNOWN if frame == UNKNOWN else _NOTE
    return replace(description, notes=(*description.notes, note)) if note else description


def facts(description: Description) -> dict[str, Any]:
    """For info.json."""
    if (frame := frame_of(description)) in (None, UNKNOWN):
        return {}
    vectors = {a.name: a.direction.vector for a in directed(description) if a.direction}
    world = "right-anterior-superior" if frame in ANATOMICAL else None
    return {"orientation": {"frame": frame, "world": world, "directions": vectors}}


def _marked(description: Description, stated: Any) -> Description:
    frame = fields.one_of(stated["frame"], "frame", (*ANATOMICAL, UNNAMED))
    directions = {
        name: Direction(tuple(map(float, fields.numbers(vector, name, 3))), frame)
        for name, vector in stated["directions"].items()
    }
    dropped = []
    for name, own in stated["dropped"].items():
        scale, origin = fields.numbers([own["scale"], own["origin"]], name)
        dropped.append(Axis(name, 1, Role.SPACE, 1, 0, fields.text(own["unit"]), scale, origin))
    axes, gone = (
        tuple(replace(axis, direction=directions.pop(axis.name, None)) for axis in each)
        for each in (description.axes, dropped)
    )
    if directions:
        raise MetadataError(f"the array has no axis {', '.join(directions)}")
    return replace(description, axes=axes, dropped=gone)


def _tidy(number: float) -> float:
    """Without the noise of solving, or a negative zero."""
    return float(f"{number:.14g}") + 0.0
