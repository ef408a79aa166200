"""Walking a mount of many small arrays with `find`, beside zarr-python opening the same arrays."""

import shutil
import statistics
import subprocess
import time
from pathlib import Path

import zarr

from benchmarks import harness

ARRAYS, SHAPE = 2000, (8, 64, 64)


def write_group(folder: Path) -> None:
    zarr.create_group(folder).create_array("a0", shape=SHAPE, chunks=(4, 32, 32), dtype="uint16")
    for number in range(1, ARRAYS):
        shutil.copytree(folder / "a0", folder / f"a{number}")


def time_find(folder: Path) -> float:
    """Of a fresh mount. The walk enters each array's `planes/` too."""
    with harness.fresh_mount(folder) as mount:
        started = time.perf_counter()
        found = subprocess.check_output(["find", mount.path, "-name", "data.npy"], timeout=600)
        seconds = time.perf_counter() - started
    assert len(found.splitlines()) == ARRAYS
    return seconds


def time_zarr(folder: Path) -> float:
    started = time.perf_counter()
    assert len(list(zarr.open_group(folder, mode="r").arrays())) == ARRAYS
    return time.perf_counter() - started


def main() -> None:
    with harness.scratch() as folder:
        write_group(folder)
        rounds = [(time_find(folder), time_zarr(folder)) for _ in range(harness.ROUNDS)]
    ours, peers = map(statistics.median, zip(*rounds, strict=True))
    harness.verdict(f"`find` over {ARRAYS:,} arrays, arrays/s", ARRAYS / ours, at_least=450)
    harness.report("the same, x zarr-python opening each array", peers / ours)
