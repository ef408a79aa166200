"""A session of the Icechunk library as a key-value store."""

import hashlib
import itertools
import json
import re
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

import icechunk
from zarr.abc.store import RangeByteRequest
from zarr.buffer import cpu

from fsmount.store.errors import CorruptDataError, NotWritableError, StoreError
from fsmount.store.kv.base import Expected
from fsmount.store.kv.icechunk.library import Library, VirtualChunkError
from fsmount.store.kv.layer import Layer
from fsmount.store.kv.streams import Body, in_memory
from fsmount.store.kv.values import NOW, Bytes, Listing, Stat, Value
from fsmount.store.location import join

T = TypeVar("T")

METADATA = "zarr.json"
_EMPTY_GROUP = b'{"zarr_format": 3, "node_type": "group", "attributes": {}}'
_SLOWEST_BYTES_PER_SECOND = 1 << 19
_CHUNK_KEY = re.compile(r"(^|/)c(/\d+)*$")
_OTHER_CHUNK_KEY = re.compile(r"(^|/)(c\.)?\d[\d.]*$")
_NO_ARRAY = re.compile(r"\s*(x )?(there is not an array at|node not found at)")


class SessionStore(Layer):
    """One snapshot or, given a writable `session`, a commit being drafted on top of it.

    Icechunk does not show a chunk's own version, so the snapshot's name stands for it.
    """

    is_snapshot = deletes_by_version = True
    holds_any_object = False

    def __init__(
        self,
        library: Library,
        url: str,
        snapshot: str,
        folder: str,
        session: icechunk.Session | None = None,
    ) -> None:
        """Its keys are those within `folder`."""
        super().__init__(library.files, url)
        self._library = library
        self._snapshot, self._folder = snapshot, folder
        self._session, self._draft = session, session.store if session else None
        self._opened: tuple[icechunk.Repository, icechunk.IcechunkStore] | None = None
        self.seen: dict[str, str | None] = {}
        """In a draft, the version first found at each key that was read."""
        self.written: dict[str, str] = {}
        self._leaving: set[str] = set()
        """The metadata of deleted groups. Icechunk would delete their members with them, so they
        only count as absent until it is known that no other group takes their place."""
        self._write_numbers = itertools.count()
        self._key_locks: dict[str, threading.Lock] = {}

    @property
    def _store(self) -> icechunk.IcechunkStore:
        if self._draft is not None:
            return self._draft
        library = self._library
        if self._opened is None or self._opened[0] is not library.repository:

            async def open_in(repository: icechunk.Repository) -> None:
                session = await repository.readonly_session_async(snapshot_id=self._snapshot)
                self._opened = repository, session.store

            library.call(self.url, lambda: open_in(library.repository))
        assert self._opened
        return self._opened[1]

    def _path(self, key: str) -> str:
        return join(self._folder, key)

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        if _is_metadata(key):
            value = self._metadata(key)
            return value and Value(self._cut(key, value.data, part, limit), value.stat)
        if (stat := self._stat(key)) is None:
            return None
        # Clipped here, because Icechunk answers a range past the end with the last byte.
        start, stop, _ = (part or slice(None)).indices(stat.size)
        self._check_size(key, stop - start, limit)
        if start >= stop:
            return Value(b"", stat)
        try:
            data = self._get(key, RangeByteRequest(start, stop), stop - start)
        except VirtualChunkError:
            # A disk cache keeps a snapshot for ever, so other readers follow these above that.
            if self._draft is None:
                raise
            wanted = [(self._path(key), part)]
            data = self._library.read_virtual(self._snapshot, wanted, limit)[0].checked().data
        if data is None or len(data) != stop - start:
            raise CorruptDataError(f"{self.describe(key)} is shorter than its manifest says")
        self._count(requests=1, bytes_read=len(data))
        return Value(data, stat)

    def _stat(self, key: str, not_before: float = NOW) -> Stat | None:
        if _is_metadata(key):
            value = self._metadata(key)
            return value.stat if value else None
        if not _CHUNK_KEY.search(key):
            if _OTHER_CHUNK_KEY.search(key):  # "absent" would be taken for the fill value
                raise StoreError(f"{self.describe(key)}: Icechunk holds only keys like c/0/0")
            return None

        async def size_if_any(store: icechunk.IcechunkStore) -> int:
            try:
                return await store.getsize(self._path(key))
            except icechunk.IcechunkError as error:  # in 2, a lost manifest is a `KeyError` too
                if not _NO_ARRAY.match(str(error)):
                    raise
            except KeyError:
                pass
            return 0

        size = self._transfer(key, size_if_any)
        return self._found(key, size, self.written.get(key, self._snapshot) if size else None)

    def _metadata(self, key: str) -> Value | None:
        """Versioned by content, so that commits elsewhere leave it valid."""
        data = None if key in self._leaving else self._get(key, None, 0)
        version = None if data is None else hashlib.blake2b(data, digest_size=16).hexdigest()
        stat = self._found(key, len(data or b""), version)
        return Value(data or b"", stat) if stat else None

    def _found(self, key: str, size: int, version: str | None) -> Stat | None:
        if self._draft is not None:
            self.seen.setdefault(key, version)
        if version is None:
            return None
        written_at = self._library.snapshot(self._snapshot).written_at
        return Stat(size, version, round(written_at.timestamp() * 1e6) * 1000)

    def _get(self, key: str, span: RangeByteRequest | None, size: int) -> Bytes | None:
        path = self._path(key)
        found = self._transfer(key, lambda store: store.get(path, cpu.buffer_prototype, span), size)
        return None if found is None else found.as_numpy_array().data

    def _transfer(
        self,
        key: str,
        step: Callable[[icechunk.IcechunkStore], Awaitable[T]],
        size: int = 0,
        *,
        writes: bool = False,
    ) -> T:
        seconds = size // _SLOWEST_BYTES_PER_SECOND
        return self._library.call(
            self.describe(key), lambda: step(self._store), extra_seconds=seconds, writes=writes
        )

    def _list(self, folder: str, not_before: float = NOW) -> Listing:
        """Groups and arrays only: listing chunks would read every manifest."""
        listing = Listing()
        if own := self._metadata(join(folder, METADATA)):
            listing.files[METADATA] = own.stat
            if _is_of_an_array(own.data):
                return listing

        async def names(store: icechunk.IcechunkStore) -> set[str]:
            return {name async for name in store.list_dir(self._path(folder))}

        listing.folders = self._transfer(folder, names) - {METADATA}
        return listing

    def _write(self, key: str, data: Body, expect: Expected) -> None:
        data = in_memory(data)
        with self._key_locks.setdefault(key, threading.Lock()):
            self._check_version(key, expect)
            if key in self._leaving and _is_of_an_array(data):
                self._delete_group(key)
            self._leaving.discard(key)
            content = cpu.Buffer.from_bytes(data)
            self._transfer(
                key, lambda store: store.set(self._path(key), content), len(data), writes=True
            )
            self.written[key] = f"draft-{next(self._write_numbers)}"
        self._count(requests=1, bytes_written=len(data))

    def _delete(self, key: str) -> None:
        found = self._metadata(key) if _is_metadata(key) else None
        if found and not _is_of_an_array(found.data):
            self._leaving.add(key)
        elif key not in self._leaving:
            self._transfer(key, lambda store: store.delete(self._path(key)))
        self.written[key] = f"draft-{next(self._write_numbers)}"

    def finish(self) -> None:
        """Once a draft has had all its changes."""
        for key in sorted(self._leaving, key=len, reverse=True):
            self._delete_group(key)
        if METADATA in self.written and self.seen.get(METADATA, "") is None:
            self._add_groups_above()

    def _add_groups_above(self) -> None:
        """The folder itself is new, and readers look for it through these."""
        whole = SessionStore(self._library, self._library.url, self._snapshot, "", self._session)
        folder = self._folder
        while folder:
            folder = folder.rpartition("/")[0]
            if (found := whole.read(key := join(folder, METADATA))) is None:
                whole.write(key, _EMPTY_GROUP)
            elif _is_of_an_array(found.data):
                raise NotWritableError(f"{self.url} would lie inside an array; choose a group")

    def _delete_group(self, key: str) -> None:
        folders = [top := key.rpartition("/")[0]]
        while folders:
            if (listing := self._list(folder := folders.pop())).files:
                raise NotWritableError(
                    f"Icechunk cannot keep {folder} without the group {top}; remove it first"
                )
            folders += [join(folder, name) for name in listing.folders]
        self._transfer(key, lambda store: store.delete(self._path(key)))

    def objects_below(self, folder: str) -> dict[str, Stat]:
        path = self._path(folder)
        start, outside = path and f"{path}/", self._folder and f"{self._folder}/"
        listing = self._list(folder)
        if not (listing.files or listing.folders):
            return {}

        async def keys(store: icechunk.IcechunkStore) -> list[str]:
            # The library takes only a node's path as a prefix.
            found = store.list_prefix(path if listing.files else "")
            return [key.removeprefix(outside) async for key in found if key.startswith(start)]

        stats = {key: self._stat(key) for key in self._transfer(folder, keys)}
        return {key: stat for key, stat in stats.items() if stat}


def _is_metadata(key: str) -> bool:
    return key.rpartition("/")[2] == METADATA


def _is_of_an_array(metadata: Bytes) -> bool:
    return json.loads(bytes(metadata)).get("node_type") == "array"
