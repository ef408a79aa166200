"""NumPy's .npy files."""

import numpy as np
from numpy.lib import format as npy

from fsmount.store.drivers.files.arrays import StridedArray, describe, run_chunks, strides_of
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.parser_process import OpenFile
from fsmount.store.errors import MetadataError


class Npy(Inside):
    def node(self, path: str) -> StridedArray:
        shape, is_fortran, dtype, offset = self.file.parse(_header)
        strides = strides_of(shape, dtype.itemsize, "F" if is_fortran else "C")
        description = describe("npy", shape, run_chunks(shape, strides, dtype.itemsize), dtype)
        return StridedArray(description, self, path, offset, dtype, strides)


def _header(file: OpenFile) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    is_first = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if dtype.hasobject:
        raise MetadataError("it holds pickled objects, which can run code, so it is never decoded")
    return shape, is_fortran, dtype, file.tell()
