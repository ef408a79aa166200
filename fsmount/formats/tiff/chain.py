"""Quick looks at a TIFF that is being saved, for which tifffile would be too slow."""

from collections.abc import Iterator

from fsmount.errors import RefusedSaveError
from fsmount.formats.spool import Spool
from fsmount.formats.tiff import ifd

_BIO_FORMATS, _MOST_TAG_BYTES = b"OME Bio-Formats", 1 << 16


def require_signature(spool: Spool) -> None:
    """Zeros may be yet to be written: Bio-Formats extends the file before each byte or two."""
    written = [(at, byte) for at, byte in enumerate(spool.read(0, 4)) if byte]
    if not any(all(known[at] == byte for at, byte in written) for known in ifd.VARIANTS):
        raise RefusedSaveError("it is not a TIFF file")


def directories(spool: Spool) -> Iterator[range]:
    """The bytes of each, up to its last entry, for as long as they are there and run forwards."""
    start = spool.read(0, 16)
    if (variant := ifd.VARIANTS.get(start[:4])) is None or len(start) < 16:
        return
    number, word, entry = variant.number, variant.word, variant.entry
    offset, stop = variant.first_address(start), 0
    while stop < offset <= spool.size - number.size:
        (count,) = number.unpack(spool.read(offset, offset + number.size))
        stop = offset + number.size + count * entry.size
        if not count or stop + word.size > spool.size:
            return
        end = spool.read(stop - entry.size, stop + word.size)
        if not any(end[: entry.size]):
            return
        yield range(offset, stop)
        (offset,) = word.unpack(end[entry.size :])


def is_to_be_continued(spool: Spool) -> bool:
    """Bio-Formats closes a plain TIFF after each plane, pointing to where the next will be."""
    first = next(directories(spool), None)
    if first is None or _BIO_FORMATS not in spool.read(first.stop, first.stop + _MOST_TAG_BYTES):
        return False
    *_, last = directories(spool)
    word = ifd.VARIANTS[spool.read(0, 4)].word
    return word.unpack(spool.read(last.stop, last.stop + word.size)) == (spool.size,)
