"""What climate and satellite stores hold, as xarray writes and reads it."""

import numpy as np
import pytest
import xarray
import zarr

from fsmount.config.options import Options
from fsmount.store.conventions.xarray import open_variables
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import ViewError
from fsmount.store.kv.opening import open_store
from tests.support.unmounted import new_engine
from tests.support.volumes import catalog_of, open_array, read

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def test_reductions_skip_missing_value_where_the_fill_value_is_nan(engine, tmp_path):
    dataset = xarray.Dataset(
        {"a": ("x", np.float32([1e20, np.nan, 4, 6]), {"missing_value": 1e20})}
    )
    dataset.to_zarr(tmp_path, mode="w", zarr_format=2)
    assert read(open_array(engine, tmp_path, "a", "project_x_mean")) == 5


def test_a_fill_value_of_zero_is_missing_only_where_xarray_wrote_it(engine, tmp_path):
    values = np.uint16([0, 4])
    dataset = xarray.Dataset({"a": ("x", values, {"_FillValue": 0})}, {"x": [0, 1]})
    dataset.to_zarr(tmp_path / "xarray", zarr_format=2)
    assert read(open_array(engine, tmp_path, "xarray/a", "project_x_mean")) == 4
    group = zarr.create_group(tmp_path / "zarr", zarr_format=2)
    for name in ("a", "x"):
        group.create_array(name, data=values, fill_value=0, attributes={"_ARRAY_DIMENSIONS": ["x"]})
    assert read(open_array(engine, tmp_path, "zarr/a", "project_x_mean")) == 2


@pytest.mark.parametrize("version", [2, 3])
def test_unsigned_numbers_in_a_signed_type(engine, tmp_path, version):
    stored = np.uint8([100, 200, 255, 130]).view("i1")
    attributes = {"_Unsigned": "true", "_FillValue": np.int8(-1), "scale_factor": 0.5}
    dataset = xarray.Dataset({"a": ("x", stored, attributes)})
    dataset.to_zarr(tmp_path, mode="w", zarr_format=version)
    expected = xarray.open_zarr(tmp_path, chunks=None)["a"].values
    np.testing.assert_array_equal(expected, [50, 100, np.nan, 65])
    np.testing.assert_array_equal(read(open_array(engine, tmp_path, "a", "unpack")), expected)
    np.testing.assert_array_equal(read(open_array(engine, tmp_path, "a", "bin_x2")), [150, 130])
    assert read(open_array(engine, tmp_path, "a")).tolist() == [100, 200, 255, 130]


def test_unpack_blanks_every_missing_value(engine, tmp_path):
    attributes = {"_FillValue": -1, "missing_value": [-2, -3], "scale_factor": 2}
    zarr.create_array(tmp_path, data=np.int16([-3, -2, -1, 5]), attributes=attributes)
    unpacked = read(open_array(engine, tmp_path, views="unpack"))
    np.testing.assert_array_equal(unpacked, [np.nan, np.nan, np.nan, 10])


def test_a_child_group_inherits_coordinates(engine, tmp_path):
    nodes = {
        "/": xarray.Dataset(coords={"lat": [2.0, 1.0, 0.0]}),
        "/model/run": xarray.Dataset({"rain": ("lat", [7, 8, 9])}),
    }
    xarray.DataTree.from_dict(nodes).to_zarr(tmp_path, mode="w")
    assert read(open_array(engine, tmp_path, "model/run/rain", "at_lat_0")) == 9
    catalog = catalog_of(engine, tmp_path)
    assert "lat" in open_variables(catalog, "model/run", catalog.open("model/run")).coordinates


def test_positions_never_pass_for_coordinates_that_are_out_of_reach(engine, tmp_path):
    xarray.Dataset({"rain": ("lat", [7, 8, 9])}, {"lat": [2, 1, 0]}).to_zarr(tmp_path, mode="w")
    with pytest.raises(ViewError, match="coordinates of lat are unknown"):
        open_array(engine, tmp_path / "rain", views="at_lat_0")
    (tmp_path / "lat/zarr.json").write_text("{")
    with pytest.raises(ViewError, match="coordinates of lat are unknown"):
        open_array(engine, tmp_path, "rain", "at_lat_0")
    assert read(open_array(engine, tmp_path, "rain", "lat_0")) == 7


@pytest.mark.parametrize("version", [2, 3])
def test_text_coordinates_of_varying_length(engine, tmp_path, version):
    stations = np.array(["Kew", "St Ives"], object)
    dataset = xarray.Dataset({"rain": ("station", [7, 8])}, {"station": stations})
    dataset.to_zarr(tmp_path, mode="w", zarr_format=version)
    assert read(open_array(engine, tmp_path, "rain", "at_station_St%20Ives")) == 8


@pytest.mark.parametrize(
    ("units", "counts"),
    [
        ("hours since 1-1-1 00:00:0.0", [17672280, 17672304]),
        ("hrs since 2017-01-15T00:00:00Z", [0, 24]),
        ("Days since 2017-01-15 01:00:00 +01:00", [0.0, 1.0]),
    ],
)
def test_time_units_as_they_are_spelled(engine, tmp_path, units, counts):
    group = zarr.create_group(tmp_path)
    named = {"dimension_names": ["time"]}
    group.create_array("time", data=np.array(counts), attributes={"units": units}, **named)
    group.create_array("rain", data=np.array([7, 8]), **named)
    assert read(open_array(engine, tmp_path, "rain", "at_time_20170116T00")) == 8


def test_the_conventions_share_one_answer_for_each_neighbour(web, tmp_path):
    dataset = xarray.Dataset({"rain": ("lat", [7, 8], {"grid_mapping": "crs"})}, {"lat": [2, 1]})
    dataset.assign(crs=0).to_zarr(tmp_path / "a", group="model/run", consolidated=False)
    with new_engine(tmp_path / "state", memory=1 << 26, ttl=0) as engine:
        catalog = open_catalog(open_store(f"{web.url}/a", Options().for_store()), engine)
        assert catalog.open("model/run/rain").description.axes[0].coordinate
    assert len(web.requests) == len(set(web.requests))
