"""Saving under a new name, and what a name means after a save."""

import json
import os

import numpy as np
import pytest
import tifffile
import zarr

from tests.support.saving import SHAPE, commits, create, noise, shell


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    zarr.create_group(root)
    return root


@pytest.fixture(scope="module")
def mounted(module_mount, store):
    return module_mount(store, "writable", "ttl=0")


def test_cp_uploads_a_stack_to_an_empty_bucket_as_zarr(mount, bucket, tmp_path, imagej):
    stack = noise((2, 5, 3, 70, 80))
    calibration = {"axes": "TZCYX", "unit": "nm", "spacing": 40, "finterval": 2.5}
    tifffile.imwrite(
        tmp_path / "stack.tif", stack, imagej=True, resolution=(1 / 4, 1 / 8), metadata=calibration
    )
    mounted = mount(f"{bucket.url}/new/prefix", bucket.options, "writable")
    shell('cp "$1" "$2"/', tmp_path / "stack.tif", mounted.path)
    array = zarr.open_group(bucket.zarr_store("new/prefix"), mode="r")["stack/0"]
    np.testing.assert_array_equal(array[...], stack.swapaxes(1, 2))
    assert array.metadata.zarr_format == 3
    assert array.metadata.dimension_names == tuple("tczyx")
    described = json.loads((mounted / "stack/info.json").read_text())
    assert described["scale"] == [2.5, 1, 40, 8, 4]
    assert described["units"] == ["second", None, *["nanometer"] * 3]
    assert sorted(os.listdir(mounted.path)) == ["README.txt", "info.json", "stack", "stack.tif"]
    facts = imagej.open(mounted / "stack/data.tif")
    sizes = [facts[name] for name in ("pixel_width", "pixel_height", "pixel_depth")]
    assert sizes == pytest.approx([0.004, 0.008, 0.04])
    assert (facts["frames"], facts["slices"], facts["channels"]) == (2, 5, 3)


@pytest.mark.parametrize(
    "values",
    [
        noise((70, 80, 90)),
        np.asfortranarray(noise((5, 6), dtype=">f8")),
        np.array(7),
        np.array(["a", "bcd"]),
        np.array(["2020-01-02", "NaT"], "M8[s]"),
        noise((3, 4)) > 15000,
    ],
    ids=lambda values: values.dtype.name,
)
def test_an_npy_becomes_an_array(mounted, store, values):
    name = f"from {values.dtype.name}"
    np.save(mounted / f"{name}.npy", values)
    np.testing.assert_array_equal(zarr.open_array(store / name)[...], values)
    np.testing.assert_array_equal(np.load(mounted / name / "data.npy"), values)


def test_imagej_saves_signed_pixels_under_a_new_name(mounted, store, imagej):
    values = np.tile(np.array([-1000, -5, 7], "i2"), (2, 3, 1))
    create(store, "signed", values, dimension_names=list("zyx"))
    imagej.open(mounted / "signed/data.tif")
    imagej.save(mounted / "signed copy.tif", ">")
    copy = zarr.open_array(store / "signed copy/0")
    assert copy.dtype == np.int16
    np.testing.assert_array_equal(copy[...], values)


def test_a_new_array_appears_only_once_complete(mounted, store, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise(SHAPE), metadata=None)
    whole = (tmp_path / "a.tif").read_bytes()
    with pytest.raises(OSError, match="Input/output"):  # its first directory alone is a valid image
        (mounted / "late.tif").write_bytes(whole[:-700])
    with (mounted / "late.tif").open("wb", 0) as file:
        file.write(whole)
        assert not (mounted / "late").exists()
        assert not (store / "late").exists()
    np.testing.assert_array_equal(np.load(mounted / "late/data.npy"), noise(SHAPE))


def test_any_mount_may_save_again_over_what_a_save_made(mounted, store, mount, tmp_path):
    mapped = np.lib.format.open_memmap(mounted / "again.npy", "w+", "u2", SHAPE)
    for value in (1, 2):
        mapped[...] = value
        mapped.flush()
        assert (zarr.open_array(store / "again")[...] == value).all()
    del mapped
    np.save(tmp_path / "again.npy", noise(SHAPE))
    for command in ("rsync -I", "mv"):
        zarr.open_array(store / "again")[...] = 0
        shell(f'{command} "$1" "$2"/', tmp_path / "again.npy", mounted.path)
        np.testing.assert_array_equal(zarr.open_array(store / "again")[...], noise(SHAPE))
    np.save(mount(store, "writable") / "again.npy", noise((3, 4), seed=1))
    np.testing.assert_array_equal(zarr.open_array(store / "again")[...], noise((3, 4), seed=1))


def test_a_save_does_not_replace_an_array_that_was_made_meanwhile(mounted, store):
    with (mounted / "raced.npy").open("wb") as slow:
        np.save(slow, noise(SHAPE, seed=1))
        create(store, "raced", noise(SHAPE))
        with pytest.raises(OSError, match="Errno"):
            slow.close()
    np.testing.assert_array_equal(zarr.open_array(store / "raced")[...], noise(SHAPE))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_new_nodes_follow_their_group_and_its_consolidated_metadata(mounted, store, version):
    root = store / f"v{version}"
    zarr.create_group(root, zarr_format=version)
    zarr.consolidate_metadata(root)
    (mounted / root.name / "day 1/cells").mkdir(parents=True)
    path = mounted / root.name / "day 1/cells/a.tif"
    tifffile.imwrite(path, noise(SHAPE), imagej=True, metadata={"axes": "TYX"})
    array = zarr.open_consolidated(root, mode="r")["day 1/cells/a/0"]
    assert array.metadata.zarr_format == version
    np.testing.assert_array_equal(array[...], noise(SHAPE))
    assert json.loads((path.parent / "a/info.json").read_text())["axes"] == ["t", "y", "x"]


def test_a_name_keeps_the_saved_header_until_the_array_changes_another_way(
    mounted, store, tmp_path
):
    array = create(store, "kept", noise(SHAPE))
    path, expected = mounted / "kept/data.npy", np.asfortranarray(noise(SHAPE, 1, ">u2"))
    served_size, served_time = path.stat().st_size, path.stat().st_mtime_ns
    np.save(path, expected)
    np.save(tmp_path / "local.npy", expected)
    assert path.read_bytes() == (tmp_path / "local.npy").read_bytes()
    assert (mounted / "kept/bin_2/data.tif").stat().st_mtime_ns > served_time

    mapped = np.load(path, mmap_mode="r+")
    mapped[1, 2, 3] = expected[1, 2, 3] = 9
    array[2, 2, 3] = expected[2, 2, 3] = 8  # in the same page of the file
    del mapped
    np.testing.assert_array_equal(array[...], expected)
    assert path.stat().st_size == 128 + expected.nbytes

    expected[0] += 1
    np.save(mounted / "kept/z_0/data.npy", expected[0])
    assert path.stat().st_size == served_size
    np.testing.assert_array_equal(np.load(path), expected)


def test_a_compressed_save_reads_back_as_it_was_written(mounted, store, tmp_path):
    create(store, "packed", noise(SHAPE))
    tifffile.imwrite(tmp_path / "a.tif", noise(SHAPE, seed=1), compression="zlib")
    before = commits(mounted)["committed"]
    shell('cp "$1" "$2" && cmp "$1" "$2"', tmp_path / "a.tif", mounted / "packed/data.tif")
    assert commits(mounted)["committed"] == before + 1


def test_holes_in_a_sparse_copy_mean_zero(mounted, store, tmp_path):
    array = create(store, "sparse", noise((8, 256, 256)), chunks=(4, 128, 128))
    expected = np.zeros(array.shape, "u2")
    expected[3, 100] = 5
    np.save(tmp_path / "a.npy", expected)
    shell('cp --sparse=always "$1" "$2"', tmp_path / "a.npy", mounted / "sparse/data.npy")
    np.testing.assert_array_equal(array[...], expected)
