"""What a TIFF costs to read, and what becomes of a damaged one."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import rasterio
import tifffile

import fsmount
from tests.sources.test_tiff_layouts import noise
from tests.support.mounts import peak_memory
from tests.support.rasters import UTM

MIB = 1 << 20


def write_hollow(path, edge, tile, blocks):
    """An uncompressed, tiled uint16 image with its index first. All but `blocks` is a hole."""
    layout = {"height": edge, "width": edge, "tiled": True, "blockxsize": tile, "blockysize": tile}
    place = {"crs": "EPSG:32633", "transform": UTM}
    rasterio.open(path, "w", count=1, dtype="uint16", **layout, **place).close()
    with tifffile.TiffFile(path) as tiff, open(path, "r+b") as file:
        for (row, column), values in blocks.items():
            file.seek(tiff.pages.first.dataoffsets[row * (edge // tile) + column])
            file.write(values.tobytes())


def sent(web):
    return [size for method, _, _, size in web.requests if method == "GET"]


def test_a_crop_of_a_2_gib_cog_costs_its_tiles_and_a_few_requests(tmp_path, web, mount):
    tiles = {(40 + y, 20 + x): noise((512, 512), "u2", 2 * y + x) for y, x in np.ndindex(2, 2)}
    write_hollow(tmp_path / "a.tif", 32768, 512, tiles)
    assert (tmp_path / "a.tif").stat().st_size > 2 << 30
    crop = mount(f"{web.url}/a.tif").path / "y_20580-21380/x_10340-11140/data.npy"
    wanted = np.block([[tiles[y, x] for x in (20, 21)] for y in (40, 41)])
    np.testing.assert_array_equal(np.load(crop), wanted[100:900, 100:900])
    index = [size for size in sent(web) if 0 < size < 512 * 512 * 2]
    assert sum(sent(web)) - sum(index) == wanted.nbytes
    assert len(index) <= 4
    assert sum(index) <= 128 << 10


def test_an_imagej_stack_past_4_gib_with_one_directory(tmp_path, web):
    layout = {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}}
    stack = tifffile.memmap(tmp_path / "a.tif", shape=(600, 2048, 2048), dtype="u2", **layout)
    stack[599, 2000:] = wanted = noise((48, 2048), "u2")
    np.testing.assert_array_equal(fsmount.open(f"{web.url}/a.tif")[599, 2000:], wanted)
    assert sum(sent(web)) < 2 * MIB


def test_one_huge_strip_is_read_by_range(tmp_path, web):
    """Two of them, with a directory in between."""
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for _ in range(2):
            offset, _ = writer.write(
                shape=(20000, 20000), dtype="u1", metadata=None, returnoffset=True
            )
    with open(tmp_path / "a.tif", "r+b") as file:
        file.seek(offset + 15000 * 20000 + 7)
        file.write(b"\1\2\3")
    assert np.asarray(fsmount.open(f"{web.url}/a.tif")[1, 15000, 6:11]).tolist() == [0, 1, 2, 3, 0]
    assert sum(sent(web)) < MIB


def test_a_million_tiles_stay_within_the_budget(tmp_path, mount):
    tile = noise((16, 16), "u2")
    write_hollow(tmp_path / "a.tif", 16384, 16, {(row, 1000): tile for row in range(0, 1024, 64)})
    tifffile.imwrite(tmp_path / "small.tif", tile)
    mounted = mount(tmp_path, "memory=64M")
    np.load(mounted.path / "small.tif.views/data.npy")
    before = peak_memory(mounted.pid)
    column = np.load(mounted.path / "a.tif.views/x_16000-16016/data.npy")
    np.testing.assert_array_equal(column.reshape(16, 1024, 16)[:, :16], [tile] * 16)
    assert peak_memory(mounted.pid) - before < 64 * MIB


WRITERS = {
    "shaped": {},
    "imagej": {"imagej": True},
    "imagej with one directory": {"imagej": True, "truncate": True},
    "ome": {"ome": True, "tile": (16, 16), "compression": "zlib"},
    "plain": {"metadata": None, "compression": "lzw", "rowsperstrip": 8},
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_is_cut_short_is_an_error_that_names_it(tmp_path, writer):
    values = noise((9, 20, 30), "u2")
    tifffile.imwrite(whole := io.BytesIO(), values, photometric=1, **WRITERS[writer])
    whole.seek(0)
    with tifffile.TiffFile(whole) as tiff:
        first, last = tiff.pages.first, tiff.pages[-1]
        ends = [first.dataoffsets[-1] + first.databytecounts[-1], last.offset, last.offset + 30]
    size = len(data := whole.getvalue())
    for length in {6, *ends, *range(50, size - 100, size // 12)}:
        (path := tmp_path / f"cut{length}.tif").write_bytes(data[:length])
        with pytest.raises(fsmount.Error, match=rf"cut{length}\.tif.*cut short"):
            fsmount.open(path)


@pytest.mark.parametrize(
    "name",
    ["zlib", "zstd", "lzma", "packbits", "png", "jpeg", "jpeg2000", "webp", "lerc", "jpegxl"],
)
def test_a_tile_that_holds_more_than_its_size_is_an_error(tmp_path, name):
    encode = getattr(imagecodecs, f"{name.replace('2000', '2k')}_encode")
    tile = encode(np.zeros((400, 400, 3), "u1"))
    layout = {"shape": (16, 16, 3), "dtype": "u1", "tile": (16, 16), "photometric": "rgb"}
    tifffile.imwrite(tmp_path / "a.tif", iter([bytes(tile)]), compression=name, **layout)
    with pytest.raises(fsmount.Error, match=r"a\.tif is corrupt"):
        np.asarray(fsmount.open(tmp_path / "a.tif"))


@pytest.mark.parametrize("name", [None, "zlib", "zstd", "lzw", "packbits", "jpeg", "png"])
def test_a_tile_that_stops_early_is_an_error(tmp_path, name):
    tifffile.imwrite(
        path := tmp_path / "a.tif", noise((32, 32), "u1"), tile=(16, 16), compression=name
    )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        lengths = tiff.pages.first.tags["TileByteCounts"]
        lengths.overwrite([*lengths.value[:3], lengths.value[3] - 40])
    array = fsmount.open(path)
    assert np.asarray(array[:16]).shape == (16, 32)
    with pytest.raises(fsmount.Error, match=r"a\.tif is corrupt"):
        np.asarray(array)


def test_a_page_that_is_unlike_its_neighbours_is_not_decoded_as_they_are(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for number, plane in enumerate(noise((10, 20, 30), "u2")):
            writer.write(plane, metadata=None, compression="zlib", predictor=number == 4)
    with pytest.raises(fsmount.Error, match="page 4 is not stored as the first"):
        np.asarray(fsmount.open(tmp_path / "a.tif"))


def test_a_plane_that_an_ome_tiff_lacks_is_an_error(tmp_path):
    values = noise((2, 20, 30), "u2")
    tifffile.imwrite(path := tmp_path / "a.ome.tif", values, metadata={"axes": "ZYX"})
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeZ="2"', 'SizeZ="3"'))
    np.testing.assert_array_equal(fsmount.open(path)[:2], values)
    with pytest.raises(fsmount.Error, match=r"a\.ome\.tif lacks plane 2"):
        np.asarray(fsmount.open(path)[2])


def test_a_senseless_private_tag_hides_nothing(tmp_path):
    values = noise((20, 30), "u2")
    tifffile.imwrite(path := tmp_path / "a.tif", values, extratags=[(60000, "H", 1, 5)])
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<HH", 60000, 3), struct.pack("<HH", 60000, 99), 1)
    )
    np.testing.assert_array_equal(fsmount.open(path), values)


def test_part_of_an_edge_tile_does_not_pass_for_a_narrower_one(tmp_path):
    values = noise((16, 20), "u1")
    tifffile.imwrite(path := tmp_path / "a.tif", values, tile=(16, 16), compression="lzw")
    with tifffile.TiffFile(path, mode="r+") as tiff:
        lengths = tiff.pages.first.tags["TileByteCounts"]
        lengths.overwrite([lengths.value[0], lengths.value[1] * 3 // 4])
    with pytest.raises(fsmount.Error, match="LZW data of a strip or tile is damaged"):
        np.asarray(fsmount.open(path))
