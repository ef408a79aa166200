"""References as kerchunk and VirtualiZarr write them, against what is in their targets."""

import errno
import json
import os
import shutil

import fsspec
import h5py
import jinja2
import numpy as np
import pytest
import xarray
from fsspec.implementations.reference import LazyReferenceMapper
from kerchunk.combine import MultiZarrToZarr
from kerchunk.hdf import SingleHdf5ToZarr
from kerchunk.netCDF3 import NetCDF3ToZarr
from obspec_utils.registry import ObjectStoreRegistry
from obstore.store import LocalStore
from virtualizarr import open_virtual_dataset
from virtualizarr.parsers import HDFParser

import fsmount
from fsmount.store.drivers.files.references import templates
from fsmount.store.errors import MetadataError

pytestmark = pytest.mark.filterwarnings("ignore")


def day(number):
    rng = np.random.default_rng(number)
    rain = np.where(rng.random((4, 30, 40)) < 0.1, np.nan, rng.random((4, 30, 40))).astype("f4")
    time = "time", np.arange(4.0) + 4 * number, {"units": "hours since 2020-01-01"}
    variables = {"rain": (("time", "lat", "lon"), rain, {"units": "mm"}), "level": ((), 2.5)}
    return xarray.Dataset(variables, {"time": time, "lat": np.arange(30.0), "lon": np.arange(40.0)})


def as_parquet(refs, path, rows=7):
    """kerchunk's `refs_to_dataframe`, with the engine that is installed."""
    mapper = LazyReferenceMapper.create(str(path), record_size=rows, engine="pyarrow")
    for key, value in sorted(refs["refs"].items()):
        mapper[key] = value
    mapper.flush()


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    top = tmp_path_factory.mktemp("references")
    paths = [top / f"day{number}.nc" for number in range(2)]
    packed = {"rain": {"chunksizes": (1, 16, 16), "zlib": True, "shuffle": True}}
    for number, path in enumerate(paths):
        day(number).to_netcdf(path, encoding=packed)
    singles = [SingleHdf5ToZarr(str(path), inline_threshold=100).translate() for path in paths]
    same = ["lat", "lon", "level"]
    joined = MultiZarrToZarr(singles, concat_dims=["time"], identical_dims=same).translate()
    registry = ObjectStoreRegistry({f"file://{top}": LocalStore(top)})
    settings = {"registry": registry, "parser": HDFParser(), "decode_times": False}
    virtual = [open_virtual_dataset(path.as_uri(), **settings) for path in paths]
    virtual = xarray.concat(
        virtual, "time", data_vars="minimal", coords="minimal", compat="override"
    )
    virtual.vz.to_kerchunk(top / "virtualizarr.json", format="json")
    whole = xarray.concat([day(0), day(1)], "time", data_vars="minimal")
    whole.to_netcdf(top / "classic.nc", format="NETCDF3_64BIT", unlimited_dims=["time"])
    classic = NetCDF3ToZarr(str(top / "classic.nc")).translate()
    for name, refs in {"joined": joined, "version0": joined["refs"], "classic": classic}.items():
        (top / f"{name}.json").write_text(json.dumps(refs))
    as_parquet(joined, top / "joined.parq")
    return top


@pytest.fixture(scope="module")
def mounted(module_mount, top):
    return module_mount(top)


@pytest.fixture(scope="module")
def rain():
    return np.concatenate([day(0).rain, day(1).rain])


FORMS = [f"{n}.json.views" for n in ("joined", "version0", "classic", "virtualizarr")]


@pytest.mark.parametrize("name", [*FORMS, "joined.parq"])
def test_references_are_an_xarray_group(mounted, top, name):
    expected = xarray.load_dataset(top / "classic.nc")
    xarray.testing.assert_equal(xarray.load_dataset(mounted / name / "dataset.nc"), expected)
    crop = np.load(mounted / name / "rain/time_3-6/lon_10-20/data.npy")
    np.testing.assert_array_equal(crop, expected.rain[3:6, :, 10:20])


@pytest.mark.parametrize("name", ["joined.json", "joined.parq"])
def test_as_a_source_they_need_leave_to_reach_their_targets(top, rain, tmp_path, name):
    with pytest.raises(fsmount.Error, match=f"allow_refs={top}$"):
        fsmount.open(top / name)
    (tmp_path / "link").symlink_to(top)
    for prefix in (top, tmp_path / "link"):
        np.testing.assert_array_equal(
            fsmount.open(top / name, "rain", allow_refs=prefix)[...], rain
        )


def one_array(targets, size=4):
    """References to an array with a chunk of `size` bytes for each target."""
    array = {"zarr_format": 2, "shape": [size * len(targets)], "chunks": [size], "dtype": "|u1"}
    array |= {"compressor": None, "filters": None, "fill_value": 0, "order": "C"}
    chunks = {f"a/{number}": each for number, each in enumerate(targets) if each}
    return {".zgroup": '{"zarr_format": 2}', "a/.zarray": json.dumps(array), **chunks}


def written(path, refs):
    path.write_text(json.dumps(refs))
    return path


def test_templates_and_gen_mean_what_they_do_to_fsspec(tmp_path):
    for number in range(3):
        (tmp_path / f"part{number:03}").write_bytes(os.urandom(16))
    (tmp_path / "whole").write_bytes(b"1234")
    given = [["{{top}}/whole"], ["{{top}}/part002", 3, 4], "text", "base64:AAH+/w==", None]
    rule = {"key": "a/{{5 + i * 2 + j}}", "url": "{{part(n=i)}}", "length": "4"}
    rule |= {"offset": "{{(j + 1) * 4}}", "dimensions": {"i": {"stop": 3}, "j": [0, 1]}}
    names = {"top": str(tmp_path), "part": f"{tmp_path}/part{{{{'%03d' % n}}}}"}
    refs = {"version": 1, "templates": names, "gen": [rule], "refs": one_array(given + [None] * 6)}
    theirs = fsspec.filesystem("reference", fo=refs, remote_protocol="file", simple_templates=False)
    expected = b"".join(bytes(4) if n == 4 else theirs.cat(f"a/{n}") for n in range(11))
    written(tmp_path / "r.json", refs)
    assert fsmount.open(tmp_path, "r.json.views/a").read().tobytes() == expected


def test_templates_mean_what_they_do_to_jinja():
    text = "{{ '%03d' | format(i) }} {{'{:04x}'.format(i * 9)}} "
    text += "{{ -i // 2 % 5}} {{u + '/%s%d' % (u, i)}}"
    assert templates.render(text, {"i": 7, "u": "é"}) == jinja2.Template(text).render(i=7, u="é")


@pytest.mark.parametrize(
    "template",
    [
        "{{ u.__class__ }}",
        "{{ open('x', 'w') }}",
        "{{ '{0.real}'.format(1) }}",
        "{{ 9 ** 9 ** 9 }}",
        "{{ u * 999999999 }}",
        "{{ '%999999999d' % 1 }}",
        "{{ again(again=again) }}",
        "{% for x in u %}{% endfor %}",
        "{{ absent }}",
        "{{-1}}",
        "{{ 1 // 0 }}",
    ],
)
def test_a_template_is_no_program(template):
    with pytest.raises(MetadataError, match="cannot be used"):
        templates.render(template, {"u": "text", "again": "{{ again(again=again) }}"})


def test_no_reference_leads_out(tmp_path, web):
    (inside := tmp_path / "inside").mkdir()
    (secret := tmp_path / "inside-not").write_bytes(b"1234")
    (inside / "link").symlink_to(secret)
    ways = str(secret), secret.as_uri(), "../inside-not", f"{inside}/../inside-not", "link"
    for number, target in enumerate([*ways, f"{web.url}/inside-not"]):
        written(inside / f"{number}.json", one_array([[target, 0, 4]]))
        with pytest.raises(fsmount.Error, match=r"(outside|leaves) the source"):
            fsmount.open(inside, f"{number}.json.views/a").read()
    assert web.requests == []


@pytest.mark.parametrize(
    ("refs", "cause"),
    [
        ({"name": "a package", "version": "1.0"}, "no kerchunk reference file"),
        ({"version": 2, "refs": one_array([])}, "version 2"),
        (one_array([["gone", 0, 4]]), "gone is referred to, but does not exist"),
        (one_array([["four", 2, 4]]), "has 4 bytes, but a reference ends at 6"),
        (one_array([["four", -1, 4]]), "negative"),
        (one_array([["four", 1]]), "is neither data"),
        (
            {"version": 1, "refs": one_array([]), "gen": [{"dimensions": {"i": {"stop": 10**12}}}]},
            "more than 250,000",
        ),
    ],
)
def test_bad_references_name_their_fault(tmp_path, refs, cause):
    (tmp_path / "four").write_bytes(b"1234")
    written(tmp_path / "r.json", refs)
    with pytest.raises(fsmount.Error, match=cause):
        fsmount.open(tmp_path / "r.json", "a", allow_refs=tmp_path).read()


def test_neighbours_in_a_remote_target_share_a_request(tmp_path, web):
    values = np.arange(64 * 500, dtype="u2").reshape(64, 500)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=values, chunks=(1, 500))
    with open(tmp_path / "a.h5", "rb") as file:
        written(tmp_path / "r.json", SingleHdf5ToZarr(file, f"{web.url}/a.h5").translate())
    array = fsmount.open(tmp_path / "r.json", "a", allow_refs=web.url)
    assert web.requests == []
    np.testing.assert_array_equal(array[10:30], values[10:30])
    assert [sent for method, _, _, sent in web.requests if method == "GET"] == [20 * 1000]


@pytest.mark.parametrize("form", ["r.json.views", "r.parq"])
@pytest.mark.parametrize("changed", ["01", "1"], ids=["both", "the unread one"])
def test_a_target_that_changes_is_never_mixed(tmp_path, mount, form, changed):
    size = 16 << 20

    def fill(names, byte):
        for name in names:
            (tmp_path / "new").write_bytes(byte * size)
            os.replace(tmp_path / "new", tmp_path / name)

    fill("01", b"a")
    pieces = [[str(tmp_path / n), at, 1 << 20] for n in "01" for at in range(0, size, 1 << 20)]
    written(tmp_path / "r.json", refs := one_array(pieces, 1 << 20))
    as_parquet({"refs": refs}, tmp_path / "r.parq")
    path = mount(tmp_path) / form / "a/data.raw"
    with open(path, "rb", buffering=0) as file:
        assert file.read(4) == b"aaaa"
        fill(changed, b"b")
        if changed == "1":  # the first as it was, with the second as it is, is a true state
            assert os.pread(file.fileno(), 4, 2 * size - 4) == b"bbbb"
        for at in (2 * size - 4, size - 4) if changed == "01" else ():
            with pytest.raises(OSError, check=lambda error: error.errno == errno.EIO):
                os.pread(file.fileno(), 4, at)
    assert path.read_bytes() == (b"b" if changed == "01" else b"a") * size + b"b" * size
    fill("0", b"c")  # all of it is cached now
    assert path.read_bytes() == b"c" * size + b"b" * size
    (tmp_path / "1").unlink()
    with pytest.raises(OSError, check=lambda error: error.errno == errno.EIO):
        path.read_bytes()


def test_a_remote_target_that_changes_is_an_error_and_then_new(tmp_path, web):
    (tmp_path / "t").write_bytes(b"aaaabbbb")
    written(tmp_path / "r.json", one_array([[f"{web.url}/t", at, 4] for at in (0, 4)]))
    array = fsmount.open(tmp_path / "r.json", "a", allow_refs=web.url)
    assert array[:4].read().tobytes() == b"aaaa"
    (tmp_path / "t").write_bytes(b"ccccdddd and more")
    with pytest.raises(fsmount.Error, match="changed while being read"):
        array.read()
    again = fsmount.open(tmp_path / "r.json", "a", allow_refs=web.url)
    assert again.read().tobytes() == b"ccccdddd"


def test_parquet_that_has_gone_is_no_fill_value(top, tmp_path):
    shutil.copytree(top / "joined.parq", tmp_path / "r.parq")
    array = fsmount.open(tmp_path / "r.parq", "rain", allow_refs=top)
    shutil.rmtree(tmp_path / "r.parq")
    with pytest.raises(fsmount.Error):
        array[7].read()
