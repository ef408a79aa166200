"""What a process has read of a file that it could save over.

A save should change only what its author changed, and other programs leave no old values behind.
So a process's latest copy of a file is kept: as bytes where there is room, otherwise as checksums,
which at least show whether the file is still the same.
"""

import contextlib
import copy
import threading
import time
from collections.abc import Iterable, Iterator

from isal.isal_zlib import crc32

from fsmount.errors import RefusedSaveError
from fsmount.formats.layout import Content
from fsmount.formats.spool import PIECE_BYTES, Spool
from fsmount.formats.stretches import Stretches
from fsmount.store.errors import EngineError, ReplacedError
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.jobs import current_job
from fsmount.store.runtime.spill import Room, Share, SpillArea

_MOST_BYTES_OF_ONE, _MOST_GLIMPSED_BYTES = 512 * MIB, 32 * MIB
_MOST_CHECKSUMS = 100_000
_CURE = "open it again, and repeat the change"


class Copies(Share):
    """A sweep trims them to `most_at_rest`, which leaves room for one more until the next sweep."""

    def __init__(self, area: SpillArea) -> None:
        self.most_of_one = min(_MOST_BYTES_OF_ONE, area.capacity // 4)
        self.most_at_rest = area.capacity // 2
        super().__init__(area, self.most_at_rest + self.most_of_one)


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
        self.past: Content | None = None
        """An earlier version of the file, which the process has opened since."""
        self.may_be_probed = False
        """Then what its latest open has read can be taken back, unless that is very much."""
        self.displaced: Reading | None = None
        """What the process had before that open, if the open began this reading."""
        self._undecided: Copies | None = None
        """The room for a glimpse that will count unless it is taken back."""
        self._content, self._spool = content, spool
        self._size = content.size if content else spool.size if spool else 0
        self._checksums: dict[tuple[int, int], int] = {}
        self._served = Stretches()
        self._served.add(0, self._size if spool else 0)
        self._served_bytes = self._size if spool else 0
        self._may_be_glimpse, self._bytes_since_open = False, 0
        self._glimpse: Spool | None = None
        """What it has been given again, while that is too little to be more than a look."""
        self.is_saved, self._is_lost = spool is not None, False
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return self._spool.nbytes if self._spool else 0

    @property
    def in_force(self) -> "Reading":
        """A look at the header does not replace the values that a process has."""
        return self if self.is_saved or self.earlier is None else self.earlier

    def note_reopened(self) -> None:
        with self._lock:
            self._decide()
        self.opened_at, self._may_be_glimpse, self._bytes_since_open = time.monotonic(), True, 0

    def over(self, content: Content) -> "Reading":
        """The same, with what it has not read taken from `content`, a copy of its file."""
        with self._lock:
            other = copy.copy(self)
        other._content, other.earlier = content, None
        return other

    def without_probe(self) -> "Reading":
        """Its latest open gave the program no values, however many the kernel read for it."""
        with self._lock:
            displaced, self.displaced = self.displaced, None
            self._glimpse = self._undecided = None
        return displaced or self

    def note(self, offset: int, data: Bytes, room: Copies) -> None:
        """The kernel reads ahead, so a process that only wants the header is given values too."""
        span, view = range(offset, offset + len(data)), memoryview(data)
        with self._lock:
            new = self._served.gaps(span.start, span.stop)
            self._served.add(span.start, span.stop)
            self._served_bytes += sum(map(len, new))
            if 2 * self._served_bytes > self._size:
                self.earlier = None
            self._bytes_since_open += len(data)
            glimpsed = max(self._bytes_since_open, self._glimpse.nbytes if self._glimpse else 0)
            if glimpsed > min(self._served_bytes // 2, _MOST_GLIMPSED_BYTES):
                if self.may_be_probed and glimpsed <= _MOST_GLIMPSED_BYTES:
                    self._undecided = room
                else:
                    self._end_glimpse(room)
            is_glimpse = self._may_be_glimpse and new != [span]
            for part in new if is_glimpse and self._note_glimpse(offset, data, room) else [span]:
                self._keep(part.start, view[part.start - offset : part.stop - offset], room)

    def is_restored_by(self, saved: Spool) -> bool:
        """Whether that is a copy of `past`, which is meant to bring all of it back."""
        if (past := self.past) is None or past.size != saved.size:
            return False
        pieces = _pieces([range(saved.size)])
        with contextlib.suppress(EngineError):
            return all(saved.read(*at) == bytes(past.read(*at, wait=True) or b"") for at in pieces)
        return False

    def as_file(self, room: Room) -> Spool:
        """Whole: what the process never read is as it is now, which no change can clash with."""
        with self._lock:
            self._decide()
            if self._is_lost:
                raise RefusedSaveError(f"what its program read is no longer known; {_CURE}")
            if self._spool and self.is_saved:
                return self._spool
            assert self._content
            whole = Spool(room.folder, room)
            if self._spool:
                for span in self._spool.written:
                    whole.fill(self._spool, span)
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
            self._decide()
            spool, self._spool = self._spool, None
            self._is_lost |= self._content is None
            if spool and not self._is_lost:
                for span in _pieces(spool.written):
                    self._note_checksum(span, spool.read(*span))
            self.is_saved, self.commit, self._glimpse = False, None, None
            if 2 * self._served_bytes > self._size:
                self.earlier = None
        if self.earlier:
            self.earlier.keep_only_checksums()

    def lose(self) -> None:
        with self._lock:
            self._content = self._spool = self._glimpse = self.earlier = self.past = None
            self._checksums, self._is_lost, self.identity = {}, True, ""
            self.displaced = None

    def _decide(self) -> None:
        """The latest open was no probe."""
        room, self._undecided, self.displaced = self._undecided, None, None
        if room:
            self._end_glimpse(room)

    def _note_glimpse(self, offset: int, data: Bytes, room: Copies) -> bool:
        with contextlib.suppress(OSError):
            self._glimpse = self._glimpse or Spool(room.folder, room)
            return self._glimpse.write_if_room(offset, data)
        return False

    def _end_glimpse(self, room: Copies) -> None:
        """It is reading in earnest, so the new values count."""
        glimpse, self._glimpse, self._may_be_glimpse = self._glimpse, None, False
        if glimpse:
            for start, stop in _pieces(glimpse.written):
                self._keep(start, glimpse.read(start, stop), room)

    def _keep(self, offset: int, data: Bytes, room: Copies) -> None:
        span = offset, offset + len(data)
        with contextlib.suppress(OSError):  # a full disk is no reason to fail a read
            self._spool = spool = self._spool or Spool(room.folder, room)
            new = sum(map(len, spool.written.gaps(*span)))
            if self.nbytes + new <= room.most_of_one and spool.write_if_room(offset, data):
                return
            for old in spool.written.within(*span):  # newer values replace those, and need no room
                spool.write(old.start, memoryview(data)[old.start - offset : old.stop - offset])
            if not new:
                return
        self._note_checksum(span, data)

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

    def __init__(self, reading: Reading, room: Copies) -> None:
        self._reading, self._room = reading, room
        self._given = Stretches()
        self._lock = threading.Lock()

    def note(self, offset: int, data: Bytes, *, is_own: bool) -> None:
        stop, view = offset + len(data), memoryview(data)
        with self._lock:
            for span in [range(offset, stop)] if is_own else self._given.gaps(offset, stop):
                part = view[span.start - offset : span.stop - offset]
                self._reading.note(span.start, part, self._room)
            self._given.add(offset, stop)


def _pieces(spans: Iterable[range]) -> Iterator[tuple[int, int]]:
    for span in spans:
        for start in span[::PIECE_BYTES]:
            yield start, min(start + PIECE_BYTES, span.stop)
