"""The uncompressed TIFF that has all the tags of a compressed or tiled one."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tifffile

from fsmount.errors import RefusedSaveError
from fsmount.formats import skeleton
from fsmount.formats.layout import round_up
from fsmount.formats.skeleton import Form, Part, Skeleton
from fsmount.formats.spool import Spool
from fsmount.formats.tiff import ifd
from fsmount.formats.tiff.ifd import LONG, LONG8, SHORT, Packed, Tags, Variant
from fsmount.store.drivers.files.tiff.pages import all_series

_PLAIN_KINDS = ("shaped", "imagej", "ome", "generic", "uniform")
_ABOUT_THE_OLD_LAYOUT = frozenset(
    {266, 273, 278, 279, 288, 289, 292, 293, 317, 322, 323, 324, 325, 330, 347, *range(512, 522)}
    | {529, 530, 531, 532, 50674}  # YCbCr, and LERC's parameters
)
_DIRECTORY_TAGS = (34665, 34853, 40965)  # Exif, GPS and interoperability
_DIRECTORY_TYPES = (13, 18)
_COLOUR_MAP = 320
_DEEPEST = 2
_ALIGNMENT = 16
_CLASSIC_LIMIT = 1 << 32


def uncompressed(
    spool: Spool, tiff: Any, numbers: Sequence[Sequence[int]], forms: Sequence[Form]
) -> Skeleton:
    """`numbers` has each array's series. Reduced copies are left out, and values come last."""
    found, old = all_series(tiff), ifd.VARIANTS[spool.read(0, 4)]
    places: dict[int, tuple[Any, int]] = {}
    runs, size = [], 0
    for own in numbers:
        first = size
        for series in (found[number] for number in own):
            for at, page in enumerate(_pages_of(tiff, series)):
                places[page.offset] = series.keyframe, size + at * series.keyframe.nbytes
            size += series.nbytes
        runs.append(range(first, size))
    pages = [page for page in tiff.pages if page.offset in places or not _is_reduced(page)]
    if {page.offset for page in pages} != places.keys():
        raise RefusedSaveError("it has pages that belong to no image")

    def header(new: Variant, start: int) -> bytes:
        writer = _Writer(spool, old, new)
        for page in pages:
            keyframe, at = places[page.offset]
            writer.add(page.offset, _layout_tags(keyframe, start + at, new), page is pages[-1])
        return bytes(writer.bytes)

    new = old
    if size + skeleton.MOST_BYTES >= _CLASSIC_LIMIT:
        new = next(
            v for v in ifd.VARIANTS.values() if (v.order, v.count_format) == (old.order, "Q")
        )
    start = round_up(len(header(new, 0)), _ALIGNMENT)
    # A bit for each pixel becomes a byte.
    parts = [
        Part(
            replace(form, dtype="|u1") if found[own[0]].dtype == bool else form,
            [range(start + run.start, start + run.stop)],
        )
        for own, form, run in zip(numbers, forms, runs, strict=True)
    ]
    return Skeleton(header(new, start).ljust(start, b"\0"), parts)


def _is_reduced(page: Any) -> bool:
    """A page that belongs to no series has no keyframe."""
    return (page.keyframe or page.aspage()).is_reduced


def _pages_of(tiff: Any, series: Any) -> Sequence[Any]:
    page = series.keyframe
    has_odd_palette = _COLOUR_MAP in page.tags and page.bitspersample % 8
    if series.kind not in _PLAIN_KINDS or page.is_subifd or page.imagedepth > 1 or has_odd_palette:
        raise RefusedSaveError("it is a kind of TIFF that could not be written again")
    return series.pages if not series.is_truncated else [page]


def _layout_tags(page: Any, start: int, variant: Variant) -> Tags:
    strips = page.shaped[0]  # one for each sample, where those lie apart
    length, kind = page.nbytes // strips, LONG8 if variant.address_format == "Q" else LONG
    tags: Tags = {
        258: (SHORT, [8 * page.dtype.itemsize] * page.samplesperpixel),
        259: (SHORT, [1]),
        273: (kind, [start + strip * length for strip in range(strips)]),
        278: (LONG, [page.imagelength]),
        279: (kind, [length] * strips),
    }
    if page.dtype == bool:
        tags[262] = (SHORT, [tifffile.PHOTOMETRIC.MINISBLACK])
    elif page.photometric == tifffile.PHOTOMETRIC.YCBCR:
        if page.compression not in (6, 7):  # only JPEG's decoder converts the colours
            raise RefusedSaveError("its colours are YCbCr")
        tags[262] = (SHORT, [tifffile.PHOTOMETRIC.RGB])
    return tags


class _Writer:
    def __init__(self, spool: Spool, old: Variant, new: Variant) -> None:
        self._spool, self._old, self._new = spool, old, new
        self.bytes = bytearray(new.header)

    def add(self, offset: int, layout: Tags, is_last: bool) -> None:
        """Copy the directory at `offset`. Those that it points to follow it."""
        tags = self._read(offset)
        tags = {code: tag for code, tag in tags.items() if code not in _ABOUT_THE_OLD_LAYOUT}
        address = len(self.bytes)
        following = 0 if is_last else address + len(self._packed(tags | layout, address, 0))
        self.bytes += self._packed(tags | layout, address, following)
        if len(self.bytes) > skeleton.MOST_BYTES:
            raise RefusedSaveError("it has too much beside its values")

    def _packed(self, tags: Tags, address: int, following: int, depth: int = 0) -> bytes:
        inner = {}
        for code, (kind, value) in tags.items():
            if code in _DIRECTORY_TAGS or kind in _DIRECTORY_TYPES:
                if depth == _DEEPEST or not isinstance(value, Packed) or value.count != 1:
                    raise RefusedSaveError(f"its tag {code} could not be written again")
                is_little = self._old.order == "<"
                inner[code] = int.from_bytes(value.data, "little" if is_little else "big")
        tags = tags | {code: (LONG, [0]) for code in inner}
        end, after = address + len(self._new.directory(tags, address, 0)), b""
        for code, offset in inner.items():
            tags[code] = LONG, [end + len(after)]
            after += self._packed(self._read(offset), end + len(after), 0, depth + 1)
        return self._new.directory(tags, address, following) + after

    def _read(self, offset: int) -> Tags:
        old, spool, tags = self._old, self._spool, Tags()
        number, word, entry = old.number, old.word, old.entry
        (count,) = number.unpack(spool.read(offset, first := offset + number.size))
        entries = spool.read(first, min(first + count * entry.size, spool.size))
        for code, kind, items, field in entry.iter_unpack(entries):
            size = items * struct.calcsize(tifffile.TIFF.DATA_FORMATS[kind])
            if size > word.size:
                (start,) = word.unpack(field)
                if start + size > spool.size:
                    raise ValueError(f"the values of tag {code} lie beyond its end")
                field = spool.read(start, start + size)
            # tifffile gives a page a second description for its own use.
            tags.setdefault(code + ifd.AGAIN * (code in tags), (kind, Packed(items, field[:size])))
        return tags
