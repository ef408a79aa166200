"""A Zarr array on MinIO through fsmount, beside its converted .npy through `rclone mount`."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import obstore

from benchmarks import harness
from tests.support.saving import eventually
from tests.support.servers import s3

# rclone's advice for fast stores, beside its default of one stream.
SETTINGS = {
    "defaults": [],
    "16 streams": ["--vfs-read-chunk-streams=16", "--vfs-read-chunk-size=4M"],
}


@contextlib.contextmanager
def rclone_mount(bucket: s3.Bucket, flags: list[str]) -> Iterator[Path]:
    remote = {
        "provider": "Minio",
        "endpoint": bucket.endpoint,
        "region": s3.REGION,
        "access-key-id": s3.ACCESS_KEY,
        "secret-access-key": s3.SECRET_KEY,
    }
    flags = [*flags, *(f"--s3-{name}={value}" for name, value in remote.items())]
    environment = {"PATH": os.environ["PATH"], "HOME": "/nonexistent"}
    with harness.scratch() as point:
        command = ["rclone", "mount", f":s3:{bucket.name}", point, "--read-only", "--config="]
        with subprocess.Popen([*command, *flags], env=environment) as daemon:
            try:
                eventually(point.is_mount, 30)
                yield point
            finally:
                daemon.terminate()


def measure(bucket: s3.Bucket, name: str, volume: np.ndarray) -> float:
    def through_fsmount() -> float:
        with harness.fresh_mount(f"{bucket.url}/a.zarr", bucket.options) as mount:
            return harness.time_read(mount / "data.npy", volume)

    def through_rclone() -> float:
        with rclone_mount(bucket, SETTINGS[name]) as point:
            return harness.time_read(point / "a.npy", volume, header=128)

    return harness.compare(f"rclone, {name}", through_fsmount, through_rclone, rounds=3)


def main() -> None:
    if not shutil.which("rclone"):
        print("left out: rclone is not installed")
        return
    os.environ.update(AWS_ACCESS_KEY_ID=s3.ACCESS_KEY, AWS_SECRET_ACCESS_KEY=s3.SECRET_KEY)
    os.environ.pop("AWS_SESSION_TOKEN", None)
    volume = harness.noisy_volume()
    with harness.scratch() as folder, s3.running_server(folder / "s3") as endpoint:
        bucket = s3.Bucket(endpoint)
        harness.create_zarr(folder / "a.zarr", volume.shape, "blosc-lz4 64^3").write(
            volume
        ).result()
        bucket.upload(folder / "a.zarr", "a.zarr")
        np.save(folder / "a.npy", volume)
        obstore.put(bucket.objects(), "a.npy", folder / "a.npy")
        for name in SETTINGS:
            ratio = measure(bucket, name, volume)
            harness.report(f"data.npy on MinIO, x a converted file through rclone ({name})", ratio)


if __name__ == "__main__":
    main()
