"""Which of a table's files are listed: `ls -l` has each of those measured, and must stay quick.

The estimate uses only the footers, so every machine lists the same files. Its figures are from one
core of an EPYC server.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import pyarrow as pa

from fsmount.store.tables.cells import holds_files
from fsmount.store.tables.logical.geometry import Geometry
from fsmount.store.tables.logical.periods import Period
from fsmount.store.tables.logical.spans import Interval
from fsmount.store.tables.logical.variant import Variant
from fsmount.store.tables.table import Table
from fsmount.store.tables.values import bare_type, is_text


class _Work(NamedTuple):
    """How many of each a table has, or how many nanoseconds each takes."""

    column: float = 0
    """Of one block."""
    text_byte: float = 0
    binary_byte: float = 0
    nested_byte: float = 0
    integer: float = 0
    other: float = 0
    """A value such as a float or a time."""

    def seconds_for(self, amounts: "_Work") -> float:
        return sum(each * amount for each, amount in zip(self, amounts, strict=True)) / 1e9


MOST_SECONDS = 2.0
_DECODING = _Work(column=60_000, text_byte=3, binary_byte=3, nested_byte=3, integer=20, other=20)
_SECONDS_PER_ROW_GROUP = 0.0008
# A round trip of 30 ms, with 8 under way, on a link of 100 MB a second.
_SECONDS_PER_REMOTE_ROW_GROUP = 0.004
_SECONDS_PER_REMOTE_BYTE = 1e-8
_TEXT = _Work(column=80_000, text_byte=3, binary_byte=6, nested_byte=28, integer=55, other=140)
_EFFORTS = {
    "csv": _TEXT,
    "arrow": _Work(column=55_000, text_byte=1, binary_byte=2, nested_byte=1, integer=6, other=6),
    "tar": _Work(column=50_000, text_byte=1, binary_byte=0.2, nested_byte=28, integer=6, other=6),
    "jsonl": _Work(
        column=130_000, text_byte=7, binary_byte=9, nested_byte=28, integer=130, other=240
    ),
    "parquet": _Work(
        column=160_000, text_byte=9, binary_byte=3, nested_byte=15, integer=150, other=90
    ),
    "xlsx": _Work(
        column=300_000, text_byte=33, binary_byte=55, nested_byte=80, integer=800, other=1100
    ),
}
"""In the order in which they get what time there is. Any other format counts as CSV."""


def listed_suffixes(table: Table, wanted: Sequence[str]) -> list[str]:
    def choose() -> set[str]:
        seconds = measuring_seconds(table, wanted)
        left, chosen = MOST_SECONDS - seconds.pop(""), set()
        for suffix, needed in seconds.items():
            if needed <= left:
                chosen.add(suffix)
                left -= needed
        return chosen

    chosen = table.remember(("listed", *wanted), choose)
    return [suffix for suffix in wanted if suffix in chosen]


def measuring_seconds(table: Table, suffixes: Collection[str]) -> dict[str, float]:
    """Under "" is the time for reading the rows, which all the files share."""
    stored, names = table.stored, table.names
    total = max(stored.estimate_bytes(names), 1)
    rendered, decoded = table.estimate_bytes(names), table.estimate_decoded_bytes(names)
    # Partitions' columns take no bytes, so a view of only those counts as the whole table.
    rendered_share, decoded_share = (
        size / total if total > 1 else 1 for size in (rendered, decoded)
    )
    amounts = _amounts(stored, names)
    groups = stored.group_of(stored.block_count - 1) + 1 if stored.block_count else 0
    reading = _DECODING.seconds_for(amounts) + groups * _SECONDS_PER_ROW_GROUP
    if table.origin.is_remote:
        reading += groups * _SECONDS_PER_REMOTE_ROW_GROUP + total * _SECONDS_PER_REMOTE_BYTE
    order = [suffix for suffix in dict.fromkeys([*_EFFORTS, *suffixes]) if suffix in suffixes]
    seconds = {s: rendered_share * _EFFORTS.get(s, _TEXT).seconds_for(amounts) for s in order}
    return {"": decoded_share * reading, **seconds}


def _amounts(stored: Table, names: Sequence[str]) -> _Work:
    amounts: Counter[str] = Counter()
    for name in names:
        meant, size = stored.schema.field(name).type, stored.estimate_bytes([name])
        kind = bare_type(meant)
        amounts["column"] += stored.block_count * _fields_in(kind)
        if isinstance(meant, Geometry | Variant | Interval):  # these are spelled in Python
            amounts["nested_byte"] += 12 * size
        elif isinstance(meant, pa.JsonType):
            amounts["nested_byte"] += size
        elif isinstance(meant, Period) or pa.types.is_duration(kind):
            amounts["other"] += 3 * stored.row_count
        elif is_text(kind):
            amounts["text_byte"] += size
        elif holds_files(kind):
            amounts["binary_byte"] += size
        elif pa.types.is_nested(kind):
            amounts["nested_byte"] += size
        else:
            amounts["integer" if pa.types.is_integer(kind) else "other"] += stored.row_count
    return _Work(**amounts)


def _fields_in(kind: pa.DataType) -> int:
    return 1 + sum(_fields_in(kind.field(number).type) for number in range(kind.num_fields))
