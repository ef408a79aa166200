"""MRC2014: an image, a volume, or a stack of either. Lengths are in angstroms."""

import struct

from fsmount.formats import limits
from fsmount.formats.calibration import MICRONS, Spacing, spacing_in
from fsmount.formats.hyperstack import as_hyperstack
from fsmount.formats.layout import Layout, Literal, NotOfferedError, Pixels
from fsmount.store.arrays import Array
from fsmount.store.arrays.views.values import exact

# Mode 0 is signed, so uint8 is widened.
_MODES = {"int8": 0, "uint16": 6, "int16": 1, "float16": 12, "float32": 2, "complex64": 4}
_IMAGES, _VOLUME, _VOLUMES = 0, 1, 401
_ANGSTROMS_PER_MICRON = 1e4
_HEADER_BYTES = 1024
_STATISTICS = range(76, 88), range(216, 220)
"""mrcfile measures them whenever it is given values."""
_LARGEST_FLOAT = 3.4e38


def layout(array: Array) -> Layout:
    dtype = limits.file_dtype(array, _MODES, "MRC")
    stack = as_hyperstack(array)
    stacked = [axis for axis in stack.axes("TCS") if axis.size > 1]
    if len(stacked) > 1:
        view = limits.first_positions(stacked[1:])
        raise NotOfferedError("MRC can stack images or volumes along only one axis", view)
    limits.require_lengths(array.description.axes, limits.INT32_MAX, "MRC")
    cell = [stack.size(role) for role in "XYZ"]
    sections = cell[2] * (stacked[0].size if stacked else 1)
    if sections > limits.INT32_MAX:
        raise NotOfferedError("MRC cannot count that many planes", limits.first_positions(stacked))
    has_depth = stack.axis("Z") and (cell[2] > 1 or not stacked)
    space_group = (_VOLUMES if stacked else _VOLUME) if has_depth else _IMAGES
    space = [spacing_in(MICRONS, stack.axis(role)) or Spacing(step=0.0) for role in "XYZ"]
    lengths = [s.step * n * _ANGSTROMS_PER_MICRON for s, n in zip(space, cell, strict=True)]
    origin = [s.origin * _ANGSTROMS_PER_MICRON for s in space]
    if max(map(abs, (*lengths, *origin))) > _LARGEST_FLOAT:
        raise NotOfferedError("MRC cannot hold so large a pixel size or origin")

    header = bytearray(_HEADER_BYTES)
    struct.pack_into("<4i", header, 0, cell[0], cell[1], sections, _MODES[dtype.name])
    struct.pack_into("<3i6f3i", header, 28, *cell, *lengths, 90, 90, 90, 1, 2, 3)
    # A maximum below the minimum, a mean below both and a negative deviation mean "not measured".
    struct.pack_into("<3fi", header, 76, 0, -1, -2, space_group)
    struct.pack_into("<i", header, 108, 20141)
    struct.pack_into("<3f4s4sf", header, 196, *origin, b"MAP ", b"DD\0\0", -1)
    file = Layout(Literal(bytes(header)), Pixels(exact(stack.ordered("TCSZYX"), dtype)))
    file.scratch = _STATISTICS
    return file
