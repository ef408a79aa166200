"""Many references in little memory."""

from array import array

from fsmount.store.errors import MetadataError
from fsmount.store.kv.targets import Span

Entry = Span | bytes | None
"""What is at a key: part of another file, the data itself, or nothing."""

DOCUMENTS = frozenset({".zarray", ".zgroup", ".zattrs", "zarr.json"})
_NONE = -1


class Rows:
    def __init__(self) -> None:
        self.targets: list[str] = []
        self._numbers: dict[str, int] = {}
        self._spans = array("q")
        """A target's number, an offset and a length for each row."""
        self._inline: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._spans) // 3

    def append(self, entry: Entry) -> None:
        if not isinstance(entry, Span):
            self._inline |= {} if entry is None else {len(self): entry}
            self._spans.extend((_NONE, 0, 0))
            return
        target, offset, length = entry
        if offset < 0 or (length or 0) < 0:
            raise MetadataError(f"a reference to {target} has a negative offset or length")
        if (number := self._numbers.setdefault(target, len(self.targets))) == len(self.targets):
            self.targets.append(target)
        self._spans.extend((number, offset, _NONE if length is None else length))

    def __getitem__(self, row: int) -> Entry:
        number, offset, length = self._spans[3 * row : 3 * row + 3]
        if number == _NONE:
            return self._inline.get(row)
        return Span(self.targets[number], offset, None if length == _NONE else length)
