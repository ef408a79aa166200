"""Decoding a stream that has no index, a piece at a time, from its start onwards."""

import abc
import bz2
import copy
import re
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fsmount.store.errors import CorruptDataError
from fsmount.store.kv.values import Bytes

Read = Callable[[int, int], Bytes]
"""The bytes from a start to a stop, clipped at the end of the file."""

_INPUT_BYTES = 16 << 10
_GZIP_MAGIC, _BZIP2_MAGIC = b"\x1f\x8b", b"BZh"
_SEPARATORS = re.compile(rb"[\s,]+")


class CutShortError(CorruptDataError):
    """More bytes could make the file whole."""


class Decoder(abc.ABC):
    can_be_copied = True

    def __init__(self, start: int) -> None:
        self.used = start
        """How far it has read in the file."""
        self.position = 0
        """How many bytes it has given."""

    def take(self, read: Read, count: int) -> bytes:
        """Fewer only at the end of the stream."""
        parts, stop = [], self.position + count
        while self.position < stop and (part := self._more(read, stop - self.position)) is not None:
            parts.append(part)
            self.position += len(part)
        return b"".join(parts)

    def copy(self) -> "Decoder":
        return copy.copy(self)

    @abc.abstractmethod
    def _more(self, read: Read, most: int) -> bytes | None:
        """None at the end."""


class _Compressed(Decoder):
    """One stream may follow another, as from bgzip or pbzip2."""

    magic: bytes
    _state: Any = None

    def _more(self, read: Read, most: int) -> bytes | None:
        if self._state is None or self._state.eof:
            start = bytes(read(self.used, self.used + len(self.magic)))
            if self._state and not (start and self.magic.startswith(start)):
                return None
            self._state = self._new_state()
        try:
            return self._decode(read, most)
        except (zlib.error, OSError) as error:
            raise CorruptDataError(f"its compressed values are damaged ({error})") from None

    @abc.abstractmethod
    def _new_state(self) -> Any: ...

    @abc.abstractmethod
    def _decode(self, read: Read, most: int) -> bytes: ...


class Gzip(_Compressed):
    """By zlib, as ISA-L's state cannot be copied."""

    magic = _GZIP_MAGIC

    def copy(self) -> Decoder:
        other = copy.copy(self)
        other._state = self._state.copy() if self._state else None
        return other

    def _new_state(self) -> Any:
        return zlib.decompressobj(32 + zlib.MAX_WBITS)

    def _decode(self, read: Read, most: int) -> bytes:
        state, data = self._state, read(self.used, self.used + _INPUT_BYTES)
        decoded = state.decompress(data, most)
        if not (data or decoded or state.eof):
            raise CutShortError("its compressed values are cut short")
        self.used += len(data) - len(state.unused_data if state.eof else state.unconsumed_tail)
        return decoded


class Bzip2(_Compressed):
    magic, can_be_copied = _BZIP2_MAGIC, False

    def _new_state(self) -> Any:
        return bz2.BZ2Decompressor()

    def _decode(self, read: Read, most: int) -> bytes:
        state = self._state
        data = read(self.used, self.used + _INPUT_BYTES) if state.needs_input else b""
        if state.needs_input and not data:
            raise CutShortError("its compressed values are cut short")
        decoded = state.decompress(data, most)
        self.used += len(data) - len(state.unused_data)
        return decoded


class Text(Decoder):
    """Numbers between white space or commas."""

    def __init__(self, start: int, dtype: np.dtype) -> None:
        super().__init__(start)
        self._dtype, self._ready = dtype, b""

    def _more(self, read: Read, most: int) -> bytes | None:
        if not self._ready:
            if not (text := bytes(read(self.used, self.used + _INPUT_BYTES))):
                return None
            words = _SEPARATORS.split(text)
            cut = words.pop() if len(text) == _INPUT_BYTES and len(words) > 1 else b""
            number: Any = float if self._dtype.kind == "f" else int
            try:
                self._ready = np.array([number(w) for w in words if w], self._dtype).tobytes()
            except (ValueError, OverflowError) as error:
                raise CorruptDataError(f"its text is not {self._dtype}: {error!s:.99}") from None
            self.used += len(text) - len(cut)
        part, self._ready = self._ready[:most], self._ready[most:]
        return part


def decoder_for(encoding: str, start: int, dtype: np.dtype) -> Decoder:
    return Text(start, dtype) if encoding == "text" else _BY_NAME[encoding](start)


def compression_of(start: bytes) -> str:
    """Of a whole file, by its first bytes."""
    return next((name for name, kind in _BY_NAME.items() if start.startswith(kind.magic)), "raw")


_BY_NAME: dict[str, type[Gzip | Bzip2]] = {"gzip": Gzip, "bzip2": Bzip2}
