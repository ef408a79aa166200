"""What is inside a file, as groups and arrays to which Zarr's conventions apply."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any

from fsmount.store.arrays.stored import NodeArray
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.drivers.interpretation import interpret
from fsmount.store.errors import NotWritableError
from fsmount.store.group import Group
from fsmount.store.kv.layer import Layer
from fsmount.store.kv.values import NOW, Listing
from fsmount.store.location import is_plain_name

VIEWS = ".views"
"""Ends the name of the folder, beside a file, that is its dataset."""
READ_ONLY = "a file is a read-only source; to change its values, make a store with fsmount copy"


def url_inside(file: SourceFile) -> str:
    return file.url + VIEWS if file.key else file.url


class Inside(Layer):
    """A store with folders and no objects, so that a catalog can walk a file as it does a Zarr.

    A format says what is at each path. An image with levels or channels is a group with OME's
    attributes, and a variable names its axes and has CF's.
    """

    holds_any_object = False

    def __init__(self, file: SourceFile, url: str | None = None) -> None:
        super().__init__(file.store, url or url_inside(file))
        self.file = file
        self.catalog = Catalog(self, file.engine, [self._probe], interpret)

    @abc.abstractmethod
    def node(self, path: str) -> NodeArray | Group:
        """The top, or a child that its group has named. Raises `MetadataError`, saying why not."""

    def group(
        self,
        format: str,
        attributes: Mapping[str, Any],
        children: Iterable[str],
        notes: Iterable[str] = (),
    ) -> Group:
        names = tuple(filter(is_plain_name, children))
        modified_ns = self.file.stat.modified_ns
        return Group(format, attributes, modified_ns, names, notes=(*notes,), is_in_a_file=True)

    def why_read_only(self, path: str) -> str:
        return READ_ONLY

    def allow_writes(self, *, single_writer: bool) -> None:
        raise NotWritableError(f"{self.url}: {READ_ONLY}")

    def _probe(self, catalog: Catalog, path: str) -> NodeArray | Group | None:
        above, _, name = path.rpartition("/")
        listing = catalog.list(above) if path else None
        return None if listing and name not in listing.folders else self.node(path)

    def _list(self, folder: str, not_before: float = NOW) -> Listing:
        group = self.catalog.neighbour(folder)
        names = set(group.children) if isinstance(group, Group) else set()
        return Listing(names, modified_ns=self.file.stat.modified_ns)

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> None:
        return None

    def _stat(self, key: str, not_before: float = NOW) -> None:
        return None
