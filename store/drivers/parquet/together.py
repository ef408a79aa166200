"""What parts mean that shows only when a table's parts are seen together."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fsmount.store.conventions.pandas import RangeIndex
from fsmount.store.drivers.parquet.part import Part


def as_one_table(parts: Sequence[Part]) -> tuple[list[Part], list[str]]:
    """The parts with pandas' range indexes as columns and with shared types, and any notes."""
    indexes, notes = _range_indexes(parts)
    columns = {name for part in parts for name in part.leaves}
    starts = itertools.accumulate((part.group_starts[-1] for part in parts), initial=0)
    for part, start in zip(parts, starts, strict=False):
        shown = (index for index in indexes[part] if not index.only_counts_rows(start))
        columns.update(index.column_among(part.leaves) for index in shown)

    def numbered(part: Part) -> Part:
        for index in sorted(indexes[part], key=lambda index: -(index.level or 0)):
            if index.column_among(part.leaves) in columns:
                part = part.with_index(index)
        return part

    return _with_shared_types(list(map(numbered, parts))), notes


def _range_indexes(parts: Sequence[Part]) -> tuple[dict[Part, list[RangeIndex]], list[str]]:
    """pyarrow notes a whole frame's index in each of the files that it cuts the frame into."""
    indexes: dict[Part, list[RangeIndex]] = {part: [] for part in parts}
    cut: dict[RangeIndex, list[Part]] = defaultdict(list)
    for part in parts:
        for index in part.range_indexes:
            if len(index.labels) == part.group_starts[-1]:
                indexes[part].append(index)
            else:
                cut[index].append(part)
    notes = []
    for index, pieces in cut.items():
        edges = [0, *itertools.accumulate(part.group_starts[-1] for part in pieces)]
        is_in_order = len({posixpath.dirname(part.object_key) for part in pieces}) == 1
        if is_in_order and edges[-1] == len(index.labels):
            for part, (start, stop) in zip(pieces, itertools.pairwise(edges), strict=True):
                indexes[part].append(replace(index, labels=index.labels[start:stop]))
        elif not index.only_counts_rows():
            notes.append(
                f"pandas' index {index.column_among(())!r} is not shown: the rows were regrouped "
                "or cut after it was noted; write them with index=True to keep it"
            )
    return indexes, list(dict.fromkeys(notes))


def _with_shared_types(parts: list[Part]) -> list[Part]:
    """A writer that adds to a folder may store the same bytes without saying what they mean."""
    meant = {
        (name, str(part.meaning.plain_schema.field(name).type)): part.schema.field(name).type
        for part in parts
        for name in part.reinterpreted
    }

    def shared(part: Part) -> Part:
        kinds = {
            name: kind
            for (name, stored), kind in meant.items()
            if name in part.leaves and name not in part.reinterpreted
            if str(part.schema.field(name).type) == stored
        }
        return part.with_types(kinds) if kinds else part

    return list(map(shared, parts))
