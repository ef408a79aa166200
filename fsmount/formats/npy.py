"""NumPy's .npy, and the same bytes with no header."""

import math
import struct

from numpy.lib import format as npy

from fsmount.errors import RefusedSaveError
from fsmount.formats.first_bytes import Outline
from fsmount.formats.layout import Layout, Literal, NotOfferedError, Pixels
from fsmount.formats.saved_file import UNNAMED, Matching, SavedArray, SavedFile
from fsmount.formats.spool import IncompleteError, Spool
from fsmount.store.arrays import Array
from fsmount.store.drivers.files.npy import read_header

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


class SavedNpy(SavedArray):
    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        if (start := spool.read(0, len(npy.MAGIC_PREFIX))).strip(b"\0") and (
            not npy.MAGIC_PREFIX.startswith(start)
        ):
            raise RefusedSaveError("it is not a .npy file")
        with spool.path.open("rb") as file:
            try:
                self.shape, self.is_fortran, dtype = read_header(file)
            except Exception as error:  # NumPy lets the errors of Python's own parser through
                if _has_whole_header(spool):
                    raise RefusedSaveError(f"its header cannot be used: {error}") from None
                raise IncompleteError(f"it is not a complete .npy file: {error}") from None
            offset = file.tell()
        if min(self.shape, default=0) < 0:
            raise RefusedSaveError(f"its shape is {self.shape}")
        self.dtype, self.letters = dtype.newbyteorder("<"), UNNAMED * len(self.shape)
        self.is_big_endian = dtype != self.dtype
        if dtype.hasobject or dtype not in (self.dtype, dtype.newbyteorder(">")):
            raise RefusedSaveError(f"its dtype {dtype} needs pickle, or mixes byte orders")
        self.runs = [range(offset, stop := offset + math.prod(self.shape) * dtype.itemsize)]
        if spool.size > stop:
            raise RefusedSaveError(f"it has {spool.size - stop} bytes after its array")

    def matching(self, array: Array) -> Matching:
        if array.shape != self.shape:
            raise self.wrong_shape(array)
        return {axis: axis for axis in range(len(self.shape))}


def parse(spool: Spool) -> SavedFile:
    return SavedFile(SavedNpy(spool))


def outline(spool: Spool, array: Array) -> Outline | None:
    if not _has_whole_header(spool):
        return None
    saved = SavedNpy(spool)
    saved.matching(array)
    assert saved.runs
    (run,) = saved.runs
    return Outline(range(run.start), saved.stored_dtype, run, most_bytes=run.stop)


def _has_whole_header(spool: Spool) -> bool:
    start = spool.read(0, 12).ljust(12, b"\0")
    width = 2 if start[6] == 1 else 4
    stop = 8 + width + int.from_bytes(start[8 : 8 + width], "little")
    if not start.startswith(npy.MAGIC_PREFIX) or stop > spool.size or stop == 8 + width:
        return False
    return spool.read(stop - 1, stop) == b"\n"
