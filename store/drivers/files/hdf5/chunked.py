"""A chunked dataset, whose chunks we find, fetch and decode ourselves."""

import contextlib
from collections.abc import Sequence

import numpy as np

from fsmount.store.arrays import ChunkIndex, Description
from fsmount.store.arrays.fetched import Kernel, Part
from fsmount.store.arrays.selection import as_index
from fsmount.store.codecs import native
from fsmount.store.drivers.files.arrays import FileArray
from fsmount.store.drivers.files.hdf5 import filters
from fsmount.store.drivers.files.hdf5.facts import Chunked, DatasetFacts, IndexKind
from fsmount.store.drivers.files.hdf5.fields import NOWHERE
from fsmount.store.drivers.files.hdf5.indexes import base, lists, trees
from fsmount.store.drivers.files.hdf5.values import as_served
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.errors import CorruptDataError
from fsmount.store.kv.values import Bytes

_INDEXES: dict[IndexKind, type[base.Index]] = {
    IndexKind.OLD_TREE: trees.OldTree,
    IndexKind.SINGLE: base.Single,
    IndexKind.IMPLICIT: base.Implicit,
    IndexKind.FIXED_ARRAY: lists.FixedArray,
    IndexKind.EXTENSIBLE_ARRAY: lists.ExtensibleArray,
    IndexKind.TREE: trees.Tree,
}
_LAYERS_TOGETHER, _MOST_CHUNKS_OF_A_CROP = 4, 64
_NO_FILTER = -1
"""As a mask, it skips them all."""


class ChunkedDataset(FileArray):
    def __init__(
        self,
        description: Description,
        inside: Inside,
        path: str,
        file: SourceFile,
        facts: DatasetFacts,
        layout: Chunked,
    ) -> None:
        super().__init__(description, inside, path, file)
        self._facts, self._layout = facts, layout
        self._stored_bytes = self.chunk_bytes // self.dtype.itemsize * facts.stored.itemsize
        self._index = _INDEXES[layout.place.kind](
            file, layout, self.chunk_shape, self._stored_bytes
        )
        self._whole_chunks = np.array(facts.stored_shape) // self.chunk_shape
        self.fill_value = facts.fill.astype(self.dtype)[()]
        self.kernel = None if facts.text_ends else _kernel(facts, self.dtype)

    def spans(self, indices: Sequence[ChunkIndex]) -> list[slice | None]:
        if self.origin.is_remote and len(indices) <= _MOST_CHUNKS_OF_A_CROP:
            self._look_up_layers_around(np.array(indices))
        start, found = self._layout.addressing.base, self._index.find(np.array(indices)).tolist()
        return [None if at == NOWHERE else slice(start + at, start + at + n) for at, n, _ in found]

    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        return self._decoded(data, self._masks([index])[0])

    def decode_many(
        self, chunks: Sequence[tuple[Part, Bytes]], target: np.ndarray, *, is_sliced: bool
    ) -> None:
        """Their masks are looked up together, and the kernel takes those that skipped no filter."""
        usual, masks = [], self._masks([part[0] for part, _ in chunks])
        for ((index, within, place), data), mask in zip(chunks, masks, strict=True):
            if self.kernel and is_sliced and not mask:
                usual.append(((index, within, place), data))
            else:
                with self.blaming(index):
                    values = self._decoded(data, mask)
                target[place] = values[as_index(within, values.shape)]
        super().decode_many(usual, target, is_sliced=is_sliced)

    def _look_up_layers_around(self, numbers: np.ndarray) -> None:
        """A file is read a layer at a time, and each would wait for its own part of the index."""
        counts = [axis.chunk_count for axis in self.description.axes]
        slowest = next((axis for axis, count in enumerate(counts) if count > 1), 0)
        around = np.repeat(numbers[None], _LAYERS_TOGETHER, axis=0)
        first = numbers[:, slowest] // _LAYERS_TOGETHER * _LAYERS_TOGETHER
        around[..., slowest] = first + np.arange(_LAYERS_TOGETHER)[:, None]
        with contextlib.suppress(CorruptDataError):  # that is for whoever needs those chunks
            self._index.find(around[around[..., slowest] < counts[slowest]])

    def _masks(self, indices: Sequence[ChunkIndex]) -> list[int]:
        if not (self._facts.filters and indices):
            return [0] * len(indices)
        masks = self._index.find(numbers := np.array(indices))[:, base.MASK]
        if not self._layout.place.filters_edges:
            masks[(numbers >= self._whole_chunks).any(axis=1)] = _NO_FILTER
        return masks.tolist()

    def _decoded(self, data: Bytes, mask: int) -> np.ndarray:
        raw = filters.undo(self._facts.filters, mask, data, self._stored_bytes)
        return as_served(np.ndarray(self.chunk_shape, self._facts.stored, raw), self._facts)


def _kernel(facts: DatasetFacts, served: np.dtype) -> Kernel | None:
    names = [*map(filters.name_of, facts.filters)]
    is_shuffled = names[:1] == ["shuffle"] and facts.filters[0].settings == (served.itemsize,)
    kernel = Kernel.of("+".join(names[is_shuffled:]) or "raw", facts.stored, served)
    if not (kernel and is_shuffled):
        return kernel
    # A checkout may have a kernel that was built before it could unshuffle.
    prefix = getattr(native, "SHUFFLE", None)
    return kernel._replace(compressor=prefix + kernel.compressor) if prefix else None
