"""A branch or tag of an Icechunk repository, with its earlier snapshots under `.history/`."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from fsmount.store.errors import NotWritableError
from fsmount.store.kv import base
from fsmount.store.kv.base import KeyValueStore, StoreOptions
from fsmount.store.kv.icechunk import BRANCHES, HISTORY, TAGS, Revision, RevisionStore
from fsmount.store.kv.icechunk.committing import LOG, Commit
from fsmount.store.kv.icechunk.library import Library, VirtualChunkError
from fsmount.store.kv.icechunk.refs import RefStore, key_of, names_in
from fsmount.store.kv.icechunk.session import SessionStore
from fsmount.store.kv.icechunk.virtual import VirtualChunks
from fsmount.store.kv.layer import Pinned
from fsmount.store.kv.streams import Body
from fsmount.store.kv.targets import Resolve
from fsmount.store.kv.values import ANY_AGE, NOW, ByteRange, Listing, Stat, Value
from fsmount.store.location import join
from fsmount.store.runtime.cache import Cache
from fsmount.store.runtime.evidence import gather
from fsmount.store.runtime.jobs import current_job

T = TypeVar("T")
WithDiskCache = Callable[[KeyValueStore, StoreOptions], KeyValueStore]

_OPEN_SNAPSHOTS = 16
_EARLIER = "it is an earlier snapshot"
_UNFENCED = (
    "on a disk Icechunk takes no lock, so a save and another program's commit could undo each "
    "other; add single_writer if only fsmount commits to it meanwhile"
)


class Repository:
    """What the stores of a repository's revisions share."""

    def __init__(
        self,
        files: KeyValueStore,
        key: str,
        format: int,
        options: StoreOptions,
        cache: WithDiskCache,
    ) -> None:
        """It is the folder `key` of `files`."""
        self.library = Library(files, key, format, options.timeout)
        self.refs = cache(RefStore(self.library), options)
        self.cache_for_ever: Callable[[KeyValueStore], KeyValueStore]
        self.cache_for_ever = lambda store: cache(store, replace(options, ttl=math.inf))
        self.why_read_only: str | None = None


class IcechunkStore(RevisionStore):
    is_atomic = is_snapshot = deletes_by_version = True
    holds_any_object = False
    unlisted_folders = frozenset({HISTORY})

    def __init__(self, repository: Repository, revision: Revision, folder: str) -> None:
        self._library = library = repository.library
        super().__init__(library.files, join(join(library.url, revision.path), folder))
        self._repository, self._revision, self.folder = repository, revision, folder
        self._tip = Pinned(self._look_up_tip)
        self._visited: set[str] = set()
        self._snapshot = functools.lru_cache(_OPEN_SNAPSHOTS)(self._open_snapshot)

    def names_of(self, kind: str, not_before: float) -> set[str]:
        return names_in(self._repository.refs.list(kind, not_before=not_before) or Listing())

    def at(self, revision: Revision) -> RevisionStore:
        is_same = revision == self._revision
        return self if is_same else IcechunkStore(self._repository, revision, self.folder)

    def follow_virtual_chunks(self, reach: Callable[[], Resolve], cache: Cache) -> None:
        if (library := self._library).follower is None:
            library.follower = VirtualChunks(library, reach(), cache)

    def allow_writes(self, *, single_writer: bool) -> None:
        self.share_writes(single_writer=single_writer)
        if reason := self.why_read_only(""):
            raise NotWritableError(f"{self.url} cannot be written: {reason}")
        self.below.allow_writes(single_writer=single_writer)

    def share_writes(self, *, single_writer: bool) -> None:
        self._repository.why_read_only = None if self.is_remote or single_writer else _UNFENCED

    def can_compare_and_swap(self) -> bool:
        return self.is_remote and self.below.can_compare_and_swap()

    def why_read_only(self, path: str) -> str | None:
        if HISTORY in (self._revision.kind, path.partition("/")[0]):
            return _EARLIER
        if self._revision.kind == TAGS:
            return f"it is a tag, and only those in {BRANCHES}/ move"
        return self._repository.why_read_only

    def objects_below(self, folder: str) -> dict[str, Stat]:
        return gather(None, lambda: self._open_session(self._tip.get(NOW)).objects_below(folder))

    def change_atomically(self, change: Callable[[KeyValueStore], None], message: str) -> None:
        if reason := self.why_read_only(""):
            raise NotWritableError(f"{self.url} cannot be written: {reason}")
        commit = Commit(self._library, self._revision, self.folder, self.url)
        message = message.encode(errors="replace").decode()
        try:
            for _ in base.attempts(self.url, first_pause=0.005):
                if gather(None, functools.partial(commit.make, change, message)):
                    return
        finally:
            self._repository.refs.distrust("")
            self._tip.forget()

    def _look_up_tip(self, not_before: float) -> str:
        stat = self._repository.refs.stat(key_of(self._revision), not_before=not_before)
        assert stat
        assert stat.version
        return stat.version

    def _open_snapshot(self, snapshot: str) -> KeyValueStore:
        return self._repository.cache_for_ever(self._open_session(snapshot))

    def _open_session(self, snapshot: str) -> SessionStore:
        url = join(f"{self._library.url}/{HISTORY}/{snapshot}", self.folder)
        return SessionStore(self._library, url, snapshot, self.folder)

    def _locate(self, key: str, not_before: float) -> tuple[KeyValueStore | None, str]:
        name, within = self._snapshot_of(key, not_before)
        return self._snapshot(name) if name else None, within

    def _snapshot_of(self, key: str, not_before: float) -> tuple[str | None, str]:
        """The snapshot that `key` is in, and the key within it."""
        first, _, rest = key.partition("/")
        if first != HISTORY:
            return self._tip.get(not_before), key
        name, _, rest = rest.partition("/")
        if name not in self._visited and name not in self._library.ancestors(
            self._tip.get(not_before)
        ):
            return None, rest
        self._visited.add(name)
        return name, rest

    def _fetch_all(
        self, ranges: Sequence[ByteRange], limit: int | None, not_before: float
    ) -> base.Answers:
        """Virtual chunks are read last and together, so that neighbours share a request."""
        virtual: dict[str, dict[int, tuple[str, slice | None]]] = {}

        def ask(number: int) -> Value | None:
            key, part, _ = ranges[number]
            found = self._unless_virtual(base.check_key(key), part, limit, not_before)
            current_job().note_progress()
            if not isinstance(found, tuple):
                return found
            virtual.setdefault(found[0], {})[number] = found[1], part
            return None

        answers = self._answer_all([functools.partial(ask, n) for n in range(len(ranges))])
        for snapshot, wanted in virtual.items():
            found = self._library.read_virtual(snapshot, [*wanted.values()], limit)
            for number, answer in zip(wanted, found, strict=True):
                answers[number] = answer._replace(true_at=answers[number].true_at)
        return answers

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        if not isinstance(found := self._unless_virtual(key, part, limit, not_before), tuple):
            return found
        answer = self._library.read_virtual(found[0], [(found[1], part)], limit)[0].checked()
        return Value(answer.data, answer.stat) if answer.stat else None

    def _unless_virtual(
        self, key: str, part: slice | None, limit: int | None, not_before: float
    ) -> Value | tuple[str, str] | None:
        """For a virtual chunk, its snapshot and its whole key there."""
        if key == join(HISTORY, LOG):
            log = self._log(not_before)
            return Value(self._cut(key, log.data, part, limit), log.stat)
        name, within = self._snapshot_of(key, not_before)
        if name is None:
            return None
        whole, follower = join(self.folder, within), self._library.follower
        if not (follower and follower.is_known(name, whole)):
            with contextlib.suppress(VirtualChunkError):
                return _from_snapshot(self._snapshot(name).read, within, part, limit=limit)
        return name, whole

    def _stat(self, key: str, not_before: float = NOW) -> Stat | None:
        if key == join(HISTORY, LOG):
            return self._log(not_before).stat
        snapshot, within = self._locate(key, not_before)
        return _from_snapshot(snapshot.stat, within) if snapshot else None

    def _list(self, folder: str, not_before: float = NOW) -> Listing | None:
        if folder == HISTORY:
            return Listing(
                set(self._library.ancestors(self._tip.get(not_before))),
                {LOG: self._log(not_before).stat},
            )
        snapshot, within = self._locate(folder, not_before)
        return _from_snapshot(snapshot.list, within) if snapshot else Listing()

    def _write(self, key: str, data: Body, expect: base.Expected) -> None:
        message = f"fsmount: {key}"

        def write(draft: KeyValueStore) -> None:
            draft.write(key, data, expect=expect)

        self.change_atomically(write, message)

    def _log(self, not_before: float) -> Value:
        """A line for each snapshot, newest first: its name, time and message."""
        commits = [
            self._library.snapshot(name)
            for name in self._library.ancestors(self._tip.get(not_before))
        ]
        text = "".join(
            f"{commit.id}  {commit.written_at:%FT%TZ}  {' '.join(commit.message.split())}\n"
            for commit in commits
        ).encode()
        modified_ns = int(commits[0].written_at.timestamp()) * 10**9
        return Value(text, Stat(len(text), commits[0].id, modified_ns))


def _from_snapshot(ask: Callable[..., T], *arguments: object, **keywords: object) -> T:
    """A snapshot never changes, so an answer is as old as our choice of snapshot, and no older."""
    return gather(None, lambda: ask(*arguments, **keywords, not_before=ANY_AGE))
