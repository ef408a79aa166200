"""Finding the journals that dead processes left behind."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsmount.store.arrays.marks import MARKER
from fsmount.store.errors import CorruptDataError, EngineError, StoreError
from fsmount.store.kv.base import KeyValueStore, StoreOptions
from fsmount.store.kv.opening import open_store
from fsmount.store.location import Location, server_of, urls_overlap
from fsmount.store.writing.transactions.committer import Committer
from fsmount.store.writing.transactions.journal import (
    ABANDON,
    PARTIAL,
    REVERSED,
    SEALED,
    Journal,
    UnknownVersionError,
    id_of,
)
from fsmount.store.writing.transactions.marking import unmark

log = logging.getLogger(__name__)

StoreRecord = dict[str, Any]
"""A journal's note of one target: its store's `url` and `settings`, and more."""
OpenStore = Callable[[StoreRecord], KeyValueStore]


def adopt_interrupted(
    committer: Committer,
    open_recorded: OpenStore,
    is_wanted: Callable[[StoreRecord], object] = lambda _: True,
    only: str | None = None,
) -> list[str]:
    """Hand the committer every wanted journal that nobody holds. Gives why others were left."""
    problems = []
    for path in sorted(committer.journal_folder.glob("*")):
        is_ours = path.suffix in (PARTIAL, SEALED, REVERSED) and only in (None, id_of(path))
        if not (is_ours and (journal := Journal.claim(path))):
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
            problems.append(f"{journal.id}: {error}")
            log.error("cannot finish the commit %s", problems[-1])
            if isinstance(error, CorruptDataError) and not isinstance(error, UnknownVersionError):
                committer.give_up(journal, str(error))
                continue
        journal.close()
    return problems


def unfinished(committer: Committer) -> dict[str, dict[str, Any]]:
    """By id, the first record of each sealed journal, whoever holds it."""
    headers = {}
    for path in _sealed(committer):
        # Its holder may be renaming it, to roll it back.
        for name in (path, path.with_suffix(REVERSED)):
            with contextlib.suppress(OSError, EngineError):
                with contextlib.closing(Journal.look_at(name)) as journal:
                    headers[journal.id] = journal.header
                break
    return headers


def ask_to_abandon(committer: Committer, commit: str) -> bool:
    """Whoever next works on its journal rolls it back. False if there is none."""
    paths = [path for path in _sealed(committer) if id_of(path) == commit]
    for path in paths:
        path.with_suffix(ABANDON).touch(0o600)
    return bool(paths)


def forget_marks(store: KeyValueStore, commit: str) -> int:
    """At any depth. Gives how many there were."""
    places = (key.rpartition("/") for key in store.objects_below(""))
    return sum(unmark(store, folder, commit) for folder, _, name in places if name == MARKER)


def _sealed(committer: Committer) -> list[Path]:
    return [p for p in committer.journal_folder.glob("*") if p.suffix in (SEALED, REVERSED)]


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
