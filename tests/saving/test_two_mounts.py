"""One program with the same file open through two mounts of one source."""

import os

import numpy as np

from tests.support.saving import SHAPE, create, noise


def test_each_close_commits_its_own_file(mount, tmp_path):
    array = create(tmp_path / "store", None, noise(SHAPE))
    paths = [mount(tmp_path / "store", "writable") / "data.raw" for _ in range(2)]
    with paths[0].open("r+b", 0) as kept, paths[1].open("r+b", 0) as closed:
        assert paths[0].stat().st_ino == paths[1].stat().st_ino
        kept.write(np.uint16(7).tobytes())
        closed.seek(2)
        closed.write(np.uint16(8).tobytes())
        twin = os.dup(closed.fileno())
        os.close(twin)
        assert array[0, 0, 1] != 8
        closed.close()
        assert array[0, 0, 1] == 8
    assert array[0, 0, 0] == 7
