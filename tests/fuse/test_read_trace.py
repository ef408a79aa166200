"""The `debug` option."""

import os
import re

import pytest

from tests.support.saving import create, noise

TRACE = re.compile(
    r"read '(/data.*)' range=(\d+)-(\d+) chunks=(\d+)(.*) cache=(hit|miss) time=[\d.]+ms"
)


def test_each_read_is_traced_only_with_debug(mount, tmp_path):
    create(tmp_path / "store", None, noise((4, 1024)), chunks=(4, 512))
    quiet, traced = mount(tmp_path / "store"), mount(tmp_path / "store", "debug")
    for mounted in (quiet, traced):
        for _ in range(2):
            descriptor = os.open(mounted / "data.raw", os.O_RDONLY | os.O_DIRECT)
            assert len(os.pread(descriptor, 512, 1024)) == 512
            os.close(descriptor)
    assert not TRACE.search(quiet.log())
    expected = ("/data.raw", "1024", "1536", "1", " ['c/0/1']")
    assert TRACE.findall(traced.log()) == [(*expected, "miss"), (*expected, "hit")]


def test_a_request_that_stalls_is_named(mount, web, tmp_path):
    create(tmp_path / "store", None, noise((4, 1024)), chunks=(4, 512))
    mounted = mount(f"{web.url}/store", "debug", "timeout=5")
    web.fault = lambda key: "stall" if "/c/" in key else None
    with pytest.raises(OSError, match="Input/output"):
        (mounted / "data.raw").read_bytes()
    assert re.search(r"read '/data.raw' took [\d.]+ s", mounted.log())
