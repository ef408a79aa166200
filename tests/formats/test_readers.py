"""Independent readers give the right pixels, axes, pixel size and text."""

import io
import json
import re
from types import SimpleNamespace
from urllib.parse import unquote
from xml.etree import ElementTree

import mrcfile
import nibabel
import numpy as np
import pytest
import tensorstore
import tifffile
import xarray
import zarr
from PIL import Image

from tests.support.format_samples import noise, read_nrrd, run, store, store_ome
from tests.support.programs.bioformats import BioFormats

HOSTILE = 'a"b<c>&d\\\n\r\ndata file: /etc/hosts\nimages=9\n\N{GREEK SMALL LETTER MU}\N{MICROSCOPE}'
CHANNELS = [{"label": "DAPI", "color": "0000FF"}, {"label": HOSTILE + "\0", "color": "FF8000"}]


@pytest.fixture(scope="module")
def bioformats(tmp_path_factory):
    with BioFormats(tmp_path_factory.mktemp("bioformats")) as program:
        yield program


@pytest.fixture(scope="module")
def samples(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("readers")
    cells = noise((3, 2, 4, 30, 50), "uint16")
    store_ome(
        root / "cells",
        [cells],
        "tczyx",
        [[500, 1, 2000, 250, 125]],
        origin=[0, 0, 6000, 1000, -500],
        omero={"channels": CHANNELS},
    )
    # Its levels have nothing in common, so a computed one could not pass for a stored one.
    stored = [noise(shape, "uint8") for shape in ((5, 70, 2100), (5, 35, 1050), (3, 18, 525))]
    store_ome(root / "stored", stored, "zyx", [[1, 1, 1], [1, 2, 2], [2, 4, 4]])
    slide = store(root / "slide", noise((5, 530, 1100), "int16"), chunks=(2, 128, 256))
    photo = store(root / "photo", noise((600, 300, 3), "uint8"))
    labels = noise((40, 1030), "uint32") % 3 * 1000
    store_ome(root / "labels", [labels], "yx", [[1, 1]], **{"image-label": {}})
    attributes = {HOSTILE: HOSTILE, "units": "K", "sizes": [1, 2], "nested": {"a": None}}
    text = store(
        root / "text", noise((2, 20, 30), "int16"), [HOSTILE, "y y", "x"], attributes=attributes
    )
    return SimpleNamespace(
        root=root,
        mount=module_mount(root),
        cells=cells,
        stored=stored,
        slide=slide,
        photo=photo,
        labels=labels,
        text=text,
    )


def numbers(mapping, *names):
    return [float(mapping[name]) for name in names]


def downsampled(values, factors, method="mean"):
    return tensorstore.downsample(tensorstore.array(values), factors, method).read().result()


def test_bioformats_reads_a_calibrated_hyperstack(samples, bioformats):
    path = samples.mount / "cells/data.ome.tif"
    bioformats.validate(path)
    pixels = bioformats.open(path)
    np.testing.assert_array_equal(bioformats.level(), samples.cells.swapaxes(1, 2))
    sizes = numbers(pixels, "PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")
    assert sizes == [0.125, 0.25, 2, 0.5]
    assert pixels["PhysicalSizeXUnit"] == "\N{MICRO SIGN}m"
    assert numbers(bioformats.metadata.find(".//{*}StageLabel").attrib, *"XYZ") == [-0.5, 1, 6]
    channels = bioformats.metadata.findall(".//{*}Channel")
    assert [int(c.get("Color")) % 2**32 for c in channels] == [0x0000FFFF, 0xFF8000FF]
    assert channels[0].get("Name") == "DAPI"


def test_bioformats_reads_computed_levels_and_colour(samples, bioformats):
    bioformats.open(samples.mount / "slide/data.ome.tif")
    assert bioformats.level_count == 3
    for level in range(3):
        expected = downsampled(samples.slide, [1, 2**level, 2**level])
        np.testing.assert_array_equal(bioformats.level(level)[0, :, 0], expected)
    bioformats.validate(samples.mount / "photo/data.ome.tif")
    bioformats.open(samples.mount / "photo/data.ome.tif")
    np.testing.assert_array_equal(bioformats.level()[0, 0], np.moveaxis(samples.photo, 2, 0))


@pytest.mark.parametrize("suffix", ["nrrd", "nii", "mrc"])
def test_bioformats_reads_the_volume_formats(samples, bioformats, suffix):
    pixels = bioformats.open(samples.mount / f"cells/t_1/c_0/data.{suffix}")
    shown = bioformats.level()[0, :, 0]
    # Bio-Formats turns every MRC file upside down.
    np.testing.assert_array_equal(shown[:, ::-1] if suffix == "mrc" else shown, samples.cells[1, 0])
    microns = {"\N{MICRO SIGN}m": 1, "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}": 1e-4}
    sizes = [
        float(pixels[f"PhysicalSize{a}"]) * microns[pixels[f"PhysicalSize{a}Unit"]] for a in "XYZ"
    ]
    assert sizes == pytest.approx([0.125, 0.25, 2])


def levels_of(path):
    with tifffile.TiffFile(path) as file:
        return [level.asarray() for level in file.series[0].levels]


def test_stored_levels_come_before_computed_ones(samples):
    full, half, quarter = samples.stored
    thin = quarter[[0, 0, 1, 1, 2]]
    expected = [full, half, thin, downsampled(thin, [1, 2, 2])]
    for level, values in zip(
        levels_of(samples.mount / "stored/data.ome.tif"), expected, strict=True
    ):
        np.testing.assert_array_equal(level, values)


def test_computed_levels_invent_no_label(samples):
    levels = levels_of(samples.mount / "labels/data.ome.tif")
    np.testing.assert_array_equal(levels[2], downsampled(samples.labels, [4, 4], "mode"))


def test_libtiff_reads_every_plane(samples, tmp_path):
    path = samples.mount / "slide/data.ome.tif"
    assert "Tile Width: 512 Tile Length: 512" in run("tiffinfo", "-D", path)
    run("tiffcp", "-s", "-c", "lzw", path, tmp_path / "strips.tif")
    np.testing.assert_array_equal(
        tifffile.imread(tmp_path / "strips.tif", key=range(5)), samples.slide
    )
    resolution = "Resolution: 80000, 40000 pixels/cm"
    assert run("tiffinfo", samples.mount / "cells/data.ome.tif").count(resolution) == 24


def test_gdal_reads_planes_and_overviews(samples, tmp_path):
    path = samples.mount / "slide/data.ome.tif"
    (band,) = json.loads(run("gdalinfo", "-json", path))["bands"]
    assert [overview["size"] for overview in band["overviews"]] == [[550, 265], [275, 133]]
    run("gdal_translate", "-q", f"GTIFF_DIR:4:{path}", tmp_path / "plane.tif")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "plane.tif"), samples.slide[3])


def test_teem_reads_geometry(samples):
    fields, values = read_nrrd(samples.mount / "cells/flip_y/x_10-50_step2/data.nrrd")
    np.testing.assert_array_equal(values, samples.cells[..., ::-1, 10::2])
    assert fields["labels"] == '"x" "y" "z" "c" "t"'
    assert fields["kinds"] == "domain domain domain list time"
    assert fields["space directions"] == "(0.25,0,0) (0,-0.25,0) (0,0,2) none none"
    assert fields["space origin"] == "(0.75,8.25,6)"
    assert fields["space units"] == '"um" "um" "um"'
    assert (fields["spacings"].split()[-1], fields["units"].split()[-1]) == ("0.5", '"s"')


@pytest.mark.parametrize("flipped", ["", "x", "y", "z", "xy", "xyz"])
def test_nibabel_reads_geometry(samples, flipped):
    folder = samples.mount.path.joinpath("cells", *(f"flip_{name}" for name in flipped))
    image = nibabel.load(folder / "data.nii", mmap=False)
    expected = np.flip(samples.cells, ["tczyx".index(name) for name in flipped])
    np.testing.assert_array_equal(image.dataobj, expected.transpose(4, 3, 2, 0, 1))
    assert image.header.get_zooms() == (0.125, 0.25, 2, 0.5, 1)
    assert image.header.get_xyzt_units() == ("micron", "sec")
    assert not nibabel.Nifti1Header.diagnose_binaryblock((folder / "data.nii").read_bytes()[:348])
    corner = [
        size - 1 if name in flipped else 0 for name, size in zip("xyz", image.shape, strict=False)
    ]
    for affine in (image.get_sform(), image.get_qform()):
        assert (affine @ [*corner, 1]).tolist() == [-0.5, 1, 6, 1]


def test_nibabel_reads_colour(samples):
    values = np.asarray(nibabel.load(samples.mount / "photo/data.nii", mmap=False).dataobj)
    np.testing.assert_array_equal(values["G"].T, samples.photo[..., 1])


@pytest.mark.parametrize(
    ("view", "index", "kind"),
    [
        ("t_0/c_1", np.s_[0, 1], "volume"),
        ("c_1", np.s_[:, 1], "volume_stack"),
        ("c_1/z_2", np.s_[:, 1, 2], "image_stack"),
        ("t_0/c_1/z_2", np.s_[0, 1, 2], "single_image"),
    ],
)
def test_mrcfile_validates_and_reads(samples, view, index, kind):
    path, complaints = samples.mount / "cells" / view / "data.mrc", io.StringIO()
    assert mrcfile.validate(path, complaints), complaints.getvalue()
    with mrcfile.open(path) as file:
        np.testing.assert_array_equal(file.data, samples.cells[index])
        assert getattr(file, f"is_{kind}")()
        assert file.voxel_size.item() == (1250, 2500, 20000 if "volume" in kind else 0)
        assert file.header.origin.item()[:2] == (-5000, 10000)


def test_netcdf_has_coordinates_from_the_calibration(samples):
    with xarray.open_dataset(samples.mount / "cells/z_1-3/data.nc") as file:
        assert file["data"].dims == tuple("tczyx")
        np.testing.assert_array_equal(file["data"], samples.cells[:, :, 1:3])
        assert (file.z.values.tolist(), file.z.units) == ([8000, 10000], "nanometer")


def test_a_plane_keeps_calibration_and_colour(samples, imagej):
    path = samples.mount / "cells/planes/t0002_z0003_c0000.tif"
    facts = imagej.open(path)
    assert numbers(facts, "pixel_width", "pixel_height", "pixel_depth") == [0.125, 0.25, 2]
    np.testing.assert_array_equal(imagej.planes(), samples.cells[2, :1, 3])
    for plane in (samples.mount / "cells/planes").iterdir():
        assert len(plane.read_bytes()) == plane.stat().st_size


def test_previews_use_stored_levels_and_label_colours(samples):
    assert Image.open(samples.mount / "stored/preview.png").size == (263, 9)
    shown = np.asarray(Image.open(samples.mount / "labels/preview.png"))
    sampled = samples.labels[::3, ::3]
    colours = [np.unique(shown[sampled == label], axis=0).tolist() for label in (0, 1000, 2000)]
    assert [len(found) for found in colours] == [1, 1, 1]
    assert [[0, 0, 0]] == colours[0] != colours[1] != colours[2]


def test_text_stays_text_in_ome_xml(samples, bioformats):
    with tifffile.TiffFile(samples.mount / "cells/data.ome.tif") as file:
        channels = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Channel")
    assert channels[1].get("Name") == HOSTILE + "\N{REPLACEMENT CHARACTER}"
    path = samples.mount / "text/data.ome.tif"
    bioformats.validate(path)
    with tifffile.TiffFile(path) as file:
        pairs = ElementTree.fromstring(file.ome_metadata).findall(".//{*}M")
    assert {pair.get("K"): pair.text for pair in pairs} == {
        HOSTILE: HOSTILE,
        "units": "K",
        "sizes": "[1, 2]",
        "nested": '{"a": null}',
    }
    bioformats.open(path)
    np.testing.assert_array_equal(bioformats.level()[0, :, 0], samples.text)


def test_text_stays_text_in_nrrd(samples):
    fields, values = read_nrrd(samples.mount / "text/data.nrrd")
    np.testing.assert_array_equal(values, samples.text)
    assert [unquote(label.strip('"')) for label in fields["labels"].split()] == [
        "x",
        "y y",
        HOSTILE,
    ]
    found = {
        unquote(key.removeprefix("attribute.")): json.loads(value.replace("\\\\", "\\"))
        for key, value in fields.items()
        if key.startswith("attribute.")
    }
    assert found == zarr.open_array(samples.root / "text").attrs.asdict()


def test_text_stays_text_in_netcdf(samples):
    run("ncdump", samples.mount / "text/data.nc")
    with xarray.open_dataset(samples.mount / "text/data.nc") as file:
        np.testing.assert_array_equal(file["data"], samples.text)
        assert file["data"].dims[1:] == ("y y", "x")
        # NetCDF names may hold neither slashes nor control characters.
        assert file["data"].attrs[re.sub("[/\r\n]", "_", HOSTILE)] == HOSTILE


def test_text_stays_text_in_imagej(samples, imagej):
    facts = imagej.open(samples.mount / "cells/data.tif")
    assert numbers(facts, "frames", "slices", "channels") == [3, 4, 2]
    facts = imagej.open(samples.mount / "text/data.tif")
    np.testing.assert_array_equal(imagej.planes(), samples.text)
