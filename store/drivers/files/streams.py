"""Arrays whose values are one compressed stream, or text, and so cannot be fetched by range."""

import bisect
from collections.abc import Callable

import numpy as np

from fsmount.store.arrays import ChunkIndex, Description
from fsmount.store.arrays.array import Origin
from fsmount.store.arrays.chunked import MadeArray
from fsmount.store.arrays.stored import NodeArray
from fsmount.store.drivers.files.decoders import CutShortError, Decoder
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.errors import ConflictError, CorruptDataError, ReplacedError
from fsmount.store.kv.values import ANY_AGE
from fsmount.store.location import derive_key
from fsmount.store.runtime.cache import Keep
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.jobs import JobLock, current_job

_BLOCK_BYTES = MIB
_PLACE_BYTES = 64 << 10
"""zlib's window and tables, with the input that it has not used."""
_MOST_PLACES, _MOST_CURSORS = 1024, 2
_CURSOR_BYTES = 4 * MIB
"""At most, which is bzip2's."""
_CHECKED_FIRST_BYTES = 64 * MIB


class _Stream:
    """Decoded blocks go to the cache. A read goes on from the nearest place before it.

    Those are where earlier reads stopped, and copies of the decoder at even steps. So a read
    straight through decodes each byte once, and any other goes back by at most one step.
    """

    def __init__(
        self,
        file: SourceFile,
        key: str,
        new_decoder: Callable[[], Decoder],
        span: range,
        spare: int,
    ) -> None:
        """`span` has the values, among the decoded bytes. `spare` more may follow them."""
        self._spare = spare
        self._file, self._key, self._new_decoder, self._span = file, key, new_decoder, span
        self._cache, self._lock = file.engine.cache, JobLock()
        self._blocks = -(-len(span) // _BLOCK_BYTES)
        room = max(1, min(_MOST_PLACES, self._cache.capacity // 16 // _PLACE_BYTES, self._blocks))
        self._step = -(-self._blocks // room)
        self._places: list[Decoder] = []
        self._cursors: list[Decoder] = []
        self._input = 0, b""
        self._input_bytes = min(self._cache.capacity // 32, 4 * MIB if file.store.waits else MIB)
        self._can_go_back = new_decoder().can_be_copied
        held = room * _PLACE_BYTES if self._can_go_back else _MOST_CURSORS * _CURSOR_BYTES
        self.nbytes = held + min(self._input_bytes, file.stat.size)
        # Only the checksum at the end shows damage, so a stream that is quick to decode goes first.
        self._is_unchecked = len(span) <= min(_CHECKED_FIRST_BYTES, self._cache.capacity // 4)

    def block(self, number: int) -> np.ndarray:
        found = self._cache.get_nowait((self._key, number), not_before=ANY_AGE)
        if found is not None and not self._is_unchecked:
            return found
        with self._lock:
            if self._is_unchecked:
                self._decode_to(self._blocks - 1)
                self._is_unchecked = False
            return self._cached(number, lambda: self._decode_to(number))

    def _cached(self, number: int, make: Callable[[], np.ndarray]) -> np.ndarray:
        """gzip is decoded again about as fast as a spilled block is read."""
        is_costly = self._file.store.is_remote or not self._can_go_back
        keep = Keep.OR_SPILL if is_costly else Keep.IN_MEMORY
        return self._cache.get((self._key, number), make, keep=keep)

    def _decode_to(self, wanted: int) -> np.ndarray:
        """Read-ahead comes out of order, so the blocks on the way will probably be asked for."""
        decoder, near = self._decoder_before(wanted), self._cache.capacity // 4 // _BLOCK_BYTES
        while decoder.position < self._span.start:
            self._take(decoder, min(_BLOCK_BYTES, self._span.start - decoder.position))
        for number in range(self._number_at(decoder), wanted + 1):
            if self._can_go_back and number == len(self._places) * self._step:
                self._places.append(decoder.copy())
            data = self._take(decoder, min(_BLOCK_BYTES, self._span.stop - decoder.position))
            if number == self._blocks - 1:
                self._check_end(decoder)
            block = np.frombuffer(data, np.uint8)
            if number < wanted and (wanted - number <= near or not self._can_go_back):
                self._cached(number, block.view)
        if wanted < self._blocks - 1:
            self._cursors = [*self._cursors, decoder][-_MOST_CURSORS:]
        return block

    def _decoder_before(self, wanted: int) -> Decoder:
        """It is ours alone, so that one that fails half-way is never used again."""
        after = bisect.bisect_right(self._places, wanted, key=self._number_at)
        place = self._places[after - 1] if after else None
        cursors = [each for each in self._cursors if self._number_at(each) <= wanted]
        cursor = max(cursors, key=self._number_at, default=None)
        if cursor and not (place and place.position > cursor.position):
            self._cursors.remove(cursor)
            return cursor
        return place.copy() if place else self._new_decoder()

    def _number_at(self, decoder: Decoder) -> int:
        return (decoder.position - self._span.start) // _BLOCK_BYTES

    def _take(self, decoder: Decoder, count: int) -> bytes:
        if len(data := decoder.take(self._read, count)) < count:
            raise CutShortError(f"it has {decoder.position} of {self._span.stop} decoded bytes")
        current_job().note_progress()
        current_job().check()
        return data

    def _check_end(self, decoder: Decoder) -> None:
        if len(decoder.take(self._read, self._spare + 1)) > self._spare:
            raise CorruptDataError("it holds more values than its header says")

    def _read(self, start: int, stop: int) -> bytes:
        first, data = self._input
        if start < first or min(stop, self._file.stat.size) > first + len(data):
            first, data = start, bytes(self._file.read_once(start, start + self._input_bytes))
            self._input = first, data
        return data[start - first : stop - first]


def refuse_if_damaged(inside: Inside, file: SourceFile) -> None:
    """Only a read can find some damage. From then on the file is an error, as any bad one is."""
    if damage := file.engine.metadata.get_nowait(_damage_key(inside, file), not_before=ANY_AGE):
        raise file.refusal(damage)


def _damage_key(inside: Inside, file: SourceFile) -> str:
    return derive_key(inside.file.identity, file.identity, "damage")


class StreamArray(MadeArray, NodeArray):
    """Values in C order, from `offset` among the decoded bytes, in the chunks of `run_chunks`."""

    def __init__(
        self,
        description: Description,
        inside: Inside,
        file: SourceFile,
        new_decoder: Callable[[], Decoder],
        offset: int,
        stored: np.dtype,
        spare: int,
    ) -> None:
        self.home, self.path, self._spare = inside, "", spare
        self._file, self._new_decoder, self._stored = file, new_decoder, stored
        self._span = range(offset, offset + description.nbytes)
        self._damage_key = _damage_key(inside, file)
        modified_ns = max(file.stat.modified_ns, inside.file.stat.modified_ns)
        sources = frozenset({inside.location("")})
        origin = Origin(file.engine, sources, file.store.is_remote, modified_ns)
        super().__init__(description, origin, derive_key(inside.file.identity, file.identity))

    @property
    def is_costly(self) -> bool:
        """The stream keeps its own blocks."""
        return False

    def load_chunk(self, index: ChunkIndex) -> np.ndarray:
        box, size = self.chunk_box(index), self._stored.itemsize
        first, last = (
            int(np.ravel_multi_index([side[end] for side in box], self.shape)) for end in (0, -1)
        )
        start, stop = first * size, (last + 1) * size
        numbers = range(start // _BLOCK_BYTES, (stop - 1) // _BLOCK_BYTES + 1)
        parts = [
            self._block(n)[max(0, start - n * _BLOCK_BYTES) : stop - n * _BLOCK_BYTES]
            for n in numbers
        ]
        values = np.concatenate(parts).view(self._stored).reshape([*map(len, box)])
        return values.astype(self.dtype, copy=False)

    def _block(self, number: int) -> np.ndarray:
        """The stream lies in the cache too, so that it counts against the budget."""
        key = derive_key(self.key, "decoded")
        stream = self.engine.cache.get(
            key, lambda: _Stream(self._file, key, self._new_decoder, self._span, self._spare)
        )
        try:
            return stream.block(number)
        except CorruptDataError as error:
            self.engine.metadata.put(self._damage_key, str(error))
            self._file.note_replaced()  # so that it is opened again, and refused
            raise CorruptDataError(f"{self._file.url} is corrupt: {error}") from None
        except ConflictError:
            raise ReplacedError(f"{self._file.url} has changed since it was opened") from None
