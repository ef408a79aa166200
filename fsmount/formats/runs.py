"""Where an array's bytes lie in a file that has other things between them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Runs:
    """`count` runs of `length` bytes, whose starts are `stride` apart."""

    start: int
    length: int
    stride: int
    count: int = 1

    def __iter__(self) -> Iterator[range]:
        starts = (self.start + number * self.stride for number in range(self.count))
        return (range(start, start + self.length) for start in starts)

    @property
    def stop(self) -> int:
        return self.start + (self.count - 1) * self.stride + self.length

    def bytes_before(self, offset: int) -> int:
        """How many of ours lie before that place in the file."""
        if offset >= self.stop:
            return self.count * self.length
        whole, rest = divmod(max(0, offset - self.start), self.stride or 1)
        return whole * self.length + min(rest, self.length)

    def span_of(self, first: int, last: int) -> range:
        """The stretch of the file from our byte `first` up to our byte `last`."""
        if first >= last:
            return range(0)
        return range(self._offset_of(first), self._offset_of(last - 1) + 1)

    def within(self, start: int, stop: int) -> slice | np.ndarray:
        """An index that takes our bytes from that stretch of the file."""
        span = self.span_of(first := self.bytes_before(start), last := self.bytes_before(stop))
        if len(span) == last - first:
            return slice(span.start - start, span.stop - start) if span else slice(0)
        ours, stretch = np.zeros(stop - start, bool), slice(span.start - start, span.stop - start)
        head = self.length - first % self.length
        rest = ours[stretch][head + self.stride - self.length :]
        whole = len(rest) // self.stride
        ours[stretch][:head] = True
        rest[: whole * self.stride].reshape(whole, self.stride)[:, : self.length] = True
        rest[whole * self.stride :] = True
        return ours

    def _offset_of(self, byte: int) -> int:
        whole, rest = divmod(byte, self.length)
        return self.start + whole * self.stride + rest
