"""Writes through a multiscale image, against TensorStore's downsampling."""

from contextlib import nullcontext

import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from fsmount.store.errors import NotWritableError, PendingCommitError, StoreError
from fsmount.store.runtime.engine import MIB, Engine
from fsmount.store.writing.transactions import committer
from fsmount.store.writing.transactions.holds import Holds
from fsmount.store.writing.transactions.replay import Replay
from tests.support import volumes
from tests.support.volumes import assert_levels, noise, open_array, pyramid_of, read, write


@settings(max_examples=12)
@given(
    seed=st.integers(0, 99),
    chunk=st.sampled_from([3, 4, 5, 16]),
    density=st.sampled_from([0.01, 0.3, 1]),
    round_down=st.booleans(),
)
def test_any_write_leaves_every_level_true(tmp_path_factory, seed, chunk, density, round_down):
    path = tmp_path_factory.mktemp("image")
    engine = Engine(memory=64 * MIB, state_dir=tmp_path_factory.mktemp("state"))
    values = noise((2, 11, 13), "uint16", most=9000)
    volumes.ome_image(path, pyramid_of(values, round_down=round_down), chunk=chunk)
    new = noise((2, 10, 6), "uint16", most=9000, seed=seed)
    mask = np.random.default_rng(seed).random(new.shape) < density
    write(open_array(engine, path, views="y_1-11/x_2-13_step2/flip_y"), new, mask)
    np.copyto(values[:, :0:-1, 2::2], new, where=mask)
    engine.close()
    assert_levels(path, pyramid_of(values, round_down=round_down))


@pytest.mark.parametrize(
    ("folder", "stated", "method"), [("labels/cells", {}, "mode"), ("a", {"type": "max"}, "max")]
)
def test_the_method_suits_the_image(engine, tmp_path, folder, stated, method):
    values = noise((1, 8, 8), "uint32", most=4) * 1000
    volumes.ome_image(tmp_path / folder, pyramid_of(values * 0), version=2, **stated)
    write(open_array(engine, tmp_path, folder), values)
    assert_levels(tmp_path / folder, pyramid_of(values, method))


def test_blocks_that_were_not_written_keep_their_own_values(engine, tmp_path):
    levels = [np.zeros((1, 8, 8), "uint8"), np.full((1, 4, 4), 9, "uint8")]
    volumes.ome_image(tmp_path, levels)
    write(open_array(engine, tmp_path, views="y_3/x_4"), 200)
    levels[0][0, 3, 4], levels[1][0, 1, 2] = 200, 50
    assert_levels(tmp_path, levels)


def test_a_write_in_a_levels_folder_changes_that_level_alone(engine, tmp_path):
    levels = pyramid_of(noise((1, 8, 8), "uint8"))
    volumes.ome_image(tmp_path, levels)
    write(open_array(engine, tmp_path, "0"), 1)
    write(open_array(engine, tmp_path / "2"), 3)
    assert_levels(tmp_path, [np.ones((1, 8, 8)), levels[1], np.full((1, 2, 2), 3)])


def test_an_n5_pyramid(engine, tmp_path):
    levels = [volumes.n5(tmp_path / f"s{n}", (2, size, size)) for n, size in enumerate((9, 5, 3))]
    values = noise((2, 9, 9), "uint16")
    write(open_array(engine, tmp_path), values)
    for level, expected in zip(levels, pyramid_of(values), strict=True):
        np.testing.assert_array_equal(level.read().result(), expected)


def test_precomputed_blocks_are_aligned_to_voxel_zero(engine, tmp_path):
    shards = volumes.HEMIBRAIN_SHARDING | {"preshift_bits": 1, "minishard_bits": 1}
    values = noise((1, 3, 10, 21), "uint16")
    placed = tensorstore.array(values).translate_to[0, 5, -7, 101]
    expected = tensorstore.downsample(placed, [1, 1, 2, 3], "mean")
    volumes.precomputed(tmp_path, values.shape, "uint16", voxel_offset=[101, -7, 5])
    coarse = volumes.precomputed(
        tmp_path,
        expected.shape,
        "uint16",
        voxel_offset=expected.origin[:0:-1],
        resolution=[24, 16, 8],
        sharding=shards,
    )
    write(open_array(engine, tmp_path), values)
    np.testing.assert_array_equal(coarse.read().result(), expected.read().result())


def test_two_mounts_that_write_in_one_block_leave_it_true(engine, tmp_path, monkeypatch):
    path = tmp_path / "image"
    values = np.zeros((1, 8, 8), "uint8")
    volumes.ome_image(path, pyramid_of(values))
    other = Engine(memory=64 * MIB, state_dir=tmp_path)
    apply_journal = Replay.apply

    def let_the_other_in_first(*arguments, **keywords):
        monkeypatch.undo()
        write(open_array(other, path, views="y_0/x_1"), 160)
        return apply_journal(*arguments, **keywords)

    monkeypatch.setattr(Replay, "apply", let_the_other_in_first)
    write(open_array(engine, path, views="y_0/x_0"), 80)
    other.close()
    values[0, 0, :2] = 80, 160
    assert_levels(path, pyramid_of(values))


def test_an_interrupted_commit_is_finished_in_every_level(engine, tmp_path, monkeypatch):
    values = noise((1, 8, 8), "uint8")
    volumes.ome_image(tmp_path, pyramid_of(values))
    apply_journal = Replay.apply

    def fail_once(replay):
        monkeypatch.setattr(Replay, "apply", apply_journal)
        raise StoreError("the disk is unplugged")

    monkeypatch.setattr(Replay, "apply", fail_once)
    monkeypatch.setattr(committer.Committer, "keep_retrying", committer.Committer.finish_pending)
    monkeypatch.setattr(Holds, "holding", lambda _, held: nullcontext(held))
    with pytest.raises(PendingCommitError):
        write(open_array(engine, tmp_path, views="y_3"), 200)
    values[0, 3] = 200
    assert_levels(tmp_path, pyramid_of(values))


@pytest.mark.parametrize(
    ("coarse", "scale", "cause"),
    [
        (np.zeros((1, 8, 8), "uint8"), 1.5, "not whole blocks"),
        (np.zeros((1, 6, 6), "float32"), 2, "another type"),
        (None, 2, "level 1 is missing"),
    ],
)
def test_a_write_that_would_leave_a_level_untrue_is_refused(engine, tmp_path, coarse, scale, cause):
    values = noise((1, 12, 12), "uint8")
    levels = [values, values if coarse is None else coarse]
    group = volumes.ome_image(tmp_path, levels, scales=[[1, 1, 1], [1, scale, scale]])
    if coarse is None:
        del group["1"]
    image = open_array(engine, tmp_path)
    assert cause in image.why_read_only()
    with pytest.raises(NotWritableError, match="write in 0/"):
        write(image, 0)
    np.testing.assert_array_equal(read(image), values)


def test_no_commit_publishes_a_level_from_an_earlier_save(engine, tmp_path, monkeypatch):
    """A float mean over a large block is cached on its way, and must not be found again."""
    levels = [np.zeros((1, 32, 32), "f4"), np.zeros((1, 1, 1), "f4")]
    volumes.ome_image(tmp_path, levels, scales=[[1, 1, 1], [1, 32, 32]], chunk=32)
    apply_journal, published = Replay.apply, []

    def look_after(*arguments, **keywords):
        conflicts = apply_journal(*arguments, **keywords)
        published.append(zarr.open_array(tmp_path / "1")[0, 0, 0])
        return conflicts

    monkeypatch.setattr(Replay, "apply", look_after)
    for value in range(1, 41):
        write(open_array(engine, tmp_path), value)
    assert published == list(range(1, 41))
