"""Tables that `datasets` wrote, beside what `datasets` reads."""

import io
import os

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from datasets import Array2D, Array3D, ClassLabel, Dataset, Features, List, Value
from PIL import Image, PngImagePlugin

import fsmount
from fsmount.store.conventions.huggingface import features_in_card
from tests.support.tables import info, write

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (6, 8, 12, 3), np.uint8)
FEATURES = Features(
    id=Value("int64"),
    image=datasets.Image(),
    label=ClassLabel(names=["dog", "cat", "a/b"]),
    tags=List(ClassLabel(names=["x", "y"])),
    grid=Array2D((2, 3), "float32"),
    boxes=Array3D((None, 1, 2), "int16"),
)
ROWS = {
    "id": list(range(6)),
    "image": list(PIXELS),
    "label": [0, 1, 2, 1, -1, 0],
    "tags": [[0], [], [1, 0], [1], [1], [0]],
    "grid": list(RANDOM.random((6, 2, 3), np.float32)),
    "boxes": [np.full((1 + n % 2, 1, 2), n, np.int16) for n in range(6)],
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("features")
    for name in ("pets", "growing"):
        (root / name).mkdir()
        Dataset.from_dict(ROWS, FEATURES).to_parquet(root / name / "part-0.parquet")
    return root


@pytest.fixture(scope="module")
def mounted(module_mount, source):
    return module_mount(source, "writable", "ttl=0")


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def load(kind, *paths):
        files, cache = list(map(str, paths)), str(tmp_path / "cache")
        return datasets.load_dataset(kind, data_files=files, split="train", cache_dir=cache)

    return load


@pytest.mark.parametrize(
    ("view", "names"),
    [("rows_0-6", list(ROWS)), ("cols_label+grid+id", ["label", "grid", "id"])],
)
def test_datasets_reads_the_same_features(source, mounted, load, tmp_path, view, names):
    expected = load("parquet", source / "pets/part-0.parquet").select_columns(names)
    fsmount.copy(fsmount.open(source / "pets").view(view), tmp_path / "copy", format="parquet")
    for found in (
        load("arrow", mounted / "pets" / view / "data.arrow"),
        load("parquet", *tmp_path.glob("copy/*.parquet")),
    ):
        assert found.features == Features({name: FEATURES[name] for name in names})
        assert found.to_dict() == expected.to_dict()


def test_windows_and_appended_parts_keep_their_features(source, mounted, load):
    windows = load("arrow", mounted / "pets/drop_grid+boxes/ngram_2_id/data.arrow")
    assert windows.features["label"] == List(FEATURES["label"], length=2)
    np.testing.assert_array_equal(windows[1]["image"], PIXELS[1:3])
    (mounted / "growing/append/more.csv").write_bytes((mounted / "pets/data.csv").read_bytes())
    (added,) = (source / "growing").glob("part-at-*")
    assert load("parquet", added).features == FEATURES
    assert load("arrow", mounted / "growing/data.arrow").features == FEATURES


def test_labels_are_named_after_their_classes(mounted):
    labels = mounted / "pets/drop_id/columns/image/by_label"
    assert sorted(os.listdir(labels)) == ["-1", "a%2Fb", "cat", "dog"]
    assert os.listdir(labels / "cat") == os.listdir(labels / "1") == ["0001.png", "0003.png"]


def test_classes_that_disagree_name_nothing(source, mounted):
    (folder := source / "disputed").mkdir()
    for number, names in enumerate([["dog", "cat"], ["cat", "dog"]]):
        part = Dataset.from_dict({"label": [0, 1]}, Features(label=ClassLabel(names=names)))
        part.to_parquet(folder / f"part-{number}.parquet")
    assert sorted(os.listdir(mounted / "disputed/columns/label/by_label")) == ["0", "1"]
    with pytest.raises(fsmount.UsageError, match="other classes"):
        fsmount.mix([fsmount.open(path) for path in folder.iterdir()], [1, 1])


def test_arrays_of_several_dimensions(source, mounted):
    grids = np.load(mounted / "pets/columns/grid/data.npy")
    np.testing.assert_array_equal(grids, np.stack(ROWS["grid"]), strict=True)
    table = fsmount.open(source / "pets")  # in a process where `datasets` has registered its types
    np.testing.assert_array_equal(table[:]["grid"], grids, strict=True)
    for row, boxes in zip(table, ROWS["boxes"], strict=True):
        np.testing.assert_array_equal(row["boxes"], boxes, strict=True)


def saved(pixels, kind, mode=None, orientation=None, **settings):
    image = Image.fromarray(pixels)
    if orientation:
        settings["exif"] = Image.Exif()
        settings["exif"][0x0112] = orientation
    (image.convert(mode) if mode else image).save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def image_cells():
    xmp, notes = '<x tiff:Orientation="6"/>', PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", xmp)
    grey = PIXELS[0, ..., 0]
    yield from (saved(PIXELS[0], "JPEG", orientation=n) for n in range(1, 10))
    for kind in ("PNG", "WEBP", "TIFF"):
        yield from (saved(PIXELS[0], kind, orientation=n) for n in (3, 6))
    yield saved(PIXELS[0], "JPEG", xmp=xmp.encode())
    yield saved(PIXELS[0], "PNG", pnginfo=notes)
    yield saved(PIXELS[0], "JPEG", "CMYK", orientation=8)
    yield from (saved(PIXELS[0], "PNG", mode, 5) for mode in ("1", "L", "LA", "P", "RGBA"))
    yield from (saved(grey.astype(dtype) * 3, "TIFF") for dtype in ("f4", "i4", "u2"))
    yield saved(grey, "TIFF", compression="tiff_lzw", orientation=7)
    yield saved(PIXELS[0], "GIF")


@pytest.mark.parametrize("mode", [None, "RGB", "L"])
def test_images_are_as_datasets_decodes_them(source, mounted, mode):
    columns = {f"c{n}": [{"bytes": cell, "path": None}] for n, cell in enumerate(image_cells())}
    written = Dataset.from_dict(
        columns, Features(dict.fromkeys(columns, datasets.Image(mode=mode)))
    )
    written.to_parquet(source / f"{mode}.parquet")
    batch = fsmount.open(source / f"{mode}.parquet")[:]
    for name, image in written[0].items():
        expected = np.asarray(image)[None]
        np.testing.assert_array_equal(batch[name], expected, name, strict=True)
        array = np.load(mounted / f"{mode}.parquet/columns" / name / "data.npy")
        np.testing.assert_array_equal(array, expected, name, strict=True)


@pytest.mark.parametrize(
    "values", [PIXELS[..., 0], PIXELS[0].astype("u2") * 257, PIXELS[0, ..., 0].astype("c8")]
)
def test_a_tiff_that_pillow_would_cut_down_stays_a_file(source, mounted, values):
    tifffile.imwrite(file := io.BytesIO(), values)
    write(path := source / f"{values.dtype}.parquet", {"im": [file.getvalue()]})
    assert "data.npy" in info(mounted / path.name / "columns/im")["not_offered"]
    assert fsmount.open(path)[0]["im"] == file.getvalue()


def test_a_declared_shape_is_that_of_the_stored_pixels(tmp_path):
    cell = saved(PIXELS[0], "PNG", orientation=6)
    schema = {"im": fsmount.Column("uint8", PIXELS[0].shape, codec="png")}
    declared = fsmount.write_table(tmp_path / "declared", [{"im": cell}], schema)
    np.testing.assert_array_equal(declared[0]["im"], PIXELS[0])
    pq.write_table(pa.table({"im": [cell]}), tmp_path / "plain.parquet")
    turned = fsmount.open(tmp_path / "plain.parquet")[0]["im"]
    np.testing.assert_array_equal(turned, np.rot90(PIXELS[0], -1))


def test_an_image_that_is_only_a_path_stays_one(tmp_path):
    cell = {"bytes": None, "path": "elsewhere.png"}
    schema = Features(im=datasets.Image()).arrow_schema
    pq.write_table(pa.table({"im": [cell]}, schema), tmp_path / "t.parquet")
    assert fsmount.open(tmp_path / "t.parquet")[0] == {"im": cell}


def test_the_features_of_a_card_are_those_that_datasets_wrote():
    written = Features({**FEATURES, "grey": datasets.Image(mode="L")})
    found = Features.from_dict(features_in_card(written._to_yaml_list()))
    assert found == {name: written[name] for name in ("image", "label", "grey")}
