"""Decoding columns of a row group: whole where they fit in memory, else a block at a time."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fsmount.store.drivers.parquet.fetching import SMALLEST_WINDOW, PartFile
from fsmount.store.drivers.parquet.meaning import labels_at
from fsmount.store.drivers.parquet.pages.file import read_batches
from fsmount.store.drivers.parquet.part import Part, span_of
from fsmount.store.errors import CorruptDataError
from fsmount.store.runtime.cache import Keep
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.jobs import JobLock, current_job
from fsmount.store.tables.caching import find_cached
from fsmount.store.tables.table import BLOCK_BYTES, MOST_BLOCK_ROWS, whole

_SHARE_OF_MEMORY_DECODED_WHOLE = 16
# As stored, decompressed and decoded; or decoded, with room to grow, and packed.
_COPIES_WHILE_DECODING = 3
_FEWEST_PAGE_BYTES, _MOST_PAGE_BYTES = 2 * MIB, 16 * MIB
_MOST_WINDOW_BYTES = 32 * MIB

_turns: weakref.WeakValueDictionary[tuple[str, int], JobLock] = weakref.WeakValueDictionary()
_registry_lock = threading.Lock()

Band = tuple[str, ...]
"""Columns that are streamed together, and whose blocks are cached together."""


@dataclass
class _Cursor:
    """Between reads it lies in the cache, so that the pages that it holds count too."""

    batches: Iterator[pa.RecordBatch]
    next_block: int = 0


class RowGroup:
    def __init__(self, part: Part, number: int, int96_unit: str) -> None:
        self.part = part
        self.number = number
        self.rows = part.group_rows[number]
        self._int96_unit = int96_unit
        self._released: dict[object, int] = {}
        self._parked: set[Band] = set()
        self._widest_bands: dict[str, Band] = {}
        """By column. Their blocks also serve those who want fewer columns."""
        by_size = -(-self.estimate_bytes(list(part.leaves)) // BLOCK_BYTES)
        pieces = max(by_size, -(-self.rows // MOST_BLOCK_ROWS))
        self.block_rows = -(-self.rows // pieces)
        self.block_count = -(-self.rows // self.block_rows)

    def estimate_bytes(self, names: Sequence[str]) -> int:
        return sum(int(self.part.decoded_bytes[name][self.number]) for name in names)

    def rows_in(self, block: int) -> int:
        return min(self.block_rows, self.rows - block * self.block_rows)

    def is_streamed(self, names: Sequence[str]) -> bool:
        room = self.part.engine.memory // _SHARE_OF_MEMORY_DECODED_WHOLE
        return self.block_count > 1 and self.estimate_bytes(names) > room

    def read(self, block: int, names: Sequence[str]) -> dict[str, pa.Array]:
        """Columns that the part holds, in the part's own types."""
        start = block * self.block_rows
        if not self.is_streamed(names):
            return self.slice(start, start + self.rows_in(block), names)
        found = self._labels(start, self.rows_in(block), names)
        for band in self._bands([name for name in names if name not in found]):
            found |= self._streamed(block, band)
        return found

    def slice(self, start: int, stop: int, names: Sequence[str]) -> dict[str, pa.Array]:
        """The same for any rows, of columns that are not streamed."""
        labels = self._labels(start, stop - start, names)
        names = [name for name in names if name not in labels]
        found = self._cached_whole(names)
        if len(found) < len(names):
            with self._turn(), self.part.decoding():
                found |= self._cached_whole([name for name in names if name not in found])
                if missing := [name for name in names if name not in found]:
                    found |= self._decode_whole(missing)
        if stop - start == self.rows:
            return labels | found
        return labels | {name: values.slice(start, stop - start) for name, values in found.items()}

    def _labels(self, start: int, count: int, names: Sequence[str]) -> dict[str, pa.Array]:
        start += self.part.group_starts[self.number]
        return {n: labels_at(v, start, count) for n, v in self.part.labels.items() if n in names}

    def release(self, start: int, stop: int, name: str) -> None:
        """Drop a column once all of it has been copied, so that its memory serves the next."""
        if not self.is_streamed([name]):
            self._release(self._key(None, name), stop - start, self.rows)
            return
        for block in range(start // self.block_rows, -(-stop // self.block_rows)):
            first = block * self.block_rows
            rows = min(stop, first + self.block_rows) - max(start, first)
            self._release(self._key(block, (name,)), rows, self.rows_in(block))

    def _release(self, key: object, rows: int, total: int) -> None:
        with _registry_lock:
            released = self._released.pop(key, 0) + rows
            if released < total:
                self._released[key] = released
                return
        self.part.engine.cache.discard(key)

    def _turn(self) -> JobLock:
        with _registry_lock:
            return _turns.setdefault((self.part.key, self.number), JobLock())

    def _decode_whole(self, names: Sequence[str]) -> dict[str, pa.Array]:
        part, cache = self.part, self.part.engine.cache
        with part.engine.reserve_decoding(_COPIES_WHILE_DECODING * self.estimate_bytes(names)):
            chunks = part.chunks(self.number, names) if part.store.is_remote else []
            file = PartFile(part, list(map(span_of, chunks)))
            reader = part.open_reader(pa.PythonFile(file, mode="r"), self._int96_unit)
            rows = reader.read_row_group(self.number, self._leaves(names), use_threads=False)
            columns = self._plain_columns(rows, self.rows)
            for name, values in columns.items():
                if part.store.is_remote:
                    self._keep(self._key(None, name), [values])
                else:
                    cache.get(self._key(None, name), _constant(values), size=_buffer_bytes)
        return columns

    def _cached_whole(self, names: Sequence[str]) -> dict[str, pa.Array]:
        found: dict[str, pa.Array] = {}
        for name in names:
            found |= self._load(self._key(None, name), (name,))
        return found

    def _bands(self, names: Sequence[str]) -> list[Band]:
        """Each column that is being streamed holds a few pages, so only so many can be at once."""
        bands: list[list[str]] = []
        room = 0
        for name in names:
            if (weight := self._cursor_bytes(name)) > room:
                bands.append([])
                room = self.part.engine.working_memory // 2
            bands[-1].append(name)
            room -= weight
        return list(map(tuple, bands))

    @property
    def _largest_page(self) -> int:
        return min(max(self.part.engine.memory // 256, _FEWEST_PAGE_BYTES), _MOST_PAGE_BYTES)

    def _cursor_bytes(self, name: str) -> int:
        most = self._largest_page * len(self.part.leaves[name])
        return 2 * min(self.estimate_bytes([name]), most)

    def _streamed(self, block: int, band: Band) -> dict[str, pa.Array]:
        for kept in (band, self._widest_bands.get(band[0], ())):
            if set(band) <= set(kept) and (found := self._load(self._key(block, kept), kept)):
                return {name: found[name] for name in band}
        for name in band:
            self._widest_bands[name] = max(self._widest_bands.get(name, ()), band, key=len)
        with self._turn(), self.part.decoding():
            return self._load(self._key(block, band), band) or self._stream_to(block, band)

    def _stream_to(self, block: int, band: Band) -> dict[str, pa.Array]:
        """Pages can only be decoded in order, so the blocks on the way are kept as well."""
        engine, key = self.part.engine, self._key("cursor", band)
        block_bytes = 1 + self.estimate_bytes(band) // self.block_count
        window = self._window(band)
        fetched = min(2 * window * len(self._leaves(band)), self.estimate_bytes(band))
        weight = sum(map(self._cursor_bytes, band)) + fetched
        with engine.reserve_decoding(weight + _COPIES_WHILE_DECODING * block_bytes):
            cursor, last = engine.cache.get_nowait(key, not_before=0), block
            engine.cache.discard(key)
            if cursor is None and band in self._parked:
                # Memory is too short for all the cursors, and starting anew for every block would
                # take quadratic time. So this one goes as far as there is room for the rows.
                room = (engine.cache.capacity + engine.spill.room_for_arrays) // 2
                whole_block = 1 + self.estimate_bytes(list(self.part.leaves)) // self.block_count
                last = min(block + room // whole_block, self.block_count - 1)
            self._parked.discard(band)
            if cursor is None or cursor.next_block > block:
                cursor = _Cursor(self._batches(band, window))
            while cursor.next_block <= last and current_job().seconds_left() > 0:
                if cursor.next_block == block:
                    found = self._advance(cursor, band)
                else:
                    self._advance(cursor, band)
            is_reached = cursor.next_block > block
            if cursor.next_block < self.block_count:
                self._parked.add(band)
                engine.cache.get(key, _constant(cursor), size=lambda _: weight)
        if not is_reached:
            current_job().check()
            return self._stream_to(block, band)
        return found

    def _window(self, band: Band) -> int:
        """How much of each column is fetched at once."""
        if not self.part.store.is_remote:
            return SMALLEST_WINDOW
        total = min(self.part.engine.memory // 32, _MOST_WINDOW_BYTES)
        leaves = len(self._leaves(band))
        return max(min(total, self.estimate_bytes(band)) // leaves, SMALLEST_WINDOW)

    def _batches(self, band: Band, window: int) -> Iterator[pa.RecordBatch]:
        return read_batches(
            self.part,
            self.number,
            self._leaves(band),
            rows=self.block_rows,
            int96_unit=self._int96_unit,
            largest_page=self._largest_page,
            window=window,
        )

    def _advance(self, cursor: _Cursor, band: Band) -> dict[str, pa.Array]:
        batch, block = next(cursor.batches, None), cursor.next_block
        rows = pa.Table.from_batches([batch]) if batch is not None else pa.table({})
        columns = self._plain_columns(rows, self.rows_in(block))
        self._keep(self._key(block, band), [columns[name] for name in band])
        cursor.next_block += 1
        current_job().note_progress()
        return columns

    def _plain_columns(self, rows: pa.Table, expected: int) -> dict[str, pa.Array]:
        if rows.num_rows != expected:
            cause = f"row group {self.number} lacks rows"
            raise CorruptDataError(f"{self.part.location} is corrupt: {cause}")
        columns = {}
        for name, column in zip(rows.column_names, rows.columns, strict=True):
            kind = self._type_of(name)
            chunks = [self.part.meaning.values(name, chunk, kind) for chunk in column.chunks]
            columns[name] = whole(pa.chunked_array(chunks, kind))
        return columns

    def _keep(self, key: object, columns: list[pa.Array]) -> None:
        """Packed, as only NumPy arrays can go to disk."""

        def pack() -> np.ndarray:
            batch = pa.record_batch(columns, [""] * len(columns))
            return np.frombuffer(batch.serialize(), np.uint8)

        self.part.engine.cache.get(key, pack, keep=Keep.OR_SPILL)

    def _load(self, key: object, band: Band) -> dict[str, pa.Array]:
        """Empty if it is not cached."""
        value = find_cached(self.part.engine.cache, key)
        if not isinstance(value, np.ndarray):
            return {} if value is None else {band[0]: value}
        schema = pa.schema([("", self._type_of(name)) for name in band])
        batch = pa.ipc.read_record_batch(pa.py_buffer(value), schema)
        return dict(zip(band, batch.columns, strict=True))

    def _type_of(self, name: str) -> pa.DataType:
        if self._int96_unit == "ns" and name in self.part.int96_names:
            return pa.timestamp("ns", self.part.schema.field(name).type.tz)
        return self.part.schema.field(name).type

    def _leaves(self, names: Sequence[str]) -> list[int]:
        return [leaf for name in names for leaf in self.part.leaves[name]]

    def _key(self, block: int | str | None, columns: str | Band) -> tuple[object, ...]:
        return self.part.key, self.number, self._int96_unit, block, columns


def _constant(value: Any) -> Any:
    return lambda: value


def _buffer_bytes(values: pa.Array) -> int:
    return values.get_total_buffer_size()
