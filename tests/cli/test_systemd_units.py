"""The units under a real systemd and journald, in a sandbox."""

import json
import sys

import pytest

from tests.support.needs import long_only
from tests.support.programs.sandbox import CHECKOUT, Sandbox
from tests.support.saving import eventually
from tests.support.small_store import TEXT, make_store

READ = "cat /mnt/lab/a/raw/data.raw"


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("sandbox"), systemd=True) as sandbox:
        sandbox.run(f"{sys.executable} -m fsmount setup")
        yield sandbox


@pytest.fixture
def box(booted):
    make_store(booted.data / "a.zarr")
    booted.run("chmod -R a+rX /mnt/data")
    booted.write(
        "/etc/fsmount/lab.toml",
        '[datasets.a]\nsource = "/mnt/data/a.zarr"\nwritable = true\n'
        '[datasets.gone]\nsource = "/mnt/data/gone.zarr"\n',
    )
    yield booted
    booted.attempt("systemctl stop fsmount@lab mnt-lab.mount")
    booted.run("rm -f /etc/fsmount/* /etc/systemd/system/mnt-lab.mount; : >/etc/fstab")
    booted.run("systemctl daemon-reload")


def journal(box, unit):
    lines = box.run(f"journalctl --sync; journalctl -o json -u {unit}").splitlines()
    return [(entry["PRIORITY"], entry["MESSAGE"]) for entry in map(json.loads, lines)]


@long_only
def test_every_unit_is_accepted(box):
    shipped = CHECKOUT / "systemd"
    for units in (
        "/etc/systemd/system/fsmount@.service /usr/local/share/doc/fsmount/*",
        f"{shipped}/*.service {shipped}/examples/*",
        "--user /etc/systemd/user/fsmount@.service",
        f"--user {shipped}/user/*",
    ):
        result = box.attempt(f"XDG_RUNTIME_DIR=/run systemd-analyze verify {units}")
        assert (result.returncode, result.stderr) == (0, "")


def test_the_service_starts_logs_survives_a_kill_and_stops(box):
    box.run("systemctl start fsmount@lab")
    assert box.run(READ) == TEXT
    logged = journal(box, "fsmount@lab")
    assert ("6", "serving /etc/fsmount/lab.toml at /mnt/lab") in logged
    assert any(level == "4" and "[datasets.gone]" in message for level, message in logged)

    first = box.status("/mnt/lab")["pid"]
    with box.start("cd /mnt/lab/a; echo $$; exec sleep 100") as sitting_inside:
        sitter = sitting_inside.stdout.readline()
        box.run(f"kill -9 {first}")
        restarted = "systemctl show -p NRestarts -p SubState --value fsmount@lab"
        eventually(lambda: sorted(box.run(restarted).split()) == ["1", "running"])
        box.run(f"kill {sitter}")
    assert box.run(READ) == TEXT
    assert box.status("/mnt/lab")["pid"] != first
    assert len(box.mounts()) == 1

    box.run("systemctl stop fsmount@lab")
    assert box.mounts() == []
    assert box.run("systemctl show -p Result --value fsmount@lab") == "success\n"


def test_the_service_takes_its_settings_from_a_file(box):
    settings = 'SOURCE=/mnt/data/a.zarr\nDIR="/mnt/two words"\nOPTIONS=allow_other,ttl=5\n'
    box.write("/etc/fsmount/lab.env", settings)
    box.run("systemctl start fsmount@lab")
    assert box.run("cat '/mnt/two words/raw/data.raw'", user="bob") == TEXT


def test_the_example_mount_unit(box):
    box.run("cp /usr/local/share/doc/fsmount/mnt-lab.mount /etc/systemd/system")
    box.run("systemctl daemon-reload; systemctl start mnt-lab.mount")
    assert box.run(READ, user="bob") == TEXT
    assert ("6", "serving /etc/fsmount/lab.toml at /mnt/lab") in journal(box, "mnt-lab.mount")
    assert "network-online.target" in box.run("systemctl show -p After mnt-lab.mount")
    box.run("systemctl stop mnt-lab.mount")
    assert box.mounts() == []


def test_the_user_service(box):
    box.write(
        "/run/units/alice.service",
        "[Service]\nType=notify\nUser=alice\nDelegate=yes\nRuntimeDirectory=alice\n"
        "Environment=XDG_RUNTIME_DIR=/run/alice\n"
        "ExecStart=/lib/systemd/systemd --user --unit=paths.target\n",
    )
    box.run("systemctl daemon-reload; systemctl start alice")
    script = """
        export XDG_RUNTIME_DIR=/run/alice
        fsmount setup --user >&2
        mkdir -p ~/.config/fsmount
        printf '[datasets.a]\\nsource = "/mnt/data/a.zarr"\\n' >~/.config/fsmount/own.toml
        systemctl --user start fsmount@own
        cat ~/mnt/own/a/raw/data.raw
        systemctl --user stop fsmount@own
    """
    assert box.run(script, user="alice") == TEXT
    assert box.mounts() == []
