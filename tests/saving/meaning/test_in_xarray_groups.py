"""A new array in an xarray group gets the dimensions that it matches, and never breaks it."""

import numpy as np
import pytest
import xarray as xr

from fsmount.saving.destinations.base import NotAnArrayError
from fsmount.store.writing.outputs import why_not_movable
from tests.support.staging import Saver, as_npy, as_tiff

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")


def ocean(path, version, lon=6, **settings):
    variables = {"sst": (("time", "lat", "lon"), np.ones((3, 5, lon))), "n": ("member", [1] * 9)}
    coordinates = {"time": [1, 2, 3], "lat": np.arange(5.0), "lon": np.arange(lon) * 2.0}
    xr.Dataset(variables, coordinates).to_zarr(path, zarr_format=version, **settings)


@pytest.mark.parametrize("consolidated", [True, False])
@pytest.mark.parametrize("version", [2, 3])
def test_dimensions_are_matched_by_size_and_order(tmp_path, engine, version, consolidated):
    ocean(tmp_path / "g", version, consolidated=consolidated)
    saver = Saver(tmp_path / "g", engine)
    cases = {
        "clim.npy": ((5, 6), ("lat", "lon")),
        "map.tif": ((3, 5, 6), ("time", "lat", "lon")),
        "turned.npy": ((6, 5), ("lon", "lat")),
        "months.npy": ((12, 5, 6), ("months_axis0_12", "lat", "lon")),
        "chance.npy": ((5, 7), ("chance_axis0_5", "chance_axis1_7")),
        "twice.npy": ((5, 5), ("twice_axis0_5", "twice_axis1_5")),
        "member.npy": ((9,), ("member",)),
        "mean.npy": ((), ()),
    }
    values = {name: np.arange(np.prod(s, dtype=int)).reshape(s) for name, (s, _) in cases.items()}
    for name in cases:
        saver.save(name, (as_npy if "npy" in name else as_tiff)(values[name]))
    saver.save("when.npy", as_npy(days := np.arange(3).astype("M8[ns]")))
    saver.save("word.npy", as_npy(np.array(["a", "b", "cd"])))
    dataset = xr.open_zarr(tmp_path / "g", consolidated=consolidated).load()
    for name, (_, dimensions) in cases.items():
        assert dataset[name[:-4]].dims == dimensions
        np.testing.assert_array_equal(dataset[name[:-4]], values[name])
    np.testing.assert_array_equal(dataset["when"], days)
    dataset.drop_encoding().to_netcdf(tmp_path / "a.nc")


def test_equal_sizes_are_told_apart_only_by_their_order(tmp_path, engine):
    ocean(tmp_path / "g", 3, lon=5)
    saver = Saver(tmp_path / "g", engine)
    for name, shape in {"both": (5, 5), "either": (5,), "half": (3, 5)}.items():
        saver.save(f"{name}.npy", as_npy(np.ones(shape)))
    dataset = xr.open_zarr(tmp_path / "g")
    assert [dataset[name].dims for name in ("both", "either", "half")] == [
        *(("lat", "lon"), ("either_axis0_5",), ("time", "half_axis1_5"))
    ]


def test_what_would_break_the_group_is_kept_out(tmp_path, engine):
    ocean(tmp_path / "top/g", 3)
    saver = Saver(tmp_path / "top", engine)
    with pytest.raises(NotAnArrayError, match="is a dimension"):
        saver.save("g/member.npy", as_npy(np.array(1)))
    saver.save("a.npy", as_npy(np.ones((5, 6))))
    saver.save("g/b.npy", as_npy(np.array(1)))
    assert "dimensions" in why_not_movable(saver.catalog, "a", "g/a")
    assert "name of a dimension" in why_not_movable(saver.catalog, "g/b", "g/member")
    assert why_not_movable(saver.catalog, "g/b", "g/c") is None
