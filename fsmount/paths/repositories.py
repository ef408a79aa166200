"""Icechunk repositories within a source, and their branches and tags. Each is a source itself."""

from collections.abc import Callable
from functools import partial

from fsmount import names
from fsmount.errors import NoSuchPathError
from fsmount.paths.base import DatasetPath, Source, TopOf, UnreadablePath
from fsmount.paths.files import reach_of
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.files.source_file import Reach
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import PermanentError
from fsmount.store.kv.icechunk import BRANCHES, NOUNS, TAGS, Revision, RevisionStore
from fsmount.store.kv.opening import open_repository
from fsmount.store.kv.targets import Resolve
from fsmount.store.runtime.jobs import current_job
from fsmount.store.writing.history.past import PastStore


def repository_at(source: Source, key: str, format: int, top_of: TopOf) -> DatasetPath:
    store, options = source.catalog.store, source.options
    if isinstance(store, PastStore):
        reason = "it is an Icechunk repository: its earlier states are in its own .history/"
        return UnreadablePath(reason, DatasetPath(), 0)

    def open_store() -> RevisionStore:
        inner = open_repository(store, key, format, options.for_store())
        reach = partial(reach_of(source).place_of, inner.url)
        inner.follow_virtual_chunks(lambda: reach, source.catalog.engine.cache)
        if options.can_write:
            inner.share_writes(single_writer=options.single_writer)
        return inner

    try:
        inner = _within(source, store.describe(key), open_store)
    except PermanentError as error:  # it lacks the library, or lies where that cannot reach
        return UnreadablePath(str(error), DatasetPath(), 0)
    return top_of(inner)


def offer_revisions(top: DatasetPath, source: Source, top_of: TopOf) -> DatasetPath:
    if isinstance(store := source.catalog.store, RevisionStore):
        store.follow_virtual_chunks(
            partial(_reach_from, source, store), source.catalog.engine.cache
        )
        folders = {k: partial(_Revisions, source, store, k, top_of) for k in (BRANCHES, TAGS)}
        top.unlisted = {**top.unlisted, **folders}
    return top


def _reach_from(source: Source, store: RevisionStore) -> Resolve:
    """Of a repository that is the source itself. Its own files are within it, not its chunks."""
    files = Catalog(store.below, source.catalog.engine, (), Catalog.node)
    return partial(Reach(files, source.options.for_store()).place_of, store.url)


class _Revisions(DatasetPath):
    """`.branches/` or `.tags/`."""

    source: Source

    def __init__(self, source: Source, store: RevisionStore, kind: str, top_of: TopOf) -> None:
        self.source, self._store, self._kind, self._top_of = source, store, kind, top_of

    def members(self) -> dict[str, None]:
        return dict.fromkeys(sorted(map(names.as_file_name, self._names())))

    def member(self, name: str) -> DatasetPath | None:
        if (found := names.from_file_name(name, self._names())) is None:
            return None
        store = self._store.at(Revision(self._kind, found))
        return self._top_of(_within(self.source, store.url, lambda: store))

    def view(self, name: str) -> DatasetPath:
        raise NoSuchPathError(f"the repository has no {NOUNS[self._kind]} of that name")

    def _names(self) -> set[str]:
        catalog, kind = self.source.catalog, self._kind
        ask = partial(self._store.names_of, kind, catalog.not_before(kind))
        return catalog.remember(("revisions", kind), ask, lambda found: sum(map(len, found)))


def _within(outer: Source, url: str, open_store: Callable[[], RevisionStore]) -> Source:
    """One source for each URL, by whichever way it is reached."""
    family = outer.family
    if url == outer.catalog.store.url:
        return outer
    if url not in family.members:
        current_job().before_waiting()
        with family.lock:
            family.members.setdefault(outer.catalog.store.url, outer)
            if url not in family.members:
                catalog = open_catalog(open_store(), outer.catalog.engine)
                family.on_open(inner := Source(catalog, outer.options, family))
                family.members[url] = inner
    return family.members[url]
