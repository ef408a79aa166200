"""The interface that stored tables and their views share."""

import abc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from fsmount.store.arrays import Origin
from fsmount.store.errors import ViewError
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.workers import CORES
from fsmount.store.tables.declared import Declared

T = TypeVar("T")

BLOCK_BYTES = 8 * MIB
"""Larger row groups are cut into blocks of about this size, whatever the memory budget."""
MOST_BLOCK_ROWS = 1 << 17
PART_BYTES = 64 * MIB
"""Of the parts that we write."""
_MOST_BLOCKS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Bounds:
    """What is known of some values without reading them. They may span less than this."""

    may_have_nulls: bool = True
    may_have_values: bool = True
    least: Any = None
    """As `values.comparable` gives it. None if unknown."""
    greatest: Any = None
    values_per_row: float | None = None
    """Of lists: the mean over the whole row group."""


class Table(abc.ABC):
    """A table can be far larger than memory, so it and its views give rows a block at a time.

    It is immutable, tied to fixed versions of its parts, and cheap to make.
    """

    is_folder = False
    """It is a whole folder of parts, and so can take more."""
    is_counted = True
    """`row_count` is known without reading any rows."""

    def __init__(
        self, schema: pa.Schema, origin: Origin, key: str, declared: Mapping[str, Declared]
    ) -> None:
        self.schema = schema
        self.names: list[str] = schema.names
        self.origin = origin
        self.engine = origin.engine
        self.key = key
        """Equal keys mean equal rows, so equal views share their caches."""
        self.declared = declared
        """What Petastorm's schema says of each column."""

    @property
    @abc.abstractmethod
    def block_count(self) -> int: ...

    @abc.abstractmethod
    def rows_in(self, block: int) -> int:
        """May be 0. Under a filter, this reads the columns that it tests."""

    @abc.abstractmethod
    def read(self, block: int, names: Sequence[str]) -> pa.Table:
        """One or more columns of a block that has rows."""

    @abc.abstractmethod
    def group_of(self, block: int) -> int:
        """The same number for the neighbouring blocks that make up one row group."""

    @abc.abstractmethod
    def bounds(self, block: int, name: str) -> Bounds: ...

    @abc.abstractmethod
    def estimate_bytes(self, names: Sequence[str]) -> int:
        """Roughly how much must be decoded to read these columns. Reads nothing."""

    def estimate_decoded_bytes(self, names: Sequence[str]) -> int:
        """The same, with what must be passed on the way, as a row group is decoded in order."""
        return self.estimate_bytes(names)

    @property
    def stored(self) -> "Table":
        """The table that all the values come from."""
        return self

    @property
    def largest_group_rows(self) -> int:
        def count() -> int:
            groups = [self.group_of(block) for block in range(self.block_count)]
            return int(np.bincount(groups, np.diff(self.starts())).max()) if groups else 1

        return self.remember("largest group", count)

    @property
    def row_count(self) -> int:
        return int(self.starts()[-1])

    def field(self, name: str) -> pa.Field:
        if name not in self.names:
            shown = ", ".join(self.names[:20]) + (", ..." if len(self.names) > 20 else "")
            raise ViewError(f"there is no column {name!r}; the columns are {shown}")
        return self.schema.field(name)

    def starts(self, enough: int | None = None) -> np.ndarray:
        """Each block's first row, then the total. May stop early once past `enough` rows."""

        def count() -> np.ndarray:
            if self.is_counted:
                return np.cumsum([0, *map(self.rows_in, range(self.block_count))])
            starts = [0]
            for rows in self.map_blocks(self.rows_in):
                starts.append(starts[-1] + rows)
                if enough is not None and starts[-1] >= enough:
                    break
            return np.array(starts)

        return self.remember(("starts", None if self.is_counted else enough), count)

    def column(self, block: int, name: str) -> pa.Array:
        return whole(self.read(block, [name]).column(0))

    def slice(self, start: int, stop: int, names: Sequence[str]) -> pa.Table:
        """At least one row, all within the table."""
        starts = self.starts()
        first, last = np.searchsorted(starts, [start, stop - 1], "right") - 1
        blocks = [b for b in range(first, last + 1) if starts[b + 1] > starts[b]]
        joined = pa.concat_tables(self.map_blocks(lambda b: self.read(b, names), blocks))
        return joined.slice(start - starts[first], stop - start)

    def release(self, start: int, stop: int, name: str) -> None:
        """A hint that the caller has taken its own copy of these rows of a column."""

    def take(self, rows: np.ndarray, names: Sequence[str]) -> pa.Table:
        """At least one row, in any order. Only a few blocks are held at a time."""
        starts, order = self.starts(), np.argsort(rows, kind="stable")
        ascending = rows[order]
        edges = np.searchsorted(ascending, starts)

        def from_block(block: int) -> pa.Table:
            wanted = ascending[edges[block] : edges[block + 1]] - starts[block]
            return self.read(block, names).take(wanted)

        taken = self.map_blocks(from_block, np.flatnonzero(np.diff(edges)).tolist())
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return pa.concat_tables(taken).take(places)

    @property
    def stored_row_limit(self) -> int:
        """Of a stored table: every number that `stored_rows` gives is below this."""
        return self.row_count

    def stored_rows(self, block: int) -> np.ndarray:
        """The number that each row of a block has in `stored`."""
        return np.arange(*self.starts()[block : block + 2])

    def stored_rows_at(self, rows: np.ndarray) -> np.ndarray:
        """The same for any rows, in any order."""
        starts, order = self.starts(), np.argsort(rows, kind="stable")
        edges, found = np.searchsorted(rows[order], starts), np.empty(len(rows), np.int64)
        for block in np.flatnonzero(np.diff(edges)).tolist():
            places = order[edges[block] : edges[block + 1]]
            found[places] = self.stored_rows(block)[rows[places] - starts[block]]
        return found

    def batches(self, names: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Every row, in order."""

        def read(block: int) -> pa.Table | None:
            return self.read(block, names or self.names) if self.rows_in(block) else None

        return (rows for rows in self.map_blocks(read) if rows is not None)

    def map_blocks(
        self, function: Callable[[int], T], blocks: Sequence[int] | None = None
    ) -> Iterator[T]:
        """Results in order, worked out a few at a time: stopping early saves the rest."""
        remaining = iter(range(self.block_count) if blocks is None else blocks)
        results: dict[int, T] = {}
        width = 1 if blocks is None else self.parallel_blocks
        while wave := list(itertools.islice(remaining, width)):
            self.for_blocks(lambda block: results.update({block: function(block)}), wave)
            yield from map(results.pop, wave)
            width = min(2 * width, self.parallel_blocks)

    def for_blocks(self, function: Callable[[int], object], blocks: Sequence[int]) -> None:
        waits = self.origin.is_remote
        self.engine.workers.run_all(function, blocks, waits=waits, width=self.parallel_blocks)

    @property
    def parallel_blocks(self) -> int:
        wanted = _MOST_BLOCKS_IN_FLIGHT if self.origin.is_remote else CORES
        return max(1, min(wanted, self.engine.working_memory // (4 * BLOCK_BYTES)))

    def remember(self, what: object, compute: Callable[[], T]) -> T:
        """Cache a small fact about these rows. It never expires, as they never change."""
        return self.engine.metadata.get((self.key, what), compute)


def no_rows(schema: pa.Schema) -> pa.Table:
    """pyarrow's `empty_table` fails on an extension type inside a list."""
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def whole(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    if pa.types.is_primitive(column.type) and _are_neighbours(chunks := column.chunks):
        first = chunks[0]
        return pa.Array.from_buffers(column.type, len(column), first.buffers(), offset=first.offset)
    return column.combine_chunks()


def _are_neighbours(chunks: list[pa.Array]) -> bool:
    """Whether they are consecutive slices of one array, as the blocks of a row group can be."""
    memory = {
        tuple(None if b is None else (b.address, b.size) for b in c.buffers()) for c in chunks
    }
    return len(memory) == 1 and all(
        left.offset + len(left) == right.offset for left, right in itertools.pairwise(chunks)
    )
