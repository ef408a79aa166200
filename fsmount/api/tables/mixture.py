"""Several tables read as one, each with a set share of the rows."""

import functools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import pyarrow as pa

from fsmount.api.errors import UsageError
from fsmount.api.tables.table import Table
from fsmount.api.training.feed import Cursor, Pieces, whole_number
from fsmount.api.training.rows import RowSource
from fsmount.api.training.stacking import Stacking
from fsmount.store.conventions.huggingface import class_names
from fsmount.store.tables.images import Decoding
from fsmount.store.tables.table import BLOCK_BYTES

_MOST_PIECE_ROWS = 4096


class Mixture(RowSource):
    """What `fsmount.mix` returns. Its length is that of one epoch."""

    def __init__(self, tables: Sequence[Table], quotas: Sequence[int]) -> None:
        self._tables = tables
        self._quotas = quotas
        """How many rows each table gives to an epoch."""
        self._names = list(tables[0].columns)

    def __len__(self) -> int:
        return sum(self._quotas)

    def __repr__(self) -> str:
        return f"<fsmount.Mixture of {len(self)} rows: {self._name()}>"

    def _pieces(self, seed: int | None, epoch: int, rows: range) -> Pieces:
        counts = list(zip(self._counts(rows.start), self._counts(rows.stop), strict=True))
        cursors = [
            Cursor(_repeated(table, seed, epoch * quota + start, epoch * quota + stop), start)
            for table, quota, (start, stop) in zip(self._tables, self._quotas, counts, strict=True)
        ]
        step = max(1, min(_MOST_PIECE_ROWS, BLOCK_BYTES // self._bytes_per_row()))
        for start in range(rows.start, rows.stop, step):
            end = min(start + step, rows.stop)
            edges = np.array([self._counts(n) for n in range(start, end + 1)])
            taken = [
                cursor.take(range(first, stop)).select(self._names)
                for cursor, first, stop in zip(cursors, edges[0], edges[-1], strict=True)
                if first < stop
            ]
            owners = np.diff(edges, axis=0).argmax(axis=1)
            places = np.argsort(np.argsort(owners, kind="stable"))
            yield pa.concat_tables(taken, promote_options="default").take(places)

    def _counts(self, rows: int) -> list[int]:
        """How many of an epoch's first `rows` come from each table. They are spread evenly."""
        counts, total = [], len(self)
        for quota in self._quotas:
            counts.append((2 * rows * quota + total) // (2 * total))
            rows, total = rows - counts[-1], total - quota
        return counts

    def _decodings(self) -> dict[str, Decoding]:
        """The first table that decodes a column says how."""
        return {n: how for table in self._tables[::-1] for n, how in table._decodings().items()}

    def _stacking(self, name: str, decoding: Decoding | None, in_batches: bool) -> Stacking:
        each = (table._stacking(name, decoding, in_batches) for table in self._tables)
        return functools.reduce(operator.or_, each)

    def _column_names(self) -> Sequence[str]:
        return self._names

    def _bytes_per_row(self) -> int:
        return max(table._bytes_per_row() for table in self._tables)

    def _name(self) -> str:
        return " + ".join(table._name() for table in self._tables)


def mix(tables: Sequence[Table], weights: Sequence[float], *, rows: int | None = None) -> Mixture:
    """Epochs of `rows` rows, to which the tables contribute in proportion to `weights`.

    A table goes on where the last epoch left it, and starts again when it runs out.
    By default an epoch has as many rows as the tables together.
    """
    if not tables or len(tables) != len(weights) or not all(isinstance(t, Table) for t in tables):
        raise UsageError("mix takes a list of tables and one weight for each")
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UsageError(f"weights are finite, not negative and not all 0, unlike {list(weights)}")
    for table, weight in zip(tables, weights, strict=True):
        _check_columns(table, tables[0])
        if weight and not len(table):
            raise UsageError(f"{table._name()} has no rows to mix")
    rows = sum(map(len, tables)) if rows is None else whole_number("rows", rows, 1)
    quotas = _apportion(rows, [Fraction(float(weight)) for weight in weights])
    for table, weight, quota in zip(tables, weights, quotas, strict=True):
        if weight and not quota:
            raise UsageError(f"{table._name()} would get none of an epoch's {rows} rows")
    return Mixture([t for t, q in zip(tables, quotas, strict=True) if q], [q for q in quotas if q])


def _apportion(rows: int, weights: Sequence[Fraction]) -> list[int]:
    exact = [rows * weight / sum(weights) for weight in weights]
    quotas = [math.floor(amount) for amount in exact]
    by_remainder = sorted(range(len(exact)), key=lambda n: quotas[n] - exact[n])
    for number in by_remainder[: rows - sum(quotas)]:
        quotas[number] += 1
    return quotas


def _check_columns(table: Table, first: Table) -> None:
    ours, theirs = (
        {field.name: field.type for field in t._no_rows().schema} for t in (table, first)
    )
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise UsageError(
                f"column {name!r} is {theirs.get(name, 'absent')} in {first._name()}, "
                f"but {ours.get(name, 'absent')} in {table._name()}"
            )
        classes = [t._run(functools.partial(class_names, name=name)) for t in (table, first)]
        if any(mine != other for mine, other in zip(*classes, strict=False)):
            raise UsageError(
                f"the numbers in column {name!r} stand for other classes in {table._name()} than "
                f"in {first._name()}; give them the same ClassLabel, or drop the column"
            )


def _repeated(table: Table, seed: int | None, start: int, stop: int) -> Pieces:
    """Rows of the table's own epochs, laid end to end."""
    length = len(table)
    while start < stop:
        epoch, first = divmod(start, length)
        rows = range(first, min(length, first + stop - start))
        yield from table._pieces(seed, epoch, rows)
        start += len(rows)
