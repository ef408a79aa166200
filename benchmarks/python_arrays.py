"""Reading a whole array with `import fsmount`, beside TensorStore."""

import itertools
import statistics
from pathlib import Path

import numpy as np

import fsmount
from benchmarks import distant_server, harness

_names = (f"link{number}" for number in itertools.count())


def measure(folder: Path, url: str, layout: str, volume: np.ndarray) -> float:
    harness.create_zarr(folder / "a.zarr", volume.shape, layout).write(volume).result()

    def ours() -> float:
        (folder / (name := next(_names))).symlink_to("a.zarr")  # so that nothing of it is cached
        array, clock = fsmount.open(f"{url}/{name}"), harness.Stopwatch()
        values = np.asarray(array)
        seconds = clock.seconds()
        assert np.array_equal(values, volume)
        return seconds

    def peer() -> float:
        array = harness.open_in_tensorstore(f"{url}/a.zarr")
        return harness.timed(lambda: array.read().result())

    return harness.compare(layout, ours, peer)


def main() -> None:
    volume = harness.noisy_volume()
    with harness.scratch() as folder, distant_server.serving(folder) as url:
        for place, top, layouts in harness.near_and_far(folder, url):
            mean = statistics.geometric_mean(measure(folder, top, x, volume) for x in layouts)
            harness.verdict(f"`np.asarray`, {place}, x TensorStore", mean, at_least=1)
