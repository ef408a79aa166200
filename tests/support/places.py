"""A store on a disk or in MinIO, mounted when it is first used, with default settings."""

import functools
import json

import pytest
import zarr


class Lab:
    """`lab / name` is a path in a writable mount, and `lab.later / name` in a second mount."""

    def __init__(self, store, mount):
        self.store, self._mount = store, mount

    def __truediv__(self, name):
        return self._writable / name

    @functools.cached_property
    def _writable(self):
        return self._mount("writable")

    @functools.cached_property
    def later(self):
        return self._mount().path

    def group(self, path=""):
        return zarr.open_group(self.store(path), mode="r")

    def info(self, path):
        return json.loads((self.later / path / "info.json").read_text())


@pytest.fixture
def lab(request, mount, tmp_path_factory):
    """On disk, unless the test is marked `everywhere`."""
    if getattr(request, "param", "disk") == "disk":
        root = tmp_path_factory.mktemp("store")
        return Lab(root.joinpath, functools.partial(mount, root))
    bucket = request.getfixturevalue("bucket")
    return Lab(
        lambda path="": bucket.zarr_store(path or None),
        functools.partial(mount, bucket.url, bucket.options),
    )


everywhere = pytest.mark.parametrize("lab", ["disk", "minio"], indirect=True)
