"""The folders at and above a table, which may say what it is. Some lie outside the source."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from fsmount.store.catalog import Catalog
from fsmount.store.errors import AccessDeniedError
from fsmount.store.kv.values import Listing, Stat
from fsmount.store.location import join
from fsmount.store.runtime.evidence import observe_unversioned


class Place(NamedTuple):
    catalog: Catalog
    folder: str
    way_down: str
    """From here to the table."""
    is_in_source: bool
    """Otherwise it may be huge or not ours to list, and things are asked for by name."""

    def stat(self, name: str) -> Stat | None:
        with contextlib.suppress(AccessDeniedError):
            if not self.is_in_source:
                return self.catalog.stat(join(self.folder, name))
            return (self.catalog.list(self.folder) or Listing()).files.get(name)
        return None

    def list(self, name: str) -> Listing | None:
        """None if there is no such folder."""
        if self.is_in_source:
            is_there = name in (self.catalog.list(self.folder) or Listing()).folders
            return self.catalog.list(join(self.folder, name)) if is_there else None
        with contextlib.suppress(AccessDeniedError):
            listing = self.catalog.list(join(self.folder, name))
            return listing if listing and listing.files else None
        return None


def places_from(catalog: Catalog, path: str) -> Iterator[Place]:
    """`path` itself, and then upwards."""
    way_down = ""
    yield Place(catalog, path, way_down, True)
    while path:
        path, _, name = path.rpartition("/")
        yield Place(catalog, path, way_down := join(name, way_down), True)
    around = catalog.remember(("around", ""), lambda: _around(catalog), lambda _: 0)
    catalog, path = around or (catalog, "")
    while path:
        path, _, name = path.rpartition("/")
        yield Place(catalog, path, way_down := join(name, way_down), False)


def _around(catalog: Catalog) -> tuple[Catalog, str] | None:
    observe_unversioned()  # so that what it has found expires with the source's own folders
    if (around := catalog.store.surroundings()) is None:
        return None
    return Catalog(around[0], catalog.engine, (), lambda *_: None), around[1]
