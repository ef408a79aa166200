"""What a commit does to one stored object: working it out, and applying it by compare-and-swap.

A live commit that meets a newer object sets its elements again on top of it: the later commit
wins. A replay may be days late, so it sets only elements that still have their old values.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fsmount.store.arrays import ChunkIndex, StoredArray, shape_of
from fsmount.store.errors import ConflictError, InexactValueError
from fsmount.store.kv.base import KeyValueStore, attempts
from fsmount.store.kv.values import Bytes, Stat
from fsmount.store.writing.transactions.amendments import Amendment
from fsmount.store.writing.transactions.transaction import StagedArray, StagedDocument, Transaction


@dataclass
class Replacement:
    """A whole object. The old one is never downloaded."""

    key: str
    base: str | None
    """The `fingerprint` of the object when the commit began."""
    data: Bytes
    is_strict: bool = False
    """Even a live commit must find `base`, as when creating something."""


@dataclass
class ChunkPatch:
    index: ChunkIndex
    mask: Bytes
    """The elements to set, a bit each, deflated. Empty: all of them."""
    data: Bytes
    """The encoded chunk with the edit made."""


@dataclass
class ObjectPatch:
    """Some elements of some chunks of one object."""

    key: str
    base: str | None
    old: Bytes
    chunks: list[ChunkPatch] = field(default_factory=list)


Change = Replacement | ObjectPatch | Amendment


def fingerprint(stat: Stat | None) -> str | None:
    return None if stat is None else stat.fingerprint


def prepare_document(document: StagedDocument, store: KeyValueStore) -> Change:
    if isinstance(document.change, Amendment):
        found = store.read(document.key)  # a trial, so that it fails before the commit point
        document.change.made_on(bytes(found.data) if found else None)
        return document.change
    if fingerprint(store.stat(document.key)) != document.replaces:
        raise ConflictError(f"{store.describe(document.key)} has been written by someone else")
    return Replacement(document.key, document.replaces, document.change, is_strict=True)


def prepare(
    transaction: Transaction,
    staged: StagedArray,
    indices: Sequence[ChunkIndex],
    store: KeyValueStore,
) -> Change | None:
    """The change to the object that holds these chunks. None if no element is set."""
    array, key = staged.array, staged.array.object_key(indices[0])
    edits: list[ChunkPatch] = []
    partial: list[ChunkIndex] = []

    def encode_if_whole(index: ChunkIndex) -> None:
        values, mask = transaction.merge(staged, index)
        if mask is None:
            edits.append(ChunkPatch(index, b"", _encode(array, index, values)))
        elif mask.any():
            partial.append(index)

    array.engine.workers.run_all(encode_if_whole, indices, waits=False)
    if not edits and not partial:
        return None
    is_whole = len(edits) == array.chunks_in_object(indices[0])
    old = None if is_whole or staged.is_new else store.read(key)
    old_chunks = _unpack(array, indices[0], old.data if old else None)

    def encode_over_old(index: ChunkIndex) -> None:
        values, mask = transaction.merge(staged, index)
        assert mask is not None
        merged = np.where(mask, values, _decode(array, index, old_chunks.get(index)))
        bits = zlib.compress(np.packbits(mask).data, 1)
        edits.append(ChunkPatch(index, bits, _encode(array, index, merged)))

    array.engine.workers.run_all(encode_over_old, partial, waits=False)
    if not is_whole and not staged.is_new:
        base = fingerprint(old.stat if old else None)
        return ObjectPatch(key, base, old.data if old else b"", edits)
    data = array.pack_object({edit.index: edit.data for edit in edits})
    base = None if staged.is_new else fingerprint(store.stat(key))
    return Replacement(key, base, data, is_strict=staged.is_new)


def replace(change: Replacement, store: KeyValueStore, *, is_replay: bool) -> bool:
    """False if newer work was found, and left alone."""
    for attempt in attempts(store.describe(change.key)):
        expect = change.base
        if attempt or is_replay:
            expect = fingerprint(store.stat(change.key))
            if expect != change.base and (is_replay or change.is_strict):
                found = store.read(change.key)
                return found is not None and _same_bytes(found.data, change.data)
        if _swap(store, change.key, change.data, expect):
            break
    return True


def amend(change: Amendment, store: KeyValueStore) -> bool:
    """False if someone else has the key."""
    for _ in attempts(store.describe(change.key)):
        found = store.read(change.key)
        old = bytes(found.data) if found else None
        try:
            new = change.made_on(old)
        except ConflictError:
            return False
        version = fingerprint(found.stat if found else None)
        if new is None or new == old or _swap(store, change.key, new, version):
            break
    return True


def edit(change: ObjectPatch, array: StoredArray, store: KeyValueStore, *, is_replay: bool) -> bool:
    """False if some of its elements have newer values, which were left alone."""
    first = change.chunks[0].index
    old_chunks = _unpack(array, first, None if change.base is None else change.old)
    for attempt in attempts(store.describe(change.key)):
        chunks, expect = dict(old_chunks), change.base
        if attempt or is_replay:
            found = store.read(change.key)
            chunks = _unpack(array, first, found.data if found else None)
            expect = fingerprint(found.stat if found else None)
        is_clean, is_changed = True, False
        for chunk in change.chunks:
            old, now = old_chunks.get(chunk.index), chunks.get(chunk.index)
            if _same_bytes(now, old) or not (is_replay or chunk.mask):
                data = chunk.data
            else:
                data, was_clean = _reapply(array, chunk, old, now, is_replay=is_replay)
                is_clean &= was_clean
            is_changed |= not _same_bytes(data, now)
            chunks[chunk.index] = data
        # Unchanged bytes need no write, unless they are only what we read before the commit.
        if not is_changed and (attempt or is_replay):
            break
        if _swap(store, change.key, array.pack_object(chunks), expect):
            break
    return is_clean


def _reapply(
    array: StoredArray, chunk: ChunkPatch, old: Bytes | None, now: Bytes | None, *, is_replay: bool
) -> tuple[Bytes, bool]:
    current, ours = _decode(array, chunk.index, now), _decode(array, chunk.index, chunk.data)
    wanted = ~_same_elements(current, ours)
    if chunk.mask:
        bits = np.unpackbits(np.frombuffer(zlib.decompress(chunk.mask), np.uint8), count=ours.size)
        wanted &= bits.reshape(ours.shape).view(bool)
    allowed = wanted
    if is_replay:
        allowed = wanted & _same_elements(current, _decode(array, chunk.index, old))
    is_clean = bool((allowed == wanted).all())
    if now is not None and not allowed.any():
        return now, is_clean
    return _encode(array, chunk.index, np.where(allowed, ours, current)), is_clean


def _swap(store: KeyValueStore, key: str, data: Bytes, expect: str | None) -> bool:
    try:
        store.write(key, data, expect=expect)
    except ConflictError:
        return False
    return True


def _unpack(array: StoredArray, index: ChunkIndex, data: Bytes | None) -> dict[ChunkIndex, Bytes]:
    with array.blaming(index):
        return {} if data is None else array.unpack_object(index, data)


def _decode(array: StoredArray, index: ChunkIndex, data: Bytes | None) -> np.ndarray:
    shape = shape_of(array.chunk_box(index))
    if data is None:
        return np.full(shape, array.fill_value, array.dtype)
    with array.blaming(index):
        values = array.decode_chunk(index, data)
    inside: Any = (*map(slice, shape), ...)
    return np.array(values[inside], array.dtype, order="C")


def _encode(array: StoredArray, index: ChunkIndex, values: np.ndarray) -> Bytes:
    values = np.asarray(values, array.dtype, order="C")
    data = array.encode_chunk(index, values)
    if not array.is_lossless:
        lost = ~_same_elements(values, _decode(array, index, data))
        if lost.any():
            raise InexactValueError(f"the array's codec would change the value {values[lost][0]}")
    return data


def _same_elements(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Bit for bit, so NaN equals itself."""
    if first.dtype.hasobject:
        return np.asarray(first == second)
    size = first.itemsize
    bits = np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")
    return np.asarray(first.view(bits) == second.view(bits))


def _same_bytes(first: Bytes | None, second: Bytes | None) -> bool:
    if first is None or second is None or first is second:
        return first is second
    return len(first) == len(second) and bytes(first) == bytes(second)
