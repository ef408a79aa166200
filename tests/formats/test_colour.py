"""Channels that are marked red, green and blue are a colour picture in data.ome.tif."""

import io

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from tests.support.format_samples import noise, run, store_ome
from tests.support.programs.bioformats import BioFormats
from tests.support.staging import Saver, as_tiff

PICTURE = noise((40, 600, 3), "uint8")
COLOURS = {"r": "FF0000", "g": "00FF00", "b": "0000FF"}
SLIDES = {
    "planes": ("cyx", "rgb", lambda c: {"color": COLOURS[c], "label": f"stain {c}"}),
    "named": ("xcy", "gbr", lambda c: {"label": c.upper()}),
    "backwards": ("yxc", "bgr", lambda c: {"color": COLOURS[c]}),
}


def as_stored(name, picture):
    axes, order, _ = SLIDES[name]
    return picture[..., [*map("rgb".index, order)]].transpose([*map("yxc".index, axes)])


def make(root):
    zarr.create_group(root)
    for name, (axes, order, channel) in SLIDES.items():
        omero = {"channels": [*map(channel, order)]}
        store_ome(root / name, [as_stored(name, PICTURE)], axes, [[1, 1, 1]], omero=omero)
    return root


@pytest.fixture(scope="module")
def slides(module_mount, tmp_path_factory):
    return module_mount(make(tmp_path_factory.mktemp("slides") / "root"))


@pytest.mark.parametrize("name", SLIDES)
def test_openslide_and_vips_see_colour(slides, tmp_path, name):
    path = slides / name / "data.ome.tif"
    run("openslide-write-png", path, 0, 0, 0, 600, 40, tmp_path / "openslide.png")
    run("vips", "copy", path, tmp_path / "vips.png")
    for program in ("openslide", "vips"):
        seen = Image.open(tmp_path / f"{program}.png").convert("RGB")
        np.testing.assert_array_equal(seen, PICTURE)


def test_bioformats_and_imagej_read_it_too(slides, imagej, tmp_path):
    with BioFormats(tmp_path) as bioformats:
        bioformats.validate(slides / "planes/data.ome.tif")
        bioformats.open(slides / "planes/data.ome.tif")
        np.testing.assert_array_equal(bioformats.level()[0, 0], as_stored("planes", PICTURE))
    assert imagej.open(slides / "planes/data.tif")["channels"] == 3
    np.testing.assert_array_equal(imagej.planes(), as_stored("planes", PICTURE))


@pytest.mark.parametrize("name", SLIDES)
def test_a_colour_picture_saves_back(tmp_path, engine, name):
    saver, path = Saver(make(tmp_path / "root"), engine), f"{name}/data.ome.tif"
    as_read = saver.read(path)
    edited = tifffile.imread(io.BytesIO(as_read))
    edited[:5, :, 0] = 7
    saver.save(path, as_tiff(edited, photometric="rgb"), as_read)
    np.testing.assert_array_equal(saver.load(name), as_stored(name, edited))
    saver.save(path, as_read)
    np.testing.assert_array_equal(saver.load(name), as_stored(name, PICTURE))


@pytest.mark.parametrize(
    ("dtype", "channels"),
    [
        ("uint16", [{"color": COLOURS[c]} for c in "rgb"]),
        ("uint8", [{"color": COLOURS[c]} for c in "rgg"]),
        ("uint8", [{"color": COLOURS[c], "label": f"stain {c}"} for c in "bgr"]),
    ],
)
def test_other_channels_stay_channels(tmp_path, engine, dtype, channels):
    values = noise((3, 4, 5), dtype)
    store_ome(tmp_path / "a", [values], "cyx", [[1, 1, 1]], omero={"channels": channels})
    file = io.BytesIO(Saver(tmp_path / "a", engine).read("data.ome.tif"))
    np.testing.assert_array_equal(tifffile.imread(file), values)
