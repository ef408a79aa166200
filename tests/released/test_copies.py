"""Copies that the released code began."""

import json
import os

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

from tests.released import scene
from tests.released.scene import NEW, OLD, ROOT, STATE
from tests.support import volumes
from tests.support.mounts import fsmount


def versions_in(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in scene.files_in(folder)}


def finish(source, destination, *settings, options="", env=None):
    """Gives the objects that the release had written, and those of them that were left alone."""
    notes = destination / ".fsmount-copy"
    assert json.loads((notes / "claim.json").read_text())["version"] == 1
    before = {
        path: version
        for path, version in versions_in(destination).items()
        if notes not in path.parents and "unfinished" not in path.name
    }
    options = "-o", f"state_dir={STATE},{options}"
    fsmount("copy", source, destination, *settings, *options, env=os.environ | (env or {}))
    after = versions_in(destination)
    assert not notes.exists()
    assert 0 < len(before) < len(after) - 1
    return set(before), {path for path in before if after[path] == before[path]}


@pytest.mark.parametrize(("name", "reopen"), [("zarr", zarr.open_array), ("n5", volumes.n5)])
def test_a_local_array_resumes(name, reopen):
    scene.unpack("copy_local")
    written, kept = finish(ROOT / "source.zarr", path := ROOT / f"copy.{name}", "--chunks=4")
    assert kept == written
    np.testing.assert_array_equal(reopen(path)[...], scene.after_the_save())


def test_a_pyramid_resumes():
    scene.unpack("copy_local")
    path, settings = ROOT / "copy.ome.zarr", ("--chunks=4", "--levels=2")
    written, kept = finish(ROOT / "source.zarr", path, *settings)
    assert kept == written
    fsmount("copy", ROOT / "source.zarr", afresh := ROOT / "afresh.ome.zarr", *settings)
    np.testing.assert_array_equal(zarr.open_array(path / "0")[...], scene.after_the_save())
    np.testing.assert_array_equal(zarr.open_array(path / "1"), zarr.open_array(afresh / "1"))


def test_a_local_table_resumes():
    scene.unpack("copy_table")
    settings, variables = ("--chunks=5", "--shards=10"), scene.with_recorded_inodes()
    written, kept = finish(ROOT / "source.parquet", ROOT / "copy", *settings, env=variables)
    assert kept == written
    assert pq.read_table(ROOT / "copy").to_pydict() == {"n": scene.NUMBERS}


@pytest.mark.parametrize("values", [OLD, NEW], ids=["the same server", "another server"])
def test_a_copy_from_an_s3_endpoint_makes_every_piece_again(s3_endpoint, values):
    """Its claim does not say which server the finished pieces came from."""
    scene.unpack("copy_s3")
    zarr.open_array(scene.SERVED / "a.zarr")[...] = values
    source, path = f"{scene.BUCKET}/a.zarr", ROOT / "copy.zarr"
    with scene.served_by_s3(s3_endpoint):
        _, kept = finish(source, path, "--chunks=2", options=scene.S3_OPTIONS)
    assert not kept
    np.testing.assert_array_equal(zarr.open_array(path)[...], values)
