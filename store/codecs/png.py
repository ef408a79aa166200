"""PNG, where Pillow is too slow or loses bits (https://www.w3.org/TR/png-3/)."""

import io
import struct
from collections.abc import Sequence

import imagecodecs
import numpy as np
from isal.isal_zlib import crc32

from fsmount.store.codecs import native

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
_SAMPLES = {colours: samples for samples, colours in _COLOUR_TYPES.items()}
_START = struct.Struct(">12x4sIIBB")
MOST_PIXELS = 1 << 26  # below Pillow's limit, so that it alone refuses an image


def wrap(height: int, width: int, samples: int, stream: bytes) -> bytes:
    """An 8-bit image around a zlib stream of its rows."""
    return _header(height, width, samples) + _chunk(b"IDAT", stream) + _END


def decode_plain(pngs: Sequence[bytes]) -> list[np.ndarray] | None:
    """None unless all are intact 8-bit grey, RGB or RGBA, without interlacing."""
    decoded = []
    for png in pngs:
        if (shape := plain_shape(png)) is None:
            return None
        decoded.append(np.empty(shape, np.uint8))
    return decoded if native.decode_pngs([*zip(pngs, decoded, strict=True)]) else None


def decode_deep_colour(png: bytes) -> np.ndarray:
    """Pillow would cut 16-bit colour down to 8 bits."""
    verify(png)
    return imagecodecs.png_decode(png)


def verify(png: bytes) -> None:
    """libpng can corrupt memory when it meets a damaged file, so Pillow goes first."""
    from PIL import Image

    Image.open(io.BytesIO(png), formats=["PNG"]).verify()
    Image.open(io.BytesIO(png), formats=["PNG"]).load()


def plain_shape(png: bytes) -> tuple[int, ...] | None:
    if len(png) < _START.size or not png.startswith(SIGNATURE):
        return None
    kind, width, height, depth, colours = _START.unpack_from(png)
    is_plain = (kind, depth) == (b"IHDR", 8) and colours in _SAMPLES
    if is_plain and 0 < height * width <= MOST_PIXELS:
        return (height, width, _SAMPLES[colours]) if colours else (height, width)
    return None


def _header(height: int, width: int, samples: int) -> bytes:
    fields = struct.pack(">II5B", width, height, 8, _COLOUR_TYPES[samples], 0, 0, 0)
    return SIGNATURE + _chunk(b"IHDR", fields)


def _chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + crc32(data, crc32(kind)).to_bytes(4)


_END = _chunk(b"IEND", b"")
