"""A small xarray group, as the tests of saved and appended NetCDF files use it."""

import shutil
import subprocess
import warnings

import numpy as np
import pandas as pd
import xarray

from fsmount import mount_table
from tests.support.needs import require


def weather(start="2020-01-01", steps=4, step="1D"):
    """With a packed variable, one of bytes, one that has no time, and bounds."""
    times, axes = pd.date_range(start, periods=steps, freq=step), ("time", "lat", "lon")
    rng, shape = np.random.default_rng(times[0].toordinal()), (steps, 3, 4)
    dataset = xarray.Dataset(
        {
            "tas": (axes, rng.integers(-80, 80, shape) / 4 + 273, {"units": "K", "note": "2 m"}),
            "pr": (axes, rng.random(shape).astype("f4")),
            "clouds": (axes, rng.integers(0, 100, shape).astype("u1")),
            "height": (axes[1:], np.arange(12.0).reshape(3, 4)),
            "time_bnds": (("time", "nv"), np.stack([times, times + pd.Timedelta(step)], 1)),
        },
        {
            "time": ("time", times, {"bounds": "time_bnds"}),
            "lat": ("lat", [10.0, 20, 30], {"units": "degrees_north"}),
            "lon": ("lon", np.array([0, 90, 180, 270], "f4"), {"units": "degrees_east"}),
        },
        {"title": "Weather", "run": {"seed": 1}},
    )
    dataset.tas[0, 0, 0] = np.nan
    dataset.tas.encoding = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 273.0}
    dataset.tas.encoding |= {"_FillValue": -32767}
    dataset.time.encoding = {"units": "days since 2020-01-01"}
    return dataset


def store_weather(store, version=3, dataset=None, **settings):
    dataset = weather() if dataset is None else dataset
    encoding = {
        name: array.encoding | {"chunks": [min(3, size or 3) for size in array.shape]}
        for name, array in dataset.variables.items()
    }
    with warnings.catch_warnings(action="ignore"):  # of consolidated metadata in v3
        dataset.to_zarr(store, zarr_format=version, encoding=encoding, **settings)


def stored(store, **settings):
    return xarray.open_zarr(store, chunks=None, **settings).load()


def run(*command, check=True, **settings):
    require(shutil.which(command[0]), command[0])
    result = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=120, **settings
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def refusal(folder):
    """The reason of the one save that was refused there."""
    (note,) = folder.glob("*.refused.txt")
    return note.read_text()


def undo(mountpoint):
    """As `fsmount undo` does, without a process of its own."""
    answer = mount_table.ask(mountpoint, f"undo/{mount_table.LAST_COMMIT}", is_command=True)
    assert "error" not in answer, answer
