"""data.nc and dataset.nc, as xarray, ncdump and GDAL read them."""

import json
import warnings
from types import SimpleNamespace

import netCDF4
import numpy as np
import pytest
import xarray
import zarr

from tests.support.format_samples import noise, run, store, store_empty


def climate():
    times = np.array(["2020-01-01", "2020-01-02T06", "2020-03-01"], "M8[ns]")
    heat = (noise((3, 5, 7), "uint8") / 4 + 270).astype("float64")
    heat[1, 2, 3] = np.nan
    cube = xarray.Dataset(
        {
            "heat": (("time", "lat", "lon"), heat, {"units": "K", "valid_range": [0, 400]}),
            "rain": (("time", "lat", "lon"), noise((3, 5, 7), "float32"), {"note": "\N{SNOWMAN}"}),
            "land": (("lat", "lon"), noise((5, 7), "uint8")),
            "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
        },
        {
            "time": times,
            "lat": ("lat", np.linspace(54, 50, 5), {"units": "degrees_north"}),
            "lon": ("lon", np.arange(7), {"units": "degrees_east"}),
            "name": ("lat", np.array(["a", "", "\N{MICROSCOPE}\N{SNOWMAN}", "dd", "e"])),
        },
        {"title": "Weather", "numbers": [1.5, 2.5]},
    )
    cube.heat.encoding = {
        "dtype": "int16",
        "scale_factor": 0.25,
        "add_offset": 270.0,
        "_FillValue": -99,
    }
    return cube


@pytest.fixture(scope="module")
def samples(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("netcdf")
    with warnings.catch_warnings(action="ignore"):  # that Zarr v3 has not specified strings yet
        for version in (2, 3):
            climate().to_zarr(root / f"v{version}", zarr_format=version)
        store(root / "times", np.array(["2020-01-01T01:02:03", "NaT"], "M8[s]"))
    zarr.create_group(root / "large")
    for name in ("a", "b"):
        array = store_empty(root / "large" / name, (40_000, 40_000), "float32", names=["y", "x"])
        array[-1, -1] = ord(name)
    store(root / "large/waves", noise((2,), "complex64"), ["w"])
    return SimpleNamespace(root=root, mount=module_mount(root))


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_group_is_the_same_dataset(samples, version):
    path = samples.mount / version / "dataset.nc"
    xarray.testing.assert_identical(xarray.load_dataset(path), climate())
    assert run("ncdump", "-k", path) == "64-bit offset\n"
    assert "lat = 54, 53, 52, 51, 50 ;" in run("ncdump", path)


def test_views_of_a_group(samples):
    served = xarray.load_dataset(samples.mount / "v3/at_lat_51to53/time_1-3/dataset.nc")
    xarray.testing.assert_identical(served, climate().sel(lat=slice(53, 51)).isel(time=[1, 2]))


@pytest.mark.parametrize(
    ("view", "select"),
    [
        ("", lambda heat: heat),
        ("flip_lat/lon_1+5+2", lambda heat: heat[:, ::-1, [1, 5, 2]]),
        ("time_1/transpose_lon+lat", lambda heat: heat[1].T),
        ("unpack/bin_lon7_max", lambda heat: heat.coarsen(lon=7).max()),
        ("axes_time+north+east", lambda heat: heat.rename(lat="north", lon="east")),
    ],
)
def test_coordinates_follow_views(samples, view, select):
    served = xarray.load_dataarray(samples.mount / "v3/heat" / view / "data.nc")
    xarray.testing.assert_equal(served, select(climate().heat))
    assert served.units == "K"


def test_gdal_places_the_grid(samples):
    path = samples.mount / "v2/rain/data.nc"
    assert json.loads(run("gdalinfo", "-json", path))["geoTransform"] == [-0.5, 1, 0, 54.5, 0, -1]
    values = run("gdallocationinfo", "-valonly", "-geoloc", path, 6, 53).split()
    np.testing.assert_array_equal(np.float32(values), climate().rain.sel(lon=6, lat=53))


def test_times(samples):
    served = xarray.load_dataarray(samples.mount / "times/data.nc")
    np.testing.assert_array_equal(served, zarr.open_array(samples.root / "times")[...])


@pytest.mark.parametrize(
    ("name", "kind", "corners"),
    [
        ("a/data.nc", "NETCDF3_64BIT_OFFSET", {"data": 97}),
        ("dataset.nc", "NETCDF3_64BIT_DATA", {"a": 97, "b": 98}),
    ],
)
def test_variables_over_four_gigabytes(samples, name, kind, corners):
    with netCDF4.Dataset(samples.mount / "large" / name) as file:
        assert file.data_model == kind
        assert {name: variable[-1, -1] for name, variable in file.variables.items()} == corners


def test_a_variable_that_is_left_out_is_named(samples):
    assert ':fsmount_omitted = "waves: ' in run("ncdump", "-h", samples.mount / "large/dataset.nc")
