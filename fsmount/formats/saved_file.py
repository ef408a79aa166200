"""A saved file, parsed afresh: what its pixels are, and where."""

import abc
import functools
import math
from dataclasses import replace

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.layout import Layout, Literal, Pixels
from fsmount.formats.spool import Spool
from fsmount.store.arrays import Array, Axis, Patch, everything
from fsmount.store.arrays.array import Staging
from fsmount.store.arrays.casts import exact_cast, holds
from fsmount.store.arrays.views.values import ValueView

_MOST_HEADER_BYTES = 4 << 20


class SavedFile(abc.ABC):
    spool: Spool
    shape: tuple[int, ...]
    dtype: np.dtype
    """Of the values that the file means, little-endian."""
    offset: int | None = None
    """Where the pixels start, if they are one uncompressed run."""
    is_big_endian = False

    @abc.abstractmethod
    def arranged(self, array: Array) -> Array:
        """`array` with its elements in the order of this file's. Raises if it does not fit."""

    def axes(self) -> tuple[Axis, ...] | None:
        """Names and calibration, if the file has any."""
        return None

    def encoded(self, array: Array) -> Array:
        """`array` with its values as this file stores them."""
        if array.dtype == self.dtype:
            return array
        described = replace(array.description, dtype=self.dtype)
        there, back = (functools.partial(exact_cast, dtype=to) for to in (self.dtype, array.dtype))
        return ValueView(array, described, ("saved as", self.dtype.descr), there, back)

    def pixels(self, like: Array) -> np.ndarray:
        assert self.offset is not None
        dtype = like.dtype.newbyteorder(">") if self.is_big_endian else like.dtype
        self.spool.require_pixels(self.offset, self.offset + like.description.nbytes)
        return self.spool.mapped(self.offset, like.shape, dtype)

    def stage(self, array: Array, transaction: Staging) -> Layout | None:
        """Set every element of `array`. Gives a layout that shows it as this file, if any can."""
        as_saved = self.encoded(self.arranged(array))
        if math.prod(array.shape):
            as_saved.write(transaction, everything(as_saved.shape), Patch(self.pixels(as_saved)))
        if self.offset is None or not holds(self.dtype, array.dtype):
            return None
        pixels = Pixels(as_saved, big_endian=self.is_big_endian)
        if self.spool.size - pixels.size > _MOST_HEADER_BYTES:
            return None
        before = self.spool.read(0, self.offset)
        after = self.spool.read(self.offset + pixels.size, self.spool.size)
        return Layout(Literal(before), pixels, Literal(after))

    def wrong_shape(self, array: Array) -> RefusedSaveError:
        axes = ", ".join(f"{axis.name} {axis.size}" for axis in array.description.axes)
        return RefusedSaveError(f"its shape is {self.shape}, but the view's is ({axes})")


class SavedCopy(SavedFile):
    """A file of a format that we do not parse: it must be laid out exactly as we serve it."""

    def __init__(self, spool: Spool, layout: Layout) -> None:
        ((self.offset, self._served),) = layout.pixels()
        self.spool, served = spool, self._served.array
        self.shape, self.dtype = served.shape, served.dtype
        self.is_big_endian = self._served.dtype != self.dtype
        stop = self.offset + self._served.size
        spool.require_pixels(self.offset, stop)
        if spool.size != layout.size:
            raise RefusedSaveError(f"it has {spool.size} bytes instead of {layout.size}")
        for first, last in ((0, self.offset), (stop, layout.size)):
            if first < last and spool.read(first, last) != layout.read(first, last, wait=True):
                raise RefusedSaveError("its header differs; save as .npy or .tif instead")

    def arranged(self, array: Array) -> Array:
        return self._served.array
