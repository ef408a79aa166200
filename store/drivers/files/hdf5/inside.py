"""The groups and datasets of an HDF5 file."""

from fsmount.store.arrays import NodeArray
from fsmount.store.drivers.files.hdf5.arrays import format_name, stored_array
from fsmount.store.drivers.files.hdf5.facts import External, GroupFacts, Virtual
from fsmount.store.drivers.files.hdf5.places import Found, find
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.group import Group


class Hdf5(Inside):
    def node(self, path: str) -> NodeArray | Group:
        file, facts = self.found(path)
        if isinstance(facts, GroupFacts):
            format = format_name(facts.is_netcdf)
            return self.group(format, facts.attributes, facts.children, facts.notes)
        if isinstance(facts.layout, External | Virtual):
            raise file.refusal(f"{path} has its values in other files")
        return stored_array(self, path, file, facts)

    def found(self, path: str) -> Found:
        """A link back to a group above it is refused, so that a walk of the folders ends."""
        here, above = find(self.file, b"/"), set()
        for name in filter(None, path.split("/")):
            if not (here and isinstance(group := here.facts, GroupFacts)):
                raise self.file.refusal(f"it has no {path}")
            if name not in group.children:
                raise self.file.refusal(f"it has no {path}")
            above.add((here.file.identity, group.address))
            here = find(here.file, group.path.rstrip(b"/") + b"/" + group.children[name])
        if here is None:
            raise self.file.refusal(f"{path} is a link to something that does not exist")
        if isinstance(here.facts, GroupFacts) and (here.file.identity, here.facts.address) in above:
            raise self.file.refusal(f"{path} is a link back to a group that it is in")
        return here
