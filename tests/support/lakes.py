"""Delta and Iceberg tables, with the commits that Spark makes and the Python libraries cannot."""

import base64
import json
import struct
import time
import uuid
import zlib
from urllib.parse import unquote

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table.snapshots import Operation, Summary
from pyiceberg.table.update.snapshot import _FastAppendFiles
from pyroaring import BitMap64

from tests.support.servers import s3

_BASE85 = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def rows_of(table):
    """In one order, since neither library promises any."""
    return sorted(table.to_pylist(), key=repr)


def ids_in(table):
    return sorted(table["id"].to_pylist())


def read_delta(location, version=None, **keywords):
    return pa.table(deltalake.DeltaTable(location, version, **keywords).scan().read_all())


def delta_access(endpoint):
    return {
        "endpoint": endpoint,
        "region": s3.REGION,
        "access_key_id": s3.ACCESS_KEY,
        "secret_access_key": s3.SECRET_KEY,
        "allow_http": "true",
    }


def delta_actions(folder, kind):
    for commit in sorted((folder / "_delta_log").glob("*[0-9].json")):
        yield from (a[kind] for a in map(json.loads, commit.read_text().splitlines()) if kind in a)


def commit_to_delta(folder, *actions):
    version = 1 + max(int(each.stem) for each in (folder / "_delta_log").glob("*[0-9].json"))
    text = "".join(json.dumps(action) + "\n" for action in actions)
    (folder / f"_delta_log/{version:020}.json").write_text(text)


def change_delta_schema(folder, change):
    *_, metadata = delta_actions(folder, "metaData")
    change((schema := json.loads(metadata["schemaString"]))["fields"])
    commit_to_delta(folder, {"metaData": metadata | {"schemaString": json.dumps(schema)}})


def vector_bytes(positions):
    return struct.pack("<I", 1681511377) + BitMap64(positions).serialize()


def framed(vector):
    return struct.pack(">I", len(vector)) + vector + struct.pack(">I", zlib.crc32(vector))


def delete_by_vector(folder, path, positions, *, inline=False):
    """`positions` replace any that were deleted from that file before."""

    def z85(data):
        return base64.b85encode(data, pad=True).decode().translate(str.maketrans(_BASE85, _Z85))

    *_, added = (a for a in delta_actions(folder, "add") if unquote(a["path"]) == path)
    data, name = vector_bytes(positions), uuid.uuid4()
    vector = {"sizeInBytes": len(data), "cardinality": len(positions)}
    if inline:
        vector |= {"storageType": "i", "pathOrInlineDv": z85(data)}
    else:
        (folder / "dv").mkdir(exist_ok=True)
        (folder / f"dv/deletion_vector_{name}.bin").write_bytes(b"\1" + framed(data))
        vector |= {"storageType": "u", "pathOrInlineDv": "dv" + z85(name.bytes), "offset": 1}
    removed = {key: added.get(key) for key in ("path", "deletionVector")}
    removed |= {"dataChange": True, "deletionTimestamp": int(time.time() * 1000)}
    commit_to_delta(folder, {"remove": removed}, {"add": added | {"deletionVector": vector}})


def delta_files(folder):
    actions = pa.table(deltalake.DeltaTable(folder).get_add_actions())
    return {unquote(a["path"]): a["num_records"] for a in actions.to_pylist()}


def iceberg_properties(database, warehouse, endpoint="http://127.0.0.1:9"):
    return {
        "uri": f"sqlite:///{database}",
        "warehouse": str(warehouse),
        "s3.endpoint": endpoint,
        "s3.region": s3.REGION,
        "s3.access-key-id": s3.ACCESS_KEY,
        "s3.secret-access-key": s3.SECRET_KEY,
    }


def iceberg_catalog(*places):
    catalog = SqlCatalog("lab", **iceberg_properties(*places))
    catalog.create_namespace_if_not_exists("n")
    return catalog


def as_file_system_table(folder, *, hint=True):
    """With the names that Iceberg's Hadoop catalog gives its metadata files."""
    files = sorted((folder / "metadata").glob("*.metadata.json"))
    names = {file.name: f"v{number}.metadata.json" for number, file in enumerate(files, 1)}
    for file in files:
        text = file.read_text()
        for old, new in names.items():
            text = text.replace(old, new)
        file.with_name(names[file.name]).write_text(text)
        file.unlink()
    if hint:
        (folder / "metadata/version-hint.text").write_text(str(len(files)))


class _DeleteManifest(manifest.ManifestWriterV2):
    def content(self):
        return manifest.ManifestContent.DELETES

    def _with_partition(self, format_version):
        return super()._with_partition(3)

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


class _AddDeletes(_FastAppendFiles):
    def _summary(self, *_):
        """pyiceberg's own takes every new file for one of today's partitions."""
        return Summary(Operation.DELETE)

    def new_manifest_writer(self, spec):
        schema, output = self._transaction.table_metadata.schema(), self.new_manifest_output()
        return _DeleteManifest(spec, schema, output, self._snapshot_id, self._compression)

    def _manifests(self):
        (file,) = self._added_data_files
        with self.new_manifest_writer(
            self._transaction.table_metadata.specs()[file.spec_id]
        ) as out:
            added = manifest.ManifestEntryStatus.ADDED
            out.add(manifest.ManifestEntry.from_args(status=added, data_file=file))
        return [out.to_manifest_file(), *self._existing_manifests()]


def delete_by_position(table, target, positions, content="POSITION_DELETES"):
    """`target` is one of the table's data files."""
    rows = pa.table({"file_path": [target.file_path] * len(positions), "pos": sorted(positions)})
    pq.write_table(rows, sink := pa.BufferOutputStream())
    _add_deletes(table, target, sink.getvalue().to_pybytes(), "PARQUET", content, len(rows))


def delete_by_puffin(table, target, positions):
    blob = framed(vector_bytes(positions))
    about = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
    about |= {"offset": 4, "length": len(blob)}
    about |= {"properties": {"referenced-data-file": target.file_path}}
    footer = json.dumps({"blobs": [about]}).encode()
    data = b"PFA1".join([b"", blob, footer + struct.pack("<II", len(footer), 0), b""])
    place = {"content_offset": 4, "content_size_in_bytes": len(blob)}
    place |= {"referenced_data_file": target.file_path}
    _add_deletes(table, target, data, "PUFFIN", "POSITION_DELETES", len(positions), **place)


def _add_deletes(table, target, data, format, content, count, **more):
    path = f"{table.location()}/data/{uuid.uuid4().hex}-deletes.{format.lower()}"
    with table.io.new_output(path).create() as stream:
        stream.write(data)
    file = manifest.DataFile.from_args(
        _table_format_version=3,
        content=manifest.DataFileContent[content],
        file_path=path,
        file_format=manifest.FileFormat[format],
        partition=target.partition,
        record_count=count,
        file_size_in_bytes=len(data),
        **more,
    )
    file.spec_id = target.spec_id
    with table.transaction() as change, _AddDeletes(Operation.DELETE, change, table.io) as deletes:
        deletes.append_data_file(file)
