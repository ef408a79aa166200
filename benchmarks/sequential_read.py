"""A cold sequential read of data.npy by another process, beside TensorStore in-process."""

import os
import statistics
import sys
from pathlib import Path

import numpy as np

from benchmarks import distant_server, harness
from tests.support.programs.sandbox import Sandbox


def measure(path: Path, url: str, layout: str, volume: np.ndarray, rounds: int) -> float:
    harness.create_zarr(path, volume.shape, layout).write(volume).result()

    def through_mount() -> float:
        with harness.fresh_mount(url) as mount:
            return harness.time_read(mount / "data.npy", volume)

    def in_process() -> float:
        array = harness.open_in_tensorstore(url)
        return harness.timed(lambda: array.read().result())

    return harness.compare(layout, through_mount, in_process, rounds)


def over_layouts(path: Path, url: str, rounds: int = harness.ROUNDS) -> float:
    volume = harness.noisy_volume()
    ratios = [measure(path, url, layout, volume, rounds) for layout in harness.LAYOUTS]
    return statistics.geometric_mean(ratios)


def from_local_disk() -> float:
    with harness.scratch() as folder:
        return over_layouts(folder / "a.zarr", (folder / "a.zarr").as_uri())


def as_ordinary_user() -> float:
    """Such a user cannot raise the kernel's read-ahead, so reads come 128 KiB at a time."""
    if os.geteuid():
        return from_local_disk()
    code = "from benchmarks.sequential_read import from_local_disk; print(from_local_disk())"
    with harness.scratch() as folder, Sandbox(folder, command_seconds=900) as sandbox:
        *lines, ratio = sandbox.run(f"{sys.executable} -c '{code}'", user="alice").splitlines()
    print(*lines, sep="\n")
    return float(ratio)


def from_distant_server() -> float:
    with harness.scratch() as folder, distant_server.serving(folder) as url:
        return over_layouts(folder / "a.zarr", f"{url}/a.zarr", rounds=3)


def main() -> None:
    title = "cold sequential data.npy, {}, x TensorStore"
    if not os.geteuid():
        harness.verdict(title.format("local, as root"), from_local_disk(), at_least=1)
    harness.verdict(title.format("local, as an ordinary user"), as_ordinary_user(), at_least=1)
    harness.verdict(title.format("30 ms away"), from_distant_server(), at_least=1)


if __name__ == "__main__":
    main()
