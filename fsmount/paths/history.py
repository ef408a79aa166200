"""`.history/`: a source's datasets as each kept commit left and found them."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from fsmount.errors import NoSuchPathError
from fsmount.paths import stored
from fsmount.paths.base import DatasetPath, Source, follow
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.blob import Blob
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import ViewError
from fsmount.store.kv.values import Stat
from fsmount.store.runtime.jobs import current_job
from fsmount.store.writing.history.past import FOLDER, PastStore


class _Past:
    def __init__(self, source: Source) -> None:
        engine = source.catalog.engine
        self._store = PastStore(source.catalog.store, engine)
        self.source = Source(open_catalog(self._store, engine), replace(source.options, ro=True))
        self._stamp: object = None

    def catch_up(self) -> None:
        """Any process may add a commit, which must show at once whatever `ttl` is."""
        current_job().before_waiting()
        if (stamp := self._store.history.stamp()) != self._stamp:
            self._stamp = stamp
            self.source.catalog.refresh()


_pasts: weakref.WeakKeyDictionary[Catalog, _Past] = weakref.WeakKeyDictionary()


class HistoryPath(stored.GroupPath):
    def __init__(self, source: Source, view: Sequence[str]) -> None:
        """Each commit's folder shows that `view` of the source."""
        self._past = _pasts.get(source.catalog) or _pasts.setdefault(source.catalog, _Past(source))
        self._view = view
        super().__init__(self._past.source, "")

    def member(self, name: str) -> DatasetPath | Blob | None:
        self._past.catch_up()
        found = super().member(name)
        try:
            return follow(found, self._view) if isinstance(found, DatasetPath) else found
        except (NoSuchPathError, ViewError):  # it did not exist then
            return None

    def lists_dataset(self, name: str) -> bool:
        return not self._view and super().lists_dataset(name)

    def _contents(self) -> tuple[set[str], dict[str, Stat]]:
        self._past.catch_up()
        return super()._contents()


class _WithOurCommits(DatasetPath):
    """A lake table's own versions, where our commits would be. Those still open by name."""

    def __init__(self, own: Callable[[], DatasetPath], ours: Callable[[], DatasetPath]) -> None:
        self._own, self._ours = own(), ours
        self.source = self._own.source

    def members(self) -> Mapping[str, Blob | None]:
        return self._own.members()

    def member(self, name: str) -> DatasetPath | Blob | None:
        return self._own.member(name) or self._ours().member(name)

    def view(self, name: str) -> DatasetPath:
        return self._own.view(name)


def offer_history(path: DatasetPath, source: Source, view: Sequence[str] = ()) -> DatasetPath:
    """Icechunk has a `.history` of its own."""
    if all(each.catalog.store.holds_any_object for each in (source, path.source or source)):
        ours, own = partial(HistoryPath, source, view), path.unlisted.get(FOLDER)
        history = partial(_WithOurCommits, own, ours) if own else ours
        path.unlisted = {**path.unlisted, FOLDER: history}
    return path


def top_with_history(source: Source) -> DatasetPath:
    return offer_history(stored.top_of(source), source)
