"""Calibration in the attributes of N5 and Zarr arrays, and in WEBKNOSSOS's properties."""

import json

import numpy as np
import pytest
import zarr

import fsmount
from fsmount.errors import RefusedSaveError
from tests.support import volumes
from tests.support.staging import Saver, as_imagej_tiff
from tests.support.volumes import noise, open_array

VALUES = noise((5, 4, 3), "uint8")
NM = ["nm"] * 3
COSEM = {"axes": [*"zyx"], "scale": [40, 8, 4], "translate": [80, 16, 4], "units": NM}
BACKWARDS = {name: figures[::-1] for name, figures in COSEM.items()}
FUNLIB = {"voxel_size": [40, 8, 4], "offset": [80, 16, 4], "units": NM, "axis_names": [*"zyx"]}
PLACED = [("z", 40, "nm", 80), ("y", 8, "nm", 16), ("x", 4, "nm", 4)]
SIZED = [(name, scale, unit, 0) for name, scale, unit, _ in PLACED]
IN_BOTH = [
    ({"transform": COSEM}, PLACED),
    ({"transform": BACKWARDS | {"ordering": "F"}}, PLACED),
    ({"transform": BACKWARDS | {"order": "F"}}, PLACED),
    ({"pixelResolution": {"dimensions": [4, 8, 40], "unit": "nm"}}, SIZED),
    (FUNLIB, PLACED),
]
RESOLUTION = {"resolution": [40, 8, 4], "offset": [80, 16, 4], "units": NM}
STATED = [
    *((kind, *each) for kind in ("n5", 2) for each in IN_BOTH),
    ("n5", {name: figures[::-1] for name, figures in RESOLUTION.items()}, PLACED),
    (3, RESOLUTION, PLACED),
    (3, RESOLUTION | {"units": "nm"}, PLACED),
]


def make(path, kind, attributes, values=VALUES, **settings):
    if kind == "n5":
        volumes.n5(path, values.shape, "uint8").write(values).result()
        volumes.edit_json(path / "attributes.json", lambda content: content.update(attributes))
    else:
        zarr.create_array(path, data=values, zarr_format=kind, attributes=attributes, **settings)
    return path


def calibration(array):
    return [(a.name, a.scale, a.unit, a.origin) for a in array.description.axes]


@pytest.mark.parametrize(("kind", "attributes", "expected"), STATED)
def test_each_convention_is_read_and_restated(engine, tmp_path, kind, attributes, expected):
    assert calibration(open_array(engine, make(tmp_path, kind, attributes))) == expected
    saver = Saver(tmp_path, engine)
    saver.save("z_0/data.tif", as_imagej_tiff(VALUES[0], "YX", 0.002), saver.read("z_0/data.tif"))
    array = saver.top.path.array
    assert [axis.scale for axis in array.description.axes] == [40, 2, 2]
    assert "dimension_units" not in array.description.attributes


@pytest.mark.parametrize(
    ("kind", "attributes", "names"),
    [
        ("n5", {}, "zyx"),
        (3, {}, "yxc"),
        (3, {"dimension_units": ["4 nm"] * 3}, "zyx"),
        (3, {"resolution": [4, 4]}, "yxc"),
        (3, {"voxel_size": [4, 4], "axis_names": ["c^", "y", "x"]}, "cyx"),
        (3, {"voxel_size": [4, 4], "types": ["space", "channel", "space"]}, "ycx"),
        (3, {"element_size_um": [2, 1, 1]}, "zyx"),
    ],
)
def test_a_width_of_three_is_colour_only_where_nothing_says_otherwise(
    engine, tmp_path, kind, attributes, names
):
    axes = open_array(engine, make(tmp_path, kind, attributes)).description.axes
    assert "".join(axis.name for axis in axes) == names
    assert all(axis.scale == 1 for axis in axes if axis.name == "c")


@pytest.mark.parametrize(
    "attributes",
    [
        {"resolution": 30, "offset": 273.15, "units": "K"},
        {"resolution": "0.25 degree", "transform": [30, 0, 0, 0, -30, 0]},
        {"resolution": [30, -30]},
        {"resolution": [30, 20], "crs": "EPSG:32633"},
    ],
)
def test_a_maps_attributes_of_the_same_names_are_left_alone(engine, tmp_path, attributes):
    description = open_array(engine, make(tmp_path, 3, attributes, VALUES[0])).description
    assert ([a.scale for a in description.axes], description.notes) == ([1, 1], ())
    assert not description.layout_attributes


@pytest.mark.parametrize(("kind", "keys"), [(2, "zyxc"), (3, "txyc"), ("n5", "xyzc")])
def test_ilastiks_tags_name_the_axes(engine, tmp_path, kind, keys):
    tags = json.dumps({"axes": [{"key": key, "resolution": 0} for key in keys]})
    stated = {"axistags": tags, "element_size_um": [2, 0.5, 0.25]}
    path = make(tmp_path / "a", kind, stated, noise((5, 4, 3, 2), "uint8"))
    expected = [(key, {"z": 2, "y": 0.5, "x": 0.25}.get(key, 1)) for key in keys]
    assert [each[:2] for each in calibration(open_array(engine, path))] == expected
    fsmount.copy(fsmount.open(path, "c_0"), copy := tmp_path / "b.zarr")
    assert [each[:2] for each in calibration(open_array(engine, copy))] == expected[:3]
    restated = json.loads(zarr.open_array(copy).attrs["axistags"])
    assert [tag["key"] for tag in restated["axes"]] == [*keys[:3]]


def test_width_height_and_depth_are_x_y_and_z(tmp_path):
    path = make(tmp_path / "a", 3, {}, dimension_names=["width", "height", "depth"])
    fsmount.copy(fsmount.open(path), tmp_path / "b.ome.zarr")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "b.ome.zarr/0"), VALUES.T)


def test_levels_in_zarr(engine, tmp_path):
    coarse = {"path": "s1", "transform": COSEM | {"scale": [80, 16, 8]}}
    multiscales = [{"datasets": [{"path": "s0", "transform": COSEM}, coarse]}]
    viewer = {"pixelResolution": {"dimensions": [4, 8, 40], "unit": "nm"}}
    for name, attributes in (("cosem", {"multiscales": multiscales}), ("viewer", viewer)):
        group = zarr.create_group(tmp_path / name, zarr_format=2, attributes=attributes)
        for level, edge in (("s0", 6), ("s1", 3)):
            group.create_array(level, shape=(edge,) * 3, dtype="u1")
        found = calibration(open_array(engine, tmp_path, f"{name}/s1"))
        assert [each[:3] for each in found] == [("z", 80, "nm"), ("y", 16, "nm"), ("x", 8, "nm")]
    assert calibration(open_array(engine, tmp_path, "cosem")) == PLACED


@pytest.mark.parametrize("name", ["b.zarr", "b.n5", "b.ome.zarr"])
@pytest.mark.parametrize("attributes", [FUNLIB, {"transform": COSEM}])
def test_a_copy_of_a_view_has_the_views_figures(engine, tmp_path, name, attributes):
    view = fsmount.open(make(tmp_path / "a", 2, attributes), "z_1/y_2-4/x_0-3_step2")
    fsmount.copy(view, tmp_path / name)
    found = calibration(open_array(engine, tmp_path / name))
    assert [(name, scale, origin) for name, scale, _, origin in found] == [
        ("y", 8, 32),
        ("x", 8, 4),
    ]


def webknossos(root, scale, **changes):
    """As its writer leaves one: c, x, y, z, with each mag padded, and OME metadata gone stale."""
    mags = [{"mag": [2, 2, 1], "path": "./cells/2-2-1"}, {"mag": [1, 1, 1]}]
    box = {"topLeft": [2, 0, 0], "width": 6, "height": 8, "depth": 3}
    layer = {"name": "cells", "category": "segmentation", "dataFormat": "zarr", "mags": mags}
    properties = {"scale": scale, "dataLayers": [layer | {"boundingBox": box} | changes]}
    stale = {"multiscales": [{"axes": [*"cxyz"], "datasets": [{"path": "gone"}]}]}
    group = zarr.create_group(root / "cells", zarr_format=2, attributes=stale)
    for name in ("1", "2-2-1"):
        group.create_array(name, shape=(1, 8, 8, 3), dtype="u2")
    (root / "datasource-properties.json").write_text(json.dumps(properties))
    return root


@pytest.mark.parametrize("is_group", [True, False])
def test_a_webknossos_layer_is_a_pyramid_of_its_mags(engine, tmp_path, is_group):
    webknossos(tmp_path, [11, 12, 28])
    for name in () if is_group else (".zgroup", ".zattrs"):
        (tmp_path / "cells" / name).unlink()
    saver = Saver(tmp_path, engine)
    layer = saver.node("cells").path.array
    assert [(a.name, a.scale) for a in layer.description.axes] == [
        *zip("cxyz", (1, 11, 12, 28), strict=True)
    ]
    assert layer.description.is_label
    assert layer.description.notes == ("the layer's bounding box is the view x_2-8",)
    assert [level.shape for level in layer.coarser_levels()] == [(1, 4, 4, 3)]
    assert saver.axes("cells/2-2-1")["y"] == (24, "nanometer", 0)
    labels = np.kron(noise((3, 4, 4), "u2"), np.ones((1, 2, 2), "u2"))
    saver.save("cells/data.tif", as_imagej_tiff(labels, "ZYX"))
    np.testing.assert_array_equal(saver.load("cells/2-2-1")[0, :4, :4], labels[:, ::2, ::2].T)
    with pytest.raises(RefusedSaveError, match="WEBKNOSSOS"):
        saver.save("cells/data.tif", as_imagej_tiff(labels, "ZYX", 3))


def test_webknossos_may_state_a_unit_and_other_axes(engine, tmp_path):
    mags = [{"mag": 1, "axisOrder": {"c": 0, "x": 3, "y": 2, "z": 1}}]
    webknossos(tmp_path, {"factor": [1, 2, 3], "unit": "micrometer"}, mags=mags)
    found = calibration(open_array(engine, tmp_path, "cells"))[1:]
    assert found == [(name, 3 - at, "micrometer", 0) for at, name in enumerate("zyx")]
