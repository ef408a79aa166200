"""Undo takes back one commit's work, and nobody else's."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zarr

import fsmount
from fsmount.store.errors import ConflictError, NoSuchCommitError, NotWritableError
from fsmount.store.kv.streams import PIECE_BYTES
from fsmount.store.writing.history.text import render_log
from fsmount.store.writing.history.undoing import undo
from fsmount.store.writing.new_nodes import create_group
from fsmount.store.writing.transactions.amendments import Amendment
from fsmount.store.writing.transactions.ledger import History
from tests.support import volumes
from tests.support.commits import KINDS, PLAIN, Site, site_fixture
from tests.support.saving import noise

site = site_fixture(KINDS)
plain = site_fixture(PLAIN)
disk = site_fixture(["disk"])
SHAPE = (8, 12)


@pytest.mark.parametrize("shards", [None, (8, 8)])
def test_later_work_in_the_same_chunk_survives_and_blocks_only_its_elements(site, shards):
    site.create("a", expected := noise(SHAPE), chunks=(4, 4), shards=shards)
    original = expected.copy()
    first = site.set("a", np.s_[0:6, 0:2], 40001)
    second = site.set("a", np.s_[0:6, 3], 40002)
    third = site.set("a", np.s_[5, 1], 40003)
    with pytest.raises(ConflictError, match=f"commit {third} has since changed"):
        site.undo(first)
    assert site.undo()["undoes"] == third
    undone = site.undo(first)["id"]
    expected[0:6, 3] = 40002
    np.testing.assert_array_equal(site.read("a"), expected)
    with pytest.raises(NoSuchCommitError, match=f"undone already, by {undone}"):
        site.undo(first)
    site.undo(second)
    np.testing.assert_array_equal(site.read("a"), original)
    site.undo(undone)
    original[0:6, 0:2] = 40001
    np.testing.assert_array_equal(site.read("a"), original)


def test_a_later_commit_owns_an_element_that_it_gave_the_same_value(disk):
    disk.create("a", noise(SHAPE))
    first, _, last = (disk.set("a", np.s_[0, 0], value) for value in (40001, 40002, 40001))
    with pytest.raises(ConflictError, match=last):
        disk.undo(first)


def test_another_programs_work_is_kept_or_named(plain):
    plain.create("a", expected := noise(SHAPE), chunks=(4, 4))
    first, second = plain.set("a", np.s_[0], 40001), plain.set("a", np.s_[1], 40002)
    other = plain.elsewhere()
    other.set("a", np.s_[1:3, 0], 7)
    with pytest.raises(ConflictError, match="another program"):
        plain.undo(second)
    plain.undo(first)
    expected[1], expected[1:3, 0] = 40002, 7
    np.testing.assert_array_equal(plain.read("a"), expected)


def test_every_kind_of_commit_is_undone_newest_first_and_redone(site):
    states, commits = [site.values()], []

    def note(commit):
        commits.append(commit)
        states.append(site.values())

    note(site.create("a", noise((130, 130)), chunks=(128, 128)))
    note(site.set("a", np.s_[100:, 5], 9))
    note(site.resize("a", (129, 100)))
    note(site.resize("a", (200, 100)))
    note(site.set("a", np.s_[190, 5], 9))
    note(site.commit(lambda t: t.move(site.store, "a", "b")))
    note(site.create("b", np.arange(5.0), replacing=True))
    note(site.commit(lambda t: t.remove(site.store, "b")))
    assert [commit["id"] for commit in site.log()] == commits[::-1]
    undos = []
    for commit, state in zip(commits[::-1], states[-2::-1], strict=True):
        undos.append(site.undo(commit)["id"])
        assert site.values() == state
    for commit, state in zip(undos[::-1], states[1:], strict=True):
        site.undo(commit)
        assert site.values() == state


@pytest.mark.parametrize("size", [5, 100_000, PIECE_BYTES + 1])
def test_files_come_back_byte_for_byte(plain, size):
    first, second = os.urandom(size), os.urandom(size)
    commits = [plain.put("x/a.csv", first), plain.put("x/a.csv", second), plain.put("b", b"b")]
    commits.append(plain.commit(lambda t: t.move(plain.store, "x/a.csv", "b")))
    commits.append(plain.commit(lambda t: t.remove(plain.store, "b")))
    with pytest.raises(ConflictError, match=commits[3]):
        plain.undo(commits[1])
    states = [{"b": second}, {"b": b"b", "x/a.csv": second}, {"x/a.csv": second}]
    for commit, state in zip(commits[::-1], [*states, {"x/a.csv": first}, {}], strict=True):
        plain.undo(commit)
        assert plain.objects() == state


def test_a_new_array_with_later_work_in_it_stays(plain):
    made = plain.create("a", noise(SHAPE), chunks=(4, 4))
    for later in (lambda: plain.set("a", np.s_[0, 0], 1), lambda: plain.put("a/.notes", b"x")):
        commit = later()
        with pytest.raises(ConflictError, match=commit):
            plain.undo(made)
        plain.undo(commit)
    plain.store.write("a/README", b"theirs")
    with pytest.raises(ConflictError, match=r"another program has since changed .*a/README"):
        plain.undo(made)
    plain.store.delete("a/README")
    plain.undo(made)
    assert plain.objects() == {}


def test_growing_is_not_undone_over_what_was_written_in_the_new_part(site):
    site.create("a", noise((6, 6)), chunks=(4, 4))
    grown, written = site.resize("a", (12, 6)), site.set("a", np.s_[7, 0], 5)
    with pytest.raises(ConflictError, match=written):
        site.undo(grown)


def test_other_peoples_entries_in_shared_metadata_stay(disk):
    zarr.create_group(disk.source)
    zarr.consolidate_metadata(disk.source)
    before = disk.objects()
    first, second = (disk.create(name, noise(SHAPE)) for name in "ab")

    def list_label(name):
        edits = [("default", [], {}), ("include", ["labels"], name)]
        return disk.commit(lambda t: t.amend(disk.store, Amendment(".zattrs", "json", edits)))

    cells, nuclei = list_label("cells"), list_label("nuclei")
    disk.undo(first), disk.undo(cells)
    assert list(zarr.open_consolidated(disk.source, mode="r")) == ["b"]
    assert json.loads(disk.objects()[".zattrs"]) == {"labels": ["nuclei"]}
    disk.undo(second), disk.undo(nuclei)
    assert json.loads(disk.objects()["zarr.json"]) == json.loads(before["zarr.json"])
    assert json.loads(disk.objects()[".zattrs"]) == {"labels": []}


def test_a_group_made_on_the_way_stays_for_those_who_use_it(disk):
    first = disk.commit(lambda t: create_group(t, disk.catalog(), "a"))
    disk.commit(lambda t: create_group(t, disk.catalog(), "b"))
    disk.undo(first)
    assert list(zarr.open_group(disk.source, mode="r")) == ["b"]


@pytest.mark.parametrize("chunk", [4, 5])
def test_the_pyramid_stays_true(disk, chunk):
    values = volumes.noise((1, 16, 16), "uint16", most=9000)
    volumes.ome_image(disk.source, volumes.pyramid_of(values), chunk=chunk)
    first = disk.set("", np.s_[0, 2:11, 4], 60000)
    disk.set("", np.s_[0, 2:11, 5], 30000)
    disk.undo(first)
    values[0, 2:11, 5] = 30000
    volumes.assert_levels(Path(disk.source), volumes.pyramid_of(values))


def test_levels_that_another_program_made_come_back_as_they_were(disk):
    levels = [volumes.noise((1, n, n), "uint16", most=9000, seed=n) for n in (16, 8, 4)]
    volumes.ome_image(disk.source, levels, chunk=4)
    disk.undo(disk.set("", np.s_[0, 2:11, 4], 60000))
    volumes.assert_levels(Path(disk.source), levels)


def test_a_commit_is_found_from_above_and_below_and_kept_within_reach(disk):
    disk.create("g/a", original := noise(SHAPE))
    below = Site(f"{disk.source}/g/a", disk.engine.state_dir)
    from_below, from_above = below.set("", np.s_[0], 1), disk.set("g/a", np.s_[1], 1)
    outside = disk.put("g/Results.csv", b"1")
    assert [commit["id"] for commit in below.log()][:2] == [from_above, from_below]
    with pytest.raises(NoSuchCommitError, match="no commit"):
        below.undo(outside)
    with pytest.raises(NotWritableError, match="may not change"):
        undo(disk.committer, [disk.store], from_below, {}, lambda store, path: path != "g/a")
    below.undo(from_above), disk.undo(from_below)
    np.testing.assert_array_equal(disk.read("g/a"), original)
    moved = disk.commit(lambda t: t.move(disk.store, "g/a", "g/b"))
    with pytest.raises(NotWritableError, match="not writable from here"):
        below.undo(moved)


def test_a_chunk_that_is_rewritten_in_place_spoils_no_history(disk):
    disk.create("a", original := noise((200, 200)), chunks=(200, 200))
    chunk = f"{disk.source}/a/c/0/0"
    os.link(chunk, other_name := f"{disk.source}/copy")
    commit = disk.set("a", np.s_[0], 1)
    with open(other_name, "r+b") as file:
        file.write(b"garbage")
    disk.undo(commit)
    np.testing.assert_array_equal(disk.read("a"), original)


def test_history_is_bounded_and_keeps_the_newest(disk):
    small = disk.elsewhere(history_size=100_000)
    commits = [small.put("a", os.urandom(20_000)) for _ in range(6)]
    assert [commit["id"] for commit in small.log()] == commits[:-3:-1]
    kept = list(small.engine.state_dir.glob("history-v1/*"))
    assert sum(path.stat().st_size for path in kept) <= 100_000
    with pytest.raises(NoSuchCommitError, match="no longer kept"):
        small.undo(commits[0])
    before, large = small.objects(), small.put("a", os.urandom(300_000))
    assert [commit["id"] for commit in small.log()] == [large]
    small.undo()
    assert small.objects() == before


def test_removals_never_push_each_other_out(disk):
    for name in "abcde":
        disk.put(name, os.urandom(40_000))
    before, small = disk.objects(), disk.elsewhere(history_size=110_000)
    removals = [small.commit(lambda t, n=name: t.remove(small.store, n)) for name in "ab"]
    with pytest.raises(NotWritableError, match="history is full"):
        small.commit(lambda t: t.remove(small.store, "c"))
    larger = Site(small.source, small.engine.state_dir)
    for commit in removals:
        larger.undo(commit)
    assert disk.objects() == before
    without = disk.elsewhere(history_size=0)
    without.commit(lambda t: t.remove(without.store, "c"))
    assert "c" not in disk.objects()
    assert not list(without.engine.state_dir.glob("[hjk]*/*"))


def test_the_log_says_who_did_what_and_keeps_names_as_text(disk):
    disk.create("a", noise(SHAPE), chunks=(4, 4))
    disk.set("a", np.s_[0], 1)
    disk.committer.history.note_failure(disk.put("x\n\x1b[2J.csv", b"1"), "killed by SIGKILL")
    log = json.loads(json.dumps(disk.log()))
    said = ["wrote x\n\x1b[2J.csv", "changed 3 chunks of a", "created a"]
    assert [commit["changed"] for commit in log] == said
    assert [commit["failed"] for commit in log] == ["killed by SIGKILL", None, None]
    first, failure, *_ = lines = render_log(log).splitlines()
    assert len(lines) == 4
    assert first.startswith(log[0]["id"])
    assert first.endswith(r"root  ?  /data.npy  wrote x\n\x1b[2J.csv")
    assert "SIGKILL" in failure


def test_python_lists_undoes_and_looks_back(tmp_path):
    options = {"state_dir": tmp_path / "state"}
    zarr.create_array(source := tmp_path / "a.zarr", data=(old := noise(SHAPE)), chunks=(4, 4))
    array = fsmount.open(source, writable=True, **options)
    array[2] = 5
    (commit,) = fsmount.history(source, **options)
    assert (commit["program"], commit["pid"]) == ("python", os.getpid())
    assert fsmount.undo(source, **options)["undoes"] == commit["id"]
    np.testing.assert_array_equal(array, old)
    assert (fsmount.open(source, f".history/{commit['id']}", **options)[2].read() == 5).all()
    with pytest.raises(fsmount.UsageError, match="no commit 'nothing'"):
        fsmount.undo(source, "nothing", **options)
    with pytest.raises(fsmount.ReadOnlyError):
        fsmount.open(source, writable="new", **options)[0] = 1
    for _ in ("its values", "its metadata"):
        with pytest.raises(fsmount.ReadOnlyError, match="may not change"):
            fsmount.undo(source, writable="new", **options)
        array.resize((20, 12))


def test_engines_share_one_history_and_a_commit_never_reads_all_of_it(disk, monkeypatch):
    sites = [Site(disk.source, disk.engine.state_dir, history_size=100_000) for _ in range(4)]

    def work(number):
        site = sites[number]
        for turn in range(10):
            site.commit(lambda t, n=turn: t.put_document(site.store, f"{number}-{n}", b"x"))

    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        disk.put("first", b"x")
        patch.setattr(History, "entries", None)
        list(pool.map(work, range(4)))
    history = disk.committer.history
    numbers = [entry.number for entry in history.entries()]
    assert numbers == list(range(41 - len(numbers), 41))
    assert 90_000 < sum(entry.size for entry in history.entries()) <= 100_000
    (history.folder / "tally").write_text(" ")  # as a kill leaves it
    sites[0].put("last", b"x")
    assert [entry.number for entry in history.entries()][-2:] == [40, 41]
    assert len(list(history.folder.glob("*.journal"))) == len(history.entries()) <= len(numbers)
