"""Finding the journals that dead processes left behind."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fsmount.store.errors import CorruptDataError, EngineError, StoreError
from fsmount.store.kv.base import KeyValueStore, StoreOptions
from fsmount.store.kv.opening import open_store
from fsmount.store.location import Location, server_of, urls_overlap
from fsmount.store.writing.transactions.committer import Committer
from fsmount.store.writing.transactions.journal import (
    PARTIAL,
    REVERSED,
    SEALED,
    Journal,
    UnknownVersionError,
)

log = logging.getLogger(__name__)

StoreRecord = dict[str, Any]
"""A journal's note of one target: its store's `url` and `settings`, and more."""
OpenStore = Callable[[StoreRecord], KeyValueStore]


def adopt_interrupted(
    committer: Committer,
    open_recorded: OpenStore,
    is_wanted: Callable[[StoreRecord], object] = lambda _: True,
) -> list[str]:
    """Hand the committer every wanted journal that nobody holds. Gives why others were left."""
    problems = []
    for path in sorted(committer.journal_folder.glob("*")):
        if path.suffix not in (PARTIAL, SEALED, REVERSED) or not (journal := Journal.claim(path)):
            continue
        if path.suffix == PARTIAL:  # never sealed, so no store has seen any of it
            journal.delete()
            continue
        try:
            journal.load_header()
            if any(map(is_wanted, journal.header["targets"])):
                journal.load_records()
                committer.adopt(journal, _open_stores(journal, open_recorded))
                continue
        except EngineError as error:
            problems.append(f"{path.name}: {error}")
            log.error("cannot finish the commit %s", problems[-1])
            if isinstance(error, CorruptDataError) and not isinstance(error, UnknownVersionError):
                committer.give_up(journal, str(error))
                continue
        journal.close()
    return problems


def adopt_related(committer: Committer, store: KeyValueStore, options: StoreOptions) -> list[str]:
    """Those for this store, a part of it, or one that it is part of."""

    ours = store.location()

    def is_related(record: StoreRecord) -> bool:
        theirs = recorded_location(record, like=store)
        # One made under another profile may be to this very bucket. It is replayed under that one.
        is_near = record["settings"].get("endpoint", False) == store.settings.get("endpoint")
        return theirs.overlaps(ours) or (is_near and urls_overlap(theirs.url, ours.url))

    def open_recorded(record: StoreRecord) -> KeyValueStore:
        theirs = recorded_location(record, like=store)
        if theirs == ours:  # it has any secrets, which a journal never holds
            return store
        elsewhere = replace(options, **({"endpoint": None, "profile": None} | record["settings"]))
        return open_for_replay(theirs.url, options if theirs.overlaps(ours) else elsewhere)

    return adopt_interrupted(committer, open_recorded, is_related)


def recorded_location(record: StoreRecord, *, like: KeyValueStore) -> Location:
    """Of the target's store. Version 1 of the journal has no login, so any will do."""
    return Location(record["url"], server_of(record["settings"], record.get("login", like.login)))


def open_for_replay(source: str, options: StoreOptions) -> KeyValueStore:
    store = open_store(source, options)
    store.allow_writes(single_writer=True)  # the commit's own mount has decided that
    return store


def _open_stores(journal: Journal, open_recorded: OpenStore) -> list[KeyValueStore]:
    opened: dict[str, KeyValueStore] = {}
    stores = []
    for record in journal.header["targets"]:
        name = repr((record["url"], record["settings"], record.get("login")))
        store = opened[name] = opened.get(name) or open_recorded(record)
        # The environment, or a missing secret, can lead the same URL to other data.
        if (wanted := recorded_location(record, like=store)).server != store.location().server:
            raise StoreError(f"it is for {wanted}, and what is set up here leads to another server")
        stores.append(store)
    return stores
