"""The columns that a file of new rows is read into, which are not quite the table's own."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from fsmount.store.conventions import hive
from fsmount.store.drivers.parquet.table import StoredTable
from fsmount.store.tables.table import Table
from fsmount.store.tables.text import as_text
from fsmount.store.writing.tables import fitting
from fsmount.store.writing.tables.fitting import MisfitError


class Target:
    def __init__(self, table: Table, fields: Mapping[str, pa.Field]) -> None:
        """`fields` are read in place of the table's."""
        self.engine = table.engine
        self._enclosing: dict[str, hive.PartitionColumn] = {}
        partitions = {}
        if isinstance(table, StoredTable):
            self._enclosing = table.enclosing_partitions()
            partitions = self._enclosing | table.partitions
        self.optional = [name for name in self._enclosing if name not in table.names]
        """If the table is one partition of a larger one, rows may still say which."""
        self.guessed = {name: c for name, c in partitions.items() if not c.hints.type}
        """The columns whose type only the names of folders suggest."""
        own = {field.name: field for field in table.schema} | dict(fields)
        for name, column in partitions.items():
            if name in self.guessed or name in self.optional:
                own[name] = pa.field(name, pa.string() if column.holds_text else column.type)
        self.schema = pa.schema(own.values())
        self.names: list[str] = self.schema.names

    def check_names(self, given: list[str]) -> None:
        absent = [name for name in self.optional if name not in given]
        fitting.check_names([*given, *absent], self.names)

    def check_spellings(self, name: str, texts: pa.Array) -> None:
        if (column := self.guessed.get(name)) and not column.holds_text:
            for text in pc.unique(texts).drop_null().to_pylist():
                if changed := column.altered(text):
                    raise MisfitError(
                        f"column {name!r}: {text!r:.60} would become {changed:.60}, as its folders "
                        f"pass for numbers; if it is that number, write it so, and if it is text, "
                        "write the table again with the column in its parts too"
                    )

    def check_partition(self, name: str, values: pa.Array) -> None:
        if column := self._enclosing.get(name):
            (spelled,) = column.spellings
            own = hive.text_of(column.value(spelled))
            if others := [text for text in pc.unique(as_text(values)).to_pylist() if text != own]:
                raise MisfitError(
                    f"column {name!r} has {others[0]!r:.60}, but this folder is {name}={spelled}; "
                    "append to the whole table, which puts each row in its partition"
                )
