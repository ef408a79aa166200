"""The TIFF that ImageJ opens fastest: classic, uncompressed, a strip a plane, planes back to back.

ImageJ reads only the first directory, so past 4 GiB that is the only one, and the file ends at
its last pixel. Smaller files have the whole chain, for other readers. All metadata comes first.
"""

import numpy as np

from fsmount.formats.hyperstack import Hyperstack, as_hyperstack
from fsmount.formats.layout import Layout, NotOfferedError, Pixels, padding, round_up
from fsmount.formats.limits import crops
from fsmount.formats.tiff import imagej_metadata
from fsmount.formats.tiff.ifd import ASCII, CLASSIC, LONG, RATIONAL, SHORT, Tags, image_tags
from fsmount.formats.tiff.tiled import PAGE, READ_AHEAD_REACH
from fsmount.store.arrays import Array
from fsmount.store.arrays.views.values import exact
from fsmount.store.conventions.stated import Annotations

ROLE_ORDER = "TZCYXS"

# ImageJ reads int8 as unsigned and 32-bit integers through float32, and refuses 64-bit types.
_FILE_DTYPES = {
    "bool": "u1",
    "uint8": "u1",
    "int8": "<i2",
    "int16": "<i2",
    "uint16": "<u2",
    "float16": "<f4",
    "float32": "<f4",
}
# At 2 GiB ImageJ's offsets overflow, and it silently shows the wrong plane.
_PLANE_LIMIT = 1 << 31
_SUGGESTED_EDGE = 8192
_CLASSIC_LIMIT = 1 << 32


def layout(array: Array, annotations: Annotations | None = None) -> Layout:
    stack = stack_that_fits(array)
    return _layout(stack, np.dtype(_FILE_DTYPES[array.dtype.name]), annotations)


def layout_in_any_type(array: Array, annotations: Annotations | None) -> Layout:
    """For values that came from a TIFF, even if ImageJ itself could not hold them."""
    if array.dtype.name in _FILE_DTYPES or array.dtype.kind not in "iuf":
        return layout(array, annotations)
    stack = as_hyperstack(array)
    if _plane_elements(stack) * array.dtype.itemsize >= _PLANE_LIMIT:
        raise NotOfferedError("a plane of this kind of TIFF is smaller than 2 GiB")
    return _layout(stack, array.dtype, annotations)


def _layout(stack: Hyperstack, dtype: np.dtype, annotations: Annotations | None) -> Layout:
    pixels = Pixels(exact(stack.ordered(ROLE_ORDER), dtype))
    plane_bytes = pixels.size // stack.planes
    tags = _plane_tags(stack, pixels.dtype, plane_bytes)
    first_tags = tags | {270: (ASCII, imagej_metadata.description(stack))}
    first_tags |= imagej_metadata.colour_map_tags(stack)
    blocks = imagej_metadata.channel_blocks(stack) | dict(annotations or {})
    first_tags |= imagej_metadata.block_tags(blocks | imagej_metadata.property_blocks(stack))

    def directories(count: int, pixel_start: int) -> Layout:
        def pack(plane: int, address: int, following: int) -> bytes:
            strip: Tags = {273: (LONG, [pixel_start + plane * plane_bytes])}
            return CLASSIC.directory((tags if plane else first_tags) | strip, address, following)

        return Layout(*CLASSIC.chain(count, pack))

    count = stack.planes
    pixel_start = _pixel_start(directories(count, 0).size, pixels)
    if pixel_start + pixels.size >= _CLASSIC_LIMIT:
        count, pixel_start = 1, _pixel_start(directories(1, 0).size, pixels)
    metadata = directories(count, pixel_start)
    return Layout(*metadata.segments, padding(pixel_start - metadata.size), pixels)


def stack_that_fits(array: Array) -> Hyperstack:
    if array.dtype.kind not in "biufc":
        raise NotOfferedError(f"TIFF cannot hold {array.dtype} values")
    reasons, views, cast = [], [], None
    if array.dtype.name in _FILE_DTYPES:
        itemsize = np.dtype(_FILE_DTYPES[array.dtype.name]).itemsize
    else:
        # Integers may be ids, whatever the metadata says, and a cast would merge those.
        of_others = "exact_uint16" if array.description.is_label else "as_float32"
        cast = "relabel" if array.dtype.kind in "iu" else of_others
        itemsize = 2 if array.description.is_label else 4
        reasons.append(f"ImageJ cannot hold {array.dtype} values exactly")
    try:
        stack = as_hyperstack(array)
    except NotOfferedError as refusal:
        if refusal.view and cast:
            refusal.view += f"/{cast}"
        raise
    if _plane_elements(stack) * itemsize >= _PLANE_LIMIT:
        reasons.append("ImageJ cannot hold a plane of 2 GiB or more")
        views.append(crops(stack.axes("YX"), _SUGGESTED_EDGE))
    if stack.planes >= _PLANE_LIMIT:
        reasons.append("ImageJ cannot count that many planes")
        views.append(crops(stack.axes("TZC"), 100))
    if reasons:
        view = "/".join(filter(None, [*views, cast]))
        raise NotOfferedError("; ".join(reasons), view, listed=cast)
    return stack


def holds_planes_of(stack: Hyperstack) -> bool:
    dtype = _FILE_DTYPES.get(stack.array.dtype.name)
    return dtype is not None and _plane_elements(stack) * np.dtype(dtype).itemsize < _PLANE_LIMIT


def _plane_elements(stack: Hyperstack) -> int:
    return stack.size("Y") * stack.size("X") * stack.size("S")


def _pixel_start(metadata_end: int, pixels: Pixels) -> int:
    """Past the kernel's read-ahead, so that looking at a large file's header fetches no chunk."""
    gap = min(max(pixels.size // 16, 3 * PAGE), READ_AHEAD_REACH)
    return round_up(metadata_end + gap, PAGE)


def _plane_tags(stack: Hyperstack, dtype: np.dtype, plane_bytes: int) -> Tags:
    return image_tags(stack.size("Y"), stack.size("X"), stack.size("S"), dtype) | {
        278: (LONG, [stack.size("Y")]),
        279: (LONG, [plane_bytes]),
        282: (RATIONAL, imagej_metadata.resolution(stack.axis("X"))),
        283: (RATIONAL, imagej_metadata.resolution(stack.axis("Y"))),
        296: (SHORT, [1]),  # the unit is in the description
    }
