"""What other tools see of a mount: status, df, times, and never a secret."""

import json
import os
import re
import subprocess
from pathlib import Path

import click

from fsmount.cli import group as cli
from fsmount.config.options import SPECS
from tests.support.mounts import fsmount
from tests.support.small_store import TEXT, make_store


def output(*command, **keywords):
    return subprocess.check_output(command, text=True, timeout=120, **keywords)


def test_status_agrees_with_the_server(tmp_path, mount, web):
    make_store(tmp_path / "a.zarr")
    served = mount(f"{web.url}/a.zarr/raw")
    before, start = served.status()["traffic"], len(web.requests)
    assert (served / "data.raw").read_text() == TEXT
    report = json.loads(fsmount("status", served / "data.raw", "--json").stdout)
    traffic, requests = report["traffic"], web.requests[start:]
    assert traffic["requests"] - before["requests"] == len(requests)
    assert traffic["bytes_read"] - before["bytes_read"] == sum(sent for *_, sent in requests)
    assert traffic["bytes_served"] == len(TEXT)
    assert traffic["fetched_per_served"] == traffic["bytes_read"] / len(TEXT)
    text = fsmount("status", served.path).stdout
    assert f"in {traffic['requests']} requests" in text
    assert re.search(r"errors: +none", text)
    row = output("df", "--output=source,fstype,avail", served.path).splitlines()[1]
    assert row.split() == [f"{web.url}/a.zarr/raw", "fuse.fsmount", "0"]


def test_secrets_appear_nowhere(tmp_path, mount, web):
    make_store(tmp_path / "my a.zarr")
    url = web.url.replace("://", "://me:my SECRET@") + "/my a.zarr?token=a SECRET"
    (tmp_path / "lab.toml").write_text(
        f'[datasets.raw]\nsource = "{url}"\nview = "raw"\n'
        f'[datasets.gone]\nsource = "{url.replace("a.zarr", "gone")}"\n'
    )
    for source in (url, tmp_path / "lab.toml"):
        web.fault = lambda key: 401 if key.endswith("c/1/0/0") else None
        served = mount(source, f"cache_dir={tmp_path}/cache")
        assert (served / "raw/z_0/data.raw").read_text() == TEXT[:64]
        assert subprocess.run(["cat", served / "raw/z_3/data.raw"], check=False).returncode
        shown = [
            fsmount("status", served.path).stdout,
            fsmount("explain", served / "raw").stdout,
            json.dumps(served.status()),
            *((served / name).read_text() for name in ("README.txt", "raw/info.json")),
            Path("/proc/mounts").read_text(),
        ]
        assert "401" in shown[0]
        assert "401" in served.log()
        assert not [text for text in shown if "SECRET" in text]
        served.unmount()
        for path in (*served.state_dir.rglob("*"), *(tmp_path / "cache").rglob("*")):
            assert b"SECRET" not in os.fsencode(path) + (
                path.read_bytes() if path.is_file() else b""
            )
    failed = fsmount(
        "mount",
        url.replace("a.zarr", "gone"),
        served.path,
        "-o",
        f"state_dir={served.state_dir}",
        check=False,
    )
    assert (failed.returncode, "SECRET" in failed.stderr) == (1, False)


def test_a_remount_changes_nothing_for_rsync_and_make(tmp_path, mount, web):
    make_store(tmp_path / "a.zarr")
    for path in tmp_path.rglob("*"):  # a server's time is exact only once its second is over
        os.utime(path, (1e9, 1e9))
    (tmp_path / "lab.toml").write_text(
        '[datasets.local]\nsource = "a.zarr"\n'
        f'[datasets.web]\nsource = "{web.url}/a.zarr"\nview = "raw/bin_2"\n'
    )
    (tmp_path / "Makefile").write_text("made: $(TOP)/local/raw/data.npy $(TOP)/web\n\ttouch made\n")
    listings, copied = [], []
    for expected_work in (True, False):
        served = mount(tmp_path / "lab.toml")
        listings.append(output("find", served.path, "-printf", "%P %i %s %T@ %m\n"))
        copied.append(output("rsync", "-ai", f"{served.path}/", tmp_path / "copy"))
        assert ("touch" in output("make", f"TOP={served.path}", cwd=tmp_path)) == expected_work
        served.unmount()
    assert listings[0] == listings[1]
    assert ("local/raw/data.tif" in copied[0], copied[1]) == (True, "")


def test_the_reference_has_every_command_and_option():
    docs = Path(__file__).parents[2] / "docs"
    page = (docs / "commands.md").read_text() + (docs / "copy.md").read_text()
    context = click.Context(cli.fsmount)
    spellings = [f"`{name}" for name in SPECS]
    for name in cli.fsmount.list_commands(context):
        parameters = cli.fsmount.get_command(context, name).params
        spellings += [f"fsmount {name}"]
        spellings += [each.opts[0] for each in parameters if isinstance(each, click.Option)]
    assert [spelling for spelling in spellings if spelling not in page] == []
