"""A plain object as an array of bytes, which gives it the arrays' caching and read-ahead."""

from collections.abc import Sequence

import numpy as np

from fsmount.store.arrays.array import Origin
from fsmount.store.arrays.chunked import ChunkIndex
from fsmount.store.arrays.description import Axis, Description, Role
from fsmount.store.arrays.fetched import FetchedArray, Kernel
from fsmount.store.arrays.selection import Selection
from fsmount.store.catalog import Catalog
from fsmount.store.errors import ConflictError
from fsmount.store.kv.values import ByteRange, Bytes, Stat
from fsmount.store.location import derive_key
from fsmount.store.runtime.engine import MIB


class Blob(FetchedArray):
    """One version of an object. Reads fail once it has been replaced."""

    kernel = Kernel("raw")

    def __init__(self, catalog: Catalog, key: str, stat: Stat) -> None:
        engine, store = catalog.engine, catalog.store
        location = store.location(key)
        description = Description((Axis("byte", stat.size, Role.SPACE, MIB),), np.dtype(np.uint8))
        origin = Origin(engine, frozenset({location}), store.is_remote, stat.modified_ns)
        super().__init__(description, origin, derive_key(location, stat), store)
        self._catalog, self._object_key, self._stat = catalog, key, stat

    def object_key(self, index: ChunkIndex) -> str:
        return self._object_key

    def locate(self, indices: Sequence[ChunkIndex]) -> list[ByteRange]:
        spans = (self.chunk_box(index)[0] for index in indices)
        return [ByteRange(self._object_key, slice(s.start, s.stop), self._stat) for s in spans]

    def was_replaced(self, index: ChunkIndex, error: ConflictError) -> None:
        self._catalog.note_replaced(self._object_key)
        raise error

    def kernel_input(self, index: ChunkIndex, data: Bytes) -> tuple[Bytes, tuple[int, ...]]:
        return data, (len(data),)

    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        return np.frombuffer(data, np.uint8)


class TextBlob(Blob):
    """A small file of our own making, which no store has."""

    def __init__(self, catalog: Catalog, key: str, text: str, modified_ns: int) -> None:
        self._bytes = np.frombuffer(text.encode(), np.uint8)
        super().__init__(catalog, key, Stat(len(self._bytes), derive_key(text), modified_ns))

    def read(self, selection: Selection) -> np.ndarray:
        return self._bytes[np.asarray(selection[0], np.intp)]
