"""How far a column's values stack into arrays. It is settled once, so that all batches agree."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.runtime.engine import MIB
from fsmount.store.tables import cells
from fsmount.store.tables.images import Decoding
from fsmount.store.tables.table import Table
from fsmount.store.tables.values import bare_type, is_list

MOST_LOCAL_BYTES_READ, MOST_REMOTE_BYTES_READ = 256 * MIB, 32 * MIB


@dataclass(frozen=True)
class Stacking:
    depth: int = 0
    """How many outer axes of a batch are arrays of objects. With 0 it is all one array."""
    sizes: Mapping[int, object] = field(default_factory=dict)
    """By level, where the type leaves it open: a list's length, or a cell's shape and dtype."""

    def __or__(self, other: "Stacking") -> "Stacking":
        differ = any(other.sizes.get(level, size) != size for level, size in self.sizes.items())
        return Stacking(max(self.depth, other.depth, int(differ)), {**self.sizes, **other.sizes})


def survey(table: Table, name: str, decoding: Decoding | None, *, in_batches: bool) -> Stacking:
    """Reads only what the schema and the statistics leave open, and of a large column a part.

    Single rows never stack with one another, so for them less is open.
    """
    lists, leaf = _levels_of(table.field(name).type)
    declared = table.declared.get(name)
    found = Stacking()
    open_levels = [level for level, kind in enumerate(lists) if not types.is_fixed_size_list(kind)]
    if decoding and declared and declared.shape and None not in declared.shape:
        found = Stacking(0, {len(lists): (declared.shape, declared.numpy_dtype)})
    elif decoding:
        open_levels.append(len(lists))
    has_no_nan = bool(decoding) or types.is_integer(leaf) or types.is_boolean(leaf)
    minds_nulls = has_no_nan and _may_have_nulls(table, name)
    deepest, shallowest = len(lists) + bool(decoding or minds_nulls), 0 if in_batches else 1
    if deepest <= shallowest:
        return found
    is_open = any(level >= shallowest for level in open_levels)
    for block in _blocks_to_read(table, name, is_open, is_bulky=bool(lists or decoding)):
        found |= _survey_values(table.column(block, name), decoding, has_no_nan)
        if found.depth >= deepest:
            break
    if lists and not (found.depth or decoding) and _has_uneven_groups(table, name):
        return found | Stacking(1)
    return found


def _levels_of(kind: pa.DataType) -> tuple[list[pa.DataType], pa.DataType]:
    lists = []
    while is_list(stored := bare_type(kind)):
        lists.append(stored)
        kind = stored.value_type
    return lists, kind


def _is_small(table: Table, name: str) -> bool:
    return table.estimate_decoded_bytes([name]) <= _most_bytes(table)


def _most_bytes(table: Table) -> int:
    return MOST_REMOTE_BYTES_READ if table.origin.is_remote else MOST_LOCAL_BYTES_READ


def _may_have_nulls(table: Table, name: str) -> bool:
    def look() -> bool:
        return any(stored.bounds(n, name).may_have_nulls for n in range(stored.block_count))

    stored = table.stored
    return stored.remember(("may have nulls", name), look)


def _blocks_to_read(table: Table, name: str, is_open: bool, *, is_bulky: bool) -> Iterator[int]:
    def filled(blocks: Iterable[int]) -> Iterator[int]:
        return filter(table.rows_in, blocks)

    everything = range(table.block_count)
    if is_open and _is_small(table, name):
        yield from filled(everything)
        return
    if is_open:
        yield from itertools.islice(filled(everything), 1)
    if _may_have_nulls(table, name):
        doubtful = filled(n for n in everything if table.bounds(n, name).may_have_nulls)
        block_bytes = 1 + table.estimate_decoded_bytes([name]) // max(table.block_count, 1)
        most = math.ceil(_most_bytes(table) / block_bytes)
        yield from itertools.islice(doubtful, most if is_bulky else None)


def _has_uneven_groups(table: Table, name: str) -> bool:
    """Footers count each row group's values, which gives away nearly any odd list unread."""
    if _is_small(table, name):
        return False
    counts = {table.bounds(block, name).values_per_row for block in range(table.block_count)}
    known = [count for count in counts if count is not None]
    return len(known) > 1 or any(count % 1 for count in known)


def _survey_values(values: pa.Array, decoding: Decoding | None, has_no_nan: bool) -> Stacking:
    depth, sizes = 0, dict[int, object]()
    edges: list[np.ndarray] = []
    while is_list(bare_type(values.type)):
        values = values.storage if isinstance(values, pa.ExtensionArray) else values
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        if values.null_count:
            depth = len(edges) + 1
        elif len(values) and not types.is_fixed_size_list(values.type):
            sizes[len(edges)] = int(lengths[0])
            depth = max(depth, _depth_for(np.flatnonzero(np.diff(lengths)), edges))
        edges.append(np.cumsum(lengths))
        values = values.flatten()
    if has_no_nan and values.null_count:
        depth = len(edges) + 1
    elif decoding and (forms := _forms_of(values, decoding)):
        sizes[len(edges)] = forms[0]
        changes = np.flatnonzero([left != right for left, right in itertools.pairwise(forms)])
        depth = max(depth, _depth_for(changes, edges))
    return Stacking(depth, sizes)


def _forms_of(values: pa.Array, decoding: Decoding) -> list[object]:
    """A damaged cell is reported when its row is read, so here it passes for its neighbour."""
    forms: list[object] = []
    for cell in cells.as_files(values).to_pylist():
        try:
            forms.append(cells.form_of(cell, decoding))
        except ValueError:
            forms.append(forms[-1] if forms else None)
    first = next(filter(None, forms), None)
    return [form or first for form in forms] if first else []


def _depth_for(changes: np.ndarray, edges: list[np.ndarray]) -> int:
    """The items at `changes` differ from the next, so no list that holds both can be one array."""
    left, right = changes, changes + 1
    for level in reversed(range(len(edges))):
        left, right = (edges[level].searchsorted(items, "right") for items in (left, right))
        if (left == right).any():
            return level + 2
    return int(len(changes) > 0)
