"""A save changes only what its author changed."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile

import fsmount
from tests.support.programs.imagej import ImageJ, ImageJError
from tests.support.saving import SHAPE, commits, create, noise, run_python, shell

OLD = noise(SHAPE)
PERSON = """
import sys, numpy as np, tifffile
path = sys.argv[1]
load, save = (np.load, np.save) if path.endswith("npy") else (tifffile.imread, tifffile.imwrite)
for line in sys.stdin:
    try:
        exec(line)
        print("done", flush=True)
    except OSError as error:
        print(error.strerror, flush=True)
"""


@pytest.fixture
def person():
    """Starts a process that has read the file as `a`, and gives a way to make it run a line."""
    processes = []

    def start(path):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(process := subprocess.Popen([sys.executable, "-c", PERSON, path], **pipes))

        def run(line, expected="done"):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline().strip() == expected

        run("a = load(path)")
        return run

    yield start
    for process in processes:
        process.communicate(timeout=60)


def test_two_people_paint_one_crop_in_imagej(lab, imagej, tmp_path):
    array, expected = lab.add("raw", OLD), OLD.copy()
    path = lab.folder / "raw/z_2-5/x_10-40/data.tif"
    with ImageJ(tmp_path) as other:
        imagej.open(path)
        other.open(path)
        for x, who in enumerate([imagej, other, imagej, other]):
            who.paint(1, 3, x, 40000 + x)
            who.save(path, ">")
            expected[3, 3, 10 + x] = 40000 + x
            np.testing.assert_array_equal(array[...], expected)
        imagej.paint(1, 3, 3, 5)
        with pytest.raises(ImageJError):
            imagej.save(path, ">")
    np.testing.assert_array_equal(array[...], expected)
    assert tifffile.imread(path.with_name("data.refused.tif"))[1, 3, 3] == 5


@pytest.mark.parametrize("name", ["data.npy", "data.tif", "data.ome.tif", "planes/z0000.tif"])
def test_an_edit_keeps_what_another_program_wrote_since_the_read(lab, person, name):
    array, expected = lab.add("raw", OLD[:1]), OLD[:1].copy()
    alice = person(lab.folder / "raw" / name)
    array[0, 20:] = expected[0, 20:] = 7
    alice("a[..., 0, 0] = 9; save(path, a)")
    expected[0, 0, 0] = 9
    np.testing.assert_array_equal(array[...], expected)


def test_a_stroke_can_be_erased_again_and_repeated_after_an_undo(disk, person):
    array = disk.add("raw", OLD)
    alice = person(disk.folder / "raw/data.npy")
    alice("b = a.copy(); b[0] = 9; save(path, b)")
    alice("save(path, a)")
    np.testing.assert_array_equal(array[...], OLD)
    alice("save(path, b)")
    disk.undo()
    alice("save(path, b)")
    assert (array[0] == 9).all()


def test_a_stroke_is_repeated_after_another_process_has_undone_it(disk, person):
    array = disk.add("raw", OLD)
    alice = person(disk.folder / "raw/data.npy")
    alice("a[0] = 9; save(path, a)")
    fsmount.undo(disk.url, state_dir=disk.mount.state_dir)
    np.testing.assert_array_equal(array[...], OLD)
    alice("save(path, a)")
    assert (array[0] == 9).all()


def test_a_copy_from_history_restores_it_all_for_a_process_that_had_read_the_file(disk, person):
    array, path = disk.add("raw", OLD), disk.folder / "raw/data.npy"
    alice = person(path)
    person(path)("save(path, a * 0)")
    past = disk.mount / f".history/{disk.log()[0]['id']}-before/{disk.name}/raw/data.npy"
    alice(f"import shutil; shutil.copy('{past}', path)")
    np.testing.assert_array_equal(array[...], OLD)
    array[9] = 7
    alice(f"a = load('{past}'); a[0] = 9; save(path, a)")
    assert [array[z].max() for z in (0, 9)] == [9, 7]


@pytest.mark.parametrize(
    ("name", "look"),
    [
        ("data.npy", "np.load(path, mmap_mode='r').shape"),
        ("data.tif", "tifffile.TiffFile(path).series"),
    ],
)
def test_looks_at_the_header_are_no_new_reading_but_loading_it_is(disk, person, name, look):
    array = disk.add("raw", noise((16, 512, 512)), chunks=(4, 256, 256))
    alice = person(disk.folder / "raw" / name)
    array[0, 0, 0] = 7
    alice(f"[{look} for _ in range(40)]; a[1] = 9; save(path, a)")
    assert array[:2, 0, 0].tolist() == [7, 9]
    alice("a = load(path)")
    array[0, 0, 0] = 8
    alice("a = load(path); a[0] = 7; save(path, a)")
    assert (array[0] == 7).all()


def test_an_output_of_another_type_does_not_bury_what_was_written_since_the_read(lab, person):
    np.save(path := lab.folder / "mask.npy", OLD)
    alice = person(path)
    person(path)("a[0] = 5; save(path, a)")
    alice("save(path, a.astype('f4'))", "Input/output error")
    alice("save(path, load(path).astype('f4'))")
    assert (np.load(path).dtype, np.load(path)[0].max()) == ("f4", 5)


def test_a_compressed_file_is_shown_only_while_it_has_the_arrays_values(lab, person):
    array, path = lab.add("raw", OLD), lab.folder / "raw/data.tif"
    alice = person(path)
    array[0] = 7
    alice("a[9] = 8; save(path, a, compression='zlib')")
    assert tifffile.imread(path)[[0, 9], 0, 0].tolist() == [7, 8]
    alice("a = load(path); a[9] = 9; save(path, a, compression='zlib')")
    array[1] = 7
    assert tifffile.imread(path)[[1, 9], 0, 0].tolist() == [7, 9]


def test_a_reader_of_many_files_does_not_displace_what_another_has_read(disk, person):
    array = disk.add("raw", np.ones((600, 4, 4), "u2"), chunks=(600, 4, 4))
    alice, bob = (person(disk.folder / "raw/z_0/data.npy") for _ in range(2))
    bob("[load(path.replace('z_0', f'z_{z}')) for z in range(600)]")
    array[0, 0] = 7
    alice("a[1] = 9; save(path, a)")
    assert array[0, :, 0].tolist() == [7, 9, 1, 1]


def test_a_process_does_not_clash_with_itself_nor_revert_its_other_window(disk, person):
    array, expected = disk.add("raw", OLD), OLD.copy()
    alice = person(disk.folder / "raw/data.npy")
    alice("save(path[:-8] + 'z_1/data.npy', a[1] * 0)")
    alice("m = np.load(path[:-8] + 'z_2/data.npy', mmap_mode='r+'); m[:] = 0; del m")
    alice("a[1:3, :5] = 9; save(path, a)")
    expected[1:3], expected[1:3, :5] = 0, 9
    np.testing.assert_array_equal(array[...], expected)
    alice("save(path[:-8] + 'z_4/data.npy', a[4] * 0)")
    array[4, 0, 0] = 7
    alice("a[4] = 9; save(path, a)", "Input/output error")


def test_own_writes_in_place_count_as_read(disk, person):
    array = disk.add("raw", OLD)
    alice = person(disk.folder / "raw/data.npy")
    alice("m = np.load(path, mmap_mode='r+'); m[1] = 9; m.flush(); del m")
    alice("save(path, a)")
    np.testing.assert_array_equal(array[...], OLD)


def test_a_save_by_rename_merges_and_cp_sets_everything(disk, person, tmp_path):
    array, path = disk.add("raw", OLD), disk.folder / "raw/data.npy"
    alice = person(path)
    array[9] = 7
    alice("import os; a[0] = 9; save(path + '.tmp.npy', a); os.replace(path + '.tmp.npy', path)")
    assert (array[0] == 9).all()
    assert (array[9] == 7).all()
    np.save(tmp_path / "old.npy", OLD)
    shell('cp "$1" "$2"', tmp_path / "old.npy", path)
    np.testing.assert_array_equal(array[...], OLD)


def test_an_output_merges_too_and_so_does_a_rechunked_array(disk, person):
    tifffile.imwrite(disk.folder / "scan.tif", OLD)
    for number, who in enumerate([person(disk.folder / "scan.tif") for _ in range(2)]):
        who(f"a[{number}] = 9; save(path, a)")
    assert (np.load(disk.folder / "scan/data.npy")[:2] == 9).all()
    disk.add("raw", OLD)
    alice = person(disk.folder / "raw/data.npy")
    array = disk.add("raw", OLD, chunks=(3, 40, 7), overwrite=True)
    array[9] = 7
    alice("a[0] = 9; save(path, a)")
    assert [array[z].max() for z in (0, 9)] == [9, 7]


def test_with_no_room_for_what_was_read_a_changed_array_refuses(mount, tmp_path, person):
    old = noise((16, 256, 256))
    array, mounted = create(tmp_path, "a", old), mount(tmp_path, "writable", "spill_size=4500K")
    alice = person(mounted / "a/data.npy")
    alice("a[0] = 9; save(path, a)")
    alice("a = load(path)")
    array[15] = 7
    alice("a[1] = 9; save(path, a)", "Input/output error")
    assert "changed since its program read it" in commits(mounted)["refused"][0]["reason"]
    assert [array[z].max() for z in (0, 1, 15)] == [9, old[1].max(), 7]


def test_copies_of_what_was_read_stay_within_spill_size(mount, tmp_path):
    create(tmp_path, "a", old := noise((32, 256, 256)))
    mounted = mount(tmp_path, "writable", "spill_size=4M")
    for start in range(25):
        values = np.load(mounted / f"a/z_{start}-{start + 7}/data.npy")
        np.testing.assert_array_equal(values, old[start : start + 7])
        assert 0 < mounted.status()["spill"]["used"] <= 4 << 20
        on_disk = 0
        for path in (mounted.state_dir / "spill").glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                on_disk += 512 * path.stat().st_blocks  # a partial copy has holes
        assert on_disk <= 4 << 20


def test_an_alias_takes_a_save_only_from_a_process_that_read_it(lab, person):
    old = noise((2, 20, 30))
    array = lab.add("raw", old, dimension_names=list("cyx"))
    write = "import sys, numpy, tifffile; tifffile.imwrite(sys.argv[1], numpy.ones((20, 30), 'u2'))"
    assert "PermissionError" in run_python(write, lab.folder / "raw/c_0.tif").stderr
    np.testing.assert_array_equal(array[...], old)
    person(lab.folder / "raw/c_0.tif")("a[0] = 9; save(path, a)")
    person(lab.folder / "raw.npy")("a[1, 0] = 8; save(path, a)")
    old[0, 0], old[1, 0] = 9, 8
    np.testing.assert_array_equal(array[...], old)


def test_a_mask_copied_over_raw_data_can_be_undone(lab, tmp_path):
    array = lab.add("raw", OLD)
    np.save(tmp_path / "mask.npy", OLD > 15000)
    shell('cp "$1" "$2"', tmp_path / "mask.npy", lab.folder / "raw/data.npy")
    commit = lab.log()[0]
    assert (commit["program"], commit["path"]) == ("cp", f"/{lab.name}/raw/data.npy")
    for name, values in ((commit["id"], OLD > 15000), (f"{commit['id']}-before", OLD)):
        shown = np.load(lab.mount / ".history" / name / lab.name / "raw/data.npy")
        np.testing.assert_array_equal(shown, values)
    np.save(lab.folder / "raw/z_0/data.npy", OLD[1])
    later = lab.log()[0]["id"]
    assert later in lab.undo(commit["id"], check=False).stderr
    lab.undo(later)
    lab.undo(commit["id"])
    np.testing.assert_array_equal(array[...], OLD)
    np.testing.assert_array_equal(np.load(lab.folder / "raw/data.npy"), OLD)


@pytest.mark.parametrize("mode", ["rb", "r+b", "ab"])
def test_flock_keeps_excluding_across_saves(disk, mode):
    array = disk.add("count", np.zeros(4, "i4"), chunks=(4,))
    count = f"""
import fcntl, sys, numpy
for _ in range(10):
    with open(sys.argv[1], {mode!r}) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        numpy.save(sys.argv[1], numpy.load(sys.argv[1]) + 1)
"""
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run_python, [count] * 4, [disk.folder / "count/data.npy"] * 4))
    assert [result.stderr for result in results] == [""] * 4
    assert array[...].tolist() == [40] * 4


def test_a_wait_for_a_lock_can_be_declined_or_interrupted(disk):
    disk.add("raw", OLD)
    meanwhile = 'flock -s -n "$0" true && ! flock -n "$0" true && ! flock -w 0.1 "$0" true'
    script = 'flock -s "$1" sh -c "$2" "$1" && flock -n "$1" true'
    assert shell(script, disk.folder / "raw/data.npy", meanwhile, check=False).returncode == 0
