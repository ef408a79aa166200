"""One column of one row group, as a series of pages of which none is large."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from fsmount.store.drivers.parquet import thrift
from fsmount.store.drivers.parquet.fetching import fetch_in_order
from fsmount.store.drivers.parquet.pages import decompression, runs, values
from fsmount.store.drivers.parquet.pages.stream import Stream
from fsmount.store.drivers.parquet.part import Part, span_of
from fsmount.store.kv.values import Bytes

_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_DETAILS_FIELD = {_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}
_INDICES = (values.PLAIN_DICTIONARY, values.RLE_DICTIONARY)
_WIDTHS = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_MOST_HEADER_BYTES = 16 << 20  # as in pyarrow
_LEVELS_PER_PAGE = 1 << 16
# Early parquet-mr left the dictionary's header out of a chunk's size.
_UNCOUNTED_BYTES = 100


@dataclass(frozen=True)
class _Page:
    header: bytes
    start: int
    """Of its body, in the file."""
    kind: int
    size: int
    stored_size: int
    checksum: int | None
    details: dict[int, int]
    """The numbers in the header of its own kind, by their fields in parquet.thrift."""

    @property
    def count(self) -> int:
        return self.details.get(1, 0)

    @property
    def encoding(self) -> int | None:
        return self.details.get(4 if self.kind == _DATA_V2 else 2)


class Chunk:
    """Small pages pass as they are. So do those whose codec or encoding we cannot cut."""

    def __init__(self, part: Part, group: int, leaf: int, largest_page: int, window: int) -> None:
        footer = part.footer()
        chunk, column = footer.row_group(group).column(leaf), footer.schema.column(leaf)
        self._part, self._largest_page, self._window = part, largest_page, window
        self._span, self._count, self._codec = span_of(chunk), chunk.num_values, chunk.compression
        self._most_levels = column.max_repetition_level, column.max_definition_level
        self._width = _WIDTHS.get(column.physical_type, column.length or None)
        # pyarrow takes every page of this writer to be compressed, and ours are not.
        is_misread = (footer.created_by or "").startswith("parquet-cpp version 1.")
        is_bits = column.physical_type == "BOOLEAN"
        self._can_cut = self._codec in decompression.CODECS and not (is_misread or is_bits)

    def pages(self) -> Iterator[Bytes]:
        start = self._span.start
        stop = min(self._span.stop + _UNCOUNTED_BYTES, self._part.stat.size)
        stored, seen = self._fetch(start, stop), 0
        dictionary: tuple[values.LargeDictionary, int] | None = None
        while seen < self._count:
            page = _read_header(stored, start)
            is_data, end = page.kind in (_DATA, _DATA_V2), page.start + page.stored_size
            is_large = self._can_cut and page.size > self._largest_page
            seen += page.count * is_data
            if page.kind == _DICTIONARY and is_large and page.count:
                dictionary = self._dictionary(page), page.size // page.count
                stored, start = self._fetch(end, stop), end
            elif is_data and (
                (dictionary and page.encoding in _INDICES)
                or (is_large and page.encoding in (values.PLAIN, *_INDICES))
            ):
                yield from self._cut(page, Stream(stored.pieces(page.stored_size)), dictionary)
                stored.skip(end - start - stored.position)
            else:
                yield page.header
                yield from stored.pieces(page.stored_size)

    def _fetch(self, start: int, stop: int) -> Stream:
        return Stream(fetch_in_order(self._part, range(start, stop), self._window))

    def _dictionary(self, page: _Page) -> values.LargeDictionary:
        self._verify(page)
        key, cache = (self._part.key, "dictionary", page.start), self._part.engine.cache
        return values.LargeDictionary(
            cache, key, partial(self._body, page), self._width, page.count
        )

    def _verify(self, page: _Page) -> None:
        """In a pass of its own, since no value may be handed on before its page is known good."""
        if page.checksum is not None:
            checksum = 0
            stored = self._fetch(page.start, page.start + page.stored_size)
            for piece in stored.pieces(page.stored_size):
                checksum = zlib.crc32(piece, checksum)
            if checksum != page.checksum & 0xFFFFFFFF:
                raise pa.ArrowInvalid("a page does not match its checksum")

    def _body(self, page: _Page, stored: Stream | None = None) -> Stream:
        """Decompressed. Without `stored`, it is fetched anew."""
        stop = page.start + page.stored_size
        source = stored or self._fetch(page.start, stop)
        is_v2 = page.kind == _DATA_V2
        uncompressed = page.details.get(5, 0) + page.details.get(6, 0) if is_v2 else 0
        codec = self._codec if not is_v2 or page.details.get(7, True) else "UNCOMPRESSED"
        again = partial(self._part.fetch, page.start + uncompressed, stop)

        def pieces() -> Iterator[Bytes]:
            yield from source.pieces(uncompressed)
            if source.peek(1):
                yield from decompression.decompress(codec, source, again)

        return Stream(pieces())

    def _cut(
        self, page: _Page, stored: Stream, dictionary: tuple[values.LargeDictionary, int] | None
    ) -> Iterator[Bytes]:
        self._verify(page)
        body = self._body(page, stored)
        kinds = zip(self._most_levels, (4, 3) if page.kind == _DATA else (6, 5), strict=True)
        levels = [self._levels(page, body, most, field) for most, field in kinds]
        source: values.Values
        if page.encoding == values.PLAIN:
            source = values.PlainValues(body, self._width)
        else:
            source = indices = values.Indices(body)
            if dictionary:
                source = values.LookedUpValues(indices, *dictionary)
        for first in range(0, page.count, _LEVELS_PER_PAGE):
            count = min(_LEVELS_PER_PAGE, page.count - first)
            yield from self._small_pages(
                count, [None if each is None else each.take(count) for each in levels], source
            )

    def _levels(self, page: _Page, body: Stream, most: int, field: int) -> runs.Runs | None:
        """They lie before all the values, so long ones are read through a stream of their own."""
        if page.kind == _DATA_V2:
            size = page.details.get(field, 0)
        elif most and page.details.get(field) != values.RLE:
            raise pa.ArrowInvalid("a large page has its levels in a deprecated encoding")
        else:
            size = int.from_bytes(body.take(4), "little") if most else 0
        if size <= self._largest_page // 8:
            stored = Stream([bytes(body.take(size))])
        else:
            second = self._body(page)
            second.skip(body.position)
            stored = Stream(second.pieces(size))
            body.skip(size)
        return runs.Runs(stored, most.bit_length()) if most else None

    def _small_pages(
        self, count: int, levels: list[np.ndarray | None], source: values.Values
    ) -> Iterator[Bytes]:
        repetitions, definitions = levels
        most_defined = self._most_levels[1]
        present: np.ndarray | range = range(count)
        if definitions is not None and not (is_present := definitions == most_defined).all():
            present = np.flatnonzero(is_present)
        start = done = 0
        while start < count:
            taken, data = source.take(len(present) - done) if len(present) else (0, b"")
            done += taken
            stop = int(present[done]) if done < len(present) else count
            repeated, defined = (
                b"" if each is None else runs.encode(each[start:stop], most.bit_length())
                for each, most in zip(levels, self._most_levels, strict=True)
            )
            total = rows = stop - start
            if repetitions is not None:
                rows -= int(np.count_nonzero(repetitions[start:stop]))
            encoding = source.encoding if taken else values.PLAIN
            details = total, total - taken, rows, encoding, len(defined), len(repeated)
            yield _header(len(repeated) + len(defined) + len(data), details) + repeated + defined
            yield data
            start = stop


def _header(size: int, details: tuple[int, ...]) -> bytes:
    """Of the second version, which can be uncompressed among compressed pages."""
    fields = [thrift.integer(number, value) for number, value in enumerate(details, 1)]
    inner = thrift.struct([*fields, (7, thrift.FALSE, b"")])
    sizes = thrift.integer(2, size), thrift.integer(3, size)
    return thrift.struct([thrift.integer(1, _DATA_V2), *sizes, (8, thrift.STRUCT, inner)])


def _read_header(stored: Stream, origin: int) -> _Page:
    """`origin` is where `stored` starts in the file."""
    wanted = 1
    while True:
        reader = thrift.Reader(window := stored.peek(wanted))
        try:
            fields = reader.struct()
            break
        except IndexError:
            if not wanted <= len(window) <= _MOST_HEADER_BYTES:
                raise pa.ArrowInvalid("a page's header has no end") from None
            wanted = 2 * len(window)
    numbers = _numbers(fields)
    kind, size, stored_size = (numbers.get(number, -1) for number in (1, 2, 3))
    details = _numbers(fields.get(_DETAILS_FIELD.get(kind, 0)))
    if not all(0 <= value < 1 << 31 for value in (kind, size, stored_size, *details.values())):
        raise pa.ArrowInvalid("a page's header is malformed")
    header = bytes(stored.take(reader.position))
    start = origin + stored.position
    return _Page(header, start, kind, size, stored_size, numbers.get(4), details)


def _numbers(fields: object) -> dict[int, int]:
    pairs = fields.items() if isinstance(fields, dict) else ()
    return {number: value for number, value in pairs if isinstance(value, int)}
