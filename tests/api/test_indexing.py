"""Indexing and assignment, against NumPy."""

import itertools
import pickle

import numpy as np
import pytest
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fsmount
from tests.support.needs import IS_LONG

SCALE = 20 if IS_LONG else 1
VALUES = np.arange(5 * 4 * 7 * 3, dtype=np.int32).reshape(5, 4, 7, 3)
_names = itertools.count()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("indexing") / "a.zarr"
    zarr.create_array(path, data=VALUES, chunks=(2, 3, 3, 2), dimension_names=[*"tzyx"])
    return fsmount.open(path)


def positions(size):
    """Now and then one that is out of bounds."""
    return st.sampled_from([*range(-size, size)] * 8 + [size, -size - 1])


@st.composite
def shapes_within(draw, shape):
    """Those that broadcast to `shape`."""
    sizes = [draw(st.sampled_from([size, size, 1])) for size in shape]
    return tuple(sizes[draw(st.sampled_from([0, 0, 0, 1, len(shape)])) :])


@st.composite
def keys(draw, shape):
    if draw(st.integers(0, 9)) == 0 and len(shape) > 1 and all(shape):
        return np.ix_(*(draw(st.lists(positions(size), max_size=4)) for size in shape[:2]))
    common = draw(hnp.array_shapes(max_dims=2, min_side=draw(st.sampled_from([0, 1, 2, 2, 2]))))
    kinds = ["int", "slice", "slice", "all", "all", "array", "array", "list", "mask", "new", "..."]
    key, at = [], 0
    while at < len(shape) and draw(st.integers(0, 9)):
        kind, size = draw(st.sampled_from(kinds)), shape[at]
        if kind == "new":
            key.append(draw(st.sampled_from([None, None, None, True, np.False_])))
        elif kind == "...":
            if not any(item is ... for item in key):
                key.append(...)
                at += draw(st.integers(0, len(shape) - at))
        elif kind == "mask":
            key.append(draw(hnp.arrays(bool, shape[at : at + draw(st.integers(1, 3))])))
            at += key[-1].ndim
        else:
            own = draw(shapes_within(common))
            arrays = hnp.arrays(np.int16, own, elements=positions(size), fill=st.nothing())
            choices = {"int": positions(size), "slice": st.slices(size), "array": arrays}
            choices |= {"all": st.just(slice(None)), "list": arrays.map(np.ndarray.tolist)}
            key.append(draw(choices[kind]))
            at += 1
    return tuple(key)


def index_both(data, array, expected, times):
    """None once both have refused an index."""
    used = []
    for _ in range(times):
        used.append(key := data.draw(keys(expected.shape)))
        try:
            expected = np.asarray(expected[key])
        except IndexError:
            with pytest.raises(IndexError):
                array[key]
            return None
        array = array[key]
        assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
        assert len(set(array.axes)) == array.ndim
    return array, expected


@settings(max_examples=300 * SCALE)
@given(data=st.data(), times=st.integers(1, 3))
def test_reading_agrees_with_numpy(stored, data, times):
    if both := index_both(data, stored, VALUES, times):
        np.testing.assert_array_equal(np.asarray(both[0]), both[1], strict=True)


@settings(max_examples=120 * SCALE)
@given(data=st.data(), times=st.integers(1, 2))
def test_writing_agrees_with_numpy(data, times):
    array = fsmount.create(f"memory://indexing{next(_names)}", VALUES.shape, "i4", chunks=3)
    array[...] = VALUES
    if both := index_both(data, array, VALUES, times):
        view, places = both
        shape = data.draw(shapes_within(view.shape))
        value = -1 - np.arange(np.prod(shape, dtype=int)).reshape(shape)
        view[...] = value
        expected = VALUES.copy()
        expected.reshape(-1)[places] = value
        found = np.asarray(array)
        once = np.bincount(places.ravel(), minlength=VALUES.size).reshape(VALUES.shape) < 2
        np.testing.assert_array_equal(found[once], expected[once])
        # Of values for one element, a single index keeps the last, and a chain any.
        assert (found[~once] < 0).all()
        assert times > 1 or (found == expected).all()


def test_indexing_by_name_agrees_with_xarray(stored):
    named = xarray.DataArray(VALUES, dims=[*"tzyx"])
    key = {"x": [2, 0, 2], "t": -1, "y": np.arange(7) % 2 == 0, "z": slice(None, None, -2)}
    assert stored[key].axes == named[key].dims
    np.testing.assert_array_equal(stored[key], named[key].values)
    with pytest.raises(IndexError, match="no axis 'q'; the axes are t, z, y, x"):
        stored[{"q": 0}]


@pytest.mark.parametrize("key", [1.5, "z", [0.5], (..., ...), (0,) * 5, np.ones(4, bool), 2**70])
def test_what_numpy_refuses_is_refused(stored, key):
    with pytest.raises(IndexError):
        stored[key]


def test_an_index_is_copied_and_a_view_pickles(stored):
    rows = np.array([3, 1])
    view = stored[rows, :, rows].view("flip_z")
    rows[:] = 0
    for copy in (view, pickle.loads(pickle.dumps(view))):
        np.testing.assert_array_equal(copy, VALUES[[3, 1], ::-1, [3, 1]])


def test_elements_compare_as_values(stored):
    assert stored[0, 0, 0, 1] == 1
    assert not stored[0, 0, 0, 0]
    assert int(stored[-1, -1, -1, -1]) == VALUES.max()
    assert [plane.shape for plane in stored] == [VALUES.shape[1:]] * 5


def test_scattered_points_of_a_huge_array_fetch_only_their_chunks(tmp_path, web):
    huge = zarr.create_array(tmp_path / "a", shape=(10**6,) * 3, chunks=(8, 8, 8), dtype="u1")
    points = np.random.default_rng(0).integers(0, 10**6, (3, 12))
    for value, point in enumerate(points.T.tolist(), 1):
        huge[tuple(point)] = value
    view = fsmount.open(f"{web.url}/a")[::-1][(10**6 - 1 - points[0], *points[1:])]
    assert not [request for request in web.requests if "/c/" in str(request)]
    np.testing.assert_array_equal(view, np.arange(1, 13))
    assert len([request for request in web.requests if "/c/" in str(request)]) == 12
