"""The daemon's peak memory on a table ten times its budget, and under `find` on a million cells."""

import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.harness import MIB
from tests.support.large_tables import write_large
from tests.support.mounts import peak_memory

BUDGET_MIB = 128
CELLS = 1_000_000


def growth(name: str, folder: Path, *commands: str) -> None:
    """The commands do more and more of the same, so a flat peak is the same after each."""
    with harness.fresh_mount(folder, f"memory={BUDGET_MIB}M", "timeout=300") as mount:
        (mount / "rows_0-1/data.csv").read_bytes()
        idle = peak_memory(mount.pid)
        for command in commands:
            output = subprocess.check_output(command, shell=True, cwd=mount.path, timeout=900)
            grown = peak_memory(mount.pid) - idle
            print(f"{command}: {int(output):,}; peak {idle // MIB} + {grown // MIB} MiB")
    harness.verdict(
        f"{name}: growth in memory, x the budget", grown / (BUDGET_MIB * MIB), at_most=1.5
    )


def main() -> None:
    with harness.scratch() as folder:
        write_large(folder, 10 * BUDGET_MIB * MIB)
        files = ("shard_0of5/data.arrow", "data.arrow", "drop_blob/data.csv")
        growth("a table of 10 x the budget", folder, *(f"cat {file} | wc -c" for file in files))
    with harness.scratch() as folder:
        pq.write_table(pa.table({"n": np.arange(CELLS)}), folder / "part-0.parquet")
        views = (f"rows_0-{CELLS // 5}", ".")
        commands = (f"find {view}/columns/n/cells -type f | wc -l" for view in views)
        growth("`find` over a million cells", folder, *commands)


if __name__ == "__main__":
    main()
