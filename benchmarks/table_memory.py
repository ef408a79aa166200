"""The daemon's peak memory on large tables and row groups, and under `find` on a million cells."""

import itertools
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.harness import MIB
from tests.support.large_tables import ONE_GROUP_KINDS, write_large, write_one_group
from tests.support.mounts import peak_memory
from tests.support.servers.web import WebServer

BUDGET_MIB = 128
CELLS = 1_000_000
GROUP_BYTES = 10**9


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


def uses_of(kind: str, rows: int) -> list[str]:
    late = f"rows_{rows * 9 // 10}-{rows * 9 // 10 + 100}"
    # A tar file takes 1 KiB for each cell, which would be 100 GB of small ones.
    tar = "data.tar" if "images" in kind else f"{late}/data.tar"
    files = ["data.arrow", "data.csv", "data.jsonl", tar, "where_label_eq_3/data.arrow"]
    files += [] if kind == "text" else ["columns/x/data.npy"]
    shards = " ".join(f"shard_{number}of16/cols_x/data.arrow" for number in range(16))
    suffix = "npy" if "images" in kind else "json" if kind == "lists" else "txt"
    cells = "columns/x/cells" + ("/0-10000" if rows > 100_000 else "")
    return [
        f"ls -l . {late} | wc -c",
        *(f"cat {file} | wc -c" for file in files),
        f"ls -l {cells} | wc -l",
        f"cat columns/x/cells/{rows - 1}.{suffix} | wc -c",
        f"echo {shards} | xargs -n 1 -P 16 cat | wc -c",
    ]


def over_budget(source: object, commands: list[str]) -> float:
    """In MB."""
    with harness.fresh_mount(source, f"memory={BUDGET_MIB}M") as mount:
        for command in commands:
            started, shell = time.perf_counter(), ["bash", "-o", "pipefail", "-c", command]
            output = subprocess.check_output(shell, cwd=mount.path, timeout=900)
            peak, seconds = peak_memory(mount.pid), time.perf_counter() - started
            print(f"{command[:50]}: {int(output):,} in {seconds:.1f} s; peak {peak // 10**6} MB")
    return (peak - BUDGET_MIB * MIB) / 10**6


def one_row_group(kind: str, writer: str) -> list[float]:
    print(f"{kind}, by {writer}: from disk, then over HTTP")
    with harness.scratch() as folder, WebServer(folder) as server:
        rows = len(write_one_group(path := folder / "t.parquet", kind, GROUP_BYTES, writer))
        sources = path, f"{server.url}/{path.name}"
        return [over_budget(source, uses_of(kind, rows)) for source in sources]


def main() -> None:
    cases = itertools.product(ONE_GROUP_KINDS, ("pyarrow", "duckdb"))
    overs = [over for case in cases for over in one_row_group(*case)]
    name = f"the worst of {len(overs)} row groups of 1 GB, peak MB over {BUDGET_MIB}M"
    harness.verdict(name, max(overs), at_most=250)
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
