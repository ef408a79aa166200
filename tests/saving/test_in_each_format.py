"""Writing in place in each contiguous format, and saving over planes."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import xarray
import zarr

from tests.support.format_samples import noise, read_values, run, store, store_empty
from tests.support.saving import eventually, run_python

SHAPE = (2, 3, 4, 30, 50)
# Each sets the element at t 1, z 3, y 20, x 40 of one channel to 7.
EDITS = {
    "nrrd": """
offset = open(path, "rb").read().index(b"\\n\\n") + 2
values = np.memmap(path, "<u2", "r+", offset, (2, 4, 30, 50))
values[1, 3, 20, 40] = 7
values.flush()
""",
    "nii": """
import nibabel
proxy = nibabel.load(path).dataobj
values = np.memmap(path, proxy.dtype, "r+", proxy.offset, proxy.shape, "F")
values[40, 20, 3, 1] = 7
values.flush()
""",
    "mrc": """
import mrcfile
with mrcfile.mmap(path, "r+") as file:
    file.data[1, 3, 20, 40] = 7
""",
    "nc": """
import netCDF4
with netCDF4.Dataset(path, "r+") as file:
    file["data"][1, 3, 20, 40] = 7
""",
}


@pytest.fixture(scope="module")
def served(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("writes")
    return SimpleNamespace(root=root, mount=module_mount(root, "writable", "ttl=0"))


@pytest.fixture
def array(served, tmp_path):
    path = served.root / tmp_path.name
    values = store(path, noise(SHAPE, "uint16"), chunks=(1, 2, 3, 16, 16))
    return SimpleNamespace(
        folder=served.mount / path.name, values=values, stored=zarr.open_array(path)
    )


def assert_stored(array):
    eventually(lambda: np.array_equal(array.stored[...], array.values), seconds=20)


@pytest.mark.parametrize("suffix", EDITS)
def test_an_element_is_written_in_place(array, suffix):
    path = array.folder / f"c_2/data.{suffix}"
    result = run_python(f"import sys, numpy as np\npath = sys.argv[1]\n{EDITS[suffix]}", path)
    assert result.returncode == 0, result.stderr
    array.values[1, 2, 3, 20, 40] = 7
    assert_stored(array)
    for name in (path.name, "data.ome.tif"):
        np.testing.assert_array_equal(read_values(path.with_name(name)), array.values[:, 2])


def overwrite(path, offset, data):
    with path.open("r+b", buffering=0) as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        file.write(data)
        os.fsync(file.fileno())


def test_a_value_too_wide_for_the_array_is_refused(array):
    with pytest.raises(OSError, match="Errno"):
        overwrite(array.folder / "data.nc", -4, (70_000).to_bytes(4, "big"))
    np.testing.assert_array_equal(array.stored[...], array.values)
    np.testing.assert_array_equal(read_values(array.folder / "data.nc"), array.values)


def test_a_coordinate_cannot_be_written(served):
    cube = xarray.Dataset({"v": ("x", [1.0, 2.0])}, {"x": [0.125, 0.5]})
    cube.to_zarr(served.root / "cube", zarr_format=2)
    path = served.mount / "cube/v/data.nc"
    with pytest.raises(OSError, match="Errno"):
        overwrite(path, path.read_bytes().index(np.array(0.125, ">f8").tobytes()), bytes(8))
    xarray.testing.assert_equal(xarray.open_zarr(served.root / "cube", chunks=None), cube)
    for name in ("project_x_mean/dataset.nc", "x/flip_x/bin_2/data.nc"):
        assert (served.mount / "cube" / name).stat().st_mode & 0o222 == 0


def rsync(source, target):
    run("rsync", "--ignore-times", source, target)


@pytest.mark.parametrize("save", [shutil.copyfile, rsync, lambda *paths: run("mv", *paths)])
def test_a_plane_is_saved_over(array, tmp_path, save):
    array.values[1, 2, 3] = noise(SHAPE[3:], "uint16", seed=1)
    tifffile.imwrite(tmp_path / "plane.tif", array.values[1, 2, 3], compression="zlib")
    target = array.folder / "planes/t0001_z0003_c0002.tif"
    save(tmp_path / "plane.tif", target)
    assert_stored(array)
    np.testing.assert_array_equal(tifffile.imread(target), array.values[1, 2, 3])


def test_a_plane_in_a_sub_folder_is_renamed_over(served, tmp_path):
    stored = store_empty(served.root / "long", (100_001, 4, 5), "uint8")
    tifffile.imwrite(tmp_path / "plane.tif", values := noise((4, 5), "uint8"))
    rsync(tmp_path / "plane.tif", served.mount / "long/planes/100000-100001/z100000.tif")
    eventually(lambda: np.array_equal(stored[-1], values), seconds=20)


def test_imagej_paints_a_plane(array, imagej):
    path = array.folder / "planes/t0000_z0001_c0002.tif"
    imagej.open(path)
    imagej.paint(0, 5, 6, 1234)
    imagej.save(path, ">")
    array.values[0, 2, 1, 5, 6] = 1234
    assert_stored(array)


def test_a_plane_is_written_in_place(array):
    overwrite(array.folder / "planes/t0001_z0000_c0001.tif", -2, b"\x07\x00")
    array.values[1, 1, 0, -1, -1] = 7
    assert_stored(array)


def test_tiles_and_the_preview_show_a_commit(array):
    folder = array.folder / "t_0/c_0"
    names = ("data.ome.tif", "preview.png")
    before = [(folder / name).read_bytes() for name in names]
    np.save(folder / "data.npy", values := noise(SHAPE[2:], "uint16", seed=2))
    np.testing.assert_array_equal(read_values(folder / "data.ome.tif"), values)
    assert (folder / "preview.png").read_bytes() != before[1]
