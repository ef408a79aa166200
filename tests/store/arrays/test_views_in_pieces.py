"""Views that compute hold little at a time, however large the read and however many readers."""

import contextlib
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from fsmount.store.arrays.selection import everything
from fsmount.store.arrays.views import index, reduced
from fsmount.store.codecs import native
from fsmount.store.errors import CancelledError
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.jobs import Job
from tests.support import volumes
from tests.support.unmounted import create_array, new_engine, noise, write_array

MEMORY = 8 * MIB
SHAPE = (64, 512, 512)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(reduced, "_PIECE_ELEMENTS", 1 << 18)


@pytest.fixture
def engine(tmp_path):
    with new_engine(tmp_path / "state", memory=MEMORY, spill_size=256 * MIB) as made:
        yield made


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The same 32 MiB, in planes and in cubes."""
    folder, values = tmp_path_factory.mktemp("stored"), noise(SHAPE)
    for name, chunks in {"planes": (1, 512, 512), "cubes": (32, 32, 32)}.items():
        write_array(folder / name, values, chunks, dimension_names=[*"zyx"])
    return folder, values


def viewed(array, chain):
    for name in chain.split("/"):
        array = volumes.apply_view(array, name)
    return array


def read(array):
    return array.read(everything(array.shape))


@contextlib.contextmanager
def traced():
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def fetches():
    counts, read_files = Counter(), native.read_files

    def counted(requests, limit):
        counts.update(path for path, _, _ in requests if "/c/" in path)
        return read_files(requests, limit)

    with mock.patch.object(native, "read_files", counted):
        yield counts


@pytest.mark.parametrize("layout", ["planes", "cubes"])
@pytest.mark.parametrize(
    "chain",
    [
        "window_0to900",
        "as_float64/as_uint8",
        "unpack/bin_2",
        "bin_32_median",
        "bin_4_mode",
        "as_float32/project_z_mean",
    ],
)
def test_only_the_result_grows_with_the_read(engine, stored, layout, chain):
    array = viewed(volumes.open_array(engine, stored[0] / layout), chain)
    with traced() as peak:
        result = read(array)
        assert peak() - result.nbytes < 3 * MEMORY


def test_many_readers_of_nested_views_share_the_budget_and_all_finish(engine, stored):
    folder, values = stored
    inner = viewed(volumes.open_array(engine, folder / "cubes"), "as_float64/project_z_max")
    outer = viewed(inner, "as_float32/bin_8_max/window_0to1000/project_x_min")
    binned = viewed(volumes.open_array(engine, folder / "cubes"), "bin_32_median")

    def client(number):
        array = (inner, outer, binned)[number % 3]
        share = array.shape[-1] // 16
        stretch = range(number % 16 * share, (number % 16 + 1) * share)
        return array.read((*everything(array.shape[:-1]), stretch))

    with traced() as peak, ThreadPoolExecutor(96) as pool:
        results = list(pool.map(client, range(96)))
        assert peak() < 4 * MEMORY
    np.testing.assert_array_equal(results[0], values[:, :, :32].max(axis=0))


@pytest.mark.parametrize("chain", ["unpack", "as_float64/bin_x2"])
def test_readers_that_wait_for_room_hold_no_result(engine, stored, chain):
    array = viewed(volumes.open_array(engine, stored[0] / "planes"), chain)

    def client(z):
        return array.read((range(z, z + 1), *everything(array.shape[1:]))).nbytes

    with traced() as peak, ThreadPoolExecutor(64) as pool:
        assert sum(pool.map(client, range(64))) >= 8 * MEMORY
        assert peak() < 4 * MEMORY


def test_a_median_across_planes_fetches_each_once(engine, stored, fetches):
    folder, values = stored
    result = read(viewed(volumes.open_array(engine, folder / "planes"), "bin_32_median"))
    blocks = values.reshape(2, 32, 16, 32, 16, 32)
    np.testing.assert_array_equal(result, np.quantile(blocks, 0.5, (1, 3, 5), method="lower"))
    assert list(fetches.values()) == [1] * 64


def test_a_cast_of_listed_positions_fetches_each_chunk_once(engine, tmp_path, fetches):
    values = write_array(tmp_path / "a", noise((512, 128, 128)), (512, 8, 8))
    chosen = np.sort(np.random.default_rng(0).choice(512, 200, replace=False))
    listed = index.take(volumes.open_array(engine, tmp_path / "a"), 0, chosen)
    np.testing.assert_array_equal(read(viewed(listed, "as_float32")), values[chosen])
    assert list(fetches.values()) == [1] * 256


def test_blank_pieces_take_no_memory_unless_others_are_written(engine, tmp_path):
    written = create_array(tmp_path / "a", SHAPE, "uint16", (32, 32, 32), fill_value=300)
    blank = read(viewed(volumes.open_array(engine, tmp_path / "a"), "as_uint8"))
    assert (blank.shape, blank.strides, blank[0, 0, 0]) == (SHAPE, (0, 0, 0), 255)
    written[40, 50, 60] = 7
    engine.expire_all()
    expected = np.minimum(written.read().result(), 255)
    array = viewed(volumes.open_array(engine, tmp_path / "a"), "as_uint8")
    np.testing.assert_array_equal(read(array), expected)


@pytest.mark.parametrize("chain", ["as_float32", "bin_2", "project_z_sum"])
def test_a_read_that_nobody_wants_stops(engine, stored, fetches, chain):
    array = viewed(volumes.open_array(engine, stored[0] / "planes"), chain)
    with pytest.raises(CancelledError):
        Job(is_wanted=lambda: len(fetches) < 4).run(lambda: read(array))
    assert len(fetches) < 32
