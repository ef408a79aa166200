"""Several users on one mount: what each may see of the others' saves, and undo."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.mounts import Mount, fsmount
from tests.support.needs import require
from tests.support.saving import SHAPE, commits, create, noise

OLD = noise(SHAPE)
LAB = 1500
ALICE, BOB, VISITOR = (1501, LAB), (1502, LAB), (1600, 1600)


@pytest.fixture
def shared():
    """pytest's own folders are private."""
    require(os.geteuid() == 0, "root, to act as other users")
    (folder := Path(tempfile.mkdtemp())).chmod(0o755)
    array, options = create(folder / "store", "a", OLD), ("allow_other", f"gid={LAB}", "umask=002")
    with Mount(folder / "store", folder / "mount", folder / "state", "writable", *options) as mount:
        yield mount, array
    shutil.rmtree(folder)


def run(user, mount, script):
    settings = {"user": user[0], "group": user[1], "extra_groups": [], "timeout": 60}
    command = ["sh", "-c", f"cd {mount.path} && {script}"]
    return subprocess.run(command, capture_output=True, text=True, check=False, **settings)


def test_a_waiting_file_and_a_refused_save_are_their_authors(shared):
    mount, _ = shared
    run(ALICE, mount, "umask 077; echo secret > a/.draft; /bin/echo wrong > a/data.npy")
    for name, text in (("a/.draft", "secret\n"), ("a/data.refused.npy", "wrong\n")):
        assert run(ALICE, mount, f"cat {name}").stdout == text
        for script in (f"cat {name}", f"echo more >> {name}"):
            assert "Permission denied" in run(BOB, mount, script).stderr
    for user, count in ((ALICE, 1), (BOB, 0)):
        report = run(user, mount, "cat .fsmount/status").stdout
        assert len(json.loads(report)["commits"]["refused"]) == count
        assert ("data.npy" in report) == bool(count)
    assert len(commits(mount)["refused"]) == 1


def test_only_those_who_may_write_may_undo(shared):
    mount, array = shared
    assert not run(ALICE, mount, f"head -c {OLD.nbytes} /dev/zero > a/data.raw").returncode
    assert json.loads(fsmount("log", mount.path, "--json").stdout)[0]["uid"] == ALICE[0]
    for script in ("cat <> .fsmount/undo/last", "cat .fsmount/undo/last"):
        assert "Permission denied" in run(VISITOR, mount, script).stderr
    assert not array[...].any()
    assert json.loads(run(BOB, mount, "cat <> .fsmount/undo/last").stdout)["uid"] == BOB[0]
    np.testing.assert_array_equal(array[...], OLD)
