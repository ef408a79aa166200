"""A destination while it is being filled. docs/copy.md has the format of its progress notes.

Objects go straight to their final keys. Without its metadata nobody takes them for a dataset,
so writing that last makes the whole of it appear at once, on any store.
"""

import contextlib
import json
import re
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from fsmount.store.arrays import Array, Origin
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import ConflictError, MetadataError
from fsmount.store.kv.base import Intent, KeyValueStore
from fsmount.store.kv.walking import delete_all, require_listing, walk
from fsmount.store.location import join
from fsmount.store.runtime.engine import Engine

VERSION = 2
"""In version 1, the fingerprint leaves out which server a source is on."""
NOTES = ".fsmount-copy"
_CLAIM = f"{NOTES}/claim.json"
_CLEARED = "cleared"
_DELETIONS_BETWEEN_CHECKS = 500
_OF_A_TABLE = re.compile(r".*\.parquet(\.crc)?|\.?_(SUCCESS|metadata|common_metadata)(\.crc)?")
# Deleted first, so that an old dataset disappears before any of its chunks does.
METADATA = ("zarr.json", ".zmetadata", ".zarray", ".zgroup", ".zattrs", "attributes.json", "info")


@dataclass(frozen=True)
class Claim:
    fingerprint: str
    """Equal for two copies if one can finish the other."""
    division: Any
    """How the work is cut into pieces."""
    replaces: bool
    """What was there before is to be deleted."""
    notes: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The folder that says which pieces are done."""
    holder: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Each run takes the claim over, and so stops any earlier one."""
    version: int = VERSION


class Site:
    def __init__(self, store: KeyValueStore, engine: Engine, claim: Claim) -> None:
        self.store = store
        self.engine = engine
        self.claim = claim
        self._folder = join(NOTES, claim.notes)

    def notes(self) -> set[str]:
        return set(require_listing(self.store, self._folder).files)

    def note(self, name: str) -> None:
        self.store.write(join(self._folder, name), b"")

    def check_claim(self) -> None:
        found = _read_claim(self.store)[0]
        if found is None or found.holder != self.claim.holder:
            raise ConflictError(f"{self.store.url} has been taken over by another copy")

    def clear(self, sparing: str = "") -> None:
        """Delete what is to be replaced, unless that has been done."""
        if self.claim.replaces and _CLEARED not in self.notes():
            old = [k for k in walk(self.store, "", self.engine) if k not in (_CLAIM, sparing)]
            for key in old:
                if key.rpartition("/")[2] in METADATA:
                    self.store.delete(key)
            for start in range(0, len(old), _DELETIONS_BETWEEN_CHECKS):
                self.check_claim()
                delete_all(self.store, old[start : start + _DELETIONS_BETWEEN_CHECKS], self.engine)
            self.note(_CLEARED)

    def finish(self, publish: Callable[[], None]) -> None:
        self.check_claim()
        publish()
        notes = [key for key in walk(self.store, NOTES, self.engine) if key != _CLAIM]
        # The claim first: with it, but without its notes, a resumed copy would start afresh.
        self.store.delete(_CLAIM)
        delete_all(self.store, notes, self.engine)


def claim_site(
    store: KeyValueStore,
    source: Origin,
    fingerprint: str,
    division: Any,
    *,
    overwrite: bool,
    extends: str | None = None,
    replaces: Callable[[str], bool] | None = None,
) -> Site:
    """A new claim, or that of an interrupted run of the same copy.

    `extends` is the fingerprint of a copy whose stages are the first of this one's.
    A group's copy says by `replaces` which objects of an earlier group it may overwrite.
    """
    engine, (found, version) = source.engine, _read_claim(store)
    if found and found.version == 1 and any(location.server for location in source.sources):
        overwrite = True  # its pieces may have come from another server, so they are made again
    exists = ConflictError(f"{store.location()} exists already; overwrite replaces it")
    claim = Claim(fingerprint, division, replaces=bool(found) or _is_taken(store))
    if found and not overwrite:
        if found.fingerprint == extends:
            division = [*found.division, *division[len(found.division) :]]
            found = replace(found, fingerprint=fingerprint, division=division)
        if found.fingerprint != fingerprint or found.version > VERSION:
            raise ConflictError(
                f"{store.url} holds an unfinished copy whose source or settings were different; "
                "overwrite starts again"
            )
        claim = replace(found, holder=claim.holder)
    elif claim.replaces and not overwrite:
        raise exists
    elif claim.replaces and not found and not _is_one_dataset(store, engine):
        if not replaces or store.stat(""):
            raise ConflictError(
                f"{store.url} is not overwritten, as it is not just one array, image or table"
            )
        keys = (key for key in walk(store, "", engine) if not key.startswith(f"{NOTES}/"))
        if other := next((key for key in keys if not replaces(key)), None):
            raise ConflictError(f"{store.url} is not overwritten, as the copy has no {other}")
    if claim.replaces and not store.is_remote:  # or a read-only chunk would stop it half-way
        store.check_intents([Intent(key, 0) for key in walk(store, "", engine)])
    try:
        store.write(_CLAIM, json.dumps(asdict(claim)).encode(), expect=version)
    except ConflictError:
        if (winner := _read_claim(store)[0]) is None or winner.holder != claim.holder:
            raise ConflictError(f"{store.url} is being written by someone else") from None
    if not found and not claim.replaces and _is_taken(store):  # someone was quicker
        store.delete(_CLAIM)
        raise exists
    return Site(store, engine, claim)


def _is_one_dataset(store: KeyValueStore, engine: Engine) -> bool:
    """A slip of the keyboard must not delete a folder of other things."""
    try:
        if isinstance(open_catalog(store, engine).open(""), Array):
            return True
    except MetadataError:
        return False
    names = (key.rpartition("/")[2] for key in walk(store, "", engine))
    return not store.stat("") and all(_OF_A_TABLE.fullmatch(name) for name in names)


def _is_taken(store: KeyValueStore) -> bool:
    listing = require_listing(store, "")
    return bool(listing.files or listing.folders - {NOTES} or store.stat(""))


def write_documents(store: KeyValueStore, documents: Mapping[str, bytes]) -> None:
    for key, data in documents.items():
        store.write(key, data)


def _read_claim(store: KeyValueStore) -> tuple[Claim | None, str | None]:
    if (value := store.read(_CLAIM)) is None:
        return None, None
    with contextlib.suppress(ValueError, TypeError):
        return Claim(**json.loads(bytes(value.data))), value.stat.version
    return Claim("", None, True, version=0), value.stat.version
