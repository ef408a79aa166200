"""Staging the undo of a commit's whole objects: files, metadata, and datasets that came or went."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fsmount.store.arrays import Box, StoredArray
from fsmount.store.arrays.marks import MARKER
from fsmount.store.errors import ConflictError, HistoryError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import Bytes, Stat
from fsmount.store.location import OURS, join
from fsmount.store.runtime.engine import Engine
from fsmount.store.writing.history.later import LaterWork
from fsmount.store.writing.history.recorded import (
    StoreKey,
    changes_in,
    content_after,
    find_key,
    open_afresh,
)
from fsmount.store.writing.history.reruns import DOCUMENTS, Reruns, Versions
from fsmount.store.writing.resizing import beyond, objects_of
from fsmount.store.writing.transactions.amendments import Amendment, same_json
from fsmount.store.writing.transactions.changes import (
    Replacement,
    fingerprint,
    is_node_document,
    is_zarr_document,
)
from fsmount.store.writing.transactions.elements import decode, differing
from fsmount.store.writing.transactions.journal import Journal, Record
from fsmount.store.writing.transactions.kept import Data, KeptFile, holds, loaded
from fsmount.store.writing.transactions.transaction import StagedDocument, Transaction

_OTHER_DOCUMENTS = (".zattrs", ".zmetadata")


class RestoredObjects:
    """Each change is taken back in the opposite of its order."""

    def __init__(
        self, engine: Engine, stores: Sequence[KeyValueStore], journal: Journal, later: LaterWork
    ) -> None:
        self._engine, self._stores, self._journal, self._later = engine, stores, journal, later
        self._records: dict[StoreKey, list[Record]] = defaultdict(list)
        for record in changes_in(journal):
            self._records[self._found(record, record.key)].append(record)
        self._layout = functools.cache(self._find_layout)

    def old_content(self, place: StoreKey) -> Bytes | None:
        records = self._records.get(place)
        return loaded(self._old(records[0])) if records and records[0].kind == "object" else None

    def stage(self, transaction: Transaction) -> None:
        whole = {p: rs for p, rs in self._records.items() if any(r.kind == "object" for r in rs)}
        amended = {p: rs for p, rs in self._records.items() if p not in whole}

        def restore(place: StoreKey) -> None:
            transaction.documents.extend(self._restore(place, whole[place]))

        self._engine.workers.run_all(restore, list(whole), waits=True, width=16)
        folders: list[StoreKey] = []
        for (store, key), records in whole.items():
            outlines = [self._journal.outline(each) for each in records if each.kind == "object"]
            if is_zarr_document(key) and any(None in (o["base"], o["new"]) for o in outlines):
                folders.append((store, key.rpartition("/")[0]))
            elif is_node_document(key):
                self._require_nothing_beyond(store, key)
        reruns = {store: self._reruns(store, whole) for store in {store for store, _ in folders}}
        for store, folder in dict.fromkeys(folders):
            if not any(s is store and folder.startswith(f"{top}/") for s, top in folders):
                transaction.documents.extend(self._clear(store, folder, reruns[store]))
        keeps_defaults = any(self._is_built_on(p, rs[0]) for p, rs in amended.items())
        results: dict[StoreKey, Bytes | None] = {}
        for place, records in amended.items():
            if records[0].kind == "amend":
                documents, results[place] = self._take_back(place, records, keeps_defaults)
                transaction.documents.extend(documents)
        for store, its in reruns.items():
            own = {key: content for (owner, key), content in results.items() if owner is store}
            its.review_labels(self._engine, transaction, own)

    def _reruns(self, store: KeyValueStore, whole: Mapping[StoreKey, list[Record]]) -> Reruns:
        documents = {
            key: Versions(
                loaded(self._old(records[0])),
                loaded(content_after(self._journal.change(records[-1]))),
            )
            for (owner, key), records in whole.items()
            if owner is store and key.rpartition("/")[2] in DOCUMENTS
        }
        return Reruns(store, documents)

    def _restore(self, place: StoreKey, records: list[Record]) -> list[StagedDocument]:
        store, key = place
        if touch := next(self._later.touches(place), None):
            raise self._later.refusal(place, touch)
        stat, left = store.stat(key), content_after(self._journal.change(records[-1]))
        is_as_left = stat and self._journal.done.get(records[-1].offset) == stat.version
        if not ((is_as_left and not store.is_atomic) or self._is_equivalent(place, stat, left)):
            raise self._later.refusal(place)
        old = functools.partial(self._old, records[0])
        if len(records) == 1:
            return [self._document(place, records[0], old, stat)]
        # It was removed and made again, and may not be there while other objects change hands.
        gone = self._document(place, records[-1], lambda: None, stat)
        return [gone, self._document(place, records[0], old, None)]

    def _old(self, record: Record) -> Data | None:
        change = self._journal.change(record)
        if isinstance(change, Replacement) and not change.can_be_reverted:
            raise HistoryError(f"what {record.key} had been was not kept")
        assert isinstance(change, Replacement | Amendment)
        return change.old

    def _document(
        self, place: StoreKey, record: Record, change: object, stat: Stat | None
    ) -> StagedDocument:
        target = self._journal.header["targets"][record.target]
        named = self._found(record, target["path"] if target["name"] is None else target["name"])
        assert callable(change) or isinstance(change, Amendment)
        version = fingerprint(stat)
        return StagedDocument(*place, change, version, order=-record.order, place=named[1])

    def _is_equivalent(self, place: StoreKey, stat: Stat | None, left: Data | None) -> bool:
        """Work that has been undone since may have left the same values in other bytes."""
        store, key = place
        if holds(store, key, stat, left):
            return True
        if isinstance(left, KeptFile) and not left.is_intact:
            return False
        is_json = is_node_document(key) or key.endswith(_OTHER_DOCUMENTS)
        chunked = None if is_json else self._chunk_at(place)
        if not (is_json or chunked):
            return False
        now, then = (found.data if (found := store.read(key)) else None), loaded(left)
        if chunked:
            return _have_same_values(*chunked, now, then)
        return now is not None and then is not None and same_json(bytes(now), bytes(then))

    def _clear(self, store: KeyValueStore, folder: str, reruns: Reruns) -> list[StagedDocument]:
        """A dataset comes or goes here, so nothing of anyone else's may be in its way."""
        blank = []
        for key, stat in store.objects_below(folder).items():
            is_ours = (store, key) in self._records or key.rpartition("/")[2] == MARKER
            if not (
                is_ours or reruns.may_stay(key, is_old=self._later.has_spared((store, key), stat))
            ):
                if not self._is_equivalent((store, key), stat, None):
                    raise self._later.refusal((store, key))
                blank.append(StagedDocument(store, key, lambda: None, stat.fingerprint))
        return [replace(each, order=0, place=folder) for each in blank]

    def _require_nothing_beyond(self, store: KeyValueStore, key: str) -> None:
        """What an array has gained by growing would be cut off."""
        now = open_afresh(self._engine, store, path := key.rpartition("/")[0])
        then = open_afresh(
            self._engine, store, path, (key, self.old_content((store, key)) or b"{}")
        )
        if not (now and then) or all(map(int.__le__, now.shape, then.shape)):
            return
        for name, box in objects_of(now):
            for cut in beyond(box, then.shape) if (store, name) not in self._records else ():
                values = np.asarray(now.read(cut), order="C")
                if differing(values, np.full(values.shape, now.fill_value, now.dtype)).any():
                    raise self._later.refusal((store, name))

    def _is_built_on(self, place: StoreKey, record: Record) -> bool:
        """Whether the commit made a group on the way, in which others have put things."""
        store, key = place
        if record.kind != "amend" or self._journal.outline(record)["old"] is not None:
            return False
        listing = store.list(folder := key.rpartition("/")[0])
        names = [*listing.folders, *listing.files] if listing else []
        keys = [join(folder, name) for name in names if not name.startswith(OURS)]
        ours = [f"{each}/" for owner, each in self._records if owner is store]
        return any(not any(each.startswith(f"{other}/") for each in ours) for other in keys)

    def _take_back(
        self, place: StoreKey, records: list[Record], keeps_defaults: bool
    ) -> tuple[list[StagedDocument], bytes | None]:
        """With what the document will then hold."""
        store, key = place
        content, documents = (bytes(found.data) if (found := store.read(key)) else None), []
        for record in reversed(records):
            change = self._journal.change(record)
            if isinstance(change, Amendment) and (inverse := change.inverse()):
                edits = [
                    e for e in inverse.arguments if not keeps_defaults or e[2]["of"] != "default"
                ]
                inverse = replace(inverse, key=key, arguments=edits)
                try:
                    content = inverse.made_on(content)
                except ConflictError:
                    raise self._later.refusal(place) from None
                documents.append(self._document(place, record, inverse, None))
        return documents, content

    def _chunk_at(self, place: StoreKey) -> tuple[StoredArray, Box] | None:
        store, key = place
        steps = key.split("/")
        for depth in reversed(range(len(steps))):
            if layout := self._layout(store, "/".join(steps[:depth])):
                array, boxes = layout
                return (array, boxes[key]) if key in boxes else None
        return None

    def _find_layout(
        self, store: KeyValueStore, path: str
    ) -> tuple[StoredArray, dict[str, Box]] | None:
        is_node = any(store.stat(join(path, name)) for name in ("zarr.json", ".zarray"))
        array = open_afresh(self._engine, store, path) if is_node else None
        ours = (key for owner, key in self._records if owner is store and key.startswith(path))
        return (array, dict(objects_of(array, ours))) if array else None

    def _found(self, record: Record, key: str) -> StoreKey:
        target = self._journal.header["targets"][record.target]
        place = target["path"] if target["name"] is None else target["name"]
        holder = find_key(self._stores, target, place)
        found = holder and find_key([holder[0]], target, key)
        assert found
        return found


def _have_same_values(array: StoredArray, box: Box, *objects: Bytes | None) -> bool:
    first = tuple(part.start // chunk for part, chunk in zip(box, array.chunk_shape, strict=True))
    with array.blaming(first):
        one, other = ({} if data is None else array.unpack_object(first, data) for data in objects)
    return not any(
        differing(decode(array, at, one.get(at)), decode(array, at, other.get(at))).any()
        for at in one.keys() | other.keys()
    )
