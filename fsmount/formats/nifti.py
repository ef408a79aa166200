"""Single-file NIfTI: version 1, or version 2 where an axis is too long for it.

Its axes have fixed meanings. Fastest first, they are x, y, z, time and channel.
"""

import struct
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from fsmount.formats import limits
from fsmount.formats.calibration import MICRONS, SECONDS, Spacing, spacing
from fsmount.formats.hyperstack import Hyperstack, as_hyperstack
from fsmount.formats.layout import Layout, Literal, Pixels
from fsmount.formats.pose import Pose, pose_of
from fsmount.store.arrays import Array, cf
from fsmount.store.arrays.units import microns_per
from fsmount.store.arrays.views.values import exact
from fsmount.store.conventions import orientation

_DATATYPES = {
    "uint8": 2,
    "int8": 256,
    "uint16": 512,
    "int16": 4,
    "uint32": 768,
    "int32": 8,
    "uint64": 1280,
    "int64": 1024,
    "float32": 16,
    "float64": 64,
    "complex64": 32,
    "complex128": 1792,
}
_RGB24 = 128
_LABEL_INTENT = 1002
_ALIGNED_TRANSFORM = 2
_LENGTH_CODES = {1e6: 1, 1e3: 2, 1.0: 3}
"""By the unit's length in microns."""
_SECONDS_CODE = 8
_LONGEST_IN_VERSION_1 = 32767
_LARGEST_FLOAT, _MOST_SHEAR = 3.4e38, 1e-4

# Each field's type and offset in version 1, then in version 2.
_FIELDS = {
    "magic": ("S4", 344, "S8", 4),
    "dim": ("<i2", 40, "<i8", 16),
    "intent_code": ("<i2", 68, "<i4", 504),
    "datatype": ("<i2", 70, "<i2", 12),
    "bitpix": ("<i2", 72, "<i2", 14),
    "pixdim": ("<f4", 76, "<f8", 104),
    "vox_offset": ("<f4", 108, "<i8", 168),
    "scl_slope": ("<f4", 112, "<f8", 176),
    "scl_inter": ("<f4", 116, "<f8", 184),
    "xyzt_units": ("u1", 123, "<i4", 500),
    "toffset": ("<f4", 136, "<f8", 216),
    "qform_code": ("<i2", 252, "<i4", 344),
    "sform_code": ("<i2", 254, "<i4", 348),
    "quatern": ("<f4", 256, "<f8", 352),
    "qoffset": ("<f4", 268, "<f8", 376),
    "srow": ("<f4", 280, "<f8", 400),
}


def layout(array: Array) -> Layout:
    dtype, stack = stack_that_fits(array)
    sizes = [stack.size(role) for role in "XYZTC"]
    rank = max(len(stack.axes("XYZ")), *(at + 1 if n > 1 else 0 for at, n in enumerate(sizes)))
    if orientation.frame_of(array.description) in orientation.ANATOMICAL:
        rank = max(rank, 3)  # ITK would lay a slice flat
    if max(sizes) <= _LONGEST_IN_VERSION_1:
        size, magic = 348, b"n+1\0"
    else:
        size, magic = 540, b"n+2\0\r\n\x1a\n"
    pixel_start = size + 4  # four zeros say that no extension follows
    fields = {
        "magic": magic,
        "dim": [rank, *sizes, 1, 1],
        "intent_code": _LABEL_INTENT if array.description.is_label else 0,
        "datatype": _RGB24 if stack.axis("S") else _DATATYPES[dtype.name],
        "bitpix": 8 * dtype.itemsize * stack.size("S"),
        "vox_offset": pixel_start,
        **dict(zip(("scl_slope", "scl_inter"), packing_of(array) or (1, 0), strict=True)),
        **geometry(stack),
    }
    header = with_fields(struct.pack("<i", size).ljust(pixel_start, b"\0"), fields)
    return Layout(Literal(header), Pixels(exact(stack.ordered("CTZYXS"), dtype)))


def with_fields(header: bytes, fields: Mapping[str, Any]) -> bytes:
    """In its own version and byte order."""
    changed, order = bytearray(header), "<" if header[0] else ">"
    (size,) = struct.unpack_from(f"{order}i", header)
    for name, value in fields.items():
        kind, offset = _FIELDS[name][:2] if size == 348 else _FIELDS[name][2:]
        data = np.asarray(value, order + kind.lstrip("<")).tobytes()
        changed[offset : offset + len(data)] = data
    return bytes(changed)


def fields_of_unscaled(dtype: np.dtype) -> dict[str, Any]:
    code, bits = _DATATYPES[dtype.name], 8 * dtype.itemsize
    return {"datatype": code, "bitpix": bits, "scl_slope": 1, "scl_inter": 0}


def packing_of(array: Array) -> tuple[float, float] | None:
    """NIfTI has no missing value, and scaling one would make it pass for a measurement."""
    described = array.description
    if array.dtype.kind not in "iufc" or cf.missing_values(described) or described.valid_range:
        return None
    stated = described.attributes.get("scale_factor", 1), described.attributes.get("add_offset", 0)
    if not all(type(each) in (int, float) and abs(each) < _LARGEST_FLOAT for each in stated):
        return None
    return stated if np.float32(stated[0]) and stated != (1, 0) else None


def microns_in_unit(stack: Hyperstack) -> float:
    """One unit serves all three axes: that of x if NIfTI has it, else microns."""
    own = microns_per(stack.axes("X")[0].unit) or 1.0
    return own if own in _LENGTH_CODES else 1.0


def stack_that_fits(array: Array) -> tuple[np.dtype, Hyperstack]:
    return limits.file_dtype(array, _DATATYPES, "NIfTI"), as_hyperstack(array)


def geometry(stack: Hyperstack) -> dict[str, Any]:
    space = [spacing(stack.axis(role)) or Spacing() for role in "XYZ"]
    time = spacing(stack.axis("T")) or Spacing()
    microns, description = microns_in_unit(stack), stack.array.description
    divisors = [microns if found.unit == MICRONS else 1.0 for found in space]
    steps = np.divide([found.step for found in space], divisors)
    origins = np.divide([found.origin for found in space], divisors)
    units = {found.unit for found in space} - {None}
    length_code = _LENGTH_CODES[microns] if units == {MICRONS} else 0
    x_back, y_back = steps[:2] < 0
    fields = {
        "pixdim": [np.prod(np.sign(steps)), *np.abs(steps), abs(time.step), 1, 1, 1],
        "xyzt_units": length_code | (_SECONDS_CODE if time.unit == SECONDS else 0),
        "toffset": time.origin if time.step > 0 else 0,
        "qform_code": _ALIGNED_TRANSFORM,
        "sform_code": _ALIGNED_TRANSFORM,
        # Half a turn gives x and y their signs; `pixdim[0]` then puts that of z right.
        "quatern": [y_back and not x_back, x_back and not y_back, x_back and y_back],
        "qoffset": origins,
        "srow": np.column_stack([np.diag(steps), origins]),
    }
    if pose := pose_of(description, stack.axes("XYZ"), microns):
        return fields | _of_a_scan(pose, abs(time.step))
    if orientation.frame_of(description):  # any transform would make up a left and a right
        return fields | {"qform_code": 0, "sform_code": 0}
    return fields


def _of_a_scan(pose: Pose, interval: float) -> dict[str, Any]:
    """A qform cannot hold a shear."""
    from nibabel.quaternions import mat2quat  # slow to import, and most arrays are no scans

    matrix = np.vstack([pose.steps, np.eye(3)[len(pose.steps) :]])[:3].T
    lengths, hand = np.linalg.norm(matrix, axis=0), np.sign(np.linalg.det(matrix))
    rotation, code = matrix / lengths * [1, 1, hand], _ALIGNED_TRANSFORM
    if pose.frame in orientation.ANATOMICAL:
        code = orientation.ANATOMICAL.index(pose.frame) + 1
    return {
        "pixdim": [hand, *lengths, interval, 1, 1, 1],
        "qform_code": code * np.allclose(rotation.T @ rotation, np.eye(3), atol=_MOST_SHEAR),
        "sform_code": code,
        "quatern": cast(Any, mat2quat)(rotation)[1:],
        "qoffset": pose.corner,
        "srow": np.column_stack([matrix, pose.corner]),
    }
