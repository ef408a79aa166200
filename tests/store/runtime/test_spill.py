"""Arrays on disk: their values, their room, and when their files go."""

import shutil
import stat

import numpy as np
import pytest

from fsmount.store.runtime.spill import SpillArea

VALUES = np.arange(24, dtype="<u2").reshape(2, 3, 4)


@pytest.mark.parametrize(
    "array",
    [
        VALUES,
        VALUES.T,
        VALUES[:, ::-1, ::2],
        VALUES.astype(">f8"),
        VALUES.astype("M8[s]"),
        VALUES.astype("U3"),
        VALUES > 9,
        np.array(1 + 2j),
    ],
    ids=["plain", "transposed", "strided", "big-endian", "times", "text", "bool", "scalar"],
)
def test_an_array_comes_back_equal_and_read_only(new_spill, array):
    loaded = new_spill(1000).save(array).load()
    np.testing.assert_array_equal(loaded, array, strict=True)
    assert not loaded.flags.writeable


def test_room_and_file_are_freed_with_the_handle_but_loaded_values_stay(new_spill):
    spill = new_spill(2 * VALUES.nbytes)
    first, second = spill.save(VALUES), spill.save(VALUES + 1)
    assert spill.save(VALUES) is None
    loaded = first.load()
    del first
    assert (spill.used, len(list(spill.folder.iterdir()))) == (VALUES.nbytes, 1)
    np.testing.assert_array_equal(spill.save(VALUES + 2).load(), VALUES + 2)
    np.testing.assert_array_equal(second.load(), VALUES + 1)
    np.testing.assert_array_equal(loaded, VALUES)


def test_a_failed_write_is_logged_and_takes_no_room(new_spill, caplog):
    spill = new_spill(1000)
    shutil.rmtree(spill.folder)
    assert spill.save(VALUES) is None
    assert spill.used == 0
    assert f"cannot spill to {spill.folder}" in caplog.text


def test_a_new_area_sweeps_dead_folders_and_spares_live_ones(new_spill):
    live = new_spill(1000)
    spilled = live.save(VALUES)
    (dead := live.folder.with_name("dead")).mkdir()
    (dead / "0").write_bytes(b"left behind")
    new = new_spill(1000)
    assert set(live.folder.parent.iterdir()) == {live.folder, new.folder}
    np.testing.assert_array_equal(spilled.load(), VALUES)


def test_the_folder_is_private_and_goes_at_close(tmp_path):
    spill = SpillArea(tmp_path, 1000)
    spilled = spill.save(VALUES)
    assert stat.S_IMODE(spill.folder.stat().st_mode) == 0o700
    spill.close()
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError):
        spilled.load()
