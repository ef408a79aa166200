"""The listening thread answers what is known, and never waits for what is not."""

import os
import subprocess
import threading
from dataclasses import replace

import pytest
import zarr

from fsmount.formats.registry import FORMATS
from fsmount.fuse.protocol import NUMBER, TRANSFER_IN, Opcode
from tests.support import tables
from tests.support.kernel import Kernel, OpenFile, opening
from tests.support.saving import create, eventually, noise
from tests.support.servers import s3

FILES = ["raw/info.json", "raw/data.npy", "words/columns/word/cells/1.txt", "README.txt"]


@pytest.fixture
def kernel(tmp_path, engine):
    tables.write(tmp_path / "words/part-0.parquet", {"word": ["one", "two"]})
    create(tmp_path, "stack", noise((3, 8, 8)))
    return Kernel(tmp_path, engine, timeout=120)


def list_folder(kernel, folder):
    (number,) = NUMBER.unpack_from(kernel.send(Opcode.OPENDIR, folder, bytes(8)))
    return kernel.send(Opcode.READDIRPLUS, folder, TRANSFER_IN.pack(number, 0, 4096, 0))


def look_at(kernel, path):
    """Lists each folder on the way, and gives the file's first bytes."""
    inode = kernel.files.inodes.root
    for name in map(os.fsencode, path.split("/")):
        assert name in list_folder(kernel, inode)
        (number,) = NUMBER.unpack_from(kernel.send(Opcode.LOOKUP, inode, name + b"\0"))
        kernel.send(Opcode.GETATTR, inode := kernel.files.inodes[number], bytes(16))
    file = OpenFile(inode, kernel.send(*opening(inode)))
    data = kernel.send(*file.read(0, 16))
    kernel.send(*file.flush)
    kernel.send(*file.release)
    return data


@pytest.mark.parametrize("path", FILES)
def test_a_second_look_needs_no_thread(kernel, monkeypatch, path):
    first, started = look_at(kernel, path), []
    start = kernel.operations.requests.start

    def note_start(request, *arguments, **keywords):
        started.append(request.kind)
        start(request, *arguments, **keywords)

    monkeypatch.setattr(kernel.operations.requests, "start", note_start)
    assert look_at(kernel, path) == first != b""
    # An array's mtime may need a listing of its chunks, and what may be saved over is copied.
    assert set(started) <= ({"getattr", "open", "read"} if path.endswith(".npy") else set())


@pytest.mark.parametrize("path", FILES)
def test_the_listening_thread_never_asks_the_store(kernel, monkeypatch, path):
    askers = set()

    class Noting(type(kernel.store.traffic)):
        def __setitem__(self, *item):
            askers.add(threading.current_thread())
            super().__setitem__(*item)

    monkeypatch.setattr(kernel.store, "traffic", Noting())
    look_at(kernel, path)
    assert askers
    assert threading.current_thread() not in askers


def test_a_listing_builds_no_costly_header_and_makes_no_inode_for_it(kernel, monkeypatch):
    built = []
    for suffix in ("tif", "ome.tif", "nii", "nrrd", "nc"):
        monkeypatch.setitem(FORMATS, suffix, replace(FORMATS[suffix], layout=built.append))
    listing = list_folder(kernel, kernel.find("stack"))
    assert b"data.ome.tif" in listing
    assert (built, len(kernel.files.inodes)) == ([], 4)  # the root, and `stack` with two folders


def test_a_stalled_child_holds_up_no_listing_of_its_parent_and_no_sibling(bucket, s3_proxy, mount):
    zarr.create_group(bucket.zarr_store())
    for name in ("healthy", "slow"):
        create(bucket.zarr_store(), name, noise((2, 8, 8)))
    served = mount(bucket.url, f"endpoint={s3_proxy.url},region={s3.REGION},timeout=600")
    s3_proxy.fault = lambda method, key: "stall" if key.startswith("slow/") else None
    with subprocess.Popen(["stat", served / "slow.npy"]) as stalled:
        try:
            eventually(lambda: served.status()["waiting"])
            for command in (["stat", served / "healthy.npy"], ["ls", "-l", served.path]):
                assert subprocess.run(command, capture_output=True, timeout=100).returncode == 0
            assert stalled.poll() is None
        finally:
            stalled.kill()
