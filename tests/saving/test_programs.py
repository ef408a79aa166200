"""Real programs save through a slice view, and zarr-python sees the result."""

import itertools
import mmap
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import zarr

from tests.support.saving import SHAPE, SHARDS, commits, create, noise, on_each_store, shell
from tests.support.servers import s3

VIEW, REGION = "z_2-9/y_5-38/x_7-45", np.s_[2:9, 5:38, 7:45]
_names = (f"array{number}" for number in itertools.count())


class Place:
    def __init__(self, store, mount):
        self.store, self.mount = store, mount

    def add(self, values, **settings):
        name = next(_names)
        return create(self.store, name, values, **settings), self.mount / name


@pytest.fixture(scope="module")
def local(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    zarr.create_group(root)
    return Place(root, module_mount(root, "writable", "ttl=0"))


@pytest.fixture(scope="module")
def minio(module_mount, s3_endpoint):
    bucket = s3.Bucket(s3_endpoint)
    zarr.create_group(bucket.zarr_store())
    return Place(bucket.zarr_store(), module_mount(bucket.url, bucket.options, "writable", "ttl=0"))


def with_imagej(byte_order):
    def save(folder, new, scratch, imagej):
        old = tifffile.imread(folder / "data.tif")
        new[...] = old
        imagej.open(folder / "data.tif")
        for point in ((0, 0, 0), (3, 20, 9), (6, 32, 37)):
            new[point] = 40000 + sum(point)
            imagej.paint(*point, new[point])
        imagej.save(folder / "data.tif", byte_order)
        assert (folder / "data.tif").read_bytes()[:2] == {"<": b"II", ">": b"MM"}[byte_order]

    return save


def with_shell(script, program="bash"):
    def save(folder, new, scratch, imagej):
        np.save(scratch / "new.npy", new)
        tifffile.imwrite(scratch / "new.tif", new)
        new.tofile(scratch / "new.raw")
        shell(f'cd "$1" && {script}', scratch, folder, program=program)

    return save


def with_map(open_map):
    def save(folder, new, scratch, imagej):
        mapped = open_map(folder, new)
        mapped[...] = new

    return save


def with_call(function):
    return lambda folder, new, scratch, imagej: function(folder, new)


def write_planes(folder, new):
    with tifffile.TiffWriter(folder / "data.tif") as tiff:
        for plane in new:
            tiff.write(plane)


PROGRAMS = {
    "imagej": with_imagej("<"),
    "desktop imagej": with_imagej(">"),
    "np.save": with_call(lambda d, new: np.save(d / "data.npy", new)),
    "np.load r+": with_map(lambda d, new: np.load(d / "data.npy", mmap_mode="r+")),
    "tifffile.imwrite": with_call(lambda d, new: tifffile.imwrite(d / "data.tif", new)),
    "tifffile.memmap": with_map(lambda d, new: tifffile.memmap(d / "data.tif")),
    "cp": with_shell('cp new.npy "$2/data.npy"'),
    "mv": with_shell('mv new.tif "$2/data.tif"'),
    "rsync": with_shell('rsync -aI new.npy "$2/data.npy"'),
    "dd": with_shell(
        'dd if=new.raw of="$2/data.npy" bs=1001 seek=4096 oflag=seek_bytes conv=notrunc'
    ),
    "bash >": with_shell('cat new.npy > "$2/data.npy"'),
    "open_memmap w+": with_map(
        lambda d, new: np.lib.format.open_memmap(d / "data.npy", "w+", new.dtype, new.shape)
    ),
    "tifffile.memmap new": with_map(
        lambda d, new: tifffile.memmap(d / "data.tif", shape=new.shape, dtype=new.dtype)
    ),
}
VARIANTS = {
    "dash >": with_shell('cat new.raw > "$2/data.raw"', "dash"),
    "grouped >": with_shell('{ head -c 999 new.npy; tail -c +1000 new.npy; } > "$2/data.npy"'),
    "cp -p": with_shell('cp -p new.tif "$2/data.tif"'),
    "O_SYNC": with_shell('dd if=new.npy of="$2/data.npy" bs=4000 oflag=sync'),
    "mv within": with_shell('cp new.npy "$2/data.tmp.npy" && mv "$2/data.tmp.npy" "$2/data.npy"'),
    "big-endian": with_call(lambda d, new: np.save(d / "data.npy", new.astype(">u2"))),
    "fortran": with_call(lambda d, new: np.save(d / "data.npy", np.asfortranarray(new))),
    "float64": with_call(lambda d, new: np.save(d / "data.npy", new.astype(float))),
    "deflate": with_call(lambda d, new: tifffile.imwrite(d / "data.tif", new, compression="zlib")),
    "lzw tiles": with_call(
        lambda d, new: tifffile.imwrite(d / "data.tif", new, compression="lzw", tile=(16, 16))
    ),
    "bigtiff": with_call(lambda d, new: tifffile.imwrite(d / "data.tif", new, bigtiff=True)),
    "ome": with_call(
        lambda d, new: tifffile.imwrite(d / "data.tif", new, ome=True, metadata={"axes": "ZYX"})
    ),
    "plane by plane": with_call(write_planes),
}


def check_save(place, save, tmp_path, imagej, **settings):
    expected = noise(SHAPE)
    array, folder = place.add(expected, **settings)
    before = commits(place.mount)
    assert (np.load(folder / "data.npy") == expected).all()  # so that stale pages are about
    new = noise(expected[REGION].shape, seed=1)
    save(folder / VIEW, new, tmp_path, imagej)
    expected[REGION] = new
    np.testing.assert_array_equal(array[...], expected)
    np.testing.assert_array_equal(np.load(folder / "data.npy"), expected)
    np.testing.assert_array_equal(np.load(folder / VIEW / "data.npy"), new)
    np.testing.assert_array_equal(tifffile.imread(folder / VIEW / "data.tif", key=slice(None)), new)
    after = commits(place.mount)
    assert after["refused"] == before["refused"]
    return after["committed"] - before["committed"]


@pytest.mark.parametrize("program", PROGRAMS)
@on_each_store(shards=SHARDS)
def test_a_save_is_one_commit_of_just_its_slice(request, where, shards, program, tmp_path, imagej):
    place = request.getfixturevalue(where)
    assert check_save(place, PROGRAMS[program], tmp_path, imagej, shards=shards) == 1


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_ways_to_save_into_zarr_v2(local, variant, tmp_path):
    root = local.store / next(_names)
    zarr.create_group(root, zarr_format=2)
    place = Place(root, local.mount)
    place.add = lambda values: (
        create(root, "a", values, zarr_format=2, order="F"),
        local.mount / root.name / "a",
    )
    assert check_save(place, VARIANTS[variant], tmp_path, None) == 1


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(
    ("dtype", "values", "view"),
    [
        ("int16", [-1000, -5, 7], "."),
        ("int8", [-128, -5, 127], "."),
        ("uint32", [0, 65535, 7], "exact_uint16"),
        ("bool", [True, False, True], "."),
        ("float16", [np.nan, -0.5, 65504], "."),
    ],
)
def test_values_survive_an_imagej_round_trip(local, imagej, dtype, values, view, byte_order):
    expected = np.tile(np.array(values, dtype), (2, 4, 2))
    array, folder = local.add(expected)
    imagej.open(folder / view / "data.tif")
    expected[1, 2, 3] = values[1]
    imagej.paint(1, 2, 3, float(values[1]))
    imagej.save(folder / view / "data.tif", byte_order)
    np.testing.assert_array_equal(array[...], expected)
    imagej.open(folder / view / "data.tif")
    np.testing.assert_array_equal(imagej.planes(), expected.astype(float))


def test_a_saved_tiff_is_matched_by_role(local, imagej):
    expected = noise((3, 3, 3, 8, 9))
    array, folder = local.add(expected, chunks=(1, 2, 2, 8, 8), dimension_names=list("tczyx"))
    imagej.open(folder / "data.tif")
    imagej.paint(1 * 9 + 2 * 3 + 0, 4, 5, 7)
    expected[1, 0, 2, 4, 5] = 7
    imagej.save(folder / "data.tif")
    np.testing.assert_array_equal(array[...], expected)
    new = noise(expected.shape, seed=2)
    tifffile.imwrite(
        folder / "data.tif",
        new.swapaxes(0, 2),
        metadata={"axes": "ZCTYX"},
        photometric="minisblack",
    )
    np.testing.assert_array_equal(array[...], new)


def test_an_rgb_image_survives_imagej(local, imagej):
    expected = noise((2, 6, 7, 3), dtype="uint8")
    _, folder = local.add(expected, chunks=(1, 4, 4, 3))
    imagej.open(folder / "data.tif")
    _, other = local.add(np.zeros_like(expected), chunks=(1, 4, 4, 3))
    imagej.save(other / "data.tif")
    np.testing.assert_array_equal(zarr.open_array(local.store / other.name)[...], expected)


@pytest.mark.parametrize(
    ("view", "select"),
    [
        ("flip_y/x_1-50_step3", lambda a: a[:, ::-1, 1::3]),
        ("transpose_x+z+y/z_4", lambda a: a[4].T),
        ("as_float64/flip_z/z_1-3", lambda a: a[::-1][1:3]),
    ],
)
def test_invertible_views_take_writes(local, view, select):
    expected = noise(SHAPE)
    array, folder = local.add(expected)
    select(expected)[...] = new = noise(select(expected).shape, seed=1)
    np.save(folder / view / "data.npy", new)
    np.testing.assert_array_equal(array[...], expected)


def test_lists_take_writes_in_their_own_order(local):
    expected = noise(SHAPE)
    array, folder = local.add(expected)
    expected[np.ix_([7, 0, 3, 1], range(40), [49, 2, 30])] = new = noise((4, 40, 3), seed=1)
    np.save(folder / "z_7+0+3+1/x_49+2+30/data.npy", new)
    np.testing.assert_array_equal(array[...], expected)


def test_a_reader_that_has_the_file_mapped_is_unharmed(local):
    old, new = noise(SHAPE), noise(SHAPE, seed=1)
    _, folder = local.add(old)
    reader = f"""
import numpy, sys
mapped = numpy.load({str(folder / "data.npy")!r}, mmap_mode="r")
print(int(mapped[0, 0, 0]), flush=True)
input()
sys.stdout.buffer.write(mapped.tobytes())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", reader], **pipes) as process:
        assert int(process.stdout.readline()) == old[0, 0, 0]
        np.save(folder / "data.npy", new)
        seen, _ = process.communicate(b"\n", timeout=60)
    assert process.returncode == 0
    for at in range(0, old.nbytes, mmap.PAGESIZE):
        page = slice(at, at + mmap.PAGESIZE)
        assert seen[page] in (old.tobytes()[page], new.tobytes()[page])
