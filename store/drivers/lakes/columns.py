"""Finding a table's columns in a file that was written under an earlier schema."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.tables.values import bare, is_list

_FIELD_ID = b"PARQUET:field_id"


@dataclass(frozen=True)
class Column:
    """A column, or a field within one."""

    field: pa.Field
    id: int | None = None
    stored_names: tuple[str, ...] = ()
    """What it is called among fields that have no id, or if it has none itself."""
    children: tuple["Column", ...] = ()
    """A struct's members, a list's element, or a map's key and value."""
    default: pa.Array | None = None
    """The one value of the rows that were written before it was added."""

    def find_in(self, fields: Iterable[pa.Field]) -> pa.Field | None:
        named = {}
        for field in fields:
            if self.id is None or id_of(field) is None:
                named[field.name] = field
            elif id_of(field) == self.id:
                return field
        if self.id is None:  # Delta's names ignore case
            named = {name.lower(): field for name, field in named.items()} | named
            names = (*self.stored_names, *map(str.lower, self.stored_names))
        else:
            names = self.stored_names
        return next((named[name] for name in names if name in named), None)

    def filled(self, rows: int) -> pa.Array:
        """For a file that lacks it."""
        if self.default is None:
            return pa.nulls(rows, self.field.type)
        return repeated(self.default, rows)

    def conform(self, values: pa.Array) -> pa.Array:
        """Stored values in today's type. Raises `pa.ArrowException` if they are of another kind."""
        kind = self.field.type
        if types.is_null(values.type) or types.is_null(kind):
            return pa.nulls(len(values), kind)
        if not types.is_nested(kind):
            return _convert(values, kind)
        values = bare(values)
        if types.is_struct(kind) and types.is_struct(values.type):
            members = [child._member_of(values) for child in self.children]
            return pa.StructArray.from_arrays(members, fields=list(kind), mask=values.is_null())
        if types.is_map(kind) and types.is_map(values.type):
            offsets, entries = _flatten(values.view(pa.list_(values.type.field(0))))
            keys, items = (c.conform(entries.field(n)) for n, c in enumerate(self.children))
            return pa.MapArray.from_arrays(offsets, keys, items, kind, mask=values.is_null())
        if types.is_list(kind) and is_list(values.type):
            offsets, items = _flatten(values)
            items = self.children[0].conform(items)
            return pa.ListArray.from_arrays(offsets, items, kind, mask=values.is_null())
        raise pa.ArrowTypeError(f"it is stored as {values.type}")

    def _member_of(self, struct: pa.StructArray) -> pa.Array:
        stored = self.find_in(struct.type)
        return self.conform(struct.field(stored.name)) if stored else self.filled(len(struct))


def struct_of(children: Sequence[Column]) -> pa.DataType:
    return pa.struct(child.field for child in children)


def id_of(field: pa.Field) -> int | None:
    number = int((field.metadata or {}).get(_FIELD_ID, -1))
    return number if number >= 0 else None


def repeated(value: pa.Array, rows: int) -> pa.Array:
    return value.take(np.zeros(rows, np.int8))


def _flatten(lists: pa.Array) -> tuple[pa.Array, pa.Array]:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return pa.array(np.append(0, np.cumsum(lengths)), pa.int32()), lists.flatten()


def _convert(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if values.type == kind:
        return values
    # Both formats' readers drop the digits that a file has beyond its table's microseconds.
    is_time = types.is_timestamp(kind) and types.is_timestamp(values.type)
    return bare(values).cast(options=pc.CastOptions(kind, allow_time_truncate=is_time))
