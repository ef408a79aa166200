"""What is listed and advised keeps values and their look, and refusals say where to go."""

import json
import os

import numpy as np
import pytest
import tifffile
import zarr

import fsmount as api
from tests.support import volumes
from tests.support.mounts import fsmount
from tests.support.saving import noise

IMAGE = noise((3, 2, 8, 12))
NUMBERS = IMAGE[:, 0] % 8 + 1


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    for name, first, dtype in [
        ("u8", 86 * 10**16, "u8"),
        ("i4", 2**30, "i4"),
        ("n", 0, "i4"),
    ]:
        zarr.create_array(root / name, data=NUMBERS.astype(dtype) + first, dimension_names=[*"zyx"])
    zarr.create_array(root / "f8", data=NUMBERS / 3, dimension_names=[*"zyx"])
    luts = [np.outer(colour, np.arange(256)).astype("u1") for colour in ([1, 0, 0], [0, 1, 0])]
    shown = {"axes": "ZCYX", "mode": "composite", "Ranges": (0, 1000, 10, 2000), "LUTs": luts}
    tifffile.imwrite(root / "shown.tif", IMAGE, imagej=True, metadata=shown)
    named = {"axes": "ZCYX", "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite(root / "named.ome.tif", IMAGE, metadata=named)
    return root


@pytest.fixture(scope="module")
def mounted(module_mount, source):
    return module_mount(source, "writable", "ttl=0")


@pytest.mark.parametrize("name", ["u8", "i4"])
def test_unmarked_ids_are_never_led_to_a_view_that_merges_them(mounted, name):
    folder = mounted / name
    assert "as_float32" not in os.listdir(folder) + os.listdir(folder / "views")
    assert {"relabel", "float32_if_exact"} < {*os.listdir(folder)}
    refused = json.loads((folder / "info.json").read_text())["not_offered"]
    assert "as_" not in json.dumps(refused)
    for view in (refused["data.tif"]["view"], "views/relabel"):
        np.testing.assert_array_equal(tifffile.imread(folder / view / "data.tif"), NUMBERS)
    with pytest.raises(OSError, match="Input/output"):
        (folder / "float32_if_exact/data.tif").read_bytes()


def test_wide_measurements_keep_their_numbers_and_a_cast_says_what_it_loses(mounted):
    said = fsmount("explain", mounted / "n/data.tif", check=False).stdout
    assert "relabel/data.tif for ids, or exact_float32/data.tif for measurements" in said
    projected = tifffile.imread(mounted / "n/views/project_z_max/float32_if_exact/data.tif")
    np.testing.assert_array_equal(projected, NUMBERS.max(0))
    said = fsmount("explain", mounted / "f8/data.tif", check=False).stdout
    assert "as_float32/data.tif, which rounds values to about 7 digits" in said


def test_explain_follows_a_link(mounted):
    said = fsmount("explain", mounted / "u8/views/relabel").stdout.split()
    assert {"link", str(mounted / "u8/relabel_ids"), "uint8"} < {*said}
    assert said[said.index("ids:") + 1] == "8"


@pytest.mark.parametrize("view", ["c_1", "c_1-2", "c_1/views/project_z_mean"])
def test_one_channel_keeps_its_colour_and_range(mounted, view):
    folder = mounted / "shown.tif.views" / view
    with tifffile.TiffFile(folder / "data.tif") as tiff:
        stated = tiff.imagej_metadata
    assert (stated["min"], stated["max"]) == (10, 2000)
    assert np.reshape(stated["LUTs"], (3, 256))[:, -1].tolist() == [0, 255, 0]
    assert len(json.loads((folder / "info.json").read_text())["channels"]) == 1


def test_each_link_of_an_image_has_a_tiff(mounted):
    views = mounted / "named.ome.tif.views/views"
    assert all((link / "data.tif").exists() for link in views.iterdir() if link.is_symlink())
    mean = tifffile.imread(views / "project_z_mean/data.tif")
    np.testing.assert_array_equal(mean, IMAGE.mean(0).astype("f4"), strict=True)


@pytest.mark.parametrize(
    ("view", "end"),
    [
        ("project_z_mean", 65535),
        ("views/project_z_mean", 65535),
        ("as_float32/bin_2", 65535),
        ("project_z_sum", 3 * 65535),
        ("window_0to9", 255),
    ],
)
def test_a_display_window_spans_what_the_values_can_be(mounted, view, end):
    omero = zarr.open_group(mounted / "named.ome.tif.views" / view / "data.zarr").attrs["omero"]
    assert [(c["window"]["start"], c["window"]["end"]) for c in omero["channels"]] == [(0, end)] * 2


def test_a_destination_in_a_mount_is_refused_with_the_real_place(mounted, source):
    before = {*source.rglob("*")}
    refused = fsmount("copy", mounted / "n/bin_2", mounted / "new/small.zarr", check=False)
    assert refused.returncode
    assert f"write the dataset to {source}/new/small.zarr" in refused.stderr
    with pytest.raises(api.Error, match="a place outside it"):
        api.create(mounted / "n/blank.zarr", 4, "u1")
    assert {*source.rglob("*")} == before
    api.copy(mounted / "n", source / "new/small.zarr")
    np.testing.assert_array_equal(zarr.open_array(source / "new/small.zarr")[...], NUMBERS)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_imagej_shows_one_channel_in_its_colour_and_saves_over_it(mounted, source, imagej, dtype):
    values = (IMAGE % 100).astype(dtype).swapaxes(0, 1)
    group = volumes.ome_image(source / f"green_{dtype}", [values], "czyx")
    channels = [{"color": each, "window": {"start": 5, "end": 90}} for each in ("FF0000", "00FF00")]
    group.attrs["ome"] = {**group.attrs["ome"], "omero": {"channels": channels}}
    file = mounted / f"green_{dtype}/c_1/data.tif"
    np.testing.assert_array_equal(tifffile.imread(file), values[1])
    assert imagej.open(file)["look"] == "00FF00:5.0:90.0"
    imagej.paint(0, 1, 2, 200)
    imagej.save(file)
    values[1, 0, 1, 2] = 200
    np.testing.assert_array_equal(np.load(mounted / f"green_{dtype}/data.npy"), values)
