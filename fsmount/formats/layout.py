"""A file as a row of segments, so that one reader and one writer serve every format."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from fsmount.formats.runs import Runs
from fsmount.store.arrays import Array
from fsmount.store.arrays.views.values import narrowest
from fsmount.store.kv.values import Bytes
from fsmount.store.reading.sequential import sequential_reader


class NotOfferedError(Exception):
    """A format cannot hold an array exactly."""

    def __init__(self, reason: str, view: str | None = None, *, listed: str | None = None) -> None:
        super().__init__(reason)
        self.view = view
        """A path of views under which the format does work."""
        self.listed = listed
        """A view to show in the folder, so that a file dialog can reach it."""


class Content(Protocol):
    @property
    def size(self) -> int: ...

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes | None:
        """Exactly those bytes, all within the size.

        Without `wait` this holds up every other request, and gives None rather than block.
        """


@dataclass(frozen=True)
class Literal:
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes:
        return self.data[start:stop]


@dataclass(frozen=True)
class Generated:
    size: int
    render: Callable[[int, int], Bytes]
    is_instant: bool = False
    """Whether `render` is pure arithmetic, and so need not wait for a thread."""

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes | None:
        return self.render(start, stop) if wait or self.is_instant else None


def padding(size: int) -> Generated:
    return Generated(size, lambda start, stop: bytes(stop - start), is_instant=True)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Pixels:
    """An array's elements in C order."""

    def __init__(self, array: Array, *, big_endian: bool = False) -> None:
        self.array = array
        self.dtype = array.dtype.newbyteorder(">") if big_endian else array.dtype
        self.size = array.description.nbytes

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes | None:
        first, skipped = divmod(start, self.dtype.itemsize)
        last = -(-stop // self.dtype.itemsize)
        # Tiles stay narrow, and widen in the one copy that a reply needs anyway.
        reader = sequential_reader(narrowest(self.array))
        values = (reader.read if wait else reader.read_nowait)(first, last, self.dtype)
        if values is None:
            return None
        raw = values.view(np.uint8)
        return raw[skipped : skipped + stop - start].data


@dataclass(frozen=True)
class Records:
    """Arrays that take turns, each with one position of its first axis at a time."""

    size: int
    members: Sequence[tuple[Runs, Pixels]]
    has_writable_last: bool = False

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes | None:
        parts = []
        for runs, pixels in self.members:
            first, last = runs.bytes_before(start), runs.bytes_before(stop)
            if first < last:
                if (part := pixels.read(first, last, wait=wait)) is None:
                    return None
                if last - first == stop - start:
                    return part
                parts.append((runs, part))
        data = np.zeros(stop - start, np.uint8)
        for runs, part in parts:
            data[runs.within(start, stop)] = np.frombuffer(part, np.uint8)
        return data.data


def read_only(content: Content) -> Content:
    """Hides `Pixels` from writers, for values that only accompany the file's array."""
    return Layout(content)


class Layout:
    """A file's size must be known, and any range of it readable, without making the whole file."""

    bypasses_page_cache = False
    """Then the kernel reads nothing ahead, but the file cannot be mapped."""
    scratch: Sequence[range] = ()
    """Bytes of the header that a program may write in place, to no effect, such as a lock flag."""
    is_refused_at_close = False
    """A change to the header fails the close and not the write, which would crash its library."""

    def __init__(self, *segments: Content, also_reads: Sequence[Array] = ()) -> None:
        self.segments = segments
        self.also_reads = tuple(also_reads)
        """Arrays in the file beside its own, such as coordinates and coarser levels."""
        self._starts = [0, *itertools.accumulate(segment.size for segment in segments)]
        self.size = self._starts[-1]

    def spans(self, start: int, stop: int) -> Iterator[tuple[Content, int, int, int]]:
        """Each segment under a range: its offset in the file, and the range within it."""
        for number in range(bisect.bisect_right(self._starts, start) - 1, len(self.segments)):
            offset, end = self._starts[number : number + 2]
            if offset >= stop:
                return
            if end > offset:
                yield self.segments[number], offset, max(start - offset, 0), min(stop, end) - offset

    @property
    def headers(self) -> list[bytes]:
        return [segment.data for segment in self.segments if isinstance(segment, Literal)]

    def pixels(self) -> list[tuple[Runs, Pixels]]:
        """The elements of the file's own array, and where they lie."""
        found = []
        for offset, segment in zip(self._starts, self.segments, strict=False):
            if isinstance(segment, Pixels):
                found.append((Runs(offset, segment.size, segment.size), segment))
            elif isinstance(segment, Records) and segment.has_writable_last:
                runs, pixels = segment.members[-1]
                found.append((replace(runs, start=offset + runs.start), pixels))
        return found

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes | None:
        parts = []
        for segment, _, first, last in self.spans(start, stop):
            if (part := segment.read(first, last, wait=wait)) is None:
                return None
            parts.append(part)
        return parts[0] if len(parts) == 1 else b"".join(parts)
