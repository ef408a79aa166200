"""How an array is cut into tiles: runs of whole chunks, a few megabytes each.

Tiles grow along the fastest axis first and are numbered in C order, which is the order in which
a sequential reader first needs them. Where a whole slab (one layer of chunks) of a local array fits
in memory, that is the tile: it lies in the order of the file, so a read is a slice and no copy.
A remote or computed array keeps small tiles, so that one slow chunk holds up little else.
"""

import math

from fsmount.store.arrays import Array, Box
from fsmount.store.arrays.selection import Overlap, cell_range, split_axis
from fsmount.store.location import derive_key
from fsmount.store.runtime.engine import MIB

TileIndex = tuple[int, ...]

_MOST_CHUNKS_PER_TILE = 256
_MOST_CHUNKS_PER_SLAB = 4096


class TileGrid:
    def __init__(self, array: Array) -> None:
        axes = self._axes = array.description.axes
        self._shape = array.shape
        self._offsets = [axis.chunk_offset for axis in axes]
        self._extents = [axis.chunk for axis in axes]
        target = min(8 * MIB, array.engine.memory // 32)
        # The cost of a whole cell sizes the tiles. A crop can cut the first, so take the second.
        cell = tuple(
            cell_range(int(axis.chunk_count > 2), axis.chunk, axis.chunk_offset, axis.size)
            for axis in axes
        )
        cost = array.cost(cell)
        cell_bytes = math.prod(min(axis.chunk, axis.size) for axis in axes) * array.dtype.itemsize
        cell_weight = max(cell_bytes, cost.chunks * cost.chunk_bytes, 1)
        room = max(1, min(target // cell_weight, _MOST_CHUNKS_PER_TILE))
        self.is_cheap = cell_weight <= 2 * cell_bytes
        """Whether a tile is little more than a copy of its chunks."""
        thick_axes = (n for n, axis in enumerate(axes) if min(axis.chunk, axis.size) > 1)
        thick = next(thick_axes, len(axes))
        slab_cells = math.prod(axis.chunk_count for axis in axes[thick + 1 :])
        self.is_slab = (
            self.is_cheap
            and not (array.origin.is_remote or array.origin.is_computed)
            and room < slab_cells <= _MOST_CHUNKS_PER_SLAB
            and slab_cells * cell_bytes <= array.engine.largest_slab
        )
        room = slab_cells if self.is_slab else room
        cells = 1
        for position in reversed(range(len(axes))):
            count = axes[position].chunk_count
            taken = -(-count // -(-count // room))  # equal shares, each within `room`
            self._extents[position] *= taken
            cells *= taken
            room = room // taken if taken == count else 1
        self.key = derive_key(array.key, self._extents, self._offsets)
        """Two routes to one view can estimate its chunk grid differently."""
        self.weight = max(cells * cell_bytes, min(cells * cell_weight, target))
        """Roughly the memory that making one tile takes."""
        grid = zip(self._shape, self._offsets, self._extents, strict=True)
        self._counts = [-(-(size + offset) // extent) for size, offset, extent in grid]
        self.count = math.prod(self._counts)
        self._strides = [math.prod(self._shape[axis + 1 :]) for axis in range(len(axes))]
        sides = [min(pair) for pair in zip(self._extents, self._shape, strict=True)]
        first = next((n for n, side in enumerate(sides) if side > 1), len(axes))
        self.is_contiguous = all(count == 1 for count in self._counts[first + 1 :])
        """Whether the elements of each tile follow one another in the array."""

    def run_around(self, element: int) -> tuple[TileIndex, range]:
        """The tile that holds an element, and all of its elements. For a contiguous grid."""
        axes = zip(self._strides, self._shape, self._offsets, self._extents, strict=True)
        index = tuple(
            (element // stride % size + offset) // extent for stride, size, offset, extent in axes
        )
        stop = self.last_element(index) + 1
        return index, range(stop - self.size(index), stop)

    def size(self, index: TileIndex) -> int:
        return math.prod(map(len, self.box(index)))

    def split(self, box: Box) -> list[list[Overlap]]:
        return list(map(split_axis, box, self._extents, self._offsets))

    def box(self, index: TileIndex) -> Box:
        return tuple(map(cell_range, index, self._extents, self._offsets, self._shape))

    def is_needed_for(self, index: TileIndex, within: tuple[slice, ...]) -> bool:
        """Whether this part of a tile reaches into all of its chunks, or half of a slab's."""
        share = 1.0
        for whole, part, axis in zip(self.box(index), within, self._axes, strict=True):
            shift, edge, sides = axis.chunk_offset, axis.chunk, (whole[part], whole)
            reached, total = ((s[-1] + shift) // edge - (s[0] + shift) // edge + 1 for s in sides)
            share *= reached / total
        return share >= (0.5 if self.is_slab else 1)

    def number(self, index: TileIndex) -> int:
        number = 0
        for position, count in zip(index, self._counts, strict=True):
            number = number * count + position
        return number

    def index(self, number: int) -> TileIndex:
        index = []
        for count in reversed(self._counts):
            number, position = divmod(number, count)
            index.append(position)
        return tuple(reversed(index))

    def last_element(self, index: TileIndex) -> int:
        box = self.box(index)
        return sum(part[-1] * stride for part, stride in zip(box, self._strides, strict=True))

    def next_needed(self, index: TileIndex, element: int) -> int:
        """The tile's first element at or after `element`, for a tile later than that element's."""
        total, same_so_far = 0, True
        for part, stride, size in zip(self.box(index), self._strides, self._shape, strict=True):
            here = element // stride % size
            same_so_far = same_so_far and here in part
            total += (here if same_so_far else part.start) * stride
        return total
