"""Names that saving has given another meaning, for a while.

A name can stand for a draft; for a saved file, whose own header and offsets stay because some
programs reopen and map what they saved; or for nothing, after an unlink.
"""

import abc
import math
import threading
import time
from dataclasses import dataclass

from fsmount.store.arrays import Array
from fsmount.store.runtime.workers import Workers, log_failure
from fsmount.tree.held import Inode
from fsmount.tree.nodes import File

_SWEEP_SECONDS = 0.25
_MOST_SAVED_FILES = 1000


@dataclass(eq=False)
class Override:
    folder: Inode
    name: str
    file: File | None
    array: Array | None = None
    """Once saved, the array that `file` shows. The override ends when that changes."""
    expires_at: float = math.inf

    @property
    def path(self) -> str:
        return self.folder.path_of(self.name)


class Overrides(abc.ABC):
    def __init__(self, workers: Workers) -> None:
        self._overrides: dict[tuple[int, str], Override] = {}
        self._workers = workers
        self._lock = threading.Lock()

    @abc.abstractmethod
    def expire(self, override: Override) -> None:
        """Remove it, or renew it."""

    def get(self, folder: Inode, name: str) -> Override | None:
        return self._overrides.get((folder.number, name))

    def all(self) -> list[Override]:
        return list(self._overrides.values())

    def of(self, file: File) -> Override | None:
        return next((override for override in self.all() if override.file is file), None)

    def put(self, override: Override, *, instead_of: Override | None = None) -> None:
        """With `instead_of`, only if that is still what the name means."""
        key = override.folder.number, override.name
        with self._lock:
            if instead_of is None or self._overrides.get(key) is instead_of:
                self._overrides.pop(key, None)
                self._overrides[key] = override
        self._workers.repeat("expiring names", _SWEEP_SECONDS, self._sweep)

    def remove(self, override: Override) -> None:
        key = override.folder.number, override.name
        with self._lock:
            if self._overrides.get(key) is override:
                del self._overrides[key]

    def _sweep(self) -> None:
        overrides = self.all()
        surplus = set([o for o in overrides if o.array][:-_MOST_SAVED_FILES])
        for override in overrides:
            if override.expires_at <= time.monotonic() or override in surplus:
                try:
                    self.expire(override)
                except Exception as error:  # it must not keep later ones from their turn
                    log_failure(f"expiring {override.path}", error)
