"""What cannot be committed gives an error, changes nothing, and is set aside with its reason."""

import errno
import io
import os
import signal
import struct
import subprocess
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import tifffile
import zarr

from tests.support.mounts import fsmount
from tests.support.needs import require
from tests.support.saving import SHAPE, commits, create, eventually, noise, run_python, shell

OLD, NEW = noise(SHAPE), noise(SHAPE, seed=1)


def npy_bytes(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def tiff_bytes(values, **settings):
    tifffile.imwrite(buffer := io.BytesIO(), values, **settings)
    return buffer.getvalue()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Scene:
    def __init__(self, mount, store, name):
        self.mount, self.stored, self.folder = mount, store / name, mount / name
        self.array = create(store, name, OLD)
        self._before = snapshot(self.stored)
        self._known = commits(mount)["refused"]

    def refusals(self):
        return [entry for entry in commits(self.mount)["refused"] if entry not in self._known]

    def assert_unchanged(self):
        assert snapshot(self.stored) == self._before
        np.testing.assert_array_equal(np.load(self.folder / "data.npy"), OLD)

    def assert_refused(self, reason):
        """Gives what was set aside."""
        (refusal,) = eventually(self.refusals)
        assert reason in refusal["reason"]
        self.assert_unchanged()
        return Path(refusal["set_aside"]).read_bytes()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    zarr.create_group(root)
    return root


@pytest.fixture(scope="module")
def shared_mount(module_mount, store):
    return module_mount(store, "writable", "ttl=0")


@pytest.fixture
def scene(shared_mount, store, tmp_path):
    return Scene(shared_mount, store, tmp_path.name)


def calibrated():
    return tiff_bytes(NEW, imagej=True, metadata={"axes": "ZYX", "cf": 0, "c0": 5, "c1": 2})


BAD_FILES = {
    "half an npy": ("data.npy", lambda: npy_bytes(NEW)[:20000], "incomplete"),
    "half a header": ("data.npy", lambda: npy_bytes(NEW)[:50], "not a complete .npy"),
    "trailing bytes": ("data.npy", lambda: npy_bytes(NEW) + b"x", "1 bytes after"),
    "half a tiff": ("data.tif", lambda: tiff_bytes(NEW)[:20000], "complete"),
    "half an imagej tiff": ("data.tif", lambda: tiff_bytes(NEW, imagej=True)[:20000], "complete"),
    "cut compressed": ("data.tif", lambda: tiff_bytes(NEW, compression="zlib")[:-9], "complete"),
    "not a tiff": ("data.tif", lambda: b"hello\n" * 9, "not a TIFF"),
    "short raw": ("data.raw", lambda: NEW.tobytes()[:-2], "incomplete"),
    "npy shape": ("data.npy", lambda: npy_bytes(NEW.reshape(40, 10, 50)), "its shape is"),
    "tiff shape": ("data.tif", lambda: tiff_bytes(NEW[:, :, :49]), "its shape is"),
    "too large": ("data.npy", lambda: npy_bytes(NEW + np.uint32(60000)), "does not fit uint16"),
    "negative": ("data.tif", lambda: tiff_bytes(-NEW.astype("i2")), "does not fit uint16"),
    "fraction": ("as_float32/data.tif", lambda: tiff_bytes(NEW + np.float32(0.5)), ".5 does not"),
    "past the view": ("exact_int16/data.npy", lambda: npy_bytes(NEW + 32768), "not fit int16"),
    "text": ("data.npy", lambda: npy_bytes(NEW.astype("U5")), "cannot be stored"),
    "pickle": ("data.npy", lambda: npy_bytes(NEW.astype(object)), "pickle"),
    "calibration": ("data.tif", calibrated, "value calibration"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_fails_at_close(scene, case):
    name, make, reason = BAD_FILES[case]
    with pytest.raises(OSError, match="Input/output"):
        (scene.folder / name).write_bytes(make())
    assert scene.assert_refused(reason) == make()


def test_status_and_recover_say_whose_save_was_refused_and_why(scene, tmp_path):
    np.save(tmp_path / "small.npy", NEW[:3])
    assert shell(
        'cp "$1" "$2"', tmp_path / "small.npy", scene.folder / "data.npy", check=False
    ).returncode
    status = fsmount("status", scene.mount.path).stdout
    listed = fsmount("recover", "-o", f"state_dir={scene.mount.state_dir}").stdout
    for text in (status, listed):
        assert "its shape is (3, 40, 50)" in text
        assert "cp" in text
        assert scene.refusals()[0]["set_aside"] in text


def test_a_bad_file_fails_at_rename(scene):
    (scene.folder / ".data.npy.Xy12").write_bytes(npy_bytes(NEW)[:128])
    with pytest.raises(OSError, match="Input/output"):
        os.replace(scene.folder / ".data.npy.Xy12", scene.folder / "data.npy")
    scene.assert_refused("never written")


def test_unnamed_axes_that_fit_two_ways_are_refused(shared_mount, store):
    array = create(store, "ambiguous", noise((2, 2, 8, 9)), chunks=(1, 1, 8, 8))
    with pytest.raises(OSError, match="Input/output"):
        (shared_mount / "ambiguous/data.tif").write_bytes(tiff_bytes(noise((2, 2, 8, 9), seed=1)))
    assert "two orders" in commits(shared_mount)["refused"][-1]["reason"]
    np.testing.assert_array_equal(array[...], noise((2, 2, 8, 9)))


def test_a_lossy_codec_does_not_change_a_value_in_silence(shared_mount, store):
    rounding = numcodecs.Quantize(1, "f4")
    array = create(store, "lossy", np.ones((4, 4, 4), "f4"), zarr_format=2, filters=[rounding])
    np.save(shared_mount / "lossy/data.npy", np.full((4, 4, 4), 2.5, "f4"))
    with pytest.raises(OSError, match="Input/output"):
        np.save(shared_mount / "lossy/data.npy", np.full((4, 4, 4), 0.123, "f4"))
    assert (array[...] == 2.5).all()


@pytest.mark.parametrize(
    ("offset", "reason"), [(20, "header"), (4096 + OLD.nbytes, "past the end")]
)
def test_a_write_outside_the_pixels_spoils_the_whole_edit(scene, offset, reason):
    descriptor = os.open(scene.folder / "data.npy", os.O_WRONLY)
    os.pwrite(descriptor, b"ab", 5000)
    for attempt in ((b"!", offset), (b"cd", 6000)):
        with pytest.raises(OSError, match="Input/output"):
            os.pwrite(descriptor, *attempt)
    with pytest.raises(OSError, match="Input/output"):
        os.close(descriptor)
    records = sorted([(5000, b"ab"), (offset, b"!")])
    expected = b"".join(struct.pack("<QQ", at, len(data)) + data for at, data in records)
    assert scene.assert_refused(reason) == b"FSMPATCH\1\0\0\0" + expected


def test_a_mapped_value_that_does_not_fit_fails_at_msync(scene):
    mapped = np.load(scene.folder / "as_float32/data.npy", mmap_mode="r+")
    mapped[0, 0, :2] = 5, 0.5
    with pytest.raises(OSError, match="Input/output"):
        mapped.flush()
    del mapped
    scene.assert_refused("0.5 does not fit uint16")
    assert np.load(scene.folder / "as_float32/data.npy")[0, 0, 0] == OLD[0, 0, 0]


KILLED = {
    "in place": "f = open(path, 'r+b', 0); f.seek(5000); f.write(b'ab')",
    "mapped": "m = numpy.load(path, mmap_mode='r+'); m[3] = 9",
    "whole file": "v = numpy.load(path); f = open(path, 'wb', 0); numpy.save(f, v + 1)",
    "created and mapped": (
        "m = numpy.lib.format.open_memmap(path, 'w+', 'u2', (10, 40, 50)); m[0] = 1"
    ),
    "mapped, then closed": (
        "import ctypes as c; l = c.CDLL(None); l.mmap.restype = c.c_void_p; "
        "d = os.open(path, os.O_RDWR); p = l.mmap(None, 8192, 3, 1, d, c.c_long(0)); "
        "os.close(d); c.memset(p + 5000, 1, 10)"
    ),
}


@pytest.mark.parametrize("case", KILLED)
def test_a_killed_writer_publishes_nothing(scene, case):
    code = f"import numpy, os, sys; path = sys.argv[1]; {KILLED[case]}; os.kill(os.getpid(), 9)"
    assert run_python(code, scene.folder / "data.npy").returncode == -signal.SIGKILL
    assert scene.assert_refused("killed by signal 9")


def test_one_writer_closing_does_not_publish_half_of_another(scene):
    with (scene.folder / "data.raw").open("r+b", 0) as slow:
        slow.write(b"\1\0")
        shell('printf "\\2\\0" | dd of="$1" bs=2 seek=1 conv=notrunc', scene.folder / "data.raw")
        assert scene.array[0, 0, :2].tolist() == [OLD[0, 0, 0], 2]
    assert scene.array[0, 0, :2].tolist() == [1, 2]


def test_a_header_with_no_pixels_is_not_committed(scene):
    (scene.folder / "data.npy").write_bytes(npy_bytes(NEW)[:128])
    scene.assert_refused("never written")


def test_a_refused_save_shows_in_its_folder_until_it_is_removed(mount, tmp_path):
    array, mounted = create(tmp_path, "a", OLD), mount(tmp_path, "writable")
    for values in (NEW[:3], NEW[:4]):
        with pytest.raises(OSError, match="Input/output"):
            (mounted / "a/z_0-5/data.npy").write_bytes(npy_bytes(values))
    assert "z_0-5/data.npy was not saved: its shape" in fsmount("unmount", mounted.path).stderr
    mounted = mount(tmp_path, "writable", state_dir=mounted.state_dir)
    folder = mounted / "a/z_0-5"
    shown = {f"{stem}.refused.{suffix}" for stem in ("data", "data-2") for suffix in ("npy", "txt")}
    assert {name for name in os.listdir(folder) if "refused" in name} == shown
    assert "its shape is (3, 40, 50)" in (folder / "data.refused.txt").read_text()
    os.rename(folder / "data.refused.npy", mounted / "a/z_0-3/data.npy")
    np.testing.assert_array_equal(array[:3], NEW[:3])
    shell('rm "$1"/*.refused.*', folder)
    mounted.unmount()
    mounted = mount(tmp_path, "writable", state_dir=mounted.state_dir)
    assert not [name for name in os.listdir(mounted / "a/z_0-5") if "refused" in name]
    assert len(list(mounted.state_dir.glob("set-aside/*/*.npy"))) == 2


@pytest.mark.parametrize(
    ("name", "flags", "data"),
    [
        ("data.npy", os.O_TRUNC, npy_bytes(NEW[:3])[:128]),
        ("data.raw", os.O_TRUNC, bytes(OLD.nbytes + 1)),
        ("as_float32/data.raw", 0, np.float32(0.5).tobytes()),
    ],
    ids=["shape", "size", "value"],
)
def test_a_misfit_fails_at_the_write_that_shows_it(scene, name, flags, data):
    descriptor = os.open(scene.folder / name, os.O_WRONLY | flags)
    for step in (lambda: os.write(descriptor, data), lambda: os.close(descriptor)):
        with pytest.raises(OSError, match="Input/output"):
            step()
    assert scene.assert_refused("").endswith(data)


def test_a_save_is_held_to_spill_size(mount, tmp_path):
    mounted = mount(tmp_path, "writable", "spill_size=2M")
    with pytest.raises(OSError, match="No space left"):
        (mounted / "large.bin").write_bytes(bytes(3 << 20))
    assert "within spill_size" in commits(mounted)["refused"][0]["reason"]
    (mounted / "small.bin").write_bytes(bytes(1 << 20))
    assert os.listdir(tmp_path) == ["small.bin"]


def test_removing_and_truncating_destroy_nothing(scene):
    shell(': > "$1"', scene.folder / "data.npy")
    scene.assert_unchanged()
    for action in (
        lambda: os.truncate(scene.folder / "data.npy", 0),
        lambda: os.rename(scene.folder / "data.npy", scene.folder / "data.npy~"),
        lambda: os.rename(scene.folder, scene.mount / "other"),
        lambda: os.unlink(scene.folder / "info.json"),
        lambda: os.rmdir(scene.folder),
        lambda: os.chmod(scene.folder / "data.npy", 0o444),
        lambda: os.symlink("data.npy", scene.folder / "link"),
    ):
        with pytest.raises(PermissionError) as failure:
            action()
        assert failure.value.errno == errno.EPERM
    assert shell('rm -rf "$1"', scene.folder, check=False).returncode == 1
    assert "data.npy" not in os.listdir(scene.folder)
    eventually((scene.folder / "data.npy").exists)
    scene.assert_unchanged()


@pytest.mark.parametrize(
    "name",
    [
        *(".tif", ".npy", ".tiff", "/z_0.npy", "/info.json", "/bin_2/data.npy"),
        *("/as_uint8/data.npy", "/z_1+1/data.npy", "/project_z_max.npy"),
    ],
)
def test_names_that_cannot_be_saved_are_refused_at_open(scene, name):
    path = Path(f"{scene.folder}{name}")
    with pytest.raises(PermissionError) as failure:
        path.write_bytes(npy_bytes(NEW))
    assert failure.value.errno == errno.EACCES
    assert not path.exists() or path.stat().st_mode & 0o777 == 0o444
    assert (scene.folder / "data.npy").stat().st_mode & 0o777 == 0o644
    scene.assert_unchanged()


@pytest.mark.parametrize("options", [(), ("rw",), ("writable", "ro")])
def test_without_writable_the_mount_is_read_only(mount, tmp_path, options):
    create(tmp_path, "a", OLD)
    mounted = mount(tmp_path, *options)
    for action in (lambda: np.save(mounted / "a/data.npy", NEW), (mounted / "group").mkdir):
        with pytest.raises(OSError, match="Read-only file system"):
            action()


def test_under_commit_fsync_only_fsync_publishes(mount, tmp_path):
    mounted = mount(tmp_path, "writable", "commit=fsync", "ttl=0")
    for name, mode, data in (("a", "wb", NEW.tobytes()), ("b", "r+b", NEW.tobytes())):
        scene = Scene(mounted, tmp_path, name)
        with (scene.folder / "data.raw").open(mode) as file:
            file.write(data)
        scene.assert_refused("without fsync")
        with (scene.folder / "data.raw").open(mode, 0) as file:
            file.write(data)
            os.fsync(file.fileno())
            np.testing.assert_array_equal(scene.array[...], NEW)


@pytest.fixture
def small_disk(tmp_path):
    require(os.geteuid() == 0, "root, to mount a small tmpfs")
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3M", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("planes", [8, 16], ids=["in the journal", "in the spool"])
def test_a_full_state_disk_refuses_the_save(small_disk, mount, tmp_path, planes):
    old, new = (noise((planes, 256, 512), seed) for seed in (0, 1))
    array = create(tmp_path / "store", None, old, chunks=(8, 128, 128))
    mounted = mount(tmp_path / "store", "writable", state_dir=small_disk)
    with pytest.raises(OSError, match="No space left"):
        (mounted / "data.raw").write_bytes(new.tobytes())
    (refusal,) = commits(mounted)["refused"]
    assert "No space left" in refusal["reason"]
    kept = Path(refusal["set_aside"]).read_bytes()
    assert len(kept) >= 2 << 20
    assert new.tobytes().startswith(kept)
    np.testing.assert_array_equal(array[...], old)
    np.testing.assert_array_equal(np.load(mounted / "data.npy"), old)


def test_a_save_is_refused_once_the_array_has_been_replaced(mount, tmp_path):
    create(tmp_path, "a", OLD)
    mounted = mount(tmp_path, "writable", "ttl=never")
    file = (mounted / "a/data.npy").open("wb")
    np.save(file, NEW)
    replacement = create(tmp_path, "a", OLD.astype("i2"), overwrite=True)
    with pytest.raises(OSError, match="Input/output"):
        file.close()
    assert "resized or replaced" in commits(mounted)["refused"][0]["reason"]
    np.testing.assert_array_equal(replacement[...], OLD)
