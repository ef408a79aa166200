"""Copies of whole groups, and of paths in a mount, as their own libraries read them."""

import json
import warnings

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
import xarray as xr
import zarr

import fsmount
from tests.support import mounts, tables, volumes
from tests.support.saving import create
from tests.support.servers import s3

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
IMAGE = volumes.noise((2, 4, 8, 12), "uint16")
CELLS = volumes.noise((4, 8, 12), "uint32", seed=1)
PLATE = {
    "rows": [{"name": "A"}],
    "columns": [{"name": "1"}, {"name": "2"}],
    "wells": [{"path": f"A/{n + 1}", "rowIndex": 0, "columnIndex": n} for n in range(2)],
    "name": "screen",
}


def weather():
    random = np.random.default_rng(0)
    days = np.datetime64("2020-01-01", "ns") + np.arange(41) * np.timedelta64(1, "D")
    dataset = xr.Dataset(
        {
            "t2m": (("time", "lat", "lon"), random.random((40, 3, 4)), {"units": "K"}),
            "rain": (("time", "lat", "lon"), random.integers(0, 50, (40, 3, 4)) / 2),
            "time_bnds": (("time", "nv"), np.stack([days[:-1], days[1:]], 1)),
            "site": ("lat", np.array(["a", "St Ives", "ü"], object)),
        },
        {"time": days[:-1], "lat": [50.0, 51, 52], "lon": [0.0, 90, 180, 270], "height": 2.0},
        {"title": "weather"},
    )
    dataset.rain[0, 0] = dataset.t2m[1, 1] = np.nan
    dataset.time.attrs["bounds"] = "time_bnds"
    dataset.time.encoding["units"] = "days since 2020-01-01"
    dataset.rain.encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    return dataset


def open_strictly(path, **options):
    """xarray warns where it finds no consolidated metadata."""
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        return xr.open_zarr(path, chunks=None, **options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("groups")
    with warnings.catch_warnings(action="ignore"):
        for version in (2, 3):
            weather().to_zarr(root / f"weather{version}", zarr_format=version)
    zarr.create_group(
        root / "plate", zarr_format=2, attributes={"plate": PLATE | {"version": "0.4"}}
    )
    zarr.create_group(root / "plate/A", zarr_format=2)
    for n in (1, 2):
        well = {"images": [{"path": "0"}], "version": "0.4"}
        zarr.create_group(root / f"plate/A/{n}", zarr_format=2, attributes={"well": well})
        levels = [IMAGE + n, (IMAGE + n)[..., ::2, ::2].copy()]
        image = volumes.ome_image(at := root / f"plate/A/{n}/0", levels, "czyx", version=2, chunk=8)
        image.attrs["stage"] = n
        zarr.create_group(at / "labels", zarr_format=2, attributes={"labels": ["cells"]})
        cells = volumes.ome_image(at / "labels/cells", [CELLS], version=2, chunk=8)
        cells.attrs["image-label"] = {"version": "0.4"}
    zarr.create_group(root / "nested", attributes={"lab": ["ours"]})
    zarr.create_group(root / "nested/in", attributes={"depth": 1})
    zarr.create_group(root / "nested/in/empty")
    create(root / "nested", "in/a", IMAGE, chunks=(1, 2, 8, 8), attributes={"gain": 2})
    create(root / "nested", "b", CELLS, chunks=(2, 8, 8))
    (root / "nested/in/notes.txt").write_text("kept")
    (root / "nested/rows").mkdir()
    tables.write(root / "nested/rows/part-0.parquet", {"n": [1, 2, 3]})
    np.save(root / "plain.npy", CELLS)
    return root


@pytest.mark.parametrize(("source", "format"), [(2, "zarr"), (3, "zarr2"), (3, "zarr")])
def test_xarray_finds_a_group_identical(root, tmp_path, source, format):
    fsmount.copy(root / f"weather{source}", tmp_path, format=format, chunks={"time": 7})
    xr.testing.assert_identical(copied := open_strictly(tmp_path), weather())
    assert (copied.rain.encoding["dtype"], copied.rain.encoding["chunks"][0]) == ("i2", 7)


def test_a_view_of_a_group_has_its_coordinates(root, tmp_path):
    fsmount.copy(fsmount.open(root / "weather3", "at_lon_-90to90/at_time_2020-02"), tmp_path)
    expected = weather().sel(time="2020-02").isel(lon=[3, 0, 1]).assign_coords(lon=[-90.0, 0, 90])
    copied = open_strictly(tmp_path).drop_vars("spatial_ref", errors="ignore")
    xr.testing.assert_equal(copied, expected)


def test_one_variable_takes_its_coordinates_along(root, tmp_path):
    fsmount.copy(fsmount.open(root / "weather2", "rain")[3:9, 1], tmp_path, coordinates=True)
    copied = open_strictly(tmp_path).drop_vars("spatial_ref", errors="ignore")
    xr.testing.assert_equal(copied.rain, weather().rain[3:9, 1])


def test_a_tree_keeps_its_coordinates_where_they_are(tmp_path):
    top = xr.Dataset(coords={"x": [1, 2]})
    tree = xr.DataTree.from_dict({"/": top, "/a": xr.Dataset({"v": ("x", [3, 4])}, attrs={"k": 1})})
    tree.to_zarr(tmp_path / "tree")
    fsmount.copy(tmp_path / "tree", tmp_path / "all")
    xr.testing.assert_identical(xr.open_datatree(tmp_path / "all", engine="zarr"), tree)
    fsmount.copy(fsmount.open(tmp_path / "tree", "a"), tmp_path / "part")
    xr.testing.assert_identical(open_strictly(tmp_path / "part"), tree["a"].to_dataset())


@pytest.mark.parametrize("how", [{}, {"format": "zarr2"}, {"levels": 2, "chunks": 4}], ids=str)
def test_ome_zarr_py_opens_a_plate_and_its_labels(root, tmp_path, how):
    fsmount.copy(root / "plate", tmp_path, **how)
    reader, io = (pytest.importorskip(f"ome_zarr.{name}") for name in ("reader", "io"))
    plate = next(reader.Reader(io.parse_url(tmp_path))())
    np.testing.assert_array_equal(plate.data[0], np.concatenate([IMAGE + 1, IMAGE + 2], -1))
    nodes = {n.zarr.basename(): n for n in reader.Reader(io.parse_url(tmp_path / "A/2/0"))()}
    np.testing.assert_array_equal(nodes["cells"].data[0], CELLS)
    assert len(nodes["0"].data) == 2
    assert zarr.open_group(tmp_path / "A/2/0").attrs["stage"] == 2
    if "format" not in how:
        assert zarr.open_group(tmp_path).attrs["ome"] == {"version": "0.5", "plate": PLATE}
        assert zarr.open_array(tmp_path / "A/2/0/1").metadata.dimension_names == tuple("czyx")


def check_nested(path):
    group = zarr.open_group(path, mode="r")
    assert (dict(group.attrs), dict(group["in"].attrs)) == ({"lab": ["ours"]}, {"depth": 1})
    assert (group["in/a"].attrs["gain"], list(group["in/empty"])) == (2, [])
    np.testing.assert_array_equal(group["in/a"], IMAGE)
    np.testing.assert_array_equal(group["b"], CELLS)
    assert (path / "in/notes.txt").read_text() == "kept"
    assert pq.read_table(path / "rows")["n"].to_pylist() == [1, 2, 3]
    assert not (path / ".fsmount-copy/claim.json").exists()


def test_an_interrupted_copy_is_no_group_and_resumes(root, tmp_path):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fsmount.copy(root / "nested", tmp_path, chunks=4, progress=interrupt)
    assert not list(tmp_path.rglob("zarr.json"))
    with pytest.raises(fsmount.ConflictError, match="unfinished copy"):
        fsmount.copy(root / "nested", tmp_path, chunks=8)
    reports = []
    fsmount.copy(root / "nested", tmp_path, chunks=4, progress=lambda *at: reports.append(at))
    assert reports[0][0] > reports[0][1] // 2
    check_nested(tmp_path)


def test_overwrite_deletes_only_what_the_copy_replaces(root, tmp_path):
    fsmount.copy(root / "nested", tmp_path, chunks=4)
    fsmount.copy(root / "nested", tmp_path, overwrite=True)
    create(tmp_path, "in/mine", CELLS, chunks=CELLS.shape)
    with pytest.raises(fsmount.ConflictError, match="the copy has no in/mine"):
        fsmount.copy(root / "nested", tmp_path, overwrite=True)
    check_nested(tmp_path)


@pytest.mark.parametrize(
    ("source", "how", "reason"),
    [
        ("", {}, "a folder, and no group"),
        ("nested", {"format": "n5"}, "a group is written as"),
        ("nested", {"chunks": {"time": 2}}, "no array has an axis 'time'"),
        ("nested", {"levels": 2}, "holds no image"),
    ],
)
def test_what_cannot_be_done_is_refused_first(root, tmp_path, source, how, reason):
    with pytest.raises(fsmount.Error, match=reason):
        fsmount.copy(root / source, tmp_path / "new", **how)
    assert not (tmp_path / "new").exists()


def test_a_broken_member_or_a_destination_inside_refuses_the_copy(tmp_path):
    zarr.create_group(tmp_path / "g")
    with pytest.raises(fsmount.Error, match="overlaps"):
        fsmount.copy(tmp_path / "g", tmp_path / "g/inner")
    create(tmp_path / "g", "bad", CELLS, chunks=CELLS.shape)
    (tmp_path / "g/bad/zarr.json").write_text(json.dumps({"zarr_format": 3, "node_type": "array"}))
    with pytest.raises(fsmount.Error, match="bad cannot be copied"):
        fsmount.copy(tmp_path / "g", tmp_path / "new")


def test_paths_in_a_mount_are_read_from_its_source(root, module_mount, tmp_path):
    mounted = module_mount(root)
    arrays = {
        "nested/b": CELLS,
        "nested/b/z_1/as_uint16/data.tif": CELLS[1].clip(0, 65535),
        "nested/b/z_1/flip_x.npy": CELLS[1, :, ::-1],
        "nested/b/z_2/data.zarr": CELLS[2],
        "plain.npy": CELLS,
    }
    for number, (path, expected) in enumerate(arrays.items()):
        fsmount.copy(mounted / path, tmp_path / str(number))
        np.testing.assert_array_equal(zarr.open_array(tmp_path / str(number)), expected, path)
    fsmount.copy(fsmount.open(mounted / "nested"), tmp_path / "group")
    check_nested(tmp_path / "group")
    fsmount.copy(mounted / "nested/rows/rows_1-3/data.csv", tmp_path / "rows")
    assert pq.read_table(tmp_path / "rows")["n"].to_pylist() == [2, 3]
    fsmount.copy(mounted / "weather3/vars_rain/dataset.nc", tmp_path / "rain")
    np.testing.assert_array_equal(open_strictly(tmp_path / "rain").rain, weather().rain)
    with pytest.raises(fsmount.Error, match="out of range"):
        fsmount.copy(mounted / "nested/b/z_0-99/bin_2", tmp_path / "none")
    assert mounted.status()["cache"]["misses"] <= 10  # a map's coordinates, and the rows of a CSV


def test_the_command_takes_the_options_of_a_bucket_s_mount(mount, s3_endpoint, tmp_path):
    bucket = s3.Bucket(s3_endpoint)
    zarr.create_group(bucket.zarr_store())
    create(bucket.zarr_store(), "a", CELLS, chunks=(2, 8, 8))
    mounted = mount(bucket.url, bucket.options, "writable", "ttl=never", "missing=404+403")
    mounts.fsmount("copy", "a", tmp_path / "a", "--view", "z_1-3", cwd=mounted.path)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a"), CELLS[1:3])


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_64BIT"])
def test_a_netcdf_file_is_copied_whole(tmp_path, format):
    weather().to_netcdf(file := tmp_path / "weather.nc", format=format)
    fsmount.copy(file, tmp_path / "copy")
    with xr.open_dataset(file) as expected:
        xr.testing.assert_identical(open_strictly(tmp_path / "copy"), expected)


def test_an_hdf5_file_is_copied_whole(tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.attrs.update({"lab": "ours", "gains": np.arange(3.0)})
        file.create_dataset("in/raw", data=IMAGE, chunks=(1, 2, 8, 8), compression="gzip")
        file["in"].attrs["depth"] = np.int16(1)
        file["cells"], file["count"], file["names"] = CELLS, 7, ["a", "St Ives"]
        file["cells"].attrs["element_size_um"] = [2, 0.5, 0.5]
    fsmount.copy(tmp_path / "scan.h5", tmp_path / "copy")
    group = zarr.open_group(tmp_path / "copy")
    assert dict(group.attrs) == {"lab": "ours", "gains": [0, 1, 2]}
    assert (group["in"].attrs["depth"], group["count"][()]) == (1, 7)
    assert group["names"][:].tolist() == ["a", "St Ives"]
    np.testing.assert_array_equal(group["in/raw"], IMAGE)
    np.testing.assert_array_equal(group["cells"], CELLS)
    axes = fsmount.open(tmp_path / "copy", "cells")._array.description.axes
    assert [axis.scale for axis in axes] == [2, 0.5, 0.5]


def test_a_tiff_of_several_images_is_copied_whole(tmp_path):
    with tifffile.TiffWriter(tmp_path / "two.ome.tif") as file:
        file.write(IMAGE, photometric="minisblack", metadata={"axes": "CZYX"})
        file.write(CELLS[0], metadata={"axes": "YX"})
    fsmount.copy(tmp_path / "two.ome.tif", tmp_path / "copy.ome.zarr")
    reader, io = (pytest.importorskip(f"ome_zarr.{name}") for name in ("reader", "io"))
    names = list(fsmount.open(tmp_path / "two.ome.tif"))
    for name, expected in zip(names, (IMAGE, CELLS[0]), strict=True):
        image = next(reader.Reader(io.parse_url(tmp_path / "copy.ome.zarr" / name))())
        np.testing.assert_array_equal(image.data[0], expected)
