"""A store on a disk or on MinIO, with a writable mount of it."""

import itertools
import json

import obstore
import pytest
import zarr
from obstore.store import LocalStore

from tests.support.mounts import fsmount
from tests.support.saving import create
from tests.support.servers import s3

_names = (f"group{number}" for number in itertools.count())


class Lab:
    """Each test has a group of its own in it, and may remount."""

    def __init__(self, mounter, url, options, objects, zarr_store):
        self.url, self.objects, self.zarr_store = url, objects, zarr_store
        self._mounter, self._options = mounter, options
        zarr.create_group(zarr_store)
        self.mount = self.other_mount("writable")
        self.name = None

    @property
    def folder(self):
        return self.mount / self.name

    def begin(self):
        self.name = next(_names)
        self.folder.mkdir()
        return self

    def other_mount(self, *options, state_dir=None):
        return self._mounter(self.url, *self._options, "ttl=0", *options, state_dir=state_dir)

    def remount(self):
        self.mount.unmount()
        self.mount = self.other_mount("writable", state_dir=self.mount.state_dir)

    def add(self, name, values, **settings):
        return create(self.zarr_store, f"{self.name}/{name}", values, **settings)

    def stored(self):
        """The group's objects, by key, but for its own metadata."""
        keys = (meta["path"] for meta in obstore.list(self.objects, self.name).collect())
        return {
            key.partition("/")[2]: bytes(obstore.get(self.objects, key).bytes())
            for key in keys
            if key != f"{self.name}/zarr.json"
        }

    def log(self):
        return json.loads(fsmount("log", self.mount.path, "--json").stdout)

    def undo(self, *commit, check=True):
        return fsmount("undo", self.mount.path, *commit, check=check)


@pytest.fixture(scope="module")
def disk_lab(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("lab")
    return Lab(module_mount, root, (), LocalStore(root), root)


@pytest.fixture(scope="module")
def minio_lab(module_mount, s3_endpoint):
    bucket = s3.Bucket(s3_endpoint)
    return Lab(module_mount, bucket.url, [bucket.options], bucket.objects(), bucket.zarr_store())


@pytest.fixture(params=["disk", "minio"])
def lab(request):
    return request.getfixturevalue(f"{request.param}_lab").begin()


@pytest.fixture
def disk(disk_lab):
    return disk_lab.begin()
