"""Recognising Zarr arrays and groups.

A node's own metadata always wins, because consolidated metadata is a copy and can be stale. The
copy supplies names where the store cannot list, and stands in for metadata that is not served.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fsmount.store.arrays import StoredArray
from fsmount.store.arrays.stored import MEANING_ATTRIBUTES
from fsmount.store.catalog import Catalog
from fsmount.store.conventions import nczarr
from fsmount.store.drivers.zarr.array import open_array
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group
from fsmount.store.kv.values import Document
from fsmount.store.location import is_plain_name, join

_OWN_FILES = frozenset({"zarr.json", ".zgroup", ".zattrs", ".zmetadata", *nczarr.OWN_FILES})


def probe_v3(catalog: Catalog, path: str) -> StoredArray | Group | None:
    document = catalog.document(path, "zarr.json")
    return _v3_node(catalog, path, document) if document else None


def probe_v2(catalog: Catalog, path: str) -> StoredArray | Group | None:
    document = catalog.optional_document(path, ".zarray") or catalog.document(path, ".zgroup")
    if document is None:
        return None
    return _v2_node(catalog, path, document, catalog.optional_document(path, ".zattrs"))


def probe_consolidated(catalog: Catalog, path: str) -> StoredArray | Group | None:
    """A node known only from a copy. Its unwritten chunks fail, as it may have been deleted."""
    listing = catalog.list(path)
    if listing is not None and not (listing.files or listing.folders):
        return None
    for source, prefix, copies in _consolidations(catalog, path):
        found = {
            name: replace(source, content=content, key=join(path, name), nbytes=0)
            for name in ("zarr.json", ".zarray", ".zgroup", ".zattrs")
            if isinstance(content := copies.get(join(prefix, name)), dict)
        }
        if "zarr.json" in found:
            return _v3_node(catalog, path, found["zarr.json"])
        if document := found.get(".zarray") or found.get(".zgroup"):
            return _v2_node(catalog, path, document, found.get(".zattrs"))
    return None


def resized(shape: Sequence[int]) -> dict[str, Any]:
    return {"shape": [*shape]}


def _v3_node(catalog: Catalog, path: str, document: Document) -> StoredArray | Group:
    attributes = document.content.get("attributes")
    attributes = attributes if isinstance(attributes, dict) else {}
    node_type = document.content.get("node_type")
    if node_type == "array":
        return open_array(catalog, path, document, attributes)
    if node_type != "group":
        raise MetadataError(f"{catalog.store.describe(document.key)} is no Zarr array or group")
    children = _consolidated_children(catalog, path)
    return Group("zarr3", attributes, document.modified_ns, children, _OWN_FILES)


def _v2_node(
    catalog: Catalog, path: str, document: Document, zattrs: Document | None
) -> StoredArray | Group:
    attributes = zattrs.content if zattrs else {}
    modified_ns = max(document.modified_ns, zattrs.modified_ns if zattrs else 0)
    if document.key.endswith(".zarray"):
        document = replace(document, modified_ns=modified_ns)
        if zattrs and attributes.keys() & MEANING_ATTRIBUTES:
            document = replace(document, versions=document.versions + zattrs.versions)
        attributes = attributes | _left_unsaid_by_netcdf(catalog, path, document.content)
        return open_array(catalog, path, document, attributes)
    children = _consolidated_children(catalog, path)
    return Group("zarr2", nczarr.meant_attributes(attributes), modified_ns, children, _OWN_FILES)


def _left_unsaid_by_netcdf(catalog: Catalog, path: str, content: dict[str, Any]) -> dict[str, Any]:
    """What its old releases keep elsewhere. Only their own oddities are worth the requests."""
    found: dict[str, Any] = {}
    if content.get("dtype") in nczarr.OLD_CHARACTERS and not nczarr.find(nczarr.ARRAY, content):
        above = (
            catalog.optional_document(each[0], ".zattrs") for each in catalog.groups_above(path)
        )
        if any(nczarr.has_old_characters(zattrs.content) for zattrs in above if zattrs):
            found[nczarr.ARRAY] = {}
    if found or (isinstance(fill := content.get("fill_value"), list) and len(fill) == 1):
        for key in (nczarr.ARRAY, nczarr.TYPES):
            if side_file := catalog.optional_document(path, nczarr.SIDE_FILES[key]):
                found[key] = side_file.content
    return found


def _consolidated_children(catalog: Catalog, path: str) -> tuple[str, ...]:
    if catalog.list(path) is not None:
        return ()
    names: set[str] = set()
    for _, prefix, copies in _consolidations(catalog, path):
        start = prefix and prefix + "/"
        below = (key.removeprefix(start).partition("/") for key in copies if key.startswith(start))
        names.update(name for name, is_folder, _ in below if is_folder and is_plain_name(name))
    return tuple(sorted(names))


def _consolidations(catalog: Catalog, path: str) -> Iterator[tuple[Document, str, dict[str, Any]]]:
    """Each copy at or above `path`: its document, `path` relative to it, and metadata by key."""
    steps = path.split("/") if path else []
    for depth in range(len(steps), -1, -1):
        root, prefix = "/".join(steps[:depth]), "/".join(steps[depth:])
        with contextlib.suppress(MetadataError, KeyError, TypeError, AttributeError):
            if document := catalog.optional_document(root, "zarr.json"):
                nodes = document.content["consolidated_metadata"]["metadata"]
                yield document, prefix, {f"{name}/zarr.json": node for name, node in nodes.items()}
            elif document := catalog.optional_document(root, ".zmetadata"):
                yield document, prefix, {**document.content["metadata"]}
