"""Staged writes: for each chunk, the patches that touch it. None reaches a store from here."""

import mmap
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from fsmount.store.arrays import Box, ChunkIndex, Patch, Selection, StoredArray, shape_of
from fsmount.store.arrays.array import first_element, is_uniform
from fsmount.store.arrays.multiscale.pyramid import Step
from fsmount.store.arrays.selection import as_index
from fsmount.store.errors import NotWritableError
from fsmount.store.kv.base import ANYTHING, Expected, KeyValueStore, check_key
from fsmount.store.kv.values import Bytes
from fsmount.store.kv.walking import are_one_place
from fsmount.store.location import Location
from fsmount.store.runtime.engine import MIB, Engine
from fsmount.store.runtime.memory import SteadyMapping
from fsmount.store.writing.transactions import elements
from fsmount.store.writing.transactions.amendments import Amendment
from fsmount.store.writing.transactions.heirlooms import Heirlooms
from fsmount.store.writing.transactions.kept import Data

_SPILL_FILE_BYTES = 256 * MIB
_MAPPED_BYTES_BETWEEN_RELEASES = 16 * MIB

_Piece = tuple[Patch, tuple[Any, ...], tuple[Any, ...]]
"""A patch, the positions in the chunk that it sets, and where their values are in the patch."""


class Edit(NamedTuple):
    """Of one chunk."""

    values: np.ndarray
    mask: np.ndarray | None
    """Which of them are set. None: all."""
    guard: np.ndarray | None = None
    """Which of those the store must still have as they were `read`, if any."""
    read: np.ndarray | None = None


@dataclass
class StagedArray:
    array: StoredArray
    is_new: bool = False
    pieces: dict[ChunkIndex, list[_Piece]] = field(default_factory=lambda: defaultdict(list))
    restored: dict[ChunkIndex, Callable[[], tuple[Bytes | None, Bytes | None]]] = field(
        default_factory=dict
    )
    """For an undo, instead of `pieces`: gives the encoded chunk as it was found, and as left."""
    is_restored: bool = False
    """Its metadata is not the store's, but what an early document of this commit brings back."""

    @property
    def chunks(self) -> list[ChunkIndex]:
        return sorted({*self.pieces, *self.restored})


@dataclass(frozen=True)
class StagedDocument:
    store: KeyValueStore
    key: str
    change: Bytes | Path | Amendment | Callable[[], Data | None]
    """A function gives the content when it is needed, or None to delete the object."""
    replaces: Expected = None
    is_early: bool = False
    """It goes before the chunks, and not after them."""
    order: int | None = None
    """In the journal, for an undo, which mirrors the commit's."""
    place: str | None = None
    """The folder that it is removed or brought back with."""


class Transaction:
    """A save reaches many chunks through many views, and must be written whole or not at all.

    So its writes wait here. Fill it with `Array.write`, give it to `Committer.commit`, close it.
    """

    def __init__(self, engine: Engine) -> None:
        self.arrays: dict[tuple[Location, str], StagedArray] = {}
        self.documents: list[StagedDocument] = []
        self.removals: list[tuple[KeyValueStore, str]] = []
        self.moves: list[tuple[KeyValueStore, str, str]] = []
        self.as_read: Transaction | None = None
        """What the author had read. Elements known in it count only where they differ from that,
        and must not have been changed by anyone else."""
        self.as_written: list[Transaction] = []
        """The author's own commits since then, oldest first, which are nobody else's changes."""
        self.recalibrated: list[str] = []
        """The paths of the arrays whose pixel size or origin it changes, for the log."""
        self.undoes: str | None = None
        self.heirlooms: Heirlooms = {}
        """Of the objects that it puts back."""
        self.adjust_level: Callable[[Step, Box, np.ndarray], np.ndarray] | None = None
        """Has the last word on the values computed for a box of a coarser level."""
        self.pyramids: dict[Location, list[Step]] = {}
        self.only_within: Location | None = None
        """A folder, if the documents change nothing about those around it."""
        self.commit_first: Callable[[], None] | None = None
        """Makes the real commit, in a table's own log. What is staged here only records that."""
        self._by_route: dict[tuple[Location, str], StagedArray] = {}
        self._engine = engine
        self._lock = threading.Lock()
        self._held_bytes = 0
        self._spill: tuple[IO[bytes], mmap.mmap] | None = None
        self._mappings: set[mmap.mmap] = set()
        self._touched_bytes = 0

    def __enter__(self) -> "Transaction":
        return self

    def another(self) -> "Transaction":
        """For `as_read` or `as_written`, which are closed with this one."""
        return Transaction(self._engine)

    def __exit__(self, *_: object) -> None:
        for other in filter(None, [self.as_read, *self.as_written]):
            other.__exit__()
        self._engine.cache.lend(-self._held_bytes)
        self._held_bytes = 0
        self.arrays.clear()
        self._by_route.clear()
        self._mappings.clear()
        if self._spill:
            self._spill[0].close()
            self._spill = None

    def stage(self, stored: StoredArray, selection: Selection, patch: Patch) -> None:
        """Later patches win. Values are copied, unless they lie in a `SteadyMapping`."""
        with self._lock:
            patch = patch.rearranged(self._keep)
            staged = self.staged(stored)
            for index, within, place in stored.chunks_under(selection):
                staged.pieces[index].append((patch, within, place))

    def create(self, array: StoredArray) -> None:
        """Say that `array` does not exist yet: its chunks must overwrite nothing."""
        self.staged(array).is_new = True

    def keep_true(self, finest: Location, make_pyramid: Callable[[], list[Step]]) -> None:
        """Have the commit update an image's coarser levels."""
        if finest not in self.pyramids:
            for step in self.pyramids.setdefault(finest, make_pyramid()):
                self.staged(step.fine)
                self.staged(step.coarse)

    def put_document(
        self, store: KeyValueStore, key: str, data: Bytes, *, replaces: Expected = None
    ) -> None:
        """Write metadata after every chunk, in the order given, over that version or nothing."""
        self.documents.append(StagedDocument(store, key, data, replaces))

    def put_file(
        self, store: KeyValueStore, key: str, path: Path, *, replaces: Expected = ANYTHING
    ) -> None:
        """In turn with `put_document`. The file must not change until the commit has returned."""
        self.documents.append(StagedDocument(store, key, path, replaces))

    def remove(self, store: KeyValueStore, key: str) -> None:
        """The object, or all that is in the folder. It goes before anything is written."""
        if not check_key(key):
            raise NotWritableError(f"{store.url} cannot be removed from within itself")
        self.removals.append((store, key))

    def discard(self, array: StoredArray, key: str) -> None:
        """Delete one of an array's objects, along with the writing of its chunks."""
        change = StagedDocument(array.store, key, lambda: None, ANYTHING, order=0, place=array.path)
        self.documents.append(change)

    def move(self, store: KeyValueStore, old: str, new: str) -> None:
        """An object, which may replace another, or a folder, which may not."""
        if not (check_key(old) and check_key(new)) or f"{new}/".startswith(f"{old}/"):
            raise NotWritableError(f"{store.describe(old)} cannot be moved into itself")
        self.moves.append((store, old, new))

    def amend(self, store: KeyValueStore, amendment: Amendment, *, is_early: bool = False) -> None:
        """In turn with `put_document` or, if early, before anything is removed or written."""
        self.documents.append(StagedDocument(store, amendment.key, amendment, is_early=is_early))

    def edit(self, staged: StagedArray, index: ChunkIndex) -> Edit:
        array = staged.array
        if restore := staged.restored.get(index):
            values, read = (elements.decode(array, index, data) for data in restore())
            return Edit(values, changed := elements.differing(values, read), changed, read)
        values, mask = self._merge(staged, index)
        base = self.as_read and self.as_read._by_route.get((array.location, array.encoding))
        if not (self.as_read and base and index in base.pieces) or staged.is_new:
            return Edit(values, mask)
        read, is_known = self.as_read._merge(base, index)
        guard = elements.differing(values, read)
        wanted = guard if is_known is None else guard | ~is_known
        mask = np.asarray(wanted if mask is None else wanted & mask)
        guard = mask if is_known is None else np.asarray(mask & is_known)
        for earlier in self.as_written:
            if (
                own := earlier._by_route.get((array.location, array.encoding))
            ) and index in own.pieces:
                written, where, *_ = earlier.edit(own, index)
                read = written if where is None else np.where(where, written, read)
        return Edit(values, None if mask.all() else mask, guard if guard.any() else None, read)

    def _merge(
        self, staged: StagedArray, index: ChunkIndex
    ) -> tuple[np.ndarray, np.ndarray | None]:
        array = staged.array
        shape = shape_of(array.chunk_box(index))
        pieces = staged.pieces[index]
        if any(p.mask is None and p.values[(*place, ...)].shape == shape for p, _, place in pieces):
            values, mask = np.empty(shape, array.dtype), None
        else:
            values, mask = np.zeros(shape, array.dtype), np.zeros(shape, bool)
        for patch, within, place in pieces:
            part, where = patch.values[(*place, ...)], as_index(within, shape)
            if patch.mask is not None:
                chosen = patch.mask[(*place, ...)]
                merged = values[where]
                merged[chosen] = patch.convert(part[chosen])
                values[where] = merged
                if mask is not None:
                    mask[where] |= chosen
            else:
                values[where] = patch.convert(part)
                if mask is not None:
                    mask[where] = True
        self._release_mapped_pages(values.nbytes)
        return values, None if mask is None or mask.all() else mask

    def staged(self, array: StoredArray) -> StagedArray:
        """One array that is reached in two ways is staged once, or its writes would race."""
        key = array.location, array.encoding
        if key not in self._by_route:
            same = (each for each in self.arrays.values() if _are_one(array, each.array))
            found = next(same, None) or self.arrays.setdefault(key, StagedArray(array))
            self._by_route[key] = found
        return self._by_route[key]

    def _keep(self, values: np.ndarray) -> np.ndarray:
        if (mapping := _mapping_under(values)) is not None:
            self._mappings.add(mapping)
            return values
        if is_uniform(values):
            return np.broadcast_to(first_element(values), values.shape)
        is_full = self._held_bytes + values.nbytes > self._engine.cache.capacity // 2
        if is_full and not values.dtype.hasobject:  # the bytes of strings are only pointers
            return self._move_to_disk(values)
        self._held_bytes += values.nbytes
        self._engine.cache.lend(values.nbytes)
        return values.copy()

    def _move_to_disk(self, values: np.ndarray) -> np.ndarray:
        if self._spill is None or self._spill[0].tell() + values.nbytes > len(self._spill[1]):
            if self._spill:
                self._spill[0].close()
            file = tempfile.TemporaryFile(dir=self._engine.spill.folder)  # noqa: SIM115
            os.ftruncate(file.fileno(), max(values.nbytes, _SPILL_FILE_BYTES))
            self._spill = file, SteadyMapping(file.fileno())
            self._mappings.add(self._spill[1])
        offset = self._spill[0].tell()
        # Written rather than stored through the mapping, where a full disk would be SIGBUS.
        self._spill[0].write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        self._spill[0].flush()
        return np.ndarray(values.shape, values.dtype, self._spill[1], offset)

    def _release_mapped_pages(self, nbytes: int) -> None:
        """Pages of a mapped file count as our memory until we let go of them."""
        self._touched_bytes += nbytes
        if self._touched_bytes >= _MAPPED_BYTES_BETWEEN_RELEASES:
            self._touched_bytes = 0
            for mapping in self._mappings:
                mapping.madvise(mmap.MADV_DONTNEED)


def _are_one(array: StoredArray, other: StoredArray) -> bool:
    url = array.location.url
    is_alike = (url, array.encoding) == (other.location.url, other.encoding)
    return is_alike and not array.store.is_atomic and are_one_place(array.store, other.store, url)


def _mapping_under(values: np.ndarray) -> mmap.mmap | None:
    base: Any = values
    while isinstance(base, np.ndarray | memoryview):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    return base if isinstance(base, SteadyMapping) else None
