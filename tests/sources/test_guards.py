"""Parsers that fail, and names that lead out of the source."""

import json
import signal

import numpy as np
import psutil
import pytest

from fsmount.config.options import parse_option
from fsmount.store.drivers.files.source_file import Reach, SourceFile
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import MetadataError, StoreError
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.opening import open_store
from fsmount.store.runtime.jobs import Job
from tests.support import bad_parsers


def file_in(source, key, engine, *prefixes):
    options = StoreOptions(allow_refs=tuple(map(str, prefixes)))
    catalog = open_catalog(open_store(str(source), options), engine)
    return SourceFile(catalog, key, catalog.stat(key), Reach(catalog, options))


@pytest.mark.parametrize(
    ("parser", "seconds", "cause"),
    [
        (bad_parsers.crash, 60, "crashed .Segmentation fault"),
        (bad_parsers.spin, 1, "had not finished after 1 s"),
        (bad_parsers.swell, 60, "more than 2 GiB"),
    ],
)
def test_a_parser_that_fails_costs_one_answer(tmp_path, engine, parser, seconds, cause):
    (tmp_path / "a.h5").write_bytes(b"abcd" * 10_000)
    file = file_in(tmp_path, "a.h5", engine)
    with pytest.raises(MetadataError, match=rf"a\.h5: .*{cause}"):
        Job(seconds).run(lambda: file.parse(parser))
    assert file.parse(bad_parsers.first_bytes) == b"abcd"


def test_a_mount_outlives_a_parser_that_hangs(tmp_path, mount):
    for name in "abc":
        np.save(tmp_path / name, np.arange(5))
    mounted = mount(tmp_path, "timeout=4")
    assert np.load(mounted / "a.npy.views/data.npy").sum() == 10
    (parser,) = psutil.Process(mounted.pid).children()
    parser.send_signal(signal.SIGSTOP)
    error = json.loads((mounted / "b.npy.views/info.json").read_text())["error"]
    assert "b.npy: its parser had not finished" in error
    assert not parser.is_running()
    assert np.load(mounted / "c.npy.views/data.npy").sum() == 10


@pytest.fixture
def lab(tmp_path):
    for key in ("lab/in/a.h5", "lab/b.raw", "lab2/secret", "archive/old"):
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_text(key)
    (tmp_path / "lab/link").symlink_to(tmp_path / "lab2/secret")
    return tmp_path / "lab"


def test_a_name_leads_within_the_source_or_an_allowed_prefix(lab, engine):
    file = file_in(lab, "in/a.h5", engine, lab.parent / "archive")
    for name in ("../b.raw", f"{lab}/b.raw", f"file://{lab}/in/../b.raw"):
        assert bytes(file.named(name).read(0, 99)) == b"lab/b.raw"
    assert bytes(file.named("../../archive/old").read(0, 99)) == b"archive/old"
    for name in ("../../lab2/secret", f"{lab}2/secret", f"{lab}/../archive/../lab2/secret"):
        with pytest.raises(MetadataError, match=f"outside the source.*allow_refs={lab}2"):
            file.named(name)
    with pytest.raises(StoreError, match="link"):
        file.named("../link")


def test_a_file_on_a_server_reaches_neither_the_disk_nor_the_rest_of_the_server(lab, engine, web):
    file = file_in(f"{web.url}/lab", "in/a.h5", engine)
    assert bytes(file.named("../b.raw").read(0, 99)) == b"lab/b.raw"
    for name in (f"{lab}/b.raw", "../../lab2/secret", f"{web.url}/lab/%2e%2e/lab2/secret"):
        with pytest.raises(MetadataError, match="outside the source"):
            file.named(name)
    assert not any("secret" in key for _, key, *_ in web.requests)


def test_several_prefixes():
    assert parse_option("allow_refs", "/a+b+s3://c/d+/e") == ("/a+b", "s3://c/d", "/e")
