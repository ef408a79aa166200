"""Reading virtual chunks with our own stores.

The library would take each server from the repository's own settings, and check no path.
"""

import functools
import re
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import unquote

from fsmount.store.errors import ConflictError, CorruptDataError, EngineError, PermanentError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.icechunk import manifests
from fsmount.store.kv.icechunk.library import Library, Wanted
from fsmount.store.kv.icechunk.manifests import VirtualChunk
from fsmount.store.kv.targets import Pin, Resolve, Span, Targets, part_of
from fsmount.store.kv.values import ANY_AGE, NOW, Answer, Stat
from fsmount.store.location import join
from fsmount.store.runtime.cache import Cache
from fsmount.store.runtime.evidence import gather

T = TypeVar("T")

_CHUNK_KEY = re.compile(r"(?:(.*)/)?c((?:/[0-9]+)*)")
_OPEN_SNAPSHOTS = 16
_ARRAY_BYTES = 1024


class VirtualChunks:
    def __init__(self, library: Library, resolve: Resolve, cache: Cache) -> None:
        self._library, self._resolve, self._cache = library, resolve, cache
        self._arrays_with_some: set[str | None] = set()
        self._targets = functools.lru_cache(_OPEN_SNAPSHOTS)(lambda _: Targets(self._place_of))

    def read(self, snapshot: str, wanted: Wanted, limit: int | None) -> list[Answer]:
        """A snapshot's name stands for their version."""
        chunks = [self._require(snapshot, key) for key, _ in wanted]
        targets = self._targets(snapshot)
        pins = targets.pins((chunk.location for chunk in chunks), ANY_AGE)
        answers, spans = {}, {}
        for number, (chunk, (_, part)) in enumerate(zip(chunks, wanted, strict=True)):
            pin = pins[chunk.location]
            if error := _unless_as_recorded(chunk, pin) if isinstance(pin, Pin) else pin:
                answers[number] = Answer.failed(error)
            else:
                spans[number] = part_of(Span(*chunk[:3]), chunk.length, part)
        written_at = self._library.snapshot(snapshot).written_at
        modified_ns = round(written_at.timestamp() * 1e6) * 1000
        found = targets.read([*spans.values()], limit, ANY_AGE)
        for number, answer in zip(spans, found, strict=True):
            stat = Stat(chunks[number].length, snapshot, modified_ns)
            answers[number] = answer if answer.error else Answer(answer.data, stat, NOW)
        return [answers[number] for number in range(len(wanted))]

    def is_known(self, snapshot: str, key: str) -> bool:
        """Whether it is virtual, in an array that has had such a chunk.

        The library takes far longer to refuse one than we take to find it.
        """
        match = _CHUNK_KEY.fullmatch(key)
        return bool(match and match[1] in self._arrays_with_some and self._find(snapshot, key))

    def _require(self, snapshot: str, key: str) -> VirtualChunk:
        if (chunk := self._find(snapshot, key)) is None:
            where = join(self._library.url, key)
            raise CorruptDataError(f"{where} is virtual, but no manifest says where it lies")
        return chunk

    def _find(self, snapshot: str, key: str) -> VirtualChunk | None:
        def size(arrays: dict[str, manifests.Manifests]) -> int:
            return _ARRAY_BYTES * sum(1 + len(each.extents) for each in arrays.values())

        arrays = self._load(f"snapshots/{snapshot}", manifests.arrays_in, size)
        if not ((match := _CHUNK_KEY.fullmatch(key)) and (array := arrays.get(match[1] or ""))):
            return None
        index = tuple(map(int, match[2].split("/")[1:]))
        if (name := array.covering(index)) is None:
            return None
        try:
            chunk = manifests.find(self._load(f"manifests/{name}", bytes, len), array.node, index)
        except manifests.DAMAGE as error:
            where = join(self._library.url, key)
            raise CorruptDataError(f"the manifest of {where} is corrupt: {error}") from None
        if chunk:
            self._arrays_with_some.add(match[1])
        return chunk

    def _load(self, name: str, parse: Callable[[bytes], T], size: Callable[[T], int]) -> T:
        """These files never change."""
        files, key = self._library.files, join(self._library.key, name)

        def load() -> T:
            if (found := gather(None, lambda: files.read(key, not_before=ANY_AGE))) is None:
                raise PermanentError(f"{files.describe(key)} does not exist")
            try:
                return parse(manifests.unpacked(found.data))
            except manifests.DAMAGE as error:
                raise CorruptDataError(f"{files.describe(key)} is corrupt: {error}") from None

        return gather(
            None, lambda: self._cache.get(("icechunk", files.location(key)), load, size=size)
        )

    def _place_of(self, location: str) -> tuple[KeyValueStore, str]:
        scheme, _, rest = location.partition("://")
        if scheme == "vcc":  # relative to one of the repository's containers
            name, _, path = rest.partition("/")
            containers = (self._library.repository.config.virtual_chunk_containers or {}).values()
            if not (prefix := next((c.url_prefix for c in containers if c.name == name), None)):
                raise PermanentError(f"{self._library.url} has no virtual chunk container {name}")
            location = join(prefix.rstrip("/"), path)
        # To Icechunk every location is a URL. To us a bucket's keys are not escaped.
        is_url = location.startswith(("file:", "http:", "https:"))
        return self._resolve(location if is_url else unquote(location))


def _unless_as_recorded(chunk: VirtualChunk, pin: Pin) -> EngineError | None:
    assert pin.stat
    if chunk.modified and not pin.stat.modified_ns:
        return PermanentError(f"{pin.url} has no time to compare with that of its reference")
    if chunk.modified and pin.stat.modified_ns // 10**9 > chunk.modified:
        return ConflictError(f"{pin.url} has changed since the repository referred to it")
    if chunk.etag and chunk.etag.strip('"') != (pin.stat.version or "").strip('"'):
        return ConflictError(f"{pin.url} does not show the ETag that the repository has recorded")
    return None
