"""Where each folder's ordinary files are in the store.

In a group or a plain folder they are plain objects. Any other folder is a dataset or is made by us,
so its files go under a dot-name inside the dataset, which other libraries pass over.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fsmount.errors import NoSuchPathError
from fsmount.paths.base import Source
from fsmount.paths.stored import GroupPath
from fsmount.store.conventions.ome.members import LABELS
from fsmount.store.drivers.blob import Blob
from fsmount.store.drivers.parquet.discovery import TRANSACTION_LOGS
from fsmount.store.errors import CancelledError, StoreError, ViewError
from fsmount.store.kv.values import Listing, Stat
from fsmount.store.location import OURS, join
from fsmount.tree.folders import DatasetFolder
from fsmount.tree.groups import plain_file
from fsmount.tree.nodes import AppendFolder, File, Folder, Node

log = logging.getLogger(__name__)

INSIDE = f"{OURS}-files-v1"
PLACEHOLDER = f"{OURS}-folder-v1"
"""An empty object. Without one, a store forgets a folder that has nothing in it."""


@dataclass(frozen=True)
class Shelf:
    source: Source
    key: str
    above: "Shelf | None" = None
    """Inside a dataset, that of the folder above."""
    is_plain: bool = False

    def listing(self) -> Listing:
        """A view is asked about only if the folder above says that it has files."""
        is_absent = self.above and self.key.rpartition("/")[2] not in self.above.listing().folders
        if is_absent or not self.source.catalog.store.holds_any_object:
            return Listing()
        return self.source.catalog.list(self.key) or Listing()

    def below(self, name: str) -> "Shelf":
        top = Shelf(self.source, join(self.key, INSIDE)) if self.is_plain else self
        return Shelf(self.source, join(top.key, name), top)

    def file(self, name: str, stat: Stat) -> File:
        return plain_file(Blob(self.source.catalog, join(self.key, name), stat))


class OrdinaryFolder(Folder):
    """One that somebody made inside a dataset."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def explain(self) -> dict[str, Any]:
        return {"kind": "folder of ordinary files"}


def shelf_of(folder: Folder) -> Shelf | None:
    """None where nothing is stored, as for a mount file's top and its computed arrays."""
    path = folder.path if isinstance(folder, DatasetFolder) else None
    above, name = folder.above or (None, "")
    outer = shelf_of(above) if above and not isinstance(folder, AppendFolder) else None
    if path is None or path.key is None or path.source is None:
        return outer and outer.below(name)
    if isinstance(path, GroupPath):
        if outer and not outer.is_plain and name != LABELS:  # its objects are the dataset's
            return outer.below(name)
        listing = path.source.catalog.list(path.key)
        if not (listing and TRANSACTION_LOGS & listing.folders):
            return Shelf(path.source, path.key, is_plain=True)
    return Shelf(path.source, join(path.key, INSIDE))


def child_of(folder: Folder, name: str) -> Node:
    """Ours come first, so that they cost no request and nothing can shadow them."""
    try:
        node = folder.child(name)
    except (NoSuchPathError, ViewError):
        shelf = shelf_of(folder)
        listing = _listing_inside(shelf) if not name.startswith(OURS) else Listing()
        if not shelf or not (name in listing.files or name in listing.folders):
            raise
        stat = listing.files.get(name)
        node = shelf.file(name, stat) if stat else OrdinaryFolder(shelf.source)
    if isinstance(node, Folder):
        node.above = node.above or (folder, name)
    elif isinstance(node, File) and node.sources and not node.generations:
        _mark_if_ordinary(node, shelf_of(folder), name)
    return node


def entries_of(folder: Folder) -> Iterator[tuple[str, Node]]:
    shelf = shelf_of(folder)
    listing = _listing_inside(shelf)
    unseen = {name for name in (*listing.files, *listing.folders) if not name.startswith(OURS)}
    for name, node in folder.entries():
        unseen.discard(name)
        if isinstance(node, File):
            _mark_if_ordinary(node, shelf, name)
        yield name, node
    for name in sorted(unseen):
        assert shelf
        if stat := listing.files.get(name):
            _mark_if_ordinary(file := shelf.file(name, stat), shelf, name)
            yield name, file
        else:
            yield name, Folder()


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
