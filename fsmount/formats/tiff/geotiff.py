"""GeoTIFF: a BigTIFF of uncompressed tiles, band by band, with north at the top and overviews.

Which way the rows run, and what the first directory says, is known only once the coordinates have
been read. Neither changes the size: the directory has room for the most that it could say.
"""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fsmount.formats import limits
from fsmount.formats.hyperstack import Hyperstack
from fsmount.formats.layout import Content, Layout, Literal, NotOfferedError, round_up
from fsmount.formats.tiff import geo_keys, ifd, pyramid
from fsmount.formats.tiff.geo_bands import MOST_BANDS, Bands
from fsmount.formats.tiff.ifd import ASCII, BIG, LONG, LONG8, SHORT, Tags, TagValues
from fsmount.formats.tiff.tiled import Arrangement, Tiles
from fsmount.store.arrays import Array, Box, Role
from fsmount.store.arrays.georeference import Georeference, Transform
from fsmount.store.arrays.views import index, values
from fsmount.store.conventions.geo.grid import Grid
from fsmount.store.drivers.files.tiff.gdal_bands import GDAL_METADATA, GDAL_NODATA
from fsmount.store.errors import MetadataError
from fsmount.store.kv.values import Bytes
from fsmount.store.location import derive_key

# GDAL before 3.7 reads int8 as unsigned.
_DTYPES = ("uint8", "int16", "uint16", "int32", "uint32", "float32", "float64", "int64", "uint64")
_MOST_TILES = 2**28 - 1
_SUGGESTED_EDGE = 1 << 16
_COLOURS = (["red", "green", "blue"], ["band=1", "band=2", "band=3"])


def is_map(array: Array) -> bool:
    return array.description.georeference is not None


def grid_that_fits(array: Array) -> tuple[np.dtype, Grid]:
    limits.require_elements(array)
    try:
        grid = Grid.of(array.description)
    except MetadataError as error:
        raise NotOfferedError(str(error)) from None
    if grid.stated.crs is None:
        raise NotOfferedError("it has a transform, but no CRS")
    dtype = limits.file_dtype(array, (*_DTYPES, "complex64", "complex128"), "GeoTIFF")
    limits.require_lengths([*grid.axes.values()], limits.INT32_MAX, "GeoTIFF")
    if (bands := Bands(array.description)).count > MOST_BANDS:
        longest = max(bands.axes, key=lambda axis: axis.size)
        view = limits.crops([longest], max(1, MOST_BANDS * longest.size // bands.count))
        raise NotOfferedError(f"GeoTIFF has at most {MOST_BANDS} bands", view)
    stack = _stack(array, grid)
    if Tiles(_Level(stack, stack), dtype).count > _MOST_TILES:
        view = limits.crops(stack.axes("YX"), _SUGGESTED_EDGE)
        raise NotOfferedError("TIFF readers cannot index that many tiles", view)
    return dtype, grid


def layout(array: Array) -> Layout:
    dtype, grid = grid_that_fits(array)
    array = values.with_one_missing_value(array)
    full = _stack(array, grid)
    levels = [
        Tiles(_Level(level.stack, full, level.block), dtype)
        for level in pyramid.levels(full)
        if Bands(level.stack.array.description).count == full.planes
    ]
    head = _Head(array, grid, levels, dtype)
    arranged = head.arrangement
    segments = arranged.segments([_Turned(tiles, head) for tiles in levels])
    reads = [*head.reads, *(tiles.level.stack.array for tiles in levels[1:])]
    file = Layout(head, Literal(head.overviews + head.digest), *segments, also_reads=reads)
    file.bypasses_page_cache = arranged.is_huge
    return file


def place_of(array: Array) -> Georeference:
    """What its file states. Reads the coordinates."""
    grid = Grid.of(array.description)
    return Georeference(grid.stated.crs, transform=_north_up(grid)[0])


def _north_up(grid: Grid) -> tuple[Transform, str]:
    """With the letters of the axes that must be flipped for it."""
    found = grid.on_map()
    columns, rows = found.a < 0, found.e > 0
    turned = found.flipped(grid.x.size, grid.y.size, columns=columns, rows=rows)
    return turned, "X" * columns + "Y" * rows


class _BandStack(Hyperstack):
    """Only Y and X have roles, and each plane of the other axes is a band."""

    @property
    def planes(self) -> int:
        return math.prod(self.array.shape) // self.size("Y") // self.size("X")


@dataclass(frozen=True)
class _Level(pyramid.TiffLevel):
    def box(self, plane: int, rows: range, columns: range) -> Box:
        shape, positions = self.stack.array.shape, self.stack.positions
        wanted = {positions[r]: part for r, part in (("Y", rows), ("X", columns)) if r in positions}
        for axis in reversed(range(len(shape))):
            if axis not in wanted:
                plane, at = divmod(plane, shape[axis])
                wanted[axis] = range(at, at + 1)
        return tuple(wanted[axis] for axis in range(len(shape)))


def _stack(array: Array, grid: Grid) -> _BandStack:
    return _BandStack(array, {letter.upper(): at for letter, at in grid.positions.items()})


def _turned(stack: Hyperstack, letters: str) -> Hyperstack:
    axes = [stack.positions[letter] for letter in letters if letter in stack.positions]
    return replace(stack, array=functools.reduce(index.flip, axes, stack.array))


class _Known(NamedTuple):
    directory: bytes
    backward_letters: str


class _Head:
    """The header and the first directory."""

    def __init__(self, array: Array, grid: Grid, levels: list[Tiles], dtype: np.dtype) -> None:
        self._array, self._grid, self._levels, self._dtype = array, grid, levels, dtype
        self._bands = Bands(array.description)
        self.reads = [*grid.reads, *self._bands.reads]
        self._sources = array.origin.sources.union(*(each.origin.sources for each in self.reads))
        nowhere = Arrangement(levels, 0, counts_planes=True)
        sizes = [len(BIG.directory(self._tags(at, nowhere), 0, 0)) for at in range(len(levels))]
        later = geo_keys.MOST_BYTES + self._bands.most_bytes
        self.size = round_up(len(BIG.header) + sizes[0] + later, 8)
        *starts, end = itertools.accumulate(sizes[1:], initial=self.size)
        # A file's identity comes from its literal bytes, and must change with its neighbours' say.
        self.digest = derive_key(grid.stated.crs, grid.stated.transform).encode()
        self.arrangement = Arrangement(levels, end + len(self.digest), counts_planes=True)
        self.overviews = b"".join(
            BIG.directory(self._tags(at, self.arrangement), start, following)
            for at, (start, following) in enumerate(itertools.pairwise([*starts, 0]), 1)
        )

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes | None:
        known = self.known(wait=wait)
        return known and known.directory[start:stop].ljust(stop - start, b"\0")

    def known(self, *, wait: bool) -> _Known | None:
        engine = self._array.engine
        not_before = engine.not_before(self._sources)
        if not wait:
            return engine.cache.get_nowait(self._key, not_before=not_before)
        return engine.cache.get(
            self._key, self._learn, not_before=not_before, size=lambda known: len(known.directory)
        )

    @functools.cached_property
    def _key(self) -> tuple[str, str]:
        described = self._array.description
        stated = described.axes, described.dropped, described.georeference, described.attributes
        return "geotiff", derive_key(self._array.key, *stated, self.size)

    def _learn(self) -> _Known:
        grid, bands = self._grid, self._bands
        assert grid.stated.crs
        transform, letters = _north_up(grid)
        tags = self._tags(0, self.arrangement) | geo_keys.tags(grid.stated.crs, transform)
        descriptions = bands.descriptions()
        tags[GDAL_METADATA] = ASCII, bands.document(descriptions)
        is_colour = self._dtype == np.uint8 and any(a.role is Role.CHANNEL for a in bands.axes)
        if is_colour and [name.lower() for name in descriptions] in _COLOURS:
            tags[262] = SHORT, [2]
            del tags[338]
        directory = BIG.directory(tags, len(BIG.header), self.size if self.overviews else 0)
        assert len(BIG.header + directory) <= self.size
        return _Known(BIG.header + directory, letters)

    def _tags(self, number: int, arranged: Arrangement) -> Tags:
        tiles, bands = self._levels[number], self._bands.count
        stack = tiles.level.stack
        tags = ifd.image_tags(stack.size("Y"), stack.size("X"), bands, self._dtype)
        tags[254] = LONG, [int(number > 0)]  # a reduced copy
        tags[262], tags[284] = (SHORT, [1]), (SHORT, [2 if bands > 1 else 1])  # grey, band by band
        tags[322], tags[323] = (LONG, [tiles.width]), (LONG, [tiles.height])
        if tiles.count == 1:
            tags |= {324: (LONG8, [arranged.starts[number]]), 325: (LONG8, [tiles.tile_bytes])}
        else:
            tags[324] = LONG8, TagValues(tiles.count, arranged.tables[2 * number + 1])
            tags[325] = LONG8, TagValues(tiles.count, arranged.tables[2 * number])
        if bands > 1:
            tags[338] = SHORT, [0] * (bands - 1)  # extra samples, none of which is alpha
        if (missing := nodata_of(self._array)) is not None:
            tags[GDAL_NODATA] = ASCII, f"{missing.item()!r}\0".encode()
        return tags


def nodata_of(array: Array) -> np.generic | None:
    """All that CF counts as missing is shown as this."""
    missing = values.with_one_missing_value(array).description.missing_value
    return np.float64("nan") if missing is None and array.dtype.kind == "f" else missing


class _Turned:
    """A level's tiles, whichever way they turn out to run."""

    def __init__(self, tiles: Tiles, head: _Head) -> None:
        self.size, self._head = tiles.size, head
        self._by_letters = {"": tiles}

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes | None:
        if (known := self._head.known(wait=wait)) is None:
            return None
        if (letters := known.backward_letters) not in self._by_letters:
            tiles = self._by_letters[""]
            level = replace(tiles.level, stack=_turned(tiles.level.stack, letters))
            self._by_letters.setdefault(letters, Tiles(level, tiles.dtype))
        content: Content = self._by_letters[letters]
        return content.read(start, stop, wait=wait)
