"""An open folder, which the kernel reads a page of entries at a time."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fsmount.fuse.filesystem import Entry
from fsmount.store.runtime.jobs import current_job

_BATCH = 256


@dataclass
class _Batch:
    start: int
    entries: list[Entry]
    rest: Iterator[Entry] | None


class Listing:
    """A call that was given up may still be running, so each replaces the whole batch at once."""

    def __init__(self, entries: Callable[[], Iterator[Entry]]) -> None:
        self._entries = entries
        self._batch = _Batch(0, [], None)

    def following(self, position: int) -> list[Entry]:
        """Some of the entries from there on, or none at the end. Position 0 looks afresh."""
        batch = self._batch
        stop = batch.start + len(batch.entries)
        is_last = len(batch.entries) < _BATCH
        if position and (batch.start <= position < stop or (position == stop and is_last)):
            return batch.entries[position - batch.start :]
        if position:  # an attempt that had to wait half-way would spend the iterator
            current_job().before_waiting()
        rest, batch.rest = batch.rest, None
        if rest is None or position != stop or not position:
            rest = itertools.islice(self._entries(), position, None)
        entries = list(itertools.islice(rest, _BATCH))
        self._batch = _Batch(position, entries, rest)
        return entries
