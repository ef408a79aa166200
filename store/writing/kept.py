"""Bytes that are kept with a stored array, where its format has no place for them.

They lie in the array's own folder, which no Zarr reader lists. A store that holds only Zarr's keys
has them as attributes instead.
"""

import base64
import binascii
from collections.abc import Mapping
from typing import NamedTuple

from fsmount.store.arrays.description import MARK_PREFIX
from fsmount.store.catalog import MAX_METADATA_BYTES, Catalog
from fsmount.store.errors import MetadataError
from fsmount.store.kv.base import ANYTHING, Expected
from fsmount.store.location import KEPT, join
from fsmount.store.writing.new_nodes import amend_node
from fsmount.store.writing.transactions.amendments import JsonEdit
from fsmount.store.writing.transactions.transaction import Transaction

_MOST_ATTRIBUTE_BYTES = 4 << 20


class Kept(NamedTuple):
    data: bytes
    version: str | None = None
    modified_ns: int = 0


def most_kept_bytes(catalog: Catalog) -> int:
    return MAX_METADATA_BYTES if catalog.store.holds_any_object else _MOST_ATTRIBUTE_BYTES


def may_be_kept(catalog: Catalog, path: str, name: str) -> bool:
    """One listing answers for all names, most of which are absent."""
    listing = catalog.list(join(path, KEPT)) if catalog.store.holds_any_object else None
    return listing is None or name in listing.files


def read_kept(catalog: Catalog, path: str, marks: Mapping[str, str], name: str) -> Kept | None:
    """`marks` are those of the array at `path`."""
    store, key = catalog.store, _key(path, name)
    if not store.holds_any_object:
        try:
            return Kept(base64.b64decode(text)) if (text := marks.get(_mark(name))) else None
        except binascii.Error as error:
            raise MetadataError(f"{store.describe(path)}: {_mark(name)}: {error}") from None

    def fetch() -> Kept | None:
        value = store.read(key, limit=MAX_METADATA_BYTES, not_before=catalog.not_before(key))
        if value is None:
            return None
        return Kept(bytes(value.data), value.stat.fingerprint, value.stat.modified_ns)

    return catalog.remember(("kept", key), fetch, lambda kept: len(kept.data) if kept else 0)


def stage_kept(
    transaction: Transaction,
    catalog: Catalog,
    path: str,
    name: str,
    data: bytes | None,
    *,
    replaces: Expected = ANYTHING,
) -> None:
    """None deletes. The array may be one that this transaction creates."""
    if not catalog.store.holds_any_object:
        text = data and base64.b64encode(data).decode()
        edits: list[JsonEdit] = [("default", ["attributes"], {})]
        edits.append(("put" if text else "drop", ["attributes", _mark(name)], text))
        amend_node(transaction, catalog, path, "zarr.json", edits)
    elif data is None:
        transaction.remove(catalog.store, _key(path, name))
    else:
        transaction.put_document(catalog.store, _key(path, name), data, replaces=replaces)


def _key(path: str, name: str) -> str:
    return join(path, f"{KEPT}/{name}")


def _mark(name: str) -> str:
    return f"{MARK_PREFIX}kept_{name}"
