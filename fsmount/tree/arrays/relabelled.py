"""The folder of `relabel`: an array's files, and `ids.csv`."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from fsmount.errors import NoSuchPathError
from fsmount.formats.layout import Literal
from fsmount.formats.registry import formats_with
from fsmount.names import escape
from fsmount.paths import relabel
from fsmount.paths.base import RelabelPath
from fsmount.store.arrays import Array
from fsmount.store.errors import ViewError
from fsmount.store.location import derive_key
from fsmount.store.reading.census import Census
from fsmount.store.runtime.jobs import current_job
from fsmount.tree.arrays.contents import ArrayContents
from fsmount.tree.nodes import Contents, File, FixedFile, ListedFile, Node, json_file

IDS = "ids.csv"
_ROWS_AT_ONCE = 10_000


class RelabelContents(Contents):
    """The ids are counted when a name is asked for, so that reaching the folder reads nothing."""

    def __init__(self, path: RelabelPath) -> None:
        self._path, self.source, self.modified_ns = path, path.source, path.modified_ns
        self.suffixes = formats_with("layout")

    def entries(self) -> Iterator[tuple[str, Node]]:
        try:
            yield from self._as_of_now().entries()
            yield IDS, ListedFile()
        except ViewError:
            yield "info.json", ListedFile()

    def find(self, name: str) -> Node | None:
        try:
            return self._ids_file() if name == IDS else self._as_of_now().find(name)
        except ViewError as error:
            if name != "info.json":
                raise NoSuchPathError(str(error)) from None
            return json_file({"error": str(error)}, self.modified_ns)

    def explain(self) -> dict[str, Any]:
        array = self._path.array
        assert array.origin.numbering
        return ArrayContents(self._path.source, array).explain() | {
            "ids": array.origin.numbering.count
        }

    def _as_of_now(self) -> ArrayContents:
        return ArrayContents(self._path.source, self._path.array)

    def _ids_file(self) -> File:
        base = self._path.base
        census = relabel.census_of(base, self._path.max_age)
        current_job().before_waiting()
        columns = census.ids, census.voxels, census.lowest, census.highest
        key = derive_key(IDS, base.description.names, *(each.tobytes() for each in columns))
        text = base.engine.cache.get(key, lambda: _as_csv(base, census))
        facts = {"kind": "table of the ids", "ids": len(census.ids)}
        return FixedFile(Literal(text), key, self.modified_ns, facts, base.origin.sources)


def _as_csv(array: Array, census: Census) -> bytes:
    """A box is spelled as a crop is, without its end."""
    ends = (
        f"{end}_{escape(name)}" for name in array.description.names for end in ("start", "stop")
    )
    text = io.BytesIO(f"label,id,voxels,{','.join(ends)}\n".encode())
    text.seek(0, io.SEEK_END)
    for first in range(0, len(census.ids), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        boxes = np.stack([census.lowest[rows], census.highest[rows] + 1], axis=2)
        facts = np.column_stack([census.voxels[rows], boxes.reshape(len(boxes), -1)]).tolist()
        for label, (id, rest) in enumerate(zip(census.ids[rows].tolist(), facts, strict=True)):
            text.write(f"{first + label + 1},{id},{','.join(map(str, rest))}\n".encode())
        current_job().note_progress()
    return text.getvalue()
