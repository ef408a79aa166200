"""A small volume in a group of its own on a writable mount, for each test of a save."""

import json
from types import SimpleNamespace

import numpy as np
import zarr

from tests.support.saving import create, eventually, noise

UNITS = ["2.0 um", "0.5 um", "0.25 um"]
VALUES = noise((4, 5, 6))


def serve(module_mount, tmp_path_factory):
    root = zarr.open_group(path := tmp_path_factory.mktemp("saves") / "lab.zarr")
    return SimpleNamespace(root=root, path=path, mount=module_mount(path, "writable", "ttl=0"))


class Group:
    """With the array `a`. `group / name` is a path in the mount."""

    def __init__(self, served, name):
        served.root.create_group(name)
        self.disk, self.mount, self.name = served.path / name, served.mount, name
        self.add("a", VALUES, "zyx", dimension_units=UNITS)

    def add(self, name, values, axes, **attributes):
        settings = {"chunks": values.shape, "dimension_names": [*axes], "attributes": attributes}
        return create(self.disk, name, values, **settings)

    def __truediv__(self, name):
        return self.mount / f"{self.name}/{name}"

    def stored(self, name):
        return zarr.open_array(self.disk / name)

    def info(self, name):
        return json.loads((self / f"{name}/info.json").read_text())

    def assert_holds(self, name, values):
        np.testing.assert_array_equal(self.stored(name)[...], values)

    def refusal(self, folder):
        (note,) = eventually(lambda: [*(self / folder).glob("*.refused.txt")])
        return note.read_text()
