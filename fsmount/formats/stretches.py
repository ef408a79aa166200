"""Which bytes of a file are present."""

import bisect
from collections.abc import Iterator


class Stretches:
    def __init__(self) -> None:
        self._edges: list[int] = []
        """Starts and stops, alternately."""

    def __iter__(self) -> Iterator[range]:
        return map(range, self._edges[::2], self._edges[1::2])

    def add(self, start: int, stop: int) -> None:
        if start < stop:
            low = bisect.bisect_left(self._edges, start)
            high = bisect.bisect_right(self._edges, stop)
            self._edges[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)

    def cut_at(self, size: int) -> None:
        kept = bisect.bisect_left(self._edges, size)
        self._edges[kept:] = [size] * (kept % 2)

    def gaps(self, start: int, stop: int) -> list[range]:
        low, high = bisect.bisect_right(self._edges, start), bisect.bisect_left(self._edges, stop)
        edges = [start] * (low % 2 == 0) + self._edges[low:high] + [stop] * (high % 2 == 0)
        return list(map(range, edges[::2], edges[1::2])) if start < stop else []

    def within(self, start: int, stop: int) -> list[range]:
        low, high = bisect.bisect_right(self._edges, start), bisect.bisect_left(self._edges, stop)
        edges = [start] * (low % 2) + self._edges[low:high] + [stop] * (high % 2)
        return list(map(range, edges[::2], edges[1::2])) if start < stop else []
