"""data.tif, in ImageJ, tifffile and libtiff."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import zarr

from fsmount.formats.tiff import imagej as imagej_format
from fsmount.store.arrays.description import Channel
from fsmount.store.arrays.views.index import redescribe
from tests.support.format_samples import store_ome
from tests.support.needs import require
from tests.support.unmounted import Tree, create_array, noise, read_range, write_array
from tests.support.view_oracle import TIFF_TYPES, extremes

SPARSE = (12_000, 2048, 2048)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tmp_path_factory.mktemp("tiffs")


@pytest.fixture(scope="module")
def mounted(module_mount, source):
    return module_mount(source, "ttl=0")


def through_libtiff(path, tmp_path):
    require(shutil.which("tiffcp"), "libtiff-tools")
    subprocess.run(
        ["tiffcp", "-c", "none", path, tmp_path / "copy.tif"],
        check=True,
        timeout=60,
        capture_output=True,
    )
    with tifffile.TiffFile(tmp_path / "copy.tif") as copy:
        return np.stack([page.asarray() for page in copy.pages])


@pytest.mark.parametrize("dtype", TIFF_TYPES)
def test_types_are_exact(source, mounted, imagej, tmp_path, dtype):
    values = np.resize(np.array(extremes(np.dtype(dtype)), dtype), (3, 5, 7))
    write_array(source / dtype, values, (2, 4, 4))
    path = mounted / dtype / "data.tif"
    for virtual in (False, True):
        imagej.open(path, virtual=virtual)
        np.testing.assert_array_equal(imagej.planes(), values)
    assert tifffile.imread(path).dtype == TIFF_TYPES[dtype]
    np.testing.assert_array_equal(tifffile.imread(path), values)
    np.testing.assert_array_equal(through_libtiff(path, tmp_path), values)


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8", "f8", "c8"])
def test_other_types_list_a_view_that_works(source, mounted, dtype):
    values = write_array(source / dtype, noise((4, 5), dtype))
    assert not (mounted / dtype / "data.tif").exists()
    refusal = json.loads((mounted / dtype / "info.json").read_text())["not_offered"]["data.tif"]
    is_integer = dtype[0] in "iu"
    assert refusal["view"] == ("relabel" if is_integer else "as_float32")
    listed = "float32_if_exact" if is_integer else "as_float32"
    assert listed in [path.name for path in (mounted / dtype).iterdir()]
    np.testing.assert_array_equal(tifffile.imread(mounted / dtype / "as_float32.tif"), values)


@pytest.mark.parametrize(
    ("shape", "names"),
    [((2, 50_000, 50_000), "zyx"), ((2, 3, 4, 5), "wzyx"), ((2**16, 2**16, 2, 2), "tzyx")],
)
def test_what_imagej_would_get_wrong_names_a_view_that_works(tmp_path, engine, shape, names):
    create_array(tmp_path, shape, "f8", (2,) * len(shape), dimension_names=[*names])
    tree = Tree(tmp_path, engine)
    view = json.loads(tree.read("info.json"))["not_offered"]["data.tif"]["view"]
    assert read_range(tree.node(f"{view}/data.tif").content(), 0, 4) == b"II*\0"


@pytest.mark.parametrize("names", ["tczyx", "zyxtc", "cyx", "tyx", "yx", "x"])
def test_hyperstack_order(source, mounted, imagej, names):
    sizes = dict.fromkeys("tzcyx", 1) | {n: 2 + "tczyx".index(n) for n in names}
    values = noise([sizes[name] for name in names])
    write_array(source / names, values, dimension_names=[*names])
    expected = values.transpose([names.index(name) for name in "tzcyx" if name in names])
    for virtual in (False, True):
        facts = imagej.open(mounted / f"{names}.tif", virtual=virtual)
        assert [facts[n] for n in ("frames", "slices", "channels")] == [sizes[n] for n in "tzc"]
        np.testing.assert_array_equal(imagej.planes().reshape(expected.shape), expected)
    with tifffile.TiffFile(mounted / f"{names}.tif") as file:
        assert file.series[0].get_axes(False) == "TZCYXS"
        assert file.series[0].get_shape(False) == (*sizes.values(), 1)


def test_rgb(source, mounted, imagej, tmp_path):
    values = write_array(source / "rgb", noise((2, 5, 7, 3), "u1") * 2)
    for virtual in (False, True):
        assert imagej.open(mounted / "rgb.tif", virtual=virtual)["bits"] == 24
        np.testing.assert_array_equal(imagej.planes(), values @ [65536, 256, 1])
    np.testing.assert_array_equal(through_libtiff(mounted / "rgb.tif", tmp_path), values)


@pytest.mark.parametrize(
    ("units", "size", "unit"),
    [
        ("4 nm", 0.004, "micron"),
        ("0.3603981534640209 um", 0.3603981534640209, "micron"),
        ("1.234567891 mm", 1234.567891, "micron"),
        ("30 km", 30, "km"),
        ("0.25 \u00b0\nimages=1", 0.25, "\u00b0 images=1"),
    ],
)
def test_calibration(source, mounted, imagej, units, size, unit):
    name = f"calibrated{size}"
    attributes = {"dimension_units": ["500 ms", units, units, units]}
    write_array(source / name, noise((2, 3, 8, 8)), dimension_names=[*"tzyx"])
    zarr.open_array(source / name).update_attributes(attributes)  # TensorStore would round them
    facts = imagej.open(mounted / name / "x_4-/bin_y2.tif")
    found = [facts[f"pixel_{side}"] for side in ("width", "height", "depth")]
    assert found == pytest.approx([size, 2 * size, size], rel=1e-9)
    assert (facts["unit"], facts["x_origin"]) == (unit, -4)
    assert (facts["frames"], facts["slices"], facts["frame_interval"]) == (2, 3, 0.5)


def test_channel_names_colours_and_ranges(tmp_path, engine, imagej):
    write_array(tmp_path / "a", noise((2, 3, 4, 5)), dimension_names=[*"czyx"])
    array = Tree(tmp_path / "a", engine).top.path.array
    channels = (Channel("n\u00facleo", (0, 0, 255), (5, 90)), Channel(None, (255, 128, 0), (0, 7)))
    axes = (replace(array.description.axes[0], channels=channels), *array.description.axes[1:])
    layout = imagej_format.layout(redescribe(array, replace(array.description, axes=axes)))
    (tmp_path / "a.tif").write_bytes(read_range(layout, 0, layout.size))
    facts = imagej.open(tmp_path / "a.tif")
    assert (facts["label"], facts["colours"]) == ("n\u00facleo", "0000FF:5.0:90.0 FF8000:0.0:7.0")


def test_an_image_without_a_channel_axis_keeps_its_name_and_range(source, mounted, imagej):
    channel = {"label": "GFP", "color": "00FF00", "window": {"start": 5, "end": 90}}
    store_ome(source / "gfp", [noise((2, 4, 5))], "zyx", [[1] * 3], omero={"channels": [channel]})
    facts = imagej.open(mounted / "gfp.tif")
    assert (facts["label"], facts["look"]) == ("GFP", "00FF00:5.0:90.0")
    for views, shown in (("", 90), ("window_0to9", None)):
        with tifffile.TiffFile(mounted / "gfp" / views / "data.tif") as file:
            assert file.imagej_metadata.get("max") == shown
    with tifffile.TiffFile(mounted / "gfp.ome.tif") as file:
        assert 'Name="GFP"' in file.ome_metadata


def test_100_gigabytes(source, mounted, imagej):
    array = create_array(source / "sparse", SPARSE, "u2", (16, 256, 256), compressor="zstd")
    plane = np.zeros(SPARSE[1:], "u2")
    array[SPARSE[0] - 1, 1958:, 1748:] = plane[-90:, -300:] = noise((90, 300))
    assert imagej.open(mounted / "sparse.tif", virtual=True)["slices"] == SPARSE[0]
    np.testing.assert_array_equal(imagej.plane(SPARSE[0] - 1), plane)
    np.testing.assert_array_equal(tifffile.memmap(mounted / "sparse.tif", mode="r")[-1], plane)


@pytest.mark.parametrize(("planes", "pages"), [(511, 511), (512, 1)])
def test_either_side_of_4_gibibytes(source, mounted, planes, pages):
    array = create_array(source / f"edge{planes}", (planes, 2048, 2048), "u2", (1, 512, 512))
    array[planes - 1, 2047, 2047] = 7
    with tifffile.TiffFile(mounted / f"edge{planes}.tif") as file:
        assert (len(file.pages), file.series[0].shape) == (pages, (planes, 2048, 2048))
        assert file.series[0].dataoffset + planes * 2**23 == file.filehandle.size
        if pages > 1:
            assert file.pages[-1].asarray()[-1, -1] == 7
