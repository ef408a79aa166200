"""The C extension in kernel/. Each function releases the GIL once, for all of its work."""

from collections.abc import Sequence

import numpy as np
from typing_extensions import Buffer

SHUFFLE: str

def decode_many(
    compressor: str,
    swap: int,
    block: tuple[int, ...] | None,
    pieces: Sequence[
        tuple[Buffer | np.ndarray, tuple[int, ...], tuple[slice, ...], tuple[slice, ...]]
    ],
    target: np.ndarray,
    limit: int,
) -> dict[int, str]:
    """For each piece `(data, shape, within, place)`, set `target[place] = chunk[within]`.

    `compressor` is "raw", "blosc", "zstd" or "gzip", which also takes zlib. `data` must decompress
    to exactly a C-order chunk of `shape`. `swap` is 0, or the width of the units whose bytes are
    reversed. Only `within` may have steps. A piece of which nothing is wanted is not looked at.

    With `SHUFFLE` before the compressor's name, that chunk is shuffled as in HDF5: it has the first
    byte of every element, then the second of every element, and so on.

    With a `block` (z, y, x), `data` instead decompresses to at most `limit` bytes of
    compressed_segmentation, and `shape` is (c, z, y, x).

    The result gives the reason for each damaged piece, by its position. That piece's place may
    hold anything.
    """

def read_files(
    requests: Sequence[tuple[str, int, int]], limit: int
) -> list[tuple[memoryview, int, int, int, int] | bool]:
    """For each `(path, start, stop)`, give `(data, st_ino, st_mtime_ns, st_ctime_ns, st_size)`.

    A `stop` of -1, or one past the end, is the end of the file. False stands for an absent file.
    True stands for anything unusual: a link, something other than a regular file, an error, a
    range of more than `limit` bytes, or a file that changed while it was read.
    """

def decode_pngs(images: Sequence[tuple[Buffer, np.ndarray]]) -> bool:
    """Decode each `(file, pixels)`. False if any is damaged, interlaced or unlike its pixels.

    The pixels are uint8, and (y, x), (y, x, 3) or (y, x, 4). Every checksum is verified.
    """

# These take aligned, C-order arrays of integers, float32, float64 or long double.

def saturate(values: np.ndarray, out: np.ndarray) -> None:
    """Cast to the integers of `out`: round half to even, saturate, and turn NaN into 0."""

def bin_means(values: np.ndarray, factors: tuple[int, ...], out: np.ndarray) -> bool:
    """The mean of each block, in the values' own type. Integers are rounded half to even.

    False, with nothing done, for 64-bit integers, long double, or blocks of over 2**19 values.
    """

def find_modes(rows: np.ndarray, counts: np.ndarray, out: np.ndarray) -> None:
    """The commonest of the first `counts` (int64) values of each sorted row; the least on a tie."""
