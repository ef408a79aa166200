"""Undoing HDF5's filters. None may give more than a limit, whatever a chunk's own header claims."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from fsmount.store.codecs import compression
from fsmount.store.drivers.files.hdf5.facts import Filter
from fsmount.store.errors import CorruptDataError

Settings = tuple[int, ...]

_SCALE_OFFSET, _SCALE_OFFSET_HEADER_BYTES = 6, 21
_BITSHUFFLE_CODECS = {0: None, 2: imagecodecs.lz4_decode, 3: imagecodecs.zstd_decode}


def undo(filters: Sequence[Filter], mask: int, data: Any, size: int) -> memoryview:
    """The `size` bytes of a chunk. `mask` has a bit for each filter that was skipped."""
    limit = size + size // 8 + 1024  # an earlier filter may have made it larger
    for position, (number, settings, _) in reversed([*enumerate(filters)]):
        if not mask >> position & 1:
            data = _FILTERS[number].undo(memoryview(data).cast("B"), settings, limit)
    if (found := memoryview(data).cast("B")).nbytes != size:
        raise CorruptDataError(f"a chunk has {found.nbytes} bytes, and should have {size}")
    return found


def is_undone_here(stated: Filter) -> bool:
    if stated.number == _SCALE_OFFSET:  # libhdf5 rounds floats in its own way
        return stated.settings[3:5] in ((0, 1), (0, 2), (0, 4))
    return stated.number in _FILTERS


def name_of(stated: Filter) -> str:
    known = _FILTERS.get(stated.number)
    return known.name if known else stated.name or str(stated.number)


def _room(size: int) -> Any:
    return np.empty(size, np.uint8)


def _inflate(data: Any, settings: Settings, limit: int) -> Any:
    return imagecodecs.deflate_decode(data, out=_room(limit))


def _unshuffle(data: memoryview, settings: Settings, limit: int) -> Any:
    """What is over after the last whole element, such as a checksum, was left alone."""
    width, stored, result = settings[0], np.frombuffer(data, np.uint8), _room(len(data))
    end = len(data) - len(data) % width
    for byte, plane in enumerate(stored[:end].reshape(width, -1)):
        result[byte:end:width] = plane
    result[end:] = stored[end:]
    return result


def _verify(data: Any, settings: Settings, limit: int) -> Any:
    found = struct.pack("<I", imagecodecs.h5checksum_fletcher32(data[:-4]))
    before_1_6_3 = bytes(found[n] for n in (1, 0, 3, 2))
    if bytes(data[-4:]) not in (found, before_1_6_3):
        raise CorruptDataError("a chunk's Fletcher-32 checksum does not match")
    return data[:-4]


def _unszip(data: Any, settings: Settings, limit: int) -> Any:
    compression.check_limit(size := int.from_bytes(data[:4], "little"), limit)
    options, block, bits, scanline = settings
    return imagecodecs.szip_decode(data[4:], options, block, bits, scanline, out=_room(size))


def _unpack_integers(data: memoryview, settings: Settings, limit: int) -> Any:
    """Each is stored as its distance from the least, in the fewest bits. BigDataViewer uses it."""
    _, stated_bits, count, _, width, _, is_big_endian, has_fill, fill = settings[:9]
    if stated_bits == 8 * width:
        return data
    compression.check_limit(count * width, limit)
    bits, _, least = struct.unpack_from("<IBQ", data)
    packed = data[_SCALE_OFFSET_HEADER_BYTES:]
    if bits > 8 * width or 8 * len(packed) < count * bits:
        raise CorruptDataError("a chunk of packed integers is damaged or cut short")
    if bits == 8 * width:
        values = np.frombuffer(packed, f"<u{width}", count)
    else:
        # Each eighth integer starts at the same bit of a byte, and lies within the next 8 bytes.
        rows, padded = -(-count // 8), bytes(packed) + bytes(bits + 8)
        distances = np.empty((rows, 8), f"u{width}")
        for column in range(8):
            byte, bit = divmod(column * bits, 8)
            words = np.ndarray(rows, ">u8", padded, byte, (bits,))
            distances[:, column] = words >> 64 - bit - bits & (1 << bits) - 1
        distances, most = distances.reshape(-1)[:count], (1 << 8 * width) - 1
        values = distances + (least & most)
        if has_fill:
            values[distances == (1 << bits) - 1] = fill & most
    return values.astype(f"{'>' if is_big_endian else '<'}u{width}", copy=False).view(np.uint8)


def _unlzf(data: Any, settings: Settings, limit: int) -> Any:
    return imagecodecs.lzf_decode(data, out=_room(limit))


def _unlz4(data: memoryview, settings: Settings, limit: int) -> Any:
    size, block = struct.unpack_from(">QI", data)
    compression.check_limit(size, limit)
    result, position = _room(size), 12
    for start in range(0, size, block):
        place = result[start : start + block]
        stored, position = _block_at(data, position)
        if len(stored) == len(place):  # it would not compress
            place[:] = stored
        else:
            _decode_into(place, imagecodecs.lz4_decode, stored)
    return result


def _unbitshuffle(data: memoryview, settings: Settings, limit: int) -> Any:
    width, block, codec = (*settings, 0, 0)[2:5]
    if decode := _BITSHUFFLE_CODECS[codec]:
        size, block_bytes = struct.unpack_from(">QI", data)
        compression.check_limit(size, limit)
        # Elements are shuffled in eights, and the last few are stored as they are.
        result, position, end = _room(size), 12, size - size % (8 * width)
        for start in range(0, end, block_bytes):
            stored, position = _block_at(data, position)
            _decode_into(result[start : min(start + block_bytes, end)], decode, stored)
        result[end:] = data[position : position + size - end]
        data, block = result.data, block_bytes // width
    return imagecodecs.bitshuffle_decode(bytes(data), itemsize=width, blocksize=block)


def _block_at(data: memoryview, position: int) -> tuple[memoryview, int]:
    end = position + 4 + struct.unpack_from(">I", data, position)[0]
    return data[position + 4 : end], end


def _decode_into(place: np.ndarray, decode: Callable[..., Any], stored: memoryview) -> None:
    if len(decode(stored, out=place)) != len(place):
        raise CorruptDataError("a block of a chunk is cut short")


class _Known(NamedTuple):
    name: str
    undo: Callable[[memoryview, Settings, int], Any]


def _as_in_zarr(name: str, codec: str) -> _Known:
    decompress = compression.decompressor({"id": codec})
    assert decompress
    return _Known(name, lambda data, settings, limit: decompress(data, limit))


_FILTERS = {
    1: _Known("gzip", _inflate),
    2: _Known("shuffle", _unshuffle),
    3: _Known("fletcher32", _verify),
    4: _Known("szip", _unszip),
    _SCALE_OFFSET: _Known("scaleoffset", _unpack_integers),
    307: _as_in_zarr("bzip2", "bz2"),
    32000: _Known("lzf", _unlzf),
    32001: _as_in_zarr("blosc", "blosc"),
    32004: _Known("lz4", _unlz4),
    32008: _Known("bitshuffle", _unbitshuffle),
    32015: _as_in_zarr("zstd", "zstd"),
}
