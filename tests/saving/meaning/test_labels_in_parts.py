"""Labels for a crop or for one time point, in their place in the whole label image."""

import io

import numpy as np
import pytest
import tifffile
import zarr

from fsmount.errors import RefusedSaveError
from fsmount.saving.destinations.base import NotAnArrayError
from fsmount.store.errors import ConflictError
from fsmount.store.writing import designs
from tests.support import volumes
from tests.support.saving import noise
from tests.support.staging import as_imagej_tiff, as_npy, as_tiff

SHAPE = (3, 2, 5, 20, 32)


@pytest.fixture(autouse=True)
def images(root):
    volumes.ome_image(root / "a", [noise(SHAPE), noise((3, 2, 5, 10, 16))], "tczyx", chunk=16)
    volumes.ome_image(root / "b", volumes.pyramid_of(noise(SHAPE[2:])), chunk=16)


def test_parts_saved_through_views_add_up(saver, root):
    expected = np.zeros((3, 1, 5, 20, 32), "u2")
    parts = {
        "t_1/y_4-10": (np.s_[1, 0, :, 4:10], "u1"),
        "c_1/t_2": (np.s_[2, 0], "u2"),
        "t_0/z_3/x_8-20_step3/flip_y": (np.s_[0, 0, 3, ::-1, 8:20:3], "f4"),
        "t_1-2/c_0/z_1+4/y_8-12": (np.s_[1, 0, [1, 4], 8:12], "i8"),
    }
    for seed, (view, (place, dtype)) in enumerate(parts.items()):
        expected[place] = labels = noise(expected[place].shape, seed, dtype)
        assert "labels" in saver.names(f"a/{view}")
        saver.save(f"a/{view}/labels/cells.tif", as_tiff(labels))
        assert saver.names(f"a/{view}/labels") == ["cells", "cells.tif"]
        shown = tifffile.imread(io.BytesIO(saver.read(f"a/{view}/labels/cells.tif")))
        np.testing.assert_array_equal(shown, labels)
    group = zarr.open_group(root / "a/labels", mode="r")
    assert group.attrs["ome"]["labels"] == ["cells"]
    np.testing.assert_array_equal(group["cells/0"][...], expected)
    halved = volumes.pyramid_of(expected[1, 0], "mode")[1]
    np.testing.assert_array_equal(group["cells/1"][1, 0], halved)
    whole = tifffile.imread(io.BytesIO(saver.read("a/labels/cells.tif")))
    np.testing.assert_array_equal(whole, expected[:, 0])
    assert saver.node("a/labels/cells.tif").output_key == "a/labels/cells"
    assert saver.node("a/t_1/labels/cells.tif").output_key is None


def test_a_transposed_view_and_wide_labels(saver):
    labels = noise((32, 6), dtype="i8") << 40
    saver.save("b/z_2/y_0-6/transpose_x+y/labels/cells.npy", as_npy(labels))
    np.testing.assert_array_equal(saver.load("b/labels/cells")[2, :6], labels.T)
    assert "labels" not in saver.names("b/bin_2") + saver.names("b/z_1+1")


def test_one_time_point_does_not_change_labels_that_hold_for_all(saver):
    saver.save("a/labels/cells.npy", as_npy(labels := noise(SHAPE[2:])))
    with pytest.raises(RefusedSaveError, match="every time point"):
        saver.save("a/t_1/labels/cells.npy", as_npy(labels + 1))
    saver.save("a/z_0/labels/cells.npy", as_npy(labels[1]))
    np.testing.assert_array_equal(saver.load("a/labels/cells")[0, 0], labels[[1, 1, 2, 3, 4]])


def test_a_crop_lands_where_its_origin_says(saver):
    expected = np.zeros(SHAPE[2:], "u2")
    crops = {"y_10-20/x_16-32": np.s_[:, 10:, 16:], "z_1-3/x_2-6": np.s_[1:3, :, 2:6]}
    for view, place in crops.items():
        saver.save("b/labels/cells.tif", saver.read(f"b/{view}/data.tif"))
        expected[place] = saver.load("b")[place]
        np.testing.assert_array_equal(saver.load("b/labels/cells"), expected)


@pytest.mark.parametrize(
    "file",
    [
        as_imagej_tiff(noise((5, 10, 16)), "ZYX", 0.5),
        as_imagej_tiff(noise((2, 4, 4)), "ZYX", 0.5, xorigin=-3, spacing=1),
        as_imagej_tiff(noise((5, 4, 4)), "ZYX", 0.5, xorigin=-30),
        as_imagej_tiff(noise((5, 4, 4)), "ZYX", 0.5, xorigin=-2.5),
        as_imagej_tiff(noise((5, 4, 4)), "ZYX", 0.4, xorigin=-5),
        as_tiff(noise(SHAPE[2:]) / 7),
    ],
    ids=["a level's shape", "no z", "outside", "between pixels", "other pixels", "fractions"],
)
def test_what_does_not_say_where_it_lies_is_no_label_image(saver, root, file):
    with pytest.raises(NotAnArrayError):
        saver.save("b/labels/cells.tif", file)
    assert not (root / "b/labels").exists()
    saver.save("b/labels/cells.tif", as_tiff(noise(SHAPE[2:])))
    with pytest.raises(RefusedSaveError) as refusal:
        saver.save("b/labels/cells.tif", file)
    assert not isinstance(refusal.value, NotAnArrayError)


def test_a_mask_can_be_given_further_labels(saver):
    saver.save("b/labels/cells.npy", as_npy(np.ones(SHAPE[2:], bool)))
    saver.save("b/z_1/labels/cells.npy", as_npy(np.full(SHAPE[3:], 2)))
    assert np.load(io.BytesIO(saver.read("b/labels/cells.npy")))[:3, 0, 0].tolist() == [1, 2, 1]


def test_a_part_that_set_out_to_create_the_labels_never_replaces_them(saver, monkeypatch):
    labels, design = noise(SHAPE[2:]), designs.label_image

    def overtaken(*arguments):
        monkeypatch.undo()
        saver.save("b/z_0/labels/cells.npy", as_npy(labels[0]))
        return design(*arguments)

    monkeypatch.setattr(designs, "label_image", overtaken)
    with pytest.raises(ConflictError):
        saver.save("b/z_1/labels/cells.npy", as_npy(labels[1]))
    saver.save("b/z_1/labels/cells.npy", as_npy(labels[1]))
    np.testing.assert_array_equal(saver.load("b/labels/cells")[:2], labels[:2])
