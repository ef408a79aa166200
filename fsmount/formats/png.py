"""8-bit PNG without compression, so that its size follows from its shape."""

import struct
import zlib

import numpy as np

from fsmount.store.codecs.png import SIGNATURE, wrap

_ZLIB_HEADER = b"\x78\x01"
_CHUNK_FRAME_BYTES, _IMAGE_HEADER_BYTES, _BLOCK_HEADER_BYTES, _CHECKSUM_BYTES = 12, 13, 5, 4


def size(height: int, width: int, samples: int) -> int:
    rows = height * (_BLOCK_HEADER_BYTES + 1 + width * samples)
    stream = len(_ZLIB_HEADER) + rows + _CHECKSUM_BYTES
    return len(SIGNATURE) + 3 * _CHUNK_FRAME_BYTES + _IMAGE_HEADER_BYTES + stream


def encode(pixels: np.ndarray) -> bytes:
    """A stored block for each row, as zlib's own choice of blocks differs between its builds."""
    height, width, samples = pixels.shape
    rows = [b"\0" + row.tobytes() for row in pixels]  # filter 0: none
    length = len(rows[0])
    blocks = b"".join(
        struct.pack("<?HH", number == height - 1, length, length ^ 0xFFFF) + row
        for number, row in enumerate(rows)
    )
    stream = _ZLIB_HEADER + blocks + struct.pack(">I", zlib.adler32(b"".join(rows)))
    return wrap(height, width, samples, stream)
