"""Files that the netCDF library wrote in its classic formats."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fsmount

FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]


@pytest.mark.parametrize("seed", range(12))
def test_every_variable_equals_the_librarys(tmp_path, seed):
    random, format = np.random.default_rng(seed), FORMATS[seed % 3]
    types = ["i1", "i2", "i4", "f4", "f8"] + ["u1", "u2", "u4", "i8", "u8"] * (seed % 3 == 2)
    sizes = {"time": int(random.integers(1, 40)), "a": 3, "b": 201, "e": 77}
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=format) as file:
        for name, size in sizes.items():
            file.createDimension(name, None if name == "time" else size)
        for number in range(seed % 4 + 1):
            names = ["time"] * (number < 2) + [name for name in "abe" if random.random() < 0.6]
            fill = 7 if random.random() < 0.5 else None
            variable = file.createVariable(
                f"v{number}", random.choice(types), names, fill_value=fill
            )
            if number != 1:  # which keeps its fill value
                variable[...] = random.integers(0, 100, [sizes[name] for name in names])
    ours = fsmount.open(tmp_path / "a.nc")
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        file.set_auto_maskandscale(False)
        assert sorted(ours) == sorted(file.variables)
        for name, variable in file.variables.items():
            np.testing.assert_array_equal(ours[name][...], variable[...], strict=True)


def test_a_file_is_an_xarray_group(tmp_path, mount):
    values = np.random.default_rng(0).random((40, 3, 5)).round(2)
    values[3, 1] = np.nan
    stored = xr.Dataset(
        {"tas": (("time", "station", "lat"), values, {"units": "°C"})},
        {
            "time": pd.date_range("2020-01-01", periods=40),
            "station": ["a", "bcd", "é"],
            "lat": np.arange(5.0),
        },
        {"title": "=1+1"},
    )
    packing = {"tas": {"dtype": "i2", "scale_factor": np.float32(0.01), "_FillValue": -1}}
    path = tmp_path / "a.nc"
    stored.to_netcdf(path, format="NETCDF3_64BIT", unlimited_dims=["time"], encoding=packing)
    expected = xr.load_dataset(path)
    xr.testing.assert_identical(fsmount.open(path).to_xarray().load(), expected)
    shown = xr.load_dataset(mount(path).path / "at_time_202002/dataset.nc")
    xr.testing.assert_equal(shown, expected.sel(time="2020-02"))


@pytest.mark.parametrize("length", [3, 30, -8])
def test_a_file_that_is_cut_short_is_refused(tmp_path, length):
    path = tmp_path / "a.nc"
    xr.Dataset({"a": ("x", np.arange(100.0))}).to_netcdf(path, format="NETCDF3_64BIT")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(fsmount.DataError, match=r"a\.nc.*(cut short|damaged)"):
        fsmount.open(path)
