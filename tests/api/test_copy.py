"""`fsmount copy`, read back with other libraries."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorstore
import xarray
import zarr

import fsmount
from tests.support import mounts, tables, volumes
from tests.support.saving import create, noise

VALUES = noise((20, 70, 90))


@pytest.fixture
def source(tmp_path):
    volumes.ome_image(tmp_path / "source.zarr", [VALUES], chunk=16, scales=[[2.0, 0.5, 0.5]])
    return fsmount.open(tmp_path / "source.zarr")


class Interruption(Exception):
    pass


def stop_half_way(done, total):
    if done > total // 2:
        raise Interruption


@pytest.mark.parametrize(
    ("name", "settings", "reopen"),
    [
        ("a.zarr", {"chunks": 8, "shards": (8, 32, 32), "codec": "gzip:1"}, zarr.open_array),
        ("a", {"format": "zarr2", "chunks": {"z": 3}}, zarr.open_array),
        ("a.n5", {"chunks": (7, 30, 30)}, volumes.n5),
        ("a.precomputed", {"chunks": 32}, lambda path: volumes.precomputed(path)[0]),
    ],
)
def test_a_view_in_each_format(source, tmp_path, name, settings, reopen):
    fsmount.copy(source[3:, ::-1, 5:], tmp_path / name, **settings)
    np.testing.assert_array_equal(reopen(tmp_path / name)[...], VALUES[3:, ::-1, 5:])
    assert not (tmp_path / name / ".fsmount-copy").exists()


def test_labels_become_compressed_segmentation(source, tmp_path):
    path = tmp_path / "a.precomputed"
    fsmount.copy(source.view("as_uint64"), path, codec="compressed_segmentation")
    np.testing.assert_array_equal(volumes.precomputed(path)[0], VALUES)
    assert json.loads((path / "info").read_text())["scales"][0]["resolution"] == [500, 500, 2000]


def test_the_command_makes_a_calibrated_pyramid(source, tmp_path):
    path = tmp_path / "a.ome.zarr"
    settings = ("--view", "z_2-18", "--levels", "3", "--chunks", "8x32x32")
    mounts.fsmount("copy", tmp_path / "source.zarr", path, *settings)
    volumes.assert_levels(path, volumes.pyramid_of(VALUES[2:18]))
    (multiscale,) = zarr.open_group(path).attrs["ome"]["multiscales"]
    scale, translation = multiscale["datasets"][1]["coordinateTransformations"]
    assert (scale["scale"], translation["translation"]) == ([2, 1, 1], [4, 0.25, 0.25])
    again = mounts.fsmount("copy", tmp_path / "source.zarr", path, check=False)
    assert (again.returncode, again.stderr.count("\n")) == (1, 1)
    assert "--overwrite" in again.stderr


@pytest.mark.parametrize("format", ["zarr", "zarr2"])
def test_xarray_sees_the_same_packed_values(tmp_path, format):
    cube = xarray.DataArray([[1.5, np.nan, 0.0]], dims=["lat", "lon"], name="t")
    packing = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -99}
    cube.to_zarr(tmp_path / "a", encoding={"t": packing}, consolidated=False)
    zarr.create_group(tmp_path / "b", zarr_format=2 if format == "zarr2" else 3)
    fsmount.copy(fsmount.open(tmp_path / "a", "t"), tmp_path / "b/t", format=format)
    xarray.testing.assert_equal(xarray.open_zarr(tmp_path / "b", consolidated=False)["t"], cube)


def test_blank_chunks_are_left_out_but_negative_zero_is_kept(tmp_path):
    values = np.array([0.0, 0.0, -0.0, -0.0, 1.0, 0.0])
    create(tmp_path / "a", None, values, chunks=(6,))
    fsmount.copy(fsmount.open(tmp_path / "a"), tmp_path / "b", chunks=2)
    assert sorted(path.name for path in (tmp_path / "b/c").iterdir()) == ["1", "2"]
    assert zarr.open_array(tmp_path / "b")[...].tobytes() == values.tobytes()


def test_an_interrupted_copy_is_invisible_and_resumes(source, tmp_path):
    path, reports = tmp_path / "a.zarr", []
    with pytest.raises(Interruption):
        fsmount.copy(source, path, chunks=16, progress=stop_half_way)
    with pytest.raises(ValueError, match="NOT_FOUND"):
        tensorstore.open({"driver": "zarr3", "kvstore": path.as_uri()}).result()
    with pytest.raises(fsmount.ConflictError, match="source or settings were different"):
        fsmount.copy(source[::-1], path, chunks=16)
    first = (path / "c/0/0/0").stat().st_mtime_ns
    fsmount.copy(source, path, chunks=16, progress=lambda *report: reports.append(report))
    assert reports[0][0] > VALUES.nbytes // 2
    assert reports[-1] == (VALUES.nbytes, VALUES.nbytes)
    assert (path / "c/0/0/0").stat().st_mtime_ns == first
    np.testing.assert_array_equal(zarr.open_array(path)[...], VALUES)


def test_a_copy_does_not_resume_from_a_source_that_was_written_to(source, tmp_path):
    with pytest.raises(Interruption):
        fsmount.copy(source, tmp_path / "a.zarr", chunks=16, progress=stop_half_way)
    fsmount.open(tmp_path / "source.zarr", writable=True)[0] = 1
    with pytest.raises(fsmount.ConflictError, match="source or settings were different"):
        fsmount.copy(source, tmp_path / "a.zarr", chunks=16)


def test_overwriting_leaves_nothing_of_the_old_array(source, tmp_path):
    fsmount.copy(source, path := tmp_path / "a.zarr", chunks=16)
    fsmount.copy(fsmount.map_chunks(np.zeros_like, source), path, chunks=16, overwrite=True)
    assert not zarr.open_array(path)[...].any()


def test_what_would_destroy_data_is_refused(source, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "source.zarr")
    for name in ("source.zarr", "source.zarr/0/inner", ".", "link"):
        with pytest.raises(fsmount.UsageError, match="overlaps its source"):
            fsmount.copy(source, tmp_path / name, overwrite=True)
    shutil.copytree(tmp_path / "source.zarr", tmp_path / "thesis/figure.zarr")
    with pytest.raises(fsmount.ConflictError, match="not just one array"):
        fsmount.copy(source, tmp_path / "thesis", overwrite=True)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "thesis/figure.zarr/0")[...], VALUES)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("a.tif", {}, "not as .tif"),
        ("a", {"codec": "brotli"}, "not one of blosc-zstd"),
        ("a", {"codec": "zstd:99"}, "1 to 22"),
        ("a", {"chunks": (1, 2)}, "one for each of z, y, x"),
        ("a", {"chunks": 10, "shards": 25}, "not whole chunks"),
        ("a.n5", {"levels": 2}, "levels cannot be chosen"),
    ],
)
def test_bad_settings_touch_nothing(source, tmp_path, name, settings, cause):
    with pytest.raises(fsmount.UsageError, match=cause):
        fsmount.copy(source, tmp_path / name, **settings)
    assert not (tmp_path / name).exists()


def test_a_table_view_is_unreadable_until_it_is_whole(tmp_path):
    columns = {"id": range(1000), "name": [None if n % 7 else f"n{n}" for n in range(1000)]}
    rows = tables.write(tmp_path / "t.parquet", columns, row_group_size=64)
    view, path = fsmount.open(tmp_path / "t.parquet", "where_id_ge_100"), tmp_path / "out"
    with pytest.raises(Interruption):
        fsmount.copy(view, path, chunks=25, shards=50, progress=stop_half_way)
    with pytest.raises(pa.ArrowInvalid, match="unfinished"):
        pq.read_table(path)
    with pytest.raises(fsmount.DataError, match="unfinished"):
        fsmount.open(path)
    fsmount.copy(view, path, chunks=25, shards=50)
    assert pq.read_table(path) == rows.slice(100)
    assert pq.read_metadata(path / "part-00017.parquet").num_row_groups == 2


def test_a_copy_heeds_ttl(tmp_path):
    stored = create(tmp_path / "a", None, VALUES)
    array = fsmount.open(tmp_path / "a", ttl=0)
    assert array[0, 0, 0].read() == VALUES[0, 0, 0]
    stored[...] = VALUES + 1
    fsmount.copy(array, tmp_path / "b")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "b")[...], VALUES + 1)


def test_a_copy_that_is_taken_over_while_it_reads_writes_nothing(tmp_path):
    def overtaken(box):
        twos = fsmount.computed(lambda box: np.full(4, 2), 4, "u1")
        fsmount.copy(twos, tmp_path / "b", overwrite=True)
        return np.ones(4)

    with pytest.raises(fsmount.Error, match="taken over"):
        fsmount.copy(fsmount.computed(overtaken, 4, "u1"), tmp_path / "b")
    assert zarr.open_array(tmp_path / "b")[...].tolist() == [2] * 4


def test_coordinates_that_are_left_behind_are_named(tmp_path, caplog):
    xarray.Dataset({"v": ("level", [7, 8])}, {"level": [500, 850], "height": 2}).to_zarr(
        tmp_path / "g", consolidated=False
    )
    fsmount.copy(fsmount.open(tmp_path / "g", "v"), tmp_path / "v.zarr")
    assert "the coordinates level, height are not copied" in caplog.text
