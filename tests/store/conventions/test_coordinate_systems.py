"""OME-Zarr 0.6 and SpatialData, in the forms that ngff-zarr and spatialdata write."""

import numpy as np
import pytest
import zarr

from fsmount.errors import RefusedSaveError
from fsmount.saving.destinations.outputs import output_in
from tests.support.staging import Saver, as_imagej_tiff, as_npy
from tests.support.volumes import noise, open_array

VALUES = noise((8, 12), "uint8")


def system(name, unit="micrometer", names="yx"):
    return {"name": name, "axes": [{"name": n, "type": "space", "unit": unit} for n in names]}


def step(kind, figures=None):
    return {"type": kind} | ({} if figures is None else {kind: figures})


def sequence(*steps):
    return {"type": "sequence", "transformations": steps}


def part(inner, source, target):
    return {"transformation": inner, "inputAxes": [source], "outputAxes": [target]}


USUAL = sequence(step("scale", [2, 0.5]), step("translation", [10, 20]))
TURN = step("rotation", [[0.8, -0.6], [0.6, 0.8]])


def image(path, version, multiscale):
    group = zarr.create_group(
        path, attributes={"ome": {"version": version, "multiscales": [multiscale]}}
    )
    group.create_array("s0", data=VALUES)
    group.create_array("s1", data=VALUES[::2, ::2].copy())
    return path


def version_6(path, own=USUAL, shared=None, unit="micrometer"):
    halved = sequence(step("scale", [2, 2]), own)
    ends = {"output": {"name": "intrinsic"}}
    datasets = [
        {"path": name, "coordinateTransformations": [each | ends | {"input": {"path": name}}]}
        for name, each in (("s0", own), ("s1", halved))
    ]
    systems = [system("world", "millimeter"), system("intrinsic", unit)]
    multiscale = {"coordinateSystems": systems, "datasets": datasets}
    if shared:
        ends = {"input": {"name": "intrinsic"}, "output": {"name": "world"}}
        multiscale["coordinateTransformations"] = [shared | ends]
    return image(path, "0.6", multiscale)


def spatialdata(path, **ways):
    datasets = [
        {"path": f"s{n}", "coordinateTransformations": [step("scale", [2**n] * 2)]} for n in (0, 1)
    ]
    shared = [
        way | {"input": system("yx", "unit"), "output": system(name, "unit")}
        for name, way in ways.items()
    ]
    axes = [{"name": name, "type": "space"} for name in "yx"]
    multiscale = {"axes": axes, "datasets": datasets, "coordinateTransformations": shared}
    image(path, "0.5-dev-spatialdata", multiscale)
    zarr.open_group(path).attrs["spatialdata_attrs"] = {"version": "0.3"}
    return path


def figures(array):
    return {axis.name: (axis.scale, axis.origin) for axis in array.description.axes}


@pytest.mark.parametrize(
    "own",
    [
        USUAL,
        sequence(step("translation", [5, 40]), sequence(step("identity"), step("scale", [2, 0.5]))),
        step("affine", [[2, 0, 10], [0, 0.5, 20]]),
        {"type": "bijection", "forward": USUAL, "inverse": {"type": "coordinates", "path": "a"}},
        {
            "type": "byDimension",
            "transformations": [
                part(step("affine", [[0.5, 20]]), 1, 1),
                part(step("affine", [[2, 10]]), 0, 0),
            ],
        },
        sequence(
            {"type": "projectAxis", "createdOutputs": [0]},
            step("affine", [[9, 2, 0, 10], [9, 0, 0.5, 20]]),
        ),
    ],
)
def test_transformations_along_the_axes_are_applied(engine, tmp_path, own):
    array = open_array(engine, version_6(tmp_path, own))
    assert figures(array) == {"y": (2, 10), "x": (0.5, 20)}
    assert figures(*array.coarser_levels()) == {"y": (4, 10), "x": (1, 20)}
    assert (array.description.axes[0].unit, array.description.notes) == ("micrometer", ())


def test_a_permutation_renames_the_axes(engine, tmp_path):
    array = open_array(engine, version_6(tmp_path, sequence(step("mapAxis", [1, 0]), USUAL)))
    assert [*figures(array).items()] == [("x", (0.5, 20)), ("y", (2, 10))]


@pytest.mark.parametrize(
    ("own", "reason"),
    [
        (TURN, "rotates or shears"),
        ({"type": "affine", "path": "matrix"}, "kept in an array"),
        ({"type": "displacements", "path": "field"}, "displacements"),
    ],
)
def test_other_transformations_leave_a_pyramid_in_pixels(engine, tmp_path, own, reason):
    saver = Saver(version_6(tmp_path, own), engine)
    assert saver.axes("s1") == {"y": (2, None, 0), "x": (2, None, 0)}
    assert reason in saver.top.path.array.description.notes[0]
    with pytest.raises(RefusedSaveError, match="other transformations"):
        saver.save("data.tif", as_imagej_tiff(VALUES, "YX", 3))


def test_the_intrinsic_system_is_kept_unless_it_counts_pixels(engine, tmp_path):
    array = open_array(engine, version_6(tmp_path / "a", shared=step("scale", [3, 3])))
    assert figures(array)["y"] == (2, 10)
    assert "not in 'world'" in array.description.notes[0]
    version_6(tmp_path / "b", step("identity"), step("scale", [3, 3]), unit=None)
    assert Saver(tmp_path, engine).axes("b/s1")["x"] == (6, "millimeter", 0)


@pytest.mark.parametrize(
    ("ways", "expected", "note"),
    [
        ({"aligned": step("scale", [4, 4]), "global": USUAL}, (2, 10), "not in 'aligned'"),
        ({"fov": step("affine", [[-3, 0, 7], [0, 1, 0]]), "slide": USUAL}, (-3, 7), "'slide'"),
        ({"global": step("affine", [[1, 1, 0], [0, 1, 0]])}, (1, 0), "shears"),
        ({"global": step("mapAxis", {"y": "x", "x": "y"})}, (1, 0), "turns y into x"),
    ],
)
def test_spatialdatas_transformations_are_alternatives(engine, tmp_path, ways, expected, note):
    array = open_array(engine, spatialdata(tmp_path, **ways))
    assert figures(array)["y"] == expected
    assert figures(*array.coarser_levels())["y"][0] == 2 * expected[0]
    assert array.description.axes[0].unit is None
    assert note in array.description.notes[0]


def test_saves_keep_to_version_6(engine, tmp_path):
    saver = Saver(version_6(tmp_path), engine)
    saver.save("labels/cells.npy", as_npy(VALUES))
    saver.save("data.tif", as_imagej_tiff(VALUES, "YX", 4, xorigin=-41, yorigin=-6))
    assert zarr.open_group(tmp_path / "labels").attrs["ome"]["version"] == "0.6"
    for folder, level in (("", "s1"), ("labels/cells", "1")):
        ome = zarr.open_group(tmp_path / folder).attrs["ome"]
        (multiscale,) = ome["multiscales"]
        assert (ome["version"], multiscale["coordinateSystems"][-1]) == ("0.6", system("intrinsic"))
        (stated,) = multiscale["datasets"][1]["coordinateTransformations"]
        assert stated == {
            "type": "sequence",
            "transformations": [step("scale", [8, 8]), step("translation", [24, 164])],
            "input": {"path": level},
            "output": {"name": "intrinsic"},
        }
    np.testing.assert_array_equal(saver.load("labels/cells"), VALUES)


def test_a_file_saved_among_spatialdatas_elements_is_no_element(engine, tmp_path):
    top = zarr.create_group(tmp_path, attributes={"spatialdata_attrs": {"version": "0.2"}})
    top.create_group("labels")
    top.create_group("mine")
    saver = Saver(tmp_path, engine)
    assert output_in(saver.node("labels"), "cells.tif") is None
    assert output_in(saver.node("mine"), "cells.tif")


def test_a_save_does_not_undo_a_registration(engine, tmp_path):
    version_6(tmp_path / "a", shared=TURN)
    spatialdata(tmp_path / "b", one=USUAL)
    saver = Saver(tmp_path, engine)
    assert ("labels" in saver.names("a"), "labels" in saver.names("b")) == (True, False)
    for name in "ab":
        assert not saver.save(f"{name}/data.tif", saver.read(f"{name}/data.tif"))
        with pytest.raises(RefusedSaveError, match="other coordinate systems"):
            saver.save(f"{name}/data.tif", as_imagej_tiff(VALUES, "YX", 3))
