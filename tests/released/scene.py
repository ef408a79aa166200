"""The place, the server and the values that `make.py` and the tests have in common.

Journals, claims and cache entries hold absolute paths and endpoints, or hashes of them. So a
fixture is unpacked where it was made, and its server listens on the same port.
"""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np

from tests.support.servers import s3
from tests.support.servers.web import WebServer

RELEASE = "751e13b"
ARCHIVES = Path(__file__).parent / RELEASE
ROOT = Path("/tmp/fsmount-released")
STATE = ROOT / "state"
INODES = ROOT / "inodes.json"
SERVED = ROOT / "served"
"""What the server holds."""
PORT = 29751  # below the ports that the kernel hands out
ENDPOINT = f"http://127.0.0.1:{PORT}"
BUCKET = "s3://released"
S3_OPTIONS = f"endpoint={ENDPOINT},region={s3.REGION}"

OLD = (np.arange(4 * 16 * 16, dtype="<u2") * 7 + 1).reshape(4, 16, 16)
NEW = OLD + 20_000
CHUNKS = (2, 8, 8)
SAVED_VIEW, SAVED_REGION = "y_3-16", np.s_[:, 3:]
"""Half of the chunks whole, and the other half in part."""
PATCH_RUNS = [(20, b"!"), (5000, b"ab")]
"""Offsets in `data.npy` and their bytes. The first spoils the header."""
NUMBERS = list(range(200))


def after_the_save():
    values = OLD.copy()
    values[SAVED_REGION] = NEW[SAVED_REGION]
    return values


def table_schema(column):
    return {
        "id": "int64",
        "name": str,
        "colour": column("uint8", (4, 6, 3), codec="png"),
        "depth": column("uint16", (16, 16), codec="png"),
        "photo": column("uint8", (8, 8), codec="jpeg"),
        "pose": column("float32", (2, 2)),
        "mask": column(bool, (16, 16), codec="npz"),
        "points": column("int16", (None, 2), nullable=True),
    }


def table_row(n):
    return {
        "id": n,
        "name": f"é {n}",
        "colour": np.arange(n, n + 72, dtype="uint8").reshape(4, 6, 3),
        "depth": NEW[0] + n,
        "photo": np.full((8, 8), 20 * n, "uint8"),  # flat, so that JPEG loses nothing
        "pose": np.array([[n, 0.5], [-1, n / 4]], "float32"),
        "mask": OLD[0] % (n + 2) == 0,
        "points": np.full((n, 2), -n, "int16") if n % 3 else None,
    }


@contextlib.contextmanager
def empty_root():
    """Holds `ROOT` and `PORT` against other test processes on the machine."""
    lock = ROOT.with_suffix(".lock")
    with contextlib.suppress(FileExistsError):
        lock.touch(exist_ok=False)
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        shutil.rmtree(ROOT, ignore_errors=True)
        ROOT.mkdir(mode=0o700)
        try:
            yield
        finally:
            shutil.rmtree(ROOT)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def pack(name):
    """The POSIX format keeps modes, empty files, and times to the nanosecond."""
    numbers = {str(path.relative_to(ROOT)): path.stat().st_ino for path in files_in(ROOT)}
    INODES.write_text(json.dumps(numbers, indent=0))
    settings = ["--format=posix", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"]
    subprocess.run(["tar", "-czf", _archive(name), *settings, "-C", ROOT, "."], check=True)


def unpack(name):
    subprocess.run(["tar", "-xpzf", _archive(name), "--no-same-owner", "-C", ROOT], check=True)


def _archive(name):
    return ARCHIVES / f"{name}.tar.gz"


def with_recorded_inodes():
    """Variables for a process that must find the unpacked files at their recorded versions."""
    numbers = {}
    for name, number in json.loads(INODES.read_text()).items():
        status = (ROOT / name).stat()
        numbers[f"{status.st_dev} {status.st_ino} {status.st_mtime_ns}"] = number
    folders = [str(Path(__file__).parent / "recorded_inodes"), os.environ.get("PYTHONPATH")]
    return {"RECORDED_INODES": json.dumps(numbers), "PYTHONPATH": ":".join(filter(None, folders))}


class _OnOurPort:
    def server_bind(self):
        self.server_address = ("127.0.0.1", PORT)
        super().server_bind()


class FixedProxy(_OnOurPort, s3.FaultyProxy):
    pass


class FixedWebServer(_OnOurPort, WebServer):
    pass


class FixedBucket(s3.Bucket):
    def __init__(self, endpoint):
        super().__init__(endpoint)
        self.client.delete_bucket(Bucket=self.name)
        self.name, self.url = BUCKET.removeprefix("s3://"), BUCKET
        self.client.create_bucket(Bucket=self.name)


@contextlib.contextmanager
def served_by_s3(endpoint):
    """`SERVED` as `BUCKET` at `ENDPOINT`. An ETag is an MD5, so objects regain their versions."""
    bucket = FixedBucket(endpoint)
    try:
        bucket.upload(SERVED)
        with FixedProxy(endpoint) as proxy:
            yield bucket, proxy
    finally:
        bucket.vanish()
