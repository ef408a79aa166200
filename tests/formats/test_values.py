"""Every format against every dtype and awkward shape: exact, or absent with advice that works."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from fsmount.config.options import Options
from fsmount.formats.registry import FORMATS, Format, formats_with
from fsmount.paths.base import Source
from fsmount.paths.stored import top_of
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.local.store import LocalStore
from fsmount.tree.folders import DatasetFolder
from tests.support.format_samples import info, noise, read_values, store, store_empty
from tests.support.needs import IS_LONG

SUFFIXES = ["tif", "ome.tif", "nrrd", "nii", "mrc", "nc"]
WIDE = {"int64", "uint64"}
COMPLEX = {"complex64", "complex128"}
ABSENT = {
    "tif": {"int32", "uint32", "float64", *WIDE, *COMPLEX},
    "ome.tif": WIDE | COMPLEX,
    "nrrd": COMPLEX,
    "nii": set(),
    "mrc": {"int32", "uint32", "float64", "complex128", *WIDE},
    "nc": COMPLEX,
}
DTYPES = sorted({"bool", "int8", "uint8", "int16", "uint16", "float16", "float32"} | ABSENT["tif"])
SHAPES = {"line": (41,), "dot": (1, 1), "image": (33, 17), "long": (2, 40_000), "flat": (1, 5, 7)}
AWKWARD = {
    "rank7": ((2, 3, 2, 2, 2, 4, 5), "float64", None),
    "rank18": ((2,) * 18, "uint8", None),
    "operators": ((2, 3, 2, 4, 5), "int64", ["bin", "as", "z", "y", "x"]),
    "spaced": ((2, 3, 4, 5), "uint64", ["a b/c", "z", "y", "x"]),
    "five": ((2, 3, 4, 5, 6), "uint32", None),
    "broad": ((3, 2**33), "uint8", None),
    "vast": ((2**30, 2**30), "uint8", None),
    "deep": ((2**17, 2, 2**17, 1, 1), "uint8", None),
    "brim": ((2**20, 2**21, 2**21), "uint8", None),
}


@pytest.fixture(scope="module")
def samples(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("values")
    values = {
        dtype: store(root / dtype, noise((3, 19, 21), dtype), chunks=(2, 8, 8)) for dtype in DTYPES
    }
    values |= {name: store(root / name, noise(shape, "uint16")) for name, shape in SHAPES.items()}
    for name, (shape, dtype, names) in AWKWARD.items():
        store_empty(root / name, shape, dtype, names=names)
    store_empty(root / "empty", (0, 4, 4), "uint8")
    store(root / "scalar", np.array(2.5))
    return SimpleNamespace(root=root, mount=module_mount(root), values=values)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_dtype_is_exact_or_absent(samples, dtype, suffix):
    folder, name = samples.mount / dtype, f"data.{suffix}"
    if dtype in ABSENT[suffix]:
        assert name not in os.listdir(folder)
        assert not (folder / name).exists()
        refusal = info(folder)["not_offered"][name]
        assert dtype in refusal["reason"]
        assert read_values(folder / refusal["view"] / name).shape == (3, 19, 21)
    else:
        assert name in os.listdir(folder)
        # As Python numbers, which compare exactly across types.
        assert read_values(folder / name).tolist() == samples.values[dtype].tolist()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", SHAPES)
def test_thin_and_long_shapes(samples, name, suffix):
    values = read_values(samples.mount / name / f"data.{suffix}")
    np.testing.assert_array_equal(values.squeeze(), samples.values[name].squeeze())


@pytest.mark.parametrize("name", AWKWARD)
def test_every_refusal_names_a_view_that_fits(samples, name):
    folder = samples.mount / name
    refusals = info(folder)["not_offered"]
    assert any(file.startswith("data.") for file in refusals)
    for file, refusal in refusals.items():
        assert not (folder / file).exists()
        assert refusal["view"], (file, refusal)
        # Looking up the largest sheet that there can be renders its 16 million cells.
        if IS_LONG or (name, file) != ("vast", "data.csv"):
            assert (folder / refusal["view"] / file).exists()


def test_advice_drops_the_axes_that_it_means(samples):
    for name, shape in (("rank7", [2, 2, 2, 4, 5]), ("operators", [2, 4, 5])):
        view = info(samples.mount / name)["not_offered"]["data.nii"]["view"]
        assert info(samples.mount / name / view)["shape"] == shape


def test_empty_and_scalar_arrays(samples):
    assert info(samples.mount / "empty")["formats"] == ["data.npy", "data.raw", "data.h5"]
    assert info(samples.mount / "scalar")["formats"] == [
        "data.npy",
        "data.raw",
        "data.nc",
        "data.h5",
    ]
    assert read_values(samples.mount / "scalar/data.nc") == 2.5


def test_the_longest_suffix_wins_an_alias(samples):
    alias = (samples.mount / "uint16/z_1.ome.tif").read_bytes()
    assert alias == (samples.mount / "uint16/z_1/data.ome.tif").read_bytes()


def folder_of(path, engine):
    catalog = open_catalog(LocalStore(str(path), StoreOptions()), engine)
    return DatasetFolder(top_of(Source(catalog, Options())))


def test_any_range_of_bytes_agrees_with_the_whole(samples, engine):
    store(samples.root / "ranges", noise((6, 530, 300), "int16"), chunks=(2, 128, 128))
    folder, generator = folder_of(samples.root / "ranges", engine), np.random.default_rng(0)
    suffixes = formats_with("layout").keys() - {"geo.tif", "slide.tif"}
    for name in [*(f"data.{suffix}" for suffix in sorted(suffixes)), "preview.png"]:
        content = folder.child(name).content()
        whole = bytes(content.read(0, content.size, wait=True))
        assert len(whole) == content.size
        starts = [*generator.integers(0, 6000, 40), *generator.integers(0, content.size, 40)]
        for start in map(int, starts):
            stop = min(content.size, start + int(2 ** generator.uniform(0, 19)))
            assert bytes(content.read(start, stop, wait=True)) == whole[start:stop], (name, start)


@pytest.mark.parametrize("name", [*DTYPES, *SHAPES, *AWKWARD, "empty", "scalar"])
def test_a_listing_has_just_the_files_that_can_be_looked_up(samples, name):
    folder = samples.mount / name
    suffixes = [suffix for suffix in formats_with("layout") if FORMATS[suffix].is_listed]
    suffixes.remove("slide.tif")  # it opens for any picture, and is listed only for slides
    names = {"info.json", "preview.png", *(f"data.{suffix}" for suffix in suffixes)}
    listed = {entry.name for entry in os.scandir(folder) if entry.is_file()}
    assert listed == {each for each in names if (folder / each).exists()}
    if "planes" in os.listdir(folder):
        with os.scandir(folder / "planes") as planes:
            assert (first := next(planes)).is_dir() or first.stat().st_size


def test_a_failing_format_spares_the_others(samples, engine, monkeypatch, caplog):
    monkeypatch.setitem(FORMATS, "nii", Format(lambda array: 1 / 0))
    entries = dict((folder := folder_of(samples.root / "uint8", engine)).entries())
    assert {"data.nii", "data.npy", "data.nc", "planes"} - set(entries) == {"data.nii"}
    assert b"division by zero" in folder.child("info.json").content().data
    assert "cannot make data.nii" in caplog.text


def test_the_formats_option_limits_the_listing(samples, mount):
    mounted = mount(samples.root, "formats=npy+ome.tif")
    listed = sorted(os.listdir(mounted / "uint8"))
    assert listed == ["data.npy", "data.ome.tif", "info.json", "preview.png", "views"]
    for name in ("data.nc", "data.ome.tif", "data.nrrd", "preview.png"):  # in another process, too
        assert (mounted / "uint8" / name).read_bytes() == (
            samples.mount / "uint8" / name
        ).read_bytes()
