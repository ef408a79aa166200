"""The array for each layout of a dataset."""

import math
import operator
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, ChunkIndex, Description, NodeArray, cf
from fsmount.store.arrays.array import Cost, Origin
from fsmount.store.arrays.chunked import MadeArray
from fsmount.store.arrays.selection import Selection, shape_of
from fsmount.store.conventions.netcdf import with_default_fill
from fsmount.store.drivers.files.arrays import StridedArray, describe, run_chunks, strides_of
from fsmount.store.drivers.files.hdf5 import filters, questions
from fsmount.store.drivers.files.hdf5.assembled import Assembled, Composite, Piece, all_of
from fsmount.store.drivers.files.hdf5.chunked import ChunkedDataset
from fsmount.store.drivers.files.hdf5.facts import (
    ByLibrary,
    Chunked,
    Contiguous,
    DatasetFacts,
    Unwritten,
)
from fsmount.store.drivers.files.hdf5.values import as_served, served_dtype
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.errors import CorruptDataError, MetadataError
from fsmount.store.kv.values import Bytes
from fsmount.store.location import derive_key

_TEXT_BYTES = 256
"""Taken for a string of any length, to choose how many are read at a time."""


def format_name(is_netcdf: bool) -> str:
    return "netcdf4" if is_netcdf else "hdf5"


def description_of(facts: DatasetFacts, chunks: Sequence[int] | None = None) -> Description:
    shape, width = facts.shape, _width(facts)
    if chunks is None:
        chunks = facts.chunks or run_chunks(shape, strides_of(shape, width), width)
    storage: dict[str, Any] = {"codecs": [*map(filters.name_of, facts.filters)]}
    if facts.labels:
        storage["enumeration"] = facts.labels
    if facts.unpacks_to_float32:
        storage[cf.PACKING_TYPE] = "float32"
    format, dtype = format_name(facts.is_netcdf), served_dtype(facts.stored)
    description = describe(format, shape, chunks, dtype, facts.names, facts.attributes, **storage)
    if facts.is_netcdf:
        description = with_default_fill(description, os.fsdecode(facts.path).rpartition("/")[2])
    return replace(description, notes=facts.notes)


def stored_array(inside: Inside, path: str, file: SourceFile, facts: DatasetFacts) -> NodeArray:
    """Of a dataset whose values are in its own file."""
    if facts.is_text:
        letters = stored_array(inside, f"{path}/letters", file, replace(facts, is_text=False))
        dtype, names = np.dtype(f"S{facts.shape[-1]}"), facts.names[:-1]
        joined = replace(facts, shape=facts.shape[:-1], names=names, stored=dtype)
        chunks = [axis.chunk for axis in letters.description.axes[:-1]]
        return _Strings(description_of(joined, chunks), inside, path, letters)
    if facts.shape != facts.stored_shape:
        as_stored = replace(facts, shape=facts.stored_shape)
        stored = stored_array(inside, f"{path}/stored", file, as_stored)
        piece = Piece(all_of(stored.shape), stored, all_of(stored.shape))
        return Assembled(description_of(facts), inside, path, [piece], facts.padding)
    layout = facts.layout
    description = description_of(facts, _grouped(facts) if isinstance(layout, ByLibrary) else None)
    if isinstance(layout, Chunked):
        return ChunkedDataset(description, inside, path, file, facts, layout)
    if isinstance(layout, Contiguous):
        return _ContiguousDataset(description, inside, path, file, facts, layout.offset)
    assert isinstance(layout, Unwritten | ByLibrary)
    kind = _UnwrittenDataset if isinstance(layout, Unwritten) else _LibraryDataset
    return kind(description, inside, path, file, facts)


def _grouped(facts: DatasetFacts) -> tuple[int, ...] | None:
    """Several small chunks at a time, as each question to the library costs as much as they do."""
    if facts.chunks is None:
        return None
    grid = [-(-size // side) for size, side in zip(facts.shape, facts.chunks, strict=True)]
    each = _width(facts) * math.prod(facts.chunks)
    return tuple(map(operator.mul, facts.chunks, run_chunks(grid, strides_of(grid, each), each)))


def _width(facts: DatasetFacts) -> int:
    return _TEXT_BYTES if facts.stored.hasobject else facts.stored.itemsize


class _ContiguousDataset(StridedArray):
    def __init__(
        self,
        description: Description,
        inside: Inside,
        path: str,
        file: SourceFile,
        facts: DatasetFacts,
        offset: int,
    ) -> None:
        strides = strides_of(facts.shape, facts.stored.itemsize)
        super().__init__(description, inside, path, offset, facts.stored, strides, file)
        self._facts, self.kernel = facts, None if facts.text_ends else self.kernel

    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        return as_served(super().decode_chunk(index, data), self._facts)


class MadeDataset(MadeArray, NodeArray):
    def __init__(
        self,
        description: Description,
        inside: Inside,
        path: str,
        file: SourceFile,
        facts: DatasetFacts,
        others: Sequence[SourceFile] = (),
    ) -> None:
        """`others` are the further files that have its values."""
        self.home, self.path, self.file, self.facts = inside, path, file, facts
        files, sources = [inside.file, file, *others], frozenset({inside.location(path)})
        is_remote = any(each.store.is_remote for each in files)
        origin = Origin(file.engine, sources, is_remote, max(f.stat.modified_ns for f in files))
        super().__init__(description, origin, derive_key([each.identity for each in files], path))
        self.fill_value = facts.fill.astype(self.dtype)[()]


class _UnwrittenDataset(MadeDataset):
    def load_chunk(self, index: ChunkIndex) -> np.ndarray:
        return self.read(self.chunk_box(index))

    def read(self, selection: Selection) -> np.ndarray:
        return np.broadcast_to(np.array(self.fill_value, self.dtype), shape_of(selection))


class _LibraryDataset(MadeDataset):
    def load_chunk(self, index: ChunkIndex) -> np.ndarray:
        try:
            found = self.file.parse(questions.values, self.facts.path, self.chunk_box(index))
        except MetadataError as error:
            raise CorruptDataError(str(error)) from None
        return found.astype(self.dtype, copy=False)


class _Strings(Composite):
    def __init__(self, description: Description, inside: Inside, path: str, letters: Array) -> None:
        super().__init__(description, inside, path, [letters])
        self._letters, self._all = letters, range(letters.shape[-1])

    def read(self, selection: Selection) -> np.ndarray:
        letters = np.ascontiguousarray(self._letters.read((*selection, self._all)))
        return letters.view(self.dtype)[..., 0]

    def cost(self, selection: Selection) -> Cost:
        return self._letters.cost((*selection, self._all))
