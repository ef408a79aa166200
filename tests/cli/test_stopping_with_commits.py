"""However a mount is stopped, a commit that the store has not taken yet is not lost."""

import sys

import pytest
import zarr

from tests.support.needs import long_only
from tests.support.programs.sandbox import Sandbox
from tests.support.saving import eventually
from tests.support.small_store import TEXT, make_store, stored_text

STORE = "/mnt/data/a.zarr"
SAVED = "SAVED" + TEXT[5:]
# How to start a mount of lab.toml at /mnt/lab, and how to stop it.
WAYS = {
    "command": ("fsmount mount /etc/fsmount/lab.toml /mnt/lab", "fsmount unmount /mnt/lab"),
    "helper": ("mount -t fsmount /etc/fsmount/lab.toml /mnt/lab", "umount /mnt/lab"),
    "service": ("systemctl start fsmount@lab", "systemctl stop fsmount@lab"),
    "mount unit": ("systemctl start mnt-lab.mount", "systemctl stop mnt-lab.mount"),
}


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("sandbox"), systemd=True) as sandbox:
        sandbox.run(f"mkdir /mnt/lab; {sys.executable} -m fsmount setup")
        sandbox.run("cp /usr/local/share/doc/fsmount/mnt-lab.mount /etc/systemd/system")
        yield sandbox


@pytest.fixture
def box(booted):
    make_store(booted.data / "a.zarr")
    yield booted
    booted.attempt("systemctl stop fsmount@lab; umount -a -l -i -c -t fuse.fsmount")
    booted.run("rm -rf /var/lib/fsmount")


def configure(box, *options):
    box.write(
        "/etc/fsmount/lab.toml",
        "\n".join(["[options]", *options])
        + f'\n[datasets.a]\nsource = "{STORE}"\nwritable = true'
        + f'\n[datasets.locked]\nsource = "{STORE}"\n',
    )


def save(box, dataset="a", **keywords):
    command = f"printf SAVED | dd of=/mnt/lab/{dataset}/raw/data.raw conv=notrunc,fsync status=none"
    return box.attempt(command, **keywords)


@pytest.mark.parametrize("way", WAYS)
def test_stopping_waits_for_a_pending_commit(box, way):
    start, stop = WAYS[way]
    configure(box, "timeout = 100")
    box.run(start)
    with box.store_failing_writes(f"{STORE}/raw"):
        assert "Input/output error" in save(box).stderr
        assert len(box.status("/mnt/lab")["commits"]["pending"]) == 1
        since = box.run("journalctl -n1 --show-cursor -o cat").split()[-1]
        stopping = box.start(stop)
        if stop.startswith("systemctl"):
            logged = f"journalctl --after-cursor '{since}'"
            eventually(lambda: "waiting for 1 commit" in box.run(logged))
        else:
            assert "waiting for 1 commit" in stopping.stderr.readline()
        assert (stopping.poll(), len(box.mounts())) == (None, 1)
        assert stored_text(box.data / "a.zarr") == TEXT
    stopping.communicate()
    assert (stopping.returncode, box.mounts()) == (0, [])
    assert stored_text(box.data / "a.zarr") == SAVED


@long_only
def test_unmount_gives_up_after_the_timeout_and_its_advice_works(box):
    configure(box, "timeout = 3")
    box.run(WAYS["command"][0])
    with box.store_failing_writes(f"{STORE}/raw"):
        assert save(box).returncode
        shown = box.run("fsmount status /mnt/lab")
        assert "1 pending" in shown
        assert "/a/raw/data.raw (dd, pid " in shown
        result = box.attempt("fsmount unmount /mnt/lab")
    assert (result.returncode, box.mounts()) == (1, [])
    assert stored_text(box.data / "a.zarr") == TEXT
    box.run(result.stderr.rpartition(" run ")[2])
    assert stored_text(box.data / "a.zarr") == SAVED


def test_unmount_reports_a_commit_that_ends_in_a_conflict(box):
    configure(box, "timeout = 100")
    box.run("mount -t fsmount /etc/fsmount/lab.toml /mnt/lab -o _netdev")
    assert "_netdev" in box.run("findmnt --mtab -o OPTIONS /mnt/lab")
    with box.store_failing_writes(f"{STORE}/raw"):
        assert save(box).returncode
        stopping = box.start("umount /mnt/lab")
        assert "waiting for 1 commit" in stopping.stderr.readline()
        zarr.open_array(box.data / "a.zarr/raw")[0, 0] = ord("X")
    assert "1 commit did not go through (/a/raw/data.raw: " in stopping.communicate()[1]
    assert (stopping.returncode, box.mounts()) == (32, [])
    assert stored_text(box.data / "a.zarr").startswith("X" * 8)


@long_only
def test_a_service_that_gave_up_finishes_the_commit_at_its_next_start(box):
    configure(box, "timeout = 3")
    box.run("systemctl start fsmount@lab")
    with box.store_failing_writes(f"{STORE}/raw"):
        assert save(box).returncode
        box.run("systemctl stop fsmount@lab")
    assert box.run("systemctl show -p Result --value fsmount@lab") == "exit-code\n"
    assert "fsmount recover" in box.run("journalctl --sync; journalctl -p err -u fsmount@lab")
    box.run("systemctl start fsmount@lab")
    assert stored_text(box.data / "a.zarr") == SAVED


def test_others_write_only_as_the_modes_and_each_dataset_allow(box):
    configure(box, "allow_other = true", f"gid = {box.run('id -g alice')}", 'umask = "002"')
    box.run(WAYS["command"][0])
    assert "Permission denied" in save(box, user="bob").stderr
    for change in ("touch new.npy", "mkdir new", "rm -f raw/data.raw", "chmod 666 raw/data.raw"):
        assert not box.succeeds(f"cd /mnt/lab/a; {change}", user="bob")
    assert save(box, "locked").returncode
    assert not box.succeeds("mkdir /mnt/lab/new")
    assert box.run("cat /mnt/lab/a/raw/data.raw", user="bob") == TEXT
    assert stored_text(box.data / "a.zarr") == TEXT
    assert save(box, user="alice").returncode == 0
    assert stored_text(box.data / "a.zarr") == SAVED
    assert box.run("cat /mnt/lab/locked/raw/data.raw") == SAVED

    assert not box.succeeds("dd of=/mnt/lab/a/raw/data.npy <<<junk", user="alice")
    (refused,) = box.status("/mnt/lab")["commits"]["refused"]
    assert f"set aside at {refused['set_aside']}" in box.run("fsmount status /mnt/lab")
    assert int(box.run("df --output=avail /mnt/lab").split()[1]) > 2**30
