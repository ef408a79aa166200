"""Undoing a save that replaced an output brings the old one back, with all that was put in it."""

import numpy as np
import pytest
import zarr

from tests.support.mounts import fsmount
from tests.support.saving import noise

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")


def undo(lab, *commit, check=True):
    return fsmount("undo", lab / "", *commit, check=check)


def last_commit(lab):
    return (lab / ".history/log.txt").read_text()[:8]


def test_an_undo_names_the_path_of_what_it_undid(lab):
    zarr.create_group(lab.store())
    np.save(lab / "a.npy", old := noise((3, 3)))
    np.save(lab / "a/data.npy", old + 1)
    for values in (old, old + 1):
        commit = last_commit(lab)
        assert undo(lab).stdout == f"Undid {commit} (/a/data.npy), as commit {last_commit(lab)}.\n"
        np.testing.assert_array_equal(np.load(lab / "a/data.npy"), values)
