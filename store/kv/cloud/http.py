"""Plain web servers."""

import base64
import functools
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from obstore.store import HTTPStore

from fsmount.store import errors
from fsmount.store.errors import StoreError
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.cloud.failures import RangesUnsupportedError
from fsmount.store.kv.cloud.objects import AS_STORED, ObjectStore
from fsmount.store.kv.values import NOW, Value
from fsmount.store.location import derive_key, public_url, split_user

_LARGEST_OBJECT_WITHOUT_RANGES = 64 << 20


class HttpStore(ObjectStore):
    """A web server: no listing and no writes."""

    def __init__(self, url: str, options: StoreOptions) -> None:
        user, address = split_user(url)
        try:
            parts = urlsplit(address)
        except ValueError as error:
            raise StoreError(f"{public_url(url)}: {error}") from None
        host = parts._replace(path="", fragment="").geturl()
        connect = functools.partial(HTTPStore.from_url, host)
        if parts.hostname == "storage.googleapis.com":
            self._headers = AS_STORED
        if user:  # obstore would drop it
            token = base64.b64encode(unquote_to_bytes(user if ":" in user else f"{user}:"))
            self._headers = {**self._headers, "Authorization": f"Basic {token.decode()}"}
        super().__init__(url, unquote(parts.path), connect, options)
        self.login = derive_key(user, parts.query) if user or parts.query else ""

    def allow_writes(self, *, single_writer: bool) -> None:
        raise errors.NotWritableError(f"{self.url} is a web server, which cannot be written to")

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        try:
            return super()._read(key, part, limit)
        except RangesUnsupportedError:  # as with `python -m http.server`
            self._ignores_ranges, stat = True, self._stat(key)
            if part is None or (stat and stat.size > _LARGEST_OBJECT_WITHOUT_RANGES):
                raise
        value = super()._read(key, None, _LARGEST_OBJECT_WITHOUT_RANGES)
        return value and Value(value.data[part], value.stat)

    def list_below(self, folder: str, most: int) -> None:
        return None

    def _delete(self, key: str) -> None:
        self.allow_writes(single_writer=True)

    def _list(self, folder: str, not_before: float = NOW) -> None:
        return None
