"""Telling others what a commit changes: caches by its locations, and people by a sentence."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass

from fsmount.store.catalog import Catalog
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.location import OURS, Location
from fsmount.store.writing.transactions.changes import is_node_document, is_zarr_document
from fsmount.store.writing.transactions.journal import Journal
from fsmount.store.writing.transactions.transaction import Transaction

_MOST_NAMES = 3


@dataclass(frozen=True)
class CommitEvent:
    """What a commit changes, for those who have cached it. The defaults assume the most."""

    changed: frozenset[Location]
    path: str | None
    """The file through which it was saved."""
    changes_metadata: bool = True
    only_within: Location | None = None
    """Outside it, at most the listings above it have changed."""
    keeps_folder: bool = False
    """Not even those have."""

    def refresh(self, catalog: Catalog) -> None:
        if not self.changes_metadata:
            return
        top, within = catalog.store.url, self.only_within
        folder = ""
        if within and within.url.startswith(f"{top}/"):
            folder = within.url.removeprefix(f"{top}/")
        (catalog.refresh_within if self.keeps_folder else catalog.refresh)(folder)


def event_of(journal: Journal, stores: Sequence[KeyValueStore]) -> CommitEvent:
    targets, changed, folders = journal.header["targets"], set[Location](), set[Location]()
    for number in {record.target for record in journal.records}:
        target, store = targets[number], stores[number]
        changed.add(location := store.location(target["path"]))
        if target["encoding"] is None:
            folders.add(location)
    for record in journal.records:  # arrays within a folder that comes or goes
        if record.kind == "object" and is_node_document(record.key):
            changed.add(stores[record.target].location(record.key.rpartition("/")[0]))
    within = _common_folder(folders)
    if table := journal.header.get("only_within"):
        changed.add(within := Location(*table))
    # A commit to an atomic store also brings in what others have committed.
    is_atomic = any(store.is_atomic for store in stores)
    # An undo names the file whose save it takes back, and nothing was saved through that.
    path = None if journal.header.get("undoes") else journal.header["about"].get("path")
    return CommitEvent(
        frozenset(changed),
        path,
        changes_metadata=is_atomic or bool(folders),
        only_within=None if is_atomic else within,
        keeps_folder=bool(table),
    )


def sentence_for(
    transaction: Transaction, journal: Journal, changed_chunks: Mapping[int, Sized]
) -> str:
    """Such as "changed 2 chunks of raw/0 and 1 chunk of raw/1"."""
    if transaction.undoes:
        return f"undid {transaction.undoes}"
    if transaction.commit_first and transaction.only_within:
        return f"appended rows to {transaction.only_within.url.rpartition('/')[2]}"
    targets, counts = journal.header["targets"], Counter(r.target for r in journal.records)
    top = targets[0]["url"].rpartition("/")[2]
    used = {targets[number]["name"] for number in counts}
    removed = [key for _, key in transaction.removals if key in used]
    moved = [f"{old} to {new}" for _, old, new in transaction.moves]
    made, wrote, amended = [], [], []
    last = {record.key: record for record in sorted(journal.records, key=lambda r: r.order)}
    for key in dict.fromkeys(each.key for each in transaction.documents if each.place is None):
        record = journal.outline(last[key]) if key in last else {"kind": None}
        if record["kind"] == "amend":
            amended += [key] * (record["how"] == "json")
        elif record["kind"] and is_zarr_document(key) and record["base"] is None:
            made.append(key.rpartition("/")[0] or top)
        elif record["kind"]:
            wrote.append(key)
    made = [name for name in made if not any(name.startswith(f"{other}/") for other in made)]
    wrote = [key for key in wrote if not any(key.startswith(f"{name}/") for name in made)]
    wrote = [key for key in wrote if not key.rpartition("/")[2].startswith(OURS)] or wrote
    chunks = [
        f"{len(indices)} chunk{'s' * (len(indices) != 1)} of {targets[number]['path'] or top}"
        for number, indices in changed_chunks.items()
        if len(indices) and targets[number]["encoding"]
    ]
    clauses = {
        "changed": chunks,
        "recalibrated": [path or top for path in dict.fromkeys(transaction.recalibrated)],
        "replaced": [name for name in made if name in removed],
        "created": [name for name in made if name not in removed],
        "removed": [key for key in removed if key not in made],
        "moved": moved,
        "wrote": wrote,
    }
    said = [f"{verb} {_listed(names)}" for verb, names in clauses.items() if names]
    return "; ".join(said) or f"updated {_listed([*dict.fromkeys(amended)] or [top])}"


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[:_MOST_NAMES], f"{len(names) - _MOST_NAMES} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _common_folder(folders: set[Location]) -> Location | None:
    if len({folder.server for folder in folders}) != 1:
        return None
    by_depth = zip(*(folder.url.split("/") for folder in folders), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, by_depth)
    return Location("/".join(names[0] for names in shared), min(folders).server)
