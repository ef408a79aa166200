"""What a copy keeps beside its values: colours, channels, origins and that it holds labels."""

import io
import json

import numpy as np
import pytest
import tifffile
import zarr

import fsmount
from fsmount.store.arrays import Channel
from tests.support import volumes
from tests.support.staging import Saver, as_imagej_tiff

IMAGE = volumes.noise((3, 8, 6), "uint8")
STAINS = {"DAPI": "0000FF", "GFP": "00FF00", "Cy5": "FF00FF"}
GFP = Channel("GFP", (0, 255, 0), (10, 200))
TABLES = {
    "colors": [{"label-value": 1, "rgba": [255, 0, 0, 255]}],
    "properties": [{"label-value": 1, "kind": "neuron"}],
}


def add_ome(group, **parts):
    group.attrs["ome"] = group.attrs["ome"] | parts


def image(path, colours):
    shift = [{"type": "translation", "translation": [0, 20, 10]}]
    group = volumes.ome_image(path, [IMAGE], "cyx", coordinateTransformations=shift)
    window = {"start": 10, "end": 200}
    channels = [{"label": name, "color": rgb, "window": window} for name, rgb in colours.items()]
    add_ome(group, omero={"channels": channels})


@pytest.fixture
def saver(engine, tmp_path):
    image(tmp_path / "a", STAINS)
    cells = volumes.ome_image(tmp_path / "a/labels/cells", [IMAGE[0]], "yx")
    add_ome(cells, **{"image-label": TABLES | {"source": {"image": "../../"}}})
    return Saver(tmp_path, engine)


@pytest.fixture
def copy(saver, tmp_path):
    def copy(source, view, name):
        fsmount.copy(fsmount.open(tmp_path / source, view), tmp_path / name)
        return saver.node(name).path.array.description

    return copy


def ome(path):
    return zarr.open_group(path).attrs["ome"]


def test_a_picture_with_its_colours_last_stays_in_colour(copy, tmp_path):
    zarr.create_array(tmp_path / "slide", data=IMAGE.transpose(1, 2, 0), dimension_names=[*"yxc"])
    copy("slide", "", "b.ome.zarr")
    colours = [each["color"] for each in ome(tmp_path / "b.ome.zarr")["omero"]["channels"]]
    assert colours == ["FF0000", "00FF00", "0000FF"]


@pytest.mark.parametrize("name", ["b.zarr", "b.n5"])
def test_a_picture_with_its_colours_first_stays_in_colour(saver, copy, tmp_path, name):
    image(tmp_path / "rgb", {"Red": "FF0000", "Green": "00FF00", "Blue": "0000FF"})
    copy("rgb", "", name)
    page = tifffile.TiffFile(io.BytesIO(saver.read(f"{name}/data.ome.tif"))).pages[0]
    assert page.photometric == tifffile.PHOTOMETRIC.RGB


@pytest.mark.parametrize("view", ["labels/cells", "labels/cells/0/x_2-"])
def test_labels_alone_keep_their_tables(copy, tmp_path, view):
    copy("a", view, "b.ome.zarr")
    assert ome(tmp_path / "b.ome.zarr")["image-label"] == TABLES


@pytest.mark.parametrize("name", ["b.ome.zarr", "b.zarr", "b.n5"])
def test_channels_and_labels_are_still_known(copy, name):
    assert copy("a", "c_GFP", name).only_channel == GFP
    assert copy("a", "c_GFP/window_0to100", f"window{name}").only_channel.display_range != (10, 200)
    along = copy("a", "c_GFP+DAPI", f"two{name}").axes[0]
    assert (along.channels[0], along.scale, along.origin) == (GFP, 1, 0)
    assert copy("a", "c_DAPI+Cy5", f"apart{name}").axes[0].scale == 1
    assert copy("a", "labels/cells", f"cells{name}").is_label


def test_plain_zarr_keeps_an_origin_that_a_save_can_change(saver, copy):
    assert [axis.origin for axis in copy("a", "c_0/x_2-/flip_y", "b.zarr").axes] == [20, 11]
    moved = as_imagej_tiff(IMAGE[0, :, 2:], "YX", 0.5, yorigin=-2, xorigin=-4)
    saver.save("b.zarr/data.tif", moved, saver.read("b.zarr/data.tif"))
    assert [origin for *_, origin in saver.axes("b.zarr").values()] == [1, 2]


def test_plain_zarr_keeps_a_scale_with_no_unit_but_not_a_count_of_pixels(copy, tmp_path):
    zarr.create_array(
        tmp_path / "bare", data=IMAGE, attributes={"dimension_units": [None, "2", "3"]}
    )
    found = copy("bare", "x_2-", "b.zarr").axes
    assert [(axis.scale, axis.origin) for axis in found] == [(1, 0), (2, 0), (3, 6)]
    zarr.create_array(tmp_path / "plain", data=IMAGE)
    copy("plain", "x_2-/flip_y/bin_2", "c.zarr")
    assert not zarr.open_array(tmp_path / "c.zarr").attrs


def test_even_coordinates_calibrate_a_copy(saver, copy, tmp_path):
    group = zarr.create_group(tmp_path / "set")
    group.create_array("v", data=IMAGE, dimension_names=[*"zyx"])
    steps = {"z": [0, 1, 5], "y": 20 + 0.1 * np.arange(8), "x": 10 + 0.25 * np.arange(6)}
    for name, values in steps.items():
        data = np.array(values, "f4")
        group.create_array(name, data=data, dimension_names=[name], attributes={"units": "um"})
    (note,) = json.loads(saver.read("set/v/info.json"))["notes"]
    assert "along z, y, x" in note
    copy("set", "v/x_2-", "b.ome.zarr")
    found = [*saver.axes("b.ome.zarr").values()]
    assert found == [(1, None, 0), (0.1, "micrometer", 20), (0.25, "micrometer", 10.5)]


def test_numbers_name_channels(saver, tmp_path):
    image(tmp_path / "numbered", dict.fromkeys((405, 488.0, 561), "FFFFFF"))
    np.testing.assert_array_equal(fsmount.open(tmp_path / "numbered", "c_488"), IMAGE[1])
