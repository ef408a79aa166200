"""Commits of ordinary files, removals and moves, and merging with what was read."""

import os

import numpy as np
import pytest

from fsmount.store.errors import ConflictError
from fsmount.store.kv.streams import PIECE_BYTES
from tests.support.commits import KINDS, PLAIN, site_fixture
from tests.support.saving import noise

site = site_fixture(KINDS)
plain = site_fixture([*PLAIN, "memory"])


@pytest.mark.parametrize("size", [0, 10, 100_000, 2 * PIECE_BYTES + 1])
def test_a_file_is_stored_replaced_moved_and_removed(plain, size):
    first, second = os.urandom(size), os.urandom(size + 1)
    assert plain.put("out/a.csv", first, replaces=None)
    version = plain.store.stat("out/a.csv")
    assert plain.put("out/a.csv", first) is None
    assert plain.store.stat("out/a.csv") == version
    with pytest.raises(ConflictError):
        plain.put("out/a.csv", second, replaces=None)
    assert plain.put("out/a.csv", second, replaces=version.fingerprint)
    plain.put("b.csv", first)
    plain.commit(lambda t: t.move(plain.store, "out/a.csv", "b.csv"))
    assert plain.objects() == {"b.csv": second}
    plain.commit(lambda t: t.remove(plain.store, "b.csv"))
    assert plain.objects() == {}


def test_an_array_is_moved_replaced_and_removed(site):
    site.create("a", noise((70, 300, 9)))
    site.commit(lambda t: t.move(site.store, "a", "b"))
    assert site.open("a") is None
    np.testing.assert_array_equal(site.read("b"), noise((70, 300, 9)))
    site.create("b", other := np.arange(6.0).reshape(2, 3), replacing=True)
    np.testing.assert_array_equal(site.read("b"), other)
    versions = site.store.objects_below("b")
    assert len(versions) == 2
    assert site.create("b", other, replacing=True) is None
    assert site.store.objects_below("b") == versions
    site.commit(lambda t: t.remove(site.store, "b"))
    assert site.open("b") is None
    assert site.store.objects_below("b") == {}


def test_only_what_differs_from_what_was_read_counts(site):
    site.create("a", read := noise((8, 8)))
    theirs, ours = read.copy(), read.copy()
    theirs[1, 1] = ours[2, 2] = theirs[3, 3] = ours[3, 3] = 50000
    site.write("a", theirs)
    assert site.write("a", read, as_read=read) is None
    site.write("a", ours, as_read=read)
    np.testing.assert_array_equal(site.read("a"), merged := np.maximum(theirs, ours))
    ours[1, 1] = ours[5, 5] = 50001
    with pytest.raises(ConflictError, match=r"1 element, at \(\w+=1, \w+=1\)"):
        site.write("a", ours, as_read=read)
    np.testing.assert_array_equal(site.read("a"), merged)
