"""What the first directory of a TIFF shows, while the rest is still being written.

Writers add pages and then patch the description, so what it states may be only part of the shape.
"""

import json
import math
import struct
from collections import Counter
from typing import Any

import numpy as np

from fsmount.formats.first_bytes import Outline
from fsmount.formats.hyperstack import Hyperstack
from fsmount.formats.saved_file import wrong_shape
from fsmount.formats.spool import IncompleteError, Spool
from fsmount.formats.tiff.chain import directories, require_signature
from fsmount.formats.tiff.opening import opened
from fsmount.formats.tiff.saved_series import is_shifted, stack_of, usual_orders
from fsmount.store.arrays import Array
from fsmount.store.drivers.files.tiff import header
from fsmount.store.drivers.files.tiff.gdal_bands import GDAL_METADATA, GDAL_NODATA
from fsmount.store.drivers.files.tiff.pages import is_by_libtiff


def outline(spool: Spool, array: Array) -> Outline | None:
    if spool.size >= 4:
        require_signature(spool)
    if not (directory := next(directories(spool), None)):
        return None
    try:
        with opened(spool) as tiff:
            page = tiff.pages.first
            if page.dtype is None or not page.size or page.is_reduced:
                return None
            fields = tiff.imagej_metadata or {}
            planes = _stated_planes(page, fields)
            shape = [*planes, *page.shape]
            is_final = header.is_by_imagej(fields)
            if not (_may_be_map(page, array) or _may_fit(page, shape, stack_of(array), is_final)):
                raise wrong_shape([size for size in shape if size > 1], array)
            dtype, values = np.dtype(page.dtype).newbyteorder(tiff.byteorder), range(0)
            if is_shifted(fields, dtype.newbyteorder("<")):
                dtype = np.dtype("i2")
            elif page.is_final and page.dataoffsets[0] and not _may_be_recoded(page, array):
                size = page.nbytes * (math.prod(planes) if _is_one_run(tiff, fields) else 1)
                values = range(page.dataoffsets[0], page.dataoffsets[0] + size)
            return Outline(directory, dtype, values)
    except IncompleteError:
        return None


def _is_one_run(tiff: Any, fields: dict[str, Any]) -> bool:
    """ImageJ and tifffile write planes back to back. Bio-Formats puts directories between them."""
    page, shape = tiff.pages.first, tiff.tiff
    start = page.dataoffsets[0]
    if not (page.is_shaped or fields.get("ImageJ")) or page.offset > start:
        return False
    tiff.filehandle.seek(page.offset + shape.tagnosize + len(page.tags) * shape.tagsize)
    (following,) = struct.unpack(shape.offsetformat, tiff.filehandle.read(shape.offsetsize))
    return not start <= following < start + 2 * page.nbytes


def _stated_planes(page: Any, fields: dict[str, Any]) -> list[int]:
    """The sizes of the axes along which pages follow one another."""
    if is_by_libtiff(page):  # its description may be another file's
        return []
    try:
        if page.is_shaped:
            shape = [
                int(size) for size in json.loads(page.shaped_description)["shape"] if size != 1
            ]
            own = [size for size in page.shape if size != 1]
            count = len(shape) - len(own)
            return shape[:count] if shape[count:] == own else []
        if page.samplesperpixel > 1:  # which may be counted among the channels, or not
            return []
        sizes = [int(fields.get(name, 1)) for name in ("frames", "slices", "channels")]
        if not header.is_by_imagej(fields):  # one that appends planes will count again
            return sizes if max(sizes) > 1 and math.prod(sizes) == fields.get("images") else []
        return sizes if max(sizes) > 1 else [int(fields.get("images", 1))]
    except (ValueError, TypeError, LookupError):
        return []


def _may_be_map(page: Any, array: Array) -> bool:
    """A GeoTIFF has all other axes as its bands."""
    described = array.description
    sides = [axis.size for axis in (*described.axes, *described.dropped) if axis.lattice]
    is_alike = sorted(sides) == sorted((page.imagelength, page.imagewidth))
    return is_alike and page.size in (math.prod(sides), math.prod(array.shape))


def _may_be_recoded(page: Any, array: Array) -> bool:
    """Then its numbers are not those that will be stored."""
    packing = {
        "scale_factor",
        "add_offset",
        "scales",
        "offsets",
    } & array.description.attributes.keys()
    is_marked = packing or GDAL_NODATA in page.tags or GDAL_METADATA in page.tags
    return bool(array.description.georeference and is_marked)


def _may_fit(page: Any, shape: list[int], stack: Hyperstack, is_final: bool) -> bool:
    sizes = stack.array.shape
    stated, wanted = (Counter(size for size in each if size > 1) for each in (shape, sizes))
    if stated - wanted:
        return False
    if page.samplesperpixel > 1 or 1 in page.shape:
        return True
    if is_final and stated != wanted and math.prod(shape) > page.size:
        return False
    plane = page.shape[:: -1 if header.is_transposed(page) else 1]
    planes = {tuple(sizes[axis] for axis in order[-2:]) for order in usual_orders(stack)}
    return plane in planes or plane == (stack.size("Y"), stack.size("X"))
