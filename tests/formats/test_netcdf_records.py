"""Time as NetCDF's record dimension, for NCO, CDO and SciPy, and for saves."""

import shutil
from types import SimpleNamespace

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr

from tests.support.format_samples import noise, run
from tests.support.unmounted import Tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def months():
    """Records of an odd number of bytes, which NetCDF pads."""
    starts = pd.date_range("2020-01-01", periods=7, freq="MS")
    cube = xarray.Dataset(
        {
            "heat": (("time", "lat", "lon"), noise((6, 3, 5), "float64")),
            "snow": (("time", "lat", "lon"), noise((6, 3, 5), "int8")),
            "land": (("lat", "lon"), noise((3, 5), "int16")),
            "time_bnds": (("time", "nv"), np.stack([starts[:-1], starts[1:]], 1)),
        },
        {
            "time": ("time", starts[:-1] + pd.Timedelta(days=14), {"bounds": "time_bnds"}),
            "lat": ("lat", [52.0, 51, 50], {"units": "degrees_north"}),
            "lon": ("lon", [0.0, 1, 2, 3, 4], {"units": "degrees_east"}),
        },
    )
    cube.time.encoding["units"] = "days since 2020-01-01"
    return cube


@pytest.fixture(scope="module")
def served(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("records")
    for name in ("months", "in_place", "mapped", "saved_over"):
        months().to_zarr(root / name)
    return SimpleNamespace(root=root, mount=module_mount(root, "writable"))


def copied(tree, path, folder):
    (file := folder / "copy.nc").write_bytes(tree.read(path, step=61))
    return file


@pytest.mark.parametrize("reader", ["netcdf4", "scipy"])
def test_readers_find_every_record(served, reader):
    found = xarray.load_dataset(served.mount / "months/dataset.nc", engine=reader)
    xarray.testing.assert_identical(found, months())
    assert found.encoding["unlimited_dims"] == {"time"}
    snow = xarray.load_dataarray(served.mount / "months/snow/data.nc", engine=reader)
    xarray.testing.assert_equal(snow, months().snow)


@pytest.mark.parametrize("reader", ["netcdf4", "scipy"])
def test_a_lone_record_variable_is_not_padded(engine, tmp_path, reader):
    alone = xarray.DataArray(noise((5, 3), "int8"), dims=("time", "x"), name="a")
    alone.to_zarr(tmp_path / "g")
    file = copied(Tree(tmp_path / "g", engine), "a/data.nc", tmp_path)
    found = xarray.load_dataset(file, engine=reader)
    assert found.encoding["unlimited_dims"] == {"time"}
    xarray.testing.assert_equal(found.data, alone)


def test_time_that_is_not_first_is_no_record_dimension(served):
    found = xarray.load_dataset(served.mount / "months/heat/transpose_lat+time+lon/data.nc")
    assert not found.encoding["unlimited_dims"]
    xarray.testing.assert_equal(found.data, months().heat.transpose("lat", "time", "lon"))


def test_ncra_ncrcat_and_cdo(served, tmp_path):
    folder, cube = served.mount / "months", months()
    run("ncra", folder / "heat/data.nc", tmp_path / "mean.nc")
    mean = xarray.load_dataset(tmp_path / "mean.nc").data
    np.testing.assert_allclose(mean[0], cube.heat.mean("time"))
    halves = [folder / f"time_{span}/dataset.nc" for span in ("0-2", "2-6")]
    run("ncrcat", *halves, tmp_path / "joined.nc")
    xarray.testing.assert_equal(xarray.load_dataset(tmp_path / "joined.nc"), cube)
    dates = run("cdo", "-s", "showdate", folder / "heat/data.nc").split()
    assert dates == [f"2020-0{month}-15" for month in range(1, 7)]


def test_cdo_finds_a_level_that_an_index_has_dropped(engine, tmp_path):
    levels = xarray.DataArray([500, 850], dims="level", attrs={"units": "millibars"})
    heat = months().heat.expand_dims(level=2, axis=1).assign_coords(level=levels)
    heat.to_zarr(tmp_path / "g")
    file = copied(Tree(tmp_path / "g", engine), "heat/at_level_850/data.nc", tmp_path)
    assert run("cdo", "-s", "showlevel", file).split() == ["850"]


def test_opening_a_huge_file_does_not_cross_its_records(engine, tmp_path):
    xarray.Dataset(coords={"time": pd.date_range("2020", periods=400)}).to_zarr(
        tmp_path / "g", consolidated=False
    )
    shape = {"shape": (400, 1000, 1000), "chunks": (1, 1000, 1000), "dtype": "f4"}
    zarr.create_array(tmp_path / "g/a", dimension_names=["time", "y", "x"], **shape)
    tree = Tree(tmp_path / "g", engine)

    def records_in(path):
        return int.from_bytes(tree.node(path).content().read(4, 8, wait=True), "big")

    assert (records_in("a/data.nc"), records_in("dataset.nc")) == (0, 0)
    assert records_in("a/time_0-200/data.nc") == 200


def stored(served, name):
    return xarray.open_zarr(served.root / name, chunks=None).load()


def test_netcdf4_edits_records_in_place(served):
    expected = months()
    expected.heat[2:5, 1] = -1.5
    with netCDF4.Dataset(served.mount / "in_place/heat/data.nc", "r+") as file:
        file["data"][2:5, 1] = -1.5
    xarray.testing.assert_identical(stored(served, "in_place"), expected)


def test_a_time_between_the_records_cannot_be_edited(served):
    path = served.mount / "months/heat/data.nc"
    with path.open("r+b", buffering=0) as file:
        file.seek(-3 * 5 * 8 - 7, 2)
        file.write(b"\1")  # to a copy, which is parsed at the close
        with pytest.raises(OSError, match="Input/output error"):
            file.close()
    xarray.testing.assert_identical(stored(served, "months"), months())


def test_records_are_edited_through_a_mapping(served):
    expected = months()
    expected.snow[4:, 2, 4] = 101
    mapped = np.memmap(served.mount / "mapped/snow/data.nc", "i1", "r+")
    record = 8 + 16 + 16
    mapped[[-2, -2 - record]] = 101
    mapped.flush()
    del mapped
    xarray.testing.assert_identical(stored(served, "mapped"), expected)


def test_an_edited_copy_is_saved_back(served, tmp_path):
    path, expected = served.mount / "saved_over/heat/data.nc", months()
    expected.heat[::2] += 1
    with netCDF4.Dataset(shutil.copyfile(path, tmp_path / "a.nc"), "r+") as file:
        file["data"][0:5:2] += 1
    shutil.copyfile(tmp_path / "a.nc", path)
    xarray.testing.assert_identical(stored(served, "saved_over"), expected)
    xarray.testing.assert_equal(xarray.load_dataarray(path), expected.heat)
