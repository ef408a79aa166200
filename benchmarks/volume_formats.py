"""A cold sequential read of gzip N5 and of sharded compressed_segmentation, beside TensorStore."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from tests.support import volumes

ROUNDS = 15  # a turn of the segmentation is under a second, so a few turns are mostly noise


def segments(shape: tuple[int, int, int] = (256, 512, 512)) -> np.ndarray:
    """Cells about 24 voxels across, with wavy borders and large ids. 512 MiB."""
    random = np.random.default_rng(0)
    ids = random.integers(1, 1 << 40, (32, 32, 32), dtype=np.uint64)
    y, x = np.ogrid[: shape[1], : shape[2]]
    volume = np.empty(shape, np.uint64)
    for z in range(shape[0]):
        waves = (z + 6 * np.sin(x / 9), y + 6 * np.sin((x + z) / 11), x + 6 * np.sin((y + z) / 7))
        volume[z] = ids[tuple((wave // 24).astype(int) for wave in waves)]
    return volume


def time_mount(path: Path, expected: np.ndarray | None) -> float:
    with harness.fresh_mount(path) as mount:
        return harness.time_read(mount / "data.npy", expected)


def measure(
    name: str, path: Path, reopen: Callable[[Path], Any], volume: np.ndarray, at_least: float
) -> None:
    def in_process() -> float:
        array = reopen(path)
        return harness.timed(lambda: array.read().result())

    ratio = harness.compare(name, lambda: time_mount(path, volume), in_process, ROUNDS)
    harness.verdict(f"{name}, x TensorStore", ratio, at_least=at_least)


def main() -> None:
    with harness.scratch() as path:
        volume = harness.noisy_volume((128, 1024, 1024))
        gzip = {"type": "gzip", "level": 1}
        volumes.n5(path, volume.shape, "uint16", (64, 64, 64), gzip).write(volume).result()
        measure("gzip N5", path, volumes.n5, volume, at_least=0.6)
    with harness.scratch() as path:
        volume = segments()[None]
        scale = volumes.precomputed(
            path,
            volume.shape,
            "uint64",
            kind="segmentation",
            encoding="compressed_segmentation",
            compressed_segmentation_block_size=[8, 8, 8],
            chunk_size=[64, 64, 64],
            sharding=volumes.HEMIBRAIN_SHARDING,
        )
        # With no chunk stored there is nothing to decode: what remains is the cost of FUSE.
        floor = statistics.median(time_mount(path, None) for _ in range(ROUNDS))
        print(f"the same volume while blank: fsmount {floor:.2f} s")
        scale.write(volume).result()
        measure("sharded compressed_segmentation", path, volumes.precomputed, volume, at_least=1)


if __name__ == "__main__":
    main()
