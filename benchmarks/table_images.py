"""Decoded images per second from `cells/`, `data.tar` and `rows()`, beside Petastorm's own reader.

Petastorm needs an older pyarrow, so FSMOUNT_PETASTORM_PYTHON names the Python of an environment
that has it. Without that, the peer is a row loop over pyarrow.
"""

import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import fsmount
from benchmarks import harness
from fsmount.store.runtime.workers import CORES

IMAGES, PARTS, ROWS_PER_GROUP = 4000, 4, 250
PETASTORM_DEFAULT_WORKERS = 10
PETASTORM_PYTHON = os.environ.get("FSMOUNT_PETASTORM_PYTHON")


def photograph(random: np.random.Generator, codec: str, edge: int) -> dict[str, Any]:
    coarse = random.integers(0, 256, (edge // 5, edge // 5, 3), np.uint8)
    Image.fromarray(coarse).resize((edge, edge)).save(file := io.BytesIO(), codec, quality=80)
    return {"image": file.getvalue(), "label": random.integers(10)}


def hello_world(random: np.random.Generator, codec: str) -> dict[str, Any]:
    """The row of Petastorm's own example and benchmark: noise as an image, and as an ndarray."""
    pixels = random.integers(0, 255, (128, 256, 3), np.uint8)
    Image.fromarray(pixels).save(image := io.BytesIO(), codec, compress_level=1)
    np.save(array := io.BytesIO(), random.integers(0, 255, (4, 128, 30, 3), np.uint8))
    return {"image": image.getvalue(), "array": array.getvalue()}


TABLES = {
    "Petastorm's example": ("png", hello_world),
    "32 x 32 PNG": ("png", partial(photograph, edge=32)),
    "128 x 128 JPEG": ("jpeg", partial(photograph, edge=128)),
}


def write_table(folder: Path, name: str) -> None:
    (codec, make_row), random = TABLES[name], np.random.default_rng(0)
    for part, ids in enumerate(np.split(np.arange(IMAGES), PARTS)):
        rows = pa.Table.from_pylist([{"id": number, **make_row(random, codec)} for number in ids])
        pq.write_table(rows, folder / f"part-{part}.parquet", row_group_size=ROWS_PER_GROUP)
    if PETASTORM_PYTHON:
        petastorm("--describe", folder, codec)


def from_cells(table: Path) -> Iterator[bytes]:
    return (path.read_bytes() for path in sorted((table / "columns/image/cells").iterdir()))


def from_tar(table: Path) -> Iterator[bytes]:
    with tarfile.open(table / "data.tar", "r|") as archive:
        for member in archive:
            if ".image." in member.name:
                yield archive.extractfile(member).read()


def from_pyarrow(folder: Path) -> Iterator[bytes]:
    for part in sorted(folder.glob("*.parquet")):
        for batch in pq.ParquetFile(part).iter_batches(ROWS_PER_GROUP):
            yield from (row["image"] for row in batch.to_pylist())


def time_decoding(files: Callable[[Path], Iterator[bytes]], folder: Path) -> float:
    started = time.perf_counter()
    count = sum(np.asarray(Image.open(io.BytesIO(file))).ndim == 3 for file in files(folder))
    assert count == IMAGES
    return time.perf_counter() - started


def through_mount(files: Callable[[Path], Iterator[bytes]], folder: Path) -> float:
    with harness.fresh_mount(folder) as mount:
        return time_decoding(files, mount.path)


def time_rows(folder: Path) -> float:
    """Under a new name, so that nothing of it is cached."""
    with harness.scratch() as other:
        shutil.copytree(folder, other / "table", copy_function=os.link)
        started = time.perf_counter()
        assert sum(row["image"].ndim == 3 for row in fsmount.open(other / "table").rows()) == IMAGES
        return time.perf_counter() - started


def petastorm(*arguments: object) -> bytes:
    script = Path(__file__).with_name("_petastorm_peer.py")
    command = [PETASTORM_PYTHON or sys.executable, "-I", "-Wignore", script, *map(str, arguments)]
    return subprocess.check_output(command, timeout=300)


def time_petastorm(folder: Path, workers: int) -> float:
    seconds, count = json.loads(petastorm("--time", folder, workers).splitlines()[-1])
    assert count == IMAGES
    return seconds


def measure(table: str) -> None:
    with harness.scratch() as folder:
        write_table(folder, table)
        peers = {"a pyarrow row loop": lambda: time_decoding(from_pyarrow, folder)}
        if PETASTORM_PYTHON:
            peers = {
                f"Petastorm with {workers} threads": partial(time_petastorm, folder, workers)
                for workers in (1, CORES, PETASTORM_DEFAULT_WORKERS)
            }
        readers = peers | {"`rows()`": lambda: time_rows(folder)}
        if "JPEG" in table:
            readers["`cells/`, one reader"] = lambda: through_mount(from_cells, folder)
            readers["`data.tar`, one reader"] = lambda: through_mount(from_tar, folder)
        time_rows(folder)  # loads our code, as the peer's is before its clock starts
        rounds = [[read() for read in readers.values()] for _ in range(harness.ROUNDS)]
    times = map(statistics.median, zip(*rounds, strict=True))
    rates = {name: IMAGES / seconds for name, seconds in zip(readers, times, strict=True)}
    best = max(peers, key=rates.__getitem__)
    for name in (name for name in rates if name == best or name not in peers):
        harness.report(f"{table}, rows/s from {name}", rates[name])
    harness.verdict(f"{table}, `rows()` x that peer", rates["`rows()`"] / rates[best], at_least=2)
    if cells := rates.get("`cells/`, one reader"):
        harness.verdict(f"{table}, `cells/` x that peer", cells / rates[best], at_least=0.3)


def main() -> None:
    for table in TABLES:
        measure(table)
