"""Making a stretch of a file whose chunks run across it, in bounded memory."""

from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Box, shape_of
from fsmount.store.arrays.array import in_c_order, is_uniform
from fsmount.store.arrays.selection import overlaps_of
from fsmount.store.codecs import native
from fsmount.store.reading.tiles import TileGrid
from fsmount.store.runtime.cache import Keep


class Bands:
    """Every band needs a little of every chunk in its layer, and the layer may be the whole array.

    So the layer is decoded once, into large tiles in the file's order. These spill, and a band
    takes one contiguous piece from each. Where there is no room for that, each band is a pass
    over the layer.
    """

    def __init__(self, array: Array) -> None:
        self._array, self._engine = array, array.engine
        self._tiles = TileGrid(array, for_bands=True)
        room = self._engine.cache.capacity // 2 + self._engine.spill.room_for_arrays
        self._can_keep_a_layer = self._tiles.layer_bytes <= room
        # Many readers want one map. From a local disk, a pass costs less than spilling the rest.
        self._may_pass = not array.origin.is_remote and self._tiles.is_cheap

    def make(self, box: Box) -> np.ndarray:
        if self._may_pass or not self._can_keep_a_layer:
            self._may_pass = False
            return in_c_order(self._array.read(box))
        band = self._engine.buffers.empty(shape_of(box), self._array.dtype)

        def copy(part: Any) -> None:
            index, within, place = part
            tile = self._engine.cache.get(
                (self._tiles.key, index),
                lambda: in_c_order(self._array.read(self._tiles.box(index))),
                not_before=self._array.not_before(),
                keep=Keep.OR_SPILL,
            )
            if is_uniform(tile) or tile.dtype.hasobject:
                band[place] = tile[within]
            else:  # its rows are short, at which NumPy is slow
                piece = tile.reshape(-1).view(np.uint8).data, tile.shape, within, place
                native.decode_many("raw", 0, None, [piece], band, 0)

        parts, waits = list(overlaps_of(self._tiles.split(box))), self._array.origin.is_remote
        width = max(2, self._engine.working_memory // (4 * self._tiles.weight))
        self._engine.workers.run_all(copy, parts, waits=waits, width=width)
        return band
