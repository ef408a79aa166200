"""Writers of different elements never undo each other."""

import subprocess
import sys

import numpy as np
import pytest
import zarr

from tests.support.needs import IS_LONG, long_only
from tests.support.saving import commits, create, noise, on_each_store

_PEER = """
import sys, tensorstore, json
kvstore, rounds = json.loads(sys.argv[1]), int(sys.argv[2])
array = tensorstore.open({"driver": "zarr3", "kvstore": kvstore}).result()
print(flush=True); input()
for turn in range(rounds):
    array[turn, 4:10:5] = turn + 1
"""
# Each keeps its pages between commits, so they are stale around the elements that it sets.
_MAPPER = """
import sys, numpy
mapped, column = numpy.load(sys.argv[1], mmap_mode="r+"), int(sys.argv[3])
mapped.sum()
print(flush=True); input()
for turn in range(int(sys.argv[2])):
    mapped[turn, column::5] = turn + 1
    mapped.flush()
"""
# It undoes every other write of its own, while the others go on writing in those chunks.
_WRITER = """
import os, pathlib, sys
from fsmount import undo
column = int(sys.argv[3])
print(flush=True); input()
for turn in range(int(sys.argv[2])):
    for at in (column, column + 5):
        descriptor = os.open(sys.argv[1], os.O_WRONLY)
        os.pwrite(descriptor, (turn + 1).to_bytes(2, "little"), 4096 + 2 * (10 * turn + at))
        os.close(descriptor)
    undo(pathlib.Path(sys.argv[1]).parent)
"""


@pytest.mark.timeout(900)
@on_each_store(shards=(250, 10))
def test_four_mounts_and_tensorstore_lose_no_update(request, mount, tmp_path, where, shards):
    rounds = 250 if IS_LONG else 10
    if where == "local":
        store, source, options, kvstore = tmp_path, tmp_path, "ttl=60", f'"{tmp_path.as_uri()}/"'
    else:
        bucket = request.getfixturevalue("bucket")
        store, source, options = bucket.zarr_store(), bucket.url, bucket.options
        kvstore = (
            f'{{"driver": "s3", "bucket": "{bucket.name}", "endpoint": "{bucket.endpoint}", '
            '"aws_region": "us-east-1", "aws_credentials": {"type": "environment"}}'
        )
    expected = np.full((250, 10), 999, "u2")
    array = create(store, None, expected, chunks=(250, 5), shards=shards)
    mounts = [mount(source, "writable", options) for _ in range(4)]
    programs = [[_PEER, kvstore, rounds]] + [
        [code, mounted / "data.npy", rounds, column]
        for column, (mounted, code) in enumerate(
            zip(mounts, [_MAPPER] * 3 + [_WRITER], strict=True)
        )
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    writers = [subprocess.Popen([sys.executable, "-c", *map(str, p)], **pipes) for p in programs]
    try:
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            writer.stdin.write(b"\n")
        assert [writer.wait(timeout=800) for writer in writers] == [0] * 5
    finally:
        for writer in writers:
            writer.kill()
    expected[:rounds] = np.arange(1, rounds + 1)[:, None]
    expected[:, 8] = 999
    np.testing.assert_array_equal(array[...], expected)
    assert sum(commits(mounted)["committed"] for mounted in mounts) == 6 * rounds


def test_two_mappings_on_one_mount_keep_each_others_changes(mount, tmp_path):
    expected = noise((4, 16, 16))
    array = create(tmp_path, None, expected)
    path = mount(tmp_path, "writable") / "data.npy"
    first, second = np.load(path, mmap_mode="r+"), np.load(path, mmap_mode="r+")
    first[0, 0, 0] = expected[0, 0, 0] = 1
    second[0, 0, 1] = expected[0, 0, 1] = 2
    array[0, 0, 2] = expected[0, 0, 2] = 3
    first.flush()
    np.testing.assert_array_equal(array[...], expected)


def test_a_mapping_larger_than_our_record_of_its_pages_still_writes_only_changes(mount, tmp_path):
    array = zarr.create_array(tmp_path, shape=(48, 1024, 1024), dtype="u1", chunks=(1, 1024, 1024))
    mounted = mount(tmp_path, "writable", "spill_size=16M")
    mapped = np.load(mounted / "data.npy", mmap_mode="r+")
    mapped[0, 0, 0] = 1
    assert mapped.sum() == 1
    array[0, 0, 1] = 2
    mapped[0, 0, 2] = 3
    mapped.flush()
    assert array[0, 0, :4].tolist() == [1, 2, 3, 0]


@long_only
def test_concurrent_saves_of_one_file_leave_one_of_them_whole(mount, tmp_path):
    array = create(tmp_path, None, noise((10, 40, 50)))
    path = mount(tmp_path, "writable") / "data.npy"
    code = (
        "import numpy, sys\n"
        "for _ in range(8): numpy.save(sys.argv[1], numpy.full((10, 40, 50), int(sys.argv[2])))"
    )
    savers = [subprocess.Popen([sys.executable, "-c", code, path, value]) for value in "123"]
    assert [saver.wait(timeout=200) for saver in savers] == [0, 0, 0]
    assert np.unique(array[...]).tolist() in ([1], [2], [3])
    np.testing.assert_array_equal(np.load(path), array[...])
