"""What a group's views make of data, coordinates, bounds and grid mappings."""

import json

import numpy as np
import pytest
import xarray

from fsmount.store.errors import ViewError
from tests.support.climate import open_netcdf
from tests.support.unmounted import Tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def forecast(tmp_path_factory):
    path, grid, mapped = (
        tmp_path_factory.mktemp("forecast"),
        ("lat", "lon"),
        {"grid_mapping": "crs"},
    )
    dataset = xarray.Dataset(
        {
            "t": (("step", *grid), np.arange(8.0).reshape(2, 2, 2), mapped),
            "cover": (grid, np.uint8([[10, 10], [20, 40]]), {"flag_values": [10, 20, 40]}),
            "run": ("step", [2**60 + 1, 2**60 + 3]),
            "remark": ("step", ["early", "late"]),
            "lat_bnds": (("lat", "nv"), [[0.0, 1], [1, 2]]),
            "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
        },
        {
            "step": ("step", [0, 6], {"units": "hours"}),
            "lat": ("lat", [0.5, 1.5], {"bounds": "lat_bnds"}),
            "lon": [10.0, 11.0],
        },
    )
    dataset.t.encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    dataset.to_zarr(path, mode="w")
    return path


@pytest.fixture
def tree(forecast, engine):
    return Tree(forecast, engine)


def test_forecast_steps_are_not_binned_as_space(tree):
    for view in ("t/unpack/bin_2", "unpack/bin_2/t", "bin_2/unpack/t"):
        assert tree.load(view).tolist() == [[[1.5]], [[5.5]]]
    with pytest.raises(ViewError, match="as in bin_step2"):
        tree.node("lat_0/lon_0/vars_t/bin_2")


def test_each_variable_is_binned_as_what_it_is(tree):
    found = open_netcdf(tree.read("bin_2_max/dataset.nc"))
    assert (found.lat.item(), found.lon.item(), found.t.values.max()) == (1, 10.5, 7)
    assert found.lat_bnds.values.tolist() == [[0, 2]]
    assert found.remark.values.tolist() == ["early", "late"]
    assert tree.load("bin_2/cover").item() == 10


def test_chosen_variables_keep_what_says_where_they_lie(tree):
    found = open_netcdf(tree.read("vars_t+run/dataset.records.nc"))
    assert set(found.variables) == {"t", "run", "step", "lat", "lon", "lat_bnds", "crs"}
    assert set(open_netcdf(tree.read("vars_run/dataset.nc")).variables) == {"run", "step"}
    with pytest.raises(ViewError, match="the variables are cover, remark, run, t"):
        tree.node("vars_t+u")


def test_unpack_spares_what_is_not_packed(tree):
    assert tree.load("unpack/run").tolist() == [2**60 + 1, 2**60 + 3]
    assert tree.load("unpack/t").max() == 7


def test_a_flip_turns_coordinates_and_bounds_too(tree):
    found = open_netcdf(tree.read("flip_lat/dataset.nc"))
    expected = open_netcdf(tree.read("dataset.nc")).isel(lat=[1, 0])
    xarray.testing.assert_equal(found, expected)


def test_text_that_has_no_mean_is_left_out_and_named(tree):
    facts = json.loads(tree.read("project_step_mean/info.json"))
    assert "remark" not in facts["variables"]
    assert any(note.startswith("remark is left out") for note in facts["notes"])
    assert tree.load("bin_step2_stride/remark").tolist() == ["early"]
    with pytest.raises(ViewError, match="remark is left out"):
        tree.node("vars_remark/project_step_max")


def test_an_axis_named_like_an_operator_keeps_its_indices(engine, tmp_path):
    xarray.Dataset({"n": (("bin", "x"), np.arange(6).reshape(3, 2))}).to_zarr(tmp_path, mode="w")
    tree = Tree(tmp_path, engine)
    assert tree.load("bin_2/n").tolist() == [4, 5]
    assert tree.load("bin_x2_max/n").tolist() == [[1], [3], [5]]
