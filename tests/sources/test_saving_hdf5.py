"""h5py saves a whole file over data.h5."""

import contextlib

import h5py
import numpy as np
import pytest

from tests.support.saved_volumes import UNITS, VALUES, Group, serve
from tests.support.saving import run_python


@pytest.fixture(scope="module")
def served(module_mount, tmp_path_factory):
    return serve(module_mount, tmp_path_factory)


@pytest.fixture
def group(served, tmp_path):
    return Group(served, tmp_path.name)


def read(path):
    with h5py.File(path) as file:
        return file["data"][...], dict(file["data"].attrs)


@pytest.mark.parametrize(
    "settings", [{}, {"dtype": ">f8"}, {"chunks": (1, 2, 4), "compression": "gzip"}]
)
def test_a_save_is_merged_and_reads_back(group, settings):
    values, attributes = read(path := group / "a/flip_y/z_1-3/data.h5")
    expected = VALUES.copy()
    group.stored("a")[1, 0, 0] = expected[1, 0, 0] = 7
    values[1, 0] = expected[2, -1] = 9
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=values, **settings).attrs.update(attributes)
    group.assert_holds("a", expected)
    assert dict(group.stored("a").attrs) == {"dimension_units": UNITS}
    np.testing.assert_array_equal(read(path)[0], expected[1:3, ::-1])


def test_labels_order_the_axes_and_attributes_are_stored(group):
    with h5py.File(group / "a/data.h5", "w") as file:
        dataset = file.create_dataset("result", data=VALUES.T + 1)
        dataset.attrs.update(element_size_um=[0.25, 0.5, 3], note="Zoë's")
        for dimension, label in zip(dataset.dims, "xyz", strict=True):
            dimension.label = label
    group.assert_holds("a", VALUES + 1)
    stored = dict(group.stored("a").attrs)
    assert stored == {"dimension_units": ["3.0 um", *UNITS[1:]], "note": "Zoë's"}


FAULTS = {
    "shape": lambda file: file.create_dataset("data", data=VALUES[1:]),
    "does not fit": lambda file: file.create_dataset("data", data=VALUES + 0.5),
    "one dataset": lambda file: file.update(data=VALUES + 1, other=VALUES),
    "scale_factor": lambda f: f.create_dataset("data", data=VALUES + 1).attrs.update(
        scale_factor=2
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_misfit_is_refused_with_its_reason(group, cause):
    with contextlib.suppress(OSError, RuntimeError), h5py.File(group / "a/data.h5", "w") as file:
        FAULTS[cause](file)
    assert cause in group.refusal("a")
    group.assert_holds("a", VALUES)


def test_a_file_that_is_cut_short_never_commits(group, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = VALUES + 1
    with pytest.raises(OSError, match="Errno"):
        (group / "a/data.h5").write_bytes((tmp_path / "a.h5").read_bytes()[:-3])
    assert "cut short" in group.refusal("a")
    group.assert_holds("a", VALUES)


def test_a_refusal_does_not_crash_the_writer(group):
    code = "import h5py, sys\nwith h5py.File(sys.argv[1], 'w') as f: f['data'] = [1, 2]"
    assert run_python(code, group / "a/data.h5").returncode == 1
