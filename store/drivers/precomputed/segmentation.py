"""The compressed_segmentation encoding.

A chunk is 32-bit words: an offset for each channel, then the channels. A channel begins with two
words for each block, which give the offset of its table of labels (24 bits), the width of its
indices into that table (8 bits), and the offset of those indices, packed lowest bits first.

The decoder is in the native kernel. The one on PyPI is not told the input's length, so a damaged
chunk could crash the mount.
"""

from collections.abc import Sequence

import numpy as np

from fsmount.store.codecs import native
from fsmount.store.errors import CorruptDataError, NotWritableError
from fsmount.store.kv.values import Bytes

_WORD = np.dtype("<u4")
_WIDTHS = (0, 1, 2, 4, 8, 16, 32)
_TABLE_OFFSET_BITS = 24
_ALL = (slice(None),) * 4


def decode(data: Bytes, shape: Sequence[int], dtype: np.dtype, block: Sequence[int]) -> np.ndarray:
    values = np.empty(shape, dtype)
    piece = data, values.shape, _ALL, _ALL
    if damage := native.decode_many("raw", 0, tuple(block), [piece], values, len(data)):
        raise CorruptDataError(damage[0])
    return values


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
