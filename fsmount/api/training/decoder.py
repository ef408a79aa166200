"""Making rows and batches in which each column always has the same type."""

import abc
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fsmount.api.errors import DataError, UsageError
from fsmount.api.training.stacking import Stacking
from fsmount.api.training.values import (
    BadCellError,
    Batch,
    Row,
    Values,
    blame,
    is_numeric,
    objects,
    stack,
    values_of,
)
from fsmount.store.tables.images import Decoding
from fsmount.store.tables.table import whole


class Decodable(abc.ABC):
    @abc.abstractmethod
    def _decodings(self) -> dict[str, Decoding]:
        """For the columns that hold images or ndarrays."""

    @abc.abstractmethod
    def _stacking(self, name: str, decoding: Decoding | None, in_batches: bool) -> Stacking: ...

    @abc.abstractmethod
    def _column_names(self) -> Sequence[str]: ...

    @abc.abstractmethod
    def _name(self) -> str: ...


class Decoder:
    def __init__(self, source: Decodable, decodes: bool) -> None:
        self._source = source
        self._decodings = source._decodings() if decodes else {}
        self._depths: dict[tuple[str, bool], int] = {}

    def settle(self, *, in_batches: bool) -> None:
        """Survey the columns now, rather than once in each process that gets a copy."""
        for name in self._source._column_names():
            self._depth(name, in_batches)

    def rows(self, fetched: pa.Table) -> list[Row]:
        return _as_rows(self._columns(fetched, in_batches=False))

    def batch(self, fetched: pa.Table) -> Batch:
        columns = self._columns(fetched, in_batches=True)
        return {name: self._stacked(fetched, name, values) for name, values in columns.items()}

    def transformed_batch(self, fetched: pa.Table, transform: Callable[[Row], Any]) -> Batch:
        """Values that the transform only passes on stack as their column does."""
        given = {name: [*values] for name, values in self._columns(fetched, False).items()}
        batch = {}
        for key, values in _as_columns(list(map(transform, _as_rows(given)))).items():
            # There is only one True, so another name for it proves nothing.
            names = [key] if isinstance(values[0], np.bool_) else [key, *given]
            same = (n for n in names if n in given and all(map(operator.is_, given[n], values)))
            name = next(same, None)
            batch[key] = stack(values) if name is None else self._stacked(fetched, name, values)
        return batch

    def _depth(self, name: str, in_batches: bool) -> int:
        if (key := (name, in_batches)) not in self._depths:
            decoding = self._decodings.get(name)
            self._depths[key] = self._source._stacking(name, decoding, in_batches).depth
        return self._depths[key]

    def _columns(self, fetched: pa.Table, in_batches: bool) -> dict[str, Values]:
        columns = {}
        for name, column in zip(fetched.column_names, fetched.columns, strict=True):
            decoding = self._decodings.get(name)
            try:
                columns[name] = values_of(whole(column), decoding, self._depth(name, in_batches))
            except BadCellError:
                problem = blame(fetched, name, decoding)
                raise DataError(f"{self._source._name()}: column {name!r}, {problem}") from None
        return columns

    def _stacked(self, fetched: pa.Table, name: str, values: Values) -> np.ndarray:
        if self._depth(name, True):
            return objects(values)
        stacked = stack(values)
        is_one_array = name in self._decodings or is_numeric(fetched[name].type)
        if is_one_array and stacked.dtype == object and len(stacked):
            raise DataError(
                f"{self._source._name()}: column {name!r} has a null or another shape here, unlike "
                "its first rows, so this batch cannot be one array as the others are; "
                "make its values alike in a transform, or read single rows"
            )
        return stacked


def _as_rows(columns: Mapping[str, Values]) -> list[Row]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _as_columns(rows: Sequence[Any]) -> dict[str, list[Any]]:
    """Of the rows that a transform returned."""
    for row in rows:
        if not isinstance(row, Mapping):
            raise UsageError(f"for batches, a transform returns a dict, not {type(row).__name__}")
        if row.keys() != rows[0].keys():
            raise UsageError(f"the transform returned the keys {[*rows[0]]}, then {[*row]}")
    return {name: [row[name] for row in rows] for name in rows[0]}
