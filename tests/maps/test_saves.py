"""GeoTIFFs that GDAL wrote, saved over maps and as new arrays."""

import json

import numpy as np
import pytest
import rasterio.warp
import xarray as xr
from rasterio import Affine

from fsmount.errors import RefusedSaveError
from fsmount.store.errors import InexactValueError
from tests.support import rasters
from tests.support.needs import IS_LONG
from tests.support.rasters import HEIGHT, UTM
from tests.support.saving import run_python, shell
from tests.support.staging import as_imagej_tiff, as_tiff

GLOBAL = Affine(15, 0, -7.5, 0, 10, -65)
SOUTH_UP = UTM @ Affine.translation(0, HEIGHT) @ Affine.scale(1, -1)
MAPS = {
    "south up": lambda: rasters.raster(SOUTH_UP),
    "rotated": lambda: rasters.raster(UTM @ Affine.rotation(160)),
    "lon, lat": lambda: rasters.in_degrees(GLOBAL).transpose("lon", "band", "lat"),
}
PROJECTIONS = [
    "lcc +lat_1=20 +lat_2=30 +lat_0=3 +lon_0=11 +x_0=1 +y_0=2 +R=6371229",
    "tmerc +lon_0=11 +lat_0=3 +k=0.99 +x_0=100 +y_0=200 +datum=NAD83 +units=us-ft",
    "stere +lon_0=11 +lat_0=-90 +lat_ts=-70 +datum=WGS84",
    "utm +zone=33 +ellps=intl +towgs84=1,2,3",
    "moll +lon_0=11 +datum=WGS84",
    "sinu +lon_0=11 +R=6371007.181",
]
if IS_LONG:
    CENTRED = "laea aeqd cass gnom ortho poly robin somerc"
    PROJECTIONS += [f"{name} +lon_0=11 +lat_0=3 +datum=WGS84" for name in CENTRED.split()]
    PROJECTIONS += [f"{name} +lon_0=11 +lat_ts=20 +datum=WGS84" for name in ("merc", "cea", "eqc")]
    PROJECTIONS += [f"{name} +lat_0=3 +lat_1=20 +lat_2=30 +ellps=GRS80" for name in ("aea", "eqdc")]
    PROJECTIONS += [f"{name} +lat_0=30 +k=0.9 +datum=WGS84" for name in ("stere", "sterea")]
    PROJECTIONS += [f"omerc {o} +lonc=9 +lat_0=3 +alpha=30 +gamma=20" for o in ("", "+no_uoff")]
    PROJECTIONS += ["lcc +lat_0=20 +lat_1=20 +k_0=0.9", "stere +lat_0=90 +k=0.9", "merc +k=0.9"]
    PROJECTIONS += [f"{name} +R_A +lon_0=11" for name in ("mill", "vandg")]  # as GeoTIFF has them
    PROJECTIONS += ["geos +h=35786023 +sweep=x +ellps=GRS80", "tmerc +ellps=clrk80 +pm=paris"]


def negated(data, **changes):
    """As a script would save it again."""
    with rasters.opened(data) as file:
        place = {"transform": file.transform, "crs": file.crs}
        return rasters.as_geotiff(-file.read(), **place | changes)


@pytest.mark.parametrize("name", ["data.geo.tif", "data.tif"])
@pytest.mark.parametrize("kind", MAPS)
def test_a_geotiff_lands_the_right_way_up(saver, root, kind, name):
    rasters.store(root / "g", MAPS[kind]().astype("f4"))
    y, x = ("lat", "lon") if "lat" in kind else "yx"
    views = ["", f"flip_{x}/{y}_2-9_step2", f"{y}_3-4/{x}_5", *["at_lon_-30to45"] * (x == "lon")]
    for number, view in enumerate(views):
        before = saver.load(path := f"g/v/{view}")
        file = negated(saver.read(f"{path}/data.geo.tif"), interleave=["band", "pixel"][number % 2])
        saver.save(f"{path}/{name}", file)
        np.testing.assert_array_equal(saver.load(path), -before, view)


def test_a_tiff_with_no_place_is_taken_to_lie_as_the_file_that_it_replaces(saver, root):
    rasters.store(root / "g", (array := rasters.raster(SOUTH_UP)[2]).astype("f4") * 0)
    saver.save("g/v/data.geo.tif", as_tiff(array.values[::-1].astype("f4")))
    np.testing.assert_array_equal(saver.load("g/v"), array)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"crs": "EPSG:32634"}, "EPSG:32634 against EPSG:32633"),
        ({"crs": "+proj=utm +zone=33 +ellps=clrk66"}, "its CRS is not the view's"),
        ({"transform": UTM @ Affine.translation(0.5, 0)}, "it covers x 500015 to 500735"),
        ({"transform": UTM @ Affine.rotation(1)}, "askew"),
        ({"scales": (2, 3, 4)}, "differ among the bands"),
        ({"descriptions": ("band=1", "a", "b")}, "is its band 1, but the view's band 2"),
    ],
)
def test_a_geotiff_that_means_something_else_is_refused(saver, root, changes, reason):
    rasters.store_with(root / "g", UTM, {"proj:code": "EPSG:32633", "spatial:transform": UTM[:6]})
    with pytest.raises(RefusedSaveError, match=reason):
        saver.save("g/v/data.geo.tif", negated(saver.read("g/v/data.geo.tif"), **changes))


@pytest.mark.parametrize(
    ("values", "scales", "stored"),
    [
        (np.array([261.0, 250.26, np.nan]), None, [22, 1, -9]),
        (np.array([22, 1, -9], "i2"), None, [22, 1, -9]),
        (np.array([2610, 2505, 2500], "i2"), (0.1,), [22, 1, 0]),
    ],
    ids=["floats", "stored numbers", "another scale"],
)
def test_physical_values_are_packed(saver, root, values, scales, stored):
    packed = {"scale_factor": 0.5, "add_offset": 250.0, "_FillValue": -9}
    rasters.store(root / "g", rasters.raster(values=np.zeros((1, 1, 3), "i2")).assign_attrs(packed))
    saver.save("g/v/data.geo.tif", rasters.as_geotiff(values.reshape(1, 1, 3), scales=scales))
    assert saver.load("g/v").ravel().tolist() == stored
    for unfit in (1e6, 245.5):  # the second would be read as missing
        with pytest.raises(InexactValueError, match="does not fit the array's int16"):
            saver.save("g/v/data.geo.tif", rasters.as_geotiff(np.full((1, 1, 3), unfit)))


def test_bands_go_by_their_descriptions(saver, root):
    values = np.arange(3, dtype="u1").reshape(3, 1, 1)
    array = rasters.raster(values=values * 0).assign_attrs(long_name=["blue", "red", "nir"])
    rasters.store(root / "g", array)
    file = rasters.as_geotiff(values, descriptions=("nir", "blue", "red"))
    saver.save("g/v/data.geo.tif", file)
    assert saver.load("g/v").ravel().tolist() == [1, 2, 0]
    saver.save("g/new.tif", file)
    with rasters.opened(saver.read("g/new/d2_1-3/data.geo.tif")) as file:
        assert file.descriptions == ("blue", "red")


def test_bands_take_only_the_dimension_that_they_name(saver, root):
    along = {"time": np.arange(4), "level": [500, 850, 1000]}
    array = rasters.in_degrees(GLOBAL)[0].expand_dims(along).assign_attrs(units="K")
    rasters.store(root / "g", array)
    saver.save("g/times.tif", saver.read("g/v/level_0/time_0-3/data.geo.tif"))
    saver.save("g/levels.tif", saver.read("g/v/time_0/data.geo.tif"))
    dataset = xr.open_zarr(root / "g", consolidated=False)
    assert (dataset.times.dims[0], dataset.levels.dims[0]) == ("times_axis0_3", "level")
    assert dataset.times.units == "K"


def test_another_nodata_value_is_still_missing(saver, root):
    rasters.store(root / "g", rasters.raster(values=np.ones((1, 1, 2), "f4")))
    saver.save("g/v/data.geo.tif", rasters.as_geotiff(np.array([[[5, -99]]], "i2"), nodata=-99))
    np.testing.assert_array_equal(saver.load("g/v"), [[[5, np.nan]]])


def test_codes_outside_the_valid_range_are_nodata_and_outlast_a_save(saver, root):
    array = rasters.raster(values=np.array([[[7, 250, 251, 8]]], "u1"))
    rasters.store(root / "g", array.assign_attrs(valid_range=[0, 100]))
    with rasters.opened(saver.read("g/v/data.geo.tif")) as file:
        assert file.read(1, masked=True).tolist() == [[7, None, None, 8]]
        values = np.array([[[file.nodata, file.nodata, 3, 8]]], "u1")
        saver.save("g/v/data.geo.tif", rasters.as_geotiff(values, nodata=file.nodata))
    assert saver.load("g/v").tolist() == [[[255, 250, 3, 8]]]


@pytest.mark.parametrize("projection", PROJECTIONS)
def test_a_crs_with_no_code_survives_both_ways(saver, tmp_path, projection):
    crs = rasterio.CRS.from_proj4(f"+proj={projection}")
    transform = Affine(30, 0, 500_000, 0, -30, 700_000)
    saver.save("new.tif", rasters.as_geotiff(np.ones((1, 2, 2), "i2"), transform, crs))
    with rasters.opened(served := saver.read("new/data.geo.tif")) as file:
        place = rasterio.warp.transform(file.crs, "EPSG:4326", *zip(file.xy(0, 0), strict=True))
    meant = rasterio.warp.transform(crs, "EPSG:4326", [500_015], [699_985])
    np.testing.assert_allclose(place, meant, rtol=0, atol=1e-9)
    (tmp_path / "data.nc").write_bytes(saver.read("new/data.nc"))
    with rasterio.open(tmp_path / "data.nc") as file:
        place = rasterio.warp.transform(file.crs, "EPSG:4326", *zip(file.xy(0, 0), strict=True))
    np.testing.assert_allclose(place, meant, rtol=0, atol=1e-9)
    saver.save("new/data.geo.tif", negated(served))
    assert saver.load("new").max() == -1


def test_a_new_array_keeps_all_that_a_geotiff_says(saver, root):
    values = np.full((2, 600, 4), 7, "u2")
    values[:, ::2] = 99
    stated = {"nodata": 99, "scales": (0.5, 0.5), "descriptions": ("nir", "a & b")}
    for transform, code in ((UTM, 32633), (SOUTH_UP, 32634)):
        saver.save("new.tif", rasters.as_geotiff(values, transform, f"EPSG:{code}", **stated))
        facts = json.loads(saver.read("new/1/info.json"))["georeference"]
        assert (facts["epsg"], facts["transform"]) == (code, [*(transform @ Affine.scale(2))[:6]])
    assert (saver.load("new/1") == 7).all()
    with rasters.opened(saver.read("new/data.geo.tif")) as file:
        assert {name: getattr(file, name) for name in stated} == stated


def test_a_new_variable_shares_only_a_grid_that_is_its_own(saver, root):
    array = rasters.raster(SOUTH_UP)
    rasters.store(root / "g", array.transpose("band", "x", "y"))
    north_up = saver.read("g/v/data.geo.tif")
    saver.save("g/same.tif", negated(north_up))
    saver.save("g/other.tif", negated(north_up, crs="EPSG:32634"))
    dataset = xr.open_zarr(root / "g", consolidated=False, decode_coords="all")
    assert dataset.same.rio.crs == array.rio.crs
    assert not (dataset.same + dataset.v).any()
    assert "x" not in dataset.other.dims
    for name, code in {"same": 32633, "other": 32634}.items():
        with rasters.opened(saver.read(f"g/{name}/data.geo.tif")) as file:
            assert (file.crs.to_epsg(), file.transform) == (code, UTM)


def test_two_new_variables_on_a_grid_that_the_group_lacked(saver, root):
    rasters.store(root / "g", rasters.raster())
    file = rasters.as_geotiff(np.arange(2 * HEIGHT * 4, dtype="i2").reshape(2, HEIGHT, 4), SOUTH_UP)
    for name in ("first", "second", "first"):
        saver.save(f"g/{name}.tif", file)
    dataset = xr.open_zarr(root / "g", consolidated=False)
    np.testing.assert_array_equal(dataset.first, dataset.second)
    with (
        rasters.opened(saver.read("g/first/data.geo.tif")) as first,
        rasters.opened(saver.read("g/second/data.geo.tif")) as second,
    ):
        assert (second.crs, second.transform) == (first.crs, first.transform)
        np.testing.assert_array_equal(second.read(), first.read())


def test_labels_lie_where_their_map_does(saver):
    values = np.arange(HEIGHT * 4, dtype="u2").reshape(1, HEIGHT, 4)
    saver.save("image.tif", rasters.as_geotiff(values, SOUTH_UP))
    saver.save("image/labels/fields.tif", north_up := saver.read("image/data.geo.tif"))
    np.testing.assert_array_equal(saver.load("image/labels/fields"), values[0])
    with rasters.opened(saver.read("image/labels/fields/data.geo.tif")) as file:
        assert (file.crs.to_epsg(), file.transform) == (32633, UTM)
    with pytest.raises(RefusedSaveError, match="its CRS is not the view's"):
        saver.save("image/labels/other.tif", negated(north_up, crs="EPSG:32634"))


def test_a_new_array_keeps_its_origin(saver):
    file = as_imagej_tiff(np.ones((3, 4), "u1"), "YX", 0.5, xorigin=-400, yorigin=-200)
    saver.save("new.tif", file)
    assert json.loads(saver.read("new/info.json"))["origin"] == [100, 200]


UPDATE = """
import rasterio, sys
with rasterio.open(sys.argv[1], "r+") as file:
    file.write(file.read(1, window=((0, 1), (0, 2))) * 0 - 5, 1, window=((0, 1), (0, 2)))
"""


def test_gdal_on_a_mount(mount, root, tmp_path):
    rasters.store(root / "g", array := rasters.raster(SOUTH_UP))
    mounted = mount(root, "writable")
    for name in ("data.geo.tif", "data.nc"):
        path = mounted / f"g/v/x_0-24_step2/{name}"
        facts = json.loads(shell('gdalinfo -json "$1"', path).stdout)
        assert facts["geoTransform"] == [499_985, 60, 0, 4_600_030, 0, -30]
        assert "UTM zone 33N" in facts["coordinateSystem"]["wkt"]
    path, expected = mounted / "g/v/data.geo.tif", array.values * 2
    shell(
        'gdal_translate -q -scale 0 1 0 2 "$1" "$2" && gdal_translate -q "$2" "$1"',
        path,
        tmp_path / "a.tif",
    )
    result = run_python(UPDATE, path)
    assert result.returncode == 0, result.stderr
    expected[0, -1, :2] = -5
    np.testing.assert_array_equal(np.load(mounted / "g/v/data.npy"), expected)
