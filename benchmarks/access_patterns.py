"""The ways in which programs read other than from end to end, and what mounting replaces."""

import math
import os
import random
from pathlib import Path

import numpy as np
import tifffile
import zarr

from benchmarks import distant_server, harness
from tests.support.servers.web import WebServer

LAYOUT = "blosc-lz4 64^3"
REMOTE_SHAPE = (4096, 1024, 1024)
RANDOM_READS = 200


def plane_by_plane(path: Path, volume: np.ndarray) -> float:
    def through_mount() -> float:
        with harness.fresh_mount(path) as mount:
            return harness.time_planes(mount / "data.tif", volume)

    def in_zarr() -> float:
        array = zarr.open_array(path, mode="r")
        return harness.timed(lambda: sum(array[z].size for z in range(len(volume))))

    return harness.compare("plane by plane", through_mount, in_zarr, rounds=1)


def first_plane(folder: Path, slab: np.ndarray) -> float:
    """Our clock includes `fsmount mount`. The conversion reads by slab, with TensorStore."""
    harness.create_repeating_zarr(folder / "large.zarr", REMOTE_SHAPE, slab)
    with distant_server.serving(folder) as url:

        def look(path: Path) -> None:
            np.testing.assert_array_equal(tifffile.imread(path, key=0), slab[0])

        def through_mount() -> float:
            clock = harness.Stopwatch()
            with harness.fresh_mount(f"{url}/large.zarr") as mount:
                look(mount / "data.tif")
                return clock.seconds()

        def converted() -> float:
            clock = harness.Stopwatch()
            array = harness.open_in_tensorstore(f"{url}/large.zarr")
            slabs = (array[z : z + 256].read().result() for z in range(0, REMOTE_SHAPE[0], 256))
            planes = (plane for slab in slabs for plane in slab)
            tifffile.imwrite(
                copy := folder / "copy.tif", planes, shape=REMOTE_SHAPE, dtype="u2", bigtiff=True
            )
            look(copy)
            seconds = clock.seconds()
            copy.unlink()
            return seconds

        return harness.compare("first plane of 8 GiB", through_mount, converted, rounds=1)


def random_reads(folder: Path, slab: np.ndarray) -> float:
    """On the large volume, where few reads share a chunk."""
    places = random.Random(0).sample(range(2 * math.prod(REMOTE_SHAPE) // 4096), RANDOM_READS)
    raw, touched = slab.tobytes(), set()
    with WebServer(folder) as server, harness.fresh_mount(f"{server.url}/large.zarr") as mount:
        with open(mount / "data.raw", "rb") as file:
            for page in places:
                start = page * 4096 % len(raw)
                assert os.pread(file.fileno(), 4096, page * 4096) == raw[start : start + 4096]
                elements = np.unravel_index(np.arange(2048) + page * 2048, REMOTE_SHAPE)
                touched |= set(zip(*(index // 64 for index in elements), strict=True))
        mount.unmount()
        fetched = server.chunk_requests().total()
    print(f"{RANDOM_READS} random reads touch {len(touched)} chunks; {fetched} fetched")
    return fetched / len(touched)


def second_read(path: Path, volume: np.ndarray) -> float:
    plain = path.with_suffix(".raw")
    volume.tofile(plain)
    with harness.fresh_mount(path) as mount:
        harness.time_read(mount / "data.raw", volume, header=0)
        return harness.compare(
            "second read",
            lambda: harness.time_read(mount / "data.raw"),
            lambda: harness.time_read(plain),
        )


def main() -> None:
    volume = harness.noisy_volume()
    with harness.scratch() as folder:
        path = folder / "a.zarr"
        harness.create_zarr(path, volume.shape, LAYOUT).write(volume).result()
        ratio = plane_by_plane(path, volume)
        harness.verdict("data.tif plane by plane, x zarr-python", ratio, at_least=30)
        ratio = first_plane(folder, volume[:64])
        harness.verdict("first plane of 8 GiB 30 ms away, x converting first", ratio, at_least=20)
        ratio = random_reads(folder, volume[:64])
        harness.verdict("random 4 KiB reads, chunks fetched per chunk touched", ratio, at_most=2)
        harness.verdict("second read, x a local file", second_read(path, volume), at_least=0.8)


if __name__ == "__main__":
    main()
