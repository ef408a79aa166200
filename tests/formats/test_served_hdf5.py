"""data.h5, as h5py, h5dump and netCDF read it, and as h5py edits it."""

import io
import json
import shutil
from types import SimpleNamespace

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

from tests.support.format_samples import info, noise, run, store, store_empty, store_ome
from tests.support.saving import commits, eventually, run_python
from tests.support.unmounted import Tree

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")

CELLS = noise((2, 6, 20, 30), "uint16")
NUMBERS = ["bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64"]
RECORD = np.dtype([("id", "<u8"), ("größe", "<f4"), ("tag", "S3"), ("is", "?")])


@pytest.fixture(scope="module")
def served(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("hdf5")
    store_ome(root / "cells", [CELLS], "czyx", [[1, 2000, 500, 250]], chunks=(1, 2, 8, 8))
    return SimpleNamespace(root=root, mount=module_mount(root, "writable", "ttl=0"))


@pytest.fixture
def dataset_of(tmp_path, engine):
    def read(values, view="", **settings):
        store(tmp_path / "a", values, **settings)
        return h5py.File(io.BytesIO(Tree(tmp_path / "a", engine).read(f"{view}/data.h5")))["data"]

    return read


def test_h5py_h5dump_and_netcdf_read_a_view(served, tmp_path):
    path, expected = served.mount / "cells/z_1-5/x_0-30_step2/data.h5", CELLS[:, 1:5, :, ::2]
    with h5py.File(path) as file:
        assert list(file) == ["data"]
        np.testing.assert_array_equal(file["data"], expected, strict=True)
        assert [axis.label for axis in file["data"].dims] == [*"czyx"]
        assert file["data"].attrs["element_size_um"].tolist() == [2, 0.5, 0.5]
    assert '"c", "z", "y", "x"' in run("h5dump", "-A", path)
    run("h5dump", "-d", "data", "-b", "LE", "-o", tmp_path / "dumped", path)
    assert (tmp_path / "dumped").read_bytes() == expected.tobytes()
    with netCDF4.Dataset(path) as file:
        file.set_auto_mask(False)
        np.testing.assert_array_equal(file["data"][...], expected)


@pytest.mark.parametrize(
    ("view", "sizes"),
    [("z_3", [2, 0.5, 0.25]), ("transpose_c+x+y+z/flip_y", [0.25, 0.5, 2]), ("z_0/y_0", None)],
)
def test_element_sizes_follow_the_space_axes(served, view, sizes):
    with h5py.File(served.mount / "cells" / view / "data.h5") as file:
        found = file["data"].attrs.get("element_size_um")
    assert (None if found is None else found.tolist()) == sizes


def test_a_stored_pixel_size_is_restated_for_the_view(dataset_of):
    stated = {"element_size_um": [4, 1, 1]}
    binned = dataset_of(CELLS[0], "bin_2", attributes=stated)
    assert binned.attrs["element_size_um"].tolist() == [8, 2, 2]


def test_a_petabyte_opens_at_its_last_element(served):
    store_empty(served.root / "vast", (2**18, 2**16, 2**15), "uint16")[-1, -1, -1] = 7
    with h5py.File(served.mount / "vast/data.h5") as file:
        assert file["data"][-1, -1, -2:].tolist() == [0, 7]


@pytest.mark.parametrize(
    "values",
    [
        *(noise((3, 4), dtype) for dtype in [*NUMBERS, "complex64", "complex128"]),
        np.array([b"a\0b", b"", b"\xffyz"]),
        np.array([(2**63, 1.5, b"abc", True), (0, -2, b"", False)], RECORD),
        np.zeros((0, 4), "int16"),
        np.array(2.5),
    ],
    ids=lambda values: f"{values.dtype.name}{values.shape}",
)
def test_values_keep_their_type(dataset_of, values):
    chunks = tuple(max(size, 1) for size in values.shape)
    np.testing.assert_array_equal(dataset_of(values, chunks=chunks)[...], values, strict=True)


def test_unicode_is_utf8(dataset_of):
    texts = ["größe", "猫🐈", ""]
    assert dataset_of(np.array(texts)).asstr()[...].tolist() == texts


def test_times_are_counts_with_their_unit(dataset_of):
    found = dataset_of(np.array(["1970-01-02", "NaT"], "M8[s]"))
    assert found[...].tolist() == [86400, found.attrs["_FillValue"]]
    assert found.attrs["units"] == "seconds since 1970-01-01"


def test_text_of_any_length_is_refused_with_a_reason(served):
    store_empty(served.root / "words", (3,), str)
    assert not (served.mount / "words/data.h5").exists()
    assert "vary in length" in info(served.mount / "words")["not_offered"]["data.h5"]["reason"]


def test_attributes_are_exact_or_json(served, tmp_path):
    same = {
        "note": 'größe "猫"\n/\\',
        "": "no name",
        "a/b c": "",
        "long": "x" * 100_000,
        "names": ["a", "", "猫"],
        "count": 2**63,
        "matrix": [[1, 2.5], [3, 4]],
        "flags": [True, False],
    }
    as_json = {
        "nul": "a\0b",
        "half": "\ud800",
        "nested": {"a": [1, None]},
        "ragged": [[1], [2, 3]],
        "mixed": [1, "1", True],
        "rounded": [2**53 + 1, 0.5],
        "huge": 10**30,
        "none": None,
        "empty": [],
        "many": [0] * 10_000,
    }
    structural = {"DIMENSION_LIST": "mine", "DIMENSION_LABELS": "mine", "CLASS": "DIMENSION_SCALE"}
    store(served.root / "noted", CELLS[0, 0], attributes=same | as_json | structural)
    path = served.mount / "noted/data.h5"
    with h5py.File(path) as file:
        found = {name: np.array(value).tolist() for name, value in file["data"].attrs.items()}
    found[""] = found.pop("attribute.")
    assert {name: found.pop(name) for name in same} == same
    assert {name: json.loads(found.pop(name)) for name in as_json} == as_json
    renamed = {f"attribute.{name}": value for name, value in structural.items()}
    assert found == renamed | {"DIMENSION_LABELS": ["y", "x"]}
    assert "DIMENSION_SCALE" in run("h5dump", "-A", path)

    with h5py.File(shutil.copyfile(path, tmp_path / "copy.h5"), "r+") as file:
        file["data"].attrs["note"], file["more"] = "changed", [1, 2]
    with h5py.File(tmp_path / "copy.h5") as file:
        assert file["data"].attrs["names"].tolist() == same["names"]
        assert (file["data"].attrs["note"], file["more"][1]) == ("changed", 2)


def test_an_element_is_edited_in_place(served):
    expected = store(served.root / "edited", CELLS.copy(), chunks=(1, 2, 8, 8))
    path = served.mount / "edited/c_1/data.h5"
    header, before = path.read_bytes()[: -CELLS[1].nbytes], commits(served.mount)
    code = """
import h5py, sys
h5py.File(sys.argv[1], "r+").close()
with h5py.File(sys.argv[1], "r+") as file:
    file["data"][3, 10, 5:9] = 7
"""
    assert (result := run_python(code, path)).returncode == 0, result.stderr
    expected[1, 3, 10, 5:9] = 7
    eventually(lambda: np.array_equal(zarr.open_array(served.root / "edited"), expected), 20)
    assert path.read_bytes() == header + expected[1].tobytes()
    assert commits(served.mount)["committed"] == before["committed"] + 1


@pytest.mark.parametrize(
    "change",
    [
        'file["data"].attrs["a"] = 1',
        'file["more"] = range(99_999)',
        'del file["data"]; file["data"] = [1]',
    ],
)
def test_an_edit_of_anything_else_is_refused_whole(served, tmp_path, change):
    store(served.root / tmp_path.name, CELLS)
    path = served.mount / tmp_path.name / "data.h5"
    before = path.read_bytes()
    code = f"""
import h5py, sys
with h5py.File(sys.argv[1], "r+") as file:
    file["data"][0] = 7
    file.flush()
    {change}
"""
    result = run_python(code, path)
    assert result.returncode == 1, result.stderr  # an exception, and no crash
    assert tmp_path.name in str(commits(served.mount)["refused"])
    assert path.read_bytes() == before
    np.testing.assert_array_equal(zarr.open_array(served.root / tmp_path.name), CELLS)
