"""Formats that know only positive pixel sizes give a flipped view the extent of its source."""

import io
import struct

import pytest
import tifffile

import fsmount
from tests.support import volumes
from tests.support.staging import Saver, as_imagej_tiff

VALUES = volumes.noise((8, 6), "uint16")
PLACED = {"y": (0.5, "micrometer", 20), "x": (0.5, "micrometer", 10)}


@pytest.fixture
def saver(engine, tmp_path):
    shift = [{"type": "translation", "translation": [20, 10]}]
    volumes.ome_image(tmp_path / "a", [VALUES], "yx", coordinateTransformations=shift)
    return Saver(tmp_path, engine)


@pytest.mark.parametrize(("view", "lowest"), [("flip_y", 20), ("y_2-7/flip_y", 21)])
def test_headers_state_the_lowest_position(saver, view, lowest):
    imagej, ome, mrc = (saver.read(f"a/{view}/data.{end}") for end in ("tif", "ome.tif", "mrc"))
    assert tifffile.TiffFile(io.BytesIO(imagej)).imagej_metadata["yorigin"] == -lowest / 0.5
    assert f' Y="{lowest}.0"' in tifffile.TiffFile(io.BytesIO(ome)).ome_metadata
    assert struct.unpack_from("<2f", mrc, 196) == (10e4, lowest * 1e4)


@pytest.mark.parametrize("name", ["data.tif", "data.ome.tif"])
def test_a_save_keeps_the_extent(saver, name):
    data = saver.read(f"a/flip_y/{name}")
    assert saver.save(f"a/flip_y/{name}", data, data) == saver.save(f"a/flip_y/{name}", data) == []
    saver.save(name.replace("data", "new"), data)
    assert saver.axes("new") == saver.axes("a") == PLACED


def test_a_new_origin_is_carried_back(saver):
    moved = as_imagej_tiff(VALUES, "YX", 0.5, yorigin=-60, xorigin=-20)
    saver.save("a/flip_y/data.tif", moved, saver.read("a/flip_y/data.tif"))
    assert saver.axes("a") == PLACED | {"y": (0.5, "micrometer", 30)}


@pytest.mark.parametrize("name", ["b.ome.zarr", "b.n5", "b.precomputed"])
def test_a_copy_keeps_the_extent(saver, tmp_path, name):
    fsmount.copy(fsmount.open(tmp_path / "a", "flip_y"), tmp_path / name)
    scale, _, origin = saver.axes(name)["y"]
    assert origin / scale == 40
