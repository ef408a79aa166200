"""Fetching the bytes of a part's column chunks: all at once, or in order and a little ahead."""

import concurrent.futures
import os
from collections.abc import Iterator, Sequence
from functools import partial

from fsmount.store.drivers.parquet.part import Part
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.jobs import current_job

SMALLEST_WINDOW = 256 << 10


class PartFile:
    """What pyarrow reads from. It calls back on our own thread, so deadlines apply."""

    closed = False

    def __init__(self, part: Part, spans: Sequence[range]) -> None:
        """`spans` are fetched together at once."""
        self._part = part
        self._position = 0
        starts = (span.start for span in spans)
        self._fetched = dict(zip(starts, part.fetch_many(spans) if spans else (), strict=True))

    def read(self, size: int) -> Bytes:
        start, stop = self._position, min(self._position + size, self._part.stat.size)
        self._position = stop
        if stop - start <= len(data := self._fetched.get(start, b"")):
            return memoryview(data)[: stop - start]
        return self._part.fetch(start, stop)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (self._part.stat.size if whence == os.SEEK_END else 0)

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        pass


def fetch_in_order(part: Part, span: range, window: int) -> Iterator[Bytes]:
    """Pieces that grow to `window`. From a remote store, the next is already on its way."""
    start, size = span.start, SMALLEST_WINDOW
    ahead: concurrent.futures.Future[Bytes | None] | None = None
    while start < span.stop:
        stop = min(start + size, span.stop)
        data = _result(ahead) or part.fetch(start, stop)
        current_job().note_progress()
        size = min(4 * size, window)
        if part.store.is_remote and span.start < start and stop < span.stop:
            fetch = partial(part.fetch, stop, min(stop + size, span.stop))
            ahead = part.engine.workers.start("read-ahead", fetch, waits=True)
        start = stop
        yield data


def _result(ahead: concurrent.futures.Future[Bytes | None] | None) -> Bytes | None:
    """One that has not begun is withdrawn: its pool may be full of tasks that wait for us."""
    if ahead is None or ahead.cancel():
        return None
    current_job().wait_on(lambda seconds: concurrent.futures.wait([ahead], seconds).done, tuple)
    return ahead.result()
