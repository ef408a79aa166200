"""What is saved into netCDF's own kind of Zarr, read back by netCDF."""

import netCDF4
import numpy as np


def test_netcdf_sees_arrays_that_are_saved_moved_and_removed(tmp_path, mount):
    url = f"file://{tmp_path}/a#mode=nczarr,file"
    values = np.arange(6, dtype="i2").reshape(2, 3) * 300
    with netCDF4.Dataset(url, "w") as file:
        file.title = "Météo"
        file.createDimension("lat", 2), file.createDimension("lon", 3)
        file.createVariable("old", "i2", ("lat", "lon"), zlib=True)[:] = 1
        file.createGroup("inner")

    def stored(group=""):
        with netCDF4.Dataset(url) as file:
            assert file.title == "Météo"
            variables = (file[group] if group else file).variables
            return {name: (v.dimensions, v[:].tolist()) for name, v in variables.items()}

    folder, expected = mount(tmp_path / "a", "writable").path, (("lat", "lon"), values.tolist())
    np.save(folder / "old/data.npy", values)
    np.save(folder / "new.npy", values)
    np.save(folder / "inner/row.npy", values[0])
    assert stored() == {"old": expected, "new": expected}
    assert stored("inner") == {"row": (("_Anonymous_Dim_3",), values[0].tolist())}
    (folder / "new.npy").rename(folder / "moved.npy")
    assert stored() == {"old": expected, "moved": expected}
    np.save(folder / "moved.npy", np.ones(5))
    assert stored()["moved"][1] == [1] * 5
    (folder / "moved.npy").unlink()
    assert stored() == {"old": expected}
