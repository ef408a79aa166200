"""Valid ranges, flags, bounds and coordinates of every kind, through views into NetCDF."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr

from fsmount.store.arrays import Compass, cf
from fsmount.store.errors import InexactValueError
from tests.support.unmounted import Tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
NAN = np.nan


@pytest.fixture
def serve(engine, tmp_path):
    """From a dataset to its tree, whose `file` copies out a NetCDF file."""

    def serve(dataset, **settings):
        dataset.to_zarr(tmp_path / "g", **settings)
        tree = Tree(tmp_path / "g", engine)

        def file(path):
            (copy := tmp_path / path.replace("/", "-")).write_bytes(tree.read(path))
            return copy

        tree.file = file
        return tree

    return serve


def variable(values, **attributes):
    return xarray.Dataset({"a": (("y", "x")[-values.ndim :], values, attributes)})


def test_codes_outside_the_valid_range_are_missing(serve):
    stored = np.uint8([[10, 20], [254, 255]])
    tree = serve(variable(stored, scale_factor=0.1, valid_range=[0, 100], _FillValue=255))
    np.testing.assert_array_equal(tree.load("a/unpack"), [[1, 2], [NAN, NAN]])
    assert tree.load("a/bin_2").tolist() == [[15]]
    assert tree.load("a/project_x_max").tolist() == [20, 255]
    assert tree.load("a").tolist() == stored.tolist()


@pytest.mark.parametrize(
    ("stored", "attributes", "meant"),
    [
        (np.int16([-5, 0, 7]), {"valid_min": 0}, [NAN, 0, 7]),
        (np.uint8([0, 9, 10]), {"valid_max": 9}, [0, 9, NAN]),
        (np.uint8([0, 9, 255]), {"valid_min": 1}, [NAN, 9, 255]),
        (np.float32([0.1, 0.7, 0.8]), {"valid_range": [0.1, 0.7]}, [0.1, 0.7, NAN]),
        (np.int8([5, -6, -5]), {"_Unsigned": "true", "valid_range": [0, -6]}, [5, 250, NAN]),
        (np.int16([1, 2, 3]), {"_FillValue": 1, "missing_value": 2}, [NAN, NAN, 3]),
        # As NCEP states it, unpacked; and as rioxarray leaves MODIS's, packed but in floats.
        (
            np.int16([-9000, 0, 9000]),
            {"scale_factor": 0.01, "add_offset": 300.0, "valid_range": [250.0, 400.0]},
            [NAN, 300, 390],
        ),
        (
            np.int16([-3000, 0, 9000]),
            {"scale_factor": 0.0001, "valid_range": [-2000.0, 10000.0]},
            [NAN, 0, 0.9],
        ),
    ],
)
def test_every_spelling_of_a_valid_range(serve, stored, attributes, meant):
    tree = serve(variable(stored, **attributes))
    np.testing.assert_allclose(tree.load("a/unpack"), meant, rtol=1e-6)
    for views in ("project_x_mean/unpack", "as_float32/project_x_mean/unpack"):
        np.testing.assert_allclose(tree.load(f"a/{views}"), np.nanmean(meant), rtol=1e-6)
    np.testing.assert_allclose(tree.load("a/bin_1_max/unpack"), meant, rtol=1e-6)
    for views, expected in (("", meant), ("x_0+0+1+1+2+2/bin_2_max/", meant)):
        with netCDF4.Dataset(tree.file(f"a/{views}data.nc")) as file:
            found = file["data"][:].astype(float).filled(NAN)
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("flags", [{"flag_values": [10, 20, 50]}, {"flag_masks": [2, 8, 32]}])
def test_class_codes_are_binned_to_a_class_of_the_block(serve, flags):
    tree = serve(variable(np.uint8([[10, 10], [10, 50]]), **flags))
    assert tree.load("a/bin_2").tolist() == tree.load("a/unpack/bin_2").tolist() == [[10]]
    assert tree.load("a/bin_2_mean").tolist() == [[20]]


def test_flags_beyond_the_valid_range_leave_measurements_to_be_averaged(serve):
    ice = {"flag_values": [251, 254], "valid_range": [0, 100], "scale_factor": 0.5}
    tree = serve(variable(np.uint8([[10, 20], [254, 254]]), **ice))
    assert tree.load("a/bin_2").tolist() == [[15]]
    assert tree.load("a/unpack/bin_2").tolist() == [[7.5]]


@pytest.mark.parametrize(
    ("name", "attributes", "compass"),
    [
        ("nx", {"units": "degree_E"}, Compass.LONGITUDE),
        ("Latitude", {}, Compass.LATITUDE),
        ("lon", {"units": "km"}, Compass.EASTING),
        ("rlat", {"standard_name": "grid_latitude", "units": "degrees"}, Compass.NORTHING),
        ("i", {"axis": "X"}, Compass.EASTING),
        ("x", {"units": "um"}, None),
    ],
)
def test_what_an_axis_measures(name, attributes, compass):
    assert cf.compass_of(name, attributes) is compass


def model_output():
    days = pd.date_range("2020-01-01", periods=5)
    edges = np.array([60.0, 50, 30, 20, 0])
    values = np.arange(4 * 4 * 4.0).reshape(4, 4, 4)
    dataset = xarray.Dataset(
        {
            "rain": (("time", "lat", "lon"), values, {"cell_methods": "time: sum"}),
            "time_bnds": (("time", "nv"), np.stack([days[:-1], days[1:]], 1)),
            "lat_bnds": (("lat", "nv"), np.stack([edges[:-1], edges[1:]], 1)),
        },
        {
            "time": ("time", days[:-1], {"bounds": "time_bnds"}),
            "lat": ("lat", [55.0, 40, 25, 10], {"bounds": "lat_bnds"}),
            "lon": [0.0, 90, 180, 270],
            "height": ((), 2.0, {"units": "m"}),
            "zone": ("lat", np.array(["cold", "mild", "warm", "hot"], object)),
        },
    )
    dataset.time.encoding["units"] = "days since 2020-01-01"
    return dataset


def test_bounds_and_other_coordinates_reach_the_file_of_one_variable(serve):
    tree, whole = serve(model_output()), model_output().isel(lat=[3, 1])
    file = tree.file("rain/lat_3+1/data.nc")
    xarray.testing.assert_equal(xarray.load_dataarray(file), whole.rain)
    for name in ("time_bnds", "lat_bnds"):
        np.testing.assert_array_equal(xarray.load_dataset(file)[name], whole[name])


def test_a_dropped_axis_stays_a_scalar_coordinate(serve):
    tree, expected = serve(model_output()), model_output().isel(time=2, lat=1)
    found = xarray.load_dataarray(tree.file("rain/time_2/lat_1/data.nc"))
    xarray.testing.assert_equal(found, expected.rain)
    found = xarray.load_dataset(tree.file("time_2/lat_1/dataset.nc"))
    xarray.testing.assert_equal(found, expected)


def test_a_bin_has_the_bounds_of_its_cells_and_says_how_it_was_made(serve):
    found = xarray.load_dataset(serve(model_output()).file("rain/bin_time3+lat2_max/data.nc"))
    assert found.lat_bnds.values.tolist() == [[60, 30], [30, 0]]
    assert found.time_bnds.dt.day.values.tolist() == [[1, 4], [4, 5]]
    assert found.data.cell_methods == "time: sum time: lat: maximum"
    assert "zone" not in found


def test_a_projection_keeps_the_span_that_it_covers(serve):
    tree = serve(model_output().drop_vars("lat_bnds"))
    found = xarray.load_dataset(tree.file("rain/project_time_mean/project_lat_min/data.nc"))
    assert found.time_bnds.dt.day.values.tolist() == [1, 5]
    assert (found.lat, found.lat_bnds.values.tolist()) == (32.5, [10, 55])
    assert found.data.cell_methods == "time: sum time: mean lat: minimum"


def test_longitudes_across_the_seam_rise_in_a_file_and_bin_beside_it(serve):
    tree = serve(model_output())
    assert tree.load("lon_3+0+1/lon").tolist() == [270, 0, 90]
    assert xarray.load_dataset(tree.file("lon_3+0+1/dataset.nc")).lon.values.tolist() == [
        -90,
        0,
        90,
    ]
    binned = xarray.load_dataset(tree.file("rain/lon_3+0+1+2/bin_lon2/data.nc"))
    assert binned.lon.values.tolist() == [-45, 135]


@pytest.mark.parametrize(
    ("row", "means"), [([176, 178, 179, -177], [177, -179]), ([354, 356, 357, 1], [355, 359])]
)
def test_a_curvilinear_grid_is_binned_across_its_seam(serve, row, means):
    grid = {"lon": (("j", "i"), np.float64([row, row])), "lat": (("j", "i"), [[0.0] * 4, [1] * 4])}
    tree = serve(xarray.Dataset({"a": (("j", "i"), np.ones((2, 4)))}, grid))
    found = xarray.load_dataarray(tree.file("a/bin_2/data.nc"))
    assert (found.lon.values.tolist(), found.lat.values.tolist()) == ([means], [[0.5, 0.5]])


@pytest.mark.parametrize("version", [2, 3])
def test_text_of_varying_length_is_kept(serve, version):
    names = np.array(["Aa", "", "Z\N{LATIN SMALL LETTER U WITH DIAERESIS}rich"], object)
    dataset = xarray.Dataset({"v": ("station", [1.0, 2, 3])}, {"station": names})
    tree = serve(dataset, zarr_format=version)
    xarray.testing.assert_identical(xarray.load_dataset(tree.file("dataset.nc")), dataset)
    assert xarray.load_dataarray(tree.file("v/station_2/data.nc")).station == names[2]


def test_text_that_is_too_long_is_an_error_and_never_cut(serve):
    tree = serve(variable(np.array(["a" * 4097], object)))
    with pytest.raises(InexactValueError, match="over the limit of 4,096"):
        tree.read("a/data.nc")


def test_a_dropped_axis_of_an_image_keeps_its_position(engine, tmp_path):
    units = {"dimension_units": ["2 um", "1 um"]}
    zarr.create_array(tmp_path / "a", data=np.ones((3, 2)), dimension_names="zx", attributes=units)
    (tmp_path / "a.nc").write_bytes(Tree(tmp_path / "a", engine).read("z_2/data.nc"))
    assert xarray.load_dataarray(tmp_path / "a.nc").z == 4
