"""The disk cache: its files, the store on top of them, and mounts that share them."""

import contextlib
import fcntl
import json
import math
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import zarr

from fsmount.config.options import Options
from fsmount.paths.opening import open_source
from fsmount.store.arrays.array import Patch
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import StoreError
from fsmount.store.kv import disk_cache
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.cached import CachedStore
from fsmount.store.kv.disk_cache import DiskCache
from fsmount.store.kv.memory import MemoryStore
from fsmount.store.kv.opening import open_store
from fsmount.store.kv.values import Stat, Value
from fsmount.store.runtime.engine import MIB, Engine
from fsmount.store.writing.transactions.committer import Committer
from fsmount.store.writing.transactions.transaction import Transaction
from tests.support.mounts import fsmount
from tests.support.needs import long_only, require
from tests.support.repositories import Repository

VALUES = np.random.default_rng(0).integers(1, 60000, (8, 64, 64), "u2")
EVERYTHING = tuple(map(range, VALUES.shape))


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def bytes_in(folder):
    return sum(path.stat().st_size for path in files_in(folder) if path.name != "ledger")


def chunk_bytes_sent(web):
    return sum(sent for _, key, _, sent in web.requests if "/c/" in key)


@pytest.fixture
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def data(tmp_path):
    group = zarr.create_group(tmp_path / "data")
    group.create_array("plain", data=VALUES, chunks=(1, 64, 64))
    group.create_array("sharded", data=VALUES, chunks=(1, 32, 64), shards=(4, 64, 64))
    group.create_array("sparse", shape=VALUES.shape, dtype="u2", chunks=(1, 64, 64))[0] = VALUES[0]
    return group


@pytest.fixture
def read_afresh(cache_dir, tmp_path_factory):
    """As a new mount would: only the disk cache carries over."""

    def read(url, name, selection=EVERYTHING, **options):
        engine = Engine(memory=64 * MIB, state_dir=tmp_path_factory.mktemp("state"))
        try:
            store = open_store(url, StoreOptions(cache_dir=cache_dir, **options))
            return open_catalog(store, engine).open(name).read(selection)
        finally:
            engine.close()

    return read


def test_it_is_bounded_and_keeps_what_is_used(cache_dir):
    cache = DiskCache(cache_dir, MIB, on_failure=pytest.fail)
    cache.put("favourite", b"kept")
    for number in range(300):
        cache.put(str(number), bytes(20_000))
        assert cache.get("favourite") == b"kept"
    assert 0.8 * MIB < bytes_in(cache_dir) <= MIB
    assert (cache.get("0"), cache.get("299")) == (None, bytes(20_000))

    (cache.root / "ledger").write_bytes(b"damaged")
    DiskCache(cache_dir, MIB // 4, on_failure=pytest.fail).put("one more", b"")
    assert bytes_in(cache_dir) <= MIB // 4

    shutil.rmtree(cache_dir)
    cache.put("after", b"clearing")
    assert cache.get("after") == b"clearing"
    assert not [path for path in cache_dir.rglob("*") if path.stat().st_mode & 0o077]


def test_several_processes_share_one_bound(cache_dir):
    program = """
import pathlib, random, sys
from fsmount.store.kv.disk_cache import DiskCache
cache = DiskCache(pathlib.Path(sys.argv[1]), 1 << 20, lambda: None)
for number in random.Random(sys.argv[2]).choices(range(200), k=600):
    data = bytes([number]) * (100 * number)
    assert cache.get(str(number)) in (None, data)
    cache.put(str(number), data)
"""
    writers = [subprocess.Popen([sys.executable, "-c", program, cache_dir, n]) for n in "123"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert MIB / 2 < bytes_in(cache_dir) <= MIB


def test_a_frozen_neighbour_does_not_block(cache_dir, monkeypatch):
    monkeypatch.setattr(disk_cache, "_LOCK_PATIENCE_SECONDS", 0.05)
    cache = DiskCache(cache_dir, MIB, on_failure=lambda: None)
    cache.put("x", b"old")
    with open(cache.root / "ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        cache.put("x", b"new")
    assert cache.get("x") is None


def test_an_unusable_folder_is_refused(cache_dir):
    (cache_dir / "file").touch()
    (cache_dir / f"v1-uid{os.geteuid()}").symlink_to(cache_dir)
    for folder in (cache_dir / "file", cache_dir):
        with pytest.raises(StoreError, match="cannot use cache_dir"):
            DiskCache(folder, MIB, on_failure=pytest.fail)


@pytest.mark.parametrize("name", ["plain", "sharded"])
def test_only_changed_or_damaged_bytes_travel_again(data, web, read_afresh, cache_dir, name):
    url, expected = f"{web.url}/data", VALUES.copy()
    assert np.array_equal(read_afresh(url, name), expected)
    whole = chunk_bytes_sent(web)
    web.requests.clear()
    assert np.array_equal(read_afresh(url, name, ttl=0), expected)
    assert chunk_bytes_sent(web) == 0

    data[name][0] = 5
    assert np.array_equal(read_afresh(url, name, ttl=1000), expected)
    expected[0] = 5
    assert np.array_equal(read_afresh(url, name, ttl=0), expected)
    assert 0 < chunk_bytes_sent(web) < whole / 2

    for number, path in enumerate(files_in(cache_dir)):
        content = path.read_bytes()
        path.write_bytes([b"", content[:-1], bytes([content[0] ^ 1]) + content[1:]][number % 3])
    assert np.array_equal(read_afresh(url, name, ttl=math.inf), expected)


def test_half_a_cached_shard_is_not_mixed_with_a_newer_one(data, web, read_afresh):
    url = f"{web.url}/data"
    read_afresh(url, "sharded", (range(1), range(1), range(1)))
    data["sharded"][:4] = 5  # far smaller, so the old index points past its end
    assert (read_afresh(url, "sharded", (range(3, 4), *EVERYTHING[1:]), ttl=math.inf) == 5).all()


def test_a_vanished_source_leaves_no_blank_chunks_behind(data, web, read_afresh):
    url = f"{web.url}/data"
    read_afresh(url, "plain", (range(1), range(1), range(1)))
    web.fault = lambda key: 404
    with pytest.raises(StoreError, match="vanished"):
        read_afresh(url, "plain", ttl=math.inf)
    web.fault = lambda key: None
    read_afresh(url, "plain", (range(1), range(1), range(1)), ttl=0)
    assert np.array_equal(read_afresh(url, "plain", ttl=math.inf), VALUES)


def test_chunks_found_under_a_second_name_need_no_server(tmp_path, web, read_afresh):
    zarr.create_array(
        tmp_path / "old",
        data=VALUES,
        chunks=(4, 64, 64),
        zarr_format=2,
        chunk_key_encoding={"name": "v2", "separator": "/"},
    )
    metadata = json.loads((tmp_path / "old/.zarray").read_text())
    del metadata["dimension_separator"]
    (tmp_path / "old/.zarray").write_text(json.dumps(metadata))
    first = (range(4), *EVERYTHING[1:])
    read_afresh(f"{web.url}/old", "", first)
    web.requests.clear()
    assert np.array_equal(read_afresh(f"{web.url}/old", "", first, ttl=math.inf), VALUES[:4])
    assert not web.requests


def test_queries_are_kept_apart_and_off_the_disk(data, web, read_afresh, cache_dir):
    url = web.url.replace("//", "//me:hunter2@") + "/data?token=hunter2"
    read_afresh(url, "plain")
    data["plain"][:] = 5
    assert (read_afresh(url + "&dataset=other", "plain", ttl=math.inf) == 5).all()
    assert not [p for p in files_in(cache_dir) if b"hunter2" in p.read_bytes() + bytes(p)]


def test_without_versions_only_settled_files_are_kept(tmp_path, cache_dir):
    store = open_store(f"local://{tmp_path}", StoreOptions(cache_dir=cache_dir, ttl=0))
    for name, moment in (("settled", time.time() - 3600), ("recent", time.time())):
        for content in (b"one", b"one" if name == "settled" else b"two"):
            (tmp_path / name).write_bytes(content)
            os.utime(tmp_path / name, (moment, moment))
            assert store.read(name).data == content
    assert store.traffic["disk_cache_hits"] == 1


def test_a_listing_outranks_an_older_sighting(bucket, cache_dir):
    store = open_store(bucket.url, StoreOptions(endpoint=bucket.endpoint, cache_dir=cache_dir))
    bucket.objects().put("notes.txt", b"old")
    assert store.read("notes.txt").data == b"old"
    bucket.objects().put("notes.txt", b"newer")
    assert store.list("").files["notes.txt"].size == 5
    assert store.read("notes.txt").data == b"newer"


def test_a_commit_never_builds_on_the_cache(bucket, cache_dir, engine, read_afresh):
    theirs = zarr.create_array(bucket.zarr_store(), data=VALUES, chunks=(1, 64, 64))
    read_afresh(bucket.url, "", endpoint=bucket.endpoint)
    options = StoreOptions(endpoint=bucket.endpoint, cache_dir=cache_dir, ttl=math.inf)
    store = open_store(bucket.url, options)
    array = open_catalog(store, engine).open("")
    store.allow_writes(single_writer=False)
    theirs[0, 1] = 9
    with Transaction(engine) as transaction:
        array.write(transaction, (range(1),) * 3, Patch(np.full((1, 1, 1), 7, "u2")))
        Committer(engine).commit(transaction)
    expected = VALUES.copy()
    expected[0, 1], expected[0, 0, 0] = 9, 7
    assert np.array_equal(theirs[:], expected)
    assert np.array_equal(array.read(EVERYTHING), expected)


def test_a_writable_source_does_not_open_with_cached_metadata(bucket, cache_dir, engine):
    options = Options(endpoint=bucket.endpoint, cache_dir=cache_dir, ttl=math.inf)
    zarr.create_array(bucket.zarr_store(), data=VALUES)
    open_source(bucket.url, options, engine)
    zarr.create_array(bucket.zarr_store(), data=VALUES.astype("i2"), overwrite=True)
    with contextlib.closing(Engine(memory=64 * MIB, state_dir=cache_dir / "state")) as later:
        source = open_source(bucket.url, replace(options, writable=True), later)
        assert source.catalog.open("").read(EVERYTHING).dtype == "i2"


def test_an_etag_made_of_time_and_size_is_no_version(cache_dir):
    class Nginx(MemoryStore):
        def _read(self, key, part, limit, not_before=None):
            data = super()._read(key, part, limit).data
            return Value(data, Stat(len(data), f'"{second:x}-{len(data):x}"', second * 10**9))

    second, server = int(time.time()), Nginx(f"memory://{cache_dir}")
    store = CachedStore(server, StoreOptions(cache_dir=cache_dir, ttl=0))
    for content in (b"one", b"two"):
        server.write("chunk", content)
        assert store.read("chunk").data == content


def test_icechunk_reads_with_the_server_down(bucket, s3_proxy, read_afresh):
    repository = Repository(bucket)
    expected = VALUES * (np.arange(8, dtype="u2") < 5)[:, None, None]
    repository.create("a", expected, chunks=(1, 64, 64))
    read_afresh(repository.url, "a", endpoint=s3_proxy.url)
    s3_proxy.requests.clear()
    found = read_afresh(repository.url, "a", endpoint=s3_proxy.url, ttl=math.inf)
    assert np.array_equal(found, expected)
    assert not s3_proxy.requests
    repository.set(a=3)
    assert (read_afresh(repository.url, "a", endpoint=s3_proxy.url, ttl=0) == 3).all()


def test_warm_then_remount(data, web, mount, cache_dir):
    url, option = f"{web.url}/data", f"cache_dir={cache_dir}"
    first = mount(url, option)
    result = fsmount("warm", first / "plain/z_0-4")
    assert (result.stderr, set(web.chunk_requests()) & {"data/plain/c/4/0/0"}) == ("", set())
    sizes = ((first / "plain/z_0-4" / name).stat().st_size for name in ("data.raw", "info.json"))
    assert f"read {sum(sizes) / 1024:.1f} KiB" in result.stdout
    fsmount("warm", first / "sparse/data.tif")
    first.unmount()

    web.requests.clear()
    second = mount(url, option, "ttl=1")
    assert np.array_equal(np.load(second / "plain/z_0-4/data.npy"), VALUES[:4])
    assert chunk_bytes_sent(web) == 0
    assert second.status()["traffic"]["disk_cache_hits"] >= 4
    data["plain"][0] = 5
    time.sleep(1.2)
    assert (np.load(second / "plain/z_0-4/data.npy")[0] == 5).all()

    web.fault = lambda key: 500
    web.requests.clear()
    third = mount(url, option, "ttl=never", "timeout=5")
    assert np.array_equal(np.load(third / "plain/z_0-4/data.npy")[1:], VALUES[1:4])
    assert np.load(third / "sparse/data.npy").sum() == VALUES[0].sum()
    assert "README.txt" in os.listdir(third.path)
    assert not web.requests
    result = fsmount("warm", third / "plain", check=False)
    assert result.returncode
    assert "Input/output error" in result.stderr


@long_only
def test_warming_a_group(data, bucket, s3_proxy, tmp_path, mount, cache_dir):
    (tmp_path / "data/notes.txt").write_text("plain")
    data.create_array("names", shape=(2,), dtype=str)
    bucket.upload(tmp_path / "data")
    options = f"endpoint={s3_proxy.url},cache_dir={cache_dir},ttl=never"
    fsmount("warm", mount(bucket.url, options).path)
    s3_proxy.requests.clear()
    again = mount(bucket.url, options)
    assert np.array_equal(np.load(again / "sharded/data.npy"), VALUES)
    assert np.array_equal(np.load(again / "plain.npy"), VALUES)
    assert (again / "notes.txt").read_text() == "plain"
    assert not s3_proxy.requests
    assert "no such file" in fsmount("warm", again / "nothing", check=False).stderr.lower()


def test_a_full_disk_does_not_fail_reads(data, web, mount, cache_dir):
    command = ["mount", "-t", "tmpfs", "-o", "size=32k", "tmpfs", cache_dir]
    require(subprocess.run(command, capture_output=True).returncode == 0, "the right to mount")
    try:
        mounted = mount(f"{web.url}/data", f"cache_dir={cache_dir}")
        assert "could not be kept" in fsmount("warm", mounted / "plain").stderr
        assert np.array_equal(np.load(mounted / "sharded/data.npy"), VALUES)
        assert "No space left" in mounted.log()
    finally:
        subprocess.run(["umount", "-l", cache_dir], check=True)
