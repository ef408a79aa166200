"""One version of a lake table, as plain data: its columns, its files and what is deleted."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import mmh3
import numpy as np
import pyarrow as pa

from fsmount.store.drivers.lakes.columns import Column
from fsmount.store.drivers.lakes.deletes import Deletes
from fsmount.store.drivers.lakes.discovery import ICEBERG
from fsmount.store.location import derive_key
from fsmount.store.tables.table import Bounds
from fsmount.store.tables.values import bare_type, comparable
from fsmount.store.tables.views.conditions import Condition

_BYTES_PER_FILE = 700


class DataFile(NamedTuple):
    key: str
    size: int
    constants: Mapping[str, pa.Array]
    """By column, the one value that its partition gives to all of its rows."""
    deletes: tuple[Deletes, ...] = ()
    buckets: tuple[tuple[str, int, int], ...] = ()
    """A column, how many buckets Iceberg hashes it into, and which of them this file is in."""
    rows: int | None = None
    """Counting those that are deleted. A Delta log need not say."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """It pickles, so a worker reads the same rows without asking the log."""

    format: str
    version: str
    key: str
    modified_ns: int
    columns: Sequence[Column]
    files: Sequence[DataFile]
    """Oldest first."""
    partitioned_by: Sequence[str] = ()
    extremes: Mapping[str, tuple[pa.Array, pa.Array]] = field(default_factory=dict)
    """By column, the least and the greatest value that each file can have. Null if unknown."""
    notes: Sequence[str] = ()
    narrowed_from: Sequence[DataFile] = ()
    """All of the version's files, if a filter has left only some."""

    @property
    def nbytes(self) -> int:
        extremes = sum(values.nbytes for pair in self.extremes.values() for values in pair)
        return _BYTES_PER_FILE * (len(self.files) + len(self.columns)) + extremes

    def narrowed(self, condition: Condition) -> "Snapshot":
        """Without the files in which, by the log alone, no row can pass."""
        name, unknown = condition.name, [None] * len(self.files)
        pair = self.extremes.get(name)
        least, greatest = map(comparable, pair) if pair else (unknown, unknown)
        kind = next(column.field.type for column in self.columns if column.field.name == name)

        def could_match(file: DataFile, least: Any, greatest: Any) -> bool:
            if name in file.constants:
                return condition.could_match(self.bounds_of_partition(file.constants[name]))
            is_known = least is not None and greatest is not None
            bounds = Bounds(least=least, greatest=greatest) if is_known else Bounds()
            return condition.could_match(bounds) and _could_be_in_bucket(file, condition, kind)

        kept = np.flatnonzero(list(map(could_match, self.files, least, greatest)))
        if len(kept) == len(self.files):
            return self
        return replace(
            self,
            key=derive_key(self.key, hashlib.sha256(kept.tobytes()).hexdigest()),
            files=[self.files[number] for number in kept.tolist()],
            extremes={n: (a.take(kept), b.take(kept)) for n, (a, b) in self.extremes.items()},
            narrowed_from=self.narrowed_from or self.files,
        )

    def bounds_of_partition(self, constant: pa.Array) -> Bounds:
        if not constant[0].is_valid:
            return Bounds(may_have_values=False)
        (value,) = comparable(constant)
        if self.format == ICEBERG and pa.types.is_float64(constant.type):
            # pyiceberg rounds a double to a float whenever it rewrites a manifest.
            with np.errstate(over="ignore", under="ignore"):
                around = np.nextafter(np.float32(value), np.array([-np.inf, np.inf], np.float32))
            return Bounds(False, True, *around.tolist())
        return Bounds(False, True, value, value)


def _could_be_in_bucket(file: DataFile, condition: Condition, kind: pa.DataType) -> bool:
    for name, count, bucket in file.buckets:
        if name == condition.name and condition.candidates is not None:
            hashed = [_as_hashed(value, bare_type(kind)) for value in condition.candidates]
            if all(data and (mmh3.hash(data) & 0x7FFFFFFF) % count != bucket for data in hashed):
                return False
    return True


def _as_hashed(value: Any, kind: pa.DataType) -> bytes | None:
    """The bytes that Iceberg's specification hashes for a `comparable` value."""
    if isinstance(value, int) and pa.types.is_temporal(kind) and not pa.types.is_date(kind):
        value //= 1000
    if isinstance(value, int):
        return value.to_bytes(8, "little", signed=True)
    return value if isinstance(value, bytes) else None
