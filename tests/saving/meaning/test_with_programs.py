"""Real programs save through a mount, and another mount and the usual readers find it all."""

import json
import os

import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from PIL import Image

from tests.support import volumes
from tests.support.places import everywhere
from tests.support.programs.bioformats import bfconvert
from tests.support.programs.desktop_imagej import run_macro
from tests.support.programs.ome_zarr_py import read_with_ome_zarr
from tests.support.saving import noise, shell

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")
STACK = noise((5, 40, 50))


@pytest.fixture
def copied(lab, tmp_path):
    """ome-zarr-py reads a bucket only through s3fs, so it is given a copy of the objects."""

    def copy(name):
        if isinstance(store := lab.store(name), os.PathLike):
            return store
        for entry in store.store.list().collect():
            (path := tmp_path / "copy" / entry["path"]).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(store.store.get(entry["path"]).bytes())
        return tmp_path / "copy"

    return copy


@everywhere
def test_desktop_imagej_finds_its_overlay_and_pixel_size_again(lab, tmp_path):
    volumes.ome_image(lab.store("a"), volumes.pyramid_of(STACK), chunk=32)
    crop = "a/y_8-40/data.tif"
    run_macro(
        f"""
        open("{lab / crop}");
        for (i = 0; i < 13; i++) {{ makeOval(i, 2 * i, 5, 6); Overlay.addSelection; }}
        makeRectangle(3, 4, 5, 6);
        setPixel(1, 2, 40000);
        run("Properties...", "pixel_width=0.3 pixel_height=0.3 voxel_depth=2");
        run("Save");
        saveAs("Tiff", "{lab / "copy.tif"}");
        close();
        """,
        tmp_path,
    )
    said = run_macro(
        f"""
        paths = newArray("{lab.later / crop}", "{lab.later / "copy.tif"}");
        for (i = 0; i < paths.length; i++) {{
            open(paths[i]);
            getVoxelSize(width, height, depth, unit);
            getSelectionBounds(x, y, w, h);
            say("" + Overlay.size + " " + width + " " + depth + " " + y + " " + getPixel(1, 2));
            close();
        }}
        """,
        tmp_path,
    )
    assert said == ["13 0.3 2 4 40000"] * 2
    facts = lab.info("a")
    assert (facts["scale"], facts["origin"]) == ([2, 0.3, 0.3], [0, 0, 0])
    assert lab.group("a")["0"][0, 10, 1] == 40000


@everywhere
def test_bfconvert_stores_the_z_step_and_an_image_for_each_position(lab, tmp_path, copied):
    stacks = [noise((2, 4, 40, 50), seed) for seed in range(3)]
    with tifffile.TiffWriter(tmp_path / "in.ome.tif") as tiff:
        for number, stack in enumerate(stacks):
            sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2}
            place = {"PositionX": [100.0 * number] * 8, "PositionXUnit": ["\xb5m"] * 8}
            names = {"axes": "CZYX", "Channel": {"Name": ["DAPI", "GFP"]}}
            tiff.write(stack, photometric="minisblack", metadata=sizes | names | {"Plane": place})
    zarr.create_group(lab.store())
    bfconvert(tmp_path / "in.ome.tif", lab / "one.ome.tif", "-series", "1")
    bfconvert(tmp_path / "in.ome.tif", lab / "all.ome.tif")
    for path, number in {"one": 1, "all/0": 0, "all/1": 1, "all/2": 2}.items():
        facts = lab.info(path)
        assert (facts["axes"], facts["scale"]) == ([*"czyx"], [1, 2, 0.5, 0.5])
        assert (facts["units"][1], facts["origin"][3]) == ("micrometer", 100 * number)
        np.testing.assert_array_equal(lab.group(path)["0"][...], stacks[number])
    assert read_with_ome_zarr(copied("one"))[0].metadata["channel_names"] == ["DAPI", "GFP"]
    with tifffile.TiffFile(lab.later / "all.ome.tif") as tiff:
        assert "OME Bio-Formats" in tiff.ome_metadata
        np.testing.assert_array_equal([series.asarray() for series in tiff.series], stacks)


def test_bfconvert_saves_over_an_image_and_a_plane_at_a_time(lab, tmp_path):
    volumes.ome_image(lab.store("a"), volumes.pyramid_of(STACK * 0), chunk=32)
    sizes = {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2}
    tifffile.imwrite(tmp_path / "in.ome.tif", STACK, metadata=sizes)
    for name in ("a/data.ome.tif", "b.tif"):
        bfconvert(tmp_path / "in.ome.tif", lab / name)
        np.testing.assert_array_equal(lab.group(name[0])["0"][...], STACK)
    assert lab.info("a")["scale"] == [2, 0.5, 0.5]


@everywhere
@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_py_reads_a_new_image_and_the_labels_of_a_crop(lab, copied, version):
    zarr.create_group(lab.store(), zarr_format=version)
    values, cells = noise((2, 300, 280)), noise((2, 9, 280), dtype="u1")
    stated = {"axes": "ZYX", "unit": "um", "spacing": 2, "yorigin": -200}
    tifffile.imwrite(lab / "a.tif", values, imagej=True, resolution=(2, 2), metadata=stated)
    assert "labels" in os.listdir(lab / "a/y_20-29")
    tifffile.imwrite(lab / "a/y_20-29/labels/cells.tif", cells)
    np.testing.assert_array_equal(tifffile.imread(lab.later / "a/y_20-29/labels/cells.tif"), cells)
    image, labels = read_with_ome_zarr(copied("a"))
    for level, expected in zip(image.data, volumes.pyramid_of(values)[:2], strict=True):
        np.testing.assert_array_equal(level, expected)
    scale, translation = image.metadata["coordinateTransformations"][0]
    assert (scale["scale"], translation["translation"]) == ([2, 0.5, 0.5], [0, 100, 0])
    np.testing.assert_array_equal(labels.data[0], np.pad(cells, [(0, 0), (20, 271), (0, 0)]))


@everywhere
def test_a_script_run_again_leaves_its_latest_result(lab, tmp_path):
    zarr.create_group(lab.store())
    runs = [
        (STACK, 0.5),
        (STACK / np.float32(7), 0.5),
        (STACK[:2, :9], 0.5),
        (STACK[2:4, :9], 0.25),
    ]
    for values, size in runs:
        stated = {"resolution": (1 / size,) * 2, "metadata": {"axes": "ZYX", "unit": "um"}}
        for path in (lab / "result.tif", tmp_path / "result.tif"):
            tifffile.imwrite(path, values, imagej=True, **stated)
        np.save(lab / "table.npy", values[0])
        facts = json.loads((lab / "result/info.json").read_text())
        assert (facts["dtype"], facts["scale"][-1]) == (values.dtype.name, size)
        np.testing.assert_array_equal(lab.group()["result/0"][...], values)
        np.testing.assert_array_equal(lab.group()["table"][...], values[0])
    assert {"result.tif", "table.npy"} <= set(os.listdir(lab.later))
    assert (lab.later / "result.tif").read_bytes() == (tmp_path / "result.tif").read_bytes()


@everywhere
def test_mv_of_two_files_with_one_stem_loses_neither(lab, tmp_path):
    zarr.create_group(lab.store())
    np.save(tmp_path / "scan.npy", STACK)
    tifffile.imwrite(tmp_path / "scan.tif", STACK + 1)
    moved = shell('cd "$1" && mv scan.npy scan.tif "$2"', tmp_path, lab / "", check=False)
    assert "scan.tif" in moved.stderr
    with pytest.raises(FileExistsError):
        tifffile.imwrite(lab / "scan.tif", STACK + 1)
    np.testing.assert_array_equal(np.load(lab.later / "scan.npy"), STACK)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "scan.tif"), STACK + 1)


@everywhere
def test_xarray_opens_its_group_after_numpy_and_gdal_have_saved_there(lab):
    lat = "lat", np.arange(40.0), {"units": "degrees_north"}
    lon = "lon", np.arange(50.0), {"units": "degrees_east"}
    sst = ("time", "lat", "lon"), STACK.astype("f4")
    xr.Dataset({"sst": sst}, {"lat": lat, "lon": lon}).to_zarr(lab.store())
    np.save(lab / "clim.npy", STACK.mean(0))
    sparse = "gdal_translate -q -co SPARSE_OK=TRUE -co COMPRESS=DEFLATE"
    for target in ("first.tif", "sst/time_4/data.tif"):
        shell(f'{sparse} "$1" "$2"', lab / "sst/time_0/data.nc", lab / target)
    dataset = xr.open_zarr(lab.store())
    assert dataset.clim.dims == dataset["first"].dims == ("lat", "lon")
    np.testing.assert_array_equal(dataset.clim, STACK.mean(0))
    np.testing.assert_array_equal(dataset["first"], STACK[0])
    np.testing.assert_array_equal(dataset.sst[4], STACK[0])


def test_pillow_saves_a_picture_that_is_upside_down(lab):
    zarr.create_array(lab.store("a"), data=STACK[0] * 0)
    for name in ("a/data.tif", "b.tif"):
        Image.fromarray(STACK[0]).save(lab / name, tiffinfo={274: 3})
    for path in ("a", "b/0"):
        np.testing.assert_array_equal(zarr.open_array(lab.store(path))[...], STACK[0, ::-1, ::-1])
