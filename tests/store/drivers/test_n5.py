"""N5 against TensorStore, in both directions."""

import json
import struct

import numpy as np
import pytest

from fsmount.store.errors import CorruptDataError, MetadataError
from tests.support import volumes
from tests.support.volumes import noise, open_array, read, write

COMPRESSIONS = [
    {"type": "raw"},
    {"type": "gzip"},
    {"type": "gzip", "useZlib": True, "level": 1},
    {"type": "bzip2"},
    {"type": "xz"},
    {"type": "zstd"},
    {"type": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1},
]
DTYPES = ["uint8", "int16", "uint32", "int64", "float32", "float64", "uint16"]


@pytest.mark.parametrize(
    ("compression", "dtype"), [*zip(COMPRESSIONS, DTYPES, strict=True)], ids=str
)
def test_reads_and_writes_agree_with_tensorstore(engine, tmp_path, compression, dtype):
    expected = noise((7, 9, 11), dtype)
    expected[4:] = 0  # so those blocks are absent
    volumes.n5(tmp_path, expected.shape, dtype, (4, 4, 5), compression).write(expected).result()
    np.testing.assert_array_equal(read(open_array(engine, tmp_path)), expected, strict=True)
    expected[3:7, 2:9, 4:11] = new = noise((4, 7, 7), dtype, seed=1)
    write(open_array(engine, tmp_path, views="z_3-7/y_2-9/x_4-11"), new)
    np.testing.assert_array_equal(volumes.n5(tmp_path).read().result(), expected)


def test_a_block_cropped_before_the_dataset_grew_is_padded_with_zeros(engine, tmp_path):
    volumes.n5(tmp_path, (4, 4), "uint8")
    (tmp_path / "0").mkdir()
    (tmp_path / "0/0").write_bytes(struct.pack(">HHIII", 1, 2, 2, 1, 2) + b"\7\11")
    assert read(open_array(engine, tmp_path)).tolist() == [[7, 9, 0, 0]] + [[0] * 4] * 3


@pytest.mark.parametrize("compression", COMPRESSIONS, ids=str)
@pytest.mark.parametrize("kept", [0, 5, -3])
def test_a_block_cut_short_is_an_error(engine, tmp_path, compression, kept):
    volumes.n5(tmp_path, (8, 8), compression=compression).write(noise((8, 8), "uint16")).result()
    block = tmp_path / "0/0"
    block.write_bytes(block.read_bytes()[:kept])
    with pytest.raises(CorruptDataError, match="0/0 is corrupt"):
        read(open_array(engine, tmp_path))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"compression": {"type": "lz4"}}, "'lz4' is unsupported"),
        ({"compression": None, "compressionType": "lz4"}, "'lz4' is unsupported"),
        ({"dataType": "object"}, "'object' is unsupported"),
        ({"isLabelMultiset": True}, "multisets are unsupported"),
        ({"blockSize": [4]}, "do not suit"),
        ({"dimensions": "big"}, "list of numbers"),
    ],
)
def test_what_cannot_be_read_is_named(engine, tmp_path, change, cause):
    volumes.n5(tmp_path, (4, 4))
    volumes.edit_json(tmp_path / "attributes.json", lambda content: content.update(change))
    with pytest.raises(MetadataError, match=cause):
        open_array(engine, tmp_path)


COSEM = {"axes": ["y", "x"], "scale": [6, 4], "translate": [1, 2], "units": ["nm", "nm"]}
MICRONS = {"pixelResolution": {"dimensions": [2, 3], "unit": "um"}}


@pytest.mark.parametrize(
    ("group", "level", "scales", "unit"),
    [
        (MICRONS, {"downsamplingFactors": [2, 2]}, [6, 4], "um"),
        ({**MICRONS, "scales": [[1, 1], [2, 2]]}, {}, [6, 4], "um"),
        (MICRONS, {}, [6, 4], "um"),
        ({**MICRONS, "scales": [[1, 1], [2, 2]]}, {"transform": COSEM}, [6, 4], "nm"),
        (None, {"resolution": [4, 6], "units": ["nm", "nm"]}, [6, 4], "nm"),
        (None, {}, [2, 2], None),
    ],
)
def test_a_pyramids_pixel_sizes(engine, tmp_path, group, level, scales, unit):
    volumes.n5(tmp_path / "s0", (8, 8))
    volumes.n5(tmp_path / "s1", (4, 4), **level)
    if group:
        (tmp_path / "attributes.json").write_text(json.dumps(group))
    (coarse,) = open_array(engine, tmp_path).coarser_levels()
    assert [(axis.scale, axis.unit) for axis in coarse.description.axes] == [
        (scale, unit) for scale in scales
    ]
    assert open_array(engine, tmp_path / "s1").encoding == coarse.encoding


def calibration(array):
    return [(a.name, a.scale, a.origin, a.unit) for a in array.description.axes]


@pytest.mark.parametrize(
    "level",
    [
        {"resolution": [2, 3]},
        {"resolution": [2, 3], "downsamplingFactors": [2, 2]},
        {"resolution": [4, 6]},
        {"resolution": [4, 6], "downsamplingFactors": [2, 2]},
    ],
)
def test_a_level_may_repeat_the_finest_size_or_give_its_own(engine, tmp_path, level):
    volumes.n5(tmp_path / "s0", (8, 8), resolution=[2, 3])
    volumes.n5(tmp_path / "s1", (4, 4), **level)
    assert [axis.scale for axis in open_array(engine, tmp_path, "s1").description.axes] == [6, 4]


def test_resolution_and_offset_of_a_volume_with_channels(engine, tmp_path):
    volumes.n5(tmp_path, (2, 4, 4, 4))
    stated = {"resolution": [4, 5, 40], "offset": [8, 0, 80], "units": ["nm"] * 3}
    volumes.edit_json(tmp_path / "attributes.json", lambda content: content.update(stated))
    assert calibration(open_array(engine, tmp_path)) == [
        ("c", 1, 0, None),
        ("z", 40, 80, "nm"),
        ("y", 5, 0, "nm"),
        ("x", 4, 8, "nm"),
    ]


FIJI_HYPERSTACK = [
    ("z", 2, 0, "micron"),
    ("c", 1, 0, None),
    ("y", 0.5, 0, "micron"),
    ("x", 0.25, -1, "micron"),
]


def test_fijis_imagej_metadata_puts_channels_after_z(engine, tmp_path):
    counts = {"numChannels": 2, "numSlices": 5, "numFrames": 1, "frameInterval": 0.0}
    sizes = {"pixelWidth": 0.25, "pixelHeight": 0.5, "pixelDepth": 2.0, "pixelUnit": "micron"}
    volumes.n5(tmp_path, (5, 2, 4, 3), **counts, **sizes, xOrigin=4.0)
    assert calibration(open_array(engine, tmp_path)) == FIJI_HYPERSTACK


@pytest.mark.parametrize("order", [1, -1])
def test_fijis_ome_metadata_in_either_order(engine, tmp_path, order):
    names, scales, origins, units = zip(*FIJI_HYPERSTACK[::order], strict=True)
    steps = [{"type": "scale", "scale": scales}, {"type": "translation", "translation": origins}]
    multiscale = {
        "axes": [{"name": name, "unit": unit} for name, unit in zip(names, units, strict=True)],
        "datasets": [{"path": "s0", "coordinateTransformations": steps}],
    }
    volumes.n5(tmp_path / "s0", (5, 2, 4, 3))
    (tmp_path / "attributes.json").write_text(json.dumps({"multiscales": [multiscale]}))
    assert calibration(open_array(engine, tmp_path)) == FIJI_HYPERSTACK


def test_a_bad_pixel_size_leaves_the_data_readable(engine, tmp_path):
    volumes.n5(tmp_path, (4, 4), pixelResolution=[1, 2, 3])
    array = open_array(engine, tmp_path)
    assert "pixelResolution has 3 entries, not 2" in array.description.notes[0]
    assert not read(array).any()


@pytest.mark.parametrize("text", ["not JSON", "[1]", '{"colour": "red"}'])
@pytest.mark.parametrize("name", ["attributes.json", "info"])
def test_other_programs_files_of_the_same_name_make_no_dataset(engine, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert open_array(engine, tmp_path) is None
