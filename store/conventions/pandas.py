"""What pandas notes in a schema: a frame's index, and the types that Parquet lacks."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow import types

from fsmount.store.tables.logical.periods import Period

KEY = b"pandas"
UNNAMED_INDEX = "__index_level_0__"


@dataclass(frozen=True)
class RangeIndex:
    """pandas stores no column for one of these."""

    name: str | None
    labels: range
    level: int | None = None
    """Its place in a MultiIndex."""

    def column_among(self, names: Collection[str]) -> str:
        """As pyarrow would have named it."""
        is_free = self.name is not None and self.name not in names
        return str(self.name) if is_free else f"__index_level_{self.level or 0}__"

    def only_counts_rows(self, rows_before: int = 0) -> bool:
        counts = (range(n, n + len(self.labels)) for n in (0, rows_before))
        return self.name is None and self.level is None and self.labels in counts


class Frame:
    """Notes that are absent or malformed say nothing."""

    def __init__(self, metadata: Mapping[bytes, bytes] | None) -> None:
        try:
            self._document = dict(json.loads((metadata or {})[KEY]))
            self._index: list[Any] = list(self._document["index_columns"])
            self._columns: dict[str, dict[str, Any]] = {
                column.get("field_name", column["name"]): column
                for column in self._document["columns"]
            }
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            self._document, self._index, self._columns = {}, [], {}

    @property
    def range_indexes(self) -> list[RangeIndex]:
        found = []
        for place, noted in enumerate(self._index):
            match noted:
                case {"kind": "range", "start": int(start), "stop": int(stop), "step": int(step)}:
                    name = None if noted.get("name") is None else str(noted["name"])
                    level = place if len(self._index) > 1 else None
                    if step and max(map(abs, (start, stop, step, stop - start))) < 2**63:
                        found.append(RangeIndex(name, range(start, stop, step), level))
        return found

    def is_ordered(self, name: str) -> bool:
        """Of a categorical."""
        details = self._columns.get(name, {}).get("metadata")
        return isinstance(details, dict) and details.get("ordered") is True

    def pandas_type(self, name: str) -> str:
        return str(self._columns.get(name, {}).get("pandas_type", ""))

    def dtype(self, name: str) -> str:
        """As pandas names it, and `str` for any text."""
        dtype = str(self._columns.get(name, {}).get("numpy_type", ""))
        if self.pandas_type(name) == "categorical":  # NumPy's type is that of its codes
            return "category"
        return "str" if self.pandas_type(name) == "unicode" or dtype.startswith("str") else dtype

    def meant_type(self, field: pa.Field) -> pa.DataType:
        """For writers that store no Arrow schema, such as fastparquet."""
        kind, dtype = field.type, self.dtype(field.name)
        if types.is_int64(kind) and (match := re.fullmatch(r"period\[(.+)\]", dtype)):
            return Period(kind, match[1])
        if match := re.fullmatch(r"timedelta64\[(s|ms|us|ns)\]", dtype):
            if types.is_time64(kind):
                return pa.duration(kind.unit)
            if types.is_int64(kind):
                return pa.duration(match[1])
        return kind

    def with_index_column(self, column: str, index: RangeIndex) -> dict[bytes, bytes]:
        """The notes as they would be had the range index been stored."""
        dtypes = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
        columns = [*self._columns.values(), {"name": index.name, "field_name": column, **dtypes}]
        levels = [column if n == (index.level or 0) else old for n, old in enumerate(self._index)]
        return self._dump(index_columns=levels, columns=columns)

    def for_columns(self, unchanged: Collection[str], *, are_all: bool) -> dict[bytes, bytes]:
        """Notes that hold for any rows of these columns."""
        columns = [column for name, column in self._columns.items() if name in unchanged]
        index = [name for name in self._index if isinstance(name, str) and name in unchanged]
        # They turn every column's name into a number or a tuple, which fails for a foreign one.
        are_ours = are_all and len(columns) == len(unchanged)
        levels = self._document.get("column_indexes", []) if are_ours else []
        return self._dump(index_columns=index, columns=columns, column_indexes=levels)

    def _dump(self, **changes: Any) -> dict[bytes, bytes]:
        return {KEY: json.dumps(self._document | changes).encode()} if self._document else {}
