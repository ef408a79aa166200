"""What parts mean that shows only when a table's parts are seen together."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Sequence

from fsmount.store.conventions.pandas import RangeIndex
from fsmount.store.drivers.parquet.part import Part


def as_one_table(parts: Sequence[Part]) -> tuple[list[Part], list[str]]:
    """The parts with pandas' range indexes as columns and with shared types, and any notes."""
    indexes, notes = _range_indexes(parts)
    columns = {name for part in parts for name in part.leaves}
    starts = itertools.accumulate((part.group_starts[-1] for part in parts), initial=0)
    for part, start in zip(parts, starts, strict=False):
        if (index := indexes.get(part)) and not _only_counts_rows(index, start):
            columns.add(index.column_among(part.leaves))
    numbered = [
        part.with_index(index)
        if (index := indexes.get(part)) and index.column_among(part.leaves) in columns
        else part
        for part in parts
    ]
    return _with_shared_types(numbered), notes


def _range_indexes(parts: Sequence[Part]) -> tuple[dict[Part, RangeIndex], list[str]]:
    """pyarrow notes a whole frame's index in each of the files that it cuts the frame into."""
    indexes: dict[Part, RangeIndex] = {}
    cut: dict[RangeIndex, list[Part]] = defaultdict(list)
    for part in parts:
        if (index := part.range_index) and len(index.labels) == part.group_starts[-1]:
            indexes[part] = index
        elif index:
            cut[index].append(part)
    notes = []
    for index, pieces in cut.items():
        edges = [0, *itertools.accumulate(part.group_starts[-1] for part in pieces)]
        is_in_order = len({posixpath.dirname(part.object_key) for part in pieces}) == 1
        if is_in_order and edges[-1] == len(index.labels):
            for part, (start, stop) in zip(pieces, itertools.pairwise(edges), strict=True):
                indexes[part] = RangeIndex(index.name, index.labels[start:stop])
        elif not _only_counts_rows(index, 0):
            notes.append(
                f"pandas' index {index.column_among(())!r} is not shown: the rows were regrouped "
                "or cut after it was noted; write them with index=True to keep it"
            )
    return indexes, list(dict.fromkeys(notes))


def _only_counts_rows(index: RangeIndex, rows_before: int) -> bool:
    count = len(index.labels)
    return index.name is None and index.labels in (range(n, n + count) for n in (0, rows_before))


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
