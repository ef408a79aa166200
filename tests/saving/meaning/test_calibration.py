"""A pixel size, origin, orientation or place on the map in a file that is saved over data.tif."""

import io
import json

import numpy as np
import pytest
import xarray as xr
import zarr
from PIL import Image

from fsmount.errors import RefusedSaveError
from fsmount.formats.spool import IncompleteError
from tests.support import volumes
from tests.support.saving import noise, shell
from tests.support.staging import as_imagej_tiff, as_npy, as_tiff

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")
VALUES, MICRON = noise((4, 20, 32)), "micrometer"


@pytest.fixture
def image(root, saver):
    """With pixels of 0.5 microns, from 100 along y and 200 along x."""
    shift = [{"type": "translation", "translation": [0, 100, 200]}]
    volumes.ome_image(root / "a", volumes.pyramid_of(VALUES), coordinateTransformations=shift)
    zarr.consolidate_metadata(root)
    saver.save("a/labels/cells.npy", as_npy(VALUES))
    return saver.axes("a")


@pytest.mark.parametrize(
    ("view", "size"),
    [("", 0.3), ("z_1/y_4-9", 0.3), ("flip_x", 0.3), ("1", 0.15)],
)
def test_a_new_pixel_size_reaches_every_level_and_the_labels(saver, root, image, view, size):
    values = saver.load(f"a/{view}")
    saver.save(f"a/{view}/data.tif", as_imagej_tiff(values, "ZYX"[-values.ndim :], 0.3))
    expected = image | {"y": (size, MICRON, 100), "x": (size, MICRON, 200)}
    assert saver.axes("a") == saver.axes("a/labels/cells") == expected
    assert saver.axes("a/2")["x"][0] == saver.axes("a/labels/cells/2")["x"][0] == 4 * size
    for path in ("a", "a/labels/cells"):
        copied = zarr.open_consolidated(root, mode="r")[path].attrs
        assert dict(copied) == dict(zarr.open_group(root / path, mode="r").attrs)


def test_it_is_carried_back_through_steps_and_transposes(saver, image):
    view = "a/z_0-4_step2/x_0-32_step4/transpose_x+y+z"
    sizes = {"axes": "ZYX", "PhysicalSizeZ": 400, "PhysicalSizeZUnit": "nm", "PhysicalSizeX": 7}
    saver.save(f"{view}/data.ome.tif", as_tiff(saver.load(view), ome=True, metadata=sizes))
    assert saver.axes("a") == image | {"z": (3.5, MICRON, 0), "x": (0.1, MICRON, 200)}


@pytest.mark.parametrize("name", ["data.tif", "data.ome.tif", "planes/z2.tif", "y_3-9/flip_x.tif"])
def test_a_file_as_it_was_served_changes_nothing(saver, image, name):
    file = saver.read(f"a/{name}")
    assert saver.save(f"a/{name}", file) == saver.save(f"a/{name}", file, as_read=file) == []


@pytest.mark.parametrize(
    "file",
    [
        as_tiff(VALUES),
        as_tiff(VALUES, resolution=(72, 72), resolutionunit="inch"),
        as_tiff(VALUES, resolution=(10, 10), resolutionunit="centimeter"),
        as_tiff(VALUES, resolution=(20000, 20000), resolutionunit="centimeter"),
        as_imagej_tiff(VALUES, "ZYX"),
        as_imagej_tiff(VALUES, "ZYX", 500, unit="nm"),
        as_imagej_tiff(VALUES, "ZYX", 0.5000001, unit="\\u00B5m"),
    ],
    ids=["bare", "72 dpi", "libvips", "centimetres", "no unit", "nanometres", "rounded"],
)
def test_no_calibration_or_the_same_one_changes_nothing(saver, image, file):
    assert saver.save("a/data.tif", file) == []


def test_a_writer_that_kept_what_it_read_does_not_undo_a_correction(saver, image):
    read = saver.read("a/z_0/data.tif")
    saver.save("a/planes/z1.tif", as_imagej_tiff(VALUES[1], "YX", 0.25, spacing=3))
    saver.save("a/z_0/data.tif", read, as_read=read)
    assert [scale for scale, _, _ in saver.axes("a").values()] == [3, 0.25, 0.25]


def test_only_an_origin_that_was_meant_moves_the_image(saver, image):
    crop, other = "a/x_0-8/data.tif", saver.read("a/x_8-16/data.tif")
    for as_read in (None, saver.read(crop)):
        assert saver.save(crop, other, as_read) == []
    assert saver.save("a/flip_y/data.ome.tif", saver.read("a/data.ome.tif")) == []
    moved = as_imagej_tiff(VALUES[..., 8:16], "ZYX", 0.5, xorigin=-20, yorigin=-200)
    saver.save("a/x_8-16/data.tif", moved, as_read=other)
    assert saver.axes("a") == saver.axes("a/labels/cells") == image | {"x": (0.5, MICRON, 6)}
    saver.save("a/data.tif", as_imagej_tiff(VALUES, "ZYX", 0.5, xorigin=2))
    assert saver.axes("a")["x"] == (0.5, MICRON, -1)


N5_CONVENTIONS = {
    "none": {},
    "resolution": {"resolution": [4, 4, 40], "units": ["nm"] * 3},
    "pixelResolution": {"pixelResolution": {"dimensions": [4, 4, 40], "unit": "nm"}},
    "cosem": {"transform": {"scale": [40, 4, 4], "units": ["nm"] * 3, "axes": ["z", "y", "x"]}},
    "fiji": {
        "pixelWidth": 4,
        "pixelHeight": 4,
        "pixelUnit": "nm",
        "numChannels": 1,
        "numSlices": 4,
    },
}


@pytest.mark.parametrize("kind", ["zarr2", "zarr3", "precomputed", "pyramid", *N5_CONVENTIONS])
def test_each_stored_format_takes_it_in_its_own_way(saver, root, kind):
    if kind in N5_CONVENTIONS:
        volumes.n5(root / "a", VALUES.shape, **N5_CONVENTIONS[kind])
    elif kind == "pyramid":
        volumes.n5(root / "a/s0", VALUES.shape, **N5_CONVENTIONS["pixelResolution"])
        factors = {"downsamplingFactors": [2, 2, 1], **N5_CONVENTIONS["pixelResolution"]}
        volumes.n5(root / "a/s1", (4, 10, 16), **factors)
    elif kind == "precomputed":
        volumes.precomputed(root / "a", (1, *VALUES.shape), "uint16")
    else:
        zarr.create_array(root / "a", data=VALUES, zarr_format=int(kind[-1]))
    saver.save("a/data.tif", as_imagej_tiff(VALUES, "ZYX", 0.25, spacing=2))
    saver.save("b.tif", saver.read("a/data.tif"))
    assert saver.axes("b") == {"z": (2, MICRON, 0), "y": (0.25, MICRON, 0), "x": (0.25, MICRON, 0)}
    np.testing.assert_array_equal(saver.load("a").squeeze(), VALUES)
    if kind == "pyramid":
        assert saver.axes("a/s1")["x"] == (500, "nm", 125)


@pytest.mark.parametrize(
    ("view", "fields", "reason"),
    [
        ("plain", {"xorigin": 5}, "no place for an origin"),
        ("a/z_0+2+3+1", {"spacing": 2}, "not evenly spaced"),
        ("a/axes_t+y+x", {"finterval": 2}, "another role"),
    ],
)
def test_what_has_no_place_is_refused(saver, root, image, view, fields, reason):
    zarr.create_array(root / "plain", data=VALUES)
    before = saver.load(view)
    with pytest.raises(RefusedSaveError, match=reason):
        saver.save(f"{view}/data.tif", as_imagej_tiff(VALUES + 1, "ZYX", 0.5, **fields))
    np.testing.assert_array_equal(saver.load(view), before)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_orientation_is_applied_as_pillow_does(saver, root, orientation):
    file = as_tiff(VALUES[0], extratags=[(274, "H", 1, orientation, True)], metadata=None)
    seen = np.asarray(Image.open(io.BytesIO(file)))
    zarr.create_array(root / "a", data=seen * 0)
    saver.save("a/data.tif", file)
    saver.save("b.tif", file)
    for name in "ab":
        np.testing.assert_array_equal(saver.load(name), seen)


@pytest.fixture
def through_gdal(saver, tmp_path):
    def translate(path, options=""):
        (source := tmp_path / f"in.{path.rpartition('.')[2]}").write_bytes(saver.read(path))
        shell(f'gdal_translate -q {options} "$1" "$2"', source, tmp_path / "out.tif")
        return (tmp_path / "out.tif").read_bytes()

    return translate


def test_a_map_is_turned_to_suit_the_coordinates(saver, root, through_gdal):
    values = VALUES[0].astype("f4")
    lat = "lat", np.arange(20.0), {"units": "degrees_north"}
    lon = "lon", 200 + np.arange(32.0), {"units": "degrees_east"}
    xr.Dataset({"sst": (("lat", "lon"), values)}, {"lat": lat, "lon": lon}).to_zarr(root / "g")
    north_up = through_gdal("g/sst/data.nc")
    np.testing.assert_array_equal(Image.open(io.BytesIO(north_up)), values[::-1])
    elsewhere = through_gdal("g/sst/data.nc", "-a_ullr 0 20 32 0")
    for name, file in {"sst/data": north_up, "copy": north_up, "other": elsewhere}.items():
        saver.save(f"g/{name}.tif", file)
    with pytest.raises(RefusedSaveError, match="it covers x 0 to 32 and y 0 to 20"):
        saver.save("g/sst/data.tif", elsewhere)
    with pytest.raises(RefusedSaveError, match="its coordinate's"):
        saver.save("g/sst/data.tif", as_imagej_tiff(values, "YX", 2))
    dataset = xr.open_zarr(root / "g")
    np.testing.assert_array_equal(dataset.sst, values)
    np.testing.assert_array_equal(dataset["copy"], values)
    assert [dataset[name].dims[0] for name in ("copy", "other")] == ["lat", "other_axis0_20"]


@pytest.mark.parametrize("blank", [0, 7])
@pytest.mark.parametrize(
    "layout", ["-co BLOCKYSIZE=4", "-co TILED=YES -co BLOCKXSIZE=16 -co BLOCKYSIZE=16", "-of COG"]
)
def test_tiles_that_gdal_leaves_out_are_blank(saver, root, through_gdal, layout, blank):
    values = np.full((40, 600), blank, "u2")
    options = f"-co SPARSE_OK=TRUE {layout} " + f"-a_nodata {blank}" * bool(blank)
    zarr.create_array(root / "b", data=values + 1)
    for painted in (blank, 80):
        values[17, 20] = painted
        zarr.create_array(root / str(painted), data=values)
        saver.save("b/data.tif", file := through_gdal(f"{painted}/data.tif", options))
        np.testing.assert_array_equal(saver.load("b"), values)
    for damaged in (file[:-20], file + b"a tile that the directory does not know"):
        with pytest.raises(IncompleteError):
            saver.save("b/data.tif", damaged)
    assert json.loads((root / "b/zarr.json").read_text())["attributes"] == {}


@pytest.mark.parametrize("options", ["", "-co COMPRESS=LZW"])
def test_a_plane_with_the_description_of_its_stack_is_a_plane(saver, image, through_gdal, options):
    file = through_gdal("a/data.tif", options)
    assert b"images=4" in file
    assert saver.save("a/z_2/data.tif", file) == []
    saver.save("b.tif", file)
    for name in ("a/z_2", "b"):
        np.testing.assert_array_equal(saver.load(name), VALUES[0])
    assert saver.axes("b")["x"] == image["x"]
    saver.save("c.tif", as_imagej_tiff(VALUES[0], "YX", 0.325))
    saver.save("d.tif", through_gdal("c.tif", options))
    assert saver.axes("d")["x"][0] == 0.325
