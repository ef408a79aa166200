"""`ls` of a known folder answers while the store does not."""

import os
import subprocess
import threading

import numpy as np
import zarr

from tests.support.mounts import fsmount
from tests.support.saving import create, eventually, noise
from tests.support.servers import s3


def output(*command):
    """`subprocess.run` would hang after its timeout: a wait for a page cannot be killed."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert process.wait(120) == 0  # only against a hang: the stall would last longer
    with process:
        return process.stdout.read()


def waiting(served):
    """The files with a stalled read."""
    return sorted(
        {each["path"] for each in served.status()["waiting"] if each["request"] == "read"}
    )


def test_a_commit_beside_a_stalled_read_holds_up_no_listing_or_lookup(bucket, s3_proxy, mount):
    create(bucket.zarr_store(), "raw", noise((2, 512, 512)), chunks=(1, 512, 512))
    served = mount(bucket.url, f"endpoint={s3_proxy.url},region={s3.REGION},writable,timeout=600")
    names, file = output("ls", served / "raw"), served / "raw/data.raw"
    s3_proxy.fault = lambda method, key: "stall" if key == "raw/c/1/0/0" else None
    command = ["dd", f"if={file}", "of=/dev/null", "bs=4k", "skip=200", "count=1"]
    reader = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        eventually(lambda: waiting(served))
        assert "read /raw/data.raw, for " in fsmount("status", served.path).stdout
        np.save(served / "raw/z_0/data.npy", np.ones((512, 512), "uint16"))
        assert output("ls", served / "raw") == names
        assert b"data.raw" in output("stat", "--cached=always", file)
        assert reader.poll() is None
        assert waiting(served) == ["/raw/data.raw"]
    finally:
        reader.kill()


def test_known_folders_are_listed_while_the_store_answers_nothing(bucket, s3_proxy, mount):
    zarr.create_group(bucket.zarr_store())
    values = noise((2, 512, 512))
    for name in ("first", "second"):
        create(bucket.zarr_store(), name, values, chunks=(1, 512, 512))
    options = f"endpoint={s3_proxy.url},region={s3.REGION},writable,timeout=600,ttl=3600"
    served, is_back = mount(bucket.url, options), threading.Event()
    names = {folder: output("ls", served / folder) for folder in ("", "first", "second")}
    files = ["/first/data.raw", "/second/data.raw"]
    # A writable mount asks the store at every open.
    opened = [os.open(f"{served.path}{file}", os.O_RDONLY) for file in files]
    s3_proxy.fault = lambda method, key: is_back.wait() and None
    try:
        command = ["dd", "bs=1M", "status=none"]
        readers = [subprocess.Popen(command, stdin=each, stdout=subprocess.PIPE) for each in opened]
        eventually(lambda: waiting(served) == files)
        assert {folder: output("ls", served / folder) for folder in names} == names
        assert waiting(served) == files
    finally:
        is_back.set()
        for descriptor in opened:
            os.close(descriptor)
    assert [reader.communicate(timeout=120)[0] for reader in readers] == [values.tobytes()] * 2
