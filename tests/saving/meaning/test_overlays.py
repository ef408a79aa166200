"""ImageJ's overlay and selection, saved over a view's TIFF."""

import io

import pytest
import tifffile
import zarr

from tests.support import volumes
from tests.support.repositories import Repository
from tests.support.saving import noise
from tests.support.staging import Saver, as_tiff

VALUES = noise((3, 8, 9))


def drawn(values, *rois, order="<", **others):
    """Only the description of ImageJ's own files is made up."""
    blocks = {"Overlays": list(rois), **others} if rois else others
    images = len(values) if values.ndim == 3 else 1
    tags = tifffile.imagej_metadata_tag(blocks, order) if blocks else ()
    description = f"ImageJ=1.54f\nimages={images}\nslices={images}\n"
    settings = {"byteorder": order, "metadata": None, "photometric": "minisblack"}
    return as_tiff(values, description=description, extratags=tags, **settings)


def shown(saver, path):
    with tifffile.TiffFile(io.BytesIO(saver.read(path))) as tiff:
        found = tiff.pages.first.tags.valueof(50839, {})
    return found | ({"Overlays": [one]} if isinstance(one := found.get("Overlays"), bytes) else {})


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kind", ["zarr2", "image", "n5", "precomputed", "icechunk"])
def test_they_are_served_again_in_that_view_alone(tmp_path, engine, kind, order):
    path = tmp_path / "g/a"
    if kind == "icechunk":
        Repository(path.parent).create("a", VALUES)
    elif kind == "image":
        volumes.ome_image(path, volumes.pyramid_of(VALUES))
    elif kind == "n5":
        volumes.n5(path, VALUES.shape)
    elif kind == "precomputed":
        volumes.precomputed(path, (1, *VALUES.shape), "uint16")
    else:
        zarr.create_array(path, data=VALUES, zarr_format=2)
    others = {"ROI": b"selected", "Info": "caf\xe9"}
    file = drawn(VALUES[:, 2:6], b"one", b"two", order=order, **others)
    Saver(path.parent, engine).save("a/y_2-6/data.tif", file)
    later = Saver(path.parent, engine)
    for name in ("y_2-6/data.tif", "y_2-6.tif", "y_2-8/y_0-4/data.ome.tif"):
        assert shown(later, f"a/{name}") == {"Overlays": [b"one", b"two"], **others}
    assert shown(later, "a/data.tif") == shown(later, "a/y_3-7/data.tif") == {}
    assert later.save("a/y_2-6/data.tif", file) == []
    assert b"fsmount_" not in later.read("a/info.json")


def test_a_plane_has_its_own(saver, root):
    zarr.create_array(root / "a", data=VALUES)
    before = saver.node("a/planes/z1.tif").identity
    saver.save("a/planes/z1.tif", drawn(VALUES[1], b"one" * 9000))
    assert [len(shown(saver, f"a/planes/z{z}.tif")) for z in range(3)] == [0, 1, 0]
    plane = saver.node("a/planes/z1.tif")
    assert (plane.size_nowait(), plane.identity != before) == (plane.content().size, True)


@pytest.mark.parametrize("name", ["a/data.tif", "output.tif"])
def test_two_who_draw_at_once_keep_each_others_work(saver, root, name):
    zarr.create_array(root / "a", data=VALUES)
    saver.save(name, drawn(VALUES, b"old", b"bad"))
    read = saver.read(name)
    saver.save(name, drawn(VALUES, b"old", b"first"), as_read=read)
    saver.save(name, drawn(VALUES + 1, b"old", b"bad"), as_read=read)
    assert shown(saver, name) == {"Overlays": [b"old", b"first"]}
    saver.save(name, drawn(VALUES, b"old", b"bad", b"second"), as_read=read)
    assert shown(saver, name) == {"Overlays": [b"old", b"second", b"first"]}
    saver.save(name, drawn(VALUES), as_read=saver.read(name))
    assert shown(saver, name) == {}


def test_a_program_that_knows_no_overlays_leaves_them(saver, root):
    zarr.create_array(root / "a", data=VALUES)
    saver.save("a/data.tif", drawn(VALUES, b"one"))
    saver.save("a/data.tif", as_tiff(VALUES + 1, imagej=True), as_read=saver.read("a/data.tif"))
    assert shown(saver, "a/data.tif") == {"Overlays": [b"one"]}


def test_only_an_array_that_has_any_pays_for_them(saver, root):
    for name in "ab":
        zarr.create_array(root / name, data=VALUES)
    saver.save("b/data.tif", drawn(VALUES, b"one"))
    traffic, costs = saver.catalog.store.traffic, []
    for name in "ab":
        folder = saver.node(name)
        for look in (lambda f: list(f.entries()), lambda f: f.child("data.tif")):
            before = traffic["requests"]
            look(folder)
            costs.append(traffic["requests"] - before)
    assert costs == [0, 0, 0, 2]
