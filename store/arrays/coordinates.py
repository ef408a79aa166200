"""The coordinates of an axis, where they are an array."""

import numpy as np

from fsmount.store.arrays.array import Array
from fsmount.store.arrays.selection import Indices
from fsmount.store.arrays.views import index, reduce, values


class CoordinateVariable:
    """Follows its axis through views. Nothing is fetched until `array` is read."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __repr__(self) -> str:
        """Complete, since files derive their identity from their axes."""
        return f"CoordinateVariable({self.array.key})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateVariable) and self.array.key == other.array.key

    def __hash__(self) -> int:
        return hash(self.array.key)

    def select(self, indices: Indices) -> "CoordinateVariable":
        return CoordinateVariable(index.take(self.array, 0, indices))

    def bin(self, factor: int) -> "CoordinateVariable | None":
        """Each block's mean, as in xarray's `coarsen`. Only numbers have one."""
        if self.array.dtype.kind not in "iuf":
            return None
        array = self.array
        if array.dtype.kind != "f":
            array = values.cast(array, np.dtype(np.float64))
        return CoordinateVariable(reduce.downsample(array, [factor], "mean"))
