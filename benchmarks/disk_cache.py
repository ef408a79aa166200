"""What the disk cache costs and saves, against an S3 server on this machine with no latency."""

import os
import shutil
from pathlib import Path

from benchmarks import harness
from fsmount.store.kv.disk_cache import DEFAULT_SIZE, DiskCache
from tests.support.servers import s3

_ROUNDS = 3
_ENTRIES = 20_000


def measure_reads(folder: Path, bucket: s3.Bucket) -> None:
    volume = harness.noisy_volume((128, 1024, 1024))
    harness.create_zarr(folder / "a.zarr", volume.shape, "blosc-lz4 64^3").write(volume).result()
    bucket.upload(folder / "a.zarr")
    cached = f"cache_dir={folder / 'cache'}"

    def read(*options: str) -> float:
        with harness.fresh_mount(bucket.url, bucket.options, *options) as mount:
            return harness.time_read(mount / "data.npy", volume)

    def fill() -> float:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        return read(cached)

    for name, reader in (
        ("filling the disk cache", fill),
        ("a warm disk cache, `ttl=0`", lambda: read(cached, "ttl=0")),
        ("a warm disk cache, `ttl=never`", lambda: read(cached, "ttl=never")),
    ):
        harness.report(f"{name}, x no cache", harness.compare(name, reader, read, _ROUNDS))


def measure_start(folder: Path) -> None:
    def use(name: str, entries: int) -> None:
        cache = DiskCache(folder / name, DEFAULT_SIZE, on_failure=lambda: None)
        for number in range(entries):
            cache.put(str(number), b"entry")

    use("large", _ENTRIES)
    use("small", 1)
    ratio = harness.compare(
        f"500 starts with {_ENTRIES} entries, beside one entry",
        lambda: harness.timed(lambda: [use("large", 1) for _ in range(500)]),
        lambda: harness.timed(lambda: [use("small", 1) for _ in range(500)]),
        _ROUNDS,
    )
    harness.report(f"opening a cache of {_ENTRIES:,} entries, x one of one entry", ratio)


def main() -> None:
    os.environ.update(AWS_ACCESS_KEY_ID=s3.ACCESS_KEY, AWS_SECRET_ACCESS_KEY=s3.SECRET_KEY)
    os.environ.pop("AWS_SESSION_TOKEN", None)
    with harness.scratch() as folder, s3.running_server(folder / "s3") as endpoint:
        measure_reads(folder, s3.Bucket(endpoint))
        measure_start(folder)


if __name__ == "__main__":
    main()
