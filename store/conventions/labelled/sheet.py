"""An array of one or two axes as a table of physical values, beside its coordinates.

With one axis it is xarray's `to_dataframe`, and with two its `to_pandas`.
"""

import datetime
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import pyarrow as pa

from fsmount.store.arrays import Array, Origin, everything
from fsmount.store.arrays.units import seconds_per
from fsmount.store.conventions.cf_times import Timeline
from fsmount.store.conventions.labelled import coding
from fsmount.store.conventions.labelled.measures import DAY_SECONDS, Measure
from fsmount.store.errors import ConflictError
from fsmount.store.location import derive_key
from fsmount.store.runtime.cache import Keep
from fsmount.store.runtime.jobs import current_job
from fsmount.store.tables.caching import find_cached
from fsmount.store.tables.table import Bounds, Table
from fsmount.store.tables.text import TEXT, as_text

_CELLS_PER_BLOCK = 1 << 19
_MOST_ROWS_PER_BLOCK = 1 << 16
_BYTES_PER_CELL = 8
_PER_SECOND = {"D": 1, "s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
"""What dates can be spelled to, from the coarsest."""
_UNITS = list(_PER_SECOND)
_JULIAN_DAY_OF_1970 = 2_440_588
_SPELLED_BY_NUMPY = -9 * 10**9, 9 * 10**9
"""Seconds from 1970: after the Gregorian reform, and within reach of nanoseconds."""


@dataclass(frozen=True)
class Survey:
    """What one pass over the values has found."""

    digests: list[bytes]
    """Of each block."""
    precisions: list[int]
    """For each array of dates, the coarsest of `_UNITS` that spells them all."""
    header: list[str]

    @property
    def nbytes(self) -> int:
        return 100 * (len(self.digests) + len(self.header))


@dataclass(frozen=True)
class Sheet:
    columns: dict[str, Array | None]
    """By name, the values last. None stands for the row's number."""
    across: Array | None
    """The labels of a second axis."""

    @property
    def values(self) -> Array:
        return cast(Array, [*self.columns.values()][-1])

    @property
    def origin(self) -> Origin:
        origins = [array.origin for array in (*self.columns.values(), self.across) if array]
        return replace(
            self.values.origin,
            sources=frozenset().union(*(origin.sources for origin in origins)),
            generations=frozenset().union(*(origin.generations for origin in origins)),
        )

    @property
    def blocks(self) -> list[range]:
        rows, width = self.values.shape[0], len(self.columns) + sum(self.values.shape[1:])
        width *= max(1, self.values.dtype.itemsize // _BYTES_PER_CELL)
        step = max(1, min(_CELLS_PER_BLOCK // width, _MOST_ROWS_PER_BLOCK))
        return [range(start, min(start + step, rows)) for start in range(0, rows, step)]

    def survey(self) -> Survey:
        digests, precisions = [], [0] * len(self.columns)
        for rows in self.blocks:
            cells = [_Cells.of(array, rows) for array in self.columns.values()]
            digests.append(_digest(cells))
            self._keep(cells[-1], digests[-1])
            precisions = list(map(max, precisions, (each.precision() for each in cells)))
            current_job().note_progress()
        header = list(self.columns)
        if len(self.values.shape) == 2:
            labels = _Cells.of(self.across, range(self.values.shape[1]))
            header[-1:] = as_text(labels.as_arrow(labels.precision())[0]).fill_null("").to_pylist()
        return Survey(digests, precisions, header)

    def read(self, rows: range, digest: bytes) -> "list[_Cells]":
        """As the survey found them, or not at all."""
        *labels, values = self.columns.values()
        kept = [find_cached(self.values.engine.cache, (self.values.key, digest, n)) for n in (0, 1)]
        cells = [_Cells.of(array, rows) for array in labels]
        if kept[0] is None or kept[1] is None:
            cells.append(_Cells.of(values, rows))
        else:
            cells.append(_Cells(kept[0], kept[1], _timeline_of(self.values)))
        if _digest(cells) != digest:
            self.values.engine.note_change(self.origin.sources)
            raise ConflictError(
                f"{min(self.values.origin.sources)} has changed; open the file again"
            )
        return cells

    def _keep(self, cells: "_Cells", digest: bytes) -> None:
        """They are about to be rendered, and their chunks may be far larger than the cache."""
        if cells.values.dtype.kind != "T":
            for number, part in enumerate((cells.values, cells.is_missing)):
                key = self.values.key, digest, number
                self.values.engine.cache.get(key, partial(np.asarray, part), keep=Keep.OR_SPILL)


class SheetTable(Table):
    """Of the values that the survey found, which other programs may change beneath it."""

    def __init__(self, sheet: Sheet, survey: Survey) -> None:
        arrays = filter(None, sheet.columns.values())
        meanings = [(array.key, Measure.of(array.description)) for array in arrays]
        key = derive_key("sheet", survey.digests, survey.header, meanings)
        schema = pa.schema([(name, TEXT) for name in survey.header])
        super().__init__(schema, sheet.origin, key, {})
        self._sheet, self._survey, self._blocks = sheet, survey, sheet.blocks

    @property
    def block_count(self) -> int:
        return len(self._blocks)

    def rows_in(self, block: int) -> int:
        return len(self._blocks[block])

    def read(self, block: int, names: Sequence[str]) -> pa.Table:
        """Every column, as two may have one name."""
        cells = self._sheet.read(self._blocks[block], self._survey.digests[block])
        pairs = zip(cells, self._survey.precisions, strict=True)
        return pa.table(
            [column for each, unit in pairs for column in each.as_arrow(unit)], self.names
        )

    def group_of(self, block: int) -> int:
        return block

    def bounds(self, block: int, name: str) -> Bounds:
        return Bounds()

    def estimate_bytes(self, names: Sequence[str]) -> int:
        return self._sheet.values.shape[0] * len(names) * _BYTES_PER_CELL


@dataclass(frozen=True)
class _Cells:
    """Some rows of one array."""

    values: np.ndarray
    """With a row for each of its columns."""
    is_missing: np.ndarray
    timeline: Timeline | None = None

    @classmethod
    def of(cls, array: Array | None, rows: range) -> "_Cells":
        if array is None:
            return cls(np.arange(rows.start, rows.stop)[None], np.zeros((1, len(rows)), bool))
        selection = (rows, *everything(array.shape[1:]))[: len(array.shape)]
        shape = len(rows), *(array.shape[1:] or (1,))
        found, is_missing = (
            np.ascontiguousarray(np.broadcast_to(each.reshape(-1, shape[1]), shape).T)
            for each in coding.read_physical(array, selection)
        )
        return cls(_as_durations(array, found, is_missing), is_missing, _timeline_of(array))

    def precision(self) -> int:
        if self.timeline is None:
            return 0
        seconds, nanoseconds = self._moments()
        if not nanoseconds.any():
            return int((seconds % DAY_SECONDS).any())
        return next(
            n for n in (2, 3, 4) if not (nanoseconds % (10**9 // _PER_SECOND[_UNITS[n]])).any()
        )

    def as_arrow(self, precision: int) -> list[pa.Array]:
        found = self._dates(_UNITS[precision]) if self.timeline else self.values
        found = found.astype(object) if found.dtype.kind in "UT" else found
        kind = TEXT if found.dtype == object else None
        return [pa.array(v, kind, mask=m) for v, m in zip(found, self.is_missing, strict=True)]

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Since the timeline's midnight: whole seconds, and nanoseconds. 0 for missing ones."""
        assert self.timeline
        counts = np.where(self.is_missing, 0, self.values)
        moments = np.where(
            self.is_missing, 0, self.timeline.seconds(counts.ravel()).reshape(counts.shape)
        )
        tick = 1000 if counts.dtype.kind == "f" else 1  # a float says no more than microseconds
        whole = np.floor(moments)
        carry, rest = np.divmod(np.rint((moments - whole) * 10**9 / tick).astype(int) * tick, 10**9)
        return whole.astype(np.int64) + carry, rest

    def _dates(self, unit: str) -> np.ndarray:
        """NumPy's where it names the days as the calendar does, and else text."""
        assert self.timeline
        seconds, nanoseconds = self._moments()
        midnight = self.timeline.midnight
        since_1970 = seconds + (midnight.toordinal() - _JULIAN_DAY_OF_1970) * DAY_SECONDS
        first, stop = _SPELLED_BY_NUMPY
        known = since_1970[~self.is_missing]
        is_gregorian = midnight.calendar in ("standard", "proleptic_gregorian")
        if is_gregorian and ((first <= known) & (known < stop)).all():
            ticks = since_1970 * _PER_SECOND[unit] + nanoseconds // (10**9 // _PER_SECOND[unit])
            return (since_1970 // DAY_SECONDS if unit == "D" else ticks).view(f"datetime64[{unit}]")
        days, which = np.unique(seconds // DAY_SECONDS, return_inverse=True)
        dates = (midnight + datetime.timedelta(int(day)) for day in days)
        spelled = np.array([f"{d.year:0{4 + (d.year < 0)}}-{d.month:02}-{d.day:02}" for d in dates])
        spelled = spelled[which].reshape(seconds.shape)
        if unit == "D":
            return spelled
        clock = (seconds % DAY_SECONDS * 10**9 + nanoseconds).astype("datetime64[ns]")
        times = np.strings.replace(
            clock.astype(f"datetime64[{unit}]").astype(str), "1970-01-01T", " "
        )
        return np.strings.add(spelled, times)


def _as_durations(array: Array, counts: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Where xarray would give them, as for a forecast's steps. Other numbers stay as they are."""
    stated = str(array.description.attributes.get("dtype"))
    is_duration = array.dtype.kind == "m" or stated.startswith("timedelta64")
    tick = seconds_per(Measure.of(array.description).units)
    if not (is_duration and tick and counts.dtype.kind in "iuf"):
        return counts
    known = np.where(is_missing, 0, counts).astype(np.longdouble)
    unit = "ns" if abs(known).max() * tick < _SPELLED_BY_NUMPY[1] else "ms"
    return (
        np.rint(known * round(tick * 10**9) / (10**9 // _PER_SECOND[unit]))
        .astype(np.int64)
        .view(f"m8[{unit}]")
    )


def _timeline_of(array: Array) -> Timeline | None:
    return Measure.of(array.description).timeline if array.dtype.kind in "iufM" else None


def _digest(cells: Sequence[_Cells]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for each in cells:
        is_flat = each.values.dtype.kind not in "TO"
        digest.update(each.values.tobytes() if is_flat else ascii(each.values.tolist()).encode())
        digest.update(each.is_missing.tobytes())
    return digest.digest()
