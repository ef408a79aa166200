"""Groups and attributes, and the ways in which one HDF5 file leads to another."""

import itertools
import json
import os

import h5py
import numpy as np
import pytest

import fsmount

VALUES = np.arange(4 * 6 * 5, dtype="u2").reshape(4, 6, 5)


def test_attributes_are_json(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs.update(text="µm", fixed=np.bytes_(b"5 \xb5m"), flag=True, one=[2.5], none=[])
        file.attrs.update(grid=np.eye(2, dtype="u1"), words=["a", "é"], pointer=file.ref)
        file.attrs["record"] = np.array((1, b"x"), [("n", "i2"), ("s", "S2")])
    assert json.loads(json.dumps(fsmount.open(tmp_path / "a.h5").attributes)) == {
        "text": "µm",
        "fixed": "5 µm",
        "flag": True,
        "one": 2.5,
        "none": [],
        "grid": [[1, 0], [0, 1]],
        "words": ["a", "é"],
        "record": {"n": 1, "s": "x"},
    }


def test_links_lead_where_they_do_in_h5py_and_a_walk_ends(tmp_path, mount):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g/h/data"] = VALUES
        file["hard"], file["g/h/up"] = file["g/h/data"], file["g"]
        links = {"soft": "/g/h", "g/near": "h/data", "g/top": "/", "gone": "/no", "self": "self"}
        file.update({name: h5py.SoftLink(target) for name, target in links.items()})
    top = mount(tmp_path / "a.h5").path
    for path in ("hard", "soft/data", "g/near", "soft/up/near"):
        np.testing.assert_array_equal(np.load(top / path / "data.npy"), VALUES)
    causes = {"g/top": "link back", "g/h/up": "link back", "gone": "not exist", "self": "circle"}
    for path, cause in causes.items():
        assert cause in json.loads((top / path / "info.json").read_text())["error"]
    assert len([*itertools.islice(os.walk(top), 500)]) < 500


def test_groups_that_all_link_to_one_another_are_followed_to_a_depth(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for one, other in itertools.permutations("abcdef", 2):
            file[f"{one}/{other}"] = h5py.SoftLink(f"/{other}")
        file["f/data"] = VALUES
    np.testing.assert_array_equal(fsmount.open(tmp_path / "a.h5", "a/b/c/f/data"), VALUES)
    with pytest.raises(fsmount.DataError, match="over 3 links"):
        fsmount.open(tmp_path / "a.h5", "a/b/c/d/f")


def write_master(path, other, raw):
    layout = h5py.VirtualLayout(VALUES.shape, "u2")
    layout[...] = h5py.VirtualSource(other, "entry/data", VALUES.shape)
    with h5py.File(path, "w") as file:
        file["linked"] = h5py.ExternalLink(other, "/entry/data")
        file["group"] = h5py.ExternalLink(other, "/entry")
        file["through"] = h5py.SoftLink("/group/data")
        file.create_virtual_dataset("virtual", layout)
        segments = [(raw, 0, 51), (raw, 51, h5py.h5f.UNLIMITED)]
        file.create_dataset("external", VALUES.shape, "u2", external=segments)


def write_parts(folder, values=VALUES):
    values.tofile(folder / "part.raw")
    with h5py.File(folder / "part.h5", "w") as file:
        file.create_dataset("entry/data", data=values, chunks=(1, 6, 5), compression="gzip")


WAYS = ["linked", "group/data", "through", "virtual", "external"]


def test_other_files_within_the_source_are_read(tmp_path, web):
    write_parts(tmp_path)
    write_master(tmp_path / "a.h5", "part.h5", "part.raw")
    write_master(tmp_path / "moved.h5", str(tmp_path / "old/part.h5"), "part.raw")
    for way in WAYS:
        np.testing.assert_array_equal(fsmount.open(tmp_path, f"a.h5.views/{way}"), VALUES)
        np.testing.assert_array_equal(fsmount.open(tmp_path, f"moved.h5.views/{way}"), VALUES)
        np.testing.assert_array_equal(
            fsmount.open(f"{web.url}/a.h5", way, allow_refs=web.url), VALUES
        )


def test_the_next_open_sees_that_another_file_has_changed(tmp_path, mount):
    write_master(tmp_path / "a.h5", "part.h5", "part.raw")
    top = mount(tmp_path).path / "a.h5.views"
    for values in (VALUES, VALUES + 1):
        write_parts(tmp_path, values)
        for way in WAYS:
            np.testing.assert_array_equal(np.load(top / way / "data.npy"), values)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_nothing_leads_outside_the_source_unless_allowed(tmp_path, is_absolute):
    for name in ("source", "private"):
        (tmp_path / name).mkdir()
    write_parts(tmp_path / "private")
    folder = tmp_path / "private" if is_absolute else "../private"
    write_master(tmp_path / "source/a.h5", f"{folder}/part.h5", f"{folder}/part.raw")
    for way in WAYS:
        with pytest.raises(fsmount.Error, match=r"outside the source.*allow_refs"):
            fsmount.open(tmp_path / "source", f"a.h5.views/{way}")
        allowed = fsmount.open(tmp_path / "source/a.h5", way, allow_refs=str(tmp_path / "private"))
        np.testing.assert_array_equal(allowed, VALUES)


def test_a_virtual_dataset_equals_h5pys(tmp_path):
    layout = h5py.VirtualLayout((9, 12, 7), "i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        first, second = (file.create_dataset(str(n), data=VALUES + 1000 * n) for n in (1, 2))
        layout[:8:2, :6, 1:6] = h5py.VirtualSource(first)
        layout[1:9:2, 3:9, 2:] = h5py.VirtualSource(second)
        layout[0, 2:5, :4] = h5py.VirtualSource(second)[3, ::2, 1:]
        layout[8, :, 0] = h5py.VirtualSource(
            file.create_dataset("row", data=np.arange(12, dtype="i1"))
        )
        layout[:4, 11, h5py.MultiBlockSlice(0, 3, 2, 2)] = h5py.VirtualSource(first)[:, 1, :4]
        expected = file.create_virtual_dataset("all", layout, fillvalue=-1)[...]
    ours = fsmount.open(tmp_path / "a.h5", "all")
    for part in (
        ...,
        np.s_[1:, ::3, 2:],
        np.s_[8, 10:, 3:],
        np.s_[[0, 1, 7], 4],
        np.s_[2, :3, 2:4],
    ):
        np.testing.assert_array_equal(ours[part], expected[part])


def test_a_virtual_dataset_is_refused_where_h5py_would_fill_in(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["short"], file["wide"] = np.arange(3, dtype="u1"), np.arange(300, 304)
        causes = {
            ("gone.h5", "data"): "gone.h5, which does not exist",
            (".", "gone"): "no such dataset",
            (".", "short"): "shape",
            (".", "wide"): "type",
            (".", "v4"): "nested",
        }
        for number, source in enumerate(causes):
            layout = h5py.VirtualLayout((4,), "u1")
            layout[:] = h5py.VirtualSource(*source, (4,))[:4]
            file.create_virtual_dataset(f"v{number}", layout)
        layout = h5py.VirtualLayout((3,), "u1", maxshape=(None,))
        source = h5py.VirtualSource("other.h5", "data", (3,), maxshape=(None,))
        layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
        file.create_virtual_dataset("v5", layout)
    for number, cause in enumerate([*causes.values(), "unlimited"]):
        with pytest.raises(fsmount.DataError, match=cause):
            fsmount.open(tmp_path, f"a.h5.views/v{number}")
