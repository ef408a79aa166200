"""What has been committed since the commit that is to be undone, and still stands."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fsmount.store.errors import ConflictError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import Stat
from fsmount.store.location import Location
from fsmount.store.writing.history.recorded import StoreKey, changes_in, find_key
from fsmount.store.writing.transactions.changes import Change
from fsmount.store.writing.transactions.journal import Record
from fsmount.store.writing.transactions.ledger import Entry, History, undone_by


class LaterWorkError(ConflictError):
    """It says whose."""


class Touch(NamedTuple):
    entry: Entry
    record: Record
    is_derived: bool
    """It only keeps a coarser level true."""


class LaterWork:
    def __init__(self, history: History, stores: Sequence[KeyValueStore], entry: Entry) -> None:
        self._history, self._ended_ns = history, entry.ended_ns + entry.skew_ns
        self._touches: dict[StoreKey, list[Touch]] = defaultdict(list)
        places = [Location(*place) for place in entry.places]
        later = [each for each in history.entries(stores) if each.number > entry.number]
        ids = {each.id for each in later}
        # A commit and its undo leave nothing behind.
        gone = {name for pair in undone_by(later).items() if pair[0] in ids for name in pair}
        for each in reversed(later):
            if not (each.id in gone or each.part_of) and any(map(each.touches, places)):
                self._add(each, stores)

    def touches(self, place: StoreKey) -> Iterator[Touch]:
        """Newest first."""
        return iter(self._touches.get(place, ()))

    def has_spared(self, place: StoreKey, stat: Stat) -> bool:
        """Whether the object has been as it is since before the commit ended."""
        return 0 < stat.arrived_ns < self._ended_ns and place not in self._touches

    def change(self, touch: Touch) -> Change:
        return self._history.change_of(touch.entry, touch.record)

    def refusal(self, place: StoreKey, touch: Touch | None = None) -> LaterWorkError:
        touch = touch or next(self.touches(place), None)
        who = f"commit {touch.entry.id}" if touch else "another program"
        return LaterWorkError(f"{who} has since changed {place[0].describe(place[1])}")

    def blame(self, error: ConflictError) -> str:
        """What only the store shows is the work of none of the commits that we know."""
        if isinstance(error, LaterWorkError):
            return str(error)
        return f"another program has since changed what it wrote ({error})"

    def _add(self, entry: Entry, stores: Sequence[KeyValueStore]) -> None:
        with self._history.journal_of(entry) as journal:
            derived = {step[1] for step in journal.header["steps"]}
            for record in changes_in(journal):
                if place := find_key(stores, journal.header["targets"][record.target], record.key):
                    touch = Touch(entry, journal.as_made(record), record.target in derived)
                    self._touches[place].append(touch)
