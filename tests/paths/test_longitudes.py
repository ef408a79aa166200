"""Boxes and points on grids that store their longitudes in every customary way."""

import numpy as np
import pytest
import xarray

from fsmount.store.errors import ViewError
from tests.support.climate import open_netcdf
from tests.support.unmounted import Tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GRIDS = {
    "east": np.arange(0.0, 360, 10),
    "west": np.arange(-180.0, 180, 10),
    "falling": np.arange(350.0, -1, -10),
    "cyclic": np.arange(0.0, 361, 10),
    "rolled": np.roll(np.arange(0.0, 360, 10), 18),
    "pacific": np.arange(100.0, 301, 10),
    "europe": np.arange(-20.0, 41, 10),
    "fine": (np.arange(3600) / 10).astype("f4"),
    "metres": 286 + np.arange(9) / 2**15,
    "whole": np.arange(0, 360, 10, "u2"),
    "scattered": np.array([10.0, 200, 350, 30, 100]),
}


@pytest.fixture(scope="module")
def grids(tmp_path_factory):
    path = tmp_path_factory.mktemp("grids")
    axes = {name: (name, lon, {"units": "degrees_east"}) for name, lon in GRIDS.items()}
    axes["x"] = ("x", GRIDS["east"], {"units": "m"})
    data = {f"on_{name}": (name, np.array(axis[1], "f8")) for name, axis in axes.items()}
    xarray.Dataset(data, axes).to_zarr(path, mode="w")
    return path


@pytest.mark.parametrize(
    ("grid", "view", "expected"),
    [
        ("east", "-20to20", [340, 350, 0, 10, 20]),
        ("east", "350to10", [350, 0, 10]),
        ("east", "350-10", [350, 0]),
        ("east", "-20to20_step2", [340, 0, 20]),
        ("east", "-80to-60", [280, 290, 300]),
        ("east", "30to10", [10, 20, 30]),
        ("east", "10--20", [350, 0, 10]),
        ("east", "100to300", [*range(100, 301, 10)]),
        ("east", "-180to180", [*range(180, 360, 10), *range(0, 180, 10)]),
        ("east", "0to360", [*range(0, 360, 10)]),
        ("east", "360to0", [*range(0, 360, 10)]),
        ("east", "330-", [330, 340, 350]),
        ("east", "-74", 290),
        ("east", "357", 0),
        ("east", "-10+370", [350, 10]),
        ("east", "-10to0deg", [350, 0]),
        ("west", "170to190", [170, -180, -170]),
        ("west", "170to-170", [170, -180, -170]),
        ("west", "350to10", [-10, 0, 10]),
        ("west", "286", -70),
        ("west", "180", -180),
        ("falling", "-10to10", [10, 0, 350]),
        ("falling", "350to10", [10, 0, 350]),
        ("cyclic", "-10to10", [350, 0, 10]),
        ("cyclic", "350to370", [350, 360, 10]),
        ("cyclic", "0to360", [*range(0, 361, 10)]),
        ("cyclic", "-1", 0),
        ("rolled", "160to190", [160, 170, 180, 190]),
        ("rolled", "-10to10", [350, 0, 10]),
        ("pacific", "170to-170", [170, 180, 190]),
        ("pacific", "290to105", [*range(110, 291, 10)]),
        ("pacific", "-180to180", [*range(100, 301, 10)]),
        ("pacific", "-70to110", [290, 300, 100, 110]),
        ("pacific", "-80-", [280, 290, 300]),
        ("europe", "350to10", [-10, 0, 10]),
        ("europe", "30to90", [30, 40]),
        ("fine", "-0.2to0.1", np.float32([359.8, 359.9, 0, 0.1])),
        ("fine", "-10.1", np.float32(349.9)),
        ("metres", "-74to-73.9999", 286 + np.arange(4) / 2**15),
        ("whole", "-10to10", [350, 0, 10]),
        ("scattered", "-20to40", [10, 350, 30]),
        ("x", "-20to20", [0, 10, 20]),
    ],
)
def test_a_box_or_point_is_found_whichever_way_it_is_counted(engine, grids, grid, view, expected):
    tree, view = Tree(grids, engine), f"at_{grid}_{view}"
    np.testing.assert_array_equal(tree.load(f"on_{grid}/{view}"), expected, strict=False)
    assert tree.load(f"{view}/{grid}").tolist() == np.asarray(expected).tolist()


@pytest.mark.parametrize("view", ["350to10", "-20to20", "20"])
def test_a_place_beside_a_regional_grid_is_refused(engine, grids, view):
    with pytest.raises(ViewError, match=r"runs from 100\.0 to 300\.0"):
        Tree(grids, engine).node(f"at_pacific_{view}")


def test_a_box_across_the_seam_takes_further_views_and_is_monotonic_in_netcdf(engine, grids):
    tree, box = Tree(grids, engine), "vars_on_east/at_east_-30to20"
    assert tree.load(f"{box}/at_east_350to10/east").tolist() == [350, 0, 10]
    assert tree.load(f"{box}/at_east_-12/east") == 350
    for view, expected in ((box, range(-30, 21, 10)), (f"{box}/bin_2", [-25, -5, 15])):
        assert open_netcdf(tree.read(f"{view}/dataset.nc")).east.values.tolist() == [*expected]
