"""Bytes that arrive in pieces of one size, and are wanted in pieces of another."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from fsmount.store.kv.values import Bytes


class Stream:
    def __init__(self, pieces: Iterable[Bytes]) -> None:
        self._pieces = iter(pieces)
        self._held = memoryview(b"")
        self.position = 0

    def peek(self, size: int) -> memoryview:
        """At least `size` bytes, unless the stream ends first."""
        if (held := len(self._held)) < size:
            parts: list[Bytes] = [self._held] if held else []
            while held < size and (piece := next(self._pieces, None)) is not None:
                parts.append(piece)
                held += len(piece)
            self._held = memoryview(parts[0] if len(parts) == 1 else b"".join(parts))
        return self._held

    def read(self, size: int) -> memoryview:
        """At most `size` bytes, and fewer only at the end."""
        taken = self.peek(size)[:size]
        self._held = self._held[size:]
        self.position += len(taken)
        return taken

    def take(self, size: int) -> memoryview:
        if len(taken := self.read(size)) != size:
            raise pa.ArrowInvalid("a page ends too soon")
        return taken

    def pieces(self, size: int) -> Iterator[memoryview]:
        """The next `size` bytes, without joining them."""
        stop = self.position + size
        while self.position < stop:
            yield self.take(min(stop - self.position, len(self.peek(1))) or 1)

    def skip(self, size: int) -> None:
        for _ in self.pieces(size):
            pass
