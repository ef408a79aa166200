"""One level of a pyramid as TIFF tiles: plane by plane, row by row, edge tiles at full size.

Tiles do not touch. The kernel takes a read that starts where another ended for a sequential one
and reads megabytes ahead, which would fetch chunks far from the window that a viewer shows.
So we read ahead ourselves, once a reader has really gone through a long run of tiles.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from fsmount.formats.layout import Content, Generated, padding, round_up
from fsmount.formats.tiff.ifd import LONG8, Tags, TagValues
from fsmount.formats.tiff.pyramid import TiffLevel
from fsmount.store.arrays import Axis
from fsmount.store.location import derive_key
from fsmount.store.reading.prefetcher import Prefetcher
from fsmount.store.runtime.cache import Keep
from fsmount.store.runtime.engine import MIB

PAGE = 4096
READ_AHEAD_REACH = 4 * MIB
"""How far past a program's read its own buffer and the kernel's read-ahead may go together."""

TILE_UNIT = 16  # TIFF's rule
_SHORTEST_EDGE, _USUAL_EDGE, _LONGEST_EDGE = 256, 512, 1024
_TILE_OFFSETS, _TILE_BYTE_COUNTS = 324, 325
_GAP = 2 * PAGE
_SEQUENTIAL_AFTER = 8 * MIB
_HUGE_PLANE_BYTES = 256 * MIB
_SMALLEST_GAP = 16 << 10


def tile_edge(axis: Axis | None) -> int:
    """Whole chunks or an even share of one, where TIFF allows it."""
    if axis is None:
        return TILE_UNIT
    aligned = math.lcm(axis.chunk, TILE_UNIT)
    if aligned <= _USUAL_EDGE:
        edge = _USUAL_EDGE // aligned * aligned
    else:
        edges = range(min(axis.chunk, _LONGEST_EDGE), _SHORTEST_EDGE - 1, -1)
        shares = (edge for edge in edges if edge % TILE_UNIT == 0 == axis.chunk % edge)
        edge = next(shares, _USUAL_EDGE if axis.chunk > _USUAL_EDGE else _SHORTEST_EDGE)
    return min(edge, round_up(axis.size, TILE_UNIT))


def _within(edge: int, size: int) -> int:
    return edge if edge <= size else round_up(-(-size // 2), TILE_UNIT)


class Tiles:
    def __init__(self, level: TiffLevel, dtype: np.dtype, *, stays_within: bool = False) -> None:
        stack = level.stack
        self.level = level
        self.height, self.width = tile_edge(stack.axis("Y")), tile_edge(stack.axis("X"))
        # OpenSlide, through libtiff, misreads a tile that outgrows its image.
        if stays_within or stack.axis("S"):
            self.height = _within(self.height, stack.size("Y"))
            self.width = _within(self.width, stack.size("X"))
        self._across = -(-stack.size("X") // self.width)
        self.per_plane = self._across * -(-stack.size("Y") // self.height)
        self.count = self.per_plane * level.full.planes
        self.tile_bytes = self.height * self.width * stack.size("S") * dtype.itemsize
        # The more that a computed tile costs, the further it keeps from its neighbours.
        gap = min(max(self.tile_bytes * level.block // 64, _GAP), READ_AHEAD_REACH)
        is_worth_a_gap = self.tile_bytes >= 8 * _GAP
        self.stride = round_up(self.tile_bytes + gap, PAGE) if is_worth_a_gap else self.tile_bytes
        self.size = self.count * self.stride

        self._array, self.dtype = stack.array, dtype
        full_axes = level.full.array.description.axes
        self._key = derive_key(stack.array.key, stack.positions, full_axes, dtype.str)

    @functools.cached_property
    def _prefetcher(self) -> Prefetcher:
        array = self._array
        return Prefetcher(
            array.engine,
            self._tile,
            lambda n: array.engine.cache.has(self._name(n), not_before=array.not_before()),
            count=self.count,
            weight=4 * self.tile_bytes,
            waits=array.origin.is_remote,
            sequential_after=_SEQUENTIAL_AFTER,
        )

    def tags(self, plane: int, start: int, byte_counts: int, offsets: int) -> Tags:
        """Where a plane's tiles are, given the addresses of the first tile and of the tables."""
        if (count := self.per_plane) == 1:
            return {
                _TILE_OFFSETS: (LONG8, [start + plane * self.stride]),
                _TILE_BYTE_COUNTS: (LONG8, [self.tile_bytes]),
            }
        return {
            _TILE_OFFSETS: (LONG8, TagValues(count, offsets + 8 * count * plane)),
            _TILE_BYTE_COUNTS: (LONG8, TagValues(count, byte_counts)),
        }

    def offsets(self, start: int) -> Content:
        """The table of every tile's address, given that of the first."""

        def render(begin: int, end: int) -> bytes:
            numbers = np.arange(begin // 8, -(-end // 8), dtype="<u8")
            return (start + numbers * self.stride).tobytes()[begin % 8 :][: end - begin]

        return Generated(8 * self.count, render, is_instant=True)

    def byte_counts(self, count: int) -> Content:
        """The table of that many tiles' sizes."""
        entry = self.tile_bytes.to_bytes(8, "little")

        def render(begin: int, end: int) -> bytes:
            return (entry * ((end - begin) // 8 + 2))[begin % 8 :][: end - begin]

        return Generated(8 * count, render, is_instant=True)

    def read(self, start: int, stop: int, *, wait: bool) -> memoryview | None:
        numbers = range((start - self.tile_bytes) // self.stride + 1, -(-stop // self.stride))
        engine, not_before = self._array.engine, self._array.not_before()
        tiles = {n: engine.cache.get_nowait(self._name(n), not_before=not_before) for n in numbers}
        missing = [number for number, tile in tiles.items() if tile is None]
        if missing and not wait:
            return None
        self._read_ahead(numbers)
        waits = self._array.origin.is_remote
        engine.workers.run_all(lambda n: tiles.update({n: self._tile(n)}), missing, waits=waits)
        result = np.zeros(stop - start, np.uint8)
        for number, tile in tiles.items():
            assert tile is not None
            at = number * self.stride - start
            part = tile[max(-at, 0) : len(result) - at]
            result[max(at, 0) :][: len(part)] = part
        return result.data

    def _name(self, number: int) -> Hashable:
        return self._key, self.height, self.width, number

    def _tile(self, number: int) -> np.ndarray:
        keep = Keep.OR_SPILL if self.level.block > 1 else Keep.IF_ROOM
        render, array = functools.partial(self._render, number), self._array
        return array.engine.cache.get(
            self._name(number), render, not_before=array.not_before(), keep=keep
        )

    def _render(self, number: int) -> np.ndarray:
        stack = self.level.stack
        plane, within = divmod(number, self.per_plane)
        down, across = divmod(within, self._across)
        rows = range(stack.size("Y"))[down * self.height :][: self.height]
        columns = range(stack.size("X"))[across * self.width :][: self.width]
        values = self._array.read(self.level.box(plane, rows, columns))
        in_plane = [stack.positions[role] for role in "YXS" if role in stack.positions]
        values = np.moveaxis(values, in_plane, range(len(in_plane)))
        tile = np.zeros((self.height, self.width, stack.size("S")), self.dtype)
        tile[: len(rows), : len(columns)] = values.reshape(len(rows), len(columns), -1)
        return tile.reshape(-1).view(np.uint8)

    def _read_ahead(self, numbers: range) -> None:
        if numbers and self.level.block == 1:
            stream = self._prefetcher.follow(
                numbers.start * self.stride, numbers.stop * self.stride
            )
            self._prefetcher.plan(stream, numbers[-1], lambda number: number * self.stride)


class Arrangement:
    """What follows a file's directories: the tables of each level, then the tiles of each.

    Gaps keep a reader of one part from fetching, through read-ahead, the chunks of the next.
    """

    def __init__(self, levels: Sequence[Tiles], start: int, *, counts_planes: bool = False) -> None:
        """Without `counts_planes`, all planes share the table of one plane's tile sizes."""
        self._levels, self._start = levels, start
        self._counts = [tiles.count if counts_planes else tiles.per_plane for tiles in levels]
        pairs = zip(self._counts, levels, strict=True)
        sizes = [8 * entries for count, tiles in pairs for entries in (count, tiles.count)]
        self.tables = list(itertools.accumulate(sizes, initial=round_up(start, 8)))
        """The address of each level's byte counts, then of its offsets."""
        self.starts: list[int] = []
        """Of each level's first tile."""
        end, gap = self.tables[-1], min(max(levels[0].size // 4, _SMALLEST_GAP), READ_AHEAD_REACH)
        for tiles in levels:
            self.starts.append(round_up(end + gap, PAGE))
            end = self.starts[-1] + tiles.size
        # Viewers read windows, and gaps do not stop the read-around of a mapping. Smaller images
        # keep the page cache, which makes walking thousands of directories ten times as fast.
        self.is_huge = levels[0].per_plane * levels[0].tile_bytes >= _HUGE_PLANE_BYTES

    def segments(self, pixels: Sequence[Content]) -> list[Content]:
        """`pixels` serve each level's tiles."""
        found: list[Content] = [padding(self.tables[0] - self._start)]
        for tiles, count, start in zip(self._levels, self._counts, self.starts, strict=True):
            found += [tiles.byte_counts(count), tiles.offsets(start)]
        end = self.tables[-1]
        for content, start in zip(pixels, self.starts, strict=True):
            found += [padding(start - end), content]
            end = start + content.size
        return found
