"""Folders of planes and of NetCDF files as one `stack/`."""

import os
import subprocess

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from PIL import Image

import fsmount
from fsmount.store.drivers.files.stacks.series import series_in
from fsmount.store.errors import MetadataError
from fsmount.store.kv.values import Stat

PLANES = np.random.default_rng(0).integers(0, 60000, (12, 30, 20), dtype="u2")


def series(*names):
    return series_in(dict.fromkeys(names, Stat(1, "v", 1)))


def test_numbers_give_the_order_and_the_axes():
    assert [*series("a10.tif", "a9.tif", "a8.TIF", "overview.png").files] == [
        "a8.TIF",
        "a9.tif",
        "a10.tif",
    ]
    found = series(*(f"e7_z{z}_ch0{c}.png" for z in (1, 2, 3) for c in (0, 1)))
    assert found.axes == {"c": 2, "z": 3}
    assert [*found.files][:2] == ["e7_z1_ch00.png", "e7_z2_ch00.png"]
    assert series("a1.tif", "b.tif", "._a2.tif") is None


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("a0.tif a1.tif a3.tif", "no 2 follows a1.tif"),
        ("a1.tif a01.tif", "the same number"),
        ("a1.tif a2.tif b1.tif b2.tif", "several series"),
        ("r1_k1.tif r1_k2.tif r2_k1.tif r2_k2.tif", "not marked as t, c and z"),
        ("t1z1.tif t1z2.tif t2z1.tif", "3 of 4"),
    ],
)
def test_names_that_make_no_stack(names, cause):
    with pytest.raises(MetadataError, match=cause):
        series(*names.split())


@pytest.mark.parametrize("mode", ["I;16", "L", "RGB", "P", "1", "LA"])
def test_png_planes_have_pillows_values(tmp_path, mode):
    for number, plane in enumerate(PLANES, 1):
        image = Image.fromarray(plane if mode == "I;16" else (plane >> 8).astype("u1"))
        image.convert(mode).save(tmp_path / f"{number}.png")
    expected = np.stack([np.asarray(Image.open(tmp_path / f"{n}.png")) for n in range(1, 13)])
    np.testing.assert_array_equal(fsmount.open(tmp_path, "stack")[...], expected, strict=True)


def day(date, *, packed=False, lat=(1.0, 2.0, 3.0)):
    start = pd.Timestamp(date)
    values = np.random.default_rng(start.day_of_year).normal(280, 9, (1, 3, 4)).astype("f4")
    made = xr.Dataset(
        {
            "tas": (("time", "lat", "lon"), values, {"units": "K"}),
            "time_bnds": (("time", "nv"), [[start, start + pd.Timedelta(days=1)]]),
        },
        {
            "time": ("time", [start + pd.Timedelta(hours=12)], {"bounds": "time_bnds"}),
            "lat": ("lat", [*lat], {"units": "degrees_north"}),
            "lon": ("lon", np.arange(4.0), {"units": "degrees_east"}),
        },
        {"title": "model", "made": str(start)},
    )
    made.time.encoding = {"units": f"hours since {start:%Y-%m-%d}", "calendar": "standard"}
    if packed:
        made.tas.encoding = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -32767}
        made.tas.encoding["add_offset"] = float(values.mean())
    return made


def test_cdo_reads_a_year_of_daily_files_as_one(tmp_path, mount):
    days = [day(date) for date in pd.date_range("2020-01-01", "2020-12-31")]
    for each in days:  # the names do not sort by time
        each.to_netcdf(tmp_path / f"tas_{each.indexes['time'][0]:%d%m%Y}.nc", engine="scipy")
    top, expected = mount(tmp_path).path, xr.concat(days, "time")
    assert "stack" in os.listdir(top)
    command = ["cdo", "-s", "monmean", top / "stack/dataset.nc", tmp_path / "monthly.out"]
    subprocess.run(command, check=True, timeout=100)
    monthly = xr.load_dataset(tmp_path / "monthly.out", engine="netcdf4")
    np.testing.assert_allclose(monthly.tas, expected.tas.resample(time="MS").mean(), rtol=1e-6)
    shown = xr.load_dataset(top / "stack/dataset.nc")
    xr.testing.assert_equal(shown, expected)
    assert "made" not in shown.attrs


def test_files_that_are_packed_differently_are_unpacked(tmp_path):
    for number in (1, 2, 3):
        day(f"2020-01-0{number}", packed=True).to_netcdf(tmp_path / f"{number}.nc", engine="scipy")
    expected = xr.concat([xr.load_dataset(tmp_path / f"{n}.nc") for n in (1, 2, 3)], "time")
    xr.testing.assert_allclose(fsmount.open(tmp_path, "stack").to_xarray().load(), expected)


def test_a_scalar_time_becomes_the_axis(tmp_path):
    days = [day(f"2020-01-0{number}") for number in (1, 2)]
    for name, each in zip(("mon", "tue"), days, strict=True):
        each.isel(time=0).to_netcdf(tmp_path / f"{name}.nc", engine="scipy")
    found = fsmount.open(tmp_path, "stack").to_xarray().load()
    xr.testing.assert_equal(found.tas, xr.concat(days, "time").tas)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (day("2020-01-01"), "1.nc and 2.nc overlap in time"),
        (day("2020-01-02", lat=(1.0, 2.0, 4.0)), "lat differs between 1.nc and 2.nc"),
        (day("2020-01-02").rename(tas="pr"), "no variable runs through all"),
    ],
)
def test_netcdf_files_that_make_no_stack(tmp_path, second, cause):
    day("2020-01-01").to_netcdf(tmp_path / "1.nc", engine="scipy")
    second.to_netcdf(tmp_path / "2.nc", engine="scipy")
    with pytest.raises(fsmount.NotFoundError, match=cause):
        fsmount.open(tmp_path, "stack")


def test_series_of_other_variables_and_a_preliminary_day_are_all_there(tmp_path):
    days = [day(f"2020-01-0{number}") for number in (1, 2, 3)]
    days[2].lat.attrs["units"] = "degree_north"
    for number, each in enumerate(days, 1):
        late = "_preliminary" * (number == 2)
        each.to_netcdf(tmp_path / f"tas.2020010{number}{late}.nc", engine="scipy")
        each.rename(tas="pr").to_netcdf(tmp_path / f"pr.2020010{number}.nc", engine="scipy")
    days[0].to_netcdf(tmp_path / "tas.20200101_anomaly.nc", engine="scipy")
    found, expected = fsmount.open(tmp_path, "stack").to_xarray().load(), xr.concat(days, "time")
    xr.testing.assert_equal(found, expected.assign(pr=expected.tas))
    assert "tas.20200101_anomaly.nc" in found.attrs["fsmount_omitted"]


def test_planes_that_are_named_by_date_have_those_dates(tmp_path):
    dates = ["2020-01-30", "2020-01-31", "2020-02-05"]
    for date, plane in zip(dates, PLANES, strict=False):
        Image.fromarray(plane).save(tmp_path / f"s2_{date.replace('-', '')}_b4.png")
    found = fsmount.open(tmp_path, "stack").to_xarray()
    np.testing.assert_array_equal(found.time, pd.to_datetime(dates))
    np.testing.assert_array_equal(fsmount.open(tmp_path, "stack/at_time_202002"), PLANES[2:3])


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_cdo_skips_what_is_missing_however_the_files_say_so(tmp_path, mount, format):
    (folder := tmp_path / "days").mkdir()
    for number, fill in enumerate([None, -999.0], 1):  # None leaves NetCDF's default
        day(f"2020-01-0{number}").drop_vars("tas").to_netcdf(folder / f"{number}.nc", format=format)
        with netCDF4.Dataset(folder / f"{number}.nc", "a") as file:
            variable = file.createVariable("tas", "f4", ("time", "lat", "lon"), fill_value=fill)
            variable[...] = np.ma.masked_array(np.full((1, 3, 4), 280.0), np.eye(3, 4)[None])
    top = mount(folder).path
    for view in ("stack", "stack/bin_time_month", "1.nc.views", "2.nc.views/unpack"):
        command = ["cdo", "-s", "output", "-fldmax", "-timmean", top / view / "dataset.nc"]
        assert float(subprocess.check_output(command, timeout=60)) == 280
        command[3] = "-fldmean"
        assert float(subprocess.check_output(command, timeout=60)) == 280
