"""The write-ahead journal. docs/semantics.md has the format."""

import contextlib
import fcntl
import json
import os
import struct
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isal.isal_zlib import crc32

from fsmount.store.errors import CorruptDataError
from fsmount.store.kv.local import sync_folder, write_all
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.jobs import current_job
from fsmount.store.writing.transactions.amendments import Amendment
from fsmount.store.writing.transactions.changes import Change, ChunkPatch, ObjectPatch, Replacement

VERSION = 2
"""Version 1 has no amendments, and is read as it is."""
_START = struct.Struct("<8sI")
_MAGIC = b"FSMJRNL\n"
_FRAME = struct.Struct("<IQI")  # the lengths of the header and the payload, and their CRC-32
_SLOWEST_DISK_BYTES_PER_SECOND = 10 << 20
_WRITE_BACK_BYTES = 8 << 20


class UnknownVersionError(CorruptDataError):
    """Written by a later release, which can still finish it."""


@dataclass(frozen=True, slots=True)
class Record:
    """Where one change lies in the journal."""

    offset: int
    target: int
    """An index into the first record's `targets`."""
    key: str
    order: int
    """Changes of one order may run in parallel, after all of a lower order."""
    size: int


class Journal:
    """A store takes one object at a time, so a crash could leave half a commit. This keeps it all.

    Its file is `NAME.partial` while it is written, and becomes a commit when renamed
    `NAME.journal`. Whoever works on it holds an flock, so one that can be locked is an orphan.
    """

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self.header: dict[str, Any] = {}
        self.records: list[Record] = []
        self.done: set[int] = set()
        """The offsets of records that have been applied."""
        self._descriptor = descriptor
        self._end = self._sent = _START.size
        self._lock = threading.Lock()

    @classmethod
    def begin(cls, folder: Path, header: dict[str, Any]) -> "Journal":
        folder.mkdir(exist_ok=True, mode=0o700)
        while True:
            path = folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.partial"
            journal = cls(path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            if journal._take():
                break
        journal.header = header
        try:
            journal._write(0, [_START.pack(_MAGIC, VERSION)])
            journal._append({"kind": "begin", **header})
        except BaseException:
            journal.delete()
            raise
        return journal

    @classmethod
    def claim(cls, path: Path) -> "Journal | None":
        """None if it is gone, or another process is working on it."""
        with contextlib.suppress(FileNotFoundError):
            journal = cls(path, os.open(path, os.O_RDWR))
            if journal._take():
                return journal
        return None

    def add(self, change: Change, target: int, order: int) -> None:
        header: dict[str, Any] = {"target": target, "order": order, "key": change.key}
        payload: list[Bytes] = []
        if isinstance(change, Amendment):
            header |= {"kind": "amend", "how": change.how, "arguments": change.arguments}
        elif isinstance(change, Replacement):
            header |= {"kind": "replace", "base": change.base, "strict": change.is_strict}
            payload = [change.data]
        else:
            header |= {"kind": "edit", "base": change.base}
            header["chunks"] = [chunk.index for chunk in change.chunks]
            payload = [change.old, *(part for c in change.chunks for part in (c.mask, c.data))]
        sizes = [*map(len, payload)]
        offset = self._append({**header, "sizes": sizes}, payload)
        self.records.append(Record(offset, target, change.key, order, sum(sizes)))

    def seal(self) -> None:
        """The commit point. Before it the commit leaves no trace; after it, it will be finished."""
        self._append({"kind": "commit", "records": len(self.records)})
        current_job().note_progress(quiet_for=self._end / _SLOWEST_DISK_BYTES_PER_SECOND)
        os.fsync(self._descriptor)
        self.path = self.path.rename(self.path.with_suffix(".journal"))
        sync_folder(self.path.parent)

    def mark_done(self, record: Record) -> None:
        """Only a hint to a replay, so it is not synced and a full disk does not matter."""
        self.done.add(record.offset)
        with contextlib.suppress(OSError):
            self._append({"kind": "done", "offset": record.offset})

    def change(self, record: Record) -> Change:
        header, payload, _ = self._read(record.offset)
        parts, start = [], 0
        for size in header["sizes"]:
            parts.append(payload[start : start + size])
            start += size
        if header["kind"] == "amend":
            return Amendment(header["key"], header["how"], header["arguments"])
        if header["kind"] == "replace":
            return Replacement(header["key"], header["base"], parts[0], header["strict"])
        chunks = map(ChunkPatch, map(tuple, header["chunks"]), parts[1::2], parts[2::2])
        return ObjectPatch(header["key"], header["base"], parts[0], list(chunks))

    def load_header(self) -> None:
        start = os.pread(self._descriptor, _START.size, 0).ljust(_START.size)
        magic, version = _START.unpack(start)
        if magic != _MAGIC:
            raise CorruptDataError(f"{self.path} is not a journal")
        if not 1 <= version <= VERSION:
            message = f"{self.path} has version {version}: it needs a later fsmount"
            raise UnknownVersionError(message)
        self.header, _, self._end = self._read(_START.size)

    def load_records(self) -> None:
        """Checks every record before any is used."""
        for offset, header in self._scan():
            if header["kind"] == "commit":
                if header["records"] != len(self.records):
                    raise CorruptDataError(f"{self.path} has lost records")
                break
            size = sum(header["sizes"])
            record = Record(offset, header["target"], header["key"], header["order"], size)
            self.records.append(record)
        with contextlib.suppress(CorruptDataError):  # the end of the file, or a torn last hint
            self.done.update(header["offset"] for _, header in self._scan())

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
        # Were it to come back after a power cut, its replay would report false conflicts.
        if self.path.suffix == ".journal":
            with contextlib.suppress(OSError):  # no reason to call a finished commit refused
                sync_folder(self.path.parent)
        self.close()

    def close(self) -> None:
        os.close(self._descriptor)

    def _take(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self.path.exists():
                return True
        self.close()
        return False

    def _append(self, header: dict[str, Any], payload: Sequence[Bytes] = ()) -> int:
        text = json.dumps(header).encode()
        checksum = crc32(text)
        for part in payload:
            checksum = crc32(part, checksum)
        size = sum(map(len, payload))
        parts = [_FRAME.pack(len(text), size, checksum) + text, *payload]
        with self._lock:
            offset = self._end
            self._write(offset, parts)
            self._end += len(parts[0]) + size
            unsent, stop = self._sent, self._end
            if stop - unsent >= _WRITE_BACK_BYTES:
                self._sent = stop
        if stop - unsent >= _WRITE_BACK_BYTES:
            # This starts dirty pages on their way to disk, so that `seal` finds little left to do.
            os.posix_fadvise(self._descriptor, unsent, stop - unsent, os.POSIX_FADV_DONTNEED)
        return offset

    def _write(self, offset: int, parts: Sequence[Bytes]) -> None:
        for part in parts:
            write_all(self._descriptor, offset, part)
            offset += len(part)

    def _read(self, offset: int) -> tuple[dict[str, Any], memoryview, int]:
        """A record's header and payload, and where the next record starts."""
        frame = os.pread(self._descriptor, _FRAME.size, offset)
        header_size, size, checksum = _FRAME.unpack(frame.ljust(_FRAME.size, b"\xff"))
        start, end = offset + _FRAME.size, offset + _FRAME.size + header_size + size
        if not header_size or end > os.fstat(self._descriptor).st_size:
            raise CorruptDataError(f"{self.path} is cut short at byte {offset}")
        body = b""
        while len(body) < end - start:
            body += os.pread(self._descriptor, end - start - len(body), start + len(body))
        if crc32(body) != checksum:
            raise CorruptDataError(f"{self.path} is damaged at byte {offset}")
        return json.loads(body[:header_size]), memoryview(body)[header_size:], end

    def _scan(self) -> Iterator[tuple[int, dict[str, Any]]]:
        while True:
            offset = self._end
            header, _, self._end = self._read(offset)
            current_job().note_progress()
            yield offset, header
