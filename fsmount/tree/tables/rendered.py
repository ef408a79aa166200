"""Files whose size is known only once they have been rendered."""

import bisect
import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from fsmount.formats.layout import Content, Layout
from fsmount.formats.registry import formats_with
from fsmount.formats.tables.base import Piece, Renderer
from fsmount.store.errors import CorruptDataError
from fsmount.store.kv.values import Bytes
from fsmount.store.location import derive_key
from fsmount.store.reading.prefetcher import Prefetcher
from fsmount.store.runtime.cache import Keep
from fsmount.store.runtime.jobs import JobLock, current_job
from fsmount.store.tables.caching import find_cached
from fsmount.store.tables.table import Table
from fsmount.tree.nodes import File

_BYTES_PER_PIECE = 250
# The rows, each column as text, and the lines that those are joined into.
_COPIES_WHILE_RENDERING = 6


class _Measurement:
    """Whoever waits for it does the work, so it stops with them. The next carries on from there."""

    def __init__(self, table: Table) -> None:
        self.content: Content | None = None
        self.pieces_by_block: dict[int, list[Piece]] = {}
        self.share_done = 0.0
        self.nbytes = _BYTES_PER_PIECE * table.stored.block_count
        self._turn = JobLock()

    def finish(self, make: "Callable[[_Measurement], Content]") -> Content:
        current_job().before_waiting()
        with self._turn:
            if self.content is None:
                self.content = make(self)
            return self.content


# An inode keeps its measurement after the cache has let go. A later lookup must find it too, or
# it would tell the kernel that an open file is empty.
_held: weakref.WeakValueDictionary[object, _Measurement] = weakref.WeakValueDictionary()


class MeasuredFile(File):
    def __init__(
        self, table: Table, kind: str, make: Callable[[_Measurement], Content], *settings: str
    ) -> None:
        """`settings` are whatever else decides its bytes."""
        self.identity = derive_key(table.key, kind, *settings)
        self.modified_ns = table.origin.modified_ns
        self._kind, self._make = kind, make
        key = (table.engine, self.identity)
        self._measurement = table.engine.metadata.get(
            key, lambda: _held.setdefault(key, _Measurement(table))
        )

    def content(self) -> Content:
        return self._measurement.content or self._measurement.finish(self._make)

    def size_nowait(self) -> int | None:
        content = self._measurement.content
        return None if content is None else content.size

    def explain(self) -> dict[str, Any]:
        if (size := self.size_nowait()) is not None:
            return {"kind": self._kind, "size": size}
        return {"kind": self._kind, "measured": f"{self._measurement.share_done:.0%}"}


def rendered_file(table: Table, suffix: str) -> MeasuredFile:
    def measure(measurement: _Measurement) -> Content:
        body = _Body(table, suffix, measurement)
        before, after = body.format.frame(body.pieces)
        return Layout(before, body, after)

    return MeasuredFile(table, f".{suffix} file of a table", measure)


class _Body:
    """The rows of a file, with an index that makes any offset cheap."""

    def __init__(self, table: Table, suffix: str, measurement: _Measurement) -> None:
        self.format: Renderer = formats_with("render")[suffix](table)
        self._table = table
        self._cache = table.engine.cache
        self._key = derive_key(table.key, suffix)
        self._first_rows = table.starts()
        stored = table.stored
        self._block_bytes = stored.estimate_bytes(stored.names) // max(stored.block_count, 1)
        by_block = measurement.pieces_by_block

        def measure(block: int) -> None:
            by_block[block] = self._measure(block)
            measurement.share_done = len(by_block) / len(blocks)

        blocks = np.flatnonzero(np.diff(self._first_rows)).tolist()
        table.for_blocks(measure, [block for block in blocks if block not in by_block])
        self.pieces = [piece for block in blocks for piece in by_block[block]]
        self._offsets = [0, *itertools.accumulate(piece.size for piece in self.pieces)]
        self.size = self._offsets[-1]
        self._prefetcher = Prefetcher(
            table.engine,
            lambda number: self._rendered(self.pieces[number]),
            lambda number: self._cache.has(self._key_of(self.pieces[number]), not_before=0),
            count=len(self.pieces),
            weight=max((piece.size for piece in self.pieces), default=1) or 1,
            waits=table.origin.is_remote,
        )

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes | None:
        parts = []
        data: np.ndarray | None
        number = bisect.bisect_right(self._offsets, start) - 1
        stream = self._prefetcher.follow(start, stop)
        self._prefetcher.plan(stream, number, self._offsets.__getitem__)
        while (offset := self._offsets[number]) < stop:
            piece = self.pieces[number]
            if wait:
                data = self._rendered(piece)
            elif (data := self._cache.get_nowait(self._key_of(piece), not_before=0)) is None:
                return None
            parts.append(data[max(start - offset, 0) : stop - offset].data)
            number += 1
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _measure(self, block: int) -> list[Piece]:
        job, pieces = current_job(), []
        with self._reserve():
            rows = self._table.read(block, self._table.names)
            step = self.format.rows_per_piece(rows)
            row_sizes = self.format.row_sizes(rows)
            for start in range(0, len(rows), step):
                count = min(step, len(rows) - start)
                if row_sizes is not None:
                    size = int(row_sizes[start : start + count].sum())
                    pieces.append(Piece(block, start, count, size))
                    continue
                job.check()
                data, note = self.format.measure(*self._part(rows, block, start, count))
                piece = Piece(block, start, count, len(data), note)
                pieces.append(piece)
                # It is about to be read, and so is worth a place on disk.
                self._cache.get(self._key_of(piece), partial(np.asarray, data), keep=Keep.OR_SPILL)
                job.note_progress()
        return pieces

    def _rendered(self, piece: Piece) -> np.ndarray:
        def render() -> np.ndarray:
            rows = self._table.read(piece.block, self._table.names)
            return self.format.render(*self._part(rows, piece.block, piece.start, piece.rows))

        if (data := find_cached(self._cache, self._key_of(piece))) is None:
            with self._reserve():
                data = self._cache.get(self._key_of(piece), render)
        if len(data) != piece.size:
            address = min(self._table.origin.sources)
            raise CorruptDataError(f"{address} no longer gives the rows that were measured")
        return data

    def _reserve(self) -> AbstractContextManager[None]:
        return self._table.engine.reserve_rendering(_COPIES_WHILE_RENDERING * self._block_bytes)

    def _part(self, rows: pa.Table, block: int, start: int, count: int) -> tuple[pa.Table, int]:
        """Some of a block's rows, and the number of the first in the table."""
        return rows.slice(start, count), int(self._first_rows[block]) + start

    def _key_of(self, piece: Piece) -> tuple[str, int, int]:
        return self._key, piece.block, piece.start
