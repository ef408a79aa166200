"""The groups and datasets of an HDF5 file."""

from dataclasses import replace

from fsmount.store.arrays import NodeArray
from fsmount.store.drivers.files.hdf5 import bigdataviewer, imaris
from fsmount.store.drivers.files.hdf5.arrays import format_name
from fsmount.store.drivers.files.hdf5.facts import Facts, GroupFacts
from fsmount.store.drivers.files.hdf5.other_files import array_of
from fsmount.store.drivers.files.hdf5.places import Found, find
from fsmount.store.drivers.files.hdf5.volumes import Pyramid
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group

_MOST_DETOURS = 3
"""Groups that link to one another have more paths between them than any walk could visit."""
_PYRAMID_BYTES = 16 << 10


class Hdf5(Inside):
    def node(self, path: str) -> NodeArray | Group:
        if (reached := self._reach(path)) is None:
            return self._level(path)
        file, facts = reached
        if not isinstance(facts, GroupFacts):
            return array_of(self, path, file, facts)
        group = self.group(format_name(facts.is_netcdf), facts.attributes, facts.children)
        if isinstance(pyramid := self._pyramid(path, facts), Pyramid):
            children = (*map(str, range(len(pyramid.levels))), *group.children)
            attributes = facts.attributes | pyramid.attributes
            return self.group(pyramid.format, attributes, children, facts.notes)
        return replace(group, notes=(*facts.notes, *filter(None, [pyramid])))

    def _level(self, path: str) -> NodeArray:
        above, _, name = path.rpartition("/")
        reached = self._reach(above) if name.isdecimal() else None
        if reached and isinstance(pyramid := self._pyramid(above, reached.facts), Pyramid):
            return pyramid.level(self, path, int(name))
        raise self.file.refusal(f"it has no {path}")

    def _pyramid(self, path: str, facts: Facts) -> Pyramid | str | None:
        """A text says why a group that should be one is not."""
        if not isinstance(facts, GroupFacts):
            return None
        if not (bigdataviewer.is_setup(path, facts) if path else imaris.is_imaris(facts)):
            return None

        def make() -> Pyramid | str:
            try:
                return bigdataviewer.Setup(self, path, facts) if path else imaris.Imaris(self)
            except MetadataError as error:
                return f"shown as plain arrays: {error}"

        return self.catalog.remember(("pyramid", path), make, lambda _: _PYRAMID_BYTES)

    def _reach(self, path: str) -> Found | None:
        """A link back to a group above it is refused, so that a walk of the folders ends."""
        here, above, detours = find(self.file, b"/"), set(), 0
        for name in filter(None, path.split("/")):
            if not (here and isinstance(group := here.facts, GroupFacts)):
                return None
            if name not in group.children:
                return None
            above.add((here.file.identity, group.address))
            link = here.file.identity, group.path.rstrip(b"/") + b"/" + group.children[name]
            if (here := find(here.file, link[1])) is None:
                raise self.file.refusal(f"{path} is a link to something that does not exist")
            if isinstance(found := here.facts, GroupFacts):
                if (here.file.identity, found.address) in above:
                    raise self.file.refusal(f"{path} is a link back to a group that it is in")
                detours += found.is_shared or link != (here.file.identity, found.path)
                if detours > _MOST_DETOURS:
                    links = f"over {_MOST_DETOURS} links to groups that have other paths too"
                    raise self.file.refusal(f"{path} goes through {links}; take a shorter one")
        return here
