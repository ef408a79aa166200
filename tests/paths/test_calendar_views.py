"""Periods and calendar bins on the time coordinates that people store."""

import shutil
import subprocess

import cftime
import numpy as np
import pytest
import xarray
import zarr

from fsmount.store.conventions.cf_times import Timeline
from fsmount.store.errors import ViewError
from tests.support.climate import AS_CFTIME, CALENDARS, open_netcdf
from tests.support.needs import require
from tests.support.unmounted import Tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def series(tmp_path, engine):
    """A variable `v` that holds its positions."""

    def make(counts, **attributes):
        group, named = zarr.create_group(tmp_path / "s"), {"dimension_names": ["time"]}
        group.create_array("time", data=np.asarray(counts), attributes=attributes, **named)
        group.create_array("v", data=np.arange(len(counts), dtype="f8"), **named)
        return Tree(tmp_path / "s", engine)

    return make


def test_spellings_of_periods_and_their_ranges(series):
    tree = series(np.arange(0, 800 * 24, 12), units="hours since 2019-12-01")
    times = xarray.DataArray(
        np.arange(1600), {"t": xarray.date_range("2019-12", None, 1600, "12h")}
    )
    for views, wanted in {
        "2020": "2020",
        "202002 2020-02 2020-02-2020-03 202002-202003": "2020-02",
        "2020-02-29 20200229": "2020-02-29",
        "2020-02-29T12 20200229T1200 2020-02-29T12:00:00.0": "2020-02-29T12",
        "2020-2021 2020to2020 2020-01to2020 2020to2020-12 2020-12-2019-12-31": slice(
            "2020", "2020"
        ),
        "2020-02-28to2020-03 2020-03to20200228": slice("2020-02-28", "2020-03"),
        "2021- 2021to2030": slice("2021", None),
        "2019+2020-01": slice("2019", "2020-01"),
    }.items():
        for view in views.split():
            assert tree.load(f"v/at_time_{view}").tolist() == times.sel(t=wanted).values.tolist()


def test_a_month_keeps_the_axis_and_a_single_day_drops_it(series):
    tree = series([0, 31, 60], units="days since 2020-01-01")
    assert tree.load("v/at_time_2020-02").tolist() == [1]
    assert tree.load("v/at_time_2020-02-01").tolist() == 1


@pytest.mark.parametrize(
    ("view", "cause"),
    [
        ("at_time_1999", "runs from 2020-01-01 to 2020-02-30T12:00:00"),
        ("at_time_2020-01-31", "no 2020-01-31 in the 360_day calendar"),
        ("at_time_2020-13", "no 2020-13 in the"),
        ("at_time_15", r"no year \(2017\), month"),
        ("time_2020-02-01", "start with at_time_"),
        ("bin_time_week", "bin_time_month"),
        ("bin_time2_sum", "only calendar bins"),
    ],
)
def test_refusals_give_dates_and_the_next_step(series, view, cause):
    with pytest.raises(ViewError, match=cause):
        series([0, 59.5], units="days since 2020-01-01", calendar="360_day").node(view)


@pytest.mark.parametrize(
    "attributes",
    [{}, {"units": "days since the flood"}, {"units": "days since 1-1-1", "calendar": "none"}],
)
def test_what_is_no_date_has_no_calendar_bins(series, attributes):
    with pytest.raises(ViewError, match=r"bin_time24|by index"):
        series([0, 1], **attributes).node("v/bin_time_month")


@pytest.mark.parametrize("calendar", CALENDARS)
@pytest.mark.parametrize(
    "units",
    [
        "hours since 1-1-1 00:00:0.0",
        "days since 1582-10-01T06:30Z",
        "s since 1992-10-8 15:15 -06:00",
    ],
)
def test_dates_equal_cftimes(units, calendar):
    timeline, counts = Timeline(units, calendar), np.random.default_rng(0).integers(0, 10**6, 20)
    dates = cftime.num2date(counts, units, calendar)
    spans, which = timeline.periods_holding(counts, "month")
    for count, date, (start, end) in zip(counts, dates, spans[which], strict=True):
        assert timeline.spell(count) == date.isoformat().removesuffix("T00:00:00")
        assert timeline.period(date.isoformat())[0] == count
        assert start <= count < end
        assert [*map(float, timeline.period(date.isoformat()[:7]))] == pytest.approx([start, end])


def test_months_since_counts_calendar_months_as_cdo_does(series, tmp_path):
    require(shutil.which("cdo"), "cdo")
    tree = series(np.arange(-3, 27, 0.5), units="months since 1960-01-01", calendar="standard")
    (whole := tmp_path / "all.nc").write_bytes(tree.read("dataset.nc"))
    for view, operators in {
        "at_time_1960-02": ["-selmon,2", "-selyear,1960"],
        "at_time_1961-02-15to1961-03-15": ["-seldate,1961-02-15,1961-03-15T23:59:59"],
        "bin_time_year": ["-yearmean"],
    }.items():
        found = subprocess.check_output(["cdo", "-s", "output", *operators, whole], timeout=60)
        assert tree.load(f"{view}/v").tolist() == [*map(float, found.split())]
    assert tree.load("bin_time_year/time").tolist() == [-12, 0, 12, 24]


@pytest.mark.parametrize("unit", ["D", "ns"])
def test_numpy_dates_that_are_missing_or_out_of_order(series, unit):
    days = ["2020-03-02", "1969-12-31", "NaT", "2020-03-31", "1969-12-01"]
    tree = series(np.array(days, f"M8[{unit}]"))
    assert tree.load("bin_time_month_sum/v").tolist() == [5, 3]
    starts = tree.load("bin_time_month/time").astype("M8[D]").astype(str)
    assert starts.tolist() == ["1969-12-01", "2020-03-01"]
    assert tree.load("v/bin_time_year_max/at_time_1969").tolist() == [4]


def test_a_bin_starts_its_period_and_has_it_as_bounds(series):
    tree = series(np.int32([20, 30, 31, 95]), units="days since 2021-01-01 12:00")
    found = open_netcdf(tree.read("v/bin_time_month_max/data.nc"), **AS_CFTIME)
    assert found["data"].values.tolist() == [1, 2, 3]
    assert found["data"].cell_methods == "time: maximum"
    assert [[str(end)[5:13] for end in ends] for ends in found.time_bnds.values] == [
        ["01-01 00", "02-01 00"],
        ["02-01 00", "03-01 00"],
        ["04-01 00", "05-01 00"],
    ]
    assert (found.time == found.time_bnds[:, 0]).all()
