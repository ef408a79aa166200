"""A result that is saved beside an array's file must not make that file look newer."""

import numpy as np
import pytest

from fsmount.store.arrays.marks import MARKER
from tests.support.commits import PLAIN, site_fixture
from tests.support.saving import create, noise, shell

pytestmark = pytest.mark.filterwarnings("ignore:Object at")
site = site_fixture(PLAIN)
VALUES = noise((4, 8, 8))


def time_of(path):
    """Past what the kernel has kept."""
    return shell('stat --cached=never -c %.9Y "$1"', path).stdout


@pytest.mark.parametrize("where", ["disk", "minio"])
@pytest.mark.parametrize("version", [2, 3])
def test_ordinary_files_leave_the_time_of_an_array_alone(request, mount, tmp_path, where, version):
    store, source = tmp_path / "g", [tmp_path / "g"]
    if where == "minio":
        bucket = request.getfixturevalue("bucket")
        store, source = bucket.zarr_store(), [bucket.url, bucket.options]
    create(store, "a", VALUES, chunks=(1, 8, 8), zarr_format=version)
    mounted = mount(*source, "writable", "ttl=0")
    files = [mounted / f"a/{name}" for name in ("data.npy", "data.tif", "z_1/data.npy")]
    times = [*map(time_of, files)]
    for script in ("echo 1 > r.csv", "echo 2 >> r.csv", "mv r.csv z_1/", "rm z_1/r.csv", "mkdir b"):
        shell(f'cd "$1" && {script}', mounted / "a")
        assert [*map(time_of, files)] == times, script
    np.save(mounted / "a/z_1/data.npy", VALUES[0])
    assert all(float(time_of(file)) > float(old) for file, old in zip(files, times, strict=True))


def test_neither_a_marker_nor_many_files_count(site):
    site.create("a", VALUES, chunks=(2, 8, 8))
    listed = site.store.list_below("a", 10)
    for key in (MARKER, *(f".fsmount-files-v1/{number}.csv" for number in range(12))):
        site.store.write(f"a/{key}", b"{}")
    assert site.store.list_below("a", 10) | {"a": 0} == listed | {"a": 0}
