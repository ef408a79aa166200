"""The files that a set of references points into, each held to the version first found."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fsmount.store.errors import ConflictError, CorruptDataError, EngineError, PermanentError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import NOW, Answer, ByteRange, Stat
from fsmount.store.runtime.evidence import gather

Resolve = Callable[[str], tuple[KeyValueStore, str]]
"""From a path or URL to its store and key. It raises for one that may not be followed."""

_MOST_RECENT = 32
_ROUNDING_NS = 2 * 10**9  # servers give whole seconds


class Span(NamedTuple):
    target: str
    offset: int = 0
    length: int | None = None
    """None: the whole file."""


@dataclass(eq=False)
class Pin:
    store: KeyValueStore
    key: str
    stat: Stat | None
    true_at: float

    @property
    def url(self) -> str:
        return self.store.describe(self.key)


class Targets:
    """An offset means nothing in another version of a file, so one that has changed is an error."""

    def __init__(self, resolve: Resolve, on_change: Callable[[], None] = lambda: None) -> None:
        self.resolve, self._on_change = resolve, on_change
        self.changed_ns = 0
        """When one of them was last found to have changed, if ever."""
        self._pins: dict[str, Pin] = {}
        self._recent: deque[Pin] = deque(maxlen=_MOST_RECENT)
        self._settled_ns = time.time_ns() - _ROUNDING_NS
        """A file that is no newer than this was there together with all that are pinned."""

    def pins(
        self, names: Iterable[str], not_before: float, *, may_be_absent: bool = False
    ) -> dict[str, Pin | EngineError]:
        """Each as it was first found, and known still to be so at `not_before`."""
        found: dict[str, Pin | EngineError] = {}
        new, stale = dict[str, Pin](), dict[str, Pin]()
        for name in dict.fromkeys(names):
            if pin := self._pins.get(name):
                found[name] = pin
                stale |= {name: pin} if pin.true_at < not_before else {}
                continue
            try:
                new[name] = Pin(*self.resolve(name), None, -math.inf)
            except EngineError as refusal:
                found[name] = refusal
        for (name, pin), answer in zip(
            stale.items(), _stats([*stale.values()], not_before), strict=True
        ):
            found[name] = self._compare(pin, answer) or pin
        answers = _stats([*new.values()], not_before if not_before > -math.inf else NOW)
        newest = max((each.stat.arrived_ns for each in answers if each.stat), default=0)
        doubt = self._doubt_about(newest)
        for (name, pin), answer in zip(new.items(), answers, strict=True):
            pin.stat, pin.true_at = answer.stat, answer.true_at
            if answer.error or not (answer.stat or may_be_absent):
                absent = PermanentError(f"{pin.url} is referred to, but does not exist")
                found[name] = answer.error or absent
            elif doubt and answer.stat and answer.stat.arrived_ns > self._settled_ns:
                found[name] = doubt
            else:
                first = self._pins.setdefault(name, pin)  # another thread may have been quicker
                found[name] = self._compare(first, answer) or first
        used = (each for each in found.values() if isinstance(each, Pin))
        self._recent.extend([pin for pin in used if pin not in self._recent])
        return found

    def read(self, spans: Sequence[Span], limit: int | None, not_before: float) -> list[Answer]:
        """With the stats of their files. Each store is asked once, for all of its ranges."""
        # A read names its version, so it needs no look first.
        pins = self.pins((span.target for span in spans), -math.inf)
        answers: dict[int, Answer] = {}
        by_store: dict[KeyValueStore, dict[int, ByteRange]] = defaultdict(dict)
        for number, (target, offset, length) in enumerate(spans):
            if isinstance(pin := pins[target], EngineError):
                answers[number] = Answer.failed(pin)
                continue
            assert pin.stat
            stop = pin.stat.size if length is None else offset + length
            if stop <= pin.stat.size:
                by_store[pin.store][number] = ByteRange(pin.key, slice(offset, stop), pin.stat)
            else:
                cause = f"has {pin.stat.size:,} bytes, but a reference ends at {stop:,}"
                answers[number] = Answer.failed(CorruptDataError(f"{pin.url} {cause}"))
        for store, ranges in by_store.items():
            found = _read(store, [*ranges.values()], limit, not_before)
            answers.update(zip(ranges, found, strict=True))
            if any(isinstance(answer.error, ConflictError) for answer in found):
                self._note_change()
        return [answers[number] for number in range(len(spans))]

    def recheck(self, not_before: float, *, may_wait: bool) -> None:
        """Looks at those that were used last, as all of them may be thousands."""
        recent = [*self._recent]
        pins = [p for p in recent if p.true_at < not_before and (may_wait or not p.store.waits)]
        for pin, answer in zip(pins, _stats(pins, not_before), strict=True):
            self._compare(pin, answer)

    def _doubt_about(self, arrived_ns: int) -> EngineError | None:
        """A file that is newer than the pins belongs with them only if they still hold."""
        if arrived_ns <= self._settled_ns:
            return None
        pins, settled_ns = [*self._pins.values()], time.time_ns() - _ROUNDING_NS
        errors = [*map(self._compare, pins, _stats(pins, NOW))]
        if (doubt := next(filter(None, errors), None)) is None:
            self._settled_ns = max(self._settled_ns, settled_ns, arrived_ns)
        return doubt

    def _compare(self, pin: Pin, now: Answer) -> EngineError | None:
        if now.error:
            return now.error
        if not (pin.stat.is_of(now.stat) if pin.stat else now.stat is None):
            self._note_change()
            return ConflictError(f"{pin.url} changed while being read")
        pin.true_at = max(pin.true_at, now.true_at)
        return None

    def _note_change(self) -> None:
        is_first, self.changed_ns = not self.changed_ns, time.time_ns()
        if is_first:
            self._on_change()


def _stats(pins: Sequence[Pin], not_before: float) -> list[Answer]:
    by_store: dict[KeyValueStore, list[Pin]] = defaultdict(list)
    for pin in pins:
        by_store[pin.store].append(pin)
    answers: dict[Pin, Answer] = {}
    for store, own in by_store.items():
        found = store.stat_many([pin.key for pin in own], not_before=not_before)
        answers.update(zip(own, found, strict=True))
    return [answers[pin] for pin in pins]


def _read(
    store: KeyValueStore, ranges: Sequence[ByteRange], limit: int | None, not_before: float
) -> list[Answer]:
    """The caller's cached values rest on its own keys, and not on these."""
    return gather(None, lambda: store.read_many(ranges, limit=limit, not_before=not_before))


def part_of(span: Span, size: int, part: slice | None) -> Span:
    """`size` is the span's own."""
    start, stop, _ = (part or slice(None)).indices(size)
    return Span(span.target, span.offset + start, max(stop - start, 0))
