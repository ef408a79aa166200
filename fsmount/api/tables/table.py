"""A Parquet table, or a view of one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np
import pyarrow as pa

from fsmount.api.addresses import Address
from fsmount.api.errors import UsageError
from fsmount.api.per_process import PerProcess
from fsmount.api.tables.pinning import pin
from fsmount.api.training.decoder import Decoder
from fsmount.api.training.feed import Pieces, ahead
from fsmount.api.training.rows import RowSource
from fsmount.api.training.stacking import Stacking, survey
from fsmount.api.training.values import Batch, Row, decodings_of
from fsmount.names import split_view
from fsmount.paths.base import DatasetPath
from fsmount.paths.table_views import apply_view
from fsmount.store.drivers.parquet import exported
from fsmount.store.tables import table as engine
from fsmount.store.tables.images import Decoding
from fsmount.store.tables.table import BLOCK_BYTES, no_rows
from fsmount.store.tables.views.shuffle import Shuffled
from fsmount.store.tables.views.subsets import Columns, Picked, Rows

T = TypeVar("T")

_MOST_THREADS_AHEAD = 4
_MOST_BLOCKS_AHEAD = 8


class Table(RowSource):
    """Rows of a fixed set of parts: open it again to see those appended since.

    `fsmount.open` makes these. They pickle, and work in forked processes.
    """

    def __init__(self, address: Address, handle: PerProcess[engine.Table]) -> None:
        self._address = address
        self._handle = handle

    @property
    def schema(self) -> pa.Schema:
        return self._run(_public_schema).remove_metadata()

    @property
    def columns(self) -> tuple[str, ...]:
        return self._run(lambda table: tuple(table.names))

    def __len__(self) -> int:
        return self._run(lambda table: table.row_count)

    def __repr__(self) -> str:
        return f"<fsmount.Table {self._name()}: {', '.join(self.columns)}>"

    def view(self, view: str) -> "Table":
        """Apply table views, named as in the mount: `where_label_eq_3/cols_id+image`."""
        handle = self._handle
        for step in split_view(view):
            handle = PerProcess(apply_view, handle, step)
            self._address.run(handle.get)
        return Table(self._address.below(view), handle)

    def filter(self, predicate: Callable[[Row], object], columns: Sequence[str]) -> "Table":
        """The rows for which `predicate` is true. It is called now, with just these columns."""
        names = [columns] if isinstance(columns, str) else list(columns)
        tested = Table(self._address, PerProcess(Columns, self._handle, names))
        kept = np.fromiter((bool(predicate(row)) for row in tested.rows()), bool)
        bits = np.packbits(kept, bitorder="little").tobytes()
        return Table(self._address, PerProcess(Picked, self._handle, bits))

    def to_arrow(self) -> pa.Table:
        """All the rows in memory, with nothing decoded, as `data.arrow` has them."""
        rows = pa.concat_tables([self._no_rows(), *self._pieces(None, 0, range(len(self)))])
        categories = self._run(exported.all_categories)
        schema = exported.with_categories(self._run(_public_schema), categories)
        return exported.exported_rows(rows, schema, categories)

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Batch: ...

    @overload
    def __getitem__(self, index: SupportsIndex) -> Row: ...

    def __getitem__(self, index: Any) -> Row | Batch:
        """A row by its number; a batch by a slice or a list of numbers."""
        if isinstance(index, slice):
            return self._decoder.batch(self._take(np.arange(*index.indices(len(self)))))
        if isinstance(index, str | tuple):
            raise UsageError("a table's index is a row; for columns, use a view such as cols_a+b")
        taken = self._take(index if np.ndim(index) else [index])
        return self._decoder.batch(taken) if np.ndim(index) else self._decoder.rows(taken)[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Row]:
        """PyTorch's DataLoader fetches a sampler's batch with this."""
        return self._decoder.rows(self._take(rows))

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self, decodes=True)

    def _no_rows(self) -> pa.Table:
        return self._run(lambda table: no_rows(table.schema))

    def _take(self, rows: Sequence[int] | np.ndarray) -> pa.Table:
        numbers, count = np.asarray(rows), len(self)
        if not numbers.size:
            return self._no_rows()
        if numbers.ndim != 1 or not all(map(_is_integer, rows)):
            raise UsageError("rows are chosen by a number, a slice or a flat list of numbers")
        if (outside := numbers[(numbers < -count) | (numbers >= count)]).size:
            raise IndexError(f"{self._name()} has {count} rows, so there is no row {outside[0]}")
        return self._run(lambda t: t.take(numbers.astype(np.int64) % count, t.names))

    def _pieces(self, seed: int | None, epoch: int, rows: range) -> Pieces:
        def choose(table: engine.Table) -> tuple[engine.Table, engine.Table, list[int]]:
            ordered = table if seed is None else Shuffled(table, seed + epoch)
            chosen = Rows(ordered, rows)
            return ordered, chosen, np.flatnonzero(np.diff(chosen.starts())).tolist()

        def read(block: int) -> pa.Table:
            piece = chosen.read(block, chosen.names)
            start = rows.start + int(chosen.starts()[block])
            for name in chosen.names:
                ordered.release(start, start + len(piece), name)
            return piece

        ordered, chosen, blocks = self._run(choose)
        width = min(chosen.parallel_blocks, _MOST_THREADS_AHEAD) if chosen.origin.is_remote else 1
        # Deep enough for the next row group to be read while this one is being decoded.
        depth = min(chosen.engine.working_memory // (4 * BLOCK_BYTES), _MOST_BLOCKS_AHEAD)
        return ahead(lambda block: self._address.run(lambda: read(block)), blocks, width, depth)

    def _decodings(self) -> dict[str, Decoding]:
        return self._run(lambda t: t.remember("decodings", lambda: decodings_of(t)))

    def _stacking(self, name: str, decoding: Decoding | None, in_batches: bool) -> Stacking:
        def find(table: engine.Table) -> Stacking:
            look = functools.partial(survey, table, name, decoding, in_batches=in_batches)
            return table.remember(("stacking", name, decoding, in_batches), look)

        return self._run(find)

    def _column_names(self) -> Sequence[str]:
        return self.columns

    def _bytes_per_row(self) -> int:
        return self._run(lambda t: 1 + t.stored.estimate_bytes(t.names) // (1 + t.stored.row_count))

    def _name(self) -> str:
        return str(self._address)

    def _run(self, function: Callable[[engine.Table], T]) -> T:
        return self._address.run(lambda: function(self._handle.get()))


def _public_schema(table: engine.Table) -> pa.Schema:
    """Once read back, its extension types are those that the user's libraries have registered."""
    return pa.ipc.read_schema(exported.arrow_schema(table).serialize())


def _is_integer(value: Any) -> bool:
    return type(value) is int or np.asarray(value).dtype.kind in "iu"


def table_at(address: Address, path: PerProcess[DatasetPath]) -> Table:
    return Table(address, address.run(lambda: pin(path)))
