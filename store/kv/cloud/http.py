"""Plain web servers."""

import base64
import functools
import time
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from obstore.store import HTTPStore

from fsmount.store import errors
from fsmount.store.errors import StoreError
from fsmount.store.kv.base import MOST_BYTES_IN_PASSING, Answers, StoreOptions
from fsmount.store.kv.cloud.failures import RangesUnsupportedError
from fsmount.store.kv.cloud.objects import AS_STORED, ObjectStore
from fsmount.store.kv.values import NOW, Answer, ByteRange, Value
from fsmount.store.location import derive_key, public_url, split_user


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

    def surroundings(self) -> None:
        return None

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        try:
            value = super()._read(key, part, limit)
        except RangesUnsupportedError:  # as with `python -m http.server`
            self._ignores_ranges, stat = True, self._stat(key)
            self._count_request(2)
            if part is None or (stat and stat.size > MOST_BYTES_IN_PASSING):
                raise
            (answer,) = self._cut_from_the_whole(key, [part], stat.size if stat else 0)
            return Value(answer.data, answer.stat) if answer.stat else None
        if part and value:  # some caches ignore a range only while they fill
            self._ignores_ranges = False
        return value

    def _fetch_all(
        self, ranges: Sequence[ByteRange], limit: int | None, not_before: float
    ) -> Answers:
        """Where ranges are ignored, those of one object share a download."""
        if not self._ignores_ranges:
            return super()._fetch_all(ranges, limit, not_before)
        by_object: dict[tuple[str, int], dict[int, slice]] = defaultdict(dict)
        for number, (key, part, version) in enumerate(ranges):
            if part and version and version.size <= MOST_BYTES_IN_PASSING:
                by_object[key, version.size][number] = part
        answers: dict[int, Answer] = {}

        def download(key: str, size: int) -> None:
            parts = by_object[key, size]
            pieces = self._cut_from_the_whole(key, list(parts.values()), size)
            self._count_request(bytes_read=sum(len(piece.data) for piece in pieces))
            answers.update(zip(parts, pieces, strict=True))

        outcomes = self._answer_all([functools.partial(download, *name) for name in by_object])
        for parts, outcome in zip(by_object.values(), outcomes, strict=True):
            answers.update(dict.fromkeys(parts, outcome) if outcome.error else {})
        rest = [number for number in range(len(ranges)) if number not in answers]
        fetched = super()._fetch_all([ranges[number] for number in rest], limit, not_before)
        answers.update(zip(rest, fetched, strict=True))
        return [answers[number] for number in range(len(ranges))]

    def _cut_from_the_whole(self, key: str, parts: Sequence[slice], size: int) -> Answers:
        """Counts the bytes that it throws away. The caller counts the rest."""
        with self._in_passing.reserve(size):
            asked_at = time.monotonic()
            whole = super()._read(key, None, MOST_BYTES_IN_PASSING)
            if whole is None:
                return [Answer(b"", None, asked_at)] * len(parts)
            pieces = [bytes(memoryview(whole.data)[part]) for part in parts]
            self._count(bytes_read=max(0, len(whole.data) - sum(map(len, pieces))))
            return [Answer(piece, whole.stat, asked_at) for piece in pieces]

    def list_below(self, folder: str, most: int) -> None:
        return None

    def _delete(self, key: str) -> None:
        self.allow_writes(single_writer=True)

    def _list(self, folder: str, not_before: float = NOW) -> None:
        return None
