"""A cold sequential read of data.npy by another process, beside TensorStore in-process."""

import os
import statistics
import sys
from pathlib import Path

import numpy as np
import zarr

from benchmarks import distant_server, harness
from tests.support.programs.sandbox import Sandbox

_TITLE = "cold sequential data.npy, {}, x TensorStore"


def measure(
    path: Path, url: str, layout: str, volume: np.ndarray, *options: str
) -> tuple[float, int]:
    harness.create_zarr(path, volume.shape, layout).write(volume).result()
    return measure_written(url, layout, volume, *options)


def measure_written(url: str, name: str, volume: np.ndarray, *options: str) -> tuple[float, int]:
    """Our speed as a ratio, and the most requests that a turn took."""
    requests = []

    def through_mount() -> float:
        with harness.fresh_mount(url, *options) as mount:
            seconds = harness.time_read(mount / "data.npy", volume)
            requests.append(mount.status()["traffic"]["requests"])
            return seconds

    def in_process() -> float:
        array = harness.open_in_tensorstore(url)
        return harness.timed(lambda: array.read().result())

    return harness.compare(name, through_mount, in_process), max(requests)


def from_local_disk(*options: str) -> float:
    volume = harness.noisy_volume()
    with harness.scratch() as folder:
        path = folder / "a.zarr"
        runs = (measure(path, path.as_uri(), x, volume, *options) for x in harness.LOCAL_LAYOUTS)
        return statistics.geometric_mean(ratio for ratio, _ in runs)


def as_ordinary_user() -> float:
    """Such a user cannot raise the kernel's read-ahead, so reads come 128 KiB at a time."""
    if os.geteuid():
        return from_local_disk()
    code = "from benchmarks.sequential_read import from_local_disk; print(from_local_disk())"
    with harness.scratch() as folder, Sandbox(folder, command_seconds=900) as sandbox:
        *lines, ratio = sandbox.run(f"{sys.executable} -c '{code}'", user="alice").splitlines()
    print(*lines, sep="\n")
    return float(ratio)


def from_distant_server() -> None:
    volume, title = harness.noisy_volume(), _TITLE.format("30 ms away")
    with harness.scratch() as folder, distant_server.serving(folder) as url:
        place = folder / "a.zarr", f"{url}/a.zarr"
        runs = {layout: measure(*place, layout, volume) for layout in harness.REMOTE_LAYOUTS}
        morton = _in_morton_order(folder / "morton.zarr", url, volume)
    mean = statistics.geometric_mean(ratio for ratio, _ in runs.values())
    harness.verdict(title, mean, at_least=0.85)
    for layout in harness.SHARDED_LAYOUTS:
        harness.verdict(f"of those, {layout}, x TensorStore", runs[layout][0], at_least=1)
        harness.verdict(f"of those, {layout}, requests", runs[layout][1], at_most=300)
    harness.report("32^3 in shards that zarr-python wrote, x TensorStore", morton[0])
    harness.report("32^3 in shards that zarr-python wrote, requests", morton[1])


def _in_morton_order(path: Path, top: str, volume: np.ndarray) -> tuple[float, int]:
    codec = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
    zarr.create_array(path, data=volume, chunks=(32,) * 3, shards=(256,) * 3, compressors=codec)
    return measure_written(f"{top}/{path.name}", "in Morton order", volume)


def main() -> None:
    if not os.geteuid():
        harness.verdict(_TITLE.format("local, as root"), from_local_disk(), at_least=1)
    harness.verdict(_TITLE.format("local, as an ordinary user"), as_ordinary_user(), at_least=1)
    harness.verdict(_TITLE.format("local, `direct_io`"), from_local_disk("direct_io"), at_least=1.4)
    from_distant_server()


if __name__ == "__main__":
    main()
