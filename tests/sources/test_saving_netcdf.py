"""xarray, CDO and NCO save over data.nc and dataset.nc. xarray reads the store."""

import itertools
import shutil
from dataclasses import dataclass
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray
import zarr
from xarray.testing import assert_equal, assert_identical

from tests.support.needs import long_only
from tests.support.saving import commits
from tests.support.weather import refusal, run, store_weather, stored, undo, weather

ENGINES = ["netcdf4", "scipy"]
NETCDF4_BY_CDO = ["-f", "nc4", "-b", "F64", "-z", "zip"]
_numbers = itertools.count()


@dataclass
class Group:
    store: Path
    folder: Path
    mount: object

    def __truediv__(self, name):
        return self.folder / name

    def read(self, name="dataset.nc"):
        return xarray.load_dataset(self / name)

    @property
    def now(self):
        return stored(self.store)

    def refuses(self, dataset, cause, name="dataset.nc"):
        before, outside = self.now, self.store.parent.with_name(f"{next(_numbers)}.nc")
        dataset.to_netcdf(outside)
        with pytest.raises(OSError, match="Input/output"):
            shutil.copyfile(outside, self / name)
        assert cause in refusal((self / name).parent)
        assert next((self / name).parent.glob("*.refused.nc")).read_bytes() == outside.read_bytes()
        assert_identical(self.now, before)


@pytest.fixture(scope="module")
def make(module_mount, tmp_path_factory):
    (root := tmp_path_factory.mktemp("netcdf") / "root").mkdir()
    mount = module_mount(root, "writable", "ttl=0")

    def make(version=3, dataset=None):
        store_weather(root / (name := f"g{next(_numbers)}"), version, dataset)
        return Group(root / name, mount / name, mount)

    return make


@pytest.fixture
def group(make):
    return make()


@pytest.mark.parametrize(("engine", "version"), [("netcdf4", 3), ("scipy", 2)])
def test_xarray_saves_all_variables_in_one_commit_that_can_be_undone(make, engine, version):
    group, expected = make(version), weather()
    before, dataset = commits(group.mount)["committed"], group.read()
    for each in (dataset, expected):
        each["tas"] = each.tas + 1.5  # which loses the packing
        each.pr[1] = 7
        each.clouds[2] = 255
    dataset.to_netcdf(group / "dataset.nc", engine=engine)
    assert_identical(group.now, expected)
    assert group.now.tas.encoding["dtype"] == "int16"
    assert commits(group.mount)["committed"] == before + 1
    assert_equal(group.read(), expected)
    undo(group.mount.path)
    assert_identical(group.now, weather())


def test_values_go_back_by_coordinates_in_any_order_and_coding(group):
    expected, dataset = weather(), group.read("time_1-3/dataset.nc").drop_encoding()
    dataset["tas"], expected.tas[1:3] = dataset.tas - 2, expected.tas[1:3] - 2
    dataset = dataset.assign_coords(lon=(dataset.lon + 180) % 360 - 180).sortby("lon")
    dataset = dataset.isel(lat=[2, 0, 1]).transpose("lon", "time", ...)
    packing = {"dtype": "i4", "scale_factor": 0.125, "_FillValue": 5, "zlib": True}
    dataset.tas.encoding, dataset.time.encoding = packing, {"units": "hours since 1900-01-01"}
    dataset.to_netcdf(group / "time_1-3/dataset.nc")
    assert_identical(group.now, expected)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_arrays_file_is_saved_over(group, engine):
    expected, path = weather(), group / "tas/time_2/flip_lat/data.nc"
    array = xarray.load_dataarray(path)
    array.where(array.lat > 10).to_netcdf(path, engine=engine)
    expected.tas[2, 0] = np.nan
    assert_identical(group.now, expected)


@pytest.mark.parametrize("how", [{}, {"format": "NETCDF3_64BIT"}, {"engine": "scipy"}])
def test_a_save_keeps_what_another_program_wrote_meanwhile(group, how):
    dataset, expected = group.read(), weather()
    zarr.open_array(group.store / "pr")[0, 0, 0] = expected.pr[0, 0, 0] = 5
    dataset.pr[0, 0, 1] = expected.pr[0, 0, 1] = 6
    dataset["twice"] = expected["twice"] = dataset.height * 2
    dataset.to_netcdf(group / "dataset.nc", **how)
    assert_identical(group.now, expected)


@long_only
def test_a_save_keeps_the_save_of_another_process_and_a_second_reading_counts(group):
    dataset, expected, path = group.read(), weather(), group / "dataset.nc"
    run("ncap2", "-O", "-s", "pr(0,0,0)=5", path, path)
    expected.pr[0, 0, 0] = 5
    dataset.pr[0, 0, 1] = expected.pr[0, 0, 1] = 6
    dataset.to_netcdf(path)
    assert_identical(group.now.drop_attrs(deep=False), expected.drop_attrs(deep=False))
    for engine in ENGINES:
        group.read()
        zarr.open_array(group.store / "pr")[1] = 8 + ENGINES.index(engine)
        dataset = group.read()
        dataset.pr[1] = 1
        dataset.to_netcdf(path, engine=engine)
        assert (group.now.pr[1] == 1).all()


def test_writing_back_in_place_keeps_what_another_program_wrote(make):
    expected = xarray.Dataset({"v": ("x", np.zeros(400_000))})
    expected.to_zarr((group := make()).store, mode="w")
    dataset = group.read()
    zarr.open_array(group.store / "v")[-1] = expected.v[-1] = 5
    dataset.v[-2] = expected.v[-2] = 6
    dataset.to_netcdf(group / "dataset.nc", mode="a")
    assert_identical(group.now, expected)


def test_an_alias_is_saved_over_only_by_a_program_that_has_read_it(group):
    with pytest.raises(PermissionError):
        (weather().pr * 2).to_netcdf(group / "pr.nc")
    assert_identical(group.now, weather())
    (group.read("pr.nc") * 2).to_netcdf(group / "pr.nc")
    assert_equal(group.now.pr, weather().pr * 2)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_clash_is_refused(group, engine):
    dataset = group.read()
    zarr.open_array(group.store / "pr")[0, 0, 0] = 5
    dataset.pr[0, 0, 0], dataset.height[0, 0] = 6, 6
    with pytest.raises((OSError, RuntimeError), match=r"Input/output|HDF error"):
        dataset.to_netcdf(group / "dataset.nc", engine=engine)
    assert "someone else has also changed" in refusal(group.folder)
    assert (group.now.pr[0, 0, 0], group.now.height[0, 0]) == (5, 0)


@pytest.mark.parametrize(("engine", "version"), [("netcdf4", 2), ("scipy", 3)])
def test_new_variables_and_attributes_are_stored(make, engine, version):
    group, expected = make(version), weather()
    dataset = group.read()
    for each in (dataset, expected):
        each["warm"] = each.tas.dims, each.tas.values > 273
        each["mean"] = each.tas.mean("time").assign_attrs(long_name="Mean")
        each["tas"] = (each.tas - 273).assign_attrs(units="degC")
        each["by_site"] = "site", [1.5, np.nan]
        each.coords["site"] = ["Zürich", "Oslo"]
        each.attrs["title"] = "Warmer"
        del each.tas.attrs["note"]
    dataset.by_site.encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    dataset.isel(lat=[2, 1, 0]).to_netcdf(group / "dataset.nc", engine=engine)
    assert_identical(group.now, expected)
    assert_identical(stored(group.store, consolidated=False), expected)
    undo(group.mount.path)
    assert_identical(group.now, weather())


def test_text_and_truth_values_go_back(make):
    names = np.array(["a", "bé"], np.dtypes.StringDType()).astype(object)
    expected = xarray.Dataset({"name": ("n", names), "ok": ("n", [True, False])}, {"n": [1, 2]})
    group = make(3, expected)
    dataset = group.read()
    for each in (dataset, expected):
        each["name"][0], each["ok"][1] = "längér", True
    dataset.to_netcdf(group / "dataset.nc")  # as characters
    assert_identical(group.now, expected)
    dataset["name"][1] = expected["name"][1] = "c"
    dataset.drop_encoding().to_netcdf(group / "dataset.nc")
    assert_identical(group.now, expected)


def test_a_file_that_scipy_has_garbled_is_refused(group):
    with pytest.raises(OSError, match="Input/output"):
        group.read("pr/lat_0/data.nc").to_netcdf(group / "pr/lat_0/data.nc", engine="scipy")
    assert "lat has been written over some of its records" in refusal(group / "pr/lat_0")
    assert_identical(group.now, weather())


def _with_note(dataset):
    return dataset.assign(tas=dataset.tas.assign_attrs(note="10 m"))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("", lambda d: d.assign_coords(lat=d.lat + 1), "11 degrees_north stands in the place"),
        ("", lambda d: d.isel(time=[0, 1]), "(time 2) instead of (time 4)"),
        ("", lambda d: d.assign(tas=d.tas * 1000), "does not fit the packed int16"),
        ("", lambda d: d.assign(clouds=d.clouds + 0.5), "does not fit uint8"),
        ("", lambda d: d.assign(pr=d.pr.mean("lat")), "(time 4, lon 4) instead of"),
        ("", lambda d: d.drop_vars("lat"), "it lacks the coordinate lat"),
        ("lat_0-2/", lambda d: d.assign(more=d.pr), "the new variable more"),
        ("lat_0-2/", _with_note, "the attribute note of tas has changed"),
        ("time_1/", lambda d: d.assign_coords(time=d.time_bnds[1]), "its coordinate time differs"),
    ],
)
def test_what_does_not_fit_is_set_aside_with_its_reason(group, name, change, cause):
    dataset = change(group.read(f"{name}dataset.nc").drop_encoding())
    dataset.time.encoding["units"] = "days since 2020-01-01"
    group.refuses(dataset, cause, f"{name}dataset.nc")


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_64BIT"])
def test_a_file_that_is_cut_short_never_commits(group, tmp_path, format):
    (group.read() + 1).drop_encoding().to_netcdf(tmp_path / "a.nc", format=format)
    with pytest.raises(OSError, match="Input/output"):
        (group / "dataset.nc").write_bytes((tmp_path / "a.nc").read_bytes()[:-20])
    assert "cut short" in refusal(group.folder)
    assert_identical(group.now, weather())


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_64BIT"])
def test_a_file_waits_for_values_that_dask_writes_later(group, format):
    dataset, expected = group.read(), weather()
    dataset["pr"], expected["pr"] = (dataset.pr + 1).chunk(), expected.pr + 1
    rest = dataset.to_netcdf(group / "dataset.nc", format=format, compute=False)
    xarray.backends.file_manager.FILE_CACHE.clear()  # as if another process were to go on
    assert_identical(group.now, weather())
    rest.compute(scheduler="synchronous")
    assert_identical(group.now, expected)


@pytest.mark.parametrize("options", [[], pytest.param(NETCDF4_BY_CDO, marks=long_only)])
def test_cdo_saves_over_a_group_and_a_view(group, options):
    expected = weather()
    run("cdo", "-s", *options, "-invertlat", "-addc,1", *[group / "lon_1-3/dataset.nc"] * 2)
    for name in ("tas", "pr", "clouds", "height"):
        expected[name][..., 1:3] += 1
    run("cdo", "-s", *options, "mulc,2", group / "pr/time_1/data.nc", group / "pr/time_1/data.nc")
    expected.pr[1] *= 2
    history = (now := group.now).attrs.pop("history")
    assert "-invertlat" in history
    assert_identical(now, expected)


def test_a_refusal_is_an_error_to_the_writer_of_netcdf4_and_no_crash(group):
    path = group / "dataset.nc"
    assert run("cdo", "-f", "nc4", "seltimestep,1", path, path, check=False).returncode == 1
    assert "(time 1) instead of (time 4)" in refusal(group.folder)
    assert_equal(group.read("dataset.refused.nc").pr, weather().pr[:1])
    assert_identical(group.now, weather())
    dataset = group.read()
    with pytest.raises(RuntimeError, match="HDF error") as still_open:
        dataset.isel(lat=[0]).to_netcdf(path)
    dataset.assign(pr=dataset.pr * 2).to_netcdf(path)
    del still_open
    assert_equal(group.now.pr, weather().pr * 2)


def test_nco_works_in_place(group):
    expected, path = weather(), group / "dataset.nc"
    run("ncap2", "-O", "-s", "tas=tas+1;double_pr=pr*2", path, path)
    run("ncatted", "-a", "units,pr,o,c,mm", "-a", "note,tas,d,,", path)
    run("ncap2", "-O", "-s", "data=data*2", *[group / "height/lat_1/data.nc"] * 2)
    expected["double_pr"] = expected.pr * 2
    expected.tas[...] += 1
    expected.height[1] *= 2
    expected.pr.attrs["units"] = "mm"
    del expected.tas.attrs["note"]
    history = (now := group.now).attrs.pop("history").splitlines()
    assert ["ncatted" in line for line in history] == [True, False]
    assert_identical(now, expected)
    assert not list(group.folder.glob("*tmp*"))


def test_netcdf4_changes_a_file_in_place(group):
    with netCDF4.Dataset(group / "dataset.nc", "r+") as file:
        file["tas"][1, 1, 1] = 300
    with netCDF4.Dataset(group / "pr/data.nc", "r+") as file:
        file["data"].units = "mm"
    expected = weather()
    expected.tas[1, 1, 1], expected.pr.attrs["units"] = 300, "mm"
    assert_identical(group.now, expected)


def test_under_a_new_name_the_file_stays_whole_and_is_a_dataset_too(group, tmp_path):
    mean = group.read().drop_vars("time_bnds").mean("time")
    mean.to_netcdf(group / "mean.nc")
    assert_identical(group.read("mean.nc"), mean)
    assert_equal(group.read("mean.nc.views/lat_1/dataset.nc"), mean.isel(lat=1))
    run("ncks", "-O", "-v", "pr", group / "mean.nc", group / "mean.nc")
    assert_equal(xarray.load_dataset(group.store / "mean.nc"), mean[["pr"]])
    assert_identical(group.now, weather())


def test_a_view_that_computes_is_read_only(group):
    modes = [
        (group / v / "dataset.nc").stat().st_mode & 0o200 for v in ("", "unpack", "bin_time_month")
    ]
    assert modes == [0o200, 0, 0]


@long_only
def test_a_group_in_a_bucket_is_saved_over(bucket, mount):
    store_weather(bucket.zarr_store())
    path, expected = mount(bucket.url, bucket.options, "writable") / "dataset.nc", weather()
    dataset = xarray.load_dataset(path)
    for each in (dataset, expected):
        each["more"], each["pr"] = each.pr + 1, each.pr * 2
    dataset.to_netcdf(path)
    assert_identical(stored(bucket.zarr_store()), expected)


def test_cdo_works_in_place_straight_after_xarray(group):
    expected, dataset, path = weather(), group.read(), group / "vars_pr/dataset.nc"
    (dataset[["pr"]] + 1).to_netcdf(path)
    run("cdo", "-s", "addc,1", path, path)
    np.testing.assert_allclose(group.now.pr, expected.pr + 2, rtol=1e-6)
