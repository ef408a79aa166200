"""OME-BigTIFF: uncompressed tiles, a directory for each plane, coarser levels in its SubIFDs."""

import itertools
from fractions import Fraction

import numpy as np

from fsmount.formats import limits
from fsmount.formats.calibration import MICRONS, spacing_in
from fsmount.formats.hyperstack import Hyperstack, as_slide
from fsmount.formats.layout import Content, Layout, NotOfferedError
from fsmount.formats.tiff import ifd, imagej_metadata, ome_xml, pyramid
from fsmount.formats.tiff.ifd import ASCII, IFD8, LONG, RATIONAL, SHORT, Tags
from fsmount.formats.tiff.tiled import Arrangement, Tiles
from fsmount.store.arrays import Array
from fsmount.store.conventions.stated import Annotations

_SUB_IFDS = 330
# A Java array of one plane's tile addresses must stay under 2 GiB.
_MOST_TILES_PER_PLANE = 2**28 - 1
_SUGGESTED_EDGE = 1 << 20
_MICRONS_PER_CENTIMETRE = 10_000


def layout(array: Array, annotations: Annotations | None = None) -> Layout:
    dtype, stack = stack_that_fits(array)
    levels = [Tiles(level, dtype) for level in pyramid.levels(stack)]
    first_tags = imagej_metadata.block_tags(annotations or {})
    first_tags[270] = (ASCII, ome_xml.document(stack, dtype) + b"\0")
    directories = _Directories(levels, dtype, first_tags)

    # No part's size depends on an address, so they are measured first and addressed after.
    arranged = Arrangement(levels, directories.size())
    segments = [*directories.chain(arranged.tables, arranged.starts), *arranged.segments(levels)]
    file = Layout(*segments, also_reads=[tiles.level.stack.array for tiles in levels[1:]])
    file.bypasses_page_cache = arranged.is_huge
    return file


def stack_that_fits(array: Array) -> tuple[np.dtype, Hyperstack]:
    dtype = limits.file_dtype(array, ome_xml.PIXEL_TYPES, "OME-TIFF")
    stack = as_slide(array)
    _check_size(stack, dtype)
    array.coarser_levels()  # they are part of the file, and may be unreadable
    return dtype, stack


def _check_size(stack: Hyperstack, dtype: np.dtype) -> None:
    limits.require_lengths(stack.axes("YX"), limits.INT32_MAX, "OME-TIFF")
    if stack.planes > limits.INT32_MAX:
        view = limits.crops(stack.axes("TZC"), 1000)
        raise NotOfferedError("OME-TIFF cannot count that many planes", view)
    if Tiles(pyramid.TiffLevel(stack, stack), dtype).per_plane > _MOST_TILES_PER_PLANE:
        view = limits.crops(stack.axes("YX"), _SUGGESTED_EDGE)
        raise NotOfferedError("TIFF readers cannot index that many tiles in a plane", view)


class _Directories:
    def __init__(self, levels: list[Tiles], dtype: np.dtype, first_tags: Tags) -> None:
        self._levels = levels
        self._first_tags = first_tags
        self._tags = [level_tags(tiles, dtype) for tiles in levels]
        self._planes = levels[0].level.full.planes

    def size(self) -> int:
        nowhere = [0] * len(self._levels)
        return sum(segment.size for segment in self.chain(2 * nowhere, nowhere))

    def chain(self, tables: list[int], starts: list[int]) -> list[Content]:
        """`tables` has each level's byte counts, then its offsets; `starts`, its first tile."""

        def tags_of(number: int, plane: int) -> Tags:
            own = tables[2 * number : 2 * number + 2]
            return self._tags[number] | self._levels[number].tags(plane, starts[number], *own)

        coarser = range(1, len(self._levels))
        sizes = [len(ifd.BIG.directory(tags_of(number, 0), 0, 0)) for number in coarser]

        def pack(plane: int, address: int, following: int) -> bytes:
            tags = tags_of(0, plane)
            if plane == 0:
                tags |= self._first_tags
            if not coarser:
                return ifd.BIG.directory(tags, address, following)
            tags[_SUB_IFDS] = (IFD8, [0] * len(coarser))
            first = address + len(ifd.BIG.directory(tags, 0, 0))
            places = list(itertools.accumulate(sizes[:-1], initial=first))
            tags[_SUB_IFDS] = (IFD8, places)
            return ifd.BIG.directory(tags, address, following) + b"".join(
                ifd.BIG.directory(tags_of(number, plane), place, 0)
                for number, place in zip(coarser, places, strict=True)
            )

        return ifd.BIG.chain(self._planes, pack)


def level_tags(tiles: Tiles, dtype: np.dtype) -> Tags:
    stack = tiles.level.stack
    tags = ifd.image_tags(stack.size("Y"), stack.size("X"), stack.size("S"), dtype)
    tags[254] = (LONG, [int(stack is not tiles.level.full)])  # a reduced copy
    tags[284] = (SHORT, [1])  # samples are interleaved
    tags[322], tags[323] = (LONG, [tiles.width]), (LONG, [tiles.height])
    x, y = _pixels_per_centimetre(stack, "X"), _pixels_per_centimetre(stack, "Y")
    if x and y:
        tags |= {282: (RATIONAL, x), 283: (RATIONAL, y), 296: (SHORT, [3])}
    return tags


def _pixels_per_centimetre(stack: Hyperstack, role: str) -> tuple[int, int] | None:
    """For readers that know TIFF but not OME."""
    found = spacing_in(MICRONS, stack.axis(role))
    density = _MICRONS_PER_CENTIMETRE / found.step if found else 0.0
    if not 1e-6 < density < limits.INT32_MAX:
        return None
    fraction = Fraction(density).limit_denominator(int(limits.INT32_MAX / max(density, 1)))
    return fraction.numerator, fraction.denominator
