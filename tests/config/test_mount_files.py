"""Several sources under one mount."""

import errno
import os
import subprocess

import numpy as np
import pytest
import tifffile

from fsmount.config.mount_file import plan_mount
from fsmount.config.options import given_options
from fsmount.errors import UsageError
from tests.support.mounts import fsmount
from tests.support.saving import eventually
from tests.support.small_store import VALUES, make_store

A = '[datasets.a]\nsource = "a.zarr"\n'


def plan(folder, text, *options, encoding="utf-8"):
    (folder / "lab.toml").write_bytes(text.encode(encoding))
    return plan_mount(str(folder / "lab.toml"), given_options(options))


def test_a_dataset_wins_over_the_command_line_and_that_over_the_file(tmp_path):
    text = """
        [options]
        region = "file"
        profile = "file"
        ttl = 5
        state_dir = "state"
        [datasets.a]
        source = "sub/a.zarr"
        view = "/raw/z_1/"
        missing = [404, 403]
        [datasets.b]
        source = "s3://b/c"
        region = "own"
        writable = true
    """
    made = plan(tmp_path, text, "region=typed")
    a, b = made.datasets
    assert (a.source, a.view) == (str(tmp_path / "sub/a.zarr"), ("raw", "z_1"))
    assert (a.options.region, b.options.region, b.options.profile) == ("typed", "own", "file")
    assert (a.options.missing, b.options.missing) == ({403, 404}, {404})
    assert (made.options.ttl, made.options.state_dir) == (5, tmp_path / "state")
    assert [each.options.can_write for each in (made, a, b)] == [True, False, True]
    locked = plan(tmp_path, text + "ro = false", "ro")
    assert not any(each.options.can_write for each in (locked, *locked.datasets))


def test_a_file_from_notepad_means_the_same(tmp_path):
    assert plan(tmp_path, A.replace("\n", "\r\n"), encoding="utf-8-sig") == plan(tmp_path, A)
    with pytest.raises(UsageError, match="save it as UTF-8"):
        plan(tmp_path, A, encoding="utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (A + "writeable = true", "[datasets.a]: unknown key 'writeable'; did you mean writable?"),
        ('[datasets.a]\nSorce = "x"', "[datasets.a]: unknown key 'Sorce'; did you mean source?"),
        ('[dataset.a]\nsource = "x"', "'dataset'; did you mean datasets?"),
        ('[options]\nmemroy = "1G"\n' + A, "[options]: unknown key 'memroy'; did you mean memory?"),
        ('[options]\nmemory = "lots"\n' + A, "[options]: bad option memory=lots: expected a size"),
        (
            "[options]\numask = 0o22\n" + A,
            '[options] umask: expected a value such as umask = "022"',
        ),
        ("[options]\nttl = true\n" + A, "[options] ttl: expected a value"),
        ('memory = "1G"\n' + A, "memory belongs under [options]"),
        (A + 'memory = "1G"', "[datasets.a] memory: it applies to the whole mount"),
        (A + 'writable = "false"', "[datasets.a] writable: write true or false, without quotes"),
        (A + 'view = "../b"', "[datasets.a] view: give a path"),
        (A + 'endpoint = "ftp://u:SECRET@h"', "[datasets.a]: bad option endpoint=ftp://h:"),
        ("[datasets.a]\nanon = true", "[datasets.a] source: give a path or URL"),
        ('[datasets.a.zarr]\nsource = "x"', 'needs quotes: [datasets."a.zarr"]'),
        ('[datasets."a/b"]\nsource = "x"', "cannot be the name of a folder"),
        ('[datasets]\na = "x"', "[datasets] a: each dataset is a table"),
        ('[[datasets]]\nsource = "x"', "under the heading [datasets.NAME]"),
        (A + A, "line 3"),
        ("version = 2\n" + A, "reads version = 1"),
        ("", "there is no [datasets.NAME] table"),
        pytest.param("#" * 2**21, "at most 1 MiB", id="huge"),
    ],
)
def test_a_mistake_names_its_place(tmp_path, text, message):
    with pytest.raises(UsageError) as caught:
        plan(tmp_path, text)
    assert str(caught.value).startswith(f"{tmp_path}/lab.toml: ")
    assert message in str(caught.value)


def test_named_views_are_listed_and_failed_datasets_come_back(tmp_path, mount):
    make_store(tmp_path / "a.zarr")
    (tmp_path / "lab.toml").write_text(
        A
        + '[datasets."the crop"]\nsource = "a.zarr"\nview = "raw/z_1-3"\nformats = ["npy"]\n'
        + '[datasets.typo]\nsource = "a.zarr"\nview = "raw/z_1-30"\n'
        + '[datasets.late]\nsource = "late.zarr"\n'
    )
    lab = mount(tmp_path / "lab.toml")
    assert os.listdir(lab.path) == ["README.txt", "a", "late", "the crop", "typo"]
    assert "a.zarr/raw/z_1-3" in (lab / "README.txt").read_text()
    assert [name for name in os.listdir(lab / "the crop") if "data" in name] == ["data.npy"]
    assert np.array_equal(np.load(lab / "a/raw/data.npy"), VALUES)
    assert np.array_equal(np.load(lab / "the crop/z_1/data.npy"), VALUES[2])
    assert np.array_equal(tifffile.imread(lab / "the crop.tif"), VALUES[1:3])

    # An empty folder would make `rsync --delete` empty its copy.
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        os.listdir(lab / "late")
    assert "[datasets.typo] view: z_1-30" in fsmount("explain", lab / "typo", check=False).stdout
    assert "late.zarr: No such file" in fsmount("status", lab.path).stdout
    make_store(tmp_path / "made.zarr").rename(tmp_path / "late.zarr")
    eventually(lambda: os.path.exists(lab / "late/raw"))
    assert np.array_equal(np.load(lab / "late/raw/data.npy"), VALUES)
    assert lab.status()["datasets"]["late"]["error"] is None


def test_a_stalled_dataset_blocks_neither_the_mount_nor_its_neighbours(tmp_path, mount, web):
    make_store(tmp_path / "a.zarr")
    web.fault = lambda key: web.closing.wait(300) and None
    (tmp_path / "lab.toml").write_text(f'{A}[datasets.slow]\nsource = "{web.url}/a.zarr"\n')
    lab = mount(tmp_path / "lab.toml", "timeout=200")
    with subprocess.Popen(["ls", lab / "slow"], stdout=subprocess.DEVNULL) as waiting:
        subprocess.run(["ls", "-l", lab.path], check=True, timeout=60, capture_output=True)
        assert np.array_equal(np.load(lab / "a/raw/data.npy"), VALUES)
        assert lab.status()["datasets"]["slow"]["error"] == "no answer yet"
        assert waiting.poll() is None
        web.closing.set()
    assert waiting.returncode == 0


def test_nothing_is_mounted_if_no_dataset_opens(tmp_path):
    (tmp_path / "lab.toml").write_text(f'[options]\nstate_dir = "state"\n{A}')
    (tmp_path / "m").mkdir()
    result = fsmount("mount", tmp_path / "lab.toml", tmp_path / "m", check=False)
    assert result.returncode == 1
    assert "no dataset can be opened: [datasets.a] source:" in result.stderr
    assert not os.path.ismount(tmp_path / "m")
