"""What every file and folder of the mount offers.

Nodes are cheap snapshots, made anew at each lookup. Whatever is costly is cached by the engine.
"""

import abc
import json
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fsmount.errors import NoSuchPathError
from fsmount.formats.layout import Content, Literal
from fsmount.paths.base import Source
from fsmount.paths.shelf import Shelf
from fsmount.store.arrays.generation import Generation
from fsmount.store.location import Location, derive_key

if TYPE_CHECKING:
    from fsmount.store.drivers.lakes.table import LakeTable
    from fsmount.store.drivers.parquet.table import StoredTable


class Node:
    def explain(self) -> dict[str, Any]:
        """What `fsmount explain` shows, a line for each entry."""
        return {}


class File(Node, abc.ABC):
    identity: str
    """Differs whenever the size or the meaning of the bytes does. Stable across mounts."""
    modified_ns: int
    shelf: Shelf | None = None
    """If it is an ordinary file."""
    mode: int | None = None
    uid: int | None = None
    """With `mode`, for the few files that do not have the mount's own."""
    sources: frozenset[Location] = frozenset()
    """The datasets that the bytes come from: their expiry drops the kernel's cached pages."""
    generations: frozenset[Generation] = frozenset()
    """The arrays among them. Their chunks can change while `identity` and `modified_ns` do not."""
    block_size = 4096
    """How much buffered I/O moves at once. With more, reading a header would fetch chunks."""
    bypasses_page_cache = False
    """Then the kernel reads nothing ahead, but the file cannot be mapped."""
    is_movable = False
    """It can be renamed, so its inode number comes from its identity alone."""
    is_resized = False
    """Its content has proved to have another size than the kernel may have been told."""
    output_key: str | None = None
    """The dataset that saving this file made, and that stands or falls with it."""

    @abc.abstractmethod
    def content(self) -> Content:
        """May have to measure the size first, which goes on for as long as the job is wanted."""

    def size_nowait(self) -> int | None:
        """None while it is being measured. A lookup must not wait: it blocks its whole folder."""
        return self.content().size

    def measure(self) -> None:
        """Wait until `size_nowait` has an answer."""
        self.content()


class ListedFile(Node):
    """A stand-in for a file whose size takes work. Only a listing gives it, never a lookup."""


class Folder(Node):
    """By itself, a stand-in for a listed folder that has not been opened yet."""

    source: Source | None = None
    """Where a file that is saved here would go."""
    above: "tuple[Folder, str] | None" = None
    """The folder that it was reached from, and its name there."""
    modified_ns = 0
    """Only the root's is used: other folders are listed before their metadata is read."""
    is_sealed = False
    """All that is in it is ours, and no ordinary file can be stored there."""

    def entries(self) -> Iterable[tuple[str, Node]]:
        """What is listed, in a stable order. May be lazy."""
        return ()

    def child(self, name: str) -> Node:
        """Listed or not. Raises `NoSuchPathError` or `ViewError`, saying why."""
        raise NoSuchPathError("there is no such file or folder")

    def enter(self, name: str) -> "Folder | None":
        if not isinstance(child := self.child(name), Folder):
            return None
        child.above = self, name
        return child

    def lists_folder(self, name: str) -> bool:
        """Whether the name is surely a folder, without reading anything about the folder itself."""
        return False

    def explain(self) -> dict[str, Any]:
        return {"kind": "folder"}


class Contents(Folder):
    """What we add to a dataset's folder, beside its members and views."""

    suffixes: Collection[str] = ()
    """Of its `data.*` files."""
    hides_members = False
    """Where a member has the name of one of ours. Either way, the one that is listed wins."""

    def find(self, name: str) -> Node | None:
        """Raises `NoSuchPathError` for a name that is ours, but cannot be offered."""
        return dict(self.entries()).get(name)


@dataclass
class FixedContents(Contents):
    files: Mapping[str, Node]
    facts: dict[str, Any]

    def entries(self) -> Iterable[tuple[str, Node]]:
        return self.files.items()

    def explain(self) -> dict[str, Any]:
        return self.facts


@dataclass(eq=False)
class FixedFile(File):
    """One whose size is known as soon as it is named."""

    layout: Content
    identity: str
    modified_ns: int
    facts: Mapping[str, Any]
    sources: frozenset[Location] = frozenset()
    generations: frozenset[Generation] = frozenset()

    def content(self) -> Content:
        return self.layout

    def explain(self) -> dict[str, Any]:
        return {**self.facts, "size": self.layout.size}


def text_file(text: str, modified_ns: int) -> File:
    content = Literal(text.encode(errors="backslashreplace"))
    return FixedFile(content, derive_key(text), modified_ns, {"kind": "text"})


def json_file(document: Mapping[str, Any], modified_ns: int) -> File:
    text = json.dumps(_plain(document), indent=2, ensure_ascii=False, allow_nan=False)
    return text_file(text + "\n", modified_ns)


def _plain(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so they become strings, as in Zarr's own metadata."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


class Inbox(Folder):
    """A file saved here is appended to a dataset, and then leaves the folder."""


@dataclass(kw_only=True)
class AppendFolder(Inbox):
    """A table's, which takes rows."""

    source: Source
    table: "StoredTable | LakeTable"

    def explain(self) -> dict[str, Any]:
        return {"kind": "folder that appends the rows of .parquet, .csv, .xlsx and other files"}
