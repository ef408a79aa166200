"""Every way in which a TIFF stores its values, against tifffile and GDAL."""

import io
import itertools
import re

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import fsmount
from tests.support import rasters

LOSSLESS = [None, "zlib", "lzw", "packbits", "zstd", "lzma"]
LAYOUTS = {"strip": {}, "strips": {"rowsperstrip": 7}, "tiles": {"tile": (16, 32)}}


def noise(shape, dtype, seed=0):
    values = np.random.default_rng(seed).integers(0, 256, (*shape, np.dtype(dtype).itemsize), "u1")
    found = values.view(dtype)[..., 0]
    return found if found.dtype.kind in "iu" else (values[..., 0] / 7 - 9).astype(dtype)


def assert_reads(path, wanted, inside=""):
    array = fsmount.open(path, inside)
    np.testing.assert_array_equal(np.asarray(array), wanted, strict=True)
    part = tuple(slice(size // 3, None, 2) for size in wanted.shape)
    np.testing.assert_array_equal(fsmount.open(path, inside)[part], wanted[part])


@pytest.mark.parametrize("compression", LOSSLESS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_byte_orders_and_predictors(tmp_path, compression, layout):
    dtypes = itertools.cycle(["u1", "i2", "f4", "u4", "f8", "u2", "f2"])
    cases = itertools.product("<>", ["contig", "separate"], [False, bool(compression)])
    for seed, (order, planar, predictor) in enumerate(cases):
        values = noise((2, 37, 45, 2) if planar == "contig" else (2, 2, 37, 45), next(dtypes), seed)
        settings = {"byteorder": order, "planarconfig": planar, "predictor": predictor}
        settings |= {"compression": compression, "bigtiff": seed % 3 == 0, **LAYOUTS[layout]}
        tifffile.imwrite(path := tmp_path / f"{seed}.tif", values, photometric=1, **settings)
        assert_reads(path, values)


@pytest.mark.parametrize(
    "compression", ["jpeg", "jpeg2000", "png", "webp", "jpegxl", "jpegxr", "lerc"]
)
@pytest.mark.parametrize("layout", [{"rowsperstrip": 16}, {"tile": (16, 32)}], ids=str)
def test_image_codecs(tmp_path, compression, layout):
    tifffile.imwrite(
        tmp_path / "a.tif",
        noise((2, 37, 45, 3), "u1"),
        photometric="rgb",
        compression=compression,
        **layout,
    )
    assert_reads(tmp_path / "a.tif", tifffile.imread(tmp_path / "a.tif"))


@pytest.mark.parametrize("compression", ["raw", "group3", "group4", "tiff_ccitt", "tiff_lzw"])
def test_one_bit_samples(tmp_path, compression):
    values = noise((37, 45), "u1") > 200
    Image.fromarray(values).save(tmp_path / "a.tif", compression=compression, strip_size=60)
    assert_reads(tmp_path / "a.tif", values)


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        ("u1", {"nbits": 4}),
        ("u2", {"nbits": 12, "compress": "lzw", "tiled": True, "blockxsize": 16, "blockysize": 16}),
        ("u4", {"nbits": 17, "compress": "deflate"}),
        ("f4", {"compress": "lzw", "predictor": 2, "endianness": "big"}),
        ("f4", {"compress": "deflate", "predictor": 3, "endianness": "big"}),
        ("c8", {"compress": "zstd"}),
        ("u1", {"compress": "jpeg", "photometric": "ycbcr", "blockysize": 16}),
        ("f4", {"compress": "lerc_zstd"}),
    ],
    ids=str,
)
def test_what_gdal_writes(tmp_path, dtype, settings):
    values = noise((3, 37, 45), dtype)
    if "nbits" in settings:
        values %= 1 << settings["nbits"]
    if dtype == "f4":
        values[:, 5, 6] = np.nan
    (path := tmp_path / "a.tif").write_bytes(rasters.as_geotiff(values, **settings))
    is_lossy = settings.get("compress") == "jpeg"
    assert_reads(path, tifffile.imread(path) if is_lossy else np.moveaxis(values, 0, -1))


def test_tiles_with_depth(tmp_path):
    values = noise((2, 21, 37, 45), "u2")
    tifffile.imwrite(tmp_path / "a.tif", values, tile=(16, 16, 16), compression="zlib")
    assert_reads(tmp_path / "a.tif", values)


def test_edge_tiles_that_are_not_padded(tmp_path):
    values = noise((20, 40), "u2")
    tiles = (values[y : y + 16, x : x + 16] for y in (0, 16) for x in (0, 16, 32))
    encoded = (imagecodecs.zlib_encode(np.ascontiguousarray(tile)) for tile in tiles)
    layout = {"shape": values.shape, "dtype": "u2", "tile": (16, 16), "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tif", encoded, **layout)
    assert_reads(tmp_path / "a.tif", values)


@pytest.mark.parametrize("rows", [None, 1, 700])
def test_uncompressed_pages_that_lie_apart(tmp_path, rows):
    values = noise((3, 900, 700), "u2")
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for plane in values:
            writer.write(plane, metadata=None, rowsperstrip=rows)
    assert_reads(tmp_path / "a.tif", values)


def test_more_pages_than_one_block_of_the_index(tmp_path):
    values = noise((600, 5, 6), "u1")
    tifffile.imwrite(tmp_path / "a.tif", values, compression="zlib", rowsperstrip=2, metadata=None)
    assert_reads(tmp_path / "a.tif", values)


def test_pages_with_their_own_jpeg_tables(tmp_path):
    pages = [Image.fromarray(noise((32, 32), "u1", seed)) for seed in range(2)]
    pages[1].encoderinfo = {"compression": "jpeg", "quality": 20}
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:], compression="jpeg")
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        assert tiff.pages[0].jpegtables != tiff.pages[1].jpegtables
        assert_reads(tmp_path / "a.tif", np.stack([page.asarray() for page in tiff.pages]))


def test_a_hamamatsu_slide_is_one_jpeg_that_is_read_between_its_restarts(tmp_path):
    settings = {"restart_marker_blocks": 4, "subsampling": 0}
    Image.fromarray(noise((24, 64, 3), "u1")).save(jpeg := io.BytesIO(), "jpeg", **settings)
    data = jpeg.getvalue()
    scan = data.index(b"\xff\xda") + 14
    starts = [
        scan,
        *(found.end() for found in re.finditer(rb"\xff[\xd0-\xd7]", data) if found.end() > scan),
    ]
    tags = [
        (65420, "I", 1, 1),
        (65421, "f", 1, 20.0),
        (271, "s", 0, "Hamamatsu"),
        (65426, "I", len(starts), starts),
    ]
    layout = {"shape": (24, 64, 3), "dtype": "u1", "rowsperstrip": 24, "subsampling": (1, 1)}
    tifffile.imwrite(
        tmp_path / "a.tif",
        iter([data]),
        compression="jpeg",
        extratags=tags,
        metadata=None,
        **layout,
    )
    assert fsmount.open(tmp_path / "a.tif").chunks == (8, 32, 3)
    assert_reads(tmp_path / "a.tif", imagecodecs.jpeg_decode(data))
