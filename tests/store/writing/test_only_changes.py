"""A commit rewrites only what it changes."""

from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr

from fsmount.store.kv.streams import PIECE_BYTES
from fsmount.store.writing.transactions.peeking import surely_differs
from tests.support import volumes
from tests.support.commits import PLAIN, site_fixture
from tests.support.saving import noise

site, disk = site_fixture(PLAIN), site_fixture(["disk"])
OLD, CHUNKS = noise((8, 128, 128)), (2, 128, 128)


@pytest.mark.parametrize("shards", [None, (4, 128, 128)])
def test_a_commit_that_changes_no_value_touches_nothing(disk, shards):
    """The chunks are another writer's, and one is absent."""
    values, source = OLD.copy(), Path(disk.source)
    values[:4] = 0
    layout = {"chunks": CHUNKS, "shards": shards, "compressors": zarr.codecs.GzipCodec(level=1)}
    zarr.create_array(source, data=values, **layout)

    def times():
        paths = [source, *source.rglob("*"), *disk.engine.state_dir.glob("committed/*")]
        return {path: path.stat().st_ctime_ns for path in paths}

    before = times()
    assert disk.write("", values) is None
    assert (times(), disk.log()) == (before, [])


def test_only_the_blocks_above_changed_elements_are_written(disk):
    levels = [volumes.noise((1, n, n), "uint16", most=9000, seed=n) for n in (16, 8)]
    volumes.ome_image(disk.source, levels, chunk=4)
    assert disk.write("", levels[0]) is None
    levels[0][0, :2, :2] = levels[1][0, 0, 0] = 10000
    disk.write("", levels[0])
    volumes.assert_levels(Path(disk.source), levels)
    assert disk.log()[0]["changed"] == "changed 1 chunk of 0 and 1 chunk of 1"


@pytest.mark.parametrize("dtype", ["u1", "u2", ">i4", "f8"])
@pytest.mark.parametrize("cname", ["lz4", "zstd", "blosclz"])
@pytest.mark.parametrize("shuffle", [0, 1, 2])
def test_a_look_at_blosc_never_takes_the_same_values_for_others(disk, dtype, cname, shuffle):
    old, new = ((noise((256, 512), seed) % 1000).astype(dtype) for seed in (0, 1))
    settings = {"chunks": old.shape, "compressors": numcodecs.Blosc(cname, 5, shuffle)}
    zarr.create_array(disk.source, data=old, zarr_format=2, **settings)
    array, data = disk.open(""), disk.store.read("0.0").data
    assert not surely_differs(array, (0, 0), data, old.astype(array.dtype))
    if (dtype, cname, shuffle) == ("u2", "lz4", 1):
        assert surely_differs(array, (0, 0), data, new)


def test_of_a_large_shard_history_keeps_only_the_chunks_that_change(site):
    values = noise((40, 512, 512))
    site.elsewhere().create("a", values, chunks=(1, 128, 128), shards=values.shape)
    assert site.store.stat("a/c/0/0/0").size > 2 * PIECE_BYTES
    site.set("a", np.s_[30, 5, 5], 40000)
    (entry,) = site.committer.history.entries()
    assert entry.size < 100_000
    assert np.argwhere(site.read("a") != values).tolist() == [[30, 5, 5]]
    site.undo()
    np.testing.assert_array_equal(site.read("a"), values)
