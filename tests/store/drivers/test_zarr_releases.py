"""What the newest zarr-python writes, and what we write, whichever release is installed."""

import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import zarr

import fsmount
from tests.support.needs import require
from tests.support.unmounted import Tree, create_array

NEWEST_PYTHON = Path(__file__).parents[3] / ".tools/newest/bin/python"
RECORD = [("id", "<i4"), ("place", [("y", "<f4"), ("x", "<f8")]), ("tag", "S3")]
VALUES = np.array([(n, (n / 2, -n), b"t%d" % n) for n in range(8)], RECORD)
FILL = (7, (1.5, 2.5), b"no")
RECORD_LAYOUTS = ("plain", "sharded", "big-endian")

WRITE = f"""
import imagecodecs.zarr as images, numpy as np, zarr
from zarr.codecs import BytesCodec, CastValue, ScaleOffset, ShardingCodec

layouts = [{{}}, {{"shards": (4,)}}, {{"serializer": BytesCodec(endian="big")}}]
for name, layout in zip({RECORD_LAYOUTS}, layouts):
    array = zarr.create_array(
        name, shape=(8,), chunks=(2,), dtype={RECORD}, fill_value={FILL}, **layout
    )
    array[:6] = np.array({VALUES[:6].tolist()}, array.dtype)
scaling = [ScaleOffset(offset=5, scale=4)]
zarr.create_array("scaled", data=np.arange(8.0), chunks=(2,), shards=(4,), filters=scaling)
zarr.create_array("scaled integers", data=np.arange(8, dtype="i2"), filters=scaling)
nan_as_zero = {{"encode": [("NaN", 0)], "decode": [(0, "NaN")]}}
packing = [ScaleOffset(offset=-1, scale=4), CastValue(data_type="uint8", scalar_map=nan_as_zero)]
shards = {{"chunks": (8,), "serializer": ShardingCodec(chunk_shape=(2,)), "compressors": None}}
for name, layout in [("packed", {{"chunks": (3,)}}), ("packed shards", shards)]:
    array = zarr.create_array(
        name, shape=(8,), dtype="f4", fill_value=np.nan, filters=packing, **layout
    )
    array[:6] = [0, 0.26, np.nan, 0.75, 1, 1.25]
images.register_codecs()
plane = np.arange(24, dtype="u2").reshape(4, 6)
zarr.create_array("images", data=plane, serializer=images.Png(), compressors=None)
layout = {{"filters": [images.Delta(axis=0)], "compressors": images.Lzw()}}
zarr.create_array("differences", data=plane, **layout)
with zarr.config.set({{"array.rectilinear_chunks": True}}):
    zarr.create_array("rectilinear", shape=(8,), chunks=[[3, 5]], dtype="u1")[:] = 1
"""


def newest(script, folder):
    require(NEWEST_PYTHON.exists(), "the newest Python, which scripts/test installs")
    command = [NEWEST_PYTHON, "-W", "ignore", "-c", script]
    return subprocess.check_output(command, cwd=folder, text=True, timeout=120).strip()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    newest(WRITE, folder := tmp_path_factory.mktemp("newest"))
    return folder


def read_by_newest(path):
    return newest("import zarr; print(zarr.open_array('.')[...].tolist())", path)


def change_metadata(path, **changes):
    document = path / "zarr.json"
    document.write_text(json.dumps(json.loads(document.read_text()) | changes))


@pytest.mark.parametrize("layout", RECORD_LAYOUTS)
def test_structs_are_read_and_written(written, layout):
    path = written / layout
    assert json.loads((path / "zarr.json").read_text())["data_type"]["name"] == "struct"
    expected = [*VALUES[:6].tolist(), FILL, FILL]
    array = fsmount.open(path, writable=True)
    assert np.array(array).tolist() == expected
    array[5:7] = VALUES[:2]
    expected[5:7] = VALUES[:2].tolist()
    assert read_by_newest(path) == str(expected)


def test_extension_codecs_are_read_and_written(written):
    expected = {
        "scaled": [*range(8)],
        "scaled integers": [*range(8)],
        "packed": [0, 0.25, np.nan, 0.75, 1, 1.25, np.nan, np.nan],
        "packed shards": [0, 0.25, np.nan, 0.75, 1, 1.25, np.nan, np.nan],
        "images": np.arange(24).reshape(4, 6),
        "differences": np.arange(24).reshape(4, 6),
    }
    for name, values in expected.items():
        array = fsmount.open(written / name, writable=True)
        np.testing.assert_array_equal(array, values, name)
        array[1:4] = 3
        expected[name] = np.array(array).tolist()
    script = f"""
import imagecodecs.zarr, zarr
imagecodecs.zarr.register_codecs()
print({{name: zarr.open_array(name)[...].tolist() for name in {[*expected]}}})
"""
    assert newest(script, written) == str(expected)
    for name, value in [("packed", 0.3), ("packed", 1000), ("scaled integers", 30000)]:
        with pytest.raises(fsmount.Error, match="value"):
            fsmount.open(written / name, writable=True)[0] = value


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3b11fnuz", "int4"]
)
@pytest.mark.parametrize("shards", [None, (4,)])
def test_narrow_types_are_served_as_wider_ones(tmp_path, name, shards):
    fill = -2 if name == "int4" else "NaN"
    stored = create_array(
        tmp_path, (6,), "u1", (2,), shards=shards, data_type=name, fill_value=fill
    )
    wide = np.dtype("i1" if name == "int4" else "f4")
    stored[:2] = np.array([-3, 6]).astype(stored.dtype.numpy_dtype)
    array = fsmount.open(tmp_path, writable=True)
    array[3] = -7
    expected = np.array([-3, 6, fill, -7, fill, fill]).astype(wide)
    np.testing.assert_array_equal(np.array(array), expected, strict=True)
    np.testing.assert_array_equal(stored.read().result().astype(wide), expected)
    with pytest.raises(fsmount.Error, match="would change the value"):
        array[0] = 100 if name == "int4" else 1.001


def test_codecs_as_drafts_of_the_specification_had_them(tmp_path):
    values = np.arange(6, dtype="i2").reshape(2, 3)
    layout = {"serializer": zarr.codecs.BytesCodec(endian="big"), "compressors": None}
    zarr.create_array(
        tmp_path, data=values, filters=[zarr.codecs.TransposeCodec(order=(1, 0))], **layout
    )
    order = {"name": "transpose", "configuration": {"order": "F"}}
    change_metadata(
        tmp_path, codecs=[order, {"name": "endian", "configuration": {"endian": "big"}}]
    )
    np.testing.assert_array_equal(fsmount.open(tmp_path), values)


def test_a_rectilinear_grid_is_refused(written):
    with pytest.raises(fsmount.Error, match="rectilinear chunk grid is not supported"):
        fsmount.open(written / "rectilinear")


@pytest.mark.parametrize("keys", ["default", "v2"])
def test_bare_names(tmp_path, keys):
    values = np.arange(12, dtype="u1").reshape(3, 4)
    layout = {"compressors": zarr.codecs.Crc32cCodec(), "chunk_key_encoding": {"name": keys}}
    zarr.create_array(tmp_path, data=values, chunks=(2, 2), **layout)
    spelt_out = (tmp_path / "zarr.json").read_text()
    change_metadata(tmp_path, codecs=["bytes", "crc32c"], chunk_key_encoding=keys)
    array = fsmount.open(tmp_path, writable=True)
    np.testing.assert_array_equal(array, values)
    array[1] = values[1] = 99
    (tmp_path / "zarr.json").write_text(spelt_out)
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], values)


class Renamed(zarr.codecs.Crc32cCodec):
    """Stands for a codec that a third party registers."""

    @classmethod
    def from_dict(cls, data):
        return cls()


@pytest.mark.parametrize("order", [1, -1], ids=["before a compressor", "after one"])
def test_a_codec_from_the_registry_of_zarr(tmp_path, order):
    zarr.registry.register_codec("example.checksum", Renamed)
    chain = [zarr.codecs.Crc32cCodec(), zarr.codecs.GzipCodec()][::order]
    stored = zarr.create_array(tmp_path, data=np.arange(4, dtype="u1"), compressors=chain)
    change_metadata(tmp_path, codecs=["bytes", *[{"name": "example.checksum"}, "gzip"][::order]])
    array = fsmount.open(tmp_path, writable=True)
    assert np.array(array).tolist() == [0, 1, 2, 3]
    array[1:] = 0
    assert stored[...].tolist() == [0, 0, 0, 0]


def test_a_compressor_is_not_left_to_zarr_without_a_plug_in(tmp_path):
    zarr.create_array(tmp_path, shape=(4,), dtype="u1")
    change_metadata(tmp_path, codecs=["bytes", "gzip", "bytes"])
    with pytest.raises(fsmount.Error, match="within limits"):
        fsmount.open(tmp_path)


def test_an_unknown_field_is_refused_unless_it_is_optional(tmp_path):
    zarr.create_array(tmp_path, data=np.arange(3))
    change_metadata(tmp_path, hint={"must_understand": False})
    assert np.array(fsmount.open(tmp_path)).tolist() == [0, 1, 2]
    zarr.create_array(tmp_path / "other", data=np.arange(3))
    change_metadata(tmp_path / "other", offset={"name": "x"})
    with pytest.raises(fsmount.Error, match="extension offset"):
        fsmount.open(tmp_path / "other")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("settings", "digest", "encoding"),
    [
        ({"dtype": "u2"}, "e90c02008977aa54", "1bf4c1108bca390fd4fd536c64a255a2"),
        (
            {"dtype": "f4", "codec": "zstd:4", "shards": (4, 6)},
            "bf25932d6d9773b6",
            "74d81246b352dcdedebee2aae2376d99",
        ),
        (
            {"dtype": "u1", "codec": "gzip", "fill_value": 7},
            "47a358a08c86d39b",
            "aa080d9e4e103f38c3dbfd4eac36860e",
        ),
        (
            {"dtype": "M8[s]", "codec": "none"},
            "ee5b97c11f7dfaed",
            "ea9eacabb4cd704e5332604a3d6aed20",
        ),
        ({"dtype": "U3", "shards": (4, 6)}, "3567ed4a1661c799", "0fe89f48625eebb13ba1bc448c11b6c3"),
        ({"dtype": "S4"}, "f676e69c1d12a6ac", "d3e7bc37f731a6e56041f9467fcc30aa"),
        ({"dtype": RECORD}, "d7d699726227d677", "41a97e2ec248a40d6f4799acb5c43a9c"),
        (
            {"dtype": "u2", "format": "zarr2"},
            "c922138d8351be43",
            "01f45c08416d57f6898fede8528aa1c6",
        ),
    ],
)
def test_what_journals_and_copy_claims_keep_is_as_released(
    tmp_path, engine, settings, digest, encoding
):
    """The expected values are those of fsmount 0.1.0 with zarr 3.1.6."""
    fsmount.create(tmp_path / "a", (4, 6), chunks=(2, 3), **{"format": "zarr"} | settings)
    documents = b"".join(path.read_bytes() for path in sorted((tmp_path / "a").iterdir()))
    assert hashlib.sha256(documents).hexdigest()[:16] == digest
    assert Tree(tmp_path / "a", engine).top.path.array.encoding == encoding
