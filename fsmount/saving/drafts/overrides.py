"""Names that saving has given another meaning, for a while."""

import abc
import math
import threading
import time
from dataclasses import dataclass, field

from fsmount.saving.drafts.draft import Draft
from fsmount.saving.processes.writers import Writer
from fsmount.store.runtime.workers import Workers, log_failure
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.held import Inode

_SWEEP_SECONDS = 0.25
_MOST_SAVED_FILES = 1000


@dataclass(eq=False)
class Override:
    folder: Inode
    name: str
    expires_at: float = field(default=math.inf, kw_only=True)
    only_for: Writer | None = field(default=None, kw_only=True)
    """If any, the name has its usual meaning for all but this process and its forks."""

    def is_for(self, process: Writer) -> bool:
        return not self.only_for or process.descends_from(self.only_for, by_forks_alone=True)

    @property
    def path(self) -> str:
        return self.folder.path_of(self.name)


class Hidden(Override):
    """One of our files was unlinked, as some programs do before they save."""


@dataclass(eq=False)
class Drafting(Override):
    draft: Draft


@dataclass(eq=False)
class Appended(Override):
    """It has left `append/`, but its program may yet set its mode, or add lines to it."""

    draft: Draft
    visible_until: float


@dataclass(eq=False)
class Saved(Override):
    """Its own header and offsets stay, because some programs reopen and map what they saved."""

    file: ArrayFile
    identity: str
    """Of what the name would show without this. It ends when that changes."""

    def is_for(self, process: Writer) -> bool:
        """Any program that the saver starts may have been handed the offsets."""
        return not self.only_for or process.descends_from(self.only_for, by_forks_alone=False)


class Overrides(abc.ABC):
    def __init__(self, workers: Workers) -> None:
        self._by_folder: dict[int, dict[str, Override]] = {}
        self._workers = workers
        self._lock = threading.Lock()

    @abc.abstractmethod
    def expire(self, override: Override) -> None:
        """Remove it, or renew it."""

    def get(self, folder: Inode, name: str) -> Override | None:
        return self._by_folder.get(folder.number, {}).get(name)

    def in_folder(self, folder: Inode) -> dict[str, Override]:
        return dict(self._by_folder.get(folder.number, {}))

    def all(self) -> list[Override]:
        with self._lock:
            return [each for named in self._by_folder.values() for each in named.values()]

    def put(self, override: Override, *, instead_of: Override | None = None) -> bool:
        """With `instead_of`, only if that is still what the name means."""
        with self._lock:
            if instead_of and self.get(override.folder, override.name) is not instead_of:
                return False
            named = self._by_folder.setdefault(override.folder.number, {})
            named.pop(override.name, None)
            named[override.name] = override
        self._workers.repeat("expiring names", _SWEEP_SECONDS, self._sweep)
        return True

    def remove(self, override: Override) -> None:
        with self._lock:
            if self.get(override.folder, override.name) is override:
                del (named := self._by_folder[override.folder.number])[override.name]
                if not named:
                    del self._by_folder[override.folder.number]

    def _sweep(self) -> None:
        overrides = self.all()
        surplus = set(
            [o for o in overrides if isinstance(o, Saved | Appended)][:-_MOST_SAVED_FILES]
        )
        for override in overrides:
            if override.expires_at <= time.monotonic() or override in surplus:
                try:
                    self.expire(override)
                except Exception as error:  # it must not keep later ones from their turn
                    log_failure(f"expiring {override.path}", error)
