"""Cells decode to Pillow's pixels, whichever library does the work."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image

from fsmount.store.codecs import png
from fsmount.store.tables import cells, images
from tests.support.unmounted import noise

KINDS = [
    *(("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
    ("PNG", "L", {"transparency": 5}),
    ("PNG", "RGB", {"transparency": (5, 5, 5)}),
    *(("JPEG", "RGB", {"subsampling": sampling}) for sampling in range(3)),
    ("JPEG", "RGB", {"progressive": True}),
    ("JPEG", "RGB", {"keep_rgb": True}),
    ("JPEG", "L", {}),
    ("JPEG", "CMYK", {}),
    ("WEBP", "RGB", {}),
    ("BMP", "RGB", {}),
]


def encoded(size, kind, mode, settings):
    image = Image.fromarray(noise((*size, 3), "u1"))
    image = image.convert("L") if mode == "I;16" else image
    image.convert(mode).save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_kind_of_image(kind):
    for size in ((1, 1), (1, 3), (3, 1), (17, 34)):
        cell = encoded(size, *kind)
        expected = np.asarray(Image.open(io.BytesIO(cell)))
        np.testing.assert_array_equal(cells.decode(cell), expected, strict=True)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_cut_image_is_an_error(kind):
    cell = encoded((32, 32), kind, "RGB", {})
    for length in range(12, len(cell) - 40, 7):
        with pytest.raises(ValueError, match="damaged"):
            cells.decode(cell[:length])


def test_a_jpeg_with_rare_subsampling():
    cell = bytearray(encoded((8, 8), "JPEG", "RGB", {"subsampling": 2}))
    cell[cell.index(b"\xff\xc0") + 11] = 0x14  # 4:4:1 has as many blocks to a unit as 4:2:0
    expected = np.asarray(Image.open(io.BytesIO(cell)))
    np.testing.assert_array_equal(cells.decode(bytes(cell)), expected)


def filtered_at_random(seed, height=5, width=7, samples=3, extra_rows=0):
    """Any bytes are valid behind each of the five filters."""
    random = np.random.default_rng(seed)
    rows = random.integers(0, 256, (height + extra_rows, 1 + width * samples), np.uint8)
    rows[:, 0] = (seed + np.arange(len(rows))) % 5
    return png.wrap(height, width, samples, zlib.compress(rows.tobytes()))


@pytest.mark.parametrize("samples", [1, 3, 4])
@pytest.mark.parametrize("size", [(1, 1), (1, 3), (3, 1), (17, 34)])
def test_images_decoded_together_do_not_bleed_into_each_other(size, samples):
    files = [filtered_at_random(seed, *size, samples) for seed in range(10)]
    for file, pixels in zip(files, png.decode_plain(files), strict=True):
        np.testing.assert_array_equal(pixels, np.asarray(Image.open(io.BytesIO(file))), strict=True)


def test_many_images_keep_their_order():
    files = [filtered_at_random(seed) for seed in range(600)]
    np.testing.assert_array_equal(images.decode_plain(files), list(map(cells.decode, files)))


def test_a_damaged_or_unlike_neighbour_never_gives_other_pixels():
    good = filtered_at_random(0)
    flipped = [good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in range(len(good))]
    unlike = [filtered_at_random(1, extra_rows=rows) for rows in (-1, 1)]
    unlike += [filtered_at_random(1, 7, 5), *(encoded((5, 7), *kind) for kind in KINDS)]
    for other in (*flipped, *unlike, good[:-20], b"x"):
        for files in ([good, other], [other, good]):
            for file, pixels in zip(files, images.decode_plain(files) or (), strict=False):
                expected = np.asarray(Image.open(io.BytesIO(file)))
                np.testing.assert_array_equal(pixels, expected, strict=True)
                assert pixels.flags.c_contiguous
                assert pixels.flags.writeable
