"""One scale of a volume, as an array with the axes c, z, y, x. Its metadata lists x, y, z."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fsmount.store.arrays import Axis, ChunkIndex, Description, Role, StoredArray, shape_of
from fsmount.store.arrays.description import check_limits
from fsmount.store.catalog import Catalog
from fsmount.store.codecs.compression import deflate, inflate
from fsmount.store.conventions import fields
from fsmount.store.drivers.precomputed import shards
from fsmount.store.drivers.precomputed.encodings import CompressedSegmentation, encoding_of
from fsmount.store.errors import CorruptDataError, MetadataError, NotWritableError
from fsmount.store.kv.base import Bytes, Document, Stat
from fsmount.store.location import join
from fsmount.store.runtime.engine import MIB

# On a local disk, CloudVolume says in a chunk's name how it is compressed.
_GZIPPED = ".gz"
_OTHER_COMPRESSIONS = (".br", ".zstd", ".xz", ".bz2")
_SEGMENTATION_ROW_BYTES = 16 * MIB


class Scale(StoredArray):
    def __init__(self, catalog: Catalog, path: str, info: Document, scale: dict[str, Any]) -> None:
        description = _describe(info.content, scale)
        self._codec = encoding_of(scale, description.dtype, description.shape[0])
        self._has_other_chunkings = len(scale["chunk_sizes"]) > 1
        self._has_found_a_chunk = False
        stated = [description.dtype.str, description.shape, description.is_label, scale]
        super().__init__(description, catalog.engine, catalog.store, path, info, stated)

    def why_read_only(self) -> str | None:
        if self._has_other_chunkings:
            return "it is stored in several chunk sizes, which would come to differ"
        return self._codec.why_read_only or super().why_read_only()

    def object_key(self, index: ChunkIndex) -> str:
        """New chunks get the plain name, which every program reads."""
        key = self._plain_key(index)
        if not self.store.is_remote and self.store.stat(key + _GZIPPED):
            return key if self.store.stat(key) else key + _GZIPPED
        return key

    def fetch_chunk(self, index: ChunkIndex) -> Bytes | None:
        key, limit = self._plain_key(index), self.encoded_chunk_limit
        for suffix in ("", _GZIPPED):
            if value := self.store.read(key + suffix, limit=limit):
                self._has_found_a_chunk = True
                with self.blaming(index):
                    return inflate(value.data, limit) if suffix else value.data
        # Each name costs a request, so a remote scale is asked only until it shows its naming.
        is_worth_asking = not (self.store.is_remote and self._has_found_a_chunk)
        if is_worth_asking and (other := self._first_stored(key, _OTHER_COMPRESSIONS)):
            raise MetadataError(f"{other}: that compression is unsupported")
        return None

    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        return self._codec.decode(self._unwrapped(data), shape_of(self.chunk_box(index)))

    @property
    def chunks_per_row(self) -> int:
        if self.is_costly or not isinstance(self._codec, CompressedSegmentation):
            return super().chunks_per_row
        return min(_SEGMENTATION_ROW_BYTES, self.engine.memory // 32) // self.chunk_bytes

    def decode_row(
        self, leading: ChunkIndex, numbers: range, row: Sequence[Bytes | None], target: np.ndarray
    ) -> None:
        """Segmentations go straight into place, for the NumPy calls that one chunk would take."""
        codec, shape = self._codec, (*target.shape[:-1], self.chunk_shape[-1])
        if isinstance(codec, CompressedSegmentation) and codec.divides(shape):
            stored = [data for data in row if data is not None]
            if len(stored) == len(row):
                # One at a time, below, finds which is damaged.
                with contextlib.suppress(CorruptDataError, ValueError):
                    return codec.decode_side_by_side(list(map(self._unwrapped, stored)), target)
        return super().decode_row(leading, numbers, row, target)

    def encode_chunk(self, index: ChunkIndex, values: np.ndarray) -> Bytes:
        """The plain name would hide a chunk that `object_key` does not find."""
        hidden = (_GZIPPED,) if self.store.is_remote else _OTHER_COMPRESSIONS
        if other := self._first_stored(self._plain_key(index), hidden):
            raise NotWritableError(f"{other} cannot be rewritten under that name")
        return self._codec.encode(values)

    def unpack_object(self, index: ChunkIndex, data: Bytes) -> dict[ChunkIndex, Bytes]:
        is_gzipped = self.object_key(index).endswith(_GZIPPED)
        return {index: inflate(data, self.encoded_chunk_limit) if is_gzipped else data}

    def pack_object(self, chunks: Mapping[ChunkIndex, Bytes]) -> Bytes:
        ((index, data),) = chunks.items()
        return deflate(data) if self.object_key(index).endswith(_GZIPPED) else data

    def _unwrapped(self, data: Bytes) -> Bytes:
        return data

    def _plain_key(self, index: ChunkIndex) -> str:
        sides = zip(self.description.axes, self.chunk_box(index), strict=True)
        spans = [axis.voxel_coordinates[part.start : part.stop] for axis, part in sides]
        return join(self.path, "_".join(f"{span[0]}-{span[-1] + 1}" for span in spans[:0:-1]))

    def _first_stored(self, key: str, suffixes: tuple[str, ...]) -> str | None:
        found = (key + suffix for suffix in suffixes if self.store.stat(key + suffix))
        return next(map(self.store.describe, found), None)


class ShardedScale(Scale):
    def __init__(self, catalog: Catalog, path: str, info: Document, scale: dict[str, Any]) -> None:
        super().__init__(catalog, path, info, scale)
        grid = [axis.chunk_count for axis in self.description.axes[1:]]
        self._sharding = shards.Sharding(scale["sharding"], grid)

    def object_key(self, index: ChunkIndex) -> str:
        shard, _ = self._sharding.locate(self._sharding.chunk_id(index[1:]))
        return join(self.path, self._sharding.file_name(shard))

    def fetch_chunk(self, index: ChunkIndex) -> Bytes | None:
        """Three range requests for a first chunk, and one for others of its minishard."""
        key, sharding = self.object_key(index), self._sharding
        _, minishard = sharding.locate(chunk_id := sharding.chunk_id(index[1:]))

        def read_index() -> tuple[np.ndarray, Stat] | None:
            at = minishard * shards.ENTRY_BYTES
            if (entry := self.store.read(key, slice(at, at + shards.ENTRY_BYTES))) is None:
                return None
            with self.blaming(index):
                if (span := sharding.index_span(entry.data, entry.stat.size)) is None:
                    return None
                data = self.store.read_version(key, span, entry.stat, shards.LARGEST_INDEX)
                return sharding.parse_minishard(data, entry.stat.size), entry.stat

        def span_in(rows: np.ndarray, _: Stat) -> range | None:
            at = int(rows[0].searchsorted(np.uint64(chunk_id), side="right")) - 1
            return range(*rows[1:, at].tolist()) if at >= 0 and rows[0, at] == chunk_id else None

        return self.fetch_indexed(key, minishard, read_index, span_in)

    def _unwrapped(self, data: Bytes) -> Bytes:
        return inflate(data, self.encoded_chunk_limit) if self._sharding.gzips_data else data

    def encode_chunk(self, index: ChunkIndex, values: np.ndarray) -> Bytes:
        data = self._codec.encode(values)
        return deflate(data) if self._sharding.gzips_data else data

    def chunks_in_object(self, index: ChunkIndex) -> int:
        return self._sharding.most_chunks_beside(index[1:])

    def unpack_object(self, index: ChunkIndex, data: Bytes) -> dict[ChunkIndex, Bytes]:
        chunks = self._sharding.unpack(data).items()
        return {(0, *self._sharding.cell(chunk_id)): chunk for chunk_id, chunk in chunks}

    def pack_object(self, chunks: Mapping[ChunkIndex, Bytes]) -> Bytes:
        chunk_id = self._sharding.chunk_id
        return self._sharding.pack({chunk_id(index[1:]): data for index, data in chunks.items()})


def finest_first(info: Mapping[str, Any]) -> list[Any]:
    """TensorStore lists scales in the order in which they were made."""
    scales = info["scales"] if isinstance(info.get("scales"), list) else []
    try:
        return sorted(scales, key=lambda s: math.prod(fields.numbers(s["resolution"], "", 3)))
    except (MetadataError, KeyError, TypeError):
        return scales


def _describe(info: Mapping[str, Any], scale: dict[str, Any]) -> Description:
    dtype = fields.number_type(info["data_type"], "data_type")
    (channels,) = fields.integers([info.get("num_channels", 1)], "num_channels")
    sizes = fields.integers(scale["size"], "size", 3)[::-1]
    chunks = fields.integers(scale["chunk_sizes"][0], "chunk_sizes", 3)[::-1]
    offsets = fields.integers(scale.get("voxel_offset") or [0] * 3, "voxel_offset", 3)[::-1]
    check_limits([channels, *sizes], [channels, *chunks], dtype.itemsize)
    steps = fields.positive_numbers(scale["resolution"], "resolution", 3)[::-1]
    try:
        finest = fields.positive_numbers(finest_first(info)[0]["resolution"], "resolution", 3)[::-1]
    except (MetadataError, KeyError, TypeError):
        finest = steps
    axes = [Axis("c", channels, Role.CHANNEL, channels)]
    for name, size, chunk, offset, step, finest_step in zip(
        "zyx", sizes, chunks, offsets, steps, finest, strict=True
    ):
        # A coarse voxel's centre lies amid the finest voxels that it covers.
        origin = offset * step + (step - finest_step) / 2
        voxels = range(offset, offset + size)
        axes.append(Axis(name, size, Role.SPACE, chunk, 0, "nm", step, origin, voxels=voxels))
    storage = {
        "format": "precomputed",
        "shape": [channels, *sizes],
        "chunks": [channels, *chunks],
        "voxel_offset": [0, *offsets],
        "encoding": scale["encoding"],
        "block_size": scale.get("compressed_segmentation_block_size"),
        "sharding": scale.get("sharding"),
    }
    is_label = info.get("type") == "segmentation"
    return Description(tuple(axes), dtype, is_label=is_label, storage=storage)
