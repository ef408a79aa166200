"""Single-file NIfTI: version 1, or version 2 where an axis is too long for it.

Its axes have fixed meanings. Fastest first, they are x, y, z, time and channel.
"""

from typing import Any

import numpy as np

from fsmount.formats import limits
from fsmount.formats.calibration import MICRONS, SECONDS, Spacing, spacing
from fsmount.formats.hyperstack import Hyperstack, as_hyperstack
from fsmount.formats.layout import Layout, Literal, Pixels
from fsmount.store.arrays import Array
from fsmount.store.arrays.units import microns_per
from fsmount.store.arrays.views.values import exact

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

# Each field's type and offset in version 1, then in version 2.
_FIELDS = {
    "sizeof_hdr": ("<i4", 0, "<i4", 0),
    "magic": ("S4", 344, "S8", 4),
    "dim": ("<i2", 40, "<i8", 16),
    "intent_code": ("<i2", 68, "<i4", 504),
    "datatype": ("<i2", 70, "<i2", 12),
    "bitpix": ("<i2", 72, "<i2", 14),
    "pixdim": ("<f4", 76, "<f8", 104),
    "vox_offset": ("<f4", 108, "<i8", 168),
    "scl_slope": ("<f4", 112, "<f8", 176),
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
    if max(sizes) <= _LONGEST_IN_VERSION_1:
        version, size, magic = 1, 348, b"n+1\0"
    else:
        version, size, magic = 2, 540, b"n+2\0\r\n\x1a\n"
    pixel_start = size + 4  # four zeros say that no extension follows
    fields = {
        "sizeof_hdr": size,
        "magic": magic,
        "dim": [rank, *sizes, 1, 1],
        "intent_code": _LABEL_INTENT if array.description.is_label else 0,
        "datatype": _RGB24 if stack.axis("S") else _DATATYPES[dtype.name],
        "bitpix": 8 * dtype.itemsize * stack.size("S"),
        "vox_offset": pixel_start,
        "scl_slope": 1,
        **_geometry(stack),
    }
    header = bytearray(pixel_start)
    for name, value in fields.items():
        kind, offset = _FIELDS[name][:2] if version == 1 else _FIELDS[name][2:]
        data = np.asarray(value, kind).tobytes()
        header[offset : offset + len(data)] = data
    return Layout(Literal(bytes(header)), Pixels(exact(stack.ordered("CTZYXS"), dtype)))


def stack_that_fits(array: Array) -> tuple[np.dtype, Hyperstack]:
    return limits.file_dtype(array, _DATATYPES, "NIfTI"), as_hyperstack(array)


def _geometry(stack: Hyperstack) -> dict[str, Any]:
    space = [spacing(stack.axis(role)) or Spacing() for role in "XYZ"]
    time = spacing(stack.axis("T")) or Spacing()
    # One unit serves all three axes: that of x if NIfTI has it, else microns.
    own = microns_per(stack.axes("X")[0].unit) or 1.0
    microns = own if own in _LENGTH_CODES else 1.0
    divisors = [microns if found.unit == MICRONS else 1.0 for found in space]
    steps = np.divide([found.step for found in space], divisors)
    origins = np.divide([found.origin for found in space], divisors)
    units = {found.unit for found in space} - {None}
    length_code = _LENGTH_CODES[microns] if units == {MICRONS} else 0
    x_back, y_back = steps[:2] < 0
    return {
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
