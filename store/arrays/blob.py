"""A plain object as an array of bytes, which gives it the arrays' caching and read-ahead."""

import numpy as np

from fsmount.store.arrays.array import Origin
from fsmount.store.arrays.chunked import ChunkedArray, ChunkIndex
from fsmount.store.arrays.description import Axis, Description, Role
from fsmount.store.errors import ConflictError
from fsmount.store.keys import derive_key
from fsmount.store.kv.base import KeyValueStore, Stat
from fsmount.store.runtime.engine import MIB, Engine


class Blob(ChunkedArray):
    """One version of an object. Reads fail once it has been replaced."""

    def __init__(self, engine: Engine, store: KeyValueStore, key: str, stat: Stat) -> None:
        location = store.location(key)
        super().__init__(
            Description((Axis("byte", stat.size, Role.SPACE, MIB),), np.dtype(np.uint8)),
            Origin(engine, frozenset({location}), store.is_remote, stat.modified_ns),
            derive_key(location, stat),
        )
        self._store = store
        self._object_key = key
        self._stat = stat

    def load_chunk(self, index: ChunkIndex) -> np.ndarray:
        (span,) = self.chunk_box(index)
        part = slice(span.start, span.stop) if len(span) < self._stat.size else None
        value = self._store.read(self._object_key, part)
        if value is None or len(value.data) != len(span) or not self._is_ours(value.stat):
            raise ConflictError(f"{self._store.describe(self._object_key)} changed while open")
        return np.frombuffer(value.data, np.uint8)

    def _is_ours(self, stat: Stat) -> bool:
        # A listing and a GET can round the same time differently, so a version comes first.
        return stat.version == self._stat.version if stat.version else stat == self._stat
