"""A gzip-chunked HDF5 dataset, whole and as a distant crop, beside h5py; and a million chunks."""

import zlib
from pathlib import Path

import fsspec
import h5py
import numpy as np

from benchmarks import distant_server, harness
from tests.support.mounts import peak_memory

SHAPE, CHUNKS = (256, 1024, 1024), (64, 64, 64)
CROP = np.s_[0:256, 256:512, 256:512]
MANY_SHAPE, MANY_CHUNKS = (400, 800, 800), (4, 8, 8)
BUDGET, MOST_MB_OVER = 128 * harness.MIB, 250
PEER_CACHES = {"its default cache": {}, "no cache": {"cache_type": "none"}}


def write(path: Path, volume: np.ndarray, *, shuffle: bool) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("raw", data=volume, chunks=CHUNKS, compression="gzip", shuffle=shuffle)


def time_mount(source: object, view: str, expected: np.ndarray) -> float:
    """Mounting reads the file's root. The dataset and its index are first read on the clock."""
    with harness.fresh_mount(source) as mount:
        return harness.time_read(mount / "raw" / view / "data.raw", expected, header=0)


def measure_whole(path: Path, volume: np.ndarray, name: str) -> None:
    def peer() -> np.ndarray:
        with h5py.File(path) as file:
            return file["raw"][...]

    ratio = harness.compare(
        name, lambda: time_mount(path, ".", volume), lambda: harness.timed(peer)
    )
    harness.verdict(f"{name}, x h5py", ratio, at_least=1.5)


def measure_crop(url: str, volume: np.ndarray) -> None:
    """Like the mount, h5py has the file open before the clock starts."""
    view = "/".join(
        f"{axis}_{part.start}-{part.stop}" for axis, part in zip("zyx", CROP, strict=True)
    )
    expected = np.ascontiguousarray(volume[CROP])
    for cache, settings in PEER_CACHES.items():

        def peer(settings: dict[str, str] = settings) -> float:
            with (
                fsspec.filesystem("http").open(url, **settings) as stream,
                h5py.File(stream) as file,
            ):
                return harness.timed(lambda: file["raw"][CROP])

        name = f"an HDF5 crop 30 ms away, x h5py over fsspec with {cache}"
        ratio = harness.compare(name, lambda: time_mount(url, view, expected), peer)
        harness.verdict(name, ratio, at_least=5)


def measure_memory(path: Path) -> None:
    """The parser's process is counted too."""
    block = harness.noisy_volume(MANY_CHUNKS)
    grid, chunk = np.floor_divide(MANY_SHAPE, MANY_CHUNKS), zlib.compress(block.tobytes())
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset(
            "raw", MANY_SHAPE, "u2", chunks=MANY_CHUNKS, compression="gzip"
        )
        for index in np.ndindex(*grid):
            dataset.id.write_direct_chunk(np.multiply(index, MANY_CHUNKS).tolist(), chunk)
    with harness.fresh_mount(path, f"memory={BUDGET}") as mount:
        parsers = [
            int(pid)
            for task in Path(f"/proc/{mount.pid}/task").iterdir()
            for pid in (task / "children").read_text().split()
        ]
        parsing = sum(map(peak_memory, parsers))
        expected = np.tile(block, grid)
        seconds = harness.time_read(mount / "raw/data.raw", expected, header=0, drops_pages=True)
        over = (peak_memory(mount.pid) + parsing - BUDGET) / 1e6
    print(f"{grid.prod():,} chunks: {seconds:.1f} s, {parsing / 1e6:.0f} MB in the parser")
    harness.verdict("HDF5 with a million chunks, peak MB over 128M", over, at_most=MOST_MB_OVER)


def main() -> None:
    volume = harness.noisy_volume(SHAPE)
    with harness.scratch() as folder, distant_server.serving(folder) as url:
        for name, shuffle in {"HDF5 with shuffle and gzip": True, "HDF5 with gzip": False}.items():
            write(folder / "a.h5", volume, shuffle=shuffle)
            measure_whole(folder / "a.h5", volume, name)
        measure_crop(f"{url}/a.h5", volume)
        measure_memory(folder / "many.h5")


if __name__ == "__main__":
    main()
