"""Where rioxarray finds the rasters that Python views, joins and assigns."""

import numpy as np
import pytest
import rioxarray  # noqa: F401 - gives arrays `rio`
import xarray

import fsmount
from tests.support.labelled import stored


def raster(x, crs="EPSG:32633"):
    coordinates = {"y": [4600015.0, 4599985.0], "x": x}
    values = np.add.outer([0, 1], x)
    return xarray.DataArray(values, coordinates, ("y", "x"), "v").rio.write_crs(crs).to_dataset()


def test_rasters_keep_their_place_or_are_refused(tmp_path):
    west, east = (stored(tmp_path / str(x), raster([x, x + 30.0]))["v"] for x in (500015, 500075))
    joined = fsmount.concat([west, east[::-1]], "x").to_xarray()
    assert joined.rio.crs.to_epsg() == 32633
    assert joined.rio.transform()[:6] == (30, 0, 500000, 0, -30, 4600030)
    np.testing.assert_array_equal(joined, np.add.outer([0, 1], joined.x.values))
    other = stored(tmp_path / "other", raster([500075.0, 500105.0], "EPSG:32634"))["v"]
    with pytest.raises(fsmount.UsageError, match="reference systems differ"):
        fsmount.concat([west, other], "x")


def test_rioxarray_finds_where_a_view_lies(tmp_path):
    coordinates = {"y": 4600015 - 30.0 * np.arange(6), "x": 500015 + 30.0 * np.arange(8)}
    raster = xarray.DataArray(np.ones((6, 8)), coordinates, ("y", "x"), "v").rio.write_crs(32633)
    stored(tmp_path / "a", raster.rio.write_transform().to_dataset())
    attributes = {"proj:code": "EPSG:32633", "spatial:transform": [30, 0, 500000, 0, -30, 4600030]}
    fsmount.create(tmp_path / "geozarr", (6, 8), "u1", attributes=attributes)
    view = "x_0-8_step2/y_0-6_step2"
    for found in (
        fsmount.open(tmp_path / "a", view).to_xarray().v,
        fsmount.open(tmp_path / "a", f"v/{view}").to_xarray(),
        fsmount.open(tmp_path / "geozarr", view).to_xarray(),
    ):
        assert found.rio.crs.to_epsg() == 32633
        assert found.rio.transform()[:6] == (60, 0, 499985, 0, -60, 4600045)


def test_a_transform_alone_places_parts_and_values(tmp_path):
    def tile(west):
        attributes = {"proj:code": "EPSG:32633", "spatial:transform": [10, 0, west, 0, -10, 100]}
        array = fsmount.create(tmp_path / str(west), (2, 2), "u1", attributes=attributes)
        array[...] = [[1], [2]]
        return array

    west, east = tile(0), tile(20)
    joined = fsmount.concat([west, east[::-1]], "x").to_xarray().load()
    assert joined.rio.transform()[:6] == (10, 0, 0, 0, -10, 100)
    assert joined.values.tolist() == [[1] * 4, [2] * 4]
    west[...] = joined[::-1, :2] + 1
    assert west.read().tolist() == [[2, 2], [3, 3]]
    with pytest.raises(fsmount.UsageError, match="25 stands in the place of 5"):
        west[...] = east
    with pytest.raises(fsmount.UsageError, match="reference systems differ"):
        west[...] = joined[:, :2].rio.write_crs(32634)
