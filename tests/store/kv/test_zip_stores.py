import os
import shutil
import warnings
import zipfile

import numpy as np
import pytest
import zarr

from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import ConflictError, CorruptDataError, StoreError
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.opening import open_store
from fsmount.store.kv.values import ANY_AGE

VALUES = np.arange(6000, dtype="u2").reshape(60, 100)


def opened(location):
    return open_store(str(location), StoreOptions())


def make_zip(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path.with_suffix(".new"), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path.with_suffix(".new").rename(path)


def test_a_zip_made_by_zarr_mounts(tmp_path, mount):
    with (
        zarr.storage.ZipStore(tmp_path / "a.zarr.zip", mode="w") as store,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # of the second zarr.json
        array = zarr.create_array(store, name="raw", data=VALUES, chunks=(5, 10), shards=(30, 50))
        array.attrs["note"] = "the later entry"
    mounted = mount(tmp_path / "a.zarr.zip")
    assert np.array_equal(np.load(mounted / "raw/data.npy"), VALUES)
    assert "the later entry" in (mounted / "raw/info.json").read_text()


def test_a_folder_zipped_by_hand(tmp_path, engine):
    zarr.create_array(tmp_path / "a.zarr", name="raw", data=VALUES, chunks=(30, 50))
    path = shutil.make_archive(tmp_path / "Archive", "zip", tmp_path, "a.zarr")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/a.zarr/._zarr.json", b"resource fork")
    for location, name in ((path, "raw"), (f"{path}/raw/", ""), (f"{path}/a.zarr", "raw")):
        array = open_catalog(opened(location), engine).open(name)
        assert np.array_equal(array.read((range(60), range(100))), VALUES)


def test_a_folder_named_like_a_zip_is_a_folder(tmp_path):
    (tmp_path / "a.zip").mkdir()
    (tmp_path / "a.zip/x").write_bytes(b"plain")
    assert opened(tmp_path / "a.zip").read("x").data == b"plain"


def test_a_remote_zip_is_read_by_ranges(tmp_path, web):
    members = {f"c{number}": os.urandom(100_000) for number in range(50)}
    make_zip(tmp_path / "a.zip", members)
    store = opened(f"{web.url}/a.zip?token=hunter2")
    assert store.read("c7").data == members["c7"]
    assert store.read("c9", slice(5000, 5010)).data == members["c9"][5000:5010]
    assert sum(sent for *_, sent in web.requests) < 120_000
    assert store.url == f"{web.url}/a.zip"


def test_a_replaced_zip_is_never_read_with_the_old_index(tmp_path):
    store = opened(make_zip(tmp_path / "a.zip", {"x": b"old", "y": b"old"}))
    assert store.read("x", not_before=ANY_AGE).data == b"old"
    make_zip(tmp_path / "a.zip", {"y": b"why", "x": b"new"})
    with pytest.raises(ConflictError):
        store.read("x", not_before=ANY_AGE)
    assert store.read("x", not_before=ANY_AGE).data == b"new"


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_damage_is_named(tmp_path, method):
    path = make_zip(tmp_path / "a.zip", {"x": VALUES.tobytes()}, method)
    content = bytearray(path.read_bytes())
    content[500] ^= 1
    path.write_bytes(content)
    with pytest.raises(CorruptDataError, match=r"a\.zip/x"):
        opened(path).read("x")
    for cut in (0, 10, len(content) - 30):
        path.write_bytes(content[:cut])
        with pytest.raises(CorruptDataError, match="not a whole zip"):
            opened(path).read("x")


def test_other_methods_are_refused(tmp_path):
    with pytest.raises(StoreError, match="only stored and deflated"):
        opened(make_zip(tmp_path / "a.zip", {"x": b"1"}, zipfile.ZIP_LZMA)).read("x")
