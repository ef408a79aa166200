"""What holds for every file that is a source, shown with .npy files."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import fsmount

VALUES = np.arange(3 * 700 * 500, dtype="u4").reshape(3, 700, 500)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<u4", ">f8", ">c8", "M8[s]", "U3"])
def test_a_file_is_a_source_in_python(tmp_path, order, dtype):
    np.save(tmp_path / "a.npy", stored := np.asarray(VALUES[:, :300].astype(dtype), order=order))
    for array in (fsmount.open(tmp_path / "a.npy"), fsmount.open(tmp_path, "a.npy.views")):
        np.testing.assert_array_equal(array[...], stored)
        np.testing.assert_array_equal(array[1:, 250:, ::7], stored[1:, 250:, ::7])


def test_a_file_is_the_root_of_a_mount(tmp_path, mount, web):
    np.save(tmp_path / "a.npy", VALUES)
    for source in (tmp_path / "a.npy", f"{web.url}/a.npy"):
        np.testing.assert_array_equal(np.load(mount(source).path / "z_1/data.npy"), VALUES[1])


def test_a_folder_keeps_its_files_and_has_their_datasets(tmp_path, mount):
    np.save(tmp_path / "a.npy", VALUES)
    whole = (tmp_path / "a.npy").read_bytes()
    (tmp_path / "cut.npy").write_bytes(whole[:5000])
    (tmp_path / "text.npy").write_text("no array")
    (tmp_path / "scan.czi").write_bytes(b"ZISRAWFILE" + bytes(100))
    top = mount(tmp_path).path
    assert {"a.npy", "a.npy.views", "cut.npy.views", "scan.czi"} <= set(os.listdir(top))
    assert (top / "a.npy").read_bytes() == whole
    np.testing.assert_array_equal(np.load(top / "a.npy.views/data.npy"), VALUES)
    for name, cause in {"cut.npy": "cut short", "text.npy": "damaged", "scan.czi": "bfc"}.items():
        error = json.loads((top / f"{name}.views/info.json").read_text())["error"]
        assert name in error
        assert cause in error


def test_a_file_that_changes_while_open_is_an_error_and_then_new(tmp_path, mount):
    np.save(tmp_path / "a.npy", np.ones((64, 1024, 1024), "u1"))
    path = mount(tmp_path).path / "a.npy.views/data.raw"
    with open(path, "rb", buffering=0) as file:
        assert file.read(1) == b"\1"
        np.save(tmp_path / "a.npy", np.full((64, 1024, 1024), 2, "u1"))
        with pytest.raises(OSError, match=r"Input/output|Stale"):
            os.pread(file.fileno(), 1, 60 << 20)
    assert set(path.read_bytes()[:: 1 << 16]) == {2}
    np.save(tmp_path / "a.npy", np.full(5, 3, "u1"))
    assert path.read_bytes() == b"\3" * 5


@pytest.mark.parametrize("stem", ["a", "z"])  # before and after stack/
def test_a_folder_of_such_files_can_still_be_removed(tmp_path, mount, stem):
    for folder in ("by_rm", "by_python"):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "b.npy", VALUES[:, :4, :4])
        for number in (1, 2):
            Image.new("L", (4, 4)).save(tmp_path / folder / f"{stem}{number}.png")
    top = mount(tmp_path, "writable").path
    assert {"b.npy.views", "stack"} < set(os.listdir(top / "by_rm"))
    with pytest.raises(OSError, match=r"Read-only|denied"):
        (top / "by_rm/b.npy.views/data.raw").write_bytes(bytes(192))
    subprocess.run(["rm", "-r", top / "by_rm"], check=True, timeout=60)
    shutil.rmtree(top / "by_python")
    assert not {"by_rm", "by_python"} & set(os.listdir(tmp_path))
