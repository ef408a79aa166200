"""Changing the types and values that lie inside lists, structs and maps."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.tables.logical.spans import Interval, pack_intervals
from fsmount.store.tables.logical.variant import Variant, unshredded


def with_members(kind: pa.DataType, change: Callable[[pa.Field], pa.Field]) -> pa.DataType:
    """`change` is called on each member, in order. A list view becomes a list."""
    if types.is_struct(kind):
        return pa.struct(list(map(change, kind)))
    if types.is_map(kind):
        return pa.map_(change(kind.key_field), change(kind.item_field), kind.keys_sorted)
    if types.is_fixed_size_list(kind):
        return pa.list_(change(kind.value_field), kind.list_size)
    if types.is_list(kind) or types.is_list_view(kind):
        return pa.list_(change(kind.value_field))
    if types.is_large_list(kind) or types.is_large_list_view(kind):
        return pa.large_list(change(kind.value_field))
    return kind


def retyped(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """The same values in a type of the same structure. Arrow's cast of a list view is invalid."""
    if values.type == kind:
        return values
    if isinstance(values, pa.ExtensionArray):
        if isinstance(values.type, Interval) and types.is_interval(kind):
            return values.type.plain(values.storage)
        return retyped(values.storage, kind)
    if isinstance(kind, Interval) and types.is_interval(values.type):
        return kind.wrap_array(pack_intervals(values))
    if isinstance(kind, Variant) and values.type != kind.storage_type:
        return kind.wrap_array(unshredded(values))
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(retyped(values, kind.storage_type))
    if types.is_nested(kind):
        return _rebuilt(values, kind, retyped)
    is_span = [types.is_time64(k) or types.is_duration(k) for k in (values.type, kind)]
    if all(is_span) and values.type.unit == kind.unit:
        return values.view(kind)
    return values.cast(kind)


def map_leaves(values: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """`change` keeps the type. It is called once for each of Parquet's columns, in order."""
    if isinstance(values, pa.ExtensionArray):
        return values.type.wrap_array(map_leaves(values.storage, change))
    if not types.is_nested(values.type):
        return change(values)
    return _rebuilt(values, values.type, lambda member, _: map_leaves(member, change))


def _rebuilt(
    values: pa.Array, kind: pa.DataType, convert: Callable[[pa.Array, pa.DataType], pa.Array]
) -> pa.Array:
    is_null = values.is_null()
    if types.is_struct(kind):
        members = [convert(values.field(n), field.type) for n, field in enumerate(kind)]
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=is_null)
    if types.is_map(kind):
        entries = values.view(pa.list_(values.type.field(0)))
        return _rebuilt(entries, pa.list_(kind.field(0)), convert).view(kind)
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    items = convert(values.flatten(), kind.value_type)
    return pa.LargeListArray.from_arrays(
        np.append(0, np.cumsum(lengths)), items, pa.large_list(kind.value_field), mask=is_null
    ).cast(kind)
