"""What every kind of chunk index does."""

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import imagecodecs
import numpy as np

from fsmount.store.drivers.files.hdf5.facts import Chunked
from fsmount.store.drivers.files.hdf5.fields import NOWHERE, Fields, addresses_in, numbers_in
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.errors import CorruptDataError
from fsmount.store.kv.values import ANY_AGE
from fsmount.store.runtime.cache import Keep, Made
from fsmount.store.runtime.evidence import TIMELESS

T = TypeVar("T")
Span = tuple[int, int]
"""An address and a size."""

ADDRESS, SIZE, MASK = range(3)
"""The columns of a table of chunks. A bit of the mask is set for each filter that was skipped."""
CHECKSUM_BYTES = 4
_MOST_NODE_BYTES = 16 << 20
_NODE_OVERHEAD, _PARSED_GROWTH = 1024, 3


class Index(abc.ABC):
    def __init__(
        self, file: SourceFile, layout: Chunked, chunks: Sequence[int], chunk_bytes: int
    ) -> None:
        self.file, self.layout, self.chunk_bytes = file, layout, chunk_bytes
        self.rank = len(layout.most_shape)
        self.chunks = tuple(chunks[: self.rank])
        self.address_bytes = layout.addressing.address_bytes

    def find(self, indices: np.ndarray) -> np.ndarray:
        """The table of the chunks with these rows of numbers. An unwritten one is `NOWHERE`."""
        table = np.zeros((len(indices), 3), np.int64)
        table[:, ADDRESS] = NOWHERE
        if (start := self.layout.place.address) is not None and len(indices):
            try:
                self.fill_in(table, indices[:, : self.rank], start)
                written = table[table[:, ADDRESS] != NOWHERE]
                if (written < 0).any() or not written[:, SIZE].all():
                    raise ValueError("a chunk is at no possible place")
            except (ValueError, IndexError, OverflowError, ZeroDivisionError) as error:
                where = self.file.url
                raise CorruptDataError(f"{where} has a damaged chunk index: {error}") from None
        return table

    @abc.abstractmethod
    def fill_in(self, table: np.ndarray, indices: np.ndarray, start: int) -> None:
        """Raises `ValueError` for damage."""

    def nodes(self, spans: Sequence[Span], parse: Callable[[Fields, int], T]) -> list[T]:
        """Fetched together, and cached as parsed. `parse` is also given a position in `spans`."""
        addressing = self.layout.addressing

        def make(positions: list[int]) -> list[Made]:
            wanted = [spans[position] for position in positions]
            if any(address < 0 or size > _MOST_NODE_BYTES for address, size in wanted):
                raise ValueError("a node is at no possible place")
            places = [range(addressing.base + at, addressing.base + at + n) for at, n in wanted]
            made = []
            for position, data in zip(positions, self.file.read_many(places), strict=True):
                node = parse(Fields(data, addressing), position)
                size = _NODE_OVERHEAD + _PARSED_GROWTH * len(data)
                made.append(Made(node, TIMELESS, Keep.IN_MEMORY, size))
            return made

        keys = [(self.file.identity, self.layout.place.address, span) for span in spans]
        found = dict(self.file.engine.cache.get_many(keys, make, not_before=ANY_AGE))
        return [found[position] for position in range(len(spans))]

    def table_in(self, rows: np.ndarray) -> np.ndarray:
        """Each row is an address, with a size and a mask where the dataset has filters."""
        table, width = np.zeros((len(rows), 3), np.int64), self.address_bytes
        table[:, ADDRESS], table[:, SIZE] = addresses_in(rows[:, :width]), self.chunk_bytes
        if rows.shape[1] > width:
            table[:, SIZE], table[:, MASK] = numbers_in(rows[:, width:-4]), numbers_in(rows[:, -4:])
        return table

    def in_a_row(self, indices: np.ndarray) -> np.ndarray:
        """Each chunk's number in the largest grid allowed, with an unlimited axis the slowest."""
        most = self.layout.most_shape
        order = sorted(range(self.rank), key=lambda axis: most[axis] is not None)
        counts = [-(-(most[axis] or 0) // self.chunks[axis]) for axis in order]
        steps = [math.prod(counts[position + 1 :]) for position in range(self.rank)]
        return indices[:, order] @ np.array(steps, np.int64)


class Single(Index):
    def fill_in(self, table: np.ndarray, indices: np.ndarray, start: int) -> None:
        table[:] = start, *(self.layout.place.only_chunk or (self.chunk_bytes, 0))


class Implicit(Index):
    def fill_in(self, table: np.ndarray, indices: np.ndarray, start: int) -> None:
        table[:, ADDRESS] = start + self.in_a_row(indices) * self.chunk_bytes
        table[:, SIZE] = self.chunk_bytes


def expect(fields: Fields, signature: bytes) -> None:
    """Also passes the version and the kind of its records."""
    if fields.take(6)[:5] != signature + b"\0":
        raise ValueError(f"a node does not start with {signature.decode()}")


def verify(fields: Fields) -> None:
    """The checksum of all that has been taken."""
    if imagecodecs.h5checksum_lookup3(fields.data[: fields.position]) != fields.number(4):
        raise ValueError("a checksum does not match")


def grouped(values: np.ndarray) -> Iterator[tuple[int, Any]]:
    """Each distinct value, and the positions that have it."""
    if len(values) == 1:
        yield int(values[0]), np.zeros(1, np.intp)
    elif len(values):
        order = np.argsort(values, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(values[order])) + 1):
            yield int(values[positions[0]]), positions
