"""NumPy's .npy files."""

import io
import struct
from typing import Any

import numpy as np
from numpy.lib import format as npy

from fsmount.store.drivers.files.arrays import StridedArray, describe, run_chunks, strides_of
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.parser_process import OpenFile
from fsmount.store.errors import MetadataError

_MOST_HEADER_BYTES = 1 << 16


class Npy(Inside):
    def node(self, path: str) -> StridedArray:
        shape, is_fortran, dtype, offset = self.file.parse(_header)
        strides = strides_of(shape, dtype.itemsize, "F" if is_fortran else "C")
        description = describe("npy", shape, run_chunks(shape, strides, dtype.itemsize), dtype)
        return StridedArray(description, self, path, offset, dtype, strides)


def read_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    version = npy.read_magic(file)
    if version == (1, 0):
        return npy.read_array_header_1_0(file)
    if version == (3, 0):  # UTF-8, for which NumPy has no public reader, so names are escaped
        (size,) = struct.unpack("<I", file.read(4))
        if size > _MOST_HEADER_BYTES or len(text := file.read(size)) < size:
            raise ValueError(f"its header of {size} bytes is too long, or cut short")
        text = text.decode().encode("ascii", "backslashreplace")
        file = io.BytesIO(struct.pack("<I", len(text)) + text)
    return npy.read_array_header_2_0(file)


def _header(file: OpenFile) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise MetadataError("it holds pickled objects, which can run code, so it is never decoded")
    return shape, is_fortran, dtype, file.tell()
