"""Random gridded datasets as xarray writes them, for comparing views with xarray's and CDO's."""

import tempfile

import numpy as np
import xarray

CALENDARS = ("standard", "360_day", "noleap", "julian", "all_leap", "proleptic_gregorian")
AS_CFTIME = {"decode_times": xarray.coders.CFDatetimeCoder(use_cftime=True)}


def random_dataset(rng, calendar):
    """A global grid with a packed variable, one that has a fill value and one with no time."""
    step = rng.choice([15, 22.5, 30])
    lon = rng.choice([0, -180, step / 2, step / 2 - 180]) + np.arange(0, 360, step)
    lat = np.linspace(-60, 60, rng.integers(4, 8))[:: rng.choice([1, -1])]
    hours = np.cumsum(rng.choice([6, 18, 24 * 5, 24 * 19], 90))
    shape = (len(hours), len(lat), len(lon))

    def field(mean):
        return np.where(rng.random(shape) < 0.1, np.nan, rng.normal(mean, 5, shape))

    unit, counts = [("hours", hours), ("days", hours / 24), ("seconds", hours * 3600.0)][
        rng.integers(3)
    ]
    since = f"{unit} since 1999-{rng.integers(1, 13):02}-{rng.integers(1, 29):02} 06:00:00"
    axes = ("time", "lat", "lon")
    dataset = xarray.Dataset(
        {
            "tas": (axes, field(280), {"units": "K"}),
            "pr": (axes, field(20).astype("f4")),
            "height": (axes[1:], rng.random(shape[1:])),
        },
        {
            "time": ("time", counts, {"units": since, "calendar": calendar}),
            "lat": ("lat", lat, {"units": "degrees_north"}),
            "lon": ("lon", lon.astype(rng.choice(["f4", "f8"])), {"units": "degrees_east"}),
        },
    )
    dataset.tas.encoding = {
        "dtype": "i2",
        "scale_factor": 0.01,
        "add_offset": 273.0,
        "_FillValue": -32767,
    }
    dataset.pr.encoding = {"_FillValue": 1e20}
    return dataset


def write(dataset, path, rng):
    chunks = {name: int(rng.integers(size // 2, size + 1)) for name, size in dataset.sizes.items()}
    encoding = {
        name: array.encoding | {"chunks": [chunks[axis] for axis in array.dims]}
        for name, array in dataset.data_vars.items()
    }
    dataset.to_zarr(path, mode="w", zarr_format=int(rng.choice([2, 3])), encoding=encoding)


def open_netcdf(content, **decoding):
    """From a file, as in memory the library fails on one that is little more than its header."""
    with tempfile.NamedTemporaryFile(suffix=".nc", buffering=0) as file:
        file.write(content)
        return xarray.load_dataset(file.name, engine="netcdf4", **decoding)
