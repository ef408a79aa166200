"""From what deltalake has replayed to a snapshot."""

import json
import re
import uuid
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.drivers.lakes.columns import Column, struct_of
from fsmount.store.drivers.lakes.deletes import Deletes, InlineVector, StoredVector, decode_z85
from fsmount.store.drivers.lakes.discovery import DELTA
from fsmount.store.drivers.lakes.log import require_few_enough
from fsmount.store.drivers.lakes.objects import is_downwards, key_at
from fsmount.store.drivers.lakes.snapshot import DataFile, Snapshot
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.location import join
from fsmount.store.tables.table import whole

_READER_FEATURES = frozenset(
    {"columnMapping", "deletionVectors", "timestampNanos", "timestampNtz", "typeWidening"}
    | {"v2Checkpoint", "vacuumProtocolCheck", "variantShredding", "variantType"}
)
_ABSOLUTE = re.compile(r"/|[A-Za-z][A-Za-z0-9+.-]*:/")
_ESCAPED_BYTES = re.compile(rb"(\\u00[0-9A-F]{2})+")
_UUID_LETTERS = 20


def snapshot_of(table: Any, store: KeyValueStore, path: str, key: str, time_ns: int) -> Snapshot:
    settings, partitioned_by = table.metadata().configuration, table.metadata().partition_columns
    _require_understood(table.protocol(), settings)
    mode = settings.get("delta.columnMapping.mode", "none").lower()
    stated, columns, notes = json.loads(table.schema().to_json())["fields"], [], []
    for spec, field in zip(stated, pa.schema(table.schema().to_arrow()), strict=True):
        if _has_variant(spec["type"]):
            notes.append(f"column {field.name!r} is left out: fsmount cannot decode variants")
        else:
            columns.append(_column(field, spec, mode))
    if not columns:
        raise ValueError(notes[0] if notes else "it has no columns")
    actions = table.get_add_actions()
    require_few_enough(actions.num_rows)
    actions = pa.table(actions)
    order = [("modification_time", "ascending"), ("path", "ascending")]
    actions = actions.take(pc.sort_indices(actions, order))
    partitions = [column for column in columns if column.field.name in partitioned_by]
    files = _files(actions, partitions, store, path)
    extremes = {c.field.name: pair for c in columns if (pair := _extremes(actions, c))}
    version = str(table.version())
    return Snapshot(DELTA, version, key, time_ns, columns, files, partitioned_by, extremes, notes)


def _require_understood(protocol: Any, settings: dict[str, str]) -> None:
    features = {name.removesuffix("-preview") for name in protocol.reader_features or ()}
    if "catalogManaged" in features or any("commitCoordinator" in name for name in settings):
        raise ValueError("only its catalog knows its latest commits; read it through that")
    if protocol.min_reader_version > 3 or features - _READER_FEATURES:
        needed = ", ".join(sorted(features - _READER_FEATURES))
        needed = needed or f"reader version {protocol.min_reader_version}"
        raise ValueError(f"it needs {needed}, which fsmount does not apply")


def _has_variant(stated: Any) -> bool:
    if not isinstance(stated, dict):
        return bool(stated == "variant")
    inner = [stated.get(name) for name in ("elementType", "keyType", "valueType")]
    return any(map(_has_variant, inner + [each["type"] for each in stated.get("fields", ())]))


def _column(field: pa.Field, spec: dict[str, Any], mode: str) -> Column:
    kind, stated, metadata = field.type, spec["type"], spec.get("metadata", {})
    children: list[Column] = []
    if types.is_struct(kind):
        children = [_column(f, s, mode) for f, s in zip(kind, stated["fields"], strict=True)]
        kind = struct_of(children)
    elif types.is_map(kind):
        pairs = (kind.key_field, "keyType"), (kind.item_field, "valueType")
        children = [_column(inner, {"type": stated[name]}, mode) for inner, name in pairs]
        kind = pa.map_(children[0].field, children[1].field)
    elif types.is_list(kind):
        children = [_column(kind.value_field, {"type": stated["elementType"]}, mode)]
        kind = pa.list_(children[0].field)
    stored_name = metadata.get("delta.columnMapping.physicalName") if mode != "none" else None
    number = metadata.get("delta.columnMapping.id") if mode == "id" else None
    plain = pa.field(field.name, kind, field.nullable)
    return Column(plain, number, (stored_name or field.name,), tuple(children))


def _files(
    actions: pa.Table, partitions: list[Column], store: KeyValueStore, path: str
) -> list[DataFile]:
    values = {
        column.field.name: _partition_values(actions, column)
        for column in (partitions if len(actions) else ())
    }
    has_vectors = "deletion_vector" in actions.column_names
    vectors = actions["deletion_vector"].to_pylist() if has_vectors else [None] * len(actions)
    shared: dict[tuple[pa.Scalar, ...], dict[str, pa.Array]] = {}
    files, counts = [], actions["num_records"].to_pylist()
    for number, (uri, size, vector) in enumerate(
        zip(actions["path"].to_pylist(), actions["size_bytes"].to_pylist(), vectors, strict=True)
    ):
        if (partition := tuple(each[number] for each in values.values())) not in shared:
            shared[partition] = {name: each.take([number]) for name, each in values.items()}
        deletes = (_vector(vector, store, path),) if vector else ()
        key = _key_of(uri, store, path)
        files.append(DataFile(key, size, shared[partition], deletes, rows=counts[number]))
    if len({file.key for file in files}) < len(files):
        raise ValueError("its log adds one file twice")
    return files


def _partition_values(actions: pa.Table, column: Column) -> pa.Array:
    """deltalake writes each byte of a binary value as an escape, and reads that as it stands."""

    def unescaped(value: bytes | None) -> bytes | None:
        is_escaped = value is not None and _ESCAPED_BYTES.fullmatch(value)
        return bytes.fromhex(value.decode().replace("\\u00", "")) if value and is_escaped else value

    values = column.conform(whole(actions["partition"]).field(column.field.name))
    if not types.is_binary(values.type):
        return values
    return pa.array(map(unescaped, values.to_pylist()), values.type)


def _key_of(uri: str, store: KeyValueStore, path: str) -> str:
    if _ABSOLUTE.match(uri):
        return key_at(store, unquote(uri))
    if not is_downwards(relative := unquote(uri).removeprefix("./")):
        raise ValueError(f"it refers to {relative}, which is outside its folder")
    return join(path, relative)


def _vector(stated: dict[str, Any], store: KeyValueStore, path: str) -> Deletes:
    text, size, count = stated["pathOrInlineDv"], stated["sizeInBytes"], stated["cardinality"]
    if stated["storageType"] == "i":
        return InlineVector(decode_z85(text)[:size], count)
    if stated["storageType"] == "u":
        name = f"deletion_vector_{uuid.UUID(bytes=decode_z85(text[-_UUID_LETTERS:]))}.bin"
        text = join(text[:-_UUID_LETTERS], name)
    start = stated["offset"] or 1  # after the byte that gives the file's version
    return StoredVector(_key_of(text, store, path), range(start, start + size + 8), count)


def _extremes(actions: pa.Table, column: Column) -> tuple[pa.Array, pa.Array] | None:
    """Writers cut text and times short and differ about NaN, so only these types are trusted."""
    kind, (name,) = column.field.type, column.stored_names
    if not (types.is_integer(kind) or types.is_date(kind)):
        return None
    sides = [whole(actions[side]) for side in ("min", "max") if side in actions.column_names]
    found = [side.flatten()[n] for side in sides if (n := side.type.get_field_index(name)) >= 0]
    return (found[0], found[1]) if [side.type for side in found] == [kind, kind] else None
