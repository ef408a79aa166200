"""The names and packing of each band, as rioxarray keeps them."""

import io

import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray

import fsmount
from tests.support.unmounted import Tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = ["blue", "red", "nir"]


@pytest.fixture(scope="module", params=[(0, 5, 5), (3, 3, 3)])
def scene(request, tmp_path_factory):
    """Its store, and what rioxarray makes of its numbers."""
    root = tmp_path_factory.mktemp("bands")
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 500000, 0, -30, 4600000)}
    with rasterio.open(root / "a.tif", "w", "GTiff", 4, 2, 3, dtype="int16", **place) as file:
        file.write(np.arange(24, dtype="int16").reshape(3, 2, 4))
        file.descriptions, file.scales, file.offsets = NAMES, (0.5, 0.25, 2), request.param
    stored = rioxarray.open_rasterio(root / "a.tif")
    stored.to_dataset(name="v").to_zarr(root / "g")
    scales, offsets = (np.reshape(each, (3, 1, 1)) for each in ((0.5, 0.25, 2), request.param))
    return root / "g", stored.values * scales + offsets


@pytest.mark.parametrize(
    ("view", "select"),
    [
        ("v/unpack", lambda v: v),
        ("unpack/v", lambda v: v),
        ("v/band_2+0/transpose_y+band+x/unpack", lambda v: v[[2, 0]].transpose(1, 0, 2)),
        ("v/band_red/unpack", lambda v: v[1]),
        ("v/project_band_max/unpack", lambda v: v.max(0)),
        ("v/project_x_sum/unpack", lambda v: v.sum(2)),
    ],
)
def test_each_band_is_unpacked_by_its_own_scale(engine, scene, view, select):
    np.testing.assert_allclose(Tree(scene[0], engine).load(view), select(scene[1]))


def test_names_follow_their_bands(engine, scene, tmp_path):
    whole = fsmount.open(scene[0], "v/unpack")
    joined = fsmount.concat([whole[2:], whole[:2]], "band")
    for array in (whole.view("band_2+0+1"), joined):
        array.to_xarray().rio.to_raster(tmp_path / "b.tif")
        with rasterio.open(tmp_path / "b.tif") as file:
            assert file.descriptions == ("nir", "blue", "red")
    assert whole.view("band_nir").to_xarray().long_name == "nir"
    with rasterio.MemoryFile(Tree(scene[0], engine).read("v/band_2+0/data.geo.tif")).open() as file:
        assert (file.descriptions, file.scales) == (("nir", "blue"), (2, 0.5))


def test_a_pixels_sheet_has_each_bands_own_value(engine, scene):
    sheet = pd.read_csv(io.BytesIO(Tree(scene[0], engine).read("v/x_3/y_1/data.csv")))
    assert sheet.iloc[:, -1].tolist() == scene[1][:, 1, 3].tolist()


def test_bands_that_are_packed_differently_are_not_joined(scene):
    packed = fsmount.open(scene[0], "v")
    with pytest.raises(fsmount.UsageError, match="packed differently"):
        fsmount.concat([packed, packed], "band")
