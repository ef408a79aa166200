"""Undoing a save that replaced an output brings the old one back, with all that was put in it."""

import io
import json

import icechunk
import numpy as np
import pytest
import tifffile
import zarr

from fsmount.store.errors import ConflictError, NotWritableError
from fsmount.store.runtime.engine import MIB, Engine
from fsmount.store.writing.history.undoing import undo as undo_in
from fsmount.store.writing.transactions.committer import Committer
from tests.support.mounts import fsmount
from tests.support.places import everywhere
from tests.support.saving import noise
from tests.support.staging import Saver, as_imagej_tiff, as_npy, as_tiff

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")


@pytest.fixture
def engine(tmp_path):
    made = Engine(memory=256 * MIB, state_dir=tmp_path / "state", history_size=1 << 30)
    yield made
    made.close()


def undo(lab, *commit):
    return fsmount("undo", lab / "", *commit)


def last_commit(lab):
    return (lab / ".history/log.txt").read_text()[:8]


def test_an_undo_names_the_path_of_what_it_undid(lab):
    zarr.create_group(lab.store())
    np.save(lab / "a.npy", old := noise((3, 3)))
    np.save(lab / "a/data.npy", old + 1)
    for values in (old, old + 1):
        commit = last_commit(lab)
        assert undo(lab).stdout == f"Undid {commit} (/a/data.npy), as commit {last_commit(lab)}.\n"
        np.testing.assert_array_equal(np.load(lab / "a/data.npy"), values)


def listed_labels(group):
    attributes = group["labels"].attrs
    return attributes.get("ome", attributes)["labels"]


@everywhere
@pytest.mark.parametrize("version", [2, 3])
def test_an_array_comes_back_and_its_files_stay(lab, version):
    zarr.create_group(lab.store(), zarr_format=version)
    np.save(lab / "n.npy", old := noise((3, 3)))
    (lab / "n/before.csv").write_text("1")
    np.save(lab / "n.npy", new := noise((4, 4)))
    rerun = last_commit(lab)
    (lab / "n/after.csv").write_text("2")
    for commit, values in (([rerun], old), ([], new), ([], old)):
        undo(lab, *commit)
        np.testing.assert_array_equal(lab.group()["n"][...], values)
        np.testing.assert_array_equal(np.load(lab / "n.npy"), values)
        assert [(lab / f"n/{name}.csv").read_text() for name in ("before", "after")] == ["1", "2"]
    for name, values in {f"{rerun}-before": old, rerun: new}.items():
        np.testing.assert_array_equal(np.load(lab / f".history/{name}/n.npy"), values)
        assert (lab / f".history/{name}/n/before.csv").read_text() == "1"
        assert not (lab / f".history/{name}/n/after.csv").exists()


@everywhere
@pytest.mark.parametrize("version", [2, 3])
def test_an_image_comes_back_and_lists_the_labels_that_fit_it(lab, version):
    zarr.create_group(lab.store(), zarr_format=version)
    old, new = noise((300, 30)), noise((40, 40))
    tifffile.imwrite(lab / "a.tif", old)
    for name in ("before", "removed"):
        tifffile.imwrite(lab / f"a/labels/{name}.tif", old // 2)
    (lab / "a/r.csv").write_text("1")
    tifffile.imwrite(lab / "a.tif", new)
    rerun = last_commit(lab)
    tifffile.imwrite(lab / "a/labels/after.tif", new // 2)
    (lab / "a/labels/removed.tif").unlink()
    steps = ([rerun], old, "before"), ([], new, "after"), ([], old, "before")
    for commit, values, fitting in steps:
        undo(lab, *commit)
        np.testing.assert_array_equal(lab.group("a")["0"][...], values)
        assert listed_labels(lab.group("a")) == [fitting]
        np.testing.assert_array_equal(tifffile.imread(lab / "a.tif"), values)
        for name, labels in {"before": old // 2, "after": new // 2}.items():
            np.testing.assert_array_equal(lab.group(f"a/labels/{name}")["0"][...], labels)
        assert (lab / "a/r.csv").read_text() == "1"
    past = lab / f".history/{rerun}-before"
    np.testing.assert_array_equal(tifffile.imread(past / "a.tif"), old)
    np.testing.assert_array_equal(tifffile.imread(past / "a/labels/removed.tif"), old // 2)


def in_series(*images):
    with tifffile.TiffWriter(file := io.BytesIO(), ome=True) as tiff:
        for image in images:
            tiff.write(image)
    return file.getvalue()


KINDS = {
    "image": as_tiff(noise((20, 20))),
    "the same bytes": as_tiff(noise((20, 20), dtype="i2")),
    "floats": as_tiff(noise((20, 20), dtype="f4")),
    "pyramid": as_tiff(noise((600, 8))),
    "array": as_tiff(noise((20, 20), dtype="c8")),
    "series": in_series(noise((20, 20)), noise((9, 9))),
}


@pytest.fixture(params=[2, 3, "consolidated", "icechunk"])
def any_saver(request, tmp_path, engine):
    if request.param == "icechunk":
        repository = icechunk.Repository.create(
            icechunk.local_filesystem_storage(str(tmp_path / "g"))
        )
        zarr.create_group((session := repository.writable_session("main")).store)
        session.commit("empty")
    else:
        zarr.create_group(tmp_path / "g", zarr_format=2 if request.param == 2 else 3)
    if request.param == "consolidated":
        zarr.consolidate_metadata(tmp_path / "g")
    return Saver(tmp_path / "g", engine)


def take_back(saver, back=1):
    committer, stores = Committer(saver.engine), [saver.catalog.store]
    undo_in(committer, stores, committer.history.log(stores)[back - 1]["id"], {})
    saver.engine.expire_all()


def objects(saver):
    store = saver.catalog.store
    found = {key: bytes(store.read(key).data) for key in store.objects_below("")}
    return {k: json.loads(v) if k.endswith("zarr.json") else v for k, v in found.items()}


@pytest.mark.parametrize("old", KINDS)
def test_any_kind_of_output_comes_back_from_any_other(any_saver, old):
    saver, store = any_saver, any_saver.catalog.store
    saver.save("a.tif", KINDS[old])
    if old != "array":
        shape = (600, 8) if old == "pyramid" else (20, 20)
        saver.save(f"a/{'0/' * (old == 'series')}labels/l.npy", as_npy(noise(shape)))
    folders = ["a", *["a/0"] * (old != "array"), *["a/2"] * (old == "pyramid")]
    for folder in folders if store.holds_any_object else ():
        store.write(f"{folder}/.fsmount-files-v1/r.csv", b"1")
    before = objects(saver)
    for new in sorted(KINDS.keys() - {old}):
        saver.save("a.tif", KINDS[new])
        after = objects(saver)
        for expected in (before, after, before):
            take_back(saver)
            assert objects(saver) == expected, new


def test_labels_that_were_added_since_get_the_old_pixel_size(saver):
    saver.save("a.tif", as_imagej_tiff(values := noise((20, 20)), "YX", 0.5))
    saver.save("a/labels/before.npy", as_npy(values))
    saver.save("a.tif", as_imagej_tiff(values.astype("f4"), "YX", 2))
    saver.save("a/labels/after.npy", as_npy(values))
    for back, size in ((2, 0.5), (1, 2)):
        take_back(saver, back)
        assert saver.axes("a")["x"][0] == size
        assert saver.axes("a/labels/before") == saver.axes("a/labels/after") == saver.axes("a")


@pytest.mark.parametrize(
    ("old", "new", "path"),
    [
        ("array", as_tiff(noise((20, 20))), "a/labels/l.npy"),
        ("image", as_tiff(np.zeros((20, 20), "f4")), "a/data.npy"),
    ],
    ids=["labels where an array had its chunks", "a chunk that had been blank"],
)
def test_later_work_that_cannot_stay_refuses_the_undo(saver, old, new, path):
    saver.save("a.tif", KINDS[old])
    saver.save("a.tif", new)
    saver.save(path, as_npy(noise((20, 20))))
    before = objects(saver)
    with pytest.raises(ConflictError, match=r"commit \w+ has since changed"):
        take_back(saver, 2)
    assert objects(saver) == before


@pytest.mark.parametrize("any_saver", ["icechunk"], indirect=True)
def test_on_icechunk_labels_outlast_a_rerun_or_refuse_it(any_saver):
    any_saver.save("a.tif", in_series(noise((20, 20)), noise((9, 9))))
    any_saver.save("a/1/labels/l.npy", labels := as_npy(noise((9, 9))))
    any_saver.save("a.tif", in_series(noise((30, 30)), noise((9, 9))))
    with pytest.raises(NotWritableError, match="cannot keep a/1/labels"):
        any_saver.save("a.tif", KINDS["image"])
    assert any_saver.read("a/1/labels/l.npy") == labels
