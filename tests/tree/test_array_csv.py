"""An array's data.csv, as pandas reads it, beside xarray's own tables."""

import io
import json
import os

import numpy as np
import pandas as pd
import pytest
import xarray
import zarr

import fsmount
from fsmount.errors import NoSuchPathError
from fsmount.paths.shelf import INSIDE
from fsmount.store.errors import ConflictError
from tests.support.labelled import PACKED, reread, stored, weather
from tests.support.unmounted import Tree, create_array, new_engine, noise, write_array


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("csv") / "a.zarr"
    stored(path, weather(), t=PACKED)
    return path


def test_a_series_has_its_dates_and_scalar_coordinates(path, engine):
    text = Tree(path, engine).read("t/at_lat_10/at_lon_0/data.csv", step=7)
    assert text.splitlines()[:2] == [b"time,height,lat,lon,t", b"2020-01-30,2,10,0,"]
    found = pd.read_csv(io.BytesIO(text), index_col=0, parse_dates=True)
    expected = reread(path).t.sel(lat=10, lon=0).to_dataframe()
    pd.testing.assert_frame_equal(
        found,
        expected,
        check_dtype=False,
        check_index_type=False,
        check_like=True,
        check_freq=False,
    )


def test_two_axes_are_rows_and_columns(path, engine):
    found = pd.read_csv(
        io.BytesIO(Tree(path, engine).read("t/lon_0/transpose_lat+time/data.csv")), index_col=0
    )
    expected = reread(path).t.isel(lon=0).T.to_pandas()
    np.testing.assert_allclose(found, expected)
    assert (found.index.name, [*found.index]) == ("lat", [*expected.index])
    assert [*pd.to_datetime(found.columns)] == [*expected.columns]


@pytest.mark.parametrize(
    ("attributes", "counts", "expected"),
    [
        (
            {"units": "days since 2000-02-29", "calendar": "360_day"},
            [1, 2],
            ["2000-02-30", "2000-03-01"],
        ),
        (
            {"units": "days since 1582-10-04"},
            [0, 1.5],
            ["1582-10-04 00:00:00", "1582-10-15 12:00:00"],
        ),
        (
            {"units": "days since 2020-01-01"},
            [0, 1 / 24],
            ["2020-01-01 00:00:00", "2020-01-01 01:00:00"],
        ),
        ({"units": "months since 1960-01-01"}, [1, 14], ["1960-02-01", "1961-03-01"]),
        (
            {"units": "ms since 0001-01-01", "calendar": "noleap"},
            [0, 5],
            ["0001-01-01 00:00:00.000", "0001-01-01 00:00:00.005"],
        ),
        (
            {"units": "nanoseconds since 1970-01-01"},
            [-(2**63), 1_700_000_000_000_000_001],
            ["", "2023-11-14 22:13:20.000000001"],
        ),
    ],
)
def test_dates_are_those_of_the_calendar(tmp_path, engine, attributes, counts, expected):
    stored(
        tmp_path, xarray.Dataset({"v": ("time", [1, 2])}, {"time": ("time", counts, attributes)})
    )
    text = Tree(tmp_path, engine).read("v/data.csv")
    assert [*pd.read_csv(io.BytesIO(text), keep_default_na=False).time] == expected


def test_text_stays_text_and_integers_stay_whole(tmp_path, engine):
    names = np.array(["007", 'a,"b"\nç', "=1+1"], object)
    values = ("the, id", np.array([2**62 + 1, -1, 3]), {"missing_value": -1})
    stored(tmp_path, xarray.Dataset({"v": values}, {"the, id": names}))
    tree = Tree(tmp_path, engine)
    expected = f'"the, id",v\n"007",{2**62 + 1}\n"a,""b""\nç",\n"=1+1",3\n'
    assert tree.read("v/data.csv").decode() == expected
    assert b'"\'=1+1"' in tree.read("v/data.excel.csv")


def test_looking_fetches_nothing_and_limits_name_a_view(tmp_path, engine):
    create_array(tmp_path, (4, 2000, 20_000), "uint8", (4, 2000, 20_000))
    (tmp_path / "c/0/0").mkdir(parents=True)
    (tmp_path / "c/0/0/0").write_bytes(b"no chunk")
    tree = Tree(tmp_path, engine)
    assert "data.csv" not in dict(tree.node("z_0/y_0").entries())
    assert "data.csv" in json.loads(tree.read("z_0/y_0/info.json"))["unlisted"]
    assert (
        "limit of 16,384"
        in json.loads(tree.read("z_0/info.json"))["not_offered"]["data.csv"]["reason"]
    )
    with pytest.raises(NoSuchPathError, match=r"two axes.*try z_0/x_0-16384/y_0-1024/data.csv"):
        tree.node("data.csv")


def test_a_file_larger_than_memory_is_whole_or_fails(tmp_path):
    values = write_array(tmp_path / "a", noise((3000, 400), "int32") * 10**6, (500, 400))
    with new_engine(tmp_path / "state", memory=8 << 20) as engine:
        tree = Tree(tmp_path / "a", engine)
        found = pd.read_csv(io.BytesIO(tree.read("data.csv", step=1 << 20)), index_col=0)
        np.testing.assert_array_equal(found, values)
        content = tree.node("data.csv").content()
        zarr.open_array(tmp_path / "a", mode="r+")[...] = values[::-1]
        engine.expire_all()
        with pytest.raises(ConflictError, match="open the file again"):
            content.read(0, content.size, wait=True)


@pytest.mark.parametrize("options", [(), ("writable",)])
def test_a_mount_follows_changes_and_keeps_a_stored_file(tmp_path, mount, options):
    for name in ("a", "b"):
        fsmount.create(tmp_path / name, 2, "int16")[...] = 1
    (tmp_path / "b" / INSIDE).mkdir()
    (tmp_path / "b" / INSIDE / "data.csv").write_text("mine\n")
    mounted = mount(tmp_path, *options)
    assert (mounted / "a/data.csv").read_text() == "x,a\n0,1\n1,1\n"
    assert "data.csv" in (mounted / "README.txt").read_text()
    zarr.open_array(tmp_path / "a", mode="r+")[0] = 1234
    assert (mounted / "a/data.csv").read_text() == "x,a\n0,1234\n1,1\n"
    assert (mounted / "a/data.csv").stat().st_size == 15
    assert (mounted / "b/data.csv").read_text() == "mine\n"
    assert "data.csv" in os.listdir(mounted / "b")
    if options:
        with pytest.raises(PermissionError):
            (mounted / "a/data.csv").write_text("x,a\n0,7\n1,7\n")
        (mounted / "b/data.csv").rename(mounted / "b/mine.csv")
        assert (mounted / "b/data.csv").read_text() == "x,b\n0,1\n1,1\n"


def test_forecast_steps_are_durations(engine, tmp_path):
    steps = pd.to_timedelta(["0h", "6h", "36h"])
    xarray.Dataset({"v": ("step", [1, 2, 3])}, {"step": steps}).to_zarr(tmp_path / "g")
    found = pd.read_csv(io.BytesIO(Tree(tmp_path / "g", engine).read("v/data.csv")))
    assert pd.to_timedelta(found.step).tolist() == steps.tolist()
