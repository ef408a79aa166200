"""The top of the mount."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

from fsmount.errors import NoSuchPathError
from fsmount.store.errors import ViewError
from fsmount.store.runtime.workers import Workers
from fsmount.tree.folders import DatasetFolder
from fsmount.tree.nodes import Folder, Node, text_file
from fsmount.tree.readme import README, Readme
from fsmount.tree.shelves import child_of, entries_of

# Object stores have no folder times. A constant is at least the same at every mount.
_UNKNOWN_TIME_NS = 946_684_800 * 10**9


class Root:
    """The mount's top folder, with a README.txt added unless it has one of its own."""

    def __init__(self, title: str, top: Callable[[], DatasetFolder], workers: Workers) -> None:
        self._readme = Readme(title, workers)
        self.folder = top
        self.modified_ns = top().modified_ns or _UNKNOWN_TIME_NS

    def entries(self, folder: Folder) -> Iterator[tuple[str, Node]]:
        others = (entry for entry in entries_of(folder) if entry[0] != README)
        return itertools.chain([(README, self.child(folder, README))], others)

    def child(self, folder: Folder, name: str) -> Node:
        if name != README:
            return child_of(folder, name)
        with contextlib.suppress(NoSuchPathError, ViewError):
            return child_of(folder, name)
        return text_file(self._readme.text(self.folder().path), self.modified_ns)
