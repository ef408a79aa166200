"""Changing single attributes of a stored node, while others may be changing the rest."""

import json
from collections.abc import Mapping
from typing import Any

from fsmount.store.arrays import StoredArray
from fsmount.store.catalog import Catalog
from fsmount.store.group import Group
from fsmount.store.location import join
from fsmount.store.writing.new_nodes import amend_node
from fsmount.store.writing.transactions.amendments import Amendment, JsonEdit
from fsmount.store.writing.transactions.transaction import Transaction

Changes = Mapping[tuple[str, ...], Any]
"""Values by their path among the attributes. None deletes."""

_DOCUMENTS = {"zarr3": "zarr.json", "zarr2": ".zattrs", "n5": "attributes.json"}


def format_of(node: object) -> str:
    """`zarr3`, `zarr2`, `n5` or `precomputed`. Empty for what has no attributes."""
    if isinstance(node, StoredArray):
        return node.description.storage["format"]
    return node.format if isinstance(node, Group) else ""


def set_attributes(transaction: Transaction, catalog: Catalog, path: str, changes: Changes) -> None:
    """Stages nothing for a value that is stored already."""
    node = catalog.node(path)
    name = _DOCUMENTS.get(format_of(node), "info")
    if name == "info" and isinstance(node, StoredArray):  # a precomputed volume's scales share it
        path = node.metadata_key.rpartition("/")[0]
    document, within = catalog.document(path, name), ["attributes"] * (name == "zarr.json")
    edits: list[JsonEdit] = [
        ("drop" if value is None else "put", [*within, *field], value)
        for field, value in changes.items()
        if _at(document and document.content, [*within, *field]) != json.loads(json.dumps(value))
    ]
    if not edits:
        return
    edits.insert(0, ("default", within, {}))
    if format_of(node).startswith("zarr"):
        amend_node(transaction, catalog, path, name, edits)
    else:
        transaction.amend(catalog.store, Amendment(join(path, name), "json", edits))


def set_mark(
    transaction: Transaction, catalog: Catalog, path: str, version: int, name: str, value: str
) -> None:
    """On a Zarr node that this transaction makes or moves, and that cannot be looked at yet."""
    within = ["attributes"] * (version == 3)
    edits: list[JsonEdit] = [("default", within, {}), ("put", [*within, name], value)]
    amend_node(transaction, catalog, path, _DOCUMENTS[f"zarr{version}"], edits)


def _at(content: Any, field: list[str]) -> Any:
    for step in field:
        content = content.get(step) if isinstance(content, dict) else None
    return content
