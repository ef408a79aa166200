"""Datasets whose values are in other files, which are found only through `SourceFile.named`."""

import math
from collections.abc import Sequence

import numpy as np

from fsmount.store.arrays import Array, ChunkIndex, NodeArray
from fsmount.store.drivers.files.arrays import cut_short, strides_of
from fsmount.store.drivers.files.hdf5.arrays import MadeDataset, description_of, stored_array
from fsmount.store.drivers.files.hdf5.assembled import Assembled, Piece, all_of
from fsmount.store.drivers.files.hdf5.facts import DatasetFacts, Elsewhere, External, Virtual
from fsmount.store.drivers.files.hdf5.places import find, linked_file, watched
from fsmount.store.drivers.files.hdf5.values import as_served, served_dtype
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.errors import MetadataError

_DEEPEST = 4
_OPENED_AT_ONCE = 4


def array_of(
    inside: Inside, path: str, file: SourceFile, facts: DatasetFacts, depth: int = 0
) -> NodeArray:
    """Of any dataset. `depth` counts the virtual ones that it is a source of."""
    if isinstance(facts.layout, Virtual):
        return _virtual(inside, path, file, facts, facts.layout, depth)
    if isinstance(facts.layout, External):
        return _ExternalDataset(inside, path, file, facts, facts.layout)
    return stored_array(inside, path, file, facts)


def _virtual(
    inside: Inside, path: str, file: SourceFile, facts: DatasetFacts, layout: Virtual, depth: int
) -> NodeArray:
    """Where a source is missing libhdf5 gives the fill value, which would pass for data."""
    if depth == _DEEPEST:
        raise file.refusal(f"{facts.name} is one of over {_DEEPEST} nested virtual datasets")
    sources: dict[Elsewhere, Array] = {}

    def refusal(source: Elsewhere, reason: str) -> MetadataError:
        name = source.path.decode(errors="replace")
        return file.refusal(f"{facts.name} is made of {name} in {source.file}, {reason}")

    def open_source(source: Elsewhere) -> None:
        found = find(file if source.file == "." else linked_file(file, source.file), source.path)
        if not (found and isinstance(own := found.facts, DatasetFacts)):
            raise refusal(source, "where there is no such dataset")
        array = array_of(inside, f"{path}/{own.path.hex()}", found.file, own, depth + 1)
        if not np.can_cast(array.dtype, served_dtype(facts.stored)):
            raise refusal(source, f"whose type, {array.dtype}, does not fit in its own")
        sources[source] = array

    names = [*dict.fromkeys(mapped.source for mapped in layout.mappings)]
    file.engine.workers.run_all(open_source, names, waits=True, width=_OPENED_AT_ONCE)
    pieces = []
    for target, source, selected in layout.mappings:
        shape = sources[source].shape
        pieces.append(piece := Piece(target, sources[source], selected or all_of(shape)))
        is_within = (slab.last < size for slab, size in zip(piece.selected, shape, strict=True))
        if len(piece.selected) != len(shape) or not all(is_within):
            raise refusal(source, f"whose shape, {shape}, lacks the part that it wants")
        if not piece.fits:
            raise refusal(source, "and gives it another shape, which is not read")
    description = description_of(facts, _chunks_of(pieces[0]) if pieces else None)
    return Assembled(description, inside, path, pieces, facts.fill)


def _chunks_of(piece: Piece) -> list[int]:
    sides = zip(piece.selected, piece.array.description.axes, strict=True)
    theirs = (min(axis.chunk, slab.length) for slab, axis in sides if slab.length != 1)
    return [1 if slab.length == 1 else max(next(theirs), 1) for slab in piece.target]


class _ExternalDataset(MadeDataset):
    """Its bytes are stretches of plain files, one after another."""

    def __init__(
        self, inside: Inside, path: str, file: SourceFile, facts: DatasetFacts, layout: External
    ) -> None:
        self._segments: list[tuple[range, SourceFile, int]] = []
        start, total = 0, math.prod(facts.shape) * facts.stored.itemsize
        for name, offset, size in layout.segments:
            if size := min(size, total - start):
                if (other := watched(file, name)).stat.size < offset + size:
                    raise MetadataError(cut_short(other, offset + size))
                self._segments.append((range(start, start + size), other, offset - start))
                start += size
        others: Sequence[SourceFile] = [other for _, other, _ in self._segments]
        super().__init__(description_of(facts), inside, path, file, facts, others)

    def load_chunk(self, index: ChunkIndex) -> np.ndarray:
        box, stored = self.chunk_box(index), self.facts.stored
        steps = zip(box, strides_of(self.shape, stored.itemsize), strict=True)
        start = sum(side.start * stride for side, stride in steps)
        stop = start + math.prod(map(len, box)) * stored.itemsize
        data = b"".join(
            other.read(max(start, span.start) + shift, min(stop, span.stop) + shift)
            for span, other, shift in self._segments
        )
        return as_served(np.ndarray([*map(len, box)], stored, data), self.facts)
