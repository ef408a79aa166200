"""The cache's budget, its order of eviction, and when it makes a value again."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import zarr

import fsmount
from fsmount.store.errors import StalledError, StoreError
from fsmount.store.kv.memory import MemoryStore
from fsmount.store.runtime import cache as cache_module
from fsmount.store.runtime.cache import FAILURE_MEMORY_SECONDS, Cache, Keep
from fsmount.store.runtime.evidence import Evidence, gather, observe_unversioned
from fsmount.store.runtime.jobs import Job
from tests.support.saving import create, noise

MIB = 1 << 20
SIZE = 100_000
ROOM_FOR_THREE = 7 * SIZE // 2


def chunk(number, size=SIZE):
    return (np.arange(size) + number).astype("uint8")


def fill(cache, numbers, keep=Keep.IN_MEMORY, size=SIZE):
    for number in numbers:
        cache.get(number, lambda number=number: chunk(number, size), keep=keep)


def held(cache, numbers=range(10)):
    return [number for number in numbers if cache.has(number, not_before=-math.inf)]


def in_memory(cache, numbers=range(10)):
    return [n for n in numbers if cache.get_nowait(n, not_before=-math.inf) is not None]


def never():
    pytest.fail("the value was made again")


@pytest.fixture
def cache():
    return Cache(ROOM_FOR_THREE)


@pytest.fixture
def store(tmp_path):
    made = MemoryStore(f"memory://{tmp_path}")
    made.write("key", b"old")
    return made


def test_a_value_is_made_once_until_it_is_discarded(cache):
    assert cache.get("a", lambda: b"first") == cache.get("a", never) == b"first"
    assert (cache.hits, cache.misses) == (1, 1)
    cache.discard("a")
    assert cache.used == 0
    assert cache.get("a", lambda: b"second") == b"second"


def test_the_least_recently_used_value_goes_first(cache):
    fill(cache, [0, 1, 2, 0, 3])
    assert held(cache) == [0, 2, 3]
    assert 3 * SIZE <= cache.used <= cache.capacity


def test_spare_values_go_before_older_ones_unless_they_are_asked_for(cache):
    fill(cache, [0])
    fill(cache, [1, 2], Keep.IF_ROOM)
    fill(cache, [1, 3])
    assert held(cache) == [0, 1, 3]


def test_a_value_over_the_capacity_stays_only_until_the_next(cache):
    fill(cache, [0])
    fill(cache, [1], size=2 * cache.capacity)
    assert held(cache) == [1]
    fill(cache, [2])
    assert held(cache) == [2]


def test_a_broadcast_value_costs_one_element(cache):
    fill(cache, [0, 1])
    cache.get(2, lambda: np.broadcast_to(np.uint8(0), 1 << 30))
    assert held(cache) == [0, 1, 2]


def test_lent_memory_counts_until_it_is_returned(cache):
    fill(cache, range(3))
    cache.lend(2 * SIZE)
    assert held(cache) == [2]
    cache.lend(-2 * SIZE)
    fill(cache, [3, 4])
    assert held(cache) == [2, 3, 4]


def test_concurrent_requests_share_one_computation(cache, monkeypatch):
    waiting, wait = threading.Semaphore(0), cache_module._Flight.wait
    monkeypatch.setattr(cache_module._Flight, "wait", lambda self: (waiting.release(), wait(self)))

    def once_the_others_wait():
        assert all(waiting.acquire(timeout=60) for _ in range(7))
        assert held(cache) == [0]
        assert in_memory(cache) == []
        return object()

    with ThreadPoolExecutor(8) as pool:
        values = set(pool.map(lambda _: cache.get(0, once_the_others_wait), range(8)))
    assert len(values) == cache.misses == 1


def test_a_stale_value_is_kept_for_as_long_as_its_objects_are_unchanged(cache, clock, store):
    def read():
        return bytes(store.read("key").data)

    cache.get("a", read)
    clock.sleep(1)
    assert cache.get_nowait("a", not_before=clock.now) is None
    assert cache.get("a", never, not_before=clock.now) == b"old"
    store.write("key", b"new")
    assert cache.get("a", never, not_before=clock.now) == b"old"
    clock.sleep(1)
    assert cache.get("a", read, not_before=clock.now) == b"new"


def test_a_stale_value_that_no_version_stands_for_is_made_again(cache, clock):
    cache.get("a", lambda: observe_unversioned() or b"old")
    clock.sleep(1)
    assert cache.get("a", lambda: b"new", not_before=clock.now) == b"new"


def test_a_value_has_the_age_and_the_objects_of_its_cached_parts(cache, clock, store):
    version = cache.get("part", lambda: store.read("key").stat.version)
    clock.sleep(5)
    gather(evidence := Evidence(), lambda: cache.get("whole", lambda: cache.get("part", never)))
    assert evidence.checked_at == 0
    assert evidence.observations == {(store, "key", version)}


def test_a_failure_is_remembered_only_briefly(cache, clock):
    for compute in (Mock(side_effect=StoreError("it is down")), never):
        with pytest.raises(StoreError, match="it is down"):
            cache.get("a", compute)
    clock.sleep(1.01 * FAILURE_MEMORY_SECONDS)
    assert cache.get("a", lambda: b"back") == b"back"


def test_one_callers_timeout_is_not_held_against_the_next(cache, clock):
    job = Job(patience=1)
    clock.sleep(2)
    with pytest.raises(StalledError):
        job.run(lambda: cache.get("a", job.check))
    assert cache.get("a", lambda: b"value") == b"value"


def test_only_values_that_are_worth_it_are_spilled(new_spill):
    cache = Cache(ROOM_FOR_THREE, new_spill(MIB))
    fill(cache, [0], Keep.OR_SPILL)
    fill(cache, [1], Keep.OR_SPILL, size=100)
    fill(cache, range(2, 6))
    assert (held(cache), in_memory(cache)) == ([0, 3, 4, 5], [3, 4, 5])
    np.testing.assert_array_equal(cache.get(0, never), chunk(0))


def test_a_full_spill_area_drops_its_oldest(new_spill):
    cache = Cache(ROOM_FOR_THREE, spill := new_spill(2 * SIZE))
    fill(cache, range(8), Keep.OR_SPILL)
    assert held(cache) == [3, 4, 5, 6, 7]
    assert sum(path.stat().st_size for path in spill.folder.iterdir()) == spill.used == 2 * SIZE


def test_a_value_whose_spill_file_has_gone_is_made_again(new_spill):
    cache = Cache(ROOM_FOR_THREE, spill := new_spill(MIB))
    fill(cache, range(4), Keep.OR_SPILL)
    (path,) = spill.folder.iterdir()
    path.unlink()
    np.testing.assert_array_equal(cache.get(0, lambda: chunk(9)), chunk(9))


def test_the_bookkeeping_of_spilled_values_fits_and_leaves_room_for_others(new_spill):
    cache, numbers, size = Cache(200_000, new_spill(64 * MIB)), range(600), 4096
    for number in numbers:
        fill(cache, [number], Keep.OR_SPILL, size)
        assert cache.used <= cache.capacity
    ready = in_memory(cache, numbers)
    assert len(ready) * size > cache.capacity // 2
    assert len(held(cache, numbers)) > 2 * len(ready)
    for number in numbers:
        cache.discard(number)
    assert cache.used == 0


@pytest.mark.parametrize("dtype", [object, np.dtypes.StringDType()], ids=["object", "string"])
def test_evicting_strings_fails_no_other_read(new_spill, dtype):
    cache = Cache(ROOM_FOR_THREE, new_spill(MIB))
    strings = np.array([f"name {n}" for n in range(2000)], dtype)
    cache.get(0, strings.copy, keep=Keep.OR_SPILL)
    fill(cache, range(1, 6), Keep.OR_SPILL)
    assert held(cache) == [1, 2, 3, 4, 5]
    np.testing.assert_array_equal(cache.get(0, strings.copy), strings)


def test_an_image_is_read_after_remote_strings(tmp_path, web):
    names = np.array([f"name {n}" for n in range(2000)], np.dtypes.StringDType())
    zarr.create_array(tmp_path / "names", shape=names.shape, dtype=str)[...] = names
    image = noise((32, 512, 512))
    create(tmp_path / "image", None, image, chunks=(2, 512, 512), compressors=None)
    options = {"memory": "16M", "spill_size": "64M", "state_dir": tmp_path / "state"}
    strings = fsmount.open(f"{web.url}/names", **options)
    pixels = fsmount.open(f"{web.url}/image", **options)
    assert strings[7].read() == "name 7"
    for z, plane in enumerate(image):
        np.testing.assert_array_equal(pixels[z].read(), plane)
    np.testing.assert_array_equal(strings.read(), names)
    assert web.chunk_requests()["names/c/0"] == 2, "the strings were never evicted"


def test_strings_are_staged_in_a_transaction_that_outgrows_memory(tmp_path):
    names = np.array([f"name {n}" for n in range(100_000)], np.dtypes.StringDType())
    image = noise((32, 512, 512))
    stored_names = zarr.create_array(tmp_path / "names", shape=names.shape, dtype=str)
    stored_image = zarr.create_array(tmp_path / "image", shape=image.shape, dtype=image.dtype)
    options = {"writable": True, "memory": "16M", "state_dir": tmp_path / "state"}
    strings, pixels = (fsmount.open(tmp_path / name, **options) for name in ("names", "image"))
    with fsmount.transaction():
        for z, plane in enumerate(image):
            pixels[z] = plane
        strings[...] = names
    np.testing.assert_array_equal(stored_names[...], names)
    np.testing.assert_array_equal(stored_image[...], image)
