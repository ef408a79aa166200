"""What a value was made from, as several threads report it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fsmount.store.kv.values import Stat
from fsmount.store.runtime.evidence import Evidence, gather, gathering, observe_unversioned

THREADS = 8


class Yielding(float):
    """Lets other threads run while it is compared, where a real switch is too rare to meet."""

    def __lt__(self, other):
        for _ in range(int(self)):  # so that the younger times are stored last
            threading.Event().wait(1e-6)
        return float(self) < float(other)


def observe(store, key, version):
    if evidence := gathering.get():
        evidence.observe_all(store, {key: version and Stat(1, version, 0)})


def part(checked_at, *keys):
    made = Evidence()
    made.checked_at = checked_at
    made.observations = {("store", key, "1") for key in keys}
    return made


@pytest.mark.parametrize(
    "report",
    [Evidence.age_to, lambda whole, moment: whole.absorb(part(moment))],
    ids=["age_to", "absorb"],
)
def test_the_oldest_time_of_many_threads_is_kept(report):
    together = threading.Barrier(THREADS, timeout=60)

    def report_together(whole, moment):
        together.wait()
        report(whole, Yielding(moment))

    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(20):
            whole = part(1000)
            list(pool.map(report_together, [whole] * THREADS, range(1, THREADS + 1)))
            assert whole.checked_at == 1


def test_the_observations_of_many_threads_are_all_kept():
    whole, keys = Evidence(), range(1000)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda key: whole.absorb(part(0, key)), keys))
    assert whole.observations == part(0, *keys).observations
    assert whole.confirmable


def test_past_its_room_it_stops_growing_and_cannot_be_confirmed():
    whole = Evidence(room=2)
    whole.absorb(part(2, "a", "b"))
    assert whole.confirmable
    whole.absorb(part(1, "c"))
    assert (len(whole.observations), whole.confirmable, whole.checked_at) == (2, False, 1)


def test_reads_are_reported_to_the_innermost_evidence_until_it_is_absorbed():
    outer, inner = Evidence(), Evidence()

    def work():
        gather(inner, lambda: (observe("store", "inner", None), observe_unversioned()))
        observe("store", "outer", "1")

    gather(outer, work)
    observe("store", "afterwards", "1")
    assert (outer.observations, outer.confirmable) == ({("store", "outer", "1")}, True)
    outer.absorb(inner)
    assert {key for _, key, _ in outer.observations} == {"inner", "outer"}
    assert not outer.confirmable
