"""An Icechunk repository: its main branch, with earlier snapshots under `.history/`.

The library writes chunks, manifests and snapshots, but we move the branch ourselves, by
compare-and-swap on its one small file. On a local disk the library would take no lock for that
and sync nothing, and anywhere it could not say whether a commit that failed had landed.
"""

import ctypes
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import icechunk

from fsmount.store.errors import AccessDeniedError, CorruptDataError, NotWritableError, StoreError
from fsmount.store.kv import base
from fsmount.store.kv.base import KeyValueStore, StoreOptions
from fsmount.store.kv.icechunk import ICECHUNK_BRANCH
from fsmount.store.kv.icechunk.session import Library, SessionStore
from fsmount.store.kv.layer import Layer, Pinned
from fsmount.store.kv.streams import Body
from fsmount.store.kv.values import ANY_AGE, NOW, Listing, Stat, Value
from fsmount.store.location import join
from fsmount.store.runtime.evidence import gather
from fsmount.store.runtime.jobs import current_job

T = TypeVar("T")

HISTORY = ".history"
_LOG = "log.txt"
_PAUSE_SECONDS = 0.25
_OPEN_SNAPSHOTS = 16
_PATIENCE_FOR_MANIFESTS = 10
"""In timeouts: writing an array's manifest is one step, however many chunks it has."""


class IcechunkStore(Layer):
    is_atomic = is_snapshot = deletes_by_version = True
    holds_any_object = False
    unlisted_folders = frozenset({HISTORY})

    def __init__(
        self,
        files: KeyValueStore,
        cached: KeyValueStore,
        options: StoreOptions,
        cache_snapshot: Callable[[KeyValueStore], KeyValueStore],
    ) -> None:
        """`files` is the repository's own folder, and `cached` the same behind any disk cache."""
        super().__init__(cached)
        self._files = files
        self._cache_snapshot = cache_snapshot
        self._library = Library(files, options)
        self._tip = Pinned(lambda not_before: self._read_branch(self.below, not_before)[0])
        self._visited: set[str] = set()
        self._snapshot = functools.lru_cache(_OPEN_SNAPSHOTS)(self._open_snapshot)

    def allow_writes(self, *, single_writer: bool) -> None:
        self.below.allow_writes(single_writer=single_writer)

    def can_compare_and_swap(self) -> bool:
        return self._files.can_compare_and_swap()

    def why_read_only(self, path: str) -> str | None:
        return "it is an earlier snapshot" if path.partition("/")[0] == HISTORY else None

    def objects_below(self, folder: str) -> dict[str, Stat]:
        return gather(None, lambda: self._open_session(self._tip.get(NOW)).objects_below(folder))

    def change_atomically(self, change: Callable[[KeyValueStore], None], message: str) -> None:
        message = message.encode(errors="replace").decode()
        try:
            for _ in base.attempts(self.url, first_pause=0.005):
                if gather(None, functools.partial(self._try_commit, change, message)):
                    return
        finally:
            self._tip.forget()

    def _try_commit(self, change: Callable[[KeyValueStore], None], message: str) -> bool:
        """False if another commit came first and `change` has to run again."""
        library, repository = self._library, self._library.repository
        session = library.call(self.url, repository.writable_session_async("main"))
        draft = SessionStore(library, self.url, session.snapshot_id, session)
        change(draft)
        draft.finish()
        if not draft.written:
            return True
        if reason := next(filter(None, map(self.why_read_only, draft.written)), None):
            raise NotWritableError(f"{self.describe(HISTORY)} cannot be written: {reason}")
        tip, version = self._read_branch(self._files)
        if tip != session.snapshot_id and not self._rebase(session, draft, tip):
            return False
        patience = _PATIENCE_FOR_MANIFESTS * library.timeout
        snapshot = library.call(self.url, session.flush_async(message), extra_seconds=patience)
        if not self.is_remote:
            _sync_disk(self._files.url)
        return self._move_branch(tip, version, snapshot)

    def _rebase(self, session: icechunk.Session, draft: SessionStore, tip: str) -> bool:
        """Spares a large save from being uploaded again because of a commit elsewhere."""
        try:
            self._library.call(self.url, session.rebase_async(icechunk.ConflictDetector()))
        except icechunk.RebaseFailedError:
            return False
        if session.snapshot_id != tip:
            return False
        # Icechunk compares only what was written, but the change also rests on what it read.
        now = SessionStore(self._library, self.url, tip)
        return all(
            (stat.version if (stat := now.stat(key)) else None) == version
            for key, version in draft.seen.items()
            if key not in draft.written or key.endswith("zarr.json")
        )

    def _move_branch(self, parent: str, version: str | None, snapshot: str) -> bool:
        """A failed write may have landed, or may yet: only a branch that has moved settles it."""
        content = json.dumps({"snapshot": snapshot}, separators=(",", ":")).encode()
        deadline, is_in_doubt = time.monotonic() + self._library.timeout, False
        while True:
            try:
                self.below.write(ICECHUNK_BRANCH, content, expect=version)
            except StoreError as error:
                if isinstance(error, AccessDeniedError) and not is_in_doubt:
                    raise
                failure, is_in_doubt = error, True
            else:
                return True
            try:
                tip, version = self._read_branch(self._files)
                if tip != parent:
                    return snapshot in self._ancestors(tip, until=parent)
            except StoreError as error:
                failure = error
            if time.monotonic() > deadline:
                advice = f"the commit has landed if {HISTORY}/{_LOG} comes to list {snapshot}"
                raise StoreError(f"{failure}; {advice}")
            time.sleep(_PAUSE_SECONDS)

    def _read_branch(self, files: KeyValueStore, not_before: float = NOW) -> tuple[str, str | None]:
        """The main branch's snapshot, and the version of the file that names it."""
        where = files.describe(ICECHUNK_BRANCH)
        value = files.read(ICECHUNK_BRANCH, limit=1 << 16, not_before=not_before)
        if value is None:
            raise StoreError(f"{where} has vanished")
        try:
            snapshot = json.loads(bytes(value.data))["snapshot"]
            if not snapshot.isalnum():
                raise ValueError
        except (ValueError, LookupError, TypeError, AttributeError):
            raise CorruptDataError(f"{where} does not name a snapshot") from None
        return snapshot, value.stat.version or ""

    def _ancestors(self, snapshot: str | None, *, until: str | None = None) -> Iterator[str]:
        while snapshot and snapshot != until:
            yield snapshot
            snapshot = self._library.snapshot(snapshot).parent_id
            current_job().note_progress()

    def _open_snapshot(self, snapshot: str) -> KeyValueStore:
        return self._cache_snapshot(self._open_session(snapshot))

    def _open_session(self, snapshot: str) -> SessionStore:
        return SessionStore(self._library, self.describe(join(HISTORY, snapshot)), snapshot)

    def _locate(self, key: str, not_before: float) -> tuple[KeyValueStore | None, str]:
        """The snapshot that `key` is in, and the key within it."""
        first, _, rest = key.partition("/")
        if first != HISTORY:
            return self._snapshot(self._tip.get(not_before)), key
        name, _, rest = rest.partition("/")
        if name not in self._visited and name not in self._ancestors(self._tip.get(not_before)):
            return None, rest
        self._visited.add(name)
        return self._snapshot(name), rest

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        if key == join(HISTORY, _LOG):
            log = self._log(not_before)
            return Value(self._cut(key, log.data, part, limit), log.stat)
        snapshot, within = self._locate(key, not_before)
        return _from_snapshot(snapshot.read, within, part, limit=limit) if snapshot else None

    def _stat(self, key: str, not_before: float = NOW) -> Stat | None:
        if key == join(HISTORY, _LOG):
            return self._log(not_before).stat
        snapshot, within = self._locate(key, not_before)
        return _from_snapshot(snapshot.stat, within) if snapshot else None

    def _list(self, folder: str, not_before: float = NOW) -> Listing | None:
        if folder == HISTORY:
            return Listing(
                set(self._ancestors(self._tip.get(not_before))), {_LOG: self._log(not_before).stat}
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
            self._library.snapshot(name) for name in self._ancestors(self._tip.get(not_before))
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


def _sync_disk(folder: str) -> None:
    """The whole file system, since the library does not say which files it wrote."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        finally:
            os.close(descriptor)
    except OSError as error:
        raise StoreError(f"{folder}: {error.strerror}") from None
    current_job().note_progress()
