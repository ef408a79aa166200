"""Reading and saving far more than `memory=256M` holds."""

import math
import statistics
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.saving import time_save
from tests.support.mounts import peak_memory
from tests.support.servers.web import WebServer

OPTION, BUDGET = "memory=256M", 256 * harness.MIB
MOST_MB_OVER = 250
SMALL, LARGE = (512, 1024, 512), (5120, 1024, 512)


def megabytes_over(pid: int) -> float:
    return (peak_memory(pid) - BUDGET) / 1e6


def read_a_wide_slab(folder: Path) -> None:
    slab = harness.noisy_volume((64, 4096, 2048))
    harness.create_repeating_zarr(folder / "wide.zarr", slab.shape, slab)
    with (
        WebServer(folder) as server,
        harness.fresh_mount(f"{server.url}/wide.zarr", OPTION) as mount,
    ):
        seconds = harness.time_planes(mount / "data.tif", slab)
        over = megabytes_over(mount.pid)
    print(f"one 1 GiB slab from HTTP, plane by plane: {seconds:.1f} s")
    fetches = server.chunk_requests().total() / (slab.size // 64**3)
    harness.verdict("1 GiB slab by plane, fetches per chunk", fetches, at_most=1.05)
    harness.verdict("1 GiB slab by plane, peak MB over the budget", over, at_most=MOST_MB_OVER)


def save_four_gibibytes(folder: Path) -> None:
    shape, slab = (2048, 1024, 1024), harness.noisy_volume((64, 1024, 1024))
    array = harness.create_zarr(folder / "saved.zarr", shape, "blosc-lz4 64^3")
    with harness.fresh_mount(folder / "saved.zarr", "writable", OPTION) as mount:
        seconds = time_save(mount / "data.npy", shape, slab)
        over = megabytes_over(mount.pid)
    for z in range(0, shape[0], len(slab)):
        assert np.array_equal(array[z : z + len(slab)].read().result(), slab)
    print(f"saving 4 GiB: {seconds:.1f} s")
    harness.verdict("4 GiB save, peak MB over the budget", over, at_most=MOST_MB_OVER)


def read_ten_times_as_much(folder: Path) -> None:
    slab = harness.noisy_volume((64, *SMALL[1:]))

    def read(shape: tuple[int, ...]) -> tuple[float, float]:
        path = folder / f"{shape[0]}.zarr"
        harness.create_repeating_zarr(path, shape, slab)
        runs = []
        for _ in range(3):
            with harness.fresh_mount(path, OPTION) as mount:
                seconds = harness.time_read(mount / "data.npy", drops_pages=True)
                runs.append((seconds, peak_memory(mount.pid)))
        seconds, peak = map(statistics.median, zip(*runs, strict=True))
        print(f"{2 * math.prod(shape) >> 20} MiB: {seconds:.2f} s, peak {peak / 1e6:.0f} MB")
        return seconds, peak

    small, large = read(SMALL), read(LARGE)
    harness.report("reading 5 GiB, x the time for 512 MiB", large[0] / small[0])
    harness.report("reading 5 GiB, x the peak memory for 512 MiB", large[1] / small[1])


def main() -> None:
    for measure in (read_a_wide_slab, save_four_gibibytes, read_ten_times_as_much):
        with harness.scratch() as folder:
            measure(folder)


if __name__ == "__main__":
    main()
