"""What a mount shows, from each kind of store: groups, plain files, aliases and descriptions."""

import json
import os
import shlex
import shutil

import numpy as np
import psutil
import pytest
import tifffile
import zarr

from fsmount import mount_table
from tests.support.mounts import fsmount
from tests.support.servers.web import WebServer
from tests.support.unmounted import Tree, noise, write_array

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VOLUME = noise((6, 20, 30))
NOTES = noise((3 << 20) + 5, "u1").tobytes()
ODD_NAME = "caf\u00e9 50% #1+?"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    for version, shards in ((2, None), (3, (4, 16, 32))):
        group = zarr.create_group(root / f"v{version}", zarr_format=version, attributes={"a": 1})
        group.create_array("raw", data=VOLUME, chunks=(4, 16, 16), shards=shards)
        group.create_array(f"deep/{ODD_NAME}", data=VOLUME[0], attributes={"limit": np.inf})
        group.create_array("blank", shape=(4,), chunks=(2,), dtype="i2", fill_value=-7)
        zarr.consolidate_metadata(group.store)
    (root / "plain").mkdir()
    (root / "plain/notes.bin").write_bytes(NOTES)
    (root / "plain/empty").touch()
    write_array(root / "plain/clash", VOLUME)
    (root / "plain/clash.npy").write_text("stored")
    (root / "broken").mkdir()
    (root / "broken/zarr.json").write_text("{")
    return root


@pytest.fixture(scope="module")
def mounted(module_mount, source):
    return module_mount(source)


def check_group(group):
    assert {"blank", "deep", "info.json", "raw"} == set(os.listdir(group)) - {"README.txt"}
    assert os.listdir(group / "deep") == ["info.json", ODD_NAME]
    np.testing.assert_array_equal(np.load(group / "raw/data.npy"), VOLUME)
    np.testing.assert_array_equal(np.load(group / "deep" / ODD_NAME / "data.npy"), VOLUME[0])
    assert np.load(group / "blank.npy").tolist() == [-7] * 4
    assert json.loads((group / "info.json").read_text())["attributes"] == {"a": 1}
    assert not (group / "absent").exists()


def check_everything(root):
    check_group(root / "v2")
    check_group(root / "v3")
    with (root / "plain/notes.bin").open("rb", buffering=0) as file:
        assert os.pread(file.fileno(), 100, (2 << 20) - 50) == NOTES[(2 << 20) - 50 :][:100]
        assert file.read() == NOTES
    assert (root / "plain/empty").read_bytes() == b""


def test_local_disk(mounted):
    check_everything(mounted.path)


def test_s3(source, bucket, mount):
    bucket.upload(source, "some/prefix")
    check_everything(mount(f"{bucket.url}/some/prefix", bucket.options).path)


def test_an_fsspec_url(source, tmp_path, mount):
    archive = shutil.make_archive(tmp_path / "archive", "zip", source)
    check_everything(mount(f"zip://::{archive}").path)


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_http_takes_names_from_consolidated_metadata(source, mount, version):
    with WebServer(source) as server:
        check_group(mount(f"{server.url}/{version}").path)


@pytest.mark.parametrize("version", [2, 3])
def test_http_without_consolidation_or_ranges(web, tmp_path, engine, version):
    group = zarr.create_group(tmp_path, zarr_format=version)
    group.create_array(
        "a", data=VOLUME, chunks=(2, 8, 8), shards=(4, 16, 16) * (version - 2) or None
    )
    web.supports_ranges = False
    np.testing.assert_array_equal(Tree(web.url, engine).load("a"), VOLUME)


@pytest.mark.parametrize("version", [2, 3])
def test_stale_consolidated_metadata_loses(web, tmp_path, engine, version):
    group = zarr.create_group(tmp_path, zarr_format=version)
    group.create_array("a", data=VOLUME[0])
    zarr.consolidate_metadata(group.store)
    group.create_array("a", data=VOLUME, overwrite=True)
    for location in (tmp_path, web.url):
        np.testing.assert_array_equal(Tree(location, engine).load("a"), VOLUME)


def test_aliases_and_escapes(mounted):
    raw = mounted / "v3/raw"
    assert (mounted / "v3/raw.tif").read_bytes() == (raw / "data.tif").read_bytes()
    np.testing.assert_array_equal(tifffile.imread(raw / "z_2-4/flip_x.tif"), VOLUME[2:4, :, ::-1])
    assert (raw / "z_1.raw").read_bytes() == VOLUME[1].tobytes()
    assert (raw / "window_0to0.5.npy").is_file()
    escaped = mounted / "v3/deep/caf%C3%A9%2050%25%20%231%2B%3F.npy"
    np.testing.assert_array_equal(np.load(escaped, mmap_mode="r"), VOLUME[0])
    assert (mounted / "plain/clash.npy").read_text() == "stored"
    assert not [name for name in os.listdir(raw) if name.startswith(("z_", "window"))]
    for absent in ("v3/deep.tif", "v3/raw/z_6", "v3/raw/z_6.tif", "v3/raw/data.xyz", "v3/raw/c"):
        assert not (mounted / absent).exists()


def test_info_is_strict_json(mounted):
    text = (mounted / "v3/deep" / ODD_NAME / "info.json").read_text()
    info = json.loads(text, parse_constant=pytest.fail)
    assert (info["shape"], info["dtype"], info["axes"]) == ([20, 30], "uint16", ["y", "x"])
    assert info["attributes"] == {"limit": "Infinity"}
    assert {"data.npy", "data.raw", "data.tif"} <= set(info["formats"])


def test_an_unreadable_child_says_why_and_spares_its_neighbours(mounted):
    assert os.listdir(mounted.path) == ["README.txt", "broken", "plain", "v2", "v3"]
    assert "not valid JSON" in json.loads((mounted / "broken/info.json").read_text())["error"]


def test_the_paths_in_the_readme_work(mounted):
    lines = (mounted / "README.txt").read_text().splitlines()
    paths = [shlex.split(line)[0] for line in lines if line.startswith("    ")]
    assert len(paths) >= 5
    for path in paths:
        assert os.listdir(mounted / path) if path.endswith("/") else (mounted / path).read_bytes()


def test_explain(mounted):
    lines = fsmount("explain", "z_0-4/x_16-.npy", cwd=mounted / "v2/raw").stdout.splitlines()
    facts = dict(map(str.strip, line.split(":", 1)) for line in lines[1:])
    assert (facts["shape"], facts["dtype"]) == ("4 x 20 x 14", "uint16")
    assert f"({4096 + 4 * 20 * 14 * 2} bytes)" in facts["size"]
    assert facts["fetches"].startswith("2 chunks")


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("v2/raw/z_0-9/bin_2/data.tif", "z has 6 positions"),
        ("v2/raw/as_int64/data.tif", "try relabel/data.tif for ids"),
        ("v2/raw/data.npy/more", "is a file"),
        ("..", "not in a folder mounted by fsmount"),
    ],
)
def test_explain_says_why_a_path_does_not_exist(mounted, path, reason):
    result = fsmount("explain", mounted / path, check=False)
    assert result.returncode == 1
    assert reason in result.stdout + result.stderr


def test_ttl_0_shows_changes_at_the_next_open(tmp_path, mount):
    array = zarr.create_array(tmp_path / "a", data=VOLUME, chunks=(4, 16, 16))
    (tmp_path / "note").write_text("one")
    eager, never = mount(tmp_path, "ttl=0"), mount(tmp_path, "ttl=never")
    paths = ("a/data.npy", "a/bin_2_max.npy", "a/project_z_max.npy")
    before = [np.load(never / path) for path in paths]
    np.testing.assert_equal([np.load(eager / path) for path in paths], before)
    assert (eager / "note").read_text() == "one"

    array[...] = VOLUME + 1
    np.testing.assert_equal([np.load(eager / path) - 1 for path in paths], before)
    np.testing.assert_equal([np.load(never / path) for path in paths], before)

    array.append(VOLUME)
    (tmp_path / "note").write_text("three")
    write_array(tmp_path / "new", VOLUME)
    np.testing.assert_array_equal(np.load(eager / "a/data.npy"), array[...])
    assert (eager / "note").read_text() == "three"
    assert "new" in os.listdir(eager.path)


def test_an_array_as_the_root_and_unmounting(source, mount):
    mounted = mount(source / "v3/raw", "formats=npy")
    assert os.listdir(mounted.path)[:3] == ["README.txt", "info.json", "data.npy"]
    assert "data.raw" not in os.listdir(mounted.path)
    with pytest.raises(OSError, match="Read-only"):
        (mounted / "data.npy").open("r+b")
    daemon = psutil.Process(mounted.pid)
    with (mounted / "data.npy").open("rb"):
        assert "busy" in fsmount("unmount", mounted.path, check=False).stderr
    mounted.unmount()
    assert mount_table.mount_at(mounted.path) is None
    assert not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE
