"""Neuroglancer's sharded format.

A chunk's id is the compressed Morton code of its cell. The id's hash picks a shard and one of its
minishards. A shard begins with the byte range of each minishard's index, and that index holds
three rows of numbers: steps between ids, gaps between chunks, and the chunks' sizes. All offsets
count from the end of the shard's own index.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fsmount.store.codecs.compression import deflate, inflate
from fsmount.store.conventions import fields
from fsmount.store.errors import CorruptDataError, MetadataError
from fsmount.store.kv.values import Bytes
from fsmount.store.runtime.engine import MIB

_NUMBER = np.dtype("<u8")
ENTRY_BYTES = 16
_MOST_MINISHARD_BITS = 24
LARGEST_INDEX = 64 * MIB

Minishard = np.ndarray
"""Three rows: ids in ascending order, and where each chunk starts and stops in the shard."""


class Sharding:
    def __init__(self, spec: dict[str, Any], grid: Sequence[int]) -> None:
        """`grid` counts the chunks along z, y and x."""
        fields.one_of(spec["@type"], "sharding", ["neuroglancer_uint64_sharded_v1"])
        hash_name = fields.one_of(spec["hash"], "hash", ["identity", "murmurhash3_x86_128"])
        self._is_hashed = hash_name != "identity"
        bits = [spec["preshift_bits"], spec["minishard_bits"], spec["shard_bits"]]
        self._preshift, self._minishard_bits, self._shard_bits = fields.integers(bits, "the bits")
        if min(bits) < 0 or max(bits) > 64 or self._minishard_bits > _MOST_MINISHARD_BITS:
            raise MetadataError(f"bits must be 0 to 64, minishard_bits to {_MOST_MINISHARD_BITS}")
        self._gzips_indices, self.gzips_data = (
            fields.one_of(spec.get(name, "raw"), name, ["raw", "gzip"]) == "gzip"
            for name in ("minishard_index_encoding", "data_encoding")
        )
        self.index_bytes = ENTRY_BYTES << self._minishard_bits
        self._grid = grid
        # Bits are dealt to x, y and z in turn, and an axis drops out once it has enough.
        self._id_bits = [
            (axis, bit) for bit in range(64) for axis in (2, 1, 0) if 1 << bit < grid[axis]
        ]

    def chunk_id(self, cell: Sequence[int]) -> int:
        return sum((cell[axis] >> bit & 1) << at for at, (axis, bit) in enumerate(self._id_bits))

    def cell(self, chunk_id: int) -> list[int]:
        if chunk_id >> len(self._id_bits):
            raise CorruptDataError(f"it holds chunk {chunk_id}, which is outside the volume")
        cell = [0, 0, 0]
        for at, (axis, bit) in enumerate(self._id_bits):
            cell[axis] |= (chunk_id >> at & 1) << bit
        return cell

    def locate(self, chunk_id: int) -> tuple[int, int]:
        """The shard and the minishard."""
        hashed = chunk_id >> self._preshift
        if self._is_hashed:
            import mmh3

            digest = mmh3.hash_bytes(hashed.to_bytes(8, "little"), x64arch=False)
            hashed = int.from_bytes(digest[:8], "little")
        rest, minishard = divmod(hashed, 1 << self._minishard_bits)
        return rest % (1 << self._shard_bits), minishard

    def file_name(self, shard: int) -> str:
        return f"{shard:x}".zfill(-(-self._shard_bits // 4)) + ".shard"

    def most_chunks_beside(self, cell: Sequence[int]) -> int:
        """How many cells share this one's shard. Where ids are hashed, any of them might."""
        if self._is_hashed:
            return math.prod(self._grid)
        masks = [0, 0, 0]
        for axis, bit in self._id_bits[self._preshift + self._minishard_bits :][: self._shard_bits]:
            masks[axis] |= 1 << bit
        return math.prod(map(_count_alike, cell, masks, self._grid))

    def index_span(self, entry: Bytes, shard_size: int) -> range | None:
        """Where a minishard's index lies, from its entry in the shard's. None if it is empty."""
        if len(entry) != ENTRY_BYTES or shard_size < self.index_bytes:
            raise CorruptDataError("its index is cut short")
        start, stop = (self.index_bytes + end for end in np.frombuffer(entry, _NUMBER).tolist())
        if start == stop:
            return None
        if not start < stop <= shard_size:
            raise CorruptDataError("its index points outside it")
        return range(start, stop)

    def parse_minishard(self, data: Bytes, shard_size: int) -> Minishard:
        if self._gzips_indices:
            data = inflate(data, LARGEST_INDEX)
        steps, gaps, sizes = np.frombuffer(data, _NUMBER).reshape(3, -1)
        # Sums wrap around, which is how a writer steps backwards.
        ids, stops = np.cumsum(steps), np.cumsum(gaps + sizes) + np.uint64(self.index_bytes)
        if (stops > shard_size).any() or (sizes > stops).any():
            raise CorruptDataError("a minishard's index points outside it")
        return np.stack([ids, stops - sizes, stops])[:, np.argsort(ids, kind="stable")]

    def spans(self, read: Callable[[slice], Bytes], size: int) -> dict[int, slice]:
        entries, spans = read(slice(0, min(self.index_bytes, size))), dict[int, slice]()
        for at in range(0, self.index_bytes, ENTRY_BYTES):
            if span := self.index_span(entries[at : at + ENTRY_BYTES], size):
                rows = self.parse_minishard(read(slice(span.start, span.stop)), size).T.tolist()
                spans.update((chunk_id, slice(start, stop)) for chunk_id, start, stop in rows)
        return spans

    def lay_out(self, sizes_by_id: Mapping[int, int]) -> list[bytes | int]:
        by_minishard = defaultdict(list)
        for chunk_id in sorted(sizes_by_id):
            by_minishard[self.locate(chunk_id)[1]].append(chunk_id)
        shard_index = np.zeros((1 << self._minishard_bits, 2), _NUMBER)
        body: list[bytes | int] = []
        offset = 0
        for minishard, ids in sorted(by_minishard.items()):
            steps = [later - earlier for earlier, later in itertools.pairwise([0, *ids])]
            sizes = [sizes_by_id[chunk_id] for chunk_id in ids]
            index = np.array([steps, [offset] + [0] * (len(ids) - 1), sizes], _NUMBER).tobytes()
            index = bytes(deflate(index)) if self._gzips_indices else index
            body += [*ids, index]
            offset += sum(sizes) + len(index)
            shard_index[minishard] = offset - len(index), offset
        return [shard_index.tobytes(), *body]


def span_of(minishard: Minishard, chunk_id: int) -> slice | None:
    at = int(minishard[0].searchsorted(np.uint64(chunk_id), side="right")) - 1
    return slice(*minishard[1:, at].tolist()) if at >= 0 and minishard[0, at] == chunk_id else None


def _count_alike(position: int, mask: int, size: int) -> int:
    """How many numbers below `size` agree with `position` in the bits of `mask`, which adjoin."""
    if not mask:
        return size
    run, period = mask & -mask, 1 << mask.bit_length()
    return size // period * run + min(max(size % period - (position & mask), 0), run)
