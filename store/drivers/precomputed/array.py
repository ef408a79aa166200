"""One scale of a volume, as an array with the axes c, z, y, x. Its metadata lists x, y, z."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fsmount.store.arrays import Axis, ChunkIndex, Description, Role, StoredArray, shape_of
from fsmount.store.arrays.description import check_limits, marks_among
from fsmount.store.arrays.fetched import Absent
from fsmount.store.catalog import Catalog
from fsmount.store.codecs.compression import deflate, inflate
from fsmount.store.conventions import fields
from fsmount.store.drivers.precomputed import shards
from fsmount.store.drivers.precomputed.encodings import encoding_of
from fsmount.store.errors import ConflictError, MetadataError, NotWritableError
from fsmount.store.kv.values import Answer, ByteRange, Bytes, Document
from fsmount.store.location import join

# On a local disk, CloudVolume says in a chunk's name how it is compressed.
_GZIPPED = ".gz"
_OTHER_COMPRESSIONS = (".br", ".zstd", ".xz", ".bz2")


class Scale(StoredArray):
    def __init__(self, catalog: Catalog, path: str, info: Document, scale: dict[str, Any]) -> None:
        description = _describe(info.content, scale)
        self._codec = encoding_of(scale, description.dtype, description.shape[0])
        self._has_other_chunkings = len(scale["chunk_sizes"]) > 1
        self._has_found_a_chunk = False
        stated = [description.dtype.str, description.shape, description.is_label, scale]
        super().__init__(description, catalog, path, info, stated)
        self.kernel = self._codec.kernel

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

    def locate(self, indices: Sequence[ChunkIndex]) -> Sequence[ByteRange | Absent]:
        return [ByteRange(self._plain_key(index)) for index in indices]

    def other_keys(self, index: ChunkIndex) -> Sequence[str]:
        # Each name costs a request, so a remote scale is asked only until it shows its naming.
        is_known = self.store.is_remote and self._has_found_a_chunk
        key = self._plain_key(index)
        return [key + suffix for suffix in (_GZIPPED, *(() if is_known else _OTHER_COMPRESSIONS))]

    def found_under(self, index: ChunkIndex, key: str, data: Bytes) -> Bytes:
        if key.endswith(_OTHER_COMPRESSIONS):
            raise MetadataError(f"{self.store.describe(key)}: that compression is unsupported")
        self._has_found_a_chunk = True
        with self.blaming(index):
            return inflate(data, self.encoded_chunk_limit) if key.endswith(_GZIPPED) else data

    def kernel_input(self, index: ChunkIndex, data: Bytes) -> tuple[Bytes, tuple[int, ...]]:
        return data, shape_of(self.chunk_box(index))

    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        return self._codec.decode(self._unwrapped(data), shape_of(self.chunk_box(index)))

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
    is_sharded = True

    def __init__(self, catalog: Catalog, path: str, info: Document, scale: dict[str, Any]) -> None:
        super().__init__(catalog, path, info, scale)
        grid = [axis.chunk_count for axis in self.description.axes[1:]]
        self._sharding = shards.Sharding(scale["sharding"], grid)
        if self.kernel and self._sharding.gzips_data:
            self.kernel = self.kernel._replace(compressor="gzip")

    def object_key(self, index: ChunkIndex) -> str:
        shard, _ = self._sharding.locate(self._sharding.chunk_id(index[1:]))
        return join(self.path, self._sharding.file_name(shard))

    def locate(self, indices: Sequence[ChunkIndex]) -> list[ByteRange | Absent]:
        """Two rounds of requests for minishards that are new to us."""
        sharding = self._sharding
        ids = [sharding.chunk_id(index[1:]) for index in indices]
        names = list(map(sharding.locate, ids))
        examples, entries = dict(zip(names, indices, strict=True)), {}
        for shard, minishard in examples:
            entry = slice(minishard * shards.ENTRY_BYTES, (minishard + 1) * shards.ENTRY_BYTES)
            entries[shard, minishard] = ByteRange(join(self.path, sharding.file_name(shard)), entry)

        def parse(found: list[Any], answers: list[Answer]) -> Iterator[np.ndarray | None]:
            ranges = []
            for name, (data, stat, *_) in zip(found, answers, strict=True):
                assert stat
                with self.blaming(examples[name]):
                    span = sharding.index_span(data, stat.size) or range(0)
                ranges.append(ByteRange(entries[name].key, slice(span.start, span.stop), stat))
            limit, not_before = shards.LARGEST_INDEX, self.not_before()
            tables = self.store.read_many(ranges, limit=limit, not_before=not_before)
            for name, (data, stat, *_) in zip(found, map(Answer.checked, tables), strict=True):
                with self.blaming(examples[name]):
                    yield sharding.parse_minishard(data, stat.size) if data and stat else None

        indexes = self.shard_indexes(entries, parse)
        places: list[ByteRange | Absent] = []
        for chunk_id, name in zip(ids, names, strict=True):
            key, (stat, rows) = entries[name].key, indexes[name]
            span = None if rows is None else shards.span_of(rows, chunk_id)
            places.append(ByteRange(key, span, stat) if span else Absent(key, stat))
        return places

    def other_keys(self, index: ChunkIndex) -> Sequence[str]:
        return ()

    def was_replaced(self, index: ChunkIndex, error: ConflictError) -> None:
        self.forget_shard_index(self._sharding.locate(self._sharding.chunk_id(index[1:])))

    def _unwrapped(self, data: Bytes) -> Bytes:
        return inflate(data, self.encoded_chunk_limit) if self._sharding.gzips_data else data

    def encode_chunk(self, index: ChunkIndex, values: np.ndarray) -> Bytes:
        data = self._codec.encode(values)
        return deflate(data) if self._sharding.gzips_data else data

    def chunks_in_object(self, index: ChunkIndex) -> int:
        return self._sharding.most_chunks_beside(index[1:])

    def spans_in_shard(
        self, index: ChunkIndex, read: Callable[[slice], Bytes], size: int
    ) -> dict[ChunkIndex, slice]:
        spans = self._sharding.spans(read, size).items()
        return {(0, *self._sharding.cell(chunk_id)): span for chunk_id, span in spans}

    def lay_out_shard(self, sizes: Mapping[ChunkIndex, int]) -> list[bytes | ChunkIndex]:
        indices = {self._sharding.chunk_id(index[1:]): index for index in sizes}
        layout = self._sharding.lay_out({number: sizes[at] for number, at in indices.items()})
        return [part if isinstance(part, bytes) else indices[part] for part in layout]

    unpack_object, pack_object = StoredArray.unpack_object, StoredArray.pack_object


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
    return Description(
        tuple(axes), dtype, is_label=is_label, storage=storage, marks=marks_among(info)
    )
