"""Sources, rendered files and columns, through one mount."""

import datetime
import decimal
import errno
import io
import os
import subprocess
import tarfile
import uuid
from urllib.parse import unquote

import duckdb
import imagecodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
import tifffile
from PIL import Image

from fsmount.store.conventions import petastorm
from tests.support.mounts import fsmount
from tests.support.tables import (
    encode,
    every_type,
    info,
    petastorm_pickle,
    read_arrow,
    read_csv,
    read_jsonl,
    why_absent,
    write,
)

BIG = 7753285016841556620
TEXTS = ["plain", "", None, 'a,"b"', "two\nlines\r\n", " padded ", "back\\slash\t\x01", "größe 猫"]
LABELS = ["cat", "../x", "a/b", "..", "", "50%2F", "é" * 200, None]
IMAGES = np.random.default_rng(0).integers(0, 256, (40, 6, 8, 3), np.uint8)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    (root / "not a table.txt").write_text("hello")
    columns = {"image": list(map(encode, IMAGES)), "label": LABELS * 5, "../id": range(40)}
    write(root / "images.parquet", columns, row_group_size=7)
    return root


@pytest.fixture(scope="module")
def mounted(module_mount, source):
    return module_mount(source, "ttl=0")


@pytest.fixture
def table(source, mounted):
    """Writes a Parquet file, and gives its folder in the mount."""

    def make(columns, **settings):
        name = f"{uuid.uuid4().hex}.parquet"
        write(source / name, columns, **settings)
        return mounted / name

    return make


def test_large_integers_keep_every_digit_beside_a_null(table):
    folder = table({"n": [BIG, None], "m": [1, 2]})
    assert (folder / "data.csv").read_text() == f"n,m\n{BIG},1\n,2\n"
    assert read_jsonl(folder) == [{"n": BIG, "m": 1}, {"n": None, "m": 2}]
    assert read_csv(folder / "cols_n.csv") == [["n"], [str(BIG)], [""]]
    assert len(pd.read_csv(folder / "cols_n.csv")) == 2
    assert "float64 cannot hold" in why_absent(folder / "columns/n/data.npy")
    assert np.load(folder / "columns/n/valid.npy").tolist() == [True, False]
    assert np.load(folder / "where_n_notnull/columns/n/data.npy").tolist() == [BIG]
    assert os.listdir(folder / "columns/n/cells") == ["0000.txt"]


def test_text_round_trips_and_null_differs_from_empty(table):
    folder = table({'a,"name"': TEXTS, "n": range(len(TEXTS))})
    expected = [{'a,"name"': text, "n": n} for n, text in enumerate(TEXTS)]
    nulls = pa.csv.ConvertOptions(strings_can_be_null=True, quoted_strings_can_be_null=False)
    lines = pa.csv.ParseOptions(newlines_in_values=True)
    assert pa.csv.read_csv(folder / "data.csv", None, lines, nulls).to_pylist() == expected
    assert read_jsonl(folder) == expected
    for reader in (
        "read_csv('{}/data.csv', allow_quoted_nulls=false)",
        "read_json('{}/data.jsonl')",
    ):
        found = duckdb.sql(f"select * from {reader.format(folder)}").fetchall()
        assert found == [(text, n) for n, text in enumerate(TEXTS)]
    frame = pd.read_csv(folder / "data.csv", keep_default_na=False)
    assert frame.iloc[:, 0].tolist() == [text or "" for text in TEXTS]
    assert pd.read_json(folder / "data.jsonl", lines=True)["n"].tolist() == list(range(len(TEXTS)))
    assert pd.read_feather(folder / "data.arrow").iloc[3, 0] == TEXTS[3]


def test_only_the_excel_file_disarms_formulas(table):
    texts = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", " =1", "a;=1", "a=1"]
    folder = table({"=name": texts, "n": [-1] * 8})
    assert read_csv(folder / "data.csv") == [["=name", "n"], *([text, "-1"] for text in texts)]
    safe = ["'=1+1", "'+1", "'-x", "'@SUM(A1)", "\t'=1", " '=1", "a;'=1", "a=1"]
    expected = [["\ufeff'=name", "n"], *([text, "-1"] for text in safe)]
    assert read_csv(folder / "data.excel.csv") == expected
    suffixes = ["arrow", "csv", "jsonl", "parquet", "tar", "xlsx"]
    listed = ["columns", *(f"data.{suffix}" for suffix in suffixes), "info.json"]
    assert sorted(os.listdir(folder)) == listed


def test_how_each_type_is_spelled(table):
    moment = datetime.datetime(2017, 1, 16, 1, 2, 3)
    cases = {
        "bytes": (pa.array([b"\xff\x00"]), "/wA=", "/wA="),
        "nan": (pa.array([np.nan]), "nan", "NaN"),
        "half": (pa.array(np.float16([1.5])), "1.5", 1.5),
        "decimal": (pa.array([decimal.Decimal("1.50")]), "1.50", 1.5),
        "date": (pa.array([moment.date()]), "2017-01-16", "2017-01-16"),
        "time": (pa.array([moment.time()], pa.time32("ms")), "01:02:03.000", "01:02:03.000"),
        "zoned": (pa.array([moment], pa.timestamp("ms", "Asia/Tokyo")), *[f"{moment}.000Z"] * 2),
        "span": (pa.array([90], pa.duration("s")), *["0 days 00:01:30"] * 2),
        "category": (pa.array(["x"]).dictionary_encode(), "x", "x"),
        "view": (pa.array(["x"], pa.string_view()), "x", "x"),
        "uuid": (pa.array([bytes(16)], pa.uuid()), *[str(uuid.UUID(int=0))] * 2),
        "nested": (pa.array([{"a": [1, None]}]), '{"a":[1,null]}', {"a": [1, None]}),
        "map": (pa.array([[(1, "x")]], pa.map_(pa.int8(), pa.string())), '{"1":"x"}', {"1": "x"}),
        "nothing": (pa.nulls(1), "", None),
    }
    folder = table({name: case[0] for name, case in cases.items()}) / "shuffle_1"
    assert read_csv(folder / "data.csv")[1] == [case[1] for case in cases.values()]
    assert read_jsonl(folder) == [{name: case[2] for name, case in cases.items()}]
    assert read_arrow(folder).column_names == list(cases)
    with tarfile.open(folder / "data.tar") as archive:
        assert len(archive.getnames()) == len(cases) - 1


def test_every_type_comes_back_from_data_arrow(table):
    stored = every_type()
    found = read_arrow(table(stored, row_group_size=2))
    assert found.column_names == stored.column_names
    for name in stored.column_names:
        assert found[name].to_pylist() == stored[name].to_pylist(), name


def test_times_that_only_databases_allow_keep_their_values(source, mounted):
    values = "time '24:00:00' as t, date '100000-01-02' as d, timestamp '100000-01-02' as s"
    duckdb.sql(f"copy (select {values}) to '{source}/duck.parquet'")
    expected = ["24:00:00.000000", "100000-01-02", "100000-01-02 00:00:00.000000"]
    assert read_csv(mounted / "duck.parquet/data.csv")[1] == expected
    assert list(read_jsonl(mounted / "duck.parquet")[0].values()) == expected


def test_a_column_of_tensors_keeps_their_shape(table):
    values = np.arange(48).reshape(2, 2, 3, 4)
    storage = pa.FixedSizeListArray.from_arrays(values.ravel(), 24)
    # By Arrow's specification: pyarrow's own conversions to and from NumPy garble such an order.
    for order, tensors in ((None, values), ([1, 2, 0], values.transpose(0, 2, 3, 1))):
        kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=order)
        column = pa.ExtensionArray.from_storage(kind, storage)
        np.testing.assert_array_equal(np.load(table({"t": column}) / "columns/t.npy"), tensors)


def test_int96_keeps_the_year_9999_or_else_its_nanoseconds(table):
    distant = pa.array([datetime.datetime(9999, 12, 31, 3)])
    folder = table({"t": distant}, use_deprecated_int96_timestamps=True)
    assert read_csv(folder / "data.csv")[1] == ["9999-12-31 03:00:00.000000"]
    assert np.load(folder / "columns/t/data.npy")[0] == np.datetime64("9999-12-31T03")
    fine = pa.array([10**18 + 1], pa.timestamp("ns"))
    folder = table({"t": fine}, use_deprecated_int96_timestamps=True)
    assert read_arrow(folder)["t"][0].value == 10**18 + 1


def test_parts_with_different_schemas_are_joined(source, mounted):
    write(source / "joined/part-0.parquet", {"s": pa.nulls(1), "n": pa.array([1], pa.int8())})
    write(source / "joined/part-1.parquet", {"n": [BIG], "s": ["x"], "late": [True]})
    write(source / "joined/part-2.parquet", {"n": pa.array([], pa.int8())})
    (source / "joined/README.md").write_text("about")
    assert read_jsonl(mounted / "joined") == [
        {"s": None, "n": 1, "late": None},
        {"s": "x", "n": BIG, "late": True},
    ]
    assert info(mounted / "joined")["notes"] == ["README.md is not a part"]
    assert (mounted / "joined.csv").read_bytes() == (mounted / "joined/data.csv").read_bytes()


def test_partition_values(source, mounted):
    write(source / "both/id=007/000000_0", {"id": ["007"], "v": [1]})
    write(source / "both/id=8/000000_0", {"v": [2]})
    assert read_jsonl(mounted / "both") == [{"id": "007", "v": 1}, {"id": "8", "v": 2}]
    for folder in ("a=007/b=1", "a=__HIVE_DEFAULT_PARTITION__/b=-2", "a=x%2Fy/b=3"):
        write(source / "hive" / folder / "p.parquet", {"v": [0]})
    assert read_csv(mounted / "hive/cols_b.csv") == [["b"], ["1"], ["-2"], ["3"]]
    assert read_arrow(mounted / "hive")["a"].to_pylist() == ["007", None, "x/y"]
    assert read_jsonl(mounted / "hive/where_b_lt_0") == [{"v": 0, "a": None, "b": -2}]


def test_folders_that_are_not_one_table_stay_folders(source, mounted):
    write(source / "shop/customers.parquet", {"name": ["x"]})
    write(source / "shop/orders.parquet", {"total": [1]})
    assert sorted(os.listdir(mounted / "shop")) == ["customers.parquet", "orders.parquet"]
    write(source / "delta/part-0.parquet", {"v": [1]})
    (source / "delta/_delta_log").mkdir()
    assert "data.csv" not in os.listdir(mounted / "delta")


def test_a_broken_part_is_named_and_never_skipped(source, mounted, tmp_path):
    for name in ("cut", "damaged", "clash"):
        for part in range(2):
            write(
                source / name / f"part-{part}.parquet", {"v": range(5000)}, write_page_checksum=True
            )
    os.truncate(source / "cut/part-1.parquet", 1000)
    assert "part-1.parquet is truncated" in why_absent(mounted / "cut/data.csv")
    assert len(read_arrow(mounted / "cut/part-0.parquet")) == 5000
    refused = fsmount(
        "mount", source / "cut", tmp_path, "-o", f"state_dir={source}/../s", check=False
    )
    assert refused.returncode
    assert "part-1.parquet" in refused.stderr

    with (source / "damaged/part-1.parquet").open("r+b") as file:
        file.seek(500)
        file.write(b"oops")
    for name in ("data.csv", "columns/v/data.npy"):
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            (mounted / "damaged" / name).read_bytes()
    assert "damaged/part-1.parquet cannot be read" in mounted.log()

    write(source / "clash/part-1.parquet", {"v": ["text"]})
    assert "part-1.parquet does not agree" in info(mounted / "clash")["error"]


def test_an_open_file_keeps_its_parts(source, mounted):
    write(source / "growing/part-0.parquet", {"v": [1]})
    with (mounted / "growing/data.csv").open() as earlier:
        write(source / "growing/part-1.parquet", {"v": [2]})
        assert (mounted / "growing/data.csv").read_text() == "v\n1\n2\n"
        assert earlier.read() == "v\n1\n"


def test_tar_extracts_every_cell_under_a_safe_name(mounted, table, tmp_path):
    subprocess.run(["tar", "xf", mounted / "images.parquet/data.tar"], cwd=tmp_path, check=True)
    assert len(os.listdir(tmp_path)) == 40 + 35 + 40
    assert (tmp_path / "0033.image.png").read_bytes() == encode(IMAGES[33])
    assert (tmp_path / "0033.label.txt").read_text() == "../x"
    assert (tmp_path / "0033.%2E.%2Fid.txt").read_text() == "33"
    with tarfile.open(table({"é" * 90: ["a", None, "c"]}) / "data.tar") as archive:
        found = {member.name: archive.extractfile(member).read() for member in archive}
    assert found == {f"0000.{'é' * 90}.txt": b"a", f"0002.{'é' * 90}.txt": b"c"}


def test_a_walk_of_labels_gives_the_stored_images(mounted):
    top = mounted / "images.parquet/columns/image/by_label"
    seen = {}
    for folder, subfolders, files in os.walk(top):
        assert bool(files) != bool(subfolders)
        for name in files:
            row = int(name.removesuffix(".png"))
            np.testing.assert_array_equal(Image.open(f"{folder}/{name}"), IMAGES[row])
            seen[row] = os.path.relpath(folder, top)
    assert sorted(seen) == [row for row in range(40) if LABELS[row % 8] is not None]
    assert [unquote(seen[row]) for row in (0, 1, 2, 3, 5)] == ["cat", "../x", "a/b", "..", "50%2F"]
    assert len(set(seen.values())) == 7
    assert (top / "..%2Fx/1.png").read_bytes() == encode(IMAGES[1])
    assert "another label" in why_absent(top / "cat/0001.png")


def test_a_column_of_images_takes_array_views(mounted):
    folder = mounted / "images.parquet/columns/image"
    assert info(folder)["axes"] == ["row", "y", "x", "c"]
    np.testing.assert_array_equal(np.load(folder / "data.npy"), IMAGES)
    means = np.rint(IMAGES.reshape(40, 3, 2, 4, 2, 3).mean((2, 4)))
    np.testing.assert_array_equal(np.load(folder / "bin_2/data.npy"), means)
    with tifffile.TiffFile(folder / "row_0-20/data.tif") as file:
        series = file.series[0]
        pixels = np.moveaxis(series.asarray(), series.axes.replace("S", "C").index("C"), -1)
    np.testing.assert_array_equal(pixels, IMAGES[:20])


def test_imagej_opens_a_column_of_images(table, imagej):
    folder = table({"image": [encode(image[..., 0]) for image in IMAGES]})
    assert imagej.open(folder / "columns/image/row_5-20/data.tif")["slices"] == 15
    np.testing.assert_array_equal(imagej.plane(14), IMAGES[19, ..., 0])


def saved(values, save=np.save):
    save(file := io.BytesIO(), values)
    return file.getvalue()


def test_columns_as_arrays_never_hide_a_null(table):
    pair = pa.list_(pa.int16(), 2)
    moment = datetime.datetime(2017, 1, 16)
    ones = np.ones((2, 2), np.float32)
    cases = {
        "int": ([1, None], np.array([1, np.nan])),
        "bool": ([True, None], np.array([1, np.nan])),
        "float": (pa.array([1, None], pa.float32()), np.float32([1, np.nan])),
        "time": ([moment, None], np.array([moment, "NaT"], "M8[us]")),
        "date": ([moment.date(), None], np.array([moment, "NaT"], "M8[D]")),
        "fixed": (pa.array([[1, 2], [3, 4]], pair), np.int16([[1, 2], [3, 4]])),
        "lists": ([None, [3, None]], np.array([[np.nan, np.nan], [3, np.nan]])),
        "npy": ([saved(ones), None], np.stack([ones, ones * np.nan])),
        "npz": ([saved(ones, np.savez_compressed)] * 2, np.stack([ones, ones])),
        "pairs": ([{"bytes": encode(i), "path": None} for i in IMAGES[:2]], IMAGES[:2]),
    }
    columns = table({name: case[0] for name, case in cases.items()}) / "columns"
    for name, (_, expected) in cases.items():
        np.testing.assert_array_equal(np.load(columns / name / "data.npy"), expected, strict=True)
        has_mask = "valid.npy" in os.listdir(columns / name)
        assert has_mask == (name in ("int", "bool", "lists")), name
    assert np.load(columns / "lists/valid.npy").tolist() == [[False, False], [True, False]]


def test_columns_that_make_no_array_say_why(table):
    cases = {
        "sizes": ([encode(IMAGES[0]), encode(IMAGES[0, :3], "JPEG")], "cells differ", "png"),
        "ragged": ([[1], [1, 2]], "differ in length", "json"),
        "pickled": ([saved(np.array([{}]))] * 2, "Python objects", "npy"),
        "blob": ([b"", b"x"], "not an image", "bin"),
        "text": (["a", "b"], "string", "txt"),
    }
    columns = table({name: case[0] for name, case in cases.items()}) / "columns"
    for name, (_, reason, suffix) in cases.items():
        assert reason in why_absent(columns / name / "data.npy")
        assert os.listdir(columns / name / "cells") == [f"0000.{suffix}", f"0001.{suffix}"]


def test_sixteen_bit_colour_is_not_cut_to_eight(table):
    deep = IMAGES[0].astype(np.uint16) * 201
    folder = table({"image": [imagecodecs.png_encode(deep)]})
    np.testing.assert_array_equal(np.load(folder / "columns/image.npy")[0], deep)


def test_many_cells_are_listed_in_subfolders(table):
    cells = table({"n": np.arange(100_001)}) / "columns/n/cells"
    assert os.listdir(cells)[-2:] == ["90000-100000", "100000-100001"]
    assert os.listdir(cells / "100000-100001") == ["100000.txt"]
    assert (cells / "7.txt").read_text() == (cells / "0-10000/000007.txt").read_text() == "7"


@pytest.mark.parametrize("protocol", range(6))
def test_petastorm_schemas_of_every_pickle_protocol(protocol):
    assert petastorm.read_schema(petastorm_pickle(protocol)) == {
        "image": petastorm.Declared("uint8", (None, 4), "CompressedImageCodec", "jpeg", True),
        "id": petastorm.Declared("int64", (), None, None, False),
    }


def test_a_pickle_is_never_run(table, tmp_path):
    pickled = f"cos\nmkdir\n(V{tmp_path}/ran\ntR."
    folder = table(pa.table({"v": [1]}, metadata={petastorm.SCHEMA_KEY: pickled}))
    assert "not a Unischema" in info(folder)["notes"][0]
    assert not (tmp_path / "ran").exists()


def test_tables_never_load_pandas(mounted):
    assert np.load(mounted / "images.parquet/where_label_eq_cat/columns/image.npy").any()
    with open(f"/proc/{mounted.pid}/maps") as libraries:
        assert "/pandas/" not in libraries.read()


def test_a_mount_without_tables_never_loads_pyarrow(mount, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    fresh = mount(tmp_path)
    assert "notes.txt" in os.listdir(fresh.path)
    with open(f"/proc/{fresh.pid}/maps") as libraries:
        assert "libarrow" not in libraries.read()
