"""Arrays whose chunks are ranges of one version of a file."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fsmount.store.arrays import ChunkIndex, Description, cf
from fsmount.store.arrays.array import Origin
from fsmount.store.arrays.description import check_limits, make_axes, without_marks
from fsmount.store.arrays.fetched import Absent, FetchedArray, Kernel
from fsmount.store.arrays.stored import NodeArray
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.drivers.zarr.metadata import with_dimension_units
from fsmount.store.errors import ConflictError, CorruptDataError, MetadataError, ReplacedError
from fsmount.store.kv.values import ByteRange, Bytes
from fsmount.store.location import derive_key

_RUN_BYTES = 1 << 20
_RUN_WITH_GAPS_BYTES = 64 << 10


def describe(
    format: str,
    shape: Sequence[int],
    chunks: Sequence[int],
    dtype: np.dtype,
    names: Sequence[str | None] | None = None,
    attributes: Mapping[str, Any] | None = None,
    **storage: Any,
) -> Description:
    """As a Zarr array with these would be. `attributes` and `storage` hold only what JSON can."""
    attributes = without_marks(attributes or {})
    dtype = dtype if dtype.hasobject else dtype.newbyteorder("<")
    check_limits(shape, chunks, dtype.itemsize)
    return Description(
        with_dimension_units(make_axes(shape, chunks, names), attributes),
        dtype,
        attributes,
        missing_value=cf.missing_value(attributes.get("_FillValue"), dtype),
        storage={"format": format, "shape": [*shape], "chunks": [*chunks], **storage},
        names_are_stated=bool(names) and all(names or ()),
    )


class FileArray(FetchedArray, NodeArray):
    """A format gives `spans` and `decode_chunk`, and `kernel` where that knows the codec."""

    def __init__(
        self, description: Description, inside: Inside, path: str, file: SourceFile | None = None
    ) -> None:
        """`file` has the values, if that is not the one with the header."""
        self.file = file = file or inside.file
        self.home, self.path = inside, path
        modified_ns = max(file.stat.modified_ns, inside.file.stat.modified_ns)
        sources = frozenset({inside.location(path)})
        origin = Origin(file.engine, sources, file.store.is_remote, modified_ns)
        key = derive_key(inside.file.identity, file.identity, path)
        super().__init__(description, origin, key, file.store)

    @abc.abstractmethod
    def spans(self, indices: Sequence[ChunkIndex]) -> Sequence[slice | None]:
        """Each chunk's bytes. None if it was never written, and so has `fill_value`."""

    def locate(self, indices: Sequence[ChunkIndex]) -> list[ByteRange | Absent]:
        key, stat, spans = self.file.key, self.file.stat, self.spans(indices)
        if (end := max((span.stop for span in spans if span), default=0)) > stat.size:
            raise CorruptDataError(cut_short(self.file, end))
        return [ByteRange(key, span, stat) if span else Absent(key, stat) for span in spans]

    def object_key(self, index: ChunkIndex) -> str:
        return self.file.key

    def was_replaced(self, index: ChunkIndex, error: ConflictError) -> None:
        self.file.note_replaced()
        raise ReplacedError(f"{self.file.url} has changed since it was opened")


def cut_short(file: SourceFile, needed: int) -> str:
    return f"{file.url} is cut short: it has {file.stat.size} bytes, and needs at least {needed}"


def strides_of(shape: Sequence[int], itemsize: int, order: str = "C") -> tuple[int, ...]:
    if order == "F":
        return strides_of(shape[::-1], itemsize)[::-1]
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def run_chunks(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """A grid for uncompressed values, each of whose chunks is one modest range."""
    chunks, length, most = [1] * len(shape), itemsize, _RUN_BYTES
    for axis in sorted(range(len(shape)), key=lambda axis: strides[axis]):
        if shape[axis] > 1 and (stride := strides[axis]):
            most = _RUN_WITH_GAPS_BYTES if stride > 2 * length else most
            chunks[axis] = min(shape[axis], max(1, (most - length) // stride + 1))
            length += (chunks[axis] - 1) * stride
            if chunks[axis] < shape[axis]:
                break
    return tuple(chunks)


class StridedArray(FileArray):
    """Uncompressed values at even steps from `offset`. Its chunks are those of `run_chunks`."""

    def __init__(
        self,
        description: Description,
        inside: Inside,
        path: str,
        offset: int,
        stored: np.dtype,
        strides: Sequence[int],
        file: SourceFile | None = None,
    ) -> None:
        super().__init__(description, inside, path, file)
        self._offset, self._stored, self._strides = offset, stored, tuple(strides)
        end = 0 if 0 in self.shape else self._span([*map(range, self.shape)]).stop
        if end > self.file.stat.size:
            raise MetadataError(cut_short(self.file, end))
        dense = zip(self.chunk_shape, strides, strides_of(self.shape, stored.itemsize), strict=True)
        if all(chunk == 1 or own == usual for chunk, own, usual in dense):
            self.kernel = Kernel.of("raw", stored, self.dtype)

    def spans(self, indices: Sequence[ChunkIndex]) -> list[slice]:
        return [self._span(self.chunk_box(index)) for index in indices]

    def kernel_input(self, index: ChunkIndex, data: Bytes) -> tuple[Bytes, tuple[int, ...]]:
        return data, tuple(map(len, self.chunk_box(index)))

    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        shape = tuple(map(len, self.chunk_box(index)))
        values = np.ndarray(shape, self._stored, data, strides=self._strides)
        return values.astype(self.dtype, order="C", copy=False)

    def _span(self, box: Sequence[range]) -> slice:
        first, last = (
            self._offset + sum(side[end] * n for side, n in zip(box, self._strides, strict=True))
            for end in (0, -1)
        )
        return slice(first, last + self._stored.itemsize)
