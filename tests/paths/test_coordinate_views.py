"""`at_` views, and views of an xarray group, against xarray."""

import json

import numpy as np
import pytest
import xarray
import zarr

from fsmount.store.errors import ViewError
from tests.support import volumes
from tests.support.volumes import open_array, read

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

AXES = {
    "lat": np.linspace(2, -2, 41).astype("float32"),
    "level": np.array([1000, 850, 500, 200]),
    "depth": np.array([0.5, 1.0, 10.0, 100.0]),
    "order": np.array([5, 1, 4, 2]),
    "station": np.array(["Kew", "a+b", "St Ives", "1-2"]),
    "time": xarray.date_range("2017-01-15", periods=12, freq="12h"),
    "model": xarray.date_range("2001-02-28", periods=5, calendar="360_day", use_cftime=True),
}


@pytest.fixture(scope="module", params=[2, 3])
def lines(request, tmp_path_factory):
    """For each axis, a variable that holds its positions."""
    path = tmp_path_factory.mktemp("lines")
    variables = {f"{name}_index": (name, np.arange(len(axis))) for name, axis in AXES.items()}
    xarray.Dataset(variables, AXES).to_zarr(path, zarr_format=request.param, mode="w")
    return path, xarray.open_zarr(path, chunks=None)


@pytest.mark.parametrize(
    ("axis", "views", "selection"),
    [
        ("lat", "at_lat_-0.3to0.7", slice(np.float32(0.7), np.float32(-0.3))),
        ("lat", "at_lat_0.7to-0.3", slice(np.float32(0.7), np.float32(-0.3))),
        ("lat", "at_lat_-1.2--0.9", np.float32([-1.0, -1.1, -1.2])),
        ("lat", "at_lat_1.8-", np.float32([2, 1.9, 1.8])),
        ("lat", "at_lat_1to1.4_step2", np.float32([1.4, 1.2, 1])),
        ("lat", "at_lat_1.1", np.float32(1.1)),
        ("lat", "at_lat_1.13", np.float32(1.1)),
        ("lat", "flip_lat/lat_30-/at_lat_1.1to1.2", np.float32([1.1, 1.2])),
        ("level", "at_level_500+1000", [500, 1000]),
        ("level", "at_level_499.5to850.5", [850, 500]),
        ("order", "at_d0_2to5", [5, 4, 2]),
        ("station", "at_station_St%20Ives", "St Ives"),
        ("station", "at_station_a%2Bb+1-2", ["a+b", "1-2"]),
        ("time", "at_time_20170116", "2017-01-16"),
        ("time", "at_time_20170116T12", "2017-01-16T12:00:00"),
        ("time", "at_time_20170116to20170117", slice("2017-01-16", "2017-01-17")),
        ("time", "at_time_20170116-20170117T120000", slice("2017-01-16", "2017-01-17T00")),
        ("model", "at_model_20010230to20010301", slice("2001-02-30", "2001-03-01")),
    ],
)
def test_at_equals_xarrays_selection(engine, lines, axis, views, selection):
    path, dataset = lines
    expected = dataset[f"{axis}_index"].sel({axis: selection}).values
    found = read(open_array(engine, path, f"{axis}_index", views))
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("axis", "view", "cause"),
    [
        ("lat", "at_lat_2.2", "runs from 2.0 to -2.0"),
        ("lat", "at_lat_5to6", "nothing of lat"),
        ("lat", "at_lat_1e3", "no coordinate"),
        ("lat", "at_lon_1", "the axes are lat"),
        ("level", "at_level_600", "nothing of level"),
        ("depth", "at_depth_7", "nothing of depth"),
        ("station", "at_station_Rye", "names are Kew"),
        ("time", "at_time_20170230", "20170230 in the"),
        ("time", "at_time_16.01.2017", "is no year"),
    ],
)
def test_what_is_not_there_is_refused_with_the_reason(engine, lines, axis, view, cause):
    with pytest.raises(ViewError, match=cause):
        open_array(engine, lines[0], f"{axis}_index", view)


def test_coordinates_follow_a_bin(engine, lines):
    path, dataset = lines
    (axis,) = open_array(engine, path, "level_index", "bin_3").description.axes
    expected = dataset.coarsen(level=3, boundary="pad").mean().level
    np.testing.assert_allclose(read(axis.coordinate.array), expected)


@pytest.mark.parametrize(
    ("views", "expected"),
    [
        ("at_x_-3-2", [-3, -2, -1, 0, 1]),
        ("at_x_3010.5", None),
        ("at_x_4.9", 4),
        ("at_x_-0.5", -1),
        ("at_x_5-", [5, 6]),
        ("at_x_5-8", None),
        ("at_x_2-2", None),
        ("x_4-10_step2/at_x_0to3", [1, 3]),
        ("flip_x/at_x_1to3", [3, 2, 1]),
        ("x_7+0+9/at_x_2to4", [2, 4]),
        ("axes_t/at_t_-5", -5),
        ("bin_x4_min/at_x_0", -1),
        ("flip_x/bin_x4_min/at_x_0to3", [3, -1]),
        ("x_7+0+9/bin_x2/at_x_2", None),
    ],
)
def test_voxel_coordinates_follow_views(engine, tmp_path, views, expected):
    volume = volumes.precomputed(tmp_path, (1, 1, 1, 12), "int16", voxel_offset=[-5, 0, 0])
    volume.write(np.arange(-5, 7, dtype="int16")).result()
    if expected is None:
        with pytest.raises(ViewError):
            open_array(engine, tmp_path, views=f"c_0/z_0/y_0/{views}")
    else:
        assert read(open_array(engine, tmp_path, views=f"c_0/z_0/y_0/{views}")).tolist() == expected


def test_datetime64_coordinates(engine, tmp_path):
    days = np.array(["2017-01-15", "NaT", "2017-01-17"], "M8[D]")
    group = zarr.create_group(tmp_path)
    group.create_array("day", data=days, dimension_names=["day"])
    group.create_array("rain", data=np.arange(3), dimension_names=["day"])
    assert read(open_array(engine, tmp_path, "rain", "at_day_19000101to20170117")).tolist() == [
        0,
        2,
    ]


@pytest.fixture(scope="module")
def cube(tmp_path_factory, module_mount):
    path = tmp_path_factory.mktemp("cubes")
    dataset = xarray.Dataset(
        {
            "rain": (("time", "lat"), volumes.noise((12, 41), "float32"), {"units": "mm"}),
            "height": ("lat", np.arange(41.0)),
            "crs": ((), 4326),
        },
        {name: AXES[name] for name in ("time", "lat")},
        {"title": "Rain"},
    )
    dataset.to_zarr(path / "cube.zarr")
    return dataset, module_mount(path) / "cube.zarr"


def test_a_groups_view_applies_to_every_variable_with_that_axis(cube):
    dataset, folder = cube
    view = folder / "at_lat_0to1/time_2-5"
    expected = dataset.sel(lat=slice(1, 0)).isel(time=slice(2, 5))
    listed = {path.name for path in view.iterdir()}
    assert listed == {"info.json", "dataset.nc", "rain", "height", "crs", "lat", "time"}
    np.testing.assert_array_equal(np.load(view / "rain/data.npy"), expected.rain)
    np.testing.assert_array_equal(np.load(view / "height.npy"), expected.height)
    assert json.loads((view / "info.json").read_text())["dimensions"] == dict(expected.sizes)
    with xarray.open_dataset(view / "dataset.nc") as found:
        xarray.testing.assert_identical(found, expected)


def test_the_group_itself_lists_dataset_nc_and_has_no_casts(cube):
    dataset, folder = cube
    assert "dataset.nc" in {path.name for path in folder.iterdir()}
    with xarray.open_dataset(folder / "dataset.nc") as found:
        xarray.testing.assert_identical(found, dataset)
    assert not any((folder / name).exists() for name in ("lon_3", "lat_41", "as_uint8", "at_lat_9"))


def test_another_conventions_multiscales_attribute_costs_no_coordinates(engine, tmp_path):
    dataset = xarray.Dataset({"a": ("x", [7, 8])}, {"x": [10, 20]}, {"multiscales": {"layout": []}})
    dataset.to_zarr(tmp_path, mode="w")
    assert read(open_array(engine, tmp_path, "a", "at_x_20")) == 8
