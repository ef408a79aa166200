"""An output's file and folder go together, whichever a remover comes to first."""

import os
import shutil

import numpy as np
import pytest
import tifffile

from tests.support.saving import noise, shell

IMAGE = noise((2, 2, 8, 12))
SAVED = ("a.tif", "b.npy", "result.ome.tif", "inner/c.tif")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tmp_path_factory.mktemp("source")


@pytest.fixture(scope="module")
def mounted(module_mount, source):
    return module_mount(source, "writable")


def remove_from_the_bottom(top):
    for folder, folders, files in os.walk(top, topdown=False):
        for path in (os.path.join(folder, name) for name in files + folders):
            (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)
    os.rmdir(top)


@pytest.mark.parametrize(
    "remove",
    [
        shutil.rmtree,
        remove_from_the_bottom,
        lambda path: shell('timeout 60 rm -r "$1"', path),
        lambda path: shell('timeout 60 rm -r "$1"/* && rmdir "$1"', path),
        lambda path: shell('timeout 60 find "$1" -delete', path),
    ],
    ids=["rmtree", "walk", "rm", "glob", "find"],
)
def test_a_folder_of_outputs_is_removed_whole(mounted, source, remove, tmp_path):
    (out := mounted / tmp_path.name).mkdir()
    (out / "inner").mkdir()
    for name in SAVED:
        (np.save if name.endswith(".npy") else tifffile.imwrite)(out / name, IMAGE[:2, 0])
    assert (out / "a/views/bin_2").is_symlink()
    remove(out)
    assert not out.exists()
    assert not (source / out.name).exists()


def test_removing_one_name_of_an_output_removes_the_other_at_once(mounted):
    for remove, name in [(os.unlink, "one.tif"), (shutil.rmtree, "one")]:
        tifffile.imwrite(mounted / "one.tif", IMAGE[0])
        remove(mounted / name)
        assert not (mounted / "one").exists()
        assert not (mounted / "one.tif").exists()


@pytest.mark.parametrize(("remove", "name"), [(os.unlink, "x.tif"), (shutil.rmtree, "x")])
def test_a_walker_saves_again_what_it_has_just_removed(mounted, remove, name):
    tifffile.imwrite(mounted / "x.tif", IMAGE[0])
    with os.scandir(mounted.path) as listing:
        next(listing)
        remove(mounted / name)
        tifffile.imwrite(mounted / "x.tif", IMAGE[1])
        np.testing.assert_array_equal(np.load(mounted / "x/data.npy"), IMAGE[1])
    shutil.rmtree(mounted / "x")
    assert not (mounted / "x.tif").exists()
