"""Decoding columns of a row group: whole where they fit in memory, else a block at a time."""

import bisect
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fsmount.store.drivers.parquet.part import Part
from fsmount.store.drivers.parquet.schema import plain_values
from fsmount.store.errors import CorruptDataError
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.cache import Keep
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.jobs import JobLock, current_job
from fsmount.store.tables.table import BLOCK_BYTES, MOST_BLOCK_ROWS, whole

_MERGED_GAP_BYTES = 512
_MOST_MERGED_BYTES = 8 * MIB
_MOST_CURSORS = 8
_SHARE_OF_MEMORY_DECODED_WHOLE = 16


class _PartFile:
    """What pyarrow reads from. It calls back on our own thread, so deadlines apply."""

    closed = False

    def __init__(self, part: Part) -> None:
        self._part = part
        self._position = 0
        self._fetched: dict[int, Bytes] = {}
        self._starts: list[int] = []

    def prefetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Neighbours share a request, and the requests run together."""
        merged: list[tuple[int, int]] = []
        for start, stop in ranges:
            first, last = merged[-1] if merged else (-_MOST_MERGED_BYTES, 0)
            if start - last <= _MERGED_GAP_BYTES and stop - first <= _MOST_MERGED_BYTES:
                merged[-1] = (first, max(last, stop))
            else:
                merged.append((start, stop))

        def fetch(span: tuple[int, int]) -> None:
            self._fetched[span[0]] = self._part.fetch(*span)

        self._part.engine.workers.run_all(fetch, merged, waits=True)
        self._starts = sorted(self._fetched)

    def read(self, size: int) -> Bytes:
        start, stop = self._position, min(self._position + size, self._part.stat.size)
        self._position = stop
        if after := bisect.bisect_right(self._starts, start):
            offset = self._starts[after - 1]
            if stop - offset <= len(data := self._fetched[offset]):
                return memoryview(data)[start - offset : stop - offset]
        return self._part.fetch(start, stop)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (self._part.stat.size if whence == os.SEEK_END else 0)

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        pass


_turns: weakref.WeakValueDictionary[tuple[str, int], JobLock] = weakref.WeakValueDictionary()
_registry_lock = threading.Lock()


@dataclass
class _Cursor:
    reader: Any
    batches: Iterator[pa.RecordBatch]
    next_block: int = 0


class _NotCachedError(Exception):
    pass


class RowGroup:
    def __init__(self, part: Part, number: int, int96_unit: str) -> None:
        self.part = part
        self.number = number
        self.rows = part.group_rows[number]
        self._int96_unit = int96_unit
        self._released: dict[str, int] = {}
        by_size = -(-self.estimate_bytes(part.schema.names) // BLOCK_BYTES)
        pieces = max(by_size, -(-self.rows // MOST_BLOCK_ROWS))
        self.block_rows = -(-self.rows // pieces)
        self.block_count = -(-self.rows // self.block_rows)

    def estimate_bytes(self, names: Sequence[str]) -> int:
        return sum(int(self.part.decoded_bytes[name][self.number]) for name in names)

    def rows_in(self, block: int) -> int:
        return min(self.block_rows, self.rows - block * self.block_rows)

    def read(self, block: int, names: Sequence[str]) -> dict[str, pa.Array]:
        """Columns that the part holds, in the part's own types."""
        found = self._cached(block, names)
        if len(found) == len(names):
            return found
        with _registry_lock:
            turns = _turns.setdefault((self.part.key, self.number), JobLock())
        with turns, self.part.decoding():
            found |= self._cached(block, [name for name in names if name not in found])
            if not (missing := [name for name in names if name not in found]):
                return found
            room = self.part.engine.memory // _SHARE_OF_MEMORY_DECODED_WHOLE
            if self.block_count > 1 and self.estimate_bytes(names) > room:
                return self._stream_to(block, names)
            decoded = self._decode_whole(missing)
        return found | {name: self._cut(values, block) for name, values in decoded.items()}

    def release(self, rows: int, name: str) -> None:
        """Drop a column once all of it has been copied, so that its memory serves the next."""
        with _registry_lock:
            released = self._released.pop(name, 0) + rows
            if released < self.rows:
                self._released[name] = released
                return
        self.part.engine.cache.discard(self._key(None, name))

    def _decode_whole(self, names: Sequence[str]) -> dict[str, pa.Array]:
        file = _PartFile(self.part)
        if (
            self.part.store.is_remote
            and len(ranges := self.part.byte_ranges(self.number, names)) > 1
        ):
            file.prefetch(ranges)
        reader = self.part.open_reader(pa.PythonFile(file, mode="r"), self._int96_unit)
        rows = reader.read_row_group(self.number, self._leaves(names), use_threads=False)
        return self._keep(None, rows, self.rows, spills=self.part.store.is_remote)

    def _stream_to(self, block: int, names: Sequence[str]) -> dict[str, pa.Array]:
        """Pages can only be decoded in order, so the blocks on the way are kept as well."""
        cursors: OrderedDict[object, _Cursor]
        cursors = self.part.engine.metadata.get("row group cursors", OrderedDict)
        key = (self._key(None, ""), tuple(names))
        with _registry_lock:
            cursor = cursors.pop(key, None)
        if cursor is None or cursor.next_block > block:
            is_remote = self.part.store.is_remote
            buffer_size = max(64 << 10, 8 * MIB // len(names)) if is_remote else 4096
            file = pa.PythonFile(_PartFile(self.part), mode="r")
            reader = self.part.open_reader(file, self._int96_unit, buffer_size)
            leaves = self._leaves(names)
            batches = reader.iter_batches(self.block_rows, [self.number], leaves, use_threads=False)
            cursor = _Cursor(reader, batches)
        for passed in range(cursor.next_block, block + 1):
            batch = next(cursor.batches, None)
            rows = pa.Table.from_batches([batch]) if batch is not None else pa.table({})
            columns = self._keep(passed, rows, self.rows_in(passed), spills=True)
            current_job().note_progress()
        cursor.next_block = block + 1
        if cursor.next_block < self.block_count:
            with _registry_lock:
                cursors[key] = cursor
                if len(cursors) > _MOST_CURSORS:
                    cursors.popitem(last=False)
        return columns

    def _keep(
        self, block: int | None, rows: pa.Table, expected: int, *, spills: bool
    ) -> dict[str, pa.Array]:
        if rows.num_rows != expected:
            cause = f"row group {self.number} lacks rows"
            raise CorruptDataError(f"{self.part.location} is corrupt: {cause}")
        columns = {}
        for name, column in zip(rows.column_names, rows.columns, strict=True):
            kind = self._type_of(name)
            chunks = [plain_values(chunk, kind) for chunk in column.chunks]
            columns[name] = values = whole(pa.chunked_array(chunks, kind))
            self._store(self._key(block, name), values, spills)
        return columns

    def _store(self, key: object, values: pa.Array, spills: bool) -> None:
        cache = self.part.engine.cache
        if spills:  # only NumPy arrays can go to disk
            packed = pa.record_batch([values], [""]).serialize()
            cache.get(key, lambda: np.frombuffer(packed, np.uint8), keep=Keep.OR_SPILL)
        else:
            cache.get(key, lambda: values, size=lambda _: values.get_total_buffer_size())

    def _cached(self, block: int, names: Sequence[str]) -> dict[str, pa.Array]:
        found = {}
        for name in names:
            if (values := self._load(None, name)) is not None:
                found[name] = self._cut(values, block)
            elif self.block_count > 1 and (values := self._load(block, name)) is not None:
                found[name] = values
        return found

    def _load(self, block: int | None, name: str) -> pa.Array | None:
        def absent() -> Any:
            raise _NotCachedError

        try:
            value = self.part.engine.cache.get(self._key(block, name), absent)
        except _NotCachedError:
            return None
        if not isinstance(value, np.ndarray):
            return value
        schema = pa.schema([("", self._type_of(name))])
        return pa.ipc.read_record_batch(pa.py_buffer(value), schema).column(0)

    def _type_of(self, name: str) -> pa.DataType:
        if self._int96_unit == "ns" and name in self.part.int96_names:
            return pa.timestamp("ns", self.part.schema.field(name).type.tz)
        return self.part.schema.field(name).type

    def _cut(self, values: pa.Array, block: int) -> pa.Array:
        return values.slice(block * self.block_rows, self.block_rows)

    def _leaves(self, names: Sequence[str]) -> list[int]:
        return [leaf for name in names for leaf in self.part.leaves[name]]

    def _key(self, block: int | None, name: str) -> tuple[object, ...]:
        return self.part.key, self.number, self._int96_unit, block, name
