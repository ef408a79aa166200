"""NetCDF-4 files, compared with what netCDF4 and xarray read."""

import netCDF4
import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import xarray as xr

import fsmount


def weather():
    values = np.random.default_rng(0).random((40, 3, 5)).round(2)
    values[3, 1] = np.nan
    return xr.Dataset(
        {
            "tas": (("time", "station", "lat"), values, {"units": "°C"}),
            "wind": (("time", "height"), values[:, 0].astype("f4")),
            "code": ("station", np.array([b"ab", b"c", b""])),
            "count": ((), 3),
        },
        {
            "time": pd.date_range("2020-01-01", periods=40),
            "station": ["a", "bcd", "é"],
            "lat": np.arange(5.0),
        },
        {"title": "=1+1"},
    )


@pytest.mark.parametrize(
    ("engine", "format"),
    [("netcdf4", "NETCDF4"), ("netcdf4", "NETCDF4_CLASSIC"), ("h5netcdf", "NETCDF4")],
)
def test_a_file_equals_what_xarray_opens(tmp_path, engine, format):
    packing = {"tas": {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1, "zlib": True}}
    path = tmp_path / "a.nc"
    weather().to_netcdf(path, "w", format, engine=engine, unlimited_dims=["time"], encoding=packing)
    xr.testing.assert_identical(fsmount.open(path).to_xarray().load(), xr.load_dataset(path))


def test_packing_characters_and_a_crs_survive(tmp_path, mount):
    stored = weather().drop_vars("count").assign_coords(station=np.array([b"a", b"bcd", b"e"]))
    stored["map"] = ("y", "x"), np.arange(6, dtype="f4").reshape(2, 3), {"grid_mapping": "crs"}
    stored = stored.assign_coords(y=[5000.0, 4990], x=[400.0, 410, 420])
    stored["crs"] = (), np.int32(0), pyproj.CRS(32633).to_cf()
    packing = {"dtype": "i2", "scale_factor": np.float32(0.01), "_FillValue": -1}
    stored.to_netcdf(path := tmp_path / "a.nc", encoding={"tas": packing})
    expected, top = xr.load_dataset(path), mount(path).path
    for ours in (fsmount.open(path).to_xarray(), xr.load_dataset(top / "dataset.nc")):
        assert ours["tas"].dtype == expected["tas"].dtype == "f4"
        np.testing.assert_array_equal(ours["tas"], expected["tas"])
    assert fsmount.open(path, "station").read().tolist() == [b"a", b"bcd", b"e"]
    with rasterio.open(top / "map/data.geo.tif") as raster:
        assert (raster.crs.to_epsg(), *raster.bounds) == (32633, 395, 4985, 425, 5005)


def test_views_by_coordinate_through_a_mount(tmp_path, mount):
    weather().to_netcdf(tmp_path / "a.nc")
    shown = xr.load_dataset(mount(tmp_path).path / "a.nc.views/at_time_202002/dataset.nc")
    expected = weather().sel(time="2020-02")
    xr.testing.assert_equal(shown[["tas", "wind"]], expected[["tas", "wind"]])


def test_what_netcdf_does_with_hdf5(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        for name, size in {"time": None, "run": None, "x": 3, "letters": 4, "name": 2}.items():
            file.createDimension(name, size)
        file.createVariable("time", "f8", ["time"])[:2] = [1, 2]
        file.createVariable("short", "i2", ["time", "x"], fill_value=-5)[:3] = 1
        file.createVariable("unfilled", "f4", ["time", "x"], fill_value=False)[:1] = 4
        file.createVariable("blank", "u2", ["run", "x"])
        file.createVariable("words", str, ["time"])[0] = "one"
        file.createVariable("x", "i4", ["letters"])[:] = [1, 2, 3, 4]
        file.createVariable("name", "S1", ["name", "letters"])[:] = [[*"abcd"], [*"efgh"]]
        file.createEnumType("u1", "sky", {"clear": 0, "cloudy": 1})
        inner = file.createGroup("inner")
        inner.createDimension("y", 2)
        inner.createVariable("long", ">f8", ["time", "run", "y"], endian="big")[:7, :2] = 3
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        file.set_auto_maskandscale(False)
        for group in (file, file["inner"]):
            ours = fsmount.open(tmp_path / "a.nc", group.path.strip("/"))
            assert sorted(ours) == sorted([*group.variables, *group.groups])
            assert not ours.attributes
            for name, variable in group.variables.items():
                assert ours[name].axes == variable.dimensions
                assert dict(ours[name].attributes) == variable.__dict__
                expected = np.asarray(variable[...]).tolist()
                assert ours[name].read().tolist() == expected, name
