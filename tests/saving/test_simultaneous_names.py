"""Saves of new names at the same moment, which all change their group's own metadata."""

import itertools
import os
import subprocess

import numpy as np
import pytest
import zarr

from fsmount.store.errors import ConflictError
from fsmount.store.writing.transactions.amendments import Amendment
from tests.support import volumes
from tests.support.saving import commits, noise

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
SHAPE = (4, 20, 30)


def save_at_once(saves, tmp_path):
    """`saves` are pairs of a path and values. All are written, then closed together."""
    copies = []
    for number, (path, values) in enumerate(saves):
        np.save(tmp_path / f"{number}.npy", values)
        command = ["dd", f"of={path}", "status=none"]
        copies.append(subprocess.Popen(command, stdin=subprocess.PIPE))
        copies[-1].stdin.write((tmp_path / f"{number}.npy").read_bytes())
        copies[-1].stdin.flush()
    for copy in copies:
        copy.stdin.close()
    return [copy.wait(120) for copy in copies]


@pytest.fixture
def place(request, mount, tmp_path):
    """A store for zarr, and a way to mount it."""
    if request.param == "local":
        return tmp_path / "store", lambda: mount(tmp_path / "store", "writable")
    bucket = request.getfixturevalue("bucket")
    return bucket.zarr_store(), lambda: mount(bucket.url, bucket.options, "writable")


@pytest.mark.parametrize(
    ("place", "version", "mount_count"),
    [("local", 3, 1), ("local", 2, 2), ("local", 3, 2), ("minio", 2, 1), ("minio", 3, 2)],
    indirect=["place"],
)
def test_eight_saves_into_a_consolidated_group(place, version, mount_count, tmp_path):
    store, new_mount = place
    zarr.create_group(store, zarr_format=version, attributes={"kept": 1}).create_group("day")
    zarr.consolidate_metadata(store)
    mounted = [new_mount() for _ in range(mount_count)]
    saved = {f"{'day/' * (n > 5)}n{n}": noise(SHAPE, seed=n) for n in range(8)}
    paths = [mounted[n % mount_count] / f"{name}.npy" for n, name in enumerate(saved)]
    assert save_at_once(zip(paths, saved.values(), strict=True), tmp_path) == [0] * 8
    group = zarr.open_consolidated(store, mode="r", zarr_format=version)
    assert group.attrs["kept"] == 1
    for name, values in saved.items():
        np.testing.assert_array_equal(group[name][...], values)
    assert [commits(each)["refused"] for each in mounted] == [[]] * mount_count


def test_label_images_saved_at_once_are_all_listed(mount, tmp_path):
    store = tmp_path / "image"
    volumes.ome_image(store, [noise(SHAPE)], chunk=16)
    mounted = [mount(store, "writable") for _ in range(2)]
    saves = [(mounted[n % 2] / f"labels/n{n}.npy", noise(SHAPE, seed=n)) for n in range(6)]
    assert save_at_once(saves, tmp_path) == [0] * 6
    labels = zarr.open_group(store / "labels", mode="r")
    assert sorted(labels.attrs["ome"]["labels"]) == [f"n{n}" for n in range(6)]
    for path, values in saves:
        np.testing.assert_array_equal(labels[path.stem]["0"][...], values)


@pytest.mark.parametrize("mount_count", [1, 2])
def test_the_first_parts_of_one_label_image_saved_at_once_all_arrive(mount, tmp_path, mount_count):
    volumes.ome_image(store := tmp_path / "image", [noise(SHAPE)], chunk=16)
    mounted, labels = [mount(store, "writable") for _ in range(mount_count)], noise(SHAPE, seed=1)
    saves = [(mounted[z % mount_count] / f"z_{z}/labels/a.npy", labels[z]) for z in range(4)]
    assert save_at_once(saves, tmp_path) == [0] * 4
    np.testing.assert_array_equal(zarr.open_array(store / "labels/a/0")[...], labels)


@pytest.mark.parametrize("place", ["local", "minio"], indirect=True)
def test_a_race_for_a_name_leaves_one_of_the_saves_whole(place, tmp_path):
    store, new_mount = place
    zarr.create_group(store)
    zarr.consolidate_metadata(store)
    mounted = [new_mount() for _ in range(2)]
    widths = itertools.count(60)
    for name in "abab":
        rivals = [noise((70, 80, next(widths)), seed) for seed in range(2)]
        paths = [each / f"{name}.npy" for each in mounted]
        codes = save_at_once(zip(paths, rivals, strict=True), tmp_path)
        stored = zarr.open_consolidated(store, mode="r")[name][...]
        saved = [rival for rival, code in zip(rivals, codes, strict=True) if code == 0]
        assert any(np.array_equal(stored, rival) for rival in saved), codes
    assert not any(name.startswith(".") for name in os.listdir(mounted[0].path))


def test_an_amendment_keeps_what_others_wrote_and_can_be_made_twice():
    edits = [("put", ["all", "b"], 2), ("include", ["names"], "b"), ("put", ["absent", "b"], 2)]
    amendment = Amendment("doc", "json", edits)
    once = amendment.made_on(b'{"all": {"a": 1}, "names": ["a"]}')
    assert b"".join(once.split()) == b'{"all":{"a":1,"b":2},"names":["a","b"]}'
    assert amendment.made_on(once) == once


def test_a_claim_belongs_to_one_commit():
    claim = Amendment("name", "claim", ["ours"])
    assert claim.made_on(None) == claim.made_on(b"ours") == b"ours"
    with pytest.raises(ConflictError):
        claim.made_on(b"theirs")
