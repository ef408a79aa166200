"""A saved NetCDF file, classic or NetCDF-4, as the readers of sources see it."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.spool import IncompleteError, Spool, UnfinishedError
from fsmount.formats.spool_source import as_source
from fsmount.store.arrays import Array, Cost, NodeArray, Selection, shape_of
from fsmount.store.drivers.files import formats
from fsmount.store.drivers.files.arrays import FileArray
from fsmount.store.drivers.files.hdf5.facts import GroupFacts, Unwritten
from fsmount.store.drivers.files.hdf5.inside import Hdf5
from fsmount.store.drivers.files.hdf5.places import dataset_at, find
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group
from fsmount.store.location import derive_key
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
        self._nodes: dict[str, NodeArray] = {}
        meant: dict[str, Array] = {}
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
                self._nodes[name], meant[name] = node, array
        except MetadataError as error:
            raise IncompleteError(str(error).replace("the file: ", "")) from None
        if group.notes:
            raise RefusedSaveError(f"not all of it can be read: {group.notes[0]}")
        if not meant:
            raise UnfinishedError("it has no variables")
        self.attributes = group.attributes
        self.stored = _with_strings(self._nodes)
        """The variables, with their numbers and attributes as they are in the file."""
        self.arrays = _with_strings(meant)
        """The same, with their missing values, signs and maps understood."""

    def require_written(self) -> None:
        """NetCDF-4 gives values no room until they are written, so a gap shows.

        A scalar may be there only for its attributes, as a grid mapping is.
        """
        for name, array in self._nodes.items():
            if array.shape and all(array.shape) and _has_gaps(array):
                raise UnfinishedError(f"some values of {name} were never written")


def _with_strings(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """As in xarray, a dimension that only ever ends an array of characters is their length."""
    others = {*arrays}
    for array in arrays.values():
        others.update(array.description.names[: -1 if array.dtype == "S1" else None])
    return {
        name: array if others.issuperset(array.description.names[-1:]) else _Strings(array)
        for name, array in arrays.items()
    }


class _Strings(Array):
    def __init__(self, characters: Array) -> None:
        old, self._characters = characters.description, characters
        dtype = np.dtype(f"S{max(old.shape[-1], 1)}")
        description = replace(old, axes=old.axes[:-1], dtype=dtype)
        super().__init__(description, characters.origin, derive_key(characters.key, "strings"))

    def read(self, selection: Selection) -> np.ndarray:
        if not (length := self._characters.shape[-1]):
            return np.zeros(shape_of(selection), self.dtype)
        found = self._characters.read((*selection, range(length)))
        return np.ascontiguousarray(found).view(self.dtype)[..., 0]

    def cost(self, selection: Selection) -> Cost:
        return self._characters.cost((*selection, range(self._characters.shape[-1])))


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
