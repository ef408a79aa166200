"""One version of a set of references, as a key-value store that the Zarr driver can open."""

import abc
import functools
import itertools
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fsmount.store.drivers.files.inside import READ_ONLY
from fsmount.store.drivers.files.references.rows import Entry
from fsmount.store.drivers.files.source_file import Followed, SourceFile
from fsmount.store.errors import EngineError, MetadataError, NotWritableError
from fsmount.store.kv.base import Answers, KeyValueStore, is_key
from fsmount.store.kv.layer import Layer, note_age
from fsmount.store.kv.targets import Pin, Span, Targets, part_of
from fsmount.store.kv.values import ANY_AGE, NOW, Answer, ByteRange, Listing, Stat, Value
from fsmount.store.location import Location, derive_key, join, public_url
from fsmount.store.runtime.jobs import current_job


class ReferenceStore(Layer):
    """Once a target has changed, the next store of these references has a location of its own.

    So its arrays have other keys, and share no cached chunk with those that are still open.
    """

    is_snapshot = True
    holds_any_object = False

    def __init__(self, file: SourceFile, url: str, documents: Iterable[str]) -> None:
        """`documents` has the keys of Zarr's metadata, which are all that is listed."""
        super().__init__(file.store, url)
        self.file = file
        self._folders: dict[str, set[str]] = defaultdict(set)
        self._files_in: dict[str, list[str]] = defaultdict(list)
        for key in filter(is_key, documents):
            folder, _, name = key.rpartition("/")
            self._files_in[folder].append(name)
            while folder:
                folder, _, name = folder.rpartition("/")
                self._folders[folder].add(name)
        self._followed = followed = self._follow()
        stores = [file.store, *followed.stores]
        self.is_remote = any(store.is_remote for store in stores)
        self.waits = any(store.waits for store in stores)
        self.requests = max(store.requests for store in stores)

    @abc.abstractmethod
    def entries(self, keys: Sequence[str], not_before: float) -> list[Entry]: ...

    @abc.abstractmethod
    def some_targets(self) -> Sequence[str]:
        """All of them, where that costs nothing."""

    def recheck(self) -> None:
        """Before an open: sees whether its targets on this machine have changed."""
        if self.file.engine.ttl < math.inf:
            self.targets.recheck(time.monotonic(), may_wait=False)

    def location(self, key: str = "") -> Location:
        return Location(self.describe(key), self._followed.state)

    def why_read_only(self, path: str) -> str:
        return READ_ONLY

    def allow_writes(self, *, single_writer: bool) -> None:
        raise NotWritableError(f"{self.url}: {READ_ONLY}")

    def read_many(
        self,
        ranges: Sequence[ByteRange],
        *,
        limit: int | None = None,
        not_before: float = NOW,
        usual_size: int = 0,
    ) -> Answers:
        current_job().before_waiting()
        entries = self.entries([each.key for each in ranges], not_before)
        answers, spans = self._stats(entries, ANY_AGE), {}
        for number, (asked, entry) in enumerate(zip(ranges, entries, strict=True)):
            stat = answers[number].stat
            if isinstance(entry, Span) and stat:
                spans[number] = part_of(entry, stat.size, asked.part)
            elif isinstance(entry, bytes):
                answers[number] = answers[number]._replace(data=entry[asked.part or slice(None)])
        found = self.targets.read([*spans.values()], limit, not_before)
        for number, answer in zip(spans, found, strict=True):
            answers[number] = answer if answer.error else answer._replace(stat=answers[number].stat)
        current_job().note_progress()
        return answers

    def stat_many(self, keys: Sequence[str], *, not_before: float = NOW) -> Answers:
        current_job().before_waiting()
        return self._stats(self.entries(keys, not_before), not_before)

    def _stats(self, entries: Sequence[Entry], not_before: float) -> Answers:
        pins = self.targets.pins((e.target for e in entries if isinstance(e, Span)), not_before)
        state, modified_ns, now = self._followed.state, self._followed.modified_ns, time.monotonic()

        def answer(entry: Entry) -> Answer:
            if not isinstance(entry, Span):
                stat = None if entry is None else Stat(len(entry), state, modified_ns)
                return Answer(b"", stat, now)
            if not isinstance(pin := pins[entry.target], Pin):
                return Answer.failed(pin)
            assert pin.stat
            size = pin.stat.size if entry.length is None else entry.length
            return Answer(b"", Stat(size, state, modified_ns), pin.true_at)

        return [*map(answer, entries)]

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        (answer,) = self.read_many([ByteRange(key, part)], limit=limit, not_before=not_before)
        note_age(answer.checked().true_at)
        return Value(answer.data, answer.stat) if answer.stat else None

    def _stat(self, key: str, not_before: float = NOW) -> Stat | None:
        return self.stat_many([key], not_before=not_before)[0].checked().stat

    def _list(self, folder: str, not_before: float = NOW) -> Listing:
        names = self._files_in.get(folder, [])
        answers = self.stat_many([join(folder, name) for name in names], not_before=not_before)
        stats = (answer.checked().stat for answer in answers)
        files = {name: stat for name, stat in zip(names, stats, strict=True) if stat}
        return Listing(set(self._folders.get(folder, ())), files, self._followed.modified_ns)

    def _follow(self) -> Followed:
        """A store is made anew after each `ttl`, but its targets' versions must outlast it."""
        file = self.file
        known = file.reach.followed.get(file.url)
        if known and known.identity == file.identity:
            known.targets.recheck(file.catalog.not_before(file.key), may_wait=True)
            if not (changed_ns := known.targets.changed_ns):
                self.targets = known.targets
                return known
            state, modified_ns = derive_key(known.state, changed_ns), changed_ns
        else:
            # These references may have been here before, with targets that have changed since.
            state, modified_ns = (
                derive_key(file.identity, known and known.state),
                file.stat.modified_ns,
            )
        self.targets = Targets(functools.partial(file.reach.place_of, file.url), file.note_replaced)
        new = Followed(file.identity, state, modified_ns, self.targets, self._stores_reached())
        with file.reach.lock:
            if (other := file.reach.followed.get(file.url)) and other.state == state:
                new = other  # another thread was quicker, and one state has one set of versions
            file.reach.followed[file.url] = new
        self.targets = new.targets
        return new

    def _stores_reached(self) -> set[KeyValueStore]:
        """Raises now if one may not be followed, or each read would fail without a word."""
        by_folder = {target.rpartition("/")[0]: target for target in self.some_targets()}
        stores, refusals = set(), dict[str, EngineError]()
        for folder, target in by_folder.items():
            try:
                stores.add(self.targets.resolve(target)[0])
            except MetadataError as refusal:
                refusals[folder] = refusal
        if len(refusals) > 1 and (above := _folder_above(refusals)):
            raise self.file.refusal(
                f"it refers to files in {len(refusals):,} folders outside the source; "
                f"if you trust it, add allow_refs={above}"
            )
        if refusals:
            raise next(iter(refusals.values()))
        return stores


def _folder_above(folders: Iterable[str]) -> str | None:
    """None if they share nothing but a scheme, or the top of the disk."""
    columns = zip(*(public_url(folder).split("/") for folder in folders), strict=False)
    above = "/".join(steps[0] for steps in itertools.takewhile(lambda c: len({*c}) == 1, columns))
    return above if re.match(r"/[^/]|\w+://.*[^/]", above) else None
