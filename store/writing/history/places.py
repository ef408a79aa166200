"""Which commits bear on each key of one store, as far as their entries say."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fsmount.store.location import Location, join
from fsmount.store.writing.transactions.amendments import CLAIM
from fsmount.store.writing.transactions.ledger import Entry


class Places:
    """Every list of entries is oldest first."""

    def __init__(self, top: Location, entries: Sequence[Entry]) -> None:
        self.entries, self._top = entries, top
        self.commits = {entry.id: entry for entry in entries if not entry.part_of}
        self._at: dict[str, dict[int, Entry]] = defaultdict(dict)
        self._below: dict[str, dict[int, Entry]] = defaultdict(dict)
        self._children: dict[str, set[str]] = defaultdict(set)
        for entry in entries:
            for _, key in self._keys(entry):
                self._at[key][entry.number] = entry
                while key:
                    key, _, name = key.rpartition("/")
                    self._below[key][entry.number] = entry
                    self._children[key].add(name)

    def over(self, key: str) -> list[Entry]:
        """Those that name it or a folder above it. Only their journals can have that key."""
        found = dict(self._at.get(key, {}))
        while key:
            key = key.rpartition("/")[0]
            found |= self._at.get(key, {})
        return [found[number] for number in sorted(found)]

    def within(self, key: str) -> list[Entry]:
        """Those that name it or something in it."""
        found = self._at.get(key, {}) | self._below.get(key, {})
        return [found[number] for number in sorted(found)]

    def last_below(self, folder: str) -> Entry | None:
        return next(reversed(self._below.get(folder, {}).values()), None)

    def children(self, folder: str) -> set[str]:
        """The names in it that lead to a place."""
        return set(self._children.get(folder, ()))

    def was_found(self, entry: Entry, key: str) -> bool | None:
        """Whether that commit found anything at or in `key`. None if its entry cannot tell."""
        if entry.new_places is None:
            return None
        own = {at: each for at, each in self._keys(entry) if f"{each}/".startswith(f"{key}/")}
        if own.keys() - entry.new_places:
            return True
        # A new file does not say what else its folder held, but only an empty one is claimed.
        return False if {key, join(key, CLAIM)} & {*own.values()} else None

    def _keys(self, entry: Entry) -> Iterator[tuple[int, str]]:
        """Its places by their numbers. One that holds the whole store is the empty key."""
        start = self._top.url.rstrip("/") + "/"
        for number, place in enumerate(Location(*each) for each in entry.places):
            if place.overlaps(self._top):
                yield number, place.url[len(start) :] if place.url.startswith(start) else ""
