"""A plain object as an array of bytes, which gives it the arrays' caching and read-ahead."""

import numpy as np

from fsmount.store.arrays.array import Origin
from fsmount.store.arrays.chunked import ChunkedArray, ChunkIndex
from fsmount.store.arrays.description import Axis, Description, Role
from fsmount.store.catalog import Catalog
from fsmount.store.kv.base import Stat
from fsmount.store.location import derive_key
from fsmount.store.runtime.engine import MIB


class Blob(ChunkedArray):
    """One version of an object. Reads fail once it has been replaced."""

    def __init__(self, catalog: Catalog, key: str, stat: Stat) -> None:
        engine, store = catalog.engine, catalog.store
        location = store.location(key)
        description = Description((Axis("byte", stat.size, Role.SPACE, MIB),), np.dtype(np.uint8))
        origin = Origin(engine, frozenset({location}), store.is_remote, stat.modified_ns)
        super().__init__(description, origin, derive_key(location, stat))
        self._catalog, self._object_key, self._stat = catalog, key, stat

    def load_chunk(self, index: ChunkIndex) -> np.ndarray:
        (span,) = self.chunk_box(index)
        return np.frombuffer(
            self._catalog.read_listed(self._object_key, span, self._stat), np.uint8
        )
