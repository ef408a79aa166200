"""Small climate datasets, as xarray writes them."""

import warnings

import numpy as np
import xarray

import fsmount

PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}
COARSELY_PACKED = {"dtype": "int16", "scale_factor": 0.5, "add_offset": 200.0, "_FillValue": -1}


def weather(
    start="2020-01-30", days=3, lat=(10, 20), lon=(0, 90, 180), seed=0, calendar="standard"
):
    """Whole kelvins, which every packing here holds exactly. The first is missing."""
    edges = xarray.date_range(start, periods=days + 1, calendar=calendar)
    values = np.random.default_rng(seed).integers(260, 300, (days, len(lat), len(lon))) * 1.0
    values[0, 0, 0] = np.nan
    return xarray.Dataset(
        {
            "t": (("time", "lat", "lon"), values, {"units": "K"}),
            "time_bnds": (("time", "ends"), np.stack([edges[:-1], edges[1:]], 1)),
        },
        {
            "time": ("time", edges[:-1], {"bounds": "time_bnds"}),
            "lat": ("lat", np.array(lat, float), {"units": "degrees_north"}),
            "lon": ("lon", np.array(lon, float), {"units": "degrees_east"}),
            "height": ((), 2.0, {"units": "m"}),
        },
    )


def stored(path, dataset, zarr_format=3, **encoding):
    """Written by xarray, and opened by fsmount for writing."""
    with warnings.catch_warnings(action="ignore"):
        dataset.to_zarr(path, encoding=encoding, zarr_format=zarr_format, consolidated=False)
    return fsmount.open(path, writable=True)


def reread(path, **options):
    with warnings.catch_warnings(action="ignore"):
        return xarray.open_zarr(path, consolidated=False, chunks=None, **options).load()
