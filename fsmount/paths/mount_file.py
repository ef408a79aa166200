"""The top of a mount file: named datasets, each of which may be unreachable for a while."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from fsmount.config.mount_file import DatasetEntry
from fsmount.config.options import Options
from fsmount.errors import NoSuchPathError
from fsmount.paths.base import ArrayPath, DatasetPath, E, Source, follow
from fsmount.paths.derived import Deriver
from fsmount.paths.history import offer_history, top_with_history
from fsmount.store.errors import CancelledError, EngineError, StoreError, ViewError
from fsmount.store.location import public_url
from fsmount.store.runtime.jobs import JobLock, current_job

_RETRY_SECONDS = 1.0


class _Connection:
    """A source that is opened at first need, by one caller at a time."""

    def __init__(self, open_source: Callable[[], Source]) -> None:
        self.source: Source | None = None
        self._open_source = open_source
        self._lock = JobLock()
        self._failure, self._failed_at = "", -math.inf

    def get(self) -> Source:
        with self._lock:
            if self.source is None:
                if time.monotonic() - self._failed_at < _RETRY_SECONDS:
                    raise StoreError(self._failure)
                current_job().before_waiting()
                try:
                    self.source = self._open_source()
                except CancelledError:
                    raise
                except (EngineError, OSError) as error:
                    self._failure, self._failed_at = str(error), time.monotonic()
                    raise StoreError(self._failure) from None
            return self.source


class MountFilePath(DatasetPath):
    """No store is touched until its dataset is entered, so one that stalls blocks no other."""

    def __init__(
        self, entries: Sequence[DatasetEntry], open_source: Callable[[str, Options], Source]
    ) -> None:
        self.entries = {entry.name: entry for entry in sorted(entries, key=lambda e: e.name)}
        self.errors: dict[str, str | None] = {}
        # Views of one source share its catalog, and with it whatever has been fetched.
        connect = functools.cache(lambda *key: _Connection(functools.partial(open_source, *key)))
        self._connections = {entry.name: connect(entry.source, entry.options) for entry in entries}
        self._derivers = {entry.name: Deriver(entry.recipe) for entry in entries if entry.recipe}

    def members(self) -> dict[str, None]:
        return dict.fromkeys(self.entries)

    def member(self, name: str) -> DatasetPath | None:
        return self.open(name, lambda top: top) if name in self.entries else None

    def lists_dataset(self, name: str) -> bool:
        return name in self.entries

    def view(self, name: str) -> DatasetPath:
        raise NoSuchPathError("the mount file has no dataset of that name")

    def open(self, name: str, show: Callable[[DatasetPath], E]) -> E:
        """Follows the entry's view from what `show` makes of its source.

        One that cannot be opened is an error, never an empty folder.
        """
        entry = self.entries[name]
        try:
            found = follow(show(self._top(entry)), entry.view)
        except CancelledError:
            raise
        except EngineError as error:
            key = "view" if isinstance(error, NoSuchPathError | ViewError) else "source"
            key = entry.recipe.kind if entry.recipe else key
            self.errors[name] = f"[datasets.{name}] {key}: {error}"
            raise StoreError(self.errors[name]) from None
        self.errors[name] = None
        path, source = getattr(found, "path", found), self._connections[name].source
        if entry.view and source and not entry.recipe and isinstance(path, DatasetPath):
            offer_history(path, source, entry.view)
        return found

    def is_connected(self, name: str) -> bool:
        return name in self.entries and self._connections[name].source is not None

    def status(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "source": entry.origin,
                "endpoint": entry.options.endpoint and public_url(entry.options.endpoint),
                "view": "/".join(entry.view),
                "writable": entry.options.can_write,
                "error": self.errors.get(name, "no answer yet"),
            }
            for name, entry in self.entries.items()
        }

    def _top(self, entry: DatasetEntry) -> DatasetPath:
        source = self._connections[entry.name].get()
        if entry.recipe is None:
            return top_with_history(source)
        inputs = []
        for steps in entry.recipe.inputs:
            if not isinstance(found := follow(cast(DatasetPath, self), steps), ArrayPath):
                raise ViewError(f"{'/'.join(steps)} is not an array")
            inputs.append(found.array)
        return ArrayPath(source, self._derivers[entry.name].derive(inputs, source.catalog.engine))
