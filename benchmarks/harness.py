"""What the benchmarks share: sample data, fresh mounts, and a reader in another process."""

import contextlib
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
import tifffile
from isal.isal_zlib import crc32

from tests.support.mounts import Mount

ROUNDS = 5
MIB = 1 << 20
PEER_REQUESTS = 128  # TensorStore's default is 32

Row = tuple[str, str, str]
rows: list[Row] = []
"""What this process has measured: name, result and target."""

_LZ4 = {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle"}}
_ZSTD = {"name": "zstd", "configuration": {"level": 3}}
LAYOUTS = {
    "blosc-lz4 64^3": (_LZ4, 64, None),
    "zstd 64^3": (_ZSTD, 64, None),
    "blosc-lz4 32^3": (_LZ4, 32, None),
    "64^3 in shards": (_LZ4, 64, 256),
    "32^3 in shards": (_LZ4, 32, 256),
}
"""The codec, and the edges of a chunk and of a shard."""
LOCAL_LAYOUTS = ("blosc-lz4 64^3", "zstd 64^3", "blosc-lz4 32^3")
SHARDED_LAYOUTS = ("64^3 in shards", "32^3 in shards")
REMOTE_LAYOUTS = ("blosc-lz4 64^3", "blosc-lz4 32^3", *SHARDED_LAYOUTS)

_READER = """
import json, mmap, os, sys, time
from isal.isal_zlib import crc32
path, header, drops_pages = json.loads(sys.argv[1])
buffer = mmap.mmap(-1, 1 << 20)  # page-aligned, like those of cat, cp and dd
started = time.perf_counter()
with open(path, "rb", buffering=0) as file:
    while file.readinto(buffer):
        if drops_pages and file.tell() % (64 << 20) == 0:
            os.posix_fadvise(file.fileno(), 0, file.tell() - (8 << 20), os.POSIX_FADV_DONTNEED)
seconds = time.perf_counter() - started
digest = 0
with open(path, "rb", buffering=0) as file:
    file.seek(header or 0)
    while header is not None and (count := file.readinto(buffer)):
        digest = crc32(memoryview(buffer)[:count], digest)
print(json.dumps([seconds, digest]))
"""


def noisy_volume(shape: tuple[int, ...] = (256, 1024, 1024), seed: int = 0) -> np.ndarray:
    """Like a camera's: a baseline, and eight bits of noise. 512 MiB by default."""
    return np.random.default_rng(seed).integers(1000, 1256, shape, dtype=np.uint16)


def create_zarr(path: Path, shape: tuple[int, ...], layout: str) -> Any:
    codec, edge, shard = LAYOUTS[layout]
    codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, codec]
    if shard:
        inner = {"chunk_shape": [edge] * len(shape), "codecs": codecs}
        codecs = [{"name": "sharding_indexed", "configuration": inner}]
    grid = {"name": "regular", "configuration": {"chunk_shape": [shard or edge] * len(shape)}}
    metadata = {"shape": shape, "data_type": "uint16", "chunk_grid": grid, "codecs": codecs}
    spec = {"driver": "zarr3", "kvstore": path.as_uri(), "metadata": metadata}
    return tensorstore.open(spec, create=True, delete_existing=True).result()


def create_repeating_zarr(path: Path, shape: tuple[int, ...], slab: np.ndarray) -> None:
    """One slab of 64 planes over and over. The copies are hard links, which take no time."""
    create_zarr(path, shape, "blosc-lz4 64^3")[:64].write(slab).result()
    for number in range(1, shape[0] // 64):
        shutil.copytree(path / "c/0", path / f"c/{number}", copy_function=os.link)


def near_and_far(folder: Path, url: str) -> list[tuple[str, str, tuple[str, ...]]]:
    """For a folder that the distant server gives at `url`: each place's name, URL and layouts."""
    return [("local", folder.as_uri(), LOCAL_LAYOUTS), ("30 ms away", url, REMOTE_LAYOUTS)]


def open_in_tensorstore(url: str) -> Any:
    context = {"http_request_concurrency": {"limit": PEER_REQUESTS}}
    return tensorstore.open({"driver": "zarr3", "kvstore": url, "context": context}).result()


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fsmount-benchmark-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def fresh_mount(source: object, *options: str) -> Iterator[Mount]:
    with scratch() as folder, Mount(source, folder / "mount", folder / "state", *options) as mount:
        yield mount


def time_read(
    path: Path, expected: np.ndarray | None = None, *, header: int = 4096, drops_pages: bool = False
) -> float:
    """Seconds from `open` to the last byte. The bytes are checked after the clock stops.

    With `drops_pages` the reader frees the page cache behind it, and so never needs cold memory.
    """
    orders = [str(path), None if expected is None else header, drops_pages]
    command = [sys.executable, "-c", _READER, json.dumps(orders)]
    warm_memory()
    seconds, digest = json.loads(subprocess.check_output(command, timeout=600))
    if expected is not None and digest != crc32(expected.data):
        raise AssertionError(f"{path} has the wrong bytes")
    return float(seconds)


def time_planes(path: Path, volume: np.ndarray) -> float:
    """As ImageJ reads a virtual stack: one open for each plane. Checks are off the clock."""
    clock = Stopwatch()
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages.first.dataoffsets[0]
    seconds = clock.seconds()
    planes = np.ones_like(volume)
    clock = Stopwatch()
    for z, plane in enumerate(planes):
        with path.open("rb") as file:
            file.seek(offset + z * plane.nbytes)
            file.readinto(plane.data)
    seconds += clock.seconds()
    if not np.array_equal(planes, volume):
        raise AssertionError(f"{path} has the wrong bytes")
    return seconds


def warm_memory() -> None:
    """A virtual machine can hand free pages to its host, and then takes five times as long to
    use them. Without this, whoever runs second would get the pages that the first just freed.
    """
    np.ones(2 << 30, np.uint8)


class Stopwatch:
    def __init__(self) -> None:
        warm_memory()
        self._started = time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self._started


def timed(function: Callable[[], object]) -> float:
    clock = Stopwatch()
    result = function()
    seconds = clock.seconds()
    del result  # freed off the clock
    return seconds


def compare(
    name: str, ours: Callable[[], float], peer: Callable[[], float], rounds: int = ROUNDS
) -> float:
    """Each callable gives its seconds. They take turns; the ratio of medians is our speed."""
    our_times, peer_times = zip(*((ours(), peer()) for _ in range(rounds)), strict=True)
    ratio = statistics.median(peer_times) / statistics.median(our_times)
    print(f"{name}: fsmount {_spread(our_times)}, peer {_spread(peer_times)}: {ratio:.2f} x")
    return ratio


def verdict(name: str, value: float, *, at_least: float = -np.inf, at_most: float = np.inf) -> None:
    target = f"{at_least:g} or more" if at_most == np.inf else f"{at_most:g} or less"
    report(name, value, target + ("" if at_least <= value <= at_most else ": **missed**"))


def report(name: str, value: float, target: str = "") -> None:
    result = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"
    rows.append((name, result, target))
    print(f"{name}: {result}" + (target and f" ({target})"), flush=True)


def run(name: str) -> list[Row]:
    module = importlib.import_module(f"benchmarks.{name}")
    if hasattr(module, "main"):
        print(f"\n{name}: {module.__doc__.splitlines()[0]}")
        module.main()
    return rows


def _spread(times: tuple[float, ...]) -> str:
    return f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"
