"""`data.zarr/` and `dataset.zarr/`: folders of Zarr's documents and chunks, made when asked for."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from fsmount.errors import NoSuchPathError
from fsmount.formats.layout import Content
from fsmount.formats.zarr.chunks import Chunk, Chunks
from fsmount.formats.zarr.nodes import ZarrNode
from fsmount.store.arrays import Array
from fsmount.tree.nodes import File, FixedFile, Folder, ListedFile, Node

ARRAY_STORE, GROUP_STORE = "data.zarr", "dataset.zarr"
_NUMBER = re.compile(r"0|[1-9][0-9]{0,18}")


class ZarrFolder(Folder):
    """A group or an array."""

    is_sealed = True

    def __init__(self, node: ZarrNode) -> None:
        self._node = node
        self._chunks = ChunkFolder(node.chunks) if node.chunks else Folder()

    def entries(self) -> Iterator[tuple[str, Node]]:
        yield from ((name, ListedFile()) for name in self._node.files())
        yield from ((name, Folder()) for name in self._node.members)
        yield from self._chunks.entries()

    def child(self, name: str) -> Node:
        node = self._node
        if name.startswith(".z") and (content := node.files().get(name)):
            return _file(content, node.key, node.arrays, "Zarr metadata")
        return ZarrFolder(node.members[name]) if name in node.members else self._chunks.child(name)

    def explain(self) -> dict[str, Any]:
        if (chunks := self._node.chunks) is None:
            return {"kind": "Zarr group, nowhere stored", "members": list(self._node.members)}
        sizes = {"shape": list(chunks.array.shape), "chunks": list(chunks.shape)}
        return {"kind": "Zarr array, nowhere stored", **sizes}


class ChunkFolder(Folder):
    """The chunks whose index starts with `above`. An array without axes has the one chunk `0`."""

    is_sealed = True

    def __init__(self, chunks: Chunks, above: tuple[int, ...] = ()) -> None:
        self._chunks, self._index = chunks, above
        counts = chunks.counts or [1]
        self._count = 0 if 0 in counts else counts[len(above)]
        self._holds_files = len(above) == len(counts) - 1

    def entries(self) -> Iterator[tuple[str, Node]]:
        for number in range(self._count):
            yield str(number), ListedFile() if self._holds_files else Folder()

    def child(self, name: str) -> Node:
        if not (_NUMBER.fullmatch(name) and int(name) < self._count):
            raise NoSuchPathError(f"there are {self._count} chunks along this axis, counted from 0")
        chunks, index = self._chunks, (*self._index, int(name))
        if not self._holds_files:
            return ChunkFolder(chunks, index)
        content = Chunk(chunks, index[: len(chunks.shape)])
        return _file(content, chunks.key, [chunks.array], "Zarr chunk")

    def explain(self) -> dict[str, Any]:
        return {"kind": "folder of Zarr chunks"}


def _file(content: Content, identity: str, arrays: Sequence[Array], kind: str) -> File:
    origins = [array.origin for array in arrays]
    return FixedFile(
        content,
        identity,
        max(origin.modified_ns for origin in origins),
        {"kind": kind},
        frozenset().union(*(origin.sources for origin in origins)),
        frozenset().union(*(origin.generations for origin in origins)),
    )
