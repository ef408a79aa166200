"""data.slide.tif shows its pyramid to OpenSlide, and to the readers of data.ome.tif too."""

import os

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from tests.support.format_samples import noise, run, store, store_ome
from tests.support.needs import long_only
from tests.support.programs.bioformats import BioFormats
from tests.support.tables import why_absent

FULL, STORED = noise((3, 200, 2200), "uint8"), noise((3, 100, 1100), "uint8", seed=1)
STRIP = noise((40, 2200), "uint8")


@pytest.fixture(scope="module")
def slides(module_mount, tmp_path_factory):
    zarr.create_group(root := tmp_path_factory.mktemp("slides") / "root")
    omero = {"channels": [{"label": colour} for colour in "rgb"]}
    store_ome(root / "he", [FULL, STORED], "cyx", [[1, 250, 250], [1, 500, 500]], omero=omero)
    store(root / "strip", STRIP)
    store(root / "stack", noise((2, 20, 20), "uint16"))
    return module_mount(root)


def properties(path):
    lines = run("openslide-show-properties", path).splitlines()
    return {name: value.strip("'") for name, value in (line.split(": ", 1) for line in lines)}


def level(path, number, shape, folder):
    run("openslide-write-png", path, 0, 0, number, shape[1], shape[0], folder / "level.png")
    return np.asarray(Image.open(folder / "level.png").convert("RGB"))


def test_openslide_reads_stored_and_computed_levels(slides, tmp_path):
    path = slides / "he/data.slide.tif"
    found = properties(path)
    assert found["openslide.level-count"] == "4"
    assert (found["tiff.XResolution"], found["tiff.ResolutionUnit"]) == ("40000", "centimeter")
    computed = [np.load(slides / f"he/1/bin_y{n}+x{n}/data.npy") for n in (2, 4)]
    for number, expected in enumerate([FULL, STORED, *computed]):
        seen = level(path, number, expected.shape[1:], tmp_path)
        np.testing.assert_array_equal(seen, expected.transpose(1, 2, 0))


def test_levels_that_openslide_would_misread_are_left_out(slides, tmp_path):
    path = slides / "strip/data.slide.tif"
    assert properties(path)["openslide.level-count"] == "2"
    for number, expected in enumerate([STRIP, np.load(slides / "strip/bin_2/data.npy")]):
        seen = level(path, number, expected.shape, tmp_path)
        np.testing.assert_array_equal(seen, np.dstack([expected] * 3))


def test_tifffile_libvips_and_gdal_see_the_same_pyramid(slides, tmp_path):
    path, second = slides / "he/data.slide.tif", STORED.transpose(1, 2, 0)
    with tifffile.TiffFile(path) as file:
        (series,) = file.series
        np.testing.assert_array_equal(series.levels[1].asarray(), second)
    run("vips", "tiffload", path, tmp_path / "vips.png", "--page", 1)
    np.testing.assert_array_equal(Image.open(tmp_path / "vips.png"), second)
    assert "Overviews: 1100x100, 550x50, 275x25" in run("gdalinfo", path)


@long_only
def test_bioformats_reads_it(slides, tmp_path):
    with BioFormats(tmp_path) as bioformats:
        bioformats.open(slides / "he/data.slide.tif")
        np.testing.assert_array_equal(bioformats.level()[0, 0], FULL)


def test_it_is_listed_only_for_large_colour_pictures(slides):
    folders = ["he", "he/x_0-100", "he/c_0", "strip", "stack"]
    assert [name for name in folders if "data.slide.tif" in os.listdir(slides / name)] == ["he"]
    assert "try as_uint8/z_0/data.slide.tif" in why_absent(slides / "stack/data.slide.tif")
    assert "under 16 pixels" in why_absent(slides / "strip/y_0-15/data.slide.tif")
