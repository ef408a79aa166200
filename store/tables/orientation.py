"""Turning an image the way that its EXIF or XMP data says, as viewers do."""

import struct
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL import Image

UPRIGHT = 1
_TAG = 0x0112
# Whether rows and columns change places, and then the step along each.
_TURNS = {
    UPRIGHT: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_PNG_CHUNK = struct.Struct(">I4s")
_PNG_HEADER_BYTES, _PNG_END_BYTES = 33, 12
_PNG_KEYWORDS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")
_JPEG_APP1, _JPEG_SCAN = 0xE1, 0xDA


def may_be_turned(cell: bytes) -> bool:
    """Of a PNG or JPEG: whether it has notes that could say so. Far quicker than reading them."""
    return _jpeg_may_say(cell) if cell[0] == 0xFF else _png_may_say(cell)


def _png_may_say(cell: bytes) -> bool:
    position, last = _PNG_HEADER_BYTES, len(cell) - _PNG_END_BYTES - _PNG_CHUNK.size
    while position <= last:
        length, kind = _PNG_CHUNK.unpack_from(cell, position)
        if kind == b"eXIf" or (kind[2:] == b"Xt" and cell.startswith(_PNG_KEYWORDS, position + 8)):
            return True
        position += length + 12
    return False


def _jpeg_may_say(cell: bytes) -> bool:
    position, last = 2, len(cell) - 4
    while position <= last and cell[position] == 0xFF:
        if (marker := cell[position + 1]) in (_JPEG_APP1, _JPEG_SCAN, 0xFF):
            return marker != _JPEG_SCAN
        position += 2 + (cell[position + 2] << 8 | cell[position + 3])
    return True


def orientation_of(image: "Image.Image", cell: bytes) -> int:
    """What is left to do: Pillow turns a TIFF by itself."""
    if image.format == "TIFF" or (image.format == "PNG" and not _png_may_say(cell)):
        return UPRIGHT
    try:
        found = image.getexif().get(_TAG)
    except (SyntaxError, ValueError, struct.error):  # damaged notes do not spoil the pixels
        return UPRIGHT
    return int(found) if found in _TURNS else UPRIGHT


def turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation == UPRIGHT:
        return pixels
    swaps, down, across = _TURNS[orientation]
    return (pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across].copy()


def turned_shape(shape: tuple[int, ...], orientation: int) -> tuple[int, ...]:
    return (shape[1], shape[0], *shape[2:]) if _TURNS[orientation][0] else shape
