"""`to_xarray` beside `xarray.open_zarr`."""

import pickle
import sys

import netCDF4
import numpy as np
import pytest
import xarray
from xarray.testing import assert_allclose, assert_identical

import fsmount
from tests.support.labelled import COARSELY_PACKED, PACKED, reread, stored, weather
from tests.support.needs import IS_LONG

ENCODINGS = [
    PACKED,
    COARSELY_PACKED,
    {},
    {"dtype": "f4", "_FillValue": -9.0},
    {"dtype": "i4", "_FillValue": 7},
]


@pytest.mark.parametrize("seed", range(120 if IS_LONG else 4))
def test_groups_arrays_and_their_views_are_what_xarray_reads(tmp_path, seed):
    random = np.random.default_rng(seed)
    calendar = str(random.choice(["standard", "noleap", "360_day", "julian"]))
    dataset = weather(days=5, lat=(30, 20, 10), seed=seed, calendar=calendar)
    dataset = dataset.assign_coords(
        zone=("lat", np.array(["é", "007", ""], random.choice([object, "U3"]))),
        area=(("lat", "lon"), random.random((3, 3))),
    ).assign(wet=dataset.t > 280).assign_attrs(title="weather")  # fmt: skip
    encoding = {**ENCODINGS[seed % len(ENCODINGS)], "chunks": (2, 2, 2)}
    group = stored(tmp_path / "a", dataset, 2 + seed % 2, t=encoding)
    theirs = reread(tmp_path / "a")
    assert_identical(group.to_xarray(), theirs)
    assert group["t"].to_xarray().dtype == theirs.t.dtype
    assert_identical(group["time_1-4/lat_2"].to_xarray().t, theirs.isel(time=slice(1, 4), lat=2).t)
    for _ in range(4):
        choices = [int(random.integers(3)), slice(None, None, -1), slice(1, 3), [2, 0, 0]]
        key = {name: choices[random.integers(4)] for name in theirs.t.dims if random.random() < 0.7}
        assert_identical(group["t"][key].to_xarray(), theirs.t.isel(key))
        assert_identical(
            fsmount.open(tmp_path / "a/t")[key].to_xarray().rename("t"), theirs.t.isel(key)
        )
        assert_identical(group["t"].to_xarray().isel(key), theirs.t.isel(key))
    points = {"lat": xarray.Variable("points", [0, 2]), "lon": xarray.Variable("points", [1, 1])}
    assert_identical(group["t"][:, [0, 2], [1, 1]].to_xarray(), theirs.t.isel(points))


def test_only_what_is_used_is_fetched_in_any_process_or_with_dask(tmp_path):
    stored(tmp_path / "a", weather(), t={"chunks": (1, 2, 3)})
    (tmp_path / "a/t/c/2/0/0").write_bytes(b"no chunk")
    array = fsmount.open(tmp_path / "a", "t")
    assert_allclose(pickle.loads(pickle.dumps(array.to_xarray()))[1], weather().t[1])
    chunked = array.to_xarray(chunks={})
    assert chunked.chunks == ((1, 1, 1), (2,), (3,))
    assert_allclose(chunked[:2].mean("lon").compute(), weather().t[:2].mean("lon"))
    with pytest.raises(fsmount.DataError):
        array.to_xarray().load()


def test_a_valid_range_is_honoured_as_netcdf4_does(tmp_path):
    attributes = {"scale_factor": 0.1, "valid_range": [0, 100]}
    dataset = xarray.Dataset({"lai": ("x", np.array([10, 100, 101, 254], "i2"), attributes)})
    dataset.to_netcdf(tmp_path / "a.nc")
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        expected = file["lai"][:].filled(np.nan)
    np.testing.assert_array_equal(stored(tmp_path / "a", dataset).to_xarray().lai, expected)
    assert np.isnan(expected).sum() == 2


def test_a_box_across_the_seam_has_rising_longitudes(tmp_path):
    group = stored(tmp_path / "a", weather(lon=np.arange(0, 360, 10)))
    assert group["t/at_lon_-20to10"].to_xarray().lon.values.tolist() == [-20, -10, 0, 10]


def test_calibration_becomes_coordinates(tmp_path):
    image = fsmount.create(tmp_path / "a.ome.zarr", (3, 4, 4), "u1", units=["5 um", "2 um", "2 um"])
    found = image.view("z_1/bin_2/flip_x").to_xarray()
    assert (found.z.item(), found.y.values.tolist(), found.x.values.tolist()) == (5, [1, 5], [5, 1])
    assert found.x.units in ("um", "micrometer")
    assert not fsmount.create(tmp_path / "plain", (4, 4), "u1")[1:, ::2].to_xarray().coords


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    array = fsmount.create(tmp_path / "a", 3, "u1")
    with pytest.raises(fsmount.UsageError, match="one of its members"):
        fsmount.open(tmp_path).to_xarray()
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(ImportError, match=r"pip install 'fsmount\[xarray\]'"):
        array.to_xarray()
