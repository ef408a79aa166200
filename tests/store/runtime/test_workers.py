"""No failure goes missing, and no thread outlasts its workers."""

import gc
import logging
import queue
import threading
import weakref
from logging.handlers import QueueHandler
from unittest.mock import Mock

import pytest

from fsmount.store.errors import StalledError, StoreError
from fsmount.store.runtime.jobs import Job, current_job
from fsmount.store.runtime.workers import CORES, WAITING_THREADS, log

HUNG = 60
"""Seconds after which a wait is given up."""
STARTERS = {
    "start": lambda workers, task: workers.start("the task", task, waits=False),
    "start, waiting": lambda workers, task: workers.start("the task", task, waits=True),
    "spawn": lambda workers, task: workers.spawn("the task", task),
    "repeat": lambda workers, task: workers.repeat("the task", 0, task),
}


@pytest.fixture
def next_record(caplog):
    caplog.set_level(logging.INFO, log.name)
    log.addHandler(handler := QueueHandler(queue.SimpleQueue()))
    yield lambda: handler.queue.get(timeout=HUNG)
    log.removeHandler(handler)


@pytest.mark.parametrize("starter", STARTERS)
@pytest.mark.parametrize(
    ("error", "level"), [(StoreError("the cause"), "INFO"), (TypeError("the cause"), "ERROR")]
)
def test_a_failure_is_logged_with_a_traceback_unless_it_is_explained(
    workers, next_record, starter, error, level
):
    started = threading.Event()

    def fail_once():
        started.wait(HUNG)
        workers.close()
        raise error

    STARTERS[starter](workers, fail_once)
    started.set()
    record = next_record()
    assert record.levelname == level
    assert record.message.startswith("the task failed")
    assert "the cause" in record.message
    assert ("Traceback" in record.message) == (level == "ERROR")


def test_spawn_gives_the_result_or_none(workers):
    assert workers.spawn("the task", current_job, job := Job()).result(HUNG) is job
    assert workers.spawn("the task", Mock(side_effect=TypeError)).result(HUNG) is None


def test_a_started_task_is_a_background_job_of_its_own(workers):
    jobs = queue.SimpleQueue()
    Job(1).run(lambda: workers.start("the task", lambda: jobs.put(current_job()), waits=True))
    job = jobs.get(timeout=HUNG)
    assert (job.background, job.patience) == (True, 600)


def test_repeat_goes_on_after_failures_and_ends_at_close(workers):
    threads, finished = [], threading.Event()

    def fail_twice_then_close():
        threads.append(threading.current_thread())
        if len(threads) < 3:
            raise TypeError
        workers.close()
        finished.set()

    workers.repeat("the task", 0, fail_twice_then_close)
    assert finished.wait(HUNG)
    threads[0].join(HUNG)
    assert not threads[0].is_alive()
    assert len(threads) == 3


def test_repeating_a_task_again_adds_no_thread_and_close_cuts_its_pause_short(workers):
    task = Mock()
    for _ in range(3):
        workers.repeat("hourly", 3600, task)
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "hourly")
    workers.close()
    thread.join(HUNG)
    assert not thread.is_alive()
    task.assert_not_called()


@pytest.mark.parametrize("waits", [False, True])
def test_run_all_takes_each_item_once_as_the_callers_job(workers, waits):
    job, seen = Job(), []

    def note(item):
        seen.append((item, current_job() is job))

    job.run(lambda: workers.run_all(note, range(500), waits=waits))
    assert sorted(seen) == [(item, True) for item in range(500)]


def test_run_all_uses_as_many_threads_as_its_width(workers):
    together, threads = threading.Barrier(4, timeout=HUNG), set()

    def meet(_):
        threads.add(threading.get_ident())
        together.wait()

    workers.run_all(meet, range(40), waits=True, width=4)
    assert len(threads) == 4


def test_run_all_takes_no_item_after_a_failure(workers):
    function = Mock(side_effect=[None, StoreError("the second"), None])
    with pytest.raises(StoreError, match="the second"):
        workers.run_all(function, range(3), waits=True, width=1)
    assert function.call_count == 2


def test_run_all_raises_a_helpers_failure(workers):
    together, caller = threading.Barrier(2, timeout=HUNG), threading.get_ident()

    def fail_in_the_helper(_):
        together.wait()
        if threading.get_ident() != caller:
            raise StoreError("in the helper")

    with pytest.raises(StoreError, match="in the helper"):
        workers.run_all(fail_in_the_helper, range(2), waits=True)


def test_nested_calls_finish_with_every_thread_taken(workers):
    together, seen = threading.Barrier(WAITING_THREADS + 2, timeout=HUNG), []

    def outer(_):
        together.wait()
        workers.run_all(seen.append, range(3), waits=True)

    # Two callers and their helpers, which are the whole pool.
    other = workers.spawn("other", lambda: workers.run_all(outer, range(2), waits=True))
    workers.run_all(outer, range(WAITING_THREADS), waits=True)
    other.result(HUNG)
    assert sorted(seen) == sorted([0, 1, 2] * together.parties)


def test_run_all_still_works_after_close(workers):
    workers.close()
    workers.run_all((seen := []).append, range(5), waits=True)
    assert seen == [0, 1, 2, 3, 4]


def test_finished_items_renew_the_jobs_patience_only_if_they_are_progress(workers, clock):
    def run(**settings):
        Job(2.5).run(lambda: workers.run_all(clock.sleep, [1] * 9, waits=True, width=1, **settings))

    run()
    assert clock.now == 9
    with pytest.raises(StalledError):
        run(is_progress=False)
    assert clock.now == 9 + 3


def test_a_helper_that_never_ran_keeps_nothing_alive(workers):
    release = threading.Event()
    for _ in range(CORES):
        workers.start("busy", lambda: release.wait(HUNG), waits=False)
    function = Mock()
    workers.run_all(function, range(5), waits=False)
    watched = weakref.ref(function)
    del function
    gc.collect()
    is_freed = watched() is None
    release.set()
    assert is_freed
