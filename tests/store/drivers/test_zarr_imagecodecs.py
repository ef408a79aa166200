"""The codecs of imagecodecs, against zarr-python with them registered."""

import json
import shutil
import tracemalloc

import numcodecs
import numpy as np
import pytest
import zarr
from imagecodecs import numcodecs as wrappers

import fsmount
from fsmount.store.codecs.image_codecs import STREAMS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CHUNKS = (1, 16, 24)
SIZED = {"shape": CHUNKS, "dtype": "<f4"}
SZIP = {"options_mask": 4, "pixels_per_block": 8, "bits_per_pixel": 8, "pixels_per_scanline": 64}
CODECS = {
    **{name: ("u1", {}) for name in sorted(STREAMS)},
    **{name: ("u1", {}) for name in ("bitorder", "bitshuffle", "bmp", "gif", "spng")},
    **{name: ("u2", {}) for name in ("jpeg2k", "jpegls", "lerc", "ljpeg", "png", "tiff")},
    **dict.fromkeys(("byteshuffle", "floatpred"), ("f4", SIZED)),
    **dict.fromkeys(("delta", "xor"), ("u2", SIZED | {"dtype": "<u2"})),
    "avif": ("u1", {"level": 100, "speed": 10}),
    "checksum": ("u1", {"kind": "crc32"}),
    "jpeg": ("u1", {"lossless": True}),
    "jpegxl": ("u2", {"lossless": True, "effort": 1}),
    "szip": ("u1", SZIP | {"header": True}),
    "zfp": ("f4", {}),
}


@pytest.fixture
def write(monkeypatch):
    """Registers the codec for one test only, as fsmount must not need that."""

    def write(path, name, values, chunks, order="C", **settings):
        wrapper = getattr(wrappers, name.capitalize())
        monkeypatch.setitem(numcodecs.registry.codec_registry, wrapper.codec_id, wrapper)
        layout = {"chunks": chunks, "zarr_format": 2, "order": order}
        return zarr.create_array(path, data=values, compressors=wrapper(**settings), **layout)

    return write


def ramp(shape, dtype):
    return (np.arange(np.prod(shape)).reshape(shape) // 7 % 200 + 1).astype(dtype)


@pytest.mark.parametrize("name", CODECS)
def test_each_codec_is_read_and_written(tmp_path, write, monkeypatch, name):
    dtype, settings = CODECS[name]
    stored = write(tmp_path, name, values := ramp((2, 16, 30), dtype), CHUNKS, **settings)
    monkeypatch.undo()
    array = fsmount.open(tmp_path, writable=True)
    np.testing.assert_array_equal(array, values)
    array[1, 3:] = values[1, 3:] = 9
    np.testing.assert_array_equal(stored[...], values)


@pytest.mark.parametrize("name", ["jpeg", "webp", "jpegxl", "jpeg2k", "jpegxr"])
def test_lossy_colour_is_read_and_takes_no_values_that_it_would_change(tmp_path, write, name):
    values = np.random.default_rng(0).integers(0, 255, (16, 24, 3), np.uint8)
    settings = {"lossless": False} if name in ("webp", "jpegxl") else {}
    stored = write(tmp_path, name, values, values.shape, level=30, **settings)
    array = fsmount.open(tmp_path, writable=True)
    np.testing.assert_array_equal(array, stored[...])
    with pytest.raises(fsmount.Error, match="would change the value"):
        array[...] = values


def test_an_image_in_an_array_of_order_f_is_as_it_was_written(tmp_path, write):
    write(tmp_path, "jpeg2k", values := ramp((16, 24), "u1"), values.shape, order="F")
    np.testing.assert_array_equal(fsmount.open(tmp_path), values)


@pytest.mark.parametrize("name", ["lzw", "lz4f", "brotli", "zlib", "png", "jpeg2k", "jpegxl"])
def test_a_chunk_that_expands_too_far_is_refused_before_it_does(tmp_path, write, name):
    dtype, settings = CODECS[name]
    write(tmp_path / "a", name, ramp((16, 24), dtype), (16, 24), **settings)
    write(tmp_path / "b", name, large := np.ones((1024, 1024), dtype), large.shape, **settings)
    shutil.copy(tmp_path / "b/0.0", tmp_path / "a/0.0")
    array = fsmount.open(tmp_path / "a")
    tracemalloc.start()
    try:
        with pytest.raises(fsmount.Error, match="corrupt"):
            np.array(array)
        assert tracemalloc.get_traced_memory()[1] < large.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["imagecodecs_eer", "imagecodecs_cms", "imagecodecs_codec"])
def test_a_codec_that_cannot_be_bounded_is_refused(tmp_path, name):
    zarr.create_array(tmp_path, shape=(2,), dtype="u1", zarr_format=2)
    stated = json.loads((tmp_path / ".zarray").read_text())
    (tmp_path / ".zarray").write_text(json.dumps(stated | {"compressor": {"id": name}}))
    with pytest.raises(fsmount.Error, match=f"{name} cannot be decoded within limits"):
        fsmount.open(tmp_path)


@pytest.mark.parametrize("shape", [(3, 16, 24), (1, 2, 16, 24), (16, 24, 3), (5, 16, 24)])
def test_jpeg_2000_has_its_components_where_the_chunk_does(tmp_path, write, shape):
    write(tmp_path, "jpeg2k", values := ramp(shape, "u1"), shape)
    np.testing.assert_array_equal(fsmount.open(tmp_path), values)
