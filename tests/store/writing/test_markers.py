"""While a commit is half made, no fsmount anywhere serves a mixture."""

import contextlib
import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorstore
import xarray
import zarr

import fsmount
from fsmount.store.arrays import marks
from fsmount.store.errors import (
    ConflictError,
    PendingCommitError,
    StoreError,
    UnfinishedCommitError,
)
from fsmount.store.reading.served import Served
from fsmount.store.writing.tables.append import stage_rows
from tests.support import mounts
from tests.support.commits import PLAIN, site_fixture
from tests.support.saving import create, eventually, noise

site, disk = site_fixture(PLAIN), site_fixture(["disk"])
SHAPE, CHUNKS = (8, 256, 256), (2, 256, 256)
OLD = noise(SHAPE)
NEW = np.concatenate([noise(SHAPE, 1)[:6], OLD[6:]])
INSIDE, OUTSIDE = (range(6), range(256), range(256)), (range(6, 8), range(256), range(256))


@contextlib.contextmanager
def before_writing(site, ending, action):
    write = site.store._write

    def later(key, *arguments):
        if key.endswith(ending):
            action()
        return write(key, *arguments)

    site.store._write = later
    yield
    del site.store._write


def unplug():
    raise StoreError("unplugged")


def stop_half_way(site, commit, ending="c/2/0/0"):
    with before_writing(site, ending, unplug), pytest.raises(PendingCommitError):
        commit()
    return site.committer.pending[0].id


def test_others_fail_in_the_region_of_a_stopped_commit_and_work_outside_it(site):
    site.create("a", OLD, chunks=(2, 128, 256))
    other, commit = site.elsewhere(), stop_half_way(site, lambda: site.write("a", NEW))
    with pytest.raises(UnfinishedCommitError, match=f"commit {commit} .*fsmount recover"):
        other.read("a", INSIDE)
    for buried in (7, OLD[4, 0, 0]):
        with pytest.raises(UnfinishedCommitError, match=commit):
            other.set("a", np.s_[4, 0, 0], buried)
    with pytest.raises(UnfinishedCommitError, match=commit):
        other.commit(lambda t: t.remove(other.store, "a"))
    other.set("a", np.s_[6:], 9)
    assert (other.read("a", OUTSIDE) == 9).all()
    site.committer.finish_pending()
    np.testing.assert_array_equal(other.read("a", INSIDE), NEW[:6])
    assert not [key for key in site.objects() if "fsmount" in key]


def test_readers_and_writers_wait_for_a_commit_that_is_moving(site):
    site.create("a", OLD, chunks=CHUNKS)
    reader, writer, may_go_on = site.elsewhere(), site.elsewhere(), threading.Event()
    with before_writing(site, "c/2/0/0", may_go_on.wait), ThreadPoolExecutor(3) as pool:
        try:
            saving = pool.submit(site.write, "a", NEW)
            eventually(lambda: site.store.stat(f"a/{marks.MARKER}"))
            reading = pool.submit(reader.read, "a", (range(6), range(1, 256), range(256)))
            writing = pool.submit(writer.set, "a", np.s_[:, 0], 7)
            for each in (reader, writer):
                news = each.engine.news_of(each.store.location("a"))
                eventually(lambda news=news: news.beats)
            assert [reading.done(), writing.done()] == [False, False]
        finally:
            may_go_on.set()
        assert saving.result()
        assert writing.result()
        np.testing.assert_array_equal(reading.result(), NEW[:6, 1:])
    assert (site.read("a")[:, 0] == 7).all()


def test_a_mark_from_another_machine_counts_until_it_stays_the_same(disk, monkeypatch):
    disk.create("a", OLD, chunks=CHUNKS)
    mark = marks.Mark(None, time.time(), "elsewhere", 1)
    disk.store.write(f"a/{marks.MARKER}", marks.encode_marks({"0123abcd": mark}))
    monkeypatch.setattr(marks, "STALLED_AFTER_SECONDS", 0.2)
    with pytest.raises(UnfinishedCommitError, match="--forget 0123abcd"):
        disk.read("a")
    options = "-o", f"state_dir={disk.engine.state_dir}"
    assert (
        "Cleared 1"
        in mounts.fsmount("recover", "--forget", "0123abcd", disk.source, *options).stdout
    )
    np.testing.assert_array_equal(disk.read("a"), OLD)


def test_after_kill_9_no_other_mount_serves_a_mixture(mount, bucket, s3_proxy, tmp_path):
    create(bucket.zarr_store(), None, OLD, chunks=CHUNKS)
    writer = mount(bucket.url, bucket.options, f"endpoint={s3_proxy.url}", "writable")
    viewer = mount(bucket.url, bucket.options, f"cache_dir={tmp_path}/cache")
    assert (viewer / "z_4-6/data.raw").read_bytes() == OLD[4:6].tobytes()
    first = zarr.open_array(bucket.zarr_store(), mode="r")

    def fault(method, key):
        if (method, key) == ("PUT", "c/2/0/0"):
            eventually(lambda: np.array_equal(first[:4], NEW[:4]))
            writer.kill()
            return 503
        return None

    s3_proxy.fault = fault
    with pytest.raises(OSError, match="connect"):
        (writer / "data.raw").write_bytes(NEW.tobytes())
    s3_proxy.wait_until_idle()
    s3_proxy.fault = lambda method, key: None
    for _ in range(2):  # the second time, the disk cache has the new chunks
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            (viewer / "data.raw").read_bytes()
    assert "fsmount recover" in viewer.log()
    assert (viewer / "z_6-8/data.raw").read_bytes() == OLD[6:].tobytes()
    options = {"endpoint": bucket.endpoint, "region": "us-east-1", "state_dir": tmp_path / "state"}
    with pytest.raises(fsmount.StoreError, match="half-way"):
        fsmount.open(bucket.url, cache_dir=tmp_path / "cache", **options).read()
    mounts.fsmount("recover", "-o", f"state_dir={writer.state_dir}")

    def is_new():
        with contextlib.suppress(OSError):
            assert (viewer / "data.raw").read_bytes() == NEW.tobytes()
            return True
        return False

    eventually(is_new)


@pytest.mark.parametrize("ends", [False, True])
def test_a_reader_that_began_before_the_marker_came_is_given_nothing_new(disk, monkeypatch, ends):
    disk.create("a", OLD, chunks=CHUNKS)
    array, may_go_on = disk.elsewhere().open("a"), threading.Event()
    served, version = Served(array.origin.generations), disk.store.stat("a/c/1/0/0")
    monkeypatch.setattr(marks.Mark, "is_of_this_process", False)

    def read(planes):
        return served.read(lambda: array.read((planes, *INSIDE[1:])))[0]

    np.testing.assert_array_equal(read(range(2)), OLD[:2])

    def hold_up():
        eventually(lambda: disk.store.stat("a/c/1/0/0") != version)
        may_go_on.wait(30) if ends else unplug()

    with before_writing(disk, "c/2/0/0", hold_up), ThreadPoolExecutor(2) as pool:
        saving = pool.submit(disk.write, "a", NEW)
        eventually(lambda: disk.store.stat("a/c/1/0/0") != version)
        reading = pool.submit(read, range(2, 4))
        eventually(lambda: reading.done() or array.generation.news.beats)
        may_go_on.set()
        assert isinstance(reading.exception(), ConflictError if ends else UnfinishedCommitError)
        assert (saving.exception() is None) == ends


def test_a_web_server_that_forbids_what_is_absent(disk, web, tmp_path):
    disk.create("a", OLD, chunks=CHUNKS)
    stop_half_way(disk, lambda: disk.write("a", NEW))
    url, options = f"{web.url}/store/a", {"state_dir": tmp_path / "viewer"}
    with pytest.raises(fsmount.StoreError, match="half-way"):
        fsmount.open(url, **options).read()
    disk.committer.finish_pending()
    web.fault = lambda key: None if (tmp_path / key).exists() else 403
    np.testing.assert_array_equal(fsmount.open(url, **options), NEW)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("error:.*not recognized")
def test_other_libraries_pass_over_markers_and_files(disk, version):
    dataset = xarray.Dataset({"a": (("z", "y", "x"), OLD)})
    settings = {"zarr_format": version, "consolidated": False}
    dataset.to_zarr(disk.source, encoding={"a": {"chunks": CHUNKS}}, mode="w", **settings)
    disk.put("a/.fsmount-files-v1/Results.csv", b"1")
    stop_half_way(disk, lambda: disk.write("a", NEW), "2.0.0" if version == 2 else "c/2/0/0")
    assert disk.store.stat(f"a/{marks.MARKER}")
    spec = {"driver": "zarr3" if version == 3 else "zarr", "kvstore": f"file://{disk.source}/a/"}
    group = zarr.open_group(disk.source, mode="r")
    assert list(group) == ["a"]
    peers = (
        group["a"],
        xarray.open_zarr(disk.source, **settings)["a"],
        tensorstore.open(spec).result(),
    )
    for peer in peers:
        np.testing.assert_array_equal(np.asarray(peer[4:]), OLD[4:])


def test_rows_for_several_partitions_come_and_go_together(disk):
    rows = pa.table({"id": [1, 2], "day": ["a", "b"]})
    pq.write_to_dataset(rows, f"{disk.source}/t", partition_cols=["day"])
    table = disk.open("t")

    def append():
        return disk.commit(lambda t: stage_rows(table, [rows.cast(table.schema)], "p.parquet", t))

    stop_half_way(disk, append, "day=b/p.parquet")
    assert disk.store.stat(f"t/{marks.MARKER}")
    assert pq.read_table(f"{disk.source}/t").num_rows == 3
    assert len(disk.open("t").parts) == 2
    disk.committer.finish_pending()
    assert len(disk.open("t").parts) == 4
    disk.undo()
    assert pq.read_table(f"{disk.source}/t").num_rows == 2
