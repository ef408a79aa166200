"""Saving through a mount into N5, precomputed and OME-Zarr images, and under labels/."""

import json
import os

import numpy as np
import pytest
import tifffile
import zarr

from tests.support import volumes
from tests.support.saving import commits, run_python
from tests.support.volumes import assert_levels, noise, pyramid_of

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
LABELS = noise((3, 9, 10), "uint16", most=4) * 100


@pytest.fixture(scope="module")
def lab(tmp_path_factory, module_mount):
    root = tmp_path_factory.mktemp("lab")
    return root, module_mount(root, "writable", "ttl=0")


@pytest.fixture
def place(lab, request):
    """A name of the test's own: where it is stored, and where it is mounted."""
    return lab[0] / request.node.name, lab[1] / request.node.name


def two_channel_image(path, version):
    levels = [np.stack([level] * 2)[None] for level in pyramid_of(noise((3, 9, 10), "uint8"))]
    return volumes.ome_image(path, levels, "tczyx", version=version)


def save(path, write):
    """Through a file object, whose `close` reports a refusal."""
    with path.open("wb") as file:
        write(file)


def test_imagej_paints_an_image_and_every_level_follows(place, imagej):
    stored, mounted = place
    values = noise((3, 9, 10), "uint8")
    volumes.ome_image(stored, pyramid_of(values))
    assert np.load(mounted / "2/data.npy").max() < 100
    imagej.open(mounted / "data.tif")
    imagej.paint(1, 8, 9, 255)
    imagej.save(mounted / "data.tif", ">")
    values[1, 8, 9] = 255
    for number, expected in enumerate(pyramid_of(values)):
        np.testing.assert_array_equal(np.load(mounted / f"{number}/data.npy"), expected)
    assert_levels(stored, pyramid_of(values))


def test_a_mapped_write_reaches_a_shard_and_an_n5_block(place):
    stored, mounted = place
    sharded = volumes.precomputed(
        stored / "sharded",
        (1, 6, 9, 20),
        "uint64",
        encoding="compressed_segmentation",
        compressed_segmentation_block_size=[4, 4, 4],
        sharding=volumes.HEMIBRAIN_SHARDING,
    )
    blocks = volumes.n5(stored / "n5", (1, 6, 9, 20), "uint64", (1, 4, 4, 4), {"type": "gzip"})
    expected = noise(sharded.shape, "uint64")
    code = "import numpy, sys; a = numpy.load(sys.argv[1], 'r+'); a[0, 5, 2:] = 2**50; a.flush()"
    for name, volume in (("sharded", sharded), ("n5", blocks)):
        volume.write(expected).result()
        run_python(code, mounted / name / "data.npy", check=True)
    expected[0, 5, 2:] = 2**50
    np.testing.assert_array_equal(sharded.read().result(), expected)
    np.testing.assert_array_equal(blocks.read().result(), expected)


def test_an_image_whose_levels_cannot_be_kept_true_is_read_only(place):
    stored, mounted = place
    levels = [noise((1, 12, 12), "uint8"), noise((1, 8, 8), "uint8")]
    volumes.ome_image(stored, levels, scales=[[1, 1, 1], [1, 1.5, 1.5]])
    with pytest.raises(PermissionError):
        np.save(mounted / "data.npy", levels[0] * 0)
    assert "write in 0/" in json.loads((mounted / "info.json").read_text())["read_only"]
    assert_levels(stored, levels)


@pytest.mark.parametrize("version", [2, 3])
def test_a_stack_saved_under_labels_is_a_registered_label_image(place, version):
    stored, mounted = place
    two_channel_image(stored, version)
    zarr.consolidate_metadata(stored, zarr_format=version)
    assert "labels" in os.listdir(mounted)
    tifffile.imwrite(mounted / "labels/cells.tif", LABELS, imagej=True, metadata={"axes": "ZYX"})
    np.save(mounted / "labels/mask.npy", LABELS > 100)
    listed = ["cells", "cells.tif", "info.json", "mask", "mask.npy"]
    assert sorted(os.listdir(mounted / "labels")) == listed
    for consolidated in (True, False):
        group = zarr.open_group(stored, mode="r", use_consolidated=consolidated)["labels"]
        assert group.attrs.get("ome", group.attrs)["labels"] == ["cells", "mask"]
        ome = group["cells"].attrs.get("ome", group["cells"].attrs)
        assert ome["image-label"]["source"] == {"image": "../../"}
        np.testing.assert_array_equal(group["mask/0"][0, 0], LABELS > 100)
    image = zarr.open_group(stored).attrs
    (model,), (made,) = image.get("ome", image)["multiscales"], ome["multiscales"]
    assert (made["axes"], made["datasets"]) == (model["axes"], model["datasets"])
    assert_levels(stored / "labels/cells", [v[None, None] for v in pyramid_of(LABELS, "mode")])
    assert json.loads((mounted / "labels/cells/info.json").read_text())["is_label"]


def test_a_label_image_can_be_saved_again_under_the_same_name(place):
    stored, mounted = place
    volumes.ome_image(stored, pyramid_of(noise(LABELS.shape, "uint8")))
    for values in (LABELS, LABELS[::-1]):
        save(mounted / "labels/cells.npy", lambda file: np.save(file, values))  # noqa: B023
        np.testing.assert_array_equal(np.load(mounted / "labels/cells.npy"), values)
        assert_levels(stored / "labels/cells", pyramid_of(values, "mode"))


def test_float_labels_of_a_coarser_level_start_at_that_level(place):
    stored, mounted = place
    two_channel_image(stored, 3)
    values = LABELS[:, :5, :5].astype("float32") * 1000
    save(mounted / "labels/coarse.npy", lambda file: np.save(file, values))
    facts = json.loads((mounted / "labels/coarse/info.json").read_text())
    assert (facts["dtype"], facts["scale"][-1], facts["levels"]) == ("uint32", 1, ["0", "1"])
    np.testing.assert_array_equal(zarr.open_array(stored / "labels/coarse/0")[0, 0], values)


@pytest.mark.parametrize(
    ("values", "cause"), [(LABELS[:, :7], "its shape is"), (LABELS / 7, "uint32")]
)
def test_what_cannot_label_the_image_stays_a_file_and_replaces_no_labels(lab, place, values, cause):
    stored, mounted = place
    two_channel_image(stored, 3)
    save(mounted / "labels/other.npy", lambda file: np.save(file, values))
    np.testing.assert_array_equal(np.load(mounted / "labels/other.npy"), values)
    save(mounted / "labels/cells.npy", lambda file: np.save(file, LABELS))
    with pytest.raises(OSError, match="Errno"):
        save(mounted / "labels/cells.npy", lambda file: np.save(file, values))
    assert cause in commits(lab[1])["refused"][-1]["reason"]
    labels = zarr.open_group(stored / "labels", mode="r")
    assert labels.attrs["ome"]["labels"] == ["cells"]
    np.testing.assert_array_equal(labels["cells/0"][0, 0], LABELS)
