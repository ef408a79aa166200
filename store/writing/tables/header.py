"""The row of names in a file of cells. The table's own names show where it is."""

import functools
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from fsmount.store.conventions.pandas import UNNAMED_INDEX
from fsmount.store.writing.tables.fitting import MisfitError
from fsmount.store.writing.tables.target import Target

_MOST_TITLE_ROWS = 20
_ROW_LABELS = ("", "Unnamed: 0", UNNAMED_INDEX)  # the second, once pandas has read the first back


def rows_to_search(target: Target) -> int:
    """With one column, a row that happens to hold its name would pass for the header."""
    return _MOST_TITLE_ROWS if len(target.names) - len(target.optional) > 1 else 1


class Header:
    def __init__(self, cells: Sequence[str], target: Target) -> None:
        self._target, expected = target, target.names
        self._expected, known = expected, set(expected)
        counts = Counter(map(_folded, expected))
        spellings = {_folded(n): n for n in expected if _folded(n) and counts[_folded(n)] == 1}
        self.names = [c if c in known else spellings.get(_folded(c), c.strip()) for c in cells]
        """With the table's spelling of those that differ only in case, spaces or underscores."""
        self.score = len(known.intersection(self.names))
        self._labels = 0
        """How many columns at its start only number the rows."""
        while self._labels < len(cells) and self.names[self._labels] in {*_ROW_LABELS} - known:
            self._labels += 1
        if self._labels and UNNAMED_INDEX in known.difference(self.names):
            self._labels -= 1
            self.names[self._labels] = UNNAMED_INDEX

    def check(self) -> None:
        named = [name for name in self.names[self._labels :] if name or name in self._expected]
        self._target.check_names(named)

    def select(self, columns: Sequence[pa.Array]) -> pa.Table:
        """The table's columns among those under this header. Others may hold nothing of value."""
        kept = {}
        for position, (name, texts) in enumerate(zip(self.names, columns, strict=True)):
            if name in self._expected:
                kept[name] = texts
                continue
            allowed = r"^\s*\d*\s*$" if position < self._labels else r"^\s*$"
            if len(lost := texts.filter(pc.invert(pc.match_substring_regex(texts, allowed)))):
                raise MisfitError(
                    f"column {position + 1} has no name, but has the value {lost[0].as_py()!r:.60}"
                    "; name it or leave it out, as pandas does with index=False"
                )
        return pa.table(kept)


def is_blank(columns: Sequence[pa.Array]) -> pa.Array:
    """For each row. An unquoted empty cell is null, so a quoted one counts as a value."""
    blanks = (pc.utf8_is_space(texts).fill_null(True) for texts in columns)
    return functools.reduce(pc.and_, blanks)


def _folded(name: str) -> str:
    return "".join(name.replace("_", " ").split()).casefold()
