"""Has the released code write the fixtures: `python -m tests.released.make CHECKOUT [NAME...]`.

CHECKOUT holds commit 751e13b. It runs unchanged, in processes of its own, and needs what the tests
need: /dev/fuse and MinIO. Without names, every archive is made again.
"""

import contextlib
import fcntl
import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import obstore
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from fsmount import mount_table
from tests.released import scene
from tests.released.scene import CHUNKS, NEW, OLD, ROOT, SERVED, STATE
from tests.support.saving import create, eventually
from tests.support.servers import s3

MOUNT_FILE = """\
version = 1

[options]
memory = "64M"
ttl = 5
umask = "027"

[datasets.whole]
source = "data/a.zarr"
writable = true

[datasets."a crop"]
source = "data/a.zarr"
view = "z_1-3/flip_x"
formats = ["npy", "tif"]

[datasets.both]
stack = ["whole", "whole/flip_y"]
axis = "t"

[datasets.negative]
function = "numpy:negative"
input = "whole/as_int32"
"""
INTERRUPTED_COPY = """
import contextlib, json, sys, fsmount
source, destination, options, settings = json.loads(sys.argv[1])
def stop_half_way(done, total):
    if done > total // 2:
        raise KeyboardInterrupt
with contextlib.suppress(KeyboardInterrupt):
    opened = fsmount.open(source, **options)
    fsmount.copy(opened, destination, progress=stop_half_way, **settings)
    sys.exit("it was not interrupted")
"""


class Release:
    def __init__(self, checkout, s3_endpoint):
        self.checkout, self.s3_endpoint = checkout, s3_endpoint
        found = self.python("-c", "import fsmount; print(fsmount.__file__)")
        assert Path(found.strip()).is_relative_to(checkout), found

    def python(self, *arguments):
        variables = {name: v for name, v in os.environ.items() if not name.startswith("AWS_")} | {
            "PYTHONPATH": str(self.checkout),
            "XDG_STATE_HOME": str(ROOT / "home"),
            "AWS_ACCESS_KEY_ID": s3.ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": s3.SECRET_KEY,
            "AWS_REGION": s3.REGION,
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        command = [sys.executable, *map(str, arguments)]
        settings = {"cwd": self.checkout, "env": variables, "text": True, "timeout": 120}
        return subprocess.check_output(command, **settings)

    @contextlib.contextmanager
    def mount(self, source, *options):
        """Gives the mount point. The daemon ends by `kill -9`."""
        (path := ROOT / "mount").mkdir()
        joined = ",".join([f"state_dir={STATE}", *options])
        self.python("-m", "fsmount", "mount", source, path, "-o", joined)
        pid = mount_table.ask(path, "status", timeout=30)["pid"]
        try:
            yield path
        finally:
            os.kill(pid, signal.SIGKILL)
            subprocess.run(["fusermount3", "-uz", path], timeout=30, check=True)
            path.rmdir()

    def kill_during_save(self, source, options, name, values, is_half_done):
        with ThreadPoolExecutor(1) as pool, self.mount(source, "writable", options) as path:
            saving = pool.submit((path / name).write_bytes, npy(values))
            eventually(lambda: any(STATE.glob("journal/*.journal")) and is_half_done())
        assert isinstance(saving.exception(), OSError)

    def interrupt_copy(self, source, destination, options, **settings):
        plan = [source, ROOT / destination, options | {"state_dir": STATE}, settings]
        self.python("-c", INTERRUPTED_COPY, json.dumps(plan, default=str))


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def create_volume(store, name=None, chunks=CHUNKS, **settings):
    return create(store, name, OLD, chunks=chunks, dimension_names=list("zyx"), **settings)


@contextlib.contextmanager
def locked(paths):
    """As another writer would hold them, so that a commit gets no further."""
    with contextlib.ExitStack() as stack:
        for path in paths:
            lock = Path(f"{path}.__lock")
            stack.callback(lock.unlink)
            fcntl.lockf(stack.enter_context(lock.open("w")), fcntl.LOCK_EX)
        yield


def is_first_layer_saved(array):
    return np.array_equal(array[:2], scene.after_the_save()[:2])


def journal_local(release):
    array = create_volume(path := ROOT / "a.zarr")
    name, values = f"{scene.SAVED_VIEW}/data.npy", NEW[scene.SAVED_REGION]
    with locked(scene.files_in(path / "c/1")):
        release.kill_during_save(path, "", name, values, lambda: is_first_layer_saved(array))


def journal_new_name(release):
    create_volume(zarr.create_group(path := ROOT / "group.zarr").store, "old")
    zarr.consolidate_metadata(path)
    with locked([path / "zarr.json"]):
        release.kill_during_save(path, "", "new.npy", NEW, (path / "new/zarr.json").exists)


def journal_s3(release):
    create_volume(SERVED / "a.zarr")
    with scene.served_by_s3(release.s3_endpoint) as (bucket, proxy):
        proxy.fault = lambda method, key: 503 if method == "PUT" and "/c/1/" in key else None
        array = zarr.open_array(bucket.zarr_store("a.zarr"), mode="r")
        release.kill_during_save(
            f"{scene.BUCKET}/a.zarr",
            scene.S3_OPTIONS,
            f"{scene.SAVED_VIEW}/data.npy",
            NEW[scene.SAVED_REGION],
            lambda: is_first_layer_saved(array),
        )
        for key in bucket.keys():  # noqa: SIM118
            (SERVED / key).write_bytes(obstore.get(bucket.objects(), key).bytes())


def set_aside(release):
    create_volume(ROOT / "a.zarr")
    with release.mount(ROOT / "a.zarr", "writable") as path:
        with contextlib.suppress(OSError):
            (path / "z_0-2/data.npy").write_bytes(npy(NEW))
        descriptor = os.open(path / "data.npy", os.O_WRONLY)
        for offset, data in reversed(scene.PATCH_RUNS):
            with contextlib.suppress(OSError):
                os.pwrite(descriptor, data, offset)
        with contextlib.suppress(OSError):
            os.close(descriptor)
        eventually(lambda: len(list(STATE.glob("set-aside/*/note.json"))) == 2)


def copy_local(release):
    """A commit to the source leaves a time in `state_dir`, which is part of the fingerprint."""
    create_volume(source := ROOT / "source.zarr", chunks=(1, 4, 4))
    with release.mount(source, "writable") as path:
        (path / scene.SAVED_VIEW / "data.npy").write_bytes(npy(NEW[scene.SAVED_REGION]))
    release.interrupt_copy(source, "copy.zarr", {}, chunks=4)
    release.interrupt_copy(source, "copy.ome.zarr", {}, chunks=4, levels=2)
    release.interrupt_copy(source, "copy.n5", {}, chunks=4)


def copy_table(release):
    pq.write_table(pa.table({"n": scene.NUMBERS}), source := ROOT / "source.parquet", 10)
    release.interrupt_copy(source, "copy", {}, chunks=5, shards=10)


def copy_s3(release):
    create_volume(SERVED / "a.zarr", chunks=(1, 2, 2))
    with scene.served_by_s3(release.s3_endpoint):
        options = {"endpoint": scene.ENDPOINT, "region": s3.REGION}
        release.interrupt_copy(f"{scene.BUCKET}/a.zarr", "copy.zarr", options, chunks=2)


def disk_cache(release):
    def read_both(url, *options):
        with release.mount(url, f"cache_dir={ROOT}/cache", *options) as path:
            for name in ("plain", "sharded"):
                np.testing.assert_array_equal(np.load(path / name / "data.npy"), OLD)

    store = zarr.create_group(SERVED / "group.zarr").store
    create_volume(store, "plain")
    create_volume(store, "sharded", shards=(2, 16, 16))
    with scene.served_by_s3(release.s3_endpoint):
        read_both(f"{scene.BUCKET}/group.zarr", scene.S3_OPTIONS)
    with scene.FixedWebServer(SERVED):
        read_both(f"{scene.ENDPOINT}/group.zarr")


def table(release):
    code = """
import pickle, sys, fsmount
columns, rows = pickle.loads(bytes.fromhex(sys.argv[2]))
schema = {n: fsmount.Column(*c[0], **c[1]) if type(c) is tuple else c for n, c in columns.items()}
fsmount.write_table(sys.argv[1], rows, schema, group_rows=4)
"""
    columns = scene.table_schema(lambda *arguments, **keywords: (arguments, keywords))
    rows = [scene.table_row(n) for n in range(6)]
    release.python("-c", code, ROOT / "table", pickle.dumps((columns, rows)).hex())


def mount_file(release):
    """People write these, so the release only has to accept it."""
    create_volume(ROOT / "data/a.zarr")
    (ROOT / "lab.toml").write_text(MOUNT_FILE)
    with release.mount(ROOT / "lab.toml") as path:
        for name in ("whole", "a crop", "both", "negative"):
            assert np.load(path / name / "data.npy").size


def drop_logs_and_scratch():
    shutil.rmtree(ROOT / "home", ignore_errors=True)
    for path in list(STATE.glob("*")):
        if path.name not in ("journal", "set-aside", "committed"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def main(checkout, *names):
    journals = journal_local, journal_new_name, journal_s3, set_aside
    copies = copy_local, copy_table, copy_s3
    makers = {f.__name__: f for f in (*journals, *copies, disk_cache, table, mount_file)}
    with tempfile.TemporaryDirectory() as folder, s3.running_server(folder) as endpoint:
        release = Release(Path(checkout).resolve(), endpoint)
        for name in names or makers:
            with scene.empty_root():
                makers[name](release)
                drop_logs_and_scratch()
                scene.pack(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
