"""Requests that are given up on, at moments that a real mount meets only by chance."""

import contextlib
import errno
import math
import os
import struct
import threading
import time

import numpy as np
import pytest

from fsmount.config.options import Options
from fsmount.fuse import protocol
from fsmount.fuse.protocol import NUMBER, TRANSFER_IN, Opcode
from fsmount.paths.opening import open_source
from fsmount.store.errors import StalledError
from fsmount.store.runtime.cache import _Flight
from fsmount.store.runtime.jobs import Job, JobLock, current_job
from fsmount.store.runtime.memory import Allowance
from fsmount.store.writing.transactions import journalling
from tests.support.kernel import OLD, Kernel, OpenFile, opening
from tests.support.saving import create, eventually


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
    kernel.send(*handle.write(0, b"\1\1"))
    with held(lock):
        kernel.times_out(*handle.write(2, b"\1\1"))
    kernel.send(*handle.write(4, b"\1\1\1\1"))
    kernel.times_out(*handle.flush)
    assert kernel.refusals() == ["one of its writes failed: no progress for 0.5 s"]
    np.testing.assert_array_equal(kernel.array[...], OLD)


@pytest.mark.parametrize("start", [Kernel.edit, Kernel.save])
def test_a_release_that_is_kept_waiting_still_commits(kernel, start):
    handle, lock = start(kernel)
    kernel.send(*handle.write(0, b"\1" * 8))
    with held(lock):
        kernel.times_out(*handle.release)
        kernel.times_out(*opening(kernel.find("raw/data.npy")))
    eventually(lambda: not len(kernel.saving.closing))
    np.testing.assert_array_equal(kernel.array[...], OLD + 1)


def test_a_late_answer_does_not_revive_a_commit_that_has_been_reported_failed(kernel, monkeypatch):
    answered, write_journal = threading.Event(), journalling.write_journal

    def write_late(*arguments):
        answered.wait()
        kernel.store.stat("raw/zarr.json")
        return write_journal(*arguments)

    monkeypatch.setattr(journalling, "write_journal", write_late)
    handle, _ = kernel.edit()
    kernel.send(*handle.write(0, b"\1" * 8))
    kernel.times_out(*handle.flush)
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


@contextlib.contextmanager
def kept_late(kernel, monkeypatch, method):
    """That method of the file system gives its result only after the block."""
    original, is_late, has_ended = getattr(kernel.files, method), threading.Event(), []
    undo = kernel.operations.requests._undo

    def late(*arguments):
        current_job().before_waiting()
        result = original(*arguments)
        result = iter(list(result)) if method == "entries" else result
        is_late.wait()
        return result

    with monkeypatch.context() as patch:
        patch.setattr(kernel.files, method, late)
        patch.setattr(kernel.operations.requests, "_undo", lambda r: has_ended.append(undo(r)))
        yield
        is_late.set()
        eventually(lambda: has_ended)
    assert {len(replies) for replies in kernel.replies.values()} == {1}


def test_a_late_lookup_leaves_no_inode(kernel, monkeypatch):
    with kept_late(kernel, monkeypatch, "lookup"):
        kernel.times_out(Opcode.LOOKUP, kernel.files.inodes.root, b"raw\0")
    eventually(lambda: len(kernel.files.inodes) == 1)


def test_a_late_listing_leaves_no_inodes(kernel, monkeypatch):
    folder = kernel.find("raw")
    with kept_late(kernel, monkeypatch, "entries"):
        (number,) = NUMBER.unpack_from(kernel.send(Opcode.OPENDIR, folder, bytes(8)))
        kernel.times_out(Opcode.READDIRPLUS, folder, TRANSFER_IN.pack(number, 0, 4096, 0))
    eventually(lambda: len(kernel.files.inodes) == 2)


@pytest.mark.parametrize("flags", [os.O_RDONLY, os.O_RDWR])
def test_a_late_open_leaves_no_handle_and_no_stale_pages(kernel, monkeypatch, flags):
    inode = kernel.find("raw/data.raw")
    inode.pages_true_at = -math.inf
    with kept_late(kernel, monkeypatch, "open"):
        kernel.times_out(*opening(inode, flags))
    eventually(lambda: (inode.opens, inode.opens_dropping_pages, inode.edit) == (0, 0, None))
    assert not OpenFile(inode, kernel.send(*opening(inode))).flags & protocol.OPEN_KEEP_CACHE


def test_a_late_create_leaves_no_inode_and_no_writer(kernel, monkeypatch):
    kernel.files.folder(parent := kernel.find("raw"))
    with kept_late(kernel, monkeypatch, "open_created"):
        kernel.times_out(
            Opcode.CREATE, parent, protocol.CREATE_IN.pack(os.O_WRONLY, 0o644) + b"a.tmp\0"
        )
    draft = kernel.files.child(parent, "a.tmp")
    eventually(lambda: (len(kernel.files.inodes), draft.handles) == (2, set()))


def test_every_try_at_a_read_is_for_the_handles_owner_which_leaves_at_release(kernel, monkeypatch):
    inode, jobs = kernel.find("raw/data.raw"), []
    file = OpenFile(inode, kernel.send(*opening(inode)))
    handle = kernel.operations._handles[file.number]

    def read(*_, wait, **__):
        jobs.append(current_job())
        return b"a" if wait else None

    monkeypatch.setattr(handle, "read", read)
    kernel.send(*file.read(0, 1))
    assert [(job.may_wait, job.owner) for job in jobs] == [(w, handle.owner) for w in (False, True)]
    assert not handle.owner.is_gone
    kernel.send(*file.release)
    eventually(lambda: handle.owner.is_gone)


def test_what_is_not_implemented_says_so(kernel):
    getxattr = 22
    assert kernel.ask(getxattr, kernel.files.inodes.root, bytes(8)) == (errno.ENOSYS, b"")


@pytest.mark.parametrize(
    ("minor", "offered", "agreed"),
    [(31, [0x3FFFFFF], (31, 1 << 18, 0)), (45, [2**32 - 1] * 2, (39, 1 << 18 | 1 << 30, 1 << 4))],
)
def test_only_features_that_the_kernel_offers_are_asked_for(minor, offered, agreed):
    init = struct.pack(f"={3 + len(offered)}I", 7, minor, 1 << 17, *offered)
    wanted = protocol.Feature.PARALLEL_DIROPS | protocol.Feature.DIRECT_IO_ALLOW_MMAP
    words = struct.unpack("=16I", protocol.agree(memoryview(init), wanted))
    assert (words[1], words[3], words[8]) == agreed


def test_looking_up_a_listed_folder_asks_nothing_of_the_store(kernel):
    before = kernel.store.traffic["requests"]
    kernel.find("raw")
    assert kernel.store.traffic["requests"] == before


def test_an_append_leaves_what_is_known_of_other_folders(kernel):
    kernel.find("raw/data.npy")
    handle, _ = kernel.save("table/append", b"more.csv")
    kernel.send(*handle.write(0, b"n\n2\n"))
    kernel.files.saving.closing.begin(kernel.operations._handles[handle.number])()
    before = kernel.store.traffic["requests"]
    kernel.find("raw/data.npy")
    assert kernel.store.traffic["requests"] == before
    assert kernel.files.folder(kernel.find("table")).path.table.row_count == 2


def test_an_ordinary_file_in_an_array_leaves_what_is_known_of_other_folders(kernel):
    kernel.find("table/data.csv")
    handle, _ = kernel.save("raw", b"notes.txt")
    kernel.send(*handle.write(0, b"seen"))
    kernel.files.saving.closing.begin(kernel.operations._handles[handle.number])()
    before = kernel.store.traffic["requests"]
    kernel.find("table/data.csv")
    assert kernel.store.traffic["requests"] == before
    assert kernel.saving.status()["committed"] == 1
