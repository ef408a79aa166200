"""The `direct_io` option, and the daemon's limit on descriptors."""

import errno
import os
import platform
import re
import resource

import numpy as np
import pytest

from tests.support.saving import create, noise

VALUES = noise((4, 64, 64))
CAN_MAP = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (6, 6)


def served_by_reading_twice(mounted, name):
    before = mounted.status()["traffic"]["bytes_served"]
    for _ in range(2):
        assert (mounted / name).read_bytes() == VALUES.tobytes()
    return (mounted.status()["traffic"]["bytes_served"] - before) / VALUES.nbytes


def test_every_read_reaches_the_daemon(tmp_path, mount):
    create(tmp_path, "raw", VALUES)
    assert served_by_reading_twice(mount(tmp_path, "direct_io"), "raw/data.raw") == 2
    assert served_by_reading_twice(mount(tmp_path), "raw/data.raw") == 1


def test_one_dataset_can_have_it(tmp_path, mount):
    create(tmp_path / "store", None, VALUES)
    (file := tmp_path / "lab.toml").write_text(
        '[datasets.cached]\nsource = "store"\n[datasets.direct]\nsource = "store"\ndirect_io = true'
    )
    mounted = mount(file)
    assert served_by_reading_twice(mounted, "direct/z_0-4/data.raw") == 2
    assert served_by_reading_twice(mounted, "cached/z_0-4/data.raw") == 1


def test_files_can_be_mapped_where_the_kernel_allows_it(tmp_path, mount):
    create(tmp_path, "raw", VALUES)
    path = mount(tmp_path, "direct_io") / "raw/data.npy"
    if CAN_MAP:
        np.testing.assert_array_equal(np.load(path, mmap_mode="r"), VALUES)
    else:
        with pytest.raises(OSError, match=os.strerror(errno.ENODEV)):
            np.load(path, mmap_mode="r")


def test_saves_and_writes_in_place_show_at_once(tmp_path, mount):
    stored, expected = create(tmp_path, "raw", VALUES), VALUES + 1
    path = mount(tmp_path, "direct_io", "writable") / "raw/data.npy"
    np.testing.assert_array_equal(np.load(path), VALUES)
    np.save(path, expected)
    np.testing.assert_array_equal(np.load(path), expected)
    mapped = np.load(path, mmap_mode="r+")
    mapped[1, 2, 3] = expected[1, 2, 3] = 7
    np.testing.assert_array_equal(np.load(path), expected)
    mapped.flush()
    np.testing.assert_array_equal(stored[...], expected)


def test_a_direct_read_does_not_make_a_mapped_pages_old_bytes_look_written(tmp_path, mount):
    stored, expected = create(tmp_path, "raw", VALUES), VALUES.copy()
    mounted = mount(tmp_path, "direct_io", "writable")
    mapped = np.memmap(mounted / "raw/data.raw", VALUES.dtype, "r+", shape=VALUES.shape)
    assert mapped[0, 0, 0] == VALUES[0, 0, 0]
    expected[0, 1] += 1
    np.save(mounted / "raw/z_0/y_1/data.npy", expected[0, 1])
    assert (mounted / "raw/data.raw").read_bytes() == expected.tobytes()
    mapped[0, 0, 0] = expected[0, 0, 0] = VALUES[0, 0, 0] + 1
    mapped.flush()
    np.testing.assert_array_equal(stored[...], expected)


def test_the_daemon_may_have_as_many_descriptors_as_it_is_allowed(tmp_path, mount):
    create(tmp_path, "raw", VALUES)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        mounted = mount(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(mounted.pid, resource.RLIMIT_NOFILE) == (hard, hard)
