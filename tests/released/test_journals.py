"""Commits that the released code was killed in, and saves that it set aside."""

import json
import os
import struct

import numpy as np
import pytest
import zarr

from tests.released import scene
from tests.released.scene import NEW, OLD, ROOT, STATE
from tests.support.mounts import fsmount
from tests.support.saving import commits


def recover(env=None, check=True):
    return fsmount("recover", "-o", f"state_dir={STATE}", env=os.environ | (env or {}), check=check)


@pytest.fixture(params=["recover", "mount"])
def finish(request):
    def finish(source, *options, env=None):
        (journal,) = STATE.glob("journal/*")
        assert journal.read_bytes().startswith(b"FSMJRNL\n\1\0\0\0")
        if request.param == "recover":
            assert recover(env).stdout == "Finished 1 interrupted commit.\n"
        else:
            mount = request.getfixturevalue("mount")
            mounted = mount(source, "writable", *options, state_dir=STATE, env=env)
            assert commits(mounted)["pending"] == commits(mounted)["refused"] == []
        assert not [*STATE.glob("journal/*"), *STATE.glob("set-aside/*")]

    return finish


def assert_half_saved(array):
    np.testing.assert_array_equal(array[:2], scene.after_the_save()[:2])
    np.testing.assert_array_equal(array[2:], OLD[2:])


def test_whole_and_partial_chunks_on_a_local_disk(finish):
    scene.unpack("journal_local")
    assert_half_saved(array := zarr.open_array(ROOT / "a.zarr", mode="r"))
    finish(ROOT / "a.zarr", env=scene.with_recorded_inodes())
    np.testing.assert_array_equal(array[...], scene.after_the_save())


def test_newer_work_is_kept_and_the_rest_is_finished():
    scene.unpack("journal_local")
    variables = scene.with_recorded_inodes()
    array, expected = zarr.open_array(ROOT / "a.zarr"), scene.after_the_save()
    array[2, 5, 0] = expected[2, 5, 0] = 1  # in a chunk that the commit edits
    array[2, 8, 0] = 2  # in one that it replaces
    expected[2:, 8:, :8] = array[2:, 8:, :8]
    assert "newer work was kept in 2 of 8" in recover(variables, check=False).stderr
    np.testing.assert_array_equal(array[...], expected)


def test_a_new_name_in_a_consolidated_group(finish):
    scene.unpack("journal_new_name")
    path = ROOT / "group.zarr"
    assert list(zarr.open_consolidated(path, mode="r")) == ["old"]
    finish(path, env=scene.with_recorded_inodes())
    group = zarr.open_consolidated(path, mode="r")
    np.testing.assert_array_equal(group["new"][...], NEW)
    np.testing.assert_array_equal(group["old"][...], OLD)


def test_whole_and_partial_chunks_at_an_s3_endpoint(finish, s3_endpoint):
    scene.unpack("journal_s3")
    with scene.served_by_s3(s3_endpoint) as (bucket, _):
        assert_half_saved(array := zarr.open_array(bucket.zarr_store("a.zarr"), mode="r"))
        finish(f"{scene.BUCKET}/a.zarr", scene.S3_OPTIONS)
        np.testing.assert_array_equal(array[...], scene.after_the_save())


def test_set_aside_saves_are_listed_with_their_reasons_and_left_intact(mount):
    scene.unpack("set_aside")
    mount(ROOT / "a.zarr", "writable", state_dir=STATE).unmount()
    listed = {}
    for paragraph in recover().stdout.split("\nSet aside: ")[1:]:
        name, origin, reason = map(str.strip, paragraph.splitlines())
        note = json.loads((ROOT / name).with_name("note.json").read_text())
        assert f"{note['path']}, from {note['program']} (pid {note['pid']}," in origin
        assert reason == note["reason"]
        listed[note["path"]] = ROOT / name, reason
    assert sorted(listed) == ["/data.npy", "/z_0-2/data.npy"]

    whole, reason = listed["/z_0-2/data.npy"]
    assert "shape" in reason
    np.testing.assert_array_equal(np.load(whole), NEW)
    patch, reason = listed["/data.npy"]
    assert "header" in reason
    runs = (struct.pack("<QQ", at, len(data)) + data for at, data in scene.PATCH_RUNS)
    assert patch.read_bytes() == b"FSMPATCH\1\0\0\0" + b"".join(runs)
    np.testing.assert_array_equal(zarr.open_array(ROOT / "a.zarr", mode="r")[...], OLD)
