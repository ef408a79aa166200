"""A pyramidal TIFF of one picture, with each level in the main chain of directories.

OpenSlide's generic reader walks only that chain, and takes each tiled directory that is marked as
a reduced copy. OME-TIFF wants levels in SubIFDs and only planes in the chain, hence a second file.
"""

import contextlib
import itertools

import numpy as np

from fsmount.formats import limits
from fsmount.formats.hyperstack import Hyperstack, as_slide
from fsmount.formats.layout import Layout, Literal, NotOfferedError
from fsmount.formats.tiff import ifd, ome_tiff, pyramid
from fsmount.formats.tiff.tiled import TILE_UNIT, Arrangement, Tiles
from fsmount.store.arrays import Array, Role

_BYTE = np.dtype("u1")


def is_slide(array: Array) -> bool:
    """Whether it is one colour picture that is large enough to have levels."""
    if array.dtype == _BYTE and any(a.role is Role.CHANNEL for a in array.description.axes):
        with contextlib.suppress(NotOfferedError):
            stack = as_slide(array)
            is_large = max(map(stack.size, "YX")) > pyramid.SMALLEST_EDGE
            return is_large and stack.planes == 1 and stack.size("S") == 3
    return False


def stack_that_fits(array: Array) -> Hyperstack:
    if array.dtype != _BYTE:
        view = "as_uint8" if array.dtype.kind in "biuf" else None
        raise NotOfferedError("OpenSlide gives 8 bits for each colour", view)
    _, stack = ome_tiff.stack_that_fits(array)
    if stack.planes > 1:
        others = [axis for axis in stack.axes("TZC") if axis.size > 1]
        raise NotOfferedError("a slide is one grey or RGB picture", limits.first_positions(others))
    if not _holds_a_tile(stack):
        raise NotOfferedError(f"OpenSlide misreads a picture of under {TILE_UNIT} pixels a side")
    return stack


def layout(array: Array) -> Layout:
    wanted = (each for each in pyramid.levels(stack_that_fits(array)) if _holds_a_tile(each.stack))
    levels = [Tiles(level, _BYTE, stays_within=True) for level in wanted]

    def directories(tables: list[int], starts: list[int]) -> bytes:
        tags = [
            ome_tiff.level_tags(tiles, _BYTE) | tiles.tags(0, start, *tables[2 * n : 2 * n + 2])
            for n, (tiles, start) in enumerate(zip(levels, starts, strict=True))
        ]
        sizes = (len(ifd.BIG.directory(each, 0, 0)) for each in tags[:-1])
        places = list(itertools.accumulate(sizes, initial=len(ifd.BIG.header)))
        return ifd.BIG.header + b"".join(map(ifd.BIG.directory, tags, places, [*places[1:], 0]))

    nowhere = [0] * len(levels)
    arranged = Arrangement(levels, len(directories(2 * nowhere, nowhere)))
    header = Literal(directories(arranged.tables, arranged.starts))
    coarser = [tiles.level.stack.array for tiles in levels[1:]]
    file = Layout(header, *arranged.segments(levels), also_reads=coarser)
    file.bypasses_page_cache = arranged.is_huge
    return file


def _holds_a_tile(stack: Hyperstack) -> bool:
    return min(map(stack.size, "YX")) >= TILE_UNIT
