"""From a source, a view and options to the dataset there, in whichever process."""

import functools
import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from fsmount import mount_table
from fsmount.api import session
from fsmount.api.errors import public_errors
from fsmount.api.per_process import PerProcess
from fsmount.config.mount_file import absolute_source, plan_mount
from fsmount.config.options import Options
from fsmount.errors import ExistsError, NoSuchPathError, UsageError
from fsmount.names import split_view
from fsmount.paths.base import DatasetPath, Source, follow
from fsmount.paths.history import top_with_history
from fsmount.paths.mount_file import MountFilePath
from fsmount.paths.opening import open_source
from fsmount.store.drivers.lakes.discovery import refuse_writes_within
from fsmount.store.errors import NotWritableError, StoreError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.icechunk import RevisionStore
from fsmount.store.kv.local.attributes import make_top_folder
from fsmount.store.kv.local.store import WholeDisk
from fsmount.store.kv.opening import open_in_repository, open_store, url_of
from fsmount.store.location import public_url
from fsmount.store.writing.transactions import recovery

T = TypeVar("T")


@dataclass(frozen=True)
class Address:
    """Where an object came from. Small, hashable and picklable."""

    source: str
    steps: tuple[str, ...]
    given: tuple[tuple[str, Any], ...]
    opening: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The copies of one opened object that reach a process share their connections."""

    @classmethod
    def parse(
        cls, source: "str | os.PathLike[str] | Address", view: str, keywords: Mapping[str, Any]
    ) -> "Address":
        if isinstance(source, Address):
            return source
        with public_errors():
            return cls.of(os.fspath(source), view, session.parse_keywords(keywords))

    @classmethod
    def of(cls, source: str, view: str, given: Mapping[str, Any]) -> "Address":
        if not source.strip() or "\0" in source:
            raise UsageError(f"{source!r} is not a path or URL")
        source = absolute_source(os.path.expanduser(source))
        return cls(source, split_view(view), tuple(given.items()))

    def __str__(self) -> str:
        return "/".join([public_url(self.source).rstrip("/"), *self.steps])

    @property
    def options(self) -> Options:
        return _options(self.given)

    def below(self, view: str) -> "Address":
        return replace(self, steps=self.steps + split_view(view))

    def reopened(self) -> "Address":
        """The same place, with nothing remembered about it."""
        return replace(self, opening=uuid.uuid4().hex)

    def run(self, function: Callable[[], T]) -> T:
        """As one request: under `timeout`, and with public errors that name this address."""
        return session.run(function, timeout=self.options.timeout, source=public_url(self.source))

    def top(self) -> DatasetPath:
        return _top(replace(self, steps=()), os.getpid())()

    def resolve(self) -> DatasetPath:
        return follow(self.top(), self.steps)

    def path(self) -> PerProcess[DatasetPath]:
        return PerProcess(Address.resolve, self)


def open_destination(address: Address) -> KeyValueStore:
    """A store to make something new in. A local folder is created if need be."""
    if isinstance(store := _destination(address, os.getpid()), RevisionStore):
        raise NotWritableError(f"{store.url} is in an Icechunk repository, which holds no tables")
    return store


def repository_destination(address: Address) -> KeyValueStore | None:
    """Ask this first for an array: in an Icechunk repository, it is made in one commit."""
    store = _destination(address, os.getpid())
    return store if isinstance(store, RevisionStore) else None


def connect(path_or_url: str, options: Options) -> Source:
    """As a mount does: a writable source first gets its interrupted commits finished."""
    engine = session.engine_for(options)
    try:
        source = open_source(path_or_url, options, engine)
    except UsageError as error:
        raise NoSuchPathError(str(error)) from None
    except StoreError as error:
        if "://" not in path_or_url and not os.path.lexists(path_or_url):
            raise NoSuchPathError(str(error)) from None
        raise
    session.note_catalog(source.catalog)
    source.family.on_open = lambda inner: session.note_catalog(inner.catalog)
    if options.can_write:
        committer = session.committer_of(engine)
        recovery.adopt_related(committer, source.catalog.store, options.for_store())
        if committer.pending:
            committer.finish_pending()
            committer.keep_retrying()
            source.catalog.refresh()
    return source


@functools.cache
def _options(given: tuple[tuple[str, Any], ...]) -> Options:
    return Options(**dict(given))


@functools.lru_cache(64)
def _top(address: Address, process: int) -> Callable[[], DatasetPath]:
    plan = plan_mount(address.source, dict(address.given))
    if plan.datasets:
        top = MountFilePath(plan.datasets, connect)
        return lambda: top
    return functools.partial(top_with_history, connect(plan.source, plan.options))


@functools.lru_cache(16)
def _destination(address: Address, process: int) -> KeyValueStore:
    if "://" not in (path := url_of(address.source)):
        mount_table.refuse_as_destination(path)
    options = replace(address.options, cache_dir=None, cache_size=None)
    engine = session.engine_for(options)
    if inner := open_in_repository(address.source, options.for_store()):
        return _chosen_branch(inner, options)
    if "://" not in path:
        refuse_writes_within(WholeDisk(), engine, path.lstrip("/"))
        try:
            make_top_folder(path)
        except FileExistsError:
            raise ExistsError(f"{path} exists already, as a file") from None
        except OSError as error:
            raise StoreError(f"{path}: {error.strerror}") from None
    store = open_store(address.source, options.for_store())
    if isinstance(store, RevisionStore):
        return _chosen_branch(store, options)
    if "://" in path:
        refuse_writes_within(store, engine)
    store.allow_writes(single_writer=True)  # what is new has no other writers to undo
    return store


def _chosen_branch(store: RevisionStore, options: Options) -> RevisionStore:
    store = store.at(options.revision) if options.revision else store
    store.allow_writes(single_writer=options.single_writer)
    return store
