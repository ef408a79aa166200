"""A cold sequential read of `bin_2` and `as_float32`, beside TensorStore's downsample and cast."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorstore

from benchmarks import harness

ROUNDS = 5
VIEWS: dict[str, Callable[[Any], Any]] = {
    "bin_2": lambda array: tensorstore.downsample(array, [2, 2, 2], "mean"),
    "as_float32": lambda array: tensorstore.cast(array, tensorstore.float32),
}


def measure(path: Path, view: str) -> float:
    def peer() -> Any:
        return VIEWS[view](tensorstore.open({"driver": "zarr3", "kvstore": path.as_uri()}).result())

    expected = peer().read().result()

    def through_mount() -> float:
        with harness.fresh_mount(path) as mount:
            return harness.time_read(mount / view / "data.npy", expected)

    def in_process() -> float:
        array = peer()
        return harness.timed(lambda: array.read().result())

    return harness.compare(view, through_mount, in_process, ROUNDS)


def main() -> None:
    volume = harness.noisy_volume()
    with harness.scratch() as path:
        harness.create_zarr(path, volume.shape, "blosc-lz4 64^3").write(volume).result()
        for view in VIEWS:
            harness.verdict(f"`{view}`, x TensorStore", measure(path, view), at_least=1)


if __name__ == "__main__":
    main()
