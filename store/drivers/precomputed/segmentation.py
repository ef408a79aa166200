"""The compressed_segmentation encoding.

A chunk is 32-bit words: an offset for each channel, then the channels. A channel begins with two
words for each block, which give the offset of its table of labels (24 bits), the width of its
indices into that table (8 bits), and the offset of those indices, packed lowest bits first.

The C++ decoder on PyPI is not told the input's length, so a damaged chunk could crash the mount.
"""

from collections.abc import Sequence

import numpy as np

from fsmount.store.errors import CorruptDataError, NotWritableError
from fsmount.store.kv.base import Bytes

_WORD = np.dtype("<u4")
_WIDTHS = (0, 1, 2, 4, 8, 16, 32)
_TABLE_OFFSET_BITS = 24


def _indices_in_each_byte(width: int) -> np.ndarray:
    """For each byte, the indices packed in it, spread out to a byte each and viewed as one item."""
    spread = np.arange(256)[:, None] >> np.arange(0, 8, width) & (1 << width) - 1
    return spread.astype(np.uint8).view(f"u{8 // width}").ravel()


_SPREAD = {width: _indices_in_each_byte(width) for width in (1, 2, 4)}


def decode(data: Bytes, shape: Sequence[int], dtype: np.dtype, block: Sequence[int]) -> np.ndarray:
    whole_blocks = np.multiply(_grid(shape[1:], block), block)
    values = np.empty((shape[0], *whole_blocks), dtype)
    decode_side_by_side([data], values, block)
    return values[*map(slice, shape)]


def decode_side_by_side(chunks: Sequence[Bytes], values: np.ndarray, block: Sequence[int]) -> None:
    """Fill `values`, which is whole blocks, from equal neighbours along x, as if they were one."""
    channels = [_channels(np.frombuffer(data, _WORD), len(values)) for data in chunks]
    for parts, channel in zip(zip(*channels, strict=True), values, strict=True):
        _decode_channel(parts, channel, block)


def _channels(words: np.ndarray, count: int) -> list[np.ndarray]:
    starts = words[:count].tolist()
    if len(starts) < count or min(starts) < count:
        raise CorruptDataError("its channel offsets are cut short or overlap")
    return [words[start:] for start in starts]


def _decode_channel(parts: Sequence[np.ndarray], values: np.ndarray, block: Sequence[int]) -> None:
    (nz, ny, nx), (bz, by, bx) = _grid(values.shape, block), block
    header_words = 2 * nz * ny * nx // len(parts)
    lengths = np.array([len(part) for part in parts])
    if lengths.min() < header_words:
        raise CorruptDataError("its block headers are cut short")
    words = np.concatenate(parts)
    headers = np.hstack([part[:header_words].reshape(nz * ny, -1) for part in parts], dtype=np.intp)
    # For each block, where its own chunk starts and stops among the words.
    stops = np.repeat(lengths.cumsum(), nx // len(parts))
    starts = stops - np.repeat(lengths, nx // len(parts))
    widths, tables = np.divmod(headers[:, ::2], 1 << _TABLE_OFFSET_BITS)
    indices = _indices(words, widths, headers[:, 1::2] + starts, stops, bz * by * bx)
    tables += starts
    entries = indices.max(axis=-1).astype(np.intp) + 1
    if (tables + entries * (values.itemsize // _WORD.itemsize) > stops).any():
        raise CorruptDataError("a block's table lies outside it")
    labels, firsts = _labels(words, tables, values.dtype)

    # Rows of a block move as single items, and the indices move while they are still narrow.
    rows = indices.view(f"V{bx * indices.itemsize}").reshape(nz, ny, nx, bz, by)
    in_order = np.ascontiguousarray(rows.transpose(0, 3, 1, 4, 2)).view(indices.dtype)
    firsts = np.repeat(firsts.astype(np.min_scalar_type(len(labels))), bx, axis=-1)
    firsts = firsts.reshape(nz, ny, 1, nx * bx)
    # A plane at a time stays in the CPU's cache, and is often contiguous, which spares a copy.
    for z, plane in enumerate(values):
        layer, depth = divmod(z, bz)
        places = (in_order[layer, depth] + firsts[layer]).reshape(plane.shape)
        if plane.flags.c_contiguous:
            labels.take(places, mode="clip", out=plane)
        else:
            plane[...] = labels.take(places, mode="clip")


def _indices(
    words: np.ndarray, widths: np.ndarray, offsets: np.ndarray, stops: np.ndarray, voxels: int
) -> np.ndarray:
    """For each block, each voxel's place in its table."""
    present = np.flatnonzero(np.bincount(widths.ravel())).tolist()
    if not set(present) <= set(_WIDTHS):
        raise CorruptDataError(f"a block has indices of a width other than {_WIDTHS}")
    if ((offsets + (voxels * widths + 31) // 32 > stops) & (widths > 0)).any():
        raise CorruptDataError("a block's indices lie outside it")
    indices = np.zeros((*widths.shape, voxels), f"u{max(1, present[-1] // 8)}")
    for width in filter(None, present):
        blocks = widths == width
        indices[blocks] = _unpack(words, offsets[blocks], width, voxels)
    return indices


def _unpack(words: np.ndarray, offsets: np.ndarray, width: int, voxels: int) -> np.ndarray:
    length = -(-voxels * width // 32)
    runs = np.ndarray((len(words) - length + 1, length), _WORD, words, strides=(4, 4))
    packed = runs[offsets]
    if width >= 8:
        return packed.view(f"<u{width // 8}")[:, :voxels]
    return _SPREAD[width].take(packed.view(np.uint8), mode="clip").view(np.uint8)[:, :voxels]


def _labels(
    words: np.ndarray, tables: np.ndarray, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """An array that holds every table, and where each block's begins."""
    if dtype.itemsize == _WORD.itemsize:
        return words, tables
    # A 64-bit table may begin at an even word or an odd one.
    even, odd = (part[: len(part) // 2 * 2].view(dtype) for part in (words, words[1:]))
    return np.concatenate([even, odd]), tables // 2 + (tables & 1) * len(even)


def encode(values: np.ndarray, block: Sequence[int]) -> bytes:
    channels = [_encode_channel(channel, block) for channel in values]
    starts = np.cumsum([len(channels), *(len(channel) // 4 for channel in channels[:-1])])
    return b"".join([starts.astype(_WORD).tobytes(), *channels])


def _encode_channel(values: np.ndarray, block: Sequence[int]) -> bytes:
    (nz, ny, nx), (bz, by, bx) = _grid(values.shape, block), block
    lacking = [(0, -size % edge) for size, edge in zip(values.shape, block, strict=True)]
    padded = np.pad(values, lacking, mode="edge").reshape(nz, bz, ny, by, nx, bx)
    blocks = padded.transpose(0, 2, 4, 1, 3, 5).reshape(nz * ny * nx, -1)
    is_plain = (blocks == blocks[:, :1]).all(axis=1)
    headers = np.zeros((len(blocks), 2), _WORD)
    # Tables come first, since their offsets have only 24 bits.
    table_offsets: dict[bytes, int] = {}
    tables_end, packed = headers.size, bytearray()
    for number, voxels in enumerate(blocks):
        table = voxels[:1] if is_plain[number] else np.unique(voxels)
        width = next(width for width in _WIDTHS if len(table) <= 1 << width)
        offset = table_offsets.setdefault(table.tobytes(), tables_end)
        if offset >> _TABLE_OFFSET_BITS:
            raise NotWritableError("the chunk has more labels than compressed_segmentation holds")
        if offset == tables_end:
            tables_end += table.nbytes // 4
        headers[number] = offset | width << _TABLE_OFFSET_BITS, len(packed) // 4
        if width:
            packed += _pack(table.searchsorted(voxels), width)
    headers[:, 1] += tables_end
    return b"".join([headers.tobytes(), *table_offsets, packed])


def _pack(indices: np.ndarray, width: int) -> bytes:
    per_word = 32 // width
    padded = np.zeros(-(-len(indices) // per_word) * per_word, _WORD)
    padded[: len(indices)] = indices
    shifted = padded.reshape(-1, per_word) << np.arange(0, 32, width, dtype=_WORD)
    return shifted.sum(axis=1, dtype=_WORD).tobytes()


def _grid(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    return [-(-size // edge) for size, edge in zip(shape, block, strict=True)]
