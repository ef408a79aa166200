"""New Zarr arrays and groups, staged in a transaction so that they appear only once complete."""

import itertools
import uuid
from collections.abc import Sequence
from typing import Any

from fsmount.store.catalog import Catalog
from fsmount.store.drivers.zarr import documents as zarr
from fsmount.store.errors import ConflictError
from fsmount.store.kv.values import Listing
from fsmount.store.kv.walking import require_listing
from fsmount.store.location import OURS, join
from fsmount.store.writing import nczarr_members
from fsmount.store.writing.transactions.amendments import CLAIM, Amendment, JsonEdit, encode_json
from fsmount.store.writing.transactions.transaction import Transaction

_V3_COPIES, _V2_COPIES = ["consolidated_metadata", "metadata"], ["metadata"]


def create_group(transaction: Transaction, catalog: Catalog, path: str) -> None:
    prepare_parent(transaction, catalog, path, listing := require_free(catalog, path))
    put_new_nodes(transaction, catalog, {path: zarr.group_documents(version_beside(listing))})


def require_free(catalog: Catalog, path: str) -> Listing:
    """Gives what is beside `path` now."""
    catalog.refresh()
    folder, _, name = path.rpartition("/")
    listing = require_listing(catalog.store, folder)
    if name in listing.folders or name in listing.files:
        raise ConflictError(f"{catalog.store.describe(path)} exists already")
    return listing


def version_beside(listing: Listing) -> int:
    """Of Zarr, for a new member of the folder that has this listing."""
    return 2 if ".zgroup" in listing.files and "zarr.json" not in listing.files else 3


def prepare_parent(transaction: Transaction, catalog: Catalog, path: str, listing: Listing) -> None:
    """An empty folder becomes a group."""
    folder, names = path.rpartition("/")[0], (*listing.folders, *listing.files)
    if all(name.startswith(OURS) for name in names) and catalog.open(folder) is None:
        edits: list[JsonEdit] = [("default", [], zarr.group_documents(3)["zarr.json"])]
        amend_node(transaction, catalog, folder, "zarr.json", edits)


def put_new_nodes(
    transaction: Transaction, catalog: Catalog, nodes: dict[str, zarr.Documents]
) -> None:
    """By path, in the order given. The last node is the one that holds any others."""
    store, (top, documents) = catalog.store, [*nodes.items()][-1]
    if not store.is_atomic:
        # Of two who make one name at once, the loser must stop before writing any chunk. The
        # winner's claim stops it or, once that is gone, the winner's metadata does.
        transaction.amend(
            store, Amendment(join(top, CLAIM), "claim", [uuid.uuid4().hex]), is_early=True
        )
        for name, content in documents.items():
            guard = Amendment(join(top, name), "absent", [encode_json(content).decode()])
            transaction.amend(store, guard, is_early=True)
    for path, documents in nodes.items():
        for name, content in documents.items():
            transaction.put_document(store, join(path, name), encode_json(content))
    files = [(path, *file) for path, documents in nodes.items() for file in documents.items()]
    amend_copies(transaction, catalog, [(p, name, ("put", [], doc)) for p, name, doc in files])
    join_group(transaction, catalog, top, nodes[top])


def join_group(
    transaction: Transaction, catalog: Catalog, path: str, documents: zarr.Documents
) -> None:
    """Where a group lists its members. With no `documents`, the node leaves the list."""
    for node, name, edit in nczarr_members.joining(catalog, path, documents):
        amend_node(transaction, catalog, node, name, [edit])


def consolidated_below(catalog: Catalog, path: str) -> dict[tuple[str, str], Any]:
    """The documents at or below `path` that a group above it has copied, by path and name."""
    found, steps = {}, path.split("/")
    for depth, name in itertools.product(range(len(steps)), ("zarr.json", ".zmetadata")):
        root, is_v3 = "/".join(steps[:depth]), name == "zarr.json"
        copies: Any = (document := catalog.document(root, name)) and document.content
        for step in _V3_COPIES if is_v3 else _V2_COPIES:
            copies = copies.get(step) if isinstance(copies, dict) else None
        for entry, content in copies.items() if isinstance(copies, dict) else ():
            node, _, file = join(root, join(entry, name * is_v3)).rpartition("/")
            if f"{node}/".startswith(f"{path}/"):
                found[node, file] = content
    return found


def amend_node(
    transaction: Transaction, catalog: Catalog, path: str, name: str, edits: list[JsonEdit]
) -> None:
    transaction.amend(catalog.store, Amendment(join(path, name), "json", edits))
    amend_copies(transaction, catalog, [(path, name, edit) for edit in edits])


def amend_copies(
    transaction: Transaction, catalog: Catalog, edits: Sequence[tuple[str, str, JsonEdit]]
) -> None:
    """Make edits, each to a node's document of some name, in the consolidated metadata above it.

    Where there is any, zarr-python and xarray see only what it lists.
    """
    by_key: dict[str, list[JsonEdit]] = {}
    for path, name, (verb, within, value) in edits:
        steps, is_v3 = path.split("/") if path else [], name == "zarr.json"
        holder = _V3_COPIES if is_v3 else _V2_COPIES
        for depth in range(len(steps)):
            root, below = "/".join(steps[:depth]), "/".join(steps[depth:])
            document = catalog.document(root, name if is_v3 else ".zmetadata")
            if document and isinstance(document.content.get(holder[0]), dict):
                entry = [*holder, below if is_v3 else join(below, name), *within]
                by_key.setdefault(document.key, []).append((verb, entry, value))
    for key, together in by_key.items():
        transaction.amend(catalog.store, Amendment(key, "json", together))
