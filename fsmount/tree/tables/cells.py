"""A column as a file for each row, in one folder or in a folder for each label."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fsmount import names
from fsmount.errors import NoSuchPathError
from fsmount.formats.layout import Literal
from fsmount.names import pad
from fsmount.store.conventions import huggingface
from fsmount.store.tables import cells
from fsmount.store.tables.table import Table
from fsmount.tree.nodes import File, Folder, Node
from fsmount.tree.numbered import MOST_LISTED_FLAT, NumberedFolder

_CELL_NAME = re.compile(r"([0-9]{1,30})\.(\w+)")


class CellFiles:
    """With `rows`, only those."""

    source = None

    def __init__(self, table: Table, name: str, rows: np.ndarray | None = None) -> None:
        self.table = table
        self.name = name
        self.key = f"{table.key} {name}"
        self._starts = table.starts()
        self.count = int(self._starts[-1])
        self._suffix = cells.suffix_of(table, name)
        self._rows = rows

    def listed(self, numbers: range) -> Iterator[tuple[str, Node]]:
        width = len(pad(0, self.count))
        rows = np.arange(numbers.start, numbers.stop) if self._rows is None else self._rows
        edges = np.searchsorted(rows, self._starts.clip(numbers.start, numbers.stop))
        for block in np.flatnonzero(np.diff(edges)).tolist():
            ours = rows[edges[block] : edges[block + 1]]
            sizes = self._sizes(block)[ours - self._starts[block]]
            for row, size in zip(ours.tolist(), sizes.tolist(), strict=True):
                if size >= 0:
                    yield f"{row:0{width}}.{self._suffix}", _Cell(self, row, size)

    def find(self, name: str) -> tuple[int, Node]:
        if not (match := _CELL_NAME.fullmatch(name)) or match[2] != self._suffix:
            raise NoSuchPathError(f"cells are named like {pad(0, self.count)}.{self._suffix}")
        if (row := int(match[1])) >= self.count:
            raise NoSuchPathError(f"there are {self.count} rows, counted from 0")
        if self._rows is not None and row not in self._rows[self._rows.searchsorted(row) :][:1]:
            raise NoSuchPathError(f"row {row} has another label")
        block, within = self._place(row)
        if (size := int(self._sizes(block)[within])) < 0:
            raise NoSuchPathError(f"row {row} is null in column {self.name!r}")
        return row, _Cell(self, row, size)

    def bytes_of(self, row: int) -> bytes:
        block, within = self._place(row)
        return self._files(block)[within].as_py()

    def _place(self, row: int) -> tuple[int, int]:
        block = int(self._starts.searchsorted(row, "right")) - 1
        return block, row - int(self._starts[block])

    def _files(self, block: int) -> pa.Array:
        return self.table.engine.cache.get(
            (self.key, "cells", block), lambda: cells.as_files(self.table.column(block, self.name))
        )

    def _sizes(self, block: int) -> np.ndarray:
        """-1 for a null. These outlast the cells, so each label's listing does not fetch again."""
        return self.table.engine.metadata.get(
            (self.key, "sizes", block),
            lambda: pc.binary_length(self._files(block)).fill_null(-1).to_numpy(),
        )


class _Cell(File):
    """Holds no bytes, as the kernel may keep a great many of these."""

    def __init__(self, files: CellFiles, row: int, size: int) -> None:
        self.identity = files.key  # its name tells it from the column's other cells
        self.modified_ns = files.table.origin.modified_ns
        self._files = files
        self._row = row
        self._size = size

    def content(self) -> Literal:
        return Literal(self._files.bytes_of(self._row))

    def size_nowait(self) -> int:
        return self._size

    def explain(self) -> dict[str, Any]:
        return {"kind": "cell", "column": self._files.name, "row": self._row, "size": self._size}


class LabelsFolder(Folder):
    def __init__(self, table: Table, name: str, label: str) -> None:
        self._table = table
        self._name = name
        self._label = label
        self._by_value = cells.group_by_label(table, label).rows
        classes = {str(n): text for n, text in enumerate(huggingface.class_names(table, label))}
        named = {classes.get(value, value): rows for value, rows in self._by_value.items()}
        # A class may be named like a number that has no name, and the two must not merge.
        self._rows = named if len(named) == len(self._by_value) else self._by_value
        self._classes = set(classes.values())

    def entries(self) -> Iterator[tuple[str, Node]]:
        return ((names.as_file_name(label), Folder()) for label in self._rows)

    def child(self, name: str) -> Node:
        if (label := names.from_file_name(name, self._rows)) is not None:
            rows = self._rows[label]
        elif name in self._by_value and name not in self._classes:
            rows = self._by_value[name]
        else:
            raise NoSuchPathError(f"no row has {names.unescape(name)!r} in column {self._label!r}")
        files = CellFiles(self._table, self._name, rows)
        return NumberedFolder(files, range(files.count) if len(rows) <= MOST_LISTED_FLAT else None)

    def explain(self) -> dict[str, Any]:
        return {"kind": f"cells by {self._label}", "labels": len(self._rows)}
