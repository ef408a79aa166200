"""Ordinary files in the tree: which shelf each folder has, and what is on it."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from fsmount.errors import NoSuchPathError
from fsmount.paths.base import ArrayPath, RelabelPath, Source
from fsmount.paths.relabel import BEHIND_THE_LINK, RELABEL
from fsmount.paths.shelf import INSIDE, Shelf
from fsmount.paths.stored import GroupPath
from fsmount.paths.variables import VariablesPath
from fsmount.store.conventions.ome.members import LABELS
from fsmount.store.drivers.blob import Blob
from fsmount.store.errors import CancelledError, StoreError, ViewError
from fsmount.store.kv.values import Listing, Stat
from fsmount.store.location import OURS, PLACEHOLDER, join
from fsmount.tree.arrays.advice import IF_EXACT
from fsmount.tree.arrays.sheet import SHEETS
from fsmount.tree.arrays.views_folder import VIEWS
from fsmount.tree.folders import DatasetFolder
from fsmount.tree.links import Link, ListedLink
from fsmount.tree.nodes import AppendFolder, File, Folder, Node
from fsmount.tree.plain_files import PlainFile

log = logging.getLogger(__name__)

_ONCE_FREE = frozenset({*SHEETS, "data.geo.tif", "data.zarr", "dataset.zarr", IF_EXACT})
"""Earlier versions stored ordinary files and folders of these names. Such a one hides ours."""
_ONCE_FREE_SUFFIXES = (".nii.gz", ".h5", ".slide.tif", ".parquet", ".xlsx")
"""The same in tables too, and also for the aliases of views, such as `flip_y.h5`."""


class OrdinaryFolder(Folder):
    """One that somebody made inside a dataset."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def explain(self) -> dict[str, Any]:
        return {"kind": "folder of ordinary files"}


def shelf_of(folder: Folder) -> Shelf | None:
    """None where nothing is stored, as for a mount file's top and its computed arrays."""
    if folder.is_sealed:
        return None
    path = folder.path if isinstance(folder, DatasetFolder) else None
    above, name = folder.above or (None, "")
    outer = shelf_of(above) if above and not isinstance(folder, AppendFolder) else None
    if path is None or path.key is None or path.source is None:
        return outer and outer.below(name)
    if isinstance(path, GroupPath):
        # Its objects are the dataset's, unless it is the top of a store of its own.
        if outer and path.key and not outer.is_plain and name != LABELS:
            return outer.below(name)
        return Shelf(path.source, path.key, is_plain=True)
    return Shelf(path.source, join(path.key, INSIDE))


def file_on(shelf: Shelf, name: str, stat: Stat) -> File:
    file = PlainFile(Blob(shelf.source.catalog, join(shelf.key, name), stat))
    file.shelf = shelf
    return file


def child_of(folder: Folder, name: str) -> Node:
    """Ours come first, so that they cost no request and no new file can shadow them."""
    if _was_once_free(folder, name):
        listing = _listing_inside(shelf := shelf_of(folder))
        if shelf and (stored := listing.files.get(name)):
            return file_on(shelf, name, stored)
        if shelf and name in listing.folders:
            made = OrdinaryFolder(shelf.source)
            made.above = folder, name
            return made
    try:
        node = folder.child(name)
    except (NoSuchPathError, ViewError):
        shelf = shelf_of(folder)
        listing = _listing_inside(shelf) if not name.startswith(OURS) else Listing()
        if not shelf or not (name in listing.files or name in listing.folders):
            raise
        stat = listing.files.get(name)
        node = file_on(shelf, name, stat) if stat else OrdinaryFolder(shelf.source)
    is_in_an_array = isinstance(getattr(folder, "path", None), ArrayPath)  # and not a mount file
    if name == RELABEL and is_in_an_array and isinstance(getattr(node, "path", None), RelabelPath):
        return Link(BEHIND_THE_LINK, folder.modified_ns)
    if isinstance(node, Folder):
        node.above = node.above or (folder, name)
    elif isinstance(node, File) and node.sources and not node.generations:
        _mark_if_ordinary(node, shelf_of(folder), name)
    return node


def entries_of(folder: Folder) -> Iterator[tuple[str, Node]]:
    shelf = shelf_of(folder)
    listing = _listing_inside(shelf)
    unseen = {name for name in (*listing.files, *listing.folders) if not name.startswith(OURS)}
    # The files that were saved in relabel must not lead a walk into it.
    lacks_link = BEHIND_THE_LINK in listing.folders and _links_to_relabel(folder)
    unseen -= {BEHIND_THE_LINK} if lacks_link else set()
    for name, node in folder.entries():
        lacks_link = lacks_link and name != RELABEL
        if name in unseen and _was_once_free(folder, name):
            continue
        unseen.discard(name)
        if isinstance(node, File):
            _mark_if_ordinary(node, shelf, name)
        yield name, node
    if lacks_link:
        yield RELABEL, ListedLink()
    for name in sorted(unseen):
        assert shelf
        stat = listing.files.get(name)
        yield name, file_on(shelf, name, stat) if stat else Folder()


def _links_to_relabel(folder: Folder) -> bool:
    with contextlib.suppress(NoSuchPathError, ViewError):
        return isinstance(child_of(folder, RELABEL), Link)
    return False


def _was_once_free(folder: Folder, name: str) -> bool:
    if not isinstance(folder, DatasetFolder):
        return False
    if name == VIEWS and folder.views and (shelf := shelf_of(folder)):
        # A file that is saved in ours is stored under that name too, but mkdir leaves a mark.
        is_made = PLACEHOLDER in _listing_inside(shelf.below(name)).files
        return is_made or name in _listing_inside(shelf).files
    is_of_arrays = isinstance(folder.path, ArrayPath | VariablesPath)
    if name.endswith(_ONCE_FREE_SUFFIXES):
        return is_of_arrays or folder.path.is_table
    return is_of_arrays and (name in _ONCE_FREE or name.partition(".")[0] == RELABEL)


def _mark_if_ordinary(file: File, shelf: Shelf | None, name: str) -> None:
    if shelf and file.sources == {shelf.source.catalog.store.location(join(shelf.key, name))}:
        file.shelf = shelf


def _listing_inside(shelf: Shelf | None) -> Listing:
    """Cached arrays stay usable on a read-only mount while their store is away."""
    if shelf and not shelf.is_plain:
        try:
            return shelf.listing()
        except StoreError as error:
            if shelf.source.options.can_write or isinstance(error, CancelledError):
                raise
            log.warning("ordinary files are left out: %s", error)
    return Listing()
