"""Every protocol that obstore lacks, through fsspec. Versions are unreliable here."""

import contextlib
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import fsspec

from fsmount.store.errors import AccessDeniedError, ConflictError, EngineError, StoreError
from fsmount.store.kv.base import Expected, KeyValueStore, StoreOptions
from fsmount.store.kv.streams import PIECE_BYTES, Body, Stream, as_buffer
from fsmount.store.kv.values import NOW, Listing, Stat, Value
from fsmount.store.location import derive_key, join, redact, split_user

_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "created")
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class FsspecStore(KeyValueStore):
    def __init__(self, url: str, options: StoreOptions) -> None:
        super().__init__(url)
        self.requests = options.requests or self.requests
        # Journals keep this, so the password stays out of it.
        who = split_user(url)[0].partition(":")[0], url.partition("?")[2]
        self.login = derive_key(who) if any(who) else ""
        with self._translating(""):
            self._files, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        self._root = root.rstrip("/") or root

    def surroundings(self) -> tuple[KeyValueStore, str]:
        """A root without a slash before it starts with a bucket, above which nothing is."""
        top, _, key = self._root.partition("/")
        whole = self._widened(key)
        whole._root = top or "/"
        return whole, key

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        if (stat := self._stat(key)) is None:
            return None
        start, stop, _ = (part or slice(None)).indices(stat.size)
        self._check_size(key, stop - start, limit)
        with self._translating(key):
            data = self._files.cat_file(self._path(key), *((start, stop) if part else ()))
        if part and len(data) != max(0, stop - start):
            raise StoreError(f"{self.describe(key)}: got {len(data)} of {stop - start} bytes")
        return Value(data, stat)

    def _stat(self, key: str, not_before: float = NOW) -> Stat | None:
        with self._translating(key), contextlib.suppress(*_ABSENT):
            details = self._files.info(self._path(key))
            return None if details["type"] == "directory" else _stat_of(details)
        return None

    def _list(self, folder: str, not_before: float = NOW) -> Listing | None:
        listing = Listing()
        path = self._path(folder)
        with self._translating(folder), contextlib.suppress(*_ABSENT):
            try:
                entries = self._files.ls(path, detail=True)
            except NotImplementedError:
                return None
            for details in entries:
                found = details["name"].strip("/")
                name = found.rpartition("/")[2]
                if found == path.strip("/"):
                    continue
                if details["type"] == "directory":
                    listing.folders.add(name)
                elif details["type"] == "file":
                    listing.files[name] = _stat_of(details)
        return listing

    def _write(self, key: str, data: Body, expect: Expected) -> None:
        if expect is None and self._stat(key):
            raise ConflictError(f"{self.describe(key)} exists already")
        with self._translating(key):
            self._files.makedirs(self._path(key.rpartition("/")[0]), exist_ok=True)
            if isinstance(data, Stream):
                # Its pieces may come from the very object that it replaces.
                with as_buffer(data) as whole, self._files.open(self._path(key), "wb") as file:
                    for start in range(0, len(whole), PIECE_BYTES):
                        file.write(bytes(whole[start : start + PIECE_BYTES]))
            else:
                self._files.pipe_file(self._path(key), bytes(data))

    def _delete(self, key: str) -> None:
        with self._translating(key), contextlib.suppress(*_ABSENT):
            self._files.rm_file(self._path(key))

    def _path(self, key: str) -> str:
        return self._root + key if self._root == "/" else join(self._root, key)

    @contextlib.contextmanager
    def _translating(self, key: str) -> Iterator[None]:
        try:
            yield
        except EngineError:
            raise
        except Exception as error:  # each fsspec back end has exceptions of its own
            kind = AccessDeniedError if isinstance(error, PermissionError) else StoreError
            cause = redact(" ".join(str(error).split())) or type(error).__name__
            raise kind(f"{self.describe(key)}: {cause}") from None


def _stat_of(details: dict[str, Any]) -> Stat:
    moment = next((details[name] for name in _TIME_FIELDS if details.get(name)), 0)
    seconds = moment.timestamp() if isinstance(moment, datetime) else moment
    modified_ns = int(seconds * 1e9) if isinstance(seconds, int | float) else 0
    return Stat(details["size"], None, modified_ns)
