"""Symbolic links that we make. No store holds any."""

import os
from typing import Any

from fsmount.formats.layout import Literal
from fsmount.store.location import derive_key
from fsmount.tree.nodes import File, ListedFile


class Link(File):
    """To a folder, by a relative path, so that it holds wherever the mount is seen.

    The kernel follows it, so what is read or saved through it comes to us by the target's path.
    """

    def __init__(self, target: str, modified_ns: int) -> None:
        self.target, self.modified_ns = target, modified_ns
        self.identity = derive_key("link", target)

    def content(self) -> Literal:
        return Literal(os.fsencode(self.target))

    def explain(self) -> dict[str, Any]:
        return {"kind": "link", "target": self.target}


class ListedLink(ListedFile):
    """A stand-in, so that a walk makes no inode for it."""
