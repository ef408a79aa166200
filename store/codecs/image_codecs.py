"""The codecs of imagecodecs that Zarr arrays name, each held to a limit on what it decodes.

They are not registered with numcodecs, which would believe any size that a chunk states. Only
those are offered that decode into a buffer of ours, or that keep the size of their input, and
that survive damaged input.
"""

import inspect
import math
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numcodecs.compat import ensure_contiguous_ndarray

from fsmount.store.codecs import png
from fsmount.store.codecs.compression import check_limit, decompressor
from fsmount.store.errors import CorruptDataError, MetadataError

PREFIX = "imagecodecs_"
STREAMS = {
    *("aec", "blosc", "blosc2", "brotli", "bz2", "checksum", "deflate", "lz4", "lz4f", "lz4h5"),
    *("lzf", "lzfse", "lzma", "lzw", "packbits", "snappy", "szip", "zlib", "zlibng", "zopfli"),
    "zstd",
}
"""From bytes to bytes."""
FILTERS = {"bitorder", "delta", "quantize", "xor"}
"""From an array to one of the same shape and type."""
_SHUFFLES = {"bitshuffle", "byteshuffle", "floatpred"}
_IMAGES = {
    *("avif", "bmp", "gif", "jpeg", "jpeg2k", "jpegls", "jpegxl", "jpegxr", "lerc"),
    *("ljpeg", "png", "qoi", "spng", "tiff", "webp"),
}
_SHORT_FLOATS = {"bfloat16", "float24"}
_ARRAYS = {*_SHORT_FLOATS, "rcomp", "zfp"}
_SAME_STREAMS = {"zlibng": "zlib", "zopfli": "zlib"} | {
    name: name for name in ("blosc", "bz2", "lzma", "zlib", "zstd")
}
_JPEGS, _JPEG_END = {"jpeg", "jpegls", "ljpeg"}, re.compile(rb"\xff\xd9")
_JPEG2000_SIZE = re.compile(rb"\xff\x4f\xff\x51.{4}(.{16}).{16}(.{2})", re.DOTALL)
_AVIF_SIZE = re.compile(rb"ispe\0{4}(.{8})", re.DOTALL)


class ImageCodec:
    """`shape` and `dtype` are those of the array that it is given, if it is given one."""

    def __init__(
        self, name: str, settings: Mapping[str, Any], shape: Sequence[int], dtype: np.dtype
    ) -> None:
        from imagecodecs import numcodecs as wrappers

        self._name, self._shape, self._dtype = name.removeprefix(PREFIX), tuple(shape), dtype
        if self._name not in STREAMS | FILTERS | _SHUFFLES | _IMAGES | _ARRAYS:
            raise MetadataError(
                f"the codec {name} cannot be decoded within limits; "
                "rewrite the array with zarr-python and another codec"
            )
        wrapper = getattr(wrappers, self._name.capitalize())
        self._codec = wrapper(**self._arguments(inspect.signature(wrapper).parameters, settings))
        self._bounded = decompressor({"id": _SAME_STREAMS.get(self._name)})
        self._is_scan = bool(settings.get("header"))  # which the codec wraps in a JPEG
        self.is_image = self._name in _IMAGES

    def encode(self, data: Any) -> Any:
        if self._name in STREAMS:
            data = ensure_contiguous_ndarray(data).view("u1")
        return self._codec.encode(data)

    def decode(self, data: Any, limit: int) -> Any:
        data = memoryview(ensure_contiguous_ndarray(data).view("u1"))
        if self._bounded:
            return self._bounded(data, limit)
        if self._name == "lzw":
            return _lzw(data, math.prod(self._shape) * self._dtype.itemsize)
        if self._name in STREAMS:  # some stop in silence when the buffer is full
            decoded = self._codec.decode(data, np.empty(limit + 1, np.uint8))
            check_limit(len(decoded), limit)
            return decoded
        if self._name in FILTERS | _SHUFFLES | _SHORT_FLOATS:
            return self._codec.decode(data)
        if _stated_pixels(self._name, data) > math.prod(self._shape):
            raise CorruptDataError("its image is larger than a chunk")
        if self._name in _JPEGS and not self._is_scan and not _JPEG_END.search(data[-64:]):
            raise CorruptDataError("the JPEG is cut short")  # its decoder would make up the rest
        if self._name == "png":
            png.verify(bytes(data))
        # The decoder refuses a buffer whose shape or type is not that of the chunk.
        out = np.zeros(self._shape, self._dtype)
        if self._name == "jpeg2k" and (planar := _is_planar(data, self._shape)) is not None:
            return type(self._codec)(planar=planar).decode(data, out)
        return self._codec.decode(data, out)

    def _arguments(self, taken: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
        """Zarr v3 leaves out what follows from the chunk. Releases differ in encoders' options."""
        given = {name: value for name, value in settings.items() if value is not None}
        if (unknown := given.keys() - taken.keys()) and self._name not in _IMAGES:
            raise MetadataError(f"{PREFIX}{self._name} has the unknown setting {min(unknown)}")
        if self._name in _ARRAYS and math.prod(given.get("shape", ())) > math.prod(self._shape):
            raise MetadataError(f"{PREFIX}{self._name} states a shape larger than a chunk")
        implied = {"shape": self._shape, "dtype": self._dtype.str}
        arguments = {
            name: value
            for name, value in implied.items()
            if name in taken and (self._name in FILTERS or _is_required(taken[name]))
        }
        return arguments | {n: v for n, v in given.items() if n in taken and n != "numthreads"}


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty


def _stated_pixels(name: str, data: memoryview) -> int:
    """For the decoders that fill a buffer of their own before they look at ours."""
    if name == "jpeg2k" and (shape := _jpeg2000_shape(data)):
        return math.prod(shape[:2])
    if name == "avif" and (found := _AVIF_SIZE.search(data)):
        return math.prod(struct.unpack(">2I", found[1]))
    place = {"png": 16, "qoi": 4}.get(name)
    return math.prod(struct.unpack_from(">2I", data, place)) if place else 0


def _jpeg2000_shape(data: memoryview) -> tuple[int, int, int] | None:
    """Height, width and components."""
    if not (found := _JPEG2000_SIZE.search(data)):
        return None
    right, bottom, left, top, components = struct.unpack(">4IH", found[1] + found[2])
    return bottom - top, right - left, components


def _is_planar(data: memoryview, chunk: Sequence[int]) -> bool | None:
    """Whether a JPEG 2000 chunk's components come first. None if its shape does not tell.

    The stream does not say, and imagecodecs' encoders and decoders each have their own guess.
    """
    if not (shape := _jpeg2000_shape(data)):
        return None
    wanted, last, first = (
        [size for size in each if size > 1] for each in (chunk, shape, (shape[2], *shape[:2]))
    )
    return None if (wanted == first) == (wanted == last) else wanted == first


def _lzw(data: memoryview, size: int) -> np.ndarray:
    """Through libtiff, as imagecodecs' own decoder can crash if it is given a buffer."""
    import imagecodecs

    def strip_of(width: int) -> np.ndarray:
        tags = {256: width, 257: 1, 258: 8, 259: 5, 262: 1, 273: 98, 279: len(data)}
        entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
        return imagecodecs.tiff_decode(b"II*\0\x08\0\0\0\x07\0" + entries + bytes(4) + data)

    try:
        strip_of(size + 1)
    except imagecodecs.TiffError:
        return strip_of(size)
    raise CorruptDataError(f"it expands to more than the {size} bytes expected")
