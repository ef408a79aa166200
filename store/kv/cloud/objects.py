"""What all stores that are reached through obstore share."""

import contextlib
import functools
import re
import resource
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import obstore
from obstore import exceptions

from fsmount.store import errors
from fsmount.store.codecs.compression import inflate
from fsmount.store.errors import StoreError
from fsmount.store.kv import base
from fsmount.store.kv.base import Answers, Expected, StoreOptions
from fsmount.store.kv.cloud.failures import (
    BareRedirectError,
    RangesUnsupportedError,
    UnimplementedError,
    failure_of,
)
from fsmount.store.kv.cloud.in_flight import Batch, InFlight
from fsmount.store.kv.streams import Body, as_buffer, pieces_of
from fsmount.store.kv.values import NOW, Answer, ByteRange, Bytes, Listing, Stat, Value
from fsmount.store.location import is_bystander, join, public_url
from fsmount.store.runtime.jobs import current_job

Connect = Callable[..., Any]
"""Makes an obstore store for a bucket or host, given `client_options` and `retry_config`."""

_SLOWEST_UPLOAD_BYTES_PER_SECOND = 1 << 19
_RESENDS = 8
_PART_BYTES, _MOST_PARTS, _PARTS_IN_FLIGHT = 16 << 20, 9000, 4
# With 30 ms to the first byte and chunks of 256 KiB, this many bring 2 GB/s.
_USUAL_REQUESTS = 256
_SHARE_OF_DESCRIPTORS = 8
# A little under `timeout`, so that the error which names the key comes first.
_SILENCE_IN_TIMEOUTS = 0.8
_FIRST_TRY_SECONDS = 5.0
# A body this small comes with its headers, and to await it would cost as much as its request.
_SMALL_BODY_BYTES = 128 << 10
_STREAM_PIECE_BYTES = 1 << 16
_LARGEST_INFLATED_OBJECT = 1 << 31
# Otherwise Google inflates a gzipped object itself, and sends it with no length.
AS_STORED = {"Accept-Encoding": "gzip"}


class ObjectStore(base.KeyValueStore):
    _headers: Mapping[str, str] = {}
    largest_swap: float = 5000 << 20  # Azure's limit for one request. S3's is 5 GiB.

    def __init__(self, url: str, prefix: str, connect: Connect, options: StoreOptions) -> None:
        super().__init__(url)
        self._prefix = prefix.strip("/")
        self._options = options
        # Each request takes a socket, and a process may have several stores.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _SHARE_OF_DESCRIPTORS
        self.requests = options.requests or max(1, min(_USUAL_REQUESTS, descriptors))
        self._in_flight = InFlight(self.requests, options.timeout * _SILENCE_IN_TIMEOUTS)
        self._ignores_ranges = False
        self._use(connect)

    def _use(self, connect: Connect) -> None:
        self._connect = connect
        quiet = timedelta(seconds=self._options.timeout * _SILENCE_IN_TIMEOUTS)
        with self._translating(""):
            self._client = self._new_client(read_timeout=quiet, timeout=timedelta(days=1))
        self._upload_client = functools.cache(
            lambda seconds: self._new_client(timeout=timedelta(seconds=seconds))
        )

    def can_compare_and_swap(self) -> bool:
        """Tried rather than assumed: some S3 clones accept a condition and ignore it."""
        key = base.PROBE_PREFIX + uuid.uuid4().hex
        self._write(key, b"1", base.ANYTHING)
        try:
            first = self._stat(key)
            if first is None or first.version is None:
                return False
            # Judged by its effect, since a resent write may have collided with itself.
            with contextlib.suppress(errors.ConflictError, UnimplementedError):
                self._write(key, b"22", first.version)
            if (second := self._stat(key)) is None or second.size != 2:
                return False
            if not (self._refuses(key, first.version) and self._refuses(key, None)):
                return False
            with contextlib.suppress(StoreError):
                self._delete(key)
                self.swaps_absent_objects = not self._refuses(key, second.version)
            return True
        finally:
            with contextlib.suppress(StoreError), self._translating(key):
                obstore.delete(self._client, self._path(key))

    def _refuses(self, key: str, expect: Expected) -> bool:
        try:
            self._write(key, b"333", expect)
        except (errors.ConflictError, UnimplementedError) as error:
            return isinstance(error, errors.ConflictError)
        return False

    def stat_many(self, keys: Sequence[str], *, not_before: float = NOW) -> Answers:
        if not all(map(self._path, keys)):
            return super().stat_many(keys, not_before=not_before)

        async def head(key: str, _: object) -> tuple[Bytes, Stat]:
            path = self._path(base.check_key(key))
            return b"", self._stat_of(await obstore.head_async(self._client, path))

        def again(number: int) -> Value | None:
            stat = self.stat(keys[number])
            return Value(b"", stat) if stat else None

        # Chunks that have come already wait for such a look at their metadata.
        return self._ask_together(head, keys, keys, again, is_urgent=len(keys) <= 2)

    def list_below(self, folder: str, most: int) -> dict[str, int] | None:
        top, found = self._path(folder), []
        try:
            with self._translating(folder):
                for page in obstore.list(self._client, top or None, chunk_size=most + 1):
                    self._count_request()
                    found += [meta for meta in page if not is_bystander(meta["path"][len(top) :])]
                    if len(found) > most:
                        return None
                    current_job().note_progress()
        except errors.StalledError:
            raise
        except StoreError:  # public buckets often allow reading only
            return None
        times = {meta["path"]: meta["last_modified"].timestamp() for meta in found}
        return {path: round(at * 1e3) * 10**6 for path, at in times.items()}

    def surroundings(self) -> tuple[base.KeyValueStore, str] | None:
        bucket = self._widened(self._prefix)
        bucket._prefix = ""
        return bucket, self._prefix

    def objects_below(self, folder: str) -> dict[str, Stat]:
        found, start = dict[str, Stat](), len(self._prefix) + bool(self._prefix)
        with self._translating(folder):
            for page in obstore.list(self._client, self._path(folder) or None, chunk_size=1000):
                found |= {meta["path"][start:]: self._stat_of(meta) for meta in page}
                self._count_request()
        found.pop(folder, None)  # a console's marker for the folder itself
        return found

    @property
    def _splits_objects(self) -> bool:
        return not self._ignores_ranges

    def _fetch_all(
        self, ranges: Sequence[ByteRange], limit: int | None, not_before: float
    ) -> Answers:
        async def get(asked: ByteRange, batch: Batch) -> object:
            key, part, _ = asked
            path = self._path(base.check_key(key))
            response = await obstore.get_async(self._client, path, options=_options_for(part))
            stat, size, encoding = self._look_at(key, response, limit)

            def finish(body: Any) -> tuple[Bytes, Stat]:
                return self._as_meant(key, part, memoryview(body), size, encoding, limit), stat

            if size <= _SMALL_BODY_BYTES:
                return lambda: finish(response.bytes())
            batch.receiving += 1
            try:
                return finish(await response.bytes_async())
            finally:
                batch.receiving -= 1

        def again(number: int) -> Value | None:
            return self.read(ranges[number].key, ranges[number].part, limit=limit)

        return self._ask_together(get, ranges, [each.key for each in ranges], again)

    def _ask_together(
        self,
        send: Callable[[Any, Batch], Any],
        items: Sequence[Any],
        keys: Sequence[str],
        again: Callable[[int], Value | None],
        *,
        is_urgent: bool = False,
    ) -> Answers:
        """`again` asks by itself, for the few failures that a second request can get round."""
        asked_at, answers = time.monotonic(), []
        outcomes = self._in_flight.run(send, items, is_urgent=is_urgent)
        for key, outcome in zip(keys, outcomes, strict=True):
            if not isinstance(outcome, BaseException):
                answers.append(Answer(outcome[0], outcome[1], asked_at))
                continue
            try:
                with self._translating(key), self._allowing_absence():
                    raise outcome
            except errors.EngineError as error:
                answers.append(Answer.failed(error))
            else:
                answers.append(Answer(b"", None, asked_at))
            outcome.__traceback__ = None  # it would keep the others' buffers alive
        curable = BareRedirectError, RangesUnsupportedError
        numbers = [n for n, answer in enumerate(answers) if isinstance(answer.error, curable)]
        if answered := [answer for answer in answers if not answer.error]:
            self._count_request(len(answered), bytes_read=sum(len(a.data) for a in answered))
        later = self._answer_all([functools.partial(again, number) for number in numbers])
        for number, answer in zip(numbers, later, strict=True):
            answers[number] = answer
        return answers

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        with self._translating(key), self._allowing_absence():
            response = self._get(key, part)
            stat, size, encoding = self._look_at(key, response, limit)
            return Value(self._as_meant(key, part, _receive(response), size, encoding, limit), stat)
        return None

    def _look_at(self, key: str, response: Any, limit: int | None) -> tuple[Stat, int, str | None]:
        """The object's stat, and the size and encoding of the body that is to come."""
        start, stop = response.range
        self._check_size(key, stop - start, limit)
        return (
            self._stat_of(response.meta),
            stop - start,
            response.attributes.get("Content-Encoding"),
        )

    def _as_meant(
        self,
        key: str,
        part: slice | None,
        data: Bytes,
        size: int,
        encoding: str | None,
        limit: int | None,
    ) -> Bytes:
        if len(data) != size:
            raise StoreError(f"{self.describe(key)}: got {len(data)} of {size} bytes")
        return self._gunzip(key, part, data, limit) if encoding == "gzip" else data

    def _gunzip(self, key: str, part: slice | None, data: Bytes, limit: int | None) -> bytes:
        if part:
            raise StoreError(f"{self.describe(key)} is served gzipped, which breaks range reads")
        try:
            return inflate(data, limit or _LARGEST_INFLATED_OBJECT)
        except errors.CorruptDataError as error:
            raise errors.CorruptDataError(f"{self.describe(key)}: {error}") from None

    def _stat(self, key: str, not_before: float = NOW) -> Stat | None:
        if not self._path(key):
            return None
        with self._translating(key), self._allowing_absence():
            return self._stat_of(obstore.head(self._client, self._path(key)))
        return None

    def _list(self, folder: str, not_before: float = NOW) -> Listing | None:
        path = self._path(folder)
        try:
            with self._translating(folder):
                found = obstore.list_with_delimiter(self._client, path or None)
        except StoreError as error:
            if re.search("AccessDenied|AuthorizationPermissionMismatch", str(error)):
                return None  # public buckets often allow reading only
            raise
        files = {
            meta["path"].rpartition("/")[2]: self._stat_of(meta)
            for meta in found["objects"]
            if meta["path"] != path  # a console's marker for the folder itself
        }
        return Listing(
            {prefix.rpartition("/")[2] for prefix in found["common_prefixes"]},
            {name: stat for name, stat in files.items() if not name.startswith(base.PROBE_PREFIX)},
        )

    def _write(self, key: str, data: Body, expect: Expected) -> str | None:
        if len(data) > self.largest_swap:
            return self._write_in_parts(key, data, expect)
        with as_buffer(data) as whole:
            mode: Any = "overwrite" if expect is base.ANYTHING else self._condition(key, expect)
            clients = self._clients_to_upload(len(data), is_conditional=expect is not base.ANYTHING)
            resends_left = _RESENDS
            with self._translating(key):
                while True:
                    try:
                        path = self._path(key)
                        done = obstore.put(clients[0], path, whole, mode=mode, use_multipart=False)
                        return done["e_tag"]
                    except exceptions.GenericError as error:
                        if clients[1:] and isinstance(failure_of(error, key), errors.StalledError):
                            del clients[0]
                        # MinIO hangs up after a refusal, which cuts off the next write.
                        elif resends_left and "kind: Interrupted" in str(error):
                            resends_left -= 1
                        else:
                            raise

    def _write_in_parts(self, key: str, data: Body, expect: Expected) -> str | None:
        """obstore can set no condition on these, so we look just before the last part is sent."""
        size = max(_PART_BYTES, len(data) // _MOST_PARTS)
        job, failures = current_job(), []

        def pieces() -> Iterator[Bytes]:
            try:
                for piece in pieces_of(data):
                    job.note_progress(quiet_for=size / _SLOWEST_UPLOAD_BYTES_PER_SECOND)
                    yield piece
                # On a thread of its own, as obstore calls us from inside its runtime.
                self._threads.submit(self._check_version, key, expect).result()
            except (errors.EngineError, OSError) as error:
                failures.append(error)
                raise

        client = self._client_to_upload(size * _PARTS_IN_FLIGHT)
        try:
            with self._translating(key):
                limits: Any = {"chunk_size": size, "max_concurrency": _PARTS_IN_FLIGHT}
                return obstore.put(client, self._path(key), pieces(), **limits)["e_tag"]
        except StoreError as error:
            raise (failures or [error])[0] from None

    def _clients_to_upload(self, nbytes: int, *, is_conditional: bool) -> list[Any]:
        """To try in turn. One lost request should not stop a commit, and with a condition a write
        cannot land twice, so a small one that gets no answer is soon sent again.
        """
        rest = self._options.timeout * _SILENCE_IN_TIMEOUTS - _FIRST_TRY_SECONDS
        if (
            is_conditional
            and nbytes < _SLOWEST_UPLOAD_BYTES_PER_SECOND
            and rest > _FIRST_TRY_SECONDS
        ):
            with self._translating(""):
                return [self._upload_client(seconds) for seconds in (_FIRST_TRY_SECONDS, rest)]
        return [self._client_to_upload(nbytes)]

    def _client_to_upload(self, nbytes: int) -> Any:
        """obstore reports no upload progress, so allow time by size, in powers of two."""
        extra = (1 << (nbytes // _SLOWEST_UPLOAD_BYTES_PER_SECOND).bit_length()) - 1
        current_job().note_progress(quiet_for=extra)
        with self._translating(""):
            return self._upload_client(self._options.timeout * _SILENCE_IN_TIMEOUTS + extra)

    def _delete(self, key: str) -> None:
        with self._translating(key), contextlib.suppress(FileNotFoundError):
            obstore.delete(self._client, self._path(key))

    def _condition(self, key: str, expect: str | None) -> Any:
        return "create" if expect is None else {"e_tag": expect}

    def _get(self, key: str, part: slice | None) -> Any:
        return obstore.get(self._client, self._path(key), options=_options_for(part))

    def _stat_of(self, meta: Any) -> Stat:
        modified_ns = int(meta["last_modified"].timestamp()) * 10**9
        return Stat(meta["size"], meta["e_tag"], modified_ns)

    def _path(self, key: str) -> str:
        return join(self._prefix, key)

    def _new_client(self, **client_options: timedelta) -> Any:
        timeout = timedelta(seconds=self._options.timeout)
        return self._connect(
            client_options={
                "allow_http": True,
                "connect_timeout": timeout / 3,
                "default_headers": dict(self._headers),
                **client_options,
            },
            retry_config={
                "max_retries": 5,
                "retry_timeout": timeout / 3,
                "backoff": {
                    "init_backoff": timedelta(milliseconds=50),
                    "max_backoff": max(timeout / 10, timedelta(milliseconds=100)),
                    "base": 3,
                },
            },
        )

    @contextlib.contextmanager
    def _allowing_absence(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if 404 not in self._options.missing:
                raise
        except exceptions.PermissionDeniedError:
            if 403 not in self._options.missing:
                raise

    @contextlib.contextmanager
    def _translating(self, key: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError, NotImplementedError) as error:
            raise failure_of(error, self.describe(key)) from None


def split_bucket(url: str) -> tuple[str, str]:
    """The bucket and the prefix of an S3 or GCS URL."""
    if public_url(url) != url:
        raise StoreError(f"{public_url(url)}: give credentials in the environment, not in the URL")
    bucket, _, prefix = url.partition("://")[2].partition("/")
    if not bucket:
        raise StoreError(f"{url} names no bucket")
    return bucket, prefix


def public_settings(**settings: str | bool | None) -> dict[str, str]:
    """For `KeyValueStore.settings`."""
    return {
        name: public_url(value) if isinstance(value, str) else "true"
        for name, value in settings.items()
        if value
    }


def _options_for(part: slice | None) -> Any:
    if part is None:
        return None
    return {"range": (part.start, part.stop) if part.start >= 0 else {"suffix": -part.start}}


def _receive(response: Any) -> bytes:
    job = current_job()
    pieces = []
    for piece in response.stream(_STREAM_PIECE_BYTES):
        pieces.append(piece)
        job.note_progress()
    return b"".join(pieces)
