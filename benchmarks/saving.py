"""Saving over data.npy beside TensorStore's in-process write, and one voxel in a huge shard."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import obstore
import zarr
from numcodecs.checksum32 import CRC32C

from benchmarks import harness
from tests.support.mounts import peak_memory
from tests.support.servers import s3

LAYOUT = "blosc-lz4 64^3"
BUDGET, MOST_MB_OVER = 64 * harness.MIB, 250
SHARD, VOXEL = (512, 1024, 1024), (300, 500, 700)


def time_save(path: Path, shape: tuple[int, ...], slab: np.ndarray) -> float:
    """What `np.save` writes for copies of `slab` that fill `shape`, and then an fsync."""
    clock = harness.Stopwatch()
    with path.open("wb") as file:
        header = np.lib.format.header_data_from_array_1_0(slab) | {"shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(shape[0] // len(slab)):
            slab.tofile(file)
        os.fsync(file.fileno())
    return clock.seconds()


def whole_array() -> None:
    old, new = harness.noisy_volume(seed=1), harness.noisy_volume()
    with harness.scratch() as folder:
        path = folder / "a.zarr"

        def prepare():
            array = harness.create_zarr(path, old.shape, LAYOUT)
            array.write(old).result()
            return array

        def through_mount() -> float:
            array = prepare()
            with harness.fresh_mount(path, "writable") as mount:
                seconds = time_save(mount / "data.npy", new.shape, new)
            assert np.array_equal(array.read().result(), new)
            return seconds

        def in_process() -> float:
            array = prepare()
            return harness.timed(lambda: array.write(new).result())

        ratio = harness.compare("saving 512 MiB", through_mount, in_process, rounds=9)
    harness.verdict("saving over data.npy until durable, x TensorStore", ratio, at_least=0.6)


def write_shard(path: Path) -> np.ndarray:
    """1 GiB, uncompressed, of which every chunk is the one given."""
    block = harness.noisy_volume((64, 64, 64))
    layout = {"chunks": block.shape, "shards": SHARD, "compressors": None}
    zarr.create_array(path, shape=SHARD, dtype=block.dtype, **layout)
    count = math.prod(SHARD) // block.size
    index = np.array([(number * block.nbytes, block.nbytes) for number in range(count)], "<u8")
    (path / "c/0/0").mkdir(parents=True)
    with (path / "c/0/0/0").open("wb") as file:
        file.writelines([block.data] * count)
        file.write(CRC32C().encode(index))
    return block


def megabytes_over(source: object, stored: Any, block: np.ndarray, *options: str) -> float:
    """The daemon's peak over its budget, once it has written one voxel."""
    with harness.fresh_mount(source, "writable", f"memory={BUDGET}", *options) as mount:
        clock = harness.Stopwatch()
        with (mount / "data.raw").open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), b"\xff\xff", 2 * int(np.ravel_multi_index(VOXEL, SHARD)))
            os.fsync(file.fileno())
        print(f"one voxel in a 1 GiB shard at {source}: {clock.seconds():.1f} s", flush=True)
        over = (peak_memory(mount.pid) - BUDGET) / 1e6
        kept = [*mount.state_dir.glob("history-v1/*"), *mount.state_dir.glob("kept/*/*")]
        assert 0 < sum(path.stat().st_size for path in kept) < 8 * harness.MIB
    assert stored[VOXEL] == 0xFFFF
    assert np.array_equal(stored[-64:, -64:, -64:], block)
    return over


def one_voxel_in_a_shard() -> None:
    os.environ.update(AWS_ACCESS_KEY_ID=s3.ACCESS_KEY, AWS_SECRET_ACCESS_KEY=s3.SECRET_KEY)
    os.environ.pop("AWS_SESSION_TOKEN", None)
    with harness.scratch() as folder:
        block = write_shard(path := folder / "a.zarr")
        with s3.running_server(folder / "s3") as endpoint:
            bucket = s3.Bucket(endpoint)
            for key in ("zarr.json", "c/0/0/0"):
                obstore.put(bucket.objects(), key, path / key)
            stored = zarr.open_array(bucket.zarr_store(), mode="r")
            overs = {"MinIO": megabytes_over(bucket.url, stored, block, bucket.options)}
        overs["disk"] = megabytes_over(path, zarr.open_array(path, mode="r"), block)
    for place, over in overs.items():
        name = f"one voxel in a 1 GiB shard on {place}, peak MB over 64M"
        harness.verdict(name, over, at_most=MOST_MB_OVER)


def main() -> None:
    whole_array()
    one_voxel_in_a_shard()


if __name__ == "__main__":
    main()
