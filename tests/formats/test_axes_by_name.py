"""Axes that are named x, y and z are shown as those, in whichever order they are stored."""

import io
import itertools
import json

import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import fsmount
from tests.support import volumes
from tests.support.format_samples import store, store_ome
from tests.support.needs import IS_LONG
from tests.support.staging import Saver, as_imagej_tiff, as_tiff
from tests.support.unmounted import noise

VOLUME = noise((2, 5, 6))
NANOMETRES = {"z": 28, "y": 12, "x": 11}
ORDERS = [*map("".join, itertools.permutations("zyx"))] if IS_LONG else ["xyz", "yzx"]


def stored_as(order, values=VOLUME):
    return values.transpose([*map("zyx".index, order.lower())])


@pytest.fixture
def saver(tmp_path, engine):
    zarr.create_group(tmp_path / "root")
    return Saver(tmp_path / "root", engine)


@pytest.fixture(params=ORDERS)
def order(request, tmp_path, saver):
    names = request.param
    store_ome(tmp_path / "root/a", [stored_as(names)], names, [[NANOMETRES[n] for n in names]])
    return names


def pixels(saver, path):
    return tifffile.imread(io.BytesIO(saver.read(path)))


def test_every_format_places_them(saver, order, tmp_path):
    for path in ("a/data.tif", "a/data.ome.tif"):
        np.testing.assert_array_equal(pixels(saver, path), VOLUME)
    with tifffile.TiffFile(io.BytesIO(saver.read("a/data.tif"))) as tiff:
        assert tiff.pages.first.resolution == pytest.approx((1 / 0.011, 1 / 0.012))
        assert tiff.imagej_metadata["spacing"] == 0.028
    assert saver.names("a/planes") == ["z0000.tif", "z0001.tif"]
    np.testing.assert_array_equal(pixels(saver, "a/planes/z0001.tif"), VOLUME[1])
    assert Image.open(io.BytesIO(saver.read("a/preview.png"))).size == (6, 5)
    nifti = nibabel.Nifti1Image.from_bytes(saver.read("a/data.nii"))
    np.testing.assert_array_equal(nifti.dataobj, VOLUME.T)
    assert nifti.header.get_zooms() == pytest.approx((0.011, 0.012, 0.028))
    (tmp_path / "a.mrc").write_bytes(saver.read("a/data.mrc"))
    np.testing.assert_array_equal(mrcfile.read(tmp_path / "a.mrc"), VOLUME)
    directions = {"x": "(0.011,0,0)", "y": "(0,0.012,0)", "z": "(0,0,0.028)"}
    assert " ".join(map(directions.get, order[::-1])).encode() in saver.read("a/data.nrrd")
    np.testing.assert_array_equal(saver.load("a"), stored_as(order))


def test_a_transpose_reslices(saver, order):
    for turned in ("yzx", "zxy", order):
        folder = f"a/transpose_{'+'.join(turned)}"
        np.testing.assert_array_equal(pixels(saver, f"{folder}/data.tif"), stored_as(turned))
        cropped = pixels(saver, f"{folder}/{turned[0]}_1/as_float32/data.tif")
        np.testing.assert_array_equal(cropped, stored_as(turned)[1])
    np.testing.assert_array_equal(pixels(saver, "a/y_2/data.tif"), VOLUME[:, 2])


def test_saves_land_by_name(saver, order):
    new = noise(VOLUME.shape, seed=1)
    saver.save("a/data.tif", as_imagej_tiff(new, "ZYX", 0.5, spacing=3))
    saver.save("a/planes/z0000.tif", as_tiff(VOLUME[0]))
    np.testing.assert_array_equal(saver.load("a"), stored_as(order, np.stack([VOLUME[0], new[1]])))
    assert [saver.axes("a")[name][0] for name in "zyx"] == [3000, 500, 500]
    saver.save("a/labels/all.tif", as_imagej_tiff(new, "ZYX"))
    saver.save(
        "a/y_0-2/x_0-2/transpose_z+x+y/labels/all.tif", as_imagej_tiff(VOLUME[:, :2, :2], "ZYX")
    )
    new[:, :2, :2] = VOLUME[:, :2, :2].swapaxes(1, 2)
    np.testing.assert_array_equal(saver.load("a/labels/all"), stored_as(order, new))


@pytest.mark.parametrize(
    ("names", "shown"),
    [
        ("X Y Z", "Z Y X"),
        ("x y depth", "depth y x"),
        ("i j z", "z i j"),
        ("lon lat level", "level lat lon"),
        ("a b c2", "a b c2"),
    ],
)
def test_other_names(saver, tmp_path, names, shown):
    names = names.split()
    store(tmp_path / "root/v", VOLUME, names)
    for name, unit in (("lon", "degrees_east"), ("lat", "degrees_north")):
        if name in names:
            coordinate = np.arange(VOLUME.shape[names.index(name)], dtype=float)
            store(tmp_path / "root" / name, coordinate, [name], attributes={"units": unit})
    expected = VOLUME.transpose([*map(names.index, shown.split())])
    np.testing.assert_array_equal(pixels(saver, "v/data.tif"), expected)


def test_copies_place_them(tmp_path):
    units = {"dimension_units": ["11 nm", "12 nm", "28 nm"]}
    store(tmp_path / "a", VOLUME.T, "XYZ", attributes=units)
    for name in ("b.ome.zarr", "b.n5", "b.precomputed"):
        fsmount.copy(fsmount.open(tmp_path / "a"), tmp_path / name)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "b.ome.zarr/0"), VOLUME)
    np.testing.assert_array_equal(volumes.n5(tmp_path / "b.n5"), VOLUME)
    np.testing.assert_array_equal(volumes.precomputed(tmp_path / "b.precomputed")[0], VOLUME)
    assert json.loads((tmp_path / "b.n5/attributes.json").read_text())["resolution"] == [11, 12, 28]
    fsmount.copy(fsmount.open(tmp_path / "a", "Y_1"), tmp_path / "c.precomputed")
    np.testing.assert_array_equal(
        volumes.precomputed(tmp_path / "c.precomputed")[0], VOLUME[:, 1:2]
    )
