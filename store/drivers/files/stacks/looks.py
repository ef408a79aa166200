"""A glance at many planes at once, since a parser would take minutes over a remote folder.

Planes that look alike have one shape and type. That is checked again as each is read.
"""

import struct
from collections.abc import Sequence

from fsmount.store.codecs import png
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.errors import ConflictError
from fsmount.store.kv.values import ANY_AGE, ByteRange

_WINDOW_BYTES, _PNG_HEADER_BYTES = 1024, 26
# Width, length, bits, orientation, samples, resolutions, planar, resolution unit, sample format.
_TELLING_TAGS = {256, 257, 258, 274, 277, 282, 283, 284, 296, 339}
_GEO_TAGS = {33550, 33922, 34264}
_SIZE_BY_TYPE = {3: 2, 4: 4, 5: 8, 16: 8}


def looks_of(files: Sequence[SourceFile]) -> list[object]:
    """None where a glance is not enough: for several pages, a map or a damaged file."""
    starts = _windows(files, [0] * len(files))
    offsets = [_first_directory(start) for start in starts]
    far = [
        n for n, offset in enumerate(offsets) if _WINDOW_BYTES // 4 < offset < files[n].stat.size
    ]
    fetched = _windows([files[n] for n in far], [offsets[n] for n in far])
    windows = {n: (offsets[n], window) for n, window in zip(far, fetched, strict=True)}
    return [_look(start, *windows.get(n, (0, start))) for n, start in enumerate(starts)]


def _windows(files: Sequence[SourceFile], offsets: Sequence[int]) -> list[bytes]:
    ranges = [
        ByteRange(file.key, slice(at, min(at + _WINDOW_BYTES, file.stat.size)), file.stat)
        for file, at in zip(files, offsets, strict=True)
    ]
    answers = files[0].store.read_many(ranges, not_before=ANY_AGE) if files else []
    if any(isinstance(answer.error, ConflictError) for answer in answers):
        files[0].note_replaced()
    return [bytes(answer.checked().data) for answer in answers]


def _first_directory(start: bytes) -> int:
    if start[:2] not in (b"II", b"MM"):
        return 0
    offset = start[8:16] if b"+" in start[2:4] else start[4:8]
    return int.from_bytes(offset, "little" if start[:2] == b"II" else "big")


def _look(start: bytes, window_offset: int, window: bytes) -> object:
    if start.startswith(png.SIGNATURE):
        return start[:_PNG_HEADER_BYTES]
    if not (offset := _first_directory(start)):
        return None
    order, is_big = "<" if start[:2] == b"II" else ">", b"+" in start[2:4]
    forms = ("Q", "HHQ8s", "Q") if is_big else ("H", "HHI4s", "I")
    count, entry, pointer = (struct.Struct(order + form) for form in forms)
    try:
        first = offset - window_offset + count.size
        end = first + entry.size * count.unpack_from(window, first - count.size)[0]
        (following,) = pointer.unpack_from(window, end)
    except (struct.error, OverflowError):
        return None
    entries = list(entry.iter_unpack(window[first:end]))
    if following or not _GEO_TAGS.isdisjoint(tag for tag, *_ in entries):
        return None

    def value(kind: int, number: int, field: bytes) -> bytes:
        if (length := number * _SIZE_BY_TYPE.get(kind, 1)) <= pointer.size:
            return field[:length]
        at = pointer.unpack(field)[0] - window_offset
        return window[at : at + length] if at >= 0 else b""

    return order, *((tag, value(*rest)) for tag, *rest in entries if tag in _TELLING_TAGS)
