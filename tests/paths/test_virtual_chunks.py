"""Icechunk's virtual chunks, as Icechunk itself records them."""

import datetime
import os

import icechunk
import numpy as np
import obstore
import pytest
import zarr

import fsmount
from tests.support.repositories import FORMATS, HAS_FORMAT_2, Repository

VALUES = np.arange(1200 * 200, dtype="u2").reshape(1200, 200)


def refer(repository, location, rows=(0, 900, 901, 902), checksum=None):
    """With a chunk for each row."""
    with repository.change() as store:
        layout = {"shape": VALUES.shape, "chunks": (1, 200), "compressors": None}
        zarr.create_array(store, name="g/a", dtype="u2", overwrite=True, **layout)
        since, etag = (None, checksum) if isinstance(checksum, str) else (checksum, None)
        chunks = [
            icechunk.VirtualChunkSpec([n, 0], location, 400 * n, 400, etag, since) for n in rows
        ]
        store.set_virtual_refs("g/a", chunks, validate_containers=False)


@pytest.fixture
def target(tmp_path):
    VALUES.tofile(path := tmp_path / "raw values")
    return path


@pytest.mark.parametrize("format", FORMATS)
def test_they_are_followed_within_the_source_or_with_leave(tmp_path, target, mount, format):
    count = 1100 if format > 1 else 20  # format 2 compresses the locations of a thousand or more
    refer(repository := Repository(tmp_path / "repo", format), target.as_uri(), range(count))
    with repository.change() as store:
        zarr.open_array(store, path="g/a")[3] = 7
    expected = VALUES[: count + 1].copy()
    expected[3], expected[count] = 7, 0
    top = mount(tmp_path) / "repo"
    np.testing.assert_array_equal(np.load(top / f"g/a/y_0-{count + 1}/data.npy"), expected)
    earlier = top / ".history" / repository.history()[1]
    np.testing.assert_array_equal(np.load(earlier / "g/a/y_3/data.npy"), VALUES[3])
    with pytest.raises(fsmount.Error, match=f"allow_refs={tmp_path}"):
        fsmount.open(repository.url, "g/a")[0].read()
    allowed = fsmount.open(f"{repository.url}/g", "a", allow_refs=tmp_path)
    np.testing.assert_array_equal(allowed[:9], expected[:9])


def test_a_save_builds_on_one_and_leaves_its_file_alone(tmp_path, target):
    refer(repository := Repository(tmp_path / "repo"), target.as_uri(), range(4))
    options = {"allow_refs": tmp_path, "writable": True, "single_writer": True}
    fsmount.open(repository.url, "g/a", **options)[2, :5] = 9
    assert repository.node("g/a")[2].tolist() == [9] * 5 + VALUES[2, 5:].tolist()
    assert target.read_bytes() == VALUES.tobytes()


def test_a_file_that_has_changed_or_gone_is_an_error(tmp_path, target):
    for name, checksum in {"dated": datetime.datetime.now(datetime.UTC), "bare": None}.items():
        refer(Repository(tmp_path / name), target.as_uri(), checksum=checksum)
    bare = fsmount.open(tmp_path, "bare/g/a")
    for array in (bare, fsmount.open(tmp_path, "dated/g/a")):
        np.testing.assert_array_equal(array[0], VALUES[0])
    os.utime(target, (0, target.stat().st_mtime + 5))
    with pytest.raises(fsmount.Error, match="changed while being read"):
        bare[900].read()
    with pytest.raises(fsmount.Error, match="changed since the repository referred to it"):
        fsmount.open(tmp_path / "dated", "g/a", allow_refs=tmp_path)[901].read()
    target.unlink()
    with pytest.raises(fsmount.Error, match="does not exist"):
        fsmount.open(tmp_path / "bare", "g/a", allow_refs=tmp_path)[902].read()


def test_in_a_bucket_an_etag_is_checked_and_neighbours_share_a_request(tmp_path, bucket, s3_proxy):
    etag = obstore.put(bucket.objects(), "raw values", VALUES.tobytes())["e_tag"]
    for name, checksum in {"right": etag, "wrong": '"other"'}.items():
        refer(Repository(tmp_path / name), f"{bucket.url}/raw%20values", range(20), checksum)
    options = {"allow_refs": bucket.url, "endpoint": s3_proxy.url, "region": "us-east-1"}
    np.testing.assert_array_equal(fsmount.open(tmp_path, "right/g/a", **options)[:20], VALUES[:20])
    assert [each[0] for each in s3_proxy.requests].count("GET") == 1
    with pytest.raises(fsmount.Error, match="ETag"):
        fsmount.open(tmp_path, "wrong/g/a", **options)[0].read()


@pytest.mark.skipif(not HAS_FORMAT_2, reason="runs with Icechunk 2")
def test_a_location_may_be_relative_to_a_container(tmp_path, target):
    made = Repository(tmp_path / "repo")
    store = icechunk.local_filesystem_store(str(tmp_path))
    config = icechunk.RepositoryConfig()
    config.set_virtual_chunk_container(
        icechunk.VirtualChunkContainer(f"{tmp_path.as_uri()}/", store, name="near")
    )
    made.repository = made.repository.reopen(config)
    made.repository.save_config()
    refer(made, "vcc://near/raw%20values", range(2))
    np.testing.assert_array_equal(fsmount.open(tmp_path, "repo/g/a")[:2], VALUES[:2])
