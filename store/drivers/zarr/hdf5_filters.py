"""HDF5's filters, which netCDF names in a `.zarray` without what follows from the array."""

import math
from collections.abc import Sequence
from typing import Any

import numcodecs
import numpy as np
from numcodecs.compat import ensure_contiguous_ndarray

# From szlib.h.
_ALLOW_K13, _CHIP, _LSB, _MSB, _RAW = 1, 2, 8, 16, 128
_MOST_BLOCKS_IN_A_SCANLINE = 128


class Shuffle:
    """Unlike numcodecs', it leaves alone what is over after the last element, as a checksum."""

    def __init__(self, element_size: int) -> None:
        self._size, self._codec = element_size, numcodecs.Shuffle(element_size)

    def encode(self, data: Any) -> Any:
        return self._on_whole_elements(self._codec.encode, data)

    def decode(self, data: Any) -> Any:
        return self._on_whole_elements(self._codec.decode, data)

    def _on_whole_elements(self, apply: Any, data: Any) -> Any:
        raw = ensure_contiguous_ndarray(data).view("u1")
        end = len(raw) - len(raw) % self._size
        return apply(raw) if end == len(raw) else np.concatenate([apply(raw[:end]), raw[end:]])


def szip_settings(
    stated: dict[str, Any], shape: Sequence[int], chunks: Sequence[int], dtype: np.dtype
) -> dict[str, Any]:
    """For imagecodecs. netCDF takes the scanline from the array's last axis, not the chunk's."""
    block = stated["pixels-per-block"]
    scanline = shape[-1] if shape[-1] >= block else math.prod(chunks)
    order = _MSB if dtype.byteorder == ">" else _LSB
    return {
        "id": "imagecodecs_szip",
        "options_mask": stated["mask"] & ~(_CHIP | _LSB | _MSB) | _ALLOW_K13 | _RAW | order,
        "pixels_per_block": block,
        "bits_per_pixel": 8 * dtype.itemsize,
        "pixels_per_scanline": min(scanline, block * _MOST_BLOCKS_IN_A_SCANLINE),
        "header": True,
    }
