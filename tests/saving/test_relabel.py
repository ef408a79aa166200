"""`relabel` shows ids as 0..N, and a save goes back through the numbering that its author read."""

import contextlib
import csv
import io
import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorstore
import tifffile
import zarr

from tests.support.mounts import fsmount
from tests.support.saving import commits, create, shell

IDS = np.uint64(864691135000000000) + np.array([3, 17, 18, 400, 999_999_999], np.uint64)
LABELS = np.zeros((3, 8, 12), np.uint8)
for number in range(5):
    LABELS[number % 2 :, 1 : 4 + number, 2 * number : 2 * number + 2] = number + 1
_names = (f"seg{number}" for number in itertools.count())
_SERVE = """
import sys, numpy as np, tifffile
for line in sys.stdin:
    try:
        exec(line)
        print(flush=True)
    except OSError as error:
        print(error.strerror, flush=True)
"""


def ids_of(labels, ids=IDS):
    return np.insert(ids, 0, 0)[labels]


def merged(labels, *pairs):
    labels = labels.copy()
    for gone, kept in pairs:
        labels[labels == gone] = kept
    return labels


class Segmentation:
    def __init__(self, root, mount):
        self.path, self.mount = root / (name := next(_names)), mount
        self.folder, self.view = mount / name, mount / name / "relabel"
        spec = {
            "driver": "neuroglancer_precomputed",
            "kvstore": f"file://{self.path}",
            "multiscale_metadata": {
                "type": "segmentation",
                "data_type": "uint64",
                "num_channels": 1,
            },
            "scale_metadata": {
                "size": LABELS.shape[::-1],
                "chunk_size": [8, 8, 2],
                "resolution": [8, 8, 40],
                "encoding": "compressed_segmentation",
                "compressed_segmentation_block_size": [4, 4, 2],
            },
        }
        self._stored = tensorstore.open(spec, create=True).result()[..., 0].T
        self.write(LABELS)

    def write(self, labels, ids=IDS):
        self._stored.write(ids_of(labels, ids)).result()

    def holds(self, labels, ids=IDS):
        return np.array_equal(self._stored.read().result(), ids_of(labels, ids))

    def refusal(self):
        return commits(self.mount)["refused"][-1]["reason"]


@pytest.fixture(scope="module")
def place(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    return root, module_mount(root, "writable", "ttl=0")


@pytest.fixture
def seg(place):
    return Segmentation(*place)


@pytest.fixture
def script(seg):
    """Runs lines in one new process, in the view's folder. Gives the error of each, if any."""
    with subprocess.Popen(
        [sys.executable, "-c", _SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def run(line):
            print(line.replace("VIEW", str(seg.view)), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, "the script has failed"
            return answer.strip()

        yield run


def paint(imagej, labels, gone, kept):
    for point in np.argwhere(labels == gone):
        imagej.paint(*point, kept)


def test_imagej_merges_two_ids_of_18_digits_and_saves_its_window_twice(seg, imagej):
    assert {len(str(each)) for each in IDS} == {18}
    imagej.open(seg.view / "data.tif")
    np.testing.assert_array_equal(imagej.planes(), LABELS)
    paint(imagej, LABELS, 2, 1)
    imagej.save(seg.view / "data.tif", ">")
    assert seg.holds(merged(LABELS, (2, 1)))
    assert tifffile.imread(seg.view / "data.tif").max() == 4
    paint(imagej, LABELS, 3, 4)  # the window still has the first numbering
    imagej.save(seg.view / "data.tif", ">")
    assert seg.holds(merged(LABELS, (2, 1), (3, 4)))


def test_imagej_keeps_a_merge_that_someone_made_since_its_open(seg, imagej):
    imagej.open(seg.folder / "relabel.tif")
    seg.write(merged(LABELS, (1, 2)))
    paint(imagej, LABELS, 4, 5)
    imagej.save(seg.view / "data.tif")
    assert seg.holds(merged(LABELS, (1, 2), (4, 5)))


def test_a_tiff_says_its_numbering_so_a_copy_goes_back_or_is_refused(seg, imagej, tmp_path):
    shell('cp "$1/data.tif" "$2"', seg.view, copy := tmp_path / "copy.tif")
    imagej.open(copy)
    paint(imagej, LABELS, 2, 1)
    imagej.save(copy, ">")
    shell('cp "$2" "$1/data.tif"', seg.view, copy)
    assert seg.holds(merged(LABELS, (2, 1)))
    assert shell('cp "$2" "$1/data.tif"', seg.view, copy, check=False).returncode
    assert "before its ids changed" in seg.refusal()
    assert seg.holds(merged(LABELS, (2, 1)))


def test_a_file_from_a_program_that_has_not_read_the_view_is_refused(seg, tmp_path):
    np.save(new := tmp_path / "new.npy", merged(LABELS, (2, 1))[None])
    assert shell('cp "$2" "$1/data.npy"', seg.view, new, check=False).returncode
    assert "has not read relabel" in seg.refusal()
    line = 'printf "\\1" | dd of="$1/data.raw" conv=notrunc'
    assert "Permission denied" in shell(line, seg.view, check=False).stderr
    assert seg.holds(LABELS)


def test_a_script_merges_in_rounds_and_then_saves_what_it_read_first(seg, script):
    script("first = np.load('VIEW/data.npy')")
    for _ in range(2):
        assert not script(
            "a = np.load('VIEW/data.npy'); a[a == 2] = 1; np.save('VIEW/data.npy', a)"
        )
    now = merged(LABELS, (2, 1), (3, 1))
    assert seg.holds(now)
    assert not script(
        "first[first == 2] = 1; first[0, 0, 0, 0] = 4; np.save('VIEW/data.npy', first)"
    )
    now[0, 0, 0] = 4
    assert seg.holds(now)


def test_labels_that_fit_two_numberings_are_refused(seg, script):
    script("old = np.load('VIEW/data.npy')")
    seg.write(now := merged(LABELS, (4, 3)))
    script("np.load('VIEW/data.npy')")
    script("old[old == 5] = 4; np.save('VIEW/data.npy', old)")
    assert "several numberings" in seg.refusal()
    assert seg.holds(now)


def test_a_plane_has_the_numbering_of_the_whole_and_can_be_mapped(seg, script):
    assert not script("a = np.load('VIEW/z_0/data.npy', 'r+'); a[a == 3] = 2; a.flush(); del a")
    assert seg.holds(np.stack([merged(LABELS[0], (3, 2)), *LABELS[1:]]))


def test_a_label_with_no_id_is_refused(seg, script):
    assert script("a = np.load('VIEW/data.npy'); a[0] = 6; np.save('VIEW/data.npy', a)")
    assert "the label 6 stands for no id" in seg.refusal()
    assert seg.holds(LABELS)


def test_a_save_goes_back_though_the_type_has_changed(place, script, seg):
    ids = np.arange(257, dtype=np.uint64).reshape(1, -1) << np.uint64(40)
    stored = create(place[0] / "wide", None, ids, chunks=(1, 100))
    script(f"a = tifffile.imread(name := '{place[1] / 'wide/relabel/data.tif'}')")
    stored[0, 1:3] = ids[0, 1:3] = 0
    assert tifffile.imread(place[1] / "wide/relabel/data.tif").dtype == np.uint8
    script("a.flat[0] = 256; tifffile.imwrite(name, a)")
    ids[0, 0] = ids[0, 256]
    np.testing.assert_array_equal(stored[...], ids)


def test_the_table_and_the_files_follow_another_programs_write(seg):
    for ids in (IDS, IDS + np.uint64(5)):
        seg.write(LABELS, ids)
        rows = list(csv.DictReader(io.StringIO((seg.view / "ids.csv").read_text())))
        assert [int(row["id"]) for row in rows] == ids.tolist()
        for row in rows:
            points = np.argwhere(int(row["label"]) == LABELS)
            assert int(row["voxels"]) == len(points)
            assert [int(row[f"start_{axis}"]) for axis in "zyx"] == points.min(0).tolist()
            assert [int(row[f"stop_{axis}"]) - 1 for axis in "zyx"] == points.max(0).tolist()
        np.testing.assert_array_equal(tifffile.imread(seg.view / "data.tif"), LABELS)


def test_looking_fetches_no_chunk_also_once_a_file_is_kept_in_the_view(seg, mount):
    (seg.view / "Results.csv").write_text("1,2\n")
    fresh = mount(seg.path, "debug")
    assert {"relabel", "exact_uint16"} & {*os.listdir(fresh.path)} == {"relabel"}
    with contextlib.ExitStack() as stack:
        for chunk in seg.path.glob("8*/*"):  # a fetch would now fail
            stack.callback(chunk.write_bytes, chunk.read_bytes())
            chunk.write_bytes(b"?")
        looked = shell('ls -lRF "$1"; find "$1" -ls; du "$1"; cat "$1/info.json"', fresh.path)
        assert not looked.stderr
        assert (
            json.loads((fresh / "info.json").read_text())["not_offered"]["data.tif"]["view"]
            == "relabel"
        )
        assert " ERROR " not in fresh.log()
        with pytest.raises(OSError, match="Input/output"):
            os.stat(fresh / "relabel/data.tif")
    assert (fresh / "exact_uint16/data.tif").exists()
    assert (mount(seg.path) / "relabel/Results.csv").read_text() == "1,2\n"


def test_ordinary_files_of_earlier_versions_keep_their_names(seg, mount):
    (shelf := seg.path / ".fsmount-files-v1/relabel").mkdir(parents=True)
    files = shelf / "ids.csv", shelf / "data.tif", shelf.parent / "relabel.tif"
    for file in files:
        file.write_text("mine")
    fresh = mount(seg.path)
    for file in files:
        assert (fresh / file.relative_to(shelf.parent)).read_text() == "mine"


def test_a_view_too_large_to_count_names_a_crop_that_is_not(place):
    root, mount = place
    zarr.create_array(root / "vast", shape=(5000,) * 3, chunks=(250,) * 3, dtype="u8")
    said = fsmount("explain", mount / "vast/relabel", check=False).stdout
    crop = said.split("try ")[1].strip()
    assert (mount / "vast" / crop).is_dir()
    assert crop.endswith("/relabel")
