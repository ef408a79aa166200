"""Folders with a file for each number. Long ones are listed in sub-folders, as `0-10000/`."""

import re
from collections.abc import Iterable
from typing import Any, Protocol

from fsmount.errors import NoSuchPathError
from fsmount.paths.base import Source
from fsmount.tree.nodes import Folder, Node

MOST_LISTED_FLAT = 100_000
FILES_PER_SUBFOLDER = 10_000
_SUBFOLDER = re.compile(r"([0-9]{1,19})-([0-9]{1,19})")


class NumberedFiles(Protocol):
    count: int

    @property
    def source(self) -> Source | None:
        """Given if they can be saved over, so that their folder takes temporary files."""

    def listed(self, numbers: range) -> Iterable[tuple[str, Node]]:
        """The names and files for these numbers, in order. A number may have none."""

    def find(self, name: str) -> tuple[int, Node]:
        """A name's number and file, whatever its padding. Raises `NoSuchPathError`."""


class NumberedFolder(Folder):
    """With `numbers`, one sub-folder. The top folder resolves every name, listed or not."""

    def __init__(self, files: NumberedFiles, numbers: range | None = None) -> None:
        self.files, self.source = files, files.source
        self._numbers = range(files.count) if numbers is None else numbers
        self._is_divided = numbers is None and files.count > MOST_LISTED_FLAT

    def entries(self) -> Iterable[tuple[str, Node]]:
        if not self._is_divided:
            return self.files.listed(self._numbers)
        spans = map(self._span_from, self._numbers[::FILES_PER_SUBFOLDER])
        return ((f"{span.start}-{span.stop}", Folder()) for span in spans)

    def child(self, name: str) -> Node:
        if self._is_divided and (match := _SUBFOLDER.fullmatch(name)):
            span = self._span_from(int(match[1]))
            if not span or span.start % FILES_PER_SUBFOLDER or span.stop != int(match[2]):
                raise NoSuchPathError(f"sub-folders hold {FILES_PER_SUBFOLDER} numbers each")
            return NumberedFolder(self.files, span)
        number, node = self.files.find(name)
        if number not in self._numbers:
            first, stop = self._numbers.start, self._numbers.stop
            raise NoSuchPathError(f"this folder holds only the numbers {first}-{stop}")
        return node

    def explain(self) -> dict[str, Any]:
        return {"kind": "folder of numbered files", "numbers": len(self._numbers)}

    def _span_from(self, start: int) -> range:
        return range(start, min(start + FILES_PER_SUBFOLDER, self.files.count))
