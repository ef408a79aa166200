"""`.history/` shows what a commit left and found, or fails."""

import gzip
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest
import zarr

from fsmount.store.arrays.selection import everything
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import HistoryError
from fsmount.store.kv.streams import PIECE_BYTES
from fsmount.store.location import join
from fsmount.store.writing.history.past import PastStore
from fsmount.store.writing.transactions.journal import Journal, id_of
from tests.support import volumes
from tests.support.commits import PLAIN, site_fixture
from tests.support.saving import noise

site = site_fixture(PLAIN)
disk = site_fixture(["disk"])
SHAPE = (8, 12)


def past(site):
    return PastStore(site.store, site.engine)


def read(site, path, box=None):
    array = open_catalog(past(site), site.engine).open(path)
    site.engine.expire_all()
    return array and array.read(box or everything(array.shape))


@pytest.mark.parametrize("shards", [None, (8, 8)])
def test_every_state_can_be_read_again(site, shards):
    site.elsewhere().create("a", noise(SHAPE), chunks=(4, 4), shards=shards)
    steps = [
        lambda: site.set("a", np.s_[0:6, 0], 40001),
        lambda: site.set("a", np.s_[1], 40002),
        lambda: site.undo()["id"],
        lambda: site.resize("a", (6, 7)),
        lambda: site.create("a", np.arange(3.0), replacing=True),
        lambda: site.commit(lambda t: t.remove(site.store, "a")),
    ]
    states, commits = [site.read("a")], []
    for step in steps:
        commits.append(step())
        states.append(site.open("a") and site.read("a"))
    for commit, before, after in zip(commits, states, states[1:], strict=False):
        np.testing.assert_array_equal(read(site, f"{commit}-before/a"), before, strict=True)
        np.testing.assert_array_equal(read(site, f"{commit}/a"), after, strict=True)


@pytest.mark.parametrize("size", [5, 100_000, PIECE_BYTES + 1])
def test_files_are_listed_and_read_as_they_were(site, size):
    first, second = os.urandom(size), os.urandom(size)
    commits = [site.put("x/a", first), site.put("x/a", second), site.put("y/b", b"b")]
    commits.append(site.commit(lambda t: t.remove(site.store, "x")))
    states = [{}, {"x/a": first}, {"x/a": second}, {"x/a": second, "y/b": b"b"}, {"y/b": b"b"}]
    store = past(site)
    for name, state in zip([f"{commits[0]}-before", *commits], states, strict=True):
        assert store.list(name).folders == {key[0] for key in state}
        found = store.objects_below(name).items()
        pieces = {key: store.stream(key, stat).pieces() for key, stat in found}
        assert {k.partition("/")[2]: b"".join(p) for k, p in pieces.items()} == state


@pytest.mark.parametrize("shards", [None, (8, 12)])
@pytest.mark.parametrize("is_covered_up", [False, True])
def test_what_another_program_has_changed_is_an_error(site, shards, is_covered_up):
    site.create("a", noise(SHAPE), chunks=(4, 4), shards=shards)
    commit = site.set("a", np.s_[0:4, 0:4], 40001)
    site.elsewhere().set("a", np.s_[:, 1::4], 7)
    if is_covered_up:
        site.set("a", np.s_[:, :], 8)
    assert (read(site, f"{commit}/a", (range(4), range(4))) == 40001).all()
    found = read(site, f"{commit}-before/a", (range(4), range(4)))
    np.testing.assert_array_equal(found, noise(SHAPE)[:4, :4])
    with pytest.raises(HistoryError, match="another program"):
        read(site, f"{commit}/a", (range(4, 8), range(4)))


@pytest.mark.parametrize("is_covered_up", [False, True])
def test_a_chunk_that_another_program_has_deleted_is_not_blank(site, is_covered_up):
    site.elsewhere().create("a", noise(SHAPE), chunks=(4, 4))
    commit = site.set("a", np.s_[0, 0], 40001)
    site.store.delete("a/c/1/0")
    if is_covered_up:
        site.set("a", np.s_[4], 1)
    with pytest.raises(HistoryError, match="another program"):
        read(site, f"{commit}/a", (range(4, 8), range(4)))


def test_in_an_array_too_large_to_list_times_tell_what_others_have_changed(disk):
    stored = zarr.create_array(disk.source, shape=(4000, 12), dtype="u2", chunks=(4, 4))
    stored[:12] = 5
    commit = disk.set("", np.s_[0, 0], 40001)
    disk.set("", np.s_[0, 4], 40002)
    stored[4:8, :4], stored[8:12, :4] = 0, 6
    assert not Path(disk.source, "c/1/0").exists()
    assert read(disk, commit, (range(1), range(0, 12, 4))).tolist() == [[40001, 5, 5]]
    for rows in (range(4, 8), range(8, 12)):
        with pytest.raises(HistoryError, match="another program"):
            read(disk, commit, (rows, range(4)))


def test_an_array_of_an_evicted_commit_fails(disk):
    small = disk.elsewhere(history_size=1)
    commit = small.create("a", noise(SHAPE), chunks=(4, 4))
    array = open_catalog(past(small), small.engine).open(f"{commit}/a")
    small.set("a", np.s_[0], 1)
    with pytest.raises(HistoryError, match="no longer kept"):
        array.read(everything(SHAPE))


def test_mounts_show_it_unlisted_and_read_only(mount, tmp_path):
    source, state = tmp_path / "g", tmp_path / "state"
    zarr.create_group(source).create_array("a", data=(old := noise(SHAPE)), chunks=(4, 4))
    (file := tmp_path / "lab.toml").write_text(f'[datasets.top]\nsource="{source}"\nview="a/y_0-2"')
    writer, viewer = mount(source, "writable", state_dir=state), mount(file, state_dir=state)
    assert (viewer / "top/.history/log.txt").read_text() == ""
    for value in (1, 2):
        np.save(writer / "a/data.npy", np.full(SHAPE, value, "u2"))
    _, first = (line[:8] for line in (writer / ".history/log.txt").read_text().splitlines())
    assert ".history" not in os.listdir(writer.path)
    np.testing.assert_array_equal(np.load(writer / f".history/{first}-before/a/data.npy"), old)
    assert np.load(viewer / f"top/.history/{first}/data.npy").tolist() == [[1] * 12] * 2
    for name in (f"{first}/a/data.npy", f"{first}/new.npy", "log.txt"):
        with pytest.raises(OSError, match=r"Read-only|denied"):
            (writer / f".history/{name}").write_bytes(b"x")


@pytest.mark.parametrize("kind", ["n5", "precomputed", "gzipped", "sharded", "zarr2"])
def test_other_formats_are_shown_and_undone(disk, kind):
    old, path = noise((1, 8, 12, 12)), Path(disk.source, "a")
    if kind == "n5":
        volumes.n5(path, old.shape, chunks=(1, 4, 4, 4)).write(old).result()
    elif kind == "zarr2":
        zarr.create_array(path, data=old, chunks=(1, 4, 4, 4), zarr_format=2)
    else:
        bits = {"preshift_bits": 0, "minishard_bits": 1, "shard_bits": 1, "hash": "identity"}
        sharding = (
            {"@type": "neuroglancer_uint64_sharded_v1", **bits} if kind == "sharded" else None
        )
        layout = {"chunk_size": [4, 4, 4], "sharding": sharding}
        volumes.precomputed(path, old.shape, "uint16", **layout).write(old).result()
    for chunk in list(path.glob("*/*-*")) if kind == "gzipped" else ():
        chunk.with_name(f"{chunk.name}.gz").write_bytes(gzip.compress(chunk.read_bytes()))
        chunk.unlink()
    first, second = disk.set("a", np.s_[0, :, 0], 40001), disk.set("a", np.s_[0, :, 1], 40002)
    between = old.copy()
    between[0, :, 0] = 40001
    np.testing.assert_array_equal(read(disk, f"{first}-before/a"), old)
    np.testing.assert_array_equal(read(disk, f"{first}/a"), between)
    disk.undo(first), disk.undo(second)
    np.testing.assert_array_equal(disk.read("a"), old)


@pytest.fixture
def opened(monkeypatch):
    """The commits whose journals are opened."""
    names, look_at = set(), Journal.look_at
    monkeypatch.setattr(Journal, "look_at", lambda path: names.add(id_of(path)) or look_at(path))
    return names


def test_a_look_opens_no_journal_of_commits_to_other_places(disk, opened):
    disk.create("busy", noise(SHAPE), chunks=(4, 4))
    for number in range(5):
        disk.put(f"earlier{number}.csv", b"1")
    disk.put("log.csv", b"old")
    commit = disk.create("a", noise(SHAPE), chunks=(4, 4))
    rewrites = []
    for number in range(10):
        disk.create(f"later{number}", noise(SHAPE), chunks=(4, 4))
        disk.put(f"later{number}.csv", b"1")
        disk.set("busy", np.s_[0, 0], number)
        rewrites.append(disk.put("log.csv", b"x" * number))
    opened.clear()
    listing = (store := past(disk)).list(commit)
    assert listing.folders == {"a", "busy"}
    assert listing.files.keys() == {"log.csv", *(f"earlier{n}.csv" for n in range(5))}
    assert bytes(store.read(f"{commit}/log.csv").data) == b"old"
    np.testing.assert_array_equal(read(disk, f"{commit}/a"), noise(SHAPE))
    assert len(opened - {commit, rewrites[0]}) == 1  # the one that wrote "old"


@pytest.mark.parametrize("has_new_places", [True, False])
def test_every_listing_is_as_it_was(site, has_new_places):
    site.elsewhere().put("theirs/old.csv", b"1")
    time.sleep(1 if site.store.is_remote else 0)  # a bucket's times are whole seconds
    steps = [
        lambda: site.create("a", noise(SHAPE), chunks=(4, 8)),
        lambda: site.put("theirs/new.csv", b"2"),
        lambda: site.put("f", b"3"),
        lambda: site.put("a/.fsmount-files-v1/r.csv", b"4"),
        lambda: site.commit(lambda t: t.move(site.store, "a", "b")),
        lambda: site.create("b", np.arange(3.0), replacing=True),
        lambda: site.commit(lambda t: t.remove(site.store, "f")),
        lambda: site.put("f/g", b"5"),
        lambda: site.create("a", np.arange(3.0)),
        lambda: site.commit(lambda t: t.remove(site.store, "b")),
        lambda: site.undo()["id"],
        lambda: site.set("b", np.s_[0], 7),
    ]

    def tree(store, top):
        listing = store.list(top)
        files = {name: stat.size for name, stat in listing.files.items()}
        return files | {name: tree(store, join(top, name)) for name in listing.folders}

    states = {}
    for step in steps:
        before, commit = tree(site.store, ""), step()
        states |= {f"{commit}-before": before, commit: tree(site.store, "")}
    for file in () if has_new_places else site.committer.history.folder.glob("*.json"):
        entry = json.loads(file.read_text())
        del entry["new_places"]
        file.write_text(json.dumps(entry))
    assert {name: tree(past(site), name) for name in states} == states
