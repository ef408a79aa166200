"""A folder X.zarr under a name that napari does not take for a store."""

import os
import subprocess

import numpy as np

from tests.support.unmounted import noise, write_array


def test_it_opens_without_its_suffix_unless_the_name_is_taken(tmp_path, mount):
    names = "a.zarr", "b.ome.zarr", "c.zarr", "c", "d.zarr", "e.zarr", "e.ome.zarr"
    values = {n: write_array(tmp_path / n, noise((3, 4), seed=at)) for at, n in enumerate(names)}
    (tmp_path / "d").write_text("a file")
    mounted = mount(tmp_path)
    meant = {"a": "a.zarr", "b": "b.ome.zarr", "b.ome": "b.ome.zarr", "c": "c", "e": "e.zarr"}
    for name, stored in (meant | {"c%2Ezarr": "c.zarr"}).items():
        np.testing.assert_array_equal(np.load(mounted / name / "y_1/data.npy"), values[stored][1])
    assert (mounted / "d").read_text() == "a file"
    assert set(os.listdir(mounted.path)) == {*names, "d", "README.txt"}


def test_on_a_writable_mount_the_bare_name_stays_free(tmp_path, mount):
    values = [write_array(tmp_path / f"{name}.zarr", noise((3, 4))) for name in "ab"]
    mounted = mount(tmp_path, "writable")
    (mounted / "a.zarr/notes.txt").write_text("kept")
    script = "! test -e a && rm -rf a && mkdir a && echo 1 > a/new.txt && echo 2 > b"
    subprocess.run(script, shell=True, cwd=mounted.path, check=True, timeout=60)
    assert [(tmp_path / name).read_text() for name in ("a/new.txt", "b")] == ["1\n", "2\n"]
    assert (mounted / "a.zarr/notes.txt").read_text() == "kept"
    np.save(mounted / "b%2Ezarr/data.npy", values[1] + 1)
    np.testing.assert_array_equal(np.load(mounted / "b.zarr/data.npy"), values[1] + 1)
