"""Outputs: the datasets that saving a file has made, and that may be replaced, moved and removed.

A mark on the node says so, and goes when another program overwrites the node. So that a listing
need open no member, the file's name is also recorded in the folder above.
"""

import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from fsmount.store.arrays import StoredArray
from fsmount.store.arrays.description import MARK_PREFIX, marks_among
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.xarray_dimensions import Dimensions, dimensions_in
from fsmount.store.errors import NotWritableError
from fsmount.store.group import Group
from fsmount.store.kv.base import ANYTHING
from fsmount.store.location import OURS, is_plain_name, join
from fsmount.store.writing import new_labels
from fsmount.store.writing.attributes import format_of, set_mark
from fsmount.store.writing.new_nodes import (
    amend_copies,
    consolidated_below,
    join_group,
    require_free,
)
from fsmount.store.writing.transactions.amendments import JsonEdit
from fsmount.store.writing.transactions.transaction import Transaction

MARK = f"{MARK_PREFIX}saved_as"
RECORDS = f"{OURS}-outputs-v1"
_SUFFIXES = ("ome.tiff", "ome.tif", "tiff", "tif", "npy", "nrrd", "nii", "nii.gz", "mrc")
_DOCUMENTS = {"zarr3": ["zarr.json"], "zarr2": [".zarray", ".zgroup", ".zattrs"]}


def new_marks(name: str) -> dict[str, str]:
    """Two who make one name at once must differ in their metadata, or each would pass for both."""
    return {MARK: name, f"{MARK_PREFIX}id": uuid.uuid4().hex}


def split_name(name: str) -> tuple[str, str] | None:
    """The dataset that a file of this name would make, and its suffix in lower case."""
    for suffix in _SUFFIXES:
        stem, ending = name[: -len(suffix) - 1], name[-len(suffix) - 1 :]
        if ending.lower() == f".{suffix}" and is_plain_name(stem):
            return stem, suffix
    return None


def saved_name(catalog: Catalog, key: str) -> str | None:
    """The name of the file that made the dataset. A copy under another name is no output."""
    node = catalog.neighbour(key)
    marks = node.description.marks if isinstance(node, StoredArray) else {}
    name = (marks_among(node.attributes) if isinstance(node, Group) else marks).get(MARK, "")
    parts = split_name(name)
    return name if parts and catalog.store.describe(key).endswith(f"/{parts[0]}") else None


def is_in_output(catalog: Catalog, key: str) -> bool:
    steps = key.split("/") if key else []
    return any(saved_name(catalog, "/".join(steps[:depth])) for depth in range(len(steps) + 1))


def listed_outputs(catalog: Catalog, folder: str) -> dict[str, str]:
    """Their files' names, by the datasets'. A folder without any costs no request of its own."""
    listing = catalog.list(folder)
    if (
        listing
        and not catalog.store.holds_any_object
        and folder not in catalog.store.unlisted_folders
    ):
        named = {name: saved_name(catalog, join(folder, name)) for name in sorted(listing.folders)}
        return {stem: name for stem, name in named.items() if name}
    present = listing.folders if listing else ()
    return {stem: name for name, stem in _records(catalog, folder).items() if stem in present}


def dimensions_beside(catalog: Catalog, key: str) -> Dimensions | None:
    """Of the group that `key` is in. Outputs take their names from these, and add none."""
    folder, _, name = key.rpartition("/")
    return dimensions_in(catalog, folder, {name, *listed_outputs(catalog, folder)})


def stage_record(transaction: Transaction, catalog: Catalog, key: str, name: str | None) -> None:
    """Make `name` the one file that is listed for the dataset, or list none."""
    (folder, _, stem), store = key.rpartition("/"), catalog.store
    recorded = [other for other, its in _records(catalog, folder).items() if its == stem]
    for other in recorded:
        if other != name:
            transaction.remove(store, join(folder, f"{RECORDS}/{other}"))
    if name and name not in recorded and store.holds_any_object:
        transaction.put_document(store, join(folder, f"{RECORDS}/{name}"), b"", replaces=ANYTHING)


def stage_removal(transaction: Transaction, catalog: Catalog, key: str) -> None:
    """Of an output, a group or a plain folder, with all that is in it."""
    catalog.refresh()
    _forget(transaction, catalog, key)
    transaction.remove(catalog.store, key)


def why_not_movable(catalog: Catalog, old_key: str, new_key: str) -> str | None:
    """Where a dataset would have to be made differently, its file must be saved afresh."""
    old_folder, new_folder = (key.rpartition("/")[0] for key in (old_key, new_key))
    node, parent = catalog.neighbour(old_key), catalog.neighbour(new_folder)
    dimensions = dimensions_beside(catalog, new_key) if node else None
    if dimensions and new_key.rpartition("/")[2] in dimensions.axes:
        return "that is the name of a dimension"
    if old_folder == new_folder:
        return None
    if any(new_labels.image_labelled_by(catalog, each) for each in (old_folder, new_folder)):
        return "a label image belongs to its image"
    if {format_of(node), format_of(parent)} == {"zarr2", "zarr3"}:
        return "the group there has another version of Zarr"
    is_array = isinstance(node, StoredArray)
    if dimensions and (
        is_array or (saved_name(catalog, old_key) and not dimensions.are_only_voxels)
    ):
        return "it lacks the dimensions of the xarray group there"
    return None


def stage_move(
    transaction: Transaction, catalog: Catalog, old_key: str, new_key: str, name: str | None = None
) -> None:
    """Of an output, a group or a plain folder, with all that is in it.

    An output's file is then called `name`, by default with the suffix that it had. What is at
    `new_key` is replaced if it is an output.
    """
    catalog.refresh()
    if reason := why_not_movable(catalog, old_key, new_key):
        raise NotWritableError(f"{catalog.store.describe(old_key)} cannot be moved: {reason}")
    node, old_name = catalog.neighbour(old_key), saved_name(catalog, old_key)
    if old_key != new_key:
        _stage_objects(transaction, catalog, old_key, new_key)
    if old_name:
        old_stem, (folder, _, stem) = old_key.rpartition("/")[2], new_key.rpartition("/")
        name = name or stem + old_name.removeprefix(old_stem)
        version = int(format_of(node)[-1])
        set_mark(transaction, catalog, new_key, version, MARK, name)
        stage_record(transaction, catalog, new_key, name)
        if new_labels.image_labelled_by(catalog, folder):
            new_labels.register(transaction, catalog, version, new_key)


def drop_copies(
    transaction: Transaction, catalog: Catalog, documents: Iterable[tuple[str, str]]
) -> None:
    """Take documents, by path and name, out of the consolidated metadata above them."""
    amend_copies(transaction, catalog, [(*each, ("drop", [], None)) for each in documents])


def _stage_objects(transaction: Transaction, catalog: Catalog, old_key: str, new_key: str) -> None:
    if saved_name(catalog, new_key):
        drop_copies(transaction, catalog, consolidated_below(catalog, new_key))
        transaction.remove(catalog.store, new_key)
    else:
        require_free(catalog, new_key)
    copies: list[tuple[str, str, JsonEdit]] = [
        (new_key + path.removeprefix(old_key), name, ("put", [], content))
        for path, name, content in _documents_below(catalog, old_key)
    ]
    transaction.move(catalog.store, old_key, new_key)
    _forget(transaction, catalog, old_key)
    amend_copies(transaction, catalog, copies)
    own = {name: edit[2] for path, name, edit in copies if path == new_key}
    join_group(transaction, catalog, new_key, own)


def _forget(transaction: Transaction, catalog: Catalog, key: str) -> None:
    stage_record(transaction, catalog, key, None)
    drop_copies(transaction, catalog, consolidated_below(catalog, key))
    join_group(transaction, catalog, key, {})
    if new_labels.image_labelled_by(catalog, key.rpartition("/")[0]):
        new_labels.unregister(transaction, catalog, key)


def _documents_below(catalog: Catalog, path: str) -> Iterator[tuple[str, str, Any]]:
    """Of each Zarr node, parents first."""
    node = catalog.neighbour(path)
    for name in _DOCUMENTS.get(format_of(node), ()):
        if document := catalog.document(path, name):
            yield path, name, document.content
    listing = catalog.list(path) if isinstance(node, Group) else None
    for name in sorted(listing.folders if listing else ()):
        if not name.startswith(OURS):
            yield from _documents_below(catalog, join(path, name))


def _records(catalog: Catalog, folder: str) -> dict[str, str]:
    """The datasets' names, by their files'."""
    listing = catalog.list(folder)
    records = (
        catalog.list(join(folder, RECORDS)) if listing and RECORDS in listing.folders else None
    )
    names = sorted(records.files) if records else ()
    return {name: parts[0] for name in names if (parts := split_name(name))}
