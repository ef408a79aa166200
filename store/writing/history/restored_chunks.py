"""Staging the undo of a commit's writes to arrays, element by element."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Box, ChunkIndex, Patch, StoredArray
from fsmount.store.arrays.multiscale.pyramid import Step
from fsmount.store.errors import CorruptDataError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import Bytes
from fsmount.store.location import join
from fsmount.store.runtime.engine import Engine
from fsmount.store.writing.history.later import LaterWork
from fsmount.store.writing.history.recorded import StoreKey, find_key, open_afresh
from fsmount.store.writing.transactions.changes import ChunkPatch, ObjectPatch
from fsmount.store.writing.transactions.elements import decode, differing
from fsmount.store.writing.transactions.journal import Journal, Record
from fsmount.store.writing.transactions.kept import loaded
from fsmount.store.writing.transactions.levels import WithEdits
from fsmount.store.writing.transactions.targets import meaning_of
from fsmount.store.writing.transactions.transaction import Edit, Transaction

_FOUND, _LEFT = 0, 1
_OPEN_RECORDS = 8


class RestoredChunks:
    def __init__(
        self,
        engine: Engine,
        stores: Sequence[KeyValueStore],
        journal: Journal,
        later: LaterWork,
        old_content: Callable[[StoreKey], Bytes | None],
    ) -> None:
        """`old_content` is of a document that the commit replaced."""
        self._engine, self._stores, self._journal, self._later = engine, stores, journal, later
        self._old_content = old_content
        self._targets = journal.header["targets"]
        self._records: dict[int, dict[ChunkIndex, Record]] = {}
        for record in journal.records:
            if record.kind == "chunks":
                indices = (tuple(index) for index, *_ in journal.outline(record)["chunks"])
                self._records.setdefault(record.target, {}).update(dict.fromkeys(indices, record))
        self._arrays: dict[int, StoredArray] = {}
        self._numbers: dict[Step, tuple[int, int]] = {}
        self._patches = functools.lru_cache(_OPEN_RECORDS)(self._load_patches)

    def stage(self, transaction: Transaction) -> None:
        steps = [step for step in self._journal.header["steps"] if self._can_follow(step)]
        derived = {coarse for _, coarse, *_ in steps}
        self._engine.expire([self._array(n, transaction).location for n in derived], older_than=0)
        for number, records in self._records.items():
            array = self._array(number, transaction)
            for record in dict.fromkeys(records.values()):
                self._require_untouched(array, record, is_derived=number in derived)
            for index in records:
                if number in derived:
                    self._restore_where_untouched(transaction, number, index)
                else:
                    restore = functools.partial(self._both, number, index)
                    transaction.staged(array).restored[index] = restore
        for fine, coarse, method, blocks in steps:
            levels = self._array(fine, transaction), self._array(coarse, transaction)
            step = Step(*levels, method, blocks)
            self._numbers[step] = fine, coarse
            transaction.keep_true(step.fine.location, functools.partial(list, [step]))
        transaction.adjust_level = self._as_found_if_true

    def _can_follow(self, step: list[Any]) -> bool:
        """Not where the levels are out of reach, and the commit changed none of them."""
        targets = (self._targets[number] for number in step[:2])
        return all(t["encoding"] and find_key(self._stores, t, t["path"]) for t in targets)

    def _array(self, number: int, transaction: Transaction) -> StoredArray:
        """As it is now, or as the undo's own metadata will make it."""
        if number not in self._arrays:
            target = self._targets[number]
            place = find_key(self._stores, target, target["path"])
            assert place
            array = open_afresh(self._engine, *place)
            old = array and self._old_content((place[0], array.metadata_key))
            if array and old and array.encoding != target["encoding"]:
                array = open_afresh(self._engine, *place, (array.metadata_key, old))
                if array:
                    transaction.staged(array).is_restored = True
            is_alike = array and meaning_of(array) == target["meaning"]
            if not (array and is_alike and all(map(int.__ge__, array.shape, target["shape"]))):
                keys = [
                    join(place[1], name) for name in ("zarr.json", ".zarray", "attributes.json")
                ]
                touches = (touch for key in keys for touch in self._later.touches((place[0], key)))
                raise self._later.refusal(place, next(touches, None))
            array.prepare_to_write()
            self._arrays[number] = array
        return self._arrays[number]

    def _require_untouched(self, array: StoredArray, record: Record, *, is_derived: bool) -> None:
        """A later commit's element is its own, even if it has come to have our value again."""
        place = find_key(self._stores, self._targets[record.target], record.key)
        assert place
        for touch in self._later.touches(place):
            if is_derived and touch.is_derived:
                continue
            if not isinstance(theirs := self._later.change(touch), ObjectPatch):
                raise self._later.refusal(place, touch)
            for patch in theirs.chunks:
                ours = self._patches(record).get(patch.index)
                if ours and (_changed_by(array, ours) & _changed_by(array, patch)).any():
                    raise self._later.refusal(place, touch)

    def _restore_where_untouched(self, into: Transaction, number: int, index: ChunkIndex) -> None:
        """The blocks above what the undo changes are then computed again, over this."""
        array, box = self._arrays[number], self._arrays[number].chunk_box(index)
        found, left = (decode(array, index, data) for data in self._both(number, index))
        mask = differing(found, left) & ~differing(left, array.read(box))
        array.write(into, box, Patch(found, mask))

    def _as_found_if_true(self, step: Step, box: Box, values: np.ndarray) -> np.ndarray:
        """Another program may have made the level in another way. Where nothing below a block has
        changed since, it gets the very value that it had.
        """
        fine, coarse = self._numbers[step]
        found, left = (step.computed(self._as(fine, side), box) for side in (_FOUND, _LEFT))
        stored = [self._as(coarse, side).read(box) for side in (_FOUND, _LEFT)]
        is_disturbed = differing(values, found) | differing(left, stored[_LEFT])
        return np.where(is_disturbed, values, stored[_FOUND])

    def _as(self, number: int, side: int) -> Array:
        array, records = self._arrays[number], self._records.get(number, {})

        def edit_of(index: ChunkIndex) -> Edit | None:
            if index not in records:
                return None
            return Edit(decode(array, index, self._both(number, index)[side]), None)

        return WithEdits(array, edit_of)

    def _both(self, number: int, index: ChunkIndex) -> tuple[Bytes | None, Bytes | None]:
        patch = self._patches(self._records[number][index])[index]
        return loaded(patch.old), patch.data

    def _load_patches(self, record: Record) -> dict[ChunkIndex, ChunkPatch]:
        change = self._journal.change(record)
        assert isinstance(change, ObjectPatch)
        return {patch.index: patch for patch in change.chunks}


def _changed_by(array: StoredArray, patch: ChunkPatch) -> np.ndarray:
    new = decode(array, patch.index, patch.data)
    try:
        return differing(decode(array, patch.index, loaded(patch.old)), new)
    except CorruptDataError:  # the commit mended it
        return np.ones(new.shape, bool)
