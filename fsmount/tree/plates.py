"""A plate's `images/`: a link to each of its fields."""

from collections.abc import Iterator
from typing import Any

from fsmount.paths.plates import PlateImagesPath
from fsmount.tree.links import Link, ListedLink
from fsmount.tree.nodes import Folder, Node


class ImagesFolder(Folder):
    def __init__(self, path: PlateImagesPath) -> None:
        self._path, self.source = path, path.source

    def entries(self) -> Iterator[tuple[str, Node]]:
        return ((name, ListedLink()) for name in self._path.targets())

    def child(self, name: str) -> Node:
        if (target := self._path.target(name)) is None:
            raise self._path.no_such_field()
        return Link(f"../{target}", self._path.modified_ns)

    def explain(self) -> dict[str, Any]:
        return {"kind": "folder of links to the plate's fields"}
