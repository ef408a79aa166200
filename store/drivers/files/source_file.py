"""One version of a file that is a source, and the other files that it may name."""

import bisect
import os
import pickle
import posixpath
import threading
import time
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar
from urllib.parse import unquote

from fsmount.store.catalog import Catalog
from fsmount.store.drivers.files import parsers
from fsmount.store.drivers.files.parser_process import OpenFile, Reply
from fsmount.store.errors import ConflictError, MetadataError
from fsmount.store.kv.base import KeyValueStore, StoreOptions, is_key
from fsmount.store.kv.opening import open_as_stored, url_of
from fsmount.store.kv.targets import Targets
from fsmount.store.kv.values import ANY_AGE, Bytes, Stat
from fsmount.store.location import derive_key, join, public_url
from fsmount.store.runtime.cache import Keep, Made
from fsmount.store.runtime.evidence import TIMELESS, gather
from fsmount.store.runtime.jobs import JobLock

P = ParamSpec("P")
T = TypeVar("T")

_BLOCK_BYTES = 64 << 10
_BRIDGED_BYTES = 16 << 10
"""A gap of this size between two nodes costs less than another request."""
_UNPICKLED_GROWTH = 2


class _Parsed(NamedTuple):
    value: Any
    reply: Reply
    nbytes: int


class SourceFile:
    """All that is read of it is of this version, so none of that can grow stale."""

    def __init__(self, catalog: Catalog, key: str, stat: Stat, reach: "Reach") -> None:
        self.catalog, self.key, self.stat, self.reach = catalog, key, stat, reach
        self.store, self.engine = catalog.store, catalog.engine
        self.url = self.store.describe(key)
        self.name = self.url.rpartition("/")[2]
        self.identity = derive_key(self.store.location(key), stat)
        self.other_halves: list[SourceFile] = []
        """Of a header: the file with its values, which an open checks as it does this one."""

    def read(self, start: int, stop: int) -> Bytes:
        """For headers and indexes. It is clipped at the end of the file."""
        if (stop := min(stop, self.stat.size)) <= start:
            return b""
        if not self.store.waits:
            return self._fetch([range(start, stop)])[0]
        numbers = range(start // _BLOCK_BYTES, (stop - 1) // _BLOCK_BYTES + 1)

        def make(positions: list[int]) -> list[Made]:
            starts = (numbers[position] * _BLOCK_BYTES for position in positions)
            spans = [range(at, min(at + _BLOCK_BYTES, self.stat.size)) for at in starts]
            return [Made(bytes(data), TIMELESS, Keep.IN_MEMORY) for data in self._fetch(spans)]

        keys = [(self.identity, number) for number in numbers]
        blocks = dict(self.engine.cache.get_many(keys, make, not_before=ANY_AGE))
        skipped = numbers[0] * _BLOCK_BYTES
        return b"".join(blocks[at] for at in range(len(keys)))[start - skipped : stop - skipped]

    def read_once(self, start: int, stop: int) -> Bytes:
        """The same for a stream, whose bytes would push what they decode to out of the cache."""
        span = range(start, min(stop, self.stat.size))
        return self._fetch([span])[0] if span else b""

    def read_many(self, spans: list[range]) -> list[Bytes]:
        """The same for the nodes of an index, which lie apart and so are fetched together."""
        spans = [range(span.start, min(span.stop, self.stat.size)) for span in spans]
        if len(spans) == 1 or not all(spans):
            return [self.read(span.start, span.stop) for span in spans]
        runs: list[range] = []
        for span in sorted(spans, key=lambda span: span.start):
            if runs and span.start - runs[-1].stop <= _BRIDGED_BYTES:
                runs[-1] = range(runs[-1].start, max(runs[-1].stop, span.stop))
            else:
                runs.append(span)
        fetched, starts = self._fetch(runs), [run.start for run in runs]
        within = (bisect.bisect(starts, span.start) - 1 for span in spans)
        return [
            memoryview(fetched[run])[span.start - starts[run] : span.stop - starts[run]]
            for span, run in zip(spans, within, strict=True)
        ]

    def parse(
        self, function: Callable[Concatenate[OpenFile, P], T], *args: P.args, **_: P.kwargs
    ) -> T:
        """What a module's `function` gives for this file in a parser's process. It is cached.

        Whatever goes wrong there is a `MetadataError` that names the file.
        """
        call = pickle.dumps((function, args))

        def ask() -> _Parsed:
            reply = parsers.ask(
                self.identity, self.name, self.stat.size, call, self.read, self.store.waits
            )
            value = None if reply.failure else pickle.loads(reply.value)
            return _Parsed(value, reply._replace(value=b""), _UNPICKLED_GROWTH * len(reply.value))

        cache, key = self.engine.cache, (self.identity, call)
        parsed = gather(None, lambda: cache.get(key, ask))
        if parsed.reply.holds_until < time.monotonic():
            cache.discard(key)
        if parsed.reply.failure:
            raise self.refusal(parsed.reply.failure)
        return parsed.value

    def refusal(self, reason: str) -> MetadataError:
        return MetadataError(f"{self.url}: {reason}")

    def named(self, target: str) -> "SourceFile":
        """The file that this one means by a path or URL."""
        catalog, key = self.reach.resolve(target, self.url)
        if (stat := catalog.stat(key)) is None:
            raise self.refusal(f"it needs {catalog.store.describe(key)}, which does not exist")
        return SourceFile(catalog, key, stat, self.reach)

    def note_replaced(self) -> None:
        """Whatever was opened from it is looked for again, which may be any file that names it."""
        for catalog in {self.catalog, self.reach.catalog}:
            catalog.refresh()

    def _fetch(self, spans: list[range]) -> list[Bytes]:
        try:
            return [*gather(None, lambda: self.catalog.read_listed(self.key, spans, self.stat))]
        except ConflictError:
            self.note_replaced()
            raise


class Followed(NamedTuple):
    """What a reference file has led to."""

    identity: str
    """The file's."""
    state: str
    """Differs once the file or a target has changed."""
    modified_ns: int
    targets: Targets
    stores: set[KeyValueStore]


class Reach:
    """A file can name any other, and its author need not be the user whose rights we read with.

    So a name leads only into the source, or below a prefix in `allow_refs`.
    """

    def __init__(self, catalog: Catalog, options: StoreOptions) -> None:
        self.catalog, self._options = catalog, options
        self._outside: dict[str, Catalog] = {}
        self._opening = JobLock()
        self.followed: dict[str, Followed] = {}
        """By the URL of each reference file. `lock` guards a replacement."""
        self.lock = threading.Lock()

    def resolve(self, target: str, named_by: str) -> tuple[Catalog, str]:
        """Where `target` lies. It may be relative to the file with the URL `named_by`."""
        url = _absolute(target, named_by)
        # A source and a prefix go by their real paths, and a name may reach them through a link.
        places = self.catalog.store.url, *self._options.allow_refs
        is_on_disk = url.startswith("/") and any(each.startswith("/") for each in places)
        for spelling in (url, url_of(url)) if is_on_disk else (url,):
            if (key := _key_below(self.catalog.store.url, spelling)) is not None:
                return self.catalog, key
            for prefix in self._options.allow_refs:
                if (key := _key_below(url_of(prefix), spelling)) is not None:
                    return self._catalog_at(prefix), key
        raise MetadataError(
            f"{named_by} refers to {url}, which is outside the source; "
            f"if you trust the file, add allow_refs={url.rpartition('/')[0] or '/'}"
        )

    def place_of(self, named_by: str, target: str) -> tuple[KeyValueStore, str]:
        catalog, key = self.resolve(target, named_by)
        return catalog.store, key

    def _catalog_at(self, prefix: str) -> Catalog:
        with self._opening:
            if prefix not in self._outside:
                store, engine = open_as_stored(prefix, self._options), self.catalog.engine
                self._outside[prefix] = Catalog(store, engine, (), Catalog.node)
            return self._outside[prefix]


def _absolute(target: str, named_by: str) -> str:
    """With no step upwards left in it."""
    if "\0" in target:
        raise MetadataError(f"{named_by} refers to {target!r}, which is no path")
    if "://" in target:
        url = url_of(target)
        url = unquote(url) if url.startswith("http") else url
    else:
        url = target if target.startswith("/") else join(named_by.rpartition("/")[0] or "/", target)
    scheme, is_url, rest = public_url(url).partition("://")
    if not is_url:
        return os.path.normpath("/" + url.lstrip("/"))
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}{posixpath.normpath('/' + path.lstrip('/'))}"


def _key_below(top: str, url: str) -> str | None:
    top = (unquote(top) if top.startswith("http") else top).rstrip("/")
    key = url[len(top) + 1 :]
    return key if f"{url}/".startswith(f"{top}/") and is_key(key) else None
