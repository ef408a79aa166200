"""Arrays whose chunks are objects, or parts of objects, in a key-value store."""

import abc
import contextlib
import itertools
import json
import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fsmount.store.arrays import cf
from fsmount.store.arrays.array import Array, Origin, Patch, Staging
from fsmount.store.arrays.chunked import ChunkIndex
from fsmount.store.arrays.description import Description
from fsmount.store.arrays.fetched import RACES_WITH_A_WRITER, Absent, FetchedArray
from fsmount.store.arrays.generation import Finder, Generation
from fsmount.store.arrays.selection import Selection
from fsmount.store.errors import ConflictError, CorruptDataError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import Answer, ByteRange, Bytes, Document, Stat
from fsmount.store.location import derive_key
from fsmount.store.runtime.cache import Keep, Made
from fsmount.store.runtime.evidence import Evidence

MEANING_ATTRIBUTES = ("_Unsigned", *cf.PACKING, *cf.MISSING)
"""Those that decide which values the stored numbers stand for."""


class ShardIndex(NamedTuple):
    stat: Stat | None
    """Of the shard, if there is one."""
    table: np.ndarray | None


class NodeArray(Array):
    """An array that a catalog has at a path, in a store or inside a file."""

    home: KeyValueStore
    """That of the catalog."""
    path: str
    """Where `Catalog.open` finds this array again, as a journal's replay must."""

    def why_read_only(self) -> str | None:
        return self.home.why_read_only(self.path)


class StoredArray(FetchedArray, NodeArray):
    """An array that a document in the store describes, and that can be written.

    One whose objects hold several chunks also overrides `locate` and the object methods.
    """

    driver = ""
    """The name of the `Driver` that can resize it."""
    key_order = slice(None)
    """From the numbers in an object's key to the order of the axes."""
    is_sharded = False
    is_lossless = True
    """Otherwise every chunk written is decoded again, to refuse values that would not survive."""

    def __init__(
        self,
        description: Description,
        catalog: Finder,
        path: str,
        document: Document,
        stated: object = None,
    ) -> None:
        """`stated` is all the JSON that decides what the chunks mean, if `document` is not."""
        store = catalog.store
        self.location = store.location(path)
        objects = math.prod(-(-a.chunk_count // a.chunks_per_shard) for a in description.axes)
        self.generation = Generation(catalog, path, document, objects, lambda: self)
        origin = Origin(
            *(catalog.engine, frozenset({self.location}), store.is_remote, document.modified_ns),
            generations=frozenset({self.generation}),
        )
        key = derive_key(self.location, json.dumps(stated or document.content))
        super().__init__(description, origin, key, store)
        self.home, self.path = store, path
        self.metadata_key = document.key

    @abc.abstractmethod
    def encode_chunk(self, index: ChunkIndex, values: np.ndarray) -> Bytes:
        """The stored form of the values of `chunk_box(index)`."""

    def locate(self, indices: Sequence[ChunkIndex]) -> Sequence[ByteRange | Absent]:
        return [ByteRange(self.object_key(index)) for index in indices]

    def possible_keys(self) -> set[str]:
        firsts = (range(0, a.chunk_count, a.chunks_per_shard) for a in self.description.axes)
        indices = itertools.product(*firsts)
        return {key for at in indices for key in (self.object_key(at), *self.other_keys(at))}

    def vouch_for(self, answers: Sequence[Answer], asked_at: float, *, are_pinned: bool) -> None:
        self.generation.vouch_for(answers, asked_at, self.not_before(), are_pinned=are_pinned)

    def wait_for_commits(self, indices: Sequence[ChunkIndex]) -> bool:
        return self.generation.wait_if_marked(map(self.chunk_box, indices))

    def shard_indexes(
        self,
        entries: Mapping[Any, ByteRange],
        parse: Callable[[list[Any], list[Answer]], Iterable[np.ndarray | None]],
    ) -> dict[Any, ShardIndex]:
        """By name, from the cache or else from `entries`. `parse` gets those that exist."""
        names, not_before = list(entries), self.not_before()

        def make(positions: list[int]) -> list[Made]:
            wanted, asked_at = [names[position] for position in positions], time.monotonic()
            answers = self.store.read_many([entries[n] for n in wanted], not_before=not_before)
            self.generation.note_indexes(answers, asked_at)
            found = {n: a for n, a in zip(wanted, answers, strict=True) if a.checked().stat}
            try:
                tables = dict(zip(found, parse([*found], [*found.values()]), strict=True))
            except CorruptDataError:
                self.vouch_for(answers, asked_at, are_pinned=True)  # it may be another array's
                raise
            made = []
            for name, answer in zip(wanted, answers, strict=True):
                (evidence := Evidence()).observe_all(self.store, {entries[name].key: answer.stat})
                evidence.age_to(answer.true_at)
                size = getattr(table := tables.get(name), "nbytes", 0)
                made.append(Made(ShardIndex(answer.stat, table), evidence, Keep.IN_MEMORY, size))
            return made

        keys = [(self.generation, name) for name in names]
        for _ in range(RACES_WITH_A_WRITER):
            with contextlib.suppress(ConflictError):  # an index in two parts met two versions
                indexes = self.engine.cache.get_many(keys, make, not_before=not_before)
                return {names[position]: index for position, index in indexes}
            self.vouch_for([], time.monotonic(), are_pinned=True)
            for name in names:
                self.forget_shard_index(name)
        raise ConflictError(f"{self.location} keeps changing while it is being read")

    def forget_shard_index(self, name: Hashable) -> None:
        self.engine.cache.discard((self.generation, name))

    @property
    def object_shape(self) -> tuple[int, ...]:
        """Of the box that one object holds, where objects are boxes."""
        return self.chunk_shape

    def chunks_in_object(self, index: ChunkIndex) -> int:
        """How many chunks within the array's bounds share this chunk's object."""
        return 1

    def spans_in_shard(
        self, index: ChunkIndex, read: Callable[[slice], Bytes], size: int
    ) -> dict[ChunkIndex, slice]:
        """Where the chunks lie in the shard that holds chunk `index`. `read` gives its parts."""
        return {index: slice(0, size)}

    def lay_out_shard(self, sizes: Mapping[ChunkIndex, int]) -> list[bytes | ChunkIndex]:
        """A shard with chunks of these sizes: each in its turn, and the bytes around them."""
        return list(sizes)

    def unpack_object(self, index: ChunkIndex, data: Bytes) -> dict[ChunkIndex, Bytes]:
        """The encoded chunks in the object that holds chunk `index`."""
        if not self.is_sharded:
            return {index: data}
        shard = memoryview(data)
        spans = self.spans_in_shard(index, shard.__getitem__, len(shard))
        return {each: shard[span] for each, span in spans.items()}

    def pack_object(self, chunks: Mapping[ChunkIndex, Bytes]) -> Bytes:
        if not self.is_sharded:
            (data,) = chunks.values()
            return data
        layout = self.lay_out_shard({index: len(data) for index, data in chunks.items()})
        return b"".join(part if isinstance(part, bytes) else chunks[part] for part in layout)

    def keys_to_write(self, indices: Sequence[ChunkIndex]) -> list[tuple[str, ...]]:
        """For each chunk its object's key, and then those of stale twins that must go."""
        return [(self.object_key(index),) for index in indices]

    def as_stored(self, key: str, data: Bytes) -> Bytes:
        """A packed object, with any compression that this one of `keys_to_write` calls for."""
        return data

    def as_packed(self, key: str, data: Bytes) -> Bytes:
        """Undoes `as_stored`."""
        return data

    def prepare_to_write(self) -> None:
        """Settle anything that `object_key` still has to learn from the store."""

    @property
    def encoding(self) -> str:
        """Equal for two arrays if each can read the other's chunks. Journals keep it."""
        return derive_key(self.dtype.descr, self.shape, self.chunk_shape, self.description.storage)

    @property
    def chunk_meaning(self) -> str:
        """Equal for two arrays if each chunk that they both have means the same values in both."""
        attributes = [self.description.attributes.get(name) for name in MEANING_ATTRIBUTES]
        return derive_key(self.encoding_at_any_size, attributes)

    @property
    def encoding_at_any_size(self) -> object:
        return self.encoding

    def write(self, transaction: Staging, selection: Selection, patch: Patch) -> None:
        self.require_writable()
        transaction.stage(self, selection, patch)
