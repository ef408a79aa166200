"""The ruler for positions that have names: channels, and coordinates of text."""

from collections.abc import Sequence

import numpy as np

from fsmount import names
from fsmount.paths.rulers.base import Ruler
from fsmount.store.arrays import Axis, Indices
from fsmount.store.errors import ViewError

_MOST_LISTED = 12


class Labels(Ruler):
    bound = None

    def __init__(self, axis: Axis, items: Sequence[object]) -> None:
        super().__init__(axis)
        self.labels = [_spelled(item) for item in items]

    def at(self, text: str) -> Indices:
        wanted = names.unescape(text)
        return np.flatnonzero([label == wanted for label in self.labels])

    def between(self, start: str, end: str | None, *, includes_end: bool) -> Indices:
        raise ViewError(f"the values of {self.axis.name} have no order")

    def extent(self) -> str:
        listed = [names.escape(label) for label in self.labels[:_MOST_LISTED] if label]
        verb = "begin with" if len(self.labels) > _MOST_LISTED else "are"
        return f"its names {verb} {', '.join(listed)}"


def _spelled(item: object) -> str | None:
    if isinstance(item, bytes):
        return item.decode(errors="surrogateescape")
    if isinstance(item, bool):
        return str(item).lower()
    return None if item is None else str(item)
