"""Random chains of views on rasters of each convention, with GDAL to say where the pixels lie."""

import json
import random
from types import SimpleNamespace

import pytest
import rasterio
import rasterio.shutil
import xarray as xr
import zarr
from rasterio import Affine

import fsmount
from tests.support import rasters
from tests.support.needs import IS_LONG
from tests.support.rasters import HEIGHT, UTM, WIDTH
from tests.support.unmounted import Tree, new_engine

SOUTH_UP = Affine(10, 0, -2000, 0, 20, 1000)
ROTATED = UTM @ Affine.rotation(25)
GLOBAL = Affine(15, 0, -7.5, 0, 10, -65)
CONE = "+proj=lcc +lat_1=30 +lat_2=60 +lat_0=40 +lon_0=-97 +R=6371229 +units=m"
CRS = {"south_up": CONE, "parameters": CONE, "global": "EPSG:4326", "lon_lat": "EPSG:4326"}
KINDS = [*CRS, "rioxarray", "stale", "rotated", "gdal", "geozarr", "nodes"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("rasters")
    zarr.create_group(root)
    rasters.store(root / "rioxarray", rasters.raster())
    rasters.store(root / "south_up", rasters.raster(SOUTH_UP, CONE), zarr_format=2)
    rasters.store(root / "rotated", rasters.raster(ROTATED))
    rasters.store(root / "stale", rasters.raster().rio.write_transform(UTM @ Affine.scale(3)))
    rasters.store(root / "global", rasters.in_degrees(GLOBAL))
    rasters.store(root / "lon_lat", rasters.in_degrees(GLOBAL, "f4").transpose(..., "lon", "lat"))
    bare = rasters.raster(UTM, CONE)
    for name in ("crs_wkt", "spatial_ref", "GeoTransform"):
        del bare.spatial_ref.attrs[name]
    rasters.store(root / "parameters", bare)
    own = {"proj:code": "EPSG:32633", "spatial:dimensions": ["y", "x"]}
    rasters.store_with(root / "geozarr", UTM, {}, own | {"spatial:transform": UTM[:6]})
    at_centres = (UTM @ Affine.translation(0.5, 0.5))[:6]
    nodes = {"spatial:transform": at_centres, "spatial:registration": "node"}
    rasters.store_with(root / "nodes", UTM, own | nodes)
    with rasters.opened(rasters.as_geotiff(rasters.own_coordinates(UTM))) as file:
        rasterio.shutil.copy(file, root / "v", "Zarr", INTERLEAVE="BAND")
    (root / "v").rename(root / "gdal")
    return root


@pytest.fixture(scope="module")
def tree(root, tmp_path_factory):
    with new_engine(tmp_path_factory.mktemp("state"), memory=1 << 28) as engine:
        yield Tree(root, engine)


def random_chain(generator, names, is_global):
    """Also whether a bin has had a short last block."""
    sizes, steps, is_ragged = dict(zip(names[1:], (HEIGHT, WIDTH), strict=True)), [], False
    order = list(names)
    if is_global and generator.random() < 0.5:
        west, east = generator.randrange(1, 8), generator.randrange(8)
        steps.append(f"at_lon_-{15 * west}to{15 * east}")
        sizes["lon"] = west + east + 1
    for _ in range(generator.randrange(5)):
        if not sizes:
            break
        name = generator.choice([*sizes])
        start, factor = generator.randrange(sizes[name]), generator.randrange(2, 5)
        stop = generator.randrange(start, sizes[name]) + 1
        kind = generator.choice(["crop", "crop", "step", "flip", "bin", "bin", "transpose", "drop"])
        if kind in ("crop", "step"):
            steps.append(f"{name}_{start}-{stop}" + f"_step{factor}" * (kind == "step"))
            sizes[name] = len(range(start, stop, factor if kind == "step" else 1))
        elif kind == "bin":
            steps.append(f"bin_{name}{factor}")
            is_ragged |= sizes[name] % factor > 0
            sizes[name] = -(-sizes[name] // factor)
        elif kind == "drop":
            steps.append(f"{name}_{start}")
            order.remove(name)
            del sizes[name]
        elif kind == "transpose":
            generator.shuffle(order)
            steps.append("transpose_" + "+".join(order))
        else:
            steps.append(f"flip_{name}")
    return steps, is_ragged


def assert_placed(file, kind, is_ragged, path):
    off = rasters.misplacement(file, degrees=CRS.get(kind) == "EPSG:4326")
    # The mean of a short block is off the centre of its pixel, but inside it.
    assert off.max() < (0.5 if is_ragged else 1e-6), path
    assert off[1:-1, 1:-1].max(initial=0) < 1e-6, path


def assert_crs(file, kind):
    meant = rasterio.CRS.from_user_input(CRS.get(kind, "EPSG:32633"))
    assert file.crs.to_dict() == meant.to_dict()


def chains(tree, kind):
    names = json.loads(tree.read(f"{kind}/v/info.json"))["axes"]
    names = ["band", "lat", "lon"] if "lat" in names else names
    for seed in range(400 if IS_LONG else 12):
        generator = random.Random(f"{kind} {seed}")
        yield random_chain(generator, names, "lon" in names)


@pytest.mark.parametrize("kind", KINDS)
def test_gdal_puts_each_pixel_of_a_geotiff_where_it_was(tree, kind):
    for steps, is_ragged in chains(tree, kind):
        path = "/".join([kind, "v", *steps])
        with rasters.opened(tree.read(f"{path}/data.geo.tif")) as file:
            assert_placed(file, kind, is_ragged, path)
            assert_crs(file, kind)
            assert file.transform.a > 0 > file.transform.e, path


@pytest.mark.parametrize("kind", KINDS)
def test_gdal_and_rioxarray_place_netcdf_files(tree, kind, tmp_path):
    is_plain = CRS.get(kind) == "EPSG:4326"
    for number, (steps, is_ragged) in enumerate(chains(tree, kind)):
        path = "/".join([kind, "v", *steps])
        facts = json.loads(tree.read(f"{path}/info.json"))
        # With no CRS, a file has xarray's coordinates, and any order that was asked for.
        is_in_order = facts["axes"] == ["band", "lat", "lon"]
        is_transposed = any(step.startswith("transpose") for step in steps)
        is_usual = (is_in_order or not is_transposed) and min(facts["shape"]) > 1
        # GDAL takes any two coordinates for even, also if one is a short block's.
        is_usual = is_usual and not (is_ragged and min(facts["shape"]) == 2)
        if len(facts["axes"]) < 3 or (is_plain and not is_usual):
            continue
        files = {"data": f"{path}/data.nc"}
        if not is_transposed and (is_in_order or not is_plain):
            files["v"] = "/".join([kind, *steps, "dataset.nc"])
        for name, each in files.items():
            (saved := tmp_path / f"{number}{name}.nc").write_bytes(tree.read(each))
            with rasterio.open(f"netcdf:{saved}:{name}") as file:
                assert_placed(file, kind, is_ragged, each)
                if is_plain:
                    continue
                assert_crs(file, kind)
            with xr.open_dataset(saved, decode_coords="all") as dataset:
                array = dataset[name]
                seen = SimpleNamespace(
                    read=array.to_numpy, transform=array.rio.transform(), crs=array.rio.crs
                )
                assert_placed(seen, kind, is_ragged, each)
                assert_crs(seen, kind)


@pytest.mark.parametrize("format", ["zarr", "ome-zarr", "n5"])
@pytest.mark.parametrize("kind", ["stale", "rotated", "global", "parameters"])
def test_a_copy_keeps_its_place(root, engine, tmp_path, kind, format):
    y, x = ("lat", "lon") if kind == "global" else "yx"
    view = fsmount.open(root, f"{kind}/v/{x}_2-20_step3/flip_{y}")
    levels = {"levels": 2} if format == "ome-zarr" else {}
    fsmount.copy(view, tmp_path / "copy", format=format, **levels)
    copied = Tree(tmp_path / "copy", engine)
    for level in ["", "1/"] if levels else [""]:
        with rasters.opened(copied.read(f"{level}data.geo.tif")) as file:
            assert_placed(file, kind, bool(level), level)
            assert_crs(file, kind)
            assert level or file.shape == (HEIGHT, 6)
