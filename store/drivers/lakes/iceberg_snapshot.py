"""From the manifests that pyiceberg decodes to a snapshot."""

import struct
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types
from pyiceberg import manifest as manifests
from pyiceberg.avro.file import AvroFile
from pyiceberg.avro.reader import DoubleReader
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFileContent, FileFormat, ManifestEntry, ManifestFile
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.transforms import BucketTransform, IdentityTransform
from pyiceberg.types import ListType, MapType, NestedField, StructType

from fsmount.store.drivers.lakes.columns import Column, struct_of
from fsmount.store.drivers.lakes.deletes import Deletes, PositionFile, StoredVector
from fsmount.store.drivers.lakes.discovery import ICEBERG
from fsmount.store.drivers.lakes.iceberg_files import StoreFiles
from fsmount.store.drivers.lakes.log import require_few_enough
from fsmount.store.drivers.lakes.snapshot import DataFile, Snapshot
from fsmount.store.runtime.engine import Engine
from fsmount.store.tables.values import bare_type

_PATH_OF_DELETED = 2147483546
# pyiceberg names only the fields of format 2. These are the places of those that format 3 adds.
_REFERENCED_FILE, _CONTENT_OFFSET, _CONTENT_SIZE = 17, 18, 19
_MOST_COLUMNS_WITH_EXTREMES = 32
_MANIFESTS_AT_ONCE = 16
_NARROW = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}


def _read_double(_: DoubleReader, decoder: Any) -> float:
    return float(struct.unpack("<d", decoder.read(8))[0])


# pyiceberg's compiled decoder rounds a double to a float. That would spoil the partition values
# that we read, and those in the manifests that it rewrites during our commits.
DoubleReader.read = _read_double  # type: ignore[method-assign, assignment]


class _Entry(NamedTuple):
    """The little that we keep of a manifest's entry."""

    sequence: int
    added_by: int | None
    path: str
    size: int
    rows: int
    spec: int
    partition: tuple[Any, ...]
    extremes: tuple[tuple[bytes | None, bytes | None], ...] = ()
    applies_to: str | None = None
    vector: StoredVector | None = None


def snapshot_of(
    metadata: TableMetadata,
    number: int | None,
    schema_id: int | None,
    files: StoreFiles,
    engine: Engine,
    key: str,
    time_ns: int,
    notes: list[str],
) -> Snapshot:
    if (schema := next((s for s in metadata.schemas if s.schema_id == schema_id), None)) is None:
        raise ValueError(f"it lacks schema {schema_id}")
    mapping = metadata.name_mapping()
    stored_names = dict(_names_by_id(mapping.root if mapping else ()))
    if not (columns := [_column(field, stored_names) for field in schema.fields]):
        raise ValueError("it has no columns")
    ordered = [c for c in columns if _has_order(c.field.type)][:_MOST_COLUMNS_WITH_EXTREMES]
    data, deletes = _entries(metadata, number, files, engine, ordered)
    times = {each.snapshot_id: each.timestamp_ms for each in metadata.snapshots}
    data.sort(key=lambda entry: (entry.sequence, times.get(entry.added_by or 0, 0), entry.path))
    extremes = {
        column.field.name: (
            _bounds([entry.extremes[n][0] for entry in data], column.field.type),
            _bounds([entry.extremes[n][1] for entry in data], column.field.type),
        )
        for n, column in enumerate(ordered)
    }
    found = list(_data_files(data, deletes, columns, metadata.specs(), files))
    version, partitions = (
        "" if number is None else str(number),
        _partitions(metadata.spec(), schema),
    )
    return Snapshot(ICEBERG, version, key, time_ns, columns, found, partitions, extremes, notes)


def _names_by_id(fields: Iterable[MappedField]) -> Iterator[tuple[int | None, tuple[str, ...]]]:
    for field in fields:
        yield field.field_id, tuple(field.names)
        yield from _names_by_id(field.fields)


def _column(field: NestedField, stored_names: Mapping[int | None, tuple[str, ...]]) -> Column:
    stated, default = field.field_type, None
    children: tuple[Column, ...] = ()
    if isinstance(stated, StructType):
        children = tuple(_column(member, stored_names) for member in stated.fields)
        kind = struct_of(children)
    elif isinstance(stated, MapType):
        children = tuple(_column(f, stored_names) for f in (stated.key_field, stated.value_field))
        kind = pa.map_(children[0].field, children[1].field)
    elif isinstance(stated, ListType):
        children = (_column(stated.element_field, stored_names),)
        kind = pa.list_(children[0].field)
    else:
        kind = schema_to_pyarrow(stated)
        kind = _NARROW.get(kind, kind)
    if field.initial_default is not None and isinstance(stated, StructType):
        default = pa.StructArray.from_arrays([c.filled(1) for c in children], fields=list(kind))
    elif field.initial_default is not None:
        default = _one(field.initial_default, kind)
    names = stored_names.get(field.field_id, ())
    return Column(
        pa.field(field.name, kind, field.optional), field.field_id, names, children, default
    )


def _one(value: Any, kind: pa.DataType) -> pa.Array:
    if isinstance(kind, pa.UuidType) and isinstance(value, uuid.UUID | str):
        value = uuid.UUID(str(value)).bytes
    return pa.array([value], bare_type(kind)).cast(kind)


def _partitions(spec: PartitionSpec, schema: Schema) -> list[str]:
    """Such as `site` and `day(time)`."""
    named = ((schema.find_column_name(f.source_id), str(f.transform)) for f in spec.fields)
    return [n if how == "identity" else f"{how}({n})" for n, how in named if n and how != "void"]


def _entries(
    metadata: TableMetadata,
    number: int | None,
    files: StoreFiles,
    engine: Engine,
    ordered: list[Column],
) -> tuple[list[_Entry], list[_Entry]]:
    """The live data files, and the live files of deletes."""
    data: list[_Entry] = []
    deletes: list[_Entry] = []
    if number is None:
        return data, deletes
    if (snapshot := metadata.snapshot_by_id(number)) is None:
        raise ValueError(f"it lacks its snapshot {number}")

    def read(manifest: ManifestFile) -> None:
        for entry in _live_entries(manifest, files):
            file = entry.data_file
            sequence = entry.sequence_number
            kept = _Entry(
                (manifest.sequence_number or 0) if sequence is None else sequence,
                entry.snapshot_id or manifest.added_snapshot_id,
                *(file.file_path, file.file_size_in_bytes, file.record_count),
                manifest.partition_spec_id,
                tuple(file.partition[n] for n in range(len(file.partition))),
            )
            lower, upper = dict(file.lower_bounds or {}), dict(file.upper_bounds or {})
            _require_readable(file)
            if file.content == DataFileContent.DATA:
                extremes = tuple((lower.get(c.id or 0), upper.get(c.id or 0)) for c in ordered)
                data.append(kept._replace(extremes=extremes))
            else:
                only = lower.get(_PATH_OF_DELETED)
                only = only if only == upper.get(_PATH_OF_DELETED) else None
                applies_to = file[_REFERENCED_FILE] or (only.decode() if only else None)
                deletes.append(kept._replace(applies_to=applies_to, vector=_vector(file, files)))
            require_few_enough(len(data) + len(deletes))

    listed = list(manifests.read_manifest_list(files.new_input(snapshot.manifest_list)))
    engine.workers.run_all(read, listed, waits=files.store.is_remote, width=_MANIFESTS_AT_ONCE)
    return data, deletes


def _live_entries(manifest: ManifestFile, files: StoreFiles) -> Iterator[ManifestEntry]:
    with AvroFile[ManifestEntry](
        files.new_input(manifest.manifest_path),
        manifests.MANIFEST_ENTRY_SCHEMAS[3],
        read_types={-1: ManifestEntry, 2: manifests.DataFile},
        read_enums={0: manifests.ManifestEntryStatus, 101: FileFormat, 134: DataFileContent},
    ) as entries:
        live = [entry for entry in entries if entry.status != manifests.ManifestEntryStatus.DELETED]
    # A manifest that is cut short between two blocks reads as a shorter one.
    counts = manifest.added_files_count, manifest.existing_files_count
    if len(live) < sum(count or 0 for count in counts):
        raise ValueError(f"its manifest {manifest.manifest_path} is truncated")
    return iter(live)


def _require_readable(file: manifests.DataFile) -> None:
    if file.content == DataFileContent.EQUALITY_DELETES:
        raise ValueError(
            "it has equality deletes, which pyiceberg cannot apply; "
            "compact it, as Spark's rewrite_data_files does"
        )
    if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
        raise ValueError(f"it has {file.file_format.name} files; rewrite them as Parquet")
    if file.key_metadata:
        raise ValueError("it is encrypted")


def _vector(file: manifests.DataFile, files: StoreFiles) -> StoredVector | None:
    if file.file_format != FileFormat.PUFFIN:
        return None
    if None in (file[_REFERENCED_FILE], start := file[_CONTENT_OFFSET], file[_CONTENT_SIZE]):
        raise ValueError(f"it does not say where in {file.file_path} a deletion vector is")
    span = range(start, start + file[_CONTENT_SIZE])
    return StoredVector(files.key_of(file.file_path), span, file.record_count)


def _data_files(
    data: list[_Entry],
    deletes: list[_Entry],
    columns: list[Column],
    specs: Mapping[int, PartitionSpec],
    files: StoreFiles,
) -> Iterator[DataFile]:
    by_target: dict[object, list[_Entry]] = defaultdict(list)
    for entry in sorted(deletes, key=lambda entry: entry.path):
        by_target[entry.applies_to or _partition_key(entry)].append(entry)
    partitions: dict[object, DataFile] = {}
    for entry in data:
        if (key := _partition_key(entry)) not in partitions:
            partitions[key] = _partition(specs[entry.spec], entry.partition, columns)
        candidates = (*by_target.get(entry.path, ()), *by_target.get(key, ()))
        later = [each for each in candidates if each.sequence >= entry.sequence]
        # A vector holds all that earlier files of positions deleted.
        applied: list[Deletes] = [each.vector for each in later if each.vector]
        applied = applied or [PositionFile(files.key_of(each.path), entry.path) for each in later]
        yield partitions[key]._replace(
            key=files.key_of(entry.path), size=entry.size, rows=entry.rows, deletes=tuple(applied)
        )


def _partition_key(entry: _Entry) -> tuple[int, str]:
    """As text, so that NaN equals itself."""
    return entry.spec, repr(entry.partition)


def _partition(spec: PartitionSpec, values: tuple[Any, ...], columns: list[Column]) -> DataFile:
    """What all of its files have in common."""
    by_id, constants, buckets = {column.id: column.field for column in columns}, {}, []
    for field, value in zip(spec.fields, values, strict=True):
        if (column := by_id.get(field.source_id)) is None:
            continue
        if isinstance(field.transform, IdentityTransform):
            constants[column.name] = _one(value, column.type)
        elif isinstance(field.transform, BucketTransform) and value is not None:
            buckets.append((column.name, field.transform.num_buckets, value))
    return DataFile("", 0, constants, (), tuple(buckets))


def _has_order(kind: pa.DataType) -> bool:
    return any(
        is_so(kind)
        for is_so in (types.is_integer, types.is_date, types.is_timestamp, types.is_string)
    )


def _bounds(stored: list[bytes | None], kind: pa.DataType) -> pa.Array:
    """Text stays bytes, as it may be cut short. An integer may have been widened since."""
    if types.is_string(kind):
        return pa.array(stored, pa.binary())
    sizes = (4, 8) if kind == pa.int64() else (kind.byte_width,)
    numbers = [
        int.from_bytes(data, "little", signed=True) if data and len(data) in sizes else None
        for data in stored
    ]
    return pa.array(numbers, kind)
