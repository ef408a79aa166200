"""Within one process, one commit at a time for each dataset."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from fsmount.store.location import Location
from fsmount.store.runtime.jobs import Job, current_job


@dataclass(frozen=True)
class Scope:
    locations: frozenset[Location]
    trees: frozenset[Location] = frozenset()
    """Folders that come or go, with all that is in them."""

    def meets(self, other: "Scope") -> bool:
        return bool(self.locations & other.locations) or self._holds(other) or other._holds(self)

    def _holds(self, other: "Scope") -> bool:
        return any(
            tree.server == each.server and f"{each.url}/".startswith(f"{tree.url}/")
            for tree in self.trees
            for each in other.locations
        )


class Holds:
    def __init__(self) -> None:
        self._held: list[tuple[Scope, Job]] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def holding(self, scope: Scope) -> Iterator[None]:
        with self._changed:
            self._wait_until_none(lambda: self._holders(scope))
            self._held.append(hold := (scope, current_job()))
        try:
            yield
        finally:
            with self._changed:
                self._held.remove(hold)
                self._changed.notify_all()

    def wait_for(self, locations: Collection[Location]) -> None:
        """Return once only work in the background holds any of these."""
        scope = Scope(frozenset(locations))
        with self._changed:
            self._wait_until_none(lambda: [j for j in self._holders(scope) if not j.background])

    def _holders(self, scope: Scope) -> list[Job]:
        return [job for held, job in self._held if held.meets(scope)]

    def _wait_until_none(self, holders: Callable[[], list[Job]]) -> None:
        current_job().wait_on(lambda s: self._changed.wait_for(lambda: not holders(), s), holders)
