"""The peak under `memory=128M`, for files whose order runs across the chunks."""

import sys
import time

import numpy as np

from benchmarks import harness
from tests.support.mounts import peak_memory
from tests.support.saving import run_python
from tests.support.view_chains import random_case, write_repeating

BUDGET, MOST_MB_OVER, SEEDS = 128 * harness.MIB, 250, 20
_PLANES, _SERIES = ("u2", (1, 1024, 1024)), ((8760, 400, 400), "f4", (8760, 5, 5))
_ONE_MAP = "import sys, numpy; print(numpy.load(sys.argv[1], mmap_mode='r')[100].sum(dtype='f8'))"


def megabytes_over(
    shape: tuple[int, ...], dtype: object, chunks: tuple[int, ...], view: str
) -> float:
    """`view` may be "one map" instead."""
    with harness.scratch() as folder:
        block = write_repeating(folder, shape, dtype, chunks)
        with harness.fresh_mount(folder, f"memory={BUDGET}") as mount:
            started = time.perf_counter()
            if view == "one map":
                total = float(run_python(_ONE_MAP, mount / "data.npy", check=True).stdout)
                assert total == block[100].sum(dtype="f8") * 80 * 80
                seconds = time.perf_counter() - started
            else:
                seconds = harness.time_read(mount / view / "data.npy", drops_pages=True)
            over = (peak_memory(mount.pid) - BUDGET) / 1e6
    print(f"{shape} {np.dtype(dtype)} in {chunks}, {view}: {seconds:.1f} s, {over:.0f} MB over")
    sys.stdout.flush()
    return over


def main() -> None:
    cases = {
        "a transpose of 4 GiB in planes": ((2048, 1024, 1024), *_PLANES, "transpose_x+y+z"),
        "one map of 5.6 GB in time series": (*_SERIES, "one map"),
        "all of 5.6 GB in time series": (*_SERIES, "."),
        "`bin_64_median` of 512 MiB in planes": ((256, 1024, 1024), *_PLANES, "bin_64_median"),
    }
    overs = {name: megabytes_over(*case) for name, case in cases.items()}
    chains = [megabytes_over(*random_case(seed, 512 * harness.MIB)) for seed in range(SEEDS)]
    overs[f"the worst of {SEEDS} random chains of views"] = max(chains)
    for name, over in overs.items():
        harness.verdict(f"{name}, peak MB over 128M", over, at_most=MOST_MB_OVER)
