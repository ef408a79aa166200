"""Random selections and reductions of groups and arrays, beside xarray's and CDO's own."""

import shutil
import subprocess

import numpy as np
import pytest
import xarray

from tests.support import climate
from tests.support.climate import AS_CFTIME, CALENDARS, open_netcdf
from tests.support.needs import IS_LONG, require
from tests.support.unmounted import Tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

FREQUENCIES = {"day": "D", "month": "MS", "year": "YS"}
METHODS = ("mean", "min", "max", "sum")


def pick(rng, items):
    return items[rng.integers(len(items))]


def spelled(rng, date):
    return date if rng.random() < 0.5 else date.replace("-", "")


def period(rng, dataset):
    first, last = np.sort(rng.choice(dataset.time.values, 2))
    start, end = (date.isoformat()[: pick(rng, [4, 7, 10])] for date in (first, last))
    if rng.random() < 0.4 and len(start) < 10:
        view, end = f"at_time_{spelled(rng, start)}", start
    else:
        view = f"at_time_{spelled(rng, start)}to{spelled(rng, end)}"
    wanted = dataset.sortby("time").sel(time=slice(start, end)).time
    return view, dataset.isel(time=dataset.time.isin(wanted))


def box(rng, dataset):
    middle = float(pick(rng, dataset.lon.values))
    west, east = middle - int(rng.integers(1, 85)), middle + int(rng.integers(1, 85))
    eastward = (dataset.lon.values - west) % 360
    order = np.argsort(eastward)
    order = order[eastward[order] <= east - west][:: dataset.attrs["direction"]]
    turn = pick(rng, [0, 360, -360])
    ends = pick(rng, [(west + turn, east + turn), (west % 360, east % 360), (east, west)])
    return f"at_lon_{ends[0]:.4f}to{ends[1]:.4f}", dataset.isel(lon=order)


def flip(rng, dataset):
    axis = pick(rng, list(dataset.dims))
    direction = dataset.attrs["direction"] * (-1 if axis == "lon" else 1)
    return f"flip_{axis}", dataset.isel({axis: slice(None, None, -1)}).assign_attrs(
        direction=direction
    )


def reduced(grouped, method):
    return grouped.sum(min_count=1) if method == "sum" else getattr(grouped, method)()


def calendar_bin(rng, dataset):
    word, method = pick(rng, list(FREQUENCIES)), pick(rng, METHODS)
    fields = list(FREQUENCIES)[list(FREQUENCIES).index(word) :]
    floor = {"month": 1, "day": 1, "hour": 0}
    floor = {field: value for field, value in floor.items() if field not in fields}
    starts = list(dict.fromkeys(date.replace(**floor) for date in dataset.time.values))
    timed = dataset.drop_vars("height").sortby("time")
    if word == "day":  # resampling is slow where most days are empty
        grouped = timed.groupby(timed.time.dt.floor("D").rename("time"))
    else:
        grouped = timed.resample(time=FREQUENCIES[word])
    result = reduced(grouped, method).sel(time=starts).assign(height=dataset.height)
    return f"bin_time_{word}_{method}", result.assign_attrs(dataset.attrs)


def space_bin(rng, dataset):
    factor, method = int(rng.integers(2, 4)), pick(rng, METHODS[:3])
    whole = dataset.assign_coords(lon=np.unwrap(dataset.lon.values, period=360))
    blocks = whole.coarsen(lat=factor, lon=factor, boundary="pad")
    return f"bin_{factor}_{method}", reduced(blocks, method).assign_attrs(dataset.attrs)


def projection(rng, dataset):
    axis, method = pick(rng, ["time", "lat"]), pick(rng, METHODS)
    options = {"min_count": 1} if method == "sum" else {}
    result = dataset.map(lambda a: getattr(a, method)(axis, **options) if axis in a.dims else a)
    return f"project_{axis}_{method}", result


def assert_alike(found, expected, message, tolerance):
    assert found.dims == expected.dims, message
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=tolerance, err_msg=message)
    for axis in found.dims:
        ours, theirs = found[axis].values, expected[axis].values
        if axis == "time":
            assert [*map(str, ours)] == [*map(str, theirs)], message
        else:
            assert np.abs((ours - theirs + 180) % 360 - 180).max() < 1e-3, message


@pytest.mark.parametrize("seed", range(60 if IS_LONG else 3))
def test_chains_of_views_equal_xarrays(engine, tmp_path, seed):
    rng = np.random.default_rng(seed)
    climate.write(climate.random_dataset(rng, CALENDARS[seed % len(CALENDARS)]), tmp_path, rng)
    stored = xarray.open_zarr(tmp_path, chunks=None, **AS_CFTIME).load().assign_attrs(direction=1)
    tree = Tree(tmp_path, engine)
    for _ in range(4):
        steps = [pick(rng, [period, box, flip, calendar_bin]) for _ in range(rng.integers(1, 4))]
        views, expected = [], stored
        for step in steps + pick(rng, [[], [space_bin], [projection]]):
            view, expected = step(rng, expected)
            views.append(view)
        # Each mean of packed integers is rounded, and their sum cannot be unpacked.
        stays_packed = rng.random() < 0.5 and not any(view.endswith("_sum") for view in views)
        path = "/".join(views if stays_packed else ["unpack", *views])
        tolerance = 0.0051 * len(views) if stays_packed else 1e-4
        found = open_netcdf(tree.read(f"{path}/dataset.nc"), **AS_CFTIME)
        for name in expected.data_vars:
            assert_alike(found[name], expected[name], path, tolerance)
        alone = open_netcdf(tree.read(f"tas/{path}/data.nc"), **AS_CFTIME)
        assert_alike(alone["data"], found["tas"], path, tolerance=0)


def cdo_operations(rng, dataset):
    """Pairs of views and the operators that do the same."""
    west = int(rng.integers(-180, 360)) + 0.25
    east = west + int(rng.integers(40, 170))
    first, last = (date.isoformat()[:10] for date in np.sort(rng.choice(dataset.time.values, 2)))
    year = pick(rng, dataset.time.values).year
    selections = [
        (f"at_lon_{west}to{east}/at_lat_-45to50", f"-sellonlatbox,{west},{east},-45,50"),
        (f"at_lon_{west % 360}to{east % 360}", f"-sellonlatbox,{west % 360},{east % 360},-90,90"),
        (f"at_time_{first}to{last}", f"-seldate,{first},{last}T23:59:59"),
        (f"at_time_{year}", f"-selyear,{year}"),
    ]
    method = pick(rng, METHODS)
    reductions = [
        (f"bin_time_day_{method}", f"-day{method}"),
        (f"bin_time_month_{method}", f"-mon{method}"),
        (f"bin_time_year_{method}", f"-year{method}"),
        (f"project_time_{method}", f"-tim{method}"),
    ]
    for number, (view, operator) in enumerate(selections):
        reduction = reductions[(number + year) % len(reductions)]
        yield f"{view}/unpack/{reduction[0]}", [reduction[1], operator]


def run_cdo(operators, source, target):
    command = ["cdo", "-s", "-b", "F64", *operators, source, target]
    subprocess.run(command, check=True, timeout=60)
    return open_netcdf(target.read_bytes(), **AS_CFTIME)


@pytest.mark.parametrize("seed", range(20 if IS_LONG else 1))
def test_views_equal_cdos_operators(engine, tmp_path, seed):
    require(shutil.which("cdo"), "cdo")
    rng = np.random.default_rng(1000 + seed)
    calendars = [calendar for calendar in CALENDARS if calendar != "julian"]  # CDO has no such
    store, whole, view_file, result = (tmp_path / name for name in ("s", "a.nc", "b.nc", "c.nc"))
    climate.write(climate.random_dataset(rng, calendars[(seed + 1) % len(calendars)]), store, rng)
    tree = Tree(store, engine)
    whole.write_bytes(tree.read("dataset.nc"))
    for path, operators in cdo_operations(rng, open_netcdf(whole.read_bytes(), **AS_CFTIME)):
        expected = run_cdo(operators, whole, result)
        view_file.write_bytes(tree.read(f"vars_tas+pr/{path}/dataset.nc"))
        found = run_cdo(["copy"], view_file, result)
        for name in ("tas", "pr"):
            ours, theirs = found[name].squeeze(), expected[name].squeeze()
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, err_msg=path)
        assert ((found.lon.values - expected.lon.values) % 360 == 0).all(), path
        if length := {"day": 10, "mon": 7, "yea": 4}.get(operators[0][1:4]):
            ours, theirs = ([str(t)[:length] for t in d.time.values] for d in (found, expected))
            assert ours == theirs, path
