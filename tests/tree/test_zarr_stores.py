"""data.zarr and dataset.zarr, read through a mount by Zarr's own readers."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import rasterio
import rioxarray  # noqa: F401 - gives xarray `rio`
import tensorstore
import tifffile
import xarray
import zarr
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models.v04.image import Image

from fsmount.formats.zarr.chunks import LEAST_BYTES, MOST_BYTES, chunk_shape
from fsmount.store.arrays.description import Description, make_axes
from tests.support import climate, rasters, volumes
from tests.support.servers.web import WebServer
from tests.support.unmounted import create_array, noise, write_array

CELLS = noise((2, 3, 520, 600))
PLAIN = {
    "matrix": noise((700, 300), "f8"),
    "flags": noise((9,), "u1") > 50,
    "complex": noise((4, 5), "c8"),
    "big_endian": noise((4, 5), ">i4"),
    "times": np.arange(5).astype("M8[s]"),
    "texts": np.array(["a", "", "größe =1"], "T"),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 4), "i2"),
}
pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    top = tmp_path_factory.mktemp("stores")
    levels = [CELLS, CELLS[..., ::2, ::2] + 7]  # no mean gives these, so they show their origin
    group = volumes.ome_image(top / "cells.ome.zarr", [CELLS[:1, :1, :1, :1]] * 2, "czyx")
    for number, level in enumerate(levels):
        group.create_array(str(number), data=level, chunks=(1, 3, 256, 128), overwrite=True)
    channels = [{"label": "DAPI", "color": "0000FF"}, {"label": "GFP", "color": "00FF00"}]
    group.attrs["ome"] = {**group.attrs["ome"], "omero": {"channels": channels}}
    for name, values in PLAIN.items():
        stated = {"_ARRAY_DIMENSIONS": ["sample", "feature"][: values.ndim], "by": "Zoë"}
        chunks = [min(64, size or 1) for size in values.shape]
        zarr.create_array(top / name, data=values, chunks=chunks, attributes=stated, zarr_format=2)
    weather = climate.random_dataset(rng := np.random.default_rng(1), "noleap")
    weather = weather.assign_coords(place=("lat", [f"é{n}" for n in weather.lat.values]), level=2)
    climate.write(weather.assign_attrs(title="weather"), top / "weather", rng)
    (top / "planes").mkdir()
    for z, plane in enumerate(CELLS[0]):
        tifffile.imwrite(top / f"planes/z{z}.tif", plane)
    labels = volumes.ome_image(
        top / "ids", [CELLS[0, 0, :2].astype("u8") % 2 * 10**18], "yx", chunk=600
    )
    labels.attrs["ome"] = {**labels.attrs["ome"], "image-label": {}}
    rasters.store(top / "map", rasters.raster())
    create_array(top / "huge", (10**6,) * 3, "uint8", (64,) * 3)
    return top


@pytest.fixture(scope="module")
def mounted(module_mount, source):
    return module_mount(source)


def by_tensorstore(path):
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(path)}}
    return tensorstore.open(spec).result().read().result()


def test_an_image_has_its_stored_levels_then_computed_ones(mounted):
    path = mounted / "cells.ome.zarr/data.zarr"
    (image,) = Reader(parse_url(path))()
    full, stored, computed = (level.compute() for level in image.data)
    np.testing.assert_array_equal(full, CELLS)
    np.testing.assert_array_equal(stored, CELLS[..., ::2, ::2] + 7)
    means = stored[:, :2].reshape(2, 2, 130, 2, 150, 2).mean(axis=(1, 3, 5))
    np.testing.assert_allclose(computed[:, 0], means, atol=0.5)
    assert image.metadata["channel_names"] == ["DAPI", "GFP"]
    assert [axis.get("unit") for axis in image.metadata["axes"]] == [None, *["micrometer"] * 3]
    scales = [steps[0]["scale"] for steps in image.metadata["coordinateTransformations"]]
    assert scales == [[1, 1, 0.5, 0.5], [1, 1, 1, 1], [1, 2, 2, 2]]
    Image.from_zarr(zarr.open_group(path, mode="r"))  # validates it


def test_a_folder_of_planes_is_an_image(mounted):
    (image,) = Reader(parse_url(mounted / "planes/stack/data.zarr"))()
    np.testing.assert_array_equal(image.data[0], CELLS[0])


def test_the_levels_of_labels_invent_no_id(mounted):
    (image,) = Reader(parse_url(mounted / "ids/data.zarr"))()
    assert [set(np.unique(level.compute())) for level in image.data] == [{0, 10**18}] * 3


def test_a_view_keeps_its_place_and_takes_the_order_of_ome(mounted):
    path = mounted / "cells.ome.zarr/c_1/x_10-590/transpose_x+y+z/data.zarr"
    np.testing.assert_array_equal(by_tensorstore(path / "0"), CELLS[1, :, :, 10:590])
    stated = zarr.open_group(path, mode="r").attrs
    first = stated["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    assert first[1]["translation"] == [0, 0, 5]
    assert [channel["label"] for channel in stated["omero"]["channels"]] == ["GFP"]


@pytest.mark.parametrize("name", PLAIN)
def test_any_other_array_is_a_plain_one(mounted, name):
    array = zarr.open_array(mounted / name / "data.zarr", mode="r")
    assert np.asarray(array[...]).tolist() == PLAIN[name].tolist()
    assert array.attrs["by"] == "Zoë"
    assert array.attrs["_ARRAY_DIMENSIONS"] == ["sample", "feature"][: array.ndim]


def test_a_copy_is_a_store_and_the_original_is_unlisted(mounted, tmp_path):
    assert "data.zarr" not in os.listdir(mounted / "matrix")
    assert "data.zarr" in json.loads((mounted / "matrix/info.json").read_text())["unlisted"]
    subprocess.run(["cp", "-r", mounted / "matrix/data.zarr", tmp_path], check=True, timeout=60)
    np.testing.assert_array_equal(by_tensorstore(tmp_path / "data.zarr"), PLAIN["matrix"])
    for name in ("0/00", "0/9", "-1", "0.0", "zarr.json", ".zgroup"):
        assert not (mounted / "matrix/data.zarr" / name).exists()


def test_a_huge_array_lists_lazily(mounted):
    level = mounted / "huge/data.zarr/0"
    with os.scandir(level / "15000/2") as entries:
        assert next(entries).stat().st_size == 64**3
    assert not zarr.open_array(level, mode="r")[-1, -70:, -70:].any()


@pytest.mark.parametrize(
    ("view", "select"),
    [("", {}), ("time_3-40/lat_1", {"time": slice(3, 40), "lat": 1})],
)
def test_a_group_is_what_xarray_reads_from_the_source(mounted, source, view, select):
    path = mounted / "weather" / view / "dataset.zarr"
    expected = xarray.open_zarr(source / "weather", chunks=None).isel(select)
    for consolidated in (True, False):
        found = xarray.open_zarr(path, consolidated=consolidated, chunks=None)
        xarray.testing.assert_identical(found.load(), expected.load())
    assert "dataset.zarr" not in os.listdir(path.parent)
    assert "dataset.zarr" in json.loads((path.parent / "info.json").read_text())["unlisted"]


def test_a_map_stays_in_its_place(mounted):
    view = mounted / "map/x_4-20/y_2-12/bin_2"
    expected = rasters.UTM @ rasterio.Affine.translation(4, 2) @ rasterio.Affine.scale(2)
    found = xarray.open_zarr(view / "dataset.zarr", decode_coords="all", chunks=None).v
    assert (found.rio.crs, found.rio.transform()) == ("EPSG:32633", expected)
    with rasterio.open(f'ZARR:"{view}/dataset.zarr":/v:0') as file:
        assert (file.crs, file.transform) == ("EPSG:32633", expected)
        np.testing.assert_allclose(file.read(1), rasters.centres(expected, 5, 8)[0])
    alone = zarr.open_array(view / "v/data.zarr", mode="r").attrs
    assert (alone["proj:code"], alone["spatial:transform"]) == ("EPSG:32633", [*expected][:6])
    with rasterio.open(view / "v/band_0/data.zarr") as file:
        assert file.crs == "EPSG:32633"


def test_looking_fetches_nothing_and_a_chunk_only_its_own(source, mount):
    with WebServer(source) as web:
        image, group = mount(f"{web.url}/cells.ome.zarr"), mount(f"{web.url}/map/v")
        stores = [image / "data.zarr", group / "data.zarr"]
        subprocess.run(["ls", "-laR", *stores], check=True, timeout=60, capture_output=True)
        assert not web.chunk_requests()
        assert zarr.open_array(image / "data.zarr/0", mode="r")[0, 0, 0, 0] == CELLS[0, 0, 0, 0]
        assert sum(web.chunk_requests().values()) == 2  # two of the source's make one of ours


def test_it_follows_saves_and_other_programs_but_takes_no_write(tmp_path, mount):
    values = write_array(tmp_path / "a", noise((6, 7, 8)), (2, 4, 4))
    folder = mount(tmp_path, "writable") / "a"
    array = zarr.open_array(folder / "data.zarr/0", mode="r+")
    np.testing.assert_array_equal(array[:], values)
    np.save(folder / "data.npy", values + 1)
    np.testing.assert_array_equal(array[:], values + 1)
    zarr.open_array(tmp_path / "a")[:] = values + 2
    np.testing.assert_array_equal(array[:], values + 2)
    before, store = sorted(tmp_path.rglob("*")), folder / "data.zarr"
    for change in (
        lambda: array.__setitem__(0, 5),
        lambda: (store / "notes.txt").write_text("x"),
        lambda: (store / "0/0/0/0").write_text("x"),
        (store / "0/new").mkdir,
        lambda: shutil.rmtree(store),
        lambda: store.rename(folder / "other"),
    ):
        with pytest.raises(PermissionError):
            change()
    assert sorted(tmp_path.rglob("*")) == before


def test_a_folder_that_was_stored_under_the_name_still_opens(tmp_path, mount):
    write_array(tmp_path / "a", noise((4, 4)))
    folder = mount(tmp_path, "writable") / "a"
    (folder / "mine").mkdir()
    (folder / "mine/note.txt").write_text("kept")
    (stored,) = tmp_path.rglob("mine")
    stored.rename(stored.with_name("data.zarr"))
    folder = mount(tmp_path) / "a"
    assert "data.zarr" in os.listdir(folder)
    assert (folder / "data.zarr/note.txt").read_text() == "kept"


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((900, 900, 900), (64, 64, 64)),
        ((900, 900, 900), (5, 7, 9)),
        ((50, 9000, 9000), (1, 1, 9000)),
        ((512, 2048, 2048), (512, 2048, 1024)),
        ((10**7,), (1,)),
    ],
)
def test_chunks_have_a_sensible_size_and_nest_with_the_sources(shape, chunks):
    found = chunk_shape(Description(make_axes(shape, chunks), np.dtype("u2")))
    assert LEAST_BYTES <= 2 * np.prod(found) <= MOST_BYTES
    assert all(max(pair) % min(pair) == 0 for pair in zip(found, chunks, strict=True))
