"""Whatever NumPy saves in a group reads back the same, as an array or as an ordinary file."""

import numpy as np
import pytest
import zarr

from tests.support import volumes
from tests.support.saving import noise
from tests.support.staging import as_npy

pytestmark = pytest.mark.filterwarnings(
    "ignore:Object at", "ignore:Stored array in format", "ignore:Custom dtypes", "ignore:The data"
)


def filled(dtype, shape=(3,)):
    """No byte is zero, so that none can be lost unnoticed."""
    values = np.zeros(shape, dtype)
    raw = np.arange(values.nbytes) % 60 + 1
    return np.frombuffer(raw.astype("u1").tobytes(), dtype).reshape(shape) if raw.size else values


NUMBERS = ["i1", "u1", "i2", "u2", "i4", "u4", "l", "L", "q", "Q", "f2", "f4", "f8", "c8", "c16"]
ARRAYS = {
    **{f"{code} {at}": filled(code) for at, code in enumerate(NUMBERS)},
    **{f"big {code}": filled(f">{code}") for code in ("u2", "i8", "f2", "c16", "M8[s]")},
    **{code: filled(code) for code in ("M8[D]", "M8[25us]", "m8[ns]", "m8", "S3", "V5")},
    "bool": np.array([True, False]),
    "text": np.array(["ab", "\N{MICRO SIGN}"]),
    "big text": np.array(["ab", "c"], ">U2"),
    "not a time": np.array(["NaT", "1970"], "M8[s]"),
    "negative zero": np.array([-0.0, -0.0]),
    "nan": np.array([0x7FC00001, 0xFFC00000], "u4").view("f4"),
    "records": filled([("a", "i4"), ("b", "f8"), ("c", "S2")]),
    "big records": filled([("a", ">i4"), ("b", ">f8")]),
    "records of times": filled([("a", "M8[s]"), ("b", "m8[D]")]),
    "records of text": np.array([("ab", True)], [("a", "U2"), ("b", "?")]),
    "unicode field": filled([("\N{GREEK SMALL LETTER ALPHA}", "u2")]),
    "scalar": filled("f4", ()),
    "scalar text": np.array("abc"),
    "scalar record": filled([("a", "i4"), ("b", "f8")], ()),
    "fortran": np.asfortranarray(filled(">i4", (2, 3, 4))),
    "32 axes": filled("u1", (1,) * 30 + (2, 3)),
}
MAY_BE_FILES = {
    "longdouble": filled("g"),
    "big longdouble": filled(">g"),
    "clongdouble": filled("G"),
    "records of longdouble": filled([("a", "g")]),
    "subarray": filled([("a", "i4"), ("b", "f8", (2,))]),
    "nested subarray": filled([("a", [("b", "u1", (2, 2))])]),
    "aligned": filled(np.dtype([("a", "u1"), ("b", "f8")], align=True)),
    "padded": filled({"names": ["a"], "formats": ["u2"], "offsets": [2], "itemsize": 8}),
    "titles": filled([(("title", "a"), "u2")]),
    "mixed orders": filled([("a", ">i4"), ("b", "<i4")]),
    "no unit": np.array(["NaT"], "M8"),
    "nested": filled([("a", "u1"), ("b", [("c", "i2"), ("d", "f4")])]),
    "latin field": filled([("\N{MICRO SIGN}", "u2")]),
    "many fields": filled([(f"field_{n}", "u1") for n in range(300)]),
    "too many fields": filled([(f"field_{n}", "u1") for n in range(900)]),
    "empty field": filled([("a", "u1"), ("b", "S0")]),
    "no fields": filled([]),
    "no width": filled("V0"),
    "no values": filled("f4", (0, 3)),
    "object": np.array([1, "a", None], object),
    "records of objects": np.array([(1, "a")], [("a", "u1"), ("b", "O")]),
    "strings": np.array(["a", "bc"], np.dtypes.StringDType()),
    "33 axes": filled("u1", (1,) * 31 + (2, 3)),
    "64 axes": filled("u1", (1,) * 62 + (2, 3)),
}


@pytest.mark.parametrize("version", [2, 3])
def test_every_type_reads_back(lab, version):
    zarr.create_group(lab.store(), zarr_format=version)
    for name, values in (ARRAYS | MAY_BE_FILES).items():
        np.save(lab / f"{name}.npy", values)
    for name, values in (ARRAYS | MAY_BE_FILES).items():
        assert (lab.later / f"{name}.npy").read_bytes() == as_npy(values), name
        if name in ARRAYS or lab.store(name).exists():
            stored = np.asarray(zarr.open_array(lab.store(name), mode="r")[...])
            assert stored.shape == values.shape, name
            assert stored.dtype.newbyteorder("<") == values.dtype.newbyteorder("<"), name
            assert stored.astype(values.dtype).tobytes() == values.tobytes(), name
        else:
            assert lab.store(f"{name}.npy").read_bytes() == as_npy(values), name


def test_labels_may_be_saved_as_longdouble(lab):
    volumes.ome_image(lab.store("a"), volumes.pyramid_of(values := noise((2, 8, 8))), chunk=4)
    for name, saved in {"whole": values.astype("g"), "halves": values.astype("g") + 0.5}.items():
        np.save(lab / f"a/labels/{name}.npy", saved)
    np.testing.assert_array_equal(lab.group("a/labels/whole")["0"][...], values)
    np.testing.assert_array_equal(np.load(lab.later / "a/labels/whole.npy"), values)
    np.testing.assert_array_equal(np.load(lab.store("a/labels/halves.npy")), values + 0.5)
