"""`write_table`, read back by pyarrow, DuckDB, Pillow, NumPy and the mount."""

import datetime
import io
import json
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image

import fsmount
from fsmount import Column
from fsmount.api.tables import writer as table_writer
from tests.support.tables import encode, info, write
from tests.support.training import ids, numbered

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "colour": RANDOM.integers(0, 256, (50, 8, 6, 3), np.uint8),
    "depth": RANDOM.integers(0, 65536, (50, 8, 6), np.uint16),
    "pose": RANDOM.normal(size=(50, 4, 4)).astype(np.float32),
    "mask": RANDOM.random((50, 8, 6)) < 0.5,
}
SCHEMA = {
    "id": "int64",
    "name": str,
    "colour": Column("uint8", (8, 6, 3), codec="png"),
    "depth": Column("uint16", (8, 6), codec="png"),
    "pose": Column("float32", (4, 4)),
    "mask": Column(bool, (8, 6), codec="npz"),
    "photo": Column("uint8", (16, 16, 3), codec="jpeg"),
    "points": Column("int16", (None, 2), nullable=True),
}


def sample_rows():
    for n in range(50):
        yield {
            "id": n,
            "name": f'é, "{n}"',
            **{name: values[n] for name, values in ARRAYS.items()},
            "photo": np.full((16, 16, 3), (5 * n, 100, 200)),
            "points": np.full((n, 2), n) if n % 5 else None,
        }


def counting(start, stop):
    return ({"id": n} for n in range(start, stop))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written") / "new" / "table"
    fsmount.write_table(folder, sample_rows(), SCHEMA, group_rows=16)
    return folder


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(table_writer, "PART_BYTES", 1000)


def test_other_programs_read_it(folder):
    (part,) = folder.iterdir()
    footer = pq.read_metadata(part)
    assert [footer.row_group(n).num_rows for n in range(4)] == [16, 16, 16, 2]
    schema = json.loads(footer.metadata[b"fsmount.schema"])
    assert schema["version"] == 1
    points = {"dtype": "int16", "shape": [None, 2], "codec": "npy", "nullable": True}
    assert schema["columns"]["points"] == points
    rows = duckdb.read_parquet(str(part)).fetchall()
    assert len(rows) == 50
    for n, (number, name, colour, depth, pose, mask, photo, points) in enumerate(rows):
        assert (number, name, points is None) == (n, f'é, "{n}"', n % 5 == 0)
        assert np.array_equal(Image.open(io.BytesIO(colour)), ARRAYS["colour"][n])
        assert np.array_equal(Image.open(io.BytesIO(depth)), ARRAYS["depth"][n])
        assert np.array_equal(np.load(io.BytesIO(pose)), ARRAYS["pose"][n])
        assert np.array_equal(np.load(io.BytesIO(mask))["arr"], ARRAYS["mask"][n])
        assert np.allclose(Image.open(io.BytesIO(photo)), (5 * n, 100, 200), atol=3)


def test_it_reads_back_decoded(folder):
    batch = fsmount.open(folder)[:]
    for name, values in ARRAYS.items():
        np.testing.assert_array_equal(batch[name], values, strict=True)
    assert batch["points"][0] is None
    np.testing.assert_array_equal(batch["points"][3], np.full((3, 2), 3, np.int16), strict=True)


def test_it_mounts_with_array_columns(folder, mount):
    mounted = mount(folder)
    for name, values in ARRAYS.items():
        found = np.load(mounted / f"columns/{name}/data.npy")
        np.testing.assert_array_equal(found, values, strict=True)
    assert np.array_equal(tifffile.imread(mounted / "columns/depth/data.tif"), ARRAYS["depth"])
    assert np.load(mounted / "columns/photo/data.npy").shape == (50, 16, 16, 3)
    assert Image.open(mounted / "columns/photo/cells/0007.jpg").format == "JPEG"
    assert np.load(mounted / "columns/points/cells/0003.npy").shape == (3, 2)
    assert not (mounted / "columns/points/data.npy").exists()
    assert info(mounted.path)["schema"][2]["fsmount"]["shape"] == [8, 6, 3]


PARIS = datetime.timezone(datetime.timedelta(hours=1))
GREY = np.arange(12, dtype=np.uint8).reshape(3, 4)
IMAGE = Column("uint8", (None, 4), codec="png")


@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [
        ("uint64", 2**64 - 1, np.uint64(2**64 - 1)),
        ("int8", 3.0, np.int8(3)),
        ("float32", 0.1, np.float32(0.1)),
        ("float16", np.inf, np.float16(np.inf)),
        (">i4", 258, np.int32(258)),
        (bool, np.True_, np.True_),
        (bytes, b"\0a\0", b"\0a\0"),
        (bytes, encode(GREY), encode(GREY)),
        (str, "nan\0", "nan\0"),
        (
            "M8[us]",
            datetime.datetime(2020, 1, 1, tzinfo=PARIS),
            np.datetime64("2019-12-31T23", "us"),
        ),
        ("M8[D]", datetime.date(2020, 2, 29), np.datetime64("2020-02-29")),
        ("m8[ms]", datetime.timedelta(seconds=2), np.timedelta64(2000, "ms")),
        (Column("int64", nullable=True), None, None),
        (Column("complex64", (2,)), [1, 2j], np.complex64([1, 2j])),
        (Column("int64", (None,)), [], np.int64([])),
        (IMAGE, Image.fromarray(GREY), GREY),
        (IMAGE, encode(GREY), GREY),
    ],
)
def test_a_value_comes_back_exactly(tmp_path, column, value, expected):
    found = fsmount.write_table(tmp_path, [{"x": value}], {"x": column})[0]["x"]
    assert type(found) is type(expected)
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("uint8", 256, "256 does not fit uint8"),
        ("uint64", -1, "-1 does not fit"),
        ("int64", 1.5, "1.5 does not fit"),
        ("int64", np.nan, "nan does not fit"),
        ("int64", 2**70, "does not fit"),
        ("int64", "7", "'7' does not fit"),
        ("float32", 2**24 + 1, "does not fit float32"),
        ("float32", 1e39, "does not fit float32"),
        ("M8[D]", datetime.datetime(2020, 1, 1, 12), "does not fit"),
        ("M8[ns]", datetime.date(3000, 1, 1), "does not fit"),
        ("M8[us]", np.datetime64("NaT", "us"), "a missing time is None"),
        ("int64", None, "not nullable"),
        ("int64", [1], r"its shape is \(1,\), not \(\)"),
        (str, 7, "it is int, not str"),
        (str, "\ud800", "surrogates"),
        (bytes, "text", "it is str, not bytes"),
        (Column("uint64", (2,)), [np.uint64(2**63 + 1), np.int64(1)], "no one type"),
        (Column("int64", (2,)), np.ma.array([1, 2], mask=[0, 1]), "masked"),
        (IMAGE, GREY / 255, "does not fit uint8"),
        (IMAGE, GREY.T, r"its shape is \(4, 3\), not \(None, 4\)"),
        (IMAGE, GREY[:0], "pixels a side"),
        (IMAGE, Image.fromarray(GREY).convert("RGB").quantize(), "palette"),
        (IMAGE, encode(GREY, "JPEG"), "not a png file"),
        (IMAGE, encode(GREY.astype(np.uint16)), "holds uint16"),
    ],
)
def test_a_value_that_would_change_is_refused(tmp_path, column, value, cause):
    with pytest.raises(fsmount.UsageError, match=f"{tmp_path}: row 0: column 'x': .*{cause}"):
        fsmount.write_table(tmp_path, [{"x": value}], {"x": column})
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("schema", "row", "cause"),
    [
        ({}, {}, "a schema is a dict"),
        ({"x": "integer8"}, {}, "column 'x': data type"),
        ({"x": None}, {}, "no dtype"),
        ({"x": object}, {}, "Parquet has no type"),
        ({"x": "datetime64"}, {}, "needs its unit"),
        ({"x": Column("uint8", 3)}, {}, "a shape is a tuple"),
        ({"x": Column("uint8", (-1,))}, {}, "a size is a whole number"),
        ({"x": Column(str, (2,))}, {}, "numbers or times"),
        ({"x": Column("uint8", (2, 2), codec="gif")}, {}, "the codecs are"),
        ({"x": Column("float32", (2, 2), codec="png")}, {}, "png cannot hold"),
        ({"x": Column("uint16", (2, 2, 3), codec="png")}, {}, "png cannot hold"),
        ({"x": Column("uint8", (2, 2), codec="jpeg", quality=101)}, {}, "at most 100"),
        ({"x": int}, {}, "row 0: it lacks column 'x'"),
        ({"x": int}, {"x": 1, "y": 2}, "no column 'y'"),
        ({"x": int}, (1,), "it is tuple, not a dict"),
    ],
)
def test_a_bad_schema_or_row_is_refused(tmp_path, schema, row, cause):
    with pytest.raises(fsmount.UsageError, match=cause):
        fsmount.write_table(tmp_path, [row], schema)


def test_a_reused_buffer_is_copied(tmp_path):
    def frames():
        row = {"frame": np.zeros((3, 4), np.uint8)}
        for n in range(200):
            row["frame"][...] = n
            yield row

    table = fsmount.write_table(tmp_path, frames(), {"frame": IMAGE})
    assert table[:]["frame"][:, 0, 0].tolist() == list(range(200))


def test_no_rows_still_make_a_table(tmp_path):
    table = fsmount.write_table(tmp_path, [], SCHEMA)
    assert (len(table), table.columns, list(table)) == (0, tuple(SCHEMA), [])
    assert len(fsmount.write_table(tmp_path, sample_rows(), SCHEMA, append=True)) == 50


def test_what_exists_is_not_overwritten(tmp_path):
    fsmount.write_table(tmp_path / "ours", counting(0, 3), {"id": int})
    numbered(tmp_path / "theirs", 3)
    (tmp_path / "file").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for name, schema, append, kind, cause in [
        ("ours", {"id": int}, False, fsmount.ConflictError, "is not empty"),
        ("ours", {"id": "int32"}, True, fsmount.UsageError, "'id' is int64, not int32"),
        ("ours", {"id": int, "x": str}, True, fsmount.UsageError, "'x' is absent, not str"),
        ("theirs", {"id": int}, True, fsmount.ConflictError, "not written by write_table"),
        ("", {"id": int}, True, fsmount.ConflictError, "something other than a table"),
        ("file", {"id": int}, True, fsmount.ConflictError, "as a file"),
    ]:
        with pytest.raises(kind, match=cause):
            fsmount.write_table(tmp_path / name, counting(3, 5), schema, append=append)
    assert sorted(tmp_path.rglob("*")) == before


def append_then(folder, interruption):
    def rows():
        yield from counting(3, 3000)
        assert len(list(folder.glob("part-*"))) > 3
        assert len(fsmount.open(folder)) == 3
        interruption()

    fsmount.write_table(folder, rows(), {"id": int}, append=True, group_rows=100)


def test_a_write_is_whole_or_absent(tmp_path, small_parts):
    fsmount.write_table(tmp_path, counting(0, 3), {"id": int})
    with pytest.raises(ZeroDivisionError):
        append_then(tmp_path, lambda: 1 / 0)
    assert len(os.listdir(tmp_path)) == 1
    dying = (tmp_path, lambda: os.kill(os.getpid(), 9))
    child = multiprocessing.get_context("fork").Process(target=append_then, args=dying)
    child.start()
    child.join()
    assert (child.exitcode, ids(fsmount.open(tmp_path))) == (-9, [0, 1, 2])
    table = fsmount.write_table(
        tmp_path, counting(3, 3000), {"id": int}, append=True, group_rows=99
    )
    assert ids(table) == list(range(3000))


def test_writers_append_side_by_side_on_s3(bucket, small_parts, tmp_path):
    options = {"endpoint": bucket.endpoint, "cache_dir": tmp_path}

    def append(start):
        rows = counting(start, start + 500)
        return fsmount.write_table(
            f"{bucket.url}/t", rows, {"id": int}, append=True, group_rows=100, **options
        )

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(append, [0, 500, 1000]))
    assert sorted(ids(append(1500))) == list(range(2000))
    assert all(key.startswith("t/part-") for key in bucket.keys())  # noqa: SIM118


@pytest.mark.parametrize("text", ['{"version": 2}', "[]", "{", '{"version":1,"columns":{"x":{}}}'])
def test_an_unknown_schema_is_ignored(tmp_path, text):
    rows = write(path := tmp_path / "t.parquet", {"x": [encode(GREY)]})
    pq.write_table(rows.replace_schema_metadata({"fsmount.schema": text}), path)
    assert np.array_equal(fsmount.open(path)[0]["x"], GREY)
