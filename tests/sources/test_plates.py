"""An OME-Zarr plate's `images/` and `overview/`."""

import io
import json
import os
import shutil

import numpy as np
import pytest
import tifffile
import zarr

import fsmount
from fsmount.store.errors import MetadataError
from tests.support import corpus, volumes
from tests.support.plates import SHAPE, write_field, write_plate
from tests.support.saving import noise, shell
from tests.support.unmounted import Tree

WELLS = ["A/1", "A/3", "B/2", "B/3"]


def laid_out(values, in_a_well, cell=SHAPE):
    (down, across), (channels, height, width) = in_a_well, cell
    mosaic = np.zeros((channels, 2 * down * height, 3 * across * width), "uint16")
    for path, field in values.items():
        row, column, number = path.split("/")
        y = ("AB".index(row) * down + int(number) // across) * height
        x = ((int(column) - 1) * across + int(number) % across) * width
        mosaic[:, y : y + field.shape[1], x : x + field.shape[2]] = field
    return mosaic


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("plates") / "plate"
    return root, write_plate(root, dict(zip(WELLS, [2, 3, 1, 3], strict=True)), field_count=3)


@pytest.fixture(scope="module")
def mounted(module_mount, written):
    return module_mount(written[0])


@pytest.fixture
def own(written, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(written[0], tmp_path / "plate"), dict(written[1])


def test_images_has_a_link_for_each_field(mounted, written):
    assert os.listdir(mounted.path) == ["README.txt", "info.json", "images", "overview", "A", "B"]
    listed = os.listdir(mounted / "images")
    assert listed == [f"{path[0]}0{path[2]}_field{path[4]}" for path in written[1]]
    assert os.readlink(mounted / "images/B03_field2") == "../B/3/2"
    for name, values in zip(listed, written[1].values(), strict=True):
        np.testing.assert_array_equal(np.load(mounted / "images" / name / "data.npy"), values)
    assert not (mounted / "images/B02_field1").exists()


def test_the_overview_has_the_fields_their_calibration_and_their_channels(mounted, written):
    expected, overview = laid_out(written[1], (2, 2)), mounted / "overview"
    np.testing.assert_array_equal(tifffile.imread(overview / "data.tif"), expected)
    info = json.loads((overview / "info.json").read_text())
    assert (info["scale"], info["units"][1:]) == ([1, 0.5, 0.5], ["micrometer"] * 2)
    assert [channel["name"] for channel in info["channels"]] == ["DAPI", "GFP"]
    np.testing.assert_array_equal(np.load(overview / "views/c_GFP/data.npy"), expected[1])
    picked = np.load(overview / "y_3-20_step5/x_47+0+17/flip_c.npy")
    np.testing.assert_array_equal(picked, expected[::-1, 3:20:5][..., [47, 0, 17]])
    np.testing.assert_array_equal(np.load(overview / "1/data.npy"), expected[:, ::2, ::2])
    with tifffile.TiffFile(overview / "data.ome.tif") as tiff:
        np.testing.assert_array_equal(tiff.series[0].levels[1].asarray(), expected[:, ::2, ::2])


def test_python_has_both_and_iterates_only_the_rows(written):
    plate = fsmount.open(written[0])
    assert list(plate) == ["A", "B"]
    np.testing.assert_array_equal(plate["overview/c_DAPI"], laid_out(written[1], (2, 2))[0])
    assert len(plate["images"]) == len(written[1])
    np.testing.assert_array_equal(plate["images/A03_field2"][...], written[1]["A/3/2"])


def test_over_http_entering_asks_about_one_well_and_a_crop_about_its_own(own, web, mount):
    remote = mount(f"{web.url}/plate")

    def wells_asked_about():
        return {well for well in WELLS for _, key, *_ in web.requests if f"/{well}/" in key}

    assert "data.tif" in shell('ls -l "$1"', remote / "overview").stdout
    assert wells_asked_about() == {"A/1"}
    crop = np.load(remote / "overview/y_12-24/x_32-48/data.npy")
    np.testing.assert_array_equal(crop, laid_out(own[1], (2, 2))[:, 12:, 32:])
    assert wells_asked_about() == {"A/1", "B/3"}
    assert len(web.chunk_requests().keys() & {f"plate/B/3/{n}/0/0.0.0" for n in range(3)}) == 3
    fetched = web.chunk_requests()
    assert shell('find "$1" -xtype l', remote.path).stdout == ""
    assert len(os.listdir(remote / "images")) == len(own[1])
    assert not [key for key in web.chunk_requests() - fetched if key.endswith("0.0.0")]


def test_a_save_in_a_field_shows_in_the_overview(own, mount):
    writable, values = mount(own[0], "writable"), own[1]
    before = np.load(writable / "overview/bin_2_max/data.npy")
    values["B/2/0"] = np.full(SHAPE, 60000, "uint16")
    np.save(writable / "images/B02_field0/data.npy", values["B/2/0"])
    np.testing.assert_array_equal(np.load(writable / "overview.npy"), laid_out(values, (2, 2)))
    assert (np.load(writable / "overview/bin_2_max/data.npy") != before).sum() == 2 * 3 * 4
    with pytest.raises(PermissionError):
        np.save(writable / "overview/data.npy", laid_out(values, (2, 2)))


def test_another_programs_changes_show_once_ttl_has_passed(own, mount):
    (root, values), eager = own, mount(own[0], "ttl=0")
    (root / "B/2").rename(root.parent / "late")
    assert not np.load(eager / "overview/data.npy")[:, 12:, 16:32].any()
    (root.parent / "late").rename(root / "B/2")
    zarr.open_array(root / "B/3/1/0", mode="r+")[...] = values["B/3/1"] = noise(SHAPE, seed=99)
    np.testing.assert_array_equal(np.load(eager / "overview/data.npy"), laid_out(values, (2, 2)))


def test_python_sees_its_own_write_in_a_view_of_the_overview(own):
    plate = fsmount.open(own[0], writable=True)
    binned = plate["overview/bin_2_max"]
    assert np.max(np.asarray(binned)) < 60000
    plate["B/3/1"][0, 0, 0] = 60000
    assert np.max(np.asarray(binned)) == 60000


def test_what_the_store_lacks_is_blank(own, engine):
    root, values = own
    for missing in ("A/1", "B/3/1"):
        shutil.rmtree(root / missing)
    values = {path: each for path, each in values.items() if not path.startswith(("A/1", "B/3/1"))}
    tree = Tree(root, engine)
    np.testing.assert_array_equal(tree.load("overview"), laid_out(values, (2, 2)))
    assert len(list(tree.node("images").entries())) == len(values)


def test_a_smaller_field_is_padded_and_a_larger_one_needs_measuring(own, engine):
    root, values = own
    for path, shape in (("A/3/1", (2, 3, 5)), ("B/3/2", (2, 10, 8))):
        shutil.rmtree(root / path)
        values[path] = write_field(root / path, noise(shape))
    tree, top = Tree(root, engine), {p: v for p, v in values.items() if p[0] == "A"}
    np.testing.assert_array_equal(tree.load("overview/y_0-12"), laid_out(top, (2, 2))[:, :12])
    with pytest.raises(MetadataError, match=r"B/3/2 has the shape \[2, 10, 8\].*overview_measured"):
        tree.load("overview")
    measured = laid_out(values, (2, 2), (2, 10, 8))
    np.testing.assert_array_equal(tree.load("overview_measured"), measured)
    np.testing.assert_array_equal(tree.load("overview_measured/1"), measured[:, ::2, ::2])


@pytest.mark.parametrize(
    ("dtype", "settings", "what"),
    [
        ("uint8", {}, "dtype"),
        ("uint16", {"stains": ["DAPI", "RFP"]}, "channels"),
        ("uint16", {"scales": [[1, 2, 2], [1, 4, 4]]}, "step along y"),
    ],
)
def test_a_field_that_one_header_would_misdescribe_is_refused(own, engine, dtype, settings, what):
    shutil.rmtree(own[0] / "B/2/0")
    write_field(own[0] / "B/2/0", noise(SHAPE, dtype=dtype), **settings)
    tree = Tree(own[0], engine)
    with pytest.raises(MetadataError, match=f"B/2/0 differ in their {what}"):
        tree.load("overview")
    assert what in json.loads(tree.read("overview_measured/info.json"))["error"]


def test_a_field_count_is_counted_if_unstated_and_never_hides_a_field(own, engine):
    root, values = own
    volumes.edit_json(root / ".zattrs", lambda stated: stated["plate"].pop("field_count"))
    np.testing.assert_array_equal(Tree(root, engine).load("overview"), laid_out(values, (2, 2)))
    volumes.edit_json(root / ".zattrs", lambda stated: stated["plate"].update(field_count=2))
    # With one more well, the plate is too large to be measured.
    volumes.edit_json(root / ".zattrs", lambda s: s["plate"]["wells"].append({"path": "A/2"}))
    with pytest.raises(MetadataError, match="more than the 2 fields stated"):
        Tree(root, engine).load("overview")


def test_levels_of_odd_fields_do_not_drift_and_a_missing_level_is_computed(tmp_path, engine):
    values = write_plate(tmp_path, {"A/1": 1, "A/3": 1, "B/3": 1}, (2, 5, 7))
    volumes.edit_json(tmp_path / "A/3/0/.zattrs", lambda s: s["multiscales"][0]["datasets"].pop())
    tree = Tree(tmp_path, engine)
    level = tree.load("overview/1")
    assert level.shape == (2, 5, 11)
    np.testing.assert_array_equal(level[:, 3:, 7:], values["B/3/0"][:, :4:2, ::2])
    np.testing.assert_array_equal(level[:, :3, 7:], tree.load("A/3/0/bin_2"))


def test_broken_plate_metadata_says_why_and_a_stored_member_wins(own, engine):
    volumes.edit_json(own[0] / ".zattrs", lambda stated: stated["plate"].pop("rows"))
    zarr.create_array(own[0], name="images", data=noise((3,)), zarr_format=2)
    tree = Tree(own[0], engine)
    assert "'rows' is missing" in json.loads(tree.read("overview/info.json"))["error"]
    assert [name for name, _ in tree.top.entries()].count("images") == 1
    np.testing.assert_array_equal(np.load(io.BytesIO(tree.read("images.npy"))), noise((3,)))


@corpus.needs_corpus
@pytest.mark.parametrize("name", ["examples-plate-01.ome.zarr", "zarr-java-v0.5_hcs.ome.zarr"])
def test_other_writers_plates(name, engine):
    root = corpus.ROOT / "ome" / name
    overview = Tree(root, engine).load("overview")
    for row, rows in zip("AB", np.split(overview, 2, axis=-2), strict=True):
        for column, well in zip("12", np.split(rows, 2, axis=-1), strict=True):
            field = root / row / column / "0/0"
            np.testing.assert_array_equal(
                well, zarr.open_array(field)[...] if field.exists() else 0
            )


def test_the_overviews_time_moves_with_any_field_and_only_then(own, mount):
    file = mount(own[0], "ttl=0") / "overview/data.npy"

    def time_shown():
        return shell('timeout 20 stat --cached=never -c %.9Y "$1"', file).stdout

    before = time_shown()
    assert time_shown() == before
    zarr.open_array(own[0] / "B/3/2/0", mode="r+")[0, 0, 0] = 7
    assert float(time_shown()) > float(before)
