"""A group on a disk or in MinIO, with a writable mount and a second one that has seen no save."""

import itertools
import json

import pytest
import zarr

from tests.support.servers import s3

_numbers = itertools.count()


class Lab:
    """`lab / name` is a path in the writable mount, and `lab.later / name` in the other."""

    def __init__(self, open_store, mount, other, name=""):
        self._open_store, self.mount, self.other, self.name = open_store, mount, other, name
        self.later = other / name

    def __truediv__(self, name):
        return self.mount / self.name / name

    def store(self, path=""):
        return self._open_store(f"{self.name}/{path}".strip("/"))

    def group(self, path="", **settings):
        return zarr.open_group(self.store(path), mode="r", **settings)

    def info(self, path):
        return json.loads((self.later / path / "info.json").read_text())

    def part(self):
        """A folder for one test."""
        return Lab(self._open_store, self.mount, self.other, f"test{next(_numbers)}")


@pytest.fixture(scope="module")
def on_disk(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    return Lab(root.joinpath, module_mount(root, "writable", "ttl=0"), module_mount(root, "ttl=0"))


@pytest.fixture(scope="module")
def on_minio(module_mount, s3_endpoint):
    bucket = s3.Bucket(s3_endpoint)
    zarr.create_group(bucket.zarr_store("other"))
    source = bucket.url, bucket.options, "ttl=0"
    return Lab(bucket.zarr_store, module_mount(*source, "writable"), module_mount(*source))


@pytest.fixture
def lab(request):
    """On disk, unless the test is marked `everywhere`."""
    return request.getfixturevalue(getattr(request, "param", "on_disk")).part()


everywhere = pytest.mark.parametrize("lab", ["on_disk", "on_minio"], indirect=True)
