"""One level of a TIFF's image as an array."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fsmount.store.arrays import ChunkIndex, Description
from fsmount.store.arrays.description import check_limits
from fsmount.store.arrays.fetched import Kernel, Part
from fsmount.store.drivers.files.arrays import FileArray, StridedArray, run_chunks, strides_of
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.drivers.files.tiff import coding as codes
from fsmount.store.drivers.files.tiff import decoding, survey
from fsmount.store.drivers.files.tiff.levels import LOST, Level
from fsmount.store.errors import CorruptDataError
from fsmount.store.kv.values import Bytes


def chunks_of(level: Level) -> tuple[int, ...]:
    itemsize, segment = level.coding.dtype.itemsize, level.coding.segment
    if level.run_offset is not None:
        return run_chunks(level.shape, strides_of(level.shape, itemsize), itemsize)
    check_limits(segment, segment, itemsize)
    chunks = level.coding.chunks_for(level.shape)
    assert chunks is not None
    return chunks


def array_of(
    level: Level, description: Description, inside: Inside, path: str, file: SourceFile
) -> FileArray:
    """If `description` has a sign that the level lacks, its values are 32768 less."""
    if level.run_offset is None:
        return _Segments(level, description, inside, path, file)
    stored = level.coding.dtype
    kind = _ShiftedRun if description.dtype.kind != stored.kind else StridedArray
    strides = strides_of(level.shape, stored.itemsize)
    return kind(description, inside, path, level.run_offset, stored, strides, file)


class _ShiftedRun(StridedArray):
    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        return super().decode_chunk(index, data) ^ np.int16(-32768)


class _Segments(FileArray):
    """Its chunks, in C order, are the strips or tiles of one page after another."""

    def __init__(
        self, level: Level, description: Description, inside: Inside, path: str, file: SourceFile
    ) -> None:
        super().__init__(description, inside, path, file)
        self._level, self._coding = level, (coding := level.coding)
        self._steps = strides_of([axis.chunk_count for axis in description.axes], 1)
        self._is_shifted = self.dtype.kind != coding.dtype.kind
        if description.missing_value is not None:
            self.fill_value = description.missing_value
        is_plain = coding.has_whole_values and coding.predictor == 1
        is_plain = is_plain and math.prod(self.chunk_shape) == math.prod(coding.segment)
        if is_plain and not coding.are_bits_reversed:
            name = (
                "raw" if coding.compression == codes.RAW else codes.STREAMS.get(coding.compression)
            )
            self.kernel = Kernel.of(name or "", coding.dtype, self.dtype)

    def spans(self, indices: Sequence[ChunkIndex]) -> list[slice | None]:
        numbers = [*map(self._number, indices)]
        per_block, found = self._level.per_block, list[slice | None]()
        blocks = {block: self._block(block) for block in {n // per_block for n in numbers}}
        for number in numbers:
            offset, length = blocks[number // per_block][number % per_block].tolist()
            if length == LOST:
                plane = number // self._coding.per_page
                raise CorruptDataError(f"{self.file.url} lacks plane {plane} of its image")
            found.append(slice(offset, offset + length) if length else None)
        return found

    def kernel_input(self, index: ChunkIndex, data: Bytes) -> tuple[Bytes, tuple[int, ...]]:
        is_padded = self._coding.is_tiled
        return data, self.chunk_shape if is_padded else tuple(map(len, self.chunk_box(index)))

    def decode_many(
        self, chunks: Sequence[tuple[Part, Bytes]], target: np.ndarray, *, is_sliced: bool
    ) -> None:
        """The kernel takes only the usual padding at an edge, and `decode_chunk` any."""
        if self.kernel:
            with contextlib.suppress(CorruptDataError):
                return super().decode_many(chunks, target, is_sliced=is_sliced)
        return super().decode_many(chunks, target, is_sliced=False)

    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        coding, tables = self._coding, self._level.jpeg_tables
        page, rest = divmod(self._number(index), coding.per_page)
        inside = []
        for size, step in zip(coding.page[:0:-1], coding.segment[::-1], strict=True):
            rest, position = divmod(rest, -(-size // step))
            inside.append(min(step, size - position * step))
        values = decoding.decode(coding, data, (*inside[::-1],), tables[page % len(tables)])
        values = values.reshape([*map(len, self.chunk_box(index))])
        return values.view(np.int16) ^ np.int16(-32768) if self._is_shifted else values

    def _number(self, index: ChunkIndex) -> int:
        return sum(int(at) * step for at, step in zip(index, self._steps, strict=True))

    def _block(self, block: int) -> np.ndarray:
        if self._level.spans is not None:
            return self._level.spans
        return self.file.parse(survey.spans_in, replace(self._level, jpeg_tables=()), block)
