"""A table that the released code wrote, and a mount file that it accepted."""

import stat

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from PIL import Image

import fsmount
from tests.released import scene
from tests.released.scene import NEW, OLD, ROOT

TABLE = ROOT / "table"


def assert_rows(count):
    rows = list(fsmount.open(TABLE, ttl=0))
    assert len(rows) == count
    for n, row in enumerate(rows):
        expected = scene.table_row(n)
        assert list(row) == list(expected)
        for name, value in expected.items():
            is_array = isinstance(value, np.ndarray)
            np.testing.assert_array_equal(row[name], value, err_msg=name, strict=is_array)


def test_a_table_is_read_and_appended_to():
    scene.unpack("table")
    (part,) = TABLE.glob("*.parquet")
    assert b"fsmount.schema" in pq.read_schema(part).metadata
    assert_rows(6)
    schema, rows = scene.table_schema(fsmount.Column), [scene.table_row(n) for n in (6, 7)]
    other = schema | {"pose": fsmount.Column("float64", (2, 2))}
    with pytest.raises(fsmount.Error, match=r"schema|pose"):
        fsmount.write_table(TABLE, rows, other, append=True)
    fsmount.write_table(TABLE, rows, schema, append=True)
    assert_rows(8)


def test_a_mounted_table_shows_its_images_and_ndarrays(mount):
    scene.unpack("table")
    columns, rows = mount(TABLE) / "columns", [scene.table_row(n) for n in range(6)]
    np.testing.assert_array_equal(np.load(columns / "pose/data.npy"), [r["pose"] for r in rows])
    images = sorted((columns / "colour/cells").glob("*.png"))
    for path, row in zip(images, rows, strict=True):
        with Image.open(path) as image:
            np.testing.assert_array_equal(image, row["colour"])


def test_a_mount_file_of_version_1(mount):
    scene.unpack("mount_file")
    assert (ROOT / "lab.toml").read_text().startswith("version = 1\n")
    mounted = mount(ROOT / "lab.toml")
    expected = {
        "whole": OLD,
        "a crop": OLD[1:3, :, ::-1],
        "both": np.stack([OLD, OLD[:, ::-1]]),
        "negative": -OLD.astype("int32"),
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(np.load(mounted / name / "data.npy"), values, strict=True)
    assert sorted(path.suffix for path in (mounted / "a crop").glob("data.*")) == [".npy", ".tif"]
    assert stat.S_IMODE((mounted / "a crop/data.npy").stat().st_mode) == 0o440
    np.save(mounted / "whole/data.npy", NEW)
    np.testing.assert_array_equal(zarr.open_array(ROOT / "data/a.zarr")[...], NEW)
