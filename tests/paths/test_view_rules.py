"""The edges of each array view, spelled out, and the names that must not resolve."""

import itertools
import json
import math

import numpy as np
import pytest
import zarr

from fsmount.store.arrays.casts import exact_cast, saturating_cast
from fsmount.store.errors import InexactValueError, ViewError
from tests.support import view_oracle as oracle
from tests.support.unmounted import Tree, create_array, noise, write_array

NAN, INF = math.nan, math.inf


@pytest.fixture
def tree_of(tmp_path, engine):
    def make(values, dtype=None, **settings):
        write_array(tmp_path, np.array(values, dtype), **settings)
        return Tree(tmp_path, engine)

    return make


def info(tree, view):
    return json.loads(tree.read(f"{view}/info.json"))


@pytest.mark.parametrize("source", [*oracle.NUMBERS, "bool"])
def test_casts_agree_with_python_arithmetic(source):
    values = np.array(oracle.extremes(np.dtype(source)), source)
    for target, position in itertools.product(map(np.dtype, oracle.NUMBERS), range(len(values))):
        one = values[position : position + 1]
        expected = oracle.convert(one.item(), target)
        assert oracle.is_same(saturating_cast(one, target).item(), expected), (one, target)
        if oracle.is_same(expected, one.item()):
            assert oracle.is_same(exact_cast(one, target).item(), expected)
        else:
            with pytest.raises(InexactValueError):
                exact_cast(one, target)


@pytest.mark.parametrize(
    ("dtype", "values", "view", "expected"),
    [
        ("f4", [0.5, 1.5, 2.5, -1, 300, NAN, INF], "as_uint8", [0, 2, 2, 0, 255, 0, 255]),
        ("i2", [-5, 0, 1, 3, 510, 600], "window_0to510", [0, 0, 0, 2, 255, 255]),
        ("f4", [0, 0.25, 1, NAN], "window_1to0.0", [255, 191, 0, 0]),
        ("u8", [2**63 + 1, 2**63 + 255], f"window_{2**63}to{2**63 + 255}", [1, 255]),
        ("u8", [2**63, 2**63 + 1], f"mask_{2**63 + 1}", [0, 255]),
        ("f4", [0.1, 0.2], "mask_0.1", [255, 0]),
        ("bool", [True, False], "mask_false", [0, 255]),
        ("i1", [1, 2, 2, 3, -1, -2, 9], "bin_2", [2, 2, -2, 9]),
        ("u8", [2**64 - 1, 2**64 - 2, 2**64 - 1], "bin_2", [2**64 - 2, 2**64 - 1]),
        ("i8", [-(2**63), -(2**63) + 1, 2**63 - 1, -(2**63)], "bin_2", [-(2**63), 0]),
        ("u1", [4, 3, 1, 2], "bin_4_median", [2]),
        ("u1", [9, 9, 5, 5, 7], "bin_5_mode", [5]),
        ("bool", [True, False, True, True], "bin_2", [False, True]),
        ("f4", [NAN, 3, NAN, NAN], "bin_2_min", [3, NAN]),
        ("u1", [0, 10, 20, 30], "x_1-/bin_2", [15, 30]),
        ("u1", [200, 200], "project_x_sum", 400),
        ("i8", [2**63 - 1, 2**63 - 1, -(2**63)], "project_x_sum", 2**63 - 2),
    ],
)
def test_rounding_ties_and_edges(tree_of, dtype, values, view, expected):
    np.testing.assert_equal(tree_of(values, dtype).load(view).tolist(), expected)


def test_a_sum_that_overflows_fails(tree_of):
    with pytest.raises(InexactValueError, match="does not fit uint64"):
        tree_of([2**63, 2**63], "u8").load("project_x_sum")


def test_a_mask_past_the_largest_float_does_not_match_infinity(tree_of):
    with pytest.raises(ViewError, match="not a float16 value"):
        tree_of([INF], "f2").node("mask_100000")


def test_packed_values(tree_of):
    packing = {"scale_factor": 0.5, "add_offset": 10, "_FillValue": -1, "units": "K", "by": "us"}
    tree = tree_of([2, -1, -1, -1, 4, 8], "i2", attributes=packing)
    np.testing.assert_equal(tree.load("unpack"), [11, NAN, NAN, NAN, 12, 14])
    assert tree.load("bin_2").tolist() == [2, -1, 6]
    np.testing.assert_equal(tree.load("bin_2/unpack"), [11, NAN, 13])
    assert tree.load("unpack/project_x_sum") == 37
    assert info(tree, "bin_2")["attributes"] == packing
    assert info(tree, "unpack")["attributes"] == {"units": "K", "by": "us"}
    assert info(tree, "window_0to9")["attributes"] == {"by": "us"}
    assert tree.load("project_x_sum") == 37
    assert info(tree, "project_x_sum")["attributes"] == {"units": "K", "by": "us"}


def test_the_greatest_of_values_that_are_packed_in_reverse(tree_of):
    tree = tree_of([2, 8], "i2", attributes={"scale_factor": -0.5})
    assert tree.load("project_x_max/unpack") == -1


def test_no_sum_passes_for_missing(tree_of):
    tree = tree_of([[200, 55], [255, 255]], "u1", attributes={"_FillValue": 255})
    np.testing.assert_equal(tree.load("project_x_sum/unpack"), [255, NAN])


def test_calibration_follows_the_views(tree_of):
    tree = tree_of(noise((8, 8, 8)), attributes={"dimension_units": ["40 nm", "4 nm", "4 nm"]})
    facts = info(tree, "z_2-_step2/flip_y/bin_x4/transpose_x+z+y")
    assert (facts["axes"], facts["shape"]) == (["x", "z", "y"], [2, 3, 8])
    assert (facts["scale"], facts["origin"]) == ([16, 80, -4], [6, 80, 28])
    assert info(tree, "z_0+1+5")["scale"] == [None, 4, 4]


def test_awkward_axis_names(tree_of):
    values = noise((2, 3, 4, 5))
    tree = tree_of(values, dimension_names=["bin", "a", "a_b", "x/y z"])
    np.testing.assert_equal(tree.load("a_b_3/a_1/x%2Fy%20z_2-"), values[:, 1, 3, 2:])
    np.testing.assert_equal(tree.load("d0_1"), values[1])
    assert tree.load("bin_1").shape == values.shape
    assert tree.load("bin_a_b2+a3_max").shape == (2, 1, 2, 5)


def test_names_that_are_no_view(tree_of):
    tree = tree_of(noise((4, 5, 6), "u1"))
    names = """
        z z_ z_4 z_0-5 z_2-2 z_3-1 z_-1 z_1.0 z_1+ z_+1 z_1+4 z_0-2_step0 z_0to4 z_%31 z%5F1 q_0
        d3_0 z_\u0663 z_99999999999999999999 flip flip_q transpose_x+y transpose_x+x+y axes_a+b
        axes_a+a+b axes_a++b as_ as_bool as_object exact_int128 window_5 window_5to5 window_ato5
        window_1e3to2 mask_ mask_256 mask_-1 mask_1.5 bin bin_0 bin_2x2 bin_2_sum bin_y2+y2 bin_y
        bin_y\u00b2 bin_-2 project_z project_q_max project_z_median unpack_1
        z_0/y_0/x_0/bin_2 z_0/y_0/x_0/flip_x z_0/y_0/x_0/project_x_max as_complex64/bin_2_max
    """
    for name in names.split():
        with pytest.raises(ViewError):
            tree.node(name)


def test_blocks_past_the_limits_are_refused_at_once(tmp_path, engine):
    create_array(tmp_path, (4096,) * 3, "u1", (64,) * 3)
    tree = Tree(tmp_path, engine)
    for view in ("bin_162_mode", "bin_1291"):
        with pytest.raises(ViewError, match="at most"):
            tree.node(view)


def test_index_views_apply_to_text_but_arithmetic_does_not(tmp_path, engine):
    zarr.create_array(tmp_path, data=np.array(["ab", "c", "d"]), zarr_format=2, chunks=(2,))
    tree = Tree(tmp_path, engine)
    assert tree.load("flip_x/bin_2_stride").tolist() == ["d", "ab"]
    for view in ("bin_2", "as_uint8", "project_x_max", "window_0to1", "mask_1", "unpack"):
        with pytest.raises(ViewError, match="does not apply"):
            tree.node(view)
