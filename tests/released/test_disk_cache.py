"""A disk cache that the released code filled."""

import os

import numpy as np
import pytest

from tests.released import scene
from tests.released.scene import OLD, ROOT


@pytest.fixture
def read_both(mount):
    scene.unpack("disk_cache")
    (folder,) = (ROOT / "cache").glob("v1-uid*")
    folder.rename(folder.with_name(f"v1-uid{os.geteuid()}"))

    def read_both(url, *options):
        mounted = mount(f"{url}/group.zarr", f"cache_dir={ROOT}/cache", *options)
        for name in ("plain", "sharded"):
            np.testing.assert_array_equal(np.load(mounted / name / "data.npy"), OLD)

    return read_both


def test_chunks_on_s3_are_checked_but_not_fetched(read_both, s3_endpoint):
    with scene.served_by_s3(s3_endpoint) as (_, proxy):
        read_both(scene.BUCKET, scene.S3_OPTIONS, "ttl=0")
    assert {method for method, key in proxy.requests if "/c/" in key} == {"HEAD"}


def test_with_ttl_never_a_web_server_is_asked_for_no_chunk(read_both):
    with scene.FixedWebServer(scene.SERVED) as server:
        read_both(scene.ENDPOINT, "ttl=never")
    assert [key for _, key, _, _ in server.requests if "/c/" in key] == []
