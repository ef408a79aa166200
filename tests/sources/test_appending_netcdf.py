"""NetCDF files copied into an xarray group's append/. xarray reads the store."""

import concurrent.futures
import contextlib
import itertools
import os
import shutil

import numpy as np
import pyproj
import pytest
import xarray
from xarray.testing import assert_equal, assert_identical

from tests.support.needs import IS_LONG, long_only
from tests.support.repositories import Repository
from tests.support.saving import commits, eventually
from tests.support.weather import refusal, run, store_weather, stored, undo, weather

_numbers = itertools.count()


def joined(*parts):
    return xarray.concat(parts, "time", data_vars="minimal")


@pytest.fixture(scope="module")
def served(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    return root, module_mount(root, "writable", "ttl=0")


@pytest.fixture
def make(served):
    """Gives a new group's store, and its folder in the mount."""

    def make(dataset=None, version=3):
        store_weather(served[0] / (name := f"g{next(_numbers)}"), version, dataset)
        return served[0] / name, served[1] / name

    return make


@pytest.fixture
def as_file(tmp_path):
    def as_file(dataset, units="hours since 1990-06-01 12:00", **settings):
        dataset = dataset.drop_encoding().drop_attrs(deep=False)
        dataset.time.encoding = {"units": units, "dtype": "f8"}
        dataset.to_netcdf(path := tmp_path / f"{next(_numbers)}.nc", **settings)
        return path

    return as_file


PLACES = [("disk", 2), ("minio", 3), ("icechunk", 3)] + [("disk", 3), ("minio", 2)] * IS_LONG


@pytest.mark.parametrize(("where", "version"), PLACES)
def test_steps_are_appended_once_and_can_be_undone(
    request, served, make, mount, as_file, tmp_path, where, version
):
    if where == "disk":
        (store, folder), mounted = make(version=version), served[1]
    elif where == "minio":
        bucket = request.getfixturevalue("bucket")
        store_weather(store := bucket.zarr_store(), version)
        folder = (mounted := mount(bucket.url, bucket.options, "writable")).path
    else:
        with (repository := Repository(tmp_path / "repo")).change() as session:
            store_weather(session, consolidated=False)
        folder = (mounted := mount(repository.url, repository.options, "writable")).path

    def check(expected):
        if where == "icechunk":
            found = [
                stored(repository.repository.readonly_session("main").store, consolidated=False)
            ]
        else:
            found = [stored(store, consolidated=each) for each in (True, False)]
        for each in found:
            assert_identical(each, expected)
        assert_equal(xarray.load_dataset(folder / "dataset.nc"), expected)

    assert "append" in os.listdir(folder)
    first, second = weather("2020-01-05", 3), weather("2020-02-01", 1)
    second.pr[...] = np.nan  # in a copy, that is no sign of an unfinished file
    before, file = commits(mounted)["committed"], as_file(first)
    for _ in range(2):
        shutil.copy(file, folder / "append")
    check(joined(weather(), first))
    assert commits(mounted)["committed"] == before + 1
    assert os.listdir(folder / "append") == []
    shutil.copy(as_file(second.isel(time=0, lat=[2, 1, 0]), engine="scipy"), folder / "append")
    check(joined(weather(), first, second))
    undo(mounted.path)
    check(joined(weather(), first))


@long_only
def test_programs_save_straight_into_the_folder(make, as_file):
    store, folder = make()
    parts = [weather(f"2020-0{month}-01", 2) for month in (2, 3, 4, 5)]
    parts[0].drop_attrs(deep=False).to_netcdf(folder / "append/a.nc")
    run("cdo", "-s", "copy", as_file(parts[1]), folder / "append/b.nc")
    run("ncks", as_file(parts[2]), folder / "append/c.nc")
    run("rsync", "-a", as_file(parts[3]), folder / "append")
    assert_identical(stored(store), joined(weather(), *parts))


LATER = weather("2020-01-05", 2)


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (weather("2020-01-04", 2), "starts at 2020-01-04, which is not after the group's last"),
        (weather("2020-01-02", 2), "has these times already, with other values"),
        (LATER.isel(time=[1, 0]), "2020-01-05 follows 2020-01-06"),
        (weather("2020-01-05T06", 2), "2020-01-05T06:00:00 does not fit int64"),
        (LATER.assign_coords(lat=LATER.lat + 1), "its lat differs"),
        (LATER.isel(lon=[0, 1]), "(lon 2) instead of (lon 4)"),
        (LATER.drop_vars("pr"), "it lacks the variables pr"),
        (LATER.assign(more=LATER.pr), "variables that the group lacks: more"),
        (LATER.assign(height=LATER.height + 1), "its height differs"),
        (LATER.assign(tas=LATER.tas.assign_attrs(units="degC")), "the other in 'degC'"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(make, as_file, dataset, cause):
    store, folder = make()
    with pytest.raises(OSError, match="Input/output"):
        shutil.copyfile(as_file(dataset), folder / "append/new.nc")
    assert cause in refusal(folder / "append")
    assert_identical(stored(store, consolidated=False), weather())


def test_a_time_that_float32_would_move_is_refused(make, as_file):
    dataset = weather().drop_vars("time_bnds")
    dataset.time.attrs, dataset.time.encoding = (
        {},
        {"units": "days since 1900-01-01", "dtype": "f4"},
    )
    _, folder = make(dataset)
    with pytest.raises(OSError, match="Input/output"):
        shutil.copy(as_file(weather("2020-01-05T01", 1).drop_vars("time_bnds")), folder / "append")
    assert "2020-01-05T01:00:00 cannot be stated exactly" in refusal(folder / "append")


def test_a_group_with_no_steps_yet_takes_its_first_but_not_in_another_crs(make, as_file):
    def placed(dataset, code):
        return dataset.assign(crs=((), 0, pyproj.CRS(code).to_cf()))

    store, folder = make(placed(weather().isel(time=slice(0)), 4326))
    with pytest.raises(OSError, match="Input/output"):
        shutil.copy(as_file(placed(weather(), 4230)), folder / "append")
    assert "the CRS in its crs differs" in refusal(folder / "append")
    shutil.copy(as_file(placed(weather(), 4326)), folder / "append")
    assert_identical(stored(store), placed(weather(), 4326))


def race(store, folders, as_file):
    """Whichever come too late are refused and kept. All others are there, whole."""
    parts = [weather(f"2020-{month:02}-01", 2) for month in range(2, 2 + len(folders))]

    def append(file, folder):
        with contextlib.suppress(OSError):
            return shutil.copy(file, folder / "append")

    with concurrent.futures.ThreadPoolExecutor(len(parts)) as pool:
        results = list(pool.map(append, list(map(as_file, parts)), folders))
    assert results[-1]
    assert_identical(stored(store), joined(weather(), *itertools.compress(parts, results)))
    notes = [n for folder in {*folders} for n in (folder / "append").glob("*.refused.txt")]
    assert ["is not after" in note.read_text() for note in notes] == [True] * results.count(None)


def test_racing_appends_lose_nothing(make, mount, as_file):
    store, folder = make()
    race(store, [folder, mount(store, "writable").path] * 2, as_file)


@long_only
@pytest.mark.parametrize("attempt", range(3))
def test_racing_appends_to_a_bucket_lose_nothing(bucket, mount, as_file, attempt):
    store_weather(bucket.zarr_store())
    folders = [mount(bucket.url, bucket.options, "writable").path for _ in range(2)]
    race(bucket.zarr_store(), folders * 3, as_file)


@long_only
def test_an_append_that_is_cut_off_is_finished_by_the_next_mount(mount, as_file, tmp_path):
    store_weather(store := tmp_path / "store")
    first, later = mount(store, "writable"), weather("2021-01-01", 1500)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(shutil.copy, as_file(later), first / "append")
        eventually((store / ".fsmount-claim").exists)
        first.kill()
    assert_identical(stored(store), weather())
    mount(store, "writable", state_dir=first.state_dir)
    assert_identical(stored(store), joined(weather(), later))
    assert not (store / ".fsmount-claim").exists()


def test_a_variable_named_append_still_opens(make):
    _, folder = make(weather().rename(pr="append"))
    np.testing.assert_array_equal(np.load(folder / "append/data.npy"), weather().pr)
    assert os.listdir(folder).count("append") == 1


def test_only_a_group_with_times_has_the_folder(make):
    _, folder = make(weather()[["height"]])
    assert not (folder / "append").exists()
    assert not (make()[1] / "lat_0/append").exists()
