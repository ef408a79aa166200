import base64
import decimal
import hashlib
import io
import json
import math
import subprocess
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from tests.support import corpus
from tests.support.tables import info, read_arrow, read_csv, read_jsonl

pytestmark = corpus.needs_corpus
TABLES = corpus.entries("parquet", "petastorm")


def reference(entry):
    path = corpus.ROOT / entry["source"]
    if path.is_file():
        unit = "us" if "int96" in path.name else None
        return pq.read_table(path, coerce_int96_timestamp_unit=unit)
    dataset = ds.dataset(path, partitioning="hive")
    schemas = [dataset.schema, *(part.physical_schema for part in dataset.get_fragments())]
    rows = ds.dataset(path, pa.unify_schemas(schemas), partitioning="hive").to_table()
    # pyarrow calls a column "not null" even where the parts that lack it give nulls.
    fields = (f.with_nullable(f.nullable or rows[f.name].null_count > 0) for f in rows.schema)
    return rows.cast(pa.schema(fields))


def agrees(found, value, kind):
    """Whether `found`, from JSON or as the text of a CSV cell, stands for an Arrow scalar."""
    if not value.is_valid:
        return found in (None, "")
    if pa.types.is_nested(kind):
        found = json.loads(found, parse_float=str) if isinstance(found, str) else found
        if pa.types.is_struct(kind):
            pairs = zip(found.values(), value.values(), strict=True)
        elif pa.types.is_map(kind):
            entries = zip(found.items(), value.values, strict=True)
            pairs = [pair for ours, e in entries for pair in zip(ours, e.values(), strict=True)]
        else:
            pairs = zip(found, value, strict=True)
        return all(agrees(ours, member, member.type) for ours, member in pairs)
    if pa.types.is_timestamp(kind):
        moment = np.datetime64(found.removesuffix("Z").replace(" ", "T"), kind.unit)
        return moment.astype("int64") == value.value
    plain = value.as_py()
    if isinstance(plain, float):
        ours = kind.to_pandas_dtype()(found)
        return ours == plain or (math.isnan(ours) and math.isnan(plain))
    if isinstance(plain, bytes):
        return base64.b64decode(found) == plain
    if isinstance(plain, decimal.Decimal):
        return decimal.Decimal(found) == plain
    if isinstance(plain, bool):
        return found in (plain, str(plain).lower())
    return str(found) == str(plain)


@pytest.mark.parametrize("entry", TABLES, ids=corpus.name_of)
def test_every_file_has_the_rows_that_pyarrow_reads(corpus_mount, entry):
    folder, expected = corpus_mount / entry["source"], reference(entry)
    found = read_arrow(folder)
    assert found.num_rows == entry["rows"] == info(folder)["rows"]
    assert {field.name: str(field.type) for field in expected.schema} == entry["columns"]
    assert found.schema.equals(expected.schema)
    for ours, theirs in zip(found.columns, expected.columns, strict=True):
        assert ours.equals(theirs) or repr(ours.to_pylist()) == repr(theirs.to_pylist())

    header, *lines = read_csv(folder / "data.csv")
    objects = read_jsonl(folder, parse_float=str)
    assert header == expected.column_names
    assert len(lines) == len(objects) == len(expected)
    for position, column in enumerate(expected.columns):
        for row in range(0, len(column), 1 + len(column) // 100):
            cell, member = (lines[row] or [""])[position], objects[row][header[position]]
            assert agrees(cell, column[row], column.type), (header[position], row, cell)
            assert agrees(member, column[row], column.type), (header[position], row, member)
            assert (member is None) == (not column[row].is_valid)


def test_tar_and_cp_copy_whole_files_from_a_cold_mount(mount, tmp_path):
    cold = mount(corpus.ROOT)
    small = [entry["source"] for entry in TABLES if entry["rows"] * len(entry["columns"]) < 2000]
    archived = [f"{e['source']}/data.{suffix}" for e in TABLES for suffix in ("csv", "arrow")]
    copied = [f"{e['source']}/data.jsonl" for e in TABLES] + [f"{s}/data.tar" for s in small]
    archive = subprocess.check_output(["tar", "c", *archived], cwd=cold.path, timeout=200)
    subprocess.run(["cp", "--parents", *copied, tmp_path], cwd=cold.path, timeout=200, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        copies = {name: members.extractfile(name).read() for name in archived}
    for name, data in (copies | {name: (tmp_path / name).read_bytes() for name in copied}).items():
        assert len(data) == (cold / name).stat().st_size, name
        assert data == (cold / name).read_bytes(), name
        assert data or name == "parquet/empty.parquet/data.jsonl"


@pytest.mark.parametrize("entry", corpus.entries("petastorm"), ids=corpus.name_of)
def test_petastorm_schema_cells_and_arrays(corpus_mount, entry):
    folder, sample = corpus_mount / entry["source"], entry["sample"]
    declared = {field["name"]: field["petastorm"] for field in info(folder)["schema"]}
    for name, field in entry["unischema"].items():
        assert declared[name]["dtype"] == field["dtype"].rpartition(".")[2]
        assert all(declared[name][key] == field[key] for key in ("shape", "codec", "nullable"))
    columns = folder / f"where_id_eq_{sample['id']}/columns"
    cell = (columns / "image_png/cells/0000.png").read_bytes()
    assert hashlib.sha256(cell).hexdigest() == sample["image_png_bytes_sha256"]
    pixels = np.load(columns / "image_png/data.npy")
    assert pixels.shape == (1, 32, 16, 3)
    assert corpus.sha256(pixels) == sample["image_png_pixels_sha256"]
    assert corpus.sha256(np.load(columns / "matrix/data.npy")) == sample["matrix_sha256"]


def test_every_column_can_be_listed(corpus_mount):
    for entry in TABLES:
        for name in list(entry["columns"])[:16]:
            folder = corpus_mount / entry["source"] / "columns" / name
            assert {"info.json", "cells"} <= {path.name for path in folder.iterdir()}
    assert "ERROR" not in corpus_mount.log()
