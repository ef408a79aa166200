"""The indexes that list chunks in a row: the fixed array and the extensible array."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fsmount.store.drivers.files.hdf5.fields import NOWHERE, Fields, addresses_in
from fsmount.store.drivers.files.hdf5.indexes.base import (
    CHECKSUM_BYTES,
    Index,
    expect,
    grouped,
    verify,
)


class _Run(NamedTuple):
    """Entries that have one checksum, and those of them that are wanted."""

    address: int
    prefix_bytes: int
    length: int
    entries: np.ndarray
    rows: np.ndarray
    """Where they go in the result."""


class _Header(NamedTuple):
    entry_bytes: int
    page_length: int
    length: int
    block: int | None


class _Listing(Index):
    def _copy(self, table: np.ndarray, runs: Sequence[_Run], entry_bytes: int) -> None:
        def parse(fields: Fields, position: int) -> np.ndarray:
            fields.take(runs[position].prefix_bytes)
            rows = fields.rows(runs[position].length, entry_bytes)
            verify(fields)
            return self.table_in(rows)

        spans = [
            (r.address, r.prefix_bytes + r.length * entry_bytes + CHECKSUM_BYTES) for r in runs
        ]
        for run, found in zip(runs, self.nodes(spans, parse), strict=True):
            table[run.rows] = found[run.entries]

    def _pages(self, block: _Run, header: _Header, are_written: np.ndarray) -> list[_Run]:
        """Of a long block. They follow its prefix and the checksum of that."""
        first, each = block.address + block.prefix_bytes + CHECKSUM_BYTES, header.page_length
        page_bytes = each * header.entry_bytes + CHECKSUM_BYTES
        return [
            _Run(
                *(first + page * page_bytes, 0, min(each, block.length - page * each)),
                *(block.entries[some] % each, block.rows[some]),
            )
            for page, some in grouped(block.entries // each)
            if are_written[page]
        ]


class FixedArray(_Listing):
    def fill_in(self, table: np.ndarray, indices: np.ndarray, start: int) -> None:
        size = 12 + self.address_bytes + self.layout.addressing.length_bytes
        (header,) = self.nodes([(start, size)], self._header)
        if header.block is None:
            return
        pages = -(-header.length // header.page_length)
        bitmap_bytes = -(-pages // 8) if pages > 1 else 0
        prefix_bytes, numbers = 6 + self.address_bytes + bitmap_bytes, self.in_a_row(indices)
        runs = [_Run(header.block, prefix_bytes, header.length, numbers, np.arange(len(indices)))]

        def bitmap(fields: Fields, _: int) -> np.ndarray:
            expect(fields, b"FADB")
            fields.address()
            bits = fields.rows(1, bitmap_bytes)
            verify(fields)
            return np.unpackbits(bits)

        if bitmap_bytes:
            (are_written,) = self.nodes([(header.block, prefix_bytes + CHECKSUM_BYTES)], bitmap)
            runs = self._pages(runs[0], header, are_written)
        self._copy(table, runs, header.entry_bytes)

    def _header(self, fields: Fields, _: int) -> _Header:
        expect(fields, b"FAHD")
        header = _Header(fields.number(1), 1 << fields.number(1), fields.length(), fields.address())
        verify(fields)
        return header


class _Growth(NamedTuple):
    """After the first few entries come tiers of blocks, each tier twice as long as the last."""

    first_entries: int
    least_length: int
    """Of a block."""
    tiers: int
    direct_tiers: int
    """The top node lists the blocks of these. Each later tier has a node of its own."""
    offset_bytes: int

    def blocks_in(self, tier: int) -> int:
        return 1 << tier // 2

    def block_length(self, tier: int) -> int:
        return self.least_length << (tier + 1) // 2

    def blocks_before(self, tier: int) -> int:
        return sum(map(self.blocks_in, range(tier)))


class _Tier(NamedTuple):
    blocks: np.ndarray
    are_written: np.ndarray
    """The pages of all its blocks."""


class ExtensibleArray(_Listing):
    def fill_in(self, table: np.ndarray, indices: np.ndarray, start: int) -> None:
        size = 16 + self.address_bytes + 6 * self.layout.addressing.length_bytes
        ((header, growth),) = self.nodes([(start, size)], self._header)
        if header.block is None:
            return
        first, pointers = self._top(header.block, header, growth)
        numbers = self.in_a_row(indices)
        is_first = numbers < growth.first_entries
        table[is_first] = first[numbers[is_first]]
        rows = np.flatnonzero(~is_first & (numbers < header.length))
        later = numbers[rows] - growth.first_entries
        by_tier = dict(grouped(np.frexp(later // growth.least_length + 1)[1] - 1))
        prefix_bytes, runs = 6 + self.address_bytes + growth.offset_bytes, []
        for number, tier in self._tiers([*by_tier], pointers, header, growth).items():
            length, some = growth.block_length(number), by_tier[number]
            within = later[some] - growth.least_length * ((1 << number) - 1)
            pages = length // header.page_length
            for block, ours in grouped(within // length):
                if (address := int(tier.blocks[block])) != NOWHERE:
                    run = _Run(
                        address, prefix_bytes, length, within[ours] % length, rows[some[ours]]
                    )
                    are_written = tier.are_written[block * pages :]
                    runs += self._pages(run, header, are_written) if pages > 1 else [run]
        self._copy(table, runs, header.entry_bytes)

    def _header(self, fields: Fields, _: int) -> tuple[_Header, _Growth]:
        expect(fields, b"EAHD")
        entry_bytes, bits, first_entries, least_length, least_blocks, page_bits = fields.take(6)
        length, block = [fields.length() for _ in range(6)][4], fields.address()
        verify(fields)
        tiers, direct = bits + 2 - least_length.bit_length(), 2 * (least_blocks.bit_length() - 1)
        growth = _Growth(first_entries, least_length, tiers, direct, -(-bits // 8))
        return _Header(entry_bytes, 1 << page_bits, length, block), growth

    def _top(self, address: int, header: _Header, growth: _Growth) -> tuple[np.ndarray, np.ndarray]:
        """The first entries, and the addresses of the direct blocks and then of the later tiers."""
        count = growth.blocks_before(growth.direct_tiers) + growth.tiers - growth.direct_tiers

        def parse(fields: Fields, _: int) -> tuple[np.ndarray, np.ndarray]:
            expect(fields, b"EAIB")
            fields.address()
            entries = fields.rows(growth.first_entries, header.entry_bytes)
            pointers = fields.rows(count, self.address_bytes)
            verify(fields)
            return self.table_in(entries), addresses_in(pointers)

        size = 10 + (1 + count) * self.address_bytes + growth.first_entries * header.entry_bytes
        return self.nodes([(address, size)], parse)[0]

    def _tiers(
        self, numbers: list[int], pointers: np.ndarray, header: _Header, growth: _Growth
    ) -> dict[int, _Tier]:
        """Those of them in which anything was written."""
        direct, no_pages = growth.direct_tiers, np.empty(0, np.uint8)
        found = {
            n: _Tier(pointers[growth.blocks_before(n) :], no_pages) for n in numbers if n < direct
        }
        addresses = pointers[growth.blocks_before(direct) :].tolist()
        later = [n for n in numbers if n >= direct and addresses[n - direct] != NOWHERE]
        prefix_bytes = self.address_bytes + growth.offset_bytes

        def bitmap_bytes(tier: int) -> int:
            pages = growth.block_length(tier) // header.page_length
            return growth.blocks_in(tier) * -(-pages // 8) if pages > 1 else 0

        def size(tier: int) -> int:
            return (
                10 + prefix_bytes + bitmap_bytes(tier) + growth.blocks_in(tier) * self.address_bytes
            )

        def parse(fields: Fields, position: int) -> _Tier:
            expect(fields, b"EASB")
            fields.take(prefix_bytes)
            bits = fields.rows(1, bitmap_bytes(later[position]))
            blocks = fields.rows(growth.blocks_in(later[position]), self.address_bytes)
            verify(fields)
            return _Tier(addresses_in(blocks), np.unpackbits(bits))

        spans = [(addresses[n - direct], size(n)) for n in later]
        return found | dict(zip(later, self.nodes(spans, parse), strict=True))
