"""A process's latest saves. It may have changed an element through one file since it read another,
and that is no clash with anyone.
"""

import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from fsmount.saving.processes.writers import Writer
from fsmount.store.location import Location
from fsmount.store.writing.transactions.transaction import Transaction

_MOST_SAVES = 16


class OwnSave(NamedTuple):
    commit: str
    changes: frozenset[Location]
    stage: Callable[[Transaction], object]
    nbytes: int
    """That `stage` keeps on the state disk."""


class OwnSaves:
    def __init__(self, most_bytes: int, most_bytes_in_all: int) -> None:
        """The first is for each process."""
        self._most_bytes, self._most_bytes_in_all = most_bytes, most_bytes_in_all
        self._saves: dict[Writer, list[tuple[float, OwnSave]]] = {}
        self._lock = threading.Lock()

    def add(self, process: Writer, save: OwnSave) -> None:
        with self._lock:
            saves = [*self._saves.pop(process, ()), (time.monotonic(), save)][-_MOST_SAVES:]
            while sum(each.nbytes for _, each in saves) > self._most_bytes:
                del saves[0]
            self._saves[process] = saves
            while self._nbytes() > self._most_bytes_in_all:
                del self._saves[next(iter(self._saves))]

    def since(self, process: Writer, moment: float, changes: frozenset[Location]) -> list[OwnSave]:
        """To those datasets, oldest first."""
        saves = self._saves.get(process, ())
        return [save for at, save in saves if at > moment and save.changes & changes]

    def forget(self, processes: Collection[Writer] = (), commit: str | None = None) -> None:
        with self._lock:
            self._saves = {
                process: [(at, save) for at, save in saves if save.commit != commit]
                for process, saves in self._saves.items()
                if process not in processes
            }

    def _nbytes(self) -> int:
        return sum(save.nbytes for saves in self._saves.values() for _, save in saves)
