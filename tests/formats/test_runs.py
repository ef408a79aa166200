"""Runs of bytes with gaps between them, beside a plain list of their offsets."""

import itertools

import numpy as np
import pytest

from fsmount.formats.runs import Runs


@pytest.mark.parametrize(
    "runs", [Runs(3, 2, 5, 4), Runs(0, 4, 4, 3), Runs(2, 6, 6), Runs(1, 1, 3, 5)]
)
def test_every_stretch_of_a_file(runs):
    ours = [offset for run in runs for offset in run]
    assert runs.stop == ours[-1] + 1
    for start, stop in itertools.combinations(range(runs.stop + 3), 2):
        inside = [offset for offset in ours if start <= offset < stop]
        assert np.arange(start, stop)[runs.within(start, stop)].tolist() == inside
        assert ours[runs.bytes_before(start) : runs.bytes_before(stop)] == inside
