"""Making one change by compare-and-swap, and taking it back.

A live commit that meets a newer object sets its elements again on top of it: the later commit
wins. A replay may be days late, so it sets only elements that still have their old values.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fsmount.store.arrays import StoredArray, shape_of
from fsmount.store.errors import ConflictError, PermanentError, StoreError
from fsmount.store.kv.base import KeyValueStore, attempts
from fsmount.store.kv.streams import Body
from fsmount.store.kv.values import Bytes
from fsmount.store.writing.transactions import elements
from fsmount.store.writing.transactions.amendments import Amendment
from fsmount.store.writing.transactions.changes import (
    ALL,
    DIFFERING,
    Change,
    ChunkPatch,
    ObjectPatch,
    Replacement,
    fingerprint,
    found_ns,
)
from fsmount.store.writing.transactions.elements import ClashError, differing, same_bytes
from fsmount.store.writing.transactions.kept import KeptFile, KeptFiles, body_of, holds, loaded
from fsmount.store.writing.transactions.objects import StoredObject, packed, unpacked


class RefusedWriteError(StoreError):
    """Its cause is the `PermanentError`. One from a read would stop a rollback too."""


class TakenError(ConflictError):
    """Someone else has written an object that a commit must have to itself."""


@dataclass
class Applier:
    """For one change."""

    store: KeyValueStore
    kept: KeptFiles
    is_replay: bool
    revise: Callable[[Change], None] = lambda change: None
    """Is told first, if the change is to replace something other than what it names."""
    version: str | None = None
    """The one that the change left, if known."""

    def replace(self, change: Replacement) -> bool:
        """False if newer work was found, and left alone."""
        store, key = self.store, change.key
        for attempt in attempts(store.describe(key)):
            with _unless_overtaken():
                if (attempt or self.is_replay) and fingerprint(
                    now := store.stat(key)
                ) != change.base:
                    if holds(store, key, now, change.data):
                        self.version = fingerprint(now)
                        break
                    if change.is_strict:
                        raise _taken(store, key)
                    if self.is_replay:
                        return False
                    old = self.kept.keep_object(store, key, now) if now else None
                    change = replace(change, base=fingerprint(now), old=old, found_ns=found_ns(now))
                    self.revise(change)
                self._swap(key, None if change.data is None else body_of(change.data), change.base)
                break
        return True

    def amend(self, change: Amendment) -> None:
        for _ in attempts(self.store.describe(change.key)):
            found = self.store.read(change.key)
            old, stat = (bytes(found.data), found.stat) if found else (None, None)
            try:
                new = change.made_on(old)
            except ConflictError as error:
                if change.is_guard:
                    raise _taken(self.store, change.key.rpartition("/")[0]) from None
                raise TakenError(str(error)) from None
            if new == old:
                return
            if old != change.old and not change.is_guard:
                self.revise(change := replace(change, old=old, found_ns=found_ns(stat)))
            with _unless_overtaken():
                self._swap(change.key, new, fingerprint(stat))
                return

    def edit(self, change: ObjectPatch, array: StoredArray) -> bool:
        """False if some of its elements have newer values, which were left alone."""
        change, first = _with_old_chunks(change, array), change.chunks[0].index
        is_whole = change.base is None or len(change.chunks) >= array.chunks_in_object(first)
        for attempt in attempts(self.store.describe(change.key)):
            with _unless_overtaken():
                if is_whole and not (attempt or self.is_replay):
                    data = packed(array, change.key, {c.index: c.data for c in change.chunks})
                    self._swap(change.key, data, change.base)
                    return True
                found = StoredObject(array, self.store, change.key, first)
                base, is_clean = fingerprint(found.stat), True
                if base != change.base:
                    chunks, is_clean, is_needed = self._rebase(change, array, found)
                    if not is_needed:
                        self.version = base
                        return is_clean
                    revised = ObjectPatch(change.key, base, chunks, found_ns(found.stat))
                    self.revise(revised)
                    change = revised if is_clean else change
                else:
                    chunks = change.chunks
                self._swap(change.key, found.with_chunks({c.index: c.data for c in chunks}), base)
                return is_clean
        raise AssertionError("`attempts` raises after the last")

    def take_back(self, change: Change, array: Callable[[], StoredArray]) -> None:
        """Wherever the store still has what the change wrote. It may never have been made."""
        store, key = self.store, change.key
        if isinstance(change, Amendment):
            if inverse := change.inverse():
                with contextlib.suppress(TakenError):
                    self.amend(inverse)
            return
        if fingerprint(now := store.stat(key)) == change.base:
            return
        if isinstance(change, Replacement):
            with _unless_overtaken():
                if holds(store, key, now, change.data) and not self._link_back(change, change.old):
                    old = None if change.old is None else body_of(change.old)
                    self._swap(key, old, fingerprint(now))
            return
        chunks = _with_old_chunks(change, array()).chunks
        if isinstance(old_file := chunks[0].old, KeptFile):
            if not old_file.is_intact:  # it was rewritten in place, so we never replaced it
                return
            if self._link_back(change, old_file):
                return
        back = [ChunkPatch(c.index, DIFFERING, loaded(c.old), c.data) for c in chunks]
        self.edit(ObjectPatch(key, "unknown", back), array())

    def _link_back(self, change: Replacement | ObjectPatch, old: object) -> bool:
        """A full disk may have no room for a copy."""
        if not (isinstance(old, KeptFile) and old.is_intact):
            return False
        ours = change.data if isinstance(change, Replacement) else change.chunks[0].data
        now = self.store.stat(change.key)
        if not (old.is_link and holds(self.store, change.key, now, ours)):
            return False
        return self.store.link_back(change.key, old.path, expect=fingerprint(now))

    def _rebase(
        self, change: ObjectPatch, array: StoredArray, found: StoredObject
    ) -> tuple[list[ChunkPatch], bool, bool]:
        """The chunks on top of what is there, whether all their elements are, and if any differ."""
        current = found.chunks([chunk.index for chunk in change.chunks])
        chunks, is_clean, is_needed = [], True, False
        for chunk in change.chunks:
            now = current.get(chunk.index)
            if not same_bytes(now, chunk.data):  # else an earlier try has landed
                rebased, was_clean = self._rebase_chunk(array, chunk, now)
                is_clean &= was_clean
                if not same_bytes(rebased.data, now):
                    chunk, is_needed = rebased, True
                else:
                    chunk = replace(chunk, data=now, old=_without(array, chunk, now))
            chunks.append(chunk)
        return chunks, is_clean, is_needed

    def _rebase_chunk(
        self, array: StoredArray, chunk: ChunkPatch, now: Bytes | None
    ) -> tuple[ChunkPatch, bool]:
        index, rebased = chunk.index, replace(chunk, old=now)
        is_at_edge = shape_of(array.chunk_box(index)) != array.chunk_shape
        if not self.is_replay and chunk.mask == ALL and chunk.guard is None and not is_at_edge:
            return rebased, True
        current, ours = (
            elements.decode(array, index, now),
            elements.decode(array, index, chunk.data),
        )
        if isinstance(chunk.old, KeptFile) and not chunk.old.is_intact:
            # Rewritten in place, so nothing says any more which elements the other has changed.
            if self.is_replay:
                return replace(rebased, data=now), False
            if chunk.guard is not None:
                raise _taken(self.store, array.object_key(index))
            wanted = elements.unpack_mask(chunk.mask, ours.shape)
            data = elements.encode(array, index, np.where(wanted, ours, current))
            return replace(rebased, data=data), True
        if same_bytes(now, found := loaded(chunk.old)):
            return rebased, True
        old = elements.decode(array, index, found)
        wanted = elements.mask_between(chunk.mask, old, ours) & differing(current, ours)
        theirs = wanted & differing(current, old)
        if chunk.guard is not None:
            clashing = theirs & elements.mask_between(chunk.guard, old, ours)
            if clashing.any():
                position = elements.first_position(array, index, clashing)
                raise elements.clash(array, int(clashing.sum()), position)
        allowed = wanted & ~theirs if self.is_replay else wanted
        merged = np.where(allowed, ours, current)
        grown = elements.grown_since(array, index, found, now)
        result = elements.encode_within(array, index, merged, grown) if allowed.any() else now
        return replace(rebased, data=result), not (self.is_replay and theirs.any())

    def _swap(self, key: str, data: Body | None, expect: str | None) -> None:
        try:
            if data is None:
                self.store.delete(key, expect=expect)
            else:
                self.version = self.store.write(key, data, expect=expect)
        except PermanentError as error:
            raise RefusedWriteError(str(error)) from error


def _without(array: StoredArray, chunk: ChunkPatch, now: Bytes | None) -> Bytes | None:
    """What is there, less what the patch has set in it, so that an undo spares the rest."""
    if isinstance(chunk.old, KeptFile) and not chunk.old.is_intact:
        return now
    datas = loaded(chunk.old), chunk.data, now
    old, ours, current = (elements.decode(array, chunk.index, data) for data in datas)
    is_ours = differing(old, ours) & ~differing(current, ours)
    return elements.encode(array, chunk.index, np.where(is_ours, old, current))


def _with_old_chunks(change: ObjectPatch, array: StoredArray) -> ObjectPatch:
    if change.old_object is None or change.base is None:
        return change
    old = unpacked(array, change.key, change.chunks[0].index, change.old_object)
    chunks = [replace(chunk, old=old.get(chunk.index)) for chunk in change.chunks]
    return replace(change, chunks=chunks, old_object=None)


def _taken(store: KeyValueStore, key: str) -> TakenError:
    return TakenError(f"{store.describe(key)} has been written by someone else")


@contextlib.contextmanager
def _unless_overtaken() -> Iterator[None]:
    try:
        yield
    except (TakenError, ClashError):
        raise
    except ConflictError:
        pass
