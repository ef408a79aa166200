"""The header of a saved file, and the file without its compression."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from fsmount.errors import RefusedSaveError
from fsmount.formats.layout import Content
from fsmount.formats.spool import PIECE_BYTES, IncompleteError, Spool, UnfinishedError
from fsmount.store.drivers.files import mrc, nifti, nrrd
from fsmount.store.drivers.files.decoders import CutShortError, decoder_for
from fsmount.store.drivers.files.volume import Volume
from fsmount.store.errors import CorruptDataError, EngineError, MetadataError
from fsmount.store.runtime.jobs import current_job

_READERS: dict[str, Callable[[Any], Volume]] = {
    "nrrd": nrrd.read_volume,
    "nii": nifti.read_volume,
    "nii.gz": nifti.read_volume,
    "mrc": mrc.read_volume,
}
SUFFIXES = tuple(_READERS)
_LONGEST_FIXED_HEADER = 1024


class _File(io.RawIOBase):
    def __init__(self, content: Content) -> None:
        self._content, self._position = content, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        assert size is not None
        start, stop = self._position, min(self._position + size, self._content.size)
        self._position = max(start, stop)
        return bytes(self._content.read(start, stop, wait=True) or b"") if start < stop else b""


def volume_in(content: Content, suffix: str) -> Volume:
    """Raises `IncompleteError` while the header may be yet to come."""
    try:
        volume = _READERS[suffix](_File(content))
    except CutShortError as error:
        raise IncompleteError(f"it is incomplete: {error}") from None
    except Exception as error:  # libraries raise every kind for a bad file
        if isinstance(error, EngineError) and not isinstance(error, MetadataError):
            raise
        is_open = isinstance(content, Spool) and not content.holes_are_zeros
        if is_open and isinstance(content, Spool) and _has_gaps_in_header(content):
            raise UnfinishedError("it is incomplete: its header was never written") from None
        cause = (
            str(error) if isinstance(error, MetadataError) else f"it is damaged ({error!s:.200})"
        )
        raise RefusedSaveError(cause) from None
    is_as_named = volume.encoding == ("gzip" if suffix.endswith(".gz") else "raw")
    if volume.format == "nifti_pair" or not (is_as_named or suffix == "nrrd"):
        raise RefusedSaveError(
            f"it is not a .{suffix} file, but a header alone or compressed otherwise"
        )
    return volume


def _has_gaps_in_header(spool: Spool) -> bool:
    return bool(spool.size and spool.written.gaps(0, min(spool.size, _LONGEST_FIXED_HEADER)))


def uncompressed(spool: Spool, volume: Volume) -> tuple[Spool, Volume]:
    """A file with the same header and values. Its checksums have been met."""
    plain, size = spool.beside(), volume.description.nbytes
    if volume.format == "nrrd":
        plain.write(0, _as_raw(nrrd.header_in(_File(spool)), spool.read(0, 8), volume))
    start = plain.size + volume.skip
    if spool.size == volume.start:
        raise UnfinishedError("its pixels were never written")
    if (
        volume.encoding == "text"
        and spool.may_grow
        and spool.read(spool.size - 1, spool.size).strip()
    ):
        raise IncompleteError("it is incomplete: its last number may go on")
    decoder = decoder_for(volume.encoding, volume.start, volume.stored)
    with _unless_damaged():
        while data := decoder.take(spool.read, PIECE_BYTES):
            plain.write(plain.size, data)
            if plain.size > start + size + PIECE_BYTES:
                break
            current_job().note_progress()
    if plain.size < start + size:
        raise IncompleteError(f"it is incomplete: {max(0, plain.size - start)} of {size} bytes")
    if plain.size > start + size or spool.read(decoder.used, decoder.used + PIECE_BYTES).strip(
        b"\0"
    ):
        raise RefusedSaveError("it has more after its values")
    return plain, replace(volume, start=start, skip=0, encoding="raw")


def with_fields(magic: bytes, lines: list[bytes], dropped: Any, fields: dict[str, str]) -> bytes:
    """An NRRD header. Fields for each axis must follow `dimension`, so new ones go last."""
    kept = [line for line in lines if nrrd.field_named_by(line) not in (*dropped, *fields)]
    new = (f"{name}: {value}".encode() for name, value in fields.items())
    return b"\n".join([magic, *kept, *new, b"", b""])


def _as_raw(header: nrrd.Header, magic: bytes, volume: Volume) -> bytes:
    order = "big" if volume.stored.byteorder == ">" else "little"
    return with_fields(magic, header.lines, (), {"endian": order, "encoding": "raw"})


@contextlib.contextmanager
def _unless_damaged() -> Iterator[None]:
    """A damaged file is refused as an incomplete one is, and does not become an ordinary file."""
    try:
        yield
    except CorruptDataError as error:
        raise IncompleteError(f"it is incomplete or damaged: {error}") from None


def suffix_shown_by(content: Content) -> str | None:
    start = _File(content).read(_LONGEST_FIXED_HEADER)
    patterns = {"nrrd": nrrd.MAGIC, "nii.gz": b"\x1f\x8b\x08", "mrc": rb".{208}MAP"}
    patterns["nii"] = rb".{344}n\+1\0|.{4}n\+2\0"
    return next((name for name, each in patterns.items() if re.match(each, start, re.DOTALL)), None)
