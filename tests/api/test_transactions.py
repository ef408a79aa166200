"""`fsmount.transaction()` when other threads write."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import fsmount
from tests.support.saving import eventually


@pytest.fixture
def array(tmp_path):
    return fsmount.create(tmp_path / "a.zarr", 4, "uint8", chunks=1)


@pytest.fixture
def stored(array, tmp_path):
    return lambda: zarr.open_array(tmp_path / "a.zarr", mode="r")[...].tolist()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(3) as made:
        yield made


def test_threads_that_join_commit_together_or_not_at_all(array, stored, pool):
    def fill(last):
        def write(index):
            with transaction.join():
                array[index] = index + 1

        with fsmount.transaction() as transaction:
            list(pool.map(write, range(3)))
            assert stored() == [0, 0, 0, 0]
            array[3] = last

    with pytest.raises(fsmount.UsageError):
        fill(256)
    assert stored() == [0, 0, 0, 0]
    fill(4)
    assert stored() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "escape",
    [
        lambda array: array.__setitem__(1, 2),
        lambda array: array[1].write_async(2).result(),
        lambda array: array.resize([9]),
    ],
    ids=["assignment", "write_async", "resize"],
)
def test_a_write_that_escapes_is_refused_even_if_nobody_looks(array, stored, pool, escape):
    def fill():
        with fsmount.transaction():
            array[0] = 1
            assert "join" in str(pool.submit(escape, array).exception())

    with pytest.raises(fsmount.UsageError, match="outside a transaction"):
        fill()
    assert stored() == [0, 0, 0, 0]


def test_a_failure_in_a_joined_thread_commits_nothing(array, stored, pool):
    def fail(transaction):
        with transaction.join():
            array[1] = 2
            raise KeyError("half done")

    def fill():
        with fsmount.transaction() as transaction:
            array[0] = 1
            pool.submit(fail, transaction).exception()

    with pytest.raises(fsmount.Error, match="half done"):
        fill()
    assert stored() == [0, 0, 0, 0]


def test_a_block_that_ends_before_its_threads_commits_nothing(array, stored, pool):
    has_joined, has_ended = threading.Event(), threading.Event()

    def dawdle(transaction):
        with transaction.join():
            array[0] = 1
            has_joined.set()
            has_ended.wait(60)
            array[1] = 2

    def fill():
        with fsmount.transaction() as transaction:
            late.append(pool.submit(dawdle, transaction))
            has_joined.wait(60)

    late = []
    with pytest.raises(fsmount.UsageError, match="another thread"):
        fill()
    has_ended.set()
    assert isinstance(late[0].exception(), fsmount.UsageError)
    assert stored() == [0, 0, 0, 0]


def test_a_thread_may_have_a_transaction_of_its_own(array, stored, pool):
    def write():
        with fsmount.transaction():
            array[1] = 2

    with fsmount.transaction():
        array[0] = 1
        pool.submit(write).result()
        assert stored() == [0, 2, 0, 0]
    pool.submit(array.__setitem__, 2, 3).result()
    assert stored() == [1, 2, 3, 0]


def test_a_background_write_that_fails_is_logged(tmp_path, caplog):
    array = fsmount.create(tmp_path / "a.zarr", 4, "uint8")
    (tmp_path / "a.zarr/c").mkdir()
    (tmp_path / "a.zarr/c/0").write_bytes(b"not a chunk")
    array[:2].write_async(np.ones(2, "u1"))
    assert eventually(lambda: "a.zarr/c/0" in caplog.text)


def test_a_thread_that_inherits_the_context_has_joined(array, stored):
    with fsmount.transaction():
        asyncio.run(asyncio.to_thread(array.__setitem__, 1, 2))
        assert stored() == [0, 0, 0, 0]
    assert stored() == [0, 2, 0, 0]
