"""`copy` of 512 MiB to zstd on Dask workers, each held to one core as if it were a machine."""

import os
import statistics
from pathlib import Path

import numpy as np
import psutil

import fsmount
from benchmarks import harness
from tests.support.servers.cluster import running_cluster

ROUNDS = 3


def time_copy(source: Path, volume: np.ndarray, **settings: object) -> float:
    def once() -> float:
        with harness.scratch() as folder:
            array, copy = fsmount.open(source), folder / "copy"
            seconds = harness.timed(lambda: fsmount.copy(array, copy, codec="zstd", **settings))
            assert np.array_equal(
                harness.open_in_tensorstore(copy.as_uri()).read().result(), volume
            )
        return seconds

    return statistics.median(once() for _ in range(ROUNDS))


def on_workers(source: Path, volume: np.ndarray, size: int) -> float:
    with harness.scratch() as folder, running_cluster(folder, size) as (client, workers):
        for worker, core in zip(workers, os.sched_getaffinity(0), strict=False):
            for thread in psutil.Process(worker.pid).threads():
                os.sched_setaffinity(thread.id, {core})
        return time_copy(source, volume, scheduler=client)


def main() -> None:
    os.environ["DASK_LOGGING__DISTRIBUTED"] = "error"
    volume = harness.noisy_volume()
    with harness.scratch() as source:
        harness.create_zarr(source, volume.shape, "blosc-lz4 64^3").write(volume).result()
        seconds = {"local threads": time_copy(source, volume)}
        seconds["one Dask worker"] = on_workers(source, volume, 1)
        seconds["two Dask workers"] = on_workers(source, volume, 2)
    for name, taken in seconds.items():
        harness.report(f"`copy` on {name}, MiB/s", volume.nbytes / harness.MIB / taken)
