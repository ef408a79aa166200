import os

import pytest

from fsmount.store.codecs import native


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "caf\udce9").write_bytes(b"0123456789")
    return path


def test_ranges_come_with_the_files_version(file):
    ranges = {(0, -1): b"0123456789", (2, 5): b"234", (8, 99): b"89", (20, 30): b""}
    answers = native.read_files([(str(file), *span) for span in ranges], 10)
    status = file.stat()
    version = status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
    assert answers == [(data, *version) for data in ranges.values()]


def test_absent_files_are_false(file):
    requests = [(f"{file}-not", 0, -1), (f"{file}/below", 0, -1)]
    assert native.read_files(requests, 10) == [False, False]


def test_unusual_files_are_left_to_the_caller(file, tmp_path):
    (tmp_path / "link").symlink_to(file)
    os.mkfifo(tmp_path / "pipe")
    paths = [tmp_path / "link", tmp_path / "pipe", tmp_path, tmp_path / ("long" * 99)]
    assert native.read_files([(str(path), 0, 1) for path in paths], 9) == [True] * 4
    assert native.read_files([(str(file), 0, -1)], 9) == [True]


def test_no_descriptor_stays_open(file, tmp_path):
    before = len(os.listdir("/proc/self/fd"))
    native.read_files([(str(file), 0, 1), (str(tmp_path), 0, 1)] * 500, 9)
    assert len(os.listdir("/proc/self/fd")) < before + 100


@pytest.mark.parametrize("bad", [("a\0b", 0, 1), ("a", -1, 1), ("a", 0), ("a", "0", 1), None])
def test_bad_requests_raise(bad):
    with pytest.raises((TypeError, ValueError)):
        native.read_files([bad], 9)
