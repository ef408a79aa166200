"""Files whose size is known only once they have been rendered."""

import bisect
import concurrent.futures
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from fsmount.errors import NotReadyError
from fsmount.formats.layout import Content, Layout, Literal
from fsmount.formats.registry import formats_with
from fsmount.formats.tables.base import Piece, Renderer
from fsmount.store.errors import CorruptDataError, EngineError
from fsmount.store.kv.values import Bytes
from fsmount.store.location import derive_key
from fsmount.store.runtime.cache import FAILURE_MEMORY_SECONDS, Keep
from fsmount.store.runtime.jobs import current_job
from fsmount.store.tables.table import Table
from fsmount.tree.nodes import File

_OPENING_BYTES = 8
_BYTES_PER_PIECE = 250

Progress = Callable[[float], None]


class _Measurement:
    """Makes a file's content in the background, the first time that somebody waits for it."""

    def __init__(self, table: Table, make: Callable[[Progress], Content]) -> None:
        self.content: Content | None = None
        self.share_done = 0.0
        self.nbytes = _BYTES_PER_PIECE * table.stored.block_count
        self._engine, self._make = table.engine, make
        self._lock = threading.Lock()
        self._running: concurrent.futures.Future[None] | None = None
        self._failure: tuple[float, Exception] | None = None

    def wait(self) -> Content:
        current_job().before_waiting()
        with self._lock:
            if self._failure and time.monotonic() - self._failure[0] > FAILURE_MEMORY_SECONDS:
                self._running = self._failure = None
            start = self._engine.workers.start
            running = self._running = self._running or start("measuring", self._run, waits=True)
        current_job().note_progress(quiet_for=self._engine.timeout)
        concurrent.futures.wait([running], min(self._engine.timeout, threading.TIMEOUT_MAX))
        if self.content is not None:
            return self.content
        if failure := self._failure:
            raise failure[1]
        raise NotReadyError(f"its size is being measured, and that is {self.share_done:.0%} done")

    def _run(self) -> None:
        try:
            self.content = self._make(lambda share: setattr(self, "share_done", share))
        except Exception as error:
            # A fresh exception, so that no traceback keeps buffers alive.
            kept = type(error)(*error.args) if isinstance(error, EngineError) else error
            self._failure = time.monotonic(), kept
            raise


# An inode keeps its measurement after the cache has let go. A later lookup must find it too, or
# it would tell the kernel that an open file is empty.
_held: weakref.WeakValueDictionary[object, _Measurement] = weakref.WeakValueDictionary()


class MeasuredFile(File):
    def __init__(self, table: Table, kind: str, make: Callable[[Progress], Content]) -> None:
        self.identity = derive_key(table.key, kind)
        self.modified_ns = table.origin.modified_ns
        self._kind = kind
        key = (table.engine, self.identity)
        self._measurement = table.engine.metadata.get(
            key, lambda: _held.setdefault(key, _Measurement(table, make))
        )

    def content(self) -> Content:
        return self._measurement.content or self._measurement.wait()

    def size_nowait(self) -> int | None:
        content = self._measurement.content
        return None if content is None else content.size

    def explain(self) -> dict[str, Any]:
        if (size := self.size_nowait()) is not None:
            return {"kind": self._kind, "size": size}
        return {"kind": self._kind, "measured": f"{self._measurement.share_done:.0%}"}


def rendered_file(table: Table, suffix: str) -> MeasuredFile:
    def measure(progress: Progress) -> Content:
        body = _Body(table, suffix, progress)
        return Layout(Literal(body.format.header()), body, Literal(body.format.footer(body.pieces)))

    return MeasuredFile(table, f".{suffix} file of a table", measure)


class _Body:
    """The rows of a file, with an index that makes any offset cheap."""

    def __init__(self, table: Table, suffix: str, progress: Progress) -> None:
        self.format: Renderer = formats_with("render")[suffix](table)
        self._table = table
        self._cache = table.engine.cache
        self._key = derive_key(table.key, suffix)
        self._first_rows = table.starts()
        by_block: dict[int, list[Piece]] = {}

        def measure(block: int) -> None:
            by_block[block] = list(self._measure(block))
            progress(len(by_block) / len(blocks))

        blocks = np.flatnonzero(np.diff(self._first_rows)).tolist()
        table.for_blocks(measure, blocks)
        self.pieces = [piece for block in blocks for piece in by_block[block]]
        self._offsets = [0, *itertools.accumulate(piece.size for piece in self.pieces)]
        self.size = self._offsets[-1]
        self._queued: set[int] = set()

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes | None:
        parts = []
        data: np.ndarray | None
        number = bisect.bisect_right(self._offsets, start) - 1
        while (offset := self._offsets[number]) < stop:
            piece = self.pieces[number]
            if wait:
                data = self._rendered(piece)
            elif (data := self._cache.get_nowait(self._key_of(piece), not_before=0)) is None:
                return None
            if offset and start <= offset:
                self._render_ahead(number + 1)
            parts.append(data[max(start - offset, 0) : stop - offset].data)
            number += 1
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _measure(self, block: int) -> Iterator[Piece]:
        whole_block = self._table.read(block, self._table.names)
        step = self.format.rows_per_piece(whole_block)
        for start in range(0, len(whole_block), step):
            rows = whole_block.slice(start, step)
            piece = Piece(block, start, len(rows), 0)
            if (size := self.format.size_of(rows)) is not None:
                yield Piece(block, start, len(rows), size)
            else:
                data = self._render(piece, rows)
                yield Piece(block, start, len(rows), len(data), data[:_OPENING_BYTES].tobytes())
            current_job().note_progress()

    def _rendered(self, piece: Piece) -> np.ndarray:
        data = self._render(piece)
        if len(data) != piece.size:
            address = min(self._table.origin.sources)
            raise CorruptDataError(f"{address} no longer gives the rows that were measured")
        return data

    def _render(self, piece: Piece, rows: pa.Table | None = None) -> np.ndarray:
        def render() -> np.ndarray:
            table, ours = self._table, rows
            if ours is None:
                ours = table.read(piece.block, table.names).slice(piece.start, piece.rows)
            return self.format.render(ours, int(self._first_rows[piece.block]) + piece.start)

        # What was rendered to be measured is about to be read, and is worth a place on disk.
        keep = Keep.IN_MEMORY if rows is None else Keep.OR_SPILL
        return self._cache.get(self._key_of(piece), render, keep=keep)

    def _render_ahead(self, first: int) -> None:
        """For a reader that has crossed from one piece into the next."""

        def render(number: int) -> None:
            try:
                self._rendered(self.pieces[number])
            finally:
                self._queued.discard(number)

        for number in range(first, min(first + self._table.parallel_blocks, len(self.pieces))):
            is_ready = self._cache.has(self._key_of(self.pieces[number]), not_before=0)
            if not is_ready and number not in self._queued:
                self._queued.add(number)
                self._table.engine.workers.start("read-ahead", partial(render, number), waits=True)

    def _key_of(self, piece: Piece) -> tuple[str, int, int]:
        return self._key, piece.block, piece.start
