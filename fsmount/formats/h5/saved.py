"""A saved HDF5 file of one dataset, as the reader of sources sees it."""

import itertools
import math

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.saved_file import UNNAMED, Matching, SavedArray
from fsmount.formats.spool import PIECE_BYTES, IncompleteError, Spool, UnfinishedError
from fsmount.formats.spool_source import as_source
from fsmount.store.arrays import Array, NodeArray
from fsmount.store.arrays.selection import boxes_of_run
from fsmount.store.drivers.files.arrays import FileArray
from fsmount.store.drivers.files.hdf5.facts import Contiguous, GroupFacts, Unwritten
from fsmount.store.drivers.files.hdf5.inside import Hdf5
from fsmount.store.drivers.files.hdf5.places import dataset_at, find
from fsmount.store.errors import MetadataError
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.jobs import current_job

_CHUNKS_AT_ONCE = 4096
_ONLY_ONE = "an array has room for one dataset and its attributes; save it under a new name"


class SavedHdf5(SavedArray):
    """The spool must not change while this is in use."""

    def __init__(self, spool: Spool, engine: Engine) -> None:
        file = as_source(spool, engine, "the file")
        try:
            top = find(file, b"/")
            if not (top and isinstance(group := top.facts, GroupFacts) and group.children):
                raise UnfinishedError("it has no dataset")
            if len(group.children) > 1 or group.attributes or group.notes:
                found = ", ".join([*group.children, *group.attributes, *group.notes])
                raise RefusedSaveError(f"it has {found:.200}, but {_ONLY_ONE}")
            ((name, link),) = group.children.items()
            if not isinstance(array := Hdf5(file).node(name), NodeArray):
                raise RefusedSaveError(f"it has the group {name}, but {_ONLY_ONE}")
            _, self._facts = dataset_at(file, "/" + link.decode())
        except MetadataError as error:
            raise IncompleteError(str(error).replace("the file: ", "")) from None
        if self._facts.notes or array.dtype.hasobject or array.dtype.kind == "T":
            cause = (*self._facts.notes, "its values vary in length")[0]
            raise RefusedSaveError(f"not all of it could be stored: {cause}")
        self.spool, self._array, self.attributes = spool, array, self._facts.attributes
        self.shape, self.dtype = array.shape, array.dtype
        self.letters = UNNAMED * len(self.shape)
        if isinstance(layout := self._facts.layout, Contiguous) and self.dtype.kind in "iuf":
            self.is_big_endian = self._facts.stored != self.dtype
            if self._facts.stored == self.stored_dtype:
                self.runs = [range(layout.offset, layout.offset + array.description.nbytes)]
        self.is_big_endian &= bool(self.runs)

    def matching(self, array: Array) -> Matching:
        """By the labels of its dimensions, if those are the view's."""
        ours, theirs = array.description.names, self._facts.names
        is_named = len(theirs) == len(ours) and {*theirs} == {*ours}
        order = [ours.index(str(name)) for name in theirs] if is_named else range(len(ours))
        if self.shape != tuple(array.shape[at] for at in order):
            raise self.wrong_shape(array)
        return dict(enumerate(order))

    def require_values(self) -> None:
        """Once the file is closed, a chunk that was never written has the fill value."""
        super().require_values()
        is_blank = isinstance(self._facts.layout, Unwritten)
        if isinstance(array := self._array, FileArray) and not self.runs:
            indices = itertools.product(*(range(a.chunk_count) for a in array.description.axes))
            seen = set[bool]()
            while some := list(itertools.islice(indices, _CHUNKS_AT_ONCE)):
                seen |= {span is None for span in array.spans(some)}
            is_blank = seen == {True}
            if True in seen and self.spool.may_grow:
                raise IncompleteError("it is incomplete: some chunks were never written")
        if is_blank:
            raise UnfinishedError("its values were never written")

    def values(self) -> np.ndarray:
        """A layer of chunks at a time, so that each is decoded once."""
        if self.runs:
            return super().values()
        self.require_values()
        decoded, count, size = self.spool.beside(), math.prod(self.shape), self.dtype.itemsize
        step = max(PIECE_BYTES, self._array.engine.largest_slab // 2) // size
        if self.shape and (layer := count // self.shape[0] * self._array.working_axes[0].chunk):
            step = step // layer * layer or step
        for start in range(0, count, step):
            for box in boxes_of_run(self.shape, start, min(start + step, count)):
                values = np.ascontiguousarray(self._array.read(box))
                decoded.write(decoded.size, values.reshape(-1).view(np.uint8).data)
            current_job().note_progress()
        return decoded.mapped(0, [count], self.dtype)
