"""A saved file of a format that we do not parse."""

import math

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.first_bytes import Outline
from fsmount.formats.layout import Layout
from fsmount.formats.saved_file import UNNAMED, Matching, SavedArray
from fsmount.formats.spool import Spool
from fsmount.store.arrays import Array


class SavedCopy(SavedArray):
    """It must be laid out exactly as we serve it."""

    def __init__(self, spool: Spool, layout: Layout) -> None:
        ((self._place, served),) = layout.pixels()
        self.spool, self.array = spool, served.array
        self.shape, self.dtype = self.array.shape, self.array.dtype
        self.letters, self.is_big_endian = UNNAMED * len(self.shape), served.dtype != self.dtype
        self.runs = list(self._place)
        self.require_values()
        if spool.size != layout.size:
            raise RefusedSaveError(f"it has {spool.size} bytes instead of {layout.size}")
        edges = [0, *(edge for run in self.runs for edge in (run.start, run.stop)), layout.size]
        for first, last in zip(edges[::2], edges[1::2], strict=True):
            if first < last and spool.read(first, last) != layout.read(first, last, wait=True):
                raise RefusedSaveError("its header differs; save as .npy or .tif instead")

    def matching(self, array: Array) -> Matching:
        return {axis: axis for axis in range(len(self.shape))}

    def values(self) -> np.ndarray:
        """With a row for each run, so that nothing is copied."""
        place, dtype = self._place, self.stored_dtype
        data = self.spool.mapped(place.start, [place.stop - place.start], np.dtype(np.uint8))
        shape = place.count, math.prod(self.shape) // place.count
        return np.ndarray(shape, dtype, data, strides=(place.stride, dtype.itemsize))


def outline(layout: Layout) -> Outline:
    """The values after the first run are checked at the commit."""
    ((runs, pixels),) = layout.pixels()
    return Outline(range(0), pixels.dtype, next(iter(runs)), layout.size)
