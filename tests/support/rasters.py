"""Rasters whose values are their own coordinates, so that any reader shows where it puts them."""

import contextlib
import warnings

import numpy as np
import rasterio
import rioxarray
import xarray as xr
import zarr
from rasterio import Affine

UTM = Affine(30, 0, 500_000, 0, -30, 4_600_030)
HEIGHT, WIDTH = 13, 24


def centres(transform, height=HEIGHT, width=WIDTH):
    return transform @ np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)


def own_coordinates(transform, *, degrees=False):
    """Three bands. A longitude is a cosine and a sine, whose means are right across the seam."""
    x, y = centres(transform)
    return np.stack([np.cos(np.radians(x)), np.sin(np.radians(x)), y] if degrees else [x, 0 * x, y])


def raster(transform=UTM, crs="EPSG:32633", values=None):
    """As rioxarray opens a GeoTIFF."""
    values = own_coordinates(transform) if values is None else values
    with opened(as_geotiff(values, transform, crs)) as file:
        return rioxarray.open_rasterio(file).load()


def in_degrees(transform, dtype="f8"):
    x, y = centres(transform)
    lat = "lat", y[:, 0].astype(dtype), {"units": "degrees_north"}
    lon = "lon", x[0].astype(dtype), {"units": "degrees_east"}
    values = own_coordinates(transform, degrees=True)
    return xr.DataArray(values, {"lat": lat, "lon": lon}, ("band", "lat", "lon"))


def store(path, array, **settings):
    with warnings.catch_warnings(action="ignore"):
        array.to_dataset(name="v").to_zarr(path, consolidated=False, **settings)


def store_with(path, transform, own, group=None):
    """With attributes alone, and no coordinates."""
    names = {"dimension_names": ("band", "y", "x"), "attributes": own}
    zarr.create_group(path, attributes=group).create_array(
        "v", data=own_coordinates(transform), **names
    )


def as_geotiff(values, transform=UTM, crs="EPSG:32633", scales=None, descriptions=None, **profile):
    count, height, width = values.shape
    shape = {"count": count, "height": height, "width": width, "dtype": values.dtype}
    with rasterio.MemoryFile() as memory:
        with memory.open(driver="GTiff", transform=transform, crs=crs, **shape, **profile) as file:
            file.scales = scales or file.scales
            file.descriptions = descriptions or file.descriptions
            file.write(values)
        return memory.read()


@contextlib.contextmanager
def opened(data):
    with rasterio.MemoryFile(data) as memory, memory.open() as file:
        yield file


def misplacement(file, *, degrees=False):
    """How far GDAL puts each pixel's centre from where its values say, in pixels."""
    first, second, y = file.read()
    x = np.degrees(np.arctan2(second, first)) if degrees else first
    placed_x, _ = centres(file.transform, *y.shape)
    x = x + 360 * np.round((placed_x - x) / 360) * degrees
    columns, rows = ~file.transform @ (x, y)
    own = centres(Affine.identity(), *y.shape)
    return np.maximum(abs(columns - own[0]), abs(rows - own[1]))
