"""Expiring too much costs a check. Expiring too little serves stale data."""

import math
import weakref
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from fsmount.store.runtime import expiry
from fsmount.store.runtime.expiry import Expiries

NAMES = "abcdefgh"


def test_the_latest_time_of_any_of_the_names_counts():
    expiries = Expiries()
    expiries.expire("ab", 5)
    expiries.expire("bc", 3)
    assert [expiries.not_before(name) for name in "abcd"] == [5, 5, 3, -math.inf]
    assert expiries.not_before("cad") == 5
    expiries.expire_all(4)
    expiries.expire_all(1)
    assert [expiries.not_before(name) for name in "abcd"] == [5, 5, 4, 4]


def test_only_the_newest_names_are_kept():
    class Name:
        pass

    expiries, alive, count = Expiries(), weakref.WeakSet(), 3 * expiry._MOST_NAMES
    for moment in range(count):
        alive.add(name := Name())
        expiries.expire([name], moment)
    assert len(alive) == expiry._MOST_NAMES
    assert expiries.not_before([name]) == count - 1
    assert expiries.not_before([Name()]) == count - expiry._MOST_NAMES - 1


@given(st.lists(st.tuples(st.none() | st.text(NAMES, min_size=1), st.integers(0, 50))))
def test_forgetting_names_never_makes_an_answer_earlier(steps):
    expiries, exact = Expiries(), dict.fromkeys(NAMES, -math.inf)
    with mock.patch.object(expiry, "_MOST_NAMES", 3):
        for names, moment in steps:
            if names:
                expiries.expire(names, moment)
            else:
                expiries.expire_all(moment)
            exact |= {name: max(exact[name], moment) for name in names or NAMES}
            for name in NAMES:
                assert exact[name] <= expiries.not_before(name) <= max(exact.values())
