"""In a parser's process: where the values of one level of an image lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tifffile

from fsmount.store.drivers.files.tiff.coding import Coding, coding_of
from fsmount.store.errors import MetadataError

ABSENT, LOST = 0, -1
"""In place of a segment's length: left out as blank, or of a plane that the file does not have."""

_MOST_SPANS_AT_HAND = 256
_BLOCK_SEGMENTS, _BLOCK_PAGES = 1 << 16, 256
_ROWS_BYTES = 1 << 18
_WITH_OWN_RULES = ("lsm", "ndpi", "philips", "scanimage", "nih")
"""tifffile mends the pages of these, so that they differ from what their tags say."""

Address = tuple[str, int, int]
"""Of a level: "image" or "page", the number of that, and the level's."""


class CutShortError(MetadataError):
    """That is the whole file's fault, and not one image's."""


@dataclass(frozen=True)
class Level:
    address: Address
    shape: tuple[int, ...]
    letters: str
    """tifffile's, for each axis."""
    coding: Coding
    run_offset: int | None = None
    """Where all the values lie side by side, as they are."""
    spans: np.ndarray | None = None
    """Each segment's offset and length, where they are few. Otherwise `spans_in` has them."""
    jpeg_tables: tuple[bytes | None, ...] = (None,)
    """Of each page, or of them all."""
    lost_pages: int = 0

    @property
    def per_block(self) -> int:
        return min(_BLOCK_SEGMENTS, _BLOCK_PAGES * self.coding.per_page)


def level_of(series: Any, address: Address) -> Level:
    """Raises `MetadataError` unless the file has all of it."""
    key, size = series.keyframe, series.parent.filehandle.size
    coding = coding_of(key)
    if series.transform or series.dtype != key.dtype:
        raise MetadataError(f"its values are stored under a transform of its {series.kind} format")
    level = Level(address, tuple(map(int, series.shape)), series.axes, coding)
    if key.is_final and series.dataoffset and all(key.databytecounts):
        _require_bytes(size, series.dataoffset + series.nbytes)
        return replace(level, run_offset=series.dataoffset)
    pages = [*series]
    if series.size != key.size * len(pages):
        raise MetadataError(f"its {len(pages)} pages do not add up to its shape {series.shape}")
    if coding.chunks_for(level.shape) is None:
        level = replace(level, shape=(len(pages), *key.shape), letters="I" + key.axes)
    found = [page for page in pages if page is not None]
    for page in found:
        _require_bytes(size, int(_stored_spans(page, coding).sum(axis=1).max()))
    tables = {each: each for each in (page.jpegtables for page in found)}
    level = replace(
        level,
        coding=_in_handy_rows(coding, found),
        jpeg_tables=(*(page and tables[page.jpegtables] for page in pages),)
        if len(tables) > 1
        else (*tables,),
        lost_pages=len(pages) - len(found),
    )
    is_small = len(pages) * level.coding.per_page <= _MOST_SPANS_AT_HAND
    return replace(level, spans=spans_in(series, level, 0)) if is_small else level


def spans_in(series: Any, level: Level, block: int) -> np.ndarray:
    """The offset and length of `per_block` segments."""
    coding, per_page = coding_of(series.keyframe), level.coding.per_page
    start = block * level.per_block
    stop = min(start + level.per_block, per_page * len(series))
    parts = []
    for number in range(start // per_page, -(-stop // per_page)):
        wanted = slice(max(start - number * per_page, 0), min(stop - number * per_page, per_page))
        if (page := series[number]) is None:
            parts.append(np.full((wanted.stop - wanted.start, 2), LOST))
            continue
        _require_alike(series, page, coding)
        if coding.has_raw_strips:
            spans = _cut_anew(_stored_spans(page, coding), coding, level.coding.segment[1])
            parts.append(spans[wanted])
        else:
            parts.append(_stored_spans(page, coding, wanted))
    return np.concatenate(parts)


def _require_bytes(size: int, needed: int) -> None:
    if needed > size:
        raise CutShortError(f"it is cut short: it has {size} bytes, and needs at least {needed}")


def _require_alike(series: Any, page: Any, coding: Coding) -> None:
    """tifffile looks at a few pages, and decodes all the others as it does those."""
    is_mended = series.kind in _WITH_OWN_RULES
    if isinstance(page, tifffile.TiffFrame) and not (page.is_virtual or is_mended):
        page = page.aspage()
    if isinstance(page, tifffile.TiffPage) and not is_mended and coding_of(page) != coding:
        raise MetadataError(f"page {page.index} is not stored as the first of its image is")


def _stored_spans(page: Any, coding: Coding, part: slice | None = None) -> np.ndarray:
    count = coding.per_page
    if min(len(page.dataoffsets), len(page.databytecounts)) < count:
        raise MetadataError(f"page {page.index} lists fewer than its {count} strips or tiles")
    part = part or slice(count)
    spans = np.array([page.dataoffsets[part], page.databytecounts[part]], np.int64).T
    if coding.has_raw_strips and count == 1 and spans[0, 0]:  # writers often get its length wrong
        spans[0, 1] = coding.row_bytes * coding.segment[1]
    if (spans < 0).any() or ((spans[:, 0] == 0) & (spans[:, 1] > 0)).any():
        raise MetadataError(f"page {page.index} has a strip or tile that was never written")
    if coding.has_raw_strips:
        spans[:, 1] = np.minimum(spans[:, 1], _strip_bytes(coding))
    spans[spans[:, 1] == 0] = ABSENT
    return spans


def _strip_bytes(coding: Coding) -> np.ndarray:
    planes, depth, height, _, _ = coding.page
    rows = np.minimum(coding.segment[1], height - np.arange(0, height, coding.segment[1]))
    return np.tile(rows * coding.row_bytes, planes * depth)


def _in_handy_rows(coding: Coding, pages: Sequence[Any]) -> Coding:
    """Uncompressed rows can be fetched apart, and together where their strips touch."""
    if not coding.has_raw_strips:
        return coding
    height, stored, touch = coding.page[2], coding.segment[1], True
    needed, per_plane = _strip_bytes(coding), math.ceil(height / stored)
    for page in pages:
        offsets, lengths = _stored_spans(page, coding).T
        if ((lengths != needed) & (lengths != ABSENT)).any():
            raise MetadataError(f"page {page.index} has a strip that is shorter than its rows")
        starts, ends = (each.reshape(-1, per_plane) for each in (offsets, offsets + lengths))
        touch = touch and lengths.all() and np.array_equal(starts[:, 1:], ends[:, :-1])
    rows = min(height, max(1, _ROWS_BYTES // coding.row_bytes))
    if not touch:
        rows = next(each for each in range(min(rows, stored), 0, -1) if stored % each == 0)
    return replace(coding, segment=(1, rows, *coding.segment[2:]))


def _cut_anew(spans: np.ndarray, coding: Coding, rows: int) -> np.ndarray:
    height, stored = coding.page[2], coding.segment[1]
    firsts = np.arange(0, height, rows)
    strips = spans.reshape(-1, math.ceil(height / stored), 2)[:, firsts // stored]
    offsets = strips[..., 0] + firsts % stored * coding.row_bytes
    lengths = np.minimum(rows, height - firsts) * coding.row_bytes * (strips[..., 1] != ABSENT)
    return np.stack([offsets, lengths], axis=-1).reshape(-1, 2)
