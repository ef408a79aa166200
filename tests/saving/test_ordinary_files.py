"""Results beside the data: stored byte for byte, rewritten, renamed and removed as on a disk."""

import errno
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import tifffile
import zarr

from tests.support.mounts import fsmount
from tests.support.saving import SHAPE, commits, create, eventually, noise, run_python, shell
from tests.support.tables import write

OLD = noise(SHAPE)
FOLDERS = [".", "raw", "raw/z_2-5/bin_2", "raw/planes", "out", "raw/out/deeper"]


def fails_with(code, action, *arguments):
    with pytest.raises(OSError, match=os.strerror(code)):
        action(*arguments)


def test_any_folder_takes_any_file_and_every_mount_lists_it(lab):
    array = lab.add("raw", OLD)
    names = "Results.csv", "only.lif", "README", "RoiSet.zip", "größe #1.xls", "empty"
    for folder in FOLDERS:
        (lab.folder / folder).mkdir(parents=True, exist_ok=True)
        for name in names:
            (lab.folder / folder / name).write_text(f"{folder}{name}" * (name != "empty"))
    tifffile.imwrite(lab.folder / "raw/data_masks.tif", OLD[0] > 9)
    elsewhere = lab.other_mount() / lab.name
    for folder in FOLDERS:
        assert set(names) <= set(os.listdir(elsewhere / folder))
        for name in names:
            assert (elsewhere / folder / name).read_text() == f"{folder}{name}" * (name != "empty")
    np.testing.assert_array_equal(tifffile.imread(elsewhere / "raw/data_masks.tif"), OLD[0] > 9)
    np.testing.assert_array_equal(array[...], OLD)
    stored = lab.stored()
    assert stored["only.lif"] == b".only.lif"
    assert stored["raw/.fsmount-files-v1/z_2-5/bin_2/README"] == b"raw/z_2-5/bin_2README"


@pytest.mark.parametrize("folder", [".", "raw"])
def test_rewriting_renaming_and_removing_can_be_undone(lab, folder):
    lab.add("raw", OLD)
    here, states = lab.folder / folder, []
    for script in (
        "echo one > a.txt",
        "echo two >> a.txt",
        "sed -i s/two/2/ a.txt",
        "truncate -s 5 a.txt",
        "mkdir out",
        "mv a.txt out/b.txt",
        "mv out done",
        "rm done/b.txt",
        "rmdir done",
    ):
        states.append(lab.stored())
        shell(f'cd "$1" && {script}', here)
        if script == "mv out done":
            assert (here / "done/b.txt").read_text() == "one\n2"
            assert not (here / "out").exists()
    assert lab.stored() == states[0]
    for commit, state in zip(lab.log(), reversed(states), strict=False):
        lab.undo(commit["id"])
        assert lab.stored() == state


def test_a_folder_of_results_is_copied_in_and_removed_whole(lab, tmp_path):
    for name in ("info.json", "day 1/Results.csv", ".cache/x"):
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).write_text(name)
    shell('cp -r "$1" "$2"', tmp_path / "out", lab.folder)
    assert (lab.folder / "out/info.json").read_text() == "info.json"
    assert lab.stored()["out/day 1/Results.csv"] == b"day 1/Results.csv"
    shell('rm -r "$1"', lab.folder / "out")
    assert lab.stored() == {}


def test_mv_into_the_mount_keeps_the_only_copy(lab, tmp_path):
    (tmp_path / "only.lif").write_bytes(content := os.urandom(3 << 20))
    shell('mv "$1" "$2"/', tmp_path / "only.lif", lab.folder)
    assert lab.stored() == {"only.lif": content}


def test_a_temporary_name_is_stored_if_no_rename_comes_even_after_a_crash(mount, tmp_path):
    create(tmp_path / "store", "a", OLD)
    mounted = mount(tmp_path / "store", "writable")
    (mounted / "a/.litter.swp").write_bytes(b"litter")
    (mounted / "a/.litter.swp").unlink()
    (mounted / "a/sedXq3f2a").write_bytes(b"first")
    assert commits(mounted)["committed"] == 0
    mounted.unmount()
    mounted = mount(tmp_path / "store", "writable", state_dir=mounted.state_dir)
    (mounted / "#1.tif").write_bytes(b"second")
    assert (mounted / "#1.tif").read_bytes() == b"second"
    mounted.remove()
    assert "/#1.tif" in fsmount("recover", "-o", f"state_dir={mounted.state_dir}").stdout
    mounted = mount(tmp_path / "store", "writable", state_dir=mounted.state_dir)
    assert (tmp_path / "store/#1.tif").read_bytes() == b"second"
    assert os.listdir(tmp_path / "store/a/.fsmount-files-v1") == ["sedXq3f2a"]
    assert not list(mounted.state_dir.glob("waiting/*"))


def test_any_file_can_be_renamed_into_a_save(disk):
    array = disk.add("raw", OLD)
    np.save(disk.folder / "raw/mended.npy", OLD + 1)
    os.replace(disk.folder / "raw/mended.npy", disk.folder / "raw/data.npy")
    np.testing.assert_array_equal(array[...], OLD + 1)
    np.save(disk.folder / "raw/small.npy", OLD[0])
    fails_with(errno.EIO, os.replace, disk.folder / "raw/small.npy", disk.folder / "raw/data.npy")
    os.replace(disk.folder / "raw/small.npy", disk.folder / "plane.npy")
    np.testing.assert_array_equal(np.load(disk.folder / "plane/data.npy"), OLD[0])
    assert not [key for key in disk.stored() if ".fsmount-files" in key]


def test_a_file_that_is_renamed_while_open_has_only_its_new_name(disk):
    with (disk.folder / "log.txt").open("wb", 0) as file:
        file.write(b"one")
        os.fsync(file.fileno())
        os.rename(disk.folder / "log.txt", disk.folder / "old.txt")
        file.write(b" two")
    assert disk.stored() == {"old.txt": b"one two"}


def test_outputs_can_be_renamed_and_removed(lab):
    tifffile.imwrite(lab.folder / "scan.tif", OLD)
    (lab.folder / "scan/Results.csv").write_text("area\n1\n")
    shell(
        'cd "$1" && mkdir day && mv scan.tif day/cells.tif && mv day/cells day/nuclei', lab.folder
    )
    assert {"nuclei", "nuclei.tif"} <= set(os.listdir(lab.folder / "day"))
    assert not {"scan", "scan.tif"} & set(os.listdir(lab.folder))
    np.testing.assert_array_equal(tifffile.imread(lab.folder / "day/nuclei.tif"), OLD)
    before = lab.stored()
    fails_with(errno.ENOTEMPTY, os.rmdir, lab.folder / "day/nuclei")
    (lab.folder / "day/nuclei.tif").unlink()
    assert list(lab.stored()) == ["day/zarr.json"]
    lab.undo()
    assert lab.stored() == before
    shell('rm -r "$1"', lab.folder / "day/nuclei")
    assert list(lab.stored()) == ["day/zarr.json"]


def test_mv_over_an_output_keeps_what_was_saved_inside_it(disk, tmp_path):
    tifffile.imwrite(disk.folder / "scan.tif", OLD)
    (disk.folder / "scan/Results.csv").write_text("area\n1\n")
    tifffile.imwrite(tmp_path / "scan.tif", OLD + 1)
    shell('mv "$1" "$2"/', tmp_path / "scan.tif", disk.folder)
    np.testing.assert_array_equal(tifffile.imread(disk.folder / "scan.tif"), OLD + 1)
    assert (disk.folder / "scan/Results.csv").read_text() == "area\n1\n"


@pytest.mark.parametrize("inside", ["notes.npy", "labels/cells.tif", "0/notes.npy"])
def test_a_rename_that_would_lose_what_is_inside_an_output_is_refused(disk, inside):
    tifffile.imwrite(disk.folder / "scan.tif", OLD)
    tifffile.imwrite(disk.folder / "scan" / inside, OLD)
    before = disk.stored()
    fails_with(errno.EPERM, os.rename, disk.folder / "scan.tif", disk.folder / "scan.tif.old")
    assert disk.stored() == before


def test_moves_between_kinds_of_store_are_whole_or_refused(mount, tmp_path):
    for version in (2, 3):
        zarr.create_group(tmp_path / f"v{version}", zarr_format=version)
    (tmp_path / "lab.toml").write_text(
        "".join(f'[datasets.v{n}]\nsource = "{tmp_path}/v{n}"\n' for n in (2, 3))
    )
    mounted = mount(tmp_path / "lab.toml", "writable")
    shell('cd "$1" && mkdir notes results && echo 1 > notes/a.csv', mounted / "v3")
    np.save(mounted / "v3/results/a.npy", OLD)
    assert shell('cd "$1" && mv v3/results v2/', mounted.path, check=False).returncode
    shell('cd "$1" && mv v3/notes v3/results/a.npy v2/', mounted.path)
    assert sorted(os.listdir(mounted / "v2")) == ["a", "a.npy", "info.json", "notes"]
    assert os.listdir(mounted / "v2/notes") == ["a.csv"]
    assert os.listdir(mounted / "v3/results") == []
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "v2/a")[...], OLD)


def test_a_new_folder_lists_only_what_was_put_in_it(lab):
    table = pd.DataFrame({"well": ["a", "b"], "area": [3, 4]})
    table.to_parquet(lab.folder / "cells", partition_cols=["well"])
    assert pd.read_parquet(lab.other_mount() / lab.name / "cells").area.tolist() == [3, 4]
    shutil.rmtree(lab.folder / "cells")
    assert lab.stored() == {}


@pytest.mark.parametrize("folder", [".", "raw"])
def test_vim_and_git_keep_notes(disk, folder):
    disk.add("raw", OLD)
    script = """cd "$1" && git init -q && echo a > notes.txt && git add notes.txt &&
        vim -i NONE -u NONE -N -es -c s/a/b/ -c w -c s/b/c/ -c wq notes.txt &&
        git -c user.name=a -c user.email=a@localhost commit -qam a && git show HEAD:notes.txt"""
    assert shell(script, disk.folder / folder).stdout == "c\n"


def test_an_empty_file_stays_until_an_array_is_saved_under_its_name(disk):
    shell('touch "$1"/done.npy', disk.folder)
    disk.remount()
    assert disk.stored() == {"done.npy": b""}
    with (disk.folder / "done.npy").open("ab") as file:
        np.save(file, OLD)
    assert "done.npy" not in disk.stored()
    np.testing.assert_array_equal(np.load(disk.folder / "done/data.npy"), OLD)


def test_what_cannot_be_an_array_is_kept_as_a_file(disk):
    np.save(disk.folder / "settings.npy", {"sigma": 2})
    assert np.load(disk.folder / "settings.npy", allow_pickle=True).item() == {"sigma": 2}
    assert list(disk.stored()) == ["settings.npy"]


def test_programs_that_reopen_and_lock_their_files(disk):
    disk.add("raw", OLD)
    for number in range(3):
        with sqlite3.connect(disk.folder / "raw/cells.db") as database:
            database.execute("create table if not exists cells (n)")
            database.execute("insert into cells values (?)", [number])
        database.close()
    disk.remount()
    database = sqlite3.connect(disk.folder / "raw/cells.db")
    assert database.execute("select sum(n), count(n) from cells").fetchall() == [(3, 3)]
    database.close()


def test_lines_appended_by_many_at_once_are_all_there(disk):
    script = 'for n in $(seq 15); do echo "$2 $n" >> "$1"; done'
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda who: shell(f"set -e; {script}", disk.folder / "log", who), "abcd"))
    lines = disk.stored()["log"].decode().splitlines()
    assert sorted(lines) == sorted(f"{who} {n}" for who in "abcd" for n in range(1, 16))


def test_a_stored_file_leaves_no_spool_behind(disk):
    for number in range(5):
        (disk.folder / f"{number}.txt").write_text("x")
    assert eventually(lambda: not list(disk.mount.state_dir.glob("spill/*/save-*")))


def test_the_log_of_a_program_that_fails_is_stored(disk):
    assert shell('exec > "$1"; echo oops; exit 3', disk.folder / "run.log", check=False).returncode
    assert disk.stored() == {"run.log": b"oops\n"}


def test_a_saved_parquet_file_stays_a_file_and_no_part_of_a_table(mount, tmp_path):
    write(tmp_path / "table/part-0.parquet", {"n": [1]})
    (tmp_path / "plain").mkdir()
    mounted, frame = mount(tmp_path, "writable"), pd.DataFrame({"n": [2, 3]})
    for folder in ("plain", "table"):
        frame.to_parquet(mounted / folder / "cells.parquet")
        pd.testing.assert_frame_equal(pd.read_parquet(mounted / folder / "cells.parquet"), frame)
    assert pq.read_table(tmp_path / "table").to_pydict() == {"n": [1]}
    assert pq.read_table(tmp_path / "plain/cells.parquet").to_pydict() == {"n": [2, 3]}
    fails_with(errno.EISDIR, (mounted / "table/part-0.parquet").write_bytes, b"x")
    fails_with(errno.EACCES, (mounted / "table/part-1.parquet").write_bytes, b"x")
    (mounted / "plain/cells.parquet").unlink()
    assert os.listdir(mounted / "plain") == []
    (mounted / "plain").rmdir()
    assert os.listdir(tmp_path) == ["table"]


def test_metadata_and_chunks_cannot_be_replaced_or_shadowed(lab):
    lab.add("raw", OLD)
    (lab.folder / "mine.txt").write_text("x")
    before = lab.stored()
    for name in ("zarr.json", ".zarray", ".zattrs", "raw/zarr.json", "raw/.zarray", "raw/0.0.0"):
        fails_with(errno.EACCES, (lab.folder / name).write_text, "{}")
        fails_with(errno.EACCES, os.rename, lab.folder / "mine.txt", lab.folder / name)
    fails_with(errno.EACCES, os.makedirs, lab.folder / "raw/c/0")
    fails_with(errno.EACCES, os.mkdir, lab.folder / ".fsmount-files-v1")
    assert lab.stored() == before
    assert "zarr.json is a dataset's metadata" in str(lab.mount.status()["denied"])
    assert "zarr.json is a dataset's metadata" in lab.mount.log()


COPIERS = {
    "cp": lambda source, to: shell('cp -r "$1" "$2"', source, to, check=False).returncode,
    "mv": lambda source, to: shell('mv "$1" "$2"', source, to, check=False).returncode,
    "rsync": lambda source, to: shell('rsync -a "$1" "$2"', source, to, check=False).returncode,
    "copytree": lambda source, to: (
        (
            run_python(
                "import shutil, sys; shutil.copytree(*sys.argv[1:])", source, to / source.name
            )
        ).returncode
    ),
}


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize(("name", "version"), [("a.zarr", 3), ("a", 3), ("a", 2)])
def test_a_dataset_copied_file_by_file_leaves_nothing(disk, tmp_path, copier, name, version):
    create(tmp_path / name, "raw", OLD, chunks=(5, 20, 50), zarr_format=version)
    assert COPIERS[copier](tmp_path / name, disk.folder)
    disk.remount()
    assert disk.stored() == {}
    assert name not in os.listdir(disk.folder)
    np.testing.assert_array_equal(zarr.open_group(tmp_path / name)["raw"][...], OLD)


def test_a_script_that_then_tries_to_write_zarr_keeps_its_results(disk):
    (disk.folder / "out").mkdir()
    (disk.folder / "out/Results.csv").write_text("x")
    fails_with(errno.EACCES, (disk.folder / "out/zarr.json").write_text, "{}")
    assert disk.stored()["out/Results.csv"] == b"x"


def test_rm_rf_destroys_nothing_that_cannot_be_undone(mount, tmp_path):
    store = tmp_path / "store"
    create(store, "group/raw", OLD)
    write(store / "table/part-0.parquet", {"n": [1]})
    (store / "docs/old").mkdir(parents=True)
    (store / "docs/old/notes.txt").write_text("not saved through the mount")
    mounted = mount(store, "writable")
    np.save(mounted / "group/result.npy", OLD)
    (mounted / "group/raw/Results.csv").write_text("x")

    def objects():
        return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}

    before, earlier = objects(), len(fsmount("log", mounted.path).stdout.splitlines())
    assert shell('rm -rf "$1"/*', mounted.path, check=False).returncode == 1
    assert not (store / "docs").exists()
    assert not (store / "group/result").exists()
    np.testing.assert_array_equal(zarr.open_array(store / "group/raw")[...], OLD)
    for line in fsmount("log", mounted.path).stdout.splitlines()[:-earlier]:
        fsmount("undo", mounted.path, line.split()[0])
    assert objects() == before


def test_writable_new_spares_what_saves_did_not_make(mount, tmp_path):
    array = create(tmp_path, "raw", OLD)
    write(tmp_path / "table/part-0.parquet", {"n": [1]})
    full = mount(tmp_path, "writable")
    np.save(full / "raw/data.npy", OLD + 1)
    mounted = mount(tmp_path, "writable=new", state_dir=full.state_dir)
    assert fsmount("undo", mounted.path, check=False).returncode == 1
    fails_with(errno.EACCES, np.save, mounted / "raw/z_0/data.npy", OLD[0])
    fails_with(errno.EACCES, open, mounted / "raw/data.npy", "r+b")
    fails_with(errno.EACCES, (mounted / "table/append/n.csv").write_text, "n\n2\n")
    assert (mounted / "raw/data.npy").stat().st_mode & 0o777 == 0o444
    (mounted / "raw/Results.csv").write_text("x")
    np.save(mounted / "result.npy", OLD)
    np.save(mounted / "result/z_0/data.npy", OLD[1])
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "result")[0], OLD[1])
    shutil.rmtree(mounted / "result")
    fsmount("undo", mounted.path)
    eventually((mounted / "result/data.npy").exists)
    np.testing.assert_array_equal(array[...], OLD + 1)
