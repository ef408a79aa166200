"""Requests that are given up on, at moments that a real mount meets only by chance."""

import contextlib
import errno
import math
import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import pyfuse3
import pytest
import trio

from fsmount.config.options import Options
from fsmount.fuse.deadlines import RecentStalls
from fsmount.fuse.filesystem import Filesystem
from fsmount.fuse.kernel import Operations
from fsmount.paths.stored import open_source, top_of
from fsmount.saving.operations import Saving
from fsmount.saving.writers import Writer
from fsmount.store.errors import StalledError
from fsmount.store.runtime.cache import _Flight
from fsmount.store.runtime.jobs import Job, JobLock, current_job
from fsmount.store.runtime.memory import Allowance
from fsmount.store.writing.transactions import plan
from fsmount.tree.folders import DatasetFolder
from fsmount.tree.root import Root
from tests.support import tables
from tests.support.saving import create, eventually

OLD = np.zeros(8, "uint8")
CALLER = SimpleNamespace(pid=0)


class Kernel:
    """Sends the requests that the kernel would."""

    def __init__(self, folder, engine):
        self.array = create(folder, "raw", OLD, chunks=(4,))
        tables.write(folder / "table/part-0.parquet", {"n": [1]})
        options = Options(writable=True, timeout=0.5)
        source = open_source(str(folder), options, engine)
        self.store = source.catalog.store
        self.saving = Saving(
            engine, lambda i: self.files.folder(i), lambda _: None, lambda _: Writer()
        )
        self.saving.recover(source)
        root = Root("", lambda: DatasetFolder(top_of(source)), engine.workers)
        self.files = Filesystem(root, options, engine, dict, self.saving)
        self.operations = Operations(self.files)

    def send(self, request, *arguments):
        return trio.run(getattr(self.operations, request), *arguments)

    def times_out(self, request, *arguments):
        with pytest.raises(pyfuse3.FUSEError) as raised:
            self.send(request, *arguments)
        assert raised.value.errno == errno.EIO

    def find(self, path):
        inode = self.files.inodes.root
        for name in path.split("/"):
            entry = self.files.lookup(inode, name)
            inode = self.files.inodes.remember(inode, name, entry.node, entry.attributes.number)
        return inode

    def edit(self):
        inode = self.find("raw/data.raw")
        return self.send("open", inode.number, os.O_WRONLY, CALLER).fh, inode.edit.lock

    def save(self, folder="raw", name=b"data.raw"):
        self.files.folder(parent := self.find(folder))
        opened, entry = self.send("create", parent.number, name, 0, os.O_WRONLY, CALLER)
        return opened.fh, self.files.inodes[entry.st_ino].node.lock

    def refusals(self):
        return [refusal["reason"] for refusal in self.saving.status()["refused"]]


@contextlib.contextmanager
def held(lock):
    """By a job of its own: waiters live on the holder's progress, and other tests share ours."""
    Job().run(lock.acquire)
    yield
    lock.release()


@pytest.fixture
def kernel(tmp_path, engine):
    return Kernel(tmp_path, engine)


@pytest.mark.parametrize("start", [Kernel.edit, Kernel.save])
def test_a_file_that_lost_a_write_is_not_committed(kernel, start):
    handle, lock = start(kernel)
    kernel.send("write", handle, 0, b"\1\1")
    with held(lock):
        kernel.times_out("write", handle, 2, b"\1\1")
    kernel.send("write", handle, 4, b"\1\1\1\1")
    kernel.times_out("flush", handle)
    assert kernel.refusals() == ["one of its writes failed: no progress for 0.5 s"]
    np.testing.assert_array_equal(kernel.array[...], OLD)


@pytest.mark.parametrize("start", [Kernel.edit, Kernel.save])
def test_a_release_that_is_kept_waiting_still_commits(kernel, start):
    handle, lock = start(kernel)
    kernel.send("write", handle, 0, b"\1" * 8)
    with held(lock):
        kernel.times_out("release", handle)
        kernel.times_out("open", kernel.find("raw/data.npy").number, os.O_RDONLY, CALLER)
    eventually(lambda: not len(kernel.saving.closing))
    np.testing.assert_array_equal(kernel.array[...], OLD + 1)


def test_a_late_answer_does_not_revive_a_commit_that_has_been_reported_failed(kernel, monkeypatch):
    answered, emit_changes = threading.Event(), plan.emit_changes

    def emit_late(*arguments):
        answered.wait()
        kernel.store.stat("raw/zarr.json")
        emit_changes(*arguments)

    monkeypatch.setattr(plan, "emit_changes", emit_late)
    handle, _ = kernel.edit()
    kernel.send("write", handle, 0, b"\1" * 8)
    kernel.times_out("flush", handle)
    answered.set()
    kernel.saving.commits.wait_until_idle()
    np.testing.assert_array_equal(kernel.array[...], OLD)
    assert eventually(kernel.refusals) == ["no progress for 0.5 s"]


def test_a_waiter_does_not_live_on_jobs_that_only_start():
    waiter = Job(patience=0.1)
    time.sleep(0.1)
    with pytest.raises(StalledError):
        waiter.wait_on(lambda seconds: False, lambda: [Job()])


def test_a_cached_chunk_is_no_sign_that_a_server_answers(tmp_path, engine, web):
    create(tmp_path, "raw", OLD + 1, chunks=(4,))
    array, first = open_source(web.url + "/raw", Options(), engine).catalog.open(""), (range(1),)
    fetching, repeating = Job(), Job()
    fetching.run(lambda: array.read(first))
    repeating.run(lambda: array.read(first))
    assert repeating.last_progress == -math.inf < fetching.last_progress


def test_a_wait_for_memory_ends_though_its_holders_keep_failing():
    allowance, waiter = Allowance(1), Job(patience=0.3)
    holdings = [allowance.reserve(0) for _ in range(10)]
    for holding in (last := allowance.reserve(1), *holdings):
        Job().run(holding.__enter__)
    for number, holding in enumerate([*holdings, last]):
        threading.Timer(0.15 * number, holding.__exit__, [None] * 3).start()
    with pytest.raises(StalledError):
        waiter.run(allowance.reserve(1).__enter__)


def test_whoever_takes_over_a_lock_or_a_value_takes_over_the_progress():
    lock, first, second, third = JobLock(), Job(), Job(), Job()
    first.note_progress()
    first.run(lock.acquire)
    lock.release()
    second.run(lock.acquire)
    flight = first.run(_Flight)
    flight.done.set()
    third.run(flight.wait)
    assert first.last_progress == second.last_progress == third.last_progress


def test_a_lookup_that_queued_behind_a_stall_gets_less_time(kernel, monkeypatch):
    answered, patiences = threading.Event(), []

    def stall(*_):
        patiences.append(current_job().patience)
        answered.wait()

    monkeypatch.setattr(kernel.files, "lookup", stall)
    monkeypatch.setattr(kernel.operations, "_stalled_folders", RecentStalls(60))
    for name in (b"first", b"second"):
        kernel.times_out("lookup", kernel.files.inodes.root.number, name, CALLER)
    answered.set()
    eventually(lambda: len(patiences) == 2)
    assert patiences == [0.5, 0.06]


def test_looking_up_a_listed_folder_asks_nothing_of_the_store(kernel):
    before = kernel.store.traffic["requests"]
    kernel.find("raw")
    assert kernel.store.traffic["requests"] == before


def test_an_append_leaves_what_is_known_of_other_folders(kernel):
    kernel.find("raw/data.npy")
    handle, _ = kernel.save("table/append", b"more.csv")
    kernel.send("write", handle, 0, b"n\n2\n")
    kernel.files.saving.closing.begin(kernel.operations._handles[handle])()
    before = kernel.store.traffic["requests"]
    kernel.find("raw/data.npy")
    assert kernel.store.traffic["requests"] == before
    assert kernel.files.folder(kernel.find("table")).path.table.row_count == 2
