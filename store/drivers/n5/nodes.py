"""Recognising N5 datasets, groups and pyramids."""

import itertools
from collections.abc import Sequence
from typing import Any

from fsmount.store.catalog import Catalog
from fsmount.store.conventions import fields
from fsmount.store.conventions.volumes import LEVEL_NAME
from fsmount.store.drivers.n5.array import N5Array
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group
from fsmount.store.kv.values import Document
from fsmount.store.location import join

_ATTRIBUTES = "attributes.json"
_OWN_FILES = frozenset({_ATTRIBUTES})
_MOST_LEVELS = 64


def probe(catalog: Catalog, path: str) -> N5Array | Group | None:
    """Other programs also write files of that name, so it must look like N5 or lie within it."""
    try:
        document = catalog.document(path, _ATTRIBUTES)
    except MetadataError:
        if _is_within_n5(catalog, path) or catalog.store.describe(path).endswith(".n5"):
            raise
        return None
    if document is None:
        return None
    if _is_dataset(document):
        with fields.reading(catalog.store.describe(document.key)):
            return N5Array(catalog, path, document)
    if "n5" in document.content or _is_within_n5(catalog, path) or level_names(catalog, path):
        return Group("n5", document.content, document.modified_ns, own_files=_OWN_FILES)
    return None


def probe_bare_pyramid(catalog: Catalog, path: str) -> Group | None:
    """A group needs no attributes file."""
    return Group("n5", {}, 0) if level_names(catalog, path) else None


def level_names(catalog: Catalog, path: str) -> list[str]:
    """`s0`, `s1`, ..., if `s0` is a dataset."""
    listing = catalog.list(path)

    def is_level(name: str) -> bool:
        try:
            document = catalog.optional_document(join(path, name), _ATTRIBUTES)
        except MetadataError:
            return False
        return document is not None and _is_dataset(document)

    if listing is None:
        return list(itertools.takewhile(is_level, (f"s{n}" for n in range(_MOST_LEVELS))))
    if "s0" not in listing.folders or not is_level("s0"):
        return []
    return sorted(filter(LEVEL_NAME.fullmatch, listing.folders), key=lambda name: int(name[1:]))


def resized(shape: Sequence[int]) -> dict[str, Any]:
    return {"dimensions": [*shape][::-1]}


def _is_dataset(document: Document) -> bool:
    """BigDataViewer gives groups a `dataType` too."""
    return "dimensions" in document.content and "dataType" in document.content


def _is_within_n5(catalog: Catalog, path: str) -> bool:
    return any(group.format == "n5" for _, group, _ in catalog.groups_above(path))
