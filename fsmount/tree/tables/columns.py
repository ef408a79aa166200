"""A column as cells and, where its values make one, as an array."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from fsmount import names
from fsmount.errors import NoSuchPathError
from fsmount.formats.registry import formats_with
from fsmount.paths.tables import ColumnPath
from fsmount.store.tables.cells import require_label_type
from fsmount.store.tables.columns import NoArrayError, ValidArray, survey
from fsmount.tree.arrays.contents import ArrayContents
from fsmount.tree.nodes import Contents, File, Folder, Node, json_file
from fsmount.tree.numbered import NumberedFolder
from fsmount.tree.tables.cells import CellFiles, LabelsFolder

_VALID = "valid.npy"


class ColumnContents(Contents):
    def __init__(self, path: ColumnPath) -> None:
        self._source, self._table, self._name = path.source, path.table, path.name
        self._path, self.suffixes = path, formats_with("layout")

    def entries(self) -> Iterator[tuple[str, Node]]:
        if refusal := self._refusal():
            yield "info.json", self._info_without_array(refusal)
        else:
            yield from self._array().entries()
        if valid := self._valid():
            yield _VALID, valid
        yield "cells", Folder()

    def lists_folder(self, name: str) -> bool:
        """These read rows before they can be entered."""
        return name == "cells" or bool(self._label_in(name))

    def find(self, name: str) -> Node | None:
        if name == "cells":
            return NumberedFolder(CellFiles(self._table, self._name))
        if label := self._label_in(name):
            return LabelsFolder(self._table, self._name, label.name)
        if name == _VALID:
            if valid := self._valid():
                return valid
            raise NoSuchPathError(f"column {self._name!r} has no nulls that need a mask")
        if name == "info.json" and (refusal := self._refusal()):
            return self._info_without_array(refusal)
        return self._array().find(name)

    def explain(self) -> dict[str, Any]:
        facts = {"kind": "column", "type": str(self._table.field(self._name).type)}
        refusal = self._refusal()
        return facts | {"no array": str(refusal)} if refusal else self._array().explain() | facts

    def _label_in(self, name: str) -> pa.Field | None:
        if (text := name.removeprefix("by_")) == name:
            return None
        label = self._table.field(text if text in self._table.names else names.unescape(text))
        require_label_type(label)
        return label

    def _array(self) -> ArrayContents:
        return ArrayContents(self._source, self._path.array)

    def _refusal(self) -> NoArrayError | None:
        try:
            survey(self._table, self._name)
        except NoArrayError as refusal:
            return refusal
        return None

    def _valid(self) -> Node | None:
        with contextlib.suppress(NoArrayError):
            if (form := survey(self._table, self._name)).needs_mask:
                array = ValidArray(self._table, self._name, form)
                return ArrayContents(self._source, array).find("data.npy")
        return None

    def _info_without_array(self, refusal: NoArrayError) -> File:
        table = self._table
        facts = {"type": str(table.field(self._name).type), "rows": table.row_count, "formats": []}
        document = facts | {"not_offered": {"data.npy": {"reason": str(refusal), "view": None}}}
        return json_file(document, table.origin.modified_ns)
