"""What data.geo.tif holds, and which arrays do without it."""

import json

import numpy as np
import pandas as pd
import pyproj
import pytest
import xarray as xr
import zarr
from rasterio import Affine

from fsmount.errors import NoSuchPathError
from fsmount.store.errors import MetadataError
from tests.support import rasters
from tests.support.rasters import UTM

DEGREES = Affine(10, 0, -5, 0, 10, -65)


def info(saver, path="g/v"):
    return json.loads(saver.read(f"{path}/info.json"))


def geotiff(saver, path="g/v"):
    return rasters.opened(saver.read(f"{path}/data.geo.tif"))


def test_bands_have_descriptions_nodata_and_packing(saver, root):
    values = np.arange(2 * 2 * 3 * 4, dtype="i2").reshape(2, 3, 2, 4)
    coordinates = {"time": pd.date_range("2020-01-30", periods=2), "run": ["<a> & b", "\u00e9"]}
    coordinates |= {"lat": [2.0, 1, 0], "lon": [0.0, 1, 2, 3]}
    stated = {"scale_factor": 0.5, "add_offset": 3.0, "_FillValue": -9, "units": "K"}
    rasters.store(
        root / "g", xr.DataArray(values, coordinates, ("time", "lat", "run", "lon"), attrs=stated)
    )
    with geotiff(saver) as file:
        np.testing.assert_array_equal(file.read(), values.transpose(0, 2, 1, 3).reshape(4, 3, 4))
        assert file.descriptions[::3] == (
            "time=2020-01-30 run=<a> & b",
            "time=2020-01-31 run=\u00e9",
        )
        assert (file.nodata, file.scales, file.offsets) == (-9, (0.5,) * 4, (3,) * 4)
        assert file.units == ("K",) * 4
    assert info(saver)["georeference"] == {
        "crs": "EPSG:4326",
        "is_crs_assumed": True,
        "epsg": 4326,
        "transform": [1, 0, -0.5, 0, -1, 2.5],
    }


def test_rioxarrays_lists_follow_the_bands(saver, root):
    array = rasters.raster(values=np.ones((3, 2, 2), "u1"))
    del array.attrs["scale_factor"]
    array.attrs |= {"long_name": ["B2", "B3", "B4"], "scales": [1.0, 2.0, 3.0]}
    rasters.store(root / "g", array)
    with geotiff(saver, "g/v/band_2+0") as file:
        assert (file.descriptions, file.scales) == (("B4", "B2"), (3, 1))


@pytest.mark.parametrize("dtype", ["bool", "i1", "u4", "i8", "f2", "c8"])
def test_each_type_of_number_keeps_its_values(saver, root, dtype):
    values = np.arange(-3, 3).reshape(2, 3).astype(dtype)
    stated = {"proj:code": "EPSG:32633", "spatial:bbox": [0, 0, 30, 40]}
    zarr.create_array(root / "a", data=values, attributes=stated)
    with geotiff(saver, "a") as file:
        np.testing.assert_array_equal(file.read(1), values)
        assert file.transform == Affine(10, 0, 0, 0, -20, 40)


def test_overviews_are_the_right_way_up_and_no_size_needs_a_chunk(saver, root):
    values = np.broadcast_to(np.arange(1200, dtype="f4")[:, None], (2, 1200, 40))
    array = xr.DataArray(
        values, {"lat": np.arange(1200) / 100, "lon": np.arange(40) / 100}, ("time", "lat", "lon")
    )
    rasters.store(root / "g", array)
    for name in ("lat", "lon", "v"):
        (root / "g" / name / "c").rename(root / f"{name}.hidden")
    sizes = {
        name: saver.node(f"g/v/{name}").content().size for name in ("data.geo.tif", "info.json")
    }
    assert "data.geo.tif" in saver.names("g/v")
    for name in ("lat", "lon", "v"):
        (root / f"{name}.hidden").rename(root / "g" / name / "c")
    assert sizes == {name: len(saver.read(f"g/v/{name}")) for name in sizes}
    with geotiff(saver) as file:
        assert file.overviews(2) == [2, 4]
        coarse = file.read(2, out_shape=(300, 10))
    np.testing.assert_array_equal(coarse[:, 0], np.arange(300)[::-1] * 4 + 1.5)


def test_a_grid_past_180_degrees_is_brought_west(saver, root):
    rasters.store(root / "g", rasters.in_degrees(Affine(15, 0, -7.5, 0, 10, -65)))
    lefts = {"": -7.5, "at_lon_270to300": -97.5, "at_lon_-15to0": -22.5, "at_lon_-180to170": -187.5}
    for view, left in lefts.items():
        with geotiff(saver, f"g/v/{view}") as file:
            assert (file.bounds.left, file.res) == (left, (15, 10)), view


GEOSTATIONARY = {
    "grid_mapping_name": "geostationary",
    "perspective_point_height": 35786023.0,
    "longitude_of_projection_origin": -75.0,
    "sweep_angle_axis": "x",
    "earth_radius": 6378137.0,
}
ONE_PARALLEL = {
    "grid_mapping_name": "lambert_conformal_conic",
    "standard_parallel": 25.0,
    "longitude_of_central_meridian": 265.0,
    "latitude_of_projection_origin": 40.0,
    "false_easting": 5.0,
    "earth_radius": 6371229.0,
}
ROTATED_POLE = {
    "grid_mapping_name": "rotated_latitude_longitude",
    "earth_radius": 6371229.0,
    "grid_north_pole_latitude": 39.25,
    "grid_north_pole_longitude": -162.0,
}


@pytest.mark.parametrize(
    ("mapping", "unit", "factor", "meant"),
    [
        (GEOSTATIONARY, "rad", 35786023, "geos +h=35786023 +lon_0=-75 +sweep=x +R=6378137"),
        (ONE_PARALLEL, "km", 1000, "lcc +lat_1=25 +lat_0=40 +lon_0=-95 +x_0=5000 +R=6371229"),
        (ROTATED_POLE, "degrees", 1, "ob_tran +o_proj=longlat +o_lat_p=39.25 +lon_0=18 +R=6371229"),
    ],
    ids=["geostationary", "kilometres", "rotated pole"],
)
def test_a_grid_mapping_by_parameters(saver, root, mapping, unit, factor, meant):
    along = {name: (name, [0.01, 0.02], {"units": unit, "axis": name.upper()}) for name in "yx"}
    array = xr.DataArray(np.eye(2), along | {"m": ((), 0, mapping)}, ("y", "x"))
    rasters.store(root / "g", array.assign_attrs(grid_mapping="m: x y"))
    with geotiff(saver) as file:
        found = pyproj.Transformer.from_crs(file.crs, 4326, always_xy=True).transform(
            *file.xy(0, 0)
        )
    right = pyproj.Transformer.from_crs(f"+proj={meant}", 4326, always_xy=True)
    np.testing.assert_allclose(found, right.transform(0.01 * factor, 0.02 * factor), atol=1e-9)


def test_each_level_of_a_geozarr_pyramid_has_its_own_transform(saver, root):
    levels = [{"asset": str(n), "spatial:transform": (UTM @ Affine.scale(n))[:6]} for n in (1, 2)]
    stated = {"proj:code": "EPSG:32633", "multiscales": {"layout": levels}}
    zarr.create_group(root / "p", attributes=stated | {"spatial:dimensions": ["y", "x"]})
    rasters.store_with(root / "p/2", UTM @ Affine.scale(2), {})
    with geotiff(saver, "p/2/v") as file:
        assert rasters.misplacement(file).max() < 1e-9


def test_the_centres_of_a_rotated_grid_win_over_a_stale_transform(saver, root):
    rasters.store(root / "g", rasters.raster(UTM @ Affine.rotation(30))[:, 3:, 5::2])
    with geotiff(saver) as file:
        assert rasters.misplacement(file).max() < 1e-6


def curvilinear():
    x, y = rasters.centres(DEGREES)
    along = {"nav_lat": (("y", "x"), y + x / 50, {"units": "degrees_north"})}
    along |= {"nav_lon": (("y", "x"), x, {"units": "degrees_east"}), "x": x[0], "y": y[:, 0]}
    return xr.DataArray(x, along, ("y", "x")).rio.write_crs(4326)


@pytest.mark.parametrize(
    ("make", "view", "reason"),
    [
        (rasters.raster, "x_0+1+5", "positions along x are not evenly spaced"),
        (rasters.raster, "project_x_max", "merged"),
        (curvilinear, "", "a latitude and a longitude of its own"),
        (lambda: rasters.in_degrees(DEGREES)[:, :1], "", "one position"),
        (lambda: rasters.raster().drop_vars("spatial_ref"), "", "out of reach"),
    ],
)
def test_what_is_no_grid_gets_no_file(saver, root, make, view, reason):
    rasters.store(root / "g", make())
    assert "data.geo.tif" not in saver.names(f"g/v/{view}")
    assert reason in info(saver, f"g/v/{view}")["not_offered"]["data.geo.tif"]["reason"]
    with pytest.raises(NoSuchPathError, match=reason):
        saver.node(f"g/v/{view}/data.geo.tif")


def test_uneven_coordinates_fail_the_read_unless_the_view_is_even(saver, root):
    rasters.store(root / "g", rasters.in_degrees(DEGREES).isel(lat=[0, 1, 2, 3, 7]))
    with pytest.raises(MetadataError, match="along lat are not evenly spaced"):
        saver.read("g/v/data.geo.tif")
    facts = info(saver)
    assert "data.geo.tif" in facts["not_offered"].keys() - set(facts["formats"])
    with geotiff(saver, "g/v/lat_1-4") as file:
        assert rasters.misplacement(file, degrees=True).max() < 1e-9


def test_bands_say_what_their_codes_mean(saver, root):
    legend = {"flag_values": [1, 2], "flag_meanings": "water <snow>"}
    rasters.store(root / "g", rasters.raster(values=np.ones((2, 1, 1), "u1")).assign_attrs(legend))
    with geotiff(saver) as file:
        assert file.tags(2) == legend | {"flag_values": "{1,2}"}


def test_coordinates_with_no_unit_have_that_of_the_crs(saver, root):
    rasters.store(root / "g", rasters.raster())
    assert saver.load("g/v/at_x_500.03to500.09km")[0, 0].tolist() == [500_045, 500_075]


def test_attributes_of_the_array_itself(saver, root):
    stated = {"crs": "+a=6371007.181 +b=6371007.181 +proj=sinu", "transform": [*UTM]}
    rasters.store_with(root / "g", UTM, stated)
    with geotiff(saver, "g/v/x_3-9") as file:
        assert rasters.misplacement(file).max() < 1e-9
        assert file.crs.to_dict()["proj"] == "sinu"


def test_an_image_is_no_map(saver, root):
    zarr.create_array(root / "a", data=np.eye(3), attributes={"transform": [1, 0, 0, 0, 1, 0]})
    assert "geo" not in json.dumps(info(saver, "a")).replace(str(root), "")
