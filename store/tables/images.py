"""The pixels of an encoded image, as Pillow gives them.

Pillow spends longer in Python than in decoding a small image, so the commonest kinds go straight
to a C library. Whatever those have a complaint about is left to Pillow.
"""

import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import simplejpeg

from fsmount.store.codecs import png
from fsmount.store.tables.orientation import (
    UPRIGHT,
    may_be_turned,
    orientation_of,
    turned,
    turned_shape,
)

if TYPE_CHECKING:
    from PIL import Image

Form = tuple[tuple[int, ...], np.dtype]

MODE_KEY = b"fsmount.image_mode"
"""In the field of a Hugging Face image column: Pillow's mode for its images, or empty for any."""

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF")
_JPEG_COLOURS = ("Gray", "YCbCr")
_PLAIN_MODES = {(): "L", (3,): "RGB", (4,): "RGBA"}
_JPEG_START = b"\xff\xd8\xff"
_COMPLAINTS = (ValueError, KeyError, RuntimeError)
_BITS_PER_SAMPLE, _SAMPLES_PER_PIXEL = 258, 277


@dataclass(frozen=True)
class Decoding:
    is_upright: bool = False
    """EXIF's orientation is applied."""
    mode: str | None = None
    """As under `MODE_KEY`. With None, an image of which Pillow would drop a part is refused."""


AS_STORED = Decoding()


def decode(cell: bytes, decoding: Decoding) -> np.ndarray:
    if plain := decode_plain([cell], decoding):
        return plain[0]
    image = _open(cell, decoding)
    image.load()
    if decoding.mode and decoding.mode != image.mode:
        pixels = np.asarray(image.convert(decoding.mode))
    elif _is_deep_colour(image, cell) and not decoding.mode:
        pixels = _deep_colour(cell)
    else:
        pixels = np.asarray(image)
    return turned(pixels, orientation_of(image, cell)) if decoding.is_upright else pixels


def decode_plain(cells: Sequence[bytes], decoding: Decoding = AS_STORED) -> list[np.ndarray] | None:
    """Contiguous, writable pixels for every cell. None unless all are of the commonest kinds."""
    decoded = png.decode_plain([cell for cell in cells if not cell.startswith(_JPEG_START)])
    if decoded is not None and len(decoded) < len(cells):
        decoded = _with_jpegs(cells, iter(decoded))
    if decoded is None or decoding == AS_STORED:
        return decoded
    if decoding.mode and any(_PLAIN_MODES[pixels.shape[2:]] != decoding.mode for pixels in decoded):
        return None
    try:
        for number in itertools.compress(range(len(cells)), map(may_be_turned, cells)):
            decoded[number] = turned(decoded[number], _plain_orientation(cells[number], decoding))
    except (OSError, SyntaxError, ValueError):
        return None
    return decoded


def form(cell: bytes, decoding: Decoding) -> Form:
    from PIL import ImageMode

    plain = _plain_shape(cell)
    if plain and decoding.mode in (None, "", _PLAIN_MODES[plain[2:]]):
        return turned_shape(plain, _plain_orientation(cell, decoding)), np.dtype(np.uint8)
    image = _open(cell, decoding)
    if _is_deep_colour(image, cell):
        pixels = decode(cell, decoding)
        return pixels.shape, pixels.dtype
    mode = ImageMode.getmode(decoding.mode or image.mode)
    bands = (len(mode.bands),) if len(mode.bands) > 1 else ()
    orientation = orientation_of(image, cell) if decoding.is_upright else UPRIGHT
    shape = turned_shape((image.height, image.width, *bands), orientation)
    return shape, np.dtype(mode.typestr).newbyteorder("<")


def _with_jpegs(cells: Sequence[bytes], pngs: Iterator[np.ndarray]) -> list[np.ndarray] | None:
    decoded = []
    for cell in cells:
        pixels = _plain_jpeg(cell) if cell.startswith(_JPEG_START) else next(pngs)
        if pixels is None:
            return None
        decoded.append(pixels)
    return decoded


def _plain_orientation(cell: bytes, decoding: Decoding) -> int:
    if not (decoding.is_upright and may_be_turned(cell)):
        return UPRIGHT
    return orientation_of(_open(cell, decoding), cell)


def _plain_shape(cell: bytes) -> tuple[int, ...] | None:
    if not cell.startswith(_JPEG_START):
        return png.plain_shape(cell)
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(cell, strict=True)
    except _COMPLAINTS:
        return None
    if colours not in _JPEG_COLOURS or height * width > png.MOST_PIXELS:
        return None
    return (height, width) if colours == "Gray" else (height, width, 3)


def _plain_jpeg(cell: bytes) -> np.ndarray | None:
    if (shape := _plain_shape(cell)) is None:
        return None
    try:
        pixels = simplejpeg.decode_jpeg(cell, "RGB" if shape[2:] else "GRAY", strict=True)
    except _COMPLAINTS:
        return None
    return pixels.reshape(shape)


def _open(cell: bytes, decoding: Decoding) -> "Image.Image":
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(cell), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(str(error)) from None
    if image.format in ("TIFF", "GIF") and decoding.mode is None and _loses_values(image):
        raise ValueError("it has several pages, or channels that only its own file holds exactly")
    return image


def _loses_values(image: Any) -> bool:
    tags, bands = getattr(image, "tag_v2", {}), len(image.getbands())
    is_cut = bands > 1 and max(tags.get(_BITS_PER_SAMPLE, (8,))) > 8
    return bool(image.is_animated or is_cut or tags.get(_SAMPLES_PER_PIXEL, 1) > bands)


def _is_deep_colour(image: "Image.Image", cell: bytes) -> bool:
    return image.format == "PNG" and cell[24] == 16 and cell[25] != 0


def _deep_colour(cell: bytes) -> np.ndarray:
    try:
        return png.decode_deep_colour(cell)
    except RuntimeError as error:
        raise ValueError(f"it is a damaged .png ({error})") from None
