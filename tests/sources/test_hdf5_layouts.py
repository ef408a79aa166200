"""HDF5's layouts, indexes, filters and types, written by h5py and compared with what it reads."""

import ctypes
import os
import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5f, h5p, h5s, h5t

import fsmount
from tests.support import hdf5_filters
from tests.support.hdf5_filters import FILTERS


def noise(shape, dtype, seed=0, most=100):
    return np.random.default_rng(seed).integers(0, most, shape).astype(dtype)


def assert_same(path, *names):
    with h5py.File(path) as file:
        for name in names or file:
            expected, ours = np.asarray(file[name][()]), fsmount.open(path, name)
            assert ours.shape == expected.shape, name
            np.testing.assert_array_equal(ours[...], expected, err_msg=name)
            if expected.ndim and min(expected.shape) > 1:
                crop = tuple(slice(1, None, 1 + axis) for axis in range(expected.ndim))
                np.testing.assert_array_equal(ours[crop], expected[crop], err_msg=name)


def create(file, name, stored, shape, plan=None):
    return h5py.Dataset(h5d.create(file.id, name.encode(), stored, h5s.create_simple(shape), plan))


@pytest.mark.parametrize(
    ("version", "compression"),
    [("earliest", "gzip"), ("v110", None), ("v110", "gzip"), ("latest", "gzip")],
)
def test_every_index_with_unwritten_and_edge_chunks(tmp_path, version, compression):
    limits = {"fixed": None, "roomy": (150, 170), "rows": (None, 101), "columns": (130, None)}
    with h5py.File(tmp_path / "a.h5", "w", libver=version, userblock_size=512) as file:
        for name, most in (limits | {"both": (None, None)}).items():
            settings = {"maxshape": most, "compression": compression, "fillvalue": 7}
            dataset = file.create_dataset(name, (121, 101), ">i2", chunks=(2, 3), **settings)
            dataset[:40], dataset[100:, 31:] = noise((40, 101), "i2"), noise((21, 70), "i2", 1)
            file.create_dataset(f"blank_{name}", (9, 9), "u1", chunks=(2, 2), **settings)
        file.create_dataset("one", data=noise((5, 6), "f4"), chunks=(5, 6), compression=compression)
        plan = h5p.create(h5p.DATASET_CREATE)
        plan.set_chunk((3, 4))
        plan.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        create(file, "implicit", h5t.STD_U16LE, (10, 11), plan)[...] = noise((10, 11), "u2")
    assert_same(tmp_path / "a.h5")


def test_the_pages_of_a_long_extensible_array(tmp_path):
    starts = [0, 3, 200, 9000, 131_000, 140_000, 600_000, 2_000_000]
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        dataset = file.create_dataset("a", (3_000_000,), "u4", chunks=(1,), maxshape=(None,))
        for start in starts:
            dataset[start : start + 90] = np.arange(start, start + 90)
        expected = [dataset[start : start + 1200] for start in [*starts, 2_900_000]]
    ours = fsmount.open(tmp_path / "a.h5", "a")
    for start, values in zip([*starts, 2_900_000], expected, strict=True):
        np.testing.assert_array_equal(ours[start : start + 1200], values)


@pytest.fixture(scope="module")
def filtered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filtered")
    clean = {name: value for name, value in os.environ.items() if name != "HDF5_PLUGIN_PATH"}
    subprocess.run([sys.executable, "-P", hdf5_filters.__file__, folder], check=True, env=clean)
    return folder


@pytest.mark.parametrize("number", range(len(hdf5_filters.DTYPES)), ids=hdf5_filters.DTYPES)
def test_filters(filtered, number):
    ours = fsmount.open(filtered / f"{number}.h5")
    with np.load(filtered / f"{number}.npz") as expected:
        assert sorted(ours) == sorted(FILTERS)
        for name in FILTERS:
            for part in (..., np.s_[1:, 1::2]):
                np.testing.assert_array_equal(ours[name][part], expected[name][part], err_msg=name)


def test_a_chunk_may_skip_any_of_its_filters(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        settings = {"chunks": (4, 8), **FILTERS["shuffle_gzip"]}
        dataset = file.create_dataset("a", data=noise((12, 8), "u2"), **settings)
        dataset.id.write_direct_chunk((4, 0), noise(64, "u1").tobytes(), filter_mask=2)
        dataset.id.write_direct_chunk((8, 0), noise(64, "u1").tobytes(), filter_mask=3)
    assert_same(tmp_path / "a.h5")


@pytest.mark.parametrize("settings", [{}, {"chunks": (4, 3), **FILTERS["shuffle_gzip"]}])
def test_types(tmp_path, settings):
    record = np.dtype([("a", "u1"), ("b", ">f8"), ("c", "S3"), ("d", "<i2", (2,))], align=True)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for dtype in ["?", "<f2", ">i8", "<c8", ">c16", "S5", record]:
            file.create_dataset(np.dtype(dtype).str, data=noise((9, 7), dtype), **settings)
        colours = h5py.enum_dtype({"red": 0, "blue": 1}, ">i2")
        file.create_dataset("enum", data=noise((9, 7), colours, most=2), **settings)
        file.create_dataset("arrays", (9, 7), "(2,3)>u2", **settings)[...] = noise(
            (9, 7, 2, 3), "u2"
        )
    assert_same(tmp_path / "a.h5")


def test_other_layouts_and_unusual_types(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=1024) as file:
        file["scalar"], file["empty"], file["long"] = (
            2.5,
            np.empty((0, 3)),
            noise((700, 900), ">u2"),
        )
        file.create_dataset("unwritten", (4, 5), ">f4", fillvalue=np.nan)
        compact = h5p.create(h5p.DATASET_CREATE)
        compact.set_layout(h5d.COMPACT)
        create(file, "compact", h5t.STD_I32BE, (4, 5), compact)[...] = noise((4, 5), "i4")
        narrow, packed = h5t.STD_I16LE.copy(), h5p.create(h5p.DATASET_CREATE)
        narrow.set_precision(9)
        narrow.set_offset(3)
        packed.set_chunk((3, 3))
        packed.set_filter(h5py.h5z.FILTER_NBIT)
        for name, plan in {"narrow": None, "nbit": packed}.items():
            create(file, name, narrow, (4, 5), plan)[...] = noise((4, 5), "i2") - 50
        for name, padding in {"ended": h5t.STR_NULLTERM, "spaced": h5t.STR_SPACEPAD}.items():
            (text := h5t.C_S1.copy()).set_size(4)
            text.set_strpad(padding)
            stored = np.array(
                [b"a\0bc", b"a b ", b"abcd"] if name == "ended" else [b"a b ", b" "], "S4"
            )
            create(file, name, text, stored.shape).id.write(h5s.ALL, h5s.ALL, stored, text)
    assert_same(tmp_path / "a.h5")


def test_text_of_any_length(tmp_path):
    texts = ["", "Zürich", "x" * 5000] * 2000
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["plain"], file["one"] = texts, "é"
        file.create_dataset("packed", data=texts[:10], chunks=(4,), compression="gzip")
    assert np.asarray(fsmount.open(tmp_path / "a.h5", "plain")[...]).tolist() == texts
    assert np.asarray(fsmount.open(tmp_path / "a.h5", "packed")[1:]).tolist() == texts[1:10]
    assert np.asarray(fsmount.open(tmp_path / "a.h5", "one")[...]).tolist() == "é"


def test_what_is_not_read_is_refused_alone(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["fine"], file["null"] = [1, 2], h5py.Empty("f4")
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
        file.create_dataset("pointers", (2,), h5py.ref_dtype)
        file.create_dataset("lossy", data=noise((8, 8), "f4"), **hdf5plugin.Zfp())
    reasons = {"null": "null", "ragged": "varying", "pointers": "references", "lossy": "32013"}
    for name, reason in reasons.items():
        with pytest.raises(fsmount.DataError, match=rf"a\.h5: /{name} is not read.*{reason}"):
            fsmount.open(tmp_path / "a.h5", name)
    assert_same(tmp_path / "a.h5", "fine")


@pytest.mark.parametrize(
    ("version", "mark", "cause"),
    [("earliest", None, "Fletcher"), ("earliest", b"TREE\1", "index"), ("v110", b"FADB", "index")],
)
def test_damage_is_an_error(tmp_path, version, mark, cause):
    with h5py.File(path := tmp_path / "a.h5", "w", libver=version) as file:
        dataset = file.create_dataset("a", data=noise(99, "u2"), chunks=(10,), fletcher32=True)
        chunk = dataset.id.get_chunk_info(3).byte_offset
    data = bytearray(path.read_bytes())
    data[data.index(mark) + 32 if mark else chunk] ^= 1
    path.write_bytes(data)
    with pytest.raises(fsmount.DataError, match=rf"a\.h5.*{cause}"):
        fsmount.open(path, "a").read()


@pytest.mark.parametrize("kept", [20, 1000, -1])
def test_a_file_that_is_cut_short_is_named(tmp_path, kept):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=noise(5000, "u2"), chunks=(100,))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(fsmount.DataError, match=r"a\.h5.*cut short"):
        fsmount.open(path, "a")


@pytest.mark.parametrize("dtype", ["u1", "i1", "<i2", ">u2", ">i4", "<u4", "<i8"])
def test_packed_integers(tmp_path, dtype):
    bits, least = 8 * np.dtype(dtype).itemsize, np.iinfo(dtype).min
    # Each row is a chunk that needs one more bit.
    rows = [noise(21, "u8", n, 1 << min(n, 62)).astype(dtype) + least // 3 for n in range(bits + 1)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, (stated, fill) in enumerate([(0, None), (0, rows[3][0]), (5, None), (bits, 1)]):
            settings = {"chunks": (1, 21), "scaleoffset": stated, "fillvalue": fill}
            file.create_dataset(str(name), data=rows, dtype=dtype, **settings)
    assert_same(tmp_path / "a.h5")


def test_settings_that_only_the_c_library_offers(tmp_path):
    library, values = ctypes.CDLL(h5p.__file__), noise((41, 50), "u2")
    settings = h5p.create(h5p.FILE_CREATE)
    settings.set_sizes(4, 4)
    assert library.H5Pset_istore_k(ctypes.c_int64(settings.id), 100) == 0
    plan = h5p.create(h5p.DATASET_CREATE)
    plan.set_chunk((2, 3))
    plan.set_shuffle()
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_libver_bounds(h5f.LIBVER_EARLIEST, h5f.LIBVER_LATEST)
    with h5py.File(h5f.create(bytes(tmp_path / "a.h5"), fcpl=settings, fapl=access)) as file:
        create(file, "wide_nodes", h5t.STD_U16LE, values.shape, plan)[...] = values
        assert library.H5Pset_chunk_opts(ctypes.c_int64(plan.id), 2) == 0
        create(file, "unfiltered_edges", h5t.STD_U16LE, values.shape, plan)[...] = values
    assert_same(tmp_path / "a.h5")
