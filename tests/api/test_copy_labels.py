"""A copy of an image, or of a view of one, takes the labels under it along."""

import shutil

import numpy as np
import pytest
import zarr

import fsmount
from tests.support import volumes

IMAGE = volumes.noise((2, 4, 8, 12), "uint16")
COARSE = volumes.noise((2, 4, 6), "uint32", seed=1)
CELLS = COARSE.repeat(2, 0).repeat(2, 1).repeat(2, 2)
COLOURS = [{"label-value": 1, "rgba": [255, 0, 0, 255]}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The same labels without a channel axis, with one of size 1, and at half the resolution."""
    path = tmp_path_factory.mktemp("labelled") / "a.ome.zarr"
    volumes.ome_image(path, [IMAGE, IMAGE[..., ::2, ::2].copy()], "czyx", version=2, chunk=8)
    zarr.create_group(path / "labels", zarr_format=2, attributes={"labels": ["cells", "in/flat"]})
    cells = volumes.ome_image(path / "labels/cells", [CELLS], version=2, chunk=8)
    cells.attrs["image-label"] = {"version": "0.4", "colors": COLOURS}
    volumes.ome_image(path / "labels/in/flat", [CELLS[None]], "czyx", version=2, chunk=8)
    volumes.ome_image(path / "labels/coarse", [COARSE], version=2, scales=[[2, 1, 1]], chunk=8)
    return path


def stored(path):
    return zarr.open_array(path / "0")[...]


def test_ome_zarr_py_finds_them(source, tmp_path):
    copy = tmp_path / "b.ome.zarr"
    fsmount.copy(fsmount.open(source), copy, levels=2, chunks=(1, 4, 4, 4), shards=(2, 4, 8, 8))
    reader, io = (pytest.importorskip(f"ome_zarr.{name}") for name in ("reader", "io"))
    nodes = {node.zarr.basename(): node for node in reader.Reader(io.parse_url(copy))()}
    np.testing.assert_array_equal(nodes["cells"].data[0], CELLS)
    np.testing.assert_array_equal(nodes["cells"].data[1], CELLS[:, ::2, ::2])
    np.testing.assert_array_equal(nodes["flat"].data[0], CELLS[None])
    np.testing.assert_array_equal(nodes["coarse"].data[0], COARSE)
    assert zarr.open_group(copy / "labels/cells").attrs["ome"]["image-label"]["colors"] == COLOURS


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ("c_1/z_1/x_3-9/flip_y/as_float32", CELLS[1, ::-1, 3:9]),
        ("project_c_max/bin_2/transpose_x+z+y", COARSE),
        ("1/c_0/y_1-", CELLS[:, 2::2, ::2]),
    ],
)
def test_they_follow_views(source, tmp_path, view, expected):
    copy = tmp_path / "b.ome.zarr"
    fsmount.copy(fsmount.open(source, view), copy)
    image = zarr.open_group(copy).attrs["ome"]["multiscales"][0]["datasets"]
    for name in ("cells", "in/flat", "coarse"):
        np.testing.assert_array_equal(stored(copy / "labels" / name), expected)
        ome = zarr.open_group(copy / "labels" / name).attrs["ome"]
        assert ome["multiscales"][0]["datasets"] == image


@pytest.mark.parametrize(
    ("view", "name", "reason"),
    [("project_z_max", "b.ome.zarr", "projects along z"), ("", "b.n5", "only OME-Zarr")],
)
def test_labels_that_are_left_behind_are_named(source, tmp_path, caplog, view, name, reason):
    fsmount.copy(fsmount.open(source, view), tmp_path / name)
    assert not (tmp_path / name / "labels").exists()
    assert "'cells' are not copied" in caplog.text
    assert reason in caplog.text


def test_a_copy_resumes_among_the_labels(source, tmp_path):
    copy, seen = tmp_path / "b.ome.zarr", []

    def interrupt(done, total):
        if IMAGE.nbytes < done < total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fsmount.copy(fsmount.open(source), copy, progress=interrupt)
    assert not [*copy.rglob("zarr.json")]
    fsmount.copy(fsmount.open(source), copy, progress=lambda done, _: seen.append(done))
    assert seen[0] > IMAGE.nbytes
    np.testing.assert_array_equal(stored(copy), IMAGE)
    np.testing.assert_array_equal(stored(copy / "labels/cells"), CELLS)
    np.testing.assert_array_equal(stored(copy / "labels/coarse"), COARSE)


def test_a_copy_that_began_without_labels_goes_on_with_them(source, tmp_path):
    image, copy, seen = shutil.copytree(source, tmp_path / "a"), tmp_path / "b.ome.zarr", []

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    (image / "labels").rename(tmp_path / "labels")
    with pytest.raises(KeyboardInterrupt):
        fsmount.copy(fsmount.open(image), copy, progress=interrupt)
    (tmp_path / "labels").rename(image / "labels")
    fsmount.copy(fsmount.open(image, ttl=0), copy, progress=lambda done, _: seen.append(done))
    assert seen[0] > 0
    np.testing.assert_array_equal(stored(copy), IMAGE)
    np.testing.assert_array_equal(stored(copy / "labels/cells"), CELLS)
