"""The B-trees: version 1, which is still the default, and 2, for several unlimited axes."""

from typing import NamedTuple

import numpy as np

from fsmount.store.drivers.files.hdf5.fields import Fields, addresses_in, numbers_in
from fsmount.store.drivers.files.hdf5.indexes.base import (
    CHECKSUM_BYTES,
    Index,
    expect,
    grouped,
    verify,
)

_USUAL_ENTRIES = 64
_NODE_FRAME_BYTES = 6 + CHECKSUM_BYTES
_DEEPEST = 64


def _sortable(indices: np.ndarray) -> np.ndarray:
    """Each row as one string. They sort as the trees sort chunks."""
    return np.ascontiguousarray(indices, ">u8").view(f"S{8 * indices.shape[1]}")[:, 0]


def _keys(indices: np.ndarray) -> np.ndarray:
    keys = _sortable(indices)
    if (keys[1:] < keys[:-1]).any():
        raise ValueError("a node's chunks are out of order")
    return keys


class _OldNode(NamedTuple):
    level: int
    keys: np.ndarray
    """The first chunk under each entry."""
    table: np.ndarray
    """Above level 0, its addresses are those of nodes."""


class OldTree(Index):
    def fill_in(self, table: np.ndarray, indices: np.ndarray, start: int) -> None:
        wanted, above = _sortable(indices), 256
        visits = [(start, np.arange(len(indices)))]
        while visits:
            nodes = self._nodes([address for address, _ in visits], _USUAL_ENTRIES)
            if any(node.level >= above for node in nodes):
                raise ValueError("a node is not below its parent")
            below, above = [], nodes[0].level
            for node, (_, rows) in zip(nodes, visits, strict=True):
                entries = node.keys.searchsorted(wanted[rows], "right") - 1
                if node.level:
                    taken = (pair for pair in grouped(entries) if pair[0] >= 0)
                    below += [(int(node.table[entry, 0]), rows[some]) for entry, some in taken]
                elif len(node.keys):
                    is_there = node.keys[entries] == wanted[rows]
                    table[rows[is_there]] = node.table[entries[is_there]]
            visits = below

    def _nodes(self, addresses: list[int], entries: int) -> list[_OldNode]:
        """Only the superblock says how large a node can be, and writers seldom change that."""
        key_bytes = 8 + 8 * (self.rank + 1)
        entry_bytes = key_bytes + self.address_bytes

        def parse(fields: Fields, _: int) -> _OldNode | int:
            if fields.take(5) != b"TREE\1":
                raise ValueError("a node does not start with TREE")
            level, count = fields.number(1), fields.number(2)
            if count > entries:
                return count
            fields.take(2 * self.address_bytes)  # its siblings
            rows = fields.rows(count, entry_bytes)
            corners = rows[:, 8 : key_bytes - 8].copy().view("<i8")
            numbers, within = np.divmod(corners, self.chunks)
            if within.any():
                raise ValueError("a chunk is off the grid")
            sizes_and_masks = rows[:, :8].copy().view("<u4")
            table = np.column_stack([addresses_in(rows[:, key_bytes:]), sizes_and_masks])
            return _OldNode(level, _keys(numbers), table)

        size = 8 + 2 * self.address_bytes + entries * entry_bytes
        found = self.nodes([(address, size) for address in addresses], parse)
        counts = [node for node in found if isinstance(node, int)]
        if counts:
            return self._nodes(addresses, 1 << max(counts).bit_length())
        return [node for node in found if isinstance(node, _OldNode)]


class _Header(NamedTuple):
    node_bytes: int
    record_bytes: int
    root: int | None
    root_records: int
    count_bytes: int
    pointer_bytes: list[int]
    """In a node at each depth, from the leaves, which have none, to the root."""


class _Node(NamedTuple):
    keys: np.ndarray
    table: np.ndarray
    children: list[tuple[int, int]]
    """The address and the number of records of those before, between and after its own chunks."""


class Tree(Index):
    def fill_in(self, table: np.ndarray, indices: np.ndarray, start: int) -> None:
        size = 22 + self.address_bytes + self.layout.addressing.length_bytes
        (header,) = self.nodes([(start, size)], self._header)
        if header.root is None or not header.root_records:
            return
        wanted = _sortable(indices)
        visits = [((header.root, header.root_records), np.arange(len(indices)))]
        for pointer_bytes in header.pointer_bytes[::-1]:
            nodes = self._nodes(header, [pointer for pointer, _ in visits], pointer_bytes)
            below = []
            for node, (_, rows) in zip(nodes, visits, strict=True):
                entries = node.keys.searchsorted(wanted[rows])
                is_there = node.keys.take(entries, mode="clip") == wanted[rows]
                table[rows[is_there]] = node.table[entries[is_there]]
                if node.children:
                    left, taken = rows[~is_there], grouped(entries[~is_there])
                    below += [(node.children[entry], left[some]) for entry, some in taken]
            visits = below

    def _header(self, fields: Fields, _: int) -> _Header:
        expect(fields, b"BTHD")
        node_bytes, record_bytes, depth = fields.number(4), fields.number(2), fields.number(2)
        fields.take(2)
        root, root_records, _total = fields.address(), fields.number(2), fields.length()
        verify(fields)
        if depth > _DEEPEST:
            raise ValueError("its tree is too deep")
        # A pointer's counts are as wide as the most that could be below it need.
        room = node_bytes - _NODE_FRAME_BYTES
        most_below = room // record_bytes
        count_bytes, total_bytes, pointers = _bytes_for(most_below), 0, [0]
        for _ in range(depth):
            pointers.append(pointer := self.address_bytes + count_bytes + total_bytes)
            most = (room - pointer) // (record_bytes + pointer)
            most_below = (most + 1) * most_below + most
            total_bytes = _bytes_for(most_below)
        return _Header(node_bytes, record_bytes, root, root_records, count_bytes, pointers)

    def _nodes(
        self, header: _Header, pointers: list[tuple[int, int]], pointer_bytes: int
    ) -> list[_Node]:
        def parse(fields: Fields, position: int) -> _Node:
            expect(fields, b"BTIN" if pointer_bytes else b"BTLF")
            count, width = pointers[position][1], self.address_bytes
            records = fields.rows(count, header.record_bytes)
            below = fields.rows(count + 1 if pointer_bytes else 0, pointer_bytes)
            verify(fields)
            addresses = numbers_in(below[:, :width]).tolist()
            counts = numbers_in(below[:, width : width + header.count_bytes]).tolist()
            keys = _keys(records[:, -8 * self.rank :].copy().view("<i8"))
            table = self.table_in(records[:, : -8 * self.rank])
            return _Node(keys, table, [*zip(addresses, counts, strict=True)])

        return self.nodes([(address, header.node_bytes) for address, _ in pointers], parse)


def _bytes_for(number: int) -> int:
    return (number.bit_length() + 7) // 8
