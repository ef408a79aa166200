"""Every codec, filter, dtype and key scheme, against zarr-python in both directions."""

import json
import pickle
import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec
from zarr.codecs import ShardingCodec as Shards
from zarr.codecs import numcodecs as v3

from fsmount.store.errors import CorruptDataError, MetadataError
from tests.support.unmounted import Tree, noise

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

RECORD = [("id", "<i4"), ("weight", "<f8"), ("tag", "S3")]
RAW_LZMA = {"format": 3, "filters": [{"id": 33, "preset": 1}]}
COMPRESSORS = ("Blosc", "BZ2", "GZip", "LZ4", "Zlib", "Zstd")
CHECKSUMS = ("Adler32", "CRC32", "CRC32C", "Fletcher32", "JenkinsLookup3")
FILTERS = {
    "AsType": ("f8", {"encode_dtype": "<i2", "decode_dtype": "<f8"}),
    "BitRound": ("f4", {"keepbits": 5}),
    "Delta": ("i4", {"dtype": "<i4", "astype": "<i2"}),
    "FixedScaleOffset": ("f8", {"offset": 5, "scale": 10, "dtype": "<f8", "astype": "<i2"}),
    "PackBits": ("bool", {}),
    "Quantize": ("f8", {"digits": 1, "dtype": "<f8"}),
}
ANY_VERSION = [
    *("bool", "i1", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"),
    *("M8[s]", "m8[ms]", "S4", "U3", "V2"),
]


def version2(dtype="u2", **settings):
    return lambda: {"zarr_format": 2, "dtype": dtype} | settings


def version3(dtype="u2", **settings):
    """Settings may be functions: making a numcodecs codec for Zarr v3 gives a warning."""
    made = {"zarr_format": 3, "dtype": dtype} | settings
    return lambda: {name: value() if callable(value) else value for name, value in made.items()}


def nested(*codecs, **settings):
    return Shards(chunk_shape=(2, 4, 4), codecs=[BytesCodec(), *codecs], **settings)


CASES = {
    **{f"v2 {name}": version2(compressors=getattr(numcodecs, name)()) for name in COMPRESSORS},
    **{f"v2 {name}": version2(filters=[getattr(numcodecs, name)()]) for name in CHECKSUMS},
    **{
        f"v2 {n}": version2(t, filters=[getattr(numcodecs, n)(**c)])
        for n, (t, c) in FILTERS.items()
    },
    **{f"v2 {dtype}": version2(dtype) for dtype in (*ANY_VERSION, ">u2", ">f8", ">c8", ">U2")},
    "v2 uncompressed": version2(compressors=None),
    "v2 LZMA": version2(compressors=numcodecs.LZMA(preset=0)),
    "v2 raw LZMA": version2(compressors=numcodecs.LZMA(**RAW_LZMA)),
    "v2 bitshuffle": version2(compressors=numcodecs.Blosc("zstd", shuffle=2)),
    "v2 Shuffle": version2(filters=[numcodecs.Shuffle(2)], compressors=numcodecs.Zlib()),
    "v2 Base64": version2(filters=[numcodecs.Base64()]),
    "v2 Categorize": version2("U3", filters=[numcodecs.Categorize([*map(str, range(99))], "<U3")]),
    "v2 widened": version2("u1", filters=[numcodecs.AsType("<f8", "u1")]),
    "v2 PCodec": version2(compressors={"id": "pcodec"}),
    "v2 ZFPY": version2("f4", compressors={"id": "zfpy"}),
    "v2 F order": version2(order="F"),
    "v2 F order, big-endian, Delta": version2(">i4", order="F", filters=[numcodecs.Delta(">i4")]),
    "v2 structured": version2(RECORD),
    "v2 structured, big-endian": version2([("a", ">u2"), ("b", ">f4")]),
    "v2 nested keys": version2(chunk_key_encoding={"name": "v2", "separator": "/"}),
    "v2 NaN fill": version2("f4", fill_value=np.nan),
    "v2 big-endian fill": version2(">i2", fill_value=-300),
    "v2 no fill": version2(fill_value=None),
    "v2 no fill, times": version2("M8[s]", fill_value=None),
    **{
        f"v3 numcodecs {name}": version3(compressors=getattr(v3, name))
        for name in (*COMPRESSORS, *CHECKSUMS, "Shuffle")
    },
    **{
        f"v3 {name}": version3(dtype, filters=lambda n=name, c=config: [getattr(v3, n)(**c)])
        for name, (dtype, config) in FILTERS.items()
    },
    **{f"v3 {dtype}": version3(dtype) for dtype in ANY_VERSION},
    "v3 uncompressed": version3(compressors=None),
    "v3 LZMA": version3(compressors=lambda: v3.LZMA(preset=0)),
    "v3 blosc": version3(compressors=BloscCodec(cname="lz4", shuffle="bitshuffle")),
    "v3 chain": version3(compressors=[GzipCodec(), ZstdCodec(checksum=True), Crc32cCodec()]),
    "v3 filter, blosc": version3(filters=lambda: [v3.Delta(dtype="<u2")], compressors=BloscCodec),
    "v3 filter, transposed": version3(
        filters=lambda: [v3.AsType(encode_dtype="<u4"), TransposeCodec(order=(2, 0, 1))]
    ),
    "v3 shards after a filter": version3(
        filters=lambda: [v3.AsType(encode_dtype="<u4")],
        serializer=nested(ZstdCodec()),
        compressors=None,
    ),
    "v3 PCodec": version3(serializer=v3.PCodec, compressors=None),
    "v3 ZFPY": version3("f8", serializer=v3.ZFPY, compressors=None),
    "v3 big-endian": version3("i4", serializer=BytesCodec(endian="big"), fill_value=-5),
    "v3 transposed": version3(filters=[TransposeCodec(order=(1, 2, 0))]),
    "v3 transposed twice": version3(
        filters=[TransposeCodec(order=(1, 2, 0)), TransposeCodec(order=(0, 2, 1))]
    ),
    "v3 structured": version3(RECORD, compressors=BloscCodec),
    "v3 dotted keys": version3(chunk_key_encoding={"name": "default", "separator": "."}),
    "v3 old keys": version3(chunk_key_encoding={"name": "v2", "separator": "."}),
    "v3 shards": version3(shards=(4, 8, 16), fill_value=3),
    "v3 shards, index first": version3(shards={"shape": (8, 8, 16), "index_location": "start"}),
    "v3 shards, transposed": version3(shards=(4, 8, 16), filters=[TransposeCodec(order=(2, 0, 1))]),
    "v3 shards, bare index": version3(
        serializer=nested(index_codecs=[BytesCodec(endian="big")]), compressors=None
    ),
    "v3 shards in shards": version3(
        shards=(4, 8, 16), serializer=nested(BloscCodec()), compressors=None, fill_value=3
    ),
    "v3 compressed shards": version3(serializer=nested(), compressors=GzipCodec()),
    "v3 shards after a transpose": version3(
        filters=[TransposeCodec(order=(0, 2, 1))],
        serializer=nested(BloscCodec(), index_location="start"),
        compressors=None,
    ),
}


def create(path, case, shape=(3, 8, 19), chunks=(4, 8, 8)):
    """The chunks overhang two edges, and the middle one is not stored."""
    array = zarr.create_array(path, shape=shape, chunks=chunks, **CASES[case]())
    values = noise(shape, "u2") % (2 if array.dtype == bool else 99)
    for columns in (slice(0, 8), slice(16, None)):
        array[..., columns] = values[..., columns].astype(array.dtype)
    return array


def assert_same(found, expected):
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype.newbyteorder("<"))
    assert found.tobytes() == expected.astype(found.dtype).tobytes()


@pytest.mark.parametrize("case", CASES)
def test_reads_what_zarr_wrote_and_writes_what_zarr_reads(tmp_path, engine, case):
    written = create(tmp_path, case)
    tree = Tree(tmp_path, engine)
    values = tree.load()
    assert_same(values, written[...])
    # All at once, whole chunks are decoded a row at a time.
    assert_same(tree.top.path.array.read(tuple(map(range, values.shape))), values)

    array, objects = tree.top.path.array, {}
    values = np.roll(values, 5, axis=2)
    for index, _, place in array.chunks_under(tuple(map(range, array.shape))):
        encoded = array.encode_chunk(index, values[place])
        objects.setdefault(array.object_key(index), {})[index] = encoded
    for key, chunks in objects.items():
        packed = array.pack_object(chunks)
        unpacked = array.unpack_object(min(chunks), packed)
        assert {i: bytes(data) for i, data in unpacked.items()} == chunks
        assert array.chunks_in_object(min(chunks)) == len(chunks)
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(packed)
    assert_same(values, written[...])


@pytest.mark.parametrize("kept", [0, 0.5, 0.98])
@pytest.mark.parametrize(
    "case",
    [
        *(f"v2 {name}" for name in (*COMPRESSORS, "LZMA", "uncompressed", "PCodec", "Delta")),
        *("v3 blosc", "v3 chain", "v3 filter, blosc", "v3 structured", "v3 shards"),
        *("v3 shards, index first", "v3 compressed shards", "v3 shards after a transpose"),
    ],
)
def test_a_chunk_cut_short_is_an_error_that_names_it(tmp_path, engine, case, kept):
    create(tmp_path, case, shape=(4, 8, 8))
    tree = Tree(tmp_path, engine)
    chunk = tmp_path / tree.top.path.array.object_key((0, 0, 0))
    chunk.write_bytes(chunk.read_bytes()[: int(chunk.stat().st_size * kept)])
    with pytest.raises(CorruptDataError, match=str(chunk)):
        tree.load()


@pytest.mark.parametrize("case", ["v2 Zstd", "v2 Zlib", "v3 blosc", "v3 Delta", "v3 structured"])
def test_a_chunk_that_expands_too_far_is_refused_before_it_does(tmp_path, engine, case):
    create(tmp_path / "a", case)
    large = zarr.create_array(
        tmp_path / "b", shape=(64, 128, 128), chunks=(64, 128, 128), **CASES[case]()
    )
    large[:1, :1, :1] = np.ones((1, 1, 1), large.dtype)
    tree = Tree(tmp_path / "a", engine)
    key = tree.top.path.array.object_key((0, 0, 0))
    shutil.copy(tmp_path / "b" / key, tmp_path / "a" / key)
    with pytest.raises(CorruptDataError, match="expands to more than"):
        tree.load()


@pytest.mark.parametrize("first_frame", [b"", numcodecs.Zstd().encode(b"small")])
def test_a_zstandard_frame_that_states_no_size_is_bounded(tmp_path, engine, first_frame):
    create(tmp_path, "v2 Zstd")
    run_of_zeros = 128 << 10 << 3 | 2  # RFC 8878, 3.1.1.2; the lowest bit marks the last block
    blocks = [run_of_zeros] * 999 + [run_of_zeros | 1]
    frame = b"\x28\xb5\x2f\xfd\x00\x58" + b"".join(b.to_bytes(4, "little") for b in blocks)
    (tmp_path / "0.0.0").write_bytes(first_frame + frame)
    with pytest.raises(CorruptDataError, match="more than the 512 bytes expected"):
        Tree(tmp_path, engine).load()


@pytest.mark.parametrize("case", [*(f"v2 {n}" for n in CHECKSUMS), "v3 chain", "v3 shards"])
def test_checksums_are_checked(tmp_path, engine, case):
    create(tmp_path, case)
    tree = Tree(tmp_path, engine)
    chunk = tmp_path / tree.top.path.array.object_key((0, 0, 0))
    damaged = bytearray(chunk.read_bytes())
    damaged[-6] ^= 1
    chunk.write_bytes(damaged)
    with pytest.raises(CorruptDataError):
        tree.load()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 32])
def test_odd_shapes(tmp_path, engine, zarr_format, shape):
    array = zarr.create_array(
        tmp_path, shape=shape, chunks=(1,) * len(shape), dtype=">i4", zarr_format=zarr_format
    )
    array[...] = 258
    tree = Tree(tmp_path, engine)
    assert_same(tree.load(), np.full(shape, 258, "i4"))
    assert "data.npy" in dict(tree.top.entries())
    assert json.loads(tree.read("info.json"))["shape"] == list(shape)
    assert tree.top.explain()["size"] == array.nbytes


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", [str, zarr.dtype.VariableLengthBytes()])
def test_values_of_varying_length_are_not_served_as_npy(tmp_path, engine, zarr_format, dtype):
    zarr.create_array(tmp_path, shape=(3,), dtype=dtype, zarr_format=zarr_format)
    tree = Tree(tmp_path, engine)
    listed = {name for name, _ in tree.top.entries()} - {"data.csv"}
    assert listed == {"info.json", "views", *["data.nc"] * (dtype is str)}
    assert "pickle" in json.loads(tree.read("info.json"))["not_offered"]["data.npy"]["reason"]


class _Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("place", ["filters", "compressor", "shard", "bare name"])
def test_pickle_is_never_decoded(tmp_path, engine, place):
    is_v3 = place in ("shard", "bare name")
    create(tmp_path, "v3 shards" if is_v3 else "v2 uncompressed")
    path = tmp_path / ("zarr.json" if is_v3 else ".zarray")
    metadata = json.loads(path.read_text())
    if is_v3:
        codec = {"name": "numcodecs.pickle"} if place == "shard" else "numcodecs.pickle"
        metadata["codecs"][0]["configuration"]["codecs"].append(codec)
    else:
        metadata[place] = [{"id": "pickle"}] if place == "filters" else {"id": "pickle"}
    path.write_text(json.dumps(metadata))
    (tmp_path / "0.0.0").write_bytes(pickle.dumps(_Trap(tmp_path / "sprung")))
    with pytest.raises(MetadataError, match="pickle codec can run code"):
        Tree(tmp_path, engine).load()
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("over_http", [False, True])
def test_old_nested_keys_give_the_data(tmp_path, engine, web, over_http):
    expected = create(tmp_path / "a", "v2 nested keys")[...]
    metadata = json.loads((tmp_path / "a/.zarray").read_text())
    del metadata["dimension_separator"]
    (tmp_path / "a/.zarray").write_text(json.dumps(metadata))
    tree = Tree(f"{web.url}/a" if over_http else tmp_path / "a", engine)
    assert not tree.load("x_8-16").any()
    assert_same(tree.load(), expected)
