"""OME-Zarr metadata as it is really written, and as it is written wrongly."""

import json

import numpy as np
import pytest
import zarr

from fsmount.store.arrays.description import Channel, Role
from tests.support import volumes
from tests.support.volumes import noise, open_array

VALUES = noise((2, 8, 8), "uint8")
LEVELS = [VALUES, VALUES[:, ::2, ::2].copy()]


def level(attributes, number=0):
    return attributes["multiscales"][0]["datasets"][number]


def transformed(*steps):
    return lambda a: level(a).update(coordinateTransformations=list(steps))


FAULTS = {
    "missing.ome.zarr": (lambda a: a.clear(), "no OME multiscales"),
    "text": (lambda a: a.update(multiscales="yes"), "must be a list of objects"),
    "empty": (lambda a: a.update(multiscales=[]), "must be a list of objects"),
    "no_datasets": (lambda a: a["multiscales"][0].pop("datasets"), "'datasets' is missing"),
    "outside": (lambda a: level(a).update(path="../x"), "does not lie below"),
    "absent": (lambda a: level(a).update(path="9"), "level 9 is missing"),
    "rank": (lambda a: a["multiscales"][0]["axes"].pop(), "3 dimensions"),
    "short_scale": (transformed({"type": "scale", "scale": [1]}), "1 entries, not 3"),
    "nan_scale": (transformed({"type": "scale", "scale": [1, np.nan, 1]}), "list of numbers"),
    "affine": (transformed({"type": "affine"}), "'affine' is missing"),
}


def make(path, change, names="cyx"):
    volumes.ome_image(path, LEVELS, names, version=2)
    volumes.edit_json(path / ".zattrs", change)
    return path


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, module_mount):
    root = tmp_path_factory.mktemp("faulty")
    for name, (change, _) in FAULTS.items():
        make(root / name, change)
    return module_mount(root)


@pytest.mark.parametrize("name", FAULTS)
def test_malformed_metadata_falls_back_to_plain_arrays_with_a_note(faulty, name):
    assert sorted(path.name for path in (faulty / name).iterdir()) == ["0", "1", "info.json"]
    (note,) = json.loads((faulty / name / "info.json").read_text())["notes"]
    assert note.startswith("shown as plain arrays")
    assert FAULTS[name][1] in note
    np.testing.assert_array_equal(np.load(faulty / name / "0/data.npy"), VALUES)


def test_channels_have_names_colours_and_ranges(engine, tmp_path):
    channels = [{"label": "DAPI", "color": "0000ff", "window": {"start": 3, "end": 90}}, {}]
    make(tmp_path, lambda a: a.update(omero={"channels": channels}))
    axis = open_array(engine, tmp_path, "1").description.axes[0]
    assert axis.channels == (Channel("DAPI", (0, 0, 255), (3, 90)), Channel())


@pytest.mark.parametrize("omero", ["red", {"channels": [{}]}, {"channels": [1, 2]}])
def test_bad_channel_metadata_costs_only_the_channels(engine, tmp_path, omero):
    description = open_array(engine, make(tmp_path, lambda a: a.update(omero=omero))).description
    assert description.axes[2].scale == 0.5
    assert "omero" in description.notes[0]


def test_version_0_3_lists_names_and_gives_no_scales(engine, tmp_path):
    old = {"axes": ["t", "y", "x"], "datasets": [{"path": "0"}, {"path": "1"}], "version": "0.3"}
    (coarse,) = open_array(
        engine, make(tmp_path, lambda a: a.update(multiscales=[old]))
    ).coarser_levels()
    axes = coarse.description.axes
    assert [(a.role, a.scale) for a in axes] == [(Role.TIME, 1), (Role.SPACE, 2), (Role.SPACE, 2)]


def test_the_shared_transformation_follows_the_levels_own(engine, tmp_path):
    def change(attributes):
        own = {"type": "translation", "translation": [0, 1, 2]}
        level(attributes, 1)["coordinateTransformations"].append(own)
        shared = [{"type": "scale", "scale": [1, 10, 10]}]
        attributes["multiscales"][0]["coordinateTransformations"] = shared

    axes = open_array(engine, make(tmp_path, change), "1").description.axes
    assert [(axis.scale, axis.origin) for axis in axes[1:]] == [(10, 10), (10, 20)]


@pytest.mark.parametrize(
    ("views", "expected"),
    [
        ("", [LEVELS[1]]),
        ("c_1/transpose_x+y", [LEVELS[1][1].T]),
        ("y_0-4", []),
        ("flip_x", []),
        ("bin_2", []),
        ("window_0to9", []),
    ],
)
def test_views_keep_the_levels_that_stay_true(engine, tmp_path, views, expected):
    levels = open_array(engine, make(tmp_path, dict), views=views).coarser_levels()
    assert [volumes.read(found).tolist() for found in levels] == [e.tolist() for e in expected]


def test_a_missing_coarse_level_leaves_the_image_readable(engine, tmp_path):
    del zarr.open_group(make(tmp_path, dict))["1"]
    image = open_array(engine, tmp_path)
    assert image.coarser_levels() == ()
    np.testing.assert_array_equal(volumes.read(image), VALUES)
