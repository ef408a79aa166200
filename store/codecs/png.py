"""PNG, where Pillow is too slow or loses bits (https://www.w3.org/TR/png-3/)."""

import io
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import imagecodecs
import numpy as np
from isal.isal_zlib import crc32

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
_SAMPLES = {colours: samples for samples, colours in _COLOUR_TYPES.items()}
_START = struct.Struct(">12x4sIIBB")
MOST_PIXELS = 1 << 26  # below Pillow's limit, so that it alone refuses an image
_MOST_PIXELS_TOGETHER = 96 * 96


def wrap(height: int, width: int, samples: int, stream: bytes) -> bytes:
    """An 8-bit image around a zlib stream of its rows."""
    return _header(height, width, samples) + _chunk(b"IDAT", stream) + _END


def decode_plain(png: bytes) -> np.ndarray | None:
    """None unless it is 8-bit grey, RGB or RGBA."""
    if _plain_shape(png) and _is_intact_and_unkeyed(png):
        return imagecodecs.spng_decode(png)
    return None


def decode_together(pngs: Sequence[bytes]) -> list[np.ndarray] | None:
    """Small, plain images of one size, as one tall image. None if they need a call each.

    A call costs more than unfiltering such an image. A blank row before each image stands for
    the zeros that the filters assume above its first row.
    """
    shape = _plain_shape(pngs[0])
    if shape is None or shape[0] * shape[1] > _MOST_PIXELS_TOGETHER:
        return None
    height, width, samples = shape
    header, blank = _header(*shape), bytes(1 + width * samples)
    start = len(header) + 8
    rows: list[Any] = []
    for png in pngs:
        stream = png[start : -4 - len(_END)]
        if not (png.startswith(header + len(stream).to_bytes(4) + b"IDAT") and png.endswith(_END)):
            return None
        rows += blank, imagecodecs.deflate_decode(stream, out=height * len(blank))
        if len(rows[-1]) != height * len(blank):
            return None
    stream = zlib.compress(b"".join(rows), 0)
    tall = imagecodecs.spng_decode(wrap(len(pngs) * (1 + height), width, samples, stream))
    return [image[1:].copy() for image in tall.reshape(len(pngs), -1, *tall.shape[1:])]


def decode_deep_colour(png: bytes) -> np.ndarray:
    """Pillow would cut 16-bit colour down to 8 bits."""
    from PIL import Image

    # libpng can corrupt memory when it meets a damaged file, so Pillow goes first.
    Image.open(io.BytesIO(png), formats=["PNG"]).verify()
    Image.open(io.BytesIO(png), formats=["PNG"]).load()
    return imagecodecs.png_decode(png)


def _plain_shape(png: bytes) -> tuple[int, int, int] | None:
    if len(png) < _START.size or not png.startswith(SIGNATURE):
        return None
    kind, width, height, depth, colours = _START.unpack_from(png)
    is_plain = (kind, depth) == (b"IHDR", 8) and colours in _SAMPLES
    if is_plain and 0 < height * width <= MOST_PIXELS:
        return height, width, _SAMPLES[colours]
    return None


def _is_intact_and_unkeyed(png: bytes) -> bool:
    """libspng returns pixels before it has checked their last chunk, and may make tRNS alpha."""
    view, start = memoryview(png), len(SIGNATURE)
    while start < len(png):
        end = start + 8 + int.from_bytes(view[start : start + 4])
        chunk = view[start + 4 : end]
        if bytes(chunk[:4]) == b"tRNS" or crc32(chunk).to_bytes(4) != view[end : end + 4]:
            return False
        start = end + 4
    return True


def _header(height: int, width: int, samples: int) -> bytes:
    fields = struct.pack(">II5B", width, height, 8, _COLOUR_TYPES[samples], 0, 0, 0)
    return SIGNATURE + _chunk(b"IHDR", fields)


def _chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + crc32(data, crc32(kind)).to_bytes(4)


_END = _chunk(b"IEND", b"")
