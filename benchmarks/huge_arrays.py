"""How long a look at a huge, sparse array takes: ImageJ on 100 GB, and mounting 451 TB."""

import statistics
import subprocess
from pathlib import Path

import numpy as np

from benchmarks import harness
from tests.support.mounts import fsmount
from tests.support.programs.imagej import ImageJ
from tests.support.servers.web import WebServer
from tests.support.unmounted import create_array, noise

ROUNDS = 3
VOLUME = (12_000, 2048, 2048)
HEMIBRAIN = (34432, 39552, 41408)


def last_plane_in_imagej(folder: Path) -> float:
    """From asking a running ImageJ for a virtual stack to having its last plane, all cold."""
    array = harness.create_zarr(folder / "volume", VOLUME, "blosc-lz4 64^3")
    layer = harness.noisy_volume((VOLUME[0] % 64, *VOLUME[1:]))
    array[VOLUME[0] - len(layer) :] = layer
    with harness.fresh_mount(folder / "volume") as mount, ImageJ(folder) as imagej:
        imagej.open(mount / "z_0/y_0-8/x_0-8.tif")  # waits for Java to start
        planes = []

        def look() -> None:
            imagej.open(mount / "data.tif", virtual=True)
            planes.append(imagej.plane(VOLUME[0] - 1))

        seconds = harness.timed(look)
    np.testing.assert_array_equal(planes[0], layer[-1])
    return seconds


def mount_hemibrain(folder: Path) -> float:
    """The whole `fsmount mount` command, over HTTP so that fetches can be counted."""
    array = create_array(folder / "brain", HEMIBRAIN, "u8", (64,) * 3, compressor="zstd")
    patch = noise((100, 100), "u8")
    array[17_000, 20_000:20_100, 20_000:20_100] = patch
    with WebServer(folder) as server:
        point = folder / "point"
        point.mkdir(exist_ok=True)
        command = ("mount", f"{server.url}/brain", point, "-o", f"state_dir={folder}/state")
        seconds = harness.timed(lambda: fsmount(*command))
        try:
            listing = harness.timed(
                lambda: subprocess.check_output(["ls", "-lR", point], timeout=60)
            )
            fetched = server.chunk_requests().total()
            path = point / "z_17000/y_20000-20100/x_20000-20100/data.npy"
            reading = harness.timed(lambda: np.testing.assert_array_equal(np.load(path), patch))
        finally:
            fsmount("unmount", point)
    print(f"ls -lR: {listing:.2f} s, {fetched} chunks fetched; 100 x 100 patch: {reading:.2f} s")
    return seconds


def main() -> None:
    with harness.scratch() as folder:
        for name, measure in (
            ("100 GB, last plane in ImageJ, seconds", last_plane_in_imagej),
            ("451 TB, mounting, seconds", mount_hemibrain),
        ):
            seconds = statistics.median(measure(folder) for _ in range(ROUNDS))
            harness.verdict(name, seconds, at_most=2)


if __name__ == "__main__":
    main()
