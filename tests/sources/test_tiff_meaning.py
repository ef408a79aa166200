"""What a TIFF says about its images: series, levels, calibration, channels and place."""

import os
import uuid

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from rasterio import Affine

import fsmount
from tests.sources.test_tiff_layouts import assert_reads, noise
from tests.support import rasters

STACK = noise((3, 2, 64, 96), "u2")
MAP = noise((2, 301, 270), "i2")
RGB = noise((128, 192, 3), "u1")


def write_ome(path):
    stated = {"axes": "ZCYX", "Name": "cells", "Channel": {"Name": ["DAPI", "GFP"]}}
    stated |= {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2.0}
    with tifffile.TiffWriter(path, ome=True) as writer:
        writer.write(STACK, subifds=1, tile=(32, 32), compression="zstd", metadata=stated)
        writer.write(STACK[..., ::2, ::2], subfiletype=1, tile=(32, 32))
        writer.write(RGB, photometric="rgb", metadata={"Name": "overview"})


def write_cog(path):
    described = {"scales": (0.5, 2.0), "descriptions": ("red", "nir"), "nodata": -9999}
    with rasters.opened(rasters.as_geotiff(MAP, **described)) as file:
        rasterio.shutil.copy(file, path, driver="COG", blocksize=128)


def write_slide(path):
    settings = {"photometric": "rgb", "metadata": None, "compression": "zlib"}
    scan = "Aperio Image Library v12\n192x128 (64x64)|AppMag = 20|MPP = 0.499"
    with tifffile.TiffWriter(path) as writer:
        writer.write(RGB, tile=(64, 64), description=scan, **settings)
        writer.write(RGB[::8, ::8], description=scan, **settings)
        writer.write(RGB[::4, ::4], tile=(64, 64), description="Aperio Image Library", **settings)
        writer.write(RGB[:9, :9], subfiletype=1, description="Aperio\nlabel 9x9", **settings)


def write_ome_files(folder, *, companion=False):
    """A file for each channel of `STACK`."""
    folder.mkdir()
    keys = [f"urn:uuid:{uuid.UUID(int=n)}" for n in range(3)]
    planes = "".join(
        f'<TiffData FirstC="{c}" FirstZ="{z}" IFD="{z}" PlaneCount="1">'
        f'<UUID FileName="c{c}.ome.tif">{keys[c]}</UUID></TiffData>'
        for c, z in np.ndindex(2, 3)
    )
    image = (
        '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" '
        'SizeX="96" SizeY="64" SizeZ="3" SizeC="2" SizeT="1" PhysicalSizeX="0.5">'
        f'<Channel Name="DAPI"/><Channel Name="GFP"/>{planes}</Pixels></Image>'
    )
    document = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{}">{}</OME>'
    if companion:
        (folder / "all.companion.ome").write_text(document.format(keys[2], image))
        image = f'<BinaryOnly MetadataFile="all.companion.ome" UUID="{keys[2]}"/>'
    for c in range(2):
        settings = {"metadata": None, "photometric": 1, "tile": (32, 32)}
        with tifffile.TiffWriter(folder / f"c{c}.ome.tif", ome=False) as writer:
            xml = document.format(keys[c], image)
            writer.write(STACK[:, c], description=xml, subifds=1, **settings)
            writer.write(STACK[:, c, ::2, ::2], subfiletype=1, **settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("tiffs")
    write_ome(made / "a.ome.tif")
    write_cog(made / "cog.tif")
    write_slide(made / "slide.svs")
    stated = {"axes": "ZCYX", "unit": "um", "spacing": 3.0, "Labels": ["DAPI", "GFP"] * 3}
    tifffile.imwrite(made / "ij.tif", STACK, imagej=True, resolution=(4, 4), metadata=stated)
    tifffile.imwrite(made / "rgb.tif", RGB, photometric="rgb")
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
        (made / "masked.tif").write_bytes(rasters.as_geotiff(MAP))
        with rasterio.open(made / "masked.tif", "r+") as file:
            file.write_mask(MAP[0] > 0)
    write_ome_files(made / "set")
    return made


@pytest.fixture(scope="module")
def top(folder, module_mount):
    return module_mount(folder).path


def test_an_imagej_hyperstack_keeps_its_calibration_and_channels(top):
    with tifffile.TiffFile(top / "ij.tif.views/y_0-10/data.tif") as tiff:
        np.testing.assert_array_equal(tiff.asarray(), STACK[:, :, :10])
        assert (tiff.series[0].axes, tiff.pages.first.resolution) == ("ZCYX", (4, 4))
        assert tiff.imagej_metadata["spacing"] == 3
        assert tiff.imagej_metadata["Labels"][:2] == ["DAPI", "GFP"]


def test_several_series_are_a_group_and_keep_their_levels(top):
    assert {"cells", "overview"} <= set(os.listdir(top / "a.ome.tif.views"))
    with tifffile.TiffFile(top / "a.ome.tif.views/cells/data.ome.tif") as tiff:
        np.testing.assert_array_equal(tiff.asarray(level=1), STACK[..., ::2, ::2])
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
    assert (pixels["PhysicalSizeX"], pixels["PhysicalSizeZ"]) == (0.25, 2)
    assert [channel["Name"] for channel in pixels["Channel"]] == ["DAPI", "GFP"]
    with tifffile.TiffFile(top / "a.ome.tif.views/cells/1/data.tif") as tiff:
        assert tiff.pages.first.resolution == (2, 2)


def test_colour_samples_stay_a_picture(top):
    with tifffile.TiffFile(top / "rgb.tif.views/data.tif") as tiff:
        assert tiff.pages.first.photometric == tifffile.PHOTOMETRIC.RGB
        np.testing.assert_array_equal(tiff.asarray(), RGB)


def test_a_slide_has_its_levels_and_its_pixel_size(top):
    slide = top / "slide.svs.views"
    assert {"Baseline", "Thumbnail", "Label"} <= set(os.listdir(slide))
    with tifffile.TiffFile(slide / "Baseline/1/data.tif") as tiff:
        np.testing.assert_array_equal(tiff.asarray(), RGB[::4, ::4])
        assert 1 / tiff.pages.first.resolution[0] == pytest.approx(4 * 0.499)
    assert "micro" not in (slide / "Thumbnail/info.json").read_text()


@pytest.mark.parametrize("level", [None, 0, 1])
def test_a_cog_and_its_overviews_lie_where_gdal_puts_them(folder, top, level):
    view, chosen = ("", {}) if level is None else (f"{level + 1}", {"overview_level": level})
    with (
        rasterio.open(folder / "cog.tif", **chosen) as wanted,
        rasterio.open(top / "cog.tif.views" / view / "data.geo.tif") as found,
    ):
        np.testing.assert_array_equal(found.read(), wanted.read())
        assert found.transform.almost_equals(wanted.transform, 1e-9)
        assert (found.crs, found.nodata) == (wanted.crs, -9999)
        assert (found.scales, found.descriptions) == ((0.5, 2.0), ("red", "nir"))


def test_a_mask_is_a_member_of_its_image(top):
    np.testing.assert_array_equal(np.load(top / "masked.tif.views/band_0/data.npy"), MAP[0])
    assert "mask" in os.listdir(top / "masked.tif.views")
    with rasterio.open(top / "masked.tif.views/mask/data.geo.tif") as file:
        np.testing.assert_array_equal(file.read(1) > 0, MAP[0] > 0)
        assert file.transform == rasters.UTM


def test_a_copy_keeps_all_that_is_stated(folder, tmp_path, mount):
    fsmount.copy(fsmount.open(folder / "cog.tif"), tmp_path / "map.zarr")
    fsmount.copy(fsmount.open(folder / "ij.tif"), tmp_path / "cells.zarr")
    copies = mount(tmp_path).path
    with rasterio.open(copies / "map.zarr/data.geo.tif") as file:
        np.testing.assert_array_equal(file.read(), MAP)
        assert (file.transform, file.crs, file.nodata) == (rasters.UTM, "EPSG:32633", -9999)
        assert (file.scales, file.descriptions) == ((0.5, 2.0), ("red", "nir"))
    with tifffile.TiffFile(copies / "cells.zarr/data.tif") as tiff:
        assert (tiff.pages.first.resolution, tiff.imagej_metadata["spacing"]) == ((4, 4), 3)
        assert tiff.imagej_metadata["Labels"][:2] == ["DAPI", "GFP"]


@pytest.mark.parametrize("transform", [rasters.UTM, rasters.UTM @ Affine.rotation(20)])
def test_pixels_that_are_points(tmp_path, transform):
    (path := tmp_path / "a.tif").write_bytes(rasters.as_geotiff(MAP, transform))
    with rasterio.open(path, "r+") as file:
        file.update_tags(AREA_OR_POINT="Point")
    with rasterio.open(path) as file:
        assert fsmount.open(path).attributes["spatial:transform"] == pytest.approx(
            file.transform[:6]
        )


@pytest.mark.parametrize(("dtype", "nodata"), [("i2", 255), ("f4", np.nan), ("u1", None)])
@pytest.mark.parametrize("tiled", [True, False])
def test_what_is_left_out_is_nodata(tmp_path, dtype, nodata, tiled):
    values = np.full((1, 300, 600), nodata or 0, dtype)
    values[0, 280:, 520:] = 7
    data = rasters.as_geotiff(values, nodata=nodata, sparse_ok=True, tiled=tiled)
    (tmp_path / "a.tif").write_bytes(data)
    assert len(data) < values.nbytes / 2
    assert_reads(tmp_path / "a.tif", values[0])


def test_overviews_of_uneven_factors_are_one_pyramid(tmp_path):
    (path := tmp_path / "a.tif").write_bytes(rasters.as_geotiff(MAP[:1]))
    with rasterio.open(path, "r+") as file:
        file.build_overviews([2, 10, 50])
    assert_reads(path, MAP[0])
    with rasterio.open(path, overview_level=2) as file:
        assert_reads(path, file.read(1), "3")


def test_pages_in_different_places_are_given_none(tmp_path):
    (path := tmp_path / "a.tif").write_bytes(rasters.as_geotiff(MAP[:1]))
    grid = {"height": 301, "width": 270, "crs": "EPSG:32633", "transform": ~rasters.UTM}
    with rasterio.open(path, "w", count=1, dtype="int16", append_subdataset=True, **grid) as file:
        file.write(MAP[1:])
    assert_reads(path, MAP)
    assert "spatial:transform" not in fsmount.open(path).attributes


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_imagejs_signed_pixels(tmp_path, compression):
    stated = {"cf": 0, "c0": -32768, "c1": 1}
    settings = {"imagej": True, "metadata": stated, "compression": compression, "byteorder": ">"}
    tifffile.imwrite(tmp_path / "a.tif", STACK, **settings)
    assert_reads(tmp_path / "a.tif", (STACK.astype("i4") - 32768).astype("i2"))


@pytest.mark.parametrize("companion", [False, True])
def test_an_ome_tiff_of_several_files(tmp_path, companion):
    write_ome_files(tmp_path / "set", companion=companion)
    assert_reads(tmp_path, STACK, "set/c1.ome.tif.views")
    assert_reads(tmp_path, STACK[..., ::2, ::2], "set/c0.ome.tif.views/1")
    assert_reads(tmp_path, STACK[:, 1], "set/c0.ome.tif.views/c_GFP")


def test_a_set_of_files_through_a_mount(top):
    np.testing.assert_array_equal(tifffile.imread(top / "set/c0.ome.tif.views/data.tif"), STACK)


def test_other_files_are_reached_only_within_the_source(tmp_path):
    write_ome_files(folder := tmp_path / "set")
    with pytest.raises(fsmount.Error, match="allow_refs"):
        fsmount.open(folder / "c0.ome.tif")
    np.testing.assert_array_equal(
        fsmount.open(folder / "c0.ome.tif", allow_refs=str(folder)), STACK
    )
    (folder / "c1.ome.tif").unlink()
    with pytest.raises(fsmount.Error, match=r"c1\.ome\.tif, which does not exist"):
        fsmount.open(tmp_path, "set/c0.ome.tif.views")


def test_without_its_companion_a_file_is_its_own_pages(tmp_path):
    write_ome_files(tmp_path / "set", companion=True)
    assert_reads(tmp_path / "set/c1.ome.tif", STACK[:, 1])


def test_the_classes_of_a_map_with_a_colour_table_are_not_averaged(tmp_path):
    classes = np.tile(np.array([[[10, 10], [10, 90]]], "u1"), (1, 4, 4))
    (path := tmp_path / "a.tif").write_bytes(rasters.as_geotiff(classes))
    with rasterio.open(path, "r+") as file:
        file.write_colormap(1, {10: (0, 99, 0, 255), 90: (0, 0, 99, 255)})
    assert_reads(path, np.full((4, 4), 10, "u1"), "bin_2")
