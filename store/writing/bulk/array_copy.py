"""Copying an array in blocks of whole destination objects, so that no two writers meet."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fsmount.store.arrays import Array, Box, ChunkIndex, StoredArray, everything
from fsmount.store.arrays.array import first_element, is_uniform
from fsmount.store.arrays.blocks import grow
from fsmount.store.arrays.selection import cell_range
from fsmount.store.arrays.views import reduce
from fsmount.store.drivers.blueprint import Blueprint
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import NOW, Bytes, Listing, Stat, Value
from fsmount.store.location import derive_key, join
from fsmount.store.runtime.engine import MIB, Engine
from fsmount.store.runtime.workers import WAITING_THREADS
from fsmount.store.writing.bulk import label_copies
from fsmount.store.writing.bulk.site import Site, write_documents

_BLOCK_BYTES = 32 * MIB
_MOST_BLOCK_BYTES = 256 * MIB
_FEWEST_BLOCKS = 32
_LOCAL_WRITERS = 8  # each mostly waits for fsync

Division = list[list[int]]
"""The shape of each level's blocks."""


class _Unpublished(KeyValueStore):
    """A store as it will be once these documents are in it."""

    def __init__(self, below: KeyValueStore, documents: Mapping[str, bytes]) -> None:
        super().__init__(below.url)
        self.url, self.is_remote, self.waits = below.url, below.is_remote, below.waits
        self.settings, self.login = below.settings, below.login
        self.below: KeyValueStore | None = None
        """Set once the arrays are open: until then an old dataset's metadata could mislead."""
        self._documents = {k: Value(v, Stat(len(v), "new", 0)) for k, v in documents.items()}

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        if key in self._documents or self.below is None:
            return self._documents.get(key)
        return self.below.read(key, part, limit=limit)

    def _stat(self, key: str, not_before: float = NOW) -> Stat | None:
        if key in self._documents:
            return self._documents[key].stat
        return self.below.stat(key) if self.below else None

    def _list(self, folder: str, not_before: float = NOW) -> Listing | None:
        return None


class ArrayCopy:
    """A stage makes one level: an image's first from the source, and others from the one before.

    The stages of the label images, whose blueprints `labels` has by name, follow.
    """

    def __init__(
        self,
        source: Array,
        store: KeyValueStore,
        blueprint: Blueprint,
        labels: Mapping[str, Blueprint],
        folder: str = "",
    ) -> None:
        """`folder` is its place in the copy of a group."""
        self.engine, self.blueprint, self._store = source.engine, blueprint, store
        images = [(source, blueprint)]
        if labels:
            found = label_copies.SourceLabels(source)
            images += [(found.open(name).array, design) for name, design in labels.items()]
        documents = label_copies.all_documents(blueprint, labels)
        self.documents = {join(folder, key): data for key, data in documents.items()}
        self._levels: list[StoredArray] = []
        self._sources: list[Array] = []
        unpublished = _Unpublished(store, self.documents)
        catalog = open_catalog(unpublished, self.engine)
        for array, design in images:
            for number, level in enumerate(design.levels):
                if number:
                    array = reduce.downsample(self._levels[-1], level.factors, design.method)
                stored = catalog.open_stored(join(folder, level.path))
                assert stored
                self._sources.append(array)
                self._levels.append(stored)
        unpublished.below = store
        origins = [array.origin for array, _ in images]
        self.origin = replace(
            source.origin,
            sources=frozenset().union(*(origin.sources for origin in origins)),
            modified_ns=max(origin.modified_ns for origin in origins),
        )
        self.fingerprint = derive_key(*(array.key for array, _ in images), self.documents)
        self.image_alone = derive_key(source.key, dict(blueprint.documents)), source.origin
        """The fingerprint and the origin that it would have with no labels."""
        self.locations = [level.location for level in self._levels]

    def divide(self, most_bytes: int | None = None) -> Division:
        most, pairs = (
            most_bytes or most_block_bytes(self.engine),
            zip(self._sources, self._levels, strict=True),
        )
        return [list(_block_shape(*pair, most)) for pair in pairs]

    def pieces(self, division: Division, stage: int) -> Iterator[int]:
        """The size of each, in bytes."""
        level = self._levels[stage]
        lengths = [
            [min(edge, size - start) for start in range(0, size, edge)]
            for size, edge in zip(level.shape, division[stage], strict=True)
        ]
        return (math.prod(shape) * level.dtype.itemsize for shape in itertools.product(*lengths))

    def begin(self, site: Site) -> None:
        site.clear()

    def publish(self) -> None:
        write_documents(self._store, self.documents)

    def copy(
        self, division: Division, stage: int, number: int, *, before_writing: Callable[[], None]
    ) -> None:
        level, block = self._levels[stage], division[stage]
        counts = [-(-size // edge) for size, edge in zip(level.shape, block, strict=True)]
        cell = np.unravel_index(number, counts)
        sides = zip(cell, block, level.shape, strict=True)
        box: Box = tuple(cell_range(int(at), edge, 0, size) for at, edge, size in sides)
        self.engine.expire(self.locations, older_than=0)  # an earlier dataset may have lain here
        values = self._sources[stage].read(box)
        before_writing()
        self._store.note_array("", is_empty=True)  # here, as a worker has a store of its own
        if is_uniform(values) and self._is_left_out(level, first_element(values)):
            return
        objects: dict[ChunkIndex, list[tuple[ChunkIndex, np.ndarray]]] = {}
        per_object = [a // b for a, b in zip(level.object_shape, level.chunk_shape, strict=True)]
        for index, _, place in level.chunks_under(box):
            holder = tuple(at // count for at, count in zip(index, per_object, strict=True))
            objects.setdefault(holder, []).append((index, values[*place, ...]))
        width = WAITING_THREADS if self._store.is_remote else _LOCAL_WRITERS
        write = functools.partial(self._write_object, level)
        self.engine.workers.run_all(write, list(objects.values()), waits=True, width=width)

    def _write_object(
        self, level: StoredArray, chunks: Sequence[tuple[ChunkIndex, np.ndarray]]
    ) -> None:
        encoded: dict[ChunkIndex, Bytes] = {}

        def encode(chunk: tuple[ChunkIndex, np.ndarray]) -> None:
            values = np.asarray(chunk[1], level.dtype, order="C")
            if not self._is_left_out(level, values):
                encoded[chunk[0]] = level.encode_chunk(chunk[0], values)

        self.engine.workers.run_all(encode, chunks, waits=False)
        if encoded:
            self._store.write(level.object_key(chunks[0][0]), level.pack_object(encoded))

    def _is_left_out(self, level: StoredArray, values: np.ndarray) -> bool:
        """Bit for bit, so that -0.0 is not taken for 0."""
        if self.blueprint.stores_blank_chunks or level.dtype.hasobject:
            return False
        fill = np.array(level.fill_value, level.dtype).tobytes()
        return first_element(values).tobytes() == fill and values.tobytes() == fill * values.size


def most_block_bytes(engine: Engine) -> int:
    return min(_MOST_BLOCK_BYTES, engine.working_memory)


def _block_shape(source: Array, level: StoredArray, most: int) -> tuple[int, ...]:
    """Large enough, if memory allows, that few source chunks are needed by two blocks."""
    unit, shape, itemsize = level.object_shape, level.shape, level.dtype.itemsize
    if 0 in shape:
        return tuple(unit)
    axes = source.description.axes
    counts = [-(-min(axis.chunk, axis.size) // edge) for axis, edge in zip(axes, unit, strict=True)]
    while math.prod([*counts, *unit, itemsize]) > most and max(counts, default=1) > 1:
        counts[counts.index(max(counts))] = -(-max(counts) // 2)

    def work(sizes: Sequence[int]) -> int:
        cost = source.cost(everything(sizes))
        return max(math.prod(sizes) * itemsize, cost.chunks * cost.chunk_bytes)

    wanted = min(_BLOCK_BYTES, most, work(shape) // _FEWEST_BLOCKS)
    least = [count * edge for count, edge in zip(counts, unit, strict=True)]
    return grow(least, shape, lambda sizes: work(sizes) <= wanted)
