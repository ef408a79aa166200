"""Channels by name, positions in units, and which axes `bin_2` takes for space."""

import numpy as np
import pytest
import xarray

from fsmount.store.errors import ViewError
from tests.support import volumes
from tests.support.unmounted import Tree, noise, write_array

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PIXELS = noise((4, 5, 3, 40))


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """t every 30 s; x every 0.1 um from 5 um."""
    path = tmp_path_factory.mktemp("image")
    moved = [
        {"type": "scale", "scale": [1, 1, 1, 1]},
        {"type": "translation", "translation": [0, 0, 0, 5]},
    ]
    group = volumes.ome_image(
        path,
        [PIXELS],
        "tcyx",
        scales=[[30, 1, 0.1, 0.1]],
        chunk=40,
        coordinateTransformations=moved,
    )
    channels = [{"label": name} for name in ("DAPI", "Alexa 488", "CD4+", "647", "1")]
    group.attrs["ome"] = group.attrs["ome"] | {"omero": {"channels": channels}}
    return path


@pytest.mark.parametrize(
    ("views", "index"),
    [
        ("c_DAPI", np.s_[:, 0]),
        ("c_Alexa%20488+DAPI", np.s_[:, [1, 0]]),
        ("c_CD4+", np.s_[:, 2]),
        ("c_647", np.s_[:, 3]),
        ("c_1", np.s_[:, 1]),
        ("c_%31", np.s_[:, 4]),
        ("at_c_DAPI", np.s_[:, 0]),
        ("flip_c/c_1-/c_DAPI", np.s_[:, 0]),
        ("at_x_5.3to5.7um", np.s_[..., 3:8]),
        ("at_x_5.7-5.3\N{MICRO SIGN}m", np.s_[..., 4:8]),
        ("at_x_5300nm-0.0057mm", np.s_[..., 3:7]),
        ("at_x_0to6um_step5", np.s_[..., 0:11:5]),
        ("at_x_8.75um-", np.s_[..., 38:]),
        ("at_x_5.34um", np.s_[..., 3]),
        ("at_x_6+5um", np.s_[..., [10, 0]]),
        ("at_x_5to7", np.s_[..., 5:8]),
        ("x_3-_step3/at_x_5.6to6.2um", np.s_[..., 6:13:3]),
        ("flip_x/at_x_5.3-5.7um", np.s_[..., 6:2:-1]),
        ("flip_x/at_x_8.8um-", np.s_[..., :37:-1]),
        ("at_t_0.5to1min", np.s_[1:3]),
    ],
)
def test_names_and_units_select_what_indices_do(engine, image, views, index):
    np.testing.assert_array_equal(Tree(image, engine).load(views), PIXELS[index], strict=True)


def test_units_follow_a_bin(engine, image):
    found = Tree(image, engine).load("bin_x4_max/at_x_5.79um")
    np.testing.assert_array_equal(found, PIXELS[..., 8:12].max(-1))


@pytest.mark.parametrize(
    ("views", "cause"),
    [
        ("c_dapi", "names are DAPI, Alexa%20488"),
        ("c_1+647", "out of range"),
        ("at_x_1to2um", "runs from 5 to 8.9 micrometer"),
        ("at_x_4.9um", "nothing of x"),
        ("at_x_5s", "cannot be converted"),
        ("x_0+1+5/at_x_5um", "put at_ before"),
        ("axes_t+c+y+time/at_time_1s", "has no unit"),
    ],
)
def test_what_they_cannot_select_is_refused(engine, image, views, cause):
    with pytest.raises(ViewError, match=cause):
        Tree(image, engine).node(views)


def test_coordinates_take_names_and_units_in_a_group(engine, tmp_path):
    axes = {
        "band": ["red", "nir"],
        "step": np.array([0, 12, 24, 36], "m8[h]").astype("m8[ns]"),
        "plev": ("plev", [85000.0, 50000.0], {"units": "Pa"}),
    }
    values = noise((2, 4, 2))
    xarray.Dataset({"v": (list(axes), values)}, axes).to_zarr(tmp_path, mode="w")
    found = Tree(tmp_path, engine).load("band_nir/at_step_0.5to1d/at_plev_500hPa/v")
    np.testing.assert_array_equal(found, values[1, 1:3, 1])


@pytest.mark.parametrize(
    ("axes", "binned"),
    [
        ("step lat lon", "lat lon"),
        ("z latitude longitude", "latitude longitude"),
        ("level lat", "lat"),
        ("member z y x", "z y x"),
        ("anything y x", "y x"),
        ("slice height width", "slice height width"),
        ("lead_time u v", "u v"),
        ("dim_0 dim_1 dim_2", "dim_0 dim_1 dim_2"),
        ("realization criteria", None),
        ("time station", None),
    ],
)
def test_bin_2_bins_only_space(engine, tmp_path, axes, binned):
    axes = axes.split()
    write_array(tmp_path, noise((2,) * len(axes)), dimension_names=axes)
    tree = Tree(tmp_path, engine)
    if binned is None:
        with pytest.raises(ViewError, match=f"as in bin_{axes[-1]}2"):
            tree.node("bin_2")
    else:
        assert tree.load("bin_2").shape == tuple(1 if a in binned.split() else 2 for a in axes)
