"""Carrying a sealed journal out, at once or after an interruption."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fsmount.store.arrays import StoredArray
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import ConflictError, MetadataError, StoreError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.location import Location
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.workers import WAITING_THREADS
from fsmount.store.writing.transactions import changes
from fsmount.store.writing.transactions.amendments import CLAIM, Amendment
from fsmount.store.writing.transactions.journal import Journal, Record

_LOCAL_WRITERS = 48  # each mostly waits for fsync


@dataclass(frozen=True)
class Target:
    """Where some of a commit's changes go. Documents and new arrays need only the store."""

    store: KeyValueStore
    path: str
    array: StoredArray | None = None

    @property
    def location(self) -> Location:
        return self.store.location(self.path)

    def to_json(self) -> dict[str, Any]:
        found_by = {name: getattr(self.store, name) for name in ("url", "settings", "login")}
        return found_by | {"path": self.path, "encoding": self.array and self.array.encoding}


def reopen(engine: Engine, store: KeyValueStore, path: str, encoding: str | None) -> Target:
    """The target as it is now. `ConflictError` if our chunks would mean something else in it."""
    if encoding is None:
        return Target(store, path)
    try:
        array = open_catalog(store, engine).open_stored(path)
    except MetadataError as error:
        raise ConflictError(str(error)) from None
    if array is None:  # perhaps only an unplugged disk, so this is worth trying again
        raise StoreError(f"{store.describe(path)} has vanished")
    if array.encoding != encoding:
        raise ConflictError(f"{store.describe(path)} has been resized or replaced")
    array.prepare_to_write()
    return Target(store, path, array)


def apply_change(change: changes.Change, target: Target, *, is_replay: bool) -> bool:
    if isinstance(change, Amendment):
        return changes.amend(change, target.store)
    if isinstance(change, changes.Replacement):
        return changes.replace(change, target.store, is_replay=is_replay)
    assert target.array
    return changes.edit(change, target.array, target.store, is_replay=is_replay)


def apply_journal(
    engine: Engine, journal: Journal, targets: Sequence[Target], *, is_replay: bool
) -> list[str]:
    """The objects in which newer work was found, and kept. Later orders wait for clean ones."""
    conflicts: list[str] = []

    def apply(record: Record) -> None:
        target = targets[record.target]
        with engine.reserve(2 * record.size):
            if apply_change(journal.change(record), target, is_replay=is_replay):
                journal.mark_done(record)
            else:
                conflicts.append(target.store.describe(record.key))

    waiting = [record for record in journal.records if record.offset not in journal.done]
    waiting.sort(key=lambda record: record.order)
    is_remote = any(target.store.is_remote for target in targets)
    width = WAITING_THREADS if is_remote else _LOCAL_WRITERS
    for _, records in itertools.groupby(waiting, key=lambda record: record.order):
        engine.workers.run_all(apply, list(records), waits=True, width=width)
        if conflicts:
            break
    for record in journal.records:
        if record.key.rpartition("/")[2] == CLAIM and record.offset in journal.done:
            targets[record.target].store.delete(record.key)
    return sorted(conflicts)
