"""Growing the arrays of a group, and writing their new parts, in one commit.

Their metadata goes first, each over the version that was read, since a journal's replay and
Icechunk take chunks only within an array's shape. Consolidated copies come last, so xarray sees
the new size only once the values are there.
"""

import contextlib
import uuid
from collections.abc import Iterable, Sequence

from fsmount.store.arrays import StoredArray
from fsmount.store.arrays.description import check_limits
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.registry import DRIVERS
from fsmount.store.errors import ConflictError, NotWritableError, StoreError
from fsmount.store.kv.base import KeyValueStore, attempts
from fsmount.store.location import join
from fsmount.store.runtime.jobs import current_job
from fsmount.store.writing.history.recorded import open_afresh
from fsmount.store.writing.new_nodes import amend_copies
from fsmount.store.writing.transactions import marking
from fsmount.store.writing.transactions.amendments import CLAIM, Amendment, JsonEdit, encode_json
from fsmount.store.writing.transactions.changes import fingerprint
from fsmount.store.writing.transactions.transaction import StagedDocument, Transaction

_BEFORE_CHUNKS = -1


def is_growing(catalog: Catalog, group: str) -> bool:
    """If so, its arrays may disagree about their sizes, and their new parts may be blank."""
    store = catalog.store
    return not store.is_atomic and store.stat(join(group, CLAIM)) is not None


def wait_for_growth(catalog: Catalog, group: str) -> None:
    """A live commit renews its marks, and is awaited for as long as it does."""
    store = catalog.store
    for attempt in attempts(store.describe(group), first_pause=0.01):
        if not is_growing(catalog, group):
            return
        current_job().check()
        if attempt == 50:
            raise StoreError(
                f"an earlier append has left {store.describe(join(group, CLAIM))}; "
                "run fsmount recover on the machine that made it"
            )
        listing = catalog.list(group)
        with contextlib.suppress(ConflictError):
            for name in sorted(listing.folders if listing else ()):
                marking.wait_until_clear(catalog.engine, store, join(group, name))


def stage_claim(transaction: Transaction, catalog: Catalog, group: str) -> None:
    """Call once the arrays' metadata has been read, and before their values are.

    Whoever had grown them by then has finished, and whoever does so later fails our commit.
    """
    if is_growing(catalog, group):
        raise ConflictError(f"{catalog.store.describe(group)} is being appended to")
    if not catalog.store.is_atomic:
        claim = Amendment(join(group, CLAIM), "claim", [uuid.uuid4().hex])
        transaction.amend(catalog.store, claim, is_early=True)


def stage_growth(
    transaction: Transaction, catalog: Catalog, shapes: Iterable[tuple[StoredArray, Sequence[int]]]
) -> list[StoredArray]:
    """Gives the arrays as they will be. Write all of their new parts in the same transaction."""
    grown: list[StoredArray] = []
    edits: list[tuple[str, str, JsonEdit]] = []
    for array, shape in shapes:
        driver, store, key = DRIVERS.get(array.driver), catalog.store, array.metadata_key
        if not (driver and driver.resize) or array.description.storage.get("nczarr"):
            raise NotWritableError(f"{array.location} is stored in a way that we cannot resize")
        array.require_writable()
        check_limits(shape, array.chunk_shape, array.dtype.itemsize)
        document = catalog.document(array.path, name := key.rpartition("/")[2])
        if document is None:
            raise NotWritableError(f"{array.location} has only consolidated metadata")
        fields = driver.resize(shape)
        data = encode_json(document.content | fields)
        new = open_afresh(catalog.engine, store, array.path, (key, data))
        is_as_opened = document.content | driver.resize(array.shape) == document.content
        if not (new and is_as_opened and new.chunk_meaning == array.chunk_meaning):
            raise ConflictError(f"{array.location} has been resized or replaced")
        if not (grown or store.is_atomic):
            _require_unchanged(transaction, store, key)
        version = fingerprint(dict(document.versions)[key])
        transaction.documents.append(
            StagedDocument(store, key, data, version, order=_BEFORE_CHUNKS)
        )
        transaction.staged(new).is_restored = True
        edits += [(array.path, name, ("put", [field], value)) for field, value in fields.items()]
        grown.append(new)
    amend_copies(transaction, catalog, edits)
    return grown


def _require_unchanged(transaction: Transaction, store: KeyValueStore, key: str) -> None:
    """A rival who adds as much writes the very same metadata, which would pass for our own."""
    found = store.read(key)
    guard = Amendment(key, "absent", [bytes(found.data).decode() if found else ""])
    transaction.amend(store, guard, is_early=True)
