"""What a file that is saved in a group becomes, and what its name shows from then on."""

import io
import shutil

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from fsmount.errors import ExistsError, NoSuchPathError
from fsmount.formats.spool import IncompleteError
from fsmount.saving.destinations.base import NotAnArrayError
from fsmount.saving.destinations.outputs import output_in
from fsmount.store.errors import NotWritableError
from fsmount.store.writing import outputs
from tests.support import volumes
from tests.support.repositories import Repository
from tests.support.saving import noise
from tests.support.staging import Saver, as_imagej_tiff, as_npy, as_tiff, written_by

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")
STACK = noise((5, 20, 30))


def in_turns(*images, ome=False, **settings):
    def write(file):
        with tifffile.TiffWriter(file, ome=ome) as tiff:
            for image in images:
                tiff.write(image, **settings)

    return written_by(write)


def by_pillow(file, **settings):
    first, *others = map(Image.fromarray, STACK)
    first.save(file, "TIFF", save_all=True, append_images=others, **settings)


def stored(root, path):
    return zarr.open_array(root / path, mode="r")[...]


UNCOMPRESSED = {
    "plain.tif": as_tiff(STACK),
    "big endian.TIF": as_tiff(STACK, byteorder=">", bigtiff=True, description="mine"),
    "hyperstack.tiff": as_imagej_tiff(noise((2, 3, 4, 5, 6)), "TZCYX", 0.5, Info="mine"),
    "directories between planes.tif": written_by(by_pillow),
    "plane by plane.tif": in_turns(*STACK),
    "three.ome.tif": in_turns(*STACK[:3], ome=True),
    "unlike.tif": in_turns(STACK, STACK[0, ::2, ::2], STACK[0].astype("f4")),
    "colour.tif": as_tiff(noise((6, 7, 3), dtype="u1")),
    "turned.tif": as_tiff(STACK[0], extratags=[(274, "H", 1, 6, True)]),
    "unnamed.tif": as_tiff(noise((2, 5, 6, 7))),
    "complex.tif": as_tiff(STACK.astype("c8")),
    "fortran.npy": as_npy(np.asfortranarray(STACK.astype(">f8"))),
    "records.npy": as_npy(np.ones(3, [("a", "u1"), ("b", "f4")])),
    "scalar.npy": as_npy(np.array(7)),
}


@pytest.mark.parametrize("name", UNCOMPRESSED)
def test_the_name_stays_listed_and_shows_the_saved_bytes(saver, root, engine, name):
    saver.save(name, UNCOMPRESSED[name])
    later, stem = Saver(root, engine), name.partition(".")[0]
    assert {name, stem} <= set(later.names())
    assert later.read(name, step=1001) == UNCOMPRESSED[name]
    assert (later.node(name).output_key, later.node(name).is_alias) == (stem, False)
    assert later.save(name, UNCOMPRESSED[name]) == []


def test_the_name_shows_the_values_as_they_are_now(saver):
    saver.save("a.tif", written_by(by_pillow))
    saver.save("a/z_3/data.npy", as_npy(STACK[0]))
    expected = STACK[[0, 1, 2, 0, 4]]
    np.testing.assert_array_equal(tifffile.imread(io.BytesIO(saver.read("a.tif"))), expected)


PACKED = {
    "deflate": as_imagej_tiff(STACK, "ZYX", 0.5, Info="mine"),
    "tiles": as_tiff(STACK, tile=(16, 16), compression="zstd", predictor=True, software="mine"),
    "big endian": as_tiff(STACK, byteorder=">", compression="zlib", description="mine"),
    "bits": as_tiff(STACK > 9000),
    "planar": as_tiff(STACK[:3], photometric="rgb", planarconfig="separate", compression="zlib"),
    "jpeg": as_tiff(noise((32, 32, 3), dtype="u1"), compression="jpeg"),
    "lzw": written_by(by_pillow, compression="tiff_lzw", description="mine"),
    "series": in_turns(STACK, STACK[:2], ome=True, compression="zlib", metadata={"axes": "ZYX"}),
}


@pytest.mark.parametrize("name", PACKED)
def test_a_compressed_file_is_shown_uncompressed_with_its_tags(saver, name):
    saver.save("a.tif", PACKED[name])
    saved, shown = (tifffile.TiffFile(io.BytesIO(x)) for x in (PACKED[name], saver.read("a.tif")))
    for one, other in zip(saved.series, shown.series, strict=True):
        np.testing.assert_array_equal(other.asarray(), one.asarray())
        assert (other.axes, other.keyframe.compression) == (one.axes, 1)
    for field in ("description", "software", "resolution"):
        assert getattr(shown.pages.first, field) == getattr(saved.pages.first, field)
    assert shown.imagej_metadata == saved.imagej_metadata


def test_exif_outlasts_decompression(saver):
    exif = {0x8769: {0x9003: "2020:01:02 03:04:05"}}
    saver.save("a.tif", written_by(Image.fromarray(STACK[0] > 9000).save, "TIFF", tiffinfo=exif))
    shown = Image.open(io.BytesIO(saver.read("a.tif")))
    assert shown.getexif().get_ifd(0x8769) == {0x9003: "2020:01:02 03:04:05"}


@pytest.mark.parametrize("version", [2, 3])
def test_an_image_has_a_pyramid_channels_and_an_origin(tmp_path, engine, version):
    zarr.create_group(tmp_path / "g", zarr_format=version)
    values, ramp, none = noise((3, 2, 300, 520)), np.arange(256, dtype="u1"), np.zeros(256, "u1")
    shown = {"LUTs": [np.stack([none, ramp, none]), np.stack([ramp, none, ramp])]}
    shown |= {"Ranges": (1, 2, 30, 400), "Labels": ["GFP", "DAPI"] * 3, "mode": "composite"}
    file = as_imagej_tiff(values, "ZCYX", 0.5, spacing=2, yorigin=-200, xorigin=-400, **shown)
    (saver := Saver(tmp_path / "g", engine)).save("a.tif", file)
    group = zarr.open_group(tmp_path / "g/a", mode="r")
    ome = group.attrs.get("ome", group.attrs)
    assert ome.get("version", ome["multiscales"][0].get("version")) == f"0.{version + 2}"
    assert [(c["label"], c["color"], c["window"]["end"]) for c in ome["omero"]["channels"]] == [
        ("GFP", "00FF00", 2),
        ("DAPI", "FF00FF", 400),
    ]
    micron = "micrometer"
    assert saver.axes("a") == {
        "c": (1, None, 0),
        "z": (2, micron, 0),
        "y": (0.5, micron, 100),
        "x": (0.5, micron, 200),
    }
    for channel in range(2):
        for number, level in enumerate(volumes.pyramid_of(values[:, channel])):
            np.testing.assert_array_equal(group[str(number)][channel], level)


def test_a_channel_without_a_range_is_shown_with_that_of_its_values(saver):
    values = np.stack([STACK[0] % 50, STACK[1] % 7 + 100])
    names = {"axes": "CYX", "Channel": {"Name": ["a", "b"]}}
    saver.save("a.ome.tif", as_tiff(values, ome=True, metadata=names))
    channels = saver.node("a").path.array.description.axes[0].channels
    assert [(c.name, c.display_range) for c in channels] == [("a", (0, 49)), ("b", (100, 106))]


@pytest.mark.parametrize("planes", [3, 4, 5])
def test_a_stack_with_no_names_is_not_taken_for_colours(saver, root, planes):
    for name, file in (("whole", as_tiff(STACK[:planes])), ("planes", in_turns(*STACK[:planes]))):
        saver.save(f"{name}.tif", file)
        assert list(saver.axes(name)) == ["z", "y", "x"]
        np.testing.assert_array_equal(stored(root, f"{name}/0"), STACK[:planes])


def test_each_series_is_an_image_of_its_own(saver, root):
    saver.save("a.ome.tif", in_turns(*STACK[:3], ome=True))
    for number in range(3):
        np.testing.assert_array_equal(stored(root, f"a/{number}/0"), STACK[number])
    saver.save("a.ome.tif", in_turns(STACK[4], ome=True))
    np.testing.assert_array_equal(stored(root, "a/0"), STACK[4])
    assert not (root / "a/1/zarr.json").exists()
    saver.save("a/labels/cells.npy", as_npy(STACK[0]))
    saver.save("a.ome.tif", in_turns(*STACK[:2], ome=True))
    np.testing.assert_array_equal(stored(root, "a/labels/cells/0"), STACK[0])


def test_pages_beyond_those_of_the_description_are_not_dropped(saver, root):
    saver.save("a.tif", written_by(by_pillow, description="ImageJ=\nimages=2\nchannels=2\n"))
    np.testing.assert_array_equal(stored(root, "a/0"), STACK)


def pickled(file):
    np.save(file, np.array([{}], object), allow_pickle=True)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("a.npy", written_by(pickled)),
        ("a.npy", as_npy(np.empty((0, 3)))),
        ("a.npy", as_npy(STACK) * 2),
        ("a.npy", b"some text"),
        ("a.tif", b"some text"),
        ("a.tif", as_imagej_tiff(STACK, "ZYX", cf=0, c0=1, c1=2)),
        ("a.tif", written_by(by_pillow, compression="tiff_lzw", description="ImageJ=\nslices=9\n")),
    ],
    ids=[
        "pickle",
        "empty",
        "two arrays",
        "text as npy",
        "text as tif",
        "value calibration",
        "too few",
    ],
)
def test_a_whole_file_that_no_array_can_hold_is_told_apart(saver, name, file):
    with saver.committing() as transaction, pytest.raises(NotAnArrayError):
        saver.destination(name).stage(saver.spool(file), transaction, None)
    assert saver.names() == ["info.json"]


@pytest.mark.parametrize("kept", [3, 20, 700, -1])
@pytest.mark.parametrize("name", ["plain.tif", "fortran.npy", "three.ome.tif", "tiles"])
def test_a_file_cut_short_is_incomplete(saver, name, kept):
    file = (UNCOMPRESSED | PACKED)[name]
    with pytest.raises(IncompleteError):
        saver.save("a.npy" if "npy" in name else "a.tif", file[: kept if kept > 0 else -300])


def test_which_names_make_an_output(saver, root):
    saver.save("scan.npy", as_npy(STACK))
    zarr.create_array(root / "raw", data=STACK)
    zarr.create_group(root / "day")
    for name in ("scan.tif", "scan.NPY"):
        with pytest.raises(ExistsError):
            output_in(saver.top, name)
    for name in ("raw.npy", "day.tif", "a.csv", "a.nhdr", "zarr.json.tif", ".tif"):
        assert output_in(saver.top, name) is None
    assert output_in(saver.node("scan"), "a.tif") is None
    assert all(saver.node(name).is_alias for name in ("raw.npy", "scan.tif", "raw/z_0.tif"))


def test_of_two_suffixes_that_race_for_a_stem_the_later_is_refused(saver, root):
    slow = saver.destination("scan.tif")
    saver.save("scan.npy", as_npy(STACK))
    with pytest.raises(ExistsError), saver.committing() as transaction:
        slow.stage(saver.spool(as_tiff(STACK[::-1])), transaction, None)
    np.testing.assert_array_equal(stored(root, "scan"), STACK)


def test_an_overwrite_or_a_copy_by_another_program_is_no_output(saver, root):
    saver.save("a.npy", as_npy(STACK))
    shutil.copytree(root / "a", root / "b")
    assert b"fsmount_" not in saver.read("a/data.nrrd") + saver.read("a/info.json")
    assert outputs.is_in_output(saver.catalog, "a/c")
    zarr.create_array(root / "a", data=STACK, overwrite=True)
    assert saver.node("a.npy").output_key is None
    assert [outputs.saved_name(saver.catalog, key) for key in "ab"] == [None, None]


@pytest.mark.parametrize("version", [2, 3])
def test_a_replacement_leaves_what_others_have_put_there(tmp_path, engine, version):
    zarr.create_group(root := tmp_path / "g", zarr_format=version)
    zarr.consolidate_metadata(root)
    saver = Saver(root, engine)
    saver.save("a.tif", as_imagej_tiff(noise((2, 600, 9)), "ZYX", 0.5))
    saver.save("a/labels/cells.npy", as_npy(cells := noise((2, 600, 9), dtype="u1")))
    (notes := root / "a/.fsmount-files-v1/notes.txt").parent.mkdir()
    notes.write_text("mine")

    def listed():
        attributes = zarr.open_consolidated(root, mode="r")["a/labels"].attrs
        return attributes.get("ome", attributes)["labels"]

    saver.save("a.tif", as_imagej_tiff(noise((2, 600, 9), dtype="f4"), "ZYX", 0.25))
    assert listed() == ["cells"]
    assert saver.axes("a/labels/cells")["x"] == saver.axes("a")["x"] == (0.25, "micrometer", 0)
    saver.save("a.tif", as_tiff(STACK))
    assert listed() == []
    image = zarr.open_consolidated(root, mode="r")["a"]
    assert sorted(image) == ["0", "labels"]
    np.testing.assert_array_equal(image["0"][...], STACK)
    assert (saver.read("a/labels/cells.npy"), notes.read_text()) == (as_npy(cells), "mine")


def test_the_same_shape_and_type_go_into_the_same_arrays(saver, root):
    values = noise((300, 600))
    saver.save("a.tif", as_imagej_tiff(values, "YX", 0.5))
    times = {path: path.stat().st_mtime_ns for path in root.glob("a/0/c/*/*")}
    values[0, 0] += 1
    saver.save("a.tif", file := as_imagej_tiff(values, "YX", 0.2))
    assert [path.name for path, time in times.items() if path.stat().st_mtime_ns != time] == ["0"]
    assert (saver.axes("a/1")["x"], saver.read("a.tif")) == ((0.4, "micrometer", 0.1), file)


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
def test_the_name_follows_a_calibration_that_was_changed_another_way(saver, name):
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "Description": "mine", "axes": "ZYX"}
    first = as_tiff(STACK, ome=True, metadata=sizes)
    saver.save(name, first if "ome" in name else as_imagej_tiff(STACK, "ZYX", 0.5, Info="mine"))
    read = saver.read(name)
    saver.save("a/data.tif", as_imagej_tiff(STACK, "ZYX", 0.25))
    saver.save(name, read, as_read=read)
    assert b"mine" in saver.read(name).replace(b"\0", b"")
    saver.save("b.tif", saver.read(name))
    assert saver.axes("a")["x"] == saver.axes("b")["x"] == (0.25, "micrometer", 0)


@pytest.mark.parametrize("version", [2, 3])
def test_moves_and_removals_keep_every_list_true(tmp_path, engine, version):
    zarr.create_group(root := tmp_path / "g", zarr_format=version).create_group("day")
    zarr.consolidate_metadata(root)
    saver = Saver(root, engine)
    saver.save("day/a.tif", file := as_tiff(STACK))
    saver.save("day/a/labels/cells.npy", as_npy(STACK))
    saver.save("b.npy", as_npy(STACK))

    def after(stage, *keys):
        with saver.committing() as transaction:
            stage(transaction, saver.catalog, *keys)
        copied, actual = (
            zarr.open_group(root, mode="r", use_consolidated=c) for c in (True, False)
        )
        members = [
            {n: dict(m.attrs) for n, m in g.members(max_depth=None)} for g in (copied, actual)
        ]
        assert members[0] == members[1]
        return members[0]

    labels = after(outputs.stage_move, "day/a/labels/cells", "day/a/labels/nuclei")["day/a/labels"]
    assert labels.get("ome", labels)["labels"] == ["nuclei"]
    with pytest.raises(NotWritableError, match="belongs to its image"):
        after(outputs.stage_move, "day/a/labels/nuclei", "nuclei")
    after(outputs.stage_move, "day", "night")
    assert "b/labels/nuclei/0" in after(outputs.stage_move, "night/a", "b")
    assert (saver.names(), saver.names("night")) == (
        ["b", "b.tif", "info.json", "night"],
        ["info.json"],
    )
    assert saver.read("b.tif") == file
    labels = after(outputs.stage_removal, "b/labels/nuclei")["b/labels"]
    assert labels.get("ome", labels)["labels"] == []
    assert list(after(outputs.stage_removal, "b")) == ["night"]
    with pytest.raises(NoSuchPathError):
        saver.node("b.tif")


def test_icechunk_keeps_it_all_in_attributes(tmp_path, engine):
    repository = Repository(tmp_path / "repo")
    repository.create("raw", STACK)
    saver = Saver(repository.url, engine)
    for file in (UNCOMPRESSED["hyperstack.tiff"], UNCOMPRESSED["plain.tif"]):
        saver.save("a.tif", file)
        assert "a.tif" in saver.names()
        assert saver.read("a.tif") == file
    np.testing.assert_array_equal(repository.node("a/0")[...], STACK)
