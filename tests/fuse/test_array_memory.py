"""Whatever the order of a file, reading it stays near the budget."""

import subprocess

import pytest

from fsmount.store.runtime.engine import MIB
from tests.support.mounts import peak_memory
from tests.support.needs import IS_LONG
from tests.support.view_chains import random_case, write_repeating

MEMORY, MOST_OVER = 128 * MIB, 250e6
CASES = {
    "transposed planes": ((384, 1024, 1024), "u2", (1, 1024, 1024), "transpose_x+y+z"),
    "long in time": ((8760, 150, 150), "f4", (8760, 5, 5), "."),
    "median": ((256, 1024, 1024), "u2", (1, 1024, 1024), "bin_64_median"),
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
