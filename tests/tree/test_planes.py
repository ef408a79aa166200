"""planes/ and preview.png, and what looking at an array folder costs."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.support.format_samples import info, noise, store, store_empty
from tests.support.servers.web import WebServer


@pytest.fixture(scope="module")
def samples(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("planes")
    ramp = np.add.outer(np.arange(700), np.arange(1000)).astype("float32")
    ramp[0, 0], ramp[0, 2], ramp[0, 4] = np.nan, 1e30, np.inf
    values = {
        "tczyx": store(root / "tczyx", noise((2, 3, 4, 5, 6), "uint16")),
        "rgb": store(root / "rgb", noise((2, 30, 40, 3), "uint8")),
        "ramp": store(
            root / "ramp",
            np.stack([np.zeros_like(ramp), ramp, np.zeros_like(ramp)]),
            ["z", "y", "x"],
        ),
        "two": store(root / "two", np.eye(2, dtype="uint16").reshape(2, 1, 2) * 900, [*"cyx"]),
    }
    store_empty(root / "blank", (8, 9), "float64", fill_value=np.nan)
    store_empty(root / "many", (300, 400, 8, 8), "uint8", names=[*"tzyx"])
    store_empty(root / "endless", (2000, 2000, 8, 8), "uint8", names=[*"tzyx"])
    store_empty(root / "brain", (41408, 39552, 34432), "uint8")
    with WebServer(root) as web:
        yield SimpleNamespace(
            mount=module_mount(root),
            remote=module_mount(f"{web.url}/brain"),
            web=web,
            values=values,
        )


def test_planes_sort_in_imagej_order(samples):
    folder = samples.mount / "tczyx/planes"
    names = sorted(os.listdir(folder))
    assert names[:4] == [f"t0000_z000{z}_c000{c}.tif" for z, c in ((0, 0), (0, 1), (0, 2), (1, 0))]
    planes = np.stack([tifffile.imread(folder / name) for name in names])
    np.testing.assert_array_equal(planes, samples.values["tczyx"].swapaxes(1, 2).reshape(-1, 5, 6))
    assert all(len((folder / n).read_bytes()) == (folder / n).stat().st_size for n in names)


def test_only_axes_that_exist_are_named_and_any_padding_resolves(samples):
    folder = samples.mount / "tczyx/t_1/c_2/z_1-3/planes"
    assert os.listdir(folder) == ["z0000.tif", "z0001.tif"]
    for name in ("z1.tif", "z0000001.tif"):
        np.testing.assert_array_equal(
            tifffile.imread(folder / name), samples.values["tczyx"][1, 2, 2]
        )
    for name in ("z0002.tif", "z.tif", "t0_z0.tif", "z-1.tif", "z0000.npy"):
        assert not (folder / name).exists()
    assert "planes" not in os.listdir(samples.mount / "blank")


def test_a_colour_plane_is_one_file(samples):
    with Image.open(samples.mount / "rgb/planes/z0001.tif") as image:
        np.testing.assert_array_equal(image.load() and image, samples.values["rgb"][1])


def test_long_plane_folders(samples):
    folder = samples.mount / "many/planes"
    assert len(os.listdir(folder)) == 12
    assert (folder / "110000-120000/t0299_z0399.tif").exists()
    assert (folder / "t0299_z0399.tif").exists()
    assert "planes" not in os.listdir(samples.mount / "endless")
    assert (samples.mount / "endless/planes/t1999_z1999.tif").exists()


def picture(path):
    with Image.open(path, formats=["PNG"]) as image:
        image.verify()
    assert len(path.read_bytes()) == path.stat().st_size
    with Image.open(path) as image:
        return np.asarray(image)


def test_the_preview_is_the_middle_plane_and_ignores_outliers(samples):
    shown = picture(samples.mount / "ramp/preview.png")
    assert shown.shape == (350, 500)
    assert (shown[0, 0], shown[1, 1], shown[-1, -1]) == (0, 0, 255)
    assert abs(int(shown[175, 250]) - 128) <= 2


def test_previews_of_channels_and_of_nothing(samples):
    assert picture(samples.mount / "two/preview.png").tolist() == [[[255, 0, 0], [0, 255, 0]]]
    assert picture(samples.mount / "blank/preview.png").tolist() == [[0] * 9] * 8
    shown = picture(samples.mount / "rgb/preview.png").astype(int)
    assert np.abs(shown - samples.values["rgb"][1]).max() <= 2


def test_looking_fetches_nothing_and_a_preview_little(samples):
    folder = samples.remote.path
    sizes = {entry.name: entry.stat().st_size for entry in os.scandir(folder)}
    assert sizes["data.ome.tif"] > sizes["data.raw"] == 41408 * 39552 * 34432
    assert (folder / "planes/z41407.tif").stat().st_size > 39552 * 34432
    for name in ("data.ome.tif", "data.nc", "data.tif", "planes/z20000.tif"):
        with (folder / name).open("rb", buffering=0) as file:
            assert len(file.read(4096)) == 4096
    assert not info(folder)["not_offered"]

    def chunks():
        return [key for key in samples.web.chunk_requests() if key.startswith("brain/c/")]

    assert not chunks()
    assert picture(folder / "preview.png").shape == (512, 512)
    assert 0 < len(chunks()) <= 256
    assert not (folder / "project_z_max/preview.png").exists()
