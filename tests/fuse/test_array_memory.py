"""Whatever the order of a file, reading it stays near the budget."""

import subprocess

import numpy as np
import pytest

from fsmount.store.runtime.engine import MIB
from tests.support.mounts import peak_memory
from tests.support.needs import IS_LONG
from tests.support.unmounted import Tree, new_engine, noise, write_array
from tests.support.view_chains import random_case, write_repeating

MEMORY, MOST_OVER = 128 * MIB, 250e6
_LARGE_CHUNKS = (256, 512, 1024), "u1", (128, 512, 512)
CASES = {
    "transposed planes": ((384, 1024, 1024), "u2", (1, 1024, 1024), "transpose_x+y+z"),
    "long in time": ((8760, 150, 150), "f4", (8760, 5, 5), "."),
    "median": ((256, 1024, 1024), "u2", (1, 1024, 1024), "bin_64_median"),
    "a wide cast, transposed": (*_LARGE_CHUNKS, "as_float64/transpose_x+y+z"),
    "a wide cast, projected": (*_LARGE_CHUNKS, "as_complex128/project_z_mean"),
    "a wide cast, narrowed": (*_LARGE_CHUNKS, "unpack/window_0to80"),
    "a projection of large planes": ((4, 6000, 6000), "u1", (1, 6000, 6000), "project_z_mean"),
    **{f"seed {n}": random_case(n, 512 * MIB) for n in range(40 if IS_LONG else 3)},
}


@pytest.mark.parametrize("case", CASES)
def test_the_peak_stays_near_the_budget(tmp_path, mount, case):
    shape, dtype, chunks, view = CASES[case]
    write_repeating(tmp_path, shape, dtype, chunks)
    mounted = mount(tmp_path, f"memory={MEMORY}")
    file = mounted / view / "data.raw"
    count = subprocess.check_output(["sh", "-c", 'cat "$0" | wc -c', file], timeout=280)
    assert int(count) == file.stat().st_size
    assert peak_memory(mounted.pid) < MEMORY + MOST_OVER


@pytest.mark.parametrize(
    ("view", "compute"),
    [
        ("as_float64", lambda values: values),
        ("as_float64/transpose_x+y+z", lambda values: values.T),
        ("z_3-/unpack/as_uint8", lambda values: values[3:]),
        ("as_float64/project_y_sum", lambda values: values.sum(1)),
        ("project_z_mean", lambda values: values.mean(0)),
    ],
)
def test_cells_that_are_cut_to_fit_have_the_same_values(tmp_path, view, compute):
    values = write_array(tmp_path / "a", noise((9, 701, 900), "u1"), (7, 601, 599))
    with new_engine(tmp_path, memory=16 * MIB) as engine:
        np.testing.assert_array_equal(Tree(tmp_path / "a", engine).load(view), compute(values))
