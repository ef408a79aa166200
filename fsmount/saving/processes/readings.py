"""What each process has read of the files that it could save over.

A save should change only what its author changed, and other programs leave no old values behind.
So a process's latest copy of a file is kept: as bytes where there is room, otherwise as checksums,
which at least show whether the file is still the same.
"""

import contextlib
import posixpath
import threading
import time
from collections import OrderedDict

from isal.isal_zlib import crc32

from fsmount import names
from fsmount.errors import RefusedSaveError
from fsmount.formats.layout import Content
from fsmount.formats.registry import FORMATS
from fsmount.formats.spool import PIECE_BYTES, Spool
from fsmount.formats.stretches import Stretches
from fsmount.saving.processes.own_saves import OwnSave, OwnSaves
from fsmount.saving.processes.writers import Writer
from fsmount.store.errors import ReplacedError
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.engine import MIB, Engine
from fsmount.store.runtime.jobs import current_job
from fsmount.store.runtime.spill import Room

_MOST_BYTES_OF_ONE, _MOST_WITH_BYTES = 512 * MIB, 256
_MOST_CHECKSUMS, _MOST_WITH_CHECKSUMS = 100_000, 10_000
_SWEEP_SECONDS = 1.0
_CURE = "open it again, and repeat the change"


class Reading:
    """One file, as one process has it."""

    def __init__(
        self, content: Content | None, identity: str = "", spool: Spool | None = None
    ) -> None:
        """`content` has the file's bytes as they are now, if anything still has that layout."""
        self.identity, self.opened_at = identity, time.monotonic()
        self.earlier: Reading | None = None
        """What the process had before. It counts until most of this one has been read."""
        self.commit: str | None = None
        """If the process saved these bytes, and did not read them."""
        self._content, self._spool = content, spool
        self._size = content.size if content else spool.size if spool else 0
        self._checksums: dict[tuple[int, int], int] = {}
        self._served = self._size if spool else 0
        self.is_saved, self._is_lost = spool is not None, False
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return self._spool.nbytes if self._spool else 0

    @property
    def in_force(self) -> "Reading":
        """A look at the header does not replace the values that a process has."""
        return self if self.is_saved or self.earlier is None else self.earlier

    def note(self, offset: int, data: Bytes, engine: Engine) -> None:
        with self._lock:
            self._served += len(data)
            if 2 * self._served > self._size:
                self.earlier = None
            span = offset, offset + len(data)
            with contextlib.suppress(OSError):  # a full disk is no reason to fail a read
                self._spool = self._spool or Spool(engine.spill.folder)
                is_new = self._spool.written.gaps(*span) == [range(*span)]
                if not is_new or self.nbytes + len(data) <= _most_bytes_of_one(engine):
                    self._spool.write(offset, data)
                    return
            self._note_checksum(span, data)

    def as_file(self, room: Room) -> Spool:
        """Whole: what the process never read is as it is now, which no change can clash with."""
        with self._lock:
            if self._is_lost:
                raise RefusedSaveError(f"what its program read is no longer known; {_CURE}")
            if self._spool and self.is_saved:
                return self._spool
            assert self._content
            whole = Spool(room.folder, room)
            for span in self._spool.written if self._spool else ():
                whole.fill(self._spool, span)  # type: ignore[arg-type]
            try:
                self._fill_unchanged(whole, self._content)
                for span in whole.written.gaps(0, self._size):
                    whole.fill(self._content, span)
            except ReplacedError:
                cause = "the array has been resized or replaced since its program read it"
                raise RefusedSaveError(f"{cause}; {_CURE}") from None
        return whole

    def keep_only_checksums(self) -> None:
        with self._lock:
            spool, self._spool = self._spool, None
            self._is_lost |= self._content is None
            for span in spool.written if spool and not self._is_lost else ():
                for start in span[::PIECE_BYTES]:
                    stop = min(start + PIECE_BYTES, span.stop)
                    self._note_checksum((start, stop), spool.read(start, stop))  # type: ignore[union-attr]
            self.is_saved, self.commit = False, None
            if 2 * self._served > self._size:
                self.earlier = None
        if self.earlier:
            self.earlier.keep_only_checksums()

    def lose(self) -> None:
        with self._lock:
            self._content = self._spool = self.earlier = None
            self._checksums, self._is_lost, self.identity = {}, True, ""

    def _note_checksum(self, span: tuple[int, int], data: Bytes) -> None:
        self._checksums.pop(span, None)
        self._checksums[span] = crc32(data)
        if len(self._checksums) > _MOST_CHECKSUMS:
            self._checksums, self._is_lost, self.identity = {}, True, ""

    def _fill_unchanged(self, whole: Spool, content: Content) -> None:
        """Newest first, as a later read replaces an earlier one."""
        for (start, stop), checksum in reversed(self._checksums.items()):
            if gaps := whole.written.gaps(start, stop):
                now = memoryview(content.read(start, stop, wait=True) or b"")
                if crc32(now) != checksum:
                    raise RefusedSaveError(
                        "the array has changed since its program read it, and too much was read "
                        f"to keep for merging; {_CURE}, perhaps in a crop"
                    )
                for gap in gaps:
                    whole.write(gap.start, now[gap.start - start : gap.stop - start])
                current_job().note_progress()


class Witness:
    """Notes what one open file gives its process.

    The kernel's pages are shared, so the process may also be given what was read for another. That
    counts only where it has had nothing since its open, as it may never look at it.
    """

    def __init__(self, reading: Reading, engine: Engine) -> None:
        self._reading, self._engine = reading, engine
        self._given = Stretches()
        self._lock = threading.Lock()

    def note(self, offset: int, data: Bytes, *, is_own: bool) -> None:
        stop, view = offset + len(data), memoryview(data)
        with self._lock:
            for span in [range(offset, stop)] if is_own else self._given.gaps(offset, stop):
                part = view[span.start - offset : span.stop - offset]
                self._reading.note(span.start, part, self._engine)
            self._given.add(offset, stop)


class Readings:
    def __init__(self, engine: Engine) -> None:
        self.own_saves = OwnSaves(_most_bytes_of_one(engine))
        self._engine = engine
        self._readings: OrderedDict[tuple[Writer, str], Reading] = OrderedDict()
        self._opened: dict[Writer, set[str]] = {}
        self._last_saved: dict[Writer, str] = {}
        self._lock = threading.Lock()

    def has_opened(self, process: Writer, path: str) -> bool:
        """That very name, for reading."""
        return path in self._opened.get(process, ())

    def has_just_saved(self, process: Writer, path: str) -> bool:
        return self._last_saved.get(process) == path

    def note_has_saved(self, process: Writer, path: str) -> None:
        with self._lock:
            self._last_saved[process] = path
            self._opened.setdefault(process, set())
        self._engine.workers.repeat("forgetting readers", _SWEEP_SECONDS, self.sweep)

    def note_own_save(self, process: Writer, path: str, save: OwnSave) -> None:
        """It matters only to a process that has read another file."""
        opened = self._opened.get(process, ())
        if len(opened) > (path in opened):
            self.own_saves.add(process, save)

    def of(self, process: Writer, path: str) -> Reading | None:
        return self._readings.get((process, _file_at(path)))

    def note_saved(self, process: Writer, path: str, saved: Reading) -> None:
        """If it had read the file, it now has what it saved."""
        if earlier := self.of(process, path):
            saved.earlier = earlier.in_force
            saved.earlier.earlier = None
            self.put(process, path, saved)

    def open(self, process: Writer, path: str, content: Content, identity: str) -> Witness:
        reading = earlier = self.of(process, path)
        if reading is None or reading.identity != identity:
            reading = Reading(content, identity)
            reading.earlier = earlier and earlier.in_force
        reading.opened_at = time.monotonic()
        self.put(process, path, reading)
        return Witness(reading, self._engine)

    def put(self, process: Writer, path: str, reading: Reading) -> None:
        if process.pid:
            with self._lock:
                self._readings[key := (process, _file_at(path))] = reading
                self._readings.move_to_end(key)
                self._opened.setdefault(process, set()).add(path)
            self._engine.workers.repeat("forgetting readers", _SWEEP_SECONDS, self.sweep)
            if len(self._readings) % _MOST_WITH_BYTES == 0:  # each holds a descriptor
                self._engine.workers.spawn("forgetting readers", self.sweep)

    def forget(self, process: Writer, path: str) -> None:
        with self._lock:
            self._readings.pop((process, _file_at(path)), None)

    def note_undone(self, commit: str) -> None:
        """Its author still has the change, and saving again should make it again."""
        self.own_saves.forget(commit=commit)
        with self._lock:
            for key, reading in list(self._readings.items()):
                if reading.commit == commit and reading.earlier:
                    self._readings[key] = reading.earlier

    def sweep(self) -> None:
        ended = {process for process in list(self._opened) if not process.is_running()}
        self.own_saves.forget(ended)
        with self._lock:
            for process in ended:
                self._opened.pop(process, None)
                self._last_saved.pop(process, None)
            for key in [key for key in self._readings if key[0] in ended] if ended else ():
                del self._readings[key]
            newest_first = list(reversed(self._readings.values()))
        room = self._engine.spill.capacity // 2
        for number, reading in enumerate(newest_first):
            if number >= _MOST_WITH_CHECKSUMS:
                reading.lose()
            elif nbytes := reading.nbytes + (reading.earlier.nbytes if reading.earlier else 0):
                if number >= _MOST_WITH_BYTES or (number and nbytes > room):
                    reading.keep_only_checksums()
                else:
                    room -= nbytes


def _most_bytes_of_one(engine: Engine) -> int:
    return min(_MOST_BYTES_OF_ONE, engine.spill.capacity // 4)


def _file_at(path: str) -> str:
    """`X.tif` is `X/data.tif`."""
    stem, suffix = names.split_suffix(posixpath.basename(path), FORMATS)
    folder = posixpath.dirname(path)
    return path if stem == "data" or not suffix else posixpath.join(folder, stem, f"data.{suffix}")
