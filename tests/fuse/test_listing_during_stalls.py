"""`ls` of a known folder answers while the store does not."""

import subprocess

import numpy as np

from tests.support.mounts import fsmount
from tests.support.saving import create, eventually, noise
from tests.support.servers import s3


def output(*command):
    """`subprocess.run` would hang after its timeout: a wait for a page cannot be killed."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert process.wait(20) == 0
    with process:
        return process.stdout.read()


def test_a_commit_beside_a_stalled_read_holds_up_no_listing_or_lookup(bucket, s3_proxy, mount):
    create(bucket.zarr_store(), "raw", noise((2, 512, 512)), chunks=(1, 512, 512))
    served = mount(bucket.url, f"endpoint={s3_proxy.url},region={s3.REGION},writable,timeout=600")
    names, file = output("ls", served / "raw"), served / "raw/data.raw"
    s3_proxy.fault = lambda method, key: "stall" if key == "raw/c/1/0/0" else None
    command = ["dd", f"if={file}", "of=/dev/null", "bs=4k", "skip=200", "count=1"]
    reader = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        eventually(lambda: any(each["request"] == "read" for each in served.status()["waiting"]))
        assert "read /raw/data.raw, for " in fsmount("status", served.path).stdout
        np.save(served / "raw/z_0/data.npy", np.ones((512, 512), "uint16"))
        assert output("ls", served / "raw") == names
        assert b"data.raw" in output("stat", "--cached=always", file)
    finally:
        reader.kill()
