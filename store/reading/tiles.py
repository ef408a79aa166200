"""How an array is cut up for a reader who goes through it in C order.

A tile is a run of whole chunks, a few megabytes long. Tiles grow along the fastest axis first and
are numbered in C order, which is the order in which a sequential reader first needs them. Where a
whole slab (one layer of chunks) fits in memory, that is the tile: it lies in the order of the
file, so a read is a slice and no copy. A computed array, or a remote one with large planes, keeps
small tiles, so that a short read costs little and one slow chunk holds up little else.

Where chunks run across the file's order, as in a transpose of planes, each read would need a
sliver of thousands of tiles. Such an array is read in bands: stretches of the file, sized by bytes.
"""

import math
from collections.abc import Sequence

from fsmount.store.arrays import Array, Box
from fsmount.store.arrays.selection import Overlap, boxes_of_run, cell_range, split_axis
from fsmount.store.location import derive_key
from fsmount.store.runtime.engine import MIB

TileIndex = tuple[int, ...]

_TILE_BYTES, _BAND_BYTES = 8 * MIB, 64 * MIB
# The kernel reads about this far ahead, and so into every chunk of such a layer anyway.
_WIDEST_REMOTE_SLAB_BYTES = 4 * MIB
_MOST_CHUNKS_PER_TILE = 256
_MOST_CHUNKS_PER_SLAB = 4096
# Bands pay once the tiles under a read are this many times its size.
_MOST_TILE_BYTES_PER_BYTE = 256


class Grid:
    """Boxes of one size that cover an array."""

    is_slab = False
    """Each is a long stretch of the file, which is made in a buffer of its own."""
    is_cheap = True
    """Each is little more than a copy of what it is made from."""
    weight: int
    """Roughly the memory that making one takes."""

    def __init__(self, array: Array, extents: Sequence[int], offsets: Sequence[int]) -> None:
        self._array, self._shape = array, array.shape
        self._extents, self._offsets = extents, offsets
        self.key = derive_key(array.key, extents, offsets)
        """Two routes to one view can estimate its chunk grid differently."""
        grid = zip(self._shape, offsets, extents, strict=True)
        self._counts = [-(-(size + offset) // extent) for size, offset, extent in grid]
        self.count = math.prod(self._counts)
        self._strides = [math.prod(self._shape[axis + 1 :]) for axis in range(len(extents))]
        sides = [min(pair) for pair in zip(extents, self._shape, strict=True)]
        first = next((n for n, side in enumerate(sides) if side > 1), len(extents))
        self.is_contiguous = all(count == 1 for count in self._counts[first + 1 :])
        """Whether the elements of each box follow one another in the array."""
        self.box_bytes = math.prod(sides) * array.dtype.itemsize
        self.layer_bytes = self.box_bytes * math.prod(self._counts[first + 1 :])

    def is_needed_for(self, index: TileIndex, within: tuple[slice, ...]) -> bool:
        """Whether reading this part of a box costs so much that all of it should be made."""
        box = self.box(index)
        part = tuple(side[at] for side, at in zip(box, within, strict=True))
        return 8 * self._array.cost(part).chunks >= self._array.cost(box).chunks

    def run_around(self, element: int) -> tuple[TileIndex, range]:
        """The box that holds an element, and all of its elements. For a contiguous grid."""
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

    def count_under(self, box: Box) -> int:
        sides = zip(box, self._offsets, self._extents, strict=True)
        return math.prod((s[-1] + shift) // n - (s[0] + shift) // n + 1 for s, shift, n in sides)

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
        """The box's first element at or after `element`, for a box later than that element's."""
        total, same_so_far = 0, True
        for part, stride, size in zip(self.box(index), self._strides, self._shape, strict=True):
            here = element // stride % size
            same_so_far = same_so_far and here in part
            total += (here if same_so_far else part.start) * stride
        return total


class TileGrid(Grid):
    def __init__(self, array: Array, *, for_bands: bool = False) -> None:
        axes, engine = array.working_axes, array.engine
        self._target = _band_bytes(array) if for_bands else min(_TILE_BYTES, engine.memory // 32)
        # The cost of a whole cell sizes the tiles. A crop can cut the first, so take the second.
        cell = tuple(
            cell_range(int(axis.chunk_count > 2), axis.chunk, axis.chunk_offset, axis.size)
            for axis in axes
        )
        cost = array.cost(cell)
        cell_bytes = math.prod(min(axis.chunk, axis.size) for axis in axes) * array.dtype.itemsize
        cell_weight = max(cell_bytes, cost.chunks * cost.chunk_bytes, 1)
        most = _MOST_CHUNKS_PER_SLAB if for_bands else _MOST_CHUNKS_PER_TILE
        room = max(1, min(self._target // cell_weight, most))
        self.is_cheap = cell_weight <= 2 * cell_bytes
        thick_axes = (n for n, axis in enumerate(axes) if min(axis.chunk, axis.size) > 1)
        thick = next(thick_axes, len(axes))
        slab_cells = math.prod(axis.chunk_count for axis in axes[thick + 1 :])
        plane_bytes = math.prod(array.shape[thick + 1 :]) * array.dtype.itemsize
        is_wide = array.origin.is_remote and plane_bytes > _WIDEST_REMOTE_SLAB_BYTES
        self.is_slab = (
            self.is_cheap
            and not (is_wide or array.origin.is_computed or for_bands)
            and room < slab_cells <= _MOST_CHUNKS_PER_SLAB
            and slab_cells * cell_bytes <= engine.largest_slab
        )
        # One request brings a shard's part of a layer, so a remote tile holds whole ones.
        units = [
            min(axis.chunks_per_shard, axis.chunk_count) if position > thick else 1
            for position, axis in enumerate(axes)
        ]
        if (
            self.is_slab
            or not array.origin.is_remote
            or math.prod(units) * cell_weight > engine.memory // 32
        ):
            units = [1] * len(axes)
        room = slab_cells if self.is_slab else max(1, room // math.prod(units))
        extents, cells = [axis.chunk for axis in axes], 1
        for position in reversed(range(len(axes))):
            count = -(-axes[position].chunk_count // units[position])
            taken = -(-count // -(-count // room))  # equal shares, each within `room`
            extents[position] *= taken * units[position]
            cells *= taken * units[position]
            room = room // taken if taken == count else 1
        super().__init__(array, extents, [axis.chunk_offset for axis in axes])
        self.weight = max(cells * cell_bytes, min(cells * cell_weight, self._target), 1)

    @property
    def runs_across(self) -> bool:
        """Whether the array's chunks run across the order of its file."""
        itemsize = max(self._array.dtype.itemsize, 1)
        elements = min(max(min(MIB, self._target // 4) // itemsize, 1), math.prod(self._shape))
        tiles = max(map(self.count_under, boxes_of_run(self._shape, 0, elements)))
        return (
            tiles > 2 and tiles * self.box_bytes > _MOST_TILE_BYTES_PER_BYTE * elements * itemsize
        )

    def is_needed_for(self, index: TileIndex, within: tuple[slice, ...]) -> bool:
        """Whether this part of a tile reaches into all of its chunks, or half of a slab's."""
        share, axes = 1.0, self._array.description.axes
        for whole, part, axis in zip(self.box(index), within, axes, strict=True):
            shift, edge, sides = axis.chunk_offset, axis.chunk, (whole[part], whole)
            reached, total = ((s[-1] + shift) // edge - (s[0] + shift) // edge + 1 for s in sides)
            share *= reached / total
        return share >= (0.5 if self.is_slab else 1)


class BandGrid(Grid):
    is_slab = True

    def __init__(self, array: Array) -> None:
        extents, room = [], max(1, _band_bytes(array) // max(array.dtype.itemsize, 1))
        for size in reversed(array.shape):
            extents.append(min(size, room))
            room = max(1, room // size)
        super().__init__(array, extents[::-1], [0] * len(extents))
        self.weight = self.box_bytes


def _band_bytes(array: Array) -> int:
    return min(array.engine.largest_slab, _BAND_BYTES)
