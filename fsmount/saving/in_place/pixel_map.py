"""Bytes written in place into a file, and the elements of its array that they stand for."""

import math
import mmap
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fsmount.formats.layout import Layout
from fsmount.saving.in_place.sparse import SparseBytes
from fsmount.store.arrays import Box, Patch, Selection, shape_of
from fsmount.store.arrays.selection import boxes_of_run
from fsmount.store.location import Location
from fsmount.store.runtime.engine import MIB
from fsmount.store.writing.transactions.transaction import Transaction

_RUN_BYTES = 8 * MIB
_PATCH_MAGIC = b"FSMPATCH" + struct.pack("<I", 1)


class PixelMap:
    """Where the elements are in a file that has them once, in order."""

    def __init__(self, layout: Layout) -> None:
        ((self._runs, self.pixels),) = layout.pixels()
        self.layout = layout
        self._itemsize = self.pixels.dtype.itemsize

    def why_not(self, offset: int, data: bytes) -> str | None:
        """Why these bytes cannot be written: only pixels may change."""
        if offset + len(data) > self.layout.size:
            return "it wrote past the end of the file"
        for segment, base, first, last in self.layout.spans(offset, offset + len(data)):
            start, stop = base + first, base + last
            if self._runs.bytes_before(stop) - self._runs.bytes_before(start) < stop - start:
                served = np.frombuffer(segment.read(first, last, wait=True) or b"", np.uint8)
                differs = served != np.frombuffer(data, np.uint8, stop - start, start - offset)
                differs[self._runs.within(start, stop)] = False
                for scratch in self.layout.scratch:
                    differs[max(scratch.start - start, 0) : max(scratch.stop - start, 0)] = False
                if differs.any():
                    return "it changed the file's header"
        return None

    def check_values(self, offset: int, data: bytes) -> None:
        """Raises `InexactValueError` if an element that is written whole cannot be stored."""
        size, runs, stop = self._itemsize, self._runs, offset + len(data)
        before = runs.bytes_before(offset)
        first = -(-before // size)
        count = runs.bytes_before(stop) // size - first
        if count > 0:
            ours = np.frombuffer(data, np.uint8)[runs.within(offset, stop)]
            values = np.frombuffer(ours.data, self.pixels.dtype, count, first * size - before)
            for box, place in _boxes(self.pixels.array.shape, first, count):
                self.pixels.array.write(_Trial(), box, Patch(values[place].reshape(shape_of(box))))

    def is_like_mapped_pages(self, offset: int, size: int) -> bool:
        """Stores into a mapping arrive as whole pages, and nothing else sets them apart."""
        ends_a_page = (offset + size) % mmap.PAGESIZE == 0 or offset + size == self.layout.size
        return offset % mmap.PAGESIZE == 0 and ends_a_page

    def whole_elements(self, start: int, stop: int) -> range:
        """The bytes of every element that `start` to `stop` touches."""
        first, last = self._runs.bytes_before(start), self._runs.bytes_before(stop)
        if first >= last:
            return range(0)
        size = self._itemsize
        return self._runs.span_of(first - first % size, last + -last % size)

    def spread(self, span: range, flags: np.ndarray) -> np.ndarray:
        """Flags for the bytes of `whole_elements`, set for all of an element if for any of it."""
        ours, spread = self._runs.within(span.start, span.stop), np.zeros_like(flags)
        elements = flags[ours].reshape(-1, self._itemsize).any(axis=1)
        spread[ours] = np.repeat(elements, self._itemsize)
        return spread

    def stage(self, layers: Sequence[SparseBytes], transaction: Transaction) -> None:
        """Later layers win. Of an element that is partly written, the rest stays as it is."""
        array = self.pixels.array
        for span in (self.whole_elements(run.start, run.stop) for run in _runs(layers)):
            if not span:
                continue
            data, present = _merged(layers, span)
            chosen = self.spread(span, present)
            self._complete(span, data, chosen & ~present)
            ours = self._runs.within(span.start, span.stop)
            values, mask = data[ours].view(self.pixels.dtype), chosen[ours][:: self._itemsize]
            first = self._runs.bytes_before(span.start) // self._itemsize
            for box, place in _boxes(array.shape, first, len(values)):
                shape = shape_of(box)
                if mask[place].any():
                    part = None if mask[place].all() else mask[place].reshape(shape)
                    array.write(transaction, box, Patch(values[place].reshape(shape), part))

    def _complete(self, span: range, data: np.ndarray, lacking: np.ndarray) -> None:
        if lacking.any():
            first, last = np.flatnonzero(lacking)[[0, -1]].tolist()
            now = self.layout.read(span.start + first, span.start + last + 1, wait=True)
            assert now is not None
            part = slice(first, last + 1)
            np.copyto(data[part], np.frombuffer(now, np.uint8), where=lacking[part])


class _Trial:
    """In place of a transaction, which would convert the values only at its commit."""

    def stage(self, stored: object, selection: Selection, patch: Patch) -> None:
        patch.convert(patch.values)

    def keep_true(self, finest: Location, make_pyramid: Callable[[], object]) -> None:
        pass


def _boxes(shape: Sequence[int], first: int, count: int) -> Iterator[tuple[Box, slice]]:
    """Those of a run of elements, each with its place in the run."""
    done = 0
    for box in boxes_of_run(shape, first, first + count):
        yield box, slice(done, done := done + math.prod(shape_of(box)))


def write_patch_file(layers: Sequence[SparseBytes], path: Path) -> None:
    """For setting aside. docs/saving.md has the format."""
    with path.open("wb") as file:
        file.write(_PATCH_MAGIC)
        for run in _runs(layers):
            data, present = _merged(layers, run)
            edges = np.flatnonzero(np.diff(present, prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2).tolist():
                file.write(struct.pack("<QQ", run.start + start, stop - start))
                file.write(data[start:stop].data)


def _runs(layers: Sequence[SparseBytes]) -> list[range]:
    """They may overlap, which does no harm: each is read through all the layers."""
    return [run for layer in layers for run in layer.runs(_RUN_BYTES)]


def _merged(layers: Sequence[SparseBytes], span: range) -> tuple[np.ndarray, np.ndarray]:
    data, present = np.zeros(len(span), np.uint8), np.zeros(len(span), bool)
    for layer in layers:
        present |= layer.overlay(span.start, data)
    return data, present
