"""`views/`: links that suit each array, that all resolve, and that no walk gets lost in."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import xarray
import zarr
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fsmount.paths.base import follow
from fsmount.paths.shelf import INSIDE
from fsmount.store.location import PLACEHOLDER
from fsmount.tree.arrays.suggestions import suggestions_for
from tests.support import climate, volumes
from tests.support.mounts import fsmount
from tests.support.needs import IS_LONG, long_only
from tests.support.programs.desktop_imagej import open_with_the_mouse
from tests.support.saving import create, noise, shell
from tests.support.servers.web import WebServer
from tests.support.unmounted import Tree

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

IMAGE = noise((3, 5, 8, 12))
IDS = IMAGE[0].astype("uint64") % 7 * 10**17
STAINS = ["DAPI", "1", "CD4+ a/b.tif"]
WEATHER = climate.random_dataset(np.random.default_rng(1), "360_day")


def stained_image(path, values, stains, names="czyx"):
    group = volumes.ome_image(path, [values], names, chunk=8)
    channels = [{"label": stain} for stain in stains]
    group.attrs["ome"] = {**group.attrs["ome"], "omero": {"channels": channels}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    zarr.create_group(root)
    stained_image(root / "image", IMAGE, STAINS)
    WEATHER[["tas"]].to_zarr(root, group="weather", consolidated=False)
    create(root, "doubles", IMAGE[0] / 8, chunks=(5, 8, 12))
    create(root, "labels/ids", IDS, chunks=(5, 8, 12))
    zarr.consolidate_metadata(root)
    with WebServer(root) as server:
        yield server


@pytest.fixture(scope="module")
def mounted(module_mount, server):
    return module_mount(server.root, "formats=npy+tif")


def links_in(array):
    return {
        path.name: os.readlink(path) for path in (array / "views").iterdir() if path.is_symlink()
    }


def test_an_image_has_projections_bins_and_channels(mounted):
    assert links_in(mounted / "image") == {
        "project_z_max": "../project_z_max",
        "project_z_mean": "../project_z_mean/as_float32",
        "middle_z": "../z_2",
        "bin_2": "../bin_2",
        "c_DAPI": "../c_DAPI",
        "c_1": "../c_1",
        "c_CD4+ a%2Fb.tif": "../c_2",
    }
    views = mounted / "image/views"
    np.testing.assert_array_equal(tifffile.imread(views / "project_z_max/data.tif"), IMAGE.max(1))
    np.testing.assert_array_equal(np.load(views / "middle_z/data.npy"), IMAGE[:, 2])
    np.testing.assert_array_equal(np.load(views / "c_CD4+ a%2Fb.tif/data.npy"), IMAGE[2])
    assert all(name in (views / "README.txt").read_text() for name in links_in(mounted / "image"))
    assert "folder of links" in fsmount("explain", views).stdout


def test_a_packed_variable_has_calendar_bins_of_its_unpacked_values(mounted, server):
    views = mounted / "weather/tas/views"
    assert {"unpack", "as_float32", "bin_time_year", "project_time_mean"} < {*os.listdir(views)}
    stored = xarray.open_zarr(server.root / "weather", consolidated=False, **climate.AS_CFTIME).tas
    expected = stored.load().resample(time="MS").mean().dropna("time", how="all")
    np.testing.assert_allclose(np.load(views / "bin_time_month/data.npy"), expected)
    assert os.listdir(mounted / "weather/time/views") == ["README.txt"]


def test_labels_have_relabel_and_no_projection(mounted):
    assert {*links_in(mounted / "labels/ids")} == {"middle_z", "bin_2", "relabel"}
    shown = tifffile.imread(mounted / "labels/ids/views/relabel/data.tif")
    np.testing.assert_array_equal(shown, IDS // 10**17)


def test_doubles_have_a_cast_that_imagej_opens(mounted):
    shown = tifffile.imread(mounted / "doubles/views/as_float32/data.tif")
    np.testing.assert_array_equal(shown, (IMAGE[0] / 8).astype("f4"), strict=True)


@long_only
def test_desktop_imagej_reaches_a_projection_with_the_mouse_alone(tmp_path, mount):
    create(tmp_path / "source", "raw", IMAGE[0])
    mounted, clicks = mount(tmp_path / "source"), ["raw", "views", "project_z_max", "data.tif"]
    path, pixels = open_with_the_mouse(mounted.path, clicks, tmp_path)
    assert path.resolve() == mounted / "raw/project_z_max/data.tif"
    np.testing.assert_array_equal(pixels, IMAGE[0].max(0))


def test_a_typed_view_has_links_of_its_own_and_a_linked_one_lists_none(mounted):
    crop = mounted / "image/z_0-2"
    assert "views" in os.listdir(crop)
    projection = np.load(crop / "views/project_z_max/data.npy")
    np.testing.assert_array_equal(projection, IMAGE[:, :2].max(1))
    assert "views" not in os.listdir(crop / "views/c_DAPI")
    assert "project_z_max" in os.listdir(crop / "views/c_DAPI/views")


def test_looking_fetches_no_chunk_even_with_a_stat_through_each_link(server, mount):
    remote = mount(server.url)
    script = 'find "$1" -xtype l; du -s "$1" >&2; ls -lRF --color=always "$1" >&2'
    assert shell(script, remote.path).stdout == ""  # no link dangles
    assert "bin_time_month" in next(os.walk(remote / "weather/tas/views"))[1]
    assert not server.chunk_requests()


def test_a_walk_that_follows_links_ends_one_link_deep(mounted):
    found = shell('timeout 60 find -L "$1" -type d -printf "%P\\n"', mounted.path).stdout.split(
        "\n"
    )
    assert "weather/tas/views/bin_time_month" in found
    assert max(Path(path).parts.count("views") for path in found) == 1


@pytest.mark.parametrize("command", ["cp -r", "rsync -a"])
def test_a_copy_takes_the_links_and_not_the_views(mounted, tmp_path, command):
    shell(f'{command} "$1" "$2"; chmod -R u+w "$2"', mounted / "image", tmp_path)
    assert links_in(tmp_path / "image") == links_in(mounted / "image")
    assert not (tmp_path / "image/bin_2").exists()


def test_a_save_through_a_link_is_a_save_in_the_view(disk):
    stored, views = disk.add("a", IMAGE[0]), disk.folder / "a/views"
    np.save(views / "middle_z/data.npy", IMAGE[1, 0])
    np.testing.assert_array_equal(stored[...], [*IMAGE[0, :2], IMAGE[1, 0], *IMAGE[0, 3:]])
    (views / "bin_2/notes.txt").write_text("binned")
    assert (disk.folder / "a/bin_2/notes.txt").read_text() == "binned"
    with pytest.raises(PermissionError):
        np.save(views / "project_z_max/data.npy", IMAGE[1, 0])
    for change in (os.unlink, lambda link: link.rename(views / "other")):
        with pytest.raises(PermissionError):
            change(views / "middle_z")
    (views / "notes.txt").write_text("beside the links")
    assert {"notes.txt", "README.txt", "middle_z"} < {*os.listdir(views)}


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: shell('rm -rf "$1"', path)])
def test_an_output_is_removed_with_its_links(disk, remove):
    tifffile.imwrite(disk.folder / "made.tif", IMAGE[0], imagej=True, metadata={"axes": "ZYX"})
    assert links_in(disk.folder / "made")
    remove(disk.folder / "made")
    assert disk.stored() == {}


def test_what_a_user_named_views_before_still_opens(disk):
    root = Path(disk.url) / disk.name
    for name in ("with_folder", "with_file"):
        disk.add(name, IMAGE[0])
        (root / name / INSIDE).mkdir()
    (folder := root / "with_folder" / INSIDE / "views").mkdir()
    (folder / PLACEHOLDER).touch()
    (folder / "README.txt").write_text("mine")
    (root / "with_file" / INSIDE / "views").write_text("mine too")
    volumes.ome_image(root / "image", [IMAGE[0]]).create_array("views", data=IMAGE[1])

    assert os.listdir(disk.folder / "with_folder/views") == ["README.txt"]
    assert (disk.folder / "with_folder/views/README.txt").read_text() == "mine"
    assert (disk.folder / "with_file/views").read_text() == "mine too"
    for name in ("with_folder", "with_file", "image"):
        assert os.listdir(disk.folder / name).count("views") == 1
    np.testing.assert_array_equal(np.load(disk.folder / "image/views/data.npy"), IMAGE[1])
    (disk.folder / "with_folder/views").rename(disk.folder / "with_folder/mine")
    assert "bin_2" in links_in(disk.folder / "with_folder")


def test_a_huge_array_has_a_crop_and_no_projection(tmp_path, engine):
    zarr.create_array(tmp_path, shape=(5000, 90_000, 90_000), chunks=(64,) * 3, dtype="u1")
    top = Tree(tmp_path, engine).top.path
    views = {each.name: each.view for each in suggestions_for(top.array)}
    assert [*views] == ["middle_z", "bin_2", "bin_4", "middle_crop"]
    assert follow(top, views["middle_crop"].split("/")).array.shape == (128, 1024, 1024)


AWKWARD = ["z", "y", "x", "t", "time", "c", "c_a", "bin", "at_x", "d0", "d1", "lat", "lon", "a b"]
AWKWARD += ["row", "project", "member", "z_1", "x.tif", "\xe9" * 200]


@settings(max_examples=2000 if IS_LONG else 100)
@given(
    axes=st.dictionaries(st.sampled_from(AWKWARD), st.sampled_from([0, 1, 2, 3, 5000]), max_size=4),
    dtype=st.sampled_from(["?", "u1", "i8", "f2", "f8", "c8", "M8[s]"]),
    attributes=st.sampled_from(
        [{}, {"scale_factor": 2}, {"add_offset": "no"}, {"flag_values": [1, 2]}]
    ),
)
@example(axes={"bin": 5000, "z": 5000}, dtype="i8", attributes={})
def test_every_suggestion_resolves(tmp_path_factory, engine, axes, dtype, attributes):
    folder, shape = tmp_path_factory.mktemp("a"), tuple(axes.values())
    layout = {"shape": shape, "chunks": (2,) * len(shape), "dimension_names": [*axes]}
    zarr.create_array(folder, dtype=dtype, attributes=attributes, **layout)
    tree = Tree(folder, engine)
    for each in suggestions_for(tree.top.path.array):
        assert len(each.name.encode()) <= 255
        assert tree.node(each.view).path.array.key != tree.top.path.array.key
        assert tree.node(f"views/{each.name}").target == f"../{each.view}"
    for line in tree.read("views/README.txt").decode().partition("chain")[2].splitlines():
        assert not line.startswith("    ") or tree.node(line.split()[0])
