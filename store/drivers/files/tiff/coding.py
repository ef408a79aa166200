"""How a page's values are cut into strips or tiles, and how each of those segments is encoded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tifffile

from fsmount.store.errors import MetadataError

RAW, LZW, LERC, PACKBITS = 1, 5, 34887, 32773
FAXES, EERS = (2, 3, 4), (65000, 65001, 65002)
STREAMS = {8: "zlib", 32946: "zlib", 50013: "zlib", 34925: "lzma", 34926: "zstd", 50000: "zstd"}
IMAGES = {
    **dict.fromkeys((6, 7, 33007, 34892), "jpeg"),
    **dict.fromkeys((33003, 33004, 33005, 34712), "jpeg2k"),
    **dict.fromkeys((22610, 34934), "jpegxr"),
    **dict.fromkeys((34927, 50001), "webp"),
    **dict.fromkeys((50002, 52546), "jpegxl"),
    34933: "png",
}
COMPLEX_INTEGER = 5

_KNOWN = {RAW, LZW, LERC, PACKBITS, *FAXES, *EERS, *STREAMS, *IMAGES}
_SAMPLE_FORMAT, _T4_OPTIONS, _LERC_PARAMETERS = 339, 292, 50674
_OLD_JPEG = 6
_REWRITE = "gdal_translate or tiffcp may be able to rewrite it"


@dataclass(frozen=True)
class Coding:
    page: tuple[int, int, int, int, int]
    """Samples that lie apart, depth, height, width, and the samples of a pixel."""
    segment: tuple[int, int, int, int]
    """The last four of those."""
    is_tiled: bool
    compression: int
    predictor: int
    dtype: np.dtype
    """Of the values, in the file's byte order."""
    bits: int | tuple[int, ...]
    sample_format: int
    are_bits_reversed: bool
    settings: tuple[tuple[str, Any], ...]
    """Of its decoder."""

    def stored_bytes(self, shape: Sequence[int]) -> int:
        """Of a segment of that shape, before it is compressed. Each row starts a new byte."""
        depth, height, width, samples = shape
        pixel = sum(self.bits) if isinstance(self.bits, tuple) else self.bits * samples
        return depth * height * -(-width * pixel // 8)

    @property
    def row_bytes(self) -> int:
        return self.stored_bytes((1, 1, *self.segment[2:]))

    @property
    def per_page(self) -> int:
        sides = zip(self.page[1:], self.segment, strict=True)
        return self.page[0] * math.prod(-(-size // step) for size, step in sides)

    @property
    def has_whole_values(self) -> bool:
        """Whether a segment decompresses to the bytes of an array of `dtype`."""
        return self.bits == 8 * self.dtype.itemsize and self.sample_format != COMPLEX_INTEGER

    @property
    def has_raw_strips(self) -> bool:
        return self.compression == RAW and not self.is_tiled

    @property
    def name(self) -> str:
        return _compression_name(self.compression)

    def chunks_for(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """A grid whose cells, in C order, are the segments of one page after another.

        None unless `shape` ends in the page's own axes.
        """
        sides = [*zip(self.page[1:], self.segment, strict=True)][self.segment[0] == 1 :]
        left, chunks = [side for side in sides if side[0] > 1], []
        for size in reversed(shape):
            own, chunk = left.pop() if left and size > 1 else (size, 1)
            if own != size:
                return None
            chunks.append(chunk)
        return None if left else tuple(chunks[::-1])


def coding_of(page: Any) -> Coding:
    """Raises `MetadataError` for a page of tifffile's that cannot be decoded."""
    compression = int(page.compression)
    formats = np.ravel(page.tags.valueof(_SAMPLE_FORMAT, 1))[: page.samplesperpixel]
    if page.dtype is None or len(set(formats)) > 1:
        raise MetadataError(f"NumPy has no type for its samples of {page.bitspersample} bits")
    if compression not in _KNOWN or (compression in EERS and not page.parent.is_eer):
        raise MetadataError(f"{_compression_name(compression)} is not decoded; {_REWRITE}")
    if compression in FAXES and (page.bitspersample, page.shaped[-1]) != (1, 1):
        raise MetadataError("it has a fax's compression, and more than one bit for a pixel")
    if compression == _OLD_JPEG and not _has_whole_jpegs(page):
        raise MetadataError(f"its old-style JPEG strips are not decoded; {_REWRITE}")
    is_jpeg = IMAGES.get(compression) == "jpeg"
    if page.is_subsampled and (not is_jpeg or page.planarconfig == 2):
        raise MetadataError(f"subsampled colours are decoded only from JPEG; {_REWRITE}")
    is_picture = compression in (*IMAGES, *FAXES, *EERS)
    predictor = 1 if is_picture else int(page.predictor)
    tile = page.tiledepth, page.tilelength, page.tilewidth
    sides = tile if page.is_tiled else (1, page.rowsperstrip, page.imagewidth)
    if min(*page.shaped, *sides) < 1:
        raise MetadataError("its image, or each strip or tile of it, has no pixels")
    coding = Coding(
        page.shaped,
        (*sides, page.shaped[-1]),
        page.is_tiled,
        compression,
        predictor,
        np.dtype(page.dtype.str).newbyteorder(page.parent.byteorder),
        page.bitspersample,
        int(page.sampleformat),
        page.fillorder == 2 and compression not in (*IMAGES, *EERS),
        tuple(_settings(page).items()),
    )
    is_known = coding.has_whole_values and predictor in tifffile.TIFF.UNPREDICTORS
    is_packed = coding.dtype.kind == "u" and isinstance(coding.bits, int)
    if not (predictor == 1 or is_known or (predictor == 2 and is_packed)):
        raise MetadataError(f"predictor {predictor} is not decoded for its samples; {_REWRITE}")
    return coding


def _has_whole_jpegs(page: Any) -> bool:
    """Some writers cut a single JPEG into strips, or leave out its header."""
    file, offset, length = page.parent.filehandle, page.dataoffsets[0], page.databytecounts[0]
    file.seek(offset)
    start = file.read(2)
    file.seek(max(offset, offset + length - 64))
    return start == b"\xff\xd8" and b"\xff\xd9" in file.read(64)


def _compression_name(code: int) -> str:
    known = (each.name for each in tifffile.COMPRESSION if each == code)
    return next(known, f"compression {code}")


def _settings(page: Any) -> dict[str, Any]:
    value = page.tags.valueof
    if (name := IMAGES.get(page.compression)) == "jpeg":
        stored, wanted = tifffile.tifffile.jpeg_decode_colorspace(
            page.photometric, page.planarconfig, page.extrasamples, page.is_jfif
        )
        return {"header": page.jpegheader, "colorspace_jpeg": stored, "colorspace_data": wanted}
    if name == "webp":  # an opaque segment leaves out its alpha
        return {"hasalpha": page.shaped[-1] == 4}
    if page.compression == LERC:
        return {"outer": {1: "zlib", 2: "zstd"}.get(value(_LERC_PARAMETERS, (0, 0))[1])}
    if page.compression in FAXES:
        return {"options": int(value(_T4_OPTIONS, 0))}
    if page.compression in EERS:
        stated = value(65007, 7), value(65008, 2), value(65009, 2)
        return {"bits": {65000: (8, 2, 2), 65001: (7, 2, 2)}.get(page.compression, stated)}
    return {}
