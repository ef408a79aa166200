"""One repository in the Icechunk library, behind blocking calls and our errors."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Protocol, TypeVar

import icechunk
from fsspec.asyn import get_loop

from fsmount.store.errors import (
    AccessDeniedError,
    ConflictError,
    PassingError,
    PermanentError,
    StalledError,
    StoreError,
)
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.icechunk import BRANCHES, ICECHUNK_BRANCH, ICECHUNK_REPO, TAGS, Revision
from fsmount.store.kv.icechunk.finding import format_at, require_library
from fsmount.store.kv.icechunk.storage import (
    check_reachable,
    circumstances_of,
    config_for,
    storage_for,
    trusting,
)
from fsmount.store.kv.patience import patiently
from fsmount.store.kv.values import NOW, Answer
from fsmount.store.location import join, redact
from fsmount.store.runtime.evidence import gather
from fsmount.store.runtime.jobs import JobLock, current_job

T = TypeVar("T")


class NoSuchRevisionError(PermanentError):
    pass


class VirtualChunkError(PermanentError):
    """The library is never allowed to follow one."""


Wanted = Sequence[tuple[str, slice | None]]
"""Chunks by their whole keys, each with a part."""


class Follower(Protocol):
    """Of virtual chunks."""

    def read(self, snapshot: str, wanted: Wanted, limit: int | None) -> list[Answer]: ...

    def is_known(self, snapshot: str, key: str) -> bool: ...


# By text, as Icechunk 1 has nearly one class of error, and 2 has one for all that a server answers.
_KINDS: dict[type[StoreError], str] = {
    ConflictError: "^branch update conflict",
    NoSuchRevisionError: "^(ref not found|snapshot id not found|invalid (ref name|snapshot id))",
    VirtualChunkError: "virtual (chunk|ref)",
    AccessDeniedError: (
        "AccessDenied|InvalidAccessKeyId|(Expired|Invalid)Token|SignatureDoesNotMatch|Unauthorized"
        "|status code: 40[13]|Permission denied"
    ),
    PermanentError: "NoSuch(Key|Bucket)|[Nn]ot ?[Ff]ound|InvalidObjectState|virtual",
    # The last is what a snapshot meets when it is listed again because the answer was lost.
    PassingError: "object store|I/O error|streaming error|[Tt]hrottl|id is already present",
}


class Library:
    """Opens the repository on first use, so that a warm disk cache needs no server."""

    def __init__(self, files: KeyValueStore, key: str, format: int, timeout: float) -> None:
        """The repository is the folder `key` of `files`."""
        check_reachable(files, key)
        self.files, self.key, self.format, self.timeout = files, key, format, timeout
        self.url = files.describe(key)
        self.follower: Follower | None = None
        self._opened: tuple[object, icechunk.Repository] | None = None
        self._opening = JobLock()
        self._snapshots: dict[str, icechunk.SnapshotInfo] = {}

    @property
    def repository(self) -> icechunk.Repository:
        """A new one once credentials have been renewed, or the format has changed."""
        if self._opened is None or self._opened[0] != self._circumstances():
            with self._opening:
                if self._opened is None or self._opened[0] != self._circumstances():
                    self._opened = patiently(self._open, self.timeout)
        return self._opened[1]

    def tip(self, revision: Revision) -> str:
        """The snapshot that it names now."""
        if self.format == 1 and gather(None, lambda: format_at(self.files, self.key, [2], NOW)):
            require_library(self.url, 2)  # it has been migrated, and the old branches are dead
            self.format = 2
        name = revision.name
        try:
            if revision.kind == BRANCHES:
                return self.call(self.url, lambda: self.repository.lookup_branch_async(name))
            if revision.kind == TAGS:
                return self.call(self.url, lambda: self.repository.lookup_tag_async(name))
            return self.snapshot(name).id
        except NoSuchRevisionError:
            raise NoSuchRevisionError(
                f"{self.url} has no {revision}: see which it has in {revision.kind}/ of its mount"
            ) from None

    def read_virtual(self, snapshot: str, wanted: Wanted, limit: int | None) -> list[Answer]:
        if self.follower is None:
            where = join(self.url, wanted[0][0])
            raise PermanentError(f"{where}: it is virtual, and nothing says how far it may lead")
        return self.follower.read(snapshot, wanted, limit)

    def names_of(self, kind: str) -> set[str]:
        if kind == BRANCHES:
            return self.call(self.url, lambda: self.repository.list_branches_async())
        return self.call(self.url, lambda: self.repository.list_tags_async())

    def snapshot(self, name: str) -> icechunk.SnapshotInfo:
        if name not in self._snapshots:
            found = self.call(self.url, lambda: self.repository.lookup_snapshot_async(name))
            self._snapshots[name] = found
        return self._snapshots[name]

    def ancestors(self, snapshot: str | None, *, until: str | None = None) -> Iterator[str]:
        """From `snapshot` itself backwards."""
        while snapshot and snapshot != until:
            yield snapshot
            if self.format > 1 and snapshot not in self._snapshots:
                self._learn_ancestors(snapshot)
            snapshot = self.snapshot(snapshot).parent_id
            current_job().note_progress()

    def call(
        self,
        where: str,
        step: Callable[[], Awaitable[T]],
        *,
        extra_seconds: float = 0,
        writes: bool = False,
    ) -> T:
        """Of a step that can be made again, as it is while a server has passing trouble."""

        def attempt() -> T:
            return self.call_once(where, step(), extra_seconds=extra_seconds, writes=writes)

        return patiently(attempt, self.timeout)

    def call_once(
        self, where: str, step: Awaitable[T], *, extra_seconds: float = 0, writes: bool = False
    ) -> T:
        """The library reports no progress, so slow steps say how much longer they may take."""
        # A little under `timeout`, so that the error which names the key comes first.
        timed = asyncio.wait_for(step, self.timeout * 0.8 + extra_seconds)
        if extra_seconds:
            current_job().note_progress(quiet_for=extra_seconds)
        circumstances = self._circumstances()
        try:
            # On fsspec's thread, because the caller's may be running a loop of its own.
            answer = asyncio.run_coroutine_threadsafe(timed, get_loop()).result()
        except TimeoutError:
            raise StalledError(f"{where}: the server stopped answering") from None
        except icechunk.RebaseFailedError:
            raise ConflictError(f"{where} was changed by someone else") from None
        except (icechunk.IcechunkError, KeyError, ValueError) as error:
            failure = _translated(where, error)
        else:
            current_job().note_progress()
            return answer
        if not self.files.is_remote:
            raise StoreError(str(failure)) if isinstance(failure, PassingError) else failure
        if isinstance(failure, PassingError | AccessDeniedError):
            self._ask_the_server(writes=writes)
            if self._circumstances() != circumstances:
                raise PassingError(str(failure))
        raise failure

    def _ask_the_server(self, *, writes: bool = False) -> None:
        """The library hides even the status of a refusal. Our own client names the cause and the
        cure, waits as long as the server asks, and finds new credentials or the bucket's region.
        """
        mark = join(self.key, ICECHUNK_BRANCH if self.format == 1 else ICECHUNK_REPO)
        writes &= not self.files.ignores_conditions
        found = gather(None, lambda: self.files.read(mark, None if writes else slice(0, 1)))
        if writes and found:
            with contextlib.suppress(
                ConflictError
            ):  # which it is bound to meet, as the file exists
                self.files.write(mark, found.data, expect=None)

    def _circumstances(self) -> object:
        return self.format, circumstances_of(self.files)

    def _open(self) -> tuple[object, icechunk.Repository]:
        if self.files.is_remote:
            self._ask_the_server()  # settles the bucket's region
        circumstances = self._circumstances()

        async def open_there() -> icechunk.Repository:
            client = storage_for(self.files, self.key, self.timeout)
            return await icechunk.Repository.open_async(client, config_for(self.files))

        with trusting(self.files):
            return circumstances, self.call_once(self.url, open_there())

    def _learn_ancestors(self, snapshot: str) -> None:
        """Format 2 has them all in one file, which each look-up would ask for again."""

        async def learn(repository: icechunk.Repository) -> None:
            async for each in repository.async_ancestry(snapshot_id=snapshot):
                if each.id in self._snapshots:
                    break
                self._snapshots[each.id] = each

        self.call(self.url, lambda: learn(self.repository))


def _translated(where: str, error: Exception) -> StoreError:
    text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    cause = _as_line(text.partition("context:")[0])
    # The context quotes the caller's own arguments. The server's words come after it.
    root = _as_line(text.rpartition("`->")[2]) if "`->" in text else ""
    said = f"{cause} {root}"
    kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, said)), StoreError)
    if "invalid peer certificate" in said:
        cure = "name its authority's PEM file in SSL_CERT_FILE, and start again"
        return PermanentError(f"{where}: Icechunk does not trust the server's certificate: {cure}")
    whole = cause if root in cause else f"{cause}: {root}"
    return kind(f"{where}: {redact(whole)[:300]}")


def _as_line(text: str) -> str:
    return " ".join(text.replace("|", " ").split()).removeprefix("x ")
