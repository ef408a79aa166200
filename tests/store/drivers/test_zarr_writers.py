"""Zarr v2 as netCDF and older programs write it."""

import json

import netCDF4
import numcodecs
import numpy as np
import pytest

import fsmount
from tests.support.unmounted import Tree

VALUES = np.arange(96).reshape(4, 24) // 5 * 300
STORAGE = {
    "shuffled": ("i2", {"zlib": True}),
    "checked": ("f8", {"zlib": True, "fletcher32": True}),
    "big": (">i4", {"zlib": True, "endian": "big"}),
    **{name: ("f4", {"compression": name}) for name in ("zstd", "bzip2", "szip", "blosc_lz4")},
}


def netcdf(path, how="r", mode="nczarr"):
    return netCDF4.Dataset(f"file://{path}#mode={mode},file", how)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("is_quoted", [False, True])
@pytest.mark.parametrize("mode", ["nczarr", "zarr"])
def test_netcdf_filters_are_read_and_written(tmp_path, mode, is_quoted):
    with netcdf(path := tmp_path / "a", "w", mode) as file:
        file.createDimension("y", 4), file.createDimension("x", 24)
        for name, (dtype, settings) in STORAGE.items():
            file.createVariable(name, dtype, ("y", "x"), chunksizes=(4, 20), **settings)[:] = VALUES
    for name in STORAGE:
        if is_quoted:
            stated = json.loads((path / name / ".zarray").read_text(), parse_int=str)
            edit(path / name / ".zarray", **{n: stated[n] for n in ("filters", "compressor")})
        array = fsmount.open(path / name, writable=True)
        np.testing.assert_array_equal(array, VALUES, name)
        array[...] = VALUES + 1
    with netcdf(path, mode=mode) as file:
        for name in STORAGE:
            np.testing.assert_array_equal(file[name][:], VALUES + 1, name)


@pytest.mark.parametrize("mode", ["nczarr", "zarr"])
def test_scalars_characters_and_strings(tmp_path, mode):
    with netcdf(path := tmp_path / "a", "w", mode) as file:
        file.createDimension("n", 2)
        file.createVariable("height", "f8")[...] = 4.5
        file.createVariable("letter", "S1", ("n",), fill_value=b"z")
        file.createVariable("unwritten", str, ("n",), fill_value="none")
        file.createVariable("word", str, ("n",))[0] = "é"
    group = fsmount.open(path, writable=True)
    expected = {
        "height": 4.5,
        "letter": [b"z", b"z"],
        "unwritten": [b"none", b"none"],
        "word": ["é".encode(), b""],
    }
    assert {name: np.array(group[name]).tolist() for name in expected} == expected
    group["height"][...], group["word"][1] = 2, b"new"
    with netcdf(path, mode=mode) as file:
        assert (file["height"][...], list(file["word"][:])) == (2, ["é", "new"])


def test_attributes_have_their_types_and_netcdf_keeps_its_own(tmp_path, engine):
    stated = {"units": "1", "edges": "[1,2]", "scale_factor": np.float32(0.1), "whole": 2.0}
    with netcdf(path := tmp_path / "a", "w") as file:
        file.title = "12"
        file.createDimension("n", 2)
        file.createVariable("v", "i2", ("n",)).setncatts(stated | {"limit": np.inf})
    group = fsmount.open(path)
    assert group.attributes == {"title": "12"}
    expected = stated | {"scale_factor": float(np.float32(0.1)), "limit": np.inf}
    assert repr(dict(group["v"].attributes)) == repr(expected | {"_ARRAY_DIMENSIONS": ["n"]})
    (tmp_path / "served.nc").write_bytes(Tree(path, engine).read("dataset.nc"))
    with netCDF4.Dataset(tmp_path / "served.nc") as served:
        assert served["v"].units == "1"
        assert "nczarr" not in str([served.ncattrs(), served["v"].ncattrs()])


@pytest.mark.parametrize("dtype", ["i1", "i2", "f4", "f8"])
def test_what_netcdf_never_wrote_is_missing_as_it_is_there(tmp_path, engine, dtype):
    with netcdf(path := tmp_path / "a", "w") as file:
        file.createDimension("n", 3)
        file.createVariable("v", dtype, ("n",))[0] = 1
    with netcdf(path) as file:
        expected = file["v"][:].tolist()
    array = Tree(path / "v", engine).top.path.array
    values = array.read((range(3),))
    assert [None if v == array.description.missing_value else v for v in values] == expected


@pytest.mark.parametrize("release", ["4.8.0", "4.8.1", "4.9.2"])
def test_older_generations_of_nczarr(tmp_path, release):
    """Laid out as the `ncgen` of each release does it."""
    text_type = {"4.8.0": "2", "4.8.1": "<U1", "4.9.2": ">S1"}[release]
    (tmp_path / ".zgroup").write_text('{"zarr_format": 2}')
    (tmp_path / ".zattrs").write_text(
        json.dumps({"_NCProperties": f"version=2,netcdf={release},nczarr=2.0.0"})
    )
    variables = {
        "text": (">S1" if release == "4.9.2" else "<U1", "", ["/g/row", "/n"], [1, 2], b"ab"),
        "scalar": ("<i2", [-1] if release == "4.8.0" else -1, [], [1], b"\7\0"),
    }
    for name, (dtype, fill, references, shape, chunk) in variables.items():
        array = {"zarr_format": 2, "shape": shape, "chunks": shape, "dtype": dtype, "order": "C"}
        documents = {".zarray": array | {"fill_value": fill}, ".zattrs": {"units": 1}}
        own, types = {"dimrefs": references}, {"types": {"units": text_type}}
        if release == "4.8.0":
            documents |= {".nczvar": own, ".nczattr": types}
        else:
            spell = str.upper if release == "4.8.1" else str
            documents[".zarray"][spell("_nczarr_array")] = own
            documents[".zattrs"][spell("_nczarr_attr")] = types
        (tmp_path / name).mkdir()
        for file, content in documents.items():
            (tmp_path / name / file).write_text(json.dumps(content))
        (tmp_path / name / ".".join("0" * len(shape))).write_bytes(chunk)
    text, scalar = (fsmount.open(tmp_path)[name] for name in variables)
    assert (text.axes, np.array(text).tolist()) == (("row", "n"), [[b"a", b"b"]])
    assert (np.array(scalar).tolist(), scalar.attributes["units"]) == (7, "1")


def test_an_nczarr_array_is_not_resized_apart_from_its_dimensions(tmp_path):
    with netcdf(path := tmp_path / "a", "w") as file:
        file.createDimension("n", 2)
        file.createVariable("v", "i2", ("n",))
    with pytest.raises(fsmount.Error, match="resize it with netCDF"):
        fsmount.open(path / "v", writable=True).resize((3,))


@pytest.mark.parametrize(
    ("changes", "fill", "codec"),
    [
        ({"fill_value": [7]}, 7, None),
        ({"fill_value": "7"}, 7, None),
        ({"fill_value": 7.0, "shape": [4.0], "zarr_format": "2"}, 7, None),
        ({"fill_value": "NaN"}, 0, None),
        ({"fill_value": -1, "dtype": "u1"}, 255, None),
        ({"fill_value": ["nan"], "dtype": "<f4"}, np.nan, None),
        ({"fill_value": 2, "dtype": "<c8"}, 2, None),
        ({"fill_value": 1, "dtype": "|b1"}, True, None),
        ({"fill_value": 0, "dtype": "|S1"}, b"", None),
        ({"compressor": {"type": "raw"}}, 0, None),
        ({"compressor": {"id": "raw"}, "filters": []}, 0, None),
        ({"compressor": {}, "order": None}, 0, None),
        ({"compressor": {"id": "gzip", "level": "5", "useZlib": False}}, 0, numcodecs.GZip()),
        ({"compressor": {"id": "blosc", "shuffle": "BIT", "nthreads": 1}}, 0, numcodecs.Blosc()),
        ({"compressor": {"id": "zstd", "level": 3, "nbWorkers": 0}}, 0, numcodecs.Zstd()),
    ],
)
def test_a_zarray_that_can_mean_only_one_thing(tmp_path, changes, fill, codec):
    usual = {"zarr_format": 2, "shape": [4], "chunks": [2], "dtype": "|u1", "order": "C"}
    (tmp_path / ".zarray").write_text(json.dumps(usual | changes))
    stored = np.array([1, 0], (usual | changes)["dtype"])
    (tmp_path / "0").write_bytes(codec.encode(stored) if codec else stored.tobytes())
    array = fsmount.open(tmp_path, writable=True)
    np.testing.assert_array_equal(array, np.array([*stored, fill, fill], stored.dtype))
    array[:2] = stored[::-1]
    chunk = (tmp_path / "0").read_bytes()
    assert bytes(codec.decode(chunk) if codec else chunk) == stored[::-1].tobytes()


@pytest.mark.parametrize(
    "changes", [{"fill_value": [1, 2]}, {"fill_value": 1.5}, {"compressor": {"type": "gzip2"}}]
)
def test_a_zarray_whose_meaning_is_unknown_is_refused(tmp_path, changes):
    usual = {"zarr_format": 2, "shape": [4], "chunks": [2], "dtype": "|u1", "order": "C"}
    (tmp_path / ".zarray").write_text(json.dumps(usual | changes))
    with pytest.raises(fsmount.Error, match=r"\.zarray"):
        fsmount.open(tmp_path)
