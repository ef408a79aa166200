"""The pixels of an encoded image, as Pillow gives them.

Pillow spends longer in Python than in decoding a small image, so the commonest kinds go straight
to a C library. Whatever those have a complaint about is left to Pillow.
"""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import simplejpeg

from fsmount.store.codecs import png

if TYPE_CHECKING:
    from PIL import Image

Form = tuple[tuple[int, ...], np.dtype]

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP")
_JPEG_COLOURS = {"Gray": "GRAY", "YCbCr": "RGB"}
_JPEG_START = b"\xff\xd8\xff"
_COMPLAINTS = (ValueError, KeyError, RuntimeError)


def decode(cell: bytes) -> np.ndarray:
    if plain := decode_plain([cell]):
        return plain[0]
    image = _open(cell)
    return _deep_colour(cell) if _is_deep_colour(image, cell) else np.asarray(image)


def decode_plain(cells: Sequence[bytes]) -> list[np.ndarray] | None:
    """Contiguous, writable pixels for every cell. None unless all are of the commonest kinds."""
    pngs = png.decode_plain([cell for cell in cells if not cell.startswith(_JPEG_START)])
    if pngs is None or len(pngs) == len(cells):
        return pngs
    decoded, others = [], iter(pngs)
    for cell in cells:
        pixels = _plain_jpeg(cell) if cell.startswith(_JPEG_START) else next(others)
        if pixels is None:
            return None
        decoded.append(pixels)
    return decoded


def form(cell: bytes) -> Form:
    from PIL import ImageMode

    image = _open(cell)
    if _is_deep_colour(image, cell):
        pixels = _deep_colour(cell)
        return pixels.shape, pixels.dtype
    mode = ImageMode.getmode(image.mode)
    bands = (len(mode.bands),) if len(mode.bands) > 1 else ()
    return (image.height, image.width, *bands), np.dtype(mode.typestr).newbyteorder("<")


def _plain_jpeg(cell: bytes) -> np.ndarray | None:
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(cell, strict=True)
        if colours not in _JPEG_COLOURS or height * width > png.MOST_PIXELS:
            return None
        pixels = simplejpeg.decode_jpeg(cell, _JPEG_COLOURS[colours], strict=True)
    except _COMPLAINTS:
        return None
    return pixels[..., 0] if colours == "Gray" else pixels


def _open(cell: bytes) -> "Image.Image":
    from PIL import Image

    try:
        return Image.open(io.BytesIO(cell), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(str(error)) from None


def _is_deep_colour(image: "Image.Image", cell: bytes) -> bool:
    return image.format == "PNG" and cell[24] == 16 and cell[25] != 0


def _deep_colour(cell: bytes) -> np.ndarray:
    try:
        return png.decode_deep_colour(cell)
    except RuntimeError as error:
        raise ValueError(f"it is a damaged .png ({error})") from None
