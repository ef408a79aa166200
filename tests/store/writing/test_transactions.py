"""Transactions and the journal, without a mount."""

import json
import shutil
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import zarr

from fsmount.store.arrays.array import Patch
from fsmount.store.arrays.selection import everything
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import PendingCommitError
from fsmount.store.kv.local.store import LocalStore
from fsmount.store.runtime.engine import MIB, Engine
from fsmount.store.writing.transactions.committer import Committer
from fsmount.store.writing.transactions.set_aside import list_set_aside
from fsmount.store.writing.transactions.transaction import Transaction
from tests.support.journals import FailingStore, abandoned_journal, opened, recover
from tests.support.saving import SHAPE, SHARDS, create, noise


@pytest.mark.parametrize("shards", [None, SHARDS])
def test_later_patches_win_and_masks_keep_the_rest(engine, tmp_path, shards):
    expected = noise(SHAPE)
    stored, random = create(tmp_path, None, expected, shards=shards), np.random.default_rng(0)
    array = opened(engine, tmp_path)
    with Transaction(engine) as transaction:
        for seed in range(1, 12):
            selection = tuple(
                np.sort(random.choice(size, size // 2, replace=False))
                if seed % 2
                else range(1, size)
                for size in SHAPE
            )
            values = noise(tuple(map(len, selection)), seed)
            mask = values > 15000 if seed % 3 else None
            array.write(transaction, selection, Patch(values, mask))
            where = np.ix_(*selection)
            expected[where] = values if mask is None else np.where(mask, values, expected[where])
            values[...] = 0  # the caller's array is its own again
        np.testing.assert_array_equal(stored[...], noise(SHAPE))
        Committer(engine).commit(transaction)
    np.testing.assert_array_equal(stored[...], expected)
    np.testing.assert_array_equal(array.read(everything(SHAPE)), expected)


def test_patches_past_the_budget_go_to_disk(tmp_path):
    engine = Engine(memory=16 * MIB, state_dir=tmp_path / "state")
    values = noise((24, 512, 1024))
    stored = zarr.create_array(tmp_path / "a", shape=values.shape, dtype="u2", chunks=(8, 256, 256))
    array = opened(engine, tmp_path / "a")
    with Transaction(engine) as transaction:
        for z in range(24):
            array.write(
                transaction, (range(z, z + 1), range(512), range(1024)), Patch(values[z : z + 1])
            )
        assert 0 < engine.cache.used <= engine.cache.capacity < values.nbytes
        Committer(engine).commit(transaction)
    assert engine.cache.used == 0
    np.testing.assert_array_equal(stored[...], values)
    engine.close()


def test_old_nested_keys_are_written_nested(engine, tmp_path):
    settings = {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}}
    stored = create(tmp_path, None, noise(SHAPE), **settings)
    metadata = json.loads((tmp_path / ".zarray").read_text())
    del metadata["dimension_separator"]
    (tmp_path / ".zarray").write_text(json.dumps(metadata))
    with Transaction(engine) as transaction:
        opened(engine, tmp_path).write(transaction, everything(SHAPE), Patch(noise(SHAPE, 1)))
        Committer(engine).commit(transaction)
    np.testing.assert_array_equal(stored[...], noise(SHAPE, 1))


@pytest.mark.parametrize("shards", [None, SHARDS])
def test_a_replay_leaves_alone_what_was_put_back_since(engine, tmp_path, shards):
    old, new = noise(SHAPE), noise(SHAPE, 1)
    stored = create(tmp_path, None, old, shards=shards)
    mask = old % 2 == 0
    abandoned_journal(engine, tmp_path, new, mask, writes=3)
    point = tuple(np.argwhere(stored[...] != old)[0])
    expected = np.where(mask, new, old)
    stored[point] = expected[point] = old[point]
    assert recover(engine) == []
    np.testing.assert_array_equal(stored[...], expected)


@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_damaged_journal_is_set_aside_unused(engine, tmp_path, damage):
    stored = create(tmp_path, None, noise(SHAPE))
    path = abandoned_journal(engine, tmp_path, noise(SHAPE, 1))
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= damage == "flip"
    path.write_bytes(data if damage == "flip" else data[:-30])
    (problem,) = recover(engine)
    assert {"flip": "damaged at byte", "cut": "cut short"}[damage] in problem
    assert [kept.name for kept, _ in list_set_aside(engine.state_dir)] == [path.name]
    np.testing.assert_array_equal(stored[...], noise(SHAPE))


def test_a_journal_of_a_later_version_is_left_for_that_version(engine, tmp_path):
    create(tmp_path, None, noise(SHAPE))
    path = abandoned_journal(engine, tmp_path, noise(SHAPE, 1))
    path.write_bytes(path.read_bytes().replace(b"\n\3\0\0\0", b"\n\4\0\0\0", 1))
    (problem,) = recover(engine)
    assert "version 4" in problem
    assert path.exists()


def test_a_replay_waits_for_an_array_that_has_vanished(engine, tmp_path):
    stored = create(tmp_path / "a", None, noise(SHAPE))
    abandoned_journal(engine, tmp_path / "a", noise(SHAPE, 1))
    shutil.move(tmp_path / "a", tmp_path / "away")
    (problem,) = recover(engine)
    assert "No such file" in problem
    shutil.move(tmp_path / "away", tmp_path / "a")
    assert recover(engine) == []
    np.testing.assert_array_equal(stored[...], noise(SHAPE, 1))


def test_a_version_1_journal_written_from_the_manual_is_replayed(engine, tmp_path):
    """Pins the released format, `encoding` included: this must pass in every later release."""
    metadata = {"zarr_format": 2, "shape": [4], "chunks": [2], "dtype": "|u1", "order": "C"}
    metadata |= {"compressor": None, "filters": None, "fill_value": 0}
    (tmp_path / ".zarray").write_text(json.dumps(metadata))
    (tmp_path / "0").write_bytes(b"\1\2")

    def record(payload=(), **header):
        text, body = (
            json.dumps({**header, "sizes": [*map(len, payload)]}).encode(),
            b"".join(payload),
        )
        return struct.pack("<IQI", len(text), len(body), zlib.crc32(text + body)) + text + body

    target = {
        "url": str(tmp_path),
        "settings": {},
        "path": "",
        "encoding": "ccec8302331f5d231043378f4cfd3028",
    }
    common = {"target": 0, "order": 1}
    edit = [b"\1\2", zlib.compress(b"\x40"), b"\1\7"]
    folder = Path(engine.state_dir, "journal")
    folder.mkdir()
    (folder / "1.journal").write_bytes(
        b"FSMJRNL\n\1\0\0\0"
        + record(kind="begin", time=0, about={}, targets=[target])
        + record(edit, kind="edit", key="0", base="gone", chunks=[[0]], **common)
        + record([b"\x08\x09"], kind="replace", key="1", base=None, strict=False, **common)
        + record(kind="commit", records=2)
    )
    (tmp_path / "0").write_bytes(b"\5\2")
    assert recover(engine) == []
    assert zarr.open_array(tmp_path)[...].tolist() == [5, 7, 8, 9]


def commit_to(committer, arrays, value):
    with Transaction(committer.engine) as transaction:
        for array in arrays:
            array.write(transaction, everything(array.shape), Patch(np.full(4, value, "uint8")))
        committer.commit(transaction)


def test_two_commits_that_meet_one_pending_commit_finish_it_once(engine, tmp_path):
    stored = [create(tmp_path, name, np.zeros(4, "uint8"), chunks=(2,)) for name in "ab"]
    store, committer = FailingStore(tmp_path, writes=0), Committer(engine)
    committer.keep_retrying = lambda: None
    arrays = [open_catalog(store, engine).open(name) for name in "ab"]
    with pytest.raises(PendingCommitError):
        commit_to(committer, arrays, 1)
    store._write = lambda *call: time.sleep(0.05) or LocalStore._write(store, *call)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda array: commit_to(committer, [array], 2), arrays))
    assert [array[...].tolist() for array in stored] == [[2] * 4] * 2
    assert not committer.pending
    assert not list(list_set_aside(engine.state_dir))


@pytest.mark.parametrize("surprise", [KeyboardInterrupt, MemoryError])
def test_a_sealed_commit_is_finished_whatever_interrupts_it(engine, tmp_path, surprise):
    stored = create(tmp_path, None, np.zeros(4, "uint8"), chunks=(4,))
    array, committer = opened(engine, tmp_path), Committer(engine)
    committer.keep_retrying = lambda: None
    with mock.patch.object(LocalStore, "_write", side_effect=[surprise, MemoryError]):
        with pytest.raises((KeyboardInterrupt, PendingCommitError)):
            commit_to(committer, [array], 1)
        committer.finish_pending()
    committer.finish_pending()
    assert stored[...].tolist() == [1] * 4


@pytest.mark.parametrize("shards", [None, (8,)])
def test_a_commit_keeps_what_a_rival_appends_in_its_last_chunk(engine, tmp_path, shards):
    stored = zarr.create_array(tmp_path, shape=(5,), chunks=(4,), shards=shards, dtype="i4")
    stored[...] = 1
    array = opened(engine, tmp_path)
    write = array.store.write

    def write_after_the_rival(key, data, **expected):
        if key.startswith("c/") and stored.shape == (5,):
            stored.append(np.array([9, 9]))
        return write(key, data, **expected)

    with Transaction(engine) as transaction:
        array.write(transaction, (range(4, 5),), Patch(np.array([2], "i4")))
        with mock.patch.object(array.store, "write", write_after_the_rival):
            Committer(engine).commit(transaction)
    assert stored[...].tolist() == [1, 1, 1, 1, 2, 9, 9]
