"""Which rows make up each batch of an epoch, and the threads that fetch and decode them."""

import abc
import collections
import contextlib
import itertools
import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

import pyarrow as pa

from fsmount.api.errors import UsageError
from fsmount.api.training.decoder import Decodable, Decoder
from fsmount.api.training.values import Batch, Row
from fsmount.store.arrays.selection import share
from fsmount.store.runtime.workers import CORES

T = TypeVar("T")
R = TypeVar("R")

Pieces = Generator[pa.Table, None, None]
THREADS = min(CORES, 8)
_LEAST = {"batch_size": 1, "seed": 0, "threads": 1, "rank": 0, "ranks": 1}


class Epochs(Decodable):
    """Rows that have a fixed order for each epoch."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def _pieces(self, seed: int | None, epoch: int, rows: range) -> Pieces:
        """Those rows of the epoch, in pieces of any length but 0. No seed means no shuffle."""


def whole_number(name: str, value: Any, least: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and least <= (number := operator.index(value)) < 2**63:
            return number
    raise UsageError(f"{name} is a whole number from {least}, not {value!r}")


def ahead(
    function: Callable[[T], R], items: Iterable[T], threads: int, depth: int = 0
) -> Generator[R, None, None]:
    """`map`, with `threads` calls ahead of the consumer, or `depth` if that is more."""
    pool = ThreadPoolExecutor(threads, "rows")
    running: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > max(threads, depth):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Cursor:
    """Cuts pieces of any length into the runs of rows that are asked for, which must ascend."""

    def __init__(self, pieces: Iterator[pa.Table], start: int) -> None:
        self._pieces = pieces
        self._piece: pa.Table = None
        self._held = range(start, start)

    def take(self, rows: range) -> pa.Table:
        taken, start = [], rows.start
        while start < rows.stop:
            while start >= self._held.stop:
                self._piece = next(self._pieces)
                self._held = range(self._held.stop, self._held.stop + len(self._piece))
            taken.append(self._piece.slice(start - self._held.start, rows.stop - start))
            start += len(taken[-1])
        return pa.concat_tables(taken)


@dataclass
class Feed:
    """One rank's batches. Each rank and each lane within it has a run of the epoch's rows,
    so that they fetch different row groups."""

    source: Epochs
    batch_size: int
    drop_last: bool = False
    shuffle: bool = False
    seed: int = 0
    transform: Callable[[Row], Any] | None = None
    decode: bool = True
    threads: int = THREADS
    rank: int = 0
    ranks: int = 1
    in_step: bool = True

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            setattr(self, name, whole_number(name, getattr(self, name), least))
        if not isinstance(self.shuffle, bool):
            raise UsageError("shuffle is True or False; a number goes in seed")
        if self.rank >= self.ranks:
            raise UsageError(f"there is no rank {self.rank} of {self.ranks}: they count from 0")
        total = len(self.source)
        self._rows = share(total, self.rank, self.ranks)
        fewest, most = total // self.ranks, -(-total // self.ranks)
        if not self.in_step:
            fewest = most = len(self._rows)
        self.steps = fewest // self.batch_size if self.drop_last else -(-most // self.batch_size)
        """With `in_step` the same for every rank, or those with more would wait for ever."""
        if self.steps > fewest:
            raise UsageError(
                f"{self.source._name()}: {total} rows cannot give {self.ranks} ranks equally many "
                f"batches of {self.batch_size}; use drop_last or larger batches"
            )
        self.decoder = Decoder(self.source, self.decode)

    def rows(self, epochs: Iterable[int]) -> Iterator[Any]:
        for rows in ahead(self._as_rows, self._all(epochs), self.threads, 2 * self.threads):
            yield from rows

    def batches(self, epochs: Iterable[int]) -> Iterator[Batch]:
        return ahead(self._as_batch, self._all(epochs), self.threads)

    def some_batches(self, epoch: int, steps: range, lanes: int) -> Iterator[Batch]:
        """Of the order in which `lanes` runs of batches take turns."""
        return ahead(self._as_batch, self._fetch(epoch, steps, lanes), self.threads)

    def _all(self, epochs: Iterable[int]) -> Pieces:
        for epoch in epochs if self.steps else ():
            yield from self._fetch(epoch, range(self.steps), 1)

    def _fetch(self, epoch: int, steps: range, lanes: int) -> Pieces:
        cursors: dict[int, Cursor] = {}
        for step in steps:
            turn, lane = divmod(step, lanes)
            batches = share(self.steps, lane, lanes)
            start = self._start_of(batches[turn])
            if lane not in cursors:
                rest = range(start, self._start_of(batches.stop))
                pieces = self.source._pieces(self.seed if self.shuffle else None, epoch, rest)
                cursors[lane] = Cursor(pieces, start)
            yield cursors[lane].take(range(start, self._start_of(batches[turn] + 1)))

    def _start_of(self, batch: int) -> int:
        """A rank that is one row short of a last batch takes that row from the batch before."""
        return min(self._rows.start + batch * self.batch_size, self._rows.stop - self.steps + batch)

    def _as_rows(self, fetched: pa.Table) -> list[Any]:
        rows = self.decoder.rows(fetched)
        return [self.transform(row) for row in rows] if self.transform else rows

    def _as_batch(self, fetched: pa.Table) -> Batch:
        if self.transform:
            return self.decoder.transformed_batch(fetched, self.transform)
        return self.decoder.batch(fetched)


def epoch_numbers(epochs: int | range | None) -> Iterable[int]:
    if epochs is None:
        return itertools.count()
    if not isinstance(epochs, range):
        return range(whole_number("epochs", epochs, 0))
    if epochs:
        whole_number("an epoch", min(epochs[0], epochs[-1]), 0)
    return epochs


class FeedOptions(TypedDict, total=False):
    shuffle: bool
    seed: int
    transform: Callable[[Row], Any] | None
    decode: bool
    threads: int
    rank: int
    ranks: int
