"""Public OME-Zarr, N5 and precomputed data, and an xarray cube, through a mount."""

import hashlib
import json
from pathlib import PurePosixPath

import numpy as np
import pytest
import xarray

from fsmount.tree.nodes import Folder
from tests.support import corpus, volumes
from tests.support.servers.web import WebServer
from tests.support.unmounted import Tree

pytestmark = corpus.needs_corpus
ENTRIES = corpus.entries("ome", "n5", "precomputed")
READABLE = [entry for entry in ENTRIES if "compresso" not in entry["source"]]
PREFIXES = {"ome": "zarr://", "n5": "n5://", "precomputed": "precomputed://"}
CUBE = "zarr2/xcube-ocean-colour.zarr"


def info(folder):
    return json.loads((folder / "info.json").read_text())


def subfolders(folder):
    return sorted(p.name for p in folder.iterdir() if p.is_dir() and p.name != "planes")


@pytest.mark.parametrize("entry", READABLE, ids=corpus.name_of)
def test_values_have_their_published_hash(corpus_mount, entry):
    folder = corpus_mount / corpus.name_of(entry)
    facts = info(folder)
    assert (facts["shape"], facts["dtype"]) == (entry["shape"], entry["dtype"])
    with (folder / "data.raw").open("rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == entry["sha256"]


def test_compresso_is_named_as_unsupported_and_has_no_data(corpus_mount):
    volume = corpus_mount / "precomputed/cloudvolume-compresso-gz"
    assert "'compresso' is unsupported" in info(volume)["notes"][0]
    assert "'compresso' is unsupported" in info(volume / "32_32_40")["error"]
    assert not list(volume.rglob("data.*"))


@pytest.mark.parametrize(
    ("source", "levels"),
    [
        ("ome/nuclei-control.ome.zarr", ["0", "1", "2"]),
        ("ome/ome-zarr-py-v01.ome.zarr", ["0"]),
        ("ome/viv-bioformats2raw-old.zarr/0", ["0", "1"]),
        ("ome/neuroglancer-simple-v05.ome.zarr", [f"scale{n}/image" for n in range(3)]),
        ("ome/zarr-java-v0.5_hcs.ome.zarr/A/1/0", ["0"]),
        ("n5/neuroglancer-multiscale.n5", ["s0", "s1", "s2"]),
        ("precomputed/neuroglancer-two_channels", ["3_4_5", "6_8_10", "12_16_20"]),
        ("precomputed/generated-cseg-sharded", ["8_8_8", "16_16_8"]),
    ],
)
def test_an_image_lists_its_levels_and_acts_as_the_finest(corpus_mount, source, levels):
    image = corpus_mount / source
    assert info(image)["levels"] == levels
    assert {level.split("/")[0] for level in levels} <= set(subfolders(image))
    assert (image / "data.npy").read_bytes() == (image / levels[0] / "data.npy").read_bytes()


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("ome/ome-zarr-py-v01.ome.zarr", {"axes": list("tczyx")}),
        ("ome/viv-bioformats2raw-old.zarr/0/1", {"scale": [1, 1, 1, 2, 2]}),
        (
            "ome/neuroglancer-simple-v05.ome.zarr/scale2/image",
            {"scale": [16, 120], "origin": [6, 45], "units": ["nanometer"] * 2},
        ),
        ("ome/zarr-java-v0.4.ome.zarr", {"is_label": False, "notes": []}),
        ("ome/zarr-java-v0.4.ome.zarr/labels/nuclei", {"is_label": True, "scale": [0.5] * 3}),
        ("n5/bigstream-fix.n5/lowres", {"scale": [1.68, 1.84, 1.84], "units": ["um"] * 3}),
        ("n5/neuroglancer-multiscale.n5/s2", {"axes": ["y", "x"], "scale": [80, 40]}),
        ("n5/n5-java.n5/raw", {"axes": ["z", "y", "x"]}),
        ("precomputed/generated-raw-u16-offset", {"origin": [0, 240, 1600, 800]}),
        ("precomputed/generated-cseg-u64", {"is_label": True, "axes": list("czyx")}),
        (f"{CUBE}/conc_chl", {"roles": ["time", "space", "space"]}),
    ],
)
def test_metadata_reaches_info_json(corpus_mount, path, expected):
    facts = info(corpus_mount / path)
    assert {name: facts[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("source", "order", "sizes"),
    [
        ("fiji-5d-v04", (0, 2, 1, 3, 4), (3, 16, 4)),
        ("fiji-5d-v05", (0, 2, 1, 3, 4), (3, 16, 4)),
        ("fiji-cyx-v05", (0, 1, 2), (3, 1, 1)),
        ("fiji-tyx-v04", (0, 1, 2), (1, 1, 4)),
        ("zarr-java-v0.4", (0, 2, 1, 3, 4), (2, 8, 1)),
        ("nuclei-control", (0, 2, 1, 3, 4), (1, 1, 1)),
    ],
)
def test_imagej_finds_channels_slices_and_frames(corpus_mount, imagej, source, order, sizes):
    folder = corpus_mount / f"ome/{source}.ome.zarr"
    facts = imagej.open(folder / "data.tif")
    assert (facts["channels"], facts["slices"], facts["frames"]) == sizes
    values = np.load(folder / "0/data.npy").transpose(order)
    np.testing.assert_array_equal(imagej.planes(), values.reshape(-1, *values.shape[-2:]))


@pytest.mark.parametrize(
    ("path", "microns"),
    [
        ("ome/nuclei-control.ome.zarr", 0.166053183181403),
        ("ome/nuclei-control.ome.zarr/2", 0.664212732725612),
        ("ome/zarr-java-v0.4.ome.zarr", 0.5),
    ],
)
def test_imagej_finds_the_pixel_size(corpus_mount, imagej, path, microns):
    facts = imagej.open(corpus_mount / path / "data.tif")
    assert facts["unit"] in ("micron", "\N{MICRO SIGN}m")
    assert (facts["pixel_width"], facts["pixel_height"]) == pytest.approx((microns,) * 2, rel=1e-5)


def test_at_counts_from_the_voxel_offset(corpus_mount):
    source = "precomputed/generated-raw-u16-offset"
    expected = volumes.precomputed(corpus.ROOT / source).read().result()
    third_plane = np.load(corpus_mount / source / "at_z_32/data.npy")
    np.testing.assert_array_equal(third_plane, expected[:, 2])


@pytest.mark.parametrize(
    ("path", "selection"),
    [
        ("conc_chl/at_lat_51to52", {"lat": slice(52, 51)}),
        ("at_lat_51to52/conc_chl", {"lat": slice(52, 51)}),
        ("at_lon_1.5to2/conc_chl/at_time_20170125", {"lon": slice(1.5, 2), "time": "2017-01-25"}),
        ("conc_chl/at_time_20170116to20170126", {"time": slice("2017-01-16", "2017-01-26")}),
        ("conc_chl/at_lat_51.234/at_lon_2.718", {"lat": 51.234, "lon": 2.718, "method": "nearest"}),
    ],
)
def test_at_equals_xarrays_selection(corpus_mount, path, selection):
    expected = xarray.open_zarr(corpus.ROOT / CUBE, chunks=None).conc_chl.sel(**selection)
    values = np.load(corpus_mount / CUBE / path / "data.npy")
    np.testing.assert_array_equal(values, expected.squeeze(), strict=True)


@pytest.mark.parametrize(
    "source",
    [
        "ome/examples-plate-01.ome.zarr",
        "ome/fiji-bf2raw-layout-v05.ome.zarr",
        "ome/neuroglancer-simple-v05.ome.zarr",
        "ome/zarr-java-v0.4.ome.zarr",
        "n5/neuroglancer-multiscale.n5",
        "precomputed/generated-cseg-sharded",
    ],
)
def test_a_web_server_with_no_listing_shows_every_array_and_ls_fetches_no_chunk(engine, source):
    with WebServer(corpus.ROOT) as server:
        tree = Tree(f"{PREFIXES[source.split('/')[0]]}{server.url}/{source}", engine)
        found, waiting = set(), [PurePosixPath()]
        while waiting:
            folder = waiting.pop()
            for name, node in tree.node("/".join(folder.parts)).entries():
                found.add(folder / name)
                if isinstance(node, Folder) and name != "planes":
                    waiting.append(folder / name)
        assert not server.chunk_requests()
        for entry in (entry for entry in ENTRIES if entry["source"] == source):
            assert PurePosixPath(entry["node"], "data.npy") in found
            assert corpus.sha256(tree.load(entry["node"])) == entry["sha256"]


def test_the_ocean_cube_as_netcdf(corpus_mount):
    with xarray.open_zarr(corpus.ROOT / CUBE, chunks=None) as cube:
        xarray.testing.assert_identical(
            xarray.load_dataset(corpus_mount / CUBE / "dataset.nc"), cube
        )
        served = xarray.load_dataarray(corpus_mount / CUBE / "conc_chl/data.nc")
        xarray.testing.assert_equal(served, cube.conc_chl)
