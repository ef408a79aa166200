"""Which pages of a TIFF make up which images, where tifffile's own grouping misleads."""

import math
from typing import Any

_COUNTS = ("frames", "slices", "channels")
_PLANAR_CONFIGURATION = 284
_MOST_TRAILING_BYTES = 4  # a cloud-optimised GeoTIFF repeats the end of each tile
_GUESSED_KINDS = ("generic", "shaped", "uniform")


def all_series(tiff: Any) -> list[Any]:
    """tifffile takes any image of half the size for a reduced copy, whatever the file says."""
    if (tiff.imagej_metadata or tiff.is_shaped) and _has_foreign_description(tiff):
        tiff.is_imagej = tiff.is_shaped = False  # it has parsed the calibration, and keeps that
    return [
        level
        for series in tiff.series
        for level in series.levels
        if level is series or not (level.keyframe.is_reduced or level.keyframe.is_subifd)
    ]


def pyramids(tiff: Any) -> list[list[Any]]:
    """Each image's levels, finest first. tifffile groups only those of one steady factor."""
    found: list[list[Any]] = []
    heads = {id(series) for series in all_series(tiff)}
    for series in tiff.series:
        if series.kind not in _GUESSED_KINDS:  # a slide's format says which its levels are
            found.append(series.levels)
            continue
        for level in series.levels:
            candidates = found if id(level) not in heads or level.keyframe.is_reduced else []
            if above := [each for each in candidates if _is_reduced_from(each[0], level)]:
                max(above, key=lambda each: _precedence(each[0], level)).append(level)
            else:
                found.append([level])
    return [[first, *sorted(rest, key=lambda each: -each.size)] for first, *rest in found]


def _precedence(full: Any, level: Any) -> tuple[bool, int]:
    """A reduced copy belongs to the last image before it."""
    return full.keyframe.treeindex < level.keyframe.treeindex, full.keyframe.treeindex[0]


def _is_reduced_from(full: Any, level: Any) -> bool:
    def others(series: Any) -> tuple[Any, ...]:
        sizes = zip(series.axes, series.shape, strict=True)
        kept = [None if letter in "YX" else size for letter, size in sizes]
        return kept, series.dtype, series.keyframe.is_mask

    (height, width), (rows, columns) = (each.keyframe.shaped[2:4] for each in (full, level))
    is_smaller = rows <= height and columns <= width and (rows, columns) != (height, width)
    is_in_proportion = abs(rows * width - columns * height) <= width + height
    return is_smaller and is_in_proportion and others(full) == others(level)


def has_unknown_end(tiff: Any) -> bool:
    """Whether the file has bytes after all that its directories account for."""
    return tiff.filehandle.size > _last_known_byte(tiff) + _MOST_TRAILING_BYTES


def is_by_libtiff(page: Any) -> bool:
    """Only it says how the samples of a pixel are arranged when there is just one."""
    return page.samplesperpixel == 1 and _PLANAR_CONFIGURATION in page.tags


def _has_foreign_description(tiff: Any) -> bool:
    """GDAL and libvips pass on their input's, though they write one plane and perhaps overviews.

    Until Bio-Formats has written its XML, the first image's stands for all of them.
    """
    if tiff.pages.is_multipage:
        fields = tiff.imagej_metadata or {}
        stated = max(fields.get("images", 1), math.prod(fields.get(name, 1) for name in _COUNTS))
        return bool(fields) and (tiff.pages.get(1).is_reduced or len(tiff.pages) > stated)
    return is_by_libtiff(tiff.pages.first) and not has_unknown_end(tiff)


def _last_known_byte(tiff: Any) -> int:
    ends, shape = [], tiff.tiff
    for page in (each.aspage() for each in tiff.pages):
        ends.append(
            page.offset + shape.tagnosize + len(page.tags) * shape.tagsize + shape.offsetsize
        )
        ends += [tag.valueoffset + tag.valuebytecount for tag in page.tags]
        ends += map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    return max(ends)
