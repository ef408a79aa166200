"""Copying a table as a folder of Parquet parts, each a run of its rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from fsmount.store.arrays.blocks import Extents
from fsmount.store.drivers.blueprint import Choices
from fsmount.store.drivers.parquet import exported
from fsmount.store.drivers.parquet.discovery import MOST_PARTS
from fsmount.store.errors import ViewError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.location import derive_key
from fsmount.store.tables.declared import SCHEMA_KEY, dump_schema
from fsmount.store.tables.table import MOST_BLOCK_ROWS, PART_BYTES, Table, no_rows
from fsmount.store.writing.bulk.site import Site
from fsmount.store.writing.tables.parts import GROUP_BYTES, PartWriter

_CODECS = {"zstd": range(1, 23), "snappy": None, "gzip": range(1, 10), "none": None}
# Parquet has no metadata to write last. A part that no reader accepts does that job instead.
_BLOCKER = "part--unfinished.parquet"
_BLOCKER_TEXT = b"An fsmount copy to this folder has not finished. Run it again to resume.\n"

Division = list[tuple[int, int, int]]
"""For the one stage: rows in a part, rows in a row group, and bytes in a row."""


@dataclass(frozen=True)
class TableLayout:
    codec: str
    level: int | None
    group_rows: int | None
    part_rows: int | None

    @classmethod
    def of(cls, choices: Choices) -> "TableLayout":
        choices.refuse("Parquet", "levels")
        rows = _rows(choices.chunks, "chunks"), _rows(choices.shards, "shards")
        return cls(*choices.codec_among(_CODECS), *rows)


class TableCopy:
    def __init__(self, table: Table, store: KeyValueStore, layout: TableLayout) -> None:
        self.origin, self.engine = table.origin, table.engine
        # An earlier release's unfinished parts lack what these columns mean.
        self.fingerprint = derive_key(table.key, layout, *["meant"] * exported.means_more(table))
        self.locations = [store.location()]
        self._table, self._store, self._layout = table, store, layout

    def divide(self) -> Division:
        table, layout = self._table, self._layout
        first = next(table.batches(), None)
        estimate = table.stored.estimate_bytes(table.names) // max(1, table.stored.row_count)
        row_bytes = 1 + max(first.nbytes // len(first) if first else 0, estimate)
        usual = max(1, min(GROUP_BYTES // row_bytes, MOST_BLOCK_ROWS))
        group_rows = layout.group_rows or usual
        part_bytes = min(PART_BYTES, self.engine.working_memory)
        groups = max(part_bytes // row_bytes // group_rows, 1)
        part_rows = layout.part_rows or max(groups * group_rows, table.row_count // MOST_PARTS + 1)
        if table.row_count > part_rows * MOST_PARTS:
            raise ViewError(f"shards of {part_rows} rows would make over {MOST_PARTS:,} parts")
        return [(part_rows, group_rows, row_bytes)]

    def pieces(self, division: Division, stage: int) -> Iterator[int]:
        """A table without rows still gets a part, for its schema."""
        (part_rows, _, row_bytes), count = division[stage], self._table.row_count
        return (row_bytes * min(part_rows, count - at) for at in range(0, count or 1, part_rows))

    def begin(self, site: Site) -> None:
        self._store.write(_BLOCKER, _BLOCKER_TEXT)
        site.clear(sparing=_BLOCKER)

    def copy(
        self, division: Division, stage: int, number: int, *, before_writing: Callable[[], None]
    ) -> None:
        table, (part_rows, group_rows, _) = self._table, division[stage]
        start, stop = number * part_rows, min(table.row_count, (number + 1) * part_rows)
        rows = table.slice(start, stop, table.names) if stop else no_rows(table.schema)
        declared = {name: table.declared[name] for name in table.names if name in table.declared}
        notes = {SCHEMA_KEY: dump_schema(declared)} if declared else {}
        codec = {"compression": self._layout.codec, "compression_level": self._layout.level}
        categories = exported.first_categories(table)
        schema = exported.with_categories(exported.parquet_schema(table, table.names), categories)
        schema = schema.with_metadata((schema.metadata or {}) | notes)
        group_bytes = max(rows.nbytes, 1) * 2  # so that groups are cut by rows alone
        part = PartWriter(schema, group_rows, group_bytes, categories=categories, **codec)
        part.add(rows)
        data = part.finish()
        before_writing()
        self._store.write(f"part-{number:05}.parquet", data)

    def publish(self) -> None:
        self._store.delete(_BLOCKER)


def _rows(given: Extents | None, what: str) -> int | None:
    if given is not None and (isinstance(given, Mapping) or len(given) != 1 or given[0] < 1):
        raise ViewError(f"{what}: for a table, give one number of rows")
    return given[0] if given else None
