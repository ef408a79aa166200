"""An output has two names, `NAME.tif` and `NAME/`, and removing either removes both.

But `rm -r` has listed both, or was given both, and fails unless it can remove each. So the other
stays, empty and unlisted, for as long as such a remover may come to it.
"""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from fsmount.errors import NoSuchPathError
from fsmount.formats.layout import Content
from fsmount.saving.processes.writers import Writer
from fsmount.tree.held import Inode
from fsmount.tree.nodes import File, Folder, Node


class GoneFolder(Folder):
    pass


class GoneFile(File):
    identity = "a removed output"
    modified_ns = 0
    mode = 0o644

    def size_nowait(self) -> int:
        return 0

    def content(self) -> Content:
        raise NoSuchPathError("it was removed with its folder")


class _Twin(NamedTuple):
    node: Node
    remover: Writer
    parent: Inode
    listings: frozenset[int] | None
    """Those of `parent` that have named it. None if the remover knows of it in another way."""

    def is_wanted(self) -> bool:
        if self.listings is None:
            return self.remover.is_running()
        return not self.listings.isdisjoint(self.parent.listings)


class Twins:
    """A program that removes just one name, and then looks, finds both gone."""

    def __init__(self) -> None:
        self._by_path: dict[str, _Twin] = {}

    def keep(
        self, parent: Inode, name: str, node: Node, remover: Writer, *, is_awaited: bool = False
    ) -> None:
        listings = None if is_awaited or _was_given(remover, name) else parent.listings
        for path, twin in list(self._by_path.items()):
            if not twin.is_wanted():
                self._by_path.pop(path, None)
        self._by_path[parent.path_of(name)] = _Twin(node, remover, parent, listings)

    def at(self, path: str) -> Node | None:
        twin = self._by_path.get(path)
        return twin.node if twin and twin.is_wanted() else None

    def remove(self, path: str, node: Node) -> bool:
        """False if the name means something real, as after another save."""
        self._by_path.pop(path, None)
        return isinstance(node, GoneFolder | GoneFile)


def _was_given(remover: Writer, name: str) -> bool:
    """As in `rm -r out/*`. Another program may have been given the name in order to save it."""
    if remover.program != "rm":
        return False
    with contextlib.suppress(OSError):
        arguments = Path(f"/proc/{remover.pid}/cmdline").read_bytes().split(b"\0")[1:]
        return name in (Path(os.fsdecode(argument)).name for argument in arguments)
    return False
