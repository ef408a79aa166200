"""An image at ever lower resolutions, with the same planes at each."""

import math
from dataclasses import dataclass, replace

from fsmount.formats.hyperstack import Hyperstack
from fsmount.store.arrays import Axis, Box
from fsmount.store.arrays.views import reduce, reducers

SMALLEST_EDGE = 512


@dataclass(frozen=True)
class TiffLevel:
    stack: Hyperstack
    full: Hyperstack
    block: int = 1
    """How many stored pixels each of its own is computed from."""

    def box(self, plane: int, rows: range, columns: range) -> Box:
        """Part of a plane, numbered as at full size. A level with fewer has the covering one."""
        wanted = {"Y": rows, "X": columns, "S": range(3)}
        for role, index in self.full.plane_position(plane).items():
            (full,), (own,) = self.full.axes(role), self.stack.axes(role)
            at = covering_index(index, full, own)
            wanted[role] = range(at, at + 1)
        by_axis = {axis: wanted[role] for role, axis in self.stack.positions.items()}
        return tuple(by_axis.get(axis, range(1)) for axis in range(len(self.stack.array.shape)))


def covering_index(index: int, full: Axis, coarse: Axis) -> int:
    """The position along `coarse` that stands for `index` along `full`."""
    if coarse.size == full.size:
        return index
    factor = abs(coarse.scale / full.scale) if coarse.scale and full.scale else math.inf
    if not abs(full.size / factor - coarse.size) < 1:  # the scales do not explain the sizes
        factor = full.size / coarse.size
    return min(int((index + 0.5) / factor), coarse.size - 1)


def levels(full: Hyperstack) -> list[TiffLevel]:
    """Full size, the stored levels, then halvings of the last until one fits `SMALLEST_EDGE`."""
    found = [TiffLevel(full, full)]
    for array in full.array.coarser_levels():
        stack, last = replace(full, array=array), found[-1].stack
        shrinkage = [last.size(role) - stack.size(role) for role in "YX"]
        is_smaller = min(shrinkage) >= 0 < max(shrinkage) and 0 not in array.shape
        if is_smaller and all(stack.size(role) == full.size(role) for role in "CS"):
            found.append(TiffLevel(stack, full))
    base, factor = found[-1].stack, 1
    while max(map(found[-1].stack.size, "YX")) > SMALLEST_EDGE:
        factor *= 2
        found.append(_computed(base, full, factor))
    return found


def _computed(base: Hyperstack, full: Hyperstack, factor: int) -> TiffLevel:
    in_plane = {base.positions.get(role) for role in "YX"}
    factors = [factor if axis in in_plane else 1 for axis in range(len(base.array.shape))]
    block = math.prod(min(factor, base.size(role)) for role in "YX")
    is_sorted = reduce.usual_method(base.array.description) == "mode"
    most = reducers.MOST_SORTED if is_sorted else reducers.MOST_SUMMED
    array = reduce.downsample(base.array, factors, None if block <= most else "stride")
    return TiffLevel(replace(base, array=array), full, block)
