"""What a window of a huge data.ome.tif costs, whichever program reads it."""

import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import zarr

from tests.support.format_samples import noise, run, store, store_empty
from tests.support.programs.bioformats import BioFormats
from tests.support.servers.web import WebServer

EDGE = 512
# Through ctypes, since libtiff's own tools read whole images. It maps the file if it can.
LIBTIFF = """
import ctypes, ctypes.util, sys
library = ctypes.CDLL(ctypes.util.find_library("tiff"))
library.TIFFOpen.restype = ctypes.c_void_p
file = ctypes.c_void_p(library.TIFFOpen(sys.argv[1].encode(), b"r"))
tile = ctypes.create_string_buffer(library.TIFFTileSize(file))
for number in sys.argv[2:]:
    assert library.TIFFReadEncodedTile(file, int(number), tile, ctypes.c_long(-1)) == len(tile)
    sys.stdout.buffer.write(tile)
"""


@pytest.fixture(scope="module")
def served(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("tiles")
    zarr.create_group(root)
    with WebServer(root) as web, BioFormats(tmp_path_factory.mktemp("java")) as bioformats:
        yield SimpleNamespace(root=root, web=web, mount=module_mount(web.url), java=bioformats)


def tiles_under(page, start):
    span = range(start // page.tilewidth, (start + EDGE - 1) // page.tilewidth + 1)
    return [row * page.chunked[1] + column for row in span for column in span]


def window_of(page, data, start):
    edge = page.tilewidth
    count = round(len(tiles_under(page, start)) ** 0.5)
    tiles = np.frombuffer(data, page.dtype).reshape(count, count, edge, edge)
    return np.block([list(row) for row in tiles])[start % edge :, start % edge :][:EDGE, :EDGE]


def read_window(program, path, start, served, scratch):
    if program == "bioformats":
        served.java.open(path)
        return served.java.window(start, start, EDGE)
    if program == "gdal":
        run("gdal_translate", "-q", "-srcwin", start, start, EDGE, EDGE, path, scratch / "out.tif")
        return tifffile.imread(scratch / "out.tif")
    with tifffile.TiffFile(path) as file:
        page = file.pages[0]
        numbers = tiles_under(page, start)
        if program == "libtiff":
            data = run(sys.executable, "-S", "-c", LIBTIFF, path, *numbers, text=False)
        else:
            places = [
                [table[n] for n in numbers] for table in (page.dataoffsets, page.databytecounts)
            ]
            data = b"".join(tile for tile, _ in file.filehandle.read_segments(*places))
        return window_of(page, data, start)


@pytest.mark.parametrize("program", ["tifffile", "libtiff", "gdal", "bioformats"])
@pytest.mark.parametrize(
    ("dtype", "chunk", "start"),
    [("uint8", 256, 50_000), ("uint16", 512, 50_176), ("uint8", 1000, 50_000)],
)
def test_a_window_fetches_little_more_than_it_covers(
    served, tmp_path, program, dtype, chunk, start
):
    name, values = f"{program}{chunk}", noise((EDGE, EDGE), dtype)
    array = store_empty(served.root / name, (100_000, 100_000), dtype, (chunk, chunk))
    array[start : start + EDGE, start : start + EDGE] = values
    window = read_window(program, served.mount / name / "data.ome.tif", start, served, tmp_path)
    np.testing.assert_array_equal(window, values)
    covered = ((start + EDGE - 1) // chunk - start // chunk + 1) ** 2
    fetched = sum(
        n for key, n in served.web.chunk_requests().items() if key.startswith(f"{name}/c/")
    )
    assert covered <= fetched <= 4 * covered


def test_reading_straight_through_fetches_each_chunk_once(served):
    values = store(served.root / "whole", noise((6, 1100, 1500), "uint16"), chunks=(4, 300, 300))
    data = (served.mount / "whole/data.ome.tif").read_bytes()
    np.testing.assert_array_equal(tifffile.imread(io.BytesIO(data)), values)
    counts = [n for key, n in served.web.chunk_requests().items() if key.startswith("whole/c/")]
    assert counts == [1] * 40


def test_the_last_plane_of_terabytes(served):
    array = store_empty(served.root / "deep", (300, 100_000, 100_000), "uint16")
    array[-1, -1, -1] = 7
    path = served.mount / "deep/data.ome.tif"
    assert run("gdallocationinfo", "-valonly", f"GTIFF_DIR:300:{path}", 99_999, 99_999) == "7\n"
