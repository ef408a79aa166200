"""Giving a kept header the geometry that its array has now, and leaving the rest of it alone."""

import io
from dataclasses import replace

from fsmount.formats import mrc, nifti, nrrd
from fsmount.formats.hyperstack import as_hyperstack
from fsmount.formats.layout import Literal
from fsmount.formats.skeleton import Skeleton
from fsmount.formats.volumes.reading import volume_in, with_fields
from fsmount.store.arrays import Array
from fsmount.store.drivers.files.nrrd import header_in
from fsmount.store.drivers.files.nrrd_axes import OF_GEOMETRY

_OF_MRC = slice(16, 64), slice(196, 208)
"""The first voxel, the sampling and the cell; and the origin."""
_OF_NRRD = (*OF_GEOMETRY, "axis mins", "axis maxs")


def restated(skeleton: Skeleton, array: Array, suffix: str) -> Skeleton | None:
    """None if the file has its axes in a way that ours never does."""
    (part,) = skeleton.parts
    (run,), as_saved = part.runs, part.form.of(array)
    header, suffix = skeleton.rest[: run.start], suffix.removesuffix(".gz")
    volume = volume_in(Literal(header), suffix)
    if suffix == "nrrd":
        is_other_world = volume.signs not in ((1, 1, 1), nrrd.RAS_TO_LPS)
        is_other_world |= "measurement frame" in volume.extras and volume.signs == (1, 1, 1)
        if is_other_world or volume.dropped or as_saved.shape != volume.shape:
            return None
        lines = header_in(io.BytesIO(header)).lines
        new = with_fields(b"NRRD0005", lines, _OF_NRRD, nrrd.geometry(as_saved.description))
    elif part.form.flipped or not _is_in_our_order(as_saved):
        return None
    elif suffix == "nii":
        new = nifti.with_fields(header, nifti.geometry(as_hyperstack(array)))
    else:
        if volume.stored.byteorder == ">" or volume.axes[-1].name != "x":
            return None
        changed, ours = bytearray(header), mrc.layout(as_saved).headers[0]
        for field in _OF_MRC:
            changed[field] = ours[field]
        new = bytes(changed)
    moved = replace(part, runs=[range(len(new), len(new) + len(run))])
    return Skeleton(new + skeleton.rest[run.start :], [moved])


def _is_in_our_order(array: Array) -> bool:
    positions = as_hyperstack(array).positions
    space = [positions[role] for role in "ZYX" if role in positions]
    return space == sorted(space)
