"""NumPy's .npy, and the same bytes with no header."""

import struct

from numpy.lib import format as npy

from fsmount.errors import RefusedSaveError
from fsmount.formats.layout import Layout, Literal, NotOfferedError, Pixels
from fsmount.formats.saved_file import SavedFile
from fsmount.formats.spool import IncompleteError, Spool
from fsmount.store.arrays import Array
from fsmount.store.arrays.views.index import transpose

# One page, so that mapped pixels start on a page. np.load refuses headers over 10,000 bytes.
HEADER_BYTES = 4096


def raw_layout(array: Array) -> Layout:
    if array.dtype.hasobject:
        raise NotOfferedError("its values vary in length, which .npy holds only with pickle")
    return Layout(Pixels(array))


def npy_layout(array: Array) -> Layout:
    pixels = raw_layout(array).segments
    descr = npy.dtype_to_descr(array.dtype)
    fields = {"descr": descr, "fortran_order": False, "shape": array.shape}
    start = npy.magic(1, 0) + struct.pack("<H", HEADER_BYTES - 10)
    header = (start + ascii(fields).encode()).ljust(HEADER_BYTES - 1) + b"\n"
    if len(header) > HEADER_BYTES:
        raise NotOfferedError("its dtype has too many fields for a header that NumPy will load")
    return Layout(Literal(header), *pixels)


class SavedNpy(SavedFile):
    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        with spool.path.open("rb") as file:
            try:
                is_old = npy.read_magic(file) == (1, 0)
                read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
                self.shape, self._is_fortran, dtype = read_header(file)
            except Exception as error:  # NumPy lets the errors of Python's own parser through
                raise IncompleteError(f"it is not a complete .npy file: {error}") from None
            self.offset = file.tell()
        self.dtype = dtype.newbyteorder("<")
        self.is_big_endian = dtype != self.dtype
        if dtype.hasobject or dtype not in (self.dtype, dtype.newbyteorder(">")):
            raise RefusedSaveError(f"its dtype {dtype} needs pickle, or mixes byte orders")

    def arranged(self, array: Array) -> Array:
        if array.shape != self.shape:
            raise self.wrong_shape(array)
        assert self.offset is not None
        size = self.offset + array.description.nbytes // array.dtype.itemsize * self.dtype.itemsize
        if self.spool.size > size:
            raise RefusedSaveError(f"it has {self.spool.size - size} bytes after its array")
        return transpose(array, range(len(self.shape))[::-1]) if self._is_fortran else array
