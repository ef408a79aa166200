"""A saved NetCDF file, classic or NetCDF-4, as the readers of sources see it."""

import itertools

from fsmount.errors import RefusedSaveError
from fsmount.formats.spool import IncompleteError, Spool, UnfinishedError
from fsmount.formats.spool_source import as_source
from fsmount.store.arrays import Array, NodeArray
from fsmount.store.drivers.files import formats
from fsmount.store.drivers.files.arrays import FileArray
from fsmount.store.drivers.files.hdf5.facts import GroupFacts, Unwritten
from fsmount.store.drivers.files.hdf5.inside import Hdf5
from fsmount.store.drivers.files.hdf5.places import dataset_at, find
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group
from fsmount.store.runtime.engine import Engine

_CHUNKS_AT_ONCE = 4096


class SavedDataset:
    """The spool must not change while this is in use."""

    def __init__(self, spool: Spool, engine: Engine) -> None:
        file = as_source(spool, engine, "the file")
        format = formats.format_shown_by(file)
        if format is None or ".nc" not in format.suffixes:
            raise IncompleteError("it is no NetCDF file")
        self.is_classic = spool.read(0, 3) == b"CDF"
        self.stored: dict[str, NodeArray] = {}
        """The variables, with their numbers and attributes as they are in the file."""
        self.arrays: dict[str, Array] = {}
        """The same, with their missing values, signs and maps understood."""
        try:
            catalog = formats.open_file(file)
            group = catalog.node("")
            assert isinstance(group, Group)
            for name in group.children:
                node, array = catalog.node(name), catalog.open(name)
                if not (isinstance(node, NodeArray) and isinstance(array, Array)):
                    raise RefusedSaveError(f"it has the group {name}; save each group by itself")
                if node.shape and not node.description.names_are_stated:
                    raise RefusedSaveError(f"the dimensions of {name} have no names")
                self.stored[name], self.arrays[name] = node, array
        except MetadataError as error:
            raise IncompleteError(str(error).replace("the file: ", "")) from None
        if group.notes:
            raise RefusedSaveError(f"not all of it can be read: {group.notes[0]}")
        if not self.arrays:
            raise UnfinishedError("it has no variables")
        self.attributes = group.attributes

    def require_written(self) -> None:
        """NetCDF-4 gives values no room until they are written, so a gap shows.

        A scalar may be there only for its attributes, as a grid mapping is.
        """
        for name, array in self.stored.items():
            if array.shape and all(array.shape) and _has_gaps(array):
                raise UnfinishedError(f"some values of {name} were never written")


def _has_gaps(array: NodeArray) -> bool:
    if not isinstance(array.home, Hdf5):
        return False
    file = array.home.file
    top = find(file, b"/")
    links = top.facts.children if top and isinstance(top.facts, GroupFacts) else {}
    _, facts = dataset_at(file, "/" + links[array.path].decode())  # NetCDF prefixes some names
    if isinstance(facts.layout, Unwritten) or facts.shape != facts.stored_shape:
        return True
    if isinstance(array, FileArray):
        indices = itertools.product(*(range(axis.chunk_count) for axis in array.description.axes))
        while some := list(itertools.islice(indices, _CHUNKS_AT_ONCE)):
            if None in array.spans(some):
                return True
    return False
