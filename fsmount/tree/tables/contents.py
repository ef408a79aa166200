"""A table, or a view of one, in each format."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from fsmount.errors import NoSuchPathError
from fsmount.formats.layout import Content, NotOfferedError
from fsmount.formats.registry import FORMATS, formats_with, is_listed
from fsmount.names import spell_size
from fsmount.paths.base import DatasetPath, Source
from fsmount.paths.tables import ColumnPath, TablePath
from fsmount.store.conventions.huggingface import class_names
from fsmount.store.drivers.lakes.table import LakeTable
from fsmount.store.drivers.parquet.table import StoredTable
from fsmount.tree.nodes import AppendFolder, Contents, File, Folder, Node, json_file
from fsmount.tree.tables.columns import ColumnContents
from fsmount.tree.tables.offers import Offers, require_fit
from fsmount.tree.tables.rendered import MeasuredFile, rendered_file


def contents_in_table(path: DatasetPath) -> Contents:
    if isinstance(path, TablePath):
        return _TableContents(path)
    return ColumnContents(path) if isinstance(path, ColumnPath) else Contents()


class _TableContents(Contents):
    source: Source
    hides_members = True

    def __init__(self, path: TablePath) -> None:
        self.source, self.table, self.suffixes = path.source, path.table, formats_with("render")
        self.modified_ns = path.table.origin.modified_ns
        self._path = path

    def entries(self) -> Iterator[tuple[str, Node]]:
        yield "info.json", self._info()
        for suffix in self._offers().listed:
            yield f"data.{suffix}", rendered_file(self.table, suffix)
        if self.source.options.can_write and self.table.is_folder:
            yield "append", Folder()

    def find(self, name: str) -> Node | None:
        stem, _, suffix = name.partition(".")
        if stem == "data" and suffix in self.suffixes:
            return None if self._is_stored(suffix) else self._file(suffix)
        if name == "append":
            return self._append()
        return self._info() if name == "info.json" else None

    def explain(self) -> dict[str, Any]:
        table = self.table
        return {
            "kind": "table",
            "source": min(table.origin.sources).url,
            "rows": table.row_count,
            "columns": [f"{field.name} ({field.type})" for field in table.schema],
            "decodes": f"about {spell_size(table.estimate_bytes(table.names))} at most",
        }

    def _append(self) -> Folder:
        if not (isinstance(self.table, StoredTable | LakeTable) and self.table.is_folder):
            raise NoSuchPathError("only a folder of parts takes new rows, not a file or a view")
        if not self.source.options.can_write:
            raise NoSuchPathError("mount it with the writable option to append rows")
        return AppendFolder(source=self.source, table=self.table)

    def _file(self, suffix: str) -> File:
        try:
            require_fit(self.table, suffix)
        except NotOfferedError as refusal:
            advice = f"; try {refusal.view}/data.{suffix}" if refusal.view else ""
            raise NoSuchPathError(f"{refusal}{advice}") from None
        return rendered_file(self.table, suffix)

    def _is_stored(self, suffix: str) -> bool:
        """A part, or any file among the parts, keeps its name."""
        return FORMATS[suffix].is_often_stored and self._path.member(f"data.{suffix}") is not None

    def _offers(self) -> Offers:
        wanted, stored = self._wanted_suffixes(), self._stored_suffixes()
        return Offers(self.table, wanted, stored, is_repeated=self._path.is_listed_twice)

    def _stored_suffixes(self) -> list[str]:
        return list(filter(self._is_stored, self.suffixes))

    def _wanted_suffixes(self) -> list[str]:
        return [s for s in self.suffixes if is_listed(s, self.source.options.formats)]

    def _info(self) -> File:
        def make(_: object) -> Content:
            return json_file(self._facts(), self.modified_ns).content()

        settings = self._wanted_suffixes(), self._stored_suffixes(), self._path.is_listed_twice
        return MeasuredFile(self.table, "text", make, repr(settings))

    def _facts(self) -> dict[str, Any]:
        table, stored = self.table, self.table.stored
        assert isinstance(stored, StoredTable | LakeTable)
        offers = self._offers()
        refused = {
            f"data.{suffix}": {"reason": str(refusal), "view": refusal.view}
            for suffix, refusal in offers.refused.items()
        }
        fields = table.schema
        schema = [{"name": f.name, "type": str(f.type), "nullable": f.nullable} for f in fields]
        for column in schema:
            if isinstance(stored, StoredTable) and (declared := table.declared.get(column["name"])):
                column[stored.declared_by.lower()] = asdict(declared)
            if classes := class_names(table, column["name"]):
                column["classes"] = classes
        return {
            "rows": table.row_count,
            "schema": schema,
            "formats": [
                f"data.{suffix}" for suffix in self.suffixes if suffix not in offers.refused
            ],
            "not_offered": refused,
            "notes": [*stored.notes, *offers.notes],
            **(stored.facts() if isinstance(stored, LakeTable) else _facts_of_parts(stored)),
        }


def _facts_of_parts(stored: StoredTable) -> dict[str, Any]:
    parts = [
        {
            "name": stored.relative(part.object_key) or part.location.url.rpartition("/")[2],
            "rows": sum(part.group_rows),
            "row_groups": len(part.group_rows),
            "bytes": part.stat.size,
        }
        for part in stored.parts
    ]
    return {"partitioned_by": stored.partition_names, "parts": parts}
