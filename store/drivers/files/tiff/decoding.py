"""Decoding a strip or a tile, into no more memory than its page says that it needs."""

import functools
import math
import struct
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import imagecodecs
import numpy as np
import tifffile

from fsmount.store.codecs import compression
from fsmount.store.codecs.image_codecs import ImageCodec
from fsmount.store.drivers.files.tiff import coding as codes
from fsmount.store.drivers.files.tiff.coding import Coding
from fsmount.store.errors import CorruptDataError

T = TypeVar("T")
Shape = tuple[int, ...]

_FLOAT_PREDICTORS = (3, 34894, 34895)


def decode(coding: Coding, data: Any, inside: Shape, jpeg_tables: bytes | None) -> np.ndarray:
    """The part of a segment that is `inside` the page: depth, height, width and samples."""
    # Writers differ in whether they pad a segment at the edge, or its rows, or nothing.
    full = coding.segment
    shapes = [full, (*inside[:2], *full[2:]), inside] if coding.is_tiled else [inside, full]
    shapes = [*dict.fromkeys(shapes)]
    if coding.are_bits_reversed:
        data = imagecodecs.bitorder_decode(data)
    if coding.compression in codes.IMAGES:
        values = _first(shapes, lambda shape: _image(coding, data, shape, jpeg_tables))
    elif coding.compression == codes.LERC:
        values = _first(shapes, lambda shape: _lerc(coding, data, shape))
    elif coding.compression in codes.EERS:
        bits = dict(coding.settings)["bits"]
        values = imagecodecs.eer_decode(data, (shapes[0][1], shapes[0][2]), *bits).reshape(
            shapes[0]
        )
    elif coding.compression in (codes.LZW, *codes.FAXES):
        # libtiff stops when it has enough, so part of a tile could pass for a narrower one.
        shapes = [shape for shape in shapes if shape[2] == full[2]]
        values = _first(shapes, lambda shape: _values(coding, _libtiff(coding, data, shape), shape))
    else:
        plain = _decompress(coding, data)
        fitting = [shape for shape in shapes if coding.stored_bytes(shape) == len(plain)]
        values = _values(coding, plain, (*fitting, shapes[0])[0])
    return values[tuple(map(slice, inside))]


def _first(shapes: Iterable[Shape], attempt: Callable[[Shape], T]) -> T:
    failures = []
    for shape in shapes:
        try:
            return attempt(shape)
        except (ValueError, RuntimeError) as error:  # each codec's own error is the latter
            failures.append(error)
    raise failures[0]


def _decompress(coding: Coding, data: Any) -> Any:
    size = coding.stored_bytes(coding.segment)
    if coding.compression == codes.RAW:
        return data
    if coding.compression == codes.PACKBITS:
        return imagecodecs.packbits_decode(data, out=np.empty(size, np.uint8).data)
    if (name := codes.STREAMS[coding.compression]) == "zlib":
        return imagecodecs.deflate_decode(data, out=np.empty(size, np.uint8).data)
    return (compression.unzstd if name == "zstd" else compression.unxz)(data, size)


def _libtiff(coding: Coding, data: Any, shape: Shape) -> np.ndarray:
    """As the only strip of a TIFF, since imagecodecs' own LZW decoder can crash on damaged data."""
    rows, is_fax = shape[0] * shape[1], coding.compression in codes.FAXES
    width = shape[2] if is_fax else coding.stored_bytes(shape) // rows
    tags = {256: width, 257: rows, 258: 1 if is_fax else 8, 259: coding.compression, 262: 1}
    tags |= {273: 0, 278: rows, 279: len(data)}
    tags |= {292: dict(coding.settings)["options"]} if coding.compression == 3 else {}
    tags[273] = 14 + 12 * len(tags)
    entries = (struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = struct.pack("<4sIH", b"II*\0", 8, len(tags))
    try:
        found = imagecodecs.tiff_decode(b"".join([start, *entries, bytes(4), data]))
    except imagecodecs.TiffError:
        raise ValueError(f"the {coding.name} data of a strip or tile is damaged") from None
    return np.packbits(found.reshape(rows, width), axis=1).ravel() if is_fax else found.ravel()


def _values(coding: Coding, plain: Any, shape: Shape) -> np.ndarray:
    if len(plain) < (size := coding.stored_bytes(shape)):
        raise CorruptDataError(f"a strip or tile has {len(plain)} of its {size} bytes")
    stored, dtype = np.frombuffer(plain, np.uint8, size), coding.dtype.newbyteorder("<")
    if not coding.has_whole_values:
        values = _widened(coding, stored, shape).astype(dtype, copy=False).reshape(shape)
        if coding.predictor == 1:
            return values
        return imagecodecs.delta_decode(values, axis=-2) & (2**coding.bits - 1)  # type: ignore[operator]
    if coding.predictor == 1:
        return stored.view(coding.dtype).astype(dtype, copy=False).reshape(shape)
    undo = tifffile.TIFF.UNPREDICTORS[coding.predictor]
    if coding.predictor in _FLOAT_PREDICTORS:  # whose bytes are in one order in any file
        return undo(stored.view(dtype).reshape(shape), axis=-2)
    # Differences are of the bits, also those of a float.
    whole = np.dtype(f"<u{min(dtype.itemsize, 8)}")
    bits = stored.view(coding.dtype).astype(dtype, copy=False).reshape(shape).view(whole)
    return undo(bits, axis=-2).view(dtype)


def _widened(coding: Coding, stored: Any, shape: Shape) -> np.ndarray:
    """Of samples that are packed into fewer bits than their type has."""
    order = coding.dtype.str[0]
    if isinstance(coding.bits, tuple):
        return tifffile.tifffile.unpack_rgb(stored.tobytes(), f"{order}u1", coding.bits)
    if coding.sample_format == codes.COMPLEX_INTEGER:
        parts = stored.view(f"{order}i{coding.bits // 16}").astype(f"f{coding.dtype.itemsize // 2}")
        return parts.view(coding.dtype.newbyteorder("="))
    if coding.dtype.kind == "f":
        return imagecodecs.float24_decode(stored, byteorder=order)  # type: ignore[arg-type]
    dtype = coding.dtype.newbyteorder("=")
    return imagecodecs.packints_decode(stored, dtype, coding.bits, runlen=shape[2] * shape[3])


def _picture(shape: Shape) -> Shape:
    """As a codec has it."""
    depth, height, width, samples = shape
    return (depth * height, width, samples)[: 2 + (samples > 1)]


def _image(coding: Coding, data: Any, shape: Shape, jpeg_tables: bytes | None) -> np.ndarray:
    return _image_codec(coding, shape, jpeg_tables).decode(data, 0).reshape(shape)


@functools.lru_cache(64)
def _image_codec(coding: Coding, shape: Shape, jpeg_tables: bytes | None) -> ImageCodec:
    settings = dict(coding.settings, tables=jpeg_tables)
    dtype = coding.dtype.newbyteorder("<")
    return ImageCodec(codes.IMAGES[coding.compression], settings, _picture(shape), dtype)


def _lerc(coding: Coding, data: Any, shape: Shape) -> np.ndarray:
    """libtiff leaves out each NaN, and marks it in a mask."""
    values = np.zeros(_picture(shape), coding.dtype.newbyteorder("<"))
    if unwrap := compression.decompressor({"id": dict(coding.settings)["outer"]}):
        data = unwrap(data, 2 * values.nbytes + 4096)
    if not bytes(data[:9]).startswith((b"Lerc2 ", b"CntZImage")):  # or imagecodecs would unwrap it
        raise CorruptDataError("a strip or tile is no LERC data")
    _, is_valid = imagecodecs.lerc_decode(data, masks=True, out=values)
    if is_valid is not None and values.dtype.kind == "f":
        values.reshape(math.prod(shape[:3]), -1)[~is_valid.ravel()] = np.nan
    return values.reshape(shape)
