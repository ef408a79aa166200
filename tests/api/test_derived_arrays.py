"""Stacks, overlays and computed arrays, against NumPy and SciPy, from Python and in a mount."""

import errno
import functools
import pickle

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy import ndimage

import fsmount
from fsmount.config.mount_file import plan_mount
from fsmount.errors import UsageError
from tests.support.needs import IS_LONG
from tests.support.saving import create, noise

A, B = noise((9, 20, 30), 1), noise((9, 20, 30), 2)
OVERLAID = np.full((11, 23, 30), 7, "uint16")
OVERLAID[2:, :20], OVERLAID[:9, 3:] = A, B

MOUNT_FILE = """
[datasets.lab]
source = "lab.zarr"

[datasets.stacked]
stack = ["lab/a", "lab/b/flip_x"]
axis = "t"

[datasets.joined]
concat = ["lab/a", "lab/b/y_0-5"]
axis = "y"
view = "z_1-3"

[datasets.overlaid]
overlay = ["lab/a", "lab/b"]
offsets = [[2, 0, 0], [0, 3, 0]]
fill_value = 7

[datasets.smooth]
function = "scipy.ndimage:gaussian_filter"
input = "lab/a/as_float32"
arguments = { sigma = 1 }
halo = 4

[datasets.ramp]
function = "mine.py:ramp"
shape = [4, 1048576]
dtype = "int32"
chunks = [1, 1048576]
"""
FUNCTIONS = """
import numpy as np

def ramp(box):
    if box[0].start == 2:
        raise ZeroDivisionError("row two")
    return np.mgrid[box].sum(0)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("derived")
    create(folder / "lab.zarr", "a", A, chunks=(4, 8, 8))
    create(folder / "lab.zarr", "b", B, chunks=(3, 20, 7))
    (folder / "lab.toml").write_text(MOUNT_FILE)
    (folder / "mine.py").write_text(FUNCTIONS)
    return folder


@pytest.fixture(scope="module")
def cases(folder):
    a, b = (fsmount.open(folder / "lab.zarr", name) for name in "ab")
    median = functools.partial(ndimage.median_filter, size=(3, 5, 1))
    return [
        (fsmount.stack([a, b, a], "t", position=1), np.stack([A, B, A], 1)),
        (fsmount.concat([a[:, 3:], b[:, ::-2]], "y"), np.concatenate([A[:, 3:], B[:, ::-2]], 1)),
        (fsmount.overlay([a, b], [(2, 0, 0), (0, 3, 0)], fill_value=7), OVERLAID),
        (fsmount.map_chunks(median, a[1:], halo={"z": 1, "y": 2}), median(A[1:])),
        (fsmount.map_chunks(np.sqrt, b, dtype="f4", chunks=5), np.sqrt(B)),
        (fsmount.computed(A.__getitem__, A.shape, "uint16", chunks=7), A),
    ]


@settings(max_examples=3000 if IS_LONG else 150)
@given(data=st.data())
def test_any_part_agrees_with_numpy_or_scipy(cases, data):
    array, expected = data.draw(st.sampled_from(cases))
    lists = st.lists(st.integers(0, expected.shape[1] - 1)).map(lambda rows: np.s_[:, rows])
    key = data.draw(hnp.basic_indices(expected.shape, allow_newaxis=True) | lists)
    np.testing.assert_array_equal(np.asarray(array[key]), np.asarray(expected[key]), strict=True)


def test_they_pickle(cases):
    for array, expected in cases:
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(array)), expected)


def test_a_write_to_a_concatenation_reaches_each_part_and_what_is_made_from_it(tmp_path):
    parts = [fsmount.create(tmp_path / name, 3, "int16") for name in "ab"]
    joined = fsmount.concat(parts)
    negated = fsmount.map_chunks(np.negative, joined)
    assert not negated.read().any()
    joined[2:5] = [1, 2, 3]
    found = [zarr.open_array(tmp_path / name)[...].tolist() for name in "ab"]
    assert found == [[0, 0, 1], [2, 3, 0]]
    assert negated.read().tolist() == [0, 0, -1, -2, -3, 0]


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda a: fsmount.stack([a, a.view("as_int32")], "t"), "an as_ view"),
        (lambda a: fsmount.stack([a, a], "z"), "a name other than"),
        (lambda a: fsmount.concat([a, a[:, 1:]], "z"), "20 positions in array 0"),
        (lambda a: fsmount.overlay([a, A]), "not ndarray"),
        (lambda a: fsmount.map_chunks(np.ravel, a).read(), r"ravel\(\).*gave the shape"),
        (lambda a: fsmount.map_chunks(np.sqrt, a).read(), "gave float32"),
    ],
)
def test_a_mistake_names_its_cause(folder, attempt, cause):
    with pytest.raises(fsmount.Error, match=cause):
        attempt(fsmount.open(folder / "lab.zarr", "a"))


@pytest.fixture(scope="module")
def mounted(folder, module_mount):
    return module_mount(folder / "lab.toml")


def test_a_mount_file_derives_the_same_arrays(mounted, folder):
    expected = {
        "stacked": np.stack([A, B[..., ::-1]]),
        "joined": np.concatenate([A, B[:, :5]], 1)[1:3],
        "overlaid": OVERLAID,
        "smooth": ndimage.gaussian_filter(A.astype("f4"), 1),
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(np.load(mounted / name / "data.npy"), values, strict=True)
        np.testing.assert_array_equal(tifffile.imread(mounted / f"{name}.tif"), values)
        np.testing.assert_array_equal(fsmount.open(folder / "lab.toml", name), values)


def test_imagej_opens_a_smoothed_volume(mounted, imagej):
    imagej.open(mounted / "smooth/data.tif")
    np.testing.assert_array_equal(imagej.plane(8), ndimage.gaussian_filter(A.astype("f4"), 1)[8])


def test_a_function_that_raises_fails_only_its_chunk(mounted):
    with open(mounted / "ramp/data.raw", "rb", buffering=0) as file:

        def first_of(row):
            file.seek(row << 22)
            return np.frombuffer(file.read(8), "<i4").tolist()

        with pytest.raises(OSError, match=f"Errno {errno.EIO}"):
            first_of(2)
        assert [first_of(row) for row in (0, 1, 3)] == [[0, 1], [1, 2], [3, 4]]
    assert "ZeroDivisionError: row two" in mounted.log()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('stack = ["lab/a"]', "axis is missing"),
        ('stack = ["labs/a"]\naxis = "t"', "did you mean lab"),
        ('concat = ["new"]\naxis = "z"', "made from itself"),
        ('function = "https://example.org/a.py:f"\ninput = "lab/a"', "a local file or a module"),
        ('function = "absent.py:f"\ninput = "lab/a"', "does not exist"),
        ('function = "numpy:sqrt"\ninput = "lab/a"\nhalos = 1', "did you mean halo"),
    ],
)
def test_a_mistake_in_a_recipe_names_its_table(tmp_path, text, cause):
    (path := tmp_path / "a.toml").write_text(f'datasets.lab.source = "x"\n[datasets.new]\n{text}')
    with pytest.raises(UsageError, match=rf"\[datasets\.new\].*{cause}"):
        plan_mount(str(path), {})


def test_a_mount_file_within_a_source_is_only_a_file(folder):
    with pytest.raises(fsmount.UsageError):
        fsmount.open(folder, "lab.toml/ramp")
